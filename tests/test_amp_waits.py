"""AmpStepper on an accelerator: no wait, no copy, and what becomes of a bad update."""

import copy
import json
import math
import pickle

import pytest
import torch
from devices import Reads, lazy
from test_amp import X, loss_of, parts, train
from test_stored import loaded
from torch import nn, optim
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from tensorcast import AmpStepper, TensorcastError, TensorcastWarning
from tensorcast.amp import StepResult

pytestmark = pytest.mark.filterwarnings("error::tensorcast.TensorcastWarning")
UNSCALED = [("fp32", False), ("bf16", False), ("bf16", True)]


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    "Take the accelerator's way through an update, with the CPU's values and fused optimizers."
    monkeypatch.setattr("tensorcast.amp.is_free_to_read", lambda tensor: False)


def make(kind=optim.AdamW, dtype="fp32", fused=None, scheduled=False, wait=False, **options):
    model = parts(nn.LayerNorm)[0]
    extra = {"momentum": 0.9} if kind is optim.SGD else {}
    optimizer = kind(model.parameters(), 0.01, fused=fused, **extra)
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5) if scheduled else None
    return AmpStepper(model, optimizer, dtype, scheduler=scheduler, wait=wait, **options)


@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("weight", [None, torch.tensor(3)])
@pytest.mark.parametrize(("dtype", "half_weights"), UNSCALED)
def test_no_wait_and_the_same_weights(as_on_a_gpu, dtype, half_weights, weight, fused):
    options = {"half_weights": half_weights, "accumulate": 2, "clip_norm": 0.5, "scheduled": True}
    ours, waiting = (make(optim.SGD, dtype, fused, wait=wait, **options) for wait in (False, True))
    with Reads() as reads:
        results = [train(ours, x, weight) for x in X]
    with Reads() as its_reads:
        expected = [train(waiting, x, weight) for x in X]
    assert (reads.count, its_reads.count, results) == (0, 4, expected)
    assert_close(ours.full_state_dict(), waiting.full_state_dict(), rtol=0, atol=0)


class Copies(TorchDispatchMode):
    "Counts the elements that are copied or cloned."

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in ("_to_copy", "clone", "copy_", "_foreach_copy_"):
            self.elements += sum(x.numel() for x in torch.utils._pytree.tree_leaves(args[0]))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("several", ["groups", "optimizers"])
def test_no_weight_or_state_is_copied(several, device):
    "On `meta` any read, and any copy to the host, would raise too."
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 128)).to(device)
    groups = [{"params": layer.parameters()} for layer in model]
    optimizer = optim.Adam(groups) if several == "groups" else [optim.Adam([g]) for g in groups]
    stepper = AmpStepper(model, optimizer, "fp32", clip_norm=1)
    with Copies() as copies:
        for _ in range(3):
            stepper.step(model(torch.ones(2, 64, device=device)).sum())
    assert copies.elements < 64


@pytest.mark.parametrize("kind", [optim.Adam, optim.AdamW, optim.SGD, optim.Adagrad])
@pytest.mark.parametrize("half_weights", [False, True])
def test_a_fused_optimizer_skips_entirely(as_on_a_gpu, kind, half_weights):
    ours, clean = (make(kind, "bf16", True, half_weights=half_weights, clip_norm=1) for _ in "12")
    train(ours, X[0]), train(clean, X[0])
    assert train(ours, X[1], factor=math.inf)[:2] == (False, True)
    assert train(ours, X[1], torch.tensor(0), factor=math.nan) == (False, False, None)
    assert train(ours, X[2]) == train(clean, X[2])
    with pytest.warns(TensorcastWarning, match="2 of 4 updates"):
        assert_close(ours.full_state_dict(), clean.full_state_dict(), rtol=0, atol=0)
    assert_close(*(each.optimizer.state_dict()["state"] for each in (ours, clean)), rtol=0, atol=0)
    assert not hasattr(ours.optimizer, "found_inf")


