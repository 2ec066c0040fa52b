"""Batches from one worker to a consumer that reads every page of them."""

import ctypes
import gc
import io
import os
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib.resources import files
from multiprocessing import resource_tracker
from typing import Any, NamedTuple

import numpy as np
import optree
import psutil
import torch
from PIL import Image
from spdl.pipeline import SharedMemorySegmentPool, iterate_in_subprocess
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2

from benchmarks.batches import collate_detection, detection_sample
from benchmarks.timing import Setup, compare, drain, per_batch
from tensorcast import DeviceLoader

MEMORY = ctypes.c_char * (1 << 40)
NO_SLOWER = 1 / 0.95


class Made(Dataset[Any]):
    def __init__(self, count: int, make: Callable[[int], Any]) -> None:
        self.count, self.make = count, make

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Any:
        return self.make(index)


class Case(NamedTuple):
    sample: Callable[[int], Any]
    size: int  # Samples in a batch
    batches: int  # In an epoch
    speed: float | None  # The target, as a multiple of the stock loader's
    collate: Callable[[Any], Any] | None = None

    def loader(self, **options: Any) -> DataLoader[Any]:
        options = {"collate_fn": self.collate, **options}
        return DataLoader(Made(self.size * self.batches, self.sample), self.size, **options)


def cases() -> dict[str, Case]:
    large, small = torch.rand(64, 3, 224, 224).unbind(), torch.rand(128, 3, 32, 32).unbind()
    tokens = [{name: torch.arange(512) for name in ("ids", "mask", "labels")} for _ in range(32)]
    arrays = [np.ones(1 << 18, np.float32) for _ in range(8)]
    folder = files("sklearn.datasets.images")
    jpegs = [(folder / name).read_bytes() for name in ("china.jpg", "flower.jpg")]
    crop = v2.Compose([v2.RandomResizedCrop(224), v2.ToImage(), v2.ToDtype(torch.float32, True)])

    def decode(index: int) -> Any:
        return crop(Image.open(io.BytesIO(jpegs[index % 2]))), index

    return {
        "64 float images, 224 px": Case(lambda i: (large[i % 64], i), 64, 20, 4),
        "128 images, 32 px": Case(lambda i: (small[i % 128], i), 128, 100, 2.5),
        "32 × 512 tokens, three fields": Case(lambda i: tokens[i % 32], 32, 100, 2.5),
        "detection, 64 px": Case(detection_sample, 16, 30, 25, collate_detection),
        "detection, 800 px": Case(
            partial(detection_sample, side=800), 16, 20, 2.5, collate_detection
        ),
        "eight NumPy arrays of 1 MiB": Case(lambda i: arrays[i % 8], 8, 30, 5, list),
        "JPEGs, decoded and cropped": Case(decode, 32, 10, None),
    }


def read_every_page(batch: Any) -> None:
    for leaf in optree.tree_leaves(batch):
        address = leaf.data_ptr() if isinstance(leaf, torch.Tensor) else leaf.ctypes.data
        memoryview(MEMORY.from_address(address))[: leaf.nbytes : 4096].tobytes()


def with_spdl(case: Case) -> Iterable[Any]:
    nbytes = sum(leaf.nbytes for leaf in optree.tree_leaves(next(iter(case.loader()))))
    arena = SharedMemorySegmentPool(segment_size=nbytes * 9 // 8 + (1 << 16), count=6)
    return iterate_in_subprocess(case.loader, mp_context="fork", daemon=True, arena=arena)


def silence_the_resource_tracker() -> None:
    "Python's tracker prints a traceback for each segment that SPDL unregisters twice."
    stderr = os.dup(2)
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
        resource_tracker.ensure_running()
    os.dup2(stderr, 2)
    os.close(stderr)


def cpu_seconds() -> float:
    "Of this process and its workers."
    workers = (sum(child.cpu_times()[:2]) for child in psutil.Process().children())
    return time.process_time() + sum(workers)


def costs(build: Callable[[], Iterable[Any]], batches: int) -> dict[str, float]:
    "Of one loader running alone: CPU seconds for a batch, and the most shared memory in use."
    gc.collect()
    before, used = psutil.virtual_memory().shared, []
    loader = build()
    drain(loader, lambda b: (read_every_page(b), used.append(psutil.virtual_memory().shared)))
    start, end, epochs = cpu_seconds(), time.perf_counter() + 1, 0
    while time.perf_counter() < end:  # A worker's clock ticks only a hundred times a second
        drain(loader, read_every_page)
        epochs += 1
    return {"cpu": (cpu_seconds() - start) / epochs / batches, "shared": max(used) - before}


def measure(setup: Setup, name: str, case: Case) -> Iterator[dict[str, Any]]:
    """Whole epochs are timed, so that no worker gets ahead while another loader is on the clock."""

    def timed(epochs: dict[str, Callable[[], Any]], rounds: int) -> dict[str, list[float]]:
        return per_batch(setup.in_turns(epochs, rounds), case.batches)

    stock = partial(case.loader, num_workers=1, persistent_workers=True)
    builders = {
        "tensorcast": lambda: DeviceLoader(stock(), "cpu"),
        "DataLoader": stock,
        "SPDL": partial(with_spdl, case),
    }
    notes = {each: costs(build, case.batches) for each, build in builders.items()}
    epochs = {each: partial(drain, build(), read_every_page) for each, build in builders.items()}
    if case.speed is None:
        epochs["sends nothing"] = partial(drain, stock(collate_fn=len))
    times = timed(epochs, 11)
    del epochs
    limit = 1 / case.speed if case.speed else NO_SLOWER
    yield compare(name, times, against="DataLoader", at_most=limit, **notes)
    yield compare(f"{name}, against SPDL", times, against="SPDL", at_most=1)
    if case.speed is None:
        against = "sends nothing"
        yield compare(f"{name}, against sending nothing", times, against=against, at_most=NO_SLOWER)

    fresh = case.loader(num_workers=1)
    loaders = {"tensorcast": DeviceLoader(fresh, "cpu"), "DataLoader": fresh}
    times = timed({each: partial(drain, it, read_every_page) for each, it in loaders.items()}, 5)
    yield compare(f"{name}, a new worker each epoch", times, at_most=NO_SLOWER)


def keep_all(loader: Iterable[Any]) -> None:
    kept = []
    drain(loader, lambda batch: (read_every_page(batch), kept.append(batch)))


def run(setup: Setup) -> Iterator[dict[str, Any]]:
    silence_the_resource_tracker()
    everything = cases()
    for name, case in everything.items():
        yield from measure(setup, name, case._replace(batches=setup.pick(case.batches, 2)))

    unfavourable = {
        "64 float images, every batch kept": (everything["64 float images, 224 px"], keep_all),
        "32 strings and no tensor": (Case(str, 32, 500, None), drain),
    }
    for name, (case, consume) in unfavourable.items():
        stock = partial(case.loader, num_workers=1, persistent_workers=True)
        loaders = {"tensorcast": DeviceLoader(stock(), "cpu"), "DataLoader": stock()}
        times = setup.in_turns({each: partial(consume, it) for each, it in loaders.items()}, 11)
        yield compare(name, per_batch(times, case.batches), at_most=NO_SLOWER)
