"""TypedTensor: the same work as a plain tensor, and no change to what the caller holds."""

import collections
import copy
import functools
import io
import pickle
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils import _pytree
from torch.utils.data import DataLoader
from zoo import Marked

from tensorcast import TensorcastError, TypedTensor, to_device, to_plain, typed


class Image(TypedTensor):
    pass


class Label(TypedTensor):
    pass


class Crop(Image):
    pass


def work(model, x):
    """The output, the gradients, the graph's nodes by name, and the number of copies."""
    torch.manual_seed(0)
    model.zero_grad()
    with torch.autograd.profiler.profile() as profile:
        output = _pytree.tree_leaves(model(x))[0]
        output.square().mean().backward()
    nodes, stack = set(), [output.grad_fn]
    while stack:
        if (node := stack.pop()) is not None and node not in nodes:
            nodes.add(node)
            stack += [parent for parent, _ in node.next_functions]
    counts = collections.Counter(node.name() for node in nodes)
    counts["copies"] = sum(event.name == "aten::copy_" for event in profile.function_events)
    return output, [p.grad for p in model.parameters()], counts


def resnet50():
    return pytest.importorskip("torchvision").models.resnet50(), torch.rand(2, 3, 64, 64)


def encoder():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    return nn.TransformerEncoder(layer, 2), torch.rand(2, 5, 16)


@pytest.mark.parametrize(
    "build", [resnet50, encoder, lambda: (nn.LSTM(4, 8, 2), torch.rand(5, 2, 4))]
)
def test_the_same_graph_copies_and_values_as_a_plain_tensor(build):
    model, x = build()
    plain, plain_grads, plain_counts = work(model, x)
    output, typed_grads, typed_counts = work(model, Image(x, source="a"))
    assert (type(output), output.source) == (Image, "a")
    assert typed_counts == plain_counts
    torch.testing.assert_close(
        [to_plain(output), typed_grads], [plain, plain_grads], rtol=0, atol=0
    )
    assert work(model, x.as_subclass(Marked))[2] != plain_counts


def test_as_a_mixin_it_keeps_fastais_behaviour_and_loses_the_copies():
    core = pytest.importorskip("fastai.torch_core")

    class FastImage(core.TensorImage, TypedTensor):
        pass

    model, x = resnet50()
    output, _, counts = work(model, FastImage(x, size_hint=64))
    assert counts == work(model, x)[2] != work(model, core.TensorImage(x))[2]
    assert (type(output), output.size_hint) == (FastImage, 64)
    image, mask = FastImage(x, size_hint=64), core.TensorMask(torch.ones(64, 64))
    for result in (image * mask, image[core.TensorCategory([0])], copy.deepcopy(image)):
        assert (type(result), result.size_hint) == (FastImage, 64)
    assert type(mask * image) is core.TensorMask


def sweep():
    """Every function that a subclass can override, called in the ways that two tensors allow."""
    for functions in torch.overrides.get_overridable_functions().values():
        for function in functions:
            name = getattr(function, "__name__", "")
            patched = str(getattr(function, "__module__", "")).startswith("fast")
            if not patched and (not name.startswith("_") or name.startswith("__")):
                yield function


CALLS = [
    lambda f, p, t: f(t),
    lambda f, p, t: f(p, t),
    lambda f, p, t: f(t, p),
    lambda f, p, t: f([p, t]),
    lambda f, p, t: f(t, out=p),
    lambda f, p, t: f(t, t, out=p),
    lambda f, p, t: f(p, t, t),
]


def test_no_op_changes_the_class_of_a_held_tensor():
    ran = images = 0
    with warnings.catch_warnings(action="ignore"):
        for function in sweep():
            for call in CALLS:
                base, plain = torch.eye(2), torch.eye(2)
                image = Image(base, source="a")
                image.grad = grad = torch.eye(2)
                try:
                    result = call(function, plain, image)
                except Exception:
                    result = None
                ran += result is not None
                images += type(result) is Image
                held = [type(x) for x in (base, plain, grad, image)]
                assert held == [torch.Tensor] * 3 + [Image], function
                assert (vars(plain), vars(base), vars(grad)) == ({}, {}, {}), function
    assert ran > 1500
    assert images > 1000


