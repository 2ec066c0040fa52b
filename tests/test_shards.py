"""batch_size, split and concat."""

import collections
import functools
import warnings

import numpy as np
import pytest
import torch
import zoo
from hypothesis import given
from hypothesis import strategies as st
from nestings import Frozen, aliases, mappings_of, picture
from torch.nn.utils.rnn import pack_sequence, unpack_sequence

from tensorcast import (
    TensorcastError,
    batch_size,
    concat,
    register_container,
    split,
    take,
)

t = zoo.plain


def columns(n):
    """Ways to hold something for each of `n` samples, and things that they share."""
    return st.sampled_from(
        [
            lambda: t(n),
            lambda: zoo.marked(n, 2),
            lambda: [f"{i}.png" for i in range(n)],
            lambda: tuple(range(n)),
            lambda: collections.deque(range(n)),
            lambda: zoo.Samples({"boxes": t(i + 1, 4), "id": i} for i in range(n)),
            lambda: (t(n), t(n, 2)),
            lambda: torch.tensor(3),
            lambda: None,
            lambda: "shared",
            list,
        ]
    ).map(lambda make: make())


@given(st.data(), st.integers(1, 7), st.integers(1, 8))
def test_round_trip(data, n, chunks):
    batch = {"x": t(n, 3), "rest": data.draw(st.recursive(columns(n), mappings_of, max_leaves=6))}
    batch["labels"], before = batch["x"], picture(batch["rest"])
    parts = split(batch, chunks)
    sizes = [batch_size(part) for part in parts]
    assert (batch_size(batch), sum(sizes), len(sizes)) == (n, n, min(n, chunks))
    assert 0 < max(sizes) <= min(sizes) + 1
    for options in ({"like": batch}, {"sizes": sizes}):
        result = concat(parts, **options)
        assert (picture(result), aliases(result)) == (picture(batch), aliases(batch))
    assert picture(batch["rest"]) == before


@pytest.mark.parametrize(
    "batch",
    [
        [t(8, 3, 4, 4), t(8)],
        [t(8, 10), t(8, 10)],
        {"paths": ["a"] * 8, "n": torch.tensor(3), "x": t(8, 2)},
        {"x": np.ones((8, 2)), "scale": np.float32(2), "tags": {"a", "b"}},
        {"views": [t(8, 2)] * 4, "y": t(8)},
        {"captions": [("a",) * 8] * 5, "y": t(8)},
        ({"x": t(8)}, {"y": t(8)}),
        collections.UserList([t(8), t(8)]),
        Frozen(t(8), [None] * 8),
        [t(i + 1) for i in range(8)],
        [{"x": t(i + 1)} for i in range(8)],
        t(8, 2).max(1),
    ],
    ids=lambda batch: type(batch).__name__,
)
def test_size_eight(batch):
    assert batch_size(batch) == 8
    parts = split(batch, size=3)
    assert [batch_size(part) for part in parts] == [3, 3, 2]
    assert str(concat(parts, like=batch)) == str(batch)


@pytest.mark.parametrize("n", range(1, 6))
@pytest.mark.parametrize("ragged", [0, 1])
@pytest.mark.parametrize("sequence", [list, tuple])
@pytest.mark.parametrize("boxes", [lambda i, n: 3, lambda i, n: n, lambda i, n: i])
def test_detection(n, ragged, sequence, boxes):
    images = sequence(t(3, 4 + i * ragged, 4) for i in range(n))
    batch = sequence([images, sequence({"boxes": t(boxes(i, n), 4)} for i in range(n))])
    assert batch_size(batch) == n
    parts = split(batch, 2)
    assert parts[-1][0][-1] is images[-1]
    assert picture(concat(parts)) == picture(concat(parts, like=batch)) == picture(batch)


@pytest.mark.parametrize(
    ("batch", "message", "remedy", "size"),
    [
        ({"x": t(8), "w": t(5)}, "`x` has 8.*`w` has 5", {"shared": "w"}, 8),
        ({"size": (2, 2), "in": {"x": t(8)}}, r"`in\.x` has 8.*\^size", {"shared": "^size"}, 8),
        ((t(8, 3), t(7)), "`0` has 8.*`1` has 7", {"shared": "^1"}, 8),
        ([t(3, 4, 5), t(3, 5, 4)], "2 samples, or fields of 3", {"samples": "^"}, 2),
        ([t(3, 4, 4), t(3, 4, 4)], "2 samples, or fields of 3", {"fields": "^"}, 3),
        ({"v": [t(8), t(8)]}, "2 samples, or fields of 8", {"fields": "^"}, 8),
        ([{"image": t(3, 4, 4)}] * 5, "5 samples, or fields of 3", {"samples": "^"}, 5),
        ({"x": t(4), "s": {t(4)}}, "cannot be cut", {"shared": "s"}, 4),
    ],
)
def test_errors_name_a_remedy_that_works(batch, message, remedy, size):
    for call in (batch_size, functools.partial(split, chunks=2)):
        with pytest.raises(TensorcastError, match=message):
            call(batch)
    assert batch_size(batch, **remedy) == size
    assert str(concat(split(batch, 2, **remedy), like=batch, **remedy)) == str(batch)


