"""`CollectPredictions` in a real Trainer. `collecting.py` runs `check_ranks` under DDP."""

import os
from unittest import mock

import lightning
import pytest
import pytorch_lightning
import torch
from torch.utils.data import DataLoader, DistributedSampler, SubsetRandomSampler

from tensorcast import DeviceLoader, TensorcastError
from tensorcast.lightning import CollectPredictions

pytestmark = pytest.mark.filterwarnings("error:tensorcast", "ignore:.*(many workers|shuffling)")
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False}


class Steps:
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        wide = batch[:, None].expand(-1, 1 + batch_idx)
        return {"id": batch, "names": [*map(str, batch.tolist())], "wide": wide}


class Module(Steps, lightning.LightningModule):
    pass


class Standalone(Steps, pytorch_lightning.LightningModule):
    pass


def check(callback, *counts):
    for index, count in enumerate(counts):
        result = callback.result(index)
        assert result["id"].tolist() == result["wide"][:, 0].tolist() == list(range(count))
        assert result["names"] == [*map(str, range(count))]


@pytest.mark.parametrize(("package", "cls"), [(lightning, Module), (pytorch_lightning, Standalone)])
def test_several_loaders_in_any_order(package, cls):
    callback = CollectPredictions(pad=-1)
    trainer = package.Trainer(callbacks=callback, **QUIET)
    loaders = [
        DataLoader(range(7), 3, shuffle=True),
        DataLoader(range(9), 2, sampler=SubsetRandomSampler(range(9)), num_workers=1),
        DeviceLoader(DataLoader(range(5), 2), "cpu"),
        DeviceLoader(DataLoader(range(3), batch_sampler=[[2, 0], [1]]), "cpu"),
    ]
    trainer.predict(cls(), loaders)
    check(callback, 7, 9, 5, 3)
    trainer.predict(cls(), DataLoader(range(4), 3, drop_last=True))
    check(callback, 4)
    with pytest.raises(TensorcastError, match="none for loader 1"):
        callback.result(1)


def test_padding_can_come_late():
    callback = CollectPredictions()
    with pytest.raises(TensorcastError, match=r"trainer\.predict"):
        callback.result()
    lightning.Trainer(callbacks=callback, **QUIET).predict(Module(), DataLoader(range(5), 2))
    with pytest.raises(TensorcastError, match="pad="):
        callback.result()
    callback.pad = 0
    check(callback, 5)
    callback.padding_side = "left"
    assert callback.result()["wide"][1].tolist() == [0, 0, 1]


def check_ranks(**options):
    callback = CollectPredictions(pad=-1)

    def sharded(count):
        return DataLoader(range(count), batch_size=2, sampler=DistributedSampler(range(count)))

    class WithData(Module):
        def predict_dataloader(self):
            bare = DataLoader(range(7), batch_size=3), DataLoader(range(3), num_workers=1)
            return [*bare, sharded(9), DeviceLoader(sharded(5), "cpu")]

    trainer = lightning.Trainer(callbacks=callback, **QUIET, **options)
    trainer.predict(WithData())
    if trainer.is_global_zero:
        check(callback, 7, 3, 9, 5)


@pytest.mark.slow
def test_forked_ranks_answer_the_process_that_started_them():
    with mock.patch.dict(os.environ):  # Lightning leaves its port there
        check_ranks(strategy="ddp_fork", devices=2)


def test_the_ids_name_the_rows_of_a_partial_prediction():
    import lightning
    from test_loader_in_lightning import QUIET, Module

    callback = CollectPredictions()
    trainer = lightning.Trainer(callbacks=callback, **QUIET)
    trainer.predict(Module(), DataLoader(range(0, 90, 10), 2, sampler=[7, 2, 4]))
    with pytest.warns(UserWarning, match="row i is not sample i"):
        callback.result()
    assert (callback.ids(), callback.result().tolist()) == ([2, 4, 7], [20, 40, 70])