def test_the_named_traps():
    plain, image = torch.ones(2), Image(torch.ones(2))
    assert plain.type_as(image) is plain.add_(image) is torch.add(image, 1, out=plain) is plain
    assert torch.broadcast_tensors(plain, image)[0] is plain
    leaf = Image(torch.ones(2)).clone().requires_grad_()
    seed = torch.ones(2)
    assert torch.autograd.grad(leaf + 1, leaf, seed)[0] is seed
    leaf.sum().backward()
    assert leaf.grad is leaf.grad
    assert type(leaf.grad) is type(image._base) is type(plain) is type(seed) is torch.Tensor


def test_a_function_that_returns_a_stored_tensor():
    stored = [torch.ones(1)]
    one = torch.overrides.wrap_torch_function(lambda x: (x,))(lambda x: stored[0])
    every = torch.overrides.wrap_torch_function(lambda x: (x,))(lambda x: stored)
    assert type(one(Image([1]))) is Image
    assert [type(x) for x in every(Image([1]))] == [Image]
    assert type(stored[0]) is torch.Tensor


def test_who_wins():
    image, label, crop = Image([1.0], a=1), Label([1.0], b=2), Crop([1.0], c=3)
    for result, winner in [
        (image + label, image),
        (label + image, label),
        (torch.ones(1) + label, label),
        (image + crop, crop),
        (torch.cat([torch.ones(1), label, image]), label),
        (torch.add(input=image, other=label), image),
        (torch.ones(1).as_subclass(Marked) + image, image),
        (image.max(0).indices, image),
    ]:
        assert (type(result), vars(result)) == (type(winner), vars(winner))
        assert vars(result) is not vars(winner)


def test_a_class_with_its_own_rules_decides():
    class Doubling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {}) * 2

    other = torch._C.TensorBase.as_subclass(torch.ones(1), Doubling)
    result = Image([1.0], a=1) + other
    assert (type(result), result.a, result.item()) == (Image, 1, 4)
    jagged = torch.nested.nested_tensor([torch.ones(1, 2), torch.ones(2, 2)], layout=torch.jagged)
    assert (Image([2.0, 3.0]) * jagged).values().tolist() == [[2, 3]] * 3
    with pytest.raises(TensorcastError, match="more than its class"):
        Image(jagged)


def saved(x):
    file = io.BytesIO()
    torch.save(x, file)
    with torch.serialization.safe_globals([Image]):
        return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def through_worker(method):
    return lambda x: next(
        iter(DataLoader([x, x], 2, num_workers=1, multiprocessing_context=method))
    )


ROUTES = {
    "index": lambda x: x[torch.tensor([0])][..., :1],
    "to": lambda x: x.to(torch.float64),
    "to_device": lambda x: to_device(x, "meta"),
    "iterate": lambda x: next(iter(x)),
    "collate": lambda x: next(iter(DataLoader([x, x], 2))),
    "fork": through_worker("fork"),
    "spawn": through_worker("spawn"),
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "save": saved,
}


@pytest.mark.parametrize("route", ROUTES)
def test_type_and_metadata_survive(route):
    result = ROUTES[route](Image(torch.ones(2, 2), source="a.png", tags=["cat"]))
    assert (type(result), vars(result)) == (Image, {"source": "a.png", "tags": ["cat"]})
    assert result.is_meta or result.min().item() == 1


def test_a_stored_tensor_still_opens():
    with torch.serialization.safe_globals([TypedTensor]):
        loaded = torch.load(Path(__file__).parent / "stored/typed_tensor.pt", weights_only=True)
    assert (type(loaded), loaded.tolist(), loaded.source) == (TypedTensor, [1, 2], "a.png")


