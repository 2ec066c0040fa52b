"""The conversion: dtypes on the way to a device, coordinates, cached properties and compiling."""

import collections
import dataclasses
import fnmatch
import functools
import pickle
import warnings

import attrs
import pydantic
import pytest
import torch
from devices import Crossings, lazy
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.utils.data import DataLoader
from torchvision import tv_tensors
from zoo import marked

import tensorcast as tc
from tensorcast import TensorcastError, Transfer
from tensorcast._batch.globs import Match, Places
from tensorcast._convert import conversion

HALF, FULL, DOUBLE = torch.bfloat16, torch.float32, torch.float64


class Hooked(Transfer):
    def on_after_batch_transfer(self, batch):
        return batch


@dataclasses.dataclass
class MovesItself:
    x: torch.Tensor

    def to(self, device):
        return MovesItself(self.x.to(device))


def with_mask(x):
    x = x.as_subclass(type(marked()))
    x.mask = torch.ones(1)
    return x


HOLDERS = [lambda x: {"x": x}, MovesItself]


def only(batch):
    ((_, tensor),) = tc.named_tensors(batch)
    return tensor


@pytest.mark.parametrize("hold", HOLDERS)
@pytest.mark.parametrize("kind", [Transfer, Hooked])
def test_float64_never_reaches_a_device_that_lacks_it(hold, kind):
    batch = hold(torch.tensor([0.25], dtype=DOUBLE))
    with Crossings(DOUBLE), warnings.catch_warnings(action="error"):
        cast = only(kind(lazy(), dtype="bf16")(batch))
    with Crossings(DOUBLE):
        narrowed = only(kind(lazy(), dtype="fp32")(batch))
        with pytest.raises(TensorcastError, match='dtype="fp32"'):
            kind(lazy())(batch)
    assert (cast.dtype, narrowed.dtype, cast.device.type) == (HALF, FULL, "lazy")
    assert cast.cpu().item() == narrowed.cpu().item() == 0.25
    assert only(kind(lazy())(batch)).dtype == only(batch).dtype == DOUBLE


@pytest.mark.parametrize("hold", [with_mask, lambda x: x.as_subclass(type(marked()))])
@pytest.mark.parametrize("kind", [Transfer, Hooked])
def test_float64_in_a_subclass(monkeypatch, hold, kind):
    # torch's own `as_subclass` crashes on `lazy` under a dispatch mode, so `meta` plays the part.
    monkeypatch.setattr(conversion, "HAVE_ALL_DTYPES", ("cpu",))
    with Crossings(DOUBLE):
        result = kind("meta", dtype="bf16", plain=False)(hold(torch.ones(1, dtype=DOUBLE)))
    assert (result.is_meta, result.dtype, type(result)) == (True, HALF, type(marked()))


@pytest.mark.parametrize("kind", [Transfer, Hooked])
def test_a_lacking_dtype_that_was_asked_for(kind):
    batch = {"time": torch.ones(1, dtype=DOUBLE), "z": torch.ones(1, dtype=torch.complex128)}
    with Crossings(DOUBLE, torch.complex128, HALF):
        assert kind(lazy(), keep_device=["time", "z"])(batch)["time"] is batch["time"]
        with pytest.raises(TensorcastError, match=r"At `time`: lazy has no torch\.float64"):
            kind(lazy(), dtype="fp32", keep_dtype="time")(batch)
        with pytest.raises(TensorcastError, match="complex128"):
            kind(lazy(), dtype="fp32")(batch)
        with pytest.raises(TensorcastError, match=r"no torch\.bfloat16"):
            kind(lazy())(torch.ones(1, dtype=HALF))
        with pytest.raises(TensorcastError, match=r"no torch\.float64"):
            kind(lazy(), dtype="fp64")(torch.ones(1))


@pytest.mark.parametrize(("source", "target"), [(FULL, HALF), (HALF, FULL), (DOUBLE, FULL)])
def test_the_fewer_bytes_travel(source, target):
    with Crossings() as seen:
        result = Transfer("meta", dtype=target)([torch.ones(2, dtype=source), torch.arange(2)])
    assert seen.dtypes == [min(source, target, key=lambda dtype: dtype.itemsize), torch.int64]
    assert [x.dtype for x in result] == [target, torch.int64]


BOX = [[1027.0, 3, 1045, 25]]
COORDINATES = [
    lambda: tv_tensors.BoundingBoxes(BOX * 2, format="XYXY", canvas_size=(64, 1100)),
    lambda: tv_tensors.KeyPoints([[1027.0, 3]] * 2, canvas_size=(64, 1100)),
]
ONWARDS = {
    "nothing": lambda b: b,
    "to_plain": tc.to_plain,
    "to_device": lambda b: tc.to_device(tc.to_device(b, lazy()), "cpu"),
    "memory format": Transfer("cpu", memory_format="contiguous_format", dtype="fp16"),
    "pack": lambda b: tc.pack(b).unpack(),
    "pickle": lambda b: pickle.loads(pickle.dumps(b)),
    "split and concat": lambda b: tc.concat(tc.split(b, 2)),
    "restore_types": lambda b: tc.restore_types(tc.map_tensors(torch.clone, b), like=b),
    "DataParallel": tc.DataParallel(nn.Identity(), ["cpu", "cpu"]),
    "DeviceLoader": lambda b: next(iter(tc.DeviceLoader(DataLoader([b], None), "cpu"))),
}


