"""AmpStepper beyond one plain optimizer: GANs, lists, timm, NaNs, failures and frameworks."""

import copy
import itertools
import math
import pickle

import pytest
import torch
from devices import Reads
from launch import run_checks, torchrun
from test_amp import DTYPES, MODES, X, checkpoint, loss_of, parts, stepper_of, train
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD, AdamW, Muon, lr_scheduler
from torch.testing import assert_close

from tensorcast import AmpStepper, TensorcastError


@pytest.mark.parametrize("other", ["stepper", "plain", "frozen"])
@pytest.mark.parametrize(("dtype", "half_weights"), MODES)
def test_a_gan_with_accumulation(dtype, half_weights, other):
    def run(leaks):
        torch.manual_seed(0)
        maker, judge = nn.Linear(4, 4), nn.Linear(4, 1)
        options = {"half_weights": half_weights, "accumulate": 3, "init_scale": 64}
        judging = AmpStepper(judge, SGD(judge.parameters(), 0.1), dtype, **options)
        making = AmpStepper(maker, SGD(maker.parameters(), 0.0), dtype, **options)
        for x in X[:6]:
            with judging.autocast():
                loss = judge(maker(x).detach()).square().mean() - judge(x).mean()
            judging.step(loss)
            judge.requires_grad_(other != "frozen")
            with making.autocast():
                loss = -judge(maker(x)).mean()
            if leaks:
                loss.backward() if other == "plain" else making.step(loss)
            judge.requires_grad_(True)
        return judging.full_state_dict()

    assert_close(run(leaks=True), run(leaks=False), rtol=0, atol=0)


def test_an_open_groups_gradients_can_be_read_and_are_saved_without_a_leak():
    first, second = (stepper_of(norm=nn.LayerNorm, accumulate=2) for _ in range(2))
    train(first, X[0])
    own = first.model[0].weight.grad.clone()
    loss_of(first.model, X[1]).backward()
    second.load_state_dict(checkpoint(first)[1])
    assert torch.equal(second.model[0].weight.grad, own)
    loss_of(second.model, X[2]).backward()
    assert train(first, X[3]) == train(second, X[3])
    assert not any(p._backward_hooks for p in first.model.parameters())


def two_optimizers():
    model, _, _ = parts(nn.LayerNorm)
    matrices, rest = ([p for p in model.parameters() if (p.ndim == 2) == is_] for is_ in (1, 0))
    optimizers = [Muon(matrices, 0.02), AdamW(rest, 0.01)]
    return (
        model,
        optimizers,
        [lr_scheduler.StepLR(optimizers[0], 2), lr_scheduler.LinearLR(optimizers[1])],
    )


def listed_stepper(dtype="fp32", **options):
    model, optimizers, schedulers = two_optimizers()
    return AmpStepper(model, optimizers, dtype, scheduler=schedulers, **options)


@pytest.mark.parametrize("dtype", DTYPES)
def test_two_optimizers_equal_their_reference(dtype):
    (model, optimizers, schedulers), stepper = (
        two_optimizers(),
        listed_stepper(dtype, clip_norm=0.5),
    )
    scaler = torch.amp.GradScaler("cpu", enabled=dtype == "fp16")
    for index, x in enumerate(X):
        factor = math.inf if index == 5 else 1
        with torch.autocast("cpu", DTYPES[dtype], enabled=dtype != "fp32"):
            loss = loss_of(model, x) * factor
        scaler.scale(loss).backward()
        [*map(scaler.unscale_, optimizers)]
        finite = nn.utils.clip_grad_norm_(model.parameters(), 0.5).isfinite()
        for each in (*optimizers, *schedulers) if finite else ():
            each.step()
        scaler.update(), model.zero_grad()
        assert train(stepper, x, factor=factor).stepped == finite
    assert_close(stepper.full_state_dict(), model.state_dict())
    assert stepper.lrs == [each.get_last_lr()[0] for each in schedulers]
    assert stepper.scaler.state_dict() == scaler.state_dict()


