"""What a job pays once, and what a second job gains from `folder=`.

Each job is a new process, and is timed from before it makes its loader to its epoch's end.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

from benchmarks.caching import BATCH, Row, read_every_page
from benchmarks.recipes import classic, validation, write_photographs
from benchmarks.timing import Setup, compare, drain
from tensorcast import speed_up

OURS = "speed_up(loader, folder=...)"
FIRST = "speed_up(loader)"


def starting(setup: Setup, files: Path) -> Row:
    "From the start of an epoch to its first batch."
    dataset = ImageFolder(files, classic(*validation()))
    dataset.samples *= setup.pick(1_300_000, 9) // len(dataset)
    stock = DataLoader(dataset, BATCH, shuffle=True, num_workers=1)
    loaders = {"speed_up(loader)": speed_up(stock), "stock": stock}
    waits = {name: partial(lambda each: next(iter(each)), x) for name, x in loaders.items()}
    times = setup.in_turns(waits, 5)
    return compare("1.3 million files, the first batch", times, "speed_up(loader)", at_most=1)


_LOADING = """
import psutil, sys, time, torchvision, tensorcast
memory, began = psutil.Process().memory_info().rss, time.perf_counter()
tensorcast._images.loading.load_kernels(sys.argv[1:] or None)
print(time.perf_counter() - began, psutil.Process().memory_info().rss - memory)
"""


def loading_kernels(root: str, case: str, *names: str) -> Row:
    "In a new process. The first has to compile them."
    environment = os.environ | {"NUMBA_CACHE_DIR": f"{root}/{case}"}
    command = [sys.executable, "-c", _LOADING, *names]
    runs = [subprocess.check_output(command, env=environment).split() for _ in range(4)]
    compiling, *loading = (float(seconds) for seconds, _ in runs)
    times = {"loading": loading, "compiling": [compiling] * len(loading)}
    return compare(case, times, "loading", memory=int(runs[-1][1]))


def write_volumes(folder: Path, count: int) -> None:
    import nibabel

    folder.mkdir()
    for index in range(count):
        volume = np.random.default_rng(index).integers(400, size=(128, 128, 96), dtype=np.int16)
        nibabel.save(nibabel.Nifti1Image(volume, np.eye(4)), folder / f"{index}.nii.gz")


def job(files: Path, contender: str) -> float:
    kept = files.with_name(f"{files.name} {contender}")
    if files.name == "volumes":
        from monai import data
        from monai import transforms as steps

        fixed = [steps.LoadImaged("x", ensure_channel_first=True), steps.Spacingd("x", 1.5)]
        pipeline = steps.Compose(
            [*fixed, steps.ScaleIntensityd("x"), steps.RandSpatialCropd("x", 48)]
        )
        began, items = time.perf_counter(), [{"x": str(file)} for file in sorted(files.iterdir())]
        if contender == "PersistentDataset":
            dataset = data.PersistentDataset(items, pipeline, kept)
        else:
            dataset = data.Dataset(items, pipeline)
        loader = data.DataLoader(dataset, 1, batch_size=2)
    else:
        began = time.perf_counter()
        pipeline = classic(*validation())
        loader = DataLoader(ImageFolder(files, pipeline), BATCH, num_workers=1)
    if contender in (OURS, FIRST):
        loader = speed_up(loader, folder=kept if contender == OURS else None)
    drain(loader, read_every_page)
    return time.perf_counter() - began


def jobs(setup: Setup, files: Path, *contenders: str) -> dict[str, list[float]]:
    "The first round fills the folders."
    times: dict[str, list[float]] = {each: [] for each in contenders}
    for each in contenders * setup.pick(4, 3):
        command = [sys.executable, "-W", "ignore", "-m", "benchmarks.keeping", str(files), each]
        times[each].append(float(subprocess.check_output(command).split()[-1]))
    return {each: seconds[1:] for each, seconds in times.items()}


def run(setup: Setup) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as root:
        yield loading_kernels(root, "the kernels for a crop and a resize", "resizing", "floats")
        yield loading_kernels(root, "all kernels")
        jpegs = write_photographs(Path(root, "jpeg"), setup.pick(768, 8))
        yield starting(setup, jpegs)
        times = jobs(setup, jpegs, OURS, FIRST, "stock")
        first = {FIRST: times.pop(FIRST), "stock": times["stock"]}
        yield compare("JPEGs, resize and centre crop", times, OURS, at_most=1 / 4)
        yield compare("JPEGs, resize and centre crop, a first job", first, FIRST, at_most=1 / 0.9)
        write_volumes(volumes := Path(root, "volumes"), setup.pick(24, 2))
        times = jobs(setup, volumes, OURS, "stock", "PersistentDataset")
        yield compare("MONAI volumes", times, OURS, "stock")


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(job(Path(sys.argv[1]), sys.argv[2]))
