"""Generated batches, and a description of them that shares no logic with the traversal."""

import collections
import dataclasses
import types

import torch
import zoo
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")
Point = collections.namedtuple("Point", "a b")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    a: object
    b: object


class Table(dict):
    pass


DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.uint8, torch.bool]
scalars = st.none() | st.integers(0, 9) | st.text("ab", max_size=2)
tensors = st.builds(
    lambda make, shape, dtype: make(*shape, dtype=dtype),
    st.sampled_from([zoo.plain, zoo.marked]),
    st.lists(st.integers(0, 3), min_size=1, max_size=4),
    st.sampled_from(DTYPES),
)
MAPPINGS = [dict, collections.OrderedDict, collections.UserDict, Table]


def mappings_of(children):
    items = st.dictionaries(st.sampled_from("abcd"), children, min_size=1, max_size=3)
    makers = st.sampled_from([*MAPPINGS, lambda items: types.SimpleNamespace(**items)])
    return (
        st.builds(lambda make, items: make(items), makers, items)
        | st.builds(Point, children, children)
        | st.builds(Frozen, children, children)
    )


def containers_of(children):
    makers = st.sampled_from([list, tuple, collections.deque, collections.UserList, zoo.Samples])
    return (
        st.builds(lambda make, items: make(items), makers, st.lists(children, max_size=3))
        | mappings_of(children)
        | children.map(lambda child: [child, child])
    )


def batches(leaves=tensors):
    return st.recursive(leaves | scalars, containers_of, max_leaves=12)


def entries(value):
    if isinstance(value, Point | Frozen):
        return [("a", value.a), ("b", value.b)]
    if isinstance(value, types.SimpleNamespace):
        return list(vars(value).items())
    if isinstance(value, dict | collections.UserDict):
        return list(value.items())
    if isinstance(value, list | tuple | collections.deque | collections.UserList):
        return list(enumerate(value))
    return None


def listing(value, path=()):
    """Every (path, object), containers included."""
    yield ".".join(path), value
    for key, child in entries(value) or ():
        yield from listing(child, (*path, str(key)))


def picture(batch):
    """Equal for two batches exactly when their types, order and values are."""
    return [
        (path, type(x), (x.dtype, x.shape, x.tolist()))
        if isinstance(x, torch.Tensor)
        else (path, type(x), x if entries(x) is None else None)
        for path, x in listing(batch)
    ]


def aliases(batch):
    first = {}
    return [first.setdefault(id(x), p) for p, x in listing(batch) if isinstance(x, torch.Tensor)]
