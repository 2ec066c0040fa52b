"""CacheItems on real Learners and files. Every run is compared with the stock run, bit for bit."""

import gc
import multiprocessing
import os
import random
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from cached import no_warning, temp  # noqa: F401
from fastai.tabular import all as tabular
from fastai.text import all as text
from fastai.vision import all as vision
from fastai.vision.all import Resize
from launch import run_checks, torchrun
from pictures import decodes, new_cache
from torch import nn

from tensorcast import DeviceLoader, TensorcastError, TensorcastWarning, named_tensors
from tensorcast.fastai import CacheItems, CastToTensor

pytestmark = pytest.mark.filterwarnings("ignore:load_learner")
slow = pytest.mark.slow
COUNT, LOG = 30, tempfile.TemporaryFile()  # noqa: SIM115
# The most that an epoch of whole items opens: each loader's first hit, and at random one more.
CHECKS = 2 * 2


def write_files(folder):
    for index in range(COUNT):
        pixels = np.random.default_rng(index).integers(256, size=(20 + index % 5, 24, 3))
        vision.Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{index}.jpg")
        vision.Image.fromarray((pixels[..., 0] % 2).astype(np.uint8)).save(folder / f"{index}.png")
    return [folder / f"{index}.jpg" for index in range(COUNT)]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("images"))


def counted(file):
    os.write(LOG.fileno(), b".")
    return file


def opened():
    "How many files were opened since the last call."
    count = os.lseek(LOG.fileno(), 0, os.SEEK_CUR)
    os.lseek(LOG.fileno(), 0, os.SEEK_SET)
    return count


def label(file):
    return "ab"[int(file.stem) % 2]


def boxes(file):
    return [[1, 2, 15, 16], [4, 3, 20, 19]][: 1 + int(file.stem) % 2]


TARGETS = {
    "classes": ([vision.CategoryBlock], [label]),
    "masks": ([vision.MaskBlock(["a", "b"])], [lambda file: file.with_suffix(".png")]),
    "points": ([vision.PointBlock], [lambda file: [[int(file.stem) / 2, 9]]]),
    "boxes": (
        [vision.BBoxBlock, vision.BBoxLblBlock],
        [boxes, lambda file: ["a", "b"][: len(boxes(file))]],
    ),
}


def loaders(files, item_tfms, task="classes", workers=0, get_x=counted, **options):
    blocks, getters = TARGETS[task]
    block = vision.DataBlock(
        (vision.ImageBlock, *blocks),
        getters=[get_x, *getters],
        n_inp=1,
        splitter=vision.IndexSplitter(range(0, COUNT, 3)),
        item_tfms=item_tfms,
        **options,
    )
    return block.dataloaders(files, bs=4, num_workers=workers)


def any_loss(pred, *targets):
    return (pred.mean() - sum(torch.Tensor(y.float()).mean() for y in targets)) ** 2


class Batches(vision.Callback):
    "Records every batch with its classes."

    def before_batch(self):
        tensors = [x for _, x in named_tensors((self.xb, self.yb), remove_duplicate=False)]
        self.learn.seen.append([(type(x), x.dtype, x.stride(), x.tolist()) for x in tensors])


def learner(dls, cbs=(), **options):
    layers = nn.Conv2d(3, 2, 3), nn.Dropout(0.1), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    learn = vision.Learner(dls, nn.Sequential(*layers), cbs=[Batches(), *cbs], **options)
    learn.logger, learn.seen = vision.noop, []
    return learn.remove_cb(learn.progress)


def fit(learn):
    learn.fit(2)
    return learn.recorder.values


