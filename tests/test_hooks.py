"""Inside a fetch, each library's calls give what they give outside one, errors included."""

import contextlib
import copy
import io
import pickle
import random
import struct
import subprocess
import sys
import tarfile
import tracemalloc
import warnings
import zipfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from cached import no_warning, temp  # noqa: F401
from pictures import decodes, either_way, encoded, new_cache, noise, random_file  # noqa: F401
from PIL import Image, ImageDraw, ImageEnhance, ImageFile, ImageFilter, ImageOps, PngImagePlugin
from torchvision import io as vision_io
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.datasets import folder
from torchvision.transforms import v2

from tensorcast._images.loading import KERNELS, load_kernels
from tensorcast._steps import fusing, moves

ANY_MODE = ["RGB", "RGB", "RGB", "L", "L", "1", "P", "LA", "RGBA", "CMYK", "I", "F", "HSV", None]


def box_in(image, draw):
    left, top = draw.randrange(-1, image.width + 1), draw.randrange(-1, image.height + 1)
    box = left, top, draw.randint(left, image.width + 1), draw.randint(top, image.height + 1)
    inside = 0, 0, image.width - image.width // 3, image.height - image.height // 4
    return draw.choice([box, inside, inside, [*inside], (0.4, 0.6, 1.5, 2.5), None, box[::-1]])


def size_for(image, draw):
    size = draw.choice([1, 9, 33, 80]), draw.choice([1, 9, 33, 80])
    return draw.choice([size, size, size, (9, 9), [*size], image.size, (0, 3), (2.0, 3), (3,)])


def write_through_load(image, draw):
    access = image.load()
    copied = image.copy()
    access[0, 0] = access[image.width - 1, image.height - 1]
    return copied


def write_to_a_replaced_core(image, draw):
    access = image.load()
    image.thumbnail((5, 5))
    access[0, 0] = 1


def write_bytes(image, draw):
    zeros = bytes(len(image.tobytes()))
    if not image.readonly:  # Pillow would write to the mapped file, and crash
        image.frombytes(zeros)


def colour(draw):
    return draw.choice([None, 0, 9, 300, -1, "red", (1, 2, 3), (7,), (1, 2, 3, 4), 1.0, [1, 2, 3]])


def transformed(image, draw):
    shears = (1, 0.3, -2, 0, 1, 0), [0.9, 0.1, 0, -0.2, 1.1, 3], (1, 0, 2, 0, 1, 0, 0, 0)
    data = draw.choice([*shears, *shears, (1e5, 0, 0, 1, 1, 0), (1, 0), None, (np.nan,) * 6])
    method, resample = draw.choice([0, 0, 0, 1, 2]), draw.choice([0, 2, 3, 1])
    return image.transform(size_for(image, draw), method, data, resample, fillcolor=colour(draw))


def pasted(image, draw):
    canvas = Image.new(draw.choice([image.mode, "RGB"]), size_for(image, draw), colour(draw) or 0)
    access = canvas.load()
    before = canvas.crop((0, 0, 5, 5))
    for _ in range(draw.choice([1, 1, 2])):
        corner = draw.randint(-40, 40), draw.randint(-9, 9)
        canvas.paste(image, draw.choice([corner, corner, corner, [*corner], None]))
    if draw.random() < 0.2:
        access[0, 0] = 1
    return draw.choice([canvas, canvas, before])


def merged(image, draw):
    bands = [*image.split()]
    bands[0] = draw.choice([bands[0], bands[-1], Image.fromarray(np.array(bands[0])), image])
    return Image.merge(draw.choice(["RGB", "HSV", image.mode]), bands)


def table(image, draw):
    ramp = [draw.randrange(256) for _ in range(256 * len(image.getbands()))]
    floats, wide = [x / 1.3 for x in ramp], [2 * x - 99 for x in ramp]
    return draw.choice(
        [ramp, floats, wide, np.array(ramp), ramp[:256], lambda x: draw.random() * x]
    )


def as_array(image):
    array = np.asarray(image)
    if array.dtype == object:  # Of a closed file, in Pillow 11. Its bytes are an address
        return array.shape, array.item() is image
    return (
        array.shape,
        array.dtype,
        array.flags.writeable,
        array.flags.c_contiguous,
        array.tobytes(),
    )


def as_bytes(image, draw):
    tensor = draw.choice([v1.PILToTensor(), v2.PILToTensor(), v2.ToImage()])(image)
    found = type(tensor), tensor.stride(), tensor.tolist()
    tensor.zero_()
    return found


