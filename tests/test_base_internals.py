"""Arguments are read as people write them, and random state is put back."""

import numpy as np
import pytest
import torch

from tensorcast import TensorcastError
from tensorcast._base import arguments as read
from tensorcast._base.randomness import seeded


def test_finding_the_accelerator_does_not_start_cuda():
    started = torch.cuda.is_initialized()
    assert (read.default_accelerator() is None) == (torch.accelerator.device_count() == 0)
    assert torch.cuda.is_initialized() == started


@pytest.mark.parametrize(
    ("function", "arguments", "expected"),
    [
        (read._parse_device, [" CUDA:7 "], torch.device("cuda", 7)),
        (read.as_memory_format, ["channels_last"], torch.channels_last),
        (read.as_memory_format, [torch.preserve_format], None),
        (read.as_count, ["chunks", np.int64(2)], 2),
        (read.as_dim, [np.int64(-1)], -1),
        (lambda value: read.as_positive("seconds", value, or_zero=True), [0], 0.0),
        (read.as_flag, ["plain", 1], True),
        (read.as_python, [(torch.tensor(1), np.int64(2))], [1, 2]),
        (read.as_python, [torch.tensor(3)], 3),
        (read.as_sizes, [torch.tensor([2, 0]), 2], (2, 0)),
    ],
)
def test_a_spelling_is_read_as_its_plain_value(function, arguments, expected):
    assert repr(function(*arguments)) == repr(expected)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (read.as_device, ["gpu"], "'gpu' is not a device"),
        (read.as_device, [torch.half], "`to_dtype` changes dtypes"),
        (read.as_memory_format, ["nhwc"], "not a memory format"),
        (read.as_count, ["chunks", True], "`chunks` must be a whole number from 1 up"),
        (read.as_dim, [None], "must be a dimension"),
        (read.as_positive, ["seconds", float("nan")], "positive number"),
        (read.as_flag, ["plain", "false"], "True or False"),
        (read.as_sizes, [[2, 0], 3], "2 entries for 3 parts"),
        (read.as_index, [3, 3], "no sample 3 in a batch of 3"),
    ],
)
def test_a_mistake_is_named(function, arguments, message):
    with pytest.raises(TensorcastError, match=message):
        function(*arguments)


def test_a_seed_repeats_the_draws_and_leaves_the_generator():
    before = torch.get_rng_state()
    with seeded(1):
        first = torch.rand(1)
    with seeded(1):
        assert torch.rand(1) == first
    assert torch.equal(torch.get_rng_state(), before)
