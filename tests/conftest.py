import faulthandler
import gc
import multiprocessing
import os
import random
import signal

import numpy as np
import pytest
import torch

os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")
os.environ.setdefault("MPLBACKEND", "agg")
torch.set_num_threads(1)
# Python 3.14's default imports torch anew in each worker. Tests of other methods name theirs.
multiprocessing.set_start_method("fork", force=True)
# Each notebook runs in a fork of one process that has imported these. fastai is not among them,
# since it patches torch.
PRELOADED = "torch._dynamo torchvision matplotlib.pyplot pytest execnb.shell nbdev.test tensorcast"
multiprocessing.set_forkserver_preload(PRELOADED.split())


@pytest.fixture(autouse=True)
def _seed():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    "Tests of lifetimes run the collector, which would visit every object of every library."
    gc.collect()
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    "A file's tests share a worker, and with it their launches. Notebooks go to any that is free."
    for item in items:
        if item.originalname != "test_notebook":
            item.add_marker(pytest.mark.xdist_group(item.path.stem))


def pytest_configure():
    faulthandler.register(signal.SIGUSR2, os.dup(2))  # Forked workers inherit it


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_makereport(call):
    "After a timeout, show where this process and its workers are."
    if call.excinfo and str(call.excinfo.value).startswith("Timeout"):
        for process in [multiprocessing.current_process(), *multiprocessing.active_children()]:
            os.kill(process.pid, signal.SIGUSR2)