@pytest.mark.parametrize(("dtype", "half_weights"), MODES)
def test_two_optimizers_resume_together(dtype, half_weights):
    options = {"half_weights": half_weights, "accumulate": 2, "init_scale": 64}
    first, second = (listed_stepper(dtype, **options) for _ in range(2))
    before = first.full_state_dict()
    for x in X[:3]:
        train(first, x, torch.tensor(3))
    weights, state = checkpoint(first)
    second.model.load_state_dict(weights), second.load_state_dict(state)
    assert [train(first, x, 2) for x in X[3:]] == [train(second, x, 2) for x in X[3:]]
    assert_close(first.full_state_dict(), second.full_state_dict(), rtol=0, atol=0)
    assert not any(torch.equal(before[name], x) for name, x in first.full_state_dict().items())
    with pytest.raises(TensorcastError, match="optimizers="):
        stepper_of(dtype, half_weights=half_weights).load_state_dict(state)


def fail(*arguments):
    raise RuntimeError("on purpose")


@pytest.mark.parametrize("half_weights", [False, True])
@pytest.mark.parametrize("updates", [0, 2])
@pytest.mark.parametrize("where", [0, 1, "backward"])
def test_a_failed_step_leaves_no_trace(where, updates, half_weights):
    failing, clean = (listed_stepper("bf16", half_weights=half_weights) for _ in range(2))
    for x in X[:updates]:
        train(failing, x), train(clean, x)
    if where == "backward":
        hook = failing.model[0].weight.register_hook(fail)
    else:
        hook = failing.optimizer[where].register_step_pre_hook(fail)
    with hook, pytest.raises(RuntimeError, match="on purpose"):
        train(failing, X[7])
    assert train(failing, X[2]) == train(clean, X[2])
    assert_close(failing.full_state_dict(), clean.full_state_dict(), rtol=0, atol=0)


def test_timms_schedulers_count_updates_and_resume():
    timm = pytest.importorskip("timm.scheduler")

    def make(**options):
        model, optimizer, _ = parts(nn.LayerNorm)
        schedule = timm.CosineLRScheduler(optimizer, 8, warmup_t=2, **options)
        return AmpStepper(model, optimizer, "bf16", accumulate=2, scheduler=schedule)

    first, second, by_hand = (make(t_in_epochs=False) for _ in range(3))
    for x, factor in zip(X, (1, 1, math.nan, 1, 1, 1), strict=False):
        train(first, x, factor=factor)
    second.load_state_dict(checkpoint(first)[1])
    train(second, X[0]), train(second, X[1])
    by_hand.scheduler.step_update(3)
    assert second.lrs == by_hand.lrs != first.lrs
    with pytest.raises(TensorcastError, match="t_in_epochs=False"):
        make()


def test_a_scheduler_that_counts_epochs_advances_at_each_ones_end():
    from timm.scheduler import PlateauLRScheduler, StepLRScheduler

    model = nn.Linear(1, 1)
    optimizer = SGD(model.parameters(), 0.4)
    options = {"scheduler": StepLRScheduler(optimizer, 1, 0.5), "updates_per_epoch": 2}
    stepper, rates = AmpStepper(model, optimizer, "fp32", **options), []
    for _ in range(5):
        rates += stepper.lrs
        stepper.step(model(torch.ones(1)).sum())
    assert rates == [0.4, 0.4, 0.2, 0.2, 0.1]
    options["scheduler"] = PlateauLRScheduler(optimizer, 0.5, patience_t=0, mode="min")
    stepper = AmpStepper(model, optimizer, "fp32", **options)
    stepper.step_scheduler(1.0)
    (before,) = stepper.lrs
    stepper.step_scheduler(2.0)
    assert 2 * stepper.lrs[0] == before > 0
    options["scheduler"] = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    with pytest.raises(TensorcastError, match="is for timm's"):
        AmpStepper(model, optimizer, "fp32", **options)


