"""speed_up with timm, albumentations, MONAI, Lightning, accelerate, a real kernel and two ranks."""

import os
import sys
from pathlib import Path

import albumentations as alb
import cached as data
import numpy as np
import pytest
import test_speed
import torch
from cached import fetches, log, no_warning, temp  # noqa: F401
from launch import torchrun
from pictures import decodes
from test_speed import COUNT, Files, assert_same, compare, folder, recipe  # noqa: F401
from torch.utils.data import DataLoader, DistributedSampler, get_worker_info

from tensorcast import TensorcastError, TensorcastWarning, speed_up
from tensorcast.speed import FastDataset


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_training": True, "auto_augment": "rand-m9", "re_prob": 0.3, "interpolation": "random"},
    ],
)
def test_timm(folder, options, workers):
    from timm.data import ImageDataset, create_transform

    shown = compare(
        lambda: ImageDataset(str(folder), transform=create_transform(16, **options)),
        num_workers=workers,
    )
    assert (f"{COUNT} items" in shown, "MaybeToTensor, Normalize" in shown) == (True, True)


def test_timms_own_loaders(folder):
    from timm.data import ImageDataset, create_loader
    from timm.data.loader import MultiEpochsDataLoader

    options = {"num_workers": 1, "persistent_workers": False, "device": torch.device("cpu")}
    stock = create_loader(ImageDataset(str(folder)), (3, 16, 16), 5, True, **options)
    assert_same(ours := speed_up(stock), stock)
    assert (type(ours), f"{COUNT} items" in repr(ours.dataset)) == (type(stock), True)
    started = MultiEpochsDataLoader(Files(folder, recipe()), 5, True)
    assert_same(speed_up(started), started)
    with pytest.warns(TensorcastWarning, match="left as it is"):
        assert speed_up(started) is started


def with_a_mask(self, image, index):
    out = self.tfms(image=np.array(image), mask=np.array(image)[..., 0] // 99)
    return out["image"], out["mask"]


def with_boxes(self, image, index):
    out = self.tfms(image=np.array(image), bboxes=np.array([[3.0, 3, 30, 28]]))
    return out["image"], out["bboxes"]


def augmenting(**options):
    steps = [alb.Resize(24, 24), alb.RandomCrop(20, 20), alb.HorizontalFlip(), alb.Normalize()]
    return alb.Compose([*steps, alb.ToTensorV2()], seed=0, **options)


def reseed(worker):
    get_worker_info().dataset.tfms.set_random_seed(torch.initial_seed() % 2**32)


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "worker_init_fn": reseed}])
def test_albumentations(folder, options):
    shown = compare(lambda: Files(folder, augmenting(), with_a_mask), **options)
    assert f"{COUNT} items" in shown
    boxes = {"bbox_params": alb.BboxParams("pascal_voc", label_fields=[])}
    assert f"{COUNT} items" in compare(
        lambda: Files(folder, augmenting(**boxes), with_boxes), **options
    )


@pytest.mark.parametrize(
    "options", [{"num_workers": 1}, {"num_workers": 2, "persistent_workers": True}]
)
def test_augmentation_that_repeats_is_said_once(folder, options):
    with data.said() as said:
        compare(lambda: Files(folder, augmenting(), with_a_mask), **options)
    assert ["augmentation repeats" in each for each in said] == [True]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("lazy", [False, True])
