"""DataParallel, with real replicas in real threads on the CPU."""

import collections
import copy
import dataclasses
import pickle
import sys
import threading
import types
import warnings

import pytest
import torch
from torch import nn
from zoo import Holder, Marked, marked

from tensorcast import BatchSpec, DataParallel, TensorcastError, Transfer
from tensorcast._parallel.replicas import run_in_threads

TWO, THREE = ["cpu"] * 2, ["cpu"] * 3


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


def parallel(function, devices=TWO, **options):
    return DataParallel(Calls(function), devices, **options)


def run(model, x):
    output = model(x)
    return output, torch.autograd.grad(output.square().sum(), list(model.parameters()))


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x.flatten(2))[0]


@pytest.mark.parametrize("n", [1, 2, 7])
@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Sequential(nn.ReLU(True), nn.Conv2d(3, 4, 3), nn.GroupNorm(2, 4), nn.Flatten()),
        lambda: Recurrent(16, 2, batch_first=True),
    ],
)
def test_outputs_and_gradients_equal_one_devices(build, n):
    model, x = build(), torch.randn(n, 3, 4, 4)
    before = x.clone()
    with warnings.catch_warnings(action="error"):
        result = run(DataParallel(model, THREE), x)
    assert torch.equal(x, before)
    torch.testing.assert_close(result, run(model, x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("n", [2, 3])
def test_faster_rcnn(n):
    detection = pytest.importorskip("torchvision.models.detection")
    backbone = nn.Conv2d(3, 8, 8, 8)
    backbone.out_channels = 8
    anchors = detection.rpn.AnchorGenerator(((16,),), ((1.0,),))
    model = detection.FasterRCNN(
        backbone,
        3,
        32,
        32,
        rpn_anchor_generator=anchors,
        box_score_thresh=0,
        rpn_post_nms_top_n_test=5,
    ).eval()
    images = [torch.rand(3, 32, 32) for _ in range(n)]

    def outcome(module):
        output = module(images)
        score = sum(found["scores"].sum() for found in output)
        return output, torch.autograd.grad(score, backbone.weight)

    result = outcome(DataParallel(model, TWO, samples="^"))
    assert len(result[0][0]["boxes"]) > 0
    torch.testing.assert_close(result, outcome(model), rtol=1e-4, atol=1e-4)

    targets = [{"boxes": torch.tensor([[1.0, 1, 20, 20]]), "labels": torch.tensor([1])}] * n
    losses = DataParallel(model.train(), TWO)(images, targets)
    assert [loss.shape for loss in losses.values()] == [(2,)] * 4


def test_it_is_a_drop_in():
    model = nn.Linear(2, 2)
    ours, torchs = DataParallel(model, TWO, "cpu", 0), nn.DataParallel(nn.Linear(2, 2))
    torchs.load_state_dict(ours.state_dict()), ours.load_state_dict(torchs.state_dict())
    assert (ours.module, isinstance(ours, nn.DataParallel)) == (model, True)
    assert copy.deepcopy(ours)(torch.ones(3, 2)).shape == (3, 2)
    alone = parallel(lambda x: x.sum(), ["cpu"])
    assert type(alone.mean(alone(marked()))) is torch.Tensor
    assert parallel(lambda x: x.cumsum(1), dim=1)(torch.ones(1, 4)).tolist() == [[1, 2, 1, 2]]
    assert parallel(lambda: "no samples")() == "no samples"
    assert parallel(lambda x: x, output_device="meta")(torch.ones(2)).is_meta


def test_what_replicas_get():
    seen, barrier = [], threading.Barrier(2, timeout=30)

    def record(x, **rest):
        barrier.wait()
        seen.append(types.SimpleNamespace(x=x, **rest))

    log, options, holder = collections.deque(), {"empty": []}, Holder(torch.arange(3), 1, "a")
    weights = torch.ones(5)
    model = parallel(record, shared="w")
    assert (
        model(marked(3), names=list("abc"), log=log, options=options, holder=holder, w=weights)
        is None
    )
    a, b = sorted(seen, key=lambda shard: shard.names)
    assert (a.x.tolist(), type(a.x), b.names, b.holder.x.tolist()) == (
        [0, 1],
        torch.Tensor,
        ["c"],
        [2],
    )
    assert a.log is b.log is log
    assert a.options == b.options == options
    assert len({id(o["empty"]) for o in (a.options, b.options, options)}) == 3
    assert a.w.tolist() == b.w.tolist() == weights.tolist()


@dataclasses.dataclass
class Output:
    logits: torch.Tensor
    loss: torch.Tensor
    kind: str


@pytest.mark.parametrize("n", [2, 4, 5])
def test_outputs(n):
    x = torch.arange(float(n))[:, None]
    result = parallel(lambda x: Output(x, x.sum(), "logits"))(x)
    assert (result.logits.tolist(), result.loss.shape, result.kind) == (x.tolist(), (2,), "logits")
    assert [y.shape for y in parallel(lambda x: (x.sum(), x.sum()))(x)] == [(2,), (2,)]
    assert [len(y) for y in parallel(lambda x: (x, x.repeat(3, 7)))(x)] == [n, 3 * n]
    assert parallel(lambda x: [str(int(row)) for row in x])(x) == [str(i) for i in range(n)]
    found = parallel(lambda x: [{"boxes": row.expand(len(x), 4)} for row in x])(x)
    assert [int(each["boxes"][0, 0]) for each in found] == list(range(n))


def test_outputs_that_need_a_pattern():
    x = torch.ones(4, 3)
    for function, message, remedy, expected in [
        (lambda x: {"h": (x, x)}, "output_fields", {"output_fields": "h"}, 2),
        (lambda x: {"h": (x, x)}, "output_samples", {"output_samples": "h"}, 4),
        (lambda x: {"h": (x.flatten(),) * 2}, "output_fields", {"output_fields": "h"}, 2),
        (lambda x: {"h": [{"x": x}] * 2}, "output_fields", {"output_fields": "h"}, 2),
        (lambda x: {"h": (8, 8, 8)}, "3 entries", {"output_fields": "h"}, 3),
    ]:
        with pytest.raises(TensorcastError, match=message):
            parallel(function)(x)
        assert len(parallel(function, **remedy)(x)["h"]) == expected
    with pytest.raises(TensorcastError, match="differs"):
        parallel(lambda x: str(len(x)))(x[:3])


@pytest.mark.parametrize("as_hooks", [False, True])
def test_a_models_hook_runs_on_each_replica_with_its_shard(as_hooks):
    calls = []

    class Model(nn.Module):
        def transfer_batch_to_device(self, batch, device):
            calls.append((self is not model, type(batch.x), len(batch.x), device.type))
            return batch

        def forward(self, batch):
            return batch.x

    model = Model()
    transfer = Transfer(dtype="bf16", hooks=model if as_hooks else None)
    batch = Holder(marked(3), 1, "a")
    assert DataParallel(model, TWO, transfer=transfer)(batch).dtype == torch.bfloat16
    assert sorted(calls, key=str) == [(True, Marked, 1, "cpu"), (True, Marked, 2, "cpu")]
    assert type(DataParallel(model, TWO, transfer=False)(batch)) is Marked
    assert len(calls) == 2


def test_hooks_see_the_batch_as_it_was_passed():
    forms = []

    class Look(Transfer):
        def on_before_batch_transfer(self, batch):
            forms.append(type(batch))
            return batch

    model, x = parallel(lambda *args, **kwargs: None, transfer=Look()), torch.ones(1)
    model(x), model(x, x), model(a=x), model(x, a=x)
    assert forms == [torch.Tensor, tuple, dict, tuple]
    hooks = types.SimpleNamespace(on_after_batch_transfer=lambda batch: x)
    with pytest.raises(TensorcastError, match="in the form that it was given"):
        parallel(max, transfer=Transfer(hooks=hooks))(x, a=x)


def test_the_first_replicas_buffers_persist():
    class Model(nn.BatchNorm1d):
        def forward(self, x):
            self.total = self.total + x.sum()
            return super().forward(x)

    model, x = Model(1), torch.arange(4.0)[:, None]
    model.register_buffer("total", torch.zeros(()))
    alone = copy.deepcopy(model)
    DataParallel(model, TWO)(x), alone(x[:2])
    torch.testing.assert_close(model.state_dict(), alone.state_dict())


@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_spectral_norm_trains_as_on_one_device(norm):
    def trained(wrap):
        torch.manual_seed(0)
        model = nn.Sequential(norm(nn.Linear(5, 5)))
        wrapped, optimizer = wrap(model), torch.optim.SGD(model.parameters(), 0.1)
        for x in torch.rand(4, 6, 5):
            optimizer.zero_grad()
            wrapped(x).square().mean().backward()
            optimizer.step()
        return model.state_dict()

    with warnings.catch_warnings(action="error"):
        result = trained(lambda model: DataParallel(model, THREE))
    torch.testing.assert_close(result, trained(lambda model: model))


def test_a_lost_update_is_refused():
    class Counts(nn.Module):
        count = 0

        def forward(self, x):
            self.count += 1
            return x

    with pytest.raises(TensorcastError, match=r"scratch=.0\.count"):
        DataParallel(nn.Sequential(Counts()), TWO)(torch.ones(2))
    assert len(DataParallel(nn.Sequential(Counts()), TWO, scratch="*.count")(torch.ones(2))) == 2


@pytest.mark.filterwarnings("error")
def test_a_model_of_transformers_may_set_its_private_attributes():
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**sizes)).eval()
    batch = {"input_ids": torch.ones(4, 3).long(), "output_hidden_states": True}
    torch.testing.assert_close(DataParallel(model, TWO)(**batch).logits, model(**batch).logits)


