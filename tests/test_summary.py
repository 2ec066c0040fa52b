"""describe."""

import collections
import functools
from html.parser import HTMLParser

import pytest
import torch
import zoo
from torch.utils._python_dispatch import TorchDispatchMode

from tensorcast import describe


def rows(batch):
    return {row.path: row for row in describe(batch).rows}


@pytest.mark.parametrize("name", sorted(zoo.CASES.keys() - {"deep_5000"}))
def test_every_batch_is_described_without_reading_a_value(name):
    batch, _ = zoo.CASES[name](zoo.plain)
    reads = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            reads.extend(word for word in ("scalar_dense", "copy", "equal") if word in str(func))
            return func(*args, **kwargs or {})

    with Watch():
        description = describe(batch)
    assert (description.tensors > 0, reads) == (True, [])
    assert f"{description.tensors} tensor" in description._repr_html_()


def test_columns_and_totals():
    image = zoo.marked(2, 3, 4, 4).to(memory_format=torch.channels_last)
    batch = {
        "image": image,
        "again": image,
        "far": torch.ones(10, device="meta", requires_grad=True),
        "sparse": torch.eye(2).to_sparse(),
        "nested": torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
        "t": torch.ones(2, 3).T,
        "model": torch.nn.ReLU(),
        "own": zoo.MovesInPlace(1, 2, 3),
    }
    found = rows(batch)
    expected = ("Marked", "2×3×4×4", "float32", "cpu", "channels_last", False, 384, "subclass")
    assert found["image"][2:] == expected
    assert [found[key].layout for key in ("sparse", "nested", "t")] == [
        "sparse_coo",
        "nested",
        "strided",
    ]
    assert [found[key].note for key in ("again", "far", "model", "own")] == [
        "same object as image",
        "requires grad",
        "not opened: a model",
        "not opened: holds no tensor, moves by its own .to",
    ]
    assert describe(batch).bytes_by_device == {"cpu": 384 + 40 + 12 + 24, "meta": 40}


def test_long_lists_fold_and_still_count():
    description = describe(collections.deque(torch.ones(250) for _ in range(1000)))
    assert [row.path for row in description.rows] == ["(batch)", "0", "1", "… 998 more"]
    assert str(description).endswith("1000 tensors, 1.0 MB on cpu")
    assert len(rows(functools.reduce(lambda b, _: [b, b], range(40), torch.ones(1)))) == 81


def test_text_is_aligned_and_html_is_text():
    key = "<script>alert(1)</script>\n&"
    description = describe({key: torch.ones(1), "note": "<b>x</b>"})
    header, _, tensor, *_ = str(description).splitlines()
    assert header.index("dtype") == tensor.index("float32")
    tags, text = set(), []

    class Parser(HTMLParser):
        def handle_starttag(self, tag, attrs):
            tags.add(tag)
            assert "color" not in str(attrs)

        def handle_data(self, data):
            text.append(data)

    Parser().feed(description._repr_html_())
    assert tags == {"div", "table", "thead", "tbody", "tr", "th", "td", "p"}
    assert {"<script>alert(1)</script>\\n&", "'<b>x</b>'"} <= set(text)
