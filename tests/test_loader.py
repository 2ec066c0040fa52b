"""DeviceLoader. `meta` looks ahead as an accelerator does, and the CPU has values to compare."""

import contextlib
import gc
import itertools
import multiprocessing
import os
import pickle
import signal
import threading
import time
import traceback
import weakref

import psutil
import pytest
import torch
from devices import Crossings, lazy
from test_lifetimes import no_collector
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, Subset
from tqdm import tqdm
from zoo import Marked

from tensorcast import DeviceLoader, Packed, TensorcastError, Transfer, pack, to_device

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:'set_vital'")


class Samples(Dataset):
    def __init__(self, size=12, fault=None):
        self.size, self.fault = size, fault

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if index == 6 and self.fault:
            self.fault()
        return {"id": index, "x": torch.rand(1 + index % 3), "y": torch.tensor([index])}


class Stream(IterableDataset):
    def __iter__(self):
        return map(Samples().__getitem__, range(12))


def loader_of(data=None, cls=DataLoader, **options):
    return cls(Samples() if data is None else data, 2, collate_fn=list, **options)


def ids(batches):
    return [sample["id"] for batch in batches for sample in batch]


def epochs(loader):
    torch.manual_seed(0)
    return [[*loader, torch.rand(1)] for _ in range(2)]


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True},
        {"shuffle": True, "num_workers": 2},
        {"shuffle": True, "num_workers": 1, "persistent_workers": True},
        {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True},
        {"data": Stream(), "num_workers": 1},
    ],
    ids=["no workers", "fork", "persistent", "spawn", "iterable"],
)
@pytest.mark.slow
def test_the_same_batches_as_the_original_which_still_works(options):
    expected, original = epochs(loader_of(**options)), loader_of(**options)
    torch.testing.assert_close(epochs(DeviceLoader(original, "cpu")), expected, rtol=0, atol=0)
    torch.testing.assert_close(epochs(original), expected, rtol=0, atol=0)


def test_a_users_own_packed_batches_and_own_iteration_are_respected():
    class Doubling(DataLoader):
        def __iter__(self):
            return (batch * 2 for batch in super().__iter__())

    assert len(ids(DeviceLoader(loader_of(cls=Doubling, num_workers=1), "cpu"))) == 24
    packing = DataLoader(Samples(), 2, collate_fn=pack, num_workers=1)
    batch = next(iter(DeviceLoader(packing, "meta")))
    assert (type(batch), batch.unpack()[0]["x"].is_meta) == (Packed, True)


def test_attributes_are_the_loaders():
    data = Samples()
    original = loader_of(data, sampler=DistributedSampler(data, 2, 0), num_workers=1)
    loader = DeviceLoader(original, "meta")
    assert (len(loader), tqdm(loader, disable=True).total, loader.dataset) == (3, 3, data)
    assert (len(iter(loader)), hasattr(loader, "state_dict")) == (3, False)
    first = ids(loader)
    loader.sampler.set_epoch(1)
    assert first != ids(loader) == ids(original)
    with pytest.raises(TensorcastError, match="must yield batches"):
        DeviceLoader(Transfer(), original)
    with pytest.raises(TensorcastError, match="whole number"):
        DeviceLoader(original, "cpu", prefetch=-1)


@pytest.mark.parametrize("workers", [0, 1])
def test_keep_patterns_and_casts(workers):
    def collate(samples):
        return [{**sample, "x": sample["x"].as_subclass(Marked)} for sample in samples]

    original = DataLoader(Samples(), 3, collate_fn=collate, num_workers=workers)
    transfer = Transfer("meta", dtype="bf16", keep_device="y", keep_type="^0.x")
    first, second, _ = next(iter(DeviceLoader(original, transfer)))
    assert (type(first["x"]), type(second["x"])) == (Marked, torch.Tensor)
    assert (second["x"].is_meta, second["x"].dtype, second["y"].item()) == (True, torch.bfloat16, 1)


