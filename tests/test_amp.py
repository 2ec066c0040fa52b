"""AmpStepper, against loops written from torch's recipes."""

import copy
import io
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from tensorcast import AmpStepper, DataParallel, TensorcastError, cast_forward
from tensorcast._amp.masters import _checksums

MODES = [("fp32", False), ("bf16", False), ("fp16", False), ("bf16", True), ("fp16", True)]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
X = torch.randn(8, 6, 4, generator=torch.Generator().manual_seed(0))


def parts(norm=nn.BatchNorm1d):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), norm(8), nn.ReLU(), nn.Linear(8, 1))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    return model, optimizer, lr_scheduler.LambdaLR(optimizer, lambda step: np.cos(step / 10))


def stepper_of(dtype="fp32", norm=nn.BatchNorm1d, **options):
    model, optimizer, scheduler = parts(norm)
    return AmpStepper(model, optimizer, dtype, scheduler=scheduler, **options)


def loss_of(model, x):
    return (model(x).float() - x[:, :1].float()).square().mean()


def train(stepper, x, weight=None, last=False, factor=1):
    with stepper.autocast(last=last):
        loss = loss_of(stepper.model, x) * factor
    return stepper.step(loss, weight)


def reference(dtype, half_weights, accumulate):
    """The optimizer's model is float32. With half weights, a second one computes."""
    master, optimizer, scheduler = parts()
    worker = copy.deepcopy(master) if half_weights else master
    if half_weights:
        worker[0].to(dtype), worker[3].to(dtype)
    scaler, norms = torch.amp.GradScaler("cpu", enabled=dtype is torch.float16), []
    pairs = list(zip(master.parameters(), worker.parameters(), strict=True)) if half_weights else []
    for group in X.split(accumulate):
        for x in group:
            with torch.autocast("cpu", dtype, enabled=dtype is not torch.float32):
                loss = loss_of(worker, x)
            scaler.scale(loss / accumulate).backward()
            for full, half in pairs:
                full.grad = half.grad.float() + (0 if full.grad is None else full.grad)
                half.grad = None
        scaler.unscale_(optimizer)
        norms.append(nn.utils.clip_grad_norm_(master.parameters(), 0.5).item())
        scale = scaler.get_scale()
        scaler.step(optimizer)
        scaler.update()
        if scaler.get_scale() >= scale:
            scheduler.step()
        optimizer.zero_grad()
        for full, half in pairs:
            half.data.copy_(full)
    return dict(master.named_parameters()), norms, scheduler.get_last_lr()


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize(("dtype", "half_weights"), MODES)
def test_each_mode_equals_its_reference(dtype, half_weights, accumulate):
    weights, norms, lrs = reference(DTYPES[dtype], half_weights, accumulate)
    stepper = stepper_of(dtype, half_weights=half_weights, accumulate=accumulate, clip_norm=0.5)
    results = [train(stepper, x) for x in X][accumulate - 1 :: accumulate]
    assert (
        [r.stepped for r in results] == [not r.overflowed for r in results] == [*np.isfinite(norms)]
    )
    assert [r.grad_norm for r in results if r.stepped] == [n for n in norms if np.isfinite(n)]
    assert stepper.lrs == lrs
    full = stepper.full_state_dict()
    assert all(torch.equal(full[name], weight) for name, weight in weights.items())
    assert all(p.grad is None for p in stepper.model.parameters())


@pytest.mark.parametrize("sizes", [[5, 1, 3], [2, 7], [0, 4, 5], [4, 5, 0], [9]])
def test_weighted_and_short_groups_equal_the_whole_batch(sizes):
    x = X.flatten(0, 1)[:9]
    whole, stepper = stepper_of(norm=nn.LayerNorm), stepper_of(norm=nn.LayerNorm, accumulate=3)
    expected = train(whole, x)
    for index, shard in enumerate(x.split(sizes), 1):
        result = train(stepper, shard, torch.tensor(len(shard)), last=index == len(sizes))
        assert result.stepped == (index == len(sizes))
    assert result.grad_norm == pytest.approx(expected.grad_norm, rel=1e-5)
    assert train(stepper, x[:0], 0, last=True) == (False, False, None)


def test_a_token_count_does_not_overflow_float16():
    stepper = stepper_of("fp16", accumulate=2, init_scale=1024)
    assert [train(stepper, x, 100_000).stepped for x in X[:2]] == [False, True]


