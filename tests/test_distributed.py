"""DDP and FSDP2, under torchrun."""

import pytest
import ranks
from launch import torchrun


@pytest.fixture(scope="module")
def result():
    return torchrun(ranks.__file__)


@pytest.mark.parametrize("check", [check.__name__ for check in ranks.CHECKS])
def test_on_two_ranks(result, check):
    assert result.stdout.count(f"passed {check}\n") == 2, result.stderr
