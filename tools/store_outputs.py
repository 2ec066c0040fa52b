"""Run notebooks in a Jupyter kernel, and store their outputs for the site. By default, all."""

import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient

if __name__ == "__main__":
    everything = sorted(set(Path("nbs").rglob("*.ipynb")) - set(Path("nbs").rglob("*-checkpoint*")))
    for file in [*map(Path, sys.argv[1:])] or everything:
        print(file, flush=True)
        notebook = nbformat.read(file, 4)
        NotebookClient(
            notebook, record_timing=False, resources={"metadata": {"path": file.parent}}
        ).execute()
        for cell in notebook.cells:
            if cell.cell_type == "code":  # Other libraries' warnings name paths on this machine
                cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
        nbformat.write(notebook, file)
