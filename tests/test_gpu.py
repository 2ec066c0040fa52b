"""What only an accelerator can check. Without one, all but the races run on the CPU at a tiny size.

This file needs only torch, torchvision and pytest.
"""

import collections
import contextlib
import copy
import itertools
import multiprocessing
import subprocess
import sys
import time
import warnings

import pytest
import torch
from devices import Buffered
from torch import distributed, nn
from torch.utils.data import DataLoader

from benchmarks.batches import collate_detection, detection_sample
from tensorcast import (
    AmpStepper,
    Collector,
    DataParallel,
    DeviceLoader,
    DistributedDataParallel,
    PooledCollate,
    Transfer,
    TypedTensor,
    describe,
    diagnose,
    named_tensors,
    pack,
    to_device,
)
from tensorcast._base.randomness import random_state_kept
from tensorcast._loading.streams import SideStream, pin_dense, side_stream
from tensorcast._parallel import replicas as _replicas

pytestmark = pytest.mark.gpu
CUDA = torch.cuda.is_available()
DEVICE = "cuda:0" if CUDA else "cpu"
needs_cuda = pytest.mark.skipif(not CUDA, reason="needs CUDA's streams and pinned memory")


class Image(TypedTensor):
    pass


def stall(cycles=20_000_000):
    """Keep the current stream busy for about 10 ms."""
    if CUDA:
        torch.cuda._sleep(cycles)


def test_a_copy_to_the_cpu_is_complete_on_return():
    x = torch.zeros(1 << 20, device=DEVICE)
    stall()
    assert to_device({"x": x.add_(1)}, "cpu")["x"].min().item() == 1


@pytest.mark.parametrize("option", [{"dtype": "fp64"}, {"memory_format": torch.channels_last}])
def test_an_asynchronous_copy_to_the_cpu_has_arrived_before_it_is_converted(option):
    x = torch.zeros(4, 4, 256, 256, device=DEVICE)
    stall()
    assert Transfer("cpu", non_blocking=True, **option)(x.add_(1)).min().item() == 1


@needs_cuda
def test_a_copy_waits_for_the_consumers_stream_to_write_its_source():
    def batches():
        for index in range(1, 9):
            stall()
            yield torch.full((1 << 20,), index, device=DEVICE).to("cpu", non_blocking=True)

    assert [int(x.min()) for x in [*DeviceLoader(batches(), DEVICE)]] == [*range(1, 9)]


@needs_cuda
def test_a_graph_is_captured_while_a_loader_without_pinning_runs():
    batches = iter(DeviceLoader(DataLoader(torch.ones(64, 1 << 18), 2, num_workers=2), DEVICE))
    static = next(batches).clone()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        time.sleep(0.5)  # A pinning thread would allocate now
        total = static.sum()
    graph.replay()
    assert total.item() == static.numel()


def test_transfer():
    batch = {"image": Image(torch.rand(2, 3, 4, 4), source="a"), "lengths": torch.arange(2)}
    assert to_device(batch, DEVICE)["image"].source == "a"
    result = Transfer(DEVICE, dtype="bf16", memory_format="channels_last", keep_device="lengths")(
        batch
    )
    assert (result["image"].device, result["image"].stride(1)) == (torch.device(DEVICE), 1)
    assert result["lengths"].is_cpu
    assert torch.equal(result["image"].cpu(), batch["image"].bfloat16())


@needs_cuda
def test_pinning_and_describing_without_a_wait():
    batch = next(
        iter(DataLoader([torch.ones(3) for _ in range(4)], 4, collate_fn=pack, pin_memory=True))
    )
    assert batch.buffer.is_pinned()
    moved = batch.to(DEVICE).unpack()
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert describe(moved).bytes_by_device == {DEVICE: 48}
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.stack(moved).sum().item() == 12