@pytest.mark.parametrize("size", [1, 6, 7])
def test_python_numbers_are_stacked_unless_a_spec_calls_them_shared(size):
    def forward(x):
        return {"y": x, "correct": int(x.sum()), "sum": 0.1 * len(x), "classes": 10}

    result = (model := parallel(forward))(torch.ones(size))
    assert result["correct"].tolist() == model.shard_sizes
    assert result["sum"].tolist() == [0.1 * each for each in model.shard_sizes]
    spec = BatchSpec.from_batch(forward(torch.ones(3)), shared="classes")
    result = parallel(forward, output_spec=pickle.loads(pickle.dumps(spec)))(torch.ones(size))
    assert (result["correct"].sum(), type(result["classes"])) == (size, int)


def test_modes_reach_the_replicas():
    def modes(x):
        grad, inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        return {"grad": grad, "inference": inference, "dtype": str((x @ x.T).dtype)}

    model, x = parallel(modes), torch.ones(2, 2)
    assert model(x) == modes(x)
    for mode in (torch.no_grad(), torch.inference_mode(), torch.autocast("cpu", torch.float16)):
        with mode:
            assert model(x) == modes(x)


def test_methods_stored_on_the_instance_run_on_the_replica():
    class Model(nn.Module):
        def which(self, x):
            return self is model

    model = Model()
    model.forward = model.which
    assert DataParallel(model, TWO)(torch.ones(2)) is False
    model.forward = lambda x: x
    with pytest.raises(TensorcastError, match="tied to the original"):
        DataParallel(model, TWO)(torch.ones(2))


