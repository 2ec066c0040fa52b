"""Run a notebook's code in the terminal, which shows what it prints."""

import json
import sys
from pathlib import Path

if __name__ == "__main__":
    notebook, names = Path(sys.argv[1]), {"__name__": "__main__"}
    for cell in json.loads(notebook.read_text("utf-8"))["cells"]:
        if cell["cell_type"] == "code":
            exec(compile("".join(cell["source"]), notebook.name, "exec"), names)