def compare(make_loaders, use=fit, callback=None, **options):
    "Run with and without the callback. Give the cached Learner, and each run's opened files."
    runs, counts = [], []
    for cbs in ([], [callback or CacheItems()]):
        vision.set_seed(0)
        learn = learner(make_loaders(), cbs, **options)
        opened()
        result = use(learn)
        weights = [each.tolist() for each in learn.model.parameters()]
        draws = random.random(), np.random.rand(), torch.rand(1).item()
        runs.append((learn.seen, result, weights, draws))
        counts.append(opened())
    assert runs[0] == runs[1]
    assert learn.seen
    return learn, counts


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=slow)])
@pytest.mark.parametrize("method", ["crop", "squish"])
@pytest.mark.parametrize("task", TARGETS)
def test_training_is_the_same(task, method, workers, files):
    def make():
        augment = vision.aug_transforms(max_warp=0) if method == "crop" else None
        return loaders(files, Resize(12, method), task, workers, batch_tfms=augment)

    learn, _ = compare(make, loss_func=None if task == "classes" else any_loss)
    assert "Pillow's decoding" in repr(learn.cache_items)


class Noise(vision.Transform):
    "Draws from a generator of its own, and hardly ever acts."

    order = 2

    def __init__(self):
        self.generator = np.random.default_rng(0)

    def encodes(self, image: vision.PILImage):
        return image.rotate(90) if self.generator.random() < 0.1 else image


class Rare(vision.Transform):
    "Random for one item only."

    def encodes(self, image: vision.PILImage):
        return image.rotate(random.randrange(90)) if image.height == 22 else image


class DeclaredRare(Rare, vision.RandTransform):
    pass


class Skip(vision.Transform):
    def encodes(self, image: vision.PILImage):
        if image.height == 22:
            raise vision.SkipItemException
        return image


PIPELINES = {
    "flip": lambda: [vision.FlipItem(), Resize(12)],
    "dihedral": lambda: [vision.DihedralItem(), Resize(12)],
    "squish and crop": lambda: [Resize(16, "squish"), vision.RandomCrop(8)],
    "random crop": lambda: [vision.RandomResizedCrop(8)],
    "pad": lambda: [Resize(12, "pad"), Resize(130, "pad", "zeros")],
    "ratio": lambda: [vision.RatioResize(20), vision.RandomCrop(8)],
    "own generator": lambda: [Resize(12, "squish"), Noise()],
    "rare": lambda: [Rare(), DeclaredRare(), Resize(12)],
    "skip": lambda: [vision.FlipItem(), Skip(), Resize(12)],
}


@pytest.mark.filterwarnings("ignore:.*every item is random")
@pytest.mark.parametrize("version", [None, 1])
@pytest.mark.parametrize("name", PIPELINES)
@pytest.mark.slow
def test_any_item_transforms(name, version, files):
    compare(lambda: loaders(files, PIPELINES[name]()), callback=CacheItems(version=version))


