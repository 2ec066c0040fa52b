"""Batch shapes with a known truth. Each is a collate function over sample ids."""

import collections
import dataclasses
import math

import numpy as np
import torch
from tensordict import TensorDict
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence
from torch.utils.data import default_collate
from torch_geometric.data import Batch, Data

Transition = collections.namedtuple("Transition", "obs act rew")
Pair = dataclasses.make_dataclass("Pair", ["x", "y"])


def one(i, *shape, k=0, dtype=torch.float32):
    """Field k of sample i."""
    return (torch.arange(math.prod(shape)).reshape(shape) + 1000 * i + 100000 * k).to(dtype)


def rows(ids, *shape, **options):
    return torch.stack([one(i, *shape, **options) for i in ids])


def labels(ids):
    return torch.tensor(list(ids))


def encoding(i, k=0):
    return {"input_ids": one(i, 11, k=k).long(), "attention_mask": one(i, 11, k=k + 50).long()}


def encodings(ids, k=0):
    return default_collate([encoding(i, k) for i in ids])


def target(i, boxes=None):
    boxes = boxes or 1 + i % 3
    return {"boxes": one(i, boxes, 4), "labels": one(i, boxes).long()}


def graphs(ids, k=0):
    edges = torch.tensor([[0, 1], [1, 0]])
    return Batch.from_data_list(
        [Data(one(i, 2 + i % 3, 4, k=k), edges, y=labels([i])) for i in ids]
    )


def collated(sample):
    return lambda ids: default_collate([sample(i) for i in ids])


