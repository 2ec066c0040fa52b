"""Run one notebook's examples against the exported package."""

import importlib
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

from execnb.shell import CaptureShell
from nbdev.test import nb_test_cells

EXPORTED = {"export", "exporti", "exports"}


def is_hidden(cell):
    return "hide" in cell.directives or cell.directives.get("echo") == "false"


def run_examples(notebook):
    """Execute `notebook`, importing its module in place of its exported cells.

    A cell that the site shows gets only the names of the cells shown before it, as a reader does.
    """
    multiprocessing.set_start_method("fork", force=True)
    tempfile.tempdir = None  # The fork server may hold that of an earlier test, which is gone
    shell, unseen = CaptureShell(notebook), {}
    os.chdir(notebook.parent)
    names = shell.user_ns
    for cell in nb_test_cells(notebook, skip_flags=["notest"]):
        if name := cell.directives.get("default_exp"):
            module = vars(importlib.import_module(f"tensorcast.{name}"))
            target = names if name.startswith("_") else unseen  # Internals show source
            target.update({k: v for k, v in module.items() if not k.startswith("__")})
        elif not cell.directives.keys() & EXPORTED:
            shown, hidden = dict(names), is_hidden(cell)
            names.update(unseen | shown if hidden else {})
            shell.cell(cell)
            if shell.exc:
                sys.exit(shell.prettytb(fname=notebook))
            if "\nexcept " in cell.source and not cell.outputs:
                sys.exit(f"{notebook} shows an error that was not raised:\n{cell.source}")
            if hidden:
                unseen.update({name: names.pop(name) for name in names.keys() - shown.keys()})


if __name__ == "__main__":
    run_examples(Path(sys.argv[1]).resolve())
