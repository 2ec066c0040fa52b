"""What the third release pickled still opens and works."""

import pytest
import torch
from test_stored import OUTPUT, STORED, X, loaded, unpickled
from test_stored_second import DATA, pickled_again
from torch.testing import assert_close
from torch.utils.data import DataLoader

pytestmark = pytest.mark.filterwarnings(
    "error:tensorcast", "ignore:load_learner", "ignore:.*is not remembered"
)


def from_file(name):
    return (loaded if name.endswith(".pt") else unpickled)(f"5a2c60e/{name}")


@pytest.fixture(params=["as released", "stored again"])
def stored(request):
    return from_file if request.param == "as released" else lambda x: pickled_again(from_file(x))


def test_a_used_cached_dataset(stored):
    cached = stored("cached_dataset.pkl")
    assert "0 items" in repr(cached)
    assert list(cached) == list(cached) == [0, 1, 2, 3, 4]


def test_pooled_collates(stored):
    default, padding = stored("pooled_collates.pkl")
    loader = DataLoader(DATA, 2, num_workers=1, collate_fn=default)
    assert_close(list(loader), list(DataLoader(DATA, 2)))
    (batch,) = DataLoader([[1], [2, 3]], 2, num_workers=1, collate_fn=padding)
    assert batch.tolist() == [[1, 0], [2, 3]]


def test_loaders_with_both(stored):
    bare, wrapped = stored("loaders.pkl")
    assert_close(list(bare), list(DataLoader(DATA, 2)))
    found = [(b["y"].tolist(), b["x"].is_meta, b["x"].dtype) for b in wrapped]
    assert found == [(y, True, torch.bfloat16) for y in ([0, 1], [2, 3], [4])]
    assert repr(wrapped.dataset).startswith("CachedDataset(list")


def test_a_loader_diagnosis(stored):
    report = stored("loader_diagnosis.pkl")
    assert (list(report.parts), report.workers) == (["fetching", "collating", "handing over"], 0)
    assert (report.findings[0].kind, report.gains["cache"] > 1, report.batches) == ("cache", 1, 25)
    assert report.findings[0].fix in repr(report)


def test_a_stepper_in_the_middle_of_a_group(stored):
    model, stepper = stored("stepper.pt").values()
    with stepper.autocast():
        loss = model(X).mean()
    assert (stepper.step(loss, 3).stepped, stepper.lrs, stepper.wait) == (True, [0.025], False)
    assert stepper.full_state_dict()["2.bias"].item() == pytest.approx(0.055, abs=1e-3)


def test_a_collector_in_mid_epoch(stored):
    collector = stored("collector.pkl")
    collector.add({"y": torch.tensor([3]), "loss": torch.tensor(3.0)})
    assert_close(collector.result(), {"y": torch.arange(5), "loss": torch.tensor(2.0)})


def test_a_loader_that_accelerate_prepared():
    pytest.importorskip("accelerate").Accelerator(cpu=True)
    last = list(from_file("prepared_loader.pkl"))[-1]
    assert (last["y"].tolist(), last["x"].dtype) == ([4], torch.bfloat16)


def test_a_learner_that_was_exported_with_its_cache():
    fastai = pytest.importorskip("fastai.basics")
    learn = fastai.load_learner(STORED / "5a2c60e/learner.pkl")
    assert_close(learn.get_preds(dl=learn.dls.test_dl(list(X)))[0], OUTPUT)
    data = fastai.Datasets(list(X), [None, None], splits=[[0, 1], [2]])
    learn.dls = data.dataloaders(bs=1, num_workers=0)
    learn.fit(1)
    assert (learn.cache_items.max_bytes, len(learn.cache_items._caches.in_use())) == (1e7, 2)
