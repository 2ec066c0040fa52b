"""What each of two gloo ranks checks. `test_distributed.py` launches it with torchrun."""

import copy
import dataclasses
import warnings

import pytest
import torch
from devices import Reads, lazy
from launch import run_checks
from torch import distributed, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.data import DataLoader, DistributedSampler
from zoo import Marked

from tensorcast import (
    AmpStepper,
    DeviceLoader,
    DistributedDataParallel,
    TensorcastError,
    Transfer,
    cast_forward,
)

X = torch.randn(20, 4, generator=torch.Generator().manual_seed(0))


@dataclasses.dataclass(frozen=True)
class Batch:
    x: torch.Tensor


def collate(rows):
    return Batch(X[rows].as_subclass(Marked))


class Net(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 1))
        self.unused, self.transfers = nn.Linear(1, 1), 0

    def transfer_batch_to_device(self, batch, device):
        self.transfers += 1
        return batch

    def forward(self, batch):
        assert type(batch.x) is torch.Tensor
        return (self.layers(batch.x) - batch.x[:, :1]).float().square().mean()


def single_process(groups, clip=torch.inf):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for rows in groups:
        optimizer.zero_grad()
        model(Batch(X[rows])).backward()
        nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
    return model.state_dict()


def assert_ranks_agree(state):
    states = [None, None]
    distributed.all_gather_object(states, state)
    torch.testing.assert_close(*states, rtol=0, atol=0)


def loader():
    sampler = DistributedSampler(range(20), shuffle=False)
    return DataLoader(range(20), 2, sampler=sampler, collate_fn=collate)


def custom_batch(rank):
    for batches, transfer, calls in (
        (loader(), None, 5),
        (DeviceLoader(loader(), "cpu"), False, 0),
    ):
        model = DistributedDataParallel(Net(rank), transfer=transfer, find_unused_parameters=True)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for batch in batches:
            optimizer.zero_grad()
            model(batch).backward()
            optimizer.step()
        assert model.module.transfers == calls
        torch.testing.assert_close(
            model.module.state_dict(), single_process(torch.arange(20).split(4))
        )


def kept_on_the_cpu(rank):
    class Reports(nn.Linear):
        def forward(self, x, lengths):
            return x.device.type, x.dtype, lengths.device.type

    class Away(Transfer):
        def transfer_batch_to_device(self, batch, device):
            return super().transfer_batch_to_device(batch, torch.device("meta"))

    model = DistributedDataParallel(Reports(1, 1), transfer=Away(keep_device="lengths"))
    cast_forward(model.module, inputs="bf16")
    for wrapped in (model, copy.deepcopy(model)):
        assert wrapped(X, lengths=X[0]) == ("meta", torch.bfloat16, "cpu")


def accumulation(rank):
    expected = single_process(torch.arange(20).split(8))
    for dtype, half, tolerance in (
        ("fp32", False, 1e-5),
        ("fp16", True, 3e-3),
        ("bf16", True, 3e-2),
    ):
        model, reductions = Net(rank), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        stepper = AmpStepper(
            model, optimizer, dtype, half_weights=half, accumulate=2, init_scale=64
        )
        ddp = DistributedDataParallel(model, find_unused_parameters=True)

        def count(seen, bucket):
            seen.append(bucket.is_last())
            return allreduce_hook(None, bucket)

        ddp.register_comm_hook(reductions, count)
        stepper.attach(ddp)
        for index, batch in enumerate(loader()):
            with stepper.autocast(last=index == 4):
                loss = ddp(batch)
            stepper.step(loss)
        assert sum(reductions) == 3
        assert_ranks_agree(stepper.full_state_dict())
        torch.testing.assert_close(stepper.full_state_dict(), expected, rtol=0, atol=tolerance)


def unequal_weights(rank):
    ddp = DistributedDataParallel(Net(), find_unused_parameters=True)
    stepper = AmpStepper(ddp, torch.optim.SGD(ddp.parameters(), 0.1), "fp32", accumulate=3)
    for index, rows in enumerate(torch.arange(20).split([1, 7, 3, 9])[rank::2]):
        with stepper.autocast(last=index == 1):
            loss = ddp(collate(rows))
        stepper.step(loss, weight=len(rows))
    assert_ranks_agree(stepper.full_state_dict())
    torch.testing.assert_close(stepper.full_state_dict(), single_process([torch.arange(20)]))


