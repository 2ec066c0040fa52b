"""collate."""

import collections
import enum
import functools
import pathlib

import numpy as np
import pytest
import torch
import zoo
from hypothesis import given
from hypothesis import strategies as st
from nestings import Point, Table
from test_sending import copies_in_a_worker
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, default_collate
from torch.utils.data._utils.collate import default_collate_fn_map
from torchvision import tv_tensors

from tensorcast import (
    DeviceLoader,
    TensorcastError,
    TypedTensor,
    collate,
    split,
    to_dtype,
    to_plain,
)

Level = enum.IntEnum("Level", "low high")
LEAVES = st.sampled_from(
    [
        int,
        float,
        str,
        lambda i: bytes(i),
        lambda i: i % 2 == 0,
        lambda i: i + 0.5 if i else 0,
        lambda i: Level.high,
        np.float32,
        lambda i: np.full((2, 1), i, np.int16),
        torch.tensor,
        lambda i: torch.full((2, 3), i).T,
        lambda i: torch.ones(0, 4),
        lambda i: torch.Size([i, 2]),
        lambda i: range(i, i + 2),
    ]
)
CONTAINERS = [list, tuple, collections.deque, zoo.Samples, lambda xs: Point(xs[0], xs[-1])]
CONTAINERS += [
    lambda xs, cls=cls: cls(zip("abc", xs, strict=False))
    for cls in (dict, collections.OrderedDict, collections.UserDict, Table)
]


def nested(makers):
    def combine(container, fields):
        return lambda i: container([field(i) for field in fields])

    return st.builds(combine, st.sampled_from(CONTAINERS), st.lists(makers, min_size=1, max_size=3))


def picture(x):
    if isinstance(x, torch.Tensor):
        return x.dtype, x.shape, x.tolist()
    if isinstance(x, collections.abc.Mapping):
        return type(x), [(key, picture(value)) for key, value in x.items()]
    return x if isinstance(x, str | bytes) else (type(x), [*map(picture, x)])


@given(st.recursive(LEAVES, nested, max_leaves=8), st.integers(1, 4))
def test_it_equals_default_collate(make, size):
    items = [make(i) for i in range(size)]
    before = str(items)
    assert picture(collate(items)) == picture(default_collate(items))
    assert str(items) == before


RECORDS = """dc_frozen dc_validates dc_kw_only attrs_slots pydantic_model simple_namespace
plain_object to_returns_none dict_custom_init default_dict mapping_proxy fastcore_l hf_model_output
tensor_dict"""


@pytest.mark.parametrize("name", RECORDS.split())
def test_any_container(name):
    item, spec = zoo.CASES[name](zoo.marked)
    batch = collate([item] * 3)
    assert type(batch) is type(item)
    for old, new in zip(spec.tensors(item), spec.tensors(batch), strict=True):
        assert (type(new), new.tolist()) == (type(old), [old.tolist()] * 3)


def test_what_default_collate_refuses():
    items = [
        {"no": None, "path": pathlib.Path(str(i)), "tags": {i}, "text": np.array(["a"])}
        for i in (1, 2)
    ]
    batch = collate(iter(items))
    assert (batch["no"], batch["tags"], batch["path"]) == (
        None,
        [{1}, {2}],
        [i["path"] for i in items],
    )
    assert len(batch["text"]) == 2
    graph = collate([zoo.graph(zoo.plain)] * 2)
    assert (graph.num_graphs, graph.edge_index.max().item()) == (2, 6)


def test_a_rule_that_the_user_gave_torch(monkeypatch):
    monkeypatch.setitem(default_collate_fn_map, zoo.Record, lambda batch, **_: len(batch))
    assert collate([[zoo.Record(torch.ones(1), None, "a")]] * 3) == [3]


def test_tokenizer_output_is_padded_as_the_tokenizer_pads_it():
    texts, tokenizer = ["tokenizers split words", "hi", "a b"], zoo.tokenizer()
    batch = collate([tokenizer(text) for text in texts], pad=0)
    expected = tokenizer(texts, padding=True, return_tensors="pt")
    assert (picture(batch), batch.word_ids(2)) == (picture(expected), [None, 0, 1, None])
    assert split(batch, 3)[1].word_ids(0) == [None, 0, None]


@pytest.mark.parametrize("make", [torch.tensor, np.array, list])
@pytest.mark.parametrize("pooled", [False, True])
def test_padding(make, pooled):
    items = [
        {"ids": make([2**60 + 1] * n), "t": {"y": make([[1] * n] * n)}, "n": n} for n in (2, 0, 1)
    ]
    collate_fn = functools.partial(collate, pad={"ids": 0, "t": -100})
    loader = DataLoader(items, 3, collate_fn=collate_fn, num_workers=int(pooled))
    (batch,) = DeviceLoader(loader, "cpu")
    assert batch["ids"].tolist() == [[2**60 + 1] * 2, [0, 0], [2**60 + 1, 0]]
    assert batch["t"]["y"].tolist() == [[[1, 1]] * 2, [[-100] * 2] * 2, [[1, -100], [-100] * 2]]
    assert batch["n"].tolist() == [2, 0, 1]


