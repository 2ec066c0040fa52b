"""What the first release pickled still opens and works."""

import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

from tensorcast import cast_forward, named_tensors, to_dtype

STORED = Path(__file__).with_name("stored")
X = torch.tensor([[1.0, 2], [-4, -4], [0, 5]])
# Of Linear, LayerNorm and Linear, each of whose parameters counts up from 0.25 in steps of 0.25.
OUTPUT = torch.tensor([[0.75], [0.375], [0.75]])


def unpickled(name):
    return pickle.loads((STORED / name).read_bytes())


def loaded(name):
    return torch.load(STORED / name, weights_only=False)


def test_a_transfer_and_a_callback():
    pytest.importorskip("fastai")
    transfer, callback = unpickled("transfer_and_callback.pkl")
    for each in (transfer, callback.transfer):
        result = each({"x": torch.ones(1, 2, 2, 2), "boxes": torch.ones(4)})
        assert (result["x"].dtype, result["x"].stride(1)) == (torch.bfloat16, 1)
        assert result["boxes"].dtype == torch.float32
    assert callback.name == "cast_to_tensor"


@pytest.mark.parametrize("replaced", [False, True])
def test_a_cast_model_and_its_handle(replaced):
    model, handle = loaded("cast_model.pt").values()
    assert (model(X, X).dtype, model(X, input2=X).tolist()) == (torch.float32, [[9], [64], [25]])
    (cast_forward(model) if replaced else handle).remove()
    assert (model._forward_pre_hooks, model._forward_hooks) == ({}, {})


def test_a_model_with_half_weights_and_its_stepper():
    model, stepper = loaded("half_weights.pt").values()
    assert [layer.weight.dtype for layer in model] == [torch.bfloat16, torch.float, torch.bfloat16]
    torch.testing.assert_close(model(X), OUTPUT)
    with stepper.autocast():
        loss = model(X).mean()
    assert stepper.step(loss).stepped
    assert stepper.full_state_dict()["2.bias"].item() == pytest.approx(0.15, abs=1e-3)


def test_a_packed_batch():
    packed = unpickled("packed.pkl")
    batch = packed.unpack()
    assert (type(batch["image"]).__name__, batch["image"].sum().item()) == ("Image", 6)
    assert (batch["boxes"].canvas_size, batch["name"]) == ((64, 1100), "a")
    assert to_dtype(batch, "bf16")["boxes"].tolist() == [[1027, 3, 1045, 25]]
    assert batch["labels"] is batch["ids"]
    assert batch["graph"].to_dense().tolist() == [[1, 0], [0, 1]]
    moved = packed.to("meta").unpack()
    assert [path for path, x in named_tensors(moved) if not x.is_meta] == ["lengths"]


def test_used_loaders_with_and_without_workers():
    for loader in unpickled("used_loaders.pkl"):
        batches = list(loader)
        assert [batch["y"].tolist() for batch in batches] == [[0, 1], [2, 3], [4]]
        assert {(b["x"].is_meta, b["x"].dtype) for b in batches} == {(True, torch.bfloat16)}
        assert (len(loader), loader.prefetch, loader.transfer.keep_device) == (3, 1, ("y",))


def test_a_loader_that_was_about_to_resume():
    pytest.importorskip("torchdata")
    loader = unpickled("resumed_loader.pkl")
    assert [batch["y"].tolist() for batch in loader] == [[2, 3], [4]]
    assert loader.state_dict()["_num_yielded"] == 3


def test_a_data_parallel():
    model = loaded("data_parallel.pt")
    assert (isinstance(model, nn.DataParallel), model.shard_sizes) == (True, [2, 1])
    torch.testing.assert_close(model(X.double()), OUTPUT)


@pytest.mark.filterwarnings("ignore:load_learner")
def test_an_exported_learner():
    learn = pytest.importorskip("fastai.learner").load_learner(STORED / "learner.pkl")
    predictions, _ = learn.get_preds(dl=learn.dls.test_dl(list(X.double())))
    torch.testing.assert_close(predictions, OUTPUT)
    assert learn.cast_to_tensor.transfer.keep_dtype == ("^1",)
