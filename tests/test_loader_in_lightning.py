"""A `DeviceLoader` in a real Trainer. `collecting.py` runs `check_sharding` under DDP."""

import pickle
import warnings

import lightning
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from tensorcast import Collector, DeviceLoader, TensorcastWarning, Transfer
from tensorcast.lightning import CollectPredictions

pytestmark = pytest.mark.filterwarnings("error:tensorcast", "ignore:.*(many workers|shuffling)")
QUIET = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
QUIET |= {"accelerator": "cpu", "enable_model_summary": False, "max_epochs": 1}


class Steps:
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(1, 1), []

    def training_step(self, batch):
        self.seen.append(batch)
        return self.layer.weight.sum() + self.layer.bias.sum()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.seen.append((batch, dataloader_idx))

    def predict_step(self, batch):
        return batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


class Module(Steps, lightning.LightningModule):
    pass


class Standalone(Steps, pytorch_lightning.LightningModule):
    pass


@pytest.mark.parametrize(
    ("package", "cls", "workers"),
    [(lightning.pytorch, Module, 0), (pytorch_lightning, Standalone, 1)],
)
def test_a_prediction_writer_gets_the_indices(package, cls, workers):
    class Writer(package.callbacks.BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, indices, *_):
            module.seen.append(prediction.tolist() == indices)

        def write_on_epoch_end(self, trainer, module, predictions, indices):
            module.seen.append([[x.tolist() for x in predictions]] == indices)

    bare = DataLoader(range(7), 3, True, num_workers=workers, persistent_workers=bool(workers))
    loader, module, collected = DeviceLoader(bare, "cpu"), cls(), CollectPredictions()
    trainer = package.Trainer(callbacks=[Writer("batch_and_epoch"), collected], **QUIET)
    for _ in range(2):
        trainer.predict(module, loader)
        assert collected.result().tolist() == list(range(7))
    assert module.seen == [True] * 8
    assert type(pickle.loads(pickle.dumps(loader)).batch_sampler) is BatchSampler
    assert (len(list(loader)), loader.batch_sampler) == (3, bare.batch_sampler)


def test_a_dropped_batch_of_predictions_is_reported_only_for_the_trainers_own_loader():
    class UsesAnother(Module):
        def on_predict_start(self):
            self.seen += loader

    loader, module = DeviceLoader(DataLoader(range(5), 2, drop_last=True), "cpu"), UsesAnother()
    lightning.Trainer(**QUIET).predict(module, DataLoader(range(2)))
    assert len(module.seen) == 2
    with pytest.warns(TensorcastWarning, match="drop_last"):
        lightning.Trainer(**QUIET).predict(Module(), loader)


def test_a_combined_loader_yields_its_batches():
    class Adding(Transfer):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch + 10 * dataloader_idx

    parts, module = {"a": DataLoader(torch.ones(4), 2), "b": DataLoader(torch.ones(2), 2)}, Module()
    transfer = Transfer(dtype="fp64", keep_dtype="^b")
    train = DeviceLoader(CombinedLoader(parts, "max_size_cycle"), transfer)
    valid = DeviceLoader(CombinedLoader([DataLoader([1]), DataLoader([2])], "sequential"), Adding())
    lightning.Trainer(num_sanity_val_steps=0, **QUIET).fit(module, train, valid)
    dtypes = [(batch["a"].dtype, batch["b"].dtype) for batch in module.seen[:2]]
    assert dtypes == [(torch.float64, torch.float32)] * 2
    assert module.seen[2:] == [(1, 0), (12, 1)]
    assert list(valid) == [(1, 0, 0), (12, 0, 1)]


@pytest.mark.parametrize("skips", [False, True])
def test_an_epoch_that_lightning_ends_early_has_no_skipped_batch(skips):
    class Collecting(Module):
        def on_validation_epoch_start(self):
            self.collector = Collector(valid)

        def validation_step(self, batch, batch_idx):
            if batch_idx or not skips:
                self.collector.add(batch)

        def on_validation_epoch_end(self):
            self.seen.append(self.collector.result().tolist())

    valid, module = DataLoader(range(8), 2, sampler=range(7, -1, -1)), Collecting()
    trainer = lightning.Trainer(limit_val_batches=3, **QUIET)
    if skips:
        with pytest.warns(TensorcastWarning, match="were skipped"):
            trainer.fit(module, DataLoader([0]), valid)
    else:
        trainer.fit(module, DataLoader([0]), valid)
        assert module.seen[::2] == [[4, 5, 6, 7], [2, 3, 4, 5, 6, 7]]


def check_sharding(rank):
    def run(loader, stage="fit", **options):
        module, trainer = Module(), lightning.Trainer(devices=2, strategy="ddp", **QUIET, **options)
        with warnings.catch_warnings(record=True, action="always") as caught:
            getattr(trainer, stage)(module, DeviceLoader(loader, "cpu"))
        said = [str(each.message) for each in caught if each.category is TensorcastWarning]
        assert all("PooledCollate" in message for message in said)
        return len(module.seen), bool(said)

    class Ranked(list):
        num_replicas = 2

    data, sharded = range(8), DistributedSampler(range(8))
    weighted = DataLoader(data, 2, sampler=WeightedRandomSampler([1] * 8, 8))
    subset = DataLoader(data, 2, sampler=SubsetRandomSampler(data))
    batched = DataLoader(data, batch_sampler=[[0, 1], [2, 3], [4, 5], [6, 7]])
    for loader in (weighted, subset, batched, DataLoader(data, 2)):
        assert run(loader) == (4, True)
        assert run(loader, use_distributed_sampler=False) == (4, False)
    assert run(subset, "validate") == (4, True)
    assert run(DataLoader(data, 2, sampler=sharded)) == (2, False)
    assert run(DataLoader(data, batch_sampler=BatchSampler(sharded, 2, False))) == (2, False)
    assert run(DataLoader(data, 2, sampler=Ranked(data[rank::2]))) == (2, False)
    assert run(CombinedLoader([subset])) == (2, False)  # Lightning reaches the loaders inside
