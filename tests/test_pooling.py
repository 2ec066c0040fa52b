"""PooledCollate in the loaders that people use. As a script, it runs Lightning on two ranks."""

import copy
import functools
import pickle
import subprocess
import sys
import warnings

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from tensorcast import (
    BatchSpec,
    DeviceLoader,
    PooledCollate,
    TensorcastError,
    Transfer,
    batch_size,
    named_tensors,
    to_dtype,
)

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
METHODS = pytest.mark.parametrize("method", ["fork", slow("spawn"), slow("forkserver")])


def sample(index):
    return [torch.full((3, 80, 80), float(index)), index]


class Made(Dataset):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return sample(index)


DATA = Made(11)


def came_by_the_pool(batch):
    return all("window" in vars(x.untyped_storage()) for _, x in named_tensors(batch))


def loader_classes():
    from monai import data
    from timm.data.loader import MultiEpochsDataLoader
    from torchdata.stateful_dataloader import StatefulDataLoader

    monai = {"MONAI": data.DataLoader, "MONAI's threaded": data.ThreadDataLoader}
    return {
        "torch": DataLoader,
        "torchdata": StatefulDataLoader,
        "timm": MultiEpochsDataLoader,
    } | monai


@METHODS
@pytest.mark.parametrize("name", ["torch", "torchdata", "timm", "MONAI", "MONAI's threaded"])
def test_each_loader_gives_its_own_batches(name, method):
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": method}
    loader = loader_classes()[name](DATA, batch_size=4, collate_fn=PooledCollate(), **options)
    for _ in range(2):
        batches = list(loader)
        assert_close(batches, list(DataLoader(DATA, 4)))
        assert came_by_the_pool(batches)


@pytest.mark.parametrize("threads", [False, True])
def test_monais_own_collation_and_its_thread_workers(threads):
    from monai.data import MetaTensor, ThreadDataLoader, list_data_collate

    data = [[{"x": MetaTensor(x, meta={"n": index})}] * 2 for x, index in map(sample, range(5))]
    options = {"batch_size": 2, "num_workers": 1, "use_thread_workers": threads}
    ours = list(ThreadDataLoader(data, collate_fn=PooledCollate(list_data_collate), **options))
    for a, b in zip(ours, ThreadDataLoader(data, batch_size=2), strict=True):
        assert (type(a["x"]), a["x"].is_batch, came_by_the_pool(a)) == (
            MetaTensor,
            True,
            not threads,
        )
        assert_close((a["x"].as_tensor(), a["x"].meta["n"]), (b["x"].as_tensor(), b["x"].meta["n"]))


@METHODS
def test_torchdata_resumes(method):
    def make():
        options = {"num_workers": 1, "multiprocessing_context": method, "shuffle": True}
        return loader_classes()["torchdata"](DATA, 3, collate_fn=PooledCollate(), **options)

    first, resumed = make(), make()
    batches = iter(first)
    next(batches)
    resumed.load_state_dict(first.state_dict())
    rest = list(resumed)
    assert_close(rest, [next(batches) for _ in range(3)])
    assert came_by_the_pool(rest)


@METHODS
def test_accelerate_rebuilds_the_loader(method):
    from accelerate import Accelerator

    from tensorcast.accelerate import prepare_loader

    accelerator, expected = Accelerator(cpu=True), list(DataLoader(DATA, 4))
    options = {"num_workers": 1, "multiprocessing_context": method}
    bare = DataLoader(DATA, 4, collate_fn=PooledCollate(), **options)
    for loader in (accelerator.prepare(bare), prepare_loader(accelerator, bare)):
        batches = list(accelerator.skip_first_batches(loader, 1))
        assert_close(batches, expected[1:])
        assert came_by_the_pool(batches)


def test_the_trainer_trains_alike(tmp_path):
    import hugging_face
    import transformers

    def train(collator):
        model, seen = hugging_face.language_model(), []
        model.register_forward_pre_hook(
            lambda _, a, k: seen.append(k["input_ids"]), with_kwargs=True
        )
        options = {"dataloader_num_workers": 1, "save_strategy": "no", "disable_tqdm": True}
        args = transformers.TrainingArguments(tmp_path, num_train_epochs=2, use_cpu=True, **options)
        transformers.Trainer(model, args, collator, hugging_face.DATA).train()
        return model.state_dict(), came_by_the_pool(seen)

    (ours, pooled), (stock, _) = train(PooledCollate(hugging_face.pad)), train(hugging_face.pad)
    assert_close(ours, stock, rtol=0, atol=0)
    assert pooled


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("wrap", [iter, lambda loader: DeviceLoader(loader, "cpu")])
@pytest.mark.parametrize("size", [None, 2])
def test_the_default_is_torchs(workers, wrap, size):
    data = [[torch.ones(2).numpy(), torch.zeros(2).numpy()]] * 3  # One sample looks like a batch
    loader = DataLoader(data, size, num_workers=workers, collate_fn=PooledCollate())
    assert_close(list(wrap(loader)), list(DataLoader(data, size)))


