"""Run a script on two ranks on loopback."""

import subprocess
import sys


def torchrun(*script):
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *rendezvous]
    return subprocess.run([*command, *script], capture_output=True, text=True, timeout=600)
