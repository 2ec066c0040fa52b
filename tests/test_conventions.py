"""What holds across the public names: warnings, the error's class, and a device for a transfer."""

import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from torchvision import tv_tensors
from torchvision.transforms import v2

import tensorcast as tc
from tensorcast import DeviceLoader, TensorcastError, TensorcastWarning, Transfer


def step_outside_autocast():
    model = nn.Linear(1, 1)
    tc.AmpStepper(model, torch.optim.SGD(model.parameters()), "bf16").step(model.bias.sum())


def call_a_cast_model():
    tc.cast_forward(model := nn.Linear(1, 1), keep_dtype="typo in a model")
    model(torch.ones(1))


FOUR = [torch.ones(2, 5) for _ in range(4)]
WARNINGS = {
    "a pattern": (lambda: tc.to_plain(FOUR, keep="typo in a call"), TensorcastWarning),
    "no batch": (lambda: tc.to_device(nn.Linear(1, 1), "cpu"), TensorcastWarning),
    "a hook": (call_a_cast_model, TensorcastWarning),
    "a loader": (lambda: [*DeviceLoader([FOUR], Transfer(keep_type="typo"))], TensorcastWarning),
    "a stepper": (step_outside_autocast, TensorcastWarning),
}


@pytest.mark.parametrize("case", WARNINGS)
def test_a_warning_has_its_class_and_points_at_the_users_line(case):
    call, category = WARNINGS[case]
    with pytest.warns(UserWarning, match="^tensorcast: ") as caught:
        call()
    assert [(each.category, Path(each.filename)) for each in caught] == [(category, Path(__file__))]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: tc.concat([x[None, :1].byte(), x[None].byte()], pad=-1), "cannot hold the pad"),
        (lambda x: tc.collate([x[:1].byte(), x.byte()], pad=-1), "cannot hold the padding"),
        (lambda x: tc.concat([x, x.long() + 2**40]), "would round values"),
    ],
)
def test_the_error_is_a_runtime_error_that_keeps_its_own_message(call, message):
    with pytest.raises(RuntimeError, match=message) as caught:
        call(torch.ones(2))
    assert (type(caught.value), caught.value.__cause__) == (TensorcastError, None)


@pytest.mark.parametrize("device", ["meta", " META", torch.device("meta")])
def test_a_device_serves_for_a_transfer(device):
    batches = [[torch.ones(2, 1)]]
    for loader in (
        DeviceLoader(batches, device),
        DeviceLoader(batches, device=device),
        DeviceLoader(loader=batches, transfer=device),
    ):
        assert [x.is_meta for (x,) in loader] == [True]
    parallel = tc.DataParallel(nn.Linear(1, 1), ["cpu", "cpu"], transfer=device)
    assert (parallel.transfer.device.type, parallel(batches[0][0]).shape) == ("meta", (2, 1))


def test_a_device_serves_in_the_adapters():
    from accelerate import Accelerator
    from lightning import LightningModule

    from tensorcast.accelerate import prepare_loader
    from tensorcast.fastai import CastToTensor
    from tensorcast.lightning import TransferMixin

    class Module(TransferMixin, LightningModule):
        transfer = "cpu"

    assert CastToTensor("meta").transfer.device.type == "meta"
    assert next(iter(prepare_loader(Accelerator(cpu=True), DataLoader([1]), "meta"))).is_meta
    assert type(Module().on_after_batch_transfer(image())) is torch.Tensor


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"transfer": torch.bfloat16}, "Transfer\\(dtype"),
        ({"transfer": True}, "a Transfer or a device"),
        ({"transfer": "gpu"}, "not a device"),
        ({"transfer": Transfer(), "device": "cpu"}, "not both"),
    ],
)
def test_what_is_neither_is_refused(arguments, message):
    with pytest.raises(TensorcastError, match=message):
        DeviceLoader([], **arguments)


def image():
    return tv_tensors.Image(torch.arange(4.0).view(1, 2, 2))


def mask():
    return tv_tensors.Mask(torch.arange(4).view(2, 2))


def boxes():
    return tv_tensors.BoundingBoxes([[0, 0, 1, 1]], format="XYXY", canvas_size=(2, 2))


@pytest.mark.parametrize("second", [mask, boxes, image])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_bare_device_keeps_what_transforms_need(second, device):
    loader = DeviceLoader([(image(), None), *[(image(), {"target": second()})] * 2], device)
    for x, rest in [*loader][1:] + [*loader][1:]:
        assert (type(x), type(rest["target"])) == (tv_tensors.Image, type(second()))
        assert x.device.type == rest["target"].device.type == device


def test_boxes_follow_their_image_after_a_bare_device():
    own = torch.ones(1).as_subclass(type("Own", (torch.Tensor,), {}))
    ((picture, box, other),) = DeviceLoader([(image(), boxes(), own)], "cpu")
    assert v2.RandomHorizontalFlip(1)(picture, box)[1].tolist() == [[1, 0, 2, 1]]
    assert type(other) is torch.Tensor


def test_a_transfer_and_a_lone_image_are_stripped():
    with warnings.catch_warnings(action="error"):
        (stripped,) = DeviceLoader([(image(), mask())], Transfer("cpu"))
        (lone,) = DeviceLoader([(image(), torch.tensor(3))], "cpu")
        assert {*map(type, [*stripped, *lone])} == {torch.Tensor}
        (pair,) = DeviceLoader([(image(), mask())], Transfer("cpu", keep_type=tv_tensors.Mask))
    x, y = v2.RandomHorizontalFlip(1.0)(*pair)
    assert x.flatten().tolist() == y.flatten().tolist() == [1, 0, 3, 2]


def test_fabric_says_why_it_takes_no_device_loader():
    from lightning import Fabric

    with pytest.raises(TypeError, match="Only PyTorch DataLoader"):
        Fabric(accelerator="cpu").setup_dataloaders(DeviceLoader(DataLoader([1]), "cpu"))