@pytest.mark.parametrize(("dtype", "half_weights"), MODES)
def test_an_overflow_changes_nothing(dtype, half_weights):
    stepper = stepper_of(dtype, nn.LayerNorm, half_weights=half_weights, init_scale=256)

    def state():
        optimizer = stepper.optimizer.state_dict()["state"]
        return copy.deepcopy((stepper.full_state_dict(), optimizer, stepper.lrs))

    train(stepper, X[0])
    before = state()
    assert train(stepper, X[1], factor=torch.inf)[:2] == (False, True)
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert stepper.scaler.get_scale() == (128 if dtype == "fp16" else 1)
    assert train(stepper, X[1]).stepped


def checkpoint(stepper):
    file = io.BytesIO()
    torch.save([stepper.model.state_dict(), stepper.state_dict()], file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("stop", [4, 5])
@pytest.mark.parametrize(("dtype", "half_weights"), MODES)
def test_resuming_is_bit_for_bit(dtype, half_weights, stop):
    first, second = (stepper_of(dtype, half_weights=half_weights, accumulate=2) for _ in "12")
    for weight, x in enumerate(X[:stop], 1):
        train(first, x, weight)
    weights, state = checkpoint(first)
    second.load_state_dict(state)
    second.model.load_state_dict(weights)
    assert [train(first, x, 2) for x in X[stop:]] == [train(second, x, 2) for x in X[stop:]]
    torch.testing.assert_close(first.full_state_dict(), second.full_state_dict(), rtol=0, atol=0)
    with pytest.raises(TensorcastError, match="format"):
        second.load_state_dict(weights)


def test_a_state_in_format_1_still_opens():
    weights, state, full = torch.load(Path(__file__).parent / "stored/stepper_1.pt")
    stepper = stepper_of("fp16", half_weights=True, accumulate=2)
    stepper.model.load_state_dict(weights)
    stepper.load_state_dict(state)
    torch.testing.assert_close(stepper.full_state_dict(), full, rtol=0, atol=0)
    assert (stepper.scaler.get_scale(), train(stepper, X[3]).stepped) == (256, True)


def test_a_state_in_format_2_opens_in_the_middle_of_its_group():
    weights, state, after = torch.load(Path(__file__).parent / "stored/stepper_2.pt")
    stepper = stepper_of("fp16", half_weights=True, accumulate=2)
    stepper.model.load_state_dict(weights)
    stepper.load_state_dict(state)
    assert (state["format"], train(stepper, X[3], 2).stepped) == (2, True)
    torch.testing.assert_close(stepper.full_state_dict(), after, rtol=0, atol=2e-3)


@pytest.mark.parametrize("half_weights", [False, True])
@pytest.mark.parametrize("foreach", [False, True])
def test_zeroing_an_open_groups_gradients_in_place_is_refused(half_weights, foreach):
    stepper = stepper_of("bf16", half_weights=half_weights, accumulate=3)
    stepper.optimizer.defaults["foreach"] = foreach
    train(stepper, X[0])
    nn.utils.clip_grad_norm_(stepper.optimizer.param_groups[0]["params"], 0.1)
    train(stepper, X[1])
    stepper.optimizer.zero_grad(set_to_none=False)
    with pytest.raises(TensorcastError, match="Remove the call of `zero_grad`"):
        train(stepper, X[2])


def test_a_scale_that_is_set_in_an_open_group_waits_for_the_next():
    same, changed = (stepper_of("fp16", accumulate=2, init_scale=256) for _ in range(2))
    train(same, X[0]), train(changed, X[0])
    changed.scaler.update(4.0)
    assert train(changed, X[1]) == train(same, X[1])
    assert changed.scaler.get_scale() == 4


def test_masters_follow_loaded_weights_new_groups_and_old_state():
    model, _, _ = parts(nn.LayerNorm)
    optimizer = torch.optim.Adam(model[3].parameters())
    loss_of(model, X[0]).backward()
    optimizer.step()
    exact = copy.deepcopy(model.state_dict())
    stepper = AmpStepper(model, optimizer, "bf16", half_weights=True)
    torch.testing.assert_close(stepper.full_state_dict(), exact, rtol=0, atol=0)
    model.load_state_dict({"3.bias": torch.tensor([5.0])}, strict=False)
    optimizer.add_param_group({"params": model[0].parameters()})
    train(stepper, X[0])
    assert model[3].bias.item() == pytest.approx(5, abs=0.05)
    assert {p.dtype for p in optimizer.state} == {torch.float32}
    assert sorted(state["step"].item() for state in optimizer.state.values()) == [1, 1, 2, 2]
    assert model(X[0]).dtype == torch.float32


@pytest.mark.parametrize("wrap_first", [False, True])
def test_half_weights_with_data_parallel(wrap_first):
    alone = stepper_of("bf16", nn.LayerNorm, half_weights=True)
    model, optimizer, _ = parts(nn.LayerNorm)
    wrapped = DataParallel(model, ["cpu", "cpu"]) if wrap_first else model
    stepper = AmpStepper(wrapped, optimizer, "bf16", half_weights=True)
    wrapped = wrapped if wrap_first else DataParallel(model, ["cpu", "cpu"])
    with stepper.autocast():
        loss = loss_of(wrapped, X[0])
    assert stepper.step(loss).grad_norm == pytest.approx(train(alone, X[0]).grad_norm, rel=0.01)
    assert stepper.full_state_dict().keys() == alone.full_state_dict().keys()


def test_lrs_under_plateau():
    model, _, _ = parts()
    groups = [{"params": model[0].parameters()}, {"params": model[3].parameters(), "lr": 0.5}]
    optimizer = torch.optim.SGD(groups, 1.0)
    plateau = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
    stepper = AmpStepper(model, optimizer, "fp32", scheduler=plateau)
    train(stepper, X[0]), stepper.step_scheduler(1.0)
    assert stepper.lrs == [1, 0.5]
    stepper.step_scheduler(torch.tensor(2.0))
    assert stepper.lrs == [0.5, 0.25]
    assert checkpoint(stepper)[1]["scheduler"]["best"] == 1


def test_sparse_gradients_and_recurrent_layers():
    model = nn.Sequential(nn.Embedding(4, 2, sparse=True), nn.GRU(2, 2))
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    stepper = AmpStepper(model, optimizer, "bf16", half_weights=True, clip_norm=0.01)
    before = stepper.full_state_dict()
    with stepper.autocast():
        loss = model(torch.tensor([1, 1]))[0].sum()
    assert stepper.step(loss).grad_norm > 0.01
    moves = [after - before[name] for name, after in stepper.full_state_dict().items()]
    assert nn.utils.get_total_norm(moves).item() == pytest.approx(0.01, rel=1e-3)


def test_mistakes():
    model, optimizer, _ = parts()
    for arguments, options, message in [
        ((optimizer, model, "bf16"), {}, "a model and then"),
        ((model, parts()[1], "bf16"), {}, "none of this model"),
        ((model, optimizer, "fp64"), {}, "must be float16"),
        ((model, optimizer, "bf16"), {"scheduler": parts()[2]}, "another optimizer"),
        ((model, optimizer, "bf16"), {"scheduler": "cosine"}, "must be a scheduler"),
        ((model, optimizer, "bf16"), {"accumulate": 0}, "whole number"),
        ((model, optimizer, "bf16"), {"clip_norm": 0}, "must be positive"),
        ((model.half(), optimizer, "fp16"), {}, "cannot be unscaled"),
    ]:
        with pytest.raises(TensorcastError, match=message):
            AmpStepper(*arguments, **options)
    stepper = stepper_of()
    for call, message in [
        (lambda: stepper.step(stepper.model(X[0])), "one element"),
        (lambda: train(stepper, X[0], -1), "cannot be -1"),
        (lambda: stepper.step(torch.ones(1, requires_grad=True)), "none of the optimizer"),
        (lambda: stepper.step_scheduler(1.0), "is for ReduceLROnPlateau"),
        (lambda: stepper.attach(stepper.model), "takes the DDP wrapper"),
    ]:
        with pytest.raises(TensorcastError, match=message):
            call()
    with pytest.raises(TensorcastError, match="after it"), stepper.autocast():
        stepper.step(loss_of(stepper.model, X[0]))


def digits_accuracy(dtype, half_weights):
    digits = pytest.importorskip("sklearn.datasets").load_digits()
    x = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
    y, held = torch.tensor(digits.target), torch.arange(len(x)) % 5 == 0
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(True), nn.Flatten(), nn.Linear(576, 10)
    )
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=6 * 23)
    stepper = AmpStepper(model, optimizer, dtype, half_weights=half_weights, scheduler=scheduler)
    for _ in range(6):
        for rows in torch.randperm(int((~held).sum())).split(64):
            with stepper.autocast():
                loss = nn.functional.cross_entropy(model(x[~held][rows]), y[~held][rows])
            stepper.step(loss)
    with torch.no_grad(), stepper.autocast():
        return (model.eval()(x[held]).argmax(1) == y[held]).float().mean().item()


