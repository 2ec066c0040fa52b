"""Runs of accelerate and the Trainers, with and without tensorcast, in one process or on ranks."""

import collections

import torch
import transformers
from accelerate import Accelerator, DataLoaderConfiguration
from torch.testing import assert_close
from torch.utils.data import DataLoader

from tensorcast import Collector, Transfer, collate
from tensorcast.accelerate import prepare_loader
from tensorcast.transformers import TransferMixin

COUNT = 23
TOKENS = torch.randint(2, 30, (COUNT, 9), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row[: 3 + i % 7], "labels": row[: 3 + i % 7]} for i, row in enumerate(TOKENS)]


def pad(items):
    batch = collate(items, pad={"input_ids": 0, "labels": -100})
    return {**batch, "attention_mask": (batch["input_ids"] != 0).long()}


def language_model(seq2seq=False):
    torch.manual_seed(0)
    if seq2seq:
        sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
        config = transformers.T5Config(vocab_size=30, decoder_start_token_id=0, **sizes)
        return transformers.T5ForConditionalGeneration(config)
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "bos_token_id": 1, "eos_token_id": 1}
    config = transformers.GPT2Config(vocab_size=30, use_cache=False, **sizes)
    return transformers.GPT2LMHeadModel(config)


class Counting(Transfer):
    def __init__(self):
        super().__init__()
        self.calls = collections.Counter()

    def on_before_batch_transfer(self, batch):
        self.calls["before"] += 1
        return batch

    def transfer_batch_to_device(self, batch, device):
        self.calls["move"] += 1
        return super().transfer_batch_to_device(batch, device)


def accelerate_run(transfer, folder, workers, stateful, resume=False):
    "Two epochs, saved after two batches of the second. Without `transfer` it is the stock run."
    config = DataLoaderConfiguration(use_seedable_sampler=True, use_stateful_dataloader=stateful)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2, dataloader_config=config)
    model = language_model()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.01))
    loader = DataLoader(DATA, 3, shuffle=True, collate_fn=pad, num_workers=workers)
    loader = (
        prepare_loader(accelerator, loader, transfer) if transfer else accelerator.prepare(loader)
    )
    if resume:
        accelerator.load_state(folder)
    log = []
    for epoch in range(resume, 2):
        loader.set_epoch(epoch)
        batches = accelerator.skip_first_batches(loader, 2) if resume and not stateful else loader
        for step, batch in enumerate(batches, 1):
            with accelerator.accumulate(model):
                loss = model(**batch).loss
                accelerator.backward(loss)
                optimizer.step(), optimizer.zero_grad()
            firsts = accelerator.gather_for_metrics(batch["input_ids"][:, 0])
            log.append((loss.item(), accelerator.sync_gradients, firsts.tolist()))
            if (epoch, step, resume) == (1, 2, False):
                accelerator.save_state(folder)
                accelerator.wait_for_everyone()
    return log, accelerator.unwrap_model(model).state_dict()


def check_accelerate(folder, workers, stateful):
    for resume in (False, True):
        transfer = Counting()
        log, weights = accelerate_run(transfer, f"{folder}/ours", workers, stateful, resume)
        expected = accelerate_run(None, f"{folder}/stock", workers, stateful, resume)
        assert log == expected[0]
        assert_close(weights, expected[1], rtol=0, atol=0)
        assert transfer.calls == {"before": len(log), "move": len(log)}
        assert resume or sum(len(firsts) for *_, firsts in log) == 2 * COUNT


def check_collecting_from_accelerate():
    torch.manual_seed(0)  # The seedable sampler needs the same seed on every rank
    for options, shuffle in (
        ({}, False),
        ({"even_batches": False}, False),
        ({"split_batches": True}, False),
        ({"use_seedable_sampler": True}, True),
    ):
        accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**options))
        for count in (COUNT, 3):
            loader = prepare_loader(accelerator, DataLoader(range(count), 4, shuffle))
            collector = Collector(loader)
            for _ in range(2):
                collector.reset()
                for batch in loader:
                    collector.add(batch)
                assert collector.result().tolist() == list(range(count))


def trainer_run(transfer, folder, workers, seq2seq, resume=None):
    base = transformers.Seq2SeqTrainer if seq2seq else transformers.Trainer
    cls = type("Ours", (TransferMixin, base), {"transfer": transfer}) if transfer else base
    arguments = transformers.Seq2SeqTrainingArguments(
        folder,
        use_cpu=True,
        num_train_epochs=2,
        per_device_train_batch_size=3,
        per_device_eval_batch_size=5,
        gradient_accumulation_steps=2,
        dataloader_num_workers=workers,
        learning_rate=0.01,
        logging_steps=1,
        save_steps=1,
        disable_tqdm=True,
        predict_with_generate=seq2seq,
        generation_max_length=10,
    )
    trainer = cls(
        language_model(seq2seq),
        arguments,
        pad,
        DATA,
        DATA,
        compute_metrics=lambda p: {"sum": float(p.predictions.sum()), "n": len(p.label_ids)},
    )
    trainer.model.config.pad_token_id = 0
    trainer.train(resume_from_checkpoint=resume)
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    metrics, predicted = trainer.evaluate(), trainer.predict(DATA)
    assert metrics["eval_n"] == COUNT or seq2seq  # The stock Seq2SeqTrainer keeps the padding
    numbers = [*losses, metrics["eval_loss"], metrics["eval_sum"]]
    return numbers, predicted.predictions, predicted.label_ids, trainer.model.state_dict()


def check_trainer(folder, workers, seq2seq, ranks=1):
    transfer = Counting()
    stock = trainer_run(None, f"{folder}/stock", workers, seq2seq)
    assert_close(trainer_run(transfer, f"{folder}/ours", workers, seq2seq), stock, rtol=0, atol=0)
    batches = 2 * -(-COUNT // (3 * ranks)) + 2 * -(-COUNT // (5 * ranks))
    assert transfer.calls == {"before": batches, "move": batches}
    transfer = Counting()
    resumed = trainer_run(transfer, f"{folder}/a", workers, seq2seq, f"{folder}/ours/checkpoint-1")
    stock = trainer_run(None, f"{folder}/b", workers, seq2seq, f"{folder}/stock/checkpoint-1")
    assert_close(resumed, stock, rtol=0, atol=0)
    assert transfer.calls["move"] == batches - 2
