"""The Collector, accelerate, the Trainers and Fabric on two gloo ranks."""

import contextlib
import itertools
import tempfile
import threading
import warnings

import hugging_face
import pytest
import test_collect_predictions
import test_loader_in_lightning
import torch
from accelerate import skip_first_batches
from launch import run_checks
from test_collector import OUTPUTS, Stream, assert_same, collected
from torch import distributed
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from tensorcast import Collector, DeviceLoader, TensorcastError, collate
from tensorcast.accelerate import prepare_loader


def any_output(rank):
    for shuffle in (False, True):
        loader = DataLoader(range(13), 3, sampler=DistributedSampler(range(13), shuffle=shuffle))
        for model in OUTPUTS.values():
            assert_same(collected(loader, model, pad=-1), model(list(range(13))))


def left_padding_holds_across_ranks(rank):
    def model(ids):
        return {"attention_mask": collate([[1] * (1 + i) for i in ids], **left)}

    left = {"pad": 0, "padding_side": "left"}
    loader = DataLoader(range(7), 2, sampler=DistributedSampler(range(7)))
    assert_same(collected(loader, model, **left), model(range(7)))
    with pytest.raises(TensorcastError, match="padded on the left"):
        collected(loader, model, pad=0)


def many_messages_to_one_rank(rank):
    collector = Collector()
    for index in range(rank, 9 + 6 * rank, 2):
        collector.add(torch.full((1, 100_000), index), ids=[index])
    for to in (None, 0, 1):
        result = collector.result(rank=to)
        if to in (None, rank):
            assert result[:, -1].tolist() == [*range(10), 11, 13]
        else:
            assert result is None


def a_rank_without_batches_and_a_group(rank):
    groups = [distributed.new_group([each]) for each in range(2)]
    collector, alone = Collector(), Collector(group=groups[rank])
    if rank:
        collector.add(["b", "a"], ids=[1, 0])
    alone.add([rank])
    assert (collector.result(), alone.result(rank=0)) == (["a", "b"], [rank])
    with pytest.raises(TensorcastError, match="not in the Collector's"):
        Collector(group=groups[1 - rank]).result()


def a_mean_counts_each_sample_once(rank):
    def losses(ids):
        return torch.as_tensor(ids).add(1.0)

    for count in (5, 6, 7, 9):
        sharded = DataLoader(range(count), 2, sampler=DistributedSampler(range(count)))
        prepared = accelerator().prepare(DataLoader(range(count), 2))
        for loader, pads in ((sharded, count % 2), (prepared, count % 4)):
            assert collected(loader, losses, mean="^").item() == (count + 1) / 2
            if pads:
                with pytest.raises(TensorcastError, match="a value for each sample"):
                    Collector(loader, mean="^").add(losses(next(iter(loader))).mean())
            else:
                assert collected(loader, lambda x: losses(x).mean(), mean="^") == (count + 1) / 2
    collector = Collector(mean="^")
    collector.add(1.0, ids=[rank, 2])
    with pytest.raises(TensorcastError, match="a value for each sample"):
        collector.result()


def ids_may_repeat_only_as_padding_does(rank):
    collector = Collector()
    collector.add([rank, 2], ids=[rank, 2])
    collector.add([3 + rank], ids=[3 + rank])
    with pytest.raises(TensorcastError, match="some would be dropped"):
        collector.result()


def a_gap_and_weights_across_ranks(rank):
    sampler = DistributedSampler(range(10))
    collector = Collector(
        loader := DataLoader(range(10), 4, sampler=sampler, drop_last=True), mean="loss"
    )
    for ids in loader:
        collector.add({"y": ids, "loss": 1.0 + 4 * rank}, weight=30 - 20 * rank)
    with pytest.warns(UserWarning, match="8 of the dataset's 10 samples, so row i"):
        result = collector.result()
    assert (collector.ids(), result["loss"]) == (result["y"].tolist(), 2)
    assert collector.ids(rank=1) == (result["y"].tolist() if rank else None)
    collector = Collector(mean="^")
    collector.add(1.0, ids=[rank], weight=rank or None)
    with pytest.raises(TensorcastError, match="only some batches have a `weight`"):
        collector.result()


def an_unknown_order_is_refused(rank):
    own = DataLoader([10 * rank, 10 * rank + 1, 10 * rank + 2], 2)
    with pytest.raises(TensorcastError, match="order of arrival"):
        Collector(own).add(next(iter(own)))
    assert collected(own, list, in_order=False) == [0, 1, 2, 10, 11, 12]
    with pytest.raises(TensorcastError, match=r"6 samples have only 3 ids.*ids="):
        collected(DataLoader(own.dataset, 4, sampler=[2, 1, 0]), list)


class Unloadable:
    def __reduce__(self):
        return int, ("no number",)


