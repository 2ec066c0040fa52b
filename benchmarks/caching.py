"""Epochs over folders of real files, from one worker that is not persistent.

`python -m benchmarks.caching WORD ...` prints the rows whose names have one of the words, and
records nothing.
"""

import gc
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from benchmarks.recipes import write_photographs
from benchmarks.timing import Setup, compare
from tensorcast import CachedDataset, PooledCollate, named_tensors
from tensorcast._cache.encoding import encode
from tensorcast._images.loading import load_kernels

Epoch = Callable[[Callable[[Any], Any]], None]  # Gives each batch of one epoch to a function
Row = dict[str, Any]
BATCH, ROUNDS, FIRST_EPOCH = 32, 3, 0.9
LIST = "a Python list"


class Listed(Dataset[Any]):
    "The peer, which fills a list before training, as MONAI's `CacheDataset` does."

    def __init__(self, items: list[Any], transform: Any = None) -> None:
        self.items = items
        self.transform = transform

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> Any:
        return self.transform(self.items[index]) if self.transform else self.items[index]


def through(loader: Any) -> Epoch:
    def epoch(consume: Callable[[Any], Any]) -> None:
        for batch in loader:
            consume(batch)

    return epoch


class TorchWork:
    "Each of its three methods builds one contender. `nbytes` gets the size of what that holds."

    ours = "CachedDataset(version=...)"
    version: int | None = 1

    def __init__(self, folder: Path, fixed: list[Any], random: list[Any]) -> None:
        self.whole = ImageFolder(folder, v2.Compose(fixed + random))
        self.fixed = ImageFolder(folder, v2.Compose(fixed) if fixed else None)
        augment = v2.Compose(random) if random else None
        self.transform = augment and (lambda item: (augment(item[0]), item[1]))
        self.loader = partial(DataLoader, batch_size=BATCH, shuffle=bool(random), num_workers=1)
        self.count = len(self.whole)

    def stock(self) -> Epoch:
        return through(self.loader(self.whole))

    def listed(self) -> Epoch:
        items = list(self.fixed)
        self.nbytes = lambda: sum(len(encode(item)) for item in items)
        return through(self.loader(Listed(items, self.transform)))

    def cached(self) -> Epoch:
        dataset = CachedDataset(self.fixed, self.transform, version=self.version)
        self.nbytes = lambda: stored_bytes(dataset)
        return through(self.loader(dataset, collate_fn=PooledCollate()))


class FastaiWork:
    "Without the batch transforms, which a GPU would run, unless `augments`."

    listed = None

    def __init__(
        self, folder: Path, training: bool, step: Any, augments: bool = False, **options: Any
    ) -> None:
        from fastai.vision import all as vision

        self.dls = vision.ImageDataLoaders.from_folder(
            folder,
            valid_pct=0.05 if training else 0.95,
            seed=0,
            bs=BATCH,
            num_workers=1,
            item_tfms=step and getattr(vision, step[0])(*step[1:]),
            batch_tfms=vision.aug_transforms() if augments else None,
        )
        self.loader = self.dls[0 if training else 1]
        if not augments:
            self.loader.after_batch = vision.Pipeline()
        self.count = self.loader.n
        self.options = options
        self.ours = f"CacheItems({'version=...' if options else ''})"

    def stock(self) -> Epoch:
        return through(self.loader)

    def cached(self) -> Epoch:
        from fastai.learner import Learner

        from tensorcast.fastai import CacheItems

        callback = CacheItems(max_bytes=1e10, **self.options)  # A bound gives a cache of its own
        learn = Learner(self.dls, nn.Linear(1, 1), cbs=callback)
        self.nbytes = lambda: stored_bytes(callback)

        def epoch(consume: Callable[[Any], Any]) -> None:
            learn.dl = self.loader
            learn.one_batch = lambda index, batch: consume(batch)
            callback.all_batches()

        return epoch


def stored_bytes(cache: Any) -> int:
    found = re.search(r"([\d,]+) bytes, not full", repr(cache))
    assert found, cache
    return int(found[1].replace(",", ""))


def read_every_page(batch: Any) -> None:
    for _, tensor in named_tensors(batch):
        torch.Tensor.as_subclass(tensor, torch.Tensor).flatten()[::1024].sum()


def own_memory(process: psutil.Process) -> int:
    "What it has in memory, apart from mapped files."
    memory = process.memory_info()
    return memory.rss - memory.shared


def watched(epoch: Epoch) -> dict[str, float]:
    "Seconds to an epoch's first batch, and the most that its worker adds to what it inherits."
    parent, times, sizes = psutil.Process(), [], [0]
    others, inherited = parent.children(), own_memory(parent)

    def look(batch: Any) -> None:
        times.append(time.perf_counter())
        sizes.extend(own_memory(p) - inherited for p in parent.children() if p not in others)

    start = time.perf_counter()
    epoch(look)
    return {"first_batch": times[0] - start, "worker": max(sizes)}