def mistakes(rank):
    ddp = DistributedDataParallel(nn.Linear(4, 1))
    optimizer = torch.optim.SGD(ddp.parameters())
    with pytest.raises(TensorcastError, match="attach"):
        AmpStepper(ddp, optimizer, "bf16", half_weights=True)
    with pytest.raises(TensorcastError, match="inside"):
        AmpStepper(ddp, optimizer, "bf16").step(ddp.module(X).sum())
    with pytest.raises(TensorcastError, match="attach"):
        AmpStepper(ddp.module, optimizer, "bf16", half_weights=True).step(ddp.module(X).sum())


def fsdp(rank):
    model = Net()
    cast_forward(model, outputs="fp64")
    sharded(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in DeviceLoader(loader(), Transfer("cpu", plain=False)):
        optimizer.zero_grad()
        loss = model(batch)
        assert loss.dtype == torch.float64
        loss.backward()
        optimizer.step()
    torch.testing.assert_close(whole(model), single_process(torch.arange(20).split(4)))


def shares(rank):
    "Two groups of two micro-batches. One of the second rank's is empty, so its loss is NaN."
    return torch.arange(20).split([1, 4, 2, 0, 3, 5, 3, 2])[rank::2]


GROUPS = torch.arange(20).split([7, 13])


def weighted_run(model, stepper, rank, weight=len):
    for rows in shares(rank):
        with stepper.autocast():
            loss = model(Batch(X[rows]))
        result = stepper.step(loss, weight(rows))
    assert result.stepped


def static_graph_and_tensor_weights(rank):
    for options in (
        {"static_graph": True},
        {"find_unused_parameters": True, "gradient_as_bucket_view": True},
    ):
        ddp = DistributedDataParallel(Net(), None, None, 0, **options)
        stepper = AmpStepper(ddp, torch.optim.SGD(ddp.parameters(), 0.1), "fp32", accumulate=2)
        with Reads() as reads:
            weighted_run(ddp, stepper, rank, lambda rows: torch.tensor(len(rows)))
        assert reads.count == 2
        torch.testing.assert_close(stepper.full_state_dict(), single_process(GROUPS))


def sharded(model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model, mesh=init_device_mesh("cpu", (2,)))


def whole(model):
    return {name: value.full_tensor() for name, value in model.state_dict().items()}


def stepper_under_fsdp(rank):
    for dtype, tolerance in (("fp32", 1e-5), ("fp16", 3e-3)):
        model = sharded(Net())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        options = {"accumulate": 2, "clip_norm": 0.5, "init_scale": 64}
        weighted_run(model, AmpStepper(model, optimizer, dtype, **options), rank)
        expected = single_process(GROUPS, clip=0.5)
        torch.testing.assert_close(whole(model), expected, rtol=0, atol=tolerance)
    with pytest.raises(TensorcastError, match="MixedPrecisionPolicy"):
        AmpStepper(model, optimizer, "bf16", half_weights=True)
    with pytest.warns(UserWarning, match="FSDP2 moves its inputs"):
        iter(DeviceLoader(loader(), Transfer("meta", keep_device="x")))


def another_backward_pass_in_an_open_group(rank):
    for wrap in (sharded, lambda net: DistributedDataParallel(net, find_unused_parameters=True)):
        model = wrap(Net())
        stepper = AmpStepper(model, torch.optim.SGD(model.parameters(), 0.1), "fp32", accumulate=2)
        for rows in shares(rank):
            model(Batch(X * 3)).backward()
            with stepper.autocast():
                loss = model(Batch(X[rows]))
            stepper.step(loss, len(rows))
        state = whole(model) if wrap is sharded else stepper.full_state_dict()
        torch.testing.assert_close(state, single_process(GROUPS))


def zero_redundancy(rank):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = Net()
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
    with pytest.raises(TensorcastError, match="Leave `half_weights` off"):
        AmpStepper(model, optimizer, "bf16", half_weights=True)
    ddp = DistributedDataParallel(model, find_unused_parameters=True)
    weighted_run(ddp, AmpStepper(ddp, optimizer, "fp32", accumulate=2), rank)
    torch.testing.assert_close(model.state_dict(), single_process(GROUPS))


def uneven_inputs(rank):
    ours, stock = (DistributedDataParallel(Net(), find_unused_parameters=True) for _ in range(2))
    stepper = AmpStepper(ours, torch.optim.SGD(ours.parameters(), 0.1), "fp32")
    optimizer, batches = torch.optim.SGD(stock.parameters(), 0.1), X.split(4)[rank : 2 + 3 * rank]
    with ours.join():
        for x in batches:
            with stepper.autocast():
                loss = ours(Batch(x))
            with pytest.raises(TensorcastError, match="lets ranks leave"):
                stepper.step(loss, weight=4)
            stepper.step(loss)
    with stock.join():
        for x in batches:
            stock(Batch(x)).backward()
            optimizer.step(), optimizer.zero_grad()
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())
    ours.join(enable=False)
    weighted_run(ours, stepper, rank)


