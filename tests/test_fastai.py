"""The callback on real Learners."""

import collections
import dataclasses
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.learner import CastToTensor as Stock
from fastai.tabular import all as tabular
from fastai.text import all as text
from fastai.vision import all as vision
from torch import nn
from torch.utils.data import DataLoader

from tensorcast import TensorcastError, Transfer, named_tensors
from tensorcast.fastai import CastToTensor

Pair = collections.namedtuple("Pair", "image extra")
pytestmark = pytest.mark.filterwarnings("ignore:load_learner")


@dataclasses.dataclass(frozen=True)
class Inputs:
    image: torch.Tensor


class Spy(vision.Callback):
    """Records the classes in `xb` and `yb` at its order."""

    def __init__(self, order):
        self.order, self.classes = order, set()

    def before_batch(self):
        self.classes |= {type(x) for _, x in named_tensors((self.xb, self.yb))}


def seen(learn, order=11, cbs=()):
    spy = Spy(order)
    learn.fit(1, cbs=[spy, *cbs])
    return spy.classes


class First(nn.Linear):
    def forward(self, x):
        return super().forward(next(named_tensors(x))[1])


def learner(wrap=lambda x: {"image": x}, target=lambda y: y, model=None, **options):
    batch = wrap(vision.TensorImage(torch.rand(4, 3))), target(vision.TensorBase(torch.rand(4, 1)))
    loader = DataLoader([0, 1], batch_size=1, collate_fn=lambda _: batch)

    def loss(pred, y):
        return nn.functional.mse_loss(pred, next(named_tensors(y))[1])

    dls = vision.DataLoaders(loader, loader)
    return vision.Learner(dls, model or First(3, 1), loss, **options)


def to_image(index):
    return vision.PILImage.create(np.full((8, 8, 3), 200 * (index % 2), np.uint8))


def to_label(index):
    return "ab"[index % 2]


def vision_learner(**options):
    blocks = vision.ImageBlock, vision.CategoryBlock
    block = vision.DataBlock(blocks, get_x=to_image, get_y=to_label)
    model = nn.Sequential(nn.Conv2d(3, 2, 8), nn.Flatten())
    dls = block.dataloaders(list(range(40)), bs=4, num_workers=0)
    return vision.Learner(dls, model, metrics=vision.accuracy, **options)


@pytest.mark.parametrize(
    "wrap", [lambda x: {"a": [{"b": x}]}, lambda x: [x], lambda x: Pair(x, 1), Inputs]
)
def test_any_input_trains_on_plain_tensors(wrap):
    learn = learner(wrap, cbs=CastToTensor())
    before = learn.model.weight.clone()
    assert seen(learn) == {torch.Tensor}
    assert seen(learn, order=0) == {vision.TensorImage, vision.TensorBase}
    assert not torch.equal(before, learn.model.weight)
    assert learn.get_preds(dl=learn.dls.valid)[0].shape == (8, 1)


def test_nested_targets_are_plain():
    assert seen(learner(target=lambda y: {"y": [y]}, cbs=CastToTensor())) == {torch.Tensor}


def test_vision(tmp_path):
    transfer = Transfer(memory_format=torch.channels_last)
    learn = vision_learner(cbs=CastToTensor(transfer), path=tmp_path)
    assert learn.cast_to_tensor.order == vision.MixedPrecision.order - 1
    assert seen(learn, cbs=[vision.MixUp()]) == {torch.Tensor}
    learn.fit(5, 0.05)
    inputs, preds, targets = learn.get_preds(with_input=True)
    assert type(inputs) is vision.TensorImage
    assert torch.equal(preds.argmax(1), targets)
    assert learn.predict(to_image(1))[0] == "b"
    learn.show_results(max_n=2)
    assert learn.lr_find(num_it=20, stop_div=False, show_plot=False).valley > 0

    learn.export()
    loaded = vision.load_learner(tmp_path / "export.pkl")
    assert "_set_device" not in vars(loaded)
    assert torch.equal(loaded.predict(to_image(1))[2], learn.predict(to_image(1))[2])
    assert loaded._set_device.__self__ is loaded.cast_to_tensor
    assert loaded.cast_to_tensor.transfer.memory_format is torch.channels_last
    assert learn._set_device.__self__ is learn.cast_to_tensor


