"""diagnose_loader, and diagnose on a Learner. Slow work sleeps, so no test depends on a time."""

import os
import pickle
import random
import time
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import (
    ChainDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    WeightedRandomSampler,
)

from tensorcast import (
    CachedDataset,
    DeviceLoader,
    PooledCollate,
    TensorcastError,
    diagnose,
    diagnose_loader,
)
from tensorcast._diagnosis import timing

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class Sleepy(Dataset):
    def __init__(self, delay=0.02, count=64):
        self.delay, self.count = delay, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        time.sleep(self.delay)
        return torch.full((2,), float(range(self.count)[index])), index % 2


class Noise:
    "A transform that draws from the global generators, and from each kind of its own."

    def __init__(self):
        self.python, self.torch = random.Random(0), torch.Generator().manual_seed(0)
        self.old, self.new = np.random.RandomState(0), np.random.default_rng(0)

    def __call__(self, x):
        own = self.python.random() + self.old.rand() + self.new.random()
        shared = random.random() + np.random.rand() + torch.rand(1)
        return x + own + shared + torch.rand(1, generator=self.torch)


class Noisy(Sleepy):
    def __init__(self, *args):
        super().__init__(*args)
        self.transforms, self.calls = [Noise()], 0

    def __getitem__(self, index):
        self.calls += 1
        return self.transforms[0](super().__getitem__(index)[0]), self.calls


class Stream(IterableDataset):
    def __init__(self, delay=0):
        self.delay, self.epochs = delay, 0

    def __iter__(self):
        self.epochs += 1
        for index in range(12):
            time.sleep(self.delay)
            yield index + self.epochs


def kinds(report):
    return {finding.kind for finding in report.findings}


def stateful(*args, **options):
    module = pytest.importorskip("torchdata.stateful_dataloader")
    return module.StatefulDataLoader(*args, **options)


def timms(*args, **options):
    return pytest.importorskip("timm.data.loader").MultiEpochsDataLoader(*args, **options)


def prepared(loader):
    module = pytest.importorskip("accelerate.data_loader")
    return module.prepare_data_loader(loader, None, 2, 0, use_seedable_sampler=True)


def monais():
    monai = pytest.importorskip("monai")
    noise = monai.transforms.Compose([monai.transforms.RandGaussianNoise(1.0)])
    dataset = monai.data.Dataset([np.ones(2)] * 12, noise.set_random_state(0))
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    return monai.data.DataLoader(dataset, batch_size=5, shuffle=True)


SHARED = np.random.RandomState()


class Drawing(Sleepy):
    def __init__(self, *args):
        super().__init__(*args)
        SHARED.seed(0)

    def __getitem__(self, index):
        return SHARED.rand()


def own():
    return torch.Generator().manual_seed(1)


LOADERS = {
    "own generator": lambda: DataLoader(Noisy(0, 12), 5, shuffle=True, generator=own()),
    "sampler": lambda: DataLoader(
        Subset(Noisy(0), range(12)), 5, sampler=WeightedRandomSampler([1] * 12, 12, generator=own())
    ),
    "unbatched": lambda: DataLoader(Noisy(0, 4), None, shuffle=True),
    "persistent": lambda: DataLoader(Noisy(0, 12), 5, True, num_workers=1, persistent_workers=True),
    "stream": lambda: DataLoader(Stream(), 5),
    "unbatched stream": lambda: DataLoader(Stream(), None, num_workers=1),
    "torchdata": lambda: stateful(Noisy(0, 12), 5, shuffle=True),
    "torchdata, workers": lambda: stateful(Noisy(0, 12), 5, shuffle=True, num_workers=1),
    "module's generator": lambda: DataLoader(Drawing(0, 12), 5),
    "accelerate": lambda: prepared(DataLoader(Noisy(0, 12), 5, shuffle=True)),
    "monai": monais,
    "timm": lambda: timms(Noisy(0, 12), 5, shuffle=True),
    "device": lambda: DeviceLoader(DataLoader(Noisy(0, 12), 5, True, num_workers=1), "cpu"),
}


def epochs(make, ask):
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    loader = make()
    batches = iter(loader)
    seen = [next(batches)]
    ask(loader)
    return repr([*seen, *batches, *loader, torch.rand(1), random.random(), np.random.rand()])


SLOW_TO_IMPORT = {"monai": pytest.mark.slow, "timm": pytest.mark.slow}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=SLOW_TO_IMPORT.get(x, ())) for x in LOADERS]
)
def test_asking_in_mid_epoch_changes_nothing(name):
    asked = epochs(LOADERS[name], lambda loader: diagnose_loader(loader, seconds=0.2))
    assert asked == epochs(LOADERS[name], lambda loader: None)


