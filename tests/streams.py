"""A stand-in for an accelerator's streams and pinned memory, with the worst schedule CUDA allows.

It replaces torch's own functions, so the loader, torch's pinning thread and the side stream
all run as they are. torch's `lazy` device holds the values. It checks the order of the loader's
calls, and is no run on a GPU.

- A copy on a side stream reads its source only when something waits for it.
- A kernel of the consumer's runs only when the test asks for its result.
- Memory that was allocated on a side stream is overwritten as soon as it is freed, unless it was
  recorded for the consumer's stream.
- Memory that was recorded is free only once the host has waited for a later event of the
  consumer's.
- The consumer's copy into pinned memory happens only when something waits for it, and an
  asynchronous copy to the host has not arrived when the call returns.
- Pinning, using a stream or destroying an event opens a context on the thread's current device.
"""

import contextlib
import threading
import types
import weakref

import torch
from devices import lazy

from tensorcast._loading import streams as _streams

POISON = -1


class Block:
    "Device memory that a side stream writes."

    def __init__(self, source):
        self.source, self.value = source, torch.full_like(source, POISON)
        self.recorded, self.in_use = False, True

    def write(self):
        if self.source is not None:
            self.value, self.source = self.source.clone(), None

    def free(self):
        if not self.recorded:
            self.in_use = False
            self.value, self.source = torch.full_like(self.value, POISON), None


class Event:
    def __init__(self, machine, copies, finished):
        self.machine, self.copies, self.finished = machine, copies, finished
        self.writes = []

    def finish_writes(self):
        for write in self.writes:
            if write in self.machine.consumer.writes:
                self.machine.consumer.writes.remove(write)
                write()

    def __del__(self):
        self.machine.open_context()

    def synchronize(self):
        self.machine.open_context()
        self.finish_writes()
        for block in self.copies:
            block.write()
        for block in self.finished:
            block.in_use = False


class Stream:
    def __init__(self, machine):
        self.machine, self.copies, self.awaited = machine, [], []
        self.writes = []  # Functions that write to the host's memory

    def record_event(self):
        event = Event(self.machine, list(self.copies), list(self.awaited))
        event.writes = list(self.writes)
        return event

    def wait_event(self, event):
        self.awaited += event.copies
        event.finish_writes()


class Machine:
    def __init__(self, patch):
        self.local, self.consumer = threading.local(), Stream(self)
        self.contexts, self.pinned_in, self.blocks = set(), [], {}
        self.pinned, self.pinned_bytes = weakref.WeakSet(), 0
        self.all_blocks, self.generators = [], [torch.Generator(), torch.Generator()]
        real_to, machine = torch.Tensor.to, self
        self.device = torch.device(lazy())

        def to(tensor, *args, **options):
            if options.get("non_blocking") and not tensor.is_cpu and str(args[0]) == "cpu":
                return torch.full(tensor.shape, POISON, dtype=tensor.dtype)
            if not (args and isinstance(args[0], torch.device) and args[0].type == "lazy"):
                return real_to(tensor, *args, **options)
            if tensor.device.type == "lazy":
                return tensor
            result, stream = real_to(tensor, args[0]), getattr(machine.local, "stream", None)
            if stream is not None:
                assert options == {"non_blocking": True}
                assert tensor.is_pinned(), "a copy from pageable memory would block the host"
                block = machine.blocks[id(result)] = Block(tensor.detach())
                stream.copies.append(block), machine.all_blocks.append(block)
                weakref.finalize(result, lambda key: machine.blocks.pop(key).free(), id(result))
            return result

        def pin_memory(tensor, device=None):
            if tensor.is_pinned():
                return tensor
            machine.open_context()
            machine.pinned_in.append(threading.current_thread())
            machine.pinned_bytes += (
                1
                + sum(
                    (size - 1) * step
                    for size, step in zip(tensor.shape, tensor.stride(), strict=True)
                )
            ) * tensor.itemsize  # torch pins the whole span
            result = tensor.clone()
            machine.pinned.add(result.untyped_storage())
            return result

        def record_stream(tensor, stream):
            machine.blocks[id(tensor)].recorded = stream is machine.consumer

        patch(torch.Tensor, "to", to)
        patch(torch.Tensor, "pin_memory", pin_memory)
        patch(torch.Tensor, "is_pinned", lambda x: x.untyped_storage() in self.pinned)
        patch(torch.Tensor, "record_stream", record_stream)
        patch(torch, "Stream", lambda device: Stream(self))
        module = types.SimpleNamespace(Stream=Stream, device_count=lambda: 2)
        module.get_rng_state = lambda device: self.generator(device).get_state()
        module.set_rng_state = lambda state, device: self.generator(device).set_state(state)
        patch(torch, "lazy", module, raising=False)
        patch(torch, "get_device_module", lambda device: module)
        for name, function in {
            "is_available": lambda: True,
            "current_accelerator": lambda check_available=False: self.device,
            "current_device_index": lambda: getattr(self.local, "index", 0),
            "set_device_index": self.set_device,
            "device_index": self.on_device,
            "current_stream": lambda device: getattr(self.local, "stream", None) or self.consumer,
            "set_stream": self.set_stream,
        }.items():
            patch(torch.accelerator, name, function)
        _streams._shared.cache_clear()

    def generator(self, device):
        "As in `torch.cuda`, a device without an index is the current one, and `None` is no device."
        return self.generators[
            getattr(self.local, "index", 0) if device.index is None else device.index
        ]

    def open_context(self):
        self.contexts.add(getattr(self.local, "index", 0))

    def set_stream(self, stream):
        self.open_context()
        self.local.stream = None if stream is self.consumer else stream

    def set_device(self, index):
        self.local.index = index
        self.open_context()

    @contextlib.contextmanager
    def on_device(self, index):
        before, self.local.index = getattr(self.local, "index", 0), index
        try:
            yield
        finally:
            self.local.index = before

    def launch(self, tensor):
        "Queue a kernel that reads `tensor`. Calling the result runs it, and gives what it read."
        block = self.blocks[id(tensor)]
        awaited = block in self.consumer.awaited
        early = block.value

        def run():
            if not awaited:
                return early
            block.write()
            return block.value

        return run
