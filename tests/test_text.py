"""Batches of text, vision-language and medical models: caches, padding and well-known names."""

import copy
import functools
import itertools
import pickle

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader

import tensorcast as tc
from tensorcast import BatchSpec, Collector, TensorcastError, collate, concat, split

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("error::tensorcast.TensorcastWarning")
IDS = torch.randint(1, 9, (3, 5), generator=torch.Generator().manual_seed(0))
SMALL = {"vocab_size": 9, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1}


@functools.cache
def model_of(name):
    torch.manual_seed(0)
    if name == "encoder-decoder":
        config = transformers.T5Config(vocab_size=9, d_model=8, d_kv=4, d_ff=8, num_layers=1)
        return transformers.T5ForConditionalGeneration(config).eval()
    if name == "convolution":
        config = transformers.Lfm2Config(**SMALL, layer_types=["conv", "full_attention"])
        return transformers.Lfm2ForCausalLM(config).eval()
    config = transformers.MistralConfig(**SMALL, sliding_window=3 if name == "sliding" else None)
    return transformers.MistralForCausalLM(config).eval()


@torch.no_grad()
def step(name, ids, start, stop, cache=None, model=None):
    inputs = {"input_ids": ids[:, start:stop]}
    if name == "encoder-decoder":
        inputs = {"input_ids": ids, "decoder_input_ids": ids[:, start:stop]}
    if name == "static" and cache is None:
        cache = transformers.StaticCache(model_of(name).config, max_cache_len=8)
    return (model or model_of(name))(**inputs, past_key_values=cache, use_cache=True)


CACHES = ["dynamic", "sliding", "static", "convolution", "encoder-decoder"]


@pytest.mark.parametrize("name", CACHES)
def test_a_model_goes_on_from_a_cache_that_was_cut_picked_or_joined(name):
    output, expected = step(name, IDS, 0, 4), step(name, IDS, 0, 5).logits[:, 4:]
    parts = split(output, 2)
    cases = [(concat(parts), [0, 1, 2]), (parts[0], [0, 1]), (parts[1], [2])]
    cases += [(tc.take(output, [2, 0]), [2, 0]), (tc.take(output, 1), [1]), (output, [0, 1, 2])]
    for part, rows in cases:  # The original is last, to show that the others did not write to it
        assert_close(step(name, IDS[rows], 4, 5, part.past_key_values).logits, expected[rows])


@pytest.mark.parametrize("name", CACHES)
def test_a_cache_is_copied_only_to_change_device(name):
    output = step(name, IDS, 0, 4)
    cache = output.past_key_values
    assert tc.Transfer("cpu", dtype="bf16")(output).past_key_values is cache
    assert tc.to_device({"past": cache}, "meta", keep="past")["past"] is cache
    moved = tc.Transfer("meta", dtype="bf16")(output).past_key_values
    assert tc.to_device(moved, "meta") is moved
    old, new = (getattr(x, "cross_attention_cache", x).layers[-1] for x in (cache, moved))
    assert (new.keys.is_meta, new.values.is_meta, new.device.type) == (True, True, "meta")
    assert (new.keys.dtype, old.keys.is_cpu, old.device.type) == (torch.float32, True, "cpu")


def test_an_empty_cache_stays_the_callers_own():
    cache = transformers.StaticCache(model_of("static").config, max_cache_len=8)
    assert tc.to_device(cache, "meta") is cache


@pytest.mark.filterwarnings("ignore:tensorcast.*lost with the replica")
@pytest.mark.parametrize("name", CACHES)
def test_data_parallel_returns_a_cache_and_updates_the_one_it_is_given(name):
    wrapped = tc.DataParallel(model_of(name), ["cpu", "cpu"])
    expected = step(name, IDS, 0, 5).logits
    cache = step(name, IDS, 0, 3, model=wrapped).past_key_values
    for position in (3, 4):
        logits = step(name, IDS, position, position + 1, cache, wrapped).logits
        assert_close(logits[:, 0], expected[:, position])


@pytest.mark.filterwarnings("ignore:tensorcast.*lost with the replica")
def test_data_parallel_fills_an_empty_cache():
    wrapped, cache = tc.DataParallel(model_of(""), ["cpu", "cpu"]), transformers.DynamicCache()
    step("", IDS, 0, 4, model=wrapped)  # It remembers that there was no cache
    step("", IDS, 0, 4, cache, wrapped)
    assert_close(cache.layers[1].keys, step("", IDS, 0, 4).past_key_values.layers[1].keys)


