"""diagnose_loader, and diagnose on a Learner. Slow work sleeps, so no test depends on a time."""

import io
import itertools
import multiprocessing
import os
import pickle
import queue
import random
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from cached import temp  # noqa: F401
from pictures import encoded, noise, write_folder
from PIL import Image
from torch import nn
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    WeightedRandomSampler,
)
from torchvision import transforms

from tensorcast import (
    CachedDataset,
    DeviceLoader,
    PooledCollate,
    TensorcastError,
    diagnose,
    diagnose_loader,
    speed_up,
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


class Pictures(Sleepy):
    def __init__(self, *steps, delay=0.01, count=48, side=40):
        super().__init__(delay, count)
        floats = [transforms.ToTensor(), transforms.Normalize([0.4] * 3, [0.2] * 3)]
        self.transform, self.side = transforms.Compose([*steps, *floats]), side

    def __getitem__(self, index):
        time.sleep(self.delay)
        file = io.BytesIO(encoded(noise(index, (self.side, self.side))))
        return self.transform(Image.open(file).convert("RGB")), index


def finding(report, kind):
    (found,) = (each for each in report.findings if each.kind == kind)
    return found


def two_epochs(loader):
    torch.manual_seed(0)
    return [torch.cat(parts) for parts in zip(*loader, *loader, strict=True)]


def prefetching(loader):
    module = pytest.importorskip("timm.data.loader")
    return module.PrefetchLoader(loader, device=torch.device("cpu"))


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: DeviceLoader(x, "cpu"), prefetching])
@pytest.mark.parametrize("workers", [0, 1])
def test_every_printed_line_runs_and_changes_only_what_it_says(wrap, workers, monkeypatch):
    def make():
        dataset = Pictures(transforms.RandomResizedCrop(24), transforms.RandomHorizontalFlip())
        starting = {"worker_init_fn": lambda worker: time.sleep(0.3)}
        return wrap(DataLoader(dataset, 4, shuffle=True, num_workers=workers, **starting))

    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(4), raising=False)
    monkeypatch.setattr("tensorcast.loader_diagnosis._gain", lambda *runs: next(gains))
    gains = iter([2, 4, 5 * workers])  # So that every remedy is printed, whatever the load
    report, (images, ids) = diagnose_loader(make(), seconds=15), two_epochs(make())
    assert kinds(report) == {"cache", "workers", *["persistent"] * workers}
    for kind, message, line in report.findings:
        exec(line, names := {"loader": make()})
        found = two_epochs(names["loader"])
        assert (found[0].shape, found[1].sort()[0].tolist()) == (images.shape, sorted(ids.tolist()))
        if "draws" not in message:
            assert (found[1].equal(ids), found[0].equal(images)) == (True, True), kind


@pytest.mark.slow
def test_the_steps_and_the_size_of_the_cache(monkeypatch):
    monkeypatch.setattr("tensorcast.loader_diagnosis._gain", lambda *runs: 2)
    dataset = Pictures(transforms.Resize(99), transforms.RandomRotation(9), count=200, side=120)
    report = diagnose_loader(DataLoader(dataset, 4), seconds=5)
    assert [(name, role) for name, _, role in report.steps] == [
        ("reading and decoding", "cached"),
        ("Resize", "cached"),
        ("RandomRotation", "random"),
        ("ToTensor", "fused"),
        ("Normalize", "fused"),
    ]
    assert sum(step[1] for step in report.steps) == pytest.approx(report.parts["fetching"])
    list(fast := speed_up(DataLoader(dataset, 4)))
    stated = re.search(
        r"takes ([\d.]+) MB for the whole dataset, which fits", repr(report.findings)
    )
    assert float(stated[1]) * 1e6 == pytest.approx(
        fast.dataset._fetch_cache.store.usage().nbytes, rel=0.1
    )
    assert "cache" not in kinds(diagnose_loader(fast, seconds=2))


