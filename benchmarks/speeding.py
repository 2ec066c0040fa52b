"""`speed_up` on a user's unchanged ImageFolder and Compose, from one worker, over later epochs.

`python -m benchmarks.speeding WORD ...` prints the rows whose names have one of the words, and
records nothing.
"""

import gc
import os
import sys
import tempfile
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_sample_images
from torch.utils.data import DataLoader, TensorDataset
from torchvision import io, transforms
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from benchmarks.caching import BATCH, Row, read_every_page, write_digits, write_photographs
from benchmarks.timing import Setup, compare, drain, per_batch
from tensorcast import TensorcastWarning, speed_up

MEAN, STD, ROUNDS = [0.45] * 3, [0.22] * 3, 9
EXACT, ROUGH = "speed_up(loader)", "speed_up(loader, exact=False)"


def classic(*steps: Any) -> Any:
    return transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(MEAN, STD)])


def loader_of(dataset: Any, **options: Any) -> DataLoader[Any]:
    return DataLoader(dataset, BATCH, shuffle=True, num_workers=1, **options)


def torchvisions_fastest(folder: Path, *steps: Any) -> ImageFolder:
    "`decode_image`, then v2 on uint8 tensors."
    floats = [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
    return ImageFolder(folder, v2.Compose([*steps, *floats]), loader=io.decode_image)


def with_opencv(folder: Path, kind: str) -> ImageFolder:
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
    import albumentations as a
    import cv2

    cv2.setNumThreads(0)
    steps = {
        "small": [a.Pad(4), a.RandomCrop(32, 32), a.HorizontalFlip()],
        "training": [a.RandomResizedCrop((224, 224)), a.HorizontalFlip()],
        "validation": [a.SmallestMaxSize(256), a.CenterCrop(224, 224)],
    }[kind]
    pipeline = a.Compose([*steps, a.Normalize(MEAN, STD), a.ToTensorV2()])
    read = partial(cv2.imread, flags=cv2.IMREAD_COLOR_RGB)
    return ImageFolder(folder, lambda image: pipeline(image=image)["image"], loader=read)


def epoch(loader: Any) -> None:
    drain(loader, read_every_page)


def measure(
    setup: Setup,
    name: str,
    stock: Any,
    floors: tuple[float | None, ...] = (None,),  # One for each of the two calls that is timed
    peers: dict[str, Any] | None = None,
    first: bool = False,
    **options: Any,
) -> Iterator[Row]:
    "Times are for one item."
    ours = {EXACT: speed_up(stock, **options), ROUGH: speed_up(stock, exact=False, **options)}
    ours = dict(list(ours.items())[: len(floors)])
    loaders = {**ours, "stock": stock, **{k: loader_of(v) for k, v in (peers or {}).items()}}
    epochs = {each: partial(epoch, loader) for each, loader in loaders.items()}
    if first:  # Another bound gives another cache
        epochs["first"] = lambda: epoch(speed_up(stock, max_bytes=1e10))
    times = per_batch(setup.in_turns(epochs, ROUNDS), len(stock.dataset))
    first_times = {EXACT: times.pop("first", []), "stock": times["stock"]}
    for (call, loader), floor in zip(ours.items(), floors, strict=True):
        held = loader.dataset._cache.usage()[1]
        yield compare(name, times, call, "stock", floor and 1 / floor, held=held)
    if first:
        yield compare(f"{name}, first epoch", first_times, EXACT, at_most=1 / 0.9)


def write_large(folder: Path, count: int) -> None:
    "Photographs of 4000 × 3000, enlarged from scikit-learn's, with a camera's noise."
    noise = np.random.default_rng(0).integers(-4, 5, (3000, 4000, 3), np.int16)
    for number, pixels in enumerate(load_sample_images().images):
        large = np.array(Image.fromarray(pixels).resize((4000, 3000))) + noise
        (folder / str(number)).mkdir(parents=True)
        Image.fromarray(large.clip(0, 255).astype(np.uint8)).save(
            first := folder / f"{number}/0.jpg"
        )
        for copy in range(1, count // 2):
            os.link(first, first.with_stem(str(copy)))


def in_fastai(setup: Setup, name: str, folder: Path, step: str, size: int) -> Iterator[Row]:
    "Without the batch transforms, which a GPU would run."
    from fastai.vision import all as vision

    from tensorcast.fastai import CacheItems

    options = {"valid_pct": 0.05, "seed": 0, "bs": setup.pick(BATCH, 4), "num_workers": 1}
    dls = vision.ImageDataLoaders.from_folder(
        folder, item_tfms=getattr(vision, step)(size), **options
    )
    dls.train.after_batch = vision.Pipeline()

    def cached(exact: bool) -> Any:
        learn = vision.Learner(dls, torch.nn.Linear(1, 1), cbs=(ours := CacheItems(exact=exact)))
        learn.dl, learn.one_batch = dls.train, lambda index, batch: read_every_page(batch)
        return ours.all_batches

    calls = {"CacheItems()": cached(True), "CacheItems(exact=False)": cached(False)}
    times = setup.in_turns({**calls, "stock": partial(epoch, dls.train)}, ROUNDS)
    for call, floor in zip(calls, (None, 1 / 2), strict=True):
        yield compare(name, per_batch(times, dls.train.n), call, "stock", floor)


def in_memory(setup: Setup, name: str, dataset: Any, workers: int) -> Iterator[Row]:
    "A whole first epoch, with the call."
    stock = DataLoader(dataset, BATCH, shuffle=True, num_workers=workers)
    times = setup.in_turns(
        {EXACT: lambda: drain(speed_up(stock)), "stock": partial(drain, stock)}, 9
    )
    yield compare(name, per_batch(times, len(dataset)), EXACT, at_most=1 / 0.9)


def run(setup: Setup, words: tuple[str, ...] = ("",)) -> Iterator[Row]:
    from timm.data import create_transform

    crop, flip = transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()
    with tempfile.TemporaryDirectory() as root, warnings.catch_warnings():
        warnings.simplefilter("ignore", TensorcastWarning)  # One row has a full cache
        jpegs, pngs, large = (Path(root, name) for name in ("jpeg", "png", "large"))
        write_photographs(jpegs, setup.pick(768, 40))
        write_digits(pngs, setup.pick(3594, 40))

        def row(folder: Path, steps: Any, *floors: Any, peers: Any = None, **options: Any) -> Any:
            def rows(name: str) -> Iterator[Row]:
                if not folder.exists():
                    write_large(folder, setup.pick(32, 2))
                persistent = options.pop("persistent", False)
                stock = loader_of(ImageFolder(folder, steps), persistent_workers=persistent)
                others = peers and {
                    "torchvision's fastest": torchvisions_fastest(folder, *peers[1:]),
                    "albumentations": with_opencv(folder, peers[0]),
                }
                return measure(setup, name, stock, floors, others, bool(peers), **options)

            return rows

        small = ["small", v2.RandomCrop(32, 4), v2.RandomHorizontalFlip()]
        training = ["training", v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()]
        validation = ["validation", v2.Resize(256), v2.CenterCrop(224)]
        centre = classic(transforms.Resize(256), transforms.CenterCrop(224))
        rand_augment = create_transform(224, is_training=True, auto_augment="rand-m9-mstd0.5")
        jitter = classic(crop, flip, transforms.ColorJitter(0.4, 0.4, 0.4, 0.1))
        v2_steps = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
        count = setup.pick(20_000, 64)
        tensors = TensorDataset(torch.rand(count, 64), torch.arange(count))
        rows = {
            "32 px PNGs, padded crop and flip": row(
                pngs, classic(transforms.RandomCrop(32, 4), flip), 4.5, peers=small
            ),
            "JPEGs, random crop and flip": row(jpegs, classic(crop, flip), 2, 3.2, peers=training),
            "JPEGs, resize and centre crop": row(jpegs, centre, 7, peers=validation),
            "random crops, persistent workers": row(
                jpegs, classic(crop, flip), 2.6, 4.3, persistent=True
            ),
            "random crops, no room for a cache": row(
                jpegs, classic(crop, flip), 1.2, 1.6, max_bytes=1
            ),
            "random crops, in v2": row(jpegs, v2.Compose(training[1:] + v2_steps), None, None),
            "timm's recipe with RandAugment": row(jpegs, rand_augment, None, None),
            "random crops with ColorJitter": row(jpegs, jitter, None, None),
            "12-megapixel JPEGs, random crops": row(large, classic(crop, flip), None, None),
            "a TensorDataset, first epoch": partial(in_memory, setup, dataset=tensors, workers=0),
            "strings, first epoch": partial(in_memory, setup, dataset=["text"] * count, workers=1),
            "fastai, RandomResizedCrop(224)": partial(
                in_fastai, setup, folder=jpegs, step="RandomResizedCrop", size=224
            ),
            "fastai, Resize(460)": partial(in_fastai, setup, folder=jpegs, step="Resize", size=460),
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
