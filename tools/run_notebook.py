"""Run a notebook's code in the terminal, and show what its cells print or end with.

A second argument chooses how workers start: fork, forkserver or spawn.
"""

import ast
import json
import multiprocessing
import sys
from pathlib import Path

if __name__ == "__main__":
    notebook = Path(sys.argv[1])
    names = {"__name__": "__main__"}
    if sys.argv[2:]:
        multiprocessing.set_start_method(sys.argv[2])
    for cell in json.loads(notebook.read_text("utf-8"))["cells"]:
        if cell["cell_type"] == "code":  # As at Python's prompt, an expression's value is shown
            body = ast.Interactive(ast.parse("".join(cell["source"])).body)
            exec(compile(body, notebook.name, "single"), names)
        elif cell["source"][0].startswith("## "):
            print(f"\n{cell['source'][0].strip()}")