def jittered(image, draw):
    torch.manual_seed(draw.randrange(99))
    ranges = [draw.choice([0, 0.4, 0.5]) for _ in range(4)]
    return draw.choice([v1, v2]).ColorJitter(*ranges)(image)


def moved(image, draw):
    torch.manual_seed(draw.randrange(99))
    pipeline = random_steps(draw)
    pipeline.transforms = [*pipeline.transforms[:2], lambda x: x]
    result = pipeline(image)
    return result if result is not image and not torch.is_tensor(result) else type(result)


ENHANCERS = [getattr(ImageEnhance, x) for x in ("Color", "Contrast", "Brightness", "Sharpness")]
FILTERS = [
    *(
        getattr(ImageFilter, name)
        for name in ("BLUR", "SMOOTH", "EMBOSS", "GaussianBlur", "Kernel")
    ),
    *map(ImageFilter.GaussianBlur, [0, 0.7, 3, (0, 2), [1, 2], -1, "a", np.float32(1)]),
    ImageFilter.Kernel((3, 3), [1] * 9, 0),
    ImageFilter.Kernel((3, 3), [1, -2, 0, 3, 4, 1, 2, 0, 1], 10, 3),
    ImageFilter.DETAIL(),
    ImageFilter.MedianFilter(),
]
CALLS = [
    transformed,
    pasted,
    merged,
    jittered,
    moved,
    as_bytes,
    lambda x, draw: as_array(x),
    lambda x, draw: x.convert(draw.choice(["L", "HSV"])),
    lambda x, draw: x.point(table(x, draw), draw.choice([None, None, None, "L"])),
    lambda x, draw: x.histogram(),
    lambda x, draw: draw.choice(x.split()),
    lambda x, draw: draw.choice(ENHANCERS)(x).enhance(draw.choice([0, 1, 0.3, 1.8, -1, 1e9, "a"])),
    lambda x, draw: Image.blend(x, x.transpose(draw.choice([0, 1, 2])), draw.uniform(-1, 2)),
    lambda x, draw: draw.choice([ImageOps.autocontrast, ImageOps.equalize, ImageOps.invert])(x),
    lambda x, draw: ImageOps.autocontrast(x, cutoff=3),
    lambda x, draw: ImageOps.posterize(ImageOps.solarize(x, 99), 3),
    lambda x, draw: v1.functional.adjust_hue(x, draw.uniform(-0.5, 0.5)),
    lambda x, draw: v1.ToPILImage()(v1.PILToTensor()(x).contiguous()),
    lambda x, draw: v2.functional.permute_channels(x, [2, 0, 1]),
    lambda x, draw: x.convert(draw.choice(ANY_MODE)),
    lambda x, draw: x.convert("RGB"),
    lambda x, draw: x.convert(mode="RGB"),
    lambda x, draw: x.copy(),
    lambda x, draw: x.crop(box_in(x, draw)),
    lambda x, draw: x.crop(box=box_in(x, draw)),
    lambda x, draw: x.transpose(draw.choice([0, 0, 1, 1, 2, 3, 5, 9])),
    lambda x, draw: x.resize(size_for(x, draw), draw.choice([None, 0, 1, 2, 2, 3, 3, 77])),
    lambda x, draw: x.resize((9, 9)),
    lambda x, draw: x.resize(size=size_for(x, draw), resample=Image.BILINEAR),
    lambda x, draw: x.resize((7, 5), 2, draw.choice([None, (0, 0, 1, 1)]), reducing_gap=2),
    lambda x, draw: x.draft(draw.choice(["RGB", "L", "YCbCr"]), (draw.randint(1, 30), 8)),
    lambda x, draw: x.load() is None,
    lambda x, draw: x.seek(draw.choice([0, 1, 1, 2])),
    lambda x, draw: x.thumbnail((20, 20)),
    lambda x, draw: x.putpixel((0, 0), 1),
    lambda x, draw: x.paste(1, (0, 0, 5, 5)),
    lambda x, draw: x.putalpha(99),
    lambda x, draw: x.putpalette(range(240)),
    write_bytes,
    lambda x, draw: x.info.update(transparency=draw.choice([0, (1, 2, 3)])),
    lambda x, draw: ImageDraw.Draw(x).line((0, 0, 9, 9), 1),
    write_through_load,
    write_to_a_replaced_core,
    lambda x, draw: x.rotate(
        30, draw.choice([0, 2, 3]), draw.random() < 0.3, fillcolor=colour(draw)
    ),
    lambda x, draw: x.filter(draw.choice(FILTERS)),
    lambda x, draw: ImageOps.exif_transpose(x),
    lambda x, draw: ImageOps.expand(x, draw.choice([2, (1, 0, -1, 3)]), colour(draw) or 0),
    lambda x, draw: Image.fromarray(np.array(x)),
    lambda x, draw: np.array(x).tolist(),
    lambda x, draw: dict(x.getexif()),
    lambda x, draw: (x.text, x.private_chunks),
    lambda x, draw: pickle.loads(pickle.dumps(x)),
    lambda x, draw: copy.copy(x),
    lambda x, draw: encoded(x, "PNG"),
    lambda x, draw: x.close() if draw.random() < 0.3 else None,
    lambda x, draw: x.__exit__(None, None, None),
    lambda x, draw: v1.functional.to_tensor(x).tolist(),
]


