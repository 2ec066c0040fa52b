"""Devices for tests without a GPU."""

import functools

import torch
from torch.utils._python_dispatch import TorchDispatchMode


@functools.cache
def lazy():
    """A device that is not the CPU and has real values. Like MPS and XLA, it has no addresses."""
    import torch._lazy.ts_backend

    torch._lazy.ts_backend.init()
    return "lazy"


class Crossings(TorchDispatchMode):
    """Lists the dtype of each copy between devices. Off the CPU, it refuses those in `lacks`."""

    def __init__(self, *lacks):
        super().__init__()
        self.lacks, self.dtypes = lacks, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if torch.is_tensor(result) and not result.is_cpu and result.dtype in self.lacks:
            raise TypeError(f"this device has no {result.dtype}")
        if func is torch.ops.aten._to_copy.default and result.device != args[0].device:
            self.dtypes.append(args[0].dtype)
        return result


class Reads(torch.overrides.TorchFunctionMode):
    """Counts the calls that make the host wait for a device, and lists the dtypes of results."""

    WAITS = frozenset({"item", "tolist", "numpy", "equal", "__float__", "__int__", "__bool__"})

    def __init__(self):
        super().__init__()
        self.count, self.dtypes = 0, set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += func.__name__ in self.WAITS
        result = func(*args, **(kwargs or {}))
        self.dtypes.add(getattr(result, "dtype", None))
        return result


class NeverCopied(list):
    def __deepcopy__(self, memo):
        raise AssertionError("a shuffle buffer was copied")


class Buffered(torch.utils.data.IterableDataset):
    """Counts down from 19, out of a buffer that is its state."""

    def __init__(self):
        self.buffer = list(range(20))

    def __iter__(self):
        while self.buffer:
            yield torch.tensor(self.buffer.pop())

    def state_dict(self):
        return {"buffer": NeverCopied(self.buffer)}

    def load_state_dict(self, state):
        self.buffer = list(state["buffer"])