def test_errors():
    with pytest.raises(ZeroDivisionError) as caught:
        parallel(lambda x: 1 / (len(x) - 1))(torch.ones(3))
    assert caught.value.__notes__ == ["tensorcast: raised in replica 1 on cpu"]
    with pytest.raises(TensorcastError, match="must list devices"):
        parallel(max, "cpu")
    with pytest.raises(TensorcastError, match="`weight` is on meta"):
        DataParallel(nn.Linear(1, 1, device="meta"), TWO)(torch.ones(2, 1))
    with pytest.raises(TensorcastError, match="TorchScript"):
        DataParallel(torch.jit.script(nn.ReLU()), TWO)(torch.ones(2))
    model = parallel(lambda x: x)
    with pytest.raises(TensorcastError, match="one value for each of 2"):
        model.mean(model(torch.ones(3)))


def test_a_language_model_and_its_cache():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=9, n_embd=8, n_layer=2, n_head=2)
    model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.randint(9, (3, 4))
    wrapped = DataParallel(model, TWO)
    result, expected = wrapped(input_ids=ids, labels=ids), model(input_ids=ids, labels=ids)
    torch.testing.assert_close(wrapped.mean(result.loss), expected.loss)
    torch.testing.assert_close([*result.past_key_values], [*expected.past_key_values])