def outcome(call, *arguments):
    try:
        return call(*arguments)
    except Exception as error:
        return type(error), str(error).partition(" at 0x")[0]


def state(image):
    "All that a program can see of it."
    pixels = outcome(lambda: (image.tobytes(), image.getpalette(), bool(image.readonly)))
    file = getattr(image, "fp", None)
    about = type(image), image.format, image.mode, image.size, repr(image.info)
    return *about, pixels, file and file.closed, outcome(image.tell)


def chain(seed, path):
    "Random calls on an image and on those that come of it. It gives the images, and the rest."
    draw = random.Random(seed)
    with open(path, "rb") as file:
        sources = [
            partial(Image.open, path),
            partial(Image.open, file),
            partial(Image.open, io.BytesIO(path.read_bytes())),
            partial(lambda: folder.pil_loader(path)),
        ]
        results = [outcome(draw.choice(sources))]
        for _ in range(draw.randrange(7) if isinstance(results[0], Image.Image) else 0):
            images = [each for each in results if isinstance(each, Image.Image)]
            image = images[-1] if draw.random() < 0.7 else draw.choice(images)
            results.append(outcome(draw.choice(CALLS), image, draw))
        if seed % 2:  # Otherwise they are looked at once the fetch is over
            return [state(x) if isinstance(x, Image.Image) else x for x in results[-2:]]
    return results


def seen(seed, path, scope):
    with warnings.catch_warnings(record=True, action="always") as caught, scope:
        results = chain(seed, path)
    cores = {type(getattr(each, "_im", None)).__name__ for each in results}
    assert "Deferred" not in cores
    said = {str(each.message) for each in caught if each.category is not ResourceWarning}
    return repr([state(x) if isinstance(x, Image.Image) else x for x in results]), said


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("count", [300, pytest.param(4000, marks=pytest.mark.slow)])
def test_random_chains_of_pillows_calls_on_random_files(count, either_way, tmp_path, monkeypatch):
    cache, path, hits = new_cache(), tmp_path / "file", 0
    for number in range(count):
        draw = random.Random(number)
        path.write_bytes(random_file(draw))
        for seed in (draw.randrange(10**6) for _ in range(3)):
            monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", seed % 5 == 0)
            expected = seen(seed, path, contextlib.nullcontext())
            for _ in range(2):
                cache.process.resizes.clear()
                assert seen(seed, path, cache.fetching(1)) == expected, (number, seed)
        with cache.fetching(1) as fetch:
            outcome(folder.pil_loader, path)
            outcome(folder.pil_loader, path)
        hits += fetch.hits > 0
    assert hits > count / 4


def twice(call, **options):
    "Two fetches, which must give what the call gives. It returns how often the second decoded."
    cache, expected = new_cache(**options), call()

    def fetch():
        with cache.fetching(1):
            found = call()
        assert found == expected

    fetch()
    return decodes(fetch)