@pytest.mark.parametrize("device", ["cpu", "lazy"])
def test_a_change_of_sign_through_data_is_seen(device):
    from devices import lazy

    from tensorcast._amp.masters import _checksums

    weight = torch.tensor([1.0, 2, -3]).bfloat16().to(lazy() if device == "lazy" else device)
    assert _checksums([weight]).item() != _checksums([-weight]).item()


def test_half_weights_under_lookahead():
    lookahead = pytest.importorskip("timm.optim").Lookahead
    results = []
    for dtype in ("fp32", "fp16"):
        model = parts(nn.LayerNorm)[0]
        optimizer = lookahead(SGD(model.parameters(), 0.05, momentum=0.9), k=2)
        stepper = AmpStepper(model, optimizer, dtype, half_weights=True, init_scale=64)
        assert all(train(stepper, x).stepped for x in X[:5])
        results.append(stepper.full_state_dict())
    assert_close(*results, rtol=0, atol=2e-3)


@pytest.mark.filterwarnings("ignore:tensorcast")
@pytest.mark.parametrize("length", [3, 20, 29, 200])
def test_training_goes_on_after_a_run_of_nans(length):
    stepper, resumed = (stepper_of("fp16", nn.LayerNorm, init_scale=1024) for _ in range(2))
    assert not any(train(stepper, X[0], factor=math.nan).stepped for _ in range(length))
    resumed.load_state_dict(checkpoint(stepper)[1])
    results = [train(stepper, X[0]) for _ in range(30)]
    assert results == [train(resumed, X[0]) for _ in range(30)]
    assert all(result.stepped for result in results)
    assert stepper.scaler.get_scale() == (128 if length == 3 else 1024)
    assert loss_of(stepper.model, X[0]) < loss_of(parts(nn.LayerNorm)[0], X[0])


def test_a_scale_below_one_a_dead_scale_and_one_that_is_set():
    stepper = stepper_of("fp16", nn.LayerNorm)
    assert sum(train(stepper, X[0], factor=1e7).stepped for _ in range(40)) > 12
    assert stepper.scaler.get_scale() < 1
    state = copy.deepcopy(stepper.state_dict())
    state["scaler"]["scale"] = 0.0
    stepper.load_state_dict(state)
    assert train(stepper, X[0]).stepped
    stepper.scaler.update(512.0)
    assert stepper.scaler.get_scale() == 512


@pytest.mark.parametrize("weight", [None, 3, torch.tensor(3)])
@pytest.mark.parametrize(("dtype", "half_weights"), MODES)
def test_one_wait_for_each_update_and_no_float64(dtype, half_weights, weight):
    model = parts(nn.LayerNorm)[0]
    options = {"half_weights": half_weights, "accumulate": 2, "clip_norm": 0.1, "init_scale": 64}
    stepper = AmpStepper(model, SGD(model.parameters()), dtype, **options)
    with Reads() as reads:
        assert sum(train(stepper, x, weight).stepped for x in X) == reads.count == 4
    assert torch.float64 not in reads.dtypes


@pytest.mark.parametrize("place", [0, 1, 2])
@pytest.mark.parametrize("zero", [0, torch.tensor(0)])
def test_a_micro_batch_without_weight_adds_nothing_even_if_it_is_nan(zero, place):
    stepper, without = (stepper_of(norm=nn.LayerNorm, accumulate=count) for count in (3, 2))
    steps = [(X[0], 2, False, 1), (X[1], torch.tensor([5.0]), False, 1)]
    expected = [train(without, *step) for step in steps][-1]
    steps.insert(place, (X[2], zero, False, math.nan))
    assert [train(stepper, *step) for step in steps][-1] == pytest.approx(expected)


