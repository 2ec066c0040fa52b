"""Image files of every kind, and ways to see what a cache does with them."""

import contextlib
import io
import os
import tempfile
from unittest import mock

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from tensorcast._cache.options import Options
from tensorcast._fetching.cache import Cache, Caller
from tensorcast._images import loading

MODES = {
    "JPEG": ["RGB", "RGB", "L", "CMYK"],
    "MPO": ["RGB", "L"],
    "PNG": ["RGB", "RGB", "L", "1", "P", "LA", "RGBA", "I;16"],
    "WEBP": ["RGB", "RGBA"],
    "TIFF": ["RGB", "RGB", "L", "1", "P", "LA", "RGBA", "CMYK", "I", "F", "I;16"],
    "BMP": ["RGB", "L", "1", "P"],
    "GIF": ["P", "L"],
}


def noise(seed, size=(40, 30), mode="RGB"):
    "Smooth enough to compress, and different for each seed."
    pixels = np.random.default_rng(seed).integers(256, size=(6, 8, 4), dtype=np.uint8)
    image = Image.fromarray(pixels).resize(size)
    if mode not in ("RGBA", "LA"):
        image = image.convert("RGB")
    return image.convert("L").convert(mode) if mode == "I;16" else image.convert(mode)


def encoded(image, kind="JPEG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def random_file(draw):
    "The bytes of a file in any format and mode, with extras, and at times with damage."
    kind = draw.choice([*MODES])
    mode = draw.choice(MODES[kind])
    size = draw.choice([1, 2, 17, 33, 70]), draw.choice([1, 3, 16, 40, 65])
    image, options = noise(draw.randrange(10**6), size, mode), {}
    if kind == "MPO" or (kind in ("PNG", "WEBP", "TIFF", "GIF") and draw.random() < 0.2):
        options.update(save_all=True, append_images=[noise(draw.randrange(99), size, mode)])
    if kind not in ("BMP", "GIF") and draw.random() < 0.3:
        options["exif"] = exif = Image.Exif()
        exif[274] = draw.randint(1, 8)
    if kind == "TIFF":
        options["compression"] = draw.choice(["raw", "tiff_lzw", "tiff_adobe_deflate", "packbits"])
    if kind == "JPEG":
        options["progressive"] = draw.random() < 0.3
    if kind == "PNG":
        options["pnginfo"] = text = PngImagePlugin.PngInfo()
        if draw.random() < 0.4:
            text.add_text("before", "the pixels")
            text.add(b"prIv", b"after them", after_idat=True)
        if draw.random() < 0.1:
            text.add_itxt("title", "été", "fr")
        if mode in ("P", "L", "RGB") and draw.random() < 0.3:
            options["transparency"] = (0, 0, 0) if mode == "RGB" else 0
    data = bytearray(encoded(image, kind, **options))
    if kind == "PNG" and draw.random() < 0.3:  # As ImageMagick writes its dates
        PngImagePlugin.putchunk(chunk := io.BytesIO(), b"tEXt", b"after\0the pixels")
        data[-12:-12] = chunk.getvalue()
    if (damage := draw.random()) < 0.12:
        del data[draw.randrange(len(data) // 2, len(data)) :]
    elif damage < 0.2 and kind != "TIFF":  # libtiff leaves what it cannot read as it finds it
        data[draw.randrange(len(data) // 2, len(data))] ^= 1 << draw.randrange(8)
    return bytes(data)


def write_folder(root, count, size=(40, 30), suffix="jpg"):
    "Two classes of distinct files, for `ImageFolder`."
    for index in range(count):
        (root / str(index % 2)).mkdir(parents=True, exist_ok=True)
        noise(index, (size[0] + index % 3, size[1])).save(root / f"{index % 2}/{index}.{suffix}")
    return root


@contextlib.contextmanager
def counting(owner, name, counts=lambda *arguments: True):
    "Gets the number of calls, in this process and in those that it forks, as the block ends."
    stock, found = getattr(owner, name), []
    with tempfile.TemporaryFile() as file:

        def call(*arguments, **options):
            os.write(file.fileno(), b"." * counts(*arguments))
            return stock(*arguments, **options)

        with mock.patch.object(owner, name, call):
            yield found
        found.append(os.fstat(file.fileno()).st_size)


def decodes(run):
    "How many compressed images Pillow decodes in this call, or in an epoch of this loader."
    with counting(Image, "_getdecoder", lambda mode, name, *rest: name != "raw") as found:
        run() if callable(run) else list(run)
    return found[0]


def new_cache(**options):
    return Cache(None, Options(**options), Caller(None, is_asked=False))


@pytest.fixture(params=["kernels", "no kernels"])
def either_way(request, monkeypatch):
    loading.load_kernels()
    if request.param == "no kernels":
        for kernel in loading.KERNELS.values():
            monkeypatch.setattr(kernel, "function", None)
            monkeypatch.setattr(kernel, "failure", "kernels are off, for a test")