KINDS = {
    "JPEG": {},
    "MPO": {"save_all": True, "append_images": [noise(1)]},
    "PNG": {},
    "TIFF": {"compression": "tiff_lzw"},
    "BMP": {},
    "WEBP": {},
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_format_is_remembered_wherever_its_bytes_come_from(kind, tmp_path):
    (path := tmp_path / "a").write_bytes(data := encoded(noise(0), kind, **KINDS[kind]))
    with zipfile.ZipFile(tmp_path / "zip", "w") as archive:
        archive.writestr("a", data)
    with tarfile.open(tmp_path / "tar", "w") as archive:
        archive.add(path, "a")
    cache, expected = new_cache(), Image.open(path).tobytes()
    with zipfile.ZipFile(tmp_path / "zip") as zipped, tarfile.open(tmp_path / "tar") as tarred:
        files = [path, str(path), io.BytesIO(data), zipped.open("a")]
        with contextlib.suppress(AttributeError):  # Pillow 13.1 itself fails on a tar's members
            Image.open(tarred.extractfile("a")).load()
            files.append(tarred.extractfile("a"))
        for number, file in enumerate(files):
            with cache.fetching(1) as fetch:
                assert Image.open(file).tobytes() == expected
            assert (fetch.hits, fetch.misses) == ((1, 0) if number else (0, 1))


@pytest.mark.parametrize("mode", ["1", "L", "P", "LA", "RGBA", "CMYK", "I", "F", "I;16"])
def test_each_mode_is_remembered(mode):
    data = encoded(noise(0, mode=mode), "TIFF", compression="tiff_lzw")
    assert twice(lambda: state(Image.open(io.BytesIO(data)))) == 0


def test_the_frame_the_draft_and_truncation_are_in_the_key(monkeypatch):
    data = encoded(noise(0), "MPO", **KINDS["MPO"])

    def variants():
        plain, second, small, grey = (Image.open(io.BytesIO(data)) for _ in range(4))
        second.seek(1), small.draft("RGB", (10, 7)), grey.draft("L", None)
        return [each.tobytes() for each in (plain, second, small, grey)]

    assert (twice(variants), len(set(variants()))) == (0, 4)
    cut, cache = encoded(noise(0, (200, 200)))[:-900], new_cache()
    with monkeypatch.context() as patch, cache.fetching(1):
        patch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
        Image.open(io.BytesIO(cut)).load()
    with cache.fetching(1), pytest.raises(OSError, match="truncated"):
        Image.open(io.BytesIO(cut)).load()


def test_a_buffer_that_is_used_again_between_open_and_load():
    first, second = (encoded(noise(seed), "WEBP") for seed in range(2))

    def reusing():
        image = Image.open(file := io.BytesIO(first))
        file.seek(0), file.write(second), file.truncate()
        return image.tobytes(), Image.open(io.BytesIO(second)).tobytes()

    assert twice(reusing) == 0


def test_an_array_may_change_after_an_image_is_made_of_it():
    def changing():
        colour, grey = np.zeros((4, 4, 3), "u1"), np.zeros((4, 4), "u1")
        images = [Image.fromarray(colour), Image.fromarray(grey)]
        images += [each.resize((2, 2)) for each in images]
        colour[:], grey[:] = 9, 9
        return [each.tobytes() for each in images]

    twice(changing)


def test_images_that_another_thread_or_arrow_takes():
    data = encoded(noise(0))

    def handing_over():
        image = Image.open(io.BytesIO(data)).convert("RGB").resize((9, 9))
        with ThreadPoolExecutor(1) as pool:
            turned = pool.submit(image.rotate, 30).result()
        exported = getattr(image.copy(), "__arrow_c_array__", tuple)()  # From Pillow 11.2 on
        return turned.tobytes(), len(exported)

    assert twice(handing_over) == 0


def test_hooks_act_only_in_a_fetch_and_in_its_thread():
    owners = [Image, Image.Image, ImageFile.ImageFile, v1.Compose, v1.functional, folder]
    data, cache = encoded(noise(0)), new_cache()
    before = [dict(vars(each)) for each in owners]
    with cache.fetching(1) as fetch, ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: Image.open(io.BytesIO(data)).load()).result()
    assert ([dict(vars(each)) for each in owners], fetch.misses) == (before, 0)
    assert pickle.loads(pickle.dumps(v1.functional.to_tensor)) is v1.functional.to_tensor


def test_a_method_that_someone_has_patched_still_runs(monkeypatch):
    stock, data = Image.Image.resize, encoded(noise(0))
    monkeypatch.setattr(Image.Image, "resize", lambda image, size: stock(image, size).rotate(90))
    twice(lambda: Image.open(io.BytesIO(data)).resize((9, 9)).tobytes())


def test_a_file_that_is_too_large_is_refused_from_the_cache_too(tmp_path, monkeypatch):
    (path := tmp_path / "a.jpg").write_bytes(encoded(noise(0)))
    with (cache := new_cache()).fetching(1):
        folder.pil_loader(path)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 9)
    with cache.fetching(1), pytest.raises(Image.DecompressionBombError):
        folder.pil_loader(path)


def test_only_the_small_result_is_kept_until_the_original_is_wanted():
    data, cache = encoded(noise(0, (400, 300))), new_cache()

    def fetch(call):
        with cache.fetching(1):
            found = call(Image.open(io.BytesIO(data))).tobytes()
        assert found == call(Image.open(io.BytesIO(data))).tobytes()

    small, corner = (lambda x: x.resize((20, 20))), (lambda x: x.crop((0, 0, 9, 9)))
    assert [decodes(partial(fetch, small)) - 1 for _ in range(2)] == [1, 0]
    assert cache.store.usage() < (1, 2000)
    assert [decodes(partial(fetch, corner)) - 1 for _ in range(2)] == [1, 0]
    assert cache.store.usage() > (2, 360_000)