@pytest.mark.slow
def test_large_files_that_do_not_fit_and_a_cache_that_is_full():
    dataset = Pictures(transforms.RandomCrop(8), count=10**9, side=600)
    report = diagnose_loader(DataLoader(dataset, 2, sampler=range(40)), seconds=4)
    assert "put a `Resize` first" in finding(report, "full").message
    assert "cache" not in kinds(report)
    small = speed_up(DataLoader(Pictures(transforms.RandomCrop(8)), 4), max_bytes=50_000)
    assert "Raise `max_bytes`" in finding(diagnose_loader(small, seconds=2), "full").message


def test_a_slow_random_step_is_named_as_text():
    def step(image):
        time.sleep(0.02 + random.random() / 1e3)
        return image

    step.__name__ = "<b>warp"
    report = diagnose_loader(DataLoader(Pictures(step, delay=0), 2), seconds=2)
    assert finding(report, "random").message.startswith("<b>warp takes")
    assert (report._repr_html_().count("&lt;b&gt;warp"), "<b>" in report._repr_html_()) == (2, 0)


@pytest.mark.slow
def test_a_dataset_that_cannot_be_cached_or_is_cached_gets_no_cache():
    for dataset in (Noisy(0.005), Subset(CachedDataset(Sleepy(0.005), version=1), range(40))):
        report = diagnose_loader(DataLoader(dataset, 4), seconds=2)
        assert not kinds(report) & {"cache", "version", "full"}


@pytest.mark.slow
def test_monais_full_cache_and_its_own_draws_are_left_alone():
    monai = pytest.importorskip("monai")
    steps = [monai.transforms.RandGaussianNoise(1.0), lambda x: time.sleep(0.005) or x]
    volumes = [np.ones((1, 32, 32, 32), "f4")] * 24
    dataset = monai.data.CacheDataset(volumes, monai.transforms.Compose(steps), progress=False)
    report = diagnose_loader(DataLoader(dataset, 4), seconds=3)
    assert not kinds(report) & {"cache", "workers"}


class Unstorable(Sleepy):
    def __getitem__(self, index):
        assert torch.utils.data.get_worker_info() is None
        return super().__getitem__(index), lambda: None


@pytest.mark.slow
def test_what_fails_when_it_is_tried_is_not_recommended():
    report = diagnose_loader(DataLoader(Unstorable(), 2, collate_fn=len), seconds=8)
    assert "Nothing here will help" in repr(report)


def test_remedies_without_time_are_named():
    report = diagnose_loader(DataLoader(Sleepy(0.05), 1), seconds=0)
    assert (report.findings, "no time to try: cache" in repr(report)) == ([], True)


class Queued(IterableDataset):
    def __init__(self, source):
        self.source = source
        for item in [*range(8), None]:
            source.put(item)

    def __iter__(self):
        return iter(self.source.get, None)


