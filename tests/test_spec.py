"""BatchSpec, and what is said when there is none."""

import collections
import copy
import functools
import io
import pickle
import random
import warnings

import numpy as np
import pydantic
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from nestings import Frozen, Point
from shapes import SHAPES, content, labels, one, rows
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, IterableDataset, default_collate

from tensorcast import (
    BatchSpec,
    DeviceLoader,
    TensorcastError,
    Transfer,
    batch_size,
    concat,
    split,
    take,
)

SIZES = range(1, 10)


def box_counts(batch):
    return [[2, 0, 1][int(image.min()) // 1000 % 3] for image in batch["img"]]


def checks(build, ids, **options):
    "Whether counting, splitting, picking and joining each give what the collate function would."
    half, more = (len(ids) + 1) // 2, [i + 12 for i in ids]
    yield lambda: batch_size(build(ids), **options) == len(ids)
    shards = [build(part) for part in (ids[:half], ids[half:]) if part]
    yield lambda: content(split(build(ids), 2, **options)) == content(shards)
    yield lambda: content(take(build(ids), [-1, 0], **options)) == content(build([ids[-1], 0]))
    yield (
        lambda: content(concat([build(ids), build(more)], **options)) == content(build(ids + more))
    )


@pytest.mark.filterwarnings("error:tensorcast")
@pytest.mark.parametrize("name", SHAPES)
def test_with_a_spec_every_shape_is_right_at_every_size(name):
    counts = {"boxes": box_counts} if name == "yolo_flat" else None
    spec = BatchSpec.from_collate(SHAPES[name], [0, 1, 2, 3], counts=counts)
    assert pickle.loads(pickle.dumps(spec)) == spec
    for size in SIZES:
        assert all(check() for check in checks(SHAPES[name], list(range(size)), spec=spec)), size


def verdicts(build, size):
    for check in checks(build, list(range(size))):
        with warnings.catch_warnings(record=True, action="always") as seen:
            try:
                right = check()
            except TensorcastError:
                yield "refused"
                continue
        warned = any("tensorcast" in str(w.message) for w in seen)
        yield "warned" if warned else "right" if right else "wrong"


# The stated rules: an outermost sequence of up to three is fields, and tensors are cut along `dim`.
BY_DEFAULT = {"images_gray", "audio_list_mono", "audio_list_1d", "mel_list", "uncollated_pairs"}
BY_DIM = {"yolo_flat": (2, 3, 5, 6, 8, 9), "with_pos_table": (1,)}
EVERYDAY = """xy xy_path dict namedtuple dataclass numpy img_mask siamese_flat siamese_tok_flat
det_torchvision det_lists det_stacked det_2boxes mel_list_labels points_list seq2seq packed rl_tuple
multitask pyg tensordict dc_textpair token_lists"""


@pytest.mark.parametrize("name", SHAPES)
def test_without_one_no_guess_is_silent(name):
    for size in SIZES:
        found = set(verdicts(SHAPES[name], size))
        stated = (name in BY_DEFAULT and size <= 3) or size in BY_DIM.get(name, ())
        assert stated or "wrong" not in found, size
        assert name not in EVERYDAY.split() or found == {"right"}, size


LEAVES = st.sampled_from(
    [
        labels,
        lambda ids: rows(ids, 2),
        lambda ids: rows(ids, 3, 3).numpy(),
        lambda ids: rows(ids, 2).T.contiguous(),
        lambda ids: rows(ids, 3, 2).permute(1, 2, 0),
        lambda ids: [f"s{i}" for i in ids],
        lambda ids: tuple(one(i, 1 + i % 3, 2) for i in ids),
        lambda ids: [{"a": one(i, 2), "b": [i] * 3} for i in ids],
        lambda ids: collections.deque(ids),
        lambda ids: torch.ones(2, 3),
        lambda ids: (2, 3),
        lambda ids: ["a", "b", "c"],
        lambda ids: None,
        lambda ids: [],
        lambda ids: "shared",
    ]
)
CONTAINERS = [
    list,
    tuple,
    lambda parts: dict(zip("abcd", parts, strict=False)),
    lambda parts: collections.OrderedDict(zip("abcd", parts, strict=False)),
    lambda parts: Point(parts[0], parts[-1]),
    lambda parts: {"record": Frozen(parts[0], parts[-1])},
]


def nested(builders):
    def combine(container, fields):
        return lambda ids: container([field(ids) for field in fields])

    return st.builds(
        combine, st.sampled_from(CONTAINERS), st.lists(builders, min_size=1, max_size=4)
    )


def plain(batch):
    if isinstance(batch, Frozen):
        return plain([batch.a, batch.b])
    if isinstance(batch, dict):
        return {key: plain(value) for key, value in batch.items()}
    listed = isinstance(batch, list | tuple | collections.deque)
    return (type(batch), [*map(plain, batch)]) if listed else content(batch)


@settings(max_examples=300)
@given(st.recursive(LEAVES, nested, max_leaves=8), st.integers(1, 6), st.integers(1, 4))
def test_generated_collate_functions(inner, size, step):
    def build(ids):
        return [inner(ids), labels(ids)]

    spec, ids = BatchSpec.from_collate(build, [0, 1, 2]), list(range(size))
    groups = [ids[start : start + step] for start in range(0, size, step)]
    parts = split(build(ids), size=step, spec=spec)
    assert (batch_size(build(ids), spec=spec), plain(parts)) == (size, plain([*map(build, groups)]))
    assert plain(concat(parts, spec=spec)) == plain(build(ids))
    assert plain(take(build(ids), slice(None, None, -2), spec=spec)) == plain(build(ids[::-2]))


def test_probing_leaves_items_and_random_state_alone():
    def collate(items):
        length = 3 + random.randrange(4) + np.random.randint(4) + int(torch.randint(4, ()))
        for item in items:
            item["x"].add_(item.pop("shift"))
        return {"x": torch.rand(len(items), length), "mix": random.random()}

    def draws():
        return random.random(), np.random.rand(), torch.rand(1).item()

    def seed():
        random.seed(1), np.random.seed(1), torch.manual_seed(1)

    items = [{"x": torch.zeros(1), "shift": 1}]
    seed()
    expected = draws()
    seed()
    with warnings.catch_warnings(action="error"):
        spec = BatchSpec.from_collate(collate, items)
    assert (draws(), items) == (expected, [{"x": 0, "shift": 1}])
    assert repr(spec) == "BatchSpec: fields\n  x: samples along dim 0 of 2\n  mix: shared"


def test_even_sizes_optional_fields_and_lengths_that_vary():
    def collate(ids):
        assert len(ids) % 2 == 0
        batch = {"steps": [labels(ids)] * (2 + ids[0]), "mask": rows(ids, 2) if ids[0] else None}
        return batch | ({"names": [*map(str, ids)]} if ids[0] == 2 else {})

    spec = BatchSpec.from_collate(collate, [0, 1, 2])
    for first in range(4):
        assert content(split(collate([first] * 4), 2, spec=spec)) == content(
            [collate([first] * 2)] * 2
        )


@pytest.mark.parametrize(
    ("field", "message"),
    [
        (lambda ids: torch.cat([one(i, 1 + (i == 2), 4) for i in ids]), "lies flat"),
        (lambda ids: torch.cat([one(i, int(i > 0), 4) for i in ids]), "lies flat"),
        (lambda ids: [word for _ in ids for word in "ab"], "lies flat"),
        (lambda ids: torch.arange(len(ids) + 1), "cannot be cut"),
        (lambda ids: torch.eye(len(ids)), "cannot be cut"),
        (lambda ids: range(len(ids)), "cannot be cut"),
        (lambda ids: dict(enumerate(ids)), "cannot be cut"),
        (lambda ids: torch.distributions.Poisson(labels(ids) + 1.0), "cannot be cut"),
        (lambda ids: labels(ids) if ids[0] else ids, "returns a 1-d tensor or a sequence"),
    ],
)
def test_what_cannot_be_cut_is_refused(field, message):
    with pytest.raises(TensorcastError, match=f"At `odd`.*{message}"):
        BatchSpec.from_collate(lambda ids: {"y": labels(ids), "odd": field(ids)}, [0, 1, 2])


@pytest.mark.parametrize(
    "field",
    [
        len,
        lambda ids: 3 * torch.arange(len(ids)),
        lambda ids: {i: one(i, 2) for i in ids},
        lambda ids: labels(ids).unique(),
        lambda ids: sorted(set(ids)),
    ],
)
def test_values_that_depend_on_the_batch_are_refused(field):
    def collate(ids):
        return {"y": labels(ids), "odd": field(ids)}

    with pytest.raises(TensorcastError, match=r'At `odd`: these values depend.*as_is="\^odd"'):
        BatchSpec.from_collate(collate, [0, 1])
    spec = BatchSpec.from_collate(collate, [0, 1], as_is="^odd")
    assert batch_size(collate([0, 1]), spec=spec) == 2


def patches(ids):
    return {
        "flat": {
            "patches": torch.cat([one(i, 4, i % 3) for i in ids], 1),
            "words": [i for i in ids for _ in range(i % 3)],
        },
        "grid": labels(ids) % 3,
    }


def test_flat_fields():
    counts = {"flat": lambda batch: batch["grid"]}
    spec = BatchSpec.from_collate(patches, [0, 1, 2], counts=counts)
    assert spec == BatchSpec.from_batch(patches([1, 2]), counts=counts, dims={"patches": 1})
    for size in SIZES:
        assert all(check() for check in checks(patches, list(range(size)), spec=spec))
    assert content(take(patches([1, 2]), 1, spec=spec)["flat"]) == content(patches([2])["flat"])
    with pytest.raises(TensorcastError, match=r"At `flat\.patches`: this has 3 rows, but.* 2"):
        split({**patches([1, 2]), "grid": labels([1, 1])}, 2, spec=spec)
    with pytest.raises(TensorcastError, match="whole number for each sample"):
        BatchSpec.from_collate(patches, [1], counts={"flat": lambda batch: 2})


class Stream(IterableDataset):
    yielded = 0

    def __iter__(self):
        for self.yielded in range(1, 30):
            yield self.yielded


class OneShot(IterableDataset):
    items = iter(range(9))

    def __iter__(self):
        return self.items


def test_from_loader():
    class Adds(Transfer):
        def on_after_batch_transfer(self, batch):
            return {"pair": batch, "extra": batch[1] + 1}

    build, generator = SHAPES["siamese_tok_list"], torch.Generator()
    expected, state = BatchSpec.from_collate(build, [0]), generator.get_state()
    loader = DataLoader(range(5), 2, True, collate_fn=build, generator=generator, num_workers=1)
    stream = DataLoader(Stream(), 2, collate_fn=build)
    for each in (loader, DeviceLoader(loader, "meta"), stream):
        assert {BatchSpec.from_loader(each)} == {expected}
    assert (stream.dataset.yielded, torch.equal(generator.get_state(), state)) == (0, True)
    hooked = DeviceLoader(loader, Adds("cpu"))
    assert [batch_size(b, spec=BatchSpec.from_loader(hooked)) for b in hooked] == [2, 2, 1]


@pytest.mark.parametrize(
    ("batch", "said", "size"),
    [
        ([torch.ones(8, 9), torch.ones(8, 9)], {"size": 8}, 8),
        ([torch.ones(8, 9), torch.ones(8, 9)], {"size": 2}, 2),
        ([torch.ones(2, 9), torch.ones(2, 9)], {"fields": "^"}, 2),
        (SHAPES["siamese_tok_list"]([0, 1]), {"fields": "^0"}, 2),
        (SHAPES["det_2boxes"]([0, 1]), {"samples": "^1"}, 2),
        (SHAPES["time_major"]([0, 1]), {"dims": {"^0": 1}}, 2),
        (SHAPES["time_major"](range(6)), {"dims": {"^0": -2}}, 6),
        (SHAPES["with_pos_table"]([0, 1]), {"shared": "position_ids"}, 2),
    ],
)
def test_from_batch_never_guesses(batch, said, size):
    with pytest.raises(TensorcastError):
        BatchSpec.from_batch(batch)
    assert batch_size(batch, spec=BatchSpec.from_batch(batch, **said)) == size


@pytest.mark.parametrize("name", ["time_major", "yolo_flat"])
def test_no_message_advises_sharing_a_field_that_holds_samples(name):
    with pytest.raises(TensorcastError, match=r"BatchSpec\.from_loader.*counts") as caught:
        split(SHAPES[name]([0, 1, 2, 3]), 2)
    assert "shared=" not in str(caught.value)


def test_a_doubt_is_refused_only_where_it_matters():
    batch = SHAPES["siamese_tok_list"]([0, 1])
    assert (batch_size(batch), len(split(batch, 1))) == (2, 1)
    with pytest.raises(TensorcastError, match=r'`fields="\^0"`'):
        split(batch, 2)


SPEC = BatchSpec.from_collate(default_collate, [{"x": torch.ones(3), "pair": (1, "a")}])
X, PAIR = torch.ones(2, 3), (torch.ones(2), ["a", "b"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: split({"x": X[0], "pair": PAIR}, 2, spec=SPEC), "At `x`.*1-d Tensor"),
        (lambda: split({"x": X[:1], "pair": PAIR}, 2, spec=SPEC), "At `pair`: this has 2 samples"),
        (lambda: split({"pair": (*PAIR, X)}, 2, spec=SPEC), "At `pair`.*tuple of 3"),
        (lambda: split({"pair": (X[:, 0], "ab")}, 2, spec=SPEC), r"At `pair\.1`.*str"),
        (lambda: split({"x": X, "new": {"y": X}}, 2, spec=SPEC), "At `new`"),
        (lambda: split(X, 2, spec=SPEC), "the spec has fields"),
        (lambda: split({"x": None}, 2, spec=SPEC), "holds no samples"),
        (lambda: split(X, 2, spec={"x": 0}), "expected a BatchSpec"),
        (lambda: split({"x": X}, 2, spec=SPEC, shared="x"), "a spec replaces"),
        (lambda: concat([{"x": X}, {"x": None}], spec=SPEC), "At `x`.*different types"),
        (lambda: concat([{"x": X}, {"pair": PAIR}], spec=SPEC), "different entries"),
        (lambda: concat([{"x": X}], spec=SPEC, like={"x": X}), "not both"),
        (BatchSpec, "from_loader"),
        (lambda: BatchSpec.from_collate([1], default_collate), "the order is"),
        (lambda: BatchSpec.from_collate(default_collate, []), "one or more"),
        (lambda: BatchSpec.from_collate(lambda ids: 3, [1]), "nothing in this batch"),
        (lambda: BatchSpec.from_collate(labels, [1], counts={"x": [1]}), "functions of the batch"),
        (lambda: BatchSpec.from_loader(DataLoader([X], None)), "ready-made"),
        (lambda: BatchSpec.from_loader([X]), "ready-made"),
        (lambda: BatchSpec.from_loader(DataLoader(OneShot())), "only once"),
        (lambda: BatchSpec.from_batch(X, size=3), "the size given is 3"),
        (lambda: BatchSpec.from_batch(X, dims=1), "must map patterns"),
        (lambda: BatchSpec.from_batch({"x": X}, dims={"x": 0, "*": 1}), "different values"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(TensorcastError, match=message):
        call()


def test_patterns_and_specs_over_shared_dicts_take_linear_time():
    leaf = {"x": torch.ones(4), "w": torch.ones(3)}
    batch = functools.reduce(lambda b, _: {"a": b, "b": b}, range(40), leaf)
    spec = BatchSpec.from_batch(batch, shared="w")
    assert (spec, len(repr(spec).splitlines())) == (BatchSpec.from_batch(batch, shared="w"), 201)
    for options in ({"spec": spec}, {"shared": "w"}):
        result = concat(split(batch, 2, **options), **options)
        assert result["a"] is result["b"]


def test_the_backward_pass_of_many_shards_is_nearly_linear():
    class Written(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            self.elements += result.numel()
            return result

    x = torch.ones(1024, 8, requires_grad=True)
    loss = sum(part.sum() for part in split(x, size=1))
    with Written() as written:
        loss.backward()
    assert (written.elements < 50 * x.numel(), x.grad.unique().tolist()) == (True, [1])


def test_a_container_with_two_stores():
    class Model(pydantic.BaseModel, arbitrary_types_allowed=True, extra="allow"):
        x: torch.Tensor
        _names: list = pydantic.PrivateAttr()

    def build(ids):
        batch = Model(x=labels(ids), more=rows(ids, 2))
        batch._names = [*map(str, ids)]
        return batch

    for options in ({}, {"spec": BatchSpec.from_collate(build, [0])}):
        first, second = split(build([0, 1, 2]), 2, **options)
        assert (second.x.tolist(), len(second.more), second._names) == ([2], 1, ["2"])
        assert concat([second, first], **(options or {"like": first}))._names == ["2", "0", "1"]


@pytest.mark.filterwarnings("error")
def test_filtered_items_and_fields_that_only_unequal_items_have():
    def collate(items):
        items = [item for item in items if item is not None]
        mask = labels(items) > 1 if len(set(items)) > 1 else None
        return {"x": default_collate(items), "mask": mask}

    data = {"a": None, "b": 1, "c": 2}
    spec = BatchSpec.from_loader(DataLoader(data, 2, sampler=[*data], collate_fn=collate))
    assert split(collate([1, None, 2]), 2, spec=spec)[1]["mask"].tolist() == [True]
    with pytest.raises(TensorcastError, match="by position"):
        BatchSpec.from_loader(DataLoader(data, 2))


class OnlyPublic(pickle.Unpickler):
    def find_class(self, module, name):
        assert not module.startswith("tensorcast") or name == "BatchSpec", (module, name)
        return super().find_class(module, name)


def test_a_spec_pickles_as_its_class_and_plain_data():
    leaf = {
        "x": torch.ones(4),
        "w": torch.ones(3),
        "none": None,
        "names": collections.deque("abcd"),
    }
    shared = functools.reduce(lambda b, _: {"a": b, "b": b}, range(40), leaf)
    specs = [BatchSpec.from_collate(SHAPES[name], [0, 1]) for name in ("pyg", "time_major")]
    specs += [
        BatchSpec.from_batch(shared, shared="w"),
        BatchSpec.from_collate(SHAPES["yolo_flat"], [0, 1, 2], counts={"boxes": box_counts}),
        BatchSpec.from_collate(default_collate, [[1, 2], [1, 2, 3]]),
    ]
    for spec in specs:
        assert len(data := pickle.dumps(spec)) < 3000
        assert OnlyPublic(io.BytesIO(data)).load() == spec == copy.deepcopy(spec)
    assert batch_size(shared, spec=pickle.loads(pickle.dumps(specs[2]))) == 4


def test_the_probed_items_come_from_all_over_the_dataset():
    seen = set()
    BatchSpec.from_loader(DataLoader(range(80), collate_fn=lambda x: seen.update(x) or labels(x)))
    assert sorted(seen) == [0, 11, 20, 31, 40, 51, 60, 71]
