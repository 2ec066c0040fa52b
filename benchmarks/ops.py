"""The time that a subclass adds to one small op. The typed tensor has metadata."""

import timeit
from collections.abc import Iterator
from typing import Any

import torch
from fastai.torch_core import TensorBase

from benchmarks.steps import Bare, Image, without_fastai
from benchmarks.timing import Setup, compare

CALLS = 1000


def run(setup: Setup) -> Iterator[dict[str, Any]]:
    x = torch.rand(8)
    tensors = {
        "plain": x,
        "tensorcast": Image(x, source="a.png"),
        "bare subclass": x.as_subclass(Bare),
        "fastai": TensorBase(x),
    }
    for op in ("v + v", "v.relu()", "v[0]", "v.shape"):
        timers = {name: timeit.Timer(op, globals={"v": v}) for name, v in tensors.items()}
        contenders = {name: lambda t=timer: t.timeit(CALLS) for name, timer in timers.items()}
        contenders["bare subclass"] = without_fastai(contenders["bare subclass"])
        times = setup.in_turns(contenders, 61)
        plain = times.pop("plain")
        added = {
            name: [(a - b) / CALLS for a, b in zip(seconds, plain, strict=True)]
            for name, seconds in times.items()
        }
        yield compare(
            f"{op}, against a bare subclass", added, against="bare subclass", at_most=1 / 2
        )
        yield compare(f"{op}, against fastai", added, against="fastai", at_most=1 / 3)
