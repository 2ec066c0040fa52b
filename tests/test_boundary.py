"""cast_forward."""

import collections
import copy
import dataclasses
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter
from zoo import marked

from tensorcast import DataParallel, TensorcastError, cast_forward, named_tensors, to_dtype
from tensorcast._convert.compiled import TracedConversion
from tensorcast._convert.conversion import Options

HALF, FULL = torch.bfloat16, torch.float32
Pair = collections.namedtuple("Pair", "x boxes")


@dataclasses.dataclass(frozen=True)
class Frozen:
    x: torch.Tensor
    boxes: torch.Tensor


@dataclasses.dataclass(slots=True)
class Slotted:
    x: torch.Tensor
    boxes: torch.Tensor


class Echo(nn.Module):
    def forward(self, x, times=None, *rest, **extra):
        return x, times, rest, extra


def dtypes(batch):
    return [x.dtype for _, x in named_tensors(batch)]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def test_arguments_by_position_and_keyword():
    model, one = Echo(), lambda: torch.ones(1)
    cast_forward(model, inputs=HALF, keep_dtype=["times", "depth"], keep_type="x")
    with warnings.catch_warnings(action="error"):
        assert dtypes(model(one(), one(), one(), depth=one())) == [HALF, FULL, HALF, FULL]
        assert dtypes(model(times=one(), x=[one(), one() > 0])) == [HALF, torch.bool, FULL]
    x, times, *_ = model(marked(), marked())
    assert (type(x).__name__, type(times)) == ("Marked", torch.Tensor)
    with pytest.raises(TypeError, match="multiple values"):
        model(one(), x=one())


def test_a_glob_warns_only_if_neither_side_matches():
    model = Echo()
    cast_forward(model, inputs=HALF, outputs=FULL, keep_dtype=["^3", "times", "typo"])
    with warnings.catch_warnings(record=True, action="always") as seen:
        model(marked()), model(marked())
    assert ["typo" in str(w.message) for w in seen] == [True]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_casts_with_its_own_weights(duplicate):
    model = nn.Linear(3, 1, bias=False).to(HALF)
    handle = cast_forward(model, inputs=HALF, outputs=FULL, keep_dtype=nn.Parameter)
    model(marked())
    twin = duplicate(model)
    nn.init.zeros_(twin.weight)
    handle.remove()
    assert (twin(marked()).dtype, twin(marked()).abs().sum().item()) == (FULL, 0)
    assert list(twin.state_dict()) == ["weight"]
    cast_forward(twin).remove()
    assert (twin._forward_pre_hooks, twin._forward_hooks, model._forward_hooks) == ({}, {}, {})


def test_twice_and_several():
    models = {"g": Echo(), "d": nn.ModuleDict({"inner": Echo()})}
    stale = cast_forward(models, inputs="fp16")
    first, _ = cast_forward(models, inputs=HALF), cast_forward(models, inputs=HALF)
    stale.remove()
    for model in (models["g"], models["d"]["inner"]):
        assert len(model._forward_pre_hooks) == 1
        assert model(torch.tensor(1e6))[0].item() == pytest.approx(1e6, rel=0.01)
    first.remove()
    assert dtypes(models["g"](torch.ones(1))) == [FULL]


@pytest.mark.parametrize("outside", [False, True])
def test_data_parallel_in_either_order(outside):
    model = Echo()
    parallel = DataParallel(model, ["cpu", "cpu"])
    cast_forward(parallel if outside else model, inputs=HALF, keep_dtype="times")
    assert dtypes(parallel(marked(), marked())) == [HALF, FULL]


def model_output(x, boxes):
    outputs = pytest.importorskip("transformers.modeling_outputs")
    return outputs.BaseModelOutput(last_hidden_state=x, attentions=({"boxes": boxes},))


def encoding(x, boxes):
    return pytest.importorskip("transformers").BatchEncoding({"x": x, "boxes": boxes})


CONTAINERS = [
    lambda x, boxes: [x, {"boxes": boxes, "name": "a"}],
    lambda **items: collections.OrderedDict(items),
    Pair,
    Frozen,
    Slotted,
    model_output,
    encoding,
]


