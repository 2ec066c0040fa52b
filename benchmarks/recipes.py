"""Datasets as people write them, on folders of distinct files. Equal files would share an entry."""

import os
import random
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_sample_images
from torch.utils.data import Dataset
from torchvision import io
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.transforms import functional as F
from torchvision.transforms import v2

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
MEAN = [0.485, 0.456, 0.406]
STD = [0.229, 0.224, 0.225]


def write_photographs(
    folder: Path, count: int, size: tuple[int, int] | None = None, suffix: str = "jpg"
) -> Path:
    "Crops of about 470 × 365 from scikit-learn's two photographs, or those at another `size`."
    generator = np.random.default_rng(0)
    photographs = load_sample_images().images
    for index in range(count):
        width, height, left, top = generator.integers([440, 340, 0, 0], [500, 390, 140, 37])
        image = Image.fromarray(photographs[index % 2][top : top + height, left : left + width])
        if size:
            image = image.resize(size)
        (folder / str(index % 2)).mkdir(parents=True, exist_ok=True)
        image.save(folder / f"{index % 2}/{index}.{suffix}", quality=90)
    return folder


def paths_in(folder: Path) -> list[str]:
    return [str(path) for path in sorted(folder.glob("*/*"))]


class Mapped(Dataset[Any]):
    def __init__(self, rows: Sequence[Any], make: Callable[[Any], Any]) -> None:
        self.rows = rows
        self.make = make

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Any:
        return self.make(self.rows[index])


def classic(*steps: Any) -> Any:
    return v1.Compose([*steps, v1.ToTensor(), v1.Normalize(MEAN, STD)])


def training(lib: Any = v1) -> list[Any]:
    return [lib.RandomResizedCrop(224), lib.RandomHorizontalFlip()]


def validation(lib: Any = v1) -> list[Any]:
    return [lib.Resize(256), lib.CenterCrop(224)]


def small(lib: Any = v1) -> list[Any]:
    return [lib.RandomCrop(32, 4), lib.RandomHorizontalFlip()]


def v2_floats() -> list[Any]:
    return [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]


def on_tensors(folder: Path, steps: Callable[[Any], list[Any]]) -> ImageFolder:
    "torchvision's fastest: `decode_image`, and then v2 on uint8 tensors."
    return ImageFolder(folder, v2.Compose([*steps(v2), *v2_floats()]), loader=io.decode_image)


def _albumentations(steps: Callable[[Any], list[Any]]) -> Any:
    import albumentations as a
    import cv2

    cv2.setNumThreads(0)
    equivalents = {
        small: [a.Pad(4), a.RandomCrop(32, 32), a.HorizontalFlip()],
        training: [a.RandomResizedCrop((224, 224)), a.HorizontalFlip()],
        validation: [a.SmallestMaxSize(256), a.CenterCrop(224, 224)],
    }
    return a.Compose([*equivalents[steps], a.Normalize(MEAN, STD), a.ToTensorV2()], seed=0)


def with_opencv(folder: Path, steps: Callable[[Any], list[Any]]) -> ImageFolder:
    "albumentations at its fastest, with no conversion from BGR."
    import cv2

    pipeline = _albumentations(steps)
    read = partial(cv2.imread, flags=cv2.IMREAD_COLOR_RGB)
    return ImageFolder(folder, lambda image: pipeline(image=image)["image"], loader=read)


def kaggle(folder: Path) -> Mapped:
    import cv2

    pipeline = _albumentations(training)

    def item(path: str) -> Any:
        image = cv2.cvtColor(cv2.imread(path), cv2.COLOR_BGR2RGB)
        return pipeline(image=image)["image"].float(), 0

    return Mapped(paths_in(folder), item)


def cifar(folder: Path) -> Mapped:
    "Arrays in memory, as torchvision's CIFAR has them."
    pipeline = classic(*small())
    rows = np.stack([Image.open(path) for path in paths_in(folder)])
    return Mapped(rows, lambda row: (pipeline(Image.fromarray(row)), 0))


def paired(folder: Path) -> Mapped:
    "Segmentation: one function moves the image and its mask."

    def item(path: str) -> Any:
        image = Image.open(path).convert("RGB")
        mask = Image.new("L", image.size, 1)
        size = random.randint(260, 520)
        pair = [F.resize(image, size), F.resize(mask, size, v1.InterpolationMode.NEAREST)]
        box = v1.RandomCrop.get_params(pair[0], (224, 224))
        pair = [F.crop(each, *box) for each in pair]
        if random.random() < 0.5:
            pair = [F.hflip(each) for each in pair]
        pixels = F.normalize(F.to_tensor(pair[0]), MEAN, STD)
        return pixels, torch.as_tensor(np.array(pair[1]), dtype=torch.int64)

    return Mapped(paths_in(folder), item)


def hugging_face(folder: Path) -> Any:
    import datasets

    pipeline = classic(*training())
    images = [{"bytes": Path(path).read_bytes(), "path": None} for path in paths_in(folder)]
    rows = datasets.Dataset.from_dict({"image": images}).cast_column("image", datasets.Image())
    return rows.with_transform(
        lambda batch: {"pixel_values": [pipeline(x.convert("RGB")) for x in batch["image"]]}
    )
