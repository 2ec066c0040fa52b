"""The cache follows its dataset: its state, its code, its files and its draws."""

import collections
import dataclasses
import itertools
import multiprocessing
import os
import random
import threading
import time
import tracemalloc
import types

import cached as data
import numpy as np
import pytest
import torch
from cached import Made, Scaled, epoch, fetches, log, no_warning, temp  # noqa: F401
from PIL import Image
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    Subset,
    TensorDataset,
    WeightedRandomSampler,
    get_worker_info,
)
from torchvision import io, transforms
from torchvision.datasets import ImageFolder

from tensorcast import CachedDataset, TensorcastWarning
from tensorcast._cache import versions

quiet = pytest.mark.filterwarnings("ignore:.*has changed")
COUNT, GLOBAL = 60, {}


class Slotted:
    __slots__ = ("label",)


@dataclasses.dataclass
class Record:
    label: int = 0


class Labelled(Dataset):
    "Item `i` is `get(self, i)`, and `put(self, i, label)` edits it."

    def __init__(self, held, get, put):
        self.held, self.get, self.put = held, get, put

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return int(self.get(self, index))


def indexed(held):
    return Labelled(held, lambda d, i: d.held[i], lambda d, i, y: d.held.__setitem__(i, y))


def in_attributes(objects):
    return Labelled(
        objects, lambda d, i: d.held[i].label, lambda d, i, y: setattr(d.held[i], "label", y)
    )


def slotted():
    objects = [Slotted() for _ in range(COUNT)]
    for each in objects:
        each.label = 0
    return in_attributes(objects)


def in_a_closure():
    labels = [0] * COUNT
    return Labelled(None, lambda d, i: labels[i], lambda d, i, y: labels.__setitem__(i, y))


def in_a_global():
    GLOBAL.clear()
    return Labelled(None, lambda d, i: GLOBAL.get(i, 0), lambda d, i, y: GLOBAL.update({i: y}))


def in_a_module():
    module = types.ModuleType("settings")
    module.labels = [0] * COUNT
    return Labelled(
        module, lambda d, i: d.held.labels[i], lambda d, i, y: d.held.labels.__setitem__(i, y)
    )


def on_the_class():
    class Own(Labelled):
        labels = collections.Counter()  # noqa: RUF012

    return Own(None, lambda d, i: d.labels[i], lambda d, i, y: d.labels.__setitem__(i, y))


def in_a_table():
    table = pytest.importorskip("pandas").DataFrame({"y": [0] * COUNT, "name": "a"})
    return Labelled(
        table, lambda d, i: d.held.y[i], lambda d, i, y: d.held.loc.__setitem__((i, "y"), y)
    )


def in_files(folder):
    for index in range(COUNT):
        (folder / f"{index}").write_text("0")
    read, write = (
        (lambda d, i: (folder / f"{i}").read_text()),
        (lambda d, i, y: (folder / f"{i}").write_text(str(y))),
    )
    return Labelled(None, read, write)


def in_hdf5(folder):
    file = pytest.importorskip("h5py").File(folder / "labels.h5", "w")
    return indexed(file.create_dataset("y", data=np.zeros(COUNT)))


HOLDERS = {
    "list": lambda folder: indexed([0] * COUNT),
    "dict": lambda folder: indexed(dict.fromkeys(range(COUNT), 0)),
    "deque": lambda folder: indexed(collections.deque([0] * COUNT)),
    "bytearray": lambda folder: indexed(bytearray(COUNT)),
    "array": lambda folder: indexed(np.zeros((COUNT, 3))[:, 1]),
    "objects in an array": lambda folder: indexed(np.zeros(COUNT, object)),
    "tensor": lambda folder: indexed(torch.zeros(COUNT)),
    "shared tensor": lambda folder: indexed(torch.zeros(COUNT).share_memory_()),
    "shared array": lambda folder: indexed(multiprocessing.Array("i", COUNT)),
    "array on shared memory": lambda folder: indexed(
        np.frombuffer(multiprocessing.RawArray("d", COUNT))
    ),
    "managed list": lambda folder: indexed(multiprocessing.Manager().list([0] * COUNT)),
    "memory map": lambda folder: indexed(np.memmap(folder / "y", "i4", "w+", shape=COUNT)),
    "records": lambda folder: in_attributes([Record() for _ in range(COUNT)]),
    "slots": lambda folder: slotted(),
    "closure": lambda folder: in_a_closure(),
    "global": lambda folder: in_a_global(),
    "module": lambda folder: in_a_module(),
    "class": lambda folder: on_the_class(),
    "table": lambda folder: in_a_table(),
    "files": in_files,
    "HDF5": in_hdf5,
}


