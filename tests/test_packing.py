"""pack and Packed."""

import io
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import zoo
from devices import Crossings, lazy
from hypothesis import given
from hypothesis import strategies as st
from nestings import DTYPES, aliases, batches, picture

from tensorcast import TensorcastError, named_tensors, pack, register_container, to_device

VIEWS = [
    lambda x: x,
    lambda x: x.transpose(0, -1),
    lambda x: x[..., ::2],
    lambda x: x[1:],
    lambda x: x.new_ones(()),
    lambda x: x.expand(2, *x.shape),
    lambda x: x.conj(),
]
odd_tensors = st.builds(
    lambda make, shape, dtype, view: view(make(*shape, dtype=dtype)),
    st.sampled_from([zoo.plain, zoo.marked]),
    st.lists(st.integers(0, 3), min_size=1, max_size=4),
    st.sampled_from([*DTYPES, torch.complex64, torch.int16]),
    st.sampled_from(VIEWS),
)


@given(batches(odd_tensors), st.booleans())
def test_round_trip(batch, pickled):
    before, packed = picture(batch), pack(batch)
    result = (pickle.loads(pickle.dumps(packed)) if pickled else packed).unpack()
    assert picture(result) == picture(batch) == before
    assert aliases(result) == aliases(batch)
    assert all(x.data_ptr() % 64 == 0 for _, x in named_tensors(result))


@pytest.mark.parametrize("name", sorted(zoo.CASES.keys() - zoo.REFUSED.keys()))
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_zoo(name, device):
    batch, spec = zoo.CASES[name](zoo.plain)
    result = pack(batch).to(device).unpack()
    assert spec.snapshot(result) == spec.snapshot(batch)
    assert spec.forms(result) == [(cls, device, dtype) for cls, _, dtype in spec.forms(batch)]
    assert device == "meta" or spec.data(result) == spec.data(batch)


@pytest.mark.parametrize(
    "name",
    [
        "packed_sequence",
        "hf_batch_encoding",
        "hf_model_output",
        "tensor_dict",
        "pyg_batch",
        "tv_detection",
        "fastai_tensor_image",
        "fastcore_l",
        "return_types",
    ],
)
def test_library_types_are_packed_and_pickle(name):
    batch, spec = zoo.CASES[name](zoo.plain)
    packed = pickle.loads(pickle.dumps(pack(batch)))
    result = packed.unpack()
    assert (spec.snapshot(result), spec.data(result)) == (spec.snapshot(batch), spec.data(batch))
    start = packed.buffer.data_ptr()
    assert all(0 <= x.data_ptr() - start < len(packed.buffer) for x in spec.tensors(result))


def test_memory_formats_survive():
    batch = [torch.rand(2, c, 4, 4).to(memory_format=torch.channels_last) for c in (1, 3)]
    assert [x.stride() for x in pack(batch).unpack()] == [x.stride() for x in batch]


class Checked:
    def __init__(self, x):
        assert x.ndim == 1
        self.x = x


class PicklesItself:
    def __init__(self, x):
        self.x = x

    def __reduce__(self):
        return PicklesItself, (self.x.clone(),)


def test_what_travels_beside():
    register_container(Checked, flatten=lambda o: [o.x], rebuild=lambda o, c: Checked(*c))
    twice = torch.ones(2)
    batch = {
        "small": torch.ones(1).share_memory_(),
        "shared": torch.ones(100_000).share_memory_(),
        "grad": torch.ones(2, requires_grad=True),
        "lengths": torch.ones(2),
        "checked": Checked(twice),
        "twice": twice,
        "reduces": PicklesItself(torch.ones(2)),
    }
    packed = pack(batch, keep="lengths")
    assert len(packed.buffer) == 4
    assert [key for key, x in packed.unpack().items() if x is not batch[key]] == ["small"]
    moved = to_device(pickle.loads(pickle.dumps(packed)), "meta").unpack()
    assert [path for path, x in named_tensors(moved) if not x.is_meta] == ["lengths"]
    assert moved["twice"] is moved["checked"].x
    assert moved["grad"].grad_fn is not None


def test_the_move_is_one_copy():
    packed = pack([torch.ones(i) for i in range(1, 20)])
    with torch.autograd.profiler.profile() as profile:
        packed.to("meta").unpack()
    assert [event.name for event in profile.function_events].count("aten::_to_copy") == 1


def test_fields_are_independent():
    batch = [torch.ones(3), torch.ones(0, dtype=torch.int8), torch.ones(100_000, dtype=torch.int64)]
    x, _, big = fields = pack(batch).unpack()
    weight = torch.ones(3, requires_grad=True)
    loss = (x * weight).sum()
    big.add_(1)
    loss.backward()
    assert (weight.grad.tolist(), batch[2].max().item()) == ([1, 1, 1], 1)
    assert len(pickle.dumps(x)) < 1000
    file = io.BytesIO()
    torch.save(fields, file)
    torch.testing.assert_close(torch.load(io.BytesIO(file.getvalue())), fields)


@pytest.mark.skipif(torch.accelerator.is_available(), reason="this machine can pin")
def test_pinning_without_an_accelerator():
    with pytest.raises(TensorcastError, match="needs an accelerator"):
        pack([torch.ones(1)]).pin_memory()


def test_a_device_without_addresses():
    batch = {"a": torch.ones(2), "b": torch.arange(3), "c": torch.ones(1, dtype=torch.float64)}
    moved = pack(batch).to(lazy())
    assert {x.device.type for x in moved.unpack().values()} == {"lazy"}
    torch.testing.assert_close(to_device(moved.unpack(), "cpu"), batch)
    torch.testing.assert_close(moved.to("cpu").unpack(), batch)
    loaded = pack(batch)
    loaded.buffer = loaded.buffer.to(lazy())  # As `torch.load(map_location=...)` leaves it
    torch.testing.assert_close(to_device(loaded.unpack(), "cpu"), batch)
    with Crossings(torch.float64), pytest.raises(RuntimeError, match=r"has no torch\.float64"):
        pack(batch).to(lazy())


@pytest.mark.parametrize("share", [ForkingPickler.dumps, lambda x: x.buffer.share_memory_()])
@pytest.mark.parametrize("made", [lambda x: x, lambda x: pickle.loads(pickle.dumps(x))])
def test_fields_stay_valid_when_their_buffer_is_shared(made, share):
    packed = made(pack([torch.ones(5000), torch.ones(50)]))
    fields = packed.unpack()
    share(packed)
    others = [torch.zeros(len(packed.buffer), dtype=torch.uint8) for _ in range(20)]
    assert [x.sum().item() for x in (*fields, *packed.unpack(), others[0])] == [5000, 50] * 2 + [0]
