"""`prepare_loader`, the Trainer's mixin and Fabric, in one process."""

import copy
import functools

import hugging_face
import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from devices import lazy
from hugging_face import DATA, Counting, language_model, pad
from lightning import Fabric
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
from transformers import Trainer, TrainingArguments
from zoo import Marked

from tensorcast import BatchSpec, DeviceLoader, TensorcastError, Transfer
from tensorcast._pool import sending
from tensorcast.accelerate import prepare_loader
from tensorcast.transformers import TransferMixin


@pytest.mark.parametrize(("workers", "stateful"), [(0, False), (1, False), (0, True), (1, True)])
def test_accelerate_equals_the_stock_run(tmp_path, workers, stateful):
    hugging_face.check_accelerate(tmp_path, workers, stateful)


def test_collecting_from_accelerate():
    hugging_face.check_collecting_from_accelerate()


@pytest.mark.parametrize(("workers", "seq2seq"), [(0, False), (1, False), (0, True)])
def test_a_trainer_equals_the_stock_one(tmp_path, workers, seq2seq):
    hugging_face.check_trainer(tmp_path, workers, seq2seq)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(DATA)


IMAGES = [{"x": torch.full((200, 200), i).as_subclass(Marked), "n": i} for i in range(7)]


@pytest.mark.parametrize("context", ["fork", "spawn"])
@pytest.mark.slow
def test_the_hand_over_is_used_and_ends_with_the_workers(context):
    accelerator, transfer = Accelerator(cpu=True), Transfer(lazy(), keep_device="n")
    transfer.on_after_batch_transfer = lambda batch: batch  # It cannot be pickled
    data = [{**item, "x": item["x"].as_subclass(torch.Tensor)} for item in IMAGES]
    original = DataLoader(data, 2, num_workers=1, multiprocessing_context=context)
    loader = prepare_loader(accelerator, original, transfer)
    assert original.collate_fn is torch.utils.data.default_collate
    for batches, expected in (
        (loader, [0, 2, 4, 6]),
        (accelerator.skip_first_batches(loader, 3), [6]),
    ):
        seen, earlier = [], set(sending._RECEIVERS)
        for batch in batches:
            assert (batch["x"].device.type, batch["n"].is_cpu) == ("lazy", True)
            assert sending._RECEIVERS.keys() - earlier
            seen.append(batch["x"].cpu().min().item())
        assert (seen, sending._RECEIVERS.keys() - earlier) == (expected, set())


@pytest.mark.parametrize("workers", [0, 1])
def test_text_streams_prepared_loaders_copies_and_specs(workers):
    accelerator, make = Accelerator(cpu=True), functools.partial(DataLoader, num_workers=workers)
    for original, count in (
        (make(list("abc"), 2), 2),
        (make(Stream(), 10, collate_fn=pad), 3),
        (accelerator.prepare(make(Stream(), 10, collate_fn=pad)), 3),
        (accelerator.prepare(make(IMAGES, 2)), 4),
    ):
        loader = prepare_loader(accelerator, original, transfer := Counting())
        assert len([batch for batch in loader]) == transfer.calls["move"] == count
    numbers = prepare_loader(accelerator, make([1, 2]), Transfer("meta"))
    assert [batch.is_meta for batch in copy.deepcopy(numbers)] == [True, True]
    assert BatchSpec.from_loader(loader) == BatchSpec.from_loader(make(IMAGES, 2))


def test_a_hook_that_raises_runs_once():
    class Fails(Counting):
        def on_after_batch_transfer(self, batch):
            raise TypeError("in the hook")

    with pytest.raises(TypeError, match="in the hook"):
        list(prepare_loader(Accelerator(cpu=True), DataLoader([1]), transfer := Fails()))
    assert transfer.calls["move"] == 1


def test_mistakes_with_accelerate():
    def configured(**options):
        return Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**options))

    plain, stateful, loader = (
        configured(),
        configured(use_stateful_dataloader=True),
        DataLoader([1]),
    )
    for arguments, message in [
        ((loader, plain), "an Accelerator and then"),
        ((plain, DeviceLoader(loader, "cpu")), "a bare DataLoader"),
        ((plain, loader, torch.half), "must be a Transfer"),
        ((plain, prepare_loader(plain, loader)), "a transfer already"),
        ((stateful, stateful.prepare(loader)), "already started"),
        ((configured(dispatch_batches=True), loader), "dispatch_batches=False"),
    ]:
        with pytest.raises(TensorcastError, match=message):
            prepare_loader(*arguments)


def arguments(folder, **options):
    return TrainingArguments(folder, use_cpu=True, disable_tqdm=True, save_strategy="no", **options)


def test_labels_that_a_hook_makes_count_as_the_collators_do(tmp_path):
    class Labelling(TransferMixin, Trainer):
        def on_after_batch_transfer(self, batch):
            return {**batch, "labels": batch["input_ids"].where(batch["input_ids"] != 0, -100)}

    def unlabelled(items):
        return {name: x for name, x in pad(items).items() if name != "labels"}

    def losses(cls, collator):
        options = {"gradient_accumulation_steps": 2, "max_steps": 2}
        trainer = cls(language_model(), arguments(tmp_path, **options), collator, Stream(), DATA)
        return trainer.train().training_loss, trainer.evaluate()["eval_loss"]

    assert losses(Labelling, unlabelled) == losses(Trainer, pad)