@pytest.mark.parametrize(("prefetch", "made"), [(0, [1, 2, 3]), (2, [1, 3, 5])])
def test_only_the_copy_runs_ahead(prefetch, made):
    log = []

    class After(Transfer):
        def on_after_batch_transfer(self, batch):
            log.append(("after", threading.current_thread()))
            return batch

    batches = [{"id": index, "x": torch.ones(1)} for index in range(5)]
    iterator = iter(DeviceLoader(batches, After("meta"), prefetch=prefetch))
    with Crossings() as copies:
        counts = [next(iterator) and len(copies.dtypes) for _ in range(3)]
    assert (counts, len(log)) == (made, 3)  # The first batch does not wait for later ones
    assert [batch["id"] for batch in iterator] == [3, 4]
    assert log == [("after", threading.current_thread())] * 5
    assert list(iterator) == []


def test_every_hook_runs_once_for_each_batch_that_is_yielded():
    log = []

    class Hooks:
        def on_before_batch_transfer(self, batch):
            log.append(batch[0]["y"].item())
            return batch

        def transfer_batch_to_device(self, batch, device):
            log.append(device.type)
            return batch

    loader = DeviceLoader(loader_of(num_workers=1), Transfer("meta", hooks=Hooks()))
    assert ids(itertools.islice(loader, 2)) == [0, 1, 2, 3]
    assert log == [0, "meta", 2, "meta"]


def test_without_workers_random_draws_and_refilled_tensors_are_as_in_the_original():
    ids = torch.zeros(1)

    def run(wrap):
        torch.manual_seed(0)
        loader = DataLoader(range(4), collate_fn=lambda rows: {"ids": ids.uniform_()})
        return [(batch["ids"].item(), torch.rand(1).item()) for batch in wrap(loader)]

    assert run(lambda x: DeviceLoader(x, Transfer("meta", keep_device="ids"))) == run(iter)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}], ids=str
)
@pytest.mark.parametrize("taken", [0, 2, 6, 7])
@pytest.mark.slow
def test_resuming_matches_the_original(device, options, taken):
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader

    def run(wrap):
        torch.manual_seed(0)
        first, second = (wrap(loader_of(cls=stateful, shuffle=True, **options)) for _ in "12")
        seen = ids(itertools.islice(first, taken))
        second.load_state_dict(first.state_dict())
        return seen + ids(second)

    result = run(lambda loader: DeviceLoader(loader, device))
    assert result == run(lambda loader: loader)
    assert sorted(result) == sorted(list(range(12)) * (2 if taken == 7 else 1))


def test_a_state_loaded_into_the_wrapped_loader_counts():
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    first, second = (loader_of(cls=stateful, num_workers=1) for _ in "12")
    next(iter(first))
    loader = DeviceLoader(second, "meta")
    second.load_state_dict(first.state_dict())
    assert (ids(loader), ids(loader)) == (list(range(2, 12)), list(range(12)))


def resources():
    process = psutil.Process()
    return threading.active_count(), len(process.children()), process.num_fds()


@pytest.fixture
def leaves_nothing():
    list(loader_of(num_workers=1))  # Starts multiprocessing's own helpers
    gc.collect()
    time.sleep(0.2)
    before = resources()

    def check():
        deadline = time.monotonic() + 10
        while any(a > b for a, b in zip(resources(), before, strict=True)):
            assert time.monotonic() < deadline, (resources(), before)
            time.sleep(0.05)

    return check


def fail():
    raise KeyError("sample 6")


def die():
    time.sleep(2)  # Until the batches before it have been taken
    os.kill(os.getpid(), signal.SIGKILL)


def interrupt():
    time.sleep(2)
    os.kill(multiprocessing.parent_process().pid, signal.SIGINT)
    time.sleep(0.5)


def until_error(loader, error, match):
    seen = []
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts without it
    with pytest.raises(error, match=match) as caught:
        seen.extend(itertools.chain.from_iterable(map(lambda batch: ids([batch]), loader)))
    return seen, caught


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize(
    ("fault", "device", "error", "match"),
    [
        (die, "meta", RuntimeError, "worker"),
        (interrupt, "cpu", KeyboardInterrupt, None),
    ],
)
@pytest.mark.slow
def test_faults(leaves_nothing, fault, device, error, match, persistent):
    original = loader_of(Samples(fault=fault), num_workers=1, persistent_workers=persistent)
    loader = DeviceLoader(original, device)
    seen, _held = until_error(loader, error, match)
    assert seen == list(range(6))
    leaves_nothing()
    original.dataset.fault = None
    assert ids(loader) == list(range(12))


