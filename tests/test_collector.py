"""The Collector in one process. `collecting.py` has what needs two ranks."""

import dataclasses
import itertools
import pickle
import random
import weakref

import numpy as np
import pytest
import torch
from devices import lazy
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_sequence, unpack_sequence
from torch.testing import assert_close
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset
from torchvision import tv_tensors

from tensorcast import BatchSpec, Collector, DeviceLoader, TensorcastError, collate

pytestmark = pytest.mark.filterwarnings("error:tensorcast")


@dataclasses.dataclass(frozen=True)
class Output:
    scores: torch.Tensor
    names: list


def rows(ids):
    return torch.tensor(ids)[:, None] * torch.ones(3)


def detections(ids):
    return [{"boxes": torch.full((100, 4), float(i)), "score": i / 2} for i in ids]


# What a model might return for the samples `ids`.
OUTPUTS = {
    "tensor": rows,
    "array": lambda ids: rows(ids).numpy(),
    "strings": lambda ids: [str(i) for i in ids],
    "string array": lambda ids: np.array(["x" * i for i in ids]),
    "tuple": lambda ids: (rows(ids), torch.tensor(ids), tuple(map(str, ids))),
    "nested": lambda ids: {"a": {"b": rows(ids), "none": None}, "split": "val", "n": 3},
    "dataclass": lambda ids: Output(rows(ids), [str(i) for i in ids]),
    "detections": detections,
    "beside detections": lambda ids: {"found": detections(ids), "y": torch.tensor(ids)},
    "ragged list": lambda ids: [torch.ones(i + 1, 2) for i in ids],
    "layers": lambda ids: {"hidden": (rows(ids), rows(ids) + 1, rows(ids) + 2)},
    "recurrent state": lambda ids: (rows(ids), rows(ids).expand(4, -1, -1)),
    "padded": lambda ids: pad_sequence([torch.full((i + 1,), i) for i in ids], True, -1),
    "padded array": lambda ids: pad_sequence([torch.ones(i + 1) for i in ids], True, -1).numpy(),
    "sparse": lambda ids: rows(ids).to_sparse(),
    "subclass": lambda ids: tv_tensors.Mask(rows(ids)),
    "bfloat16": lambda ids: rows(ids).bfloat16(),
}


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(found, Output):
        assert_same(vars(found), vars(expected))
    elif isinstance(found, dict):
        assert_same(list(found.items()), list(expected.items()))
    elif isinstance(found, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif torch.is_tensor(found):
        assert_close(found.to_dense(), expected.to_dense(), rtol=0, atol=0)
    else:
        assert np.array_equal(found, expected)


def collected(loader, model, **options):
    collector = Collector(loader, **options)
    for ids in loader:
        collector.add(model(ids.tolist()))
    return collector.result()


@pytest.mark.parametrize("size", [2, 3, 4, 6])
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("name", OUTPUTS)
def test_an_epoch_equals_one_large_batch(name, shuffle, size):
    loader = DataLoader(range(11), size, sampler=DistributedSampler(range(11), 1, 0, shuffle))
    assert_same(collected(loader, OUTPUTS[name], pad=-1), OUTPUTS[name](list(range(11))))


@pytest.mark.parametrize("name", sorted(OUTPUTS.keys() - {"recurrent state", "layers"}))
def test_without_a_loader_or_sizes(name):
    collector = Collector(pad=-1)
    for ids in ([0, 1, 2, 3], [4, 5, 6, 7], [8]):
        collector.add(OUTPUTS[name](ids))
    assert_same(collector.result(), OUTPUTS[name](list(range(9))))


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.sampled_from(sorted(OUTPUTS)), st.permutations(range(9)), st.randoms())
def test_any_order(name, order, shuffler):
    ids, collector = order, Collector(pad=-1)
    cuts = [0, 1, *sorted(shuffler.sample(range(3, 9), 2)), 9]
    for start, stop in itertools.pairwise(cuts):
        collector.add(OUTPUTS[name](ids[start:stop]), ids=np.array(ids[start:stop]))
    assert_same(collector.result(), OUTPUTS[name](list(range(9))))


