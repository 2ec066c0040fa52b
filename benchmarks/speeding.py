"""`speed_up` on users' unchanged datasets, from one worker, over the first and later epochs.

`python -m benchmarks.speeding WORD ...` prints the rows whose names have one of the words, and
records nothing.
"""

import gc
import itertools
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from benchmarks import recipes
from benchmarks.caching import BATCH, Row, read_every_page
from benchmarks.recipes import classic, small, training, validation, write_photographs
from benchmarks.timing import Setup, compare, drain, per_batch
from tensorcast import TensorcastWarning, speed_up
from tensorcast._images.loading import load_kernels

ROUNDS = 3
OURS = "speed_up(loader)"
_BOUNDS = itertools.count(10**10)  # Each bound gives another cache


def epoch(loader: Any) -> None:
    drain(loader, read_every_page)


def measure(
    setup: Setup,
    name: str,
    dataset: Any,
    floor: float | None = None,
    peers: dict[str, Any] | None = None,
    max_bytes: int | None = None,
    exact: bool = True,
    **options: Any,
) -> Iterator[Row]:
    "Times are for one item."
    options = {"batch_size": BATCH, "shuffle": True, "num_workers": 1} | options
    stock = DataLoader(dataset, **options)

    def with_empty_cache() -> Any:
        return speed_up(stock, exact=exact, max_bytes=max_bytes or next(_BOUNDS))

    ours = with_empty_cache()
    loaders = {OURS: ours, "stock": stock}
    loaders |= {peer: DataLoader(each, **options) for peer, each in (peers or {}).items()}
    epochs = {each: partial(epoch, loader) for each, loader in loaders.items()}
    if not stock.persistent_workers:
        epochs["first"] = lambda: epoch(with_empty_cache())
    times = per_batch(setup.in_turns(epochs, ROUNDS), len(dataset))
    first = times.pop("first", None)
    held = ours.dataset._fetch_cache.store.usage().nbytes
    yield compare(name, times, OURS, "stock", floor and 1 / floor, held=held)
    if first:
        first_times = {OURS: first, "stock": times["stock"]}
        yield compare(f"{name}, first epoch", first_times, OURS, at_most=1 / 0.9)


def in_memory(setup: Setup, name: str, dataset: Any, workers: int) -> Iterator[Row]:
    "A whole first epoch, with the call."
    stock = DataLoader(dataset, BATCH, shuffle=True, num_workers=workers)
    epochs = {OURS: lambda: drain(speed_up(stock)), "stock": partial(drain, stock)}
    yield compare(name, per_batch(setup.in_turns(epochs, 15), len(dataset)), OURS, at_most=1 / 0.9)


