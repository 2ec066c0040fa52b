"""An epoch's padded outputs, collected. As a script, this is one process of a measurement."""

import json
import re
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import distributed
from torch.utils.data import DataLoader, DistributedSampler
from transformers.trainer_pt_utils import EvalLoopContainer

from benchmarks.timing import Setup, compare, in_processes
from tensorcast import Collector, describe

BATCH = 8


def outputs(count: int, rank: int = 0) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Token classification: logits for nine classes, and labels, for 16 to 128 tokens."""
    for index in range(count):
        length = 16 + (index * 37 + rank * 11) % 113
        yield torch.ones(BATCH, length, 9), torch.ones(BATCH, length, dtype=torch.int64)


def with_collector(batches: Any, loader: Any = None) -> Any:
    collector = Collector(loader, pad=-100)
    for output in batches:
        collector.add(output)
    return collector.result()


def with_transformers(batches: Any) -> Any:
    container = EvalLoopContainer()
    for output in batches:
        container.add(output)
    return container.get_arrays()


def with_accelerate(batches: Any, accelerator: Accelerator) -> Any:
    """accelerate gathers each batch. Padding and joining the batches is then the user's work."""
    parts = [
        accelerator.gather_for_metrics(accelerator.pad_across_processes(output, 1, -100))
        for output in batches
    ]
    longest, pad = max(labels.shape[1] for _, labels in parts), torch.nn.functional.pad
    return (
        torch.cat([pad(x, (0, 0, 0, longest - x.shape[1]), value=-100) for x, _ in parts]),
        torch.cat([pad(y, (0, longest - y.shape[1]), value=-100) for _, y in parts]),
    )


def sharded(count: int, shuffle: bool) -> DataLoader:
    """A loader with `count` batches for each rank."""
    ranks, rank = (2, distributed.get_rank()) if distributed.is_initialized() else (1, 0)
    data = range(count * BATCH * ranks)
    return DataLoader(data, BATCH, sampler=DistributedSampler(data, ranks, rank, shuffle))


def resident(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def peak_memory(count: int) -> float:
    """How far the process grows while it collects a shuffled epoch, over the result's bytes."""
    with_collector(outputs(20), sharded(20, True))
    Path("/proc/self/clear_refs").write_text("5")  # Linux then forgets the earlier peak
    before = resident("VmRSS")
    longest = (torch.ones(BATCH, 128, 9), torch.ones(BATCH, 128, dtype=torch.int64))
    result = with_collector([longest] * count, sharded(count, True))
    return (resident("VmHWM") - before) / describe(result).nbytes


def run(setup: Setup) -> Iterator[dict[str, Any]]:
    count = setup.pick(1_000, 4)
    batches = list(outputs(count))
    contenders = {
        "tensorcast": partial(with_collector, batches, DataLoader(range(count * BATCH), BATCH)),
        "accelerate": partial(with_accelerate, batches, Accelerator(cpu=True)),
        "transformers": partial(with_transformers, batches),
    }
    alone, two = (in_processes(__name__, ranks, setup) for ranks in (1, 2))
    times = setup.in_turns(contenders, 5)
    yield compare(
        "1,000 padded batches, against transformers", times, against="transformers", at_most=1
    )
    del contenders["transformers"]
    yield compare(
        "1,000 padded batches", setup.in_turns(contenders, 41), at_most=1, peak=alone["peak"]
    )
    yield compare("1,000 padded batches, two gloo ranks", two["times"], at_most=1, peak=two["peak"])
    contenders = {
        f"{size:,} batches": partial(with_collector, list(outputs(size)), sharded(size, True))
        for size in (10 * count, count)
    }
    case = "shuffled, 10,000 batches against 1,000"
    yield compare(case, setup.in_turns(contenders, 9), next(iter(contenders)), at_most=12)


if __name__ == "__main__":
    setup = Setup(torch.device("cpu"), "--tiny" in sys.argv)
    accelerator, count = Accelerator(cpu=True), setup.pick(500, 2)
    found: dict[str, Any] = {"peak": peak_memory(10 * count)}
    if accelerator.num_processes > 1:
        batches = list(outputs(count, accelerator.process_index))
        contenders = {
            "tensorcast": partial(with_collector, batches, sharded(count, False)),
            "accelerate": partial(with_accelerate, batches, accelerator),
        }
        found["times"] = setup.in_turns(contenders, 9)
    accelerator.print(json.dumps(found))
