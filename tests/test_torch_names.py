"""Each private torch name that `tensorcast._torch` uses still does what it is used for."""

import collections
import os
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.utils.data import DataLoader
from zoo import Marked, marked

from tensorcast import TypedTensor, _torch


def test_no_other_module_reaches_into_torch():
    private = re.compile(r"torch(\.\w+)*\._[a-zA-Z]|from torch\S* import .*\b_\w")
    files = Path(_torch.__file__).parent.glob("*.py")
    assert [file.name for file in files if private.search(file.read_text("utf-8"))] == ["_torch.py"]


def test_subclass_names():
    x = marked()
    with _torch.subclasses_off():
        assert type(x + 1) is torch.Tensor
    assert type(_torch.call_plainly(torch.add, (), (x,), {"other": 1})) is torch.Tensor
    assert _torch.as_subclass(x, torch.Tensor).data_ptr() == x.data_ptr()
    assert _torch.is_parameter(nn.Parameter(x))
    assert set(vars(nn.Parameter(x))) | set(vars(nn.Buffer(x))) == _torch.MARKS
    assert torch.overrides.get_default_nowrap_functions() == _torch.STORED


def test_pytree_rule():
    rule = _torch.pytree_rule(collections.deque)
    assert rule.unflatten_fn(*rule.flatten_fn(collections.deque([1]))) == collections.deque([1])
    assert _torch.pytree_rule(Marked) is None


@pytest.mark.parametrize(("layout", "count"), [("coo", 2), ("csr", 3), ("csc", 3)])
def test_sparse_parts(layout, count):
    parts = _torch.sparse_parts(torch.eye(2).to_sparse(layout=getattr(torch, f"sparse_{layout}")))
    assert (len(parts), parts[-1].tolist()) == (count, [1, 1])


def test_shared_bytes():
    buffer = _torch.shared_bytes(3)
    assert (buffer.is_shared(), buffer.tolist()) == (True, [0, 0, 0])
    tail = _torch.slice_storage(buffer.untyped_storage(), slice(1, 3))
    assert (tail.data_ptr(), tail.nbytes()) == (buffer.data_ptr() + 1, 2)


def test_loader_names():
    loader = DataLoader([1], num_workers=1, persistent_workers=True)
    iterator = iter(loader)
    assert _torch.iterates_as_stock(loader)
    assert [name for name in _torch.PROGRESS if vars(loader).get(name) is iterator] == ["_iterator"]
    _torch.stop_workers(iterator)
    assert not iterator._workers[0].is_alive()
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader([1])
    assert _torch.PROGRESS.items() <= vars(stateful).items()


@_torch.constant_when_compiled
def untraceable():
    return len(os.listdir())


def test_compiler_names():
    @_torch.compiled_only_inline
    def inline(x):
        return x + untraceable()

    outside = _torch.never_compiled(lambda x: x + 1)
    for function, ops in ((inline, 0), (lambda x: inline(x), 1), (lambda x: outside(x), 0)):
        counter = CompileCounter()
        torch.compile(function, backend=counter)(torch.ones(1))
        assert counter.op_count == ops
    typed = TypedTensor(torch.ones(3))  # It calls `admit_to_graphs`
    assert torch.compile(nn.Linear(3, 1), backend="aot_eager")(typed).shape == (1,)


def test_module_names():
    model = nn.Sequential(nn.BatchNorm1d(1))
    assert _torch.unwrap(torch.compile(nn.DataParallel(model))) is model
    assert [list(part)[:1] for part in _torch.own_state(model[0])] == [
        ["weight"],
        ["running_mean"],
        [],
    ]
    model.compile()
    replica = _torch.blank_replica(model)
    _torch.finish_replica(replica)
    _torch.own_state(replica)[2]["0"] = nn.Identity()
    assert (replica(5), type(model[0])) == (5, nn.BatchNorm1d)
    assert _torch.norms_of([torch.full((257,), -1.0).bfloat16()])[0].item() == 257
    version = _torch.version_of(model[0].weight)
    model.load_state_dict(model.state_dict())
    assert _torch.version_of(model[0].weight) > version