SHAPES = {
    "xy": collated(lambda i: (one(i, 3, 5, 5), i)),
    "xy_path": collated(lambda i: (one(i, 3, 5, 5), i, f"p{i}")),
    "dict": collated(lambda i: {"x": one(i, 12), "y": i, "id": f"p{i}"}),
    "namedtuple": collated(lambda i: Transition(one(i, 12), i, float(i))),
    "dataclass": lambda ids: Pair(rows(ids, 12), [f"s{i}" for i in ids]),
    "numpy": lambda ids: {"x": rows(ids, 12).numpy(), "y": np.array(ids)},
    "img_mask": collated(lambda i: (one(i, 3, 5, 5), one(i, 1, 5, 5, k=1))),
    "seq_xy_3d": collated(lambda i: (one(i, 12, 7), one(i, 10, 7, k=1))),
    "siamese_flat": collated(lambda i: (one(i, 3, 5, 5), one(i, 3, 5, 5, k=1), i)),
    "simclr_views": collated(lambda i: ([one(i, 3, 5, 5), one(i, 3, 5, 5, k=1)], i)),
    "triplet": collated(lambda i: ((one(i, 12), one(i, 12, k=1), one(i, 12, k=2)), i)),
    "siamese_tok_root": collated(lambda i: (encoding(i), encoding(i, 1))),
    "siamese_tok_flat": collated(lambda i: (encoding(i), encoding(i, 1), i)),
    "siamese_tok_list": lambda ids: ([encodings(ids), encodings(ids, 1)], labels(ids)),
    "triplet_tok_list": lambda ids: {
        "features": [encodings(ids, k) for k in range(3)],
        "label": labels(ids),
    },
    "det_torchvision": lambda ids: tuple(
        zip(*[(one(i, 3, 5 + i, 5), target(i)) for i in ids], strict=True)
    ),
    "det_lists": lambda ids: ([one(i, 3, 5 + i, 5) for i in ids], [target(i) for i in ids]),
    "det_stacked": lambda ids: (rows(ids, 3, 5, 5), [target(i) for i in ids]),
    "det_2boxes": lambda ids: ([one(i, 3, 5, 5) for i in ids], [target(i, 2) for i in ids]),
    "det_boxlists": lambda ids: {
        "img": rows(ids, 3, 5, 5),
        "boxes": [one(i, 1 + i % 3, 4) for i in ids],
    },
    "detectron2": lambda ids: [
        {"image": one(i, 3, 5 + i, 5), "height": 5 + i, "file": f"f{i}"} for i in ids
    ],
    "images_only": lambda ids: [one(i, 3, 5 + i, 5) for i in ids],
    "images_gray": lambda ids: [one(i, 1, 5, 5) for i in ids],
    "images_masks_lists": lambda ids: (
        [one(i, 3, 5 + i, 5) for i in ids],
        [one(i, 1, 5 + i, 5) for i in ids],
    ),
    "yolo_flat": lambda ids: {
        "img": rows(ids, 3, 5, 5),
        "boxes": torch.cat([one(i, [2, 0, 1][i % 3], 5) for i in ids]),
    },
    "audio_list_mono": lambda ids: [one(i, 1, 20 + i) for i in ids],
    "audio_list_1d": lambda ids: [one(i, 20 + i) for i in ids],
    "mel_list": lambda ids: [one(i, 80, 20 + i) for i in ids],
    "mel_list_labels": lambda ids: ([one(i, 80, 20 + i) for i in ids], labels(ids)),
    "video_frames": collated(
        lambda i: {"frames": [one(i, 3, 5, 5, k=k) for k in range(4)], "y": i}
    ),
    "points_list": lambda ids: {"pts": [one(i, 20 + i, 3) for i in ids], "y": labels(ids)},
    "seq2seq": lambda ids: {
        **encodings(ids),
        "labels": rows(ids, 13, dtype=torch.int64),
        "src": [f"s{i}" for i in ids],
    },
    "token_lists": lambda ids: {"ids": [list(range(i, 2 * i + 12)) for i in ids], "y": labels(ids)},
    "token_lists_padded": lambda ids: {
        "input_ids": [[i] * 12 for i in ids],
        "attention_mask": [[1] * 12 for i in ids],
    },
    "refs2": lambda ids: {"x": rows(ids, 12), "refs": [[f"a{i}", f"b{i}"] for i in ids]},
    "packed": lambda ids: (
        pack_sequence([one(i, 2 + i % 4, 3) for i in ids], enforce_sorted=False),
        labels(ids),
    ),
    "with_pos_table": lambda ids: {**encodings(ids), "position_ids": torch.arange(11)[None]},
    "dc_hw": collated(lambda i: {"x": one(i, 12), "size": (10 + i, 20 + i)}),
    "dc_captions5": collated(lambda i: (one(i, 3, 5, 5), [f"c{i}.{k}" for k in range(5)])),
    "dc_captions5_meta": collated(
        lambda i: {"x": one(i, 12), "caps": [f"c{i}.{k}" for k in range(5)], "meta": {"id": i}}
    ),
    "dc_textpair": collated(lambda i: (f"q{i}", f"a{i}")),
    "views_beside_metas": lambda ids: {
        "views": [rows(ids, 3, 5, 5, k=k) for k in range(2)],
        "metas": [{"file": f"f{i}"} for i in ids],
    },
    "fpn_beside_targets": lambda ids: {
        "feats": [rows(ids, 12, 16 >> k, 16 >> k, k=k) for k in range(4)],
        "targets": [target(i) for i in ids],
    },
    "rl_tuple": collated(lambda i: (one(i, 12), i, float(i), one(i, 12, k=1), i % 2 == 0)),
    "rl_transitions": lambda ids: [Transition(one(i, 12), i, float(i)) for i in ids],
    "rl_multiagent": lambda ids: {
        "obs": [rows(ids, 12, k=k) for k in range(3)],
        "done": labels(ids),
    },
    "uncollated_pairs": lambda ids: [(one(i, 3, 5, 5), i) for i in ids],
    "multitask": lambda ids: {
        "x": rows(ids, 12),
        "y": {"cls": labels(ids), "seg": rows(ids, 5, 5), "depth": None},
        "task": "a",
    },
    "layers_tuple": lambda ids: {
        "logits": rows(ids, 12),
        "hidden": tuple(rows(ids, 11, 12, k=k) for k in range(4)),
    },
    "fpn_root_list": lambda ids: [rows(ids, 12, 16 >> k, 16 >> k, k=k) for k in range(4)],
    "kv_cache": lambda ids: {
        "logits": rows(ids, 12),
        "past": tuple((rows(ids, 2, 5, k=k), rows(ids, 2, 5, k=k + 9)) for k in range(3)),
    },
    "stages_root_dicts": lambda ids: [{"logits": rows(ids, 12, k=k)} for k in range(3)],
    "time_major": lambda ids: (rows(ids, 6, 7).transpose(0, 1), labels(ids)),
    "pyg": graphs,
    "pyg_pair_list": lambda ids: {"g": [graphs(ids), graphs(ids, 1)], "y": labels(ids)},
    "tensordict": lambda ids: TensorDict(
        {"obs": rows(ids, 5, 12), "next": {"r": rows(ids, 5)}}, [len(ids), 5]
    ),
}


def content(x):
    if isinstance(x, torch.Tensor | np.ndarray):
        return tuple(x.shape), str(x.dtype), x.flatten().tolist()
    if isinstance(x, PackedSequence):
        return content(unpack_sequence(x))
    if isinstance(x, Batch):
        return [content(graph.to_dict()) for graph in x.to_data_list()]
    if isinstance(x, TensorDict):
        return content(x.to_dict())
    if dataclasses.is_dataclass(x):
        return content(vars(x))
    if isinstance(x, dict):
        return {key: content(value) for key, value in x.items()}
    return [content(value) for value in x] if isinstance(x, list | tuple) else x
