"""take, padding, and the metadata that each sample keeps."""

import collections

import numpy as np
import pytest
import torch
import zoo
from shapes import SHAPES, content, graphs, one
from torch.utils.data import DataLoader

from tensorcast import (
    BatchSpec,
    DataParallel,
    DeviceLoader,
    TensorcastError,
    Transfer,
    collate,
    concat,
    register_container,
    restore_types,
    split,
    take,
    to_plain,
)

BATCH = {"x": torch.arange(8).view(4, 2), "a": np.arange(4), "name": tuple("abcd"), "epoch": 3}


@pytest.mark.parametrize(
    "index",
    [
        [1, 3],
        (-3, -1),
        range(1, 4, 2),
        slice(1, None, 2),
        np.array([1, 3]),
        torch.tensor([1, 3]),
        [torch.tensor(1), np.int64(3)],
        [False, True, False, True],
        np.arange(4) % 2 == 1,
        torch.arange(4) % 2 == 1,
    ],
    ids=str,
)
def test_take_a_batch(index):
    expected = {"x": torch.tensor([[2, 3], [6, 7]]), "a": np.array([1, 3]), "name": "bd"}
    result = take(BATCH, index)
    assert content(result) == content({**expected, "name": ("b", "d"), "epoch": 3})


@pytest.mark.parametrize("index", [2, -2, np.int64(2), torch.tensor(2)], ids=str)
def test_take_a_sample(index):
    sample = take(BATCH, index)
    assert (sample["x"].tolist(), sample["a"], sample["name"], sample["epoch"]) == (
        [4, 5],
        2,
        "c",
        3,
    )


def test_what_is_taken_keeps_only_itself_and_its_gradient():
    x = torch.ones(100, 4, requires_grad=True)
    for index in (0, slice(1), [0]):
        assert take(x * 1, index).untyped_storage().nbytes() == 16
    take(x, [1, 1]).sum().backward()
    assert x.grad[:3, 0].tolist() == [0, 2, 0]
    assert content(take(BATCH, [False] * 4)) == content(take(BATCH, slice(0)))
    assert (take(BATCH, [])["x"].shape, take(BATCH, [])["a"].shape) == ((0, 2), (0,))


def test_one_sample_of_a_container_that_knows_its_own():
    class Words:
        def __init__(self, text):
            self.text = text

    register_container(
        Words,
        flatten=lambda o: [],
        rebuild=lambda o, c: Words(o.text),
        size=lambda o: len(o.text),
        select=lambda o, rows: Words(o.text[rows]),
        join=lambda parts: Words("".join(part.text for part in parts)),
    )
    ids = [0, 1, 2]
    assert torch.equal(take(SHAPES["packed"](ids), 1)[0], one(1, 3, 3))
    assert torch.equal(take(graphs(ids), 2).x, one(2, 4, 4))
    assert take(SHAPES["tensordict"](ids), 1).batch_size == (5,)
    assert take(collections.UserList("abc"), 1) == "b"
    assert (take(Words("abc"), 1).text, take(Words("abc"), [2, 0]).text) == ("b", "ca")
    with pytest.raises(TensorcastError, match="cannot be empty"):
        take(graphs(ids), [])


@pytest.mark.parametrize(
    "index",
    [4, [-5], [True], True, 1.0, "a", None, [[0]], [0, True], slice(0, 2, 0), torch.ones(4).byte()],
    ids=str,
)
def test_bad_indices(index):
    with pytest.raises(TensorcastError, match=r"no sample|the mask has|`index` must"):
        take(BATCH, index)


@pytest.mark.parametrize("make", [torch.tensor, np.array])
def test_concat_pads(make):
    parts = [{"ids": make([[1]]), "t": {"labels": make([[[1, 2]]])}}]
    parts += [{"ids": make([[2, 3]]), "t": {"labels": make([[[3], [4]]])}}]
    result = concat(parts, pad={"^": 0, "labels": -100})
    assert result["ids"].tolist() == [[1, 0], [2, 3]]
    assert result["t"]["labels"].tolist() == [[[1, 2], [-100, -100]], [[3, -100], [4, -100]]]
    with pytest.raises(TensorcastError, match=r"At `t\.labels`.*pad=value"):
        concat(parts, pad={"ids": 0})
    with pytest.raises(TensorcastError, match="cannot hold the padding"):
        concat(parts, pad=0.5)
    assert concat([make([[1]]), make([[2], [3]])], dim=1, pad=9).tolist() == [[1, 2], [9, 3]]


def test_concat_does_not_round_integers():
    big = 2**53 + 1
    for make, empty in ((torch.tensor, torch.empty(0)), (np.array, np.empty(0))):
        assert concat([empty, make([big])]).tolist() == [big]
        assert concat([make([3]), make([0.5])]).tolist() == [3, 0.5]
        with pytest.raises(TensorcastError, match="would round"):
            concat([make([big]), make([0.5])])


def test_reordered_graphs_are_refused():
    edges, nodes, inside = (graphs([0, 1, 2]) for _ in range(3))
    edges.edge_index = edges.edge_index.flip(1)
    nodes.x, nodes.batch = nodes.x.flip(0), nodes.batch.flip(0)
    for batch in (edges, nodes):
        with pytest.raises(TensorcastError, match="was reordered"):
            split(batch, 2)
    inside.edge_index = inside.edge_index.flip(0)
    assert split(inside, 3)[2].edge_index.tolist() == [[1, 0], [0, 1]]


