"""diagnose."""

import contextlib
import copy
import functools
import os
import pickle
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from zoo import Marked

import tensorcast
from tensorcast import TensorcastError, TypedTensor, cast_forward
from tensorcast.diagnosis import Cost, Diagnosis, _subclass_finding, differs

diagnose = functools.partial(tensorcast.diagnose, seconds=0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.ReLU(True), nn.Dropout())
        self.register_buffer("seen", torch.zeros(()))
        self.register_buffer("expanded", torch.zeros(1).expand(3))
        self.calls, self.log = 0, []

    def forward(self, x):
        self.seen, self.calls = self.seen + 1, self.calls + 1
        self.log.append(random.random() + np.random.rand())
        self.body[0].weight.data.mul_(0.5)
        return self.body(x.mul_(2))


def batch(cls=torch.Tensor, dtype=torch.float32):
    return torch.rand(4, 3, dtype=dtype).as_subclass(cls), torch.arange(4)


def kinds(report):
    return [finding.kind for finding in report.findings]


def mended(report, data):
    names = {**vars(tensorcast), "torch": torch, "batch": data}
    for finding in report.findings:
        exec(finding.fix, names)
    return names["batch"]


def test_a_subclass_is_found_with_its_cost_and_its_fix_works():
    data = batch(Marked)
    report = diagnose(Net(), data, nn.CrossEntropyLoss())
    assert (kinds(report), report.subclasses) == (["subclass"], {"0": Marked})
    assert report.given.copies - report.stripped.copies == 4
    assert report.given.allocated > report.stripped.allocated
    assert "4 extra copies" in report.findings[0].message
    clean = diagnose(Net(), mended(report, data), nn.CrossEntropyLoss())
    assert (kinds(clean), clean.given.copies) == ([], report.stripped.copies)
    assert "no measurable difference" in str(clean)


def test_subclasses_that_cost_nothing_or_never_arrive():
    assert "no extra copies" in diagnose(Net(), batch(TypedTensor)).findings[0].message
    model = Net()
    cast_forward(model)
    assert kinds(diagnose(model, batch(Marked))) == []


def test_inputs_that_do_not_fit():
    data = batch(dtype=torch.float64)
    report = diagnose(Net(), data, nn.CrossEntropyLoss())
    assert (kinds(report), "fails until" in report.step) == (["dtype"], True)
    assert kinds(diagnose(Net(), mended(report, data))) == []
    far = nn.Bilinear(3, 3, 1, device="meta")
    assert kinds(diagnose(far, (torch.rand(4, 3), torch.rand(4, 3)))) == ["device"]
    with torch.autocast("cpu"):
        assert kinds(diagnose(nn.Linear(3, 1), torch.rand(4, 3).bfloat16())) == []


def test_unused_parameters():
    model = Net()
    model.spare, model.frozen = nn.Linear(1, 1, bias=False), nn.Linear(1, 1).requires_grad_(False)
    report = diagnose(model, batch())
    assert report.unused == ["spare.weight"]
    assert "find_unused_parameters=True" in str(report)


class Keywords(nn.Linear):
    def forward(self, x, labels=None):
        return {"logits": super().forward(x), "loss": self.weight.sum()}


@pytest.mark.parametrize(
    ("data", "loss_fn", "step"),
    [
        (torch.ones(2, 3), lambda out: out["logits"].sum(), "loss_fn(model(batch))"),
        ({"x": torch.ones(2, 3)}, lambda o, b: o["logits"].sum(), "loss_fn(model(**batch), batch)"),
        ([torch.ones(2, 3), torch.ones(2)], None, "model(*batch)"),
    ],
)
def test_the_step_follows_the_batch(data, loss_fn, step):
    report = diagnose(Keywords(3, 1), data, loss_fn)
    assert (report.step, report.unused) == (step, [] if loss_fn else ["bias"])