def random_steps(draw):
    lib = draw.choice([v1, v2])
    size = draw.choice([5, 17, (9, 30), (40, 8), [12]])
    mode = draw.choice([*[v1.InterpolationMode.BILINEAR, v1.InterpolationMode.BICUBIC] * 2, 0])
    padding = draw.choice([None, 0, 3, (1, 2), [1, 2, 3, 4], -1])
    border = {"padding_mode": draw.choice(["constant", "edge", "reflect", "symmetric"])}
    border = draw.choice([border, {"fill": 9}, {"fill": (1, 2, 3)}, {"pad_if_needed": True}, {}])
    ranges = draw.choice([(), ((0.9, 3), (0.7, 0.8)), ((1, 1), (1, 1)), ((0.1, 1), (0.01, 0.02))])
    candidates = [
        lib.RandomHorizontalFlip(draw.choice([0, 0.3, 1])),
        lib.RandomVerticalFlip(),
        lib.RandomCrop(size, padding, **border),
        lib.CenterCrop(size),
        lib.Resize(size, mode, draw.choice([None, None, 99]) if isinstance(size, int) else None),
        *[lib.RandomResizedCrop(size, *ranges, interpolation=mode)] * 3,
        lib.Grayscale(draw.choice([1, 3])),
        draw.choice(
            [lib.RandomInvert(1), lib.RandomEqualize(1), lib.ColorJitter(0.4, 0.4, 0, 0.1)]
        ),
        draw.choice([lib.RandAugment, lib.TrivialAugmentWide, lib.AutoAugment, lib.AugMix])(),
    ]
    mean = draw.choice([[0.4, 0.5, 0.6], (0.5,), torch.rand(3), np.ones(3), torch.rand(3, 1, 1)])
    normalize = lib.Normalize(mean, draw.choice([[0.2, 0.3, 0.1], [2], [0]]), draw.random() < 0.3)
    conversions = [
        [lib.ToTensor()],
        [lib.ToTensor(), normalize],
        [lib.PILToTensor(), lib.ConvertImageDtype(torch.float32), normalize],
        [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.4], [0.3])],
        [v2.ToImage(), v2.ToDtype(torch.float32), v2.ToPureTensor()],
        [v2.ToImage(), v2.ToDtype(torch.bfloat16, scale=True)],
        [v2.ToImage(), v2.ToDtype({tv_tensors.Image: torch.float32, "others": None}, True)],
        [v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.4] * 3, [0.3] * 3)],
    ]
    return lib.Compose([*draw.sample(candidates, draw.randrange(4)), *draw.choice(conversions)])


def random_input(draw):
    size = draw.choice([1, 9, 36, 70]), draw.choice([1, 12, 36, 50])
    data = encoded(noise(0, size, draw.choice(["RGB", "RGB", "RGB", "L", "RGBA"])), "PNG")

    def tensor():
        return vision_io.decode_png(torch.frombuffer(bytearray(data), dtype=torch.uint8))

    makers = [
        lambda: Image.open(io.BytesIO(data)),
        lambda: Image.open(io.BytesIO(data)).convert("RGB"),
        lambda: Image.open(io.BytesIO(data)).convert("RGB").rotate(180),
        tensor,
        lambda: tv_tensors.Image(tensor().contiguous()),
    ]
    return draw.choice(makers)


def result_of(pipeline, make, seed):
    torch.manual_seed(seed)
    found = outcome(lambda: pipeline(make()))
    if isinstance(found, torch.Tensor):
        strides = [step for step, n in zip(found.stride(), found.shape, strict=True) if n > 1]
        found = type(found), found.dtype, strides, found.tolist()
    return repr(found if not isinstance(found, Image.Image) else state(found)), torch.rand(1).item()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("count", [500, pytest.param(8000, marks=pytest.mark.slow)])
def test_random_pipelines_give_the_same_values_layouts_errors_and_draws(count, either_way):
    cache, fused = new_cache(), 0
    for seed in range(count):
        draw = random.Random(seed)
        pipeline, make = random_steps(draw), random_input(draw)
        expected = result_of(pipeline, make, seed)
        with cache.fetching(1) as fetch:
            assert result_of(pipeline, make, seed) == expected, (seed, pipeline)
        fused += any(topic == "fused" for topic, _ in fetch.facts)
        assert not any(topic == "off" and "test" not in text for topic, text in fetch.facts)
    assert fused > count / 4


