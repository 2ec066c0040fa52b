import multiprocessing
import os

import pytest
import torch

os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ.setdefault("MPLBACKEND", "agg")
torch.set_num_threads(1)
# Python 3.14's default imports torch anew in each worker. Tests of other methods name theirs.
multiprocessing.set_start_method("fork", force=True)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