@pytest.mark.parametrize("bad", [{"factor": math.nan}, {"weight": torch.tensor(-1)}])
@pytest.mark.parametrize(("kind", "fused"), [(optim.AdamW, None), (optim.SGD, True)])
def test_otherwise_a_bad_update_has_zero_gradients_and_warns(as_on_a_gpu, kind, fused, bad):
    "Fused SGD cannot skip its first step."
    ours, zeros = make(kind, fused=fused), make(kind, fused=fused)
    assert train(ours, X[0], **bad)[:2] == (False, True)
    train(zeros, X[0], factor=0)
    assert train(ours, X[1]) == train(zeros, X[1])
    with pytest.warns(TensorcastWarning, match="wait=True"):
        ours.state_dict()
    assert_close(ours.full_state_dict(), zeros.full_state_dict(), rtol=0, atol=0)


def test_a_scheduler_that_counted_a_skipped_update_warns(as_on_a_gpu):
    stepper = make(fused=True, scheduled=True)
    assert not train(stepper, X[0], factor=math.nan).stepped
    with pytest.warns(TensorcastWarning, match="scheduler advanced"):
        stepper.full_state_dict()


def test_the_warning_comes_without_a_checkpoint(as_on_a_gpu):
    stepper = make()
    train(stepper, X[0], factor=math.nan)
    for _ in range(98):
        train(stepper, X[0])
    with pytest.warns(TensorcastWarning, match="1 of 100 updates"):
        train(stepper, X[0])


@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("bad", [{"factor": math.nan}, {"weight": torch.tensor(-1)}])
def test_a_bad_last_update_warns_when_the_stepper_goes(as_on_a_gpu, fused, bad):
    stepper = pickle.loads(pickle.dumps(make(fused=fused)))
    train(stepper, X[0], **bad)
    with pytest.warns(TensorcastWarning, match="1 of 1 updates"):
        del stepper


def test_a_result_that_says_stepped_has_a_norm(as_on_a_gpu):
    stepper = make()
    assert train(stepper, X[0], torch.tensor(0)) == (False, False, None)
    with pytest.warns(TensorcastWarning, match="all zero"):
        stepper.state_dict()


@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize(("dtype", "half_weights"), UNSCALED)
def test_by_default_a_bad_update_is_skipped_entirely(as_on_a_gpu, dtype, half_weights, fused):
    model = parts(nn.LayerNorm)[0]
    optimizer = optim.AdamW(model.parameters(), 0.01, fused=fused)
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    stepper = AmpStepper(model, optimizer, dtype, half_weights=half_weights, scheduler=scheduler)
    train(stepper, X[0])
    before = copy.deepcopy([stepper.full_state_dict(), optimizer.state_dict()["state"]])
    with Reads() as reads:
        assert train(stepper, X[1], factor=math.nan)[:2] == (False, True)
    after = [stepper.full_state_dict(), optimizer.state_dict()["state"]]
    assert_close(after, before, rtol=0, atol=0)
    assert (stepper.lrs, reads.count, pickle.loads(pickle.dumps(stepper)).wait) == ([0.005], 1, 1)


def test_the_default_skip_on_a_device_with_values():
    model = nn.ParameterList([torch.ones(2)]).to(lazy())
    stepper = AmpStepper(model, optim.SGD(model.parameters(), 0.25, momentum=0.9), "fp32")
    for factor in (1.0, math.inf):
        stepper.step((model[0] * torch.full((2,), factor).to(lazy())).sum())
        assert model[0].cpu().tolist() == [0.75, 0.75]


@pytest.mark.parametrize("name", ["half_weights.pt", "92c8750/stepper_half.pt"])
def test_a_stepper_from_before_the_choice_skips_entirely(as_on_a_gpu, name):
    model, stepper = loaded(name).values()
    before = stepper.full_state_dict()
    with stepper.autocast(last=True):
        loss = model(torch.ones(3, 2)).mean() * math.nan
    assert (stepper.step(loss, 3).overflowed, stepper.wait) == (True, True)
    assert_close(stepper.full_state_dict(), before, rtol=0, atol=0)


