"""What it costs to follow a dataset, and what a second job gains from `folder=`.

Each job is a new process, and is timed from before it makes its loader to its epoch's end.
"""

import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from benchmarks.caching import BATCH, Row, read_every_page, write_photographs
from benchmarks.speeding import classic
from benchmarks.timing import Setup, compare, drain
from tensorcast import CachedDataset, speed_up

OURS = "speed_up(loader, folder=...)"


class Holding(Dataset[Any]):
    def __init__(self, samples: Any) -> None:
        self.samples = samples

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Any:
        return self.samples[index]


def wrapping(setup: Setup, name: str, samples: list[Any], limit: float) -> Row:
    "Making a cache and fetching its first batch, which takes the fingerprint."

    def wrap() -> None:
        next(iter(DataLoader(CachedDataset(Holding(samples)), collate_fn=list)))

    times = setup.in_turns({"CachedDataset": wrap}, 5)
    tracemalloc.start()
    wrap()
    peak, _ = tracemalloc.get_traced_memory()[1], tracemalloc.stop()
    times["the limit"] = [limit] * len(times["CachedDataset"])
    return compare(name, times, "CachedDataset", at_most=1, peak=peak)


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
        began, pipeline = (
            time.perf_counter(),
            classic(transforms.Resize(256), transforms.CenterCrop(224)),
        )
        loader = DataLoader(ImageFolder(files, pipeline), BATCH, num_workers=1)
    drain(speed_up(loader, folder=kept) if contender == OURS else loader, read_every_page)
    return time.perf_counter() - began


def jobs(setup: Setup, files: Path, *contenders: str) -> dict[str, list[float]]:
    "The first round fills the folders."
    times: dict[str, list[float]] = {each: [] for each in contenders}
    for each in contenders * setup.pick(4, 3):
        command = [sys.executable, "-W", "ignore", "-m", "benchmarks.keeping", str(files), each]
        times[each].append(float(subprocess.check_output(command).split()[-1]))
    return {each: seconds[1:] for each, seconds in times.items()}


def run(setup: Setup) -> Iterator[Row]:
    count = setup.pick(1_300_000, 9)
    pairs = [(f"/data/train/n{i % 1000:08}/image_{i}.JPEG", i % 1000) for i in range(count)]
    yield wrapping(setup, "1.3 million (path, label) pairs", pairs, 1.5)
    blobs = [np.random.default_rng(i).bytes(100_000) for i in range(setup.pick(1000, 9))]
    yield wrapping(setup, "100 MB of bytes", blobs, 0.5)
    with tempfile.TemporaryDirectory() as root:
        write_photographs(jpegs := Path(root, "jpeg"), setup.pick(768, 8))
        times = jobs(setup, jpegs, OURS, "stock")
        yield compare("JPEGs, resize and centre crop", times, OURS, at_most=1 / 4)
        write_volumes(volumes := Path(root, "volumes"), setup.pick(24, 2))
        times = jobs(setup, volumes, OURS, "stock", "PersistentDataset")
        yield compare("MONAI volumes", times, OURS, "stock")


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(job(Path(sys.argv[1]), sys.argv[2]))
