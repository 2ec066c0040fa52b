"""A zoo of batches, for the tests of every operation.

A case takes a tensor factory `t`. It returns a batch and a `Spec` of explicit accessors, so that
checking a result shares no logic with the traversal.
"""

import collections
import copy
import dataclasses
import functools
import math
import types
import typing

import numpy as np
import pytest
import torch

CASES = {}
REFUSED = {"self_reference": "contains itself", "deep_5000": "more than 100 levels"}


class Marked(torch.Tensor):
    pass


def plain(*shape, dtype=torch.float32):
    shape = shape or (4, 3)
    return torch.arange(math.prod(shape)).reshape(shape).to(dtype)


def marked(*shape, dtype=torch.float32):
    return torch._C.TensorBase.as_subclass(plain(*shape, dtype=dtype), Marked)


def nothing(batch):
    return []


@dataclasses.dataclass
class Spec:
    tensors: typing.Callable = nothing  # what an operation converts
    boxes: typing.Callable = lambda b: [b]  # must keep their exact type
    values: typing.Callable = nothing  # must stay equal, and of the same type
    twins: typing.Callable = nothing  # pairs that must still be one object

    def snapshot(self, batch):
        """All that an operation must leave as it is, in its input and its result."""
        return (
            [type(box) for box in self.boxes(batch)],
            [(type(value), copy.deepcopy(value)) for value in self.values(batch)],
            [a is b for a, b in self.twins(batch)],
            [(x.size(0) if x.is_nested else x.shape, x.layout) for x in self.tensors(batch)],
        )

    def forms(self, batch):
        return [(type(x), x.device.type, x.dtype) for x in self.tensors(batch)]

    def data(self, batch):
        return [x.tolist() for x in self.tensors(batch) if x.layout == torch.strided]


def case(build):
    CASES[build.__name__] = build
    return build


def xy_keys(more=nothing):
    return Spec(lambda b: [b["x"], b["y"]], values=lambda b: [list(b), b["id"], *more(b)])


def xy_items(more=nothing):
    return Spec(lambda b: [b[0], b[1]], values=lambda b: [len(b), b[2], *more(b)])


def xy_attrs(more=nothing):
    return Spec(lambda b: [b.x, b.y], values=lambda b: [b.id, *more(b)])


def fields(t):
    return {"x": t(), "y": t(4, dtype=torch.int64), "id": "b7"}


# ---------------------------------------------------------------- everyday containers

Pair = collections.namedtuple("Pair", "x y id")


@case
def plain_tuple(t):
    return tuple(fields(t).values()), xy_items()


@case
def plain_list(t):
    return list(fields(t).values()), xy_items()


@case
def plain_dict(t):
    return fields(t), xy_keys()


@case
def nested_mix(t):
    batch = {"z": [(t(), {"m": t(2)}), []], "a": (t(5), {}, ())}
    return batch, Spec(
        lambda b: [b["z"][0][0], b["z"][0][1]["m"], b["a"][0]],
        lambda b: [b, b["z"], b["z"][0], b["z"][0][1], b["a"]],
        lambda b: [list(b), b["z"][1], b["a"][1], b["a"][2]],
    )


@case
def ordered_dict(t):
    return collections.OrderedDict(fields(t)), xy_keys()


@case
def named_tuple(t):
    return Pair(**fields(t)), xy_attrs()


@case
def return_types(t):
    return t().max(dim=1), Spec(lambda b: [b.values, b.indices])


# ---------------------------------------------------------------- other containers


class SplitDict(dict):
    def __init__(self, split, **items):
        super().__init__(items)
        self.split = split


class Samples(list):
    pass


@case
def default_dict(t):
    return collections.defaultdict(list, fields(t)), xy_keys(lambda b: [b.default_factory])


@case
def dict_custom_init(t):
    return SplitDict("train", **fields(t)), xy_keys(lambda b: [b.split])


@case
def list_subclass(t):
    return Samples(fields(t).values()), xy_items()


@case
def user_dict(t):
    return collections.UserDict(fields(t)), xy_keys()


@case
def mapping_proxy(t):
    return types.MappingProxyType(fields(t)), xy_keys()


@case
def deque_maxlen(t):
    return collections.deque(fields(t).values(), maxlen=8), xy_items(lambda b: [b.maxlen])


