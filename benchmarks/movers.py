"""The cost of the traversal. Moves go to `meta`, so that no copying hides it."""

from collections import namedtuple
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
from tensorcast import Transfer, to_device, to_plain

META = torch.device("meta")
Batch = namedtuple("Batch", "x y mask")


def with_optree(batch: Any, device: torch.device) -> Any:
    return optree.tree_map(lambda x: x.to(device) if isinstance(x, torch.Tensor) else x, batch)


PEERS = {"Lightning": move_data_to_device, "accelerate": send_to_device, "optree": with_optree}


def run(setup: Setup) -> Iterator[dict[str, Any]]:
    x, y = torch.rand(8, 3, 32, 32), torch.arange(8)
    fields, paths = {"ids": x, "mask": x.clone(), "labels": y}, [f"{i}.png" for i in range(256)]
    cases = {  # The batch, the targets for `Transfer` and `to_device`, and the calls in a round
        "(x, y) pair": ((x, y), 1, 1, 1000),
        "dict of three tensors": (fields, 1, 1, 1000),
        "detection batch": (detection_batch(), 1, 1, 50),
        "namedtuple": (Batch(x, y, x.clone()), 1, None, 1000),
        "256 path strings": ({"x": x, "y": y, "paths": paths}, None, 0.25, 50),
    }
    for case, (batch, *limits, calls) in cases.items():
        ours = {"Transfer": partial(Transfer(META), batch)}
        ours["to_device"] = partial(to_device, batch, META)
        peers = {name: partial(move, batch, META) for name, move in PEERS.items()}
        times = setup.in_turns(ours | peers, 41, calls)
        for name, limit in zip(ours, limits, strict=True):
            shown = {each: times[each] for each in (name, *peers)}
            yield compare(f"{name}, {case}", shown, name, at_most=limit)

    for case, batch, calls in (("dict", fields, 1000), ("detection batch", detection_batch(), 50)):
        contenders = {
            "Transfer": partial(Transfer(META, keep_device="labels"), batch),
            "accelerate": partial(send_to_device, batch, META, skip_keys=["labels"]),
        }
        times = setup.in_turns(contenders, 41, calls)
        yield compare(f"Transfer with keep_device, {case}", times, "Transfer", at_most=1)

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