def test_monai(tmp_path, workers, lazy):
    from monai import data, transforms

    for index in range(6):
        np.save(tmp_path / f"{index}.npy", np.random.default_rng(index).random((9, 9, 9), "f4"))

    def make():
        steps = [
            transforms.LoadImaged("x"),
            transforms.EnsureChannelFirstd("x", channel_dim="no_channel"),
        ]
        steps += [
            transforms.ScaleIntensityd("x"),
            transforms.RandSpatialCropSamplesd("x", 4, 2 - lazy),
            transforms.RandFlipd("x", 0.5),
        ]
        files = [{"x": str(file)} for file in sorted(tmp_path.glob("*.npy"))]
        torch.manual_seed(0)
        pipeline = transforms.Compose(steps, lazy=lazy).set_random_state(0)
        return data.DataLoader(data.Dataset(files, pipeline), workers, batch_size=4, shuffle=True)

    assert_same(ours := speed_up(make()), make())
    assert ("6 items" in repr(ours.dataset), "ScaleIntensityd" in repr(ours.dataset)) == (
        not lazy,
    ) * 2


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.slow
def test_monais_segmentation_recipe_on_nifti_files_is_cached_and_kept(tmp_path, workers):
    import nibabel
    from monai import data, transforms

    files = [{key: str(tmp_path / f"{key}{n}.nii.gz") for key in "xy"} for n in range(6)]
    for index, pair in enumerate(files):
        volume = np.random.default_rng(index).integers(400, size=(18, 18, 18), dtype=np.int16)
        nibabel.save(nibabel.Nifti1Image(volume, np.eye(4)), pair["x"])
        nibabel.save(nibabel.Nifti1Image(volume // 300, np.eye(4)), pair["y"])

    def make():
        keys = ["x", "y"]
        steps = [
            transforms.LoadImaged(keys, ensure_channel_first=True),
            transforms.ScaleIntensityRanged("x", 0, 300, 0, 1, clip=True),
            transforms.CropForegroundd(keys, "x"),
            transforms.Orientationd(keys, "RAS", labels=None),
            transforms.Spacingd(keys, 1.5, mode=("bilinear", "nearest")),
            transforms.RandCropByPosNegLabeld(keys, "y", (4, 4, 4), num_samples=2, image_key="x"),
        ]
        torch.manual_seed(0)
        pipeline = transforms.Compose(steps).set_random_state(0)
        return data.DataLoader(data.Dataset(files, pipeline), workers, batch_size=4, shuffle=True)

    for _ in range(2):
        assert_same(ours := speed_up(make(), folder=tmp_path / "kept"), make())
        assert "6 items" in repr(ours.dataset)
        assert "Orientationd, Spacingd" in repr(ours.dataset)
    assert len([*tmp_path.glob("kept/*/*.values")]) == 1
    nibabel.save(nibabel.Nifti1Image(volume[::-1].copy(), np.eye(4)), files[0]["x"])
    assert_same(speed_up(make(), folder=tmp_path / "kept"), make())


def test_monais_steps_end_at_the_users_own_and_follow_their_settings(tmp_path):
    from monai import data, transforms

    np.save(file := tmp_path / "x.npy", np.arange(8, dtype="f4").reshape(1, 2, 2, 2))
    calls = []
    steps = [transforms.LoadImage(), transforms.ShiftIntensity(1), transforms.Flip(0)]
    steps += [transforms.Lambda(lambda x: calls.append(1) or x), transforms.ShiftIntensity(1)]
    dataset = data.Dataset([str(file)], transforms.Compose(steps))
    ours = speed_up(DataLoader(dataset))
    for offset in (1, 1, 5):
        steps[1].offset = offset
        assert next(iter(ours))[0].equal(dataset[0])
    assert (len(calls), "2 items" in repr(ours.dataset)) == (6, True)
    steps[1].offset = 1
    assert steps[2].inverse(ours.dataset[0])[0, 0, 0, 0] == 2


@pytest.mark.parametrize("streams", [False, True])
def test_hugging_faces_images(folder, streams):
    import datasets

    images = [{"bytes": file.read_bytes(), "path": None} for file in sorted(folder.glob("*/*"))]
    rows = datasets.Dataset.from_dict({"image": images}).cast_column("image", datasets.Image())
    steps = recipe(size=48)
    if streams:
        rows = rows.to_iterable_dataset().map(
            lambda row: {"x": steps(row["image"])}, remove_columns="image"
        )
    else:
        rows = rows.with_transform(lambda batch: {"x": [*map(steps, batch["image"])]})
    stock = DataLoader(rows, 5, num_workers=1)
    assert_same(ours := speed_up(stock), stock)
    assert decodes(ours) == 0


class Resumable(torch.utils.data.IterableDataset):
    def __iter__(self):
        return Counting()


class Counting:
    count = 0

    def __next__(self):
        self.count += 1
        return self.count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("workers", [0, 1])
def test_torchdata_resumes_a_stream(workers):
    from torchdata.stateful_dataloader import StatefulDataLoader

    first, second = (
        speed_up(StatefulDataLoader(Resumable(), 2, num_workers=workers)) for _ in "12"
    )
    assert next(iter(first)).tolist() == [1, 2]
    second.load_state_dict(first.state_dict())
    assert next(iter(second)).tolist() == [3, 4]


def test_accelerate_prepares_it_and_fastai_is_sent_to_its_callback(folder):
    from accelerate import Accelerator
    from fastai.data.core import DataLoaders

    stock = DataLoader(Files(folder, recipe()), 5, num_workers=1)
    assert_same(prepared := Accelerator(cpu=True).prepare(speed_up(stock)), stock)
    assert f"{COUNT} items" in repr(prepared.dataset)
    with pytest.warns(TensorcastWarning, match="before `prepare`"):
        speed_up(prepared)
    loaders = DataLoaders.from_dsets([1, 2], [3], bs=1)
    for each in (loaders, loaders.train):
        with pytest.raises(TensorcastError, match="CacheItems"):
            speed_up(each)


@pytest.mark.parametrize("in_a_hook", [False, True])
def test_it_survives_lightnings_rebuilding(folder, in_a_hook):
    from lightning.fabric.utilities.data import _replace_dunder_methods
    from lightning.pytorch.utilities.data import _update_dataloader

    dataset = Files(folder, recipe())
    options = {"num_workers": 1, "multiprocessing_context": "spawn"}
    with _replace_dunder_methods(DataLoader if in_a_hook else Files, "dataset"):
        ours = speed_up(DataLoader(dataset, 5, **options))
    sharded = _update_dataloader(ours, DistributedSampler(dataset, 2, 1))
    assert (type(sharded.dataset), len(sharded)) == (FastDataset, 3)
    assert (sharded.collate_fn, sharded.multiprocessing_context) == (
        ours.collate_fn,
        ours.multiprocessing_context,
    )


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_in_a_real_kernel(method):
    import nbformat
    from nbclient import NotebookClient

    cell = nbformat.v4.new_code_cell(test_speed.CELL.format(method) + "print('passed')")
    NotebookClient(nbformat.v4.new_notebook(cells=[cell]), timeout=300).execute()
    assert cell.outputs[-1]["text"] == "passed\n"


@pytest.mark.slow
def test_lightning_shards_it_and_the_ranks_share_its_cache(folder, log):
    result = torchrun(__file__, str(folder), str(log))
    assert result.stdout.count("passed") == 2, result.stderr
    assert len(fetches(log)) == 4 * COUNT


if __name__ == "__main__":
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.count = torch.nn.Linear(1, 1), 0

        def train_dataloader(self):
            dataset = Files(Path(sys.argv[1]), recipe(), log=sys.argv[2])
            return speed_up(DataLoader(dataset, 4, shuffle=True, num_workers=1))

        def training_step(self, batch):
            self.count += len(batch[1])
            return self.layer(batch[0].mean()[None]).sum()

        def on_train_end(self):
            held = self.trainer.train_dataloader.dataset._fetch_cache.store.usage().entries
            assert (self.count, held >= COUNT) == (44, True)  # A crop that is centred may be kept
            os.write(1, b"passed\n")

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    lightning.Trainer(
        accelerator="cpu", strategy="ddp", devices=2, max_epochs=4, barebones=True
    ).fit(Module())
