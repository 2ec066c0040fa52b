"""Single tensors under the casts and the move, arguments, and hooks."""

import io
import types
import warnings

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from zoo import Marked, marked

from tensorcast import (
    TensorcastError,
    Transfer,
    restore_types,
    to_device,
    to_dtype,
    to_plain,
)
from tensorcast._base import arguments
from tensorcast._convert.hooks import Steps


class Slotted(torch.Tensor):
    __slots__ = ("unit",)


@pytest.mark.parametrize("convert", [lambda b: to_device(b, "meta"), lambda b: to_dtype(b, "fp64")])
def test_metadata_survives_and_is_not_shared(convert):
    x, y = marked(), torch.ones(1).as_subclass(Slotted)
    x.history, y.unit = ["crop"], "m"
    new_x, new_y = convert([x, y])
    new_x.history.append("flip")
    assert (type(new_x), x.history, type(new_y), new_y.unit) == (Marked, ["crop"], Slotted, "m")


def test_a_subclass_with_its_own_to_has_it_called():
    class Masked(torch.Tensor):
        def to(self, device):
            result = super().to(device)
            result.mask = self.mask.to(device)
            return result

    x = torch.ones(2).as_subclass(Masked)
    x.mask, x.source = torch.ones(2), "a"
    result = to_device(x, "meta")
    assert (result.mask.is_meta, result.source, x.mask.is_meta) == (True, "a", False)


@pytest.mark.parametrize("sparse", [False, True])
def test_gradients_flow(sparse):
    leaf = torch.eye(2, requires_grad=True)
    x = leaf.to_sparse() if sparse else leaf * 1
    x.__class__ = Marked
    result = restore_types(Transfer("cpu", dtype="fp64")([x]), like=[x])[0]
    assert (type(result), result.dtype, type(to_plain(x))) == (Marked, torch.float64, torch.Tensor)
    (to_plain(result).to_dense() * 3).trace().backward()
    assert leaf.grad.tolist() == [[3, 0], [0, 3]]


def test_parameters_keep_their_class():
    batch = [nn.Parameter(torch.ones(1)), nn.Parameter(marked())]
    assert to_plain(batch) is batch
    assert restore_types(batch, like=[marked(), torch.ones(1)]) is batch


def test_an_alias_is_parted_only_by_a_pattern():
    x = marked()
    result = to_plain({"a": x, "b": x, "c": x}, keep="b")
    assert result["a"] is result["c"]
    assert result["b"] is x


def test_restore_types_refuses_a_different_structure():
    with pytest.raises(TensorcastError, match="At `a`: this has 1 entries and `like` has 2"):
        restore_types({"a": [marked()]}, like={"a": [marked(), marked()]})
    with pytest.raises(TensorcastError, match="`like` has a list"):
        restore_types(marked(), like=[marked()])


def test_memory_format_applies_where_the_rank_fits():
    images, video, flat = marked(2, 3, 4, 4), torch.ones(2, 3, 2, 4, 4), torch.ones(3, 2).T
    for dtype in (None, "bf16"):
        a, b, c = Transfer(memory_format="channels_last", dtype=dtype)([images, video, flat])
        assert (a.stride(), b.stride()) == ((48, 1, 12, 3), video.stride())
        assert Transfer(memory_format=torch.contiguous_format, dtype=dtype)(c).is_contiguous()
    assert Transfer(memory_format=torch.channels_last_3d)(video).stride(1) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "gpu"}, "not a device"),
        ({"device": True}, "not a device"),
        ({"device": ["cpu"]}, "not a device"),
        ({"device": torch.half}, "to_dtype"),
        ({"device": "cuda:99"}, "no device cuda:99"),
        ({"device": 99}, "machine has no"),
        ({"dtype": "bf16-mixed"}, "not a dtype"),
        ({"dtype": torch.int64}, "not a floating-point"),
        ({"memory_format": "nhwc"}, "not a memory format"),
        ({"hooks": lambda batch: batch}, "`hooks` must be"),
        ({"hooks": Transfer}, "`hooks` must be"),
        ({"plain": "false"}, "True or False"),
        ({"non_blocking": []}, "True or False"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(TensorcastError, match=message):
        Transfer(**options)


def test_auto_is_the_accelerator_or_the_cpu():
    expected = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    assert to_device(torch.ones(1), "auto").device.type == expected.type


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="fake CUDA needs a CUDA build")
def test_only_copies_to_an_accelerator_are_asynchronous():
    asked = []

    class Own:
        def to(self, device, non_blocking):
            asked.append(non_blocking)

    with FakeTensorMode():
        on_gpu = to_device([torch.ones(2), Own()], "cuda:1")
        assert on_gpu[0].device == torch.device("cuda:1")
        to_device(on_gpu, "cpu")
        to_device(on_gpu, "cuda:0", non_blocking=False)
    assert asked == [True, False, False]


