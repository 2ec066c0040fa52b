"""DeviceLoader. `meta` looks ahead as an accelerator does, and the CPU has values to compare."""

import gc
import itertools
import os
import resource
import signal
import threading
import time

import psutil
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset
from tqdm import tqdm
from zoo import Marked

from tensorcast import DeviceLoader, Packed, TensorcastError, Transfer, pack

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
def test_the_same_batches_as_the_original_which_still_works(options):
    expected, original = epochs(loader_of(**options)), loader_of(**options)
    torch.testing.assert_close(epochs(DeviceLoader(original, "cpu")), expected, rtol=0, atol=0)
    torch.testing.assert_close(epochs(original), expected, rtol=0, atol=0)


def test_workers_pack_into_one_descriptor_and_kept_batches_stay_valid():
    process = psutil.Process()
    before = process.num_fds()
    kept = list(DeviceLoader(loader_of(Samples(40), num_workers=1), "cpu"))
    gc.collect()
    assert process.num_fds() - before <= 20 + 2
    assert [sample["y"].item() for batch in kept for sample in batch] == list(range(40))


def test_a_dense_pair_is_not_copied():
    loader = DataLoader([(torch.ones(3), 1)] * 4, 2, num_workers=1)
    assert all(x.is_shared() and y.is_shared() for x, y in DeviceLoader(loader, "cpu"))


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


@pytest.mark.parametrize(("prefetch", "made"), [(0, 1), (2, 3)])
def test_only_the_copy_runs_ahead(prefetch, made):
    log = []

    def batches():
        for index in range(5):
            log.append(("next", threading.current_thread()))
            yield {"id": index, "x": torch.ones(1)}

    class After(Transfer):
        def on_after_batch_transfer(self, batch):
            log.append(("after", threading.current_thread()))
            return batch

    iterator = iter(DeviceLoader(batches(), After("meta"), prefetch=prefetch))
    next(iterator)
    assert [event for event, _ in log] == ["next"] * made + ["after"]
    assert [batch["id"] for batch in iterator] == [1, 2, 3, 4]
    assert (len(log), {thread for _, thread in log}) == (10, {threading.current_thread()})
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


def test_random_draws():
    def run(wrap):
        torch.manual_seed(0)
        draws = (torch.rand(1).item() for _ in range(4))
        return [(draw, torch.rand(1).item()) for draw in wrap(draws)]

    assert run(lambda x: DeviceLoader(x, "meta", prefetch=0)) == run(iter)
    assert (
        run(lambda x: DeviceLoader(x, "meta"))
        == run(lambda x: DeviceLoader(x, "meta"))
        != run(iter)
    )


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}], ids=str
)
@pytest.mark.parametrize("taken", [0, 2, 6, 7])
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


def exhaust_shared_memory():
    # Shared memory is a file, so a limit on the size of files takes it from this worker alone.
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))


def interrupt():
    time.sleep(2)
    os.kill(os.getppid(), signal.SIGINT)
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
        (fail, "meta", KeyError, "sample 6"),
        (die, "meta", RuntimeError, "worker"),
        (exhaust_shared_memory, "meta", TensorcastError, "shared memory"),
        (interrupt, "cpu", KeyboardInterrupt, None),
    ],
)
def test_faults(leaves_nothing, fault, device, error, match, persistent):
    original = loader_of(Samples(fault=fault), num_workers=1, persistent_workers=persistent)
    loader = DeviceLoader(original, device)
    seen, _held = until_error(loader, error, match)
    assert seen == list(range(6))
    leaves_nothing()
    original.dataset.fault = None
    assert ids(loader) == list(range(12))


@pytest.mark.parametrize("raised", [ValueError, StopIteration])
def test_a_hook_that_raises(leaves_nothing, raised):
    class Raises(Transfer):
        def on_after_batch_transfer(self, batch):
            if batch[0]["id"] == 6:
                raise raised("hook")
            return batch

    iterator = iter(DeviceLoader(loader_of(num_workers=1), Raises("meta")))
    seen, _held = until_error(iterator, (ValueError, TensorcastError), "hook")
    assert seen == list(range(6))
    leaves_nothing()
    with pytest.raises(TensorcastError, match="ended this pass"):
        next(iterator)


def test_break(leaves_nothing):
    loader = DeviceLoader(loader_of(num_workers=2), "meta")
    for _ in loader:
        break
    leaves_nothing()
    assert ids(loader) == list(range(12))


def test_memory_and_descriptors_stay_flat():
    process, marks = psutil.Process(), []
    for index, _ in enumerate(DeviceLoader(loader_of(Samples(20_020), num_workers=1), "cpu")):
        if index in (1_000, 10_000):
            both = process, *process.children()
            marks.append((sum(p.memory_info().rss for p in both), process.num_fds()))
    (memory, descriptors), (later_memory, later_descriptors) = marks
    assert later_memory - memory < 8e6
    assert later_descriptors <= descriptors + 1


def test_assignments_and_fastais_copies():
    original = loader_of()
    loader = DeviceLoader(original, "meta")
    loader.collate_fn = len
    assert (list(loader), original.collate_fn) == ([2] * 6, len)
    assert DeviceLoader(iter(()), "cpu")
    source = pytest.importorskip("fastai.data.load").DataLoader(range(4), bs=2)
    assert [x.is_meta for x in DeviceLoader(source, "meta").new(bs=4)] == [True]
