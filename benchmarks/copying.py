"""Batches from the host to an accelerator."""

import statistics
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision import models

from benchmarks.batches import detection_batch
from benchmarks.timing import Setup, compare, drain, per_batch
from tensorcast import DeviceLoader, PooledCollate, map_tensors, pack


class Images(Dataset[Any]):
    def __init__(self, count: int, side: int) -> None:
        self.count, self.images = count, torch.rand(16, 3, side, side)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Any:
        return self.images[index % 16], index % 10


def whole_epochs(setup: Setup) -> Iterator[dict[str, Any]]:
    "DeviceLoader beside the usual loop over a pinning DataLoader."
    device, (size, batches, side, workers) = (
        setup.device,
        setup.pick((128, 40, 224, 4), (2, 2, 32, 1)),
    )
    model = models.resnet18(num_classes=10).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)

    def train(batch: Any) -> None:
        with torch.autocast(device.type, enabled=device.type != "cpu"):
            loss = nn.functional.cross_entropy(model(batch[0]), batch[1])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    options = {"num_workers": workers, "persistent_workers": True}
    stock = partial(DataLoader, Images(size * batches, side), size, **options)
    pinning = stock(pin_memory=device.type != "cpu")
    ours = DeviceLoader(stock(pin_memory=device.type != "cpu"), device)
    pooled = stock(pin_memory=device.type != "cpu", collate_fn=PooledCollate())
    for name, step in {"an epoch of loading alone": id, "an epoch of ResNet-18": train}.items():

        def by_hand(batch: Any, step: Any = step) -> None:
            step([x.to(device, non_blocking=True) for x in batch])

        contenders = {
            "tensorcast": partial(drain, ours, step),
            "PooledCollate": partial(drain, pooled, by_hand),
            "pin_memory and .to": partial(drain, pinning, by_hand),
        }
        times = per_batch(setup.in_turns(contenders, 5), batches)
        yield compare(name, times, against="pin_memory and .to", at_most=1.02)


def run_on_accelerator(setup: Setup) -> Iterator[dict[str, Any]]:
    yield from whole_epochs(setup)
    device = setup.device

    def pinned(value: Any) -> Any:
        return value if device.type == "cpu" else value.pin_memory()

    batch = detection_batch()
    contenders = {
        "tensorcast": lambda: pinned(pack(batch)).to(device).unpack(),
        "one by one": lambda: map_tensors(lambda x: pinned(x).to(device, non_blocking=True), batch),
    }
    times = setup.in_turns(contenders, 31, 20)
    yield compare("detection batch, packed, pinned and moved", times, at_most=1 / 5)

    contenders = {
        "tensorcast": partial(drain, DeviceLoader([batch] * 20, device)),
        "one by one": partial(drain, [batch] * 20, lambda _, move=contenders["one by one"]: move()),
    }
    yield compare(
        "detection batch through DeviceLoader", per_batch(setup.in_turns(contenders, 31), 20)
    )

    large, count = (
        pinned(torch.rand(setup.pick((256, 3, 224, 224), (2, 3, 8, 8)))),
        setup.pick(20, 3),
    )
    loader = DeviceLoader([(large,)] * count, device)
    contenders = {
        "tensorcast": partial(drain, loader),
        "pinned copy": partial(drain, [large] * count, lambda x: x.to(device, non_blocking=True)),
    }
    times = per_batch(setup.in_turns(contenders, 9), count)
    yield compare("large batch", times, at_most=1 / 0.9, bytes=large.nbytes)

    matrix = torch.rand(setup.pick((4096, 4096), (8, 8)), device=device)

    def compute(batch: Any) -> None:
        for _ in range(4):
            matrix @ matrix

    count = setup.pick(50, 3)
    contenders = {
        "tensorcast": partial(drain, DeviceLoader([(large,)] * count, device), compute),
        "compute only": partial(drain, range(count), compute),
        "no overlap": partial(
            drain, [large] * count, lambda x: compute(x.to(device, non_blocking=True))
        ),
    }
    times = per_batch(setup.in_turns(contenders, 9), count)
    base = statistics.median(times.pop("compute only"))
    exposed = {name: [each - base for each in seconds] for name, seconds in times.items()}
    yield compare("copy time not hidden by compute", exposed, against="no overlap", at_most=0.1)