def test_deepcopy_shares_nothing():
    image = Image([1.0], tags=[]).detach().requires_grad_()
    image.sum().backward()
    result = copy.deepcopy(image)
    assert (result.is_leaf, result.requires_grad, result.grad.item()) == (True, True, 1)
    assert result.data_ptr() != image.data_ptr()
    assert result.tags is not image.tags
    with pytest.raises(RuntimeError, match="graph leaves"):
        copy.deepcopy(image * 2)


def test_a_typed_parameter_does_not_make_its_results_parameters():
    parameter = nn.Parameter(Image([1.0], source="a"))
    assert isinstance(parameter, nn.Parameter)
    assert vars(parameter * 2) == {"source": "a"}


def test_formatting_and_slots():
    assert f"{Image(0.25):.1%}" == "25.0%"
    assert f"{Image([1])}" == "Image([1])"
    with pytest.raises(TensorcastError, match="slots"):
        type("Slotted", (TypedTensor,), {"__slots__": ("a",)})


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.slow
def test_compiled(backend):
    torch.compiler.reset()
    model = nn.Sequential(nn.Linear(4, 4), nn.Conv2d(3, 2, 1), nn.ReLU(inplace=True), nn.Flatten())
    x = torch.rand(2, 3, 4, 4)
    expected = work(model, x)[:2]
    result = work(torch.compile(model, backend=backend, fullgraph=True), Image(x, source="a"))[:2]
    torch.testing.assert_close(to_plain(result), expected)


def debugger(frame, event, argument):
    "Reads each frame's variables, which on some Pythons takes a reference to each."
    dict(frame.f_locals)
    return debugger


@pytest.fixture(params=["as it is", "under a debugger", "every result held"])
def counting(request, monkeypatch):
    if request.param == "every result held":
        monkeypatch.setattr(typed, "_UNHELD", -2)
    tracer = sys.gettrace()
    sys.settrace(debugger if request.param == "under a debugger" else tracer)
    yield request.param
    sys.settrace(tracer)


def test_class_and_metadata_do_not_depend_on_the_reference_count(counting):
    image, plain = Image(torch.ones(2, 2), source="a"), torch.ones(2, 2)
    best = image.max(0)
    results = [image + 1, *image.unbind(), *image.split(1), *image.chunk(2), *image, *best]
    results += [
        torch.cat([plain, image]),
        image.sum(dim=0),
        *torch.meshgrid(image[0], indexing="ij"),
    ]
    assert [(type(x), vars(x)) for x in results] == [(Image, {"source": "a"})] * len(results)
    assert best.values is best[0]
    assert torch.broadcast_tensors(plain, image)[0] is plain.add_(image) is plain
    assert type(plain) is torch.Tensor
    leaf = torch.zeros_like(image, requires_grad=True)
    leaf.sum().backward()
    assert (type(leaf), leaf.is_leaf, leaf.grad.sum().item()) == (Image, True, 4)


def test_the_count_is_read_rightly_on_this_python(counting):
    "Only speed depends on it: a result that was not claimed is a view."
    x = Image(torch.ones(2, 2, requires_grad=True))
    names = {result.grad_fn.name() for result in (x * 2, *x.unbind())}
    held = counting == "every result held"
    assert names == ({"AliasBackward0"} if held else {"MulBackward0", "UnbindBackward0"})
    assert held or typed._unheld() == typed._UNHELD


def test_a_cached_property_does_not_pass_to_results():
    class Clip(TypedTensor):
        @functools.cached_property
        def frames(self):
            return len(self)

    clip = Clip(torch.ones(4), source="a")
    assert (clip.frames, clip[:2].frames, clip.split(3)[1].frames) == (4, 2, 1)
    assert vars(to_device(clip, "meta")) == {"source": "a"}