def test_chains_on_usual_images_reach_every_exact_kernel(tmp_path):
    "Random files are mostly of other modes, on which few calls are hooked."
    load_kernels()
    cache, path = new_cache(), tmp_path / "a"
    for number in range(40):
        path.write_bytes(encoded(noise(number, mode="RGB" if number % 3 else "L"), "PNG"))
        for seed in range(60 * number, 60 * number + 60):
            expected = seen(seed, path, contextlib.nullcontext())
            assert seen(seed, path, cache.fetching(1)) == expected, seed
    unused = KERNELS.keys() - cache.notes.read("kernels")
    assert unused == {"separable blur", "rotation and shear in float32", "resizing tensors"}


@pytest.mark.parametrize("size", [(3, 3), (150, 120)])
def test_an_image_with_boxes_and_a_mask(size, either_way):
    dtypes = {tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64, "others": None}
    normalize = partial(v2.Normalize, [0.4, 0.5, 0.6], [0.2] * 3)
    endings = [
        [v2.ToImage(), v2.ToDtype(torch.float32, True), normalize(), v2.ToPureTensor()],
        [v2.ToImage(), v2.ToDtype(dtypes, True), normalize(inplace=True)],
        [v2.ToImage(), v2.RandomVerticalFlip(), v2.ToDtype(dtypes, True), normalize()],
        [v2.PILToTensor(), v2.ToDtype(torch.float32, True)],
        [v2.ToImage(), v2.ToDtype(torch.float32), v2.Normalize(torch.ones(3, 16, 16), [1])],
    ]

    def result(steps, second):
        torch.manual_seed(0)
        boxes = tv_tensors.BoundingBoxes([0, 1, 2, 3], format="XYXY", canvas_size=size[::-1])
        target = {"labels": torch.tensor([3]), "boxes": boxes, "second": second}
        pipeline = v2.Compose([v2.RandomHorizontalFlip(1), *steps])
        image, target = pipeline(noise(0, size), target)
        return [(type(x), x.dtype, x.stride(), x.tolist()) for x in (image, *target.values())]

    mask = torch.ones(size[::-1], dtype=torch.uint8)
    seconds = tv_tensors.Mask(mask), noise(1, size), tv_tensors.Image(mask.expand(3, -1, -1))
    with new_cache().fetching(1) as fetch:
        found = [outcome(result, steps, second) for steps in endings for second in seconds]
    assert found == [outcome(result, steps, second) for steps in endings for second in seconds]
    assert any(topic == "fused" for topic, _ in fetch.facts) == (size != (3, 3))


ROUGH = {
    "rotation": lambda lib: lib.RandomRotation(40, v1.InterpolationMode.BICUBIC, fill=9),
    "blur": lambda lib: lib.GaussianBlur((23, 5)),
    "blur of bytes": lambda lib: lib.Compose([lib.PILToTensor(), lib.GaussianBlur(23)]),
    "blur of an Image": lambda lib: lib.Compose([v2.ToImage(), lib.GaussianBlur(3)]),
}


@pytest.mark.parametrize("lib", [v1, v2])
@pytest.mark.parametrize("step", ROUGH)
def test_only_without_exact_does_a_step_differ_and_then_by_one_level(step, lib):
    def result():
        torch.manual_seed(0)
        found = ROUGH[step](lib)(noise(0, (200, 150)))
        return (type(found), torch.rand(1).item()), np.asarray(found).astype(int)

    load_kernels()
    about, expected = result()
    for exact in (True, False):
        with (cache := new_cache(exact=exact)).fetching(1):
            found = result()
        is_rough = {"separable blur", "rotation and shear in float32"} & {
            *cache.notes.read("kernels")
        }
        assert (found[0], bool(is_rough)) == (about, not exact)
        assert abs(found[1] - expected).max() <= (not exact)


def test_a_subclass_may_change_its_augmentation_space():
    class Gentler(v1.RandAugment):
        def _augmentation_space(self, num_bins, image_size):
            space = super()._augmentation_space(num_bins, image_size)
            space["Rotate"][0].mul_(0.5)
            return {"Rotate": space["Rotate"]}

    pipeline = v1.Compose([Gentler(), v1.RandAugment(9), Gentler(), v1.ToTensor()])
    twice(lambda: result_of(pipeline, partial(noise, 0), 0))


def test_a_long_chain_of_steps_that_wait_does_not_recurse(either_way):
    def chained():
        image = Image.new("RGB", (9, 9), "red")
        for number in range(1500):
            image = image.resize((9 + number % 2, 8))
        for _ in range(1500):
            image = ImageOps.invert(ImageOps.expand(image, 1).rotate(1).crop((1, 1, 9, 9)))
        return image.tobytes()

    twice(chained)