@pytest.mark.filterwarnings("ignore:tensorcast.*lost with the replica")
def test_replicas_caches_are_joined_where_a_spec_has_them_shared():
    expected = step("", IDS, 0, 4)
    spec = BatchSpec.from_batch(expected, shared=transformers.Cache)  # As 0.1.0 stored it
    found = step("", IDS, 0, 4, model=tc.DataParallel(model_of(""), ["cpu"] * 2, output_spec=spec))
    assert_close(found.past_key_values.layers[1].keys, expected.past_key_values.layers[1].keys)


def test_a_cache_moves_in_a_loader_and_in_a_packed_batch():
    output = step("", IDS, 0, 4)
    for moved in (*tc.DeviceLoader([output], "meta"), tc.pack(output).to("meta").unpack()):
        assert moved.past_key_values.layers[0].keys.is_meta


def test_a_model_under_cast_forward_updates_the_callers_cache():
    model, cache = copy.deepcopy(model_of("")), transformers.DynamicCache()
    tc.cast_forward(model, outputs="bf16")
    assert [step("", IDS, n, n + 1, cache, model).past_key_values for n in (0, 1)] == [cache] * 2
    assert (cache.get_seq_length(), cache.layers[0].keys.dtype) == (2, torch.float32)


def test_data_parallel_updates_a_cache_inside_its_batch():
    class Appending(torch.nn.Module):
        def forward(self, batch):
            return batch["state"]["past"].update(batch["x"], batch["x"], 0)[0]

    batch = {"x": torch.rand(3, 1, 2, 4), "state": {"past": transformers.DynamicCache()}}
    keys = [tc.DataParallel(Appending(), ["cpu", "cpu"])(batch) for _ in range(2)][-1]
    assert_close([keys, batch["state"]["past"].layers[0].keys], [batch["x"].repeat(1, 1, 2, 1)] * 2)


def test_caches_of_different_lengths_are_padded_like_their_masks():
    parts = [
        {"attention_mask": torch.ones(1, n), "past": step("", IDS[[i]], 0, n).past_key_values}
        for i, n in enumerate((2, 4))
    ]
    with pytest.raises(TensorcastError, match=r"At `past`.*pad=value"):
        concat(parts, pad={"attention_mask": 0})
    both = concat(parts, pad=0, padding_side="left")
    mask = torch.cat([both["attention_mask"], torch.ones(2, 1)], 1)
    ids, positions = IDS[[0, 1], [2, 4]][:, None], torch.tensor([[2], [4]])
    found = model_of("")(ids, mask, positions, past_key_values=both["past"]).logits[:, 0]
    assert_close(found, step("", IDS, 0, 5).logits[[0, 1], [2, 4]])


@pytest.mark.parametrize("name", ["sliding", "static"])
def test_caches_that_count_their_tokens_are_not_padded(name):
    with pytest.raises(TensorcastError, match="differ in `cumulative_length`"):
        concat([step(name, IDS, 0, n) for n in (3, 4)], pad=0)


def test_a_quantized_cache_is_not_cut():
    cache = transformers.Cache(layers=[transformers.cache_utils.Fp8QuantizedLayer()])
    cache.update(torch.ones(2, 1, 3, 2), torch.ones(2, 1, 3, 2), 0)
    batch = {"x": torch.ones(2), "past": cache}
    assert tc.batch_size(batch) == 2
    with pytest.raises(TensorcastError, match="quantized"):
        split(batch, 2)


def test_a_spec_cuts_a_cache_or_refuses_one_that_it_has_not_seen():
    output = step("", IDS, 0, 4)
    _, last = split(output, 2, spec=pickle.loads(pickle.dumps(BatchSpec.from_batch(output))))
    assert_close(last.past_key_values.layers[0].keys, output.past_key_values.layers[0].keys[2:])
    with pytest.raises(TensorcastError, match="batch has a DynamicCache"):
        split(output, 2, spec=BatchSpec.from_batch({"logits": output.logits}))


