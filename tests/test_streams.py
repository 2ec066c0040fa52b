"""The loader's accelerator path, over the stand-in in `streams.py`."""

import collections
import dataclasses
import itertools
import sys
import threading
from functools import partial

import pytest
import torch
from devices import Buffered
from streams import Event, Machine, Stream
from torch.utils.data import DataLoader
from zoo import marked

from tensorcast import DeviceLoader, Transfer, pack
from tensorcast._base import arguments as _arguments
from tensorcast._base.randomness import random_state_kept
from tensorcast._loading import streams as _streams

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
DATA = [{"x": torch.full((20_000,), index), "n": index} for index in range(1, 8)]


@pytest.fixture
def machine(monkeypatch):
    monkeypatch.setattr(_arguments, "_DEVICES", {})
    yield Machine(monkeypatch.setattr)
    _streams._shared.cache_clear()


class Before(Transfer):
    def on_before_batch_transfer(self, batch):
        self.pinned = [x.is_pinned() for x in batch.values() if torch.is_tensor(x)]
        return batch


def values(machine, loader):
    "What the consumer's kernels read, when all of them run after the epoch."
    kernels = [machine.launch(batch["x"]) for batch in loader]
    return [int(value) for run in kernels for value in run().view(-1, 20_000)[:, -1]]


def refilled():
    buffer = torch.zeros(20_000, dtype=torch.int64).pin_memory()
    return ({"x": buffer.fill_(index)} for index in range(1, 8))


