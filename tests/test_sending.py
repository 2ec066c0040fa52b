"""The way from a worker to the main process: values, lives, and the pool's bounds."""

import collections
import contextlib
import ctypes
import functools
import gc
import multiprocessing
import os
import pickle
import random
import resource
import signal
import threading
import time
import types
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import zoo
from hypothesis import given, settings
from nestings import aliases, batches, picture
from test_packing import odd_tensors
from torch.utils.data import DataLoader, Dataset, default_collate
from torchvision import tv_tensors

from tensorcast import (
    DeviceLoader,
    PooledCollate,
    TensorcastError,
    TypedTensor,
    named_tensors,
    pack,
)
from tensorcast._pool import buffers, pickling, pool, sending

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
LARGE = 100_000  # Elements: a field of this many has a buffer to itself


class Made(Dataset):
    def __init__(self, count, make):
        self.count, self.make = count, make

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.make(index)


def same(x):
    return x


def loader_of(count, make, batch_size=None, **options):
    options = {"num_workers": 1, "collate_fn": None if batch_size else same, **options}
    return DeviceLoader(DataLoader(Made(count, make), batch_size, **options), "cpu")


def through(batch, most_held=2):
    "Send `batch`, with this process at both ends."
    return pickle.loads(ForkingPickler.dumps(sending.seal(pool.Pool(), batch, most_held)))


def shared_files(pid="self"):
    "The size of each shared buffer that a process has mapped."
    lines = [line.split() for line in Path(f"/proc/{pid}/maps").read_text().splitlines()]
    names = ("/dev/shm/torch_", "/memfd:tensorcast")
    spans = {line[4]: line[0].split("-") for line in lines if "".join(line[5:6]).startswith(names)}
    return {file: int(stop, 16) - int(start, 16) for file, (start, stop) in spans.items()}


@pytest.fixture
def new_files():
    sending._RECEIVERS.clear()  # Those of `through` have no worker to end with
    gc.collect()
    before = shared_files()
    return lambda pid="self": {k: v for k, v in shared_files(pid).items() if k not in before}


@settings(deadline=None)
@given(batches(odd_tensors))
def test_any_nesting_arrives_equal(batch):
    result = through(batch)
    assert (picture(result), aliases(result)) == (picture(batch), aliases(batch))


PICKLABLE = """packed_sequence hf_batch_encoding hf_model_output tensor_dict pyg_batch tv_detection
fastai_tensor_image fastcore_l return_types sparse_coo_csr jagged_nested numpy_array self_reference
same_tensor_twice dag_40 dc_plain sets"""


@pytest.mark.parametrize("name", PICKLABLE.split())
def test_the_zoo(name):
    batch, spec = zoo.CASES[name](zoo.plain)
    result = through(batch)
    assert (spec.snapshot(result), spec.forms(result)) == (spec.snapshot(batch), spec.forms(batch))
    assert spec.data(result) == spec.data(batch)


