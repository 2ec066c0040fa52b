"""Pooling as a collate function, in the loaders that a DeviceLoader cannot reach."""

import logging
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import lightning
import torch
from monai.data import ThreadDataLoader, list_data_collate
from timm.data.loader import MultiEpochsDataLoader
from torch.utils.data import DataLoader

from benchmarks.loading import NO_SLOWER, Case, read_every_page
from benchmarks.timing import Setup, compare, drain, per_batch
from tensorcast import DeviceLoader, PooledCollate

WORKER = {"num_workers": 1, "persistent_workers": True}


class Trivial(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch: Any) -> torch.Tensor:
        read_every_page(batch)
        return self.layer(batch[0][:, 0, 0, :1]).sum()

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(self.parameters(), 0.01)


def fit(loader: DataLoader[Any]) -> None:
    with warnings.catch_warnings(action="ignore"):
        lightning.Trainer(accelerator="cpu", max_epochs=1, barebones=True).fit(Trivial(), loader)


def run(setup: Setup) -> Iterator[dict[str, Any]]:
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    images = torch.rand(48, 3, 192, 192).unbind()
    case = Case(lambda i: (images[i % 48], i), 48, setup.pick(60, 2), None)
    data, read = case.loader().dataset, partial(drain, consume=read_every_page)

    def timed(epoch: Callable[[Any], Any], batches: int, rounds: int, **loaders: Any) -> Any:
        epochs = {name: partial(epoch, loader) for name, loader in loaders.items()}
        return per_batch(setup.in_turns(epochs, rounds), batches)

    times = timed(
        read,
        case.batches,
        11,
        tensorcast=case.loader(collate_fn=PooledCollate(), **WORKER),
        DeviceLoader=DeviceLoader(case.loader(**WORKER), "cpu"),
        without=case.loader(**WORKER),
    )
    yield compare("a bare DataLoader", times, against="without")
    yield compare("the same, against DeviceLoader", times, against="DeviceLoader", at_most=1 / 0.9)

    frameworks = {
        "Lightning's fit, a trivial model": (DataLoader, None, fit),
        "timm's MultiEpochsDataLoader": (MultiEpochsDataLoader, None, read),
        "MONAI's ThreadDataLoader": (ThreadDataLoader, list_data_collate, read),
    }
    for name, (cls, collate, epoch) in frameworks.items():
        make = partial(cls, data, batch_size=case.size, **WORKER)
        loaders = {"tensorcast": make(collate_fn=PooledCollate(collate)), "without": make()}
        yield compare(name, timed(epoch, case.batches, 5, **loaders), at_most=1 / 2)

    case = Case(str, 32, setup.pick(1000, 2), None)
    ours, stock = case.loader(collate_fn=PooledCollate(), **WORKER), case.loader(**WORKER)
    times = timed(drain, case.batches, 21, tensorcast=ours, without=stock)
    yield compare("32 strings and no tensor", times, at_most=NO_SLOWER)