def test_every_mode_learns_the_digits_as_float32_does():
    full, *others = (digits_accuracy(*mode) for mode in MODES)
    assert full > 0.95
    assert others == pytest.approx([full] * 4, abs=0.01)


def test_two_steppers_share_a_graph():
    def run(stepped):
        torch.manual_seed(0)
        models = nn.Linear(4, 4), nn.Linear(4, 1)
        optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in models]
        steppers = [AmpStepper(*pair, "fp32") for pair in zip(models, optimizers, strict=True)]
        for turn, x in enumerate(X):
            loss = models[1](models[0](x)).square().mean()
            if stepped:
                steppers[turn % 2].step(loss)
            else:
                optimizers[turn % 2].zero_grad()
                loss.backward()
                optimizers[turn % 2].step()
        return [model.state_dict() for model in models]

    torch.testing.assert_close(run(True), run(False), rtol=0, atol=0)


def test_leftovers_from_the_old_loop():
    stepper = stepper_of("bf16", accumulate=4)
    with pytest.warns(UserWarning, match="autocast"):
        stepper.step(loss_of(stepper.model, X[0]))
    with pytest.raises(TensorcastError, match=r"Remove the call of `optimizer\.step`"):
        stepper.optimizer.step()
    stepper.optimizer.zero_grad()
    with pytest.raises(TensorcastError, match="Remove the call of `zero_grad`"):
        train(stepper, X[1])


