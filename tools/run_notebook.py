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
    cells = json.loads(notebook.read_text("utf-8"))["cells"]
    for cell in cells:
        if cell["cell_type"] == "code":  # As at Python's prompt, an expression's value is shown
            body = ast.Interactive(ast.parse("".join(cell["source"])).body)
            exec(compile(body, notebook.name, "single"), names)
        else:  # Each cell's last heading is that of the code which follows
            headings = [line.strip() for line in cell["source"] if line.startswith(("# ", "## "))]
            if headings and cell is not cells[-1]:
                print(f"\n{headings[-1]}")