@pytest.mark.parametrize(
    "name",
    [
        "dict_custom_init",
        "default_dict",
        "mapping_proxy",
        "dc_frozen",
        "dc_validates",
        "attrs_slots",
        "pydantic_model",
        "plain_object",
        "to_returns_none",
        "fastcore_l",
        "deque_maxlen",
        "tensor_dict",
    ],
)
def test_zoo(name):
    batch, spec = zoo.CASES[name](zoo.plain)
    parts = split(batch, 3)
    assert [(type(part), batch_size(part)) for part in parts] == [
        (type(batch), n) for n in (2, 1, 1)
    ]
    result = concat(parts, like=batch)
    assert (spec.snapshot(result), spec.data(result)) == (spec.snapshot(batch), spec.data(batch))


def test_views_gradients_and_other_dims():
    x = torch.ones(2, 5, requires_grad=True)
    batch = {"x": x * 1, "a": np.arange(10).reshape(2, 5), "names": list("abcde")}
    first, second = split(batch, 2, dim=-1)
    assert (second["x"].data_ptr() - batch["x"].data_ptr(), second["names"]) == (12, ["d", "e"])
    assert second["a"].tolist() == [[3, 4], [8, 9]]
    first["x"].mul_(2)
    concat([first, second], dim=1)["x"].sum().backward()
    assert x.grad[0].tolist() == [2, 2, 2, 1, 1]
    with pytest.raises(TensorcastError, match="no dim 1"):
        batch_size([x, t(5)], dim=1)


@pytest.mark.parametrize("lengths", [[4, 2, 1], [1, 4, 2]])
def test_packed_sequence(lengths):
    sequences = [t(n, 2) + n for n in lengths]
    batch = pack_sequence(sequences, enforce_sorted=lengths[0] == 4), torch.tensor(lengths)
    parts = split(batch, 2)
    assert [[len(s) for s in unpack_sequence(p)] for p, _ in parts] == [lengths[:2], lengths[2:]]
    torch.testing.assert_close(concat(parts, like=batch), batch)


def test_jagged_and_sparse():
    jagged = torch.nested.nested_tensor([t(n, 2) for n in (1, 3, 2)], layout=torch.jagged)
    parts = split([jagged, torch.eye(3).to_sparse(), torch.eye(3).to_sparse_csr()], 2)
    assert [len(row) for row in parts[0][0].unbind()] == [1, 3]
    joined, coo, csr = concat(parts)
    assert torch.equal(joined.values(), jagged.values())
    assert (coo.layout, csr.layout) == (torch.sparse_coo, torch.sparse_csr)
    assert coo.to_dense().tolist() == csr.to_dense().tolist() == torch.eye(3).tolist()


def test_graphs():
    data = pytest.importorskip("torch_geometric.data")
    graphs = [
        data.Data(x=t(n, 2), edge_index=torch.tensor([[0], [n - 1]]), name=str(n))
        for n in (2, 4, 3)
    ]
    batch = data.Batch.from_data_list(graphs, follow_batch=["x"])
    first, second = split(batch, 2)
    assert (batch_size(batch), first.name, second.edge_index.tolist()) == (
        3,
        ["2", "4"],
        [[0], [2]],
    )
    assert str(concat([first, second]).to_dict()) == str(batch.to_dict())
    assert batch_size(graphs) == 3
    with pytest.raises(TensorcastError, match="cannot be cut"):
        batch_size(graphs[0])
    batch.extra = t(3)
    with pytest.raises(TensorcastError, match="`extra` was set on the Batch"):
        split(batch, 2)


@pytest.mark.parametrize("tensors", ["pt", None])
def test_batch_encoding(tensors):
    texts = ["tokenizers split words", "hi", "a b"]
    batch = zoo.tokenizer()(texts, padding=True, return_tensors=tensors)
    parts = split(batch, 2)
    assert parts[1].word_ids(0) == batch.word_ids(2)
    result = concat(parts, like=batch)
    assert (str(result), result.word_ids(1)) == (str(batch), batch.word_ids(1))


def test_a_registered_container():
    class Rows:
        def __init__(self, rows):
            self.rows = rows

    rule = {
        "flatten": lambda o: [],
        "rebuild": lambda o, c: Rows(o.rows),
        "size": lambda o: len(o.rows),
    }
    register_container(Rows, **rule)
    assert batch_size(Rows("abc")) == 3
    with pytest.raises(TensorcastError, match="without `select`"):
        split(Rows("abc"), 2)
    register_container(
        Rows,
        **rule,
        select=lambda o, s: Rows(o.rows[s]),
        join=lambda ps: Rows("+".join(p.rows for p in ps)),
    )
    assert concat(split([Rows("abc"), t(3)], 2))[0].rows == "ab+c"


