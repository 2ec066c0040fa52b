"""The guarantees, over generated nestings."""

import warnings

import torch
from hypothesis import given
from hypothesis import strategies as st
from nestings import aliases, batches, listing, picture

from tensorcast import map_tensors, named_tensors, restore_types, to_device, to_dtype, to_plain


def tensors_in(batch):
    return [(path, x) for path, x in listing(batch) if isinstance(x, torch.Tensor)]


@given(batches())
def test_mapping_keeps_structure_and_aliases_and_converts_once(batch):
    before, seen = picture(batch), []
    result = map_tensors(lambda x: seen.append(id(x)) or x.clone(), batch)
    assert picture(result) == picture(batch) == before
    assert aliases(result) == aliases(batch)
    assert sorted(seen) == sorted({id(x) for _, x in tensors_in(batch)})


@given(batches())
def test_what_needs_no_change_is_returned_as_it_is(batch):
    assert to_device(batch, "cpu") is batch
    for (_, old), (_, new) in zip(listing(batch), listing(to_device(batch, "meta")), strict=True):
        assert (new is old) == (not tensors_in(old))


@given(batches())
def test_paths(batch):
    expected = [(path, id(x)) for path, x in tensors_in(batch)]
    assert [(p, id(x)) for p, x in named_tensors(batch, remove_duplicate=False)] == expected
    assert [p for p, _ in named_tensors(batch)] == list(dict.fromkeys(aliases(batch)))


@given(batches())
def test_restore_types_inverts_to_plain(batch):
    plain = to_plain(batch)
    assert all(type(x) is torch.Tensor for _, x in tensors_in(plain))
    assert picture(restore_types(plain, like=batch)) == picture(batch)
    assert aliases(restore_types(plain, like=batch)) == aliases(batch)


@given(batches())
def test_only_floats_are_cast(batch):
    pairs = zip(tensors_in(batch), tensors_in(to_dtype(batch, "fp16")), strict=True)
    for (_, old), (_, new) in pairs:
        assert type(new) is type(old)
        assert new.dtype == torch.float16 if old.is_floating_point() else new is old


@given(batches(), st.sampled_from(["a", "b", "0", "1", "a.0", "1.b"]))
def test_a_pattern_keeps_exactly_what_it_covers(batch, pattern):
    with warnings.catch_warnings(action="ignore"):
        result = to_device(batch, "meta", keep=pattern)
    for path, x in tensors_in(result):
        assert x.is_meta == (f".{pattern}." not in f".{path}.")
    for moved in (True, False):
        pairs = zip(tensors_in(batch), tensors_in(result), strict=True)
        ids = {(id(old), id(new)) for (_, old), (_, new) in pairs if new.is_meta == moved}
        assert len(ids) == len(dict(ids))