def an_error_reaches_every_rank(rank):
    for outputs, asked, message in [
        (([1], [threading.Lock()]), (None, None), "cannot pickle"),
        (([1], [Unloadable()]), (0, 0), "no number"),
        ((torch.ones(1, 2), torch.ones(1, 3)), (1, 1), "pad=value"),
        (({"y": [1], "loss": 1.0}, {"y": [1], "loss": 2.0}), (0, 0), "mean="),
        (([1], [1]), (0, 1), "different ranks"),
        (([1], [1]), (0, "first"), "whole number"),
    ]:
        collector = Collector()
        collector.add(outputs[rank], ids=[rank])
        with pytest.raises(Exception, match=message):
            collector.result(rank=asked[rank])
    assert collector.result() == [1, 1]


@contextlib.contextmanager
def shared_folder():
    with tempfile.TemporaryDirectory() as folder:
        distributed.broadcast_object_list(names := [folder])
        yield names[0]
        distributed.barrier()


def accelerate(rank):
    hugging_face.check_collecting_from_accelerate()
    for workers, stateful in ((1, False), (0, True)):
        with shared_folder() as folder:
            hugging_face.check_accelerate(folder, workers, stateful)
    with pytest.raises(TensorcastError, match="dispatch_batches=False"):
        prepare_loader(hugging_face.Accelerator(cpu=True), DataLoader(Stream()))


def a_collate_function_that_sorts_loses_no_sample(rank):
    sampler = DistributedSampler(range(7), shuffle=False)
    loader = DataLoader(range(7), 4, sampler=sampler, collate_fn=lambda x: torch.tensor(sorted(x)))
    with pytest.raises(TensorcastError, match=r"collate function changes.*ids="):
        collected(loader, list)
    assert collected(loader, list, in_order=False) == [0, 2, 4, 6, 0, 1, 3, 5]


def accelerator(**options):
    config = hugging_face.DataLoaderConfiguration(**options)
    return hugging_face.Accelerator(cpu=True, dataloader_config=config)


def skipped_batches_do_not_return_as_padding(rank):
    for count, split in itertools.product((9, 10, 11, 12), (False, True)):
        loader = accelerator(split_batches=split).prepare(DataLoader(range(count), 2 + 2 * split))
        with pytest.warns(UserWarning, match="row i is not sample i"):
            assert collected(skip_first_batches(loader, 1), list) == list(range(4, count))
    sampler = DistributedSampler(range(9), shuffle=False)
    loader = skip_first_batches(DataLoader(range(9), 2, sampler=sampler), 1)
    with pytest.warns(UserWarning, match="5 of the dataset's 9 samples"):
        assert collected(loader, list) == [4, 5, 6, 7, 8]


class Counted(IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(range(self.count))


class Sized(Counted):
    def __len__(self):
        return self.count


def streams_that_accelerate_pads(rank):
    kinds = [(True, Counted), (True, range), (False, Sized)]
    for count, split, (dispatch, data) in itertools.product(range(9, 17), (False, True), kinds):
        prepare = accelerator(dispatch_batches=dispatch, split_batches=split).prepare
        loader = prepare(DataLoader(data(count), 4))
        assert collected(loader, torch.tensor).tolist() == list(range(count)), (count, split, data)
        if data is not range:
            rest = collected(skip_first_batches(loader, 1), torch.tensor)
            assert rest.tolist() == list(range(4 if split else 8, count))
    loader = accelerator().prepare(DataLoader(Counted(7), 2))
    with pytest.raises(TensorcastError, match=r"ids=.*pad the ranks"):  # Two rows for each sample
        collected(loader, lambda ids: ids + ids)
    for loader in (DataLoader(Counted(5), 2), DataLoader(range(5), 2, shuffle=True)):
        prepared = accelerator(dispatch_batches=False).prepare(loader)
        assert len(collected(prepared, list, in_order=False)) == 8


def lightning_predictions(rank):
    test_collect_predictions.check_ranks(strategy="ddp", devices=2)


def lightning_sharding(rank):
    test_loader_in_lightning.check_sharding(rank)


def trainers(rank):
    for workers, seq2seq in ((1, False), (0, True)):
        with shared_folder() as folder:
            hugging_face.check_trainer(folder, workers, seq2seq, ranks=2)


def fabric(rank):
    from lightning import Fabric

    fabric = Fabric(accelerator="cpu", strategy="ddp", devices=2)
    fabric.launch()
    loader = fabric.setup_dataloaders(DataLoader(range(11), 4, shuffle=True, num_workers=1))
    for _ in range(2):
        assert collected(DeviceLoader(loader, fabric.device), list) == list(range(11))


CHECKS = [
    any_output,
    left_padding_holds_across_ranks,
    many_messages_to_one_rank,
    a_rank_without_batches_and_a_group,
    a_mean_counts_each_sample_once,
    ids_may_repeat_only_as_padding_does,
    a_gap_and_weights_across_ranks,
    an_unknown_order_is_refused,
    an_error_reaches_every_rank,
    accelerate,
    a_collate_function_that_sorts_loses_no_sample,
    skipped_batches_do_not_return_as_padding,
    streams_that_accelerate_pads,
    lightning_predictions,
    lightning_sharding,
    trainers,
    fabric,
]

if __name__ == "__main__":
    warnings.filterwarnings("error", "tensorcast")
    run_checks(CHECKS)
