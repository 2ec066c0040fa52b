"""Datasets as people write them, on folders of distinct files. Equal files would share an entry."""

import os
import random
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageFilter, ImageOps
from sklearn.datasets import load_sample_images
from torch.utils.data import Dataset
from torchvision import io, tv_tensors
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.transforms import functional as F
from torchvision.transforms import v2

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
MEAN = [0.485, 0.456, 0.406]
STD = [0.229, 0.224, 0.225]


def write_photographs(
    folder: Path,
    count: int,
    size: tuple[int, int] | None = None,
    suffix: str = "jpg",
    mode: str = "RGB",
) -> Path:
    "Crops of about 470 × 365 from scikit-learn's two photographs, or those at another `size`."
    generator = np.random.default_rng(0)
    photographs = load_sample_images().images
    for index in range(count):
        width, height, left, top = generator.integers([440, 340, 0, 0], [500, 390, 140, 37])
        image = Image.fromarray(photographs[index % 2][top : top + height, left : left + width])
        if size:
            image = image.resize(size)
        image = image.convert(mode)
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


def cifar(folder: Path, *more: Any) -> Mapped:
    "Arrays in memory, as torchvision's CIFAR has them."
    pipeline = classic(*small(), *more)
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


def jitter() -> Any:
    return classic(*training(), v1.ColorJitter(0.4, 0.4, 0.4, 0.1))


def trivial() -> Any:
    return classic(*training(), v1.TrivialAugmentWide(interpolation=v1.InterpolationMode.BILINEAR))


def rand_augment() -> Any:
    return classic(*training(), v1.RandAugment())


def timms() -> Any:
    from timm.data import create_transform

    policy = "rand-m9-mstd0.5-inc1"
    return create_transform(224, True, auto_augment=policy, interpolation="bicubic", re_prob=0.25)


def reference_v2() -> Any:
    "The recipe of torchvision's IMAGENET1K_V2 weights, in v2."
    augment = v2.TrivialAugmentWide(interpolation=v2.InterpolationMode.BILINEAR)
    steps = [v2.RandomResizedCrop(176), v2.RandomHorizontalFlip(), augment, v2.PILToTensor()]
    return v2.Compose([*steps, *v2_floats(), v2.RandomErasing(0.1), v2.ToPureTensor()])


def _blurred(image: Image.Image) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2)))


def _view(size: int, scale: tuple[float, float], *last: Any) -> Any:
    crop = v1.RandomResizedCrop(size, scale)
    colour = v1.RandomApply([v1.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8)
    return classic(crop, v1.RandomHorizontalFlip(), colour, v1.RandomGrayscale(0.2), *last)


def _views(pipelines: list[Any]) -> Callable[[Any], list[Any]]:
    return lambda image: [pipeline(image) for pipeline in pipelines]


def two_views() -> Any:
    "MoCo v2."
    return _views([_view(224, (0.2, 1), v1.RandomApply([_blurred], 0.5))] * 2)


def simclr() -> Any:
    "With torchvision's own blur."
    return _views([_view(224, (0.08, 1), v1.RandomApply([v1.GaussianBlur(23)], 0.5))] * 2)


def multi_crop() -> Any:
    "DINO: two large views and six small ones."
    rare = v1.RandomApply([_blurred], 0.1), v1.RandomApply([ImageOps.solarize], 0.2)
    large = [_view(224, (0.4, 1), _blurred), _view(224, (0.4, 1), *rare)]
    return _views([*large, *[_view(96, (0.05, 0.4), v1.RandomApply([_blurred], 0.5))] * 6])


def x_rays() -> Any:
    "For grey files, which `ImageFolder` opens as RGB."
    turn = v1.RandomRotation(10, v1.InterpolationMode.BILINEAR)
    steps = [v1.Grayscale(), v1.Resize(256), turn, v1.RandomCrop(224), v1.RandomAutocontrast()]
    return v1.Compose([*steps, v1.ToTensor(), v1.Normalize([0.5], [0.25])])


def detection(folder: Path) -> Mapped:
    "v2 on an image and its boxes. Their number is fixed, so that torch can collate them."
    zoom = v2.RandomZoomOut((123, 117, 104), (1, 2))
    steps = [v2.RandomPhotometricDistort(), zoom, v2.RandomHorizontalFlip(), v2.Resize((320, 320))]
    pipeline = v2.Compose([*steps, v2.ToImage(), *v2_floats(), v2.ToPureTensor()])

    def item(path: str) -> Any:
        image = Image.open(path).convert("RGB")
        corners = [[10, 20, 200, 300], [150, 40, 400, 220], [5, 5, 60, 90]]
        boxes = tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=image.size[::-1])
        return pipeline(image, {"boxes": boxes, "labels": torch.tensor([1, 2, 1])})

    return Mapped(paths_in(folder), item)