class Logged(Transfer):
    def on_before_batch_transfer(self, batch):
        batch["log"].append(("before", type(batch["x"]), batch["x"].device.type))
        return batch

    def transfer_batch_to_device(self, batch, device):
        batch["log"].append(("move", device.type))
        return super().transfer_batch_to_device(batch, device)

    def on_after_batch_transfer(self, batch):
        batch["log"].append(("after", type(batch["x"]), batch["x"].device.type, batch["x"].dtype))
        return batch


def test_order_of_the_steps_and_pickling():
    file = io.BytesIO()
    torch.save(Logged("meta", dtype="bf16", keep_device="n", memory_format="channels_last"), file)
    transfer = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    batch = {"x": marked(), "n": marked(), "log": []}
    result = transfer(batch)
    assert result["log"] == [
        ("before", Marked, "cpu"),
        ("move", "meta"),
        ("after", Marked, "meta", torch.float32),
    ]
    assert (type(result["x"]), result["x"].dtype) == (torch.Tensor, torch.bfloat16)
    assert (batch["log"], result["n"].is_meta) == ([], False)
    assert transfer.memory_format is torch.channels_last
    assert repr(Transfer(plain=False, keep_type="a")) == "Transfer(keep_type=('a',), plain=False)"


def test_a_subclass_wins_over_hooks_step_by_step():
    class Sub(Transfer):
        def on_after_batch_transfer(self, batch):
            return [*batch, "subclass"]

    hooks = types.SimpleNamespace(
        on_before_batch_transfer=lambda batch, index: [*batch, index],
        on_after_batch_transfer=lambda batch: [*batch, "hooks"],
    )
    assert Sub(hooks=hooks)([], dataloader_idx=3) == [3, "subclass"]


def test_lightning_defaults_do_not_count():
    class Module(pytest.importorskip("lightning").LightningModule):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch, dataloader_idx

    # Lightning's own mover would not open a namespace.
    batch, index = Transfer("meta", hooks=Module())(types.SimpleNamespace(x=marked()))
    assert (batch.x.is_meta, index) == (True, 0)


def test_mistakes_in_subclasses():
    class Forgets(Transfer):
        def on_after_batch_transfer(self, batch):
            batch.clear()

    class Skips(Transfer):
        def __init__(self):
            pass

    with pytest.raises(TensorcastError, match="returned None"):
        Forgets()([1])
    with pytest.raises(TensorcastError, match="super"):
        Skips()([1])


def test_each_transfer_warns_once_about_a_glob():
    transfer = Transfer(keep_type="typo")
    with warnings.catch_warnings(record=True, action="always") as seen:
        transfer([marked()]), transfer([marked()])
    assert ["keep_type='typo'" in str(w.message) for w in seen] == [True]


def test_options_and_hooks_assigned_later_take_effect(monkeypatch):
    class Sub(Transfer):
        pass

    transfer, batch = Sub(), {"x": marked(), "n": marked()}
    assert type(transfer(batch)["x"]) is torch.Tensor
    transfer.device, transfer.dtype, transfer.plain, transfer.keep_device = (
        "meta",
        "bf16",
        False,
        [],
    )
    assert {(type(x), x.is_meta, x.dtype) for x in transfer(batch).values()} == {
        (Marked, True, torch.bfloat16)
    }
    transfer.keep_device.append("n")
    assert transfer(batch)["n"].is_cpu
    transfer.hooks = nn.Identity()
    assert transfer([]) == []
    for owner in (transfer.hooks, Transfer, Sub, transfer):
        hook = lambda *args, owner=owner: [owner]  # noqa: E731
        monkeypatch.setattr(owner, "on_after_batch_transfer", hook, raising=False)
        assert transfer([]) == [owner]
    transfer.dtype = "int8"
    with pytest.raises(TensorcastError, match="not a floating-point"):
        transfer(batch)


def test_a_transfer_settles_once_for_each_device():
    transfer, model = Transfer(keep_device="n"), nn.Identity()
    first, again = (Steps(transfer, torch.device("meta"), model).conversions for _ in "12")
    assert first is again
    assert Steps(transfer, torch.device("cpu")).conversions is not first


def test_naming_a_device_asks_nothing_that_would_start_cuda(monkeypatch):
    "By torch's documentation, only counting through NVML is safe before a fork."
    if not torch.backends.cuda.is_built():
        pytest.skip("needs a CUDA build")
    monkeypatch.setattr(arguments, "_DEVICES", {})
    monkeypatch.setattr(torch.cuda, "_device_count_nvml", lambda: 2)
    monkeypatch.setattr(torch.cuda, "_cached_device_count", None)
    for name in ("_cuda_getDeviceCount", "_cuda_init"):
        monkeypatch.setattr(torch._C, name, lambda name=name: pytest.fail(f"{name} was called"))
    devices = [str(Transfer(device).device) for device in ("auto", 0, 1, "cuda", "cuda:1")]
    assert devices == ["cuda", "cuda:0", "cuda:1", "cuda", "cuda:1"]
