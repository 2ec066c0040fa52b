"""Run a script on two ranks on loopback."""

import datetime
import gc
import subprocess
import sys

import torch.distributed.nn  # noqa: F401  Imported later, it would keep the group alive
from torch import distributed


def torchrun(*script):
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *rendezvous]
    return subprocess.run([*command, *script], capture_output=True, text=True, timeout=600)


def run_checks(checks):
    "What each rank of such a script does."
    distributed.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
    for check in checks:
        check(distributed.get_rank())
        sys.stdout.write(f"passed {check.__name__}\n")
    gc.collect()  # The threads of a gloo group that is still held can abort the exit
    distributed.destroy_process_group()