def skipping_errors(loader, error):
    "The loop that people write around a dataset with a few bad samples."
    batches, seen = iter(loader), []
    for _ in range(20):
        try:
            seen += ids([next(batches)])
        except StopIteration:
            return seen
        except error:
            seen.append("error")
    pytest.fail("the pass does not end")


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}], ids=str
)
def test_the_pass_goes_on_after_a_datasets_error(device, options):
    original = loader_of(Samples(fault=fail), **options)
    loader, expected = DeviceLoader(original, device), [*range(6), "error", *range(8, 12)]
    assert skipping_errors(loader, KeyError) == skipping_errors(loader, KeyError) == expected
    assert skipping_errors(original, KeyError) == expected
    if original.persistent_workers:  # torch's error left a cycle, whose collection would take 5 s
        original._iterator._shutdown_workers()


def test_a_loop_that_skips_errors_ends_after_a_dead_worker():
    loader = DeviceLoader(loader_of(Samples(fault=die), num_workers=1), "cpu")
    assert skipping_errors(loader, RuntimeError) == [*range(6), "error", "error"]


def test_persistent_workers_that_died_between_passes_are_replaced():
    loader = DeviceLoader(loader_of(num_workers=1, persistent_workers=True), "cpu")
    before = set(multiprocessing.active_children())
    assert ids(loader) == list(range(12))
    (worker,) = set(multiprocessing.active_children()) - before
    os.kill(worker.pid, signal.SIGINT)  # As Ctrl-C in a notebook does
    worker.join(10)
    assert ids(loader) == list(range(12))


def test_an_iterable_dataset_whose_workers_end_at_different_times():
    loader = DeviceLoader(DataLoader(Uneven(), None, num_workers=2, collate_fn=check), "cpu")
    assert skipping_errors(loader, KeyError) == [0, 0, 1, 2, "error", 4]


class Uneven(IterableDataset):
    def __iter__(self):
        for index in range(5 if torch.utils.data.get_worker_info().id else 1):
            time.sleep(0.2)
            yield index


def check(index):
    return fail() if index == 3 else [{"id": index}]


@pytest.mark.parametrize("raised", [ValueError, StopIteration])
def test_a_hook_that_raises(leaves_nothing, raised):
    class Raises(Transfer):
        def on_after_batch_transfer(self, batch):
            if batch[0]["id"] == 6:
                raise raised("hook")
            return batch

    loader = DeviceLoader(loader_of(num_workers=1), Raises("meta"))
    seen = skipping_errors(loader, (ValueError, TensorcastError))
    assert seen == [*range(6), "error", *range(8, 12)]
    leaves_nothing()


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("fault", "taken"), [(None, 9), (None, 2), (fail, 3), (fail, 4), (fail, 9)]
)
def test_a_pass_frees_its_caller_and_its_workers(leaves_nothing, device, workers, fault, taken):
    def trial():
        model = torch.nn.Linear(1, 1)
        options = {"num_workers": workers, "persistent_workers": bool(workers)}
        batches = iter(DeviceLoader(loader_of(Samples(fault=fault), **options), device))
        for _ in range(taken):
            with contextlib.suppress(KeyError, StopIteration):
                next(batches)
        return weakref.ref(model), batches if taken == 9 else None

    with no_collector():
        model, _finished = trial()
        assert model() is None
        leaves_nothing()


def test_a_loader_whose_position_is_watched_is_not_read_ahead():
    class Counting(torch.utils.data.Sampler):
        position = 0

        def __iter__(self):
            for self.position in range(1, 9):
                yield 0

        def state_dict(self):
            return self.position

    shared, sampler = iter(range(5)), Counting()
    assert (next(iter(DeviceLoader(shared, "meta"))), next(shared)) == (0, 1)
    next(iter(DeviceLoader(DataLoader([0], sampler=sampler), "meta")))
    assert sampler.state_dict() == 1


