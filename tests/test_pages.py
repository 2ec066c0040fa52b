"""The notebooks keep the form that the site relies on, and its tools show what they hold."""

import ast
import re
from pathlib import Path

import pytest
from fastcore.nbio import mk_cell, read_nb

from tools.entries import Definition, entry, parts_by_name
from tools.pages import entry_links, with_folded_helpers
from tools.search_index import records

NBS = Path(__file__).parents[1] / "nbs"
API, INTERNALS = (sorted((NBS / folder).rglob("*.ipynb")) for folder in ("api", "internals"))
ASSERTS = re.compile(r"\bassert|\btest_\w+\(|pytest\.(raises|warns)")


def stem(file):
    return file.stem


def defined(cell):
    exported = cell.directives.keys() & {"export", "exporti"}
    body = ast.parse(cell.source).body if exported else []
    return {node.name for node in body if isinstance(node, Definition)}


@pytest.mark.parametrize("file", API + INTERNALS, ids=stem)
def test_each_definition_has_a_cell_and_each_page_an_example_that_asserts(file):
    cells = read_nb(file).cells
    assert [names for names in map(defined, cells) if len(names) > 1] == []
    examples = [cell for cell in cells if cell.cell_type == "code" and not defined(cell)]
    assert any(ASSERTS.search(cell.source) for cell in examples)


@pytest.mark.parametrize("file", API, ids=stem)
def test_an_api_page_shows_its_import_and_describes_every_argument(file):
    cells = read_nb(file).cells
    shown = "\n".join(cell.source for cell in cells if not cell.directives)
    assert re.search(r"(?m)^(from|import) tensorcast", shown)
    entries = [parts_by_name(cell.source) for cell in cells if "export" in cell.directives]
    parts = [part for found in entries for each in found.values() for part in each]
    assert parts
    assert [(p.signature, a.name) for p in parts for a in p.arguments if not a.meaning] == []


def test_each_module_has_its_notebook_in_the_matching_folder_and_the_sidebar():
    modules = set()
    for file in API + INTERNALS:
        (name,) = filter(None, (cell.directives.get("default_exp") for cell in read_nb(file).cells))
        package = f"_{file.parent.name}." * (file.parent.parent.name == "internals")
        assert name == package + file.stem[3:].replace("package", "__init__")
        modules.add(name)
    root = NBS.with_name("tensorcast")
    files = {".".join(file.relative_to(root).with_suffix("").parts) for file in root.rglob("*.py")}
    assert modules == {name for name in files if not name.endswith((".__init__", "_modidx"))}
    listed = re.findall(r"internals/(\w+)/\*", (NBS / "_quarto.yml").read_text("utf-8"))
    assert set(listed) == {file.parent.name for file in INTERNALS} - {"internals"}


def test_an_entry_has_each_argument_with_its_meaning_and_links_its_types():
    source = """
def pick(
    batch: "list[T]",  # What to pick from
    *rest: int,  # More  # noqa: ANN002
    keep: Pattern = (
        "a",
    ),  # What stays
) -> StepResult:
    "Pick."
"""
    ((name, [part]),) = parts_by_name(source).items()
    assert part.signature == "pick(batch, *rest, keep=('a',)) → StepResult"
    assert part.arguments == [
        ("batch", "list[T]", "What to pick from"),
        ("*rest", "int", "More"),
        ("keep", "Pattern", "What stays"),
    ]
    text = entry(name, [part], entry_links())
    assert "[Pattern](18_tree.ipynb#pattern)" in text
    assert "[StepResult](14_amp.ipynb#stepresult)" in text
    assert {"DeviceLike", "DtypeLike"} < entry_links().keys()


def test_a_section_of_helpers_is_folded_up_to_the_next_heading():
    before, after = (mk_cell(text, "markdown") for text in ("A\n## Helpers\nB", "C\n### Use\nD"))
    cells = with_folded_helpers([before, mk_cell("inside"), after, mk_cell("outside")])
    assert [cell.in_helpers_ for cell in cells if cell.cell_type == "code"] == [True, False]
    text = " ".join(cell.source for cell in cells)
    assert re.fullmatch(r"A\s+::: {.*}\s+B inside C\s+:::\s+### Use\nD outside", text)


def test_search_finds_a_pages_opening_and_each_entry(tmp_path):
    inner = '<section id="f"><h3>f</h3>Does</section>'
    body = f'<h1>T</h1><ul><li>attrs</li></ul><section id="a"><h2>A</h2>Text{inner}</section>'
    (file := tmp_path / "p.html").write_text(f"<main>{body}</main>")
    found = [(each["href"], each["section"], each["text"]) for each in records(file, tmp_path)]
    assert found == [("p.html", "", "attrs"), ("p.html#a", "A", "Text"), ("p.html#f", "f", "Does")]
