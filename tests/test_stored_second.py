"""What the second release pickled still opens and works, and what is pickled today is public."""

import io
import pickle
from collections import UserDict

import pytest
import torch
from test_stored import OUTPUT, STORED, X
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader

import tensorcast as tc

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital'", "ignore:load_learner")
DATA = [{"x": torch.full((2,), float(i)), "y": i} for i in range(5)]


class Names(pickle.Unpickler):
    def find_class(self, module, name):
        assert not module.startswith("tensorcast") or "._" not in f"{module}.{name}", (module, name)
        return super().find_class(module, name)


def pickled_again(value):
    "A copy, through a pickle that names nothing private."
    return Names(io.BytesIO(pickle.dumps(value))).load()


def from_file(name):
    file = STORED / "92c8750" / name
    return (
        torch.load(file, weights_only=False) if ".pt" in name else pickle.loads(file.read_bytes())
    )


@pytest.fixture(params=["as released", "stored again"])
def stored(request):
    return from_file if request.param == "as released" else lambda x: pickled_again(from_file(x))


def test_a_spec_of_each_origin(stored):
    specs, rows = stored("specs.pkl"), [torch.full((n,), float(n)) for n in (3, 2, 1)]
    batch = {"seq": torch.ones(2, 3), "names": list("abc"), "scale": 2.0, "none": None}
    batch |= {"rows": torch.cat(rows), "n": torch.tensor([3, 2, 1]), "packed": pack_sequence(rows)}
    batch["inner"] = UserDict(y=torch.arange(3))
    first, last = tc.split(batch, 2, spec=specs["collate"])
    assert (first["seq"].shape, first["names"], last["rows"].tolist()) == ((2, 2), ["a", "b"], [1])
    assert (last["packed"].data.tolist(), last["inner"]["y"].tolist()) == ([1], [2])
    assert specs["loader"] == tc.BatchSpec.from_loader(DataLoader(DATA, 2))
    batch = {"x": torch.ones(5, 2), "t": torch.ones(2), "ids": list("ab")}
    part = tc.take(batch, [1], spec=specs["batch"])
    assert (part["x"].shape, part["t"].shape, part["ids"]) == ((5, 1), (2,), ["b"])


def test_collectors_in_mid_epoch(stored):
    by_loader, by_ids = stored("collectors.pkl")
    last = {"x": torch.full((1, 2), 4.0), "y": torch.tensor([4])}
    by_loader.add({**last, "x": last["x"][:, :1], "loss": torch.tensor(4.0), "tag": "a"})
    result = by_loader.result()
    assert (result["y"].tolist(), result["x"][-1].tolist()) == ([0, 1, 2, 3, 4], [4, -1])
    assert (result["loss"].item(), result["tag"]) == (2, "a")
    by_ids.add(last, ids=[0])
    assert by_ids.result()["y"].tolist() == [4, 3, 2, 1, 0]


@pytest.mark.parametrize("name", ["half", "scaled"])
def test_a_stepper_in_the_middle_of_a_group(stored, name):
    model, stepper = stored(f"stepper_{name}.pt").values()
    with stepper.autocast():
        loss = model(X).mean()
    stepped, _, norm = stepper.step(loss, 3)
    assert (stepped, norm) == (True, pytest.approx(1.29, abs=0.01))
    assert stepper.full_state_dict()["2.bias"].item() == pytest.approx(0, abs=1e-4)


def test_a_used_data_parallel(stored):
    model = stored("data_parallel.pt")
    assert (isinstance(model, nn.DataParallel), model.shard_sizes) == (True, [2, 1])
    torch.testing.assert_close(model(X.double()), OUTPUT)
    torch.testing.assert_close(pickled_again(model)(X.double()), OUTPUT)


@pytest.mark.filterwarnings("ignore:.*matches nothing")
def test_a_cast_model(stored):
    model, handle = stored("cast_model.pt").values()
    torch.testing.assert_close(model(X.half()), OUTPUT.double(), rtol=1e-5, atol=0)
    handle.remove()
    torch.testing.assert_close(model(X), OUTPUT)


def test_a_diagnosis(stored):
    report = stored("diagnosis.pkl")
    assert ([each.kind for each in report.findings], report.unused) == (
        ["subclass", "unused"],
        ["spare"],
    )
    assert (report.given.copies, report.subclasses) == (4, {"0": tc.TypedTensor})
    assert "4 copies, 240 B allocated" in repr(report)


def test_a_packed_batch(stored):
    packed = stored("packed.pkl")
    batch = packed.unpack()
    assert (batch["boxes"].canvas_size, batch["boxes"].tolist()) == (
        (64, 1100),
        [[1027, 3, 1045, 25]],
    )
    assert (batch["labels"] is batch["ids"], batch["graph"].to_dense().sum()) == (True, 2)
    moved = packed.to("meta").unpack()
    assert [path for path, x in tc.named_tensors(moved) if not x.is_meta] == ["lengths"]


def test_used_loaders(stored):
    for loader in stored("used_loaders.pkl"):
        batches = list(loader)
        assert [batch["y"].tolist() for batch in batches] == [[0, 1], [2, 3], [4]]
        assert {(b["x"].is_meta, b["x"].dtype) for b in batches} == {(True, torch.bfloat16)}
        assert (len(pickled_again(loader)), loader.prefetch) == (3, 1)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_that_was_about_to_resume(stored, workers):
    pytest.importorskip("torchdata")
    loader = stored(f"resumed_loader_{workers}.pkl")
    assert [batch["y"].tolist() for batch in loader] == [[2, 3], [4]]
    assert len(list(loader)) == 3


def test_a_loader_that_accelerate_prepared():
    pytest.importorskip("accelerate").Accelerator(cpu=True)
    batches = list(from_file("prepared_loader.pkl"))
    assert [(b["y"].tolist(), b["x"].dtype) for b in batches][-1] == ([4], torch.bfloat16)


def test_an_exported_learner_with_wrapped_loaders():
    learn = pytest.importorskip("fastai.learner").load_learner(STORED / "92c8750/learner.pkl")
    assert type(learn.dls.valid) is tc.DeviceLoader
    with pytest.warns(tc.TensorcastWarning, match="matches nothing"):
        predictions, _ = learn.get_preds(dl=learn.dls.test_dl(list(X.double())))
    torch.testing.assert_close(predictions, OUTPUT)


class Points(tc.TypedTensor): ...


def test_a_used_transfer_and_cast_model_and_a_typed_tensor_pickle_as_public_classes():
    points = Points(torch.ones(2, 3), unit="mm") * 2
    transfer = tc.Transfer("cpu", dtype="bf16", memory_format="channels_last", keep_type=Points)
    transfer.hooks = model = nn.Sequential(nn.Identity())
    tc.cast_forward(model, inputs="fp16", outputs="fp64", keep_type="input")
    model(transfer(points))
    transfer, points = pickled_again((transfer, points))
    moved = transfer(points)
    output = transfer.hooks(moved)
    assert (moved.dtype, output.dtype) == (torch.bfloat16, torch.float64)
    assert (type(output), output.unit, output.tolist()) == (Points, "mm", [[2.0] * 3] * 2)
