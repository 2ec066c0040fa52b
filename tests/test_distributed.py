"""DDP, FSDP2, the Collector and the Hugging Face adapters, under torchrun."""

import functools

import collecting
import pytest
import ranks
from launch import torchrun

CHECKS = [(script, check.__name__) for script in (ranks, collecting) for check in script.CHECKS]

launched = functools.cache(torchrun)


@pytest.mark.parametrize(("script", "check"), CHECKS, ids=[check for _, check in CHECKS])
@pytest.mark.slow
def test_on_two_ranks(script, check):
    result = launched(script.__file__)
    assert result.stdout.count(f"passed {check}\n") == 2, result.stderr