def measure(setup: Setup, name: str, work: Any, speed: float) -> Iterator[Row]:
    "Times are for one item. `first_batch` counts from before the contender is built."
    epochs, notes = {}, {}
    builders = {"stock": work.stock, "tensorcast": work.cached, LIST: work.listed}
    for each, build in builders.items():
        if build is None:
            continue
        work.nbytes, start = int, time.perf_counter()
        epoch = build()
        built = time.perf_counter() - start
        first = watched(epoch)
        later = watched(epoch) if each == "tensorcast" else first
        notes[each] = later | {"first_batch": built + first["first_batch"], "held": work.nbytes()}
        epochs[each] = partial(epoch, read_every_page)

    def first_epoch() -> None:
        work.cached()(read_every_page)

    times = setup.in_turns({**epochs, "first epoch": first_epoch}, ROUNDS)
    times = {each: [s / work.count for s in seconds] for each, seconds in times.items()}
    first = {"tensorcast": times.pop("first epoch"), "stock": times["stock"]}
    yield compare(name, times, against="stock", at_most=1 / speed, ours=work.ours, **notes)
    if LIST in times:
        yield compare(f"{name}, against a list", times, against=LIST, at_most=1, ours=work.ours)
    yield compare(f"{name}, first epoch", first, at_most=1 / FIRST_EPOCH, ours=work.ours)


def ten_times(setup: Setup, folder: Path, fixed: list[Any]) -> Iterator[Row]:
    larger = write_photographs(folder.with_name("ten times"), setup.pick(3200, 40))
    smaller = write_photographs(folder.with_name("a tenth"), setup.pick(320, 4))
    works = {"tensorcast": TorchWork(larger, fixed, []), "a tenth": TorchWork(smaller, fixed, [])}
    for work in works.values():
        work.version = None
    epochs = {each: work.cached() for each, work in works.items()}
    times = setup.in_turns({each: partial(e, read_every_page) for each, e in epochs.items()}, 5)
    times = {each: [s / works[each].count for s in seconds] for each, seconds in times.items()}
    notes = {each: watched(epochs[each]) | {"held": work.nbytes()} for each, work in works.items()}
    yield compare("ten times the items", times, at_most=1.1, ours="CachedDataset", **notes)


def run(setup: Setup, words: tuple[str, ...] = ("",)) -> Iterator[Row]:
    centre, to_tensor = [v2.Resize(256), v2.CenterCrop(224)], [v2.PILToTensor()]
    floats = [v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.45] * 3, [0.22] * 3)]
    flip = [v2.RandomHorizontalFlip(), *to_tensor, *floats]
    load_kernels()  # A job pays for that once, and `keeping` times it
    with tempfile.TemporaryDirectory() as root:
        jpegs, pngs = Path(root, "jpeg"), Path(root, "png")
        write_photographs(jpegs, setup.pick(768, 40))
        write_photographs(pngs, setup.pick(3594, 40), (32, 32), "png")

        def row(speed: float, work: Any, *args: Any) -> Any:
            return lambda name: measure(setup, name, work(*args), speed)

        rows = {
            "JPEG validation, uint8": row(9, TorchWork, jpegs, centre + to_tensor, []),
            "JPEG training, RandomResizedCrop": row(
                1.6, TorchWork, jpegs, [], [v2.RandomResizedCrop(224), *flip]
            ),
            "PNG validation": row(4.5, TorchWork, pngs, to_tensor + floats, []),
            "ten times the items": lambda _: ten_times(setup, jpegs, centre + to_tensor),
            "fastai, RandomResizedCrop(224)": row(
                3, FastaiWork, jpegs, True, ("RandomResizedCrop", 224)
            ),
            "fastai, Resize(224), validation": row(3, FastaiWork, jpegs, False, ("Resize", 224)),
            "fastai, Resize(224), squished": row(
                3, FastaiWork, jpegs, True, ("Resize", 224, "squish")
            ),
            "fastai, Resize(460)": row(1.4, FastaiWork, jpegs, True, ("Resize", 460)),
            "fastai, Resize(224), aug_transforms": row(
                1, FastaiWork, jpegs, True, ("Resize", 224), True
            ),
            "fastai, 32 px PNGs": row(2.1, FastaiWork, pngs, True, None),
            "fastai, 32 px PNGs, kept whole": row(
                2.1, partial(FastaiWork, version=1), pngs, True, None
            ),
        }
        for name, results in rows.items():
            if any(word in name for word in words):
                yield from results(name)
                gc.collect()  # A Learner is a cycle, and holds its cache until then


if __name__ == "__main__":
    from benchmarks.__main__ import line

    torch.set_num_threads(1)
    for result in run(Setup(torch.device("cpu")), tuple(sys.argv[1:]) or ("",)):
        print(line(result), flush=True)
