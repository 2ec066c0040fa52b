"""TransferMixin in a real Trainer. As a script, this is one rank of the DDP test."""

import dataclasses
import functools
import pickle
import sys
import warnings

import lightning
import pytest
import pytorch_lightning
import torch
from launch import torchrun
from torch import nn
from torch.utils.data import DataLoader
from torchvision import tv_tensors

from tensorcast import BatchSpec, DeviceLoader, TensorcastError, Transfer
from tensorcast.lightning import TransferMixin, TransferPrecision

pytestmark = pytest.mark.filterwarnings("ignore:.*(many workers|overridden|logging interval)")
PACKAGES = pytest.mark.parametrize("package", [lightning.pytorch, pytorch_lightning])


@dataclasses.dataclass(frozen=True)
class Batch:
    images: list
    targets: list


def collate(rows):
    images = [tv_tensors.Image(torch.full((3, 2, 2 + row), float(row))) for row in rows]
    box = tv_tensors.BoundingBoxes(
        [[1001.0, 703, 1003, 705]], format="XYXY", canvas_size=(999, 1999)
    )
    return Batch(images, [{"boxes": box.clone()} for _ in rows])


def loader():
    return DataLoader(range(10), 4, collate_fn=collate)


def fit(module, data=None, package=lightning, **options):
    trainer = package.Trainer(
        accelerator="cpu",
        max_epochs=1,
        logger=False,
        num_sanity_val_steps=0,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    trainer.fit(module, *([data] if data else [loader(), loader()]))
    return trainer


class Base(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = nn.Linear(1, 1), set()

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.seen.add(("hook", type(batch.images[0]), batch.images[0].dtype))
        return batch

    def training_step(self, batch):
        self.seen.add(("step", type(batch.images[0]), batch.images[0].dtype))
        assert batch.targets[0]["boxes"].tolist() == [[1001, 703, 1003, 705]]
        return self.layer(batch.images[0].mean()[None]).sum()

    def validation_step(self, batch):
        mean = torch.stack([image.float().mean() for image in batch.images]).mean()
        self.log_dict({"mean": mean}, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


class Module(TransferMixin, Base):
    pass


class Data(TransferMixin, lightning.LightningDataModule):
    transfer = Transfer(keep_dtype="boxes")

    def train_dataloader(self):
        return loader()

    def val_dataloader(self):
        return loader()


def check(module, trainer, dtype=torch.float32):
    assert module.seen == {("hook", tv_tensors.Image, torch.float32), ("step", torch.Tensor, dtype)}
    assert trainer.callback_metrics["mean"].item() == pytest.approx(4.5)


@pytest.mark.parametrize("data", [None, Data])
def test_frozen_batches_hooks_and_weighted_metrics(data):
    module = Module()
    check(module, fit(module, data and data()))


@pytest.mark.parametrize("data", [None, Data])
def test_true_half_precision(data):
    module = Module()
    check(
        module, fit(module, data and data(), plugins=TransferPrecision("bf16-true")), torch.bfloat16
    )


def test_on_the_data_module_alone():
    module = Base()
    fit(module, Data(), limit_val_batches=0)
    assert ("step", torch.Tensor, torch.float32) in module.seen
    assert ("hook", tv_tensors.Image, torch.float32) in module.seen


def test_the_plugin_alone():
    plugin = TransferPrecision("16-true")
    assert plugin.convert_module(Base()).layer.weight.dtype == torch.float16
    batch = plugin.convert_input(collate([1]))
    assert (batch.images[0].dtype, batch.targets[0]["boxes"].dtype) == (torch.half, torch.float)


def test_hooks_chain_through_super_and_run_once():
    calls = []

    class Child(Module):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            calls.append("move")
            return super().transfer_batch_to_device(batch, device, dataloader_idx)

        def on_after_batch_transfer(self, batch, dataloader_idx):
            batch = super().on_after_batch_transfer(batch, dataloader_idx)
            calls.append(type(batch.images[0]))
            return batch

    module = Child()
    module.transfer = Transfer(hooks=module)
    check(module, fit(module))
    assert calls == ["move", tv_tensors.Image] * 6


def test_the_mixin_hides_no_method_of_a_base_module():
    class Adding(lightning.LightningModule):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return batch + dataloader_idx

        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return batch + 10

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch + 100

        def count_samples(self, batch):
            return 7

    class Mixed(TransferMixin, Adding):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return super().on_before_batch_transfer(batch, dataloader_idx)

        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return super().transfer_batch_to_device(batch, device, dataloader_idx)

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return super().on_after_batch_transfer(batch, dataloader_idx)

    module = Mixed()
    batch = module.on_before_batch_transfer(torch.zeros(1), 2)
    assert module._apply_batch_transfer_handler(batch).tolist() == [112]
    assert module.count_samples(batch) == 7


def test_what_is_refused():
    class Doubtful(TransferMixin, lightning.LightningModule):
        def validation_step(self, batch):
            self.log("value", 1.0)

    trainer = lightning.Trainer(
        accelerator="cpu", logger=False, precision="bf16-true", enable_progress_bar=False
    )
    batches = DataLoader([{"x": torch.ones(2), "w": torch.ones(3)}], None)
    with pytest.raises(TensorcastError, match="count_samples"):
        trainer.validate(Doubtful(), batches, verbose=False)

    class Sums(TransferMixin, lightning.LightningModule):
        def validation_step(self, batch):
            self.log("total", 1.0, reduce_fx="sum")

        def on_validation_epoch_end(self):
            self.log("end", 2.0)

    assert trainer.validate(Sums(), batches, verbose=False) == [{"total": 1, "end": 2}]

    class Own(lightning.pytorch.plugins.HalfPrecision):
        pass

    trainer = lightning.Trainer(accelerator="cpu", logger=False, plugins=Own("bf16-true"))
    with pytest.raises(TensorcastError, match="Derive it from"):
        trainer.validate(Doubtful(), batches, verbose=False)


def test_a_data_module_with_hooks_needs_the_mixin_and_inherits_the_transfer():
    class Plain(lightning.LightningDataModule):
        train_dataloader = val_dataloader = staticmethod(loader)

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch

    class Mixed(TransferMixin, Plain):
        pass

    with pytest.raises(TensorcastError, match="Give the DataModule the mixin"):
        fit(Module(), Plain())
    module = Module().double()
    module.transfer = Transfer(dtype="fp64")
    fit(module, Mixed())
    assert module.seen == {("step", torch.Tensor, torch.float64)}


def test_batches_that_a_device_loader_has_prepared():
    module = Module()
    module.transfer = False
    prepared = DeviceLoader(loader(), "cpu")
    trainer = fit(module, limit_train_batches=0)
    assert trainer.validate(module, prepared, verbose=False) == [{"mean": pytest.approx(4.5)}]
    assert module.seen == set()
    with pytest.raises(TensorcastError, match="must be"):
        TransferPrecision("bf16-mixed")


def classes_of(package):
    class Root(package.LightningModule):
        training_step, validation_step = Base.training_step, Base.validation_step
        configure_optimizers = Base.configure_optimizers

        def __init__(self):
            super().__init__()
            self.layer, self.seen = nn.Linear(1, 1), set()

    class Bare(TransferMixin, Root):
        transfer = Transfer(dtype="fp64")

    class Source(package.LightningDataModule):
        train_dataloader = val_dataloader = staticmethod(loader)

    return Root, Bare, Source


def watch(self, batch, dataloader_idx):
    self.calls.append(type(batch.images[0]))
    return batch


def wrap(hook):
    @functools.wraps(hook)
    def wrapper(*args):
        (args[0] if len(args) == 3 else hook.owner).calls.append(type(args[-2].images[0]))
        return hook(*args)

    return wrapper


def wrap_on_the_object(module, name):
    hook = getattr(module, name)
    hook.owner = module
    setattr(module, name, wrap(hook))


PATCHES = {
    "class": lambda module, name: setattr(type(module), name, watch),
    "base": lambda module, name: setattr(type(module).__bases__[1], name, watch),
    "object": lambda module, name: setattr(module, name, functools.partial(watch, module)),
    "around the class's": lambda m, name: setattr(type(m), name, wrap(getattr(type(m), name))),
    "around the object's": wrap_on_the_object,
}


@pytest.mark.parametrize("name", ["on_before_batch_transfer", "on_after_batch_transfer"])
@pytest.mark.parametrize("patch", PATCHES)
def test_a_hook_added_later_runs_once_as_a_step(patch, name):
    module = classes_of(lightning)[1]().double()
    module.calls = []
    PATCHES[patch](module, name)
    fit(module)
    assert module.calls == [tv_tensors.Image] * 6
    assert module.seen == {("step", torch.Tensor, torch.float64)}


def test_a_hook_added_during_a_run_and_one_that_is_put_back():
    class Patches(lightning.Callback):
        def on_train_batch_end(self, *args):
            cls.on_after_batch_transfer = watch

    cls = type("Child", (Module,), {})
    module, original = cls(), cls.on_after_batch_transfer
    module.calls = []
    fit(module, callbacks=[Patches()], limit_val_batches=0)
    assert (len(module.calls), ("step", tv_tensors.Image, torch.float32) in module.seen) == (
        2,
        False,
    )
    cls.on_after_batch_transfer, module = original, cls()
    check(module, fit(module))


@PACKAGES
@pytest.mark.parametrize("mixed", [False, True])
def test_no_warning_of_overrides_that_the_user_did_not_make(package, mixed):
    _, bare, source = classes_of(package)
    module, data = bare().double(), type("Data", (TransferMixin,) * mixed + (source,), {})()
    package.trainer.connectors.data_connector.warning_cache.clear()
    with warnings.catch_warnings(record=True, action="always") as seen:
        fit(module, data, package)
    assert [w.message for w in seen if "overridden" in str(w.message)] == []
    assert module.seen == {("step", torch.Tensor, torch.float64)}


@PACKAGES
def test_the_plugin_in_both_packages(package):
    module = classes_of(package)[1]()
    module.transfer = Transfer()
    plugin = TransferPrecision("bf16-true")
    trainer = fit(module, None, package, plugins=plugin, gradient_clip_val=1)
    assert module.seen == {("step", torch.Tensor, torch.bfloat16)}
    assert trainer.callback_metrics["mean"].item() == pytest.approx(4.5)


class Scriptable(TransferMixin, lightning.LightningModule):
    def forward(self, x):
        return x + 1

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch * 2


def test_the_module_outside_a_trainer():
    module = pickle.loads(pickle.dumps(Scriptable()))
    assert module.to_torchscript()(torch.ones(1)).item() == 2
    assert torch.compile(module, backend="eager", fullgraph=True)(torch.ones(1)).item() == 2
    assert Transfer(hooks=module)(torch.ones(1)).item() == 2


@pytest.mark.parametrize("with_spec", [False, True])
def test_an_ambiguous_last_batch_is_weighted_rightly(with_spec):
    def views(rows):
        return [torch.tensor(rows, dtype=torch.float32)[:, None].expand(-1, 5)] * 4

    class Counts(TransferMixin, lightning.LightningModule):
        spec = "a spectrogram"

        def validation_step(self, batch):
            self.log("mean", batch["views"][0].mean())

    def collate(rows):
        return (
            {"views": views(rows), "n": torch.tensor(rows)}
            if not with_spec
            else {"views": views(rows)}
        )

    module, batches = Counts(), DataLoader(range(10), 6, collate_fn=collate)
    if with_spec:
        module.spec = BatchSpec.from_loader(batches)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "tensorcast")
        trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
        assert trainer.validate(module, batches, verbose=False) == [{"mean": pytest.approx(4.5)}]


@pytest.mark.slow
def test_two_processes():
    result = torchrun(__file__)
    assert result.stdout.count("passed\n") == 2, result.stderr


if __name__ == "__main__":
    for dtype, plugins in ((torch.float32, []), (torch.bfloat16, [TransferPrecision("bf16-true")])):
        module = Module()
        check(module, fit(module, strategy="ddp", devices=2, plugins=plugins), dtype)
        first, second = module.all_gather(module.layer.weight.float())
        assert first == second
    sys.stdout.write("passed\n")
