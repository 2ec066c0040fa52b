"""The corners of opening objects, carrying subclasses and following globs."""

import copy
from collections import OrderedDict, UserDict, deque
from types import SimpleNamespace

import pytest
import torch
from torch import Tensor, nn

from tensorcast import TensorcastError, map_tensors, named_tensors, register_leaf, to_device
from tensorcast._batch import subclasses
from tensorcast._batch.globs import Match, Places
from tensorcast._batch.kinds import KINDS, kind_of
from tensorcast._batch.objects import INLINE, Kind, Leaf, Record, get_attributes
from tensorcast._batch.walk import MAX_DEPTH


class Scan(Tensor):
    pass


def test_a_leaf_has_no_children_and_the_inline_key_survives_a_copy():
    kind = Kind(Leaf.VALUE)
    assert (kind.opens, kind.flatten("a"), kind.rebuild("a", [])) == (False, ((), ()), "a")
    assert copy.deepcopy(INLINE) is INLINE


def test_a_frozen_object_with_an_unset_slot_is_copied():
    class Slotted:
        __slots__ = ("unset", "x")

    class Frozen(Slotted):
        def __setattr__(self, name, value):
            raise AttributeError("frozen")

    frozen = Frozen()
    object.__setattr__(frozen, "x", torch.ones(3))
    vars(frozen)["y"] = 2
    assert get_attributes(map_tensors(len, frozen)) == {"x": 3, "y": 2}


def test_items_are_read_and_written_without_the_classs_methods():
    class Guarded(OrderedDict):
        def items(self):
            return []

        def __setitem__(self, key, value):
            raise TypeError("read-only")

    guarded = Guarded()
    OrderedDict.__setitem__(guarded, "x", torch.ones(3))
    result = map_tensors(len, guarded)
    assert (type(result), result["x"]) == (Guarded, 3)


def test_structseqs_deques_and_views_keep_their_class_and_state():
    x = torch.tensor([2, 1])
    assert list(dict(named_tensors(x.sort()))) == ["values", "indices"]
    batch = x.sort(), deque([x], 3), {"x": x}.values()
    ordered, queue, view = result = map_tensors(len, batch)
    assert [*map(type, result)] == [*map(type, batch)]
    assert (ordered.indices, list(queue), queue.maxlen, list(view)) == (2, [2], 3, [2])


def test_a_copy_has_a_store_of_its_own():
    kind, wrapper = Record(UserDict), UserDict(x=1)
    keys, children = kind.flatten(wrapper)
    kind.rebuild(wrapper, children)["x"] = 2
    assert (keys, wrapper["x"]) == ([INLINE], 1)


def test_hidden_state_is_refused_only_when_it_must_be_copied():
    error = KeyError()
    error.x = torch.ones(1)
    assert to_device(error, "cpu") is error
    with pytest.raises(TensorcastError, match="copy a KeyError, because its base"):
        to_device(error, "meta")


def test_the_choice_of_a_kind():
    class Compressed:
        def __getstate__(self):
            return {}

    class Labelled(Compressed):
        pass

    assert [kind_of(cls).needs_real_tensors for cls in (Labelled, SimpleNamespace)] == [True, False]
    assert kind_of(object).leaf is Leaf.EMPTY
    register_leaf(Compressed)
    assert kind_of(Labelled).leaf is Leaf.REGISTERED


def test_the_cache_of_kinds_stays_small():
    cache = type(KINDS)()
    for _ in range(5000):
        cache[type("Temporary", (nn.Module,), {})]
    assert len(cache) < 4096


@pytest.mark.parametrize("layout", [torch.clone, Tensor.to_sparse])
def test_an_alias_shares_gradients(layout):
    data = layout(torch.eye(2)).requires_grad_()
    scan = subclasses.alias(data, Scan)
    assert (type(scan), type(data)) == (Scan, Tensor)
    subclasses.strip(scan).sum().backward()
    assert data.grad is not None


def test_what_comes_off_and_what_moves_itself():
    scan = subclasses.with_class(torch.ones(2), Scan, {"spacing": 2})
    parameter = nn.Parameter(scan)
    assert [*map(subclasses.has_extras, (scan, parameter, torch.ones(2)))] == [True, False, False]
    assert subclasses.strip(parameter) is parameter
    assert not subclasses.moves_itself(scan)
    scan.mask = torch.ones(2)
    assert subclasses.moves_itself(scan)


def test_brackets_are_a_set_or_literal_and_a_star_may_be_empty():
    root = Places([Match("keep", "^a[01]"), Match("keep_type", "^b*")]).root
    kept = [root[key].kept for key in ("a1", "a[01]", "a2", "b", "bcd")]
    assert kept == [{"keep"}, {"keep"}, set(), {"keep_type"}, {"keep_type"}]


def test_the_limit_on_depth():
    deep = torch.ones(1)
    for _ in range(MAX_DEPTH):
        deep = [deep]
    assert to_device(deep, "cpu") is deep
    with pytest.raises(TensorcastError, match="more than 100 levels deep"):
        to_device([deep], "cpu")
