"""Further containers of the zoo's kinds, and the edges of the traversal."""

import argparse
import collections
import dataclasses
import enum
import functools
import logging
import warnings
from collections.abc import Mapping

import attrs
import pydantic
import pytest
import torch
from torch import nn
from torch.utils import _pytree
from torch.utils.data import DataLoader, TensorDataset

from tensorcast import (
    TensorcastError,
    Transfer,
    map_tensors,
    named_tensors,
    register_container,
    register_leaf,
    to_device,
    to_dtype,
)


def x():
    return torch.ones(2, 3)


def paths(batch):
    return [path for path, _ in named_tensors(batch)]


class AttrDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class GetAttrDict(dict):
    __getattr__ = dict.__getitem__


class ReadOnly(Mapping):
    def __init__(self, **items):
        self._items = items

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)

    def to(self, device):
        raise AssertionError("a mapping is opened by rule")


class Triple(tuple):
    def __new__(cls, a, b, c):
        return super().__new__(cls, (a, b, c))


class Slots:
    __slots__ = ("__hidden", "unset", "x")

    def __init__(self):
        self.x, self.__hidden = x(), "h"


@attrs.frozen
class Doubles:
    x: torch.Tensor = attrs.field(converter=lambda value: value * 2)


KINDS = {
    "attribute dict": (lambda: AttrDict(x=x()), lambda b: b.x, "x"),
    "getattr dict": (lambda: GetAttrDict(x=x()), lambda b: b.x, "x"),
    "read-only mapping": (lambda: ReadOnly(x=x()), lambda b: b["x"], "x"),
    "tuple subclass": (lambda: Triple(1, x(), 3), lambda b: b[1], "1"),
    "slots": (Slots, lambda b: b.x, "x"),
    "attrs": (lambda: Doubles(x() / 2), lambda b: b.x, "x"),
    "chain map": (lambda: collections.ChainMap({}, {"x": x()}), lambda b: b["x"], "maps.1.x"),
    "counter": (lambda: collections.Counter({"x": x()}), lambda b: b["x"], "x"),
    "user list": (lambda: collections.UserList([x()]), lambda b: b[0], "0"),
    "argparse": (lambda: argparse.Namespace(x=x()), lambda b: b.x, "x"),
    "values": (lambda: {"x": x()}.values(), lambda b: next(iter(b)), "0"),
    "items": (lambda: collections.OrderedDict(x=x()).items(), lambda b: dict(b)["x"], "x"),
    "distribution": (lambda: torch.distributions.Poisson(x()), lambda b: b.rate, "rate"),
}


@pytest.mark.parametrize("name", KINDS)
def test_kind(name):
    make, get, path = KINDS[name]
    batch = make()
    result = to_dtype(batch, "fp64")
    assert type(result) is type(batch)
    assert (get(result).dtype, get(batch).dtype) == (torch.float64, torch.float32)
    assert get(result).tolist() == x().tolist()
    assert get(to_device(batch, "meta")).is_meta
    assert paths(batch) == [path]


def test_an_attribute_dict_still_mirrors_its_items():
    result = to_device(AttrDict(x=x()), "meta")
    result.y = 1
    assert result["y"] == 1


def test_a_reordered_ordered_dict_keeps_its_order():
    batch = collections.OrderedDict(a=x(), b=x())
    batch.move_to_end("a")
    assert list(to_device(batch, "meta")) == ["b", "a"]


def test_writing_to_a_pydantic_result_leaves_the_original():
    class Model(pydantic.BaseModel, arbitrary_types_allowed=True, extra="allow"):
        x: torch.Tensor
        n: int = 0
        _cache: torch.Tensor = pydantic.PrivateAttr(default_factory=x)

    batch = Model(x=x(), note="a")
    result = to_device(batch, "meta")
    result.n, result.note = 1, "b"
    assert (batch.model_fields_set, batch.note) == ({"x", "note"}, "a")
    assert result._cache.is_meta


def test_pytree_types():
    made = []

    class Attributes:
        def __init__(self, x):
            made.append(self)
            self.x = x

    class Closure:
        def __init__(self, x):
            self.get = lambda: x

    _pytree.register_pytree_node(Attributes, lambda o: ([o.x], None), lambda c, _: Attributes(*c))
    _pytree.register_pytree_node(Closure, lambda o: ([o.get()], None), lambda c, _: Closure(*c))
    first = Attributes(x())
    first.note = "kept"
    a, c = to_device([first, Closure(x())], "meta")
    assert (a.x.is_meta, a.note, made, c.get().is_meta) == (True, "kept", [first], True)