SOURCES = {
    "a list": lambda: DATA,
    "no workers": lambda: DataLoader(DATA, 2),
    "no workers, pinned": lambda: DataLoader(DATA, 2, pin_memory=True),
    "workers": lambda: DataLoader(DATA, 2, num_workers=2),
    "workers, pinned": lambda: DataLoader(DATA, 2, num_workers=1, pin_memory=True),
    "a refilled pinned buffer": refilled,
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("kind", [Transfer, Before])
def test_the_values_are_right_and_only_the_target_gets_a_context(machine, source, kind):
    loader = SOURCES[source]()
    machine.contexts.clear()
    assert values(machine, DeviceLoader(loader, kind("lazy:1"))) == list(range(1, 8))
    assert machine.contexts == {1}


@pytest.mark.parametrize(
    ("owner", "safeguard", "source"),
    [
        (Stream, "wait_event", "workers"),
        (torch.Tensor, "record_stream", "workers"),
        (Event, "synchronize", "a refilled pinned buffer"),
    ],
)
@pytest.mark.parametrize("kind", [Transfer, Before])
def test_each_safeguard_is_needed(machine, monkeypatch, owner, safeguard, source, kind):
    monkeypatch.setattr(owner, safeguard, lambda *args: None)
    assert values(machine, DeviceLoader(SOURCES[source](), kind("lazy"))) != list(range(1, 8))


def test_a_borrowed_buffer_is_given_back_after_a_break(machine):
    source = refilled()
    batches = iter(DeviceLoader(source, "lazy"))
    run = machine.launch(next(batches)["x"])
    del batches
    next(source)
    assert run().max() == 1


def test_with_workers_the_host_waits_for_no_copy_and_torchs_thread_pins(machine, monkeypatch):
    monkeypatch.setattr(Event, "synchronize", lambda self: self.copies and pytest.fail("it waited"))
    original = DataLoader(DATA, 2, num_workers=1, persistent_workers=True, pin_memory=True)
    loader = DeviceLoader(original, Transfer("lazy", keep_device="n"))
    assert len([*loader, *loader]) == 8
    assert len(machine.pinned_in) == 16
    assert threading.current_thread() not in machine.pinned_in


def test_no_thread_pins_unless_the_loader_asks_for_it(machine):
    before = {*threading.enumerate()}
    loader = DeviceLoader(DataLoader(DATA, 2, num_workers=1), Transfer("lazy", keep_device="n"))
    for batch in loader:
        started = {thread.name for thread in threading.enumerate() if thread not in before}
        assert (any("pin_memory" in name for name in started), batch["n"].is_pinned()) == (0, 0)
    assert machine.pinned_in == [threading.current_thread()] * 4


@pytest.mark.parametrize("kind", [Transfer, Before])
def test_a_copy_waits_for_the_consumers_stream_to_write_its_source(machine, monkeypatch, kind):
    def written_by_the_consumer():
        for index in range(1, 8):
            buffer = torch.zeros(20_000, dtype=torch.int64).pin_memory()
            machine.consumer.writes.append(partial(buffer.fill_, index))
            yield {"x": buffer}

    def read():
        return values(machine, DeviceLoader(written_by_the_consumer(), kind("lazy")))

    assert read() == list(range(1, 8))
    monkeypatch.setattr(_streams.SideStream, "wait_for", lambda self, mark: None)
    assert read() != list(range(1, 8))


class After(Transfer):
    def on_after_batch_transfer(self, batch):
        return batch


@pytest.mark.parametrize("kind", [Transfer, After])
@pytest.mark.parametrize("option", [{"dtype": "fp64"}, {"memory_format": torch.channels_last}])
def test_a_copy_to_the_host_has_arrived_before_it_is_converted(machine, kind, option):
    on_device = torch.ones(2, 3, 4, 4).to(machine.device)
    assert kind("cpu", non_blocking=True)(on_device).min() != 1  # As the user has asked
    assert kind("cpu", non_blocking=True, **option)(on_device).min() == 1


@dataclasses.dataclass
class OwnPinning:
    x: torch.Tensor
    calls: int = 0

    def pin_memory(self):
        return OwnPinning(self.x.pin_memory(), self.calls + 1)


def collate_own(rows):
    return OwnPinning(torch.stack([row["x"] for row in rows]))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("device", ["lazy", "cpu", None])
def test_pinning_as_the_stock_loader_does(machine, workers, device):
    options = {"num_workers": workers, "pin_memory": True}
    for transfer in (Transfer(device, keep_device="n"), Before(device, keep_device="n")):
        assert all(
            b["n"].is_pinned() for b in DeviceLoader(DataLoader(DATA, 2, **options), transfer)
        )
    assert transfer.pinned == [True, True]
    own = DataLoader(DATA, 2, collate_fn=collate_own, **options)
    assert [batch.calls for batch in DeviceLoader(own, Transfer(device))] == [1] * 4


def test_what_is_not_sent_early_is_moved_when_it_is_yielded(machine):
    @dataclasses.dataclass
    class Own:
        x: torch.Tensor

        def to(self, device):
            assert self.x.is_cpu
            return Own(self.x.to(device))

    batch = [
        Own(torch.ones(1)),
        torch.ones(1, requires_grad=True),
        torch.ones(1).expand(3),
        marked(),
    ]
    (moved,) = DeviceLoader([batch], "lazy")
    assert {x.device.type for x in (moved[0].x, *moved[1:])} == {"lazy"}
    assert (len(machine.pinned_in), moved[1].requires_grad) == (3, True)


def test_an_accelerator_without_streams_has_no_side_stream(machine):
    del torch.lazy.Stream
    assert [batch["x"].cpu()[0].item() for batch in DeviceLoader(DATA, "lazy")] == list(range(1, 8))
    assert (machine.pinned_in, machine.blocks) == ([], {})


def test_a_sliced_view_pins_only_its_own_bytes(machine):
    column = torch.arange(1 << 16).view(256, 256)[:, :2]
    (moved,) = DeviceLoader([column], "lazy")
    assert (machine.pinned_bytes, machine.launch(moved)().tolist()) == (4096, column.tolist())


def test_events_that_are_freed_after_a_break_open_no_other_context(machine):
    for _ in range(3):
        next(iter(DeviceLoader(DATA, "lazy:1")))
    assert machine.contexts == {1}
    assert len(_streams.side_stream(torch.device("lazy:1")).spent) == 2  # The last loader's own


def test_a_tensor_takes_a_few_calls_and_a_batch_one_change_of_stream(machine):
    def calls(count):
        seen, batch = collections.Counter(), [torch.ones(1) for _ in range(count)]

        def note(frame, event, function):
            ours = frame.f_back and frame.f_back.f_globals["__name__"].startswith("tensorcast")
            if event == "call" and ours and frame.f_globals["__name__"] == "streams":
                seen[frame.f_code.co_name] += 1

        sys.setprofile(note)
        list(DeviceLoader([batch], "lazy"))
        sys.setprofile(None)
        return seen

    calls(1)
    few, many = calls(1), calls(11)
    assert many - few == {"pin_memory": 10, "to": 20, "record_stream": 10}
    assert many["set_stream"] == 2


@dataclasses.dataclass
class Graph:
    x: torch.Tensor
    lengths: torch.Tensor
    moves: int = 0

    def to(self, device):
        assert (self.x.is_cpu, self.x.dim()) == (True, 1)
        return Graph(self.x.to(device), self.lengths, self.moves + 1)


def graph_of(row):
    return Graph(row["x"], torch.ones(1))


def packed_of(row):
    return pack([row["x"]])


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [Transfer, Before])
@pytest.mark.parametrize("make", [graph_of, packed_of])
def test_packed_batches_and_objects_that_move_themselves_go_early(machine, make, kind, workers):
    loader = DataLoader(
        DATA,
        None,
        collate_fn=lambda row: {"it": make(row)},
        num_workers=workers,
        pin_memory=bool(workers),
    )
    kernels = []
    for batch in DeviceLoader(loader, kind("lazy")):
        it = batch["it"]
        assert make is packed_of or (it.moves, it.lengths.is_cpu) == (1, True)
        kernels.append(machine.launch(it.x if make is graph_of else it.unpack()[0]))
    assert [int(run()[-1]) for run in kernels] == list(range(1, 8))
    if workers and kind is Transfer:
        assert threading.current_thread() not in machine.pinned_in