def test_torchdatas_state_is_kept():
    loader = LOADERS["torchdata"]()
    next(iter(loader))
    before = repr(loader.state_dict())
    diagnose_loader(loader, seconds=0.1)
    assert repr(loader.state_dict()) == before


def sleepy_collate(items):
    time.sleep(0.05)
    return items


@pytest.mark.parametrize("workers", [0, 1])
def test_the_parts_are_told_apart(workers):
    "A sleep cannot end early, whatever the machine's load."
    loader = DataLoader(Sleepy(), 2, collate_fn=sleepy_collate, num_workers=workers)
    report = diagnose_loader(loader, seconds=0)
    assert (report.parts["fetching"] > 0.03, report.parts["collating"] >= 0.05) == (True, True)
    assert (report.parts["handing over"] > 0, report.starting > 0) == (bool(workers),) * 2
    assert (report.workers, report.batches) == (workers, 32)
    assert repr(pickle.loads(pickle.dumps(report))) == repr(report)


def test_a_batch_slower_than_the_time_allowed_is_fetched_twice():
    fetched = []
    loader = DataLoader(Sleepy(0.1), 1, collate_fn=lambda items: fetched.append(0) or items)
    report = diagnose_loader(loader, seconds=0.05)
    assert (len(fetched), "At most" in report.findings[0].message) == (2, True)


@pytest.mark.slow
def test_a_cache_is_measured_unless_the_dataset_is_random():
    fixed, noisy = (diagnose_loader(DataLoader(x, 4), seconds=3) for x in (Sleepy(), Noisy()))
    assert (fixed.findings[0].kind, "Measured" in fixed.findings[0].message) == ("cache", True)
    names = {"dataset": Sleepy()}
    exec(fixed.findings[0].fix, names)
    assert "cache" not in kinds(diagnose_loader(DataLoader(names["dataset"], 4), seconds=1))
    (finding,) = (each for each in noisy.findings if each.kind == "cache")
    assert "random must move to its `transform`. At most" in finding.message


class Unstorable(Sleepy):
    "Its items do not pickle, and it works only in the process that made it."

    def __init__(self):
        super().__init__()
        self.owner = os.getpid()

    def __getitem__(self, index):
        assert os.getpid() == self.owner
        return super().__getitem__(index), lambda: None


@pytest.mark.slow
def test_what_fails_when_it_is_tried_is_not_recommended():
    report = diagnose_loader(DataLoader(Unstorable(), 2, collate_fn=len), seconds=3)
    assert "Nothing here will help" in repr(report)


@pytest.fixture
def measured(monkeypatch):
    "Give the measurements: a batch's parts with one worker, which each remedy then shortens."
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(4), raising=False)

    def report(loader, fetch=0.0, collate=0.0, hand_over=0.0, start=0.0, batch=None):
        def run(setup, seconds):
            cached = isinstance(setup.dataset, CachedDataset)
            parts = [fetch / (10 if cached else 1), collate, hand_over / (10 if setup.wrap else 1)]
            each = sum(parts) / max(setup.workers, 1)
            return timing.Run(setup, start if setup.workers else 0, each, [*parts, 0], 2, batch)

        monkeypatch.setattr(timing, "run", run)
        monkeypatch.setattr("tensorcast.loader_diagnosis.run", run)
        return diagnose_loader(loader, seconds=100)

    return report


DATA = Sleepy(0, 1000)
FLOATS = torch.ones(2, 3, 32, 32)