def test_what_is_not_opened():
    model = nn.Linear(1, 1)
    data = TensorDataset(x())
    choice = enum.Enum("Choice", {"a": x()}).a
    optimizer = torch.optim.SGD(model.parameters())
    leaves = [model, data, DataLoader(data), optimizer, iter([x()]), choice, object()]
    leaves += [functools.partial(torch.add, x()), logging.getLogger("a"), model.forward]
    assert to_device(leaves, "meta") is leaves


def test_a_model_passed_as_the_batch_warns():
    for convert in (lambda b: to_device(b, "meta"), lambda b: to_dtype(b, "bf16"), Transfer()):
        with pytest.warns(UserWarning, match="is a model, not a batch"):
            convert(nn.Linear(1, 1))


def test_hidden_state_is_refused_with_its_path():
    error = ValueError("bad")
    error.culprit = x()
    with pytest.raises(TensorcastError, match=r"At `a\.0`: cannot copy a ValueError"):
        to_device({"a": [error]}, "meta")
    with pytest.raises(TensorcastError, match=r"At `a\.0`: cannot copy a ValueError"):
        to_device({"a": [error], "b": 1}, "meta", keep="b")


@pytest.mark.parametrize("wrap", [lambda b: [b], lambda b: collections.OrderedDict(a=b)])
def test_depth_limit(wrap):
    batch = functools.reduce(lambda b, _: wrap(b), range(100), x())
    assert next(named_tensors(to_device(batch, "meta")))[1].is_meta
    with pytest.raises(TensorcastError, match="more than 100 levels"):
        to_device(wrap(batch), "meta")


class Linked:
    def __init__(self, **state):
        vars(self).update(state)


class Identity(Transfer):
    def on_before_batch_transfer(self, batch):
        return batch


MOVERS = [Transfer("meta"), Transfer("meta", keep_device=nn.Parameter), Identity("meta")]


@pytest.mark.parametrize("move", MOVERS)
def test_cycles(move):
    free = [Linked()]
    free[0].back = free
    assert move({"x": x(), "free": free})["free"] is free
    parent = Linked(x=x(), child=Linked())
    parent.child.parent = parent
    with pytest.raises(TensorcastError, match="contains itself"):
        move(parent)


def test_a_cycle_that_needs_no_rebuilding_passes():
    loop = [x()]
    loop.append(loop)
    assert to_device(loop, "cpu") is loop
    assert to_device({"x": x(), "loop": loop}, "meta", keep="loop")["loop"] is loop
    assert paths(loop) == ["0"]


def test_an_explosion_is_refused_only_where_every_path_is_needed():
    batch = functools.reduce(lambda b, _: [b, b], range(40), x())
    assert len(paths(batch)) == 1
    with pytest.raises(TensorcastError, match="paths"):
        named_tensors(batch, remove_duplicate=False)
    wide = [{"x": x(), "y": 1}] * 40_000
    assert to_device(wide, "meta", keep="y")[-1]["x"].is_meta


def test_a_users_error_keeps_its_type_and_gains_the_path():
    with pytest.raises(ZeroDivisionError) as caught:
        map_tensors(lambda _: 1 / 0, {"a": ["s", collections.UserDict(b=x())]})
    assert caught.value.__notes__ == ["tensorcast: raised at `a.1.b`"]
    with pytest.raises(TensorcastError, match="The order is"):
        map_tensors([x()], torch.relu)


def test_patterns():
    batch = {"a[0]": x(), "pad_mask": x(), "t": [{"box": x()}], "name": "n", "p": Linked(x=x())}

    def kept(keep):
        return [p for p, v in named_tensors(to_device(batch, "meta", keep=keep)) if not v.is_meta]

    with warnings.catch_warnings(action="error"):
        assert kept("a[0]") == ["a[0]"]
        assert kept({"*_mask"}) == ["pad_mask"]
        assert kept(["t", "t.*.box"]) == ["t.0.box"]
        assert kept(Linked) == ["p.x"]
        assert kept("name") == kept(None) == []
        assert kept("^") == paths(batch)
    with warnings.catch_warnings(record=True, action="always") as seen:
        assert kept("ox") == kept("ox") == []
    assert len(seen) == 1
    with pytest.raises(TensorcastError, match="globs and classes"):
        kept(1)


