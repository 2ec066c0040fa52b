"""Gathering over NCCL, which needs two GPUs. This file needs only torch and pytest."""

import os

import pytest
import torch
from torch import distributed

from tensorcast import Collector

pytestmark = pytest.mark.gpu


def collect(rank, store):
    "Neither rank sets its device, so GPU 0 is current on both."
    os.environ["LOCAL_RANK"] = str(rank)
    distributed.init_process_group("nccl", f"file://{store}", rank=rank, world_size=2)
    for device in (f"cuda:{rank}", "cpu"):
        collector = Collector()
        collector.add(torch.tensor([rank, rank + 2], device=device), ids=[rank, rank + 2])
        assert collector.result().tolist() == [0, 1, 2, 3]
        assert (collector.result(rank=0) is None) == bool(rank)
    assert torch.cuda.max_memory_allocated(1 - rank) == 0
    distributed.destroy_process_group()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_collector_gathers_through_each_ranks_own_gpu(tmp_path):
    torch.multiprocessing.spawn(collect, (tmp_path / "store",), nprocs=2)
