"""With `version=`, whole items are kept: whose they are, their files and their draws."""

import gc
import operator
import os
import random
import time
from functools import partial

import cached as data
import numpy as np
import pytest
import torch
from cached import Made, epoch, fetches, held, log, no_warning, temp, whole  # noqa: F401
from pictures import write_folder
from PIL import Image
from torch.utils.data import DataLoader, Subset
from torchvision import io, transforms
from torchvision.datasets import ImageFolder

from tensorcast import CachedDataset, TensorcastWarning, speed_up


def advice(loader, epochs=2):
    with pytest.warns(TensorcastWarning) as caught:
        [list(loader) for _ in range(epochs)]
    return [str(each.message) for each in caught if each.category is TensorcastWarning]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_dataset_that_gains_nothing_is_told_once_what_to_write(workers):
    slow = DataLoader(Made(64, lambda index: time.sleep(0.003) or index), 8, num_workers=workers)
    (text,) = advice(speed_up(slow))
    assert 'speed_up(loader, version="v1")' in text
    (text,) = advice(DataLoader(CachedDataset(Made(64, int)), 8, num_workers=workers))
    assert 'CachedDataset(dataset, version="v1")' in text


def test_no_version_is_advised_for_random_items_or_for_images(tmp_path, recwarn):
    images = ImageFolder(write_folder(tmp_path, 6), transforms.ToTensor())
    for dataset in (Made(64, lambda index: random.random()), images):
        epoch(cached := CachedDataset(dataset)), epoch(cached)
    assert [each for each in recwarn if each.category is TensorcastWarning] == []


@pytest.mark.parametrize("workers", [0, 1])
def test_speed_up_keeps_whole_items_and_not_their_decoding_too(tmp_path, workers):
    def item(index):
        return torch.tensor(images[index][0].getpixel((0, 0)))

    images, log = ImageFolder(write_folder(tmp_path / "images", 20)), tmp_path / "log"
    stock = DataLoader(Made(20, item, log), 8, num_workers=workers)
    expected, ours = list(stock), speed_up(stock, version="v1")
    list(ours), fetches(log)
    torch.testing.assert_close(list(ours), expected)
    assert (len(fetches(log)) <= 2, held(ours.dataset)) == (True, 20)
    assert "whole items" in repr(ours.dataset)


def test_clear_and_a_new_version_start_again(log, tmp_path):
    epoch(vouched := whole(Made(100, int, log), folder=tmp_path / "kept"))
    fetches(log), epoch(vouched), epoch(vouched)
    assert len(fetches(log)) <= 3
    epoch(whole(vouched.dataset, folder=tmp_path / "kept", version=2))
    assert set(fetches(log)) == set(range(100))
    vouched.clear(), epoch(vouched)
    assert set(fetches(log)) == set(range(100))


@pytest.mark.parametrize("options", [{}, {"name": "x"}])
def test_folds_never_get_each_others_items(options):
    everything = range(20)
    makers = [lambda n: Subset(everything, range(n, n + 10)), lambda n: range(n, n + 10)]
    for make in makers:
        folds = [whole(make(n), **options) for n in (0, 10)]
        assert [epoch(fold) for fold in folds * 2] == [[*range(10)], [*range(10, 20)]] * 2
        for start in (0, 5, 10):  # One after the other, while the first two live
            assert epoch(whole(make(start), **options)) == [*range(start, start + 10)]


def test_an_item_that_does_not_pickle_is_served_and_said_once():
    dataset = whole(Made(3, lambda index: lambda: index))
    with data.said() as said:
        assert [each() for each in epoch(dataset) + epoch(dataset)] == [0, 1, 2] * 2
    assert ["does not pickle" in each for each in said] == [True]


def test_clear_reaches_persistent_workers(log):
    cached = whole(Made(50, int, log))
    loader = DataLoader(cached, 8, num_workers=1, persistent_workers=True)
    list(loader), cached.clear(), fetches(log), list(loader)
    assert (set(fetches(log)), "50 items" in repr(cached)) == (set(range(50)), True)