def test_own_to():
    @dataclasses.dataclass
    class Delegates:
        x: torch.Tensor

        def to(self, device, non_blocking=None):
            self.non_blocking = non_blocking
            return to_device(self, device)

    own = Delegates(x())
    for transfer in (Transfer("meta", dtype="bf16"), Transfer("meta", dtype="bf16", keep_type="2")):
        a, b, _ = transfer([own, own, x()])
        assert a is b
        assert (a.x.is_meta, a.x.dtype, a.non_blocking) == (True, torch.bfloat16, False)
    assert vars(own).keys() == {"x"}
    assert to_device([own], "meta", keep=Delegates)[0] is own
    with pytest.raises(TensorcastError, match=r"At `0\.x`.*own `\.to`"):
        to_device([own], "meta", keep="x")


def test_registration():
    class Box(Linked):
        pass

    class Inner(Box):
        pass

    batch = Inner(a=x(), b=x())
    assert paths(batch) == ["a", "b"]
    register_container(Box, flatten=lambda o: [o.a], rebuild=lambda o, c: type(o)(a=c[0], b=o.b))
    result = to_device(batch, "meta")
    assert (type(result), result.a.is_meta, result.b.is_meta) == (Inner, True, False)
    register_container(Box, flatten=lambda o: [o.a], rebuild=lambda o, c: None)
    with pytest.raises(TensorcastError, match="must return a new object"):
        to_device(batch, "meta")
    register_container(Box, flatten=lambda o: o.a, rebuild=lambda o, c: None)
    with pytest.raises(TensorcastError, match="in a dict or a list"):
        to_device(batch, "meta")
    with pytest.raises(TensorcastError, match="must be a function"):
        register_container(Box, flatten="a", rebuild=max)
    with pytest.raises(TensorcastError, match="need `size`"):
        register_container(Box, flatten=max, rebuild=max, join=max)
    with pytest.raises(TensorcastError, match="is fixed"):
        register_leaf(dict)


def test_tensordict():
    td = pytest.importorskip("tensordict")
    batch = td.TensorDict({"x": x(), "n": {"y": x()}, "s": "a"}, [2], device="cpu", names=["b"])
    result = to_device(batch.lock_(), "meta")
    assert (result.device.type, result["n"].device.type, result["s"]) == ("meta", "meta", "a")
    assert (result.names, result.is_locked, batch.device.type) == (["b"], True, "cpu")
    assert result.unlock_().set("z", x())["z"].is_meta
    assert "z" not in batch
    assert to_device(batch, "meta", keep="n").device is None
    assert to_dtype(batch.consolidate(), "fp64").to("cpu")["x"].dtype == torch.float64
    with pytest.raises(TensorcastError, match="batch size"):
        map_tensors(torch.sum, batch)

    lazy = td.lazy_stack([td.TensorDict({"x": torch.ones(n)}) for n in (1, 2)])
    assert [part["x"].is_meta for part in to_device(lazy, "meta").tensordicts] == [True, True]

    @td.tensorclass
    class Step:
        x: torch.Tensor
        ids: torch.Tensor

    step = to_dtype(Step(x(), torch.tensor([30_001, 2]), batch_size=[2]), "bf16")
    assert (type(step), step.x.dtype, step.ids.tolist()) == (Step, torch.bfloat16, [30_001, 2])
    assert paths(step) == ["x", "ids"]


def test_heterogeneous_graph():
    data = pytest.importorskip("torch_geometric.data")
    graph = data.HeteroData()
    graph["paper"].x = x()
    graph["paper", "cites", "paper"].edge_index = torch.tensor([[0], [1]])
    result = to_device(graph, "meta", keep="edge_index")
    assert (result["paper"].x.is_meta, graph["paper"].x.is_meta) == (True, False)
    assert paths(result) == ["paper.x", "paper__cites__paper.edge_index"]


def test_a_transformers_cache_is_shared():
    cache = pytest.importorskip("transformers").DynamicCache()
    cache.update(torch.ones(1, 1, 1, 2), torch.ones(1, 1, 1, 2), 0)
    assert to_dtype({"x": x(), "past": cache}, "bf16")["past"] is cache
