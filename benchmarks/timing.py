"""Time contenders in turns, so that drift in the machine's speed reaches all of them alike."""

import dataclasses
import gc
import json
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch

Contenders = dict[str, Callable[[], Any]]
CONTROL = "control"  # The baseline, timed a second time


@dataclasses.dataclass
class Setup:
    device: torch.device
    tiny: bool = False  # Only check that the benchmark runs

    def pick(self, full: Any, tiny: Any) -> Any:
        return tiny if self.tiny else full

    def wait(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)

    def in_turns(
        self, contenders: Contenders, rounds: int, calls: int = 1
    ) -> dict[str, list[float]]:
        """Seconds per call for each contender, once a round and in a shuffled order."""
        rounds, calls = self.pick((rounds, calls), (2, 1))
        times: dict[str, list[float]] = {name: [] for name in contenders}
        order, shuffler = list(contenders), random.Random(0)
        for _ in range(rounds + 1):
            shuffler.shuffle(order)
            for name in order:
                run = contenders[name]
                self.wait()
                gc.disable()  # As timeit does
                start = time.perf_counter()
                for _ in range(calls):
                    run()
                self.wait()
                times[name].append((time.perf_counter() - start) / calls)
                gc.enable()
        return {name: seconds[1:] for name, seconds in times.items()}  # The first round warms up


def compare(
    case: str,
    times: dict[str, list[float]],
    subject: str = "tensorcast",
    against: str | None = None,  # By default, the fastest of the others
    at_most: float | None = None,
    **notes: Any,
) -> dict[str, Any]:
    """One result: median times, and the median over rounds of each one's time to the peer's."""
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    against = against or min(medians.keys() - {subject}, key=medians.__getitem__)

    def ratios(name: str) -> list[float]:
        return [a / b for a, b in zip(times[name], times[against], strict=True)]

    low, ratio, high = statistics.quantiles(ratios(subject), n=4, method="inclusive")
    control = statistics.median(ratios(CONTROL)) if CONTROL in times else None
    noise = abs(control - 1) if control and at_most == 1.02 else 0
    return {
        "case": case,
        "seconds": medians,
        "subject": subject,
        "against": against,
        "ratio": ratio,
        "ratios": {name: statistics.median(ratios(name)) for name in times},
        "quartiles": [low, high],
        "control": control,
        "at_most": at_most,
        "met": None if at_most is None else ratio <= at_most + noise,
        "notes": notes,
    }


def drain(loader: Iterable[Any], consume: Callable[[Any], Any] = id) -> None:
    for batch in loader:
        consume(batch)


def per_batch(times: dict[str, list[float]], batches: int) -> dict[str, list[float]]:
    return {name: [each / batches for each in seconds] for name, seconds in times.items()}


def in_processes(module: str, ranks: int, setup: Setup) -> Any:
    """Run `module` as a script on gloo ranks, and read the JSON on its last line."""
    launch = f"-m torch.distributed.run --nproc-per-node={ranks} --rdzv-backend=c10d "
    launch += "--rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
    command = [sys.executable, *launch.split(), "-m", module, *setup.pick([], ["--tiny"])]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return json.loads(output.splitlines()[-1])
