"""How a notebook's exported cells appear on the site. nbdev runs this on each notebook."""

import re
from functools import cache
from pathlib import Path
from typing import Any

from fastcore.nbio import mk_cell, read_nb
from nbdev.process import Processor

from tools.entries import entry, parts_by_name

API = Path(__file__).parents[1] / "nbs/api"
HEADING = re.compile(r"^(?=#{2,3} )", re.MULTILINE)
DIRECTIVE = re.compile(r"^#\|.*\n", re.MULTILINE)
FOLD = '::: {{.callout-note .helpers collapse="true" appearance="minimal" title="{}"}}'


@cache
def entry_links() -> dict[str, str]:
    """Where each public class, and each type that has a heading of its own, is described."""
    links = {}
    for file in sorted(API.glob("*.ipynb")):
        for cell in read_nb(file).cells:
            pattern = r"^class ([A-Z]\w+)" if "export" in cell.directives else r"^### ([A-Z]\w+)$"
            for name in re.findall(pattern, cell.source, re.MULTILINE):
                links.setdefault(name, f"{file.name}#{name.lower()}")
    return links


def with_folded_helpers(cells: list[Any]) -> list[Any]:
    """The cells, with each section whose heading starts with "Helpers" in a closed box."""
    result, inside = [], False
    for cell in cells:
        if cell.cell_type != "markdown":
            cell.in_helpers_ = inside
            result.append(cell)
            continue
        for text in filter(None, HEADING.split(cell.source)):
            if HEADING.match(text):
                heading, _, rest = text.lstrip("# ").partition("\n")
                closing, inside = ":::\n\n" * inside, heading.startswith("Helpers")
                text = closing + (f"{FOLD.format(heading)}\n\n{rest}" if inside else text)
            result.append(mk_cell(text, "markdown"))
    return result + [mk_cell(":::", "markdown")] * inside


class ShowExports(Processor):
    """An internals page shows its source. An API page shows entries, and its helpers' source."""

    def begin(self) -> None:
        modules = [cell.directives_.get("default_exp", "") for cell in self.nb.cells]
        self.internal = "".join(modules).startswith("_")
        self.nb.cells = with_folded_helpers(self.nb.cells)

    def cell(self, cell: Any) -> Any:
        directives = getattr(cell, "directives_", {})
        if cell.cell_type != "code" or not directives.keys() & {"default_exp", "export", "exporti"}:
            return None
        if "default_exp" not in directives and (self.internal or cell.in_helpers_):
            text = f"```{{.python .definition}}\n{DIRECTIVE.sub('', cell.source)}\n```"
        else:
            found = parts_by_name(cell.source) if "export" in directives else {}
            text = "\n\n".join(entry(name, parts, entry_links()) for name, parts in found.items())
        cell.clear()
        cell.update(mk_cell(text, "markdown"))
