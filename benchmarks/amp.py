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


def half_weights_by_hand(setup: Setup, dtype: torch.dtype, x: torch.Tensor) -> Callable[[], None]:
    """Apex's O2: a half-precision model with float32 batch norm, and float32 masters."""
    torch.manual_seed(0)
    model, kind = models.resnet18().to(setup.device), setup.device.type
    masters = [nn.Parameter(weight.detach().clone()) for weight in model.parameters()]
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.to(dtype)
    pairs = list(zip(model.parameters(), masters, strict=True))
    optimizer = torch.optim.SGD(masters, 1e-4, momentum=0.9)
    scaler = torch.amp.GradScaler(kind, 256, enabled=dtype is torch.float16)
    y = torch.arange(len(x), device=setup.device)

    def by_hand() -> None:
        with torch.autocast(kind, dtype):
            loss = nn.functional.cross_entropy(model(x.to(dtype)).float(), y)
        scaler.scale(loss).backward()
        for weight, master in pairs:
            master.grad, weight.grad = weight.grad.float(), None
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(masters, 1)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        for weight, master in pairs:
            weight.detach().copy_(master.detach())

    return by_hand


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
        contenders["O2 by hand"] = half_weights_by_hand(setup, dtype, x)
    times, case = setup.in_turns(contenders, rounds, calls), str(dtype).removeprefix("torch.")
    yield compare(case, times, against="reference", at_most=1.02)
    if "half weights" in times:
        del times[CONTROL]
        yield compare(f"{case}, half weights", times, "half weights", "O2 by hand", 1.02)


def waiting(setup: Setup, half_weights: bool) -> dict[str, Any]:
    """`wait=False` against the default, on a small batch, where the host sets the pace."""
    x = torch.rand(setup.pick((32, 3, 128, 128), (2, 3, 8, 8)), device=setup.device)
    contenders = {
        name: loop(setup, torch.bfloat16, x, True, half_weights=half_weights, wait=wait)
        for name, wait in {"wait=False": False, "wait=True": True, CONTROL: True}.items()
    }
    case = "bfloat16, without a wait" + ", half weights" * half_weights
    return compare(case, setup.in_turns(contenders, 15, 10), "wait=False", "wait=True")


def run(setup: Setup) -> Iterator[dict[str, Any]]:
    yield from measure(setup, torch.float32, (8, 3, 64, 64), 61, 1)
    yield from measure(setup, torch.bfloat16, (2, 3, 32, 32), 101, 1)


def run_on_accelerator(setup: Setup) -> Iterator[dict[str, Any]]:
    for dtype in (torch.float16, torch.bfloat16):
        yield from measure(setup, dtype, (128, 3, 224, 224), 15, 5)
    for half_weights in (False, True):
        yield waiting(setup, half_weights)
