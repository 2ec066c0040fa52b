"""A Collector gives the dataset's order, or says that it does not. It also pickles."""

import functools
import pickle
import pickletools
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, SubsetRandomSampler
from tqdm.auto import tqdm

from tensorcast import (
    Collector,
    PooledCollate,
    TensorcastError,
    TensorcastWarning,
    collate,
    speed_up,
)
from tensorcast._collect import gathering

pytestmark = pytest.mark.filterwarnings("error:tensorcast")
LENGTHS = [3, 3, 3, 3, 5, 1, 4, 2, 5, 6, 2]
TEXTS = [torch.full((length,), index) for index, length in enumerate(LENGTHS)]
ORDER = [5, 0, 9, 3, 1, 10, 7, 2, 8, 4, 6]


def collected(loader, output=lambda batch: batch, **options):
    collector = Collector(loader, **options)
    for batch in loader:
        collector.add(output(batch))
    return collector.result().tolist()


def in_place(texts):
    return [text.add_(1) for text in texts]


def with_lengths(texts):
    return pad_sequence(texts, True), [len(text) for text in texts]


KEEPING = {
    "list": list,
    "padding": with_lengths,
    "time first": pad_sequence,
    "left": lambda texts: {"x": pad_sequence(texts, True, -1, "left")},
    "flat": lambda texts: (torch.cat(texts), torch.tensor([*map(len, texts)]).cumsum(0)),
    "packed": functools.partial(pack_sequence, enforce_sorted=False),
    "arrays": lambda texts: pad_sequence(texts, True).numpy(),
    "noise": lambda texts: pad_sequence(texts, True) + torch.rand(len(texts), 1),
    "masking": lambda texts: [text * (torch.rand(len(text)) > 0.15) for text in texts],
    "ours": functools.partial(collate, pad=0),
    "in place": in_place,
    "pooled": PooledCollate(with_lengths),
    "pooled default": PooledCollate(),
}
MOVING = {
    "longest first": lambda texts: with_lengths(sorted(texts, key=len, reverse=True)),
    "time first": lambda texts: pad_sequence(sorted(texts, key=len)),
    "flat": lambda texts: torch.cat(sorted(texts, key=len)),
    "packed": lambda texts: pack_sequence(sorted(texts, key=len, reverse=True)),
    "with the permutation": lambda texts: torch.tensor([*map(len, texts)]).sort(),
    "strings": lambda texts: sorted(map(str, texts)),
    "pooled": PooledCollate(lambda texts: sorted(texts, key=len)),
    "reversed": lambda texts: texts[::-1],
    "shuffled": lambda texts: random.sample(texts, len(texts)),
}


def sampled_order(function, **options):
    "The result for outputs that are the sampler's indices. The batches themselves are not needed."
    collector = Collector(DataLoader(TEXTS, 4, sampler=ORDER, collate_fn=function, **options))
    for indices in torch.tensor(ORDER).split(4):
        collector.add(indices)
    return collector.result().tolist()


@pytest.mark.parametrize("name", KEEPING)
@pytest.mark.slow
def test_an_ordinary_collate_function_raises_no_alarm_and_disturbs_nothing(name):
    before = torch.get_rng_state().tolist(), random.getstate()
    assert sampled_order(KEEPING[name]) == list(range(11))
    assert (torch.get_rng_state().tolist(), random.getstate()) == before
    assert [text[0].item() for text in TEXTS] == list(range(11))


@pytest.mark.parametrize("name", MOVING)
def test_a_collate_function_that_reorders(name):
    random.seed(0)
    with pytest.raises(TensorcastError, match=r"collate function changes.*ids="):
        sampled_order(MOVING[name])


def test_a_collate_function_that_cannot_be_tried():
    with pytest.raises(TensorcastError, match=r"sorts raised.*ids="):
        sampled_order(lambda texts: torch.ones(4).view(len(texts)))


class Opening(Dataset):
    opened = False

    def __len__(self):
        return 4

    def __getitem__(self, index):
        self.opened = True
        return index


@pytest.mark.parametrize("wrap", [functools.partial, PooledCollate])
def test_a_dataset_for_workers_is_not_touched_in_this_process(wrap):
    backwards = wrap(lambda x: torch.tensor(x[::-1]))
    loader = DataLoader(Opening(), 2, num_workers=1, collate_fn=backwards)
    assert collected(loader, in_order=False) == [1, 0, 3, 2]
    assert not loader.dataset.opened


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(5))