@pytest.mark.parametrize("raises", [False, True])
def test_nothing_is_left_changed(raises):
    model, data = Net().eval(), batch(Marked)
    model.body[0].weight.grad = grad = torch.ones(4, 3)

    def state():
        generators = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1:3]
        modes = [(m.training, len(m._forward_pre_hooks)) for m in model.modules()]
        tensors = [x.tolist() for x in (*model.state_dict().values(), *data, grad)]
        return copy.deepcopy((str(generators), modes, tensors, model.calls, model.log))

    def loss_fn(output, target):
        return output.sum() * (1 / (not raises))

    before = state()
    with pytest.raises(ZeroDivisionError) if raises else contextlib.nullcontext():
        diagnose(model, data, loss_fn)
    assert state() == before
    assert model.body[0].weight.grad is grad
    assert model.body[0].bias.grad is None


def test_only_a_difference_beyond_the_noise_counts():
    assert differs([1.3] * 9, [1.0] * 9)
    assert not differs([1.3] * 8, [1.0] * 8)
    assert not differs([1.3, 0.9, 1.2] * 3, [1.0] * 9)
    assert not differs([1.01] * 9, [1.0] * 9)
    cost, report = Cost(3, 2000, 0.010, (0.009, 0.012)), Diagnosis("", subclasses={"0": Marked})
    slower = cost._replace(copies=5, seconds=0.013)
    assert "no measurable difference" in _subclass_finding(report, slower, cost).message
    report.measurable, report.given = True, cost
    assert "1.30× as long" in _subclass_finding(report, slower, cost).message
    assert "10.00 ms (9.00 to 12.00)" in repr(report)


def test_a_weight_gets_its_own_memory_back_and_an_input_no_gradient():
    def step(model, x):
        model.weight.data = model.weight.data.zero_() + 5
        return model(x.mul_(2)).sum()

    model, x = nn.Linear(3, 1), torch.ones(2, 3, requires_grad=True)
    before = model.weight.tolist(), model.weight.data_ptr()
    diagnose(model, x, step=step)
    assert (model.weight.tolist(), model.weight.data_ptr()) == before
    assert (x.sum().item(), x.grad) == (6, None)


def test_a_finding_names_at_most_four_parameters():
    model = Net()
    model.spare = nn.ParameterList(list(torch.ones(6, 1)))
    assert "`spare.3` and 2 more" in diagnose(model, batch()).findings[0].message


@pytest.mark.parametrize(
    "name", ["CrossEntropyLossFlat", "FocalLossFlat", "LabelSmoothingCrossEntropyFlat"]
)
def test_fastais_flat_losses(name):
    loss_fn = getattr(pytest.importorskip("fastai.losses"), name)()
    assert diagnose(Net(), batch(), loss_fn).step == "loss_fn(model(*batch[:-1]), batch[-1])"


def test_mistakes():
    with pytest.raises(TensorcastError, match="pass a batch"):
        diagnose(Net())
    with pytest.raises(TensorcastError, match=r"nn\.Module"):
        diagnose(batch(), Net())
    with pytest.raises(TensorcastError, match="not both"):
        diagnose(Net(), batch(), max, step=max)
    with pytest.raises(TensorcastError, match="lazy"):
        diagnose(nn.LazyLinear(1), batch())
    with pytest.raises(TensorcastError, match="no floating-point"):
        diagnose(Net(), batch(), step=lambda model, data: None)


def test_a_step_that_calls_a_part_of_the_model():
    report = diagnose(Net(), batch(Marked), step=lambda model, data: model.body(data[0]).sum())
    assert report.subclasses == {"body(0)": Marked}


NOISY_STEP = """
import os, torch, tensorcast

def step(model, batch):
    print("step")
    os.write(2, b"step\\n")  # As a C++ extension would
    return model(batch).sum()

report = tensorcast.diagnose(torch.nn.Linear(3, 1), torch.ones(2, 3), step=step, seconds=0)
assert report.given.allocated > 0
assert "KINETO_LOG_LEVEL" not in os.environ
"""


def test_only_the_step_prints():
    # The profiler reads its log level once in a process, and writes past `sys.stderr`.
    env = {name: value for name, value in os.environ.items() if name != "KINETO_LOG_LEVEL"}
    command = [sys.executable, "-W", "ignore", "-c", NOISY_STEP]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert set(done.stdout.split()) == {"step"}
    assert done.stderr == done.stdout


def test_a_report_pickles_as_public_classes():
    report = diagnose(nn.Linear(3, 1), torch.ones(2, 3).double(), seconds=0)
    assert b"tensorcast._" not in pickle.dumps(report)
    assert pickle.loads(pickle.dumps(report)) == report