def test_shared_values_must_be_equal():
    def part(weight=0.0):
        shared = {"t": torch.tensor([weight, torch.nan]), "a": np.ones(3), "l": [1, float("nan")]}
        return {"x": t(2), "shared": shared}

    assert concat([part(), part()], shared="shared")["shared"]["t"].shape == (2,)
    with pytest.raises(TensorcastError, match=r"At `shared`.*differs"):
        concat([part(), part(1.0)], shared="shared")


def test_a_dag_takes_linear_time():
    batch = functools.reduce(lambda b, _: {"a": b, "b": b}, range(40), t(4))
    result = concat(split(batch, 2), like=batch)
    assert result["a"] is result["b"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: batch_size({"n": 3}), "holds no samples"),
        (lambda: split(t(4)), "either"),
        (lambda: split(t(4), 0), "whole number"),
        (lambda: batch_size([t(2), t(2)], samples="^", fields="^"), "both"),
        (lambda: batch_size(zoo.self_reference(t)[0]), "contains itself"),
        (lambda: concat([]), "one or more"),
        (lambda: concat([t(2)], sizes=[1, 1]), "2 entries for 1"),
        (lambda: concat([t(2), t(2)], sizes=[2, 3]), r"says 2 \+ 3"),
        (lambda: concat([{"a": t(2)}, {"b": t(2)}]), "different entries"),
        (lambda: concat([{"a": t(2)}, {"a": None}]), "At `a`.*different types"),
        (lambda: concat([{"a": t(2, 3)}, {"a": t(2, 4)}]), "At `a`.*Pad"),
        (lambda: concat([collections.deque("ab", 2)] * 2), "maxlen"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(TensorcastError, match=message):
        call()


def test_key_order_does_not_matter_and_an_empty_batch_has_no_shards():
    like = {"b": list("xyz"), "a": t(3)}
    result = concat([{"a": t(1), "b": ["x"]}, {"b": ["y"], "a": t(1)}], like=like)
    assert (list(result), result["b"]) == (["a", "b"], ["x", "y"])
    assert split(t(0, 2), 2) == []


def test_what_cannot_be_cut_or_joined_truthfully_is_refused():
    for value in (range(4), torch.distributions.Normal(t(4), 1.0)):
        with pytest.raises(TensorcastError, match=r"At `v`.*cannot be cut"):
            split({"x": t(4), "v": value}, 2)
    a, b = zoo.marked(2), zoo.marked(2)
    a.canvas, b.canvas = (32, 32), (640, 640)
    for other in (b, t(2)):
        with pytest.raises(TensorcastError, match="class or metadata"):
            concat([a, other])
    assert concat(split(a, 2)).canvas == (32, 32)


@pytest.mark.parametrize(("edges", "message"), [(5, "has grown"), (1, "no longer matches")])
def test_a_batch_of_graphs_whose_edges_changed(edges, message):
    batch, _ = zoo.pyg_batch(t)
    batch.edge_index = torch.zeros(2, edges, dtype=torch.int64)
    with pytest.raises(TensorcastError, match=message):
        split(batch, 2)


@pytest.mark.parametrize("shapes", ["20,8 5,8", "20,8 20,8", "96,7 24,1", "20,8 5,8 5,2"])
@pytest.mark.parametrize("sequence", [tuple, list])
@pytest.mark.parametrize("n", range(1, 6))
def test_sequences_side_by_side_are_fields_at_every_size(n, sequence, shapes):
    batch = sequence(t(n, *map(int, shape.split(","))) for shape in shapes.split())
    if sequence is list and (n == 3 or (n in (1, 4) and len({x.shape for x in batch}) > 1)):
        with pytest.raises(TensorcastError, match="fields="):  # As a list of images looks
            split(batch, 2)
        return
    with warnings.catch_warnings(action="error"):
        assert batch_size(batch) == n
        assert [[len(x) for x in part] for part in split(batch, size=1)] == [[1] * len(batch)] * n
        assert picture(take(batch, n - 1)) == picture(sequence(x[-1] for x in batch))
        assert [len(x) for x in concat([batch, batch])] == [2 * n] * len(batch)


@pytest.mark.parametrize(
    "images",
    [[t(3, 4, 6), t(3, 5, 6)], (t(3, 4, 4), t(3, 4, 4)), (t(3, 48, 64), t(3, 42, 64))],
)
def test_a_few_images_are_not_taken_as_fields_in_silence(images):
    with pytest.raises(TensorcastError, match=r'samples="\^"'):
        batch_size(images)
    assert batch_size(images, samples="^") == 2
