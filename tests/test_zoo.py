"""Every case of the zoo, under the move and both casts."""

import pytest
import torch
import zoo

from tensorcast import TensorcastError, Transfer, restore_types, to_device, to_dtype, to_plain

IS_DATA = {"NestedTensor"}


def moved(cls, device, dtype):
    return cls, "meta", dtype


def halved(cls, device, dtype):
    keeps = not dtype.is_floating_point or cls.__name__ == "BoundingBoxes"
    return cls, device, dtype if keeps else torch.bfloat16


def stripped(cls, device, dtype):
    return cls if cls.__name__ in IS_DATA else torch.Tensor, device, dtype


class Hooked(Transfer):
    def on_before_batch_transfer(self, batch):
        return batch


OPERATIONS = {
    "move": (lambda b: to_device(b, "meta"), moved),
    "move with patterns": (lambda b: to_device(b, "meta", keep=torch.nn.Parameter), moved),
    "move after a hook": (Hooked("meta", plain=False), moved),
    "dtype": (lambda b: to_dtype(b, "bf16"), halved),
    "plain": (to_plain, stripped),
    "restore": (lambda b: restore_types(to_dtype(to_plain(b), "fp32"), like=b), lambda *f: f),
    "all": (Transfer("meta", dtype="bf16"), lambda *f: stripped(*halved(*moved(*f)))),
}
METADATA_ON_TENSORS = {"tv_detection", "fastai_tensor_image"}


def test_the_zoo_is_whole():
    assert len(zoo.CASES) == 43


@pytest.mark.parametrize("factory", [zoo.plain, zoo.marked])
@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("name", zoo.CASES)
def test_case(name, operation, factory):
    batch, spec = zoo.CASES[name](factory)
    run, expected = OPERATIONS[operation]
    if name == "self_reference" and (operation, factory) == ("plain", zoo.plain):
        assert run(batch) is batch
        return
    refusal = zoo.REFUSED.get(name)
    if refusal:
        with pytest.raises(TensorcastError, match=refusal):
            run(batch)
        return
    before = spec.snapshot(batch), spec.forms(batch), spec.data(batch)
    result = run(batch)
    assert (spec.snapshot(batch), spec.forms(batch), spec.data(batch)) == before
    assert spec.forms(result) == [expected(*form) for form in before[1]]
    if name in METADATA_ON_TENSORS and operation in ("plain", "all"):
        spec.values = zoo.nothing
    assert spec.snapshot(result) == spec.snapshot(batch)
    if operation in ("plain", "restore", "dtype"):
        assert spec.data(result) == before[2]