@case
def sets(t):
    batch = [{t(1), t(2)}, frozenset({t(3)})]
    return batch, Spec(lambda b: [*sorted(b[0], key=len), *b[1]], lambda b: [b, b[0], b[1]])


# ---------------------------------------------------------------- records


@dataclasses.dataclass
class Record:
    x: torch.Tensor
    y: torch.Tensor
    id: str


def record(t, **options):
    return dataclasses.make_dataclass("Record", ["x", "y", "id"], **options)(**fields(t))


@case
def dc_plain(t):
    return Record(**fields(t)), xy_attrs()


@case
def dc_frozen(t):
    return record(t, frozen=True), xy_attrs()


@case
def dc_kw_only(t):
    return record(t, kw_only=True), xy_attrs()


@case
def dc_init_false(t):
    @dataclasses.dataclass
    class Masked(Record):
        mask: torch.Tensor = dataclasses.field(init=False)

        def __post_init__(self):
            self.mask = self.y > 0

    return Masked(**fields(t)), Spec(lambda b: [b.x, b.y, b.mask], values=lambda b: [b.id])


@case
def dc_validates(t):
    @dataclasses.dataclass
    class Checked(Record):
        def __post_init__(self):
            if len(self.x) != len(self.y) or self.x.device != self.y.device:
                raise ValueError("x and y disagree")

    return Checked(**fields(t)), xy_attrs()


@case
def attrs_slots(t):
    import attrs

    return attrs.make_class("Slotted", ["x", "y", "id"], slots=True)(**fields(t)), xy_attrs()


@case
def pydantic_model(t):
    import pydantic

    class Model(pydantic.BaseModel, arbitrary_types_allowed=True):
        x: torch.Tensor
        y: torch.Tensor
        id: str

    return Model(**fields(t)), xy_attrs(lambda b: [sorted(b.model_fields_set)])


@case
def simple_namespace(t):
    return types.SimpleNamespace(**fields(t)), xy_attrs()


# ---------------------------------------------------------------- user objects


class Holder:
    def __init__(self, x, y, id):
        self.x, self.y, self.id = x, y, id


class MovesInPlace(Holder):
    def to(self, device, non_blocking=False):
        self.x, self.y = self.x.to(device), self.y.to(device)


@case
def plain_object(t):
    return Holder(**fields(t)), xy_attrs()


@case
def to_returns_none(t):
    return MovesInPlace(**fields(t)), xy_attrs()


# ---------------------------------------------------------------- library types


@case
def packed_sequence(t):
    packed = torch.nn.utils.rnn.pack_sequence([t(2, 3), t(4, 3)], enforce_sorted=False)
    return packed, Spec(
        lambda b: [b.data, b.sorted_indices, b.unsorted_indices],
        values=lambda b: [b.batch_sizes.device.type, b.batch_sizes.tolist()],  # stays on the CPU
    )


@functools.cache
def tokenizer():
    pytest.importorskip("transformers")
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained("distilbert/distilbert-base-uncased")


@case
def hf_batch_encoding(t):
    batch = tokenizer()(["tokenizers split words", "hi"], padding=True, return_tensors="pt")
    return batch, Spec(
        lambda b: [b["input_ids"], b["attention_mask"]],
        values=lambda b: [list(b), b.word_ids(0), b.word_ids(1)],
    )


@case
def hf_model_output(t):
    pytest.importorskip("transformers")
    from transformers.modeling_outputs import BaseModelOutput

    batch = BaseModelOutput(last_hidden_state=t(), hidden_states=(t(2), t(5)))
    return batch, Spec(
        lambda b: [
            b["last_hidden_state"],
            b.last_hidden_state,
            *b["hidden_states"],
            *b.hidden_states,
        ],
        lambda b: [b, b["hidden_states"]],
        lambda b: [list(b), b.attentions],
    )


@case
def tensor_dict(t):
    pytest.importorskip("tensordict")
    from tensordict import TensorDict

    batch = TensorDict({"x": t(), "next": {"r": t(4, 1)}}, batch_size=[4])
    return batch, Spec(
        lambda b: [b["x"], b["next"]["r"]],
        lambda b: [b, b["next"]],
        lambda b: [tuple(b.batch_size), tuple(b["next"].batch_size)],
    )


def graph(t):
    pytest.importorskip("torch_geometric")
    from torch_geometric.data import Data

    return Data(x=t(), edge_index=torch.tensor([[0, 1], [1, 2]]), label="g")


