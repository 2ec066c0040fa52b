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
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from torchvision.transforms import functional as F

from tensorcast._images import arrays, loading
from tensorcast._images import operations as ops

SIDES = [1, 2, 3, 7, 15, 16, 17, 31, 32, 33, 64, 100, 333]


@pytest.fixture(autouse=True)
def _loaded():
    loading.load_kernels()
    assert {name: x.failure for name, x in loading.KERNELS.items() if not x.function} == {}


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


def dense_planes(draw, channels=None):
    "Without gaps, and at times dull or of one colour."
    source = random_planes(draw, channels)
    planes = fenced(source.shape, draw.random() < 0.5)
    planes[:] = draw.choice(
        [source, source, source // 9 + 100, source // 255 + 7, source[:, :1, :1]]
    )
    return planes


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
        np.testing.assert_array_equal(
            ops.resized(planes, tuple(size), resample == 3, box), expected
        )


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_torchs_resize(mode):
    draw = random.Random(0)
    for _ in range(300):
        planes = random_planes(draw)
        size = draw.choice(SIDES[1:]), draw.choice(SIDES[1:])  # torch can fail on one pixel
        tensor = torch.from_numpy(planes.copy())[None]
        expected = torch.nn.functional.interpolate(tensor, size[::-1], mode=mode, antialias=True)
        found = ops.resized_as_by_torch(planes, size, mode == "bicubic", (0, 0, *size))
        np.testing.assert_array_equal(found, expected[0].numpy())


def test_any_part_of_a_padded_image_is_pillows():
    draw = random.Random(0)
    for _ in range(400):
        planes = random_planes(draw)
        fill = np.uint8([draw.randrange(256) for _ in range(draw.choice([1, 3]))])
        x, y = (draw.choice([0, 4, -4, draw.randint(-400, 400)]) for _ in range(2))
        left, top = draw.randrange(40), draw.randrange(40)
        box = left, top, left + draw.choice(SIDES), top + draw.choice(SIDES)
        canvas = image_of(np.tile(fill[:, None, None], (1, box[3], box[2]))).convert("RGB")
        canvas.paste(image_of(planes), (x, y))
        expected = planes_of(canvas.crop(box))[: max(len(planes), len(fill))]
        np.testing.assert_array_equal(ops.placed(planes, x, y, fill, box), expected)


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


def same(found, image):
    np.testing.assert_array_equal(found, planes_of(image), strict=True)


def factor(draw):
    return draw.choice([0.0, 1.0, 0.1, -0.7, 1.9, 300.0, draw.uniform(0, 2), draw.uniform(0, 2)])


def test_tables_histograms_and_conversions():
    draw = random.Random(0)
    for _ in range(200):
        planes = dense_planes(draw)
        image, rgb = image_of(planes), image_of(planes).convert("RGB")
        tables = np.random.default_rng(0).integers(256, size=(3, 256), dtype="u1")
        same(ops.mapped(planes, tables), rgb.point(tables.ravel().tolist()))
        same(ops.mapped(planes, tables[:1]), image.point(tables[0].tolist() * len(planes)))
        same(ops.mapped(planes, ops.stretching(planes)), ImageOps.autocontrast(image))
        same(ops.mapped(planes, ops.equalising(planes)), ImageOps.equalize(image))
        assert ops.histogram(planes).ravel().tolist() == image.histogram()
        if len(planes) == 3:
            same(ops.to_grey(planes), image.convert("L"))
            same(ops.to_hsv(planes), image.convert("HSV"))
            same(ops.from_hsv(planes), Image.merge("HSV", image.split()).convert("RGB"))


@pytest.mark.slow
def test_every_colour():
    colours = np.indices((256, 256, 256), "u1").reshape(3, 4096, 4096)
    image = image_of(colours)
    same(ops.to_grey(colours), image.convert("L"))
    same(ops.to_hsv(colours), image.convert("HSV"))
    same(ops.from_hsv(colours), Image.merge("HSV", image.split()).convert("RGB"))


def test_blends():
    draw = random.Random(0)
    pairs = np.indices((256, 256), "u1")
    for _ in range(200):
        share, planes = factor(draw), dense_planes(draw, 3)
        saturated = ImageEnhance.Color(image_of(planes)).enhance(share)
        same(ops.blended(ops.to_grey(planes), planes, share), saturated)
        every_pair = Image.blend(image_of(pairs[:1]), image_of(pairs[1:]), share)
        same(ops.blended(pairs[:1], pairs[1:], share), every_pair)


def test_jitters():
    draw = random.Random(0)
    steps = F.adjust_brightness, F.adjust_contrast, F.adjust_saturation, F.adjust_hue
    for _ in range(300):
        planes, order = dense_planes(draw), tuple(draw.sample(range(4), 4))
        factors = [*(factor(draw) for _ in range(3)), draw.choice([-0.5, 0.5, draw.random() - 0.5])]
        factors = tuple(each if draw.random() < 0.8 else np.nan for each in factors)
        image = image_of(planes)
        for step in order:
            image = image if np.isnan(factors[step]) else steps[step](image, factors[step])
        same(ops.jittered(planes, order, factors), image)


def test_filters():
    draw = random.Random(0)
    for _ in range(300):
        planes = dense_planes(draw)
        weights = tuple(draw.choice([0.0, 1.0, -1.0, 5.0, draw.gauss(0, 2)]) for _ in range(9))
        numbers = weights, draw.choice([1.0, 13.0, 6.0, -0.3]), draw.choice([0.0, 128.0, -2.7])
        filtered = image_of(planes).filter(ImageFilter.Kernel((3, 3), *numbers))
        same(ops.filtered(planes, *numbers), filtered)
        radii = [draw.choice([0.0, 1e-9, 1.0, 2.0, 1000.0, draw.uniform(0, 9)]) for _ in "xy"]
        blurred = image_of(planes).filter(ImageFilter.GaussianBlur(tuple(radii)))
        same(ops.blurred(planes, *radii), blurred)


def test_the_separable_blur_is_within_a_level():
    draw = random.Random(0)
    for _ in range(200):
        planes = dense_planes(draw)
        sizes = [min(draw.choice([1, 3, 9, 23]), 2 * side - 1) for side in planes.shape[:0:-1]]
        sigmas = [draw.choice([1e-6, 0.1, 2.0, 500.0, draw.uniform(0.1, 2)]) for _ in "xy"]
        expected = planes_of(F.gaussian_blur(image_of(planes), sizes, sigmas))
        difference = ops.blurred_separably(planes, tuple(sizes), tuple(sigmas)) - expected.astype(
            int
        )
        assert abs(difference).max() <= 1


def random_matrix(draw):
    turn, shear, shift = draw.uniform(0, 7), draw.choice([0.1, 0.3, -0.99]), draw.randint(-9, 9)
    cos, sin = np.cos(turn), np.sin(turn)
    matrices = [
        (cos, sin, draw.uniform(-9, 50), -sin, cos, draw.uniform(-9, 50)),
        (1, shear, shift, 0, 1, 0),
        (1, 0, 0, shear, 1, shift),
        (1, 0, shift * draw.choice([1, 0.5, 0.45]), 0, 1, 0),
        (draw.uniform(-1, 3), 0, shift, 0, draw.choice([0, 0.1, 1 / 3, 2]), 0.1),
        (0, 1, 0, -1, 0, 7),
        [draw.gauss(0, 9) for _ in range(6)],
    ]
    return tuple(map(float, draw.choice(matrices)))


@pytest.mark.parametrize("resample", [0, 2, 3])
def test_any_part_of_an_affine_transform_is_pillows(resample):
    draw = random.Random(resample)
    for _ in range(500):
        planes, matrix = dense_planes(draw), random_matrix(draw)
        fill = [draw.randrange(256) for _ in range(draw.choice([len(planes), 3]))]
        size = draw.choice(SIDES), draw.choice(SIDES)
        box = *(draw.choice([0, draw.randrange(side)]) for side in size), *size
        image = image_of(planes).convert("RGB" if len(fill) == 3 else "L")
        expected = image.transform(size, 0, matrix, resample, fillcolor=tuple(fill)).crop(box)
        arguments = planes, matrix, np.uint8(fill), box
        if resample:
            same(ops.interpolated(*arguments, resample == 3), expected)
            rough = ops.roughly_interpolated(*arguments, resample == 3).astype(int)
            assert abs(rough - planes_of(expected)).max() <= 1
        else:
            same(ops.nearest(*arguments), expected)


def test_no_matrix_makes_a_kernel_read_outside():
    draw = random.Random(0)
    wild = [0.0, 1.0, -1.0, 0.5, 1e9, -1e18, 65536.0, 2.0**31, np.inf, np.nan]
    for _ in range(1000):
        planes = dense_planes(draw)
        planes[:] = 7
        matrix = tuple(draw.choice(wild) for _ in range(6))
        arguments = planes, matrix, np.full(len(planes), 7, "u1"), (0, 0, 40, 9)
        assert (ops.nearest(*arguments) == 7).all()
        assert (ops.interpolated(*arguments, draw.random() < 0.5) == 7).all()


@pytest.fixture
def unloaded(monkeypatch):
    for kernel in loading.KERNELS.values():
        monkeypatch.setattr(kernel, "function", None)
        monkeypatch.setattr(kernel, "failure", "")


def test_a_kernel_loads_with_those_of_its_module_and_no_others(unloaded):
    loading.load_kernels([ops.blurred.name])
    assert {x for x in loading.KERNELS.values() if x.function} == {ops.blurred, ops.filtered}


def test_a_pillow_that_resizes_otherwise_does_its_own_resizing(unloaded, monkeypatch):
    stock = Image.Image.resize
    monkeypatch.setattr(Image.Image, "resize", lambda image, size, _: stock(image, size, 1))
    loading.load_kernels()
    assert [x for x in loading.KERNELS.values() if x.failure] == [ops.resized]
    planes = random_planes(random.Random(0))
    same(ops.resized(planes, (9, 9), True, (0, 0, 9, 9)), stock(image_of(planes), (9, 9), 1))


def test_a_numba_that_does_not_load_costs_only_speed(unloaded, monkeypatch):
    monkeypatch.setitem(sys.modules, ops.resized.module, None)
    loading.load_kernels([ops.resized.name])
    assert ops.resized.failure.startswith("kernels did not load")
    planes = random_planes(random.Random(0))
    same(ops.resized(planes, (9, 9), True, (0, 0, 9, 9)), image_of(planes).resize((9, 9)))


FUSED = """
import numba
from tensorcast._images import operations as ops
from tensorcast._images.loading import load_kernels
from tensorcast._kernels import compiling

compiling.helper = numba.njit(error_model="numpy", fastmath={"contract"})
compiling.compiled = lambda *types: numba.njit([*types], error_model="numpy", fastmath={"contract"})
kernels = [ops.blended, ops.jittered, ops.filtered, ops.interpolated]
load_kernels([kernel.name for kernel in kernels])
assert [kernel.name for kernel in kernels if "other bits" not in kernel.failure] == []
"""


@pytest.mark.slow
def test_the_trials_tell_a_build_that_fuses_products_with_sums():
    "Here the kernels are built so, and Pillow is not."
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        pytest.skip("it needs a processor that can fuse them, and a Pillow that does not")
    subprocess.run([sys.executable, "-c", FUSED], check=True)


@pytest.mark.slow
def test_the_portable_code_where_no_folder_can_hold_it():
    "Numba is given only a locator that finds no place for a module."
    environment = os.environ | {"NUMBA_CPU_NAME": "generic"}
    environment["NUMBA_CACHE_LOCATOR_CLASSES"] = "IPythonCacheLocator"
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not slow", "-p", "no:cov", __file__]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