class Before(Transfer):
    def on_before_batch_transfer(self, batch):
        return batch


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [Transfer, Before])
def test_the_loader_gives_the_originals_values(workers, kind):
    samples = [detection_sample(index, 400 if index % 3 else 64) for index in range(24)]
    samples = [(torch.randint_like(image, 255), target) for image, target in samples]
    torch.ones(1, device=DEVICE)  # Workers must not touch the driver that their parent started
    original = DataLoader(
        samples, 4, collate_fn=collate_detection, num_workers=workers, pin_memory=CUDA
    )
    kept = list(DeviceLoader(original, kind(DEVICE, keep_device="image_id")))
    for path, x in named_tensors(kept):
        assert x.device == torch.device("cpu" if "image_id" in path else DEVICE)
    torch.testing.assert_close(to_device(kept, "cpu"), list(original), rtol=0, atol=0)


def stall_copies():
    if CUDA:
        with side_stream(torch.device(DEVICE)).stream:
            stall(200_000_000)


def corrupt_batches(slow):
    """How many of 40 checksums are wrong, when the consumer or the copy is the slow one."""
    size = 1 << 20 if CUDA else 16
    source = [[torch.full((size,), index) for _ in range(3)] for index in range(1, 41)]
    iterator, sums = iter(DeviceLoader(source, DEVICE)), []
    for _ in range(40):
        if slow == "copy":
            stall_copies()
        batch = next(iterator)
        if slow == "consumer":
            stall(200_000_000)
        sums.append(sum(x.sum() for x in batch))
    return sum(total.item() != 3 * size * index for index, total in enumerate(sums, 1))


@pytest.mark.parametrize("slow", ["consumer", "copy"])
def test_no_race(slow):
    assert corrupt_batches(slow) == 0


def only_wait(self, copied, tensors):
    torch.accelerator.current_stream(self.device).wait_event(copied.event)


def only_record(self, copied, tensors):
    for tensor in tensors:
        tensor.record_stream(torch.accelerator.current_stream(self.device))


@needs_cuda
@pytest.mark.parametrize(("slow", "hand"), [("consumer", only_wait), ("copy", only_record)])
def test_the_race_test_fails_without_each_safeguard(monkeypatch, slow, hand):
    monkeypatch.setattr(SideStream, "hand_to_consumer", hand)
    assert corrupt_batches(slow) > 0


def refilled_means():
    buffer = torch.empty(1 << 22, pin_memory=CUDA)

    def refill():
        for index in range(10):
            buffer.fill_(index)
            stall_copies()  # So the copy is still to come when the next batch is asked for
            yield buffer

    return [mean.item() for mean in [x.mean() for x in DeviceLoader(refill(), DEVICE)]]


def test_a_refilled_pinned_buffer_is_copied_before_it_changes():
    assert refilled_means() == list(range(10))


@needs_cuda
def test_the_refill_test_fails_without_its_safeguard(monkeypatch):
    monkeypatch.setattr(SideStream, "wait_on_host", lambda self, copied: None)
    assert refilled_means() != list(range(10))


@needs_cuda
@pytest.mark.parametrize("workers", [0, 1])
def test_keeping_the_labels_does_not_keep_the_images(workers):
    original = DataLoader([(torch.ones(3, 256, 256), 1)] * 64, 4, num_workers=workers)
    before = torch.cuda.memory_allocated()
    labels = [y for _, y in DeviceLoader(original, DEVICE)]
    assert torch.cuda.memory_allocated() - before <= len(labels) * 65_536


class OwnPinning:
    def __init__(self, rows):
        self.x, self.calls = torch.stack(rows), 0

    def pin_memory(self):
        self.x, self.calls = self.x.pin_memory(), self.calls + 1
        return self


@needs_cuda
@pytest.mark.parametrize("workers", [0, 1])
def test_pinning_as_the_stock_loader_does(workers):
    class Looks(Transfer):
        def on_before_batch_transfer(self, batch):
            assert all(x.is_pinned() for x in batch.values())
            return batch

    options = {"num_workers": workers, "pin_memory": True}
    original = DataLoader([{"x": torch.ones(9), "n": 1}] * 4, 2, **options)
    for kind in (Transfer, Looks):
        assert all(
            b["n"].is_pinned() for b in DeviceLoader(original, kind(DEVICE, keep_device="n"))
        )
    own = DataLoader([torch.ones(9)] * 4, 2, collate_fn=OwnPinning, **options)
    assert [(b.calls, b.x.is_cuda) for b in DeviceLoader(own, DEVICE)] == [(1, True)] * 2