def recipe():
    normalize = v1.Normalize([0.4, 0.5, 0.6], torch.ones(3))
    return v1.Compose([v1.RandomCrop(8), v1.RandomHorizontalFlip(), v1.ToTensor(), normalize])


EDITS = {
    "a setting": lambda x: setattr(x[0], "size", (4, 6)),
    "a chance": lambda x: setattr(x[1], "p", 0),
    "in a list": lambda x: x[3].mean.__setitem__(0, 0.1),
    "in a tensor": lambda x: x[3].std.mul_(2),
    "another tensor": lambda x: setattr(x[3], "std", torch.rand(3)),
    "a step between": lambda x: x.__setitem__(1, v1.RandomVerticalFlip(1)),
    "a hook": lambda x: x[3].register_forward_hook(lambda step, inputs, result: -result),
    "a method": lambda x: setattr(x[1], "forward", lambda image: image.rotate(90)),
    "the default dtype": lambda x: torch.set_default_dtype(torch.float64),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_to_a_fused_step_takes_effect_at_once(edit):
    pipeline, make = recipe(), partial(noise, 0)
    try:
        with new_cache().fetching(2):
            before = result_of(pipeline, make, 3)
            EDITS[edit](pipeline.transforms)
            after = result_of(pipeline, make, 3)
        assert before != after == result_of(pipeline, make, 3)
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_move_that_fails_its_check_is_left_to_torchvision(monkeypatch):
    monkeypatch.setattr(v1.RandomCrop, "get_params", staticmethod(lambda _, size: (1, 0, *size)))
    moves.planner_for.cache_clear(), fusing._PLANS.clear()
    try:
        with new_cache().fetching(1) as fetch:
            found = result_of(recipe(), partial(noise, 0), 0)
    finally:
        moves.planner_for.cache_clear()
    assert found == result_of(recipe(), partial(noise, 0), 0)
    assert ("off", "RandomCrop is not fused: it failed its check") in fetch.facts


def test_torchvisions_decoders_give_their_own_copies_with_their_own_strides(tmp_path):
    cache, draw, hits = new_cache(), random.Random(0), 0

    def decoded(path, mode, turns):
        image = vision_io.decode_image(path, mode, turns)
        found = image.dtype, image.stride(), image.tolist()
        image.zero_()
        return found

    for _ in range(150):
        (path := tmp_path / "a").write_bytes(data := random_file(draw))
        if data.startswith(b"GIF"):  # A damaged one can crash the decoder
            continue
        arguments = str(path), draw.choice(["UNCHANGED", "RGB", "GRAY"]), draw.random() < 0.5
        expected = outcome(decoded, *arguments)
        for _ in range(3):
            with cache.fetching(1) as fetch:
                assert outcome(decoded, *arguments) == expected
        hits += fetch.hits
    assert hits > 30


def test_a_decoder_can_be_scripted_inside_a_fetch():
    data = vision_io.encode_png(image := torch.arange(12, dtype=torch.uint8).view(3, 2, 2))
    with new_cache().fetching(1):
        assert torch.jit.script(vision_io.decode_png)(data).equal(image)


def test_opencvs_decoders(tmp_path):
    cv2 = pytest.importorskip("cv2")
    cache, draw, hits = new_cache(), random.Random(1), 0

    def decoded(path, flags):
        data = np.fromfile(path, "u1") if path.exists() else np.zeros(3, "u1")
        images = [cv2.imread(str(path), *flags), cv2.imdecode(data, flags=[*flags, 1][0])]
        found = [x if x is None else (x.dtype, x.strides, x.tobytes()) for x in images]
        [x.fill(0) for x in images if x is not None]
        return found

    for number in range(150):
        (tmp_path / "a").write_bytes(random_file(draw))
        arguments = tmp_path / "ab"[number % 30 == 0], draw.choice([(), (0,), (-1,), (17,)])
        expected = outcome(decoded, *arguments)
        for _ in range(3):
            with cache.fetching(1) as fetch:
                assert outcome(decoded, *arguments) == expected, number
        hits += fetch.hits
    assert hits > 150


@pytest.mark.slow
def test_loading_the_kernels_draws_nothing_and_a_text_loader_never_does():
    program = """
import random, sys, numpy as np, torch, torchvision, tensorcast
loader = tensorcast.speed_up(torch.utils.data.DataLoader(["a"] * 9, 3, num_workers=1))
assert [len(list(loader)) for _ in range(3)] == [3] * 3 and "numba" not in sys.modules
states = lambda: repr([random.getstate(), np.random.get_state(), torch.get_rng_state().tolist()])
before = states()
tensorcast._images.loading.load_kernels()
assert "numba" in sys.modules and states() == before
"""
    load_kernels()  # So that they are compiled
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.slow
def test_an_item_that_reads_many_files_does_not_hold_them_all():
    files = [encoded(noise(seed, (1500, 1500))) for seed in range(60)]
    cache = new_cache()
    tracemalloc.start()
    with cache.fetching(1):
        small = [Image.open(io.BytesIO(data)).crop((0, 0, 9, 9)) for data in files]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.6 * 60 * 3 * 1500**2
    assert small[0].tobytes() == Image.open(io.BytesIO(files[0])).crop((0, 0, 9, 9)).tobytes()
    assert cache.store.usage().entries == 60


def test_a_png_with_international_text_is_remembered(tmp_path):
    (text := PngImagePlugin.PngInfo()).add_itxt("XML:com.adobe.xmp", "<été/>")
    noise(0).save(path := tmp_path / "a.png", pnginfo=text)
    cache = new_cache()

    def fetch():
        with cache.fetching(1):
            assert folder.pil_loader(path).tobytes() == noise(0).tobytes()

    assert [decodes(fetch) for _ in range(3)] == [1, 1, 0]


@pytest.mark.parametrize("resample", [Image.NEAREST, Image.BILINEAR])
@pytest.mark.parametrize("is_animated", [False, True])
def test_a_rotation_has_the_info_from_before_loading(resample, is_animated, either_way):
    data = encoded(noise(0), "WEBP", save_all=is_animated, append_images=[noise(1)])
    twice(lambda: Image.open(io.BytesIO(data)).rotate(30, resample).info)


def test_a_rotation_shares_a_list_in_the_info_only_if_pillows_does():
    load_kernels()
    data = encoded(noise(0), "PNG")

    def steps_of_the_source():
        image = Image.open(io.BytesIO(data))
        image.info["steps"] = []
        image.rotate(30, Image.BILINEAR).info["steps"].append("rotated")
        return image.info["steps"]

    twice(steps_of_the_source)


def tiff_with_a_child(mode, child_mode):
    "Its second page is also a sub-image of the first, as the levels of a pyramid are."
    pages = {"save_all": True, "append_images": [noise(1, (20, 15), child_mode)]}
    data = encoded(noise(0, mode=mode), "TIFF", compression="tiff_lzw", **pages)
    tags = Image.open(io.BytesIO(data)).tag_v2
    planar = struct.pack("<HHII", 284, 3, 1, 1)  # A tag that has its default value
    return data.replace(planar, struct.pack("<HHII", 330, 4, 1, tags.next), 1)


@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA"])
@pytest.mark.parametrize("child_mode", ["RGB", "L", "RGBA"])
def test_a_tiffs_sub_image_is_not_taken_for_its_first_page(mode, child_mode):
    def children():
        data = tiff_with_a_child(mode, child_mode)
        found = Image.open(io.BytesIO(data)).get_child_images()
        return [state(ImageOps.mirror(each)) for each in found]

    assert [each[2:4] for each in children()] == [(child_mode, (20, 15))]
    twice(children)


@pytest.mark.parametrize("inner", ["bmp", "png"])
@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_an_image_inside_an_icon(mode, inner):
    data = encoded(noise(0, (32, 32), mode), "ICO", bitmap_format=inner)
    twice(lambda: state(Image.open(io.BytesIO(data))))


def test_a_tiffs_exif_can_be_read_after_its_pixels(tmp_path):
    noise(0).save(path := tmp_path / "a.tif", compression="tiff_lzw")

    def loaded():
        with Image.open(path) as image:
            file = image.fp
            image.load()
            return file.closed, dict(image.getexif())

    assert twice(loaded) == 0


def test_a_webp_can_be_written_to_only_if_pillows_can():
    data = encoded(noise(0), "WEBP")

    def written():
        image = Image.open(io.BytesIO(data))
        return outcome(image.load().__setitem__, (0, 0), (1, 2, 3)), state(image)

    twice(written)


def test_a_file_that_cannot_be_remembered_is_named_among_what_is_off():
    cut = encoded(noise(0, (200, 200)))[:-900]
    with new_cache().fetching(1) as fetch, pytest.raises(OSError, match="truncated"):
        Image.open(io.BytesIO(cut)).load()
    assert fetch.facts == {("off", "some JPEG files are left to Pillow, after OSError")}


def test_a_grey_image_whose_core_has_a_palette():
    load_kernels()

    def enhanced():
        grey = noise(0, mode="P").point([*range(256)], "L")
        return state(grey.resize((9, 9))), outcome(lambda: state(Image.blend(grey, grey, 0.5)))

    twice(enhanced)