def other_wrappers_leave_what_was_kept(rank):
    import lightning

    from tensorcast.fastai import CastToTensor
    from tensorcast.lightning import TransferMixin

    class Module(TransferMixin, lightning.LightningModule):
        transfer = Transfer(keep_device="lengths")

        def training_step(self, batch):
            assert self.trainer.strategy.model.device_ids is None
            return self.layer(batch["x"]).sum()

        def on_train_start(self):
            self.trainer.strategy.model.device_ids = [rank]  # As on a GPU

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    module, callback = Module(), CastToTensor(Module.transfer)
    module.layer = nn.Linear(4, 1)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_steps=1, **quiet)
    trainer.fit(module, DataLoader([{"x": x, "lengths": 1} for x in X], 2))
    assert trainer.global_step == 1

    from fastai.data.core import DataLoaders
    from fastai.distributed import DistributedDL
    from fastai.learner import Learner

    ddp, batches = nn.parallel.DistributedDataParallel(nn.Linear(4, 1)), DataLoader(X, 2)
    learn = Learner(DataLoaders(batches, batches), ddp, nn.MSELoss(), cbs=callback)
    ddp.device_ids, learn.dl = [rank], DistributedDL(batches, rank, 2, device="meta")
    learn.cast_to_tensor("before_validate")
    assert (ddp.device_ids, learn.dl.device) == (None, None)


def fastai_shards_a_wrapped_loader(rank):
    import test_loader_in_fastai

    test_loader_in_fastai.check_ranks()


def unsharded_loaders(rank):
    from accelerate import Accelerator

    accelerator, plain = Accelerator(cpu=True), DataLoader(torch.arange(11), 2)
    for wrapped in (plain, DataLoader(X, 2, shuffle=True), DataLoader(X, None)):
        with pytest.warns(UserWarning, match="every rank gets the whole"):
            iter(DeviceLoader(wrapped, "cpu"))
        with pytest.raises(TensorcastError, match="prepare_loader"):
            iter(accelerator.prepare(DeviceLoader(wrapped, "cpu")))
    with warnings.catch_warnings(action="error"):
        iter(DeviceLoader(loader(), "cpu"))
        iter(DeviceLoader(DataLoader(X, batch_sampler=[[rank]]), "cpu"))
        batches = DeviceLoader(accelerator.prepare(plain), lazy())
        gathered = [accelerator.gather_for_metrics(x.cpu()) for x in batches]
    assert torch.cat(gathered).tolist() == list(range(11))


CHECKS = [
    unsharded_loaders,
    fastai_shards_a_wrapped_loader,
    custom_batch,
    kept_on_the_cpu,
    accumulation,
    unequal_weights,
    mistakes,
    fsdp,
    static_graph_and_tensor_weights,
    stepper_under_fsdp,
    another_backward_pass_in_an_open_group,
    zero_redundancy,
    uneven_inputs,
    other_wrappers_leave_what_was_kept,
]

if __name__ == "__main__":
    run_checks(CHECKS)