class Wrapper:
    "It hides its dataset from the search for caches, so its workers take their own fingerprints."

    def __init__(self, dataset):
        self.fetch = dataset.__getitem__

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return self.fetch(index)


WRAPPERS = [
    lambda d: d,
    lambda d: Subset(d, range(5, COUNT)),
    lambda d: ConcatDataset([d]),
    Wrapper,
]
MODES = {"alone": {}, "workers": {"num_workers": 1}}
MODES["persistent"] = {"num_workers": 1, "persistent_workers": True}


@quiet
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("holder", HOLDERS)
def test_after_any_edits_it_gives_what_the_stock_loader_gives(holder, mode, tmp_path):
    if holder == "HDF5" and mode != "alone":
        pytest.skip("a forked worker cannot read an HDF5 file that is open for writing")
    chance, dataset = random.Random(holder + mode), HOLDERS[holder](tmp_path)
    wrap = chance.choice(WRAPPERS)
    order = list(range(len(wrap(dataset))))
    ours, stock = (
        DataLoader(wrap(d), 8, sampler=order, **MODES[mode])
        for d in (CachedDataset(dataset), dataset)
    )
    for _ in range(5):
        chance.shuffle(order)
        batches = chance.choice([2, 99, 99])  # Some epochs are broken off
        found, expected = (
            [b.tolist() for _, b in zip(range(batches), x, strict=False)] for x in (ours, stock)
        )
        assert found == expected
        if mode == "persistent":
            list(ours), list(stock)  # So that no worker is still reading ahead
        for _ in range(chance.choice([0, 1, 1, 3])):
            dataset.put(dataset, chance.randrange(COUNT), chance.randrange(1, 10))


@pytest.fixture
def fingerprints(monkeypatch):
    taken, real = [], versions.Fingerprint
    monkeypatch.setattr(versions, "Fingerprint", lambda *args: taken.append(0) or real(*args))
    return taken


@pytest.mark.parametrize("workers", [0, 2])
def test_one_fingerprint_for_each_epoch_and_none_for_others(fingerprints, workers):
    cached, sampler = CachedDataset(Scaled()), WeightedRandomSampler([1] * 200, 200)
    for _ in range(3):
        for _ in DataLoader(Subset(cached, range(200)), 8, sampler=sampler, num_workers=workers):
            len(cached)
        epoch(range(9), num_workers=2)
    assert len(fingerprints) == 3


def test_wrapping_and_reading_copy_no_large_attribute():
    dataset = Made(9, int)
    dataset.blob, dataset.parts, dataset.table = (
        bytes(30 << 20),
        [bytes(1 << 20)] * 30,
        np.ones(1 << 22),
    )
    CachedDataset([1])[0]
    tracemalloc.start()
    assert CachedDataset(dataset)[3] == 3
    peak, _ = tracemalloc.get_traced_memory()[1], tracemalloc.stop()
    assert peak < 5e6


@quiet
def test_a_replaced_attribute_is_seen_at_the_next_item_and_an_edit_after_a_pause():
    inner = Scaled()
    dataset = CachedDataset(Subset(ConcatDataset([inner]), range(100)))
    epoch(dataset), dataset[0]
    with pytest.warns(TensorcastWarning, match=r"dataset\.dataset\.datasets\[0\]\.epoch"):
        inner.set_epoch(1), dataset[7]
    assert (dataset[8], epoch(dataset)[9], dataset[0]) == (9, 10, 1)
    inner.labels[9] = 0
    time.sleep(dataset._cache.patience)
    assert dataset[9] == 1


@quiet
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("workers", [0, 1])
def test_an_interrupt_does_not_leave_the_old_version_in_use(monkeypatch, workers):
    def interrupt(*args):
        monkeypatch.setattr(versions, "Fingerprint", real)
        raise KeyboardInterrupt

    cached, real = CachedDataset(inner := Scaled()), versions.Fingerprint
    epoch(cached)
    inner.labels[5] = 0
    monkeypatch.setattr(versions, "Fingerprint", interrupt)
    if not workers:
        with pytest.raises(KeyboardInterrupt):
            epoch(cached)
    assert epoch(cached, num_workers=workers)[5] == 0


class Counting(Made):
    calls = 0

    def __getitem__(self, index):
        self.calls += 1
        return super().__getitem__(index)


def test_a_counter_stops_it_which_is_said_once_and_a_version_ends_that(log):
    cached = CachedDataset(Counting(100, int, log))
    with data.said() as said:
        assert epoch(cached) == epoch(cached) == epoch(cached) == list(range(100))
    assert [("`dataset.calls`" in each, "version=" in each) for each in said] == [(True, True)]
    vouched = CachedDataset(Counting(100, int, log), version=1)
    epoch(vouched), fetches(log), epoch(vouched), epoch(vouched)
    assert len(fetches(log)) <= 3
    vouched.clear(), epoch(vouched)
    assert set(fetches(log)) == set(range(100))