def siamese(rows):
    ids = torch.tensor(rows)[:, None].expand(-1, 7)
    return [{"ids": ids}, {"ids": -ids}], torch.tensor(rows)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("last", [1, 2])
def test_the_last_batch_is_read_as_the_earlier_ones_were(last):
    def forward(sides, y):
        return sides[0]["ids"] - sides[1]["ids"], [y]

    spec = BatchSpec.from_collate(siamese, [1, 2])
    output_spec = BatchSpec.from_batch(forward(*siamese([1, 2, 3])))
    told = pickle.loads(pickle.dumps((spec, output_spec)))
    for model, sizes in (
        (parallel(forward), [6, 5, last, 6]),
        (parallel(forward, spec=told[0], output_spec=told[1]), [last, 4]),
    ):
        for size in sizes:
            batch = siamese(list(range(size)))
            torch.testing.assert_close(model(*batch), forward(*batch))


def test_without_an_earlier_batch_a_doubt_is_refused():
    with pytest.raises(TensorcastError, match="At `0`: this sequence could be"):
        parallel(lambda sides, y: y)(*siamese([1, 2]))


@pytest.mark.filterwarnings("error")
def test_memory_holds_only_for_the_same_structure():
    model = parallel(lambda batch: torch.tensor([len(batch)]))
    assert model([torch.ones(2 + n, 3) for n in range(5)]).tolist() == [3, 2]
    assert model([torch.ones(3, 3)] * 3).tolist() == [2, 1]
    assert model([torch.ones(4, 3), torch.ones(4)]).tolist() == [2, 2]


def test_a_recurrent_state():
    gru = nn.GRU(3, 5, 2, batch_first=True)
    model, x = DataParallel(gru, TWO), torch.rand(7, 9, 3)
    for size in (6, 4):
        with pytest.raises(TensorcastError, match=r'dims={"\^1": 1}'):
            model(x[:size])
    spec = BatchSpec.from_batch(gru(x), dims={"^1": 1})
    with warnings.catch_warnings(action="error"):
        torch.testing.assert_close(DataParallel(gru, TWO, output_spec=spec)(x[:4]), gru(x[:4]))
        for size in (7, 6, 4, 2, 1):  # Unequal shards show where the samples are
            torch.testing.assert_close(model(x[:size]), gru(x[:size]))
    with pytest.raises(TensorcastError, match="by the spec the parts have"):
        parallel(lambda x: x[:1], output_spec=BatchSpec.from_batch(x))(x)


def test_a_spec_from_a_loader_fits_keyword_arguments():
    def collate(rows):
        return collections.UserDict(ids=torch.tensor([rows] * 3), weights=torch.ones(4))

    model = parallel(
        lambda ids, weights: ids[0] * len(weights), spec=BatchSpec.from_collate(collate, [1])
    )
    assert model(**collate([1, 2, 3])).tolist() == [4, 8, 12]
    with pytest.raises(TensorcastError, match="a spec replaces"):
        parallel(max, spec=model.spec, shared="weights")


@pytest.mark.filterwarnings("ignore:tensorcast.*lost with the replica")
def test_hooks_that_replicas_install_stay_on_them():
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(
        vocab_size=9, hidden_size=8, num_hidden_layers=2, num_attention_heads=2, intermediate_size=8
    )
    model, ids = transformers.BertModel(config).eval(), torch.randint(9, (8, 5))
    wrapped = DataParallel(model, TWO)
    results = [wrapped(input_ids=ids, output_hidden_states=True).hidden_states for _ in "12"]
    expected = model(input_ids=ids, output_hidden_states=True).hidden_states
    torch.testing.assert_close(results, [expected] * 2)


