"""A batch is freed with its last reference, with the cycle collector off."""

import contextlib
import dataclasses
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from zoo import marked

import tensorcast as tc


@dataclasses.dataclass
class Own:
    x: torch.Tensor

    def to(self, device):
        return Own(self.x.to(device))


class Hooked(tc.Transfer):
    def on_before_batch_transfer(self, batch):
        return batch


class Net(nn.Linear):
    def forward(self, batch):
        return {"y": super().forward(batch["x"]), "id": batch["id"]}


class Fails(nn.Module):
    def forward(self, batch):
        raise tc.TensorcastError("in a replica")


def cast_model(batch):
    model = Net(3, 1)
    tc.cast_forward(model, inputs="fp32", outputs="bf16", keep_dtype="x")
    return model(batch)


def step(batch):
    model = Net(3, 1)
    stepper = tc.AmpStepper(model, torch.optim.SGD(model.parameters()), "bf16", half_weights=True)
    with stepper.autocast():
        loss = model(batch)["y"].mean()
    stepper.step(loss)


def collected(batch):
    collector = tc.Collector(mean="loss")
    collector.add({**batch, "loss": batch["x"].mean()}, ids=[3, 1, 2, 0])
    return collector.result()


def distributed(batch):
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        tc.DistributedDataParallel(Net(3, 1))(batch)["y"].sum().backward()
    finally:
        torch.distributed.destroy_process_group()


CALLS = {
    "map_tensors": lambda b: tc.map_tensors(lambda x: x + len(b), b, keep="^x"),
    "named_tensors": lambda b: (list(tc.named_tensors(b)), next(tc.named_tensors(b))),
    "to_plain": lambda b: tc.to_plain(b, keep="^x"),
    "restore_types": lambda b: tc.restore_types(tc.to_plain(b), like=b),
    "to_dtype": lambda b: tc.to_dtype(b, "bf16"),
    "to_device": lambda b: tc.to_device(b, "meta", keep="^x"),
    "Transfer": lambda b: (tc.Transfer("meta")(b), Hooked("meta", keep_device="^x")(b)),
    "TypedTensor": lambda b: tc.TypedTensor(b["x"]).unbind(),
    "describe": tc.describe,
    "diagnose": lambda b: tc.diagnose(Net(3, 1), b, seconds=0),
    "pack": lambda b: tc.pack(b, keep="^x").to("meta").unpack(),
    "Packed": lambda b: tc.pack(b).unpack(),
    "DeviceLoader": lambda b: [
        list(tc.DeviceLoader(DataLoader([b], None), d)) for d in ("cpu", "meta")
    ],
    "PooledCollate": lambda b: list(DataLoader([b], None, collate_fn=tc.PooledCollate())),
    "CachedDataset": lambda b: [tc.CachedDataset([b["x"]])[0] for _ in range(2)],
    "speed_up": lambda b: [*tc.speed_up(DataLoader({0: b["x"]}))],
    "diagnose_loader": lambda b: tc.diagnose_loader(DataLoader([b["x"]]), seconds=0.01),
    "batch_size": tc.batch_size,
    "BatchSpec": lambda b: [tc.BatchSpec.from_batch(b), tc.BatchSpec.from_collate(tc.collate, [b])],
    "collate": lambda b: tc.collate([b, b], pad=0, samples="own"),
    "take": lambda b: (tc.take(b, 1), tc.take(b, [0, 1])),
    "split": lambda b: tc.split(b, 2, shared="id"),
    "concat": lambda b: tc.concat([b, b], like=b),
    "Collector": collected,
    "cast_forward": cast_model,
    "AmpStepper": step,
    "DataParallel": lambda b: tc.DataParallel(Net(3, 1), ["cpu", "cpu"])(b),
    "DistributedDataParallel": distributed,
}
REFUSED = {
    "split": lambda b: tc.split([b, torch.ones(5)], 2),
    "concat": lambda b: tc.concat([b, {}]),
    "collate": lambda b: tc.collate([b, {**b, "x": torch.ones(1)}]),
    "concat with sizes": lambda b: tc.concat([b], sizes=[5]),
    "restore_types": lambda b: tc.restore_types(b, like=[1]),
    "to_device": lambda b: tc.to_device(b, "meta", keep="own.x"),
    "DataParallel": lambda b: tc.DataParallel(Fails(), ["cpu", "cpu"])(b),
}


@contextlib.contextmanager
def no_collector():
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def survivors(call):
    "How many of a batch's storages outlive the batch. Views and aliases hold them too."
    tensors = [torch.ones(4, 3), marked(), torch.ones(4)]
    alive = [weakref.ref(x.untyped_storage()) for x in tensors]
    call({"x": tensors[0], "more": (tensors[1],), "own": Own(tensors[2]), "id": list("abcd")})
    del tensors
    return sum(each() is not None for each in alive)


def test_every_public_name_is_covered_and_a_cycle_is_seen():
    without_batches = {"TensorcastError", "register_container", "register_leaf"}
    without_batches |= {"TensorcastWarning", "GuessWarning"}
    assert set(tc.__all__) - without_batches == set(CALLS)
    with no_collector():
        assert survivors(lambda batch: batch.update(me=batch)) == 3


@pytest.mark.parametrize("name", CALLS)
def test_after_a_call(name):
    survivors(CALLS[name])  # A first call imports modules, whose frames can outlive it
    with no_collector():
        assert survivors(CALLS[name]) == 0


@pytest.mark.parametrize("name", REFUSED)
def test_after_an_error(name):
    def refused(batch):
        try:
            REFUSED[name](batch)
        except tc.TensorcastError:
            return
        pytest.fail("nothing was raised")

    with no_collector():
        assert survivors(refused) == 0