def test_a_bad_tensor_weight_drops_its_group():
    stepper = stepper_of(norm=nn.LayerNorm, accumulate=2)
    before = stepper.full_state_dict()
    train(stepper, X[0], torch.tensor(-1))
    with pytest.raises(TensorcastError, match="negative or not finite"):
        train(stepper, X[1], torch.tensor(5))
    assert_close(stepper.full_state_dict(), before, rtol=0, atol=0)
    assert [train(stepper, x, 1).stepped for x in X[:2]] == [False, True]


def test_what_is_refused_when_it_is_built():
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState
    from lightning import Fabric
    from transformers.optimization import GreedyLR

    model, optimizer, scheduler = parts()
    AcceleratorState._reset_state(True)
    mixed = Accelerator(cpu=True, mixed_precision="bf16").prepare(*parts())
    AcceleratorState._reset_state(True)
    fabric = Fabric(accelerator="cpu", precision="bf16-mixed").setup(*parts()[:2])
    for arguments, options, message in [
        ((model, []), {}, "a model and then"),
        ((model, [optimizer, optimizer]), {}, "two of the optimizers"),
        ((model, torch.optim.LBFGS(model.parameters())), {}, "needs a closure"),
        ((model, optimizer), {"scheduler": [scheduler] * 2}, "listed twice"),
        ((model, optimizer), {"scheduler": GreedyLR(optimizer)}, "needs an argument"),
        (mixed[:2], {}, "accelerator.backward"),
        ((mixed[0], mixed[1].optimizer), {}, "accelerator.backward"),
        ((model, optimizer), {"scheduler": mixed[2]}, "accelerator.backward"),
        (fabric, {}, "fabric.backward"),
    ]:
        with pytest.raises(TensorcastError, match=message):
            AmpStepper(*arguments, "bf16", **options)


@pytest.mark.parametrize(("dtype", "half_weights"), MODES)
def test_fabric_in_float32_changes_nothing(dtype, half_weights):
    from lightning import Fabric

    options = {"half_weights": half_weights, "accumulate": 2, "init_scale": 64}
    ours = AmpStepper(*Fabric(accelerator="cpu").setup(*parts()[:2]), dtype, **options)
    bare = AmpStepper(*parts()[:2], dtype, **options)
    assert [train(ours, x) for x in X] == [train(bare, x) for x in X]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize(("dtype", "half_weights"), MODES)
def test_a_stepper_is_copied_with_its_open_group(dtype, half_weights, clone):
    model = nn.Linear(4, 1)
    options = {"half_weights": half_weights, "accumulate": 2, "init_scale": 64}
    stepper = AmpStepper(model, SGD(model.parameters(), 0.1), dtype, **options)

    def step(stepper, x):
        with stepper.autocast():
            loss = stepper.model(x).square().mean()
        return stepper.step(loss)

    step(stepper, X[0])
    twin = clone(stepper)
    assert step(twin, X[1]) == step(stepper, X[1])
    assert_close(twin.full_state_dict(), stepper.full_state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("dtype", "half_weights"), MODES)
def test_a_pickled_stepper_names_none_of_its_private_parts(dtype, half_weights):
    model, optimizer, _ = parts()
    stepper = AmpStepper(model, optimizer, dtype, half_weights=half_weights, accumulate=2)
    train(stepper, X[0])
    assert b"tensorcast._amp" not in pickle.dumps(stepper)


def two_layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))


def check_an_uneven_group(rank, model, before=lambda last: None, after=lambda: None):
    "Two micro-batches on each of two ranks, all of different sizes, equal one large batch."
    x, reference = torch.linspace(-1, 1, 48).view(12, 4), two_layers()
    reference(x).square().mean().backward()
    SGD(reference.parameters(), 0.1).step()
    stepper = AmpStepper(model, SGD(model.parameters(), 0.1), "fp32", accumulate=3)
    for last, rows in enumerate(x.split([1, 5, 4, 2])[2 * rank : 2 * rank + 2]):
        before(bool(last))
        with stepper.autocast(last=bool(last)):
            loss = model(rows).square().mean()
        stepper.step(loss, len(rows))
        after()
    for ours, expected in zip(model.parameters(), reference.parameters(), strict=True):
        assert_close(ours.full_tensor() if hasattr(ours, "full_tensor") else ours, expected)


