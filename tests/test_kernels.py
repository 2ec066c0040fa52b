"""Each kernel gives its library's bits, on any size and any view, and stays inside its arrays."""

import ctypes
import mmap
import os
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from tensorcast._images import arrays

SIDES = [1, 2, 3, 7, 15, 16, 17, 31, 32, 33, 64, 100, 333]


@pytest.fixture(autouse=True)
def _loaded():
    arrays.load_kernels()
    assert arrays.kernels.verdict.startswith("on: Pillow's resize")


def fenced(shape, at_end):
    "An array that ends or begins at a page which no one may read."
    size, page = int(np.prod(shape)), mmap.PAGESIZE
    inner = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    for start in (0, page + inner):
        fence = ctypes.c_void_p(memory.ctypes.data + start)
        assert ctypes.CDLL(None).mprotect(fence, ctypes.c_size_t(page), 0) == 0
    start = page + (inner - size) * at_end
    return memory[start : start + size].reshape(shape)


def random_planes(draw, channels=None):
    "Planar or interleaved, flipped or not, with noise or with only the extreme values."
    channels = channels or draw.choice([1, 3])
    height, width, depth = draw.choice(SIDES), draw.choice(SIDES), draw.choice([0, 0, 3, 4])
    shape = (height, width, depth) if depth else (channels, height, width)
    memory = fenced(shape, draw.random() < 0.5)
    values = np.random.default_rng(draw.randrange(10**6)).integers(256, size=shape)
    memory[:] = values if draw.random() < 0.7 else values // 128 * 255
    planes = memory.transpose(2, 0, 1)[:channels] if depth else memory
    return planes[:, :: draw.choice([1, 1, -1]), :: draw.choice([1, 1, -1])]


def image_of(planes):
    return Image.fromarray(np.array(planes[0] if len(planes) == 1 else planes.transpose(1, 2, 0)))


def planes_of(image):
    return np.atleast_3d(np.array(image)).transpose(2, 0, 1)


@pytest.mark.parametrize("resample", [2, 3])
def test_any_part_of_a_resize_is_pillows(resample):
    draw = random.Random(resample)
    for _ in range(400):
        planes = random_planes(draw)
        size = [draw.choice([*SIDES, side, side + 1]) for side in planes.shape[:0:-1]]
        left, top = (draw.choice([0, draw.randrange(side)]) for side in size)
        box = left, top, draw.randint(left + 1, size[0]), draw.choice([top + 1, size[1]])
        expected = planes_of(image_of(planes).resize(size, resample).crop(box))
        np.testing.assert_array_equal(arrays.resized(planes, tuple(size), resample, box), expected)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_torchs_resize(mode):
    draw = random.Random(0)
    for _ in range(300):
        planes = random_planes(draw, 3)
        size = draw.choice(SIDES[1:]), draw.choice(SIDES[1:])  # torch can fail on one pixel
        tensor = torch.from_numpy(planes.copy())[None]
        expected = torch.nn.functional.interpolate(tensor, size[::-1], mode=mode, antialias=True)
        found = arrays.resized_as_by_torch(planes, size, 2 if mode == "bilinear" else 3)
        np.testing.assert_array_equal(found, expected[0].numpy())


def test_copies_and_tables():
    draw, tables = random.Random(0), np.random.default_rng(0).random((3, 256), np.float32)
    for _ in range(300):
        planes = random_planes(draw)
        np.testing.assert_array_equal(arrays.dense(planes), planes)
        assert Image.Image()._new(arrays.core_of(planes)) == image_of(planes)
        expected = np.stack([table[plane] for table, plane in zip(tables, planes, strict=False)])
        for result in np.empty_like(expected), np.empty(expected.shape[::-1], "f4").T:
            arrays.look_up(planes, tables[: len(planes)], result)
            np.testing.assert_array_equal(result, expected)


@pytest.fixture
def unloaded(monkeypatch):
    monkeypatch.setattr(arrays, "kernels", arrays.Kernels())
    return arrays.kernels


def test_a_pillow_that_resizes_otherwise_does_its_own_resizing(unloaded, monkeypatch):
    stock = Image.Image.resize
    monkeypatch.setattr(Image.Image, "resize", lambda image, size, _: stock(image, size, 1))
    arrays.load_kernels()
    assert (unloaded.is_vertical_first, "off: Pillow's resize" in unloaded.verdict) == (None, True)


def test_a_numba_that_does_not_load_costs_only_speed(unloaded, monkeypatch):
    monkeypatch.setitem(sys.modules, arrays.KERNELS, None)
    arrays.load_kernels()
    assert unloaded.verdict.startswith("off, since Numba did not load")
    planes = random_planes(random.Random(0))
    expected = planes_of(image_of(planes).resize((9, 9)))
    np.testing.assert_array_equal(arrays.resized(planes, (9, 9), 3, (0, 0, 9, 9)), expected)


@pytest.mark.slow
def test_the_portable_code_where_no_folder_can_hold_it():
    "Numba is given only a locator that finds no place for a module."
    environment = os.environ | {"NUMBA_CPU_NAME": "generic"}
    environment["NUMBA_CACHE_LOCATOR_CLASSES"] = "IPythonCacheLocator"
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not slow", "-p", "no:cov", __file__]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