def test_a_version_freezes_draws_and_keeps_two_folds_apart():
    frozen = CachedDataset(Made(300, lambda index: random.random()), version="1")
    assert epoch(frozen) == epoch(frozen) == epoch(frozen)
    folds = [
        CachedDataset(Subset(range(20), range(n, n + 10)), name="x", version="1") for n in (0, 10)
    ]
    assert [epoch(fold) for fold in folds * 2] == [[*range(10)], [*range(10, 20)]] * 2


def test_clear_reaches_persistent_workers(log):
    cached = CachedDataset(Made(50, int, log))
    loader = DataLoader(cached, 8, num_workers=1, persistent_workers=True)
    list(loader), cached.clear(), fetches(log), list(loader)
    assert (set(fetches(log)), "50 items" in repr(cached)) == (set(range(50)), True)


class Lazy(Made):
    file = None

    def __getitem__(self, index):
        self.file = self.file or open(os.devnull)  # noqa: SIM115
        return super().__getitem__(index) + getattr(self, "shard", {}).get("offset", 0)


def open_a_file(worker):
    dataset = get_worker_info().dataset
    dataset.file, dataset._generator = open(os.devnull), np.random.default_rng(worker)  # noqa: SIM115


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 1}, {"num_workers": 2, "worker_init_fn": open_a_file}]
)
def test_a_handle_that_is_opened_late_is_no_change(options, log):
    cached = CachedDataset(Lazy(100, int, log))
    epoch(cached, **options), fetches(log)
    assert epoch(cached, **options) == epoch(cached, **options) == list(range(100))
    assert len(fetches(log)) <= 6


def set_an_offset(worker):
    get_worker_info().dataset.shard["offset"] = 1000 * worker


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_a_worker_that_is_given_plain_data_does_not_use_the_store(method):
    (dataset := Lazy(64, int)).shard = {"offset": 0}
    cached, options = CachedDataset(dataset), {"num_workers": 2, "worker_init_fn": set_an_offset}
    with data.said() as said:
        for _ in range(2):
            found = epoch(cached, multiprocessing_context=method, **options)
            assert found == [*range(32), *range(1032, 1064)]
    assert [("`dataset.shard`" in each, "worker_init_fn" in each) for each in said] == [
        (True, True)
    ]
    assert epoch(cached) == list(range(64))


def test_a_trainer_behind_a_method_is_no_part_of_the_dataset(log):
    lightning = pytest.importorskip("lightning")

    class Data(lightning.LightningDataModule):
        def load(self, index):
            return index

    module = Data()
    module.trainer = lightning.Trainer(logger=False)
    module.train = cached = CachedDataset(Made(50, module.load, log))
    epoch(cached), fetches(log)
    module.trainer.fit_loop.max_epochs = 7
    assert (epoch(cached), len(fetches(log)) <= 2) == (list(range(50)), True)


@pytest.mark.parametrize("draw", [random.random, np.random.randn, lambda: torch.rand(1).item()])
@pytest.mark.parametrize("workers", [0, 1])
def test_only_the_items_that_draw_stay_out(draw, workers, log):
    def seeded(dataset):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        return [epoch(dataset, num_workers=workers) for _ in range(3)]

    dataset = Made(100, lambda index: draw() if index % 10 == 0 else index, log)
    cached = CachedDataset(dataset, lambda item: item + draw())
    assert seeded(cached) == seeded(Made(100, lambda index: dataset[index] + draw()))
    assert "90 items" in repr(cached)


def test_another_threads_draws_are_no_reason_to_refuse():
    def draw():
        while not stop.wait(0.0002):
            random.random()

    stop, cached = threading.Event(), CachedDataset(Made(20, lambda i: time.sleep(0.003) or i))
    (thread := threading.Thread(target=draw)).start()
    try:
        assert epoch(cached) == list(range(20))
    finally:
        stop.set(), thread.join()


