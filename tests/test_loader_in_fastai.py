"""A `DeviceLoader` serves where fastai's loader does. `ranks.py` runs `check_ranks`."""

import copy
from unittest import mock

import matplotlib
import pandas as pd
import pytest
import torch
from fastai.distributed import DistributedDL
from fastai.tabular import all as tabular
from fastai.vision import all as vision
from torch import nn
from torch.utils.data import DataLoader

from tensorcast import Collector, DeviceLoader, Transfer

matplotlib.use("agg")
pytestmark = pytest.mark.filterwarnings("error:tensorcast", "ignore:load_learner")
PICTURES = torch.arange(15 * 192).remainder(251).view(15, 8, 8, 3).byte().numpy()


def picture(index):
    return PICTURES[index]


def label(index):
    return index % 2


class Inverting(Transfer):
    def on_after_batch_transfer(self, batch):
        return 1 - batch[0], *batch[1:]


def wrapped(dls, transfer):
    if transfer is not None:
        dls.loaders = [DeviceLoader(each, transfer) for each in dls.loaders]
    return dls


def learner(transfer=None, path="."):
    vision.set_seed(0)
    blocks = vision.ImageBlock, vision.CategoryBlock
    block = vision.DataBlock(blocks, get_x=picture, get_y=label, splitter=vision.EndSplitter(0.34))
    dls = wrapped(block.dataloaders(range(15), bs=4, num_workers=0, device="cpu"), transfer)
    learn = vision.Learner(dls, nn.Sequential(nn.Flatten(), nn.Linear(192, 2)), path=path)
    learn.logger = vision.noop
    return learn.remove_cb(learn.progress)


def test_results_equal_those_of_the_bare_loaders():
    def run(learn):
        learn.fit(1)
        found = vision.ClassificationInterpretation.from_learner(learn)
        found.plot_top_losses(2), found.show_results([0]), learn.show_results(max_n=1)
        learn.dls.show_batch(max_n=1), learn.summary()
        vision.plt.close("all")
        return [
            *found[[1, 0]],
            learn.get_preds(dl=learn.dls.train)[0],  # It drops its last batch, but not here
            learn.get_preds(dl=learn.dls.test_dl([3, 4]))[0],
            learn.tta(n=1)[0],
            learn.predict(3)[2],
        ]

    for ours, stock in zip(run(learner("cpu")), run(learner()), strict=True):
        assert ours.tolist() == stock.tolist()


def test_a_tables_rows_are_processed_once():
    def top(transfer):
        vision.set_seed(0)
        table = pd.DataFrame({"x": [*range(10, 26)], "y": ["a", "b"] * 8})
        options = {"procs": tabular.Normalize, "cont_names": "x", "y_names": "y", "bs": 4}
        dls = tabular.TabularDataLoaders.from_df(table, **options, device="cpu")
        learn = tabular.tabular_learner(wrapped(dls, transfer), [2])
        return tabular.Interpretation.from_learner(learn)[[0, 1]][0][1].tolist()

    assert top("cpu") == top(None)


def test_every_way_to_a_batch_runs_the_transfer():
    dls, expected = learner(Inverting(dtype="fp64")).dls, 1 - learner().dls.valid.one_batch()[0]
    loaders = dls.valid, dls.valid.new(bs=4), dls.test_dl(range(10, 14)), copy.deepcopy(dls.valid)
    for x, *_ in [
        *(each.one_batch() for each in loaders),
        next(iter(distributed_alone(dls.valid))),
    ]:
        assert (type(x), x.dtype, x.tolist()) == (torch.Tensor, torch.float64, expected.tolist())
    assert dls.valid.after_batch.fs is dls.valid.loader.after_batch.fs  # The epoch was broken off
    shown = dls.valid.show_batch(show=False)[0]
    assert (shown - 255 * expected).abs().max() < 1.01
    list(distributed_alone(dls.valid))
    assert dls.valid.after_batch is dls.valid.loader.after_batch


def distributed_alone(loader):
    result = DistributedDL(loader, 0, 1)
    result._broadcast = lambda indices, rank: indices
    return result


def test_moving_the_loaders_moves_their_batches_and_leaves_a_shared_transfer():
    transfer = Transfer("cpu", dtype="fp64")
    dls = learner(transfer).dls
    dls.valid.loader.device = None  # The transfer makes this one's move
    for each in dls.to("meta"):
        x = next(iter(each))[0]
        assert (
            (x.device, x.dtype) == (each.device, torch.float64) == (torch.device("meta"), x.dtype)
        )
    assert (transfer.device.type, dls.valid.loader.device) == ("cpu", None)
    dls.valid.device = "cpu"
    assert dls.valid.one_batch()[0].is_cpu
    assert dls.valid.to("cpu") is dls.valid
    assert vision.DataLoaders(DeviceLoader(dls.valid.loader, "meta")).device.type == "meta"
    assert learner(Transfer()).dls.to("meta").one_batch()[0].is_meta


def test_a_learner_from_a_gpu_loads_on_the_cpu(tmp_path):
    learn = learner(Inverting("cpu"), tmp_path)
    expected = learn.predict(3)[2]
    learn.dls = learn.dls.new_empty()
    for each in learn.dls:
        each.transfer.device = torch.device("cuda", 7)
    torch.save(learn, tmp_path / "export.pkl")
    assert vision.load_learner(tmp_path / "export.pkl").predict(3)[2].tolist() == expected.tolist()


def test_private_attributes_are_set_on_the_loader():
    loader = learner("cpu").dls.valid
    loader.new()
    loader._n_inp = 2
    assert (loader.loader._n_inp, type(loader)) == (2, DeviceLoader)


def test_torchs_loader_is_not_taken_for_one():
    loader = DeviceLoader(DataLoader(range(4), 2), "cpu")
    assert not isinstance(loader, DataLoader)
    with pytest.raises(AttributeError, match=r"distrib_ctx.*CastToTensor"):
        DistributedDL(loader, 0, 2)


@pytest.mark.parametrize("transfer", [None, "cpu"])
def test_a_collector_undoes_the_order_of_a_sorted_loader(transfer):
    from fastai.text.data import SortedDL

    items = [(index, length) for index, length in enumerate([2, 5, 1, 4, 3])]
    loader = SortedDL(items, sort_func=lambda item: item[1], bs=2, num_workers=0)
    (loader,) = wrapped(vision.DataLoaders(loader), transfer).loaders
    collector = Collector(loader)
    for indices, _ in loader:
        collector.add(indices)
    assert collector.result().tolist() == [0, 1, 2, 3, 4]


def check_ranks():
    def run(transfer):
        learn = learner(transfer)
        if transfer is None:
            learn.add_cb(vision.Callback(before_batch=invert))
        with learn.distrib_ctx(sync_bn=False, cpu=True):
            learn.fit(2)
        return learn.model.state_dict(), learn.recorder.values

    def invert(callback):
        callback.learn.xb = (1 - callback.xb[0],)

    with mock.patch.object(torch.Tensor, "cuda", lambda x: x):  # fastai broadcasts on the GPU
        (ours, losses), (stock, stock_losses) = run(Inverting("cpu")), run(None)
    torch.testing.assert_close(ours, stock, rtol=0, atol=0)
    assert losses == stock_losses
