"""The corners of converting a tensor, finding hooks and warning of a second move."""

import gc
import warnings
from functools import wraps
from types import SimpleNamespace

import pytest
import torch
from torch import Tensor, nn

from tensorcast import TensorcastError, TensorcastWarning, Transfer, to_device
from tensorcast._batch.subclasses import alias, with_class
from tensorcast._convert import conversion, hooks, second_move
from tensorcast._convert.conversion import Options

META, MPS = torch.device("meta"), torch.device("mps")


def test_a_copy_is_asynchronous_only_where_later_work_queues_behind_it():
    devices = map(torch.device, ("cuda", "cpu", "mps"))
    assert [Options(device).is_async() for device in devices] == [True, False, False]


def test_a_dtype_that_the_device_lacks():
    options = Options(MPS, may_narrow=True)
    fitting, wide = conversion.Fitting(options), torch.ones(1, dtype=torch.float64)
    with warnings.catch_warnings(action="error"):
        assert [fitting.convert(x).dtype for x in (wide, wide.long())] == [torch.float, torch.long]
    with pytest.raises(TensorcastError, match="mps has no"):
        fitting.sparing(frozenset({"keep_dtype"})).convert(wide)
    with pytest.raises(TensorcastError, match="Choose another"):
        conversion.Conversion(Options(MPS, dtype=torch.double)).apply(torch.ones(1))


def test_only_a_narrowing_cast_comes_before_the_move():
    moved = [
        conversion._move_data(torch.ones(1), META, to, False) for to in (torch.half, torch.double)
    ]
    assert [(x.is_meta, x.dtype) for x in moved] == [(True, torch.half), (True, torch.float)]


def test_an_objects_own_to_gets_non_blocking_if_it_takes_it():
    class Echo:
        def to(self, device, non_blocking=False):
            return device.type, non_blocking

    assert to_device(Echo(), "meta", non_blocking=True) == ("meta", True)


def test_a_subclass_whose_to_drops_its_class_gets_it_back():
    class Scan(Tensor):
        def to(self, device):
            return alias(self, Tensor).to(device)

    moved = to_device(with_class(torch.ones(2), Scan, {"spacing": 2}), "meta")
    assert (type(moved), moved.is_meta, moved.spacing) == (Scan, True, 2)


def test_mistakes_in_a_subclass_of_transfer():
    class Uninitialised(Transfer):
        def __init__(self): ...

    class Forgetful(Transfer):
        def on_after_batch_transfer(self, batch): ...

    with pytest.raises(TensorcastError, match=r"must call `super\(\).__init__"):
        Uninitialised()([])
    with pytest.raises(TensorcastError, match="return batch"):
        Forgetful()([])


def test_a_users_hook_is_found_around_a_default_and_inside_one():
    transfer = Transfer()
    default = transfer.on_before_batch_transfer
    assert hooks.has_no_hooks(transfer)
    assert hooks.users_hook(transfer, hooks.BEFORE) is None
    transfer.on_before_batch_transfer = wrapper = wraps(default)(lambda batch: default(batch))
    assert not hooks.has_no_hooks(transfer)

    @hooks.default_hook
    def adapted(batch):
        return batch

    adapted.__wrapped__ = wrapper
    for owner in (transfer, SimpleNamespace(on_before_batch_transfer=adapted)):
        assert hooks.users_hook(owner, hooks.BEFORE) is wrapper


def test_every_device_shares_the_patterns():
    settled = hooks.settled(Transfer("meta", keep_device="y"))
    assert settled.conversions(torch.device("cpu"), None).whole.patterns is settled.whole.patterns


def test_a_sharded_model_brings_a_warning_of_the_second_move():
    from torch.distributed.fsdp import FSDPModule

    keeping, on_cpu = (hooks.Steps(Transfer(name, keep_device="x")) for name in ("meta", "cpu"))
    gc.collect()
    with warnings.catch_warnings(action="error"):
        second_move.warn_if_fsdp_moves(keeping)
        second_move.warn_of_second_move(on_cpu, "FSDP")
    sharded = type("FSDPLinear", (FSDPModule, nn.Linear), {})  # As `fully_shard` makes it
    with pytest.warns(TensorcastWarning, match="FSDP2 moves its inputs to meta again"):
        second_move.warn_if_fsdp_moves(keeping)
    del sharded  # It would make later tests warn
    gc.collect()