def test_the_pass_goes_on_after_an_error():
    batches, seen = iter(DeviceLoader(DataLoader([1, None, 3], num_workers=1), DEVICE)), []
    for _ in range(3):
        with contextlib.suppress(TypeError):
            seen.append(next(batches).item())
    assert seen == [1, 3]


def test_accelerates_loader_is_not_read_ahead():
    accelerator = pytest.importorskip("accelerate").Accelerator()
    batches = DeviceLoader(accelerator.prepare(DataLoader(torch.arange(5), 2)), DEVICE)
    assert [accelerator.gradient_state.end_of_dataloader for _ in batches] == [False, False, True]


def in_a_new_process(program):
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@needs_cuda
def test_a_process_that_named_a_gpu_can_still_fork():
    in_a_new_process("""
import os, torch, tensorcast
tensorcast.Transfer("auto"), tensorcast.Transfer(0)
if not os.fork():
    os._exit(int(torch.ones(1, device=0).item()) - 1)
assert os.wait()[1] == 0
""")


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_loader_for_the_second_gpu_leaves_the_first_alone():
    in_a_new_process("""
import torch, tensorcast
for workers in (0, 1):
    loader = torch.utils.data.DataLoader(torch.ones(8, 9), 2, num_workers=workers, pin_memory=True)
    assert len(list(tensorcast.DeviceLoader(loader, "cuda:1"))) == 4
    next(iter(tensorcast.DeviceLoader(loader, "cuda:1")))  # Its queue's events are freed
assert not torch._C._cuda_hasPrimaryContext(0)
""")


def test_a_cast_on_the_way_gives_the_same_values_pinned_or_not():
    x = torch.rand(1 << 16, dtype=torch.float64)
    for source in (x, x.pin_memory() if CUDA else x):
        assert torch.equal(Transfer(DEVICE, dtype="fp32")(source).cpu(), x.float())


def network():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.ReLU(True), nn.Flatten(), nn.LayerNorm(32)
    return nn.Sequential(*layers, nn.Linear(32, 4)).to(DEVICE)


@pytest.mark.parametrize(
    ("dtype", "half_weights"), [*itertools.product(["fp16", "bf16"], [False, True])]
)
def test_mixed_precision_learns(dtype, half_weights):
    model = network()
    stepper = AmpStepper(
        model,
        torch.optim.Adam(model.parameters(), 0.02),
        dtype,
        half_weights=half_weights,
        clip_norm=1,
    )
    x, y = torch.randn(16, 3, 4, 4, device=DEVICE), torch.arange(16, device=DEVICE) % 4
    results = collections.Counter()
    for _ in range(60):
        with stepper.autocast():
            loss = nn.functional.cross_entropy(model(x), y)
        results[stepper.step(loss).stepped] += 1
    assert results[True] > 50
    assert torch.equal(model(x).argmax(1), y)


def gradients(wrapped, model, x):
    with torch.backends.cudnn.flags(enabled=False):  # TF32 would blur the comparison
        model.zero_grad()
        wrapped(x).square().sum().backward()
    return [p.grad.clone() for p in model.parameters()]


