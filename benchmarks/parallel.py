"""Splitting and joining, and the DDP step. As a script, this is one rank of the latter."""

import json
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import distributed, nn
from torchvision import models

from benchmarks.steps import step
from benchmarks.timing import CONTROL, Setup, compare, in_processes
from tensorcast import DistributedDataParallel, concat, split


def with_torch(batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    parts = nn.parallel.scatter(batch, [-1, -1])
    return {key: torch.cat([part[key] for part in parts]) for key in batch}


def run(setup: Setup) -> Iterator[dict[str, Any]]:
    for side, calls in ((32, 100), (224, 2)):
        batch = {"x": torch.rand(64, 3, side, side), "y": torch.arange(64)}
        contenders = {
            "tensorcast": lambda batch=batch: concat(split(batch, 2)),
            "torch": partial(with_torch, batch),
            CONTROL: partial(with_torch, batch),
        }
        times = setup.in_turns(contenders, 41, calls)
        yield compare(f"split and concat, {side} px", times, against="torch", at_most=1)

    times = in_processes(__name__, 2, setup)
    yield compare("DDP step, ResNet-18, two gloo ranks", times, against="torch", at_most=1.02)


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    stock, x = nn.parallel.DistributedDataParallel, torch.rand(8, 3, 64, 64)
    wrappers = {"tensorcast": DistributedDataParallel, "torch": stock, CONTROL: stock}
    contenders = {
        name: partial(step, wrap(models.resnet18()), x) for name, wrap in wrappers.items()
    }
    times = Setup(torch.device("cpu"), "--tiny" in sys.argv).in_turns(contenders, 61)
    if distributed.get_rank() == 0:
        print(json.dumps(times))
    distributed.destroy_process_group()
