"""CachedDataset: the same items and training, refusals, changes, bounds and files."""

import copy
import dataclasses
import errno
import itertools
import multiprocessing
import pickle
import random
import re
import resource
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cached as data
import numpy as np
import psutil
import pytest
import torch
from cached import Made, Scaled, epoch, fetches, held, log, no_warning, temp, whole  # noqa: F401
from launch import torchrun
from PIL import Image, ImageDraw
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, TensorDataset
from torchvision import tv_tensors

from tensorcast import CachedDataset, DeviceLoader, TensorcastError
from tensorcast._cache import folders
from tensorcast._cache.encoding import same_item

slow = pytest.mark.slow


def caches(temp):
    return list(temp.glob("tensorcast-cache-*/[do]*"))


def from_the_cache(item):
    dataset = whole([item] * 9)
    return [dataset.__getitems__(range(9)) for _ in range(2)][1]


@pytest.mark.parametrize(
    ("workers", "method"),
    [
        (0, None),
        (2, "fork"),
        pytest.param(1, "spawn", marks=slow),
        pytest.param(2, "forkserver", marks=slow),
    ],
)
def test_training_is_the_same_bit_for_bit(workers, method, log):
    dataset = whole(Made(60, data.picture, log), data.augment)
    trained = data.train(dataset, num_workers=workers, multiprocessing_context=method)
    assert trained == data.train(Made(60, data.augmented_picture), num_workers=workers)
    assert set(fetched := fetches(log)) == set(range(60))
    assert len(fetched) <= 60 + 12 * max(workers, 1)
    assert "60 items" in repr(dataset)


def test_persistent_workers_behind_a_device_loader():
    loader = DataLoader(whole(Made(21, data.block)), 8, num_workers=1, persistent_workers=True)
    loader = DeviceLoader(loader, "cpu")
    for _ in range(2):
        assert torch.cat([batch[:, 0] for batch in loader]).tolist() == list(range(21))


TENSORS = {
    "permuted": lambda: torch.rand(4, 5, 3).permute(2, 0, 1),
    "scalar": lambda: torch.tensor(True),
    "empty": lambda: torch.zeros(0, 4),
    "bfloat16": lambda: torch.rand(3).bfloat16(),
    "strided": lambda: torch.arange(20)[3::4],
    "expanded": lambda: torch.arange(3).expand(4, 3),
    "conjugate": lambda: torch.rand(3, dtype=torch.cfloat).conj(),
    "negative": lambda: torch.rand(1, dtype=torch.cfloat).conj().imag,
    "zeros without memory": lambda: torch._efficientzerotensor(3),
    "nan": lambda: torch.tensor([float("nan")]),
    "sparse": lambda: torch.eye(3).to_sparse(),
    "with a gradient": lambda: torch.rand(3, requires_grad=True),
    "parameter": lambda: torch.nn.Parameter(torch.rand(3)),
    "mask": lambda: tv_tensors.Mask(torch.ones(9, 2, 2, dtype=torch.uint8)[3]),
}


@pytest.mark.parametrize("kind", TENSORS)
def test_a_tensor_comes_back(kind):
    tensor = TENSORS[kind]()
    for item in from_the_cache(tensor):
        assert (type(item), item.requires_grad) == (type(tensor), tensor.requires_grad)
        torch.testing.assert_close(item, tensor, rtol=0, atol=0, equal_nan=True)
        if kind == "permuted":
            assert item.stride() == tensor.stride()


@pytest.mark.parametrize(
    "mode",
    [
        "RGB",
        "L",
        "1",
        "P",
        "RGBA",
        "LA",
        "CMYK",
        "I",
        "F",
        "I;16",
        "HSV",
        "quantized",
        "empty",
        "PNG",
        "JPEG",
        "GIF",
    ],
)
def test_an_image_comes_back(mode, tmp_path):
    image = data.picture(1)[0]
    if mode in ("PNG", "JPEG", "GIF"):
        image.save(tmp_path / "file", mode)
        image = Image.open(tmp_path / "file")
    elif mode == "quantized":
        image.putalpha(image.convert("L"))
        image = image.quantize(8)
    else:
        image = image.crop((0, 0, 0, 0)) if mode == "empty" else image.convert(mode)
    image.info["note"] = "kept"
    for item in from_the_cache(image):
        assert item == image
        assert item.convert("RGBA") == image.convert("RGBA")


