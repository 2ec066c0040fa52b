"""What only an accelerator can check. Without one, all but the races run on the CPU at a tiny size.

This file needs only torch, torchvision and pytest.
"""

import collections
import contextlib
import copy
import itertools

import pytest
import torch
from torch import distributed, nn
from torch.utils.data import DataLoader

from benchmarks.batches import collate_detection, detection_sample
from tensorcast import (
    AmpStepper,
    DataParallel,
    DeviceLoader,
    DistributedDataParallel,
    Transfer,
    TypedTensor,
    describe,
    diagnose,
    loader,
    named_tensors,
    pack,
    to_device,
)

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


def corrupt_batches(slow):
    """How many of 40 checksums are wrong, when the consumer or the copy is the slow one."""
    size = 1 << 20 if CUDA else 16
    source = ([torch.full((size,), index) for _ in range(3)] for index in range(1, 41))
    batches, sums = DeviceLoader(source, DEVICE), []
    iterator = iter(batches)
    for _ in range(40):
        if CUDA and slow == "copy":
            with batches._side.stream:
                stall(200_000_000)
        batch = next(iterator)
        if slow == "consumer":
            stall(200_000_000)
        sums.append(sum(x.sum() for x in batch))
    return sum(total.item() != 3 * size * index for index, total in enumerate(sums, 1))


@pytest.mark.parametrize("slow", ["consumer", "copy"])
def test_no_race(slow):
    assert corrupt_batches(slow) == 0


def only_wait(self, packed, copied):
    torch.accelerator.current_stream(self.device).wait_event(copied)


def only_record(self, packed, copied):
    packed.buffer.record_stream(torch.accelerator.current_stream(self.device))


@needs_cuda
@pytest.mark.parametrize(("slow", "finish"), [("consumer", only_wait), ("copy", only_record)])
def test_the_race_test_fails_without_each_safeguard(monkeypatch, slow, finish):
    monkeypatch.setattr(loader._SideStream, "finish", finish)
    assert corrupt_batches(slow) > 0


def test_a_refilled_pinned_buffer_is_copied_before_it_changes():
    buffer = torch.empty(1 << 22, pin_memory=CUDA)
    batches = DeviceLoader((buffer.fill_(index) for index in range(10)), DEVICE)
    assert [x.mean().item() for x in batches] == list(range(10))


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
        ddp = DistributedDataParallel(model, transfer=transfer, device_ids=[0] if CUDA else None)
        result = gradients(lambda x: ddp(Image(x), lengths=torch.ones(4)), model, x)
        torch.testing.assert_close(result, gradients(alone, alone, x.to(DEVICE)))


def test_diagnose():
    report = diagnose(network(), torch.randn(4, 3, 4, 4), seconds=0)
    assert [finding.kind for finding in report.findings] == ["device"] * CUDA
    assert report.given.allocated > 0
