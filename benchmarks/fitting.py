"""A whole fit of a small model in each framework, from an empty cache.

`python -m benchmarks.fitting` prints the rows, and records nothing.
"""

import gc
import logging
import tempfile
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import lightning
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

from benchmarks.caching import BATCH, ROUNDS, Row
from benchmarks.recipes import Mapped, classic, write_photographs
from benchmarks.timing import Setup, compare
from tensorcast import CachedDataset, speed_up
from tensorcast._images.loading import load_kernels

SIDE = 64
OWN_CACHE = 10**10  # A bound gives a cache that ends with its loader


def network() -> nn.Module:
    layers: list[nn.Module] = []
    for before, after in [(3, 16), (16, 32), (32, 64)]:
        layers += [nn.Conv2d(before, after, 3, 2, 1), nn.BatchNorm2d(after), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 2))


def images_in(folder: Path) -> ImageFolder:
    moves = [transforms.RandomResizedCrop(SIDE), transforms.RandomHorizontalFlip()]
    return ImageFolder(folder, classic(*moves, transforms.ColorJitter(0.4, 0.4, 0.4, 0.1)))


def loader_for(folder: Path, is_ours: bool) -> Any:
    loader = DataLoader(images_in(folder), BATCH, shuffle=True, num_workers=1)
    return speed_up(loader, max_bytes=OWN_CACHE) if is_ours else loader


def train(model: nn.Module, optimizer: Any, loader: Any, epochs: int) -> None:
    for _ in range(epochs):
        for images, labels in loader:
            cross_entropy(model(images), labels).backward()
            optimizer.step()
            optimizer.zero_grad()


def in_torch(folder: Path, epochs: int, is_ours: bool) -> None:
    model = network()
    train(model, torch.optim.Adam(model.parameters()), loader_for(folder, is_ours), epochs)


def in_accelerate(folder: Path, epochs: int, is_ours: bool) -> None:
    from accelerate import Accelerator

    model = network()
    parts = model, torch.optim.Adam(model.parameters()), loader_for(folder, is_ours)
    train(*Accelerator(cpu=True).prepare(*parts), epochs)


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = network()

    def forward(self, pixel_values: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"loss": cross_entropy(self.network(pixel_values), labels)}

    def training_step(self, batch: list[Tensor]) -> dict[str, Tensor]:
        return self(*batch)

    def configure_optimizers(self) -> Any:
        return torch.optim.Adam(self.parameters())


def in_lightning(folder: Path, epochs: int, is_ours: bool) -> None:
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, barebones=True)
    trainer.fit(Classifier(), loader_for(folder, is_ours))


def in_trainer(folder: Path, epochs: int, is_ours: bool) -> None:
    from transformers import PrinterCallback, Trainer, TrainingArguments

    dataset: Any = Mapped(images_in(folder), lambda x: {"pixel_values": x[0], "labels": x[1]})
    if is_ours:
        dataset = CachedDataset(dataset, max_bytes=OWN_CACHE)
    arguments = TrainingArguments(
        str(folder.with_name("trainer")),
        num_train_epochs=epochs,
        per_device_train_batch_size=BATCH,
        dataloader_num_workers=1,
        use_cpu=True,
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = Trainer(Classifier(), arguments, train_dataset=dataset)
    trainer.remove_callback(PrinterCallback)
    trainer.train()


def in_fastai(folder: Path, epochs: int, is_ours: bool) -> None:
    from fastai.vision import all as vision

    from tensorcast.fastai import CacheItems

    crop = vision.RandomResizedCrop(SIDE)
    options = {"valid_pct": 0.2, "seed": 0, "bs": BATCH, "num_workers": 1}
    loaders = vision.ImageDataLoaders.from_folder(folder, item_tfms=crop, **options)
    callback = CacheItems(max_bytes=OWN_CACHE) if is_ours else None
    learn = vision.Learner(loaders, network(), cbs=callback)
    with learn.no_bar(), learn.no_logging():
        learn.fit(epochs)


FITS = {  # With the call that is timed
    "plain PyTorch": (in_torch, "speed_up(loader)"),
    "accelerate": (in_accelerate, "speed_up(loader)"),
    "Lightning": (in_lightning, "speed_up(loader)"),
    "Hugging Face's Trainer": (in_trainer, "CachedDataset(dataset)"),
    "fastai": (in_fastai, "CacheItems()"),
}


def run(setup: Setup) -> Iterator[Row]:
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    load_kernels()  # A job pays for that once, and `keeping` times it
    with tempfile.TemporaryDirectory() as root, warnings.catch_warnings(action="ignore"):
        folder = write_photographs(Path(root, "jpeg"), setup.pick(384, 48))

        def fit(framework: Any, is_ours: bool) -> None:
            framework(folder, setup.pick(5, 1), is_ours)
            gc.collect(1)  # A framework's cycles hold the cache

        for name, (framework, call) in FITS.items():
            fits = {call: partial(fit, framework, True), "stock": partial(fit, framework, False)}
            yield compare(name, setup.in_turns(fits, ROUNDS), call, at_most=1)


if __name__ == "__main__":
    from benchmarks.__main__ import line

    torch.set_num_threads(1)
    for result in run(Setup(torch.device("cpu"))):
        print(line(result), flush=True)