def test_a_trainer_moves_nothing_that_was_kept(tmp_path):
    class Away(TrainingArguments):
        device = torch.device("meta")

    class Ours(TransferMixin, Trainer):
        transfer = Transfer(keep_device="labels")

    trainer = Ours(language_model(), arguments(tmp_path), pad, DATA)
    trainer.args.__class__ = Away
    batch = trainer._prepare_inputs(next(iter(trainer.get_train_dataloader())))
    assert (batch["input_ids"].is_meta, batch["labels"].is_cpu) == (True, True)
    trainer.transfer = None
    assert trainer._prepare_inputs(pad(DATA))["labels"].is_meta


def test_a_trainers_own_loaders(tmp_path):
    class Own(TransferMixin, Trainer):
        def get_train_dataloader(self):
            return self.accelerator.prepare(DataLoader(IMAGES, 2))

        def get_test_dataloader(self, data):
            return DataLoader(data, 2)

    trainer = Own(language_model(), arguments(tmp_path))
    assert {type(batch["x"]) for batch in trainer.get_train_dataloader()} == {torch.Tensor}
    with pytest.raises(TensorcastError, match="would skip the transfer"):
        trainer.predict(IMAGES)
    trainer.transfer = False
    assert {type(batch["x"]) for batch in trainer.get_train_dataloader()} == {Marked}
    with pytest.raises(TensorcastError, match="list TransferMixin first"):
        type("Backwards", (Trainer, TransferMixin), {})


@pytest.mark.parametrize("move", [False, True])
def test_fabric(move):
    def set_up():
        loader = DataLoader(IMAGES, 2, sampler=DistributedSampler(IMAGES, 1, 0), num_workers=1)
        return Fabric(accelerator="cpu").setup_dataloaders(loader, move_to_device=move)

    ours, stock = DeviceLoader(set_up(), Transfer("meta", keep_device="n")), set_up()
    for _ in range(2):
        assert [b["n"].tolist() for b in ours] == [b["n"].tolist() for b in stock]
    assert ours._source.copy is not None
    with pytest.raises(TypeError, match="Only PyTorch DataLoader"):
        Fabric(accelerator="cpu").setup_dataloaders(DeviceLoader(DataLoader(IMAGES), "cpu"))


class Echo(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": x.mean(), "x": x}


def predicted(folder, *bases, **members):
    arguments = TrainingArguments(folder, use_cpu=True, disable_tqdm=True)
    trainer = type("Mixed", bases, members)(Echo(1, 1), arguments)
    return trainer.predict([{"x": torch.tensor([8.0]), "labels": torch.ones(1)}] * 3)


def halved(batch):
    return {**batch, "x": batch["x"] / 2}


@pytest.mark.parametrize(
    "members",
    [
        {"_prepare_inputs": lambda self, x: halved(Trainer._prepare_inputs(self, x))},
        {
            "_prepare_input": lambda self, x: (
                x / 2 if torch.is_tensor(x) else Trainer._prepare_input(self, x)
            )
        },
        {"on_before_batch_transfer": lambda self, batch: halved(batch)},
        {"transfer_batch_to_device": lambda self, batch, device: halved(batch)},
        {"on_after_batch_transfer": lambda self, batch: halved(batch)},
        {
            "get_test_dataloader": lambda self, x: Trainer.get_test_dataloader(
                self, [*map(halved, x)]
            )
        },
    ],
    ids=lambda members: next(iter(members)),
)
def test_the_mixin_hides_no_method_of_a_base_trainer(tmp_path, members):
    base, (name,) = type("Base", (Trainer,), members), members

    def through_super(self, *args):
        return getattr(TransferMixin, name)(self, *args)

    ours = type("Ours", (TransferMixin, Trainer), {})
    for bases in ((TransferMixin, base), (ours, base)):
        assert predicted(tmp_path, *bases).predictions.tolist() == [[4]] * 3
    if name.endswith(("transfer", "device")):
        result = predicted(tmp_path, TransferMixin, base, **{name: through_super})
        assert result.predictions.tolist() == [[4]] * 3


def test_what_a_base_trainer_makes_is_moved_and_what_was_kept_is_not(tmp_path, monkeypatch):
    class Generating(Trainer):
        def _prepare_inputs(self, inputs):
            return super()._prepare_inputs({**inputs, "made": torch.ones(1)})

    class Mixed(TransferMixin, Generating):
        transfer = Transfer(keep_device="lengths")

    trainer = Mixed(Echo(1, 1), TrainingArguments(tmp_path, use_cpu=True))
    monkeypatch.setattr(TrainingArguments, "device", torch.device("meta"))
    batch = trainer._prepare_inputs({"lengths": torch.ones(1)})
    assert (batch["lengths"].is_cpu, batch["made"].is_meta) == (True, True)


@pytest.mark.parametrize(
    ("error", "message"), [(TypeError("a bug"), "a bug"), (StopIteration(), "a hook raised Stop")]
)
def test_accelerate_does_not_misread_a_hooks_error(error, message):
    calls = []

    class Failing(Transfer):
        def on_after_batch_transfer(self, batch):
            calls.append(batch)
            raise error

    with pytest.raises((TypeError, TensorcastError), match=message):
        list(prepare_loader(Accelerator(cpu=True), DataLoader([1]), Failing()))
    assert len(calls) == 1