def test_each_thread_takes_the_callers_streams_and_its_own_device(monkeypatch):
    local, gpus = threading.local(), [torch.device("cuda", index) for index in range(3)]

    def set_stream(stream):
        local.streams, local.index = {*getattr(local, "streams", ()), stream}, stream[1]

    for name, function in {
        "current_accelerator": lambda check_available=False: torch.device("cuda"),
        "current_stream": lambda device: (threading.current_thread().name, device.index),
        "set_stream": set_stream,
        "set_device_index": lambda index: setattr(local, "index", index),
    }.items():
        monkeypatch.setattr(torch.accelerator, name, function)
    devices, caller = [*gpus[:2], torch.device("cpu")], threading.current_thread().name
    seen = run_in_threads(lambda index: (local.streams, local.index), devices, gpus[2:])
    assert [streams for streams, _ in seen] == [{(caller, index) for index in range(3)}] * 3
    assert [index for _, index in seen[:2]] == [0, 1]


def test_a_used_wrapper_pickles_without_what_it_has_remembered():
    parallel, x = DataParallel(nn.Linear(2, 1), ["cpu", "cpu"]), torch.ones(3, 2)
    output, stored = parallel(x), pickle.dumps(parallel)
    assert not any(name in stored for name in (b"tensorcast._", b"_warned", b"\x07_memory"))
    assert torch.equal(pickle.loads(stored)(x), output)


@pytest.fixture
def torchs_replication(monkeypatch):
    "torch's own `replicate`, as on distinct GPUs, with clones in place of its broadcast."

    def broadcast(tensors, devices, detach=False):
        tensors = [x.detach() if detach else x for x in tensors]
        return [tensors, *([x.clone() for x in tensors] for _ in devices[1:])]

    module = sys.modules["torch.nn.parallel.replicate"]
    monkeypatch.setattr(module, "_get_device_index", lambda device, optional: device)
    monkeypatch.setattr(module, "_broadcast_coalesced_reshape", broadcast)
    monkeypatch.setattr("tensorcast._parallel.replicas._are_distinct_gpus", lambda devices: True)


class Totalling(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 2, bias=False)
        self.register_buffer("assigned", torch.zeros(()))
        self.register_buffer("in_place", torch.zeros(()))

    def forward(self, x):
        self.assigned = self.assigned + 1
        self.in_place.add_(1)
        return self.linear(x)


@pytest.mark.filterwarnings("ignore:.*torch.jit", "error::tensorcast.TensorcastWarning")
@pytest.mark.parametrize("how", ["plain", "whole", "part", "traced", "loaded"])
def test_torchscript_as_on_two_gpus(torchs_replication, how, tmp_path):
    plain = nn.Sequential(nn.Linear(2, 2), nn.Tanh() if how == "traced" else Totalling())
    model = copy.deepcopy(plain)
    if how == "part":
        model[1] = torch.jit.script(model[1])
    elif how == "traced":
        model = torch.jit.trace(model, torch.ones(1, 2))
    elif how != "plain":
        model = torch.jit.script(model)
    if how == "loaded":
        model.save(tmp_path / "model.pt")
        model = torch.jit.load(tmp_path / "model.pt")
    wrapped = DataParallel(model, TWO)
    for x in torch.rand(11, 2).split(5):  # The last batch has one sample
        output, expected = wrapped(x), plain(x)
        torch.testing.assert_close(output, expected)
        (output.sum() + expected.sum()).backward()
    torch.testing.assert_close(dict(model.state_dict()), dict(plain.state_dict()))
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, plain)))


def test_a_hook_must_keep_the_form_of_the_arguments():
    class Flattening(Transfer):
        def on_after_batch_transfer(self, batch):
            return 3

    model = DataParallel(nn.Bilinear(1, 1, 1), TWO, transfer=Flattening())
    with pytest.raises(TensorcastError, match="in the form that it was given") as caught:
        model(torch.ones(2, 1), input2=torch.ones(2, 1))
    assert "tensorcast: raised in replica 0 on cpu" in caught.value.__notes__


def test_without_a_transfer_a_shard_is_only_moved():
    model = DataParallel(nn.Identity(), ["meta", "meta"], transfer=False)
    assert model(torch.ones(2, 3)).is_meta