def run(setup: Setup, words: tuple[str, ...] = ("",)) -> Iterator[Row]:
    load_kernels()  # A job pays for that once, and `keeping` times it
    with tempfile.TemporaryDirectory() as root, warnings.catch_warnings():
        warnings.simplefilter("ignore", TensorcastWarning)  # One row has a full cache

        def folder(name: str, count: int, *form: Any) -> Callable[[], Path]:
            return cache(partial(write_photographs, Path(root, name), count, *form))

        jpegs = folder("jpeg", setup.pick(1280, 40))
        fewer = folder("fewer", setup.pick(640, 8))
        few = folder("few", setup.pick(192, 8))
        grey = folder("grey", setup.pick(192, 8), (1024, 1024), "png", "L")
        pngs = folder("png", setup.pick(10_240, 40), (32, 32), "png")
        large = folder("large", setup.pick(32, 2), (4000, 3000))

        def with_peers(name: str, files: Path, steps: Any, floor: float, **options: Any) -> Any:
            peers = {
                "torchvision's fastest": recipes.on_tensors(files, steps),
                "albumentations": recipes.with_opencv(files, steps),
            }
            return row(name, ImageFolder(files, classic(*steps())), floor, peers, **options)

        def recipe(
            files: Callable[[], Path], steps: Callable[[], Any], *floor: float, **options: Any
        ) -> Callable[[str], Iterator[Row]]:
            return lambda name: row(name, ImageFolder(files(), steps()), *floor, **options)

        def crops() -> ImageFolder:
            return ImageFolder(jpegs(), classic(*training()))

        row = partial(measure, setup)
        in_v2 = v2.Compose([*training(v2), v2.ToImage(), *recipes.v2_floats()])
        auto_augment = transforms.AutoAugment(transforms.AutoAugmentPolicy.CIFAR10)
        count = setup.pick(20_000, 64)
        tensors = TensorDataset(torch.rand(count, 64), torch.arange(count))
        rows: dict[str, Callable[[str], Iterator[Row]]] = {
            "JPEGs, random crop and flip": lambda x: with_peers(x, jpegs(), training, 5.5),
            "JPEGs, resize and centre crop": lambda x: with_peers(x, jpegs(), validation, 10),
            "32 px PNGs, padded crop and flip": lambda x: with_peers(
                x, pngs(), small, 4.2, batch_size=128
            ),
            "32 px arrays in memory": lambda x: row(x, recipes.cifar(pngs()), 3.8, batch_size=128),
            "an image and its mask": lambda x: row(x, recipes.paired(jpegs()), 3.6),
            "OpenCV and albumentations": lambda x: row(x, recipes.kaggle(jpegs()), 3),
            "Hugging Face's with_transform": lambda x: row(x, recipes.hugging_face(jpegs()), 4),
            "decode_image and v2": lambda x: row(x, recipes.on_tensors(jpegs(), training), 4),
            "random crops, no room for a cache": lambda x: row(x, crops(), 1.7, max_bytes=1),
            "random crops, persistent workers": lambda x: row(x, crops(), persistent_workers=True),
            "random crops, in v2": lambda x: row(x, ImageFolder(fewer(), in_v2)),
            "recipe: ColorJitter": recipe(fewer, recipes.jitter, 5),
            "recipe: TrivialAugment": recipe(fewer, recipes.trivial, 4.2),
            "recipe: timm's RandAugment": recipe(fewer, recipes.timms, 4),
            "recipe: torchvision's RandAugment": recipe(fewer, recipes.rand_augment, 4),
            "recipe: torchvision's reference, in v2": recipe(fewer, recipes.reference_v2, 4),
            "recipe: two views": recipe(fewer, recipes.two_views, 4),
            "recipe: eight views": recipe(few, recipes.multi_crop, 4),
            "recipe: SimCLR": recipe(few, recipes.simclr),
            "recipe: SimCLR, exact=False": recipe(few, recipes.simclr, 4, exact=False),
            "recipe: X-rays": recipe(grey, recipes.x_rays, 4),
            "recipe: detection": lambda x: row(x, recipes.detection(few()), 4),
            "recipe: AutoAugment at 32 px": lambda x: row(
                x, recipes.cifar(pngs(), auto_augment), batch_size=128
            ),
            "12 megapixels, centre crop": lambda x: row(
                x, ImageFolder(large(), classic(*validation())), batch_size=8
            ),
            "12 megapixels, random crops": lambda x: row(
                x, ImageFolder(large(), classic(*training())), batch_size=8
            ),
            "a TensorDataset, first epoch": lambda x: in_memory(setup, x, tensors, 0),
            "strings, first epoch": lambda x: in_memory(setup, x, ["text"] * count, 1),
        }
        for name, results in rows.items():
            if any(word in name for word in words):
                yield from results(name)
                gc.collect()


if __name__ == "__main__":
    torch.set_num_threads(1)
    for result in run(Setup(torch.device("cpu")), tuple(sys.argv[1:]) or ("",)):
        times = {name: round(seconds * 1e6) for name, seconds in result["seconds"].items()}
        print(
            f"{result['case']}, {result['subject']}: {1 / result['ratio']:.2f}× {times} µs",
            flush=True,
        )