def test_a_language_models_output():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=9, n_embd=4, n_layer=1, n_head=1)
    model, collector = transformers.GPT2LMHeadModel(config).eval(), Collector(pad=0, mean="loss")
    with pytest.raises(TensorcastError, match="use_cache=False"):
        collector.add(model(torch.randint(9, (2, 3))), ids=[2, 1])
    outputs = [
        model(ids, labels=ids, output_hidden_states=True, use_cache=False)
        for ids in (torch.randint(9, (2, 3)), torch.randint(9, (1, 5)))
    ]
    collector.add(outputs[0], ids=[2, 1]), collector.add(outputs[1], ids=[0])
    result = collector.result()
    assert (type(result), result.past_key_values) == (type(outputs[0]), None)
    assert result["logits"] is result.logits
    assert_close(result.loss, (2 * outputs[0].loss + outputs[1].loss) / 3)
    assert_close(result.logits[1:, :3], outputs[0].logits.flip(0))
    assert [x.shape for x in result.hidden_states] == [(3, 5, 4)] * 2


def test_each_monai_sample_keeps_its_metadata():
    data = pytest.importorskip("monai.data")
    scans = [
        data.MetaTensor(torch.full((1, 2, 2), i), torch.eye(4) * (i + 1), {"file": str(i)})
        for i in range(5)
    ]
    collector = Collector()
    for ids in ([4, 1], [0, 3], [2]):
        batch = data.list_data_collate([scans[i] for i in ids]) * 2
        collector.add({"mask": batch}, ids=ids)
        batch.meta["file"].clear(), batch.affine.zero_()
    samples = data.decollate_batch(collector.result()["mask"])
    found = [(x.meta["file"], x.affine[0, 0].item(), x.max().item()) for x in samples]
    assert found == [(str(i), i + 1, 2 * i) for i in range(5)]


def test_containers_that_know_their_samples():
    graphs, tensordict = map(pytest.importorskip, ("torch_geometric.data", "tensordict"))
    collector = Collector()
    for ids in ([2, 0], [1]):
        output = {
            "packed": pack_sequence([torch.ones(i + 1) for i in ids], enforce_sorted=False),
            "graphs": collate([graphs.Data(x=torch.ones(i + 1, 1), num_nodes=i + 1) for i in ids]),
            "table": tensordict.TensorDict({"x": torch.tensor(ids)}, [len(ids)]),
        }
        collector.add(output, ids=ids)
    result = collector.result()
    assert [*map(len, unpack_sequence(result["packed"]))] == [1, 2, 3]
    assert result["graphs"].ptr.tolist() == [0, 1, 3, 6]
    assert result["table"]["x"].tolist() == [0, 1, 2]


def test_a_spec_for_flat_and_shared_fields_can_come_late():
    def model(ids):
        flat = torch.tensor([i for i in ids for _ in range(i)], dtype=torch.int64)
        return {"n": torch.tensor(ids), "flat": flat, "classes": ["cat", "dog"]}

    collector = Collector()
    for ids in ([3, 0, 4], [2, 1]):
        collector.add(model(ids), ids=ids)
    with pytest.raises(TensorcastError, match=r"BatchSpec\.from_batch\(output"):
        collector.result()
    counts = {"flat": lambda output: output["n"]}
    collector.spec = BatchSpec.from_batch(model([1, 2, 3]), counts=counts, shared="classes")
    assert_same(collector.result(), model([0, 1, 2, 3, 4]))
    with pytest.raises(TensorcastError, match="has 2 samples, but its output has 1"):
        collector.add(model([1]), size=2)


def test_add_keeps_nothing_of_the_output():
    weight, collector = torch.ones(4, 1000, requires_grad=True), Collector()
    x, array, names = weight * 2, np.ones((4, 1000)), list("abcd")
    alive = [weakref.ref(x.untyped_storage()), weakref.ref(array)]
    far = torch.arange(4).to(lazy())
    collector.add({"x": x[:, 0], "array": array[:, 0], "names": names, "far": far})
    x.detach().zero_(), array.fill(0), names.clear()
    del x, array
    assert [each() for each in alive] == [None, None]
    result = collector.result()
    assert (result["x"].tolist(), result["x"].requires_grad) == ([2] * 4, False)
    assert (result["array"].tolist(), result["names"]) == ([1] * 4, list("abcd"))
    assert result["far"].is_cpu
    result["x"].zero_()
    assert collector.result()["x"].tolist() == [2] * 4


