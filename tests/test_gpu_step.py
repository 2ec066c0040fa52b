"""The optimizer step and scripted replicas on a GPU. This file needs only torch and pytest."""

import contextlib
import copy
import math
import warnings

import pytest
import torch
from torch import nn, optim

from tensorcast import AmpStepper, DataParallel, TensorcastWarning

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]


@contextlib.contextmanager
def no_waits():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def make(dtype, fused=None, several=False, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(256, 256), nn.LayerNorm(256), nn.Linear(256, 512)).cuda()
    groups = [{"params": layer.parameters()} for layer in model]
    lists = [[group] for group in groups] if several else [groups]
    return AmpStepper(model, [optim.AdamW(each, fused=fused) for each in lists], dtype, **options)


def train(stepper, factor=1.0, weight=None):
    with stepper.autocast():
        loss = stepper.model(torch.ones(4, 256, device="cuda")).float().square().mean() * factor
    return stepper.step(loss, weight)


@pytest.mark.parametrize("several", [False, True])
@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize(("dtype", "half"), [("fp32", False), ("bf16", False), ("bf16", True)])
def test_an_update_never_waits(dtype, half, fused, several):
    options = {"half_weights": half, "accumulate": 2, "clip_norm": 0.1}
    ours, waiting = (make(dtype, fused, several, wait=wait, **options) for wait in (False, True))
    weight = torch.tensor(4, device="cuda")
    with no_waits():
        results = [train(ours, weight=weight) for _ in range(6)]
    expected = [train(waiting, weight=weight) for _ in range(6)]
    assert [each.stepped for each in results] == [False, True] * 3
    assert results[-1].grad_norm == pytest.approx(expected[-1].grad_norm, rel=1e-3)
    torch.testing.assert_close(ours.full_state_dict(), waiting.full_state_dict())


@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize(("dtype", "half"), [("fp32", False), ("bf16", False), ("bf16", True)])
def test_by_default_a_bad_update_is_skipped_entirely(dtype, half, fused):
    ours, clean = (make(dtype, fused, half_weights=half) for _ in range(2))
    results = [train(ours, factor) for factor in (1.0, math.nan, 1.0)]
    train(clean), train(clean)
    assert [each.stepped for each in results] == [True, False, True]
    torch.testing.assert_close(ours.full_state_dict(), clean.full_state_dict())


def test_an_update_copies_no_state():
    stepper, peaks = make("fp32", fused=True, several=True), []
    train(stepper)
    stepper.optimizer[0].register_step_post_hook(
        lambda *_: peaks.append(torch.cuda.memory_allocated())
    )
    before = torch.cuda.memory_allocated()
    train(stepper)
    gradients = sum(p.nbytes for p in stepper.model.parameters())
    assert peaks[0] - before < gradients + stepper.model[0].weight.nbytes


def test_a_fused_optimizer_skips_without_a_wait():
    ours, clean = make("bf16", fused=True, wait=False), make("bf16", fused=True)
    with pytest.warns(TensorcastWarning, match="not finite"):  # noqa: PT031
        with no_waits():
            results = [train(ours, factor) for factor in (math.nan, 1.0, math.inf, 1.0)]
        ours.state_dict()
    train(clean), train(clean)
    assert [each[:2] for each in results] == [(False, True), (True, False)] * 2
    torch.testing.assert_close(ours.full_state_dict(), clean.full_state_dict())


def test_any_other_gets_zeros_and_a_later_update_warns():
    stepper = make("bf16", wait=False)
    with warnings.catch_warnings(record=True, action="always") as seen:
        for factor in (1.0, math.nan, 1.0):
            with no_waits():
                train(stepper, factor)
            torch.cuda.synchronize()
    assert sum(each.category is TensorcastWarning for each in seen) == 1
    assert all(p.isfinite().all() for p in stepper.model.parameters())


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("whole", [False, True])
def test_torchscript_on_two_gpus(whole):
    plain = nn.Sequential(nn.Sequential(nn.Linear(2, 4), nn.Tanh()), nn.Linear(4, 1)).to("cuda:0")
    model = copy.deepcopy(plain)
    model[0] = torch.jit.script(model[0])
    model = torch.jit.script(model) if whole else model
    for x in torch.rand(6, 2, device="cuda:0").split(5):
        output, expected = DataParallel(model, [0, 1])(x), plain(x)
        torch.testing.assert_close(output, expected)
        (output.sum() + expected.sum()).backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, plain)))
