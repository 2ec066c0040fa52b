"""As a wrapper, the cache loses nothing of other libraries' datasets and items."""

import multiprocessing
import pickle

import albumentations
import cached as data
import datasets
import numpy as np
import pytest
import torch
from cached import Made, epoch, fetches, log, no_warning, temp  # noqa: F401
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.transforms import v2

from tensorcast import CachedDataset, TensorcastError, speed_up

ROWS = {"level": list(range(8)), "length": [3, 1, 2] * 2 + [1, 1], "x": [[[1.0, 2], [3, 4]]] * 8}


@pytest.mark.parametrize(
    "derive",
    [
        lambda d: d.select([5, 1]),
        lambda d: d.shuffle(seed=0),
        lambda d: d.train_test_split(2, seed=0)["test"],
        lambda d: d.filter(lambda row: row["level"] > 2).sort("length"),
    ],
)
def test_a_derived_dataset_keeps_the_transform(derive):
    rows = datasets.Dataset.from_dict(ROWS)
    cached = CachedDataset(rows, lambda row: -row["level"], version="all")
    assert epoch(derive(cached)) == [-row["level"] for row in derive(rows)]
    assert (list(cached["length"]), cached.column_names) == (ROWS["length"], list(ROWS))


@pytest.mark.parametrize("form", ["torch", "numpy", None])
def test_a_formatted_dataset(form):
    rows = datasets.Dataset.from_dict(ROWS).with_format(form)
    cached = pickle.loads(pickle.dumps(CachedDataset(rows, version=1)))
    for _ in range(2):
        torch.testing.assert_close(epoch(cached), epoch(rows))
    assert "8 items" in repr(cached)


def test_the_trainer_groups_by_the_column_of_lengths(tmp_path):
    import hugging_face
    import transformers

    options = {"train_sampling_strategy": "group_by_length", "remove_unused_columns": False}
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, **options)
    cached = CachedDataset(datasets.Dataset.from_dict(ROWS))
    trainer = transformers.Trainer(hugging_face.language_model(), arguments, train_dataset=cached)
    assert list(trainer._get_train_sampler().lengths) == ROWS["length"]
    assert type(cached.remove_columns("x")) is CachedDataset


def test_misses_come_from_getitems_together():
    class Batched(Made):
        def __getitems__(self, indices):
            asked.write_text(f"{asked.read_text()} {len(indices)}")
            return list(indices)

    asked = type("Log", (), {"text": ""})
    asked.read_text, asked.write_text = lambda: asked.text, lambda x: setattr(asked, "text", x)
    cached = CachedDataset(Batched(40, int), version=1)
    cached[3]
    assert (epoch(cached), asked.text) == ([*range(40)], " 1 31 8")  # The first hit is checked


def test_private_and_new_attributes_reach_the_dataset():
    class Own(CachedDataset):
        def __init__(self, dataset, flag):
            super().__init__(dataset)
            self.flag = flag

    cached = CachedDataset(dataset := Made(3, int))
    cached._table, cached.fresh = 1, 2
    assert (dataset._table, dataset.fresh, cached._table) == (1, 2, 1)
    assert [each.flag for each in [Own(dataset, 1), Own(dataset, 2)]] == [1, 2]


@pytest.mark.parametrize("version", [None, 1])
def test_an_opened_image_keeps_its_frames_and_what_its_file_said(tmp_path, version):
    frames = [Image.new("L", (2, 2), 90 * n) for n in range(3)]
    frames[0].save(tmp_path / "0.tiff", save_all=True, append_images=frames[1:])
    frames[1].save(tmp_path / "1.tiff")

    def last(image):
        image.seek(image.n_frames - 1)
        return image.getpixel((0, 0)), image.format, image.filename[-6:]

    cached = CachedDataset(
        Made(2, lambda index: Image.open(tmp_path / f"{index}.tiff")), last, version=version
    )
    assert epoch(cached) == epoch(cached) == [(180, "TIFF", "0.tiff"), (90, "TIFF", "1.tiff")]