class BatchesItself(IterableDataset):
    def __iter__(self):
        yield PooledCollate()([1, 2]) + 1
        yield from (x + 1 for x in DataLoader([3, 4], 2, collate_fn=PooledCollate()))


@pytest.mark.parametrize("outer", [None, PooledCollate()])
def test_inside_a_stream_that_the_loader_batches_it_is_the_plain_function(outer):
    loader = DataLoader(BatchesItself(), 2, num_workers=1, collate_fn=outer)
    assert [x.tolist() for x in loader] == [[[2, 3], [4, 5]]]


def test_inside_a_dataset_or_called_directly_it_is_the_plain_function():
    loader = DataLoader(BatchesItself(), None, num_workers=1, collate_fn=PooledCollate())
    assert [x.tolist() for x in loader] == [[2, 3], [4, 5]]
    spec = BatchSpec.from_loader(DataLoader(DATA, 4, collate_fn=PooledCollate()))
    assert batch_size(PooledCollate()([sample(1)] * 3), spec=spec) == 3


@pytest.mark.parametrize(
    "touch",
    [
        len,
        list,
        lambda batch: batch["x"],
        lambda batch: batch.float(),
        lambda batch: batch / 255,
        lambda batch: {**batch},
        lambda batch: batch + 1 if isinstance(batch, torch.Tensor) else batch,
        lambda batch: to_dtype({"x": batch}, "bf16"),
        torch.sum,
    ],
)
def test_it_must_be_outermost(touch):
    loader = DataLoader([1], num_workers=1, collate_fn=lambda rows: touch(PooledCollate()(rows)))
    batches = iter(loader)
    with pytest.raises(TensorcastError, match="must be the outermost"):
        next(batches)
    assert list(batches) == []


def test_one_instance_and_its_copies_serve_loaders_at_once():
    one = PooledCollate(default_collate)
    collates = [one, one, copy.copy(one), copy.deepcopy(one), pickle.loads(pickle.dumps(one))]
    loaders = [DataLoader(DATA, 4, num_workers=1, collate_fn=each) for each in collates]
    together = list(zip(*loaders, strict=True))
    assert_close(together, [(batch,) * 5 for batch in DataLoader(DATA, 4)])
    assert b"tensorcast._" not in pickle.dumps(one)


class Mixup:
    enabled = True

    def __call__(self, rows):
        return self.enabled


def test_the_functions_attributes_are_reached_through_it():
    collate = PooledCollate(Mixup())
    collate.enabled = False
    assert (collate([1]), collate.enabled, hasattr(collate, "tokenizer")) == (False, False, False)
    assert repr(PooledCollate()) == "PooledCollate()"
    with pytest.raises(TensorcastError, match="with the brackets"):
        next(iter(DataLoader([1], collate_fn=PooledCollate)))


def test_a_device_loaders_repr_says_whether_it_pools():
    def shown(loader):
        return repr(DeviceLoader(loader, Transfer(plain=False)))

    own_iter = functools.partial(loader_classes()["MONAI's threaded"], DATA, num_workers=1)
    stock = shown(DataLoader(DATA, num_workers=1))
    assert stock == "DeviceLoader(DataLoader, Transfer(plain=False), pooling on)"
    assert "pooling off" in shown(own_iter())
    assert "PooledCollate" in shown(own_iter())
    assert "pooling on" in shown(own_iter(collate_fn=PooledCollate()))
    assert all("no workers" in shown(each) for each in (DataLoader(DATA), [1], iter([1])))


def lightning_module():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.epochs = torch.nn.Linear(1, 1), [[], []]

        def training_step(self, batch):
            x, ids = batch
            assert (came_by_the_pool(batch), x[:, 0, 0, 0].tolist()) == (True, ids.tolist())
            self.epochs[self.current_epoch] += ids.tolist()
            return self.layer(x.mean()[None]).sum()

        def on_train_end(self):
            seen = self.all_gather(torch.tensor(self.epochs))  # By rank, epoch and step
            assert all(sorted(seen[:, e].flatten().tolist()) == list(range(10)) for e in (0, 1))
            assert not torch.equal(seen[:, 0], seen[:, 1])
            sys.stdout.write("passed\n")

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    Module.__qualname__ = "Module"
    return Module


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_lightning_still_shards_and_reshuffles(strategy):
    result = subprocess.run([sys.executable, __file__, strategy], capture_output=True, text=True)
    assert (result.returncode, result.stdout.count("passed\n")) == (0, 2), result.stderr


if __name__ in ("__main__", "__mp_main__"):
    Module = lightning_module()
if __name__ == "__main__":
    import lightning

    warnings.simplefilter("ignore")
    options = {"num_workers": 1, "multiprocessing_context": "fork"}
    loader = DataLoader(Made(10), 2, shuffle=True, collate_fn=PooledCollate(), **options)
    trainer = lightning.Trainer(
        accelerator="cpu", strategy=sys.argv[1], devices=2, max_epochs=2, barebones=True
    )
    trainer.fit(Module(), loader)