class Backwards(DataLoader):
    def __iter__(self):
        return reversed(list(super().__iter__()))


class Wrapper:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return iter(self.loader)


def shuffled_by_accelerate():
    from accelerate.data_loader import prepare_data_loader

    return prepare_data_loader(DataLoader(range(6), 2, shuffle=True))


def padded_by_accelerate():
    from accelerate.data_loader import prepare_data_loader

    return prepare_data_loader(DataLoader(Stream(), 3), num_processes=2, process_index=1)


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(range(6), 2, num_workers=2, in_order=False),
        lambda: DataLoader(Stream(), 2, num_workers=2, in_order=False),
        lambda: DataLoader(range(6), 2, sampler=SubsetRandomSampler(range(6))),
        lambda: Backwards(range(6), 2),
        lambda: Wrapper(DataLoader(range(6), 2, shuffle=True)),
        lambda: iter(DataLoader(range(6), 2, shuffle=True)),
        lambda: tqdm(DataLoader(range(6), 2, shuffle=True), disable=True),
        shuffled_by_accelerate,
        padded_by_accelerate,
    ],
)
def test_an_order_that_cannot_be_known(make):
    with pytest.raises(TensorcastError, match=r"order is not known.*ids="):
        collected(make())


def test_orders_that_can_be_known():
    from monai.data import ThreadDataLoader

    for loader in (
        DataLoader(torch.arange(6).view(3, 2), None),
        DataLoader(range(6), 2, sampler=[5, 4, 3, 2, 1, 0], num_workers=1, in_order=False),
        tqdm(DataLoader(range(6), 4, sampler=[5, 4, 3, 2, 1, 0]), disable=True),
        ThreadDataLoader(list(range(6)), batch_size=4),
    ):
        assert collected(loader) == list(range(6))


def test_repeats_in_place_of_other_samples_are_no_padding():
    with pytest.raises(TensorcastError, match="the id 2 has come twice"):
        collected(DataLoader(range(4), 4, sampler=[2, 0, 2, 1]))


def test_a_collector_pickles_as_public_classes_and_plain_data():
    loader = DataLoader(range(5), 2, sampler=[4, 2, 0, 1, 3])
    collector = Collector(loader, mean=["loss", "score"], pad={"x": 0})
    for x in loader:
        stored = pickle.dumps(collector)
        collector = pickle.loads(stored)
        collector.add({"x": x, "loss": x.float().mean(), "score": np.mean(x.tolist()), "tag": "a"})
    names = {text for _, text, _ in pickletools.genops(stored) if isinstance(text, str)}
    assert {name for name in names if "tensorcast" in name} == {"tensorcast.collector"}
    assert not names & {"_Part", "_Order"}
    result = collector.result()
    assert (result["x"].tolist(), result["loss"].item(), result["score"]) == ([*range(5)], 2, 2)


def test_collectors_that_an_earlier_release_stored_in_mid_epoch():
    stored = (Path(__file__).with_name("stored") / "92c8750/collectors.pkl").read_bytes()
    for first, second in (pickle.loads(stored), pickle.loads(pickle.dumps(pickle.loads(stored)))):
        batches = list(first._loader)
        last, x = batches[2], torch.cat([batch["x"] for batch in batches])
        first.add({**last, "loss": last["x"].mean(), "tag": "a"})
        second.add(last, ids=4 - last["y"])
        assert first.result()["y"].tolist() == second.result()["y"].tolist()[::-1] == [*range(5)]
        torch.testing.assert_close(first.result()["loss"], x.mean())


@pytest.mark.parametrize(
    ("bound", "used", "current", "expected"),
    [(None, None, 0, 3), (None, None, 1, 1), (None, 0, 1, 0), (torch.device("cuda", 2), 1, 0, 2)],
)
def test_each_nccl_collective_runs_with_the_ranks_gpu_current(
    monkeypatch, bound, used, current, expected
):
    state, calls = {"current": current}, []

    def exchange(index):
        state["current"], previous = index, state["current"]
        return previous

    def record(*args, **options):
        calls.append(state["current"])

    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: state["current"])
    for name in ("_exchange_device", "_maybe_exchange_device"):
        monkeypatch.setattr(torch.cuda, name, exchange)
    for name in ("all_gather_object", "gather_object"):
        monkeypatch.setattr(torch.distributed, name, record)
    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda group: "cuda:nccl")
    ranks = gathering.Ranks(type("Group", (), {"bound_device_id": bound}), used)
    ranks.count = 2
    ranks.exchange("a"), ranks.exchange("a", to=0)
    assert (calls, state["current"]) == ([expected] * 2, current)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_dataset_that_sorts_its_reads(workers):
    class Sorts(list):
        def __getitems__(self, indices):
            return [self[index] for index in sorted(indices)]

    data = Sorts(range(11))
    assert collected(DataLoader(data, 4, num_workers=workers)) == list(range(11))
    loaders = [DataLoader(data, 4, sampler=ORDER), DataLoader(Subset(data, ORDER), 4)]
    for loader in [*loaders, *map(speed_up, loaders)]:
        with pytest.raises(TensorcastError, match=r"changes the samples' order.*ids="):
            collected(loader)


