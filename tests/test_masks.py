"""One value for all fields spoils no mask and no token labels in silence."""

import re

import numpy as np
import pytest
import torch

from tensorcast import Collector, TensorcastError, collate, concat

pytestmark = pytest.mark.filterwarnings("error:tensorcast")


def batches(items):
    return [collate([item], pad={"*": 0}) for item in items]


def collected(items, **options):
    collector = Collector(**options)
    for batch in batches(items):
        collector.add(batch, size=1)
    return collector.result()


JOINS = [collate, lambda items, **options: concat(batches(items), **options), collected]


def texts(name, value, form=torch.tensor):
    return [{"input_ids": form([7] * n), name: form([value] * n)} for n in (1, 3)]


@pytest.mark.parametrize("join", JOINS)
@pytest.mark.parametrize("pad", [1, 50256, -100, {"*": 1}])
@pytest.mark.parametrize("form", [list, torch.tensor, np.array])
@pytest.mark.parametrize("name", ["attention_mask", "decoder_attention_mask"])
def test_an_attention_mask_is_padded_with_zeros(join, pad, form, name):
    batch = join(texts(name, 1, form), pad=pad, padding_side="left")
    assert batch[name].tolist() == [[0, 0, 1], [1, 1, 1]]
    assert batch["input_ids"][0, 0] == (pad["*"] if isinstance(pad, dict) else pad)


@pytest.mark.parametrize("join", JOINS)
@pytest.mark.parametrize("pad", [0, 50256])
def test_labels_beside_token_ids_are_padded_with_what_the_loss_ignores(join, pad):
    assert join(texts("labels", 3), pad=pad)["labels"][0].tolist() == [3, -100, -100]


def test_a_mask_inside_a_container_that_a_pattern_names():
    batch = collate([{"text": each} for each in texts("attention_mask", True)], pad={"text": 9})
    assert batch["text"]["attention_mask"][0].tolist() == [True, False, False]


@pytest.mark.parametrize("join", JOINS)
@pytest.mark.parametrize(
    ("name", "value", "pad", "usual"),
    [
        ("label_ids", 3, 0, -100),
        ("targets", 3, 50256, -100),
        ("ner_tags", 3, 0, -100),
        ("loss_mask", 1.0, 1, 0),
        ("mask", 1, -1, 0),
        ("special_tokens_mask", 0, 0, 1),
    ],
)
def test_other_masks_and_labels_are_refused_with_a_remedy_that_works(join, name, value, pad, usual):
    with pytest.raises(TensorcastError, match=f"`{name}` would be padded with {pad}") as caught:
        join(texts(name, value), pad=pad)
    remedy = eval(re.search(r"pad=({.*})", str(caught.value))[1])
    assert join(texts(name, value), pad=remedy)[name][0].tolist() == [value, usual, usual]


def test_a_mask_in_a_tuple_is_known_by_its_values():
    items = [tuple(each.values()) for each in texts("mask", 1)]
    with pytest.raises(TensorcastError, match='"\\^1": 0'):
        collate(items, pad=1)
    assert collate(items, pad={"*": 1, "^1": 0})[1][0].tolist() == [1, 0, 0]


@pytest.mark.parametrize(
    ("name", "value", "pad", "expected"),
    [
        ("labels", 3, -100, -100),
        ("labels", 3, {"input_ids": 0, "labels": 0}, 0),
        ("labels", 3, 0, -100),
        ("labels", 3, -1, -1),
        ("labels", 0.5, 0, 0),
        ("mask", 4, 255, 255),
        ("loss_mask", 1, 0, 0),
        ("attention_mask", 1, {"*": 0, "attention_mask": 2}, 2),
    ],
)
def test_padding_that_is_chosen_or_harmless_is_silent(name, value, pad, expected):
    assert collate(texts(name, value), pad=pad)[name][0, 1] == expected
    one_each = [{"input_ids": [7] * n, "labels": n} for n in (1, 2)]
    assert collate(one_each, pad=0)["labels"].tolist() == [1, 2]
