"""Each private torch name that the package uses still does what it is used for."""

import ast
import collections
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.nn.utils import prune
from torch.utils.data import DataLoader, default_collate
from zoo import Marked, marked

from tensorcast import TensorcastError, TypedTensor
from tensorcast._base import torch_private

# Private names of Python and of other libraries, in the modules that may use them.
FOREIGN = {
    "*": "_asdict _fields _make _replace",
    "errors": "_getframe",
    "callers": "_getframe",
    "objects": "_attrs_cached_hash",
    "libraries": "_batch _cache _consolidated _device _is_locked _is_memmap _is_non_tensor "
    "_is_shared _is_tensorclass _key _last_op _locked_schema _memmap_prefix _non_tensordict "
    "_tensordict _encodings _quantized_keys",
    "loaders": "_snapshot _worker_snapshots",
    "samplers": "_batch_sampler",
    "fastai": "_cache _pending _resolved _resolver _DataLoader__idxs _device _get_sz _tensor_cls",
    "accelerate": "_is_accelerate_prepared _drop_last _prepare_one",
    "lightning": "_accelerator_connector _active_loop _combined_loader _dataloader "
    "_current_fx_name _data_connector _prepare_dataloader _num_iter_calls",
    "transformers": "_eval_dataloaders",
    "optimizers": "_original_forward _strategy",
    "checkpoints": "_ddp _unit _weight",
    "summary": "_format",
    "randomness": "_bit_generator _inst _rand",
    "decoding": "_MAPMODES _close_exclusive_fp_after_loading _decoder _exclusive_fp _tile_size",
    "moves": "_log_ratio",
    "draws": "_apply_transform",
    "encoding": "_applied_operations _decoder _exif _fp",
    "locks": "_at_fork_reinit",
    "deferring": "_new _readonly",
    "operations": "_new",
    "colour": "_new",
    "arrays": "_Image_fromarray",
    "spawning": "_extra_reducers _forkserver _preload_modules",
    "trials": "_forkserver",
}