def test_a_wrapped_fused_optimizer_gets_zeros(as_on_a_gpu):
    from lightning import Fabric

    model = parts(nn.LayerNorm)[0]
    optimizer = optim.Adam(model.parameters(), fused=True)
    stepper = AmpStepper(*Fabric(accelerator="cpu").setup(model, optimizer), "fp32", wait=False)
    assert train(stepper, X[0], factor=math.nan).overflowed
    assert all(p.isfinite().all() for p in model.parameters())
    with pytest.warns(TensorcastWarning, match="stepped on zeros"):
        stepper.state_dict()


def test_sparse_gradients_are_zeroed_too(as_on_a_gpu):
    model = nn.Embedding(3, 2, sparse=True)
    stepper = AmpStepper(model, optim.SGD(model.parameters()), "fp32", wait=False)
    before = model.weight.clone()
    assert stepper.step(model(torch.tensor([1, 1])).sum() * math.nan).overflowed
    with pytest.warns(TensorcastWarning, match="stepped on zeros"):
        assert torch.equal(stepper.full_state_dict()["weight"], before)


def test_a_write_through_data_reaches_the_masters(as_on_a_gpu):
    stepper = make(dtype="bf16", half_weights=True)
    stepper.model[0].weight.data.clamp_(-0.01, 0.01)
    train(stepper, X[0])
    assert stepper.model[0].weight.abs().max() < 0.03


def test_a_result_from_a_device_behaves_as_a_tuple_of_plain_values():
    model = nn.Linear(1, 1, bias=False).to(lazy())
    stepper = AmpStepper(model, optim.SGD(model.parameters()), "fp32", wait=False)
    with Reads() as reads:
        result = stepper.step(model.weight.sum() * 2)
    assert (reads.count, isinstance(result, StepResult), result.stepped is True) == (0, True, True)
    plain = StepResult(True, False, 2.0)
    assert (result == plain, plain == result, result != plain) == (True, True, False)
    assert [type(value) for value in result] == [bool, bool, float]
    assert (result.overflowed is False, result[-1], result[1:]) == (True, 2.0, (False, 2.0))
    for view in (repr, hash, json.dumps, StepResult._asdict, len, copy.copy):
        assert view(result) == view(plain)
    assert type(pickle.loads(pickle.dumps(result))) is StepResult
    assert result._replace(stepped=False) == (False, False, 2.0)


@pytest.mark.parametrize("half_weights", [False, True])
def test_a_failure_inside_an_optimizer_says_what_remains(half_weights):
    class Failing(optim.SGD):
        def step(self):
            raise MemoryError

    model = parts(nn.LayerNorm)[0]
    optimizers = [optim.SGD(model[0].parameters(), 1), Failing(model[3].parameters())]
    stepper = AmpStepper(model, optimizers, "bf16", half_weights=half_weights)
    before = stepper.full_state_dict()
    with pytest.raises(MemoryError, match="already updated"):
        train(stepper, X[0])
    changed = [name for name, x in stepper.full_state_dict().items() if not x.equal(before[name])]
    assert changed == ["0.weight", "0.bias"]
    assert model[0].weight.grad is model[3].weight.grad is None


@pytest.mark.parametrize("sparse", [False, True])
def test_the_wrong_layout_is_refused_before_any_weight_changes(sparse):
    model = nn.Sequential(nn.Embedding(3, 4, sparse=sparse), nn.Linear(4, 1))
    kind = optim.Adam if sparse else optim.SparseAdam
    optimizers = [optim.SGD(model[1].parameters()), kind(model[0].parameters())]
    stepper, before = AmpStepper(model, optimizers, "fp32"), copy.deepcopy(model.state_dict())
    with pytest.raises(TensorcastError, match="does not support"):
        stepper.step(model(torch.tensor([1])).sum())
    assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_optimizers_that_run_no_hooks_are_each_stepped_once():
    lookahead = pytest.importorskip("timm.optim").Lookahead
    ours, theirs = parts(nn.LayerNorm)[0], parts(nn.LayerNorm)[0]
    layers = [optim.SGD(ours[index].parameters(), 0.1) for index in (0, 1, 3)]
    train(AmpStepper(ours, [layers[0], lookahead(layers[1]), layers[2]], "fp32"), X[0])
    loss_of(theirs, X[0]).backward()
    optim.SGD(theirs.parameters(), 0.1).step()
    assert_close(ours.state_dict(), theirs.state_dict())