@pytest.mark.filterwarnings("ignore:tensorcast.*lost with the replica")
def test_as_many_layers_or_steps_as_samples():
    model, options = model_of(""), {"output_hidden_states": True, "use_cache": False}
    ids = torch.cat([IDS, IDS.flip(1)])
    outputs, expected = [model(x, **options) for x in ids.split(3)], model(ids, **options)
    collector = Collector()
    for output in outputs:
        collector.add({"hidden_states": output.hidden_states}, size=3)
    wrapped = tc.DataParallel(model, ["cpu", "cpu"])
    for joined in (collector.result(), concat(outputs), wrapped(ids, **options)):
        assert_close(joined["hidden_states"], expected.hidden_states)
    made = model.generate(
        IDS,
        min_new_tokens=3,
        max_new_tokens=3,
        return_dict_in_generate=True,
        output_scores=True,
        output_hidden_states=True,
    )
    _, last = split(made, 2)
    assert_close(last.scores, tuple(x[2:] for x in made.scores))
    assert_close(last.hidden_states[1], tuple(x[2:] for x in made.hidden_states[1]))
    by_sample = {"y": torch.ones(2), "hidden_states": (torch.ones(5, 8), torch.ones(5, 8))}
    assert [len(part["hidden_states"]) for part in split(by_sample, 2)] == [1, 1]


@functools.cache
def tokenizer_of(side):
    tokenizers = pytest.importorskip("tokenizers")
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({"_": 0, "a": 1, "b": 2}, "_"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="_", padding_side=side
    )


TEXTS = ["a", "b a", "a b b a b", "b b a", "b"]


def encoded(texts, side):
    return tokenizer_of(side)(texts, padding=True, return_tensors="pt")


@pytest.mark.parametrize("multiple", [None, 4, np.int64(5)])
@pytest.mark.parametrize("side", ["left", "right"])
def test_collate_pads_as_the_language_model_collator_does(side, multiple):
    tokenizer, options = tokenizer_of(side), {"pad_to_multiple_of": multiple}
    theirs = transformers.DataCollatorForSeq2Seq(tokenizer, **options)
    for texts in (TEXTS, TEXTS[1:2]):
        items = [{**(each := tokenizer(text)), "labels": each["input_ids"]} for text in texts]
        batch = collate(items, pad={"*": 0, "labels": -100}, padding_side=side, **options)
        assert_close(batch, dict(theirs(copy.deepcopy(items))))


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    ("shapes", "padded"),
    [
        ([(1,), (9000,)], (9000,)),
        ([(1,), (5,)], (8,)),
        ([(2, 3), (5, 3)], (8, 3)),
        ([(2, 3)], (4, 3)),
        ([(3, 2, 5), (3, 4, 1)], (3, 4, 8)),
    ],
)
def test_the_lengths_that_are_rounded_and_padded_on_the_left(shapes, padded, grad):
    items = [torch.rand(shape, requires_grad=grad) + 1 for shape in shapes]
    batch = collate(items, pad=0, padding_side="left", pad_to_multiple_of=4)
    assert batch.shape[1:] == padded
    for row, item in zip(batch, items, strict=True):
        assert_close(row[tuple(slice(-n, None) for n in item.shape)], item)
        assert row.count_nonzero() == item.numel()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: collate([[1]], pad=0, padding_side="start"), "must be"),
        (lambda: concat([IDS], pad=0, padding_side="Left"), "must be"),
        (lambda: Collector(pad=0, padding_side=True), "must be"),
        (lambda: collate([[1]], pad_to_multiple_of=8), "Pass `pad` too"),
        (lambda: collate([[1]], pad=0, pad_to_multiple_of=0), "pad_to_multiple_of"),
        (lambda: collate([IDS, IDS[:, :2]], pad=0, pad_to_multiple_of=8), "along dim 1"),
        (lambda: collate([{"ab": [1]}], pad={"a*": 0, "*b": 1}), "different values"),
        (lambda: collate([{"word_ids": [None, 0]}] * 2, pad=0), r'samples="\^word_ids"'),
    ],
)
def test_refusals(call, message):
    with pytest.raises(TensorcastError, match=message):
        call()


def collected(parts, **options):
    collector, done = Collector(**options), 0
    for part in parts:  # In reverse, so that rows are picked as they are padded
        size = len(part["input_ids"])
        collector.add(part, ids=[-done - row for row in range(size)])
        collector, done = pickle.loads(pickle.dumps(collector)), done + size
    return tc.take(collector.result(), list(reversed(range(done))))


@pytest.mark.parametrize("arrays", [False, True])
@pytest.mark.parametrize("join", [concat, collected])
def test_joined_batches_equal_one_batch_of_the_tokenizer(join, arrays):
    def made(texts, side):
        return {key: x.numpy() if arrays else x for key, x in encoded(texts, side).items()}

    left, right = ([made(TEXTS[:2], side), made(TEXTS[2:], side)] for side in ("left", "right"))
    assert_close(join(left, pad=0, padding_side="left"), made(TEXTS, "left"))
    assert_close(join(right, pad=0), made(TEXTS, "right"))
    assert_close(join(left[:1] * 2, pad=0), made(TEXTS[:2] * 2, "left"))
    with pytest.raises(TensorcastError, match='padding_side="left"'):
        join(left, pad=0)
    assert join(left, pad=0, padding_side="right")["attention_mask"][0, -1] == 0