@pytest.mark.parametrize(
    "scalar", [float, torch.tensor, np.float32, lambda x: torch.tensor([x]).bfloat16()]
)
def test_means_are_weighted_by_samples(scalar):
    for make, mean, get in [
        (lambda x, y: {"loss": x, "y": y}, "loss", lambda r: r["loss"]),
        (lambda x, y: (x, y), "^0", lambda r: r[0]),
        (lambda x, y: {"all": {"a": x, "b": [x, x]}, "y": y}, "all", lambda r: r["all"]["b"][1]),
    ]:
        collector = Collector(mean=mean)
        for size, value in ((3, 1.0), (1, 5.0)):
            collector.add(make(scalar(value), torch.ones(size, 2)))
        assert float(get(collector.result())) == 2


def test_an_output_of_scalars_only():
    for output, mean in ((lambda x: x, "^"), (lambda x: (x, x), "*")):
        collector = Collector(DataLoader(range(3), 2), mean=mean)
        collector.add(output(1.0)), collector.add(output(4.0))
        assert collector.result() == output(2.0)
    with pytest.raises(TensorcastError, match="Give `add` the `size`"):
        Collector(mean="loss").add({"loss": 1.0})


@pytest.mark.parametrize(
    ("make", "pattern"),
    [
        (lambda x: {"stats": {"loss": x}, "y": torch.ones(2)}, "^stats.loss"),
        (lambda x: (torch.tensor(x), torch.ones(2, 3)), "^0"),
        (lambda x: [np.float64(x), torch.ones(2, 3)], "^0"),
    ],
)
def test_a_scalar_that_differs_is_refused_at_once_and_the_remedy_works(make, pattern):
    collector = Collector()
    collector.add(make(1.0)), collector.add(make(1.0))
    with pytest.raises(TensorcastError) as caught:
        collector.add(make(3.0))
    assert f'mean="{pattern}"' in str(caught.value)
    assert "4" in str(tuple(collector.result()["y" if "s" in pattern else 1].shape))
    collector = Collector(mean=pattern)
    collector.add(make(1.0)), collector.add(make(3.0))
    result = collector.result()
    assert (result["stats"]["loss"] if "s" in pattern else result[0]) == 2


class Stream(IterableDataset):
    def __iter__(self):
        return iter([3, 1, 2, 0, 4])


def test_which_loaders_give_the_order():
    stateful = pytest.importorskip("torchdata.stateful_dataloader")
    data, order = torch.arange(5), [3, 1, 2, 0, 4]
    sampler = stateful.sampler.StatefulDistributedSampler(data, 1, 0)
    for loader in (
        DataLoader(data, 2, sampler=order),
        DataLoader(data, batch_sampler=[order[:1], order[1:]]),
        DataLoader(data, None, sampler=BatchSampler(order, 2, False)),
        DeviceLoader(DataLoader(data, 2, sampler=order, num_workers=1), "cpu"),
        stateful.StatefulDataLoader(data, 2, sampler=sampler),
    ):
        assert collected(loader, torch.tensor).tolist() == [0, 1, 2, 3, 4]
    for loader in (DataLoader(Stream(), 2), list(torch.tensor(order).split(2))):
        assert collected(loader, torch.tensor).tolist() == order


def test_a_shuffled_loader_gives_sizes_and_its_random_state_is_left_alone():
    loader = DataLoader(range(8), 4, shuffle=True)
    torch.manual_seed(1)
    expected, state = torch.cat(list(loader)).tolist(), (torch.get_rng_state(), random.getstate())
    torch.manual_seed(1)
    assert [2 * each["score"] for each in collected(loader, detections, in_order=False)] == expected
    assert (torch.equal(torch.get_rng_state(), state[0]), random.getstate()) == (True, state[1])


def test_epochs_micro_batches_and_a_break():
    sampler = DistributedSampler(range(7), 1, 0)
    loader = DataLoader(range(7), 4, sampler=sampler)
    collector = Collector(loader)
    for epoch in range(3):
        collector.reset()
        sampler.set_epoch(epoch)
        for batch in loader:
            for part in batch.split(3):
                collector.add(part, size=len(part))
        assert collector.result().tolist() == list(range(7))
    with pytest.raises(TensorcastError, match="reset"):
        collector.add(batch)
    collector.reset()
    collector.add(first := next(iter(loader)))
    with pytest.raises(TensorcastError, match="4 of a rank's 7 samples"):
        collector.result()
    collector.stops_early = True
    assert collector.result().tolist() == sorted(first.tolist())