def test_a_gradient_reaches_what_the_item_was_made_from():
    weights = torch.ones(4, requires_grad=True)
    cached = CachedDataset(Made(4, lambda index: weights[index] * index), version=1)
    sum(epoch(cached) + epoch(cached)).backward()
    assert weights.grad.tolist() == [0, 2, 4, 6]


def test_monai_inverts_an_item_that_another_process_stored():
    def job():
        from monai import data, transforms

        def make():
            steps = transforms.Compose([transforms.SpatialPad((6, 6)), transforms.Flip(0)])
            return data.Dataset([data.MetaTensor(torch.arange(4.0).view(1, 2, 2))] * 2, steps)

        epoch(first := CachedDataset(make(), name="scans", version=1), num_workers=1)
        assert ("2 items" in repr(first), first[0].shape) == (True, (1, 6, 6))
        assert first.dataset.transform.inverse(first[1]).tolist() == [[[0, 1], [2, 3]]]

    (process := multiprocessing.Process(target=job)).start(), process.join()
    assert process.exitcode == 0


def test_a_fixed_albumentations_pipeline_is_cached(log):
    steps = albumentations.Compose([albumentations.Resize(4, 4), albumentations.Normalize()])
    dataset = Made(50, lambda i: steps(image=np.full((6 + i, 9, 3), i, "u1"))["image"] * 2, log)
    cached = CachedDataset(dataset, version=1)
    np.testing.assert_array_equal(epoch(cached), epoch(dataset))
    fetches(log), epoch(cached)
    assert len(fetches(log)) <= 2


def test_a_pipeline_for_the_image_alone_is_named():
    pairs = Made(3, lambda index: (data.picture(index)[0], np.array([0, 1])))
    with pytest.raises(TensorcastError, match=r"fails on it.*speed_up\(loader\)"):
        CachedDataset(pairs, transforms.Compose([transforms.ToTensor()]))[0]
    with pytest.raises(TensorcastError, match=r"label into an image.*CachedDataset\(dataset\)"):
        CachedDataset(pairs, v2.Compose([v2.ToImage()]))[0]
    with pytest.raises(TypeError):
        CachedDataset([("a", 1)], transforms.Compose([transforms.ToTensor()]))[0]


def test_rows_may_be_padded_to_their_batch():
    def pad(rows):
        return {"ids": [ids + [0] * (max(map(len, rows["ids"])) - len(ids)) for ids in rows["ids"]]}

    lengths = [8] * 12 + [3, 5, 4, 6] * 5
    rows = datasets.Dataset.from_dict({"ids": [[1] * n for n in lengths]}).with_transform(pad)
    loader = speed_up(DataLoader(rows, 4, collate_fn=list))
    assert list(loader) == list(DataLoader(rows, 4, collate_fn=list))
    assert list(loader) == list(DataLoader(rows, 4, collate_fn=list))


STEPS = {}  # Where no look at the dataset finds them


@pytest.mark.filterwarnings("ignore:.*every item is random")
@pytest.mark.parametrize("library", ["albumentations", "monai"])
def test_an_item_that_ran_a_librarys_random_step_is_not_kept(library):
    if library == "monai":
        from monai import transforms as steps

        pipeline = steps.Compose([steps.RandFlipd("image", 0.001)])
        STEPS["run"] = lambda image: pipeline({"image": image})
    else:
        pipeline = albumentations.Compose([albumentations.HorizontalFlip(p=0.001)])
        STEPS["run"] = lambda image: pipeline(image=image)
    hidden = Made(9, lambda i: globals()["STEPS"]["run"](np.zeros((2, 2, 3), "u1"))["image"])
    epoch(cached := CachedDataset(hidden, version=1))
    assert "0 items" in repr(cached)