def test_left_padding_is_seen_in_samples_and_in_a_batch_encoding():
    with pytest.raises(TensorcastError, match="`attention_mask` is padded on the left"):
        concat([encoded(TEXTS[:2], "left"), encoded(TEXTS[2:], "left")], pad=0)
    with pytest.raises(TensorcastError, match="`decoder_attention_mask` is padded on the left"):
        collate([{"decoder_attention_mask": mask} for mask in ([0, 1], [1, 1, 1])], pad=0)
    assert collate([{"attention_mask": x} for x in ([], [1])], pad=0)["attention_mask"].sum() == 1


class Mask(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("wide", "narrow"),
    [
        ("*", "labels"),
        ("*", "target"),
        ("*", "lab*"),
        ("*", Mask),
        ("*ls", "*bels"),
        ("labels", "^target.labels"),
        ("target.*", "target.labels"),
        (torch.Tensor, "labels"),
        (torch.Tensor, Mask),
    ],
)
def test_the_more_specific_pattern_wins(wide, narrow):
    items = [{"target": {"labels": torch.ones(n).as_subclass(Mask)}} for n in (1, 2)]
    for pad in ({wide: 0, narrow: -100}, {narrow: -100, wide: 0}):
        for batch in (collate(items, pad=pad), concat([collate([x]) for x in items], pad=pad)):
            assert batch["target"]["labels"].tolist() == [[1, -100], [1, 1]]


@pytest.mark.parametrize("pad", [0, {"ids": 0}])
@pytest.mark.parametrize("size", [1, 2, 3])
def test_words_have_one_structure_in_every_batch(size, pad):
    texts = [["a", "b"], ["c", "d"], ["e"], ["f", "g", "h"], []]
    items = [{"ids": [1] * len(x), "words": x, "tagged": [(w, "N") for w in x]} for x in texts]
    items = [item | {"names": ("file", "folder")} for item in items[: 4 + (size == 3)]]
    batches = list(DataLoader(items, size, collate_fn=functools.partial(collate, pad=pad)))
    for key in ("words", "tagged"):
        assert [x for batch in batches for x in batch[key]] == [item[key] for item in items]
    assert batches[0]["names"] == [("file",) * size, ("folder",) * size]


def episode(n, cls=None):
    tensordict = pytest.importorskip("tensordict")
    after = tensordict.TensorDict(reward=torch.ones(n, 2), batch_size=[n, 2])
    fields = {"obs": torch.ones(n, 3), "next": after, "name": f"run {n}"}
    return (cls or tensordict.TensorDict)(**fields, batch_size=[n])


@pytest.mark.parametrize("as_class", [False, True])
@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_reaches_into_a_tensordict(side, as_class):
    tensordict = pytest.importorskip("tensordict")

    class Episode(tensordict.TensorClass):
        obs: torch.Tensor
        next: tensordict.TensorDict
        name: str

    items = [episode(n, Episode if as_class else None) for n in (1, 3)]
    options = {"pad": {"*": 0, "next.reward": -1}, "padding_side": side}
    joined = concat([collate([item]) for item in items], **options)
    for batch in (collate(items, **options), joined):
        order = slice(None, None, 1 if side == "right" else -1)
        assert (type(batch), batch.shape) == (type(items[0]), (2, 3))
        assert batch.get("next").shape == (2, 3, 2)
        assert batch.get("obs")[0, :, 0].tolist()[order] == [1, 0, 0]
        assert batch.get("next")["reward"][0, :, 0].tolist()[order] == [1, -1, -1]
        assert list(batch[:, 0].name if as_class else batch[:, 0]["name"]) == ["run 1", "run 3"]
    assert collate(items, pad=0, pad_to_multiple_of=4).shape == (2, 4)
    assert items[0].get("obs").shape == (1, 3)


@pytest.mark.parametrize(("side", "steps"), [("left", "aab"), ("right", "abb")])
def test_a_tensordicts_other_data_stays_with_its_steps(side, steps):
    tensordict = pytest.importorskip("tensordict")

    def run(names):
        return tensordict.lazy_stack([tensordict.TensorDict(x=1.0, name=name) for name in names])

    batch = collate([run("ab"), run("cde")], pad=0, padding_side=side)
    assert [batch[0, step]["name"] for step in range(3)] == list(steps)
    assert batch["x"][0].tolist() == ([0, 1, 1] if side == "left" else [1, 1, 0])
    with pytest.raises(TensorcastError, match="cannot hold a list"):
        collate([run("ab"), run("cde")], pad=0, samples="x")


