"""Batches a second from a worker, and from the host to an accelerator."""

import gc
import itertools
import statistics
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device
from torch.utils.data import DataLoader

from benchmarks.batches import collate_detection, detection_batch, detection_sample
from benchmarks.timing import CONTROL, Setup, compare
from tensorcast import DeviceLoader, map_tensors, pack


def consolidate(samples: list[Any]) -> Any:
    from tensordict import TensorDict

    rows = {str(i): {"image": image, **target} for i, (image, target) in enumerate(samples)}
    return TensorDict(rows).consolidate(share_memory=True)


def drain(loader: Iterable[Any], consume: Callable[[Any], Any] = id) -> None:
    for batch in loader:
        consume(batch)


def descriptors_per_batch(loader: Iterable[Any]) -> int:
    import psutil

    gc.collect()
    batches = iter(loader)
    kept = [next(batches)]
    before = psutil.Process().num_fds()
    kept += itertools.islice(batches, 4)
    return round((psutil.Process().num_fds() - before) / 4)


def per_batch(times: dict[str, list[float]], batches: int) -> dict[str, list[float]]:
    return {name: [each / batches for each in seconds] for name, seconds in times.items()}


def run(setup: Setup) -> Iterator[dict[str, Any]]:
    """Whole epochs are timed, so that no worker gets ahead while another loader is on the clock."""

    def loader(samples: list[Any], batches: int, collate: Any = None) -> DataLoader[Any]:
        data: Any = samples * setup.pick(batches, 5)
        return DataLoader(
            data, len(samples), collate_fn=collate, num_workers=1, persistent_workers=True
        )

    for side, limit in ((64, 1 / 8), (800, None)):
        # Collation makes new tensors, as a real dataset does, so none is in shared memory yet.
        indices, make = list(range(16)), partial(detection_sample, side=side)
        stock = partial(
            loader, indices, 20, lambda rows, make=make: collate_detection([*map(make, rows)])
        )
        loaders = {
            "tensorcast": DeviceLoader(stock(), "cpu"),
            "DataLoader": stock(),
            "tensordict": loader(
                indices, 20, lambda rows, make=make: consolidate([*map(make, rows)])
            ),
        }
        times = setup.in_turns({name: partial(drain, each) for name, each in loaders.items()}, 9)
        descriptors = {name: descriptors_per_batch(each) for name, each in loaders.items()}
        times, case = per_batch(times, 20), f"detection, {side} px"
        yield compare(case, times, against="DataLoader", at_most=limit, descriptors=descriptors)
        yield compare(f"{case}, against consolidate", times, against="tensordict")

    for side, batches, rounds in ((32, 50, 101), (224, 10, 21)):
        stock = partial(loader, [(torch.rand(3, side, side), 1)] * 64, batches)
        loaders = {
            "tensorcast": DeviceLoader(stock(), "cpu"),
            "DataLoader": stock(),
            CONTROL: stock(),
        }
        times = setup.in_turns(
            {name: partial(drain, each) for name, each in loaders.items()}, rounds
        )
        yield compare(
            f"dense, {side} px", per_batch(times, batches), against="DataLoader", at_most=1 / 0.95
        )


def run_on_accelerator(setup: Setup) -> Iterator[dict[str, Any]]:
    device = setup.device

    def pinned(value: Any) -> Any:
        return value if device.type == "cpu" else value.pin_memory()

    batch, packed = detection_batch(), pack(detection_batch())
    contenders = {
        "tensorcast": lambda: pinned(packed).to(device).unpack(),
        "Lightning": lambda: move_data_to_device(map_tensors(pinned, batch), device),
    }
    times = setup.in_turns(contenders, 31, 20)
    yield compare("detection batch, pinned and moved", times, at_most=1 / 5)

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