@dataclasses.dataclass
class Sample:
    boxes: torch.Tensor
    extra: dict


def test_containers_and_metadata_come_back():
    boxes = tv_tensors.BoundingBoxes(torch.rand(2, 4), format="XYWH", canvas_size=(8, 9))
    array = np.asfortranarray(np.arange(6, dtype=np.int16).reshape(2, 3))
    item = from_the_cache(Sample(boxes, {"array": array, "tags": {"a", "b"}, "path": Path("x")}))[4]
    assert (item.boxes.format, item.boxes.canvas_size) == (boxes.format, (8, 9))
    np.testing.assert_array_equal(item.extra.pop("array"), array, strict=True)
    assert item.extra == {"tags": {"a", "b"}, "path": Path("x")}


def test_items_are_compared_by_their_values():
    def sample(value, text):
        mask = tv_tensors.Mask(torch.full((2, 2), value))
        mask.made_by = text
        return Sample(mask, {"image": data.picture(0), "nan": np.array([np.nan]), "s": {1}})

    assert same_item(sample(1, "one process"), sample(1, "another"))
    assert not same_item(sample(1, ""), sample(2, ""))
    assert not same_item(data.picture(0), data.picture(2))


def test_a_row_is_stored_without_its_table():
    dataset = whole(TensorDataset(tv_tensors.Image(torch.rand(200, 3, 8, 8))), max_bytes=2e6)
    epoch(dataset)
    assert "200 items" in repr(dataset)


@pytest.mark.parametrize("version", [None, 1])
def test_the_transform_may_work_in_place(version):
    def spoil(item):
        item[0].add_(1), item[1].fill(7), ImageDraw.Draw(item[2]).point((0, 0), (9, 9, 9))
        item[2].load()[1, 0] = item[2].getpixel((1, 0))[0] + 1, 0, 0
        return item[0].item(), item[2].getpixel((1, 0))

    original = torch.zeros(1), np.zeros(2), Image.new("RGB", (2, 1))
    dataset = CachedDataset([original] * 9, spoil, version=version)
    assert epoch(dataset) + epoch(dataset) + [dataset[0]] == [(1, (1, 0, 0))] * 19
    assert not original[0].any() and not original[1].any() and not original[2].getbbox()  # noqa: PT018


def holding(generator, draw):
    return lambda index: draw(generator) < 1e-9  # Hardly ever acts