def test_tabular():
    frame = pd.DataFrame({"kind": list("ab") * 20, "n": np.arange(40.0), "y": list("pq") * 20})
    dls = tabular.TabularDataLoaders.from_df(
        frame,
        procs=[tabular.Categorify, tabular.Normalize],
        cat_names=["kind"],
        cont_names=["n"],
        y_names="y",
        y_block=tabular.CategoryBlock(),
        bs=8,
    )
    learn = tabular.tabular_learner(dls, layers=[4], cbs=CastToTensor())
    assert seen(learn) == {torch.Tensor}
    assert learn.predict(frame.iloc[0])[2].sum().item() == pytest.approx(1)


def test_text():
    frame = pd.DataFrame({"text": ["a good film", "a bad one indeed"] * 10, "y": ["p", "n"] * 10})
    dls = text.TextDataLoaders.from_df(
        frame,
        label_col="y",
        bs=4,
        tok_tfm=text.Tokenizer.from_df(0, text.BaseTokenizer(), n_workers=0),
        num_workers=0,
    )
    config = text.awd_lstm_clas_config | {"emb_sz": 8, "n_hid": 8, "n_layers": 1}
    learn = text.text_classifier_learner(
        dls, text.AWD_LSTM, config=config, pretrained=False, cbs=CastToTensor()
    )
    assert seen(learn) == {torch.Tensor}
    assert text.TensorText in seen(learn, order=0)
    assert learn.predict("a good film")[0] in "pn"


def test_the_models_hook_is_called_once_a_batch():
    calls = []

    class Model(First):
        def transfer_batch_to_device(self, batch, device):
            calls.append((type(batch[0].image), device.type))
            return batch

    learner(Inputs, model=Model(3, 1), cbs=CastToTensor()).fit(1)
    assert calls == [(vision.TensorImage, "cpu")] * 4


def test_patterns_start_at_the_batch():
    learn = learner(cbs=CastToTensor(Transfer(keep_type="^0.image")))
    assert seen(learn) == {vision.TensorImage, torch.Tensor}


def casters(learn):
    found = [cb for cb in learn.cbs if isinstance(cb, Stock)]
    assert found == ([learn.cast_to_tensor] if hasattr(learn, "cast_to_tensor") else [])
    assert ("_set_device" in vars(learn)) == any(type(cb) is CastToTensor for cb in found)
    return found


def test_adding_and_removing():
    learn, ours = learner(lambda x: x), CastToTensor()
    stock = casters(learn)
    learn.fit(1, cbs=ours)
    assert casters(learn) == stock
    with pytest.raises(ZeroDivisionError), learn.added_cbs(ours):
        _ = 1 / 0
    assert casters(learn) == stock
    with learn.added_cbs(ours):
        learn.fit(1, cbs=CastToTensor())
        assert casters(learn) == [ours]
    assert casters(learn) == stock
    learn.add_cb(ours)
    learn.fit(1, cbs=CastToTensor())
    assert casters(learn) == [ours]
    with learn.removed_cbs(ours):
        assert casters(learn) == []
    with pytest.raises(TensorcastError, match="already on a Learner"):
        learner(cbs=ours)
    learn.remove_cb(CastToTensor)
    assert casters(learn) == []
    assert vision.TensorImage in seen(learn)