@pytest.mark.parametrize("make", COORDINATES)
@pytest.mark.parametrize("strip", [tc.to_plain, Transfer("cpu"), Hooked("cpu", dtype="fp32")])
@pytest.mark.parametrize("onwards", ONWARDS)
def test_stripped_coordinates_stay_exact(make, strip, onwards):
    batch = tc.to_dtype(ONWARDS[onwards](strip({"target": make(), "x": torch.ones(2)})), HALF)
    assert (type(batch["target"]), batch["x"].dtype) == (torch.Tensor, HALF)
    assert batch["target"].tolist() == make().tolist()


@pytest.mark.parametrize("compiled", [False, True])
def test_half_weights_train_on_exact_boxes(compiled):
    class Detector(nn.Linear):
        def forward(self, x, boxes):
            return super().forward(x), boxes

    model = Detector(1, 1)
    tc.AmpStepper(model, torch.optim.SGD(model.parameters()), "bf16", half_weights=True)
    run = torch.compile(lambda *a: model(*a), backend="eager") if compiled else model
    samples = [(torch.ones(1), torch.tensor(BOX * 2)), (torch.ones(1), COORDINATES[0]())] * 2
    loader = tc.DeviceLoader(DataLoader(samples, None, num_workers=1), "cpu")
    assert [run(*batch)[1][0, 0].item() for batch in loader] == [1024, 1027] * 2


def test_the_mark_does_not_spread():
    boxes = tc.to_plain(COORDINATES[0]())
    assert [tc.to_dtype(x, HALF).dtype for x in (boxes + 1, tc.TypedTensor(boxes) + 1)] == [
        HALF
    ] * 2


def cached_class(decorate, *bases):
    class Batch(*bases):
        x: torch.Tensor

        @functools.cached_property
        def form(self):
            return self.x.device.type, len(self.x)

        @functools.cached_property
        def total(self):
            return self.x.sum()

    return decorate(Batch)


class Model(pydantic.BaseModel, arbitrary_types_allowed=True):
    pass


class Moves:
    def to(self, device):
        self.x = self.x.to(device)


CACHED = {
    "dataclass": cached_class(dataclasses.dataclass),
    "frozen": cached_class(dataclasses.dataclass(frozen=True)),
    "attrs slots": cached_class(attrs.define),
    "pydantic": cached_class(lambda cls: cls, Model),
    "own to": cached_class(dataclasses.dataclass, Moves),
}


@pytest.mark.parametrize("name", CACHED)
def test_cached_properties_describe_the_new_object(name):
    batch = CACHED[name](x=torch.ones(3))
    assert (batch.form, batch.total.item()) == (("cpu", 3), 3)
    for moved in (
        tc.to_device(batch, "meta"),
        Hooked("meta")(batch),
        tc.pack(batch).to("meta").unpack(),
    ):
        assert (moved.form, moved.total.is_meta) == (("meta", 3), True)
    assert tc.to_dtype(batch, HALF).total.dtype == HALF
    assert tc.map_tensors(lambda x: x + 1, batch).total.item() == 6
    parts = tc.split(batch, 2)
    assert [(part.form[1], part.total.item()) for part in parts] == [(2, 2), (1, 1)]
    joined = tc.concat([*parts, CACHED[name](x=torch.ones(1))])
    assert (joined.form, joined.total.item(), batch.form) == (("cpu", 4), 4, ("cpu", 3))


def test_a_tensor_that_exists_only_in_a_cache_is_moved():
    class Sample:
        @functools.cached_property
        def image(self):
            return torch.rand(2)

    sample = Sample()
    assert sample.image is only([sample])
    assert torch.equal(tc.to_device(sample, lazy()).image.cpu(), sample.image)


Pair = collections.namedtuple("Pair", "x lengths")
COMPILED = [
    lambda b: tc.to_device(b, "meta"),
    lambda b: tc.to_device(b, torch.device("meta"), keep="lengths", non_blocking=True),
    lambda b: tc.to_device(b, "auto"),
    lambda b: tc.to_dtype(b, "bf16", keep=["^0.x"]),
    lambda b: tc.to_plain(b),
    Transfer("meta", dtype="fp16", keep_device="lengths", memory_format="channels_last"),
]


def forms(batch):
    return [(path, x.device, x.dtype, x.stride()) for path, x in tc.named_tensors(batch)]