@pytest.mark.parametrize("pad_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("corner", [(0, 0), (16, 0), (0, 12), (20, 0)])
def test_a_crop_has_the_info_of_fastais(pad_mode, corner, files):
    def cropped():
        image = vision.PILImage.create(files[0]).crop_pad(8, corner, pad_mode=pad_mode)
        return type(image), image.info, image.tobytes()

    with new_cache().fetching(1):
        found = cropped()
    assert found == cropped()


def test_later_epochs_run_the_getters_and_decode_nothing(files):
    def use(learn):
        learn.fit(1), opened()
        counts.append(decodes(lambda: (learn.fit(2), learn.get_preds())))

    counts = []
    learn, (stock, cached) = compare(lambda: loaders(files, Resize(12)), use)
    assert (counts, cached) == ([stock, 0], stock)
    assert "resized images" in repr(learn.cache_items)


def test_a_method_that_is_added_to_a_transform_takes_effect(files):
    def use(learn):
        class Late(vision.Transform):
            order = 9

            def encodes(self, x: vision.TensorImage):
                return x

        for loader in learn.dls.loaders:
            loader.after_item.add(Late())
        learn.fit(1)

        @Late
        def encodes(self, x: vision.TensorCategory):
            return 1 - x

        return fit(learn)

    compare(lambda: loaders(files, Resize(12)), use)


def test_an_item_that_draws_stays_out(files):
    def rare(file):
        return files[random.randrange(2)] if file.stem == "2" else file

    callback = CacheItems(version=1)
    learn, _ = compare(lambda: loaders(files, Resize(12, "squish"), get_x=rare), callback=callback)
    assert "whole items" in repr(callback)
    assert f"({COUNT} items" in repr(learn.cache_items)  # That one is a decoding


@pytest.mark.parametrize("workers", [0, 1])
def test_a_corrected_label_and_a_replaced_file(tmp_path, workers):
    def make():
        table = pd.DataFrame({"file": map(str, files := write_files(tmp_path))})
        table["y"] = [*map(label, files)]
        options = {"item_tfms": Resize(12), "bs": 4, "num_workers": workers, "seed": 0}
        return vision.ImageDataLoaders.from_df(table, "/", **options)

    def use(learn):
        learn.fit(1)
        learn.dls.valid.items.iloc[0, 1] = "ab"[learn.dls.valid.items.iloc[0, 1] == "a"]
        vision.Image.new("RGB", (20, 20)).save(learn.dls.train.items.iloc[0, 0])
        return fit(learn)

    compare(make, use)


def test_a_folder_serves_the_next_learner_until_it_is_cleared(files, tmp_path):
    def run(**options):
        callback = CacheItems(folder=tmp_path, **options)
        return compare(lambda: loaders(files, Resize(12, "squish")), lambda x: x.fit(1), callback)

    assert run(version="1")[1][1] >= COUNT
    gc.collect()
    learn, (_, count) = run(version="1")
    assert count <= CHECKS
    learn.cache_items.clear(), learn.fit(1)
    assert opened() >= COUNT
    run()
    learn = learner(loaders(files, Resize(12, "squish")), [CacheItems(folder=tmp_path)])
    assert decodes(lambda: learn.fit(1)) == 0


def test_adding_it_twice_makes_one_cache(files):
    learn = learner(loaders(files, Resize(12)), [first := CacheItems()])
    learn.fit(1)
    assert decodes(lambda: learn.add_cb(CacheItems()).fit(1)) < 3  # A wrong guess of the stage
    assert repr(first) == repr(learn.cache_items)


@pytest.mark.parametrize("step", [Resize, vision.RandomResizedCrop])
def test_not_exact_differs_by_rounding_and_keeps_the_masks(files, step):
    runs = []
    for cbs in ([], [CacheItems(exact=False)]):
        vision.set_seed(0)
        fit(learn := learner(loaders(files, step(13), "masks"), cbs, loss_func=any_loss))
        runs.append(learn.seen)
    for (image, mask), (rough, same_mask) in zip(*runs, strict=True):
        assert (image[:3], mask) == (rough[:3], same_mask)
        assert np.abs(np.subtract(image[3], rough[3])).max() < 1.01 / 255


def listed(results):
    return [each.tolist() for _, each in named_tensors(results)]


def shown(learn):
    learn.show_results(max_n=2)
    pictures = [axes.images[0].get_array().tolist() for axes in vision.plt.gcf().axes]
    vision.plt.close("all")
    return pictures


def resize_by_new_loaders(learn):
    learn.dls = loaders([*learn.dls.train.items, *learn.dls.valid.items], Resize(16))


def resize_by_new_steps(learn):
    for loader in learn.dls.loaders:
        loader.after_item = vision.Pipeline([Resize(16), vision.ToTensor()])


def flip_in_mid_epoch(learn):
    def add(callback):
        if callback.training and callback.iter == 1:
            callback.dl.after_item.add(vision.FlipItem())

    learn.fit(1, cbs=vision.Callback(after_batch=add))


def predict_in_mid_epoch(learn):
    def look(callback):
        batches.append(listed(callback.dl.new(learn.dls.valid_ds, shuffle=False).one_batch()))

    batches = []
    learn.fit(1, cbs=vision.Callback(after_batch=look))
    return batches


USES = {
    "tta": lambda learn: listed(learn.tta(n=2)),
    "tta on training": lambda learn: listed(learn.tta(0, n=1)),
    "tta, other steps": lambda learn: listed(
        learn.tta(n=1, item_tfms=[Resize(8), vision.ToTensor], batch_tfms=vision.IntToFloatTensor)
    ),
    "get_preds": lambda learn: listed(learn.get_preds(0, with_input=True, with_loss=True)),
    "predict": lambda learn: listed(learn.predict(learn.dls.valid.items[1])),
    "test_dl": lambda learn: listed(learn.get_preds(dl=learn.dls.test_dl(learn.dls.train.items))),
    "show_results": shown,
    "lr_find": lambda learn: (
        learn.lr_find(num_it=12, show_plot=False, suggest_funcs=None),
        listed(learn.recorder.losses),
    ),
    "new loaders": resize_by_new_loaders,
    "new steps": resize_by_new_steps,
    "mid-epoch": flip_in_mid_epoch,
    "a test loader made in mid-epoch": predict_in_mid_epoch,
}


QUICK = ("tta", "predict", "show_results", "new loaders", "mid-epoch")


@pytest.mark.parametrize(
    ("name", "workers"),
    [
        *(pytest.param(name, 0, marks=[] if name in QUICK else slow) for name in USES),
        *(pytest.param(name, 1, marks=slow) for name in ("tta", "get_preds", "new steps")),
    ],
)
def test_between_two_fits(name, workers, files, tmp_path):
    def use(learn):
        return learn.fit(1), USES[name](learn), learn.fit(1), learn.recorder.values

    learn, _ = compare(lambda: loaders(files, Resize(12), workers=workers), use, path=tmp_path)
    assert decodes(learn.validate) == 0


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=slow)])
@pytest.mark.parametrize("change", [{"size": vision.fastuple(16, 16)}, {"method": "crop"}])
def test_a_step_that_is_changed_in_place(change, workers, files):
    def use(learn):
        learn.fit(1)
        vars(learn.dls.train.after_item.resize).update(change)
        return fit(learn)

    compare(lambda: loaders(files, Resize(12, "squish"), workers=workers), use)