def test_a_sort_that_moves_one_sample_of_many_is_found():
    data = [{"i": i, "n": 1 if i == 287 else 5} for i in range(400)]
    partition = lambda rows: [x for x in rows if x["n"] == 1] + [x for x in rows if x["n"] > 1]  # noqa: E731
    for arrange in (functools.partial(sorted, key=lambda x: x["n"]), partition):
        for join in (
            collate,
            lambda rows: torch.cat([torch.full((x["n"],), x["i"]) for x in rows]),
        ):
            collector = Collector(DataLoader(data, 10, collate_fn=lambda x: join(arrange(x))))  # noqa: B023
            for ids in torch.arange(400).split(10):
                collector.add(ids)
            with pytest.raises(TensorcastError, match="collate function changes"):
                collector.result()
            with pytest.raises(TensorcastError, match="collate function changes"):
                collector.ids()


def test_the_trial_leaves_a_stateful_function_and_dataset_alone_and_is_made_once(tmp_path):
    calls, log = [], tmp_path / "calls"

    def counting(rows):
        calls.append(len(rows))
        with log.open("a") as file:
            file.write(".")
        return torch.tensor(rows)

    loader = DataLoader(Opening(), 2, collate_fn=counting)
    assert collected(loader) == collected(loader) == [0, 1, 2, 3]
    assert (calls, loader.collate_fn, log.read_text()) == ([2] * 4, counting, "." * 5)
    loader.collate_fn = lambda rows: torch.tensor(rows[::-1])
    with pytest.raises(TensorcastError, match="collate function changes"):
        collected(loader)


def test_a_fastai_loader_that_sorts_each_batch():
    from fastai.data.load import DataLoader as FastaiLoader

    assert collected(FastaiLoader([3, 1, 2, 0], bs=2)) == [3, 1, 2, 0]
    with pytest.raises(TensorcastError, match="collate function changes"):
        collected(FastaiLoader([3, 1, 2, 0], bs=2, before_batch=sorted))


GAPS = {
    "a dropped batch": ({"sampler": ORDER, "drop_last": True}, "8 of.* 11 samples, so row i"),
    "the dropped end": ({"drop_last": True}, "8 of the dataset's 11 samples. Make the loader"),
    "some samples": ({"sampler": [7, 2, 3]}, "3 of.*row i is not sample i. `ids"),
}


@pytest.mark.parametrize("own_ids", [False, True])
@pytest.mark.parametrize("name", GAPS)
def test_a_gap_is_reported_and_the_ids_name_the_rows(name, own_ids):
    options, message = GAPS[name]
    collector = Collector(loader := DataLoader(range(11), 4, **options))
    for batch in loader:
        collector.add(batch * 10, ids=batch if own_ids else None)
    with pytest.warns(TensorcastWarning, match=message):
        rows = collector.result().tolist()
    assert [10 * each for each in collector.ids()] == rows == collector.result().tolist()


def test_the_first_samples_of_a_dataset_have_no_gap():
    assert collected(DataLoader(range(11), 4, sampler=range(6))) == list(range(6))
    collector = Collector(DataLoader(range(11), 4, drop_last=True), stops_early=True)
    collector.add(torch.arange(4))
    assert collector.result().tolist() == collector.ids() == [0, 1, 2, 3]


def test_the_ids_of_rows_without_indices():
    collector = Collector(loader := DataLoader(Stream(), 2))
    for batch in loader:
        collector.add(batch)
    assert collector.ids() == collector.ids(rank=0) == [0, 1, 2, 3, 4]
    collector = Collector()
    collector.add([1, 2], ids=["b", "a"])
    assert collector.ids() == ["a", "b"]
    collector = Collector(DataLoader(range(4), 4, shuffle=True), in_order=False)
    collector.add(torch.ones(4))
    with pytest.raises(TensorcastError, match="order is not known"):
        collector.ids()