@pytest.mark.parametrize("second", [DEVICE, "cpu", "cuda:1"])
def test_data_parallel(second):
    if second == "cuda:1" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    model, x = network(), torch.randn(5, 3, 4, 4)
    result = gradients(DataParallel(model, [DEVICE, second]), model, x)
    torch.testing.assert_close(result, gradients(model, model, x.to(DEVICE)), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("second", [DEVICE, "cpu"])
def test_a_kv_cache_follows_each_replica_and_comes_back(second):
    class Appending(nn.Module):
        def forward(self, x, past):
            return past.update(x, x, 0)[0].sum(2)

    x, cache = torch.rand(3, 1, 2, 4), pytest.importorskip("transformers").DynamicCache()
    model = DataParallel(Appending(), [DEVICE, second])
    for count in (1, 2):
        torch.testing.assert_close(model(x.to(DEVICE), cache).cpu(), count * x.sum(2))
    assert cache.layers[0].keys.device == torch.device(DEVICE)
    assert to_device(cache, torch.device(DEVICE).type) is cache
    assert torch.equal(to_device(cache, "cpu").layers[0].keys, torch.cat([x, x], 2))


def unfinished_batches(second):
    """How many results are wrong when the batch is still being written on a side stream."""
    model, wrong = DataParallel(nn.Identity(), [DEVICE, second]), 0
    with torch.cuda.stream(torch.cuda.Stream()) if CUDA else contextlib.nullcontext():
        for index in range(1, 11):
            x = torch.zeros(2, 1 << 10, device=DEVICE)
            stall(200_000_000)
            wrong += model(x.fill_(index)).min().item() != index
    return wrong


@pytest.mark.parametrize("second", ["cpu", "cuda:1"])
def test_a_replica_waits_for_the_callers_stream(second):
    if second == "cuda:1" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    assert unfinished_batches(second) == 0


@needs_cuda
def test_the_replicas_race_test_fails_without_its_safeguard(monkeypatch):
    monkeypatch.setattr(_replicas, "_streams_on", lambda devices: {})
    assert unfinished_batches("cpu") > 0


@needs_cuda
@pytest.mark.parametrize("half_weights", [False, True])
def test_the_host_waits_once_for_each_update(half_weights):
    model, x = network(), torch.randn(4, 3, 4, 4, device=DEVICE)
    optimizer, weight = torch.optim.SGD(model.parameters()), torch.tensor(4, device=DEVICE)
    options = {"half_weights": half_weights, "accumulate": 2, "clip_norm": 1, "init_scale": 64}
    stepper = AmpStepper(model, optimizer, "fp16", **options)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True, action="always") as seen:
            for _ in range(6):
                with stepper.autocast():
                    loss = model(x).float().square().mean()
                stepper.step(loss, weight)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("synchronizing CUDA operation" in str(each.message) for each in seen) == 3


def test_a_collector_keeps_no_device_memory():
    collector, before = Collector(), torch.cuda.memory_allocated() if CUDA else 0
    for index in (1, 0):
        stall()
        collector.add(torch.zeros(1, 1 << 16, device=DEVICE).add_(index), ids=[index])
    assert (torch.cuda.memory_allocated() if CUDA else 0) == before
    assert collector.result()[:, -1].tolist() == [0, 1]


def test_accelerates_loader_with_a_transfer():
    accelerator = pytest.importorskip("accelerate").Accelerator()
    from tensorcast.accelerate import prepare_loader

    data = [{"x": torch.full((1 << 15,), index), "n": index} for index in range(5)]
    original = DataLoader(data, 2, num_workers=1, pin_memory=CUDA)
    batches = list(prepare_loader(accelerator, original, Transfer(keep_device="n")))
    assert {(b["x"].is_cuda, b["n"].is_cpu) for b in batches} == {(CUDA, True)}
    assert torch.cat([b["x"][:, -1] for b in batches]).tolist() == [0, 1, 2, 3, 4]


def test_one_rank_of_ddp():
    class Lengths(nn.Sequential):
        def forward(self, x, lengths):
            assert (type(x), lengths.is_cpu) == (torch.Tensor, True)
            return super().forward(x)

    distributed.init_process_group(
        "nccl" if CUDA else "gloo", store=distributed.HashStore(), rank=0, world_size=1
    )
    with contextlib.ExitStack() as stack:
        stack.callback(distributed.destroy_process_group)
        model, x = Lengths(network()), torch.randn(4, 3, 4, 4)
        alone = copy.deepcopy(model[0])
        transfer = Transfer(keep_device="lengths")
        ddp = DistributedDataParallel(model, [0] if CUDA else None, transfer=transfer)
        result = gradients(lambda x: ddp(Image(x), lengths=torch.ones(4)), model, x)
        torch.testing.assert_close(result, gradients(alone, alone, x.to(DEVICE)))


def test_diagnose():
    report = diagnose(network(), torch.randn(4, 3, 4, 4), seconds=0)
    assert [finding.kind for finding in report.findings] == ["device"] * CUDA
    assert report.given.allocated > 0