class Named(torch.Tensor):
    "Has a name for each row, and slices and joins the names itself."

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        if func is torch.Tensor.__getitem__:
            result.rows = np.array(args[0].rows)[args[1]].tolist()
        elif func is torch.cat:
            result.rows = [name for part in args[0] for name in part.rows]
        return result


def test_a_class_that_slices_its_own_metadata():
    x = torch.ones(3, 2).as_subclass(Named)
    x.rows, x.unit = list("abc"), "m"
    parts = split(x, 2)
    assert [(part.rows, part.unit) for part in parts] == [(["a", "b"], "m"), (["c"], "m")]
    assert (concat(parts[::-1]).rows, take(x, [2, 0]).rows, take(x, 1).rows) == (
        [*"cab"],
        [*"ca"],
        "b",
    )


def test_restore_types_accepts_new_keys():
    like = {"x": zoo.marked(), "mask": None, "t": {"y": zoo.marked()}}
    batch = to_plain(like)
    batch = {**batch, "mask": torch.ones(1), "t": {**batch["t"], "p": [torch.ones(1)]}}
    result = restore_types(batch, like=like)
    assert [type(x) for x in (result["x"], result["t"]["y"])] == [zoo.Marked] * 2
    assert (result["t"]["p"] is batch["t"]["p"], result["mask"] is batch["mask"]) == (True, True)


@pytest.fixture(scope="module")
def scans():
    "Five scans, each with its own size and spacing, and the transform that evens them out."
    monai = pytest.importorskip("monai")

    def scan(i):
        affine = torch.diag(torch.tensor([i + 1.0] * 3 + [1]))
        data = torch.full((1, 4 + i, 4, 4), float(i))
        return {"image": monai.data.MetaTensor(data, affine, {"file": f"{i}.nii"})}

    steps = [monai.transforms.Flipd("image", 0), monai.transforms.Resized("image", (4, 4, 4))]
    transform = monai.transforms.Compose(steps)
    return monai, transform, [transform(scan(i)) for i in range(5)]


def written_back(scans, batch):
    "For each sample: its value, file, size and spacing after `Invertd`."
    monai, transform, _ = scans
    invert = monai.transforms.Invertd("pred", transform, orig_keys="image")
    samples = monai.data.decollate_batch({**batch, "pred": batch["image"].clone()})
    preds = [invert(sample)["pred"] for sample in samples]
    return [(int(x.max()), x.meta["file"], x.shape[1], round(x.affine[0, 0].item())) for x in preds]


def patients(*ids):
    return [(i, f"{i}.nii", 4 + i, i + 1) for i in ids]


@pytest.mark.parametrize("ours", [False, True])
@pytest.mark.parametrize("with_spec", [False, True])
def test_monai_samples_go_back_to_their_own_patients(scans, ours, with_spec):
    monai, _, items = scans
    collate_fn = collate if ours else monai.data.list_data_collate
    spec = BatchSpec.from_collate(collate_fn, items) if with_spec else None
    batch = collate_fn(items)
    first, second, third = split(batch, size=2, spec=spec)
    assert written_back(scans, second) == patients(2, 3)
    assert written_back(scans, concat([third, first], spec=spec)) == patients(4, 0, 1)
    assert written_back(scans, take(batch, [3, 1], spec=spec)) == patients(3, 1)
    sample = take(batch, 2, spec=spec)["image"]
    assert (sample.meta["file"], sample.is_batch, sample.affine.shape) == ("2.nii", False, (4, 4))
    assert written_back(scans, batch) == patients(*range(5))
    assert split(batch, 2, dim=2)[1]["image"].meta["file"] == batch["image"].meta["file"]


def test_monai_through_workers_and_replicas(scans):
    monai, _, items = scans
    model = DataParallel(torch.nn.Identity(), ["cpu", "cpu"], transfer=Transfer(plain=False))
    for collate_fn in (collate, monai.data.list_data_collate):
        original = DataLoader(items, 3, collate_fn=collate_fn, num_workers=1)
        outputs = [model(batch) for batch in DeviceLoader(original, Transfer("cpu", plain=False))]
        assert written_back(scans, concat(outputs)) == patients(*range(5))


def test_a_monai_batch_whose_rows_are_no_longer_samples(scans):
    folded = collate(scans[2])["image"].reshape(20, 1, 4, 4)
    parts = split(folded, 3)
    assert [part.meta["file"] for part in parts] == [folded.meta["file"]] * 3
    assert torch.equal(concat(parts), folded)


def test_concat_loses_no_value():
    with pytest.raises(TensorcastError, match="differs"):
        concat([{"x": torch.ones(2), "m": torch.tensor(m)} for m in (1, 1.5)])
    assert concat([np.ma.masked_array([1, 2], [0, 1])] * 2).tolist() == [1, None] * 2
    with pytest.raises(TensorcastError, match="cannot join"):
        concat([np.array([1], "datetime64[s]"), np.ones(1)])


def test_one_text_of_an_encoding():
    batch = zoo.tokenizer()(["split words", "hi"], padding=True, return_tensors="pt")
    assert take(batch, 1).tokens() == collate([take(batch, 1)] * 2).tokens(1) == batch.tokens(1)