@pytest.mark.parametrize("convert", COMPILED)
def test_conversions_compile_into_one_graph(convert):
    torch.compiler.reset()
    counter = CompileCounter()
    whole = torch.compile(lambda b: (convert(b), b[0].x + 1), backend=counter, fullgraph=True)
    for _ in range(3):
        x = torch.rand(2, 3, 4, 4)
        batch = [Pair(x, torch.ones(2)), {"again": x, "name": "a"}]
        assert forms(whole(batch)[0]) == forms(convert(batch))
    assert counter.frame_count == 1


@pytest.mark.parametrize("convert", [*COMPILED[::4], COMPILED[-1], Hooked("meta")])
@pytest.mark.parametrize("odd", [marked, lambda: MovesItself(torch.ones(1))])
def test_what_cannot_be_traced_is_converted_between_graphs(convert, odd):
    torch.compiler.reset()
    batch = {"odd": odd(), "lengths": torch.ones(1)}
    result = torch.compile(lambda b: convert(b), backend="eager")(batch)
    assert (forms(result), type(result["odd"])) == (
        forms(convert(batch)),
        type(convert(batch)["odd"]),
    )


texts = functools.partial(st.text, min_size=1, max_size=5)


@given(texts("ab.*?[]!"), st.booleans(), st.lists(texts("ab.[]"), min_size=1, max_size=3))
def test_places_agree_with_fnmatch(glob, anchored, path):
    place = Places([Match("keep", "^" * anchored + glob)]).root
    text = ".".join(path)
    starts = [0] + ([] if anchored else [i + 1 for i, c in enumerate(text) if c == "."])
    expected = any(fnmatch.fnmatchcase(text[i:], glob) or text[i:] == glob for i in starts)
    assert bool(functools.reduce(lambda p, key: p[key], path, place).matches) == expected


def test_patterns_over_shared_containers():
    shared = {"x": torch.ones(1), "n": [torch.ones(1)]}
    result = tc.to_device({"a": shared, "b": shared, "c": shared}, "meta", keep="b.x")
    assert result["a"] is result["c"]
    assert result["a"]["n"] is result["b"]["n"]
    assert (result["a"]["x"].is_meta, result["b"]["x"].is_meta) == (True, False)
    deep = functools.reduce(lambda b, _: {"a": b, "b": b}, range(40), shared)
    result = tc.to_device(deep, "meta", keep="a.b.x")
    leaf = functools.reduce(lambda b, key: b[key], "a" * 39 + "b", result)
    assert (leaf["x"].is_meta, leaf["n"][0].is_meta) == (False, True)


def test_keys_that_are_equal_and_read_differently():
    batch = {"a": [0, torch.ones(1)], "b": {True: torch.ones(1)}, "c": {1: torch.ones(1)}}
    moved = tc.to_device(batch, "meta", keep="1")
    assert [path for path, x in tc.named_tensors(moved) if x.is_meta] == ["b.True"]


def test_map_tensors_keeps():
    batch = {"x": torch.ones(1), "y": [marked(1)], "z": marked(1)}
    result = tc.map_tensors(lambda x: x + 5, batch, keep=["y", torch.nn.Parameter])
    assert ([result[key].item() for key in "xz"], result["y"] is batch["y"]) == ([6, 5], True)


X = torch.ones(4)


@pytest.mark.parametrize(
    "call",
    [
        lambda: tc.batch_size(X, dim=None),
        lambda: tc.split(X, 2, dim="0"),
        lambda: tc.split(X, "2"),
        lambda: tc.concat([X], dim=0.0),
        lambda: tc.concat(None),
        lambda: tc.concat([X], sizes=4),
        lambda: tc.concat([X], sizes=["4"]),
        lambda: tc.DataParallel(nn.Identity(), ["cpu"], dim=None),
        lambda: tc.DataParallel(nn.Identity(), 1.5),
        lambda: tc.DataParallel("model", ["cpu"]),
        lambda: tc.to_device(X, None),
        lambda: tc.to_device(X, ["cpu"]),
        lambda: tc.to_device(X, "cpu", non_blocking="no"),
        lambda: tc.to_dtype(X, None),
        lambda: tc.to_plain(X, keep=[["x"]]),
        lambda: tc.map_tensors(abs, X, keep=0),
        lambda: tc.named_tensors(X, remove_duplicate="no"),
        lambda: tc.pack(X).to("cpu", "no"),
        lambda: tc.cast_forward(nn.Identity(), plain="no"),
        lambda: tc.diagnose(nn.Linear(4, 1), X, seconds=None),
        lambda: tc.diagnose(nn.Linear(4, 1), X, "mse"),
        lambda: stepper(init_scale=None),
        lambda: stepper(half_weights="no"),
        lambda: stepper().step(X.sum().requires_grad_(), weight="four"),
        lambda: stepper().load_state_dict(None),
    ],
)
def test_bad_arguments(call):
    with pytest.raises(TensorcastError):
        call()


def stepper(**options):
    model = nn.Linear(1, 1)
    return tc.AmpStepper(model, torch.optim.SGD(model.parameters()), "fp32", **options)
