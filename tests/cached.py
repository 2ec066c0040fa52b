"""Datasets for the cache's tests, in a module so that spawned workers can import them."""

import contextlib
import os
import random
import shutil
import signal
import sys
import tempfile
import warnings
from multiprocessing.util import get_temp_dir
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from tensorcast import CachedDataset, TensorcastWarning


@pytest.fixture(autouse=True)
def temp(monkeypatch, tmp_path_factory):
    "The folder in which caches are made. `tmp_path` would be too long for a worker's socket."
    get_temp_dir(), tmp_path_factory.getbasetemp()  # These are made once, and must outlast it
    folder = Path(tempfile.mkdtemp())
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(autouse=True)
def no_warning(request):
    "Only a test's own marks let one pass. Whether `version=` is advised depends on the load."
    warnings.simplefilter("error", TensorcastWarning)
    marks = request.node.iter_markers("filterwarnings")
    for text in [
        ".*work that is not remembered",
        *(mark.args[0].partition(":")[2] for mark in marks),
    ]:
        warnings.filterwarnings("ignore", text, TensorcastWarning)


@pytest.fixture
def log(tmp_path):
    (file := tmp_path / "fetches").touch()
    return file


@contextlib.contextmanager
def said():
    "Gets the text of tensorcast's warnings, when the block ends."
    texts = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield texts
    ours = (str(each.message) for each in caught if each.category is TensorcastWarning)
    texts += [text for text in ours if "work that is not remembered" not in text]


def epoch(dataset, **options):
    return [item for batch in DataLoader(dataset, 32, collate_fn=list, **options) for item in batch]


class Made(Dataset):
    "Item `i` is `make(i)`. With a `log`, each fetch appends its index to that file."

    classes = ("cat", "dog")

    def __init__(self, count, make, log=None):
        self.count, self.make, self.log = count, make, log

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if self.log:
            with open(self.log, "a") as file:
                file.write(f"{index}\n")
        return self.make(index)


class Scaled(Dataset):
    def __init__(self, count=200):
        self.labels, self.steps = list(range(count)), [abs]
        self.weights, self.offsets = torch.ones(count), np.zeros(count)

    def __len__(self):
        return len(self.labels)

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        value = self.labels[index] * self.weights[index].item() + self.offsets[index]
        return float(self.steps[0](value) + getattr(self, "epoch", 0))


def fetches(log):
    "The indices that were fetched since the last call."
    lines, _ = log.read_text().split(), log.write_text("")
    return [*map(int, lines)]


def whole(dataset, *transform, **options):
    return CachedDataset(dataset, *transform, **{"version": 1} | options)


def held(dataset):
    return dataset._fetch_cache.store.usage().entries


def picture(index):
    pixels = np.random.default_rng(index).integers(256, size=(6, 5, 3), dtype=np.uint8)
    return Image.fromarray(pixels), index % 2


def augment(item):
    "Works in place, and draws from all three generators."
    image, label = item
    image.putpixel((random.randrange(5), np.random.randint(6)), (0, 0, 0))
    return torch.tensor(np.array(image)).flatten() / 255 + torch.rand(90), label


def augmented_picture(index):
    return augment(picture(index))


def train(dataset, **options):
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(90, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loader = DataLoader(dataset, 8, shuffle=True, **options)
    for _ in range(2):
        for x, y in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
    return model[1].weight.tolist(), torch.rand(1).item(), random.random(), np.random.rand()


def block(index):
    return torch.full((25_000,), float(index))


if __name__ == "__main__":  # A job, on one rank or several
    from launch import run_checks

    dataset = CachedDataset(Made(200, block, sys.argv[1]), name="blocks", version=1)

    def two_epochs(rank):
        for epoch in range(2):
            share = range((rank + epoch) % 2, 200, 2)
            loader = DataLoader(dataset, 16, sampler=share, num_workers=rank)
            assert torch.cat([batch[:, -1] for batch in loader]).tolist() == list(share)
            if "RANK" in os.environ:
                torch.distributed.barrier()
        assert "200 items" in repr(dataset)

    run_checks([two_epochs]) if "RANK" in os.environ else two_epochs(0)
    if "die" in sys.argv:
        os.kill(os.getpid(), signal.SIGKILL)