def test_placements_that_fastai_cannot_handle():
    with pytest.raises(TensorcastError, match=r"At `1`.*miscounted"):
        learner(target=Inputs, cbs=CastToTensor()).fit(1)
    learn = learner(Inputs, cbs=CastToTensor())
    with pytest.raises(TensorcastError, match=r"At `0`.*get_preds"):
        learn.get_preds(dl=learn.dls.valid, with_input=True)
    for batch in ({"x": torch.ones(4, 3)}, Inputs(torch.ones(4, 3))):
        with pytest.raises(TensorcastError, match="slices a batch"):
            learner(cbs=CastToTensor()).validate(dl=[batch])
    with pytest.raises(TensorcastError, match="must be a Transfer"):
        CastToTensor(["cpu"])


def test_a_loader_that_has_already_moved_the_batch_warns():
    learn = vision_learner(cbs=CastToTensor(Transfer(keep_device="1")))
    learn.dl = learn.dls.train
    learn.dl.device = torch.device("meta")
    with pytest.warns(UserWarning, match="already moved"):
        learn._set_device((torch.ones(1), torch.ones(1)))


def test_get_preds_puts_dicts_in_order():
    items = [
        ({"x": torch.full((3,), float(i))}, {"y": torch.ones(1) * i, "more": [torch.tensor(i)]})
        for i in range(11)
    ]
    loader = vision.TfmdDL(items, bs=4, shuffle=True, num_workers=0)
    learn = learner(cbs=CastToTensor())
    learn.dls = vision.DataLoaders(loader, loader)
    for options in ({}, {"dl": loader}):
        inputs, preds, targets = learn.get_preds(with_input=True, **options)
        for column in (inputs["x"][:, 0], targets["y"][:, 0], targets["more"][0]):
            assert column.tolist() == list(range(11))
        torch.testing.assert_close(preds, learn.model(inputs))
    assert learn.get_preds(dl=loader, reorder=False)[1]["y"][:, 0].tolist() != list(range(11))
    assert sys.modules["fastai.learner"].nested_reorder is vision.nested_reorder
    assert "get_preds" not in vars(learn.remove_cb(learn.cast_to_tensor))


@pytest.mark.slow
def test_importing_patches_nothing():
    program = """
import sys, torch, tensorcast
assert not {"fastai", "lightning", "torchvision"} & sys.modules.keys()
from fastai.learner import Callback, Learner, defaults
state = lambda: ([dict(vars(c)) for c in (Learner, Callback, torch.Tensor)], [*defaults.callbacks])
before = state()
import tensorcast.fastai
assert state() == before
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_learners_own_move_is_not_skipped():
    class Zeroing(vision.Learner):
        def _set_device(self, batch):
            return super()._set_device((0 * batch[0], batch[1]))

    loader = DataLoader([(torch.ones(3), torch.ones(1))] * 2, 2)
    dls, model = vision.DataLoaders(loader, loader), nn.Linear(3, 1, bias=False)
    learn = Zeroing(dls, model, nn.MSELoss(), cbs=CastToTensor())
    assert learn.validate() == [1]


@pytest.mark.parametrize("cls", ["TensorBBox", "TensorPoint"])
def test_boxes_and_points_are_not_rounded_and_still_train(cls):
    from fastai.vision import all as vision

    exact = [1001.0, 703, 1003, 705]
    items = [(vision.TensorImage(torch.ones(3)), getattr(vision, cls)(exact))] * 4
    x, y = Transfer("cpu", dtype="bf16")(items[0])
    assert (x.dtype, y.tolist()) == (torch.bfloat16, exact)
    dls = vision.DataLoaders(*[vision.DataLoader(items, bs=2)] * 2)
    for loss in (vision.MSELossFlat(), vision.L1LossFlat()):
        model, callback = torch.nn.Linear(3, 4).bfloat16(), CastToTensor(Transfer(dtype="bf16"))
        learn = vision.Learner(dls, model, loss, metrics=[vision.mae, vision.rmse], cbs=callback)
        before = learn.validate()
        learn.fit(3, 10)
        assert all(new < old for new, old in zip(learn.validate(), before, strict=True))
        assert learn.get_preds()[1][0].tolist() == exact