@pytest.mark.parametrize("draw", [random.random, np.random.randn, lambda: torch.rand(1).item()])
@pytest.mark.parametrize("workers", [0, 1])
def test_only_the_items_that_draw_stay_out(draw, workers, log):
    def seeded(dataset):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        return [epoch(dataset, num_workers=workers) for _ in range(3)]

    dataset = Made(100, lambda index: draw() if index % 10 == 0 else index, log)
    cached = whole(dataset, lambda item: item + draw())
    assert seeded(cached) == seeded(Made(100, lambda index: dataset[index] + draw()))
    assert "90 items" in repr(cached)


@pytest.mark.parametrize("failure", [None, (None, None)])
def test_a_passing_failure_is_not_kept(failure, monkeypatch):
    cached = whole(Made(9, lambda i: failure if i == 4 and os.getenv("DOWN") else i))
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
    cached = whole(Subset(ImageFolder(tmp_path, loader=loader), range(19, 0, -1)))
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
    epoch(cached := whole(Made(20, lambda index: read(f"{tmp_path}/{index}.png"))))
    epoch(cached), Image.new("L", (2, 2), 8).save(tmp_path / "5.png")
    assert (epoch(cached), os.path.exists) == ([7] * 5 + [8] + [7] * 14, before)


def test_a_file_that_was_missing_is_found_when_it_comes(tmp_path):
    def label(index):
        try:
            return (tmp_path / f"{index}.txt").read_text()
        except FileNotFoundError:
            return ""

    epoch(cached := whole(Made(9, label)))
    (tmp_path / "6.txt").write_text("cat")
    assert epoch(cached)[6] == "cat"


@pytest.mark.parametrize("workers", [0, 2])
def test_a_failed_spot_check_heals_and_a_second_stops_the_cache(monkeypatch, workers):
    cached = whole(Made(300, lambda index: os.getenv("LEVEL")))
    with data.said() as said:
        for level in "012":
            monkeypatch.setenv("LEVEL", level)
            epoch(cached, num_workers=workers)
            assert epoch(cached, num_workers=workers) == [level] * 300
    assert ["starts again" in said[0], "no more items" in said[1], len(said)] == [1, 1, 2]
    assert "0 items" in repr(cached)


def test_a_slow_dataset_is_hardly_fetched_for_the_checks(log):
    cached = whole(Made(24, lambda index: time.sleep(0.021) or index, log))
    for _ in range(5):
        epoch(cached)
    assert len(fetches(log)) <= 24 + 3


def random_view(draw, library):
    shape = [draw.choice([1, 3, 40, 70]) for _ in range(3)]
    view = np.random.default_rng(draw.randrange(99)).random(shape, np.float32)
    view = torch.tensor(view) if library is torch else view
    steps = [1, 1, 2] if library is torch else [1, 1, 2, -1]
    view = view[tuple(slice(draw.randrange(size), None, draw.choice(steps)) for size in shape)]
    view = library.moveaxis(view, draw.randrange(3), draw.randrange(3))
    return library.broadcast_to(view, (3, *view.shape)) if draw.random() < 0.2 else view


@pytest.mark.parametrize("library", [torch, np])
def test_a_copy_of_a_view_computes_the_same_bits(library):
    def compute(view):
        square = view.reshape(-1) @ view.reshape(-1)
        return view.tolist(), view.sum().item(), view.sum(-1).tolist(), square.item()

    views = [random_view(random.Random(seed), library) for seed in range(150)]
    expected = [*map(compute, views)]
    cached = CachedDataset(Made(150, views.__getitem__), compute, version=1)
    assert [cached[index] for index in range(150)] == expected
    assert [cached[index] for index in range(150)] == expected


def offset_by(offset):
    return Made(40, partial(operator.add, offset))


def test_datasets_that_look_alike_do_not_take_each_others_place(tmp_path):
    made = {}
    for _ in range(3):  # As a notebook's cell is run again
        for offset in (0, 100):
            made[offset] = whole(offset_by(offset), folder=tmp_path)
            gc.collect()
        for offset, dataset in made.items():
            assert epoch(dataset) == [*range(offset, offset + 40)]


@pytest.mark.filterwarnings("ignore:.*differs from the one in the cache")
def test_no_worker_serves_a_hit_while_another_checks_the_first(tmp_path):
    def slow(index):
        time.sleep(0.3 * (index == 0))
        return 100 + index

    epoch(whole(offset_by(0), folder=tmp_path))
    gc.collect()
    assert epoch(whole(Made(40, slow), folder=tmp_path), num_workers=2) == [*range(100, 140)]