def test_a_write_through_data_reaches_the_masters():
    stepper = stepper_of("bf16", half_weights=True)
    stepper.model[0].weight.data.clamp_(-0.01, 0.01)
    train(stepper, X[0])
    assert stepper.model[0].weight.abs().max() < 0.03


def test_half_weights_with_several_models_buffers_and_frozen_parts():
    def build(seed):
        torch.manual_seed(seed)
        models = nn.ModuleDict({"a": nn.Linear(4, 4), "b": nn.Linear(4, 1).bfloat16()})
        models.register_buffer("average", torch.ones(1))
        optimizer = torch.optim.SGD(models["b"].parameters())
        return models, AmpStepper(models, optimizer, "bf16", half_weights=True)

    (models, stepper), (other, resumed) = build(0), build(1)
    assert models.average.dtype == models["a"](X[0]).dtype == torch.float32
    with cast_forward(models, keep_type="input"):
        assert models["b"](X[0]).dtype == torch.float32
    assert models["b"](X[0]).dtype == torch.float32
    weights, state = checkpoint(stepper)
    other.load_state_dict(weights), resumed.load_state_dict(state)
    torch.testing.assert_close(resumed.full_state_dict(), stepper.full_state_dict(), rtol=0, atol=0)


def test_a_state_from_a_newer_release_is_refused():
    with pytest.raises(TensorcastError, match="needs a newer tensorcast"):
        stepper_of().load_state_dict({"format": 3})


def test_half_weights_refuse_a_wrapper_with_parameter_lists_of_its_own():
    model = parts()[0]
    wrapper = pytest.importorskip("timm.optim").Lookahead(torch.optim.SGD(model.parameters()))
    wrapper.param_groups = [{"params": list(model.parameters())}]
    with pytest.raises(TensorcastError, match="Leave `half_weights` off"):
        AmpStepper(model, wrapper, "bf16", half_weights=True)


@pytest.mark.parametrize("shape", [(2, 4), (1,)])
def test_a_checksum_sees_a_change_of_sign(shape):
    ones = torch.ones(shape).half()
    assert _checksums([ones]) != _checksums([-ones])
    assert len(_checksums([ones.to("meta")] * 3)) == 3