@pytest.mark.parametrize(
    ("loader", "times", "expected"),
    [
        (DataLoader(DATA), {"fetch": 0.1}, {"cache", "workers"}),
        (DataLoader(DATA), {"fetch": 0.0005}, set()),
        (DataLoader(DATA, num_workers=4), {"collate": 0.1}, set()),
        (DataLoader(DATA, num_workers=4), {"hand_over": 0.1}, {"pool"}),
        (DataLoader(DATA, num_workers=4), {"hand_over": 0.1, "batch": FLOATS}, {"pool", "uint8"}),
        (DataLoader(DATA, num_workers=4), {"collate": 0.1, "batch": FLOATS.byte()}, set()),
        (DataLoader(DATA, num_workers=4, collate_fn=PooledCollate()), {"hand_over": 1}, set()),
        (
            DataLoader(DATA, num_workers=4, collate_fn=partial(PooledCollate())),
            {"hand_over": 1},
            set(),
        ),
        (DeviceLoader(DataLoader(DATA, num_workers=4), "cpu"), {"hand_over": 1}, set()),
        (DataLoader(DATA, 100, num_workers=4), {"collate": 0.1, "start": 1}, {"persistent"}),
        (
            DataLoader(DATA, 100, num_workers=4, persistent_workers=True),
            {"collate": 0.1, "start": 1},
            set(),
        ),
        (DataLoader(DATA, 100), {"collate": 0.1, "start": 1}, set()),
        (DataLoader(DATA, 1000), {"collate": 0.1}, set()),
        (DataLoader(Stream()), {"fetch": 0.1}, set()),
        (DataLoader(Stream(), num_workers=2), {"fetch": 0.1}, {"workers"}),
    ],
)
def test_the_findings_that_follow_from_measurements(measured, loader, times, expected):
    report = measured(loader, **times)
    assert kinds(report) == set(report.gains) == expected
    assert ("Nothing here will help" in repr(report)) == (not expected)
    for finding in report.findings:
        assert f"{report.gains[finding.kind]:.1f}× as fast" in finding.message
        exec(finding.fix.rpartition(";")[0])
        compile(finding.fix, "fix", "exec")


def test_gains_are_those_of_an_epoch(measured):
    report = measured(DataLoader(DATA, 100, num_workers=1), fetch=0.1, start=1)
    assert report.gains == pytest.approx(
        {"persistent": 2 / 1, "cache": 2 / 1.1, "workers": 2 / (1.1 + 9 * 0.025)}
    )
    assert [finding.kind for finding in report.findings] == ["persistent", "cache", "workers"]


def test_a_cache_inside_a_subset_counts_as_in_use(measured):
    loader = DataLoader(Subset(CachedDataset(DATA), range(100)), num_workers=4)
    assert kinds(measured(loader, fetch=0.1)) == set()


@pytest.mark.parametrize("size", [None, 2])
def test_a_pooled_loader_runs(size):
    loader = DataLoader(Sleepy(0), size, num_workers=1, collate_fn=PooledCollate())
    assert "pool" not in kinds(diagnose_loader(loader, seconds=0.2))


@pytest.mark.slow
def test_spawned_workers():
    loader = DataLoader(torch.ones(8, 2), 2, num_workers=1, multiprocessing_context="spawn")
    assert "persistent" in kinds(diagnose_loader(loader, seconds=0))


class Once(IterableDataset):
    def __init__(self):
        self.rows = (index for index in range(4))

    def __iter__(self):
        yield from self.rows


def test_mistakes():
    once = DataLoader(Once(), 4)
    for loader, message in [
        (once, "only once"),
        (DataLoader(DATA, sampler=(index for index in range(4))), "sampler cannot be copied"),
        (DataLoader(ChainDataset([once.dataset])), "only once"),
        (iter(once), "must be torch's or fastai's"),
        (DATA, "Wrap a dataset"),
        (DataLoader([]), "no batch"),
        (DataLoader([], num_workers=1), "no batch"),
    ]:
        with pytest.raises(TensorcastError, match=message):
            diagnose_loader(loader)
    assert next(iter(once)).tolist() == [0, 1, 2, 3]
    with pytest.raises(TensorcastError, match="seconds"):
        diagnose_loader(DataLoader(DATA), seconds=-1)
    with pytest.raises(IndexError):
        diagnose_loader(DataLoader(DATA, sampler=[1000], num_workers=1))


def fastais(dataset, **options):
    core = pytest.importorskip("fastai.data.core")
    return core.TfmdDL(dataset, **{"bs": 5, "num_workers": 0} | options)


@pytest.mark.parametrize(
    "make",
    [
        lambda: fastais(Noisy(0, 12), shuffle=True),
        lambda: fastais(Noisy(0, 12), shuffle=True, num_workers=1),
        lambda: fastais(Noisy(0, 4), bs=None),
        lambda: fastais(Stream()),
        lambda: DeviceLoader(fastais(Noisy(0, 12), shuffle=True), "cpu"),
    ],
)
def test_fastais_loader_is_left_as_it_was(make):
    pytest.importorskip("fastai.data.core")  # Importing it draws random numbers
    asked = epochs(make, lambda loader: diagnose_loader(loader, seconds=0.1))
    assert asked == epochs(make, lambda loader: None)


def test_a_language_models_loader_is_not_reshuffled_or_cached(measured):
    text = pytest.importorskip("fastai.text.data")

    def make():
        texts = [torch.arange(9) + index for index in range(9)]
        return text.LMDataLoader(texts, bs=8, seq_len=4, shuffle=True, num_workers=0)

    assert epochs(make, lambda x: diagnose_loader(x, seconds=0.1)) == epochs(make, len)
    assert kinds(measured(make(), fetch=0.1, batch=(FLOATS,))) == {"workers"}