@needs_cuda
def test_a_sliced_view_pins_only_its_own_bytes():
    column = torch.rand(1 << 12, 1 << 12)[:, :16]
    assert pin_dense(column).untyped_storage().nbytes() == column.nbytes
    assert torch.equal(next(iter(DeviceLoader([column], DEVICE))).cpu(), column)


class Graph:
    def __init__(self, x, lengths):
        self.x, self.lengths = x, lengths

    def to(self, device):
        return Graph(self.x.to(device), self.lengths)


@pytest.mark.parametrize("slow", [stall_copies, lambda: stall(200_000_000)])
def test_packed_batches_and_objects_that_move_themselves_have_no_race(slow):
    size = 1 << 20 if CUDA else 16
    tensors = [torch.full((size,), index) for index in range(20)]
    sums = []
    for graph, packed in DeviceLoader([(Graph(x, x), pack([x])) for x in tensors], DEVICE):
        slow()
        assert graph.lengths.is_cpu
        sums.append(graph.x.sum() + packed.unpack()[0].sum())
    assert [total.item() for total in sums] == [2 * size * index for index in range(20)]


def test_the_first_batch_is_yielded_before_the_second_is_fetched():
    go = multiprocessing.Event()

    def collate(rows):
        return torch.tensor(rows) if rows == [0] or go.wait(20) else None

    batches = iter(DeviceLoader(DataLoader(range(3), num_workers=1, collate_fn=collate), DEVICE))
    assert next(batches).item() == 0
    go.set()
    assert [x.item() for x in batches] == [1, 2]


@needs_cuda
def test_a_batch_changes_the_stream_once_whatever_its_size(monkeypatch):
    calls, real = [], torch.accelerator.set_stream
    monkeypatch.setattr(torch.accelerator, "set_stream", lambda s: calls.append(s) or real(s))
    (batch,) = DeviceLoader([[torch.ones(9) for _ in range(80)]], DEVICE)
    assert (len(calls), torch.stack(batch).sum().item()) == (2, 720)


def test_a_bare_loader_pins_pooled_batches():
    data = [(torch.full((1 << 15,), index), index) for index in range(5)]
    loader = DataLoader(data, 2, num_workers=1, pin_memory=CUDA, collate_fn=PooledCollate())
    batches = list(loader)
    assert {x.is_pinned() for batch in batches for x in batch} == {CUDA}
    torch.testing.assert_close(batches, list(DataLoader(data, 2)))


def test_inference_mode_stays_with_its_call():
    model = nn.Linear(2, 1, device=DEVICE)
    batches = iter(DeviceLoader(DataLoader(torch.ones(12, 2), 2, num_workers=1), DEVICE))
    with torch.inference_mode():
        next(batches), next(batches)
    for batch in batches:
        model(batch).sum().backward()
    assert model.weight.grad.tolist() == [[8, 8]]


def test_a_stateful_loaders_buffer_is_never_copied_and_it_resumes():
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    options = {"num_workers": 1, "snapshot_every_n_steps": 5}
    first, second = (DeviceLoader(stateful(Buffered(), None, **options), DEVICE) for _ in "12")
    seen = [batch.item() for batch in itertools.islice(first, 7)]
    second.load_state_dict(first.state_dict())
    assert seen + [batch.item() for batch in second] == list(range(19, -1, -1))


def batches_reserved(prefetch):
    """The device memory that 40 slow steps take, in batches, when the host reads no result."""
    batch = torch.ones(1 << 23)
    torch.cuda.synchronize(), torch.cuda.empty_cache(), torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    for _ in DeviceLoader([batch] * 40, DEVICE, prefetch=prefetch):
        stall(200_000_000)
    return (torch.cuda.max_memory_reserved() - before) / batch.nbytes


@needs_cuda
@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_host_that_runs_ahead_is_held_back(monkeypatch, prefetch):
    assert batches_reserved(prefetch) <= prefetch + 5
    monkeypatch.setattr(SideStream, "wait_on_host", lambda self, copied: None)
    assert batches_reserved(prefetch) > prefetch + 5


def test_the_generator_of_a_device_without_an_index_is_put_back():
    device = torch.device(torch.device(DEVICE).type)
    with random_state_kept([device]):
        drawn = torch.rand(1, device=device)
    assert torch.rand(1, device=device) == drawn
