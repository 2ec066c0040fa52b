"""What `import tensorcast` adds to `import torch`, each time in a new process."""

import compileall
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

import tensorcast
from benchmarks.timing import Setup, compare

PROGRAM = """
import time, torch
start = time.perf_counter()
import tensorcast
print(time.perf_counter() - start)
"""


def run(setup: Setup) -> Iterator[dict[str, Any]]:
    compileall.compile_dir(tensorcast.__path__[0], quiet=1)  # As pip does when it installs
    command = [sys.executable, "-c", PROGRAM]
    times = [float(subprocess.check_output(command)) for _ in range(setup.pick(9, 2))]
    yield compare("import", {"tensorcast": times, "50 ms": [0.05] * len(times)}, at_most=1)
