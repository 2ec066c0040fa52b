"""Batches from the host to an accelerator."""

import statistics
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device

from benchmarks.batches import detection_batch
from benchmarks.timing import Setup, compare, drain, per_batch
from tensorcast import DeviceLoader, map_tensors, pack


def run_on_accelerator(setup: Setup) -> Iterator[dict[str, Any]]:
    device = setup.device

    def pinned(value: Any) -> Any:
        return value if device.type == "cpu" else value.pin_memory()

    batch = detection_batch()
    contenders = {
        "tensorcast": lambda: pinned(pack(batch)).to(device).unpack(),
        "Lightning": lambda: move_data_to_device(map_tensors(pinned, batch), device),
    }
    times = setup.in_turns(contenders, 31, 20)
    yield compare("detection batch, packed, pinned and moved", times, at_most=1 / 5)

    contenders = {
        "tensorcast": partial(drain, DeviceLoader([batch] * 20, device)),
        "Lightning": partial(drain, [batch] * 20, lambda _, move=contenders["Lightning"]: move()),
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