def test_empty_batches_and_string_ids():
    collector = Collector(mean="loss")
    for ids in (["b"], [], ["c", "a"]):
        y = torch.tensor([ord(each) for each in ids])
        collector.add({"y": y, "loss": y.float().mean()}, ids=ids)
    assert_same(collector.result(), {"y": torch.tensor([97, 98, 99]), "loss": torch.tensor(98.0)})


def test_repeated_ids_a_typo_and_a_doubtful_dimension():
    collector = Collector()
    collector.add(rows([0, 1]), ids=[0, 1])
    with pytest.raises(TensorcastError, match="the id 1 has come twice"):
        collector.add(rows([2, 3]), ids=[2, 1])
    collector.add(rows([2]), ids=[2])
    assert len(collector.result()) == 3
    with pytest.warns(UserWarning, match="mean='lsos' matches nothing"):
        Collector(mean="lsos").add({"loss": 1, "y": rows([1])})
    collector = Collector()
    collector.add(torch.ones(4, 2, 5), size=2), collector.add(torch.ones(4, 2, 5), size=2)
    with pytest.raises(TensorcastError, match="dim 1 has the batch size"):
        collector.result()


def test_ids_are_not_given_after_a_batch_may_have_been_skipped():
    collector = Collector(loader := DataLoader(range(6), 2))
    for batch in [*loader][::2]:
        collector.add(batch)
    assert collector.result().tolist() == [0, 1, 4, 5]
    with pytest.raises(TensorcastError, match="If batches were skipped"):
        collector.ids()


@pytest.mark.parametrize("form", [torch.tensor, np.array, lambda x: torch.tensor(x)[:, None]])
def test_a_mean_of_each_samples_loss(form):
    loader = DataLoader(range(7), 3, sampler=[6, 0, 3, 1, 5, 2, 4])
    collector = Collector(loader, mean="loss")
    for batch in loader:
        collector.add({"loss": form([float(each**2) for each in batch]), "y": batch})
        collector = pickle.loads(pickle.dumps(collector))
    assert float(collector.result()["loss"]) == 13
    with pytest.raises(TensorcastError, match="2 values in a batch of 3"):
        Collector(loader, mean="^").add(form([1.0, 2.0]))
    with pytest.raises(TensorcastError, match="`weight` is for a batch's one number"):
        Collector(mean="^").add(form([1.0, 2.0]), weight=5)


def test_parts_that_are_shared_take_linear_time():
    tree = torch.ones(2)
    for _ in range(40):
        tree = {"a": tree, "b": tree}
    (collector := Collector()).add(tree, size=2)
    collector.add(tree, size=2)
    for joined in (collector.result(), collate([tree, tree])):
        for _ in range(40):
            joined = joined["b"]
        assert joined.numel() == 4


def filled(*batches, **options):
    collector = Collector(**options)
    for output, arguments in batches:
        collector.add(output, **arguments)
    return collector