def several_ddp_wrappers(rank):
    check_an_uneven_group(rank, nn.Sequential(*map(DistributedDataParallel, two_layers())))


def another_backward_pass_and_bucket_views(rank):
    for static_graph in (False, True):
        ddp = DistributedDataParallel(
            two_layers(), gradient_as_bucket_view=True, static_graph=static_graph
        )
        check_an_uneven_group(rank, ddp, after=lambda ddp=ddp: ddp(X[0]).sum().backward())


def fsdp2_that_holds_gradients_back(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (2,))
    check_an_uneven_group(rank, fully_shard(two_layers(), mesh=mesh))
    model = fully_shard(two_layers(), mesh=mesh)
    check_an_uneven_group(rank, model, before=model.set_requires_gradient_sync)

    model.set_requires_gradient_sync(False)
    stepper = AmpStepper(model, SGD(model.parameters(), 0.1), "fp32", accumulate=2)
    with stepper.autocast():
        loss = model(X[rank]).mean()
    stepper.step(loss)
    with pytest.raises(TensorcastError, match="Save it after an update"):
        stepper.state_dict()


def a_forgotten_attach(rank):
    model = two_layers()
    stepper = AmpStepper(model, SGD(model.parameters(), 0.1), "bf16", half_weights=True)
    with stepper.autocast():
        loss = DistributedDataParallel(model)(X[rank]).mean()
    with pytest.raises(TensorcastError, match="attach"):
        stepper.step(loss)
    stepper.attach(None)
    with stepper.autocast():
        loss = model(X[rank]).mean()
    assert stepper.step(loss).stepped


def last_after_the_forward_pass(rank):
    ddp = DistributedDataParallel(two_layers())
    stepper = AmpStepper(ddp, SGD(ddp.parameters(), 0.1), "fp32", accumulate=3)
    with stepper.autocast():
        x = X[rank] * 2
    with stepper.autocast(last=True):
        loss = ddp(x).mean()
    assert stepper.step(loss).stepped
    with stepper.autocast():
        output = ddp(x)
    with pytest.raises(TensorcastError, match="runs the model"), stepper.autocast(last=True):
        output.mean()


def a_nan_on_one_rank_without_a_wait(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def sharded(model):
        return fully_shard(model, mesh=init_device_mesh("cpu", (2,)))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tensorcast.amp.is_free_to_read", lambda tensor: False)
        for wrap, fused in itertools.product((DistributedDataParallel, sharded), (None, True)):
            check_an_uneven_group(rank, wrap(two_layers()))
            model = wrap(two_layers())
            optimizer = AdamW(model.parameters(), weight_decay=0, fused=fused)
            stepper = AmpStepper(model, optimizer, "fp32", clip_norm=1, wait=False)
            with stepper.autocast():
                loss = model(X[0]).mean() * (math.nan if rank else 1)
            assert stepper.step(loss, 6)[:2] == (False, True)
            with pytest.warns(UserWarning, match="not finite"):
                del stepper
            for ours, old in zip(model.parameters(), two_layers().parameters(), strict=True):
                assert torch.equal(ours.full_tensor() if wrap is sharded else ours, old)


ON_TWO_RANKS = [
    a_forgotten_attach,
    a_nan_on_one_rank_without_a_wait,
    several_ddp_wrappers,
    another_backward_pass_and_bucket_views,
    fsdp2_that_holds_gradients_back,
    last_after_the_forward_pass,
]


@pytest.mark.slow
def test_on_two_ranks():
    run = torchrun(__file__)
    assert run.returncode == 0, run.stderr[-4000:]
    assert run.stdout.count("passed ") == 2 * len(ON_TWO_RANKS)


if __name__ == "__main__":
    run_checks(ON_TWO_RANKS)
