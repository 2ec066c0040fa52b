import multiprocessing
import os

import pytest
import torch

os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ.setdefault("MPLBACKEND", "agg")
torch.set_num_threads(1)
# Python 3.14's default imports torch anew in each worker. Tests of other methods name theirs.
multiprocessing.set_start_method("fork", force=True)
# Each notebook runs in a fork of one process that has imported these. fastai is not among them,
# since it patches torch.
PRELOADED = "torch._dynamo torchvision matplotlib.pyplot pytest execnb.shell nbdev.test"
multiprocessing.set_forkserver_preload(PRELOADED.split())


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