class Once(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return map(int, self.rows)


def test_nothing_is_used_up(tmp_path):
    (tmp_path / "rows").write_text("\n".join(map(str, range(8))))
    with open(tmp_path / "rows") as file:
        loaders = [
            DataLoader(x, 4) for x in (Queued(queue.Queue()), Once(iter(range(8))), Once(file))
        ]
        for loader in [*loaders, DataLoader(range(8), 4, sampler=iter(range(8)))]:
            diagnose_loader(loader, seconds=0)
            assert torch.cat(list(loader)).tolist() == list(range(8))
    with pytest.raises(TensorcastError, match="only once"):
        diagnose_loader(DataLoader(Queued(multiprocessing.Queue()), 4))


class Threaded(Sleepy):
    def __getitem__(self, index):
        return self.pool.submit(int, index).result()


@pytest.mark.slow
def test_a_dataset_that_waits_for_its_threads_ends_at_the_deadline():
    with ThreadPoolExecutor(1) as pool:
        (dataset := Threaded()).pool = pool
        assert dataset[3] == 3
        with pytest.raises(TensorcastError, match="waits for threads"):
            diagnose_loader(DataLoader(dataset, 2), seconds=0)
        assert dataset[4] == 4


@pytest.mark.parametrize("workers", [0, 1])
def test_nested_tensors(workers):
    collate = partial(torch.nested.nested_tensor, layout=torch.jagged)
    loader = DataLoader(
        [torch.ones(n + 1) for n in range(8)], 4, collate_fn=collate, num_workers=workers
    )
    assert diagnose_loader(loader, seconds=0).batches == 2


def test_workers_that_cannot_start():
    options = {"num_workers": 1, "multiprocessing_context": "spawn"}
    with pytest.raises(TensorcastError, match=r"cannot start: .*lambda"):
        diagnose_loader(DataLoader(range(8), collate_fn=lambda items: items, **options))


DATA = Sleepy(0, 1000)


@pytest.mark.parametrize("size", [None, 2])
def test_a_pooled_loader_runs(size):
    loader = DataLoader(Sleepy(0), size, num_workers=1, collate_fn=PooledCollate())
    assert "pool" not in kinds(diagnose_loader(loader, seconds=0.2))


@pytest.mark.slow
def test_spawned_workers():
    loader = DataLoader(torch.ones(8, 2), 2, num_workers=1, multiprocessing_context="spawn")
    assert "persistent" in kinds(diagnose_loader(loader, seconds=0))


def test_mistakes():
    for loader, message in [
        (iter(DataLoader(DATA)), "must be torch's or fastai's"),
        (DATA, "Wrap a dataset"),
        (DataLoader([]), "no batch"),
        (DataLoader([], num_workers=1), "no batch"),
    ]:
        with pytest.raises(TensorcastError, match=message):
            diagnose_loader(loader)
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


def test_a_language_models_loader_is_not_reshuffled_or_cached():
    text = pytest.importorskip("fastai.text.data")

    def make():
        texts = [torch.arange(9) + index for index in range(9)]
        return text.LMDataLoader(texts, bs=8, seq_len=4, shuffle=True, num_workers=0)

    assert epochs(make, lambda x: diagnose_loader(x, seconds=0.1)) == epochs(make, len)
    assert "cache" not in kinds(diagnose_loader(make(), seconds=1))


def learner(delay, model):
    basics = pytest.importorskip("fastai.basics")
    loaders = (fastais(Sleepy(delay), shuffle=True) for _ in range(2))
    return basics.Learner(basics.DataLoaders(*loaders), model, basics.CrossEntropyLossFlat())


@pytest.mark.slow
def test_a_learner_that_waits_for_its_data():
    learn = learner(0.02, nn.Sequential(nn.BatchNorm1d(2), nn.Dropout()))

    def state():
        generators = torch.get_rng_state().tolist(), learn.dls.train.rng.getstate()
        return repr((learn.model.state_dict(), learn.model[0].weight.grad, generators))

    before, report = state(), diagnose(learn, seconds=6)
    assert (state(), report.waiting > 0.5, report.subclasses) == (before, True, {})
    exec(finding(report, "version").fix, {"learn": learn})
    assert repr(learn.cache_items).startswith("CacheItems(0 items")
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
    assert diagnose(learn, seconds=0).waiting > 0
    assert sizes == {4}


def test_an_empty_fastai_loader():
    with pytest.raises(TensorcastError, match="no batch"):
        diagnose_loader(fastais(Sleepy(0, 3), drop_last=True))


@pytest.mark.parametrize(("workers", "share"), [(0, 0.75), (1, 1 - 1 / 3.1), (4, 1 - 1 / 1.3)])
def test_workers_overlap_the_step(workers, share):
    "Ten batches that take 3 seconds each, and a step of 1."
    run = timing.Run(workers, False, 10, 0, 3 / max(workers, 1), [3, 0, 0, 0], 2, None)
    assert 1 - 1 / run.average(step=1) == pytest.approx(share)


@pytest.mark.slow
def test_a_learner_with_a_cache_is_timed_with_it():
    learn = learner(0.02, nn.Linear(2, 2))
    learn.add_cb(pytest.importorskip("tensorcast.fastai").CacheItems(version=1))
    report = diagnose(learn, seconds=5)
    assert not {"cache", "version"} & {*kinds(report), *report.loader.untried}
    assert "do_item" not in vars(learn.dls.train)


def test_fastais_cache_is_not_advised_for_a_random_dataset():
    assert not {"cache", "version"} & kinds(diagnose_loader(fastais(Noisy(0.005)), seconds=2))


@pytest.mark.slow
def test_the_line_is_named_for_opencvs_decoding_whatever_follows_it(tmp_path, monkeypatch):
    import albumentations as alb
    import cv2

    class Masked(Sleepy):
        def __getitem__(self, index):
            time.sleep(0.0002)  # No remedy is tried for a batch that takes a millisecond
            out = steps(image=cv2.imread(str(files[index])), mask=np.zeros((30, 30), "u1"))
            return out["image"], out["mask"].long()

    files = sorted(write_folder(tmp_path, 64, (30, 30)).glob("*/*"))
    steps = alb.Compose(
        [alb.Resize(8, 8), alb.HorizontalFlip(), alb.ToTensorV2()], is_check_shapes=False
    )
    monkeypatch.setattr("tensorcast.loader_diagnosis._gain", lambda *runs: 2)
    report = diagnose_loader(DataLoader(Masked(), 16), seconds=4)
    assert report.findings[0].fix.endswith("speed_up(loader)")
    assert [(name, role) for name, _, role in report.steps] == [
        ("reading and decoding", "cached"),
        ("Resize", ""),
        ("HorizontalFlip", "random"),
        ("ToTensorV2", ""),
    ]


@pytest.mark.slow
def test_a_stream_of_images_is_tried_with_the_line(monkeypatch):
    class Streamed(IterableDataset):
        def __iter__(self):
            return map(Pictures(delay=0.001).__getitem__, itertools.count())

    monkeypatch.setattr("tensorcast.loader_diagnosis._gain", lambda *runs: 2)
    report = diagnose_loader(DataLoader(Streamed(), 4), seconds=4)
    assert "grows with the stream" in finding(report, "cache").message


@pytest.mark.slow
def test_a_trial_is_not_forked_on_macos(monkeypatch):
    from tensorcast import Collector
    from tensorcast._loading import spawning

    class OnMacos:
        platform = "darwin"

        def __getattr__(self, name):
            return getattr(sys, name)

    monkeypatch.setattr(spawning, "sys", OnMacos())
    monkeypatch.setattr(os, "fork", lambda: pytest.fail("it forked"))
    loader = DataLoader(range(64), 8, collate_fn=lambda rows: torch.tensor(rows))
    assert "batch" in str(diagnose_loader(loader, seconds=1))
    collector = Collector(loader)
    for batch in loader:
        collector.add(batch)
    assert collector.result().tolist() == [*range(64)]


@pytest.fixture
def unforked(monkeypatch):
    "Trials run in this process, where a debugger or a measure of coverage can follow them."

    def run(trial, seconds, grace=0):
        *_, last = trial()
        return last

    monkeypatch.setattr("tensorcast.loader_diagnosis.in_child", run)


@pytest.mark.slow
@pytest.mark.usefixtures("unforked")
@pytest.mark.parametrize("workers", [0, 1])
def test_what_the_trials_find_in_a_folder_of_images(workers, tmp_path):
    from torchvision.datasets import ImageFolder

    steps = transforms.Compose([transforms.RandomResizedCrop(16), transforms.ToTensor()])
    dataset = ImageFolder(write_folder(tmp_path, 16, (1200, 900)), steps)
    report = diagnose_loader(DataLoader(dataset, 4, num_workers=workers), seconds=3)
    assert {"RandomResizedCrop", "ToTensor"} < {name for name, *_ in report.steps}
    assert "cache" in [*report.gains, *report.untried]


@pytest.mark.slow
@pytest.mark.usefixtures("unforked")
def test_what_the_trials_find_in_fastais_loader(tmp_path):
    from fastai.vision.all import ImageDataLoaders, Resize

    folder = write_folder(tmp_path, 20, (1200, 900))
    options = {"valid_pct": 0.2, "bs": 4, "num_workers": 0, "item_tfms": Resize(16)}
    report = diagnose_loader(ImageDataLoaders.from_folder(folder, **options).train, seconds=3)
    assert "Resize" in {name for name, *_ in report.steps}
    assert "batch transforms" in report.parts


@pytest.mark.slow
@pytest.mark.usefixtures("unforked")
def test_what_the_trials_find_in_work_of_the_datasets_own():
    report = diagnose_loader(DeviceLoader(DataLoader(Sleepy(0.01, 32), 4), "cpu"), seconds=3)
    assert "version" in [*report.gains, *report.untried]