@case
def pyg_data(t):
    return graph(t), Spec(lambda b: [b.x, b.edge_index], values=lambda b: [b.label, b.num_nodes])


@case
def pyg_batch(t):
    pytest.importorskip("torch_geometric")
    from torch_geometric.data import Batch

    return Batch.from_data_list([graph(t), graph(t)]), Spec(
        lambda b: [b.x, b.edge_index, b.batch, b.ptr],
        # to_data_list() needs the private slice tables to stay readable
        values=lambda b: [b.label, b.num_graphs, [g.num_nodes for g in b.to_data_list()]],
    )


@case
def tv_detection(t):
    pytest.importorskip("torchvision")
    from torchvision import tv_tensors as tv

    sizes = [(2, (8, 9)), (3, (6, 5))]
    images = [tv.Image(t(3, *hw)) for _, hw in sizes]
    targets = [
        {
            "boxes": tv.BoundingBoxes(t(n, 4), format="XYWH", canvas_size=hw),
            "masks": tv.Mask(t(n, *hw, dtype=torch.uint8)),
            "image_id": n,
        }
        for n, hw in sizes
    ]
    return (images, targets), Spec(
        lambda b: [*b[0], *(d[k] for d in b[1] for k in ("boxes", "masks"))],
        lambda b: [b, b[0], b[1], *b[1]],
        lambda b: [(d["boxes"].format, d["boxes"].canvas_size, d["image_id"]) for d in b[1]],
    )


@case
def fastai_tensor_image(t):
    pytest.importorskip("fastai")
    from fastai.torch_core import TensorCategory, TensorImage

    batch = (TensorImage(t(2, 3, 4, 4), img_size=(4, 4)), TensorCategory(t(2)))
    return batch, Spec(lambda b: [b[0], b[1]], values=lambda b: [b[0].img_size])


@case
def fastcore_l(t):
    pytest.importorskip("fastcore")
    from fastcore.foundation import L

    return L(list(fields(t).values())), xy_items()


# ---------------------------------------------------------------- odd tensors, other leaves


def beside(t, extra, values):
    return {"x": t(), "v": extra}, Spec(lambda b: [b["x"]], values=lambda b: values(b["v"]))


@case
def sparse_coo_csr(t):
    batch = [torch.eye(3).to_sparse(), torch.eye(3).to_sparse_csr()]
    return batch, Spec(lambda b: [b[0], b[1]])


@case
def jagged_nested(t):
    jagged = torch.nested.nested_tensor([t(2, 3), t(5, 3)], layout=torch.jagged)
    return [jagged], Spec(lambda b: [b[0], b[0].values(), b[0].offsets()])


@case
def numpy_array(t):
    return beside(t, np.arange(3), lambda v: [type(v), v.dtype, v.tolist()])


@case
def str_bytes_none(t):
    return beside(t, ["a.png", b"\x00\xff", None, 3, 2.5, True], list)


@case
def range_value(t):
    return beside(t, range(4), lambda v: [v])


@case
def class_value(t):
    return beside(t, [Record, torch.nn.ReLU], list)  # a dataclass type; a type that has .to


# ---------------------------------------------------------------- graph shapes


@case
def same_tensor_twice(t):
    ids = t(2, 5, dtype=torch.int64)
    return {"input_ids": ids, "labels": ids}, Spec(
        lambda b: [b["input_ids"], b["labels"]], twins=lambda b: [(b["input_ids"], b["labels"])]
    )


@case
def self_reference(t):
    batch = [t()]
    batch.append(batch)
    return batch, Spec(lambda b: [b[0]], twins=lambda b: [(b, b[1])])


def spine(node, depth):
    nodes = [node]
    for _ in range(depth):
        nodes.append(nodes[-1][0])
    return nodes


@case
def deep_5000(t):
    batch = t()
    for _ in range(5000):
        batch = [batch]
    return batch, Spec(lambda b: spine(b, 5000)[-1:], lambda b: spine(b, 4999))


@case
def dag_40(t):
    batch = t()
    for _ in range(40):
        batch = [batch, batch]
    return batch, Spec(
        lambda b: spine(b, 40)[-1:],
        lambda b: spine(b, 39),
        twins=lambda b: [(n[0], n[1]) for n in spine(b, 39)],
    )
