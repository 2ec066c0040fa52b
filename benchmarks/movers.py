"""The cost of the traversal. Moves go to `meta`, so that no copying hides it."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import optree
import torch
from accelerate.utils import send_to_device
from fastai.learner import _cast_tensor
from fastai.torch_core import TensorCategory, TensorImage
from lightning.fabric.utilities import move_data_to_device

from benchmarks.batches import detection_batch
from benchmarks.timing import Setup, compare
from tensorcast import to_device, to_plain

META = torch.device("meta")


def with_optree(batch: Any, device: torch.device) -> Any:
    return optree.tree_map(lambda x: x.to(device) if isinstance(x, torch.Tensor) else x, batch)


MOVERS = {
    "tensorcast": to_device,
    "Lightning": move_data_to_device,
    "accelerate": send_to_device,
    "optree": with_optree,
}


def run(setup: Setup) -> Iterator[dict[str, Any]]:
    x, y = torch.rand(8, 3, 32, 32), torch.arange(8)
    cases = {
        "(x, y) pair": ((x, y), 1, 1000),
        "dict of three tensors": ({"ids": x, "mask": x.clone(), "labels": y}, 1, 1000),
        "detection batch": (detection_batch(), 1, 50),
        "256 path strings": ({"x": x, "y": y, "paths": [f"{i}.png" for i in range(256)]}, 0.25, 50),
    }
    for case, (batch, limit, calls) in cases.items():
        contenders = {name: partial(move, batch, META) for name, move in MOVERS.items()}
        yield compare(f"to_device, {case}", setup.in_turns(contenders, 41, calls), at_most=limit)

    pair = TensorImage(x), TensorCategory(y)
    contenders = {"tensorcast": partial(to_plain, pair), "fastai": partial(_cast_tensor, pair)}
    yield compare("to_plain, two fastai tensors", setup.in_turns(contenders, 41, 500), at_most=0.5)

    def leaves(count: int) -> Any:
        batch = [{name: torch.zeros(1) for name in "abcd"} for _ in range(count // 4)]
        return partial(to_device, batch, META)

    for count in setup.pick((1_000, 10_000, 100_000), (100,)):
        many, few = f"{count:,} leaves", f"{count // 10:,} leaves"
        contenders = {many: leaves(count), few: leaves(count // 10)}
        times = setup.in_turns(contenders, 21, max(1, 20_000 // count))
        yield compare(f"to_device, {many} against {few}", times, many, at_most=12)