def test_through_a_device_loader_and_with_the_cast(files):
    def use(learn):
        learn.dls.loaders = [DeviceLoader(each, "cpu") for each in learn.dls.loaders]
        return fit(learn.add_cb(CastToTensor())), listed(learn.get_preds())

    learn, _ = compare(lambda: loaders(files, Resize(12)), use)
    assert f"({COUNT} items" in repr(learn.cache_items)


def test_a_plain_fastai_loader():
    def make():
        items = [(torch.full((3, 4, 4), i / 9), i % 2) for i in range(9)]
        noisy = lambda item: (item[0] + random.random(), item[1])  # noqa: E731
        loader = vision.DataLoader(items, 4, shuffle=True, after_item=noisy)
        return vision.DataLoaders(loader, loader.new(shuffle=False))

    learn, _ = compare(make, loss_func=nn.CrossEntropyLoss())
    assert "(0 items" in repr(learn.cache_items)


def test_a_bound(files):
    with pytest.warns(TensorcastWarning, match="is full with"):
        learn, _ = compare(lambda: loaders(files, Resize(12)), callback=CacheItems(50_000))
    assert " bytes, full)" in repr(learn.cache_items)
    with pytest.raises(TensorcastError, match="max_bytes"):
        CacheItems("1GB")


def test_an_error_in_an_item_arrives_unchanged(files):
    learn = learner(loaders([*files[:-1], Path("1.jpg")], Resize(12)), [CacheItems()])
    with pytest.raises(FileNotFoundError) as caught:
        learn.fit(1)
    assert caught.value.__context__ is None


def text_loaders(**options):
    table = pd.DataFrame(
        {"text": [["a", "b", "c", "d", "e", "f"][i % 3 :] for i in range(20)], "y": 0}
    )
    blocks = vision.TransformBlock(text.Numericalize(min_freq=1), **options), vision.CategoryBlock
    block = vision.DataBlock(blocks, get_x=lambda row: row.text, get_y=lambda row: row.y)
    return block.dataloaders(table, bs=2, num_workers=0)


def table_loaders():
    table = pd.DataFrame({"x": np.arange(20.0), "y": np.arange(20.0)})
    return tabular.TabularDataLoaders.from_df(table, cont_names=["x"], y_names="y", bs=4)


def torch_loaders():
    loader = torch.utils.data.DataLoader([(torch.ones(2), 1.0)] * 8, 4)
    return vision.DataLoaders(loader, loader)


