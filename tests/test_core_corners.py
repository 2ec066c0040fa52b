"""Corners of the core's public functions that their pages do not show."""

import copy
import io
import pickle
from dataclasses import dataclass
from unittest.mock import patch

import pytest
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision import tv_tensors

import tensorcast as tc
from tensorcast import TensorcastError, TypedTensor, boundary, packing, typed
from tensorcast.summary import show_bytes


def test_restoring_keeps_aliases_parameters_and_new_fields():
    image, parameter = tv_tensors.Image(torch.ones(1, 2, 2)), nn.Parameter(torch.ones(1))
    x = torch.ones(1, 2, 2)
    batch = {"a": x, "b": x, "weight": parameter, "mask": x, "plain": image}
    like = {"plain": x, "mask": None, "weight": image, "b": image, "a": image}
    result = tc.restore_types(batch, like=like)
    assert (type(result["a"]), type(result["plain"])) == (tv_tensors.Image, Tensor)
    assert result["a"] is result["b"]
    assert result["weight"] is parameter
    assert result["mask"] is x
    with pytest.raises(TensorcastError, match="1 entries and `like` has 2"):
        tc.restore_types([x], like=[x, x])
    with pytest.raises(TensorcastError, match="a Tensor here and `like` has a dict"):
        tc.restore_types(x, like=like)


def test_later_casts_replace_earlier_ones_and_outlive_their_handle():
    layer = nn.Identity()
    old = tc.cast_forward(layer, inputs="fp16")
    tc.cast_forward({"all": nn.ModuleList([layer])}, outputs="fp64")
    old.remove()
    result = copy.deepcopy(layer)(input=torch.tensor([2049.0]))  # float16 would make it 2048
    assert (result.item(), result.dtype) == (2049, torch.float64)


def test_the_casts_that_weights_need_stay():
    layer = nn.Identity()
    boundary.require_casts(layer, boundary.Casts(inputs=torch.bfloat16))
    handle = tc.cast_forward(layer, keep_type=tv_tensors.Image)
    assert layer(torch.ones(1)).dtype == torch.bfloat16
    handle.remove()
    assert layer(torch.ones(1)).dtype == torch.bfloat16


def test_pickles_name_only_public_classes():
    named = set()

    class Recording(pickle._Unpickler):
        def find_class(self, module, name):
            named.add(f"{module}.{name}")
            return super().find_class(module, name)

    layer = nn.Identity()
    tc.cast_forward(layer, inputs="bf16", keep_dtype="input")
    layer(torch.ones(1))
    Recording(io.BytesIO(pickle.dumps([layer, tc.pack([torch.ones(1)])]))).load()
    public = {f"{m.__name__}.{name}" for m in (boundary, packing) for name in m.__all__}
    ours = {name for name in named if name.startswith("tensorcast")}
    assert len(ours) == 4
    assert ours <= public


def test_a_result_that_someone_holds_keeps_its_class():
    held, first = torch.ones(2), TypedTensor([1.0], source="a.png")
    entries = typed._typed_entries(
        (torch.ones(2), held), True, TypedTensor, torch.chunk, (first,), None
    )
    assert [type(entry) for entry in (*entries, held)] == [TypedTensor, TypedTensor, Tensor]
    assert entries[1].source == "a.png"


def test_a_foreign_class_decides_and_an_operand_comes_back_typed():
    class Opinionated(Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return args[0] if func is torch.mul else type(args[0]).__name__

    first, other = TypedTensor([1.0]), torch.ones(1).as_subclass(Opinionated)
    assert torch.add(first, other) == "Tensor"
    assert torch.mul(first, other) is first


@dataclass
class OwnTo:
    x: Tensor

    def to(self, device):
        return OwnTo(self.x.to(device))


def test_what_lies_in_the_buffer_and_where():
    x, y, held, kept = (torch.ones(n) for n in (1, 2, 3, 4))
    large = torch.ones(1).expand(2**18)
    packed = tc.pack([x, large, held, OwnTo(held), {"kept": kept}, y], keep="kept")
    result, start = packed.unpack(), packed.buffer.data_ptr()
    assert [result[index].data_ptr() - start for index in (0, 5)] == [0, 64]
    assert (len(packed.buffer), len(packed.beside)) == (72, 1)
    assert result[2] is result[3].x is held
    assert result[4]["kept"] is kept


def test_pinning_copies_an_expanded_tensor_densely():
    packed = tc.pack([torch.ones(1).expand(2**18)])
    with (
        patch.object(Tensor, "pin_memory", Tensor.clone),
        patch.object(torch.accelerator, "is_available", lambda: True),
    ):
        assert packed.pin_memory().unpack()[0].stride() == (1,)


def test_a_worker_packs_into_shared_memory():
    def shared(size):
        mask = tv_tensors.Mask(torch.ones(size, size))
        return tc.pack([torch.ones(size), OwnTo(mask)]).buffer.is_shared(), mask.is_shared()

    assert list(DataLoader([2], None, collate_fn=shared, num_workers=1)) == [(True, True)]
    assert shared(2) == (False, False)


def test_the_cells_of_a_description():
    assert [show_bytes(size) for size in (512, 49_152, 3e9)] == ["512 B", "49.2 kB", "3.0 GB"]
    x = torch.ones(2, 3, 4, 4)
    tensors = x, x.to(memory_format=torch.channels_last), x[..., ::2], torch.eye(100).to_sparse()
    rows = tc.describe(tensors).rows[1:]
    assert [row.layout for row in rows] == ["contiguous", "channels_last", "strided", "sparse_coo"]
    assert rows[-1].nbytes == 100 * (8 + 8 + 4)
    description = tc.describe({"<s>\n": "a" * 1000, "x": x, "again": x})
    assert [row.note for row in description.rows[1::2]] == [
        "'" + "a" * 38 + "…",
        "same object as x",
    ]
    assert r"&lt;s&gt;\n" in description._repr_html_()


def test_mistakes_in_a_registration():
    class Box:
        x = torch.ones(1)

    tc.register_container(Box, flatten=lambda old: [old.x], rebuild=lambda old, new: old)
    with pytest.raises(TensorcastError, match="must return a new object"):
        tc.to_device(Box(), "meta")
    with pytest.raises(TensorcastError, match="the rule for dict is fixed"):
        tc.register_leaf(dict)
