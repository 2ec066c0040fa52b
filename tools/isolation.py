"""`nbdev-test` calls this before it runs the notebooks."""

from functools import partial
from typing import Any

import nbdev.test


def one_process_each(cells: list[Any]) -> None:
    """Importing fastai patches torch, which would break the MONAI notebooks that ran after it."""
    nbdev.test.parallel = partial(nbdev.test.parallel, max_tasks_per_child=1)