def private_names(source):
    "The private names that `source` reads or spells out, and those that it defines."
    used, defined = set(), set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            (defined if isinstance(node.ctx, ast.Store) else used).add(node.attr)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            used.add(node.value)
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            names = [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
            if not getattr(node, "level", 0) and not names[0].startswith("tensorcast"):
                used.update(".".join(names).split("."))
    used = {name for name in used if re.fullmatch(r"_(?!tensorcast)[a-zA-Z]\w+|_C", name)}
    return used, defined


@pytest.mark.parametrize(
    "source",
    [
        "name.startswith('_flat_weight')",
        "module._parameters",
        "getattr(x, '_version')",
        "torch._C.Size",
        "from torch.utils import _pytree",
        "import torch._dynamo",
    ],
)
def test_every_form_of_private_name_is_seen(source):
    assert len(private_names(source)[0]) == 1


def test_no_other_module_reaches_into_torch():
    files = Path(torch_private.__file__).parents[1].rglob("*.py")
    names = {file: private_names(file.read_text("utf-8")) for file in files}
    exempt = "torch_private", "torch_tracing", "old_names", "_modidx"
    names = {file: found for file, found in names.items() if file.stem not in exempt}
    assert {"loader", "pool", "walk"} < {file.stem for file in names}
    ours = {"_settled", "_options"}.union(*(defined for _, defined in names.values()))
    for module, (used, _) in names.items():
        assert used - ours <= {*FOREIGN["*"].split(), *FOREIGN.get(module.stem, "").split()}, module


MOVED = """
import torch, pytest
from torch import nn
import torch._dynamo
{removal}
import tensorcast as tc
assert tc.to_device({{"x": torch.ones(1)}}, "meta")["x"].is_meta
model = nn.Sequential(nn.Linear(1, 1))
tc.cast_forward(model, outputs="bf16")
assert model(torch.ones(1)).dtype == torch.bfloat16
with pytest.raises(tc.TensorcastError, match="{feature}.* relies on a private name"):
    {use}
"""


@pytest.mark.parametrize(
    ("removal", "feature", "use"),
    [
        ("del torch._C._disabled_torch_function_impl", "TypedTensor", "tc.TypedTensor([1]) + 1"),
        ("del torch._C.StorageBase", "unpack", "tc.pack([torch.ones(1)]).unpack()"),
        (
            "del torch._C._dynamo.eval_frame._FrameAction",
            "cast_forward",
            "torch.compile(lambda x: model(x), backend='eager')(torch.ones(1))",
        ),
        (
            "del torch._disable_dynamo, nn.Module._replicate_for_data_parallel",
            "DataParallel",
            "tc.DataParallel(model, ['cpu', 'cpu'])(torch.ones(2, 1))",
        ),
    ],
    ids=["TypedTensor", "pack", "compiled cast_forward", "DataParallel"],
)
@pytest.mark.slow
def test_a_name_that_moved_breaks_only_its_feature(removal, feature, use):
    program = MOVED.format(removal=removal, feature=feature, use=use)
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_subclass_names():
    x = marked()
    with torch_private.subclasses_off():
        assert type(x + 1) is torch.Tensor
    assert type(torch_private.call_plainly(torch.add, (), (x,), {"other": 1})) is torch.Tensor
    assert torch_private.as_subclass(x, torch.Tensor).data_ptr() == x.data_ptr()
    assert torch_private.IS_PARAMETER in vars(nn.Parameter(x))
    assert torch_private.IS_PARAMETER not in vars(x)
    assert set(vars(nn.Parameter(x))) | set(vars(nn.Buffer(x))) == torch_private.TORCH_MARKS


def test_pytree_rule():
    rule = torch_private.pytree_rule(collections.deque)
    assert rule.unflatten_fn(*rule.flatten_fn(collections.deque([1]))) == collections.deque([1])
    assert torch_private.pytree_rule(Marked) is None


@pytest.mark.parametrize(("layout", "count"), [("coo", 2), ("csr", 3), ("csc", 3)])
def test_sparse_parts(layout, count):
    parts = torch_private.sparse_parts(
        torch.eye(2).to_sparse(layout=getattr(torch, f"sparse_{layout}"))
    )
    assert (len(parts), parts[-1].tolist()) == (count, [1, 1])


def test_sparse_parts_are_read_without_coalescing():
    repeated = torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (3,), check_invariants=True)
    assert [part.tolist() for part in torch_private.sparse_parts(repeated)] == [[[0, 0]], [1, 2]]


def test_shared_storage():
    storage = torch_private.shared_storage(3)
    assert (storage.is_shared(), storage.tolist()) == (True, [0, 0, 0])
    tail = torch_private.slice_storage(storage, slice(1, 3))
    assert (tail.data_ptr(), tail.nbytes()) == (storage.data_ptr() + 1, 2)


def interruptible(worker):
    "A shell's background job ignores SIGINT."
    signal.signal(signal.SIGINT, signal.default_int_handler)


def test_loader_names():
    loader = DataLoader([1], num_workers=1, persistent_workers=True, worker_init_fn=interruptible)
    iterator = iter(loader)
    assert torch_private.iterates_as_stock(loader)
    assert [name for name in torch_private.PROGRESS if vars(loader).get(name) is iterator] == [
        "_iterator"
    ]
    assert torch_private.kept_iterator(loader) is iterator
    next(iterator)
    assert not torch_private.has_lost_a_worker(iterator)
    os.kill(iterator._workers[0].pid, signal.SIGINT)
    iterator._workers[0].join(10)
    assert torch_private.has_lost_a_worker(iterator)
    iterator = iter(DataLoader([1], num_workers=1))
    torch_private.stop_workers(iterator)
    assert not iterator._workers[0].is_alive()
    assert torch_private.pin_as_stock({"name": "a"}) == {"name": "a"}
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader([1])
    assert torch_private.PROGRESS.items() <= vars(stateful).items()


def test_only_a_loader_with_torchs_iteration_is_stock():
    class Doubling(DataLoader):
        def __iter__(self):
            return (2 * batch for batch in super().__iter__())

    assert not any(map(torch_private.iterates_as_stock, (Doubling([1]), [1])))
    assert torch_private.kept_iterator([]) is None