@pytest.mark.parametrize("make", CONTAINERS)
def test_a_part_of_a_model_compiles_once_with_no_graph_break(make):
    model, counter = Echo(), CompileCounter()
    cast_forward(model, inputs=HALF, outputs="fp64", keep_dtype="boxes")
    compiled = torch.compile(lambda batch: model(batch), backend=counter, fullgraph=True)
    for _ in range(3):
        batch = make(x=torch.rand(2), boxes=torch.rand(2))
        result, expected = compiled(batch)[0], model(batch)[0]
        assert type(result) is type(batch)
        for path, x in named_tensors(result):
            assert x.dtype == (FULL if "boxes" in path else torch.float64)
        torch.testing.assert_close(dict(named_tensors(result)), dict(named_tensors(expected)))
    assert counter.frame_count == 1


def test_a_real_transformer_compiles_with_no_graph_break():
    transformers = pytest.importorskip("transformers")
    config = transformers.DistilBertConfig(dim=8, n_heads=2, n_layers=1, hidden_dim=8)
    model = transformers.DistilBertModel(config).to(HALF).eval()
    cast_forward(model, inputs=HALF, outputs=FULL)
    ids = torch.tensor([[30_001, 2]])
    for whole in (model, lambda input_ids: model(input_ids)):
        counter = CompileCounter()
        output = torch.compile(whole, backend=counter, fullgraph=True)(input_ids=ids)
        assert counter.frame_count == 1
    assert output.last_hidden_state.dtype == output[0].dtype == FULL
    assert torch.equal(output[0], model(ids)[0])


def test_aliases_and_other_containers_when_compiled():
    model, x = Echo(), torch.ones(2)
    cast_forward(model, inputs=HALF)
    a, b, *_ = torch.compile(lambda a, b: model(a, b), backend="eager", fullgraph=True)(x, x)
    assert a is b
    assert dtypes(torch.compile(nn.Sequential(model), backend="eager")(collections.deque([x]))) == [
        HALF
    ]


def test_a_fastai_image_works_in_a_compiled_model():
    image = pytest.importorskip("fastai.torch_core").TensorImage(torch.rand(2, 3, 4, 4))

    class Net(nn.Conv2d):
        def forward(self, batch):
            return super().forward(batch["image"]).relu_().flatten(1) + 1

    model, counter = Net(3, 2, 1), CompileCounter()
    cast_forward(model)
    for backend in ("aot_eager", counter):
        torch.compiler.reset()
        result = torch.compile(model, backend=backend)({"image": image})
        assert type(result) is torch.Tensor
        torch.testing.assert_close(result, model({"image": image}))
    assert counter.op_count >= 4


def test_a_container_that_needs_no_cast_is_passed_as_it_is_when_compiled():
    class Collects(nn.Module):
        def forward(self, x, found):
            found.append(x * 2)

    model, found = Collects(), []
    cast_forward(model, inputs=HALF)
    torch.compile(lambda x, found: model(x, found), backend="eager")(torch.ones(1), found)
    assert dtypes(found) == [HALF]


def test_torchscript():
    scripted = torch.jit.script(nn.Linear(3, 1))
    with pytest.raises(TensorcastError, match="Sequential"):
        cast_forward(scripted)
    for model in (nn.Sequential(scripted), torch.jit.trace(nn.Linear(3, 1), torch.ones(3))):
        cast_forward(model, inputs=FULL, outputs=HALF)
        assert model(torch.ones(3).double()).dtype == HALF


@pytest.mark.parametrize("make", CONTAINERS)
def test_the_traced_walk_agrees_with_the_traversal(make):
    x, walk = torch.rand(2), TracedConversion(Options(dtype=HALF), keep_dtype=("boxes",))
    batch = [make(x=x, boxes=torch.rand(2)), x, torch.ones(2, 2).max(0), "name"]
    result, expected = walk(batch), to_dtype(batch, HALF, keep="boxes")
    assert (walk.complete, [*map(type, result)]) == (True, [*map(type, batch)])
    torch.testing.assert_close(dict(named_tensors(result)), dict(named_tensors(expected)))
    walk([marked()])
    assert not walk.complete


@pytest.mark.parametrize("cast_first", [False, True])
def test_a_compiled_model_takes_a_monai_tensor(cast_first):
    x = pytest.importorskip("monai.data").MetaTensor(torch.rand(2, 1, 4, 4))
    model = nn.Conv2d(1, 1, 3)
    compiled = torch.compile(model, backend="aot_eager")
    cast_forward(model if cast_first else compiled)
    result = compiled(x)
    assert type(result) is torch.Tensor
    torch.testing.assert_close(result, model.forward(x.as_tensor()))
