"""AmpStepper against the loop that torch's documentation gives, on ResNet-18."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torchvision import models

from benchmarks.timing import CONTROL, Setup, compare
from tensorcast import AmpStepper


def loop(
    setup: Setup, dtype: torch.dtype, x: torch.Tensor, ours: bool, **options: Any
) -> Callable[[], None]:
    torch.manual_seed(0)
    model = models.resnet18().to(setup.device)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9)
    y, kind = torch.arange(len(x), device=setup.device), setup.device.type
    if ours:
        stepper = AmpStepper(model, optimizer, dtype, clip_norm=1, init_scale=256, **options)
    else:
        scaler = torch.amp.GradScaler(kind, 256, enabled=dtype is torch.float16)

    def with_stepper() -> None:
        with stepper.autocast():
            loss = nn.functional.cross_entropy(model(x), y)
        stepper.step(loss)

    def by_hand() -> None:
        mixed = dtype is not torch.float32
        with torch.autocast(kind, dtype if mixed else None, enabled=mixed):
            loss = nn.functional.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return with_stepper if ours else by_hand


def measure(
    setup: Setup, dtype: torch.dtype, shape: tuple[int, ...], rounds: int, calls: int
) -> Iterator[dict[str, Any]]:
    x = torch.rand(setup.pick(shape, (2, 3, 8, 8)), device=setup.device)
    contenders = {
        name: loop(setup, dtype, x, name == "tensorcast")
        for name in ("tensorcast", "reference", CONTROL)
    }
    if dtype is not torch.float32:
        contenders["half weights"] = loop(setup, dtype, x, True, half_weights=True)
    times, case = setup.in_turns(contenders, rounds, calls), str(dtype).removeprefix("torch.")
    yield compare(case, times, against="reference", at_most=1.02)
    if "half weights" in times:
        yield compare(f"{case}, half weights", times, "half weights", "reference")


def run(setup: Setup) -> Iterator[dict[str, Any]]:
    yield from measure(setup, torch.float32, (8, 3, 64, 64), 61, 1)
    yield from measure(setup, torch.bfloat16, (2, 3, 32, 32), 21, 1)


def run_on_accelerator(setup: Setup) -> Iterator[dict[str, Any]]:
    for dtype in (torch.float16, torch.bfloat16):
        yield from measure(setup, dtype, (128, 3, 224, 224), 15, 5)