VIEWS = {
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.transpose(0, 3),
    "expanded": lambda x: x[:1].expand(9, -1, -1, -1),
    "overlapping": lambda x: x.flatten().unfold(0, 4, 2),
    "rows": lambda x: x[1:],
    "crop": lambda x: x[..., 1:-1, ::2],
    "conjugate": lambda x: x.to(torch.complex64).mul(1j).conj(),
    "negated": lambda x: x.to(torch.complex64).mul(1j).conj().imag,
    "bfloat16": lambda x: x.bfloat16(),
    "bool": lambda x: x > 0.5,
    "shared": lambda x: x.share_memory_(),
    "a view of shared": lambda x: x.share_memory_()[:1],
    "needs gradients": lambda x: x.requires_grad_(),
    "parameter": torch.nn.Parameter,
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("side", [4, 128])
@pytest.mark.parametrize("most_held", [0, 2])
def test_views_arrive_without_their_base(view, side, most_held):
    x = VIEWS[view](torch.rand(8, 3, side, side))
    result = through([x], most_held)[0]
    assert torch.equal(result, x)
    assert (type(result), result.requires_grad, result._base) == (type(x), x.requires_grad, None)
    assert view in ("crop", "negated") or result.stride() == x.stride()
    assert result.untyped_storage().nbytes() <= x.nbytes
    assert result.data_ptr() % 64 == 0


@pytest.mark.parametrize("size", [4, 400])
@pytest.mark.parametrize("most_held", [0, 2])
def test_arrays_arrive_as_arrays(size, most_held):
    x = np.arange(size * size).reshape(size, size)
    records = np.zeros(size * size, [("a", ">i4"), ("b", "U3")])
    arrays = [
        x,
        x.T,
        x[::2, ::-1],
        x.astype(">f8"),
        x.astype("datetime64[s]"),
        records,
        np.array(3),
        np.ones((0, 2)),
    ]
    arrays += [
        np.array([{"a": 1}] * size),
        np.ma.masked_equal(x, 1),
        np.broadcast_to(x, (2, *x.shape)),
    ]
    for old, new in zip(arrays, through(arrays, most_held), strict=True):
        as_stock = pickle.loads(ForkingPickler.dumps(old)).dtype
        assert (type(new), new.dtype) == (type(old), as_stock)
        assert new.flags.writeable or not old.flags.writeable
        assert np.array_equal(new, old)


def test_long_text_and_more_large_fields_than_buffers():
    batch = {"text": ["x" * 100_000], "fields": [torch.full((LARGE,), i) for i in range(70)]}
    result = through(batch)
    assert result["text"] == batch["text"]
    torch.testing.assert_close(result["fields"], batch["fields"])


@pytest.mark.parametrize("batch_size", [2, None])
@pytest.mark.parametrize("samples", [["a", "b", "c"], [["a", "b"], ["c", "d"]], ["a", 1, "c"]])
def test_strings_come_as_from_the_stock_loader(samples, batch_size):
    loader = DataLoader(samples, batch_size, num_workers=1, collate_fn=PooledCollate())
    wrapped = DeviceLoader(DataLoader(samples, batch_size, num_workers=1), "cpu")
    assert list(loader) == list(wrapped) == list(DataLoader(samples, batch_size))


class Typed(TypedTensor):
    pass


Point = collections.namedtuple("Point", "x y")


def mixed_sample(index):
    big = torch.full((3, 64, 64), float(index))
    return {
        "plain": big.contiguous(memory_format=torch.contiguous_format).transpose(0, 2),
        "array": big.numpy(),
        "image": tv_tensors.Image(big),
        "typed": Typed(big, source="a"),
        "marked": big.as_subclass(zoo.Marked),
        "drifts": big.double() if index % 3 == 0 else big,
        "rest": [Point(index, 0.5), f"s{index}", np.float32(1), torch.tensor(True), torch.ones(0)],
    }


def collate_and_add(rows):
    return {**default_collate(rows), "count": len(rows)}


@pytest.mark.parametrize(
    ("method", "collate"), [("fork", None), ("spawn", collate_and_add), ("forkserver", None)]
)
@pytest.mark.slow
def test_default_collation_equals_the_stock_loaders(method, collate):
    options = {"num_workers": 1, "collate_fn": collate}
    expected = list(DataLoader(Made(7, mixed_sample), 3, **options))
    original = DataLoader(Made(7, mixed_sample), 3, multiprocessing_context=method, **options)
    loader = DeviceLoader(original, "cpu")
    loader.transfer.plain = False
    for ours, theirs in zip(loader, expected, strict=True):
        pairs = zip(named_tensors(ours), named_tensors(theirs), strict=True)
        for (path, a), (other, b) in pairs:
            assert (path, type(a), a.dtype, a.stride()) == (other, type(b), b.dtype, b.stride())
            assert (torch.equal(a, b), vars(a)) == (True, vars(b))
        assert (ours["rest"][1], type(ours["rest"][0])) == (theirs["rest"][1], Point)


def numbered(index):
    return torch.full((LARGE,), index, dtype=torch.int32)


def copies_in_a_worker(collate, samples):
    "The bytes of each copy that sending a batch takes."
    copied, bytes_at = multiprocessing.SimpleQueue(), pickling.bytes_at

    def counted(address, nbytes):
        if nbytes >= LARGE:
            copied.put(nbytes)
        return bytes_at(address, nbytes)

    def count_copies(worker):
        pickling.bytes_at = counted

    options = {"collate_fn": PooledCollate(collate), "worker_init_fn": count_copies}
    (_,) = DataLoader(samples, len(samples), num_workers=1, **options)
    return list(iter(lambda: None if copied.empty() else copied.get(), None))


def packed(rows):
    return pack(rows)


@pytest.mark.parametrize("collate", [None, packed])
def test_collation_writes_into_the_pool(collate):
    samples = [(numbered(1), tv_tensors.Image(numbered(2)[None]), 3)] * 2
    assert copies_in_a_worker(collate, samples) == []
    assert copies_in_a_worker(list, samples) == [4 * LARGE] * 2


@pytest.mark.parametrize("anonymous", [True, False])
@pytest.mark.parametrize("strategy", ["file_descriptor", "file_system"])
def test_buffers_are_reused_and_end_with_the_workers(new_files, monkeypatch, strategy, anonymous):
    "Systems other than Linux have no anonymous files, and share by name as `file_system` does."
    monkeypatch.setattr(buffers, "ANONYMOUS", anonymous)
    others = set(multiprocessing.active_children())
    torch.multiprocessing.set_sharing_strategy(strategy)
    try:
        loader, seen = loader_of(120, numbered, 2, multiprocessing_context="fork"), set()
        for index, x in enumerate(loader):
            assert x[:, -1].tolist() == [2 * index, 2 * index + 1]
            seen.update(new_files())
            if index == 0:
                (worker,) = set(multiprocessing.active_children()) - others
                where = {m.path for m in psutil.Process(worker.pid).memory_maps()}
    finally:
        torch.multiprocessing.set_sharing_strategy("file_descriptor")
    del x
    assert 0 < len(seen) <= 5
    assert any(path.startswith(f"/dev/shm/torch_{worker.pid}_") for path in where) != anonymous
    assert list(Path("/dev/shm").glob(f"torch_{worker.pid}_*")) == []
    assert new_files() == {}


def test_persistent_workers_keep_their_pool_through_breaks(new_files):
    loader = loader_of(20, numbered, persistent_workers=True)
    for stop in [1, 20, 3] * 5:
        assert [int(x[0]) for x, _ in zip(loader, range(stop), strict=False)] == list(range(stop))
    assert 0 < len(new_files()) <= 6
    del loader
    assert new_files() == {}


KEEPERS = {
    "tensor": (same, same),
    "view": (lambda x: x[1:].view(torch.int32), same),
    "array": (lambda x: x.numpy(), same),
    "capsule": (torch.utils.dlpack.to_dlpack, torch.utils.dlpack.from_dlpack),
    "storage": (lambda x: x.untyped_storage(), lambda s: torch.empty(0).int().set_(s)),
    "autograd": (
        lambda x: (w := torch.ones(LARGE, requires_grad=True), (w * x).sum()),
        lambda kept: torch.autograd.grad(kept[1], kept[0])[0],
    ),
}


@pytest.mark.parametrize("keeper", KEEPERS)
def test_a_consumer_that_keeps_everything_sees_no_change(new_files, keeper):
    keep, read = KEEPERS[keeper]
    descriptors, kept = psutil.Process().num_fds(), []
    for x in loader_of(40, numbered, timeout=60):
        kept.append(keep(x))
        assert len(new_files()) <= 9
        assert psutil.Process().num_fds() < descriptors + 16
    assert [int(read(each)[-1]) for each in kept] == list(range(40))


def ragged(index):
    return [torch.ones(3, 400 - 7 * (index % 40), 400), numbered(index), torch.tensor([index])]


@pytest.mark.parametrize("field", [1, 2])
def test_keeping_one_field_keeps_only_that_field(new_files, field):
    kept = [batch[field] for batch in loader_of(60, ragged)]
    assert sum(new_files().values()) <= sum(2 * x.nbytes + 65_536 for x in kept[:5]) * (field == 1)
    assert [(int(x[0]), x.untyped_storage().nbytes()) for x in kept] == [
        (index, kept[0].nbytes) for index in range(60)
    ]


def image_and_mask(index):
    return torch.ones(1_550_000), torch.full((300_000,), index, dtype=torch.uint8)


@pytest.mark.parametrize("form", [same, torch.Tensor.numpy])
def test_keeping_a_small_field_costs_its_size_and_copies_no_other(new_files, form):
    def own_memory():
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    before, kept = own_memory(), []
    for image, mask in loader_of(100, lambda index: [*map(form, image_and_mask(index))]):
        memory = vars(image.untyped_storage())["window"] if form is same else image.base
        assert isinstance(memory, ctypes.Array)  # It is still in its shared buffer
        kept.append(mask)
    del image, memory
    assert own_memory() - before + sum(new_files().values()) < 1.3 * 100 * mask.nbytes
    assert [int(each[-1]) for each in kept] == list(range(100))


def changing(index):
    "Sizes that grow for a while, and then fall."
    return torch.zeros(int(70_000 * 1.1**index) if index < 50 else 70_000, dtype=torch.uint8)


def test_the_pool_grows_within_its_bound_and_shrinks_again(new_files):
    largest = 0
    for index, x in enumerate(loader_of(150, changing)):
        largest, in_use = max(largest, x.nbytes), sum(new_files().values())
        assert in_use <= 18 * largest
        assert index < 140 or in_use <= 18 * x.nbytes


def mix_with_the_last(rows, last=[]):  # noqa: B006
    "A collate function that keeps what it stacked."
    last.append(default_collate(rows))
    time.sleep(0.01)
    return {"now": last[-1], "before": last[max(0, len(last) - 7)]}


def test_a_collate_function_that_keeps_its_batches():
    loader = loader_of(30, numbered, 1, collate_fn=mix_with_the_last)
    seen = [(int(b["now"].max()), int(b["before"].max())) for b in loader]
    assert seen == [(index, max(0, index - 6)) for index in range(30)]


def report_later(inbox, outbox, inherited):
    received = inbox.get()
    outbox.put("received")
    inbox.get()
    outbox.put([int(x.max()) for x in (received, inherited.pop())])


def test_batches_in_another_process_do_not_change():
    context, loader = multiprocessing.get_context("fork"), iter(loader_of(40, numbered))
    inbox, outbox, inherited = context.Queue(), context.Queue(), [next(loader)]
    child = context.Process(target=report_later, args=(inbox, outbox, inherited))
    child.start()
    inherited.clear()
    inbox.put(next(loader))
    assert outbox.get(timeout=30) == "received"
    assert [int(x[0]) for x in loader] == list(range(2, 40))
    inbox.put(None)
    assert outbox.get(timeout=30) == [1, 0]
    child.join()


@pytest.mark.parametrize("size", [9, LARGE])
@pytest.mark.parametrize("held", [0, 8])  # The ninth batch that is held is a copy
def test_an_array_outlives_the_sharing_of_its_tensor(size, held):
    loader = iter(loader_of(20, lambda index: torch.full((size,), index)))
    kept = [next(loader) for _ in range(held)]
    array = (first := next(loader)).numpy()
    first.share_memory_()
    del first, kept
    others = [*loader, *(torch.full((size,), -1) for _ in range(9))]
    assert (len(others), set(array)) == (28 - held, {held})


class LeavesItsLock(torch.Tensor):
    def __reduce_ex__(self, protocol):
        return LeavesItsLock, (self.as_subclass(torch.Tensor),)


def test_a_subclass_that_pickles_itself_and_a_channels_last_crop():
    own = torch.ones(9, 9)[:1].as_subclass(LeavesItsLock)
    own.lock = threading.Lock()
    crop = torch.rand(2, 3, 99, 99).contiguous(memory_format=torch.channels_last)[..., 4:, 4:]
    new_own, new_crop = through([own, crop])
    assert (type(new_own), new_own.untyped_storage().nbytes()) == (LeavesItsLock, 36)
    assert (new_crop.stride(1), torch.equal(new_crop, crop)) == (1, True)


def test_a_forked_child_that_drops_a_batch_does_not_free_it():
    loader = iter(loader_of(20, numbered))
    held = [next(loader)]
    child = multiprocessing.get_context("fork").Process(target=held.clear)
    child.start()
    child.join()
    assert (sum(1 for _ in loader), int(held[0].max())) == (19, 0)


def starved(make, index):
    # Shared memory is a file, so a limit on the size of files takes it from this worker alone.
    hard = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
    resource.setrlimit(resource.RLIMIT_FSIZE, (0 if index == 0 else hard, hard))
    return make(index)


def sparse(index):
    return torch.eye(3).to_sparse()


@pytest.mark.parametrize(
    ("make", "size"), [(numbered, 1), (numbered, None), (int, 1), (sparse, None)]
)
def test_too_little_shared_memory_is_a_clear_error(make, size):
    loader = iter(loader_of(3, functools.partial(starved, make), size, timeout=60))
    with pytest.raises(TensorcastError, match="could not get shared memory"):
        next(loader)
    assert len(list(loader)) == 2


def refuse():
    raise KeyError("cannot be rebuilt")


class NeverArrives:
    def __reduce__(self):
        return refuse, ()


def unsendable(index):
    return [numbered(index), {1: lambda: 0, 2: NeverArrives()}.get(index)]


def test_a_batch_that_cannot_travel_is_an_error_and_not_a_hang():
    loader = iter(loader_of(9, unsendable, timeout=60))
    next(loader)
    with pytest.raises((AttributeError, pickle.PicklingError), match="local object"):
        next(loader)
    with pytest.raises(KeyError, match="cannot be rebuilt"):
        next(loader)
    assert [int(x[0]) for x, _ in loader] == list(range(3, 9))


def soak_sample(index):
    sizes = random.Random(index)
    counts = [int(2 ** sizes.uniform(0, 16.5)) for _ in range(sizes.randint(1, 5))]
    fields = [torch.arange(count, dtype=torch.int32) + index for count in counts]
    return index, [x.numpy() if sizes.random() < 0.3 else x for x in fields]


def is_intact(index, field):
    return int(field.sum()) == len(field) * (len(field) - 1 + 2 * index) // 2


@pytest.mark.slow
def test_soak(new_files):
    "10,000 batches of changing sizes, kept and dropped at random, with kills and Ctrl-C between."
    chance, process, kept, marks, total = random.Random(0), psutil.Process(), {}, [], 0
    loader = loader_of(1_000, soak_sample, num_workers=2, persistent_workers=True)
    others, names = set(multiprocessing.active_children()), set(os.listdir("/dev/shm"))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    while total < 10_000 or len(marks) < 12:
        fault = [None, "kill", "interrupt"][len(marks) % 3]
        with contextlib.suppress(
            *[RuntimeError, OSError, EOFError, KeyboardInterrupt] * bool(fault)
        ):
            for count, (index, fields) in enumerate(loader):
                total += 1
                assert index == count
                assert all(is_intact(index, field) for field in fields)
                if chance.random() < 0.3:
                    slot = chance.randrange(12)
                    assert is_intact(*kept.pop(slot, (index, fields[0])))
                    kept[slot] = index, chance.choice(fields)
                if count == 700 and fault:
                    workers = list(set(multiprocessing.active_children()) - others)
                    if fault == "kill":
                        os.kill(workers[0].pid, signal.SIGKILL)
                    for pid in [w.pid for w in workers] + [os.getpid()] if fault != "kill" else ():
                        os.kill(pid, signal.SIGINT)
            assert not fault
        for worker in set(multiprocessing.active_children()) - others if fault else ():
            worker.join(0.5)
        marks.append((process.memory_info().rss, process.num_fds(), sum(new_files().values())))
    assert all(is_intact(*each) for each in kept.values())
    (memory, descriptors, _), (later_memory, later_descriptors, _) = marks[3], marks[9]
    assert later_memory - memory < 30e6
    assert later_descriptors <= descriptors
    assert max(shared for *_, shared in marks) < 2 * 18 * 5 * 400_000
    del loader, fields
    kept.clear()
    assert new_files() == {}
    assert not any(
        name.startswith(f"torch_{os.getpid()}") for name in set(os.listdir("/dev/shm")) - names
    )


def with_sparse(index, size):
    edges, weights = torch.arange(2 * size).view(2, size), torch.full((size,), index + 1.0)
    graph = torch.sparse_coo_tensor(edges, weights, (2 * size, 2 * size))
    return edges, weights, weights.numpy(), graph, weights.numpy(), weights[1:]


def with_gradients(index, size):
    weights = torch.full((size,), index + 1.0)
    return weights, weights.numpy(), weights.detach().requires_grad_(), weights.numpy()


@pytest.mark.parametrize("size", [50, LARGE])
@pytest.mark.parametrize("make", [with_sparse, with_gradients])
def test_fields_on_a_storage_that_torch_shares_keep_their_values(make, size):
    for index, batch in enumerate(loader_of(8, lambda index: make(index, size))):
        torch.testing.assert_close(batch, make(index, size))


def mean_of_clips(clips, keep):
    stacks = (default_collate(clip) for clip in clips)
    means = torch.stack([stack.mean(0) for stack in (list(stacks) if keep else stacks)])
    return means, psutil.Process().num_fds(), len(pool.pool_of(os.getpid()).buffers)


@pytest.mark.parametrize(("keep", "most"), [(False, 6), (True, 22)])
def test_temporaries_do_not_each_hold_a_buffer(keep, most):
    collate = functools.partial(mean_of_clips, keep=keep)
    loader = loader_of(400, lambda i: [torch.full((8192,), i / 1)] * 4, 100, collate_fn=collate)
    descriptors = psutil.Process().num_fds()
    for index, (means, open_files, count) in enumerate(loader):
        assert means[:, -1].tolist() == list(range(100 * index, 100 * index + 100))
        assert count <= most
        assert open_files <= descriptors + most + 16


def soon(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(pool, "PATIENCE", 0.3)
    monkeypatch.setattr(pool, "TICK", 0.02)


def test_idle_workers_give_their_buffers_back(new_files, impatient):
    loader = loader_of(9, numbered, persistent_workers=True)
    for _ in range(2):
        kept = [x for x in loader if x.max() == 0].pop()
        worker = loader._source.copy._iterator._workers[0].pid
        assert soon(lambda pid=worker: len(new_files()) == len(new_files(pid)) == 1)
        assert kept.max() == 0
    del kept
    assert soon(lambda: new_files() == new_files(worker) == {})


@pytest.mark.parametrize("waiting", [True, False])  # torch's pinning thread leaves none waiting
def test_slow_steps_cost_one_regrowth_and_do_not_outlast_the_epoch(monkeypatch, waiting):
    clock = [0.0]
    monkeypatch.setattr(pool, "time", types.SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(pool, "release_regularly", same)
    one = pool.Pool()

    def batch_then_pause(seconds, epoch, waiting):
        one.begin(epoch)
        one.send(sent := [one.take(LARGE), one.take(LARGE)])
        sent[0].state.value = buffers.FREE
        sent[1].state.value = buffers.SENT if waiting else buffers.FREE
        clock[0] += seconds
        one.release_unused()
        sent[1].state.value = buffers.FREE
        return len(one.buffers)

    assert [batch_then_pause(20, "first", waiting) for _ in range(4)] == [waiting, 2, 2, 2]
    assert batch_then_pause(9 if waiting else 31, "first", False) == 0
    assert batch_then_pause(9, "second", False) == 0


def test_a_bare_loader_lets_go_when_its_workers_end(new_files, impatient):
    threads = set(threading.enumerate())
    batches = iter(DataLoader(Made(5, numbered), num_workers=2, collate_fn=PooledCollate()))
    assert [int(x.max()) for x in batches] == list(range(5))
    assert soon(lambda: new_files() == {})  # Although the iterator is kept, as Lightning keeps it
    assert soon(lambda: set(threading.enumerate()) <= threads)


def consume(pids):
    for _ in loader_of(10**6, numbered, num_workers=2):
        pids.put([worker.pid for worker in multiprocessing.active_children()])
        time.sleep(60)


def maps_nothing(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return not shared_files(pid)
    return True


@pytest.mark.slow
def test_a_killed_consumer_leaves_nothing(new_files):
    pids = multiprocessing.SimpleQueue()
    consumer = multiprocessing.Process(target=consume, args=(pids,))
    consumer.start()
    workers = pids.get()
    assert soon(lambda: all(map(new_files, workers)))
    consumer.kill()
    assert soon(lambda: all(map(maps_nothing, workers)))
    assert [f for pid in workers for f in Path("/dev/shm").glob(f"torch_{pid}_*")] == []