@pytest.mark.parametrize("change", [lambda x: x.mul_(2), lambda x: x[:1].numpy().fill(2)])
def test_an_early_copy_is_not_used_once_its_tensor_may_have_changed(machine, change):
    class Scales:
        def __init__(self):
            self.x = torch.ones(1)

        def to(self, device):
            change(self.x)
            self.x = self.x.to(device)

    (moved,) = DeviceLoader([Scales()], "lazy")
    assert moved.x.cpu().item() == 2


def batches_in_use(machine, loader, epochs=1):
    "Before each step, how many batches take device memory, if the device runs only when it must."
    return [sum(x.in_use for x in machine.all_blocks) for _ in range(epochs) for _ in loader]


@pytest.mark.parametrize("prefetch", [0, 1, 4])
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [Transfer, Before])
def test_a_host_that_runs_ahead_is_held_back(machine, prefetch, workers, kind):
    original = DataLoader([{"x": torch.ones(2)}] * 40, num_workers=workers)
    in_use = batches_in_use(machine, DeviceLoader(original, kind("lazy"), prefetch=prefetch))
    ahead = prefetch if workers and kind is Transfer else 0
    assert max(in_use) == ahead + 3  # So the device has two steps left whenever the host waits


def test_short_epochs_are_held_back_too_and_the_wait_is_needed(machine, monkeypatch):
    assert max(batches_in_use(machine, DeviceLoader([torch.ones(2)], "lazy"), 20)) == 3
    monkeypatch.setattr(Event, "synchronize", lambda self: None)
    assert max(batches_in_use(machine, DeviceLoader([torch.ones(2)] * 20, "lazy"))) > 20


@pytest.mark.parametrize("source", ["a list", "workers"])
def test_inference_mode_stays_with_its_call(machine, source):
    batches = iter(DeviceLoader(SOURCES[source](), Transfer("lazy", keep_device="n")))
    with torch.inference_mode():
        next(batches), next(batches)
    later = [x for batch in batches for x in batch.values() if torch.is_tensor(x)]
    assert later
    assert not any(x.is_inference() for x in later)


def test_the_generator_of_a_device_without_an_index_is_put_back(machine):
    machine.set_device(1)
    with random_state_kept([torch.device("lazy")]):
        drawn = torch.rand(1, generator=machine.generators[1])
    assert torch.rand(1, generator=machine.generators[1]) == drawn


@pytest.mark.filterwarnings("ignore:'set_vital'")
@pytest.mark.parametrize("every", [1, 5])
def test_a_stateful_loaders_buffer_is_never_copied_and_it_resumes(machine, monkeypatch, every):
    monkeypatch.setattr(torch.cuda, "current_device", int)  # torchdata pins for that one
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    options = {"num_workers": 1, "snapshot_every_n_steps": every}
    first, second = (DeviceLoader(stateful(Buffered(), None, **options), "lazy") for _ in "12")
    seen = [batch.cpu().item() for batch in itertools.islice(first, 7)]
    second.load_state_dict(first.state_dict())
    assert seen + [batch.cpu().item() for batch in second] == list(range(19, -1, -1))