def test_padding_keeps_gradients_and_floats():
    items = [torch.rand(n, 2, requires_grad=True) for n in (1, 3)]
    batch = collate(items, pad=float("-inf"))
    assert torch.equal(batch, pad_sequence(items, True, float("-inf")))
    batch.exp().sum().backward()
    torch.testing.assert_close(items[0].grad, items[0].exp())
    assert collate([[0.1], [1, 2]], pad=0).tolist() == [[0.1, 0], [1, 2]]


def test_it_writes_into_the_pool():
    items = [(tv_tensors.Image(torch.ones(3, 99, 99)), torch.ones(n), n) for n in (50_000, 9)]
    assert copies_in_a_worker(functools.partial(collate, pad={"^1": 0}), items) == []


def boxes(size):
    return tv_tensors.BoundingBoxes(
        [[1027.0, 3, 1045, 25]], format="XYXY", canvas_size=(size, 1100)
    )


def test_metadata_that_all_samples_share_is_kept():
    batch = collate([(boxes(64), to_plain(boxes(64)), TypedTensor([1], unit="m"))] * 2)
    assert (batch[0].canvas_size, batch[0].shape, batch[2].unit) == ((64, 1100), (2, 1, 4), "m")
    assert to_dtype(batch, "bf16")[1].dtype == torch.float32


@pytest.mark.parametrize(
    ("first", "second", "pads"),
    [
        (torch.ones(1), torch.ones(2), True),
        (np.ones((1, 2)), np.ones((2, 1)), True),
        ([1], [1, 2], True),
        (torch.ones(1), None, False),
        (torch.ones(1), "a", False),
        ((1,), (1, 2), True),
        ({"a": 1}, {"a": 1, "b": 2}, False),
        ({"a": 1}, {"b": 2}, False),
        (["a"], ["a", "b"], False),
        (torch.ones(1), torch.ones(1, 1), False),
        (boxes(64), boxes(65), False),
        (torch.ones(4, 3), zoo.marked(), False),
    ],
)
def test_an_error_names_the_path_and_remedies_that_work(first, second, pads):
    items = [{"in": {"odd": each}} for each in (first, second)]
    with pytest.raises(TensorcastError, match=r'At `in\.odd`.*`samples="\^in\.odd"`') as caught:
        collate(items)
    assert collate(items, samples="^in.odd")["in"]["odd"][1] is second
    assert ('`pad={"^in.odd": 0}`' in str(caught.value)) == pads
    assert not pads or len(collate(items, pad={"^in.odd": 0})["in"]["odd"]) == 2


def test_shared_fields():
    items = [{"x": i, "names": ["cat", "dog"]} for i in range(3)]
    assert collate(items, shared="names")["names"] == ["cat", "dog"]
    with pytest.raises(TensorcastError, match=r"At `x`.*differs"):
        collate(items, shared="x")


@pytest.mark.parametrize(
    ("items", "options", "message"),
    [
        ([], {}, "one or more"),
        ({"x": 1}, {}, "one or more"),
        ([1], {"pad": "zero"}, "takes a number"),
        ([1], {"samples": "^", "shared": "^"}, "both"),
        ([torch.ones(n).byte() for n in (1, 2)], {"pad": -100}, "cannot hold"),
        ([[[1], [1, 2]]], {"pad": 0}, "own lists differ"),
        ([zoo.self_reference(zoo.plain)[0]], {}, "contain themselves"),
    ],
)
def test_mistakes(items, options, message):
    with pytest.raises(TensorcastError, match=message):
        collate(items, **options)


def test_one_padding_for_all_leaves_a_tuples_fields_apart():
    items = [([1, 2], [7, 8], 0, (1, 0.5), "a"), ([3], [9], 1, (2, 0.25), None)]
    tokens, tags, labels, (count, share), captions = collate(items, pad=0)
    assert (tokens.tolist(), tags.tolist()) == ([[1, 2], [3, 0]], [[7, 8], [9, 0]])
    assert (labels.tolist(), count.tolist(), share.tolist()) == ([0, 1], [1, 2], [0.5, 0.25])
    assert captions == default_collate([("a",), (None,)])[0]


@pytest.mark.parametrize("first", [0, True, np.int64(0), np.float32(0), torch.tensor(0)])
def test_a_float_after_an_integer_is_not_rounded(first):
    time = 1700000001.25
    later = torch.tensor(time, dtype=torch.float64) if torch.is_tensor(first) else time
    assert collate([{"time": first}, {"time": later}])["time"][1].item() == time


@pytest.mark.parametrize("pair", [(2**60 + 1, 0.5), (torch.tensor(2**24 + 1), torch.tensor(0.5))])
def test_an_integer_that_a_float_would_round_is_refused(pair):
    with pytest.raises(TensorcastError, match="would round"):
        collate(pair)