class Anything(nn.Linear):
    def forward(self, *inputs):
        return super().forward(inputs[-1].float().mean().reshape(1))


def fit_anything(learn):
    learn.model, learn.loss_func = Anything(1, 1), any_loss
    return fit(learn)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda files: text_loaders(dl_type=text.LMDataLoader), "LMDataLoader alone"),
        (lambda files: table_loaders(), "by an index"),
        (lambda files: torch_loaders(), "speed_up"),
    ],
)
def test_it_leaves_alone_what_it_cannot_cache_and_says_so_once(make, reason, files):
    with pytest.warns(TensorcastWarning, match=reason) as warned:
        learn, _ = compare(lambda: make(files), fit_anything, loss_func=any_loss)
    assert sum(each.category is TensorcastWarning for each in warned) == 1
    assert "(0 items" in repr(learn.cache_items)


def test_a_text_classifier():
    options = {"dl_type": text.SortedDL, "dls_kwargs": {"before_batch": text.pad_input}}
    learn, _ = compare(lambda: text_loaders(**options), fit_anything, CacheItems(version=1))
    assert "(20 items" in repr(learn.cache_items)


def test_removing_it_restores_the_loaders_and_its_files_go_with_it(files):
    learn, callback = learner(loaders(files, Resize(12))), CacheItems()
    learn.fit(1)
    names = [set(vars(each)) for each in (learn, *learn.dls.loaders)]
    counts = [decodes(lambda: learn.fit(1, cbs=callback)) for _ in range(2)]  # As `fine_tune` does
    assert counts == [COUNT, 0]
    assert [set(vars(each)) for each in (learn, *learn.dls.loaders)] == names
    assert decodes(lambda: learn.fit(1)) == COUNT
    folder = callback._caches.in_use()[0].store.folder.path
    callback = None
    gc.collect()
    assert not folder.exists()


def test_an_exported_learner_holds_no_cache(files, tmp_path):
    learn = learner(loaders(files, Resize(12)), [CacheItems(1e7)], path=tmp_path)
    learn.fit(1)
    learn.export()
    exported = (tmp_path / "export.pkl").read_bytes()
    assert b"tensorcast._" not in exported
    assert b"tensorcast-cache" not in exported
    assert b"_Caches" not in exported
    loaded = vision.load_learner(tmp_path / "export.pkl")
    assert listed(loaded.predict(files[0])) == listed(learn.predict(files[0]))
    assert loaded.cache_items._caches.in_use() == []
    loaded.dls = loaders(files, Resize(12))
    loaded.fit(1)
    assert f"({COUNT} items" in repr(loaded.cache_items)


@slow
def test_spawned_workers(files):
    multiprocessing.set_start_method("spawn", force=True)
    try:
        learn = learner(loaders(files, Resize(12), workers=1), [CacheItems()])
        learn.validate()
    finally:
        multiprocessing.set_start_method("fork", force=True)
    assert "(10 items" in repr(learn.cache_items)
    spawned, learn.seen = learn.seen, []
    learn.remove_cb(learn.cache_items).validate()
    assert spawned == learn.seen


def check_distrib_ctx(rank):
    import fastai.distributed  # noqa: F401

    def use(learn):
        with learn.distrib_ctx(sync_bn=False, cpu=True):
            learn.fit(1)
            torch.distributed.barrier()
            assert "cache_items" not in vars(learn) or "(0 items" not in repr(learn.cache_items)
            return fit(learn)

    files = [Path(sys.argv[1], f"{index}.jpg") for index in range(COUNT)]
    with mock.patch.object(torch.Tensor, "cuda", lambda x: x):  # fastai broadcasts on the GPU
        compare(lambda: loaders(files, Resize(12), workers=rank), use)


@slow
def test_two_ranks_share_the_cache(files):
    result = torchrun(__file__, str(files[0].parent))
    assert result.stdout.count("passed check_distrib_ctx") == 2, result.stderr


if __name__ == "__main__":
    warnings.simplefilter("error", TensorcastWarning)
    run_checks([check_distrib_ctx])