def test_a_tensordict_of_tokens():
    table = pytest.importorskip("tensordict").TensorDict
    parts = [table(dict(encoded(x, "left")), [len(x)]) for x in (TEXTS[:2], TEXTS[2:])]
    for join in (concat, collected):
        assert_close(dict(join(parts, pad=0, padding_side="left")), dict(encoded(TEXTS, "left")))
    with pytest.raises(TensorcastError, match="padded on the left"):
        concat(parts, pad=0)
    samples = [table(ids=torch.ones(n), y=n) for n in (1, 2)]
    assert collate(samples, pad=0)["ids"].tolist() == [[1, 0], [1, 1]]
    with pytest.raises(TensorcastError, match=r'pad={"\^ids": 0}'):
        collate(samples, pad={"y": 0})


def test_images_that_are_counted_for_each_sample():
    grids = torch.tensor([[1, 2, 2], [1, 2, 4]])
    batch = {"input_ids": IDS[:2], "num_images": [2, 0], "pixel_values": torch.rand(2, 3, 4, 4)}
    assert tc.batch_size(batch) == 2
    with pytest.raises(TensorcastError, match=r"`pixel_values`.*counts="):
        split(batch, 2)
    with pytest.raises(TensorcastError, match=r"`image_grid_thw`.*counts="):
        tc.take(transformers.BatchFeature({"input_ids": IDS[:2], "image_grid_thw": grids}), 0)
    with pytest.raises(TensorcastError, match="counts="):
        BatchSpec.from_batch(batch)
    for said, rows in [
        ({"counts": {"^pixel_values": lambda batch: batch["num_images"]}}, [2, 0]),
        ({"dims": {"^pixel_values": 0}}, [1, 1]),
    ]:
        parts = split(batch, 2, spec=BatchSpec.from_batch(batch, **said))
        assert [len(part["pixel_values"]) for part in parts] == rows
    del batch["num_images"]
    assert [len(part["pixel_values"]) for part in split(batch, 2)] == [1, 1]


def test_monais_history_never_lacks_padding():
    monai = pytest.importorskip("monai")
    scans = [{"image": monai.data.MetaTensor(torch.rand(1, n, n))} for n in (3, 6)]
    flip = monai.transforms.Flipd("image", 0)
    flipped = [*map(flip, scans)]
    batches = [collate([each]) for each in flipped]
    collector = Collector(pad=0)
    collector.add(batches[0], ids=[1]), collector.add(batches[1], ids=[0])
    for call in (
        lambda: collate(flipped, pad=0),
        lambda: collate(flipped[:1], pad=0, pad_to_multiple_of=4),
        lambda: collate(scans, pad=0, padding_side="left"),
        lambda: concat(batches, pad=0),
        collector.result,
    ):
        with pytest.raises(TensorcastError, match=r"At `image`.*SpatialPadd"):
            call()
    assert collate(scans, pad=0)["image"].shape == (2, 1, 6, 6)
    assert collate(tc.to_plain(flipped), pad=0)["image"].shape == (2, 1, 6, 6)
    prepare = monai.transforms.Compose([flip, monai.transforms.SpatialPadd("image", (6, 6))])
    first, _ = monai.data.decollate_batch(collate([*map(prepare, scans)], pad=0))
    assert_close(prepare.inverse(first)["image"], scans[0]["image"])


def test_lists_of_crops_become_one_flat_batch(monkeypatch):
    # With the `as_subclass` that importing fastai installs, MONAI's own collation loses metadata.
    monkeypatch.setattr(torch.Tensor, "as_subclass", torch._C.TensorBase.as_subclass)
    monai = pytest.importorskip("monai")
    crop = monai.transforms.RandCropByPosNegLabeld(["x", "y"], "y", (2, 2), num_samples=3)
    scans = [monai.data.MetaTensor(torch.rand(1, 6, 6), meta={"file": name}) for name in "ab"]
    items = [crop({"x": scan, "y": scan > 0.5}) for scan in scans]
    ours, theirs = collate(itertools.chain(*items)), monai.data.list_data_collate(items)
    assert_close(tc.to_plain(ours), tc.to_plain(theirs))
    assert_close(ours["x"].affine, theirs["x"].affine)
    assert ours["x"].meta["file"] == [*"aaabbb"]