def test_accelerates_loader():
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
    prepared = accelerator.prepare(DataLoader(torch.arange(7), 2))
    for source in (prepared, tqdm(prepared, disable=True)):
        seen = [
            (accelerator.gradient_state.end_of_dataloader, x.cpu().tolist())
            for x in DeviceLoader(source, lazy())
        ]
        assert seen == [(False, [0, 1]), (False, [2, 3]), (False, [4, 5]), (True, [6])]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_device_without_addresses(workers):
    original = DataLoader([{"a": torch.rand(2), "b": 1, "c": 0.5}] * 3, 2, num_workers=workers)
    moved = list(DeviceLoader(original, lazy()))
    assert {x.device.type for batch in moved for x in batch.values()} == {"lazy"}
    torch.testing.assert_close(to_device(moved, "cpu"), list(original))
    with Crossings(torch.float64):
        assert (
            next(iter(DeviceLoader(original, Transfer(lazy(), dtype="fp32"))))["c"].cpu()[0] == 0.5
        )


def test_break(leaves_nothing):
    loader = DeviceLoader(loader_of(num_workers=2), "meta")
    for _ in loader:
        break
    leaves_nothing()
    assert ids(loader) == list(range(12))


def test_assignments_and_fastais_copies():
    original = loader_of()
    loader = DeviceLoader(original, "meta")
    loader.collate_fn = len
    assert (list(loader), original.collate_fn) == ([2] * 6, len)
    assert DeviceLoader(iter(()), "cpu")
    source = pytest.importorskip("fastai.data.load").DataLoader(range(4), bs=2)
    assert [x.is_meta for x in DeviceLoader(source, "meta").new(bs=4)] == [True]


def test_a_pattern_that_matches_nothing_warns_on_a_batch_of_text_too():
    with pytest.warns(UserWarning, match="keep_device='lengths' matches nothing"):
        assert list(DeviceLoader([["a"]], Transfer("cpu", keep_device="lengths"))) == [["a"]]


@pytest.mark.parametrize("kind", ["torch", "torchdata"])
@pytest.mark.parametrize("target", ["wrapper", "wrapped"])
def test_persistent_workers_restart_when_the_iterator_is_dropped(kind, target):
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    data, others = [0] * 4, set(multiprocessing.active_children())
    cls = DataLoader if kind == "torch" else stateful
    wrapped = cls(data, 4, num_workers=1, persistent_workers=True)
    wrapper = DeviceLoader(wrapped, "cpu")
    for epoch in range(3):
        assert [x.tolist() for x in wrapper] == [[epoch] * 4]
        data[:] = [epoch + 1] * 4
        assert [x.tolist() for x in wrapper] == [[epoch] * 4]  # The workers do persist
        assert len(set(multiprocessing.active_children()) - others) == 1
        owner = wrapper if target == "wrapper" else wrapped
        if epoch:
            owner._iterator._shutdown_workers()
        owner._iterator = None
    list(wrapper)
    assert pickle.loads(pickle.dumps(wrapped))._iterator is None
    assert kind == "torch" or wrapped.state_dict()["_steps_since_snapshot"] == 0
    assert [x.tolist() for x in wrapped] == [[3] * 4]


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.slow
def test_a_debugger_finds_the_variables_of_an_errors_frames(device, workers):
    class Hook(Transfer):
        def on_after_batch_transfer(self, batch):
            return torch.nn.Linear(9, 1, device=device)(batch[0]["x"])

    def variables(loader):
        with pytest.raises((KeyError, RuntimeError)) as caught:
            list(loader)
        frames = [frame for frame, _ in traceback.walk_tb(caught.tb)]
        return {frame.f_code.co_name: set(frame.f_locals) for frame in frames}

    original = loader_of(Subset(Samples(fault=fail), range(12)), num_workers=workers)
    stock, ours = variables(original), variables(DeviceLoader(original, device))
    assert all(ours[name] == stock[name] for name in stock.keys() - {"reraise", "variables"})
    assert "input" in variables(DeviceLoader(original, Hook(device)))["forward"]
