"""Counting, splitting and collating, against what people write by hand."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from lightning.pytorch.utilities.data import extract_batch_size
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

from benchmarks.batches import collate_detection, detection_sample
from benchmarks.timing import Setup, compare
from tensorcast import BatchSpec, batch_size, collate, split


def halves(batch: Any) -> Any:
    x, y = batch
    half = (len(x) + 1) // 2
    return [(x[:half], y[:half]), (x[half:], y[half:])]


def pad_by_hand(items: list[Any]) -> Any:
    return {
        "ids": pad_sequence([item["ids"] for item in items], True, 0),
        "labels": pad_sequence([item["labels"] for item in items], True, -100),
    }


def backward_through_shards(x: torch.Tensor) -> None:
    torch.stack([shard.sum() for shard in split(x, size=1)]).sum().backward()


def run(setup: Setup) -> Iterator[dict[str, Any]]:
    pairs = [(torch.rand(3, 32, 32), index) for index in range(64)]
    tokens = [{name: torch.arange(512) for name in ("ids", "mask", "labels")} for _ in range(32)]
    detections = [detection_sample(index) for index in range(16)]
    cases = {
        "(x, y) pair": (default_collate, pairs),
        "dict of three tensors": (default_collate, tokens),
        "detection batch": (collate_detection, detections),
    }
    for case, (collate_fn, items) in cases.items():
        batch, spec = collate_fn(items), BatchSpec.from_collate(collate_fn, items[:4])
        contenders = {
            "tensorcast": partial(batch_size, batch, spec=spec),
            "Lightning": partial(extract_batch_size, batch),
        }
        yield compare(
            f"batch_size with a spec, {case}", setup.in_turns(contenders, 41, 500), at_most=2
        )

    batch, spec = default_collate(pairs), BatchSpec.from_collate(default_collate, pairs[:4])
    contenders = {
        "tensorcast": partial(split, batch, 2, spec=spec),
        "by hand": partial(halves, batch),
    }
    yield compare("split with a spec, (x, y) pair", setup.in_turns(contenders, 41, 500), at_most=2)

    for case, items in (("64 images and labels", pairs), ("32 × 512 tokens", tokens)):
        contenders = {
            "tensorcast": partial(collate, items),
            "default_collate": partial(default_collate, items),
        }
        yield compare(f"collate, {case}", setup.in_turns(contenders, 101, 30), at_most=1)
    ragged = [{name: torch.arange(40 + 13 * i) for name in ("ids", "labels")} for i in range(32)]
    contenders = {
        "tensorcast": partial(collate, ragged, pad={"ids": 0, "labels": -100}),
        "pad_sequence": partial(pad_by_hand, ragged),
    }
    yield compare("collate, 32 padded texts", setup.in_turns(contenders, 101, 30), at_most=1)

    contenders = {
        f"{rows:,} rows": partial(
            backward_through_shards, torch.rand(rows, 256, requires_grad=True)
        )
        for rows in (2_000, 200)
    }
    case = "split(size=1) and backward, 2,000 rows against 200"
    yield compare(case, setup.in_turns(contenders, 21), "2,000 rows", at_most=12)
