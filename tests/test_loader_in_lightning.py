"""A `DeviceLoader` in a real Trainer. `collecting.py` runs `check_sharding` under DDP."""

import pickle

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
from torchvision import tv_tensors

from tensorcast import Collector, DeviceLoader, TensorcastError, Transfer
from tensorcast.lightning import CollectPredictions, TransferMixin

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


def test_the_last_batch_is_predicted_and_the_users_loader_still_drops_it():
    loader = DeviceLoader(DataLoader(torch.arange(5.0), 2, drop_last=True), Transfer(dtype="fp64"))
    predictions = torch.cat(lightning.Trainer(**QUIET).predict(Module(), loader))
    assert (predictions.tolist(), predictions.dtype) == ([0, 1, 2, 3, 4], torch.float64)
    assert len([*loader]) == 2


class Doubling(Transfer):
    def on_after_batch_transfer(self, batch):
        return batch * 2


class Mixed(TransferMixin, Module):
    pass


@pytest.mark.parametrize("shares", [False, True])
def test_a_transfers_hooks_run_once(shares):
    module, transfer = Mixed(), Doubling("cpu")
    module.transfer = transfer if shares else False
    lightning.Trainer(**QUIET).fit(module, DeviceLoader(DataLoader(torch.ones(1)), transfer))
    assert module.seen == [2]


@pytest.mark.parametrize("base", [Module, Mixed])
def test_the_modules_own_hooks_in_the_loader_are_refused(base):
    class Hooked(base):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch * 2

    loader = DeviceLoader(DataLoader(torch.ones(1)), Transfer(hooks=(module := Hooked())))
    with pytest.raises(TensorcastError, match="would run twice"):
        lightning.Trainer(**QUIET).fit(module, loader)


def test_true_half_precision_rounds_no_box():
    boxes = tv_tensors.BoundingBoxes([[1001.0, 703, 1003, 705]], format="XYXY", canvas_size=(9, 9))
    batch = {"x": torch.ones(1), "boxes": boxes, "time": torch.tensor([1001.0])}
    module = Mixed()
    module.transfer = Transfer(keep_dtype="time")
    lightning.Trainer(precision="bf16-true", **QUIET).fit(
        module, DataLoader([batch], None, collate_fn=lambda x: x)
    )
    (seen,) = module.seen
    assert (seen["x"].dtype, module.layer.weight.dtype) == (torch.bfloat16,) * 2
    assert (seen["boxes"].tolist(), seen["time"].item()) == (boxes.tolist(), 1001)


@pytest.mark.slow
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
        with pytest.raises(TensorcastError, match="were skipped"):
            trainer.fit(module, DataLoader([0]), valid)
    else:
        trainer.fit(module, DataLoader([0]), valid)
        assert module.seen[::2] == [[4, 5, 6, 7], [2, 3, 4, 5, 6, 7]]


def check_sharding(rank):
    def seen(loader, stage="fit", **options):
        options |= QUIET | {"devices": 2, "strategy": "ddp", "max_epochs": 2}
        torch.manual_seed(0)
        getattr(lightning.Trainer(**options), stage)(module := Module(), loader)
        return repr(module.seen), len(module.seen)

    data, sharded = range(8), DistributedSampler(range(8))
    weighted = DataLoader(data, 2, sampler=WeightedRandomSampler([1] * 8, 8))
    subset = DataLoader(data, 2, sampler=SubsetRandomSampler(data))
    batched = DataLoader(data, batch_sampler=BatchSampler(sharded, 2, False))
    for loader in (DataLoader(data, 2, True), DataLoader(data, 2, sampler=sharded)):
        assert seen(DeviceLoader(loader, "cpu")) == seen(loader)
    ranked = type("Ranked", (list,), {"num_replicas": 2})(data[rank::2])
    own = DataLoader(data, 2, sampler=ranked)
    for loader in (weighted, subset, batched, own, CombinedLoader([subset])):
        assert seen(DeviceLoader(loader, "cpu"))[1] == 4
    assert seen(DeviceLoader(subset, "cpu"), use_distributed_sampler=False)[1] == 8
    assert seen(DeviceLoader(subset, "cpu"), "validate")[1] == 2