def test_a_worker_error_is_raised_later():
    try:
        int("x")
    except ValueError:
        wrapped = torch_private.worker_error("while receiving a batch")
    with pytest.raises(ValueError, match="Caught ValueError while receiving a batch"):
        wrapped.reraise()


def test_pinning_calls_a_batchs_own_method():
    custom = SimpleNamespace(pin_memory=lambda: "pinned")
    assert torch_private.pin_as_stock({"batch": custom}) == {"batch": "pinned"}


def test_collate_rules(monkeypatch):
    collation = torch.utils.data._utils.collate
    monkeypatch.setitem(collation.default_collate_fn_map, torch.Tensor, collation.collate_tensor_fn)
    monkeypatch.setattr(collation, "collate_tensor_fn", collation.collate_tensor_fn)
    torch_private.stack_first_with(lambda tensors: torch.zeros(2, 1) if len(tensors) == 2 else None)
    assert [default_collate([torch.ones(1)] * n).sum().item() for n in (2, 3)] == [0, 3]
    assert [*map(torch_private.has_collate_rule, (1, {}))] == [True, False]


@torch_private.constant_when_compiled
def untraceable():
    return len(os.listdir())


def test_compiler_names():
    @torch_private.compiled_only_inline
    def inline(x):
        return x + untraceable()

    outside = torch_private.never_compiled(lambda x: x + 1)
    for function, ops in ((inline, 0), (lambda x: inline(x), 1), (lambda x: outside(x), 0)):
        counter = CompileCounter()
        torch.compile(function, backend=counter)(torch.ones(1))
        assert counter.op_count == ops
    typed = TypedTensor(torch.ones(3))  # It calls `admit_to_graphs`
    assert torch.compile(nn.Linear(3, 1), backend="aot_eager")(typed).shape == (1,)


def test_a_replica_has_its_own_hooks():
    layer = nn.Identity()
    replica = torch_private.blank_replica(layer)
    torch_private.finish_replica(replica)
    replica.register_forward_hook(lambda module, args, output: -output)
    assert (replica(2), layer(2)) == (-2, 2)


def test_derived_attributes():
    pruned = prune.identity(nn.Linear(1, 1), "weight")
    assert [torch_private.is_derived(pruned, name) for name in ("weight", "bias")] == [True, False]
    assert torch_private.is_derived(nn.LSTM(1, 1), "_flat_weights")


def test_optimizer_step_names():
    weight, half = torch.ones(2), torch.zeros(2, dtype=torch.bfloat16)
    torch_private.multiply_all([weight], 3)
    torch_private.copy_all([half], [weight])
    assert (half.dtype, half.tolist()) == (torch.bfloat16, [3, 3])
    assert torch.amp.GradScaler("cpu").state_dict()[torch_private.GROWTH_TRACKER] == 0
    settings = SimpleNamespace(enable=True, throw_on_early_termination=False)
    assert torch_private.is_joining(SimpleNamespace(_join_config=settings))
    with pytest.raises(TensorcastError, match="`weight=` under DDP relies on"):
        torch_private.is_joining(nn.Identity())


def test_module_names():
    model = nn.Sequential(nn.BatchNorm1d(1))
    assert torch_private.unwrap(torch.compile(nn.DataParallel(model))) is model
    assert torch_private.unwrap(nn.DataParallel(torch.compile(model))) is model
    assert [list(part)[:1] for part in torch_private.own_state(model[0])] == [
        ["weight"],
        ["running_mean"],
        [],
    ]
    model.compile()
    replica = torch_private.blank_replica(model)
    torch_private.finish_replica(replica)
    torch_private.own_state(replica)[2]["0"] = nn.Identity()
    assert (replica(5), type(model[0])) == (5, nn.BatchNorm1d)
    version = torch_private.versions_of([model[0].weight])
    model.load_state_dict(model.state_dict())
    assert torch_private.versions_of([model[0].weight]) > version