RANDOM = {
    "torch": lambda: lambda index: torch.rand(1) > 2,
    "NumPy": lambda: lambda index: np.random.rand() > 2,
    "Python": lambda: lambda index: random.random() > 2,
    "own torch": lambda: holding(torch.Generator(), lambda g: torch.rand(1, generator=g)),
    "own NumPy": lambda: holding(np.random.default_rng(0), lambda g: g.random()),
    "own Python": lambda: holding(random.Random(0), lambda g: g.random()),
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", RANDOM)
def test_random_items_are_not_kept_which_is_said_once(kind, workers):
    dataset = whole(Made(40, RANDOM[kind]()))
    with data.said() as said:
        epoch(dataset, num_workers=workers), epoch(dataset, num_workers=workers)
    assert (sum("every item is random" in each for each in said), held(dataset)) == (1, 0)


OWN = random.Random()
SEEDS = {
    "NumPy": lambda index: np.random.seed(0),
    "and a draw": lambda index: (np.random.seed(0), np.random.rand()),
    "torch": lambda index: torch.manual_seed(0).initial_seed(),
    "by the index": lambda index: (random.seed(index), random.random()),
    "a few items": lambda index: index % 20 == 19 and random.seed(0),
    "its own": lambda index: (OWN.seed(index), OWN.random()),
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", SEEDS)
def test_a_fetch_that_seeds_is_never_skipped(kind, workers):
    def draw(item):
        return item, np.random.rand(), torch.rand(1).item(), random.random(), OWN.random()

    def run(dataset):
        torch.manual_seed(1), random.seed(1), np.random.seed(1), OWN.seed(1)
        loader = DataLoader(dataset, 8, num_workers=workers, collate_fn=draw)
        return [[*loader] for _ in range(3)]

    dataset = Made(60, lambda index: (index, SEEDS[kind](index)))
    assert run(CachedDataset(dataset)) == run(dataset)


def test_a_generator_that_is_made_for_each_item_is_not_random():
    dataset = Made(20, lambda index: np.random.default_rng(index).random())
    assert epoch(cached := whole(dataset)) == epoch(dataset)
    assert "20 items" in repr(cached)


@pytest.mark.filterwarnings("ignore:.*every item is random")
def test_threads_may_draw_while_another_fetches():
    def make(index):
        other.submit(random.random).result()
        return index

    dataset = whole(Made(50, make))
    with ThreadPoolExecutor(1) as other, ThreadPoolExecutor(3) as pool:
        assert list(pool.map(dataset.__getitem__, [*range(50)] * 3)) == [*range(50)] * 3


CHANGES = {
    "set_epoch": lambda cached: cached.set_epoch(3),
    "through the cache": lambda cached: setattr(cached, "steps", [np.negative]),
    "on the dataset": lambda cached: setattr(cached.dataset, "steps", [lambda x: x + 1]),
    "in a list": lambda cached: cached.steps.insert(0, np.sqrt),
    "one label": lambda cached: cached.labels.__setitem__(131, 0),
    "in a tensor": lambda cached: cached.weights.__setitem__(131, 2),
    "in an array": lambda cached: cached.offsets.__setitem__(131, 2),
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", CHANGES)
def test_without_a_version_any_edit_takes_effect(kind, workers):
    dataset = CachedDataset(inner := Scaled())
    before = epoch(dataset, num_workers=workers)
    CHANGES[kind](dataset)
    assert epoch(dataset, num_workers=workers) == epoch(inner) != before


def test_without_a_version_each_item_is_fetched_once_an_epoch(log):
    dataset = CachedDataset(Made(50, data.picture, log))
    epoch(dataset), epoch(dataset, num_workers=1)
    assert fetches(log) == [*range(50)] * 2


def test_one_hit_in_a_hundred_is_checked(log):
    dataset = whole(Made(1000, int, log))
    epoch(dataset), log.write_text(""), epoch(dataset)
    assert len(fetches(log)) in (10, 11)


def test_an_error_arrives_unchanged_and_is_not_cached(tmp_path):
    dataset = whole(Made(3, lambda index: (tmp_path / "late").read_text()))
    with pytest.raises(FileNotFoundError) as caught:
        dataset[0]
    assert not hasattr(caught.value, "__notes__")
    (tmp_path / "late").write_text("here")
    assert dataset[0] == "here"
    assert list(whole([1, 2, 3])) == [1, 2, 3]


class Stream(IterableDataset):
    def __iter__(self):
        yield 1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: whole(Stream()), "map-style"),
        (lambda: whole(DataLoader([1])), "map-style"),
        (lambda: whole("images/"), "map-style"),
        (lambda: CachedDataset([1], [abs]), "Compose"),
        (lambda: whole([1], max_bytes="2GB"), "max_bytes"),
        (lambda: whole([1], name=3), "name"),
        (lambda: CachedDataset([lambda: 1], str)[0], "must pickle"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises(TensorcastError, match=message):
        make()


def test_indices_of_any_kind():
    dataset = whole(torch.arange(9))
    for index in (3, np.int64(3), torch.tensor(3), torch.tensor([3]), -1, slice(2), [1, 2]) * 2:
        assert torch.equal(dataset[index], torch.arange(9)[index])
    assert dataset.__getitems__([5, 5, 3, 3]) == [5, 5, 3, 3]
    assert whole({"a": 1, "b" * 999: 2})["b" * 999] == 2


def test_getitems_never_bypasses_the_cache(log):
    class Batched(Made):
        def __getitems__(self, indices):
            return [self[index] for index in indices]

    class Doubled(CachedDataset):
        def __getitem__(self, index):
            return 2 * super().__getitem__(index)

    for wrap in (lambda d: d, lambda d: Subset(d, range(100)), lambda d: ConcatDataset([d])):
        log.write_text("")
        dataset = wrap(whole(Batched(100, int, log), np.negative))
        assert epoch(dataset) == epoch(dataset) == [-index for index in range(100)]
        assert len(fetches(log)) <= 114
    assert epoch(Doubled([1, 2])) == [2, 4]


def test_attributes_are_forwarded():
    dataset = whole(Made(3, int))
    assert dataset.classes == ("cat", "dog")
    dataset.transform = str
    assert (dataset[1], hasattr(dataset.dataset, "transform")) == ("1", False)
    assert not hasattr(dataset, "targets")


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda d: pickle.loads(pickle.dumps(d))]
)
def test_a_copy_holds_no_items_and_outlives_the_original(clone, temp):
    dataset = whole(Scaled(9), np.negative, max_bytes=1e6)
    expected = epoch(dataset)
    assert b"tensorcast._" not in pickle.dumps(dataset)
    dataset = clone(dataset)
    assert "0 items" in repr(dataset)
    assert epoch(dataset) == expected
    assert len(caches(temp)) == 1


def test_one_name_never_mixes_different_datasets():
    old = whole(Scaled(), name="x")
    epoch(old)
    (relabelled := Scaled()).labels[131] = 0
    assert epoch(whole(relabelled, name="x"))[131] == 0


def test_ranks_share_a_name_only_if_their_datasets_are_alike():
    def rank(count):
        dataset = whole(Scaled(count), name="ranks")
        count = held(dataset)
        epoch(dataset), found.put(count), finished.wait(60)

    found, finished = multiprocessing.Queue(), multiprocessing.Event()
    ranks = [multiprocessing.Process(target=rank, args=[count]) for count in (9, 9, 8)]
    counts = [process.start() or found.get(timeout=60) for process in ranks]
    finished.set()
    for process in ranks:
        process.join()
    assert counts == [0, 9, 0]


@slow
def test_two_ranks_store_each_item_once(log, temp):
    result = torchrun(data.__file__, str(log))
    assert result.returncode == 0, result.stderr
    assert len(fetches(log)) <= 200 + 2 * 12
    assert not caches(temp)


@pytest.mark.parametrize(("bound", "least"), [(1, 0), (1_000_000, 8)])
def test_it_stops_at_its_bound(bound, least, temp):
    dataset = whole(Made(40, data.block), max_bytes=bound)
    with data.said() as said:
        for workers in (2, 0, 1):
            assert [item[-1] for item in epoch(dataset, num_workers=workers)] == list(range(40))
    (message,) = said
    enough = int(re.search(r"is full.*max_bytes=(\w+)", message)[1])
    epoch(larger := whole(dataset.dataset, max_bytes=enough))
    assert ("40 items" in repr(larger), enough < 5e6) == (True, True)
    del larger
    assert " bytes, full)" in repr(dataset)
    assert least <= held(dataset) <= bound // 100_000
    assert sum(file.stat().st_size for file in temp.glob("*/*/*.*")) <= max(bound, 1 << 15)


def test_large_items_of_a_batch_that_raised_do_not_outlast_clear():
    dataset = whole(Made(40, lambda index: data.block(index) * (1 // (index - 23))))
    for _ in range(5):
        with pytest.raises(ZeroDivisionError):
            epoch(dataset)
        dataset.clear()
        assert held(dataset) == 0


@pytest.mark.filterwarnings("ignore:.*the cache is full")
def test_it_stays_right_when_a_write_fails():
    def limit_files(worker):
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4_000_000, 4_000_000))

    dataset = whole(Made(100, data.block), lambda item: item[-1].item())
    for _ in range(2):
        assert epoch(dataset, num_workers=1, worker_init_fn=limit_files) == list(range(100))
    assert 32 <= held(dataset) < 40
    assert " bytes, full)" in repr(dataset)


@pytest.mark.parametrize("no_folder", [False, True])
def test_it_stays_right_on_a_disk_that_is_full_already(no_folder, monkeypatch, temp):
    def fail(*args, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    usage = shutil.disk_usage(temp)._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    if no_folder:
        monkeypatch.setattr(Path, "mkdir", fail)
    with data.said() as said:
        dataset = whole(range(9), max_bytes=1e9)
        assert epoch(dataset) == epoch(dataset) == list(range(9))
    assert [("No space" if no_folder else "is full") in each for each in said] == [True]
    assert repr(dataset).startswith("CachedDataset(range, 0 items, 0 bytes, full)")


@pytest.mark.parametrize(
    ("line", "folder", "limit", "used"),
    [("0::/a/b", "a", "max", "anon"), ("4:memory:/a/b", "memory", "limit_in_bytes", "total_rss")],
)
def test_the_default_bound_knows_a_containers_limit(line, folder, limit, used, tmp_path):
    shared = re.sub("anon|rss", "shmem", used)
    files = {
        "proc/meminfo": "MemTotal: 9000 kB\nMemAvailable:  8000 kB\n",
        "proc/self/cgroup": f"3:cpu:/\n{line}\n",
        "sys/fs/cgroup/a/b/memory.max": "max\n",
        f"sys/fs/cgroup/{folder}/memory.{limit}": "5000\n",
        f"sys/fs/cgroup/{folder}/memory.stat": f"{used}_thp 9\n{used} 700\n{shared} 300\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        if name == "proc/meminfo":
            assert folders.available_memory(tmp_path) == 8000 * 1024
    assert folders.available_memory(tmp_path) == 4000
    assert 0 < folders.Folder("", None).bound <= psutil.virtual_memory().total / 2


def test_without_proc_the_bound_comes_from_the_memory_that_is_free(tmp_path):
    memory = psutil.virtual_memory()
    assert 0 < folders.available_memory(tmp_path) < memory.available + memory.total / 50
    assert folders.available_memory(tmp_path) < memory.total


def test_a_workers_own_memory_does_not_grow():
    def own_memory(item):
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    dataset = whole(Made(600, data.block), own_memory)
    for _ in range(2):
        sizes = list(DataLoader(dataset, 4, num_workers=1, collate_fn=max))
        assert max(sizes) - sizes[10] < 10_000_000  # Of 60 MB


@slow
def test_workers_killed_at_any_moment():
    def fill(start):
        for index in itertools.count(start):
            dataset[index % 500]

    dataset = whole(Made(500, data.block))
    for attempt in range(40):
        worker = multiprocessing.Process(target=fill, args=[attempt * 12])
        worker.start(), time.sleep(0.01 + attempt / 2000), worker.kill(), worker.join()
    assert all(torch.equal(dataset[index], data.block(index)) for index in range(500))


@slow
def test_files_go_with_the_job_and_a_killed_jobs_go_with_the_next(log, temp):
    subprocess.run([sys.executable, data.__file__, log], check=True)
    assert not caches(temp)
    assert subprocess.run([sys.executable, data.__file__, log, "die"]).returncode == -signal.SIGKILL
    (left,) = caches(temp)
    living = whole([1]), whole([2])
    assert left not in caches(temp)
    assert len(caches(temp)) == len(living)


def test_files_go_with_the_dataset_while_another_loaders_worker_lives(temp):
    dataset = whole([1])
    iterator = iter(DataLoader(range(9), num_workers=1))
    del dataset
    assert not caches(temp)
    assert len(list(iterator)) == 9


def test_each_item_of_a_subclass_of_subset_is_transformed_before_the_next_is_made():
    class Split(torch.utils.data.Subset):
        pass

    class Refills:
        buffer = torch.zeros(1)

        def __getitem__(self, index):
            return self.buffer.fill_(index)

    dataset = CachedDataset(Split(Refills(), range(4)), torch.clone)
    assert torch.cat(dataset.__getitems__([0, 1, 2, 3])).tolist() == [0, 1, 2, 3]
