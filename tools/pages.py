"""Which of a notebook's cells appear on the site, and how. nbdev runs this on each notebook."""

import re
from functools import cache
from pathlib import Path
from typing import Any

from fastcore.nbio import mk_cell, read_nb
from nbdev.process import Processor

from tools.entries import entry, parts_by_name

ROOT = Path(__file__).resolve().parents[1]
DIRECTIVE = re.compile(r"^#\|.*\n", re.MULTILINE)


def has_entry(cell: Any) -> bool:
    """Whether a public page describes the cell's definitions. `#| hide` leaves an export out."""
    return "export" in cell.directives and "hide" not in cell.directives


@cache
def entry_links() -> dict[str, str]:
    """Where each public class, and each type that has a heading of its own, is described."""
    links = {}
    for file in sorted(ROOT.glob("nbs/api/*.ipynb")):
        for cell in read_nb(file).cells:
            pattern = r"^class ([A-Z]\w+)" if has_entry(cell) else r"^### ([A-Z]\w+)$"
            for name in re.findall(pattern, cell.source, re.MULTILINE):
                links.setdefault(name, f"{file.name}#{name.lower()}")
    return links


def without_helpers(cells: list[Any]) -> list[Any]:
    """The cells, less each section whose heading starts with "Helpers"."""
    result, inside = [], False
    for cell in cells:
        if cell.cell_type == "markdown":
            parts = re.split(r"(?m)^(?=#{2,3} )", cell.source)
            cell.source = ""
            for text in parts:
                inside = bool(re.match("#+ Helpers", text)) if text.startswith("##") else inside
                cell.source += "" if inside else text
        if cell.cell_type == "markdown" or not inside:
            result.append(cell)
    return result


class ShowExports(Processor):
    """An internals page shows its source. A public page shows entries, and no private helper."""

    def begin(self) -> None:
        file = Path(self.nb.path_).resolve().relative_to(ROOT)
        self.internal = "internals" in file.parts
        self.nb.cells = [c for c in self.nb.cells if "hide" not in getattr(c, "directives_", {})]
        self.nb.cells = without_helpers(self.nb.cells)
        if self.internal:  # The first cell holds the title
            self.nb.cells.insert(1, mk_cell(f"Notebook: `{file.as_posix()}`", "markdown"))
        for cell in self.nb.cells:
            cell.setdefault("directives_", {})
            cell.source = cell.source.replace("](../CHANGELOG.md", "](changelog.md")

    def cell(self, cell: Any) -> Any:
        directives = cell.directives_.keys()
        if cell.cell_type != "code" or not directives & {"default_exp", "export", "exporti"}:
            return None
        if self.internal and "default_exp" not in directives:
            text = f"```{{.python .definition}}\n{DIRECTIVE.sub('', cell.source)}\n```"
        else:
            found = parts_by_name(cell.source) if "export" in directives else {}
            text = "\n\n".join(entry(name, parts, entry_links()) for name, parts in found.items())
        cell.clear()
        cell.update(mk_cell(text, "markdown"))