@pytest.mark.parametrize("failure", [None, (None, None)])
def test_a_passing_failure_is_not_kept(failure, monkeypatch):
    cached = CachedDataset(Made(9, lambda i: failure if i == 4 and os.getenv("DOWN") else i))
    monkeypatch.setenv("DOWN", "1")
    assert epoch(cached)[4] == failure
    monkeypatch.delenv("DOWN")
    assert epoch(cached)[4] == 4


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "loader", [lambda path: transforms.PILToTensor()(Image.open(path)), io.decode_image]
)
def test_a_replaced_file_is_fetched_again_whoever_reads_it(loader, workers, tmp_path):
    (tmp_path / "a").mkdir()
    for index in range(20):
        Image.new("L", (2, 2), 7).save(tmp_path / f"a/{index:02}.png")
    cached = CachedDataset(Subset(ImageFolder(tmp_path, loader=loader), range(19, 0, -1)))
    epoch(cached, num_workers=workers), epoch(cached, num_workers=workers)
    Image.new("L", (2, 2), 8).save(tmp_path / "a/05.png")
    assert [x.max() for x, _ in epoch(cached, num_workers=workers)] == [7] * 14 + [8] + [7] * 4


def with_opencv(path):
    return pytest.importorskip("cv2").imread(path, 0).max()


def if_it_exists(path):
    return Image.open(path).getpixel((0, 0)) if os.path.exists(path) else 7


@pytest.mark.parametrize(
    "read", [with_opencv, lambda path: io.read_image(path).max(), if_it_exists]
)
def test_a_file_whose_name_is_made_in_the_fetch(read, tmp_path):
    before = os.path.exists
    for index in range(20 * (read is not if_it_exists)):
        Image.new("L", (2, 2), 7).save(tmp_path / f"{index}.png")
    epoch(cached := CachedDataset(Made(20, lambda index: read(f"{tmp_path}/{index}.png"))))
    epoch(cached), Image.new("L", (2, 2), 8).save(tmp_path / "5.png")
    assert (epoch(cached), os.path.exists) == ([7] * 5 + [8] + [7] * 14, before)


@quiet
@pytest.mark.parametrize("alone", [False, True])
def test_a_transform_that_is_one_step_or_a_function(alone):
    step, sizes = transforms.Resize(4), [4]
    dataset = Labelled(None, lambda d, i: d.transform(Image.new("L", (9, 9))).width, None)
    dataset.transform = step if alone else lambda image: image.resize(sizes * 2)
    epoch(cached := CachedDataset(dataset))
    step.size = sizes[0] = 5
    assert epoch(cached) == [5] * COUNT


@pytest.mark.filterwarnings("ignore:.*starts again")
@pytest.mark.parametrize(("count", "late"), [(40, 0), (4000, 4000)])
def test_an_edit_under_an_endless_sampler(count, late):
    cached = CachedDataset(inner := Scaled(count))
    batches = iter(DataLoader(cached, 8, sampler=itertools.cycle(range(8))))
    next(batches), next(batches), inner.labels.__setitem__(3, 0)
    assert next(itertools.islice(batches, late // 8, None))[3] == 0


@quiet
def test_what_was_fetched_after_an_edit_is_not_kept_for_a_later_job(tmp_path):
    cached = CachedDataset(inner := Scaled(4000), folder=tmp_path)
    for _ in DataLoader(cached, 50, sampler=range(200)):
        inner.labels[150] = 0
    epoch(cached, sampler=range(9))
    assert epoch(CachedDataset(Scaled(4000), folder=tmp_path), sampler=range(200))[150] == 150


def test_a_file_that_was_missing_is_found_when_it_comes(tmp_path):
    def label(index):
        try:
            return (tmp_path / f"{index}.txt").read_text()
        except FileNotFoundError:
            return ""

    epoch(cached := CachedDataset(Made(9, label)))
    (tmp_path / "6.txt").write_text("cat")
    assert epoch(cached)[6] == "cat"


@pytest.mark.parametrize("workers", [0, 2])
def test_a_failed_spot_check_heals_and_a_second_stops_the_cache(monkeypatch, workers):
    cached = CachedDataset(Made(300, lambda index: os.getenv("LEVEL")))
    with data.said() as said:
        for level in "012":
            monkeypatch.setenv("LEVEL", level)
            epoch(cached, num_workers=workers)
            assert epoch(cached, num_workers=workers) == [level] * 300
    assert ["starts again" in said[0], "nothing more is cached" in said[1], len(said)] == [1, 1, 2]
    assert "0 items" in repr(cached)


def test_a_slow_dataset_is_hardly_fetched_for_the_checks(log):
    cached = CachedDataset(Made(24, lambda index: time.sleep(0.021) or index, log))
    for _ in range(5):
        epoch(cached)
    assert len(fetches(log)) <= 24 + 3


def test_it_says_once_that_fetching_is_cheaper():
    cached = CachedDataset(TensorDataset(torch.zeros(2000, 1).expand(-1, 100_000)))
    with pytest.warns(TensorcastWarning, match="fetching is cheaper") as warned:
        [epoch(cached, sampler=range(64), num_workers=1) for _ in range(2)]
    assert sum(each.category is TensorcastWarning for each in warned) == 1
