"""What each of two gloo ranks checks. `test_distributed.py` launches it with torchrun."""

import copy
import dataclasses
import sys
import warnings

import pytest
import torch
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


def single_process(groups):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for rows in groups:
        optimizer.zero_grad()
        model(Batch(X[rows])).backward()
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
    with warnings.catch_warnings(record=True, action="always") as seen:
        AmpStepper(ddp.module, optimizer, "bf16", half_weights=True).step(ddp.module(X).sum())
    assert ["attach" in str(w.message) for w in seen] == [True]


def fsdp(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = Net()
    cast_forward(model, outputs="fp64")
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in DeviceLoader(loader(), Transfer("cpu", plain=False)):
        optimizer.zero_grad()
        loss = model(batch)
        assert loss.dtype == torch.float64
        loss.backward()
        optimizer.step()
    state = {name: value.full_tensor() for name, value in model.state_dict().items()}
    torch.testing.assert_close(state, single_process(torch.arange(20).split(4)))


CHECKS = [custom_batch, kept_on_the_cpu, accumulation, unequal_weights, mistakes, fsdp]

if __name__ == "__main__":
    distributed.init_process_group("gloo")
    for check in CHECKS:
        check(distributed.get_rank())
        sys.stdout.write(f"passed {check.__name__}\n")
    distributed.destroy_process_group()