def learner(delay, model):
    basics = pytest.importorskip("fastai.basics")
    loaders = (fastais(Sleepy(delay), shuffle=True) for _ in range(2))
    return basics.Learner(basics.DataLoaders(*loaders), model, basics.CrossEntropyLossFlat())


def test_a_learner_that_waits_for_its_data():
    learn = learner(0.02, nn.Sequential(nn.BatchNorm1d(2), nn.Dropout()))

    def state():
        generators = torch.get_rng_state().tolist(), learn.dls.train.rng.getstate()
        return repr((learn.model.state_dict(), learn.model[0].weight.grad, generators))

    before, report = state(), diagnose(learn, seconds=0.3)
    assert (state(), report.waiting > 0.5, report.subclasses) == (before, True, {})
    assert "learn.add_cb(CacheItems())" in report.findings[0].fix
    assert "waiting for data" in repr(pickle.loads(pickle.dumps(report)))
    with pytest.raises(TensorcastError, match="its own batch"):
        diagnose(learn, torch.ones(2))


@pytest.mark.slow
def test_a_learner_that_does_not_wait():
    model = nn.Linear(2, 2)
    model.register_forward_hook(lambda *_: time.sleep(0.2))
    report = diagnose(learner(0.0005, model), seconds=0.2)
    assert (report.findings, "Nothing here will help" in repr(report)) == ([], True)


def test_a_learners_optimizer_counts_as_work():
    learn, times = learner(0, nn.Linear(2, 2)), []
    stock, before = learn.opt_func, repr(learn.model.state_dict())

    def opt_func(parameters, lr):
        optimizer = stock(parameters, lr)
        optimizer.cbs.append(lambda p, **_: times.append(time.sleep(0.05)))
        return optimizer

    learn.opt_func = opt_func
    report = diagnose(learn, seconds=0)
    assert report.waiting < report.loader.per_batch / 0.1  # A sleep cannot end early
    assert (len(times), repr(learn.model.state_dict()), learn.opt) == (6, before, None)


def test_a_learner_on_torchs_loaders_is_timed_on_a_whole_batch():
    basics, sizes = pytest.importorskip("fastai.basics"), set()
    model, loaders = nn.Linear(2, 2), [DataLoader(Sleepy(0.01, 5), 4) for _ in range(2)]
    model.register_forward_pre_hook(lambda module, args: sizes.add(len(args[0])))
    learn = basics.Learner(basics.DataLoaders(*loaders), model, nn.CrossEntropyLoss())
    assert "CachedDataset(dataset)" in diagnose(learn, seconds=0).findings[0].fix
    assert sizes == {4}


def test_an_empty_fastai_loader():
    with pytest.raises(TensorcastError, match="no batch"):
        diagnose_loader(fastais(Sleepy(0, 3), drop_last=True))


@pytest.mark.parametrize(("workers", "share"), [(0, 0.75), (1, 1 - 1 / 3.1), (4, 1 - 1 / 1.3)])
def test_workers_overlap_the_step(workers, share):
    "Ten batches that take 3 seconds each, and a step of 1."
    setup = timing.Setup(DATA, len, None, 1, workers, length=10)
    run = timing.Run(setup, 0, 3 / max(workers, 1), [3, 0, 0, 0], 2, None)
    assert 1 - 1 / run.average(step=1) == pytest.approx(share)


class Counted(Sleepy):
    "It counts its fetches in a file, since a diagnosis puts its attributes back."

    def __init__(self, file):
        super().__init__(0.005, 10)
        self.file = file

    def __getitem__(self, index):
        with open(self.file, "a") as file:
            file.write(".")
        return super().__getitem__(index)


def test_a_learner_with_a_cache_is_timed_with_it(tmp_path):
    learn = learner(0, nn.Linear(2, 2))
    learn.dls.train = fastais(Counted(tmp_path / "count"))
    learn.add_cb(pytest.importorskip("tensorcast.fastai").CacheItems())
    fetched = []
    learn.dls.train.after_batch = lambda batch: fetched.extend(batch[1]) or batch
    assert "cache" not in kinds(diagnose(learn, seconds=1000))  # Runs end by their count
    assert len((tmp_path / "count").read_text()) < len(fetched) / 2
    assert "do_item" not in vars(learn.dls.train)


def test_fastais_cache_is_not_advised_for_a_random_dataset():
    assert "cache" not in kinds(diagnose_loader(fastais(Noisy(0.005)), seconds=0))