LOOP = [torch.ones(1)]
LOOP.append(LOOP)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Collector(nn.Linear(1, 1)), "must be a loader"),
        (lambda: Collector([DataLoader([1], shuffle=True)]), "must be one loader"),
        (lambda: Collector(pad="0"), "takes a number"),
        (lambda: Collector(spec={}), "expected a BatchSpec"),
        (lambda: Collector().result(), "nothing was added"),
        (lambda: Collector().add([1], size=-1), "whole number"),
        (lambda: Collector().add([1], ids=3), "must list"),
        (lambda: Collector().add([1], ids=[0.5]), "must list"),
        (lambda: Collector().add([1], ids=[0], size=2), "1 `ids` for 2"),
        (lambda: Collector().add(LOOP), "contains itself"),
        (lambda: Collector(mean="y").add({"y": torch.ones(2, 3)}), "At `y`.*shape"),
        (lambda: filled(([1], {})).result(rank=1), "no rank 1"),
        (lambda: filled(([1], {"ids": [0]}), ([1], {})).result(), "only some"),
        (lambda: filled(([1], {"ids": [0]}), ([1], {"ids": ["a"]})).result(), "cannot be sorted"),
        (lambda: filled((torch.ones(5), {"size": 4})).result(), "4 samples, but their outputs"),
        (lambda: filled((detections([1, 2]), {"size": 2}), mean="score").result(), "`mean` m|spec"),
        (lambda: filled(({"a": [1]}, {}), ({"b": [1]}, {})).result(), "different entries"),
        (lambda: filled((rows([1]), {}), (torch.ones(1, 4), {})).result(), "pad=value"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(TensorcastError, match=message):
        call()


def test_an_empty_batch_of_unknown_size_stays_out_of_a_mean():
    collector = Collector(mean="loss")
    for losses in (torch.ones(2), torch.ones(0), torch.full((1,), 4.0)):
        collector.add({"losses": losses, "loss": losses.mean()})
    assert collector.result()["loss"] == 2


def test_a_repeat_is_found_when_ids_are_tuples_of_tensors():
    collector = Collector()
    ids = [tuple(row) for row in torch.tensor([[0, 1], [0, 0], [0, 1]])]
    collector.add(["b", "a"], ids=ids[:2])
    with pytest.raises(TensorcastError, match="has come twice"):
        collector.add(["c"], ids=ids[2:])
    assert collector.result() == ["a", "b"]


@pytest.mark.filterwarnings("ignore:'set_vital'")
def test_a_pass_that_began_before_accelerate_set_its_sampler_is_not_replayed():
    from accelerate.data_loader import prepare_data_loader

    generator = torch.Generator().manual_seed(0)
    stock = DataLoader(range(7), 2, shuffle=True, num_workers=1, generator=generator)
    loader = prepare_data_loader(stock, use_seedable_sampler=True, use_stateful_dataloader=True)
    for epoch in range(2):
        collector, arrived = Collector(loader, in_order=epoch > 0), []
        for batch in loader:
            collector.add(batch)
            arrived += batch.tolist()
        assert collector.result().tolist() in ([*range(7)], None if epoch else arrived)


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.uint64])
@pytest.mark.parametrize("shape", [(), (1,)])
def test_wide_unsigned_integers_are_put_in_order(dtype, shape):
    collector = Collector()
    for ids in ([2, 0], [1]):
        values = torch.tensor([65535 - each for each in ids], dtype=dtype)
        collector.add(values.reshape(-1, *shape), ids=ids)
    result = collector.result()
    assert (result.dtype, result.flatten().tolist()) == (dtype, [65535, 65534, 65533])


def test_a_perplexity_over_tokens_equals_that_of_one_large_batch():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=9, n_embd=4, n_layer=1, n_head=1, use_cache=False)
    model = transformers.GPT2LMHeadModel(config).eval()
    texts = [torch.randint(9, (n,)) for n in (2, 1, 30, 25, 1)]  # The last predicts nothing
    data = [{"input_ids": x, "attention_mask": torch.ones_like(x), "labels": x} for x in texts]
    pad = lambda rows: collate(rows, pad={"*": 8, "labels": -100})  # noqa: E731
    collector = Collector(mean="loss")
    for batch in DataLoader(data, 2, collate_fn=pad):
        tokens = (batch["labels"][:, 1:] != -100).sum()
        collector.add({"loss": model(**batch).loss}, size=len(batch["labels"]), weight=tokens)
        collector = pickle.loads(pickle.dumps(collector))
    assert_close(collector.result()["loss"], model(**pad(data)).loss)


@pytest.mark.parametrize(
    ("weights", "mean", "message"),
    [
        ([1, None], "^", "only some batches"),
        ([None, 1], "^", "only some batches"),
        ([-1], "^", "cannot be -1"),
        ([torch.tensor(torch.nan)], "^", "cannot be nan"),
        ([torch.ones(2)], "^", "must be a number"),
        ([1], (), "is for a mean"),
    ],
)
def test_a_wrong_weight_is_refused_at_once(weights, mean, message):
    with pytest.raises(TensorcastError, match=message):
        filled(*[(1.0, {"size": 1, "weight": each}) for each in weights], mean=mean)


def test_a_mean_alone_needs_no_order_and_a_vector_does_not_tell_its_own_size():
    collector = Collector(loader := DataLoader(torch.arange(5.0), 2, shuffle=True), mean="loss")
    for batch in loader:
        collector.add({"loss": batch.mean()})
    assert collector.result()["loss"] == 2
    with pytest.raises(TensorcastError, match="Give `add` the `size`"):
        Collector(mean="loss").add({"loss": torch.ones(2)})  # One for each replica, perhaps
