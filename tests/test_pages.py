"""The notebooks keep the form that the site relies on, and its tools show what they hold."""

import ast
import re
from itertools import takewhile
from pathlib import Path

import pytest
from fastcore.nbio import mk_cell, read_nb
from nbdev.process import NBProcessor

from tensorcast._base import types
from tools.build_docs import finished
from tools.entries import Definition, entry, parts_by_name
from tools.pages import ShowExports, entry_links, has_entry
from tools.search_index import records

NBS = Path(__file__).parents[1] / "nbs"
NOTEBOOKS = sorted(file for file in NBS.rglob("*.ipynb") if file.parent.name[0] != ".")
API, INTERNALS = ([f for f in NOTEBOOKS if folder in f.parts] for folder in ("api", "internals"))
ASSERTS = re.compile(r"\bassert|\btest_\w+\(|pytest\.(raises|warns)")
NOT_SHOWN = {"default_exp", "export", "exporti", "hide", "echo"}


def stem(file):
    return file.stem


def defined(cell):
    exported = cell.directives.keys() & {"export", "exporti"}
    body = ast.parse(cell.source).body if exported else []
    return {node.name for node in body if isinstance(node, Definition)}


@pytest.mark.parametrize("file", API + INTERNALS, ids=stem)
def test_each_definition_has_a_cell(file):
    assert [names for names in map(defined, read_nb(file).cells) if len(names) > 1] == []


def test_numbers_are_unique_in_a_folder():
    numbered = [(file.parent, file.stem[:2]) for file in NOTEBOOKS if file.stem[:2].isdigit()]
    assert len(set(numbered)) == len(numbered) > len(API)


@pytest.mark.parametrize("file", API, ids=stem)
def test_an_api_page_asserts_and_describes_every_argument(file):
    cells = read_nb(file).cells
    examples = [cell for cell in cells if cell.cell_type == "code" and not defined(cell)]
    assert any(ASSERTS.search(cell.source) for cell in examples)
    entries = [parts_by_name(cell.source) for cell in cells if has_entry(cell)]
    parts = [part for found in entries for each in found.values() for part in each]
    assert parts
    assert [(p.signature, a.name) for p in parts for a in p.arguments if not a.meaning] == []


@pytest.mark.parametrize("file", API, ids=stem)
def test_an_api_page_opens_with_a_use_of_its_public_name(file):
    cells = [cell for cell in read_nb(file).cells if cell.cell_type == "code"]
    names = {name for cell in cells if has_entry(cell) for name in parts_by_name(cell.source)}
    opening = takewhile(lambda cell: not (has_entry(cell) and parts_by_name(cell.source)), cells)
    shown = [ast.parse(cell.source) for cell in opening if not cell.directives.keys() & NOT_SHOWN]
    nodes = [node for tree in shown for node in ast.walk(tree)]
    assert names & {getattr(node, "id", None) or getattr(node, "attr", None) for node in nodes}


@pytest.mark.parametrize("file", API, ids=stem)
def test_an_api_page_shows_no_private_name(file):
    cells = read_nb(file).cells
    private = {name for cell in cells if not has_entry(cell) for name in defined(cell)}
    private = {name for name in private if name[0] == "_"}
    code = [c for c in cells if c.cell_type == "code" and not c.directives.keys() & NOT_SHOWN]
    shown = "\n".join(cell.source for cell in code)
    assert private.isdisjoint(re.findall(r"\w+", shown))
    assert "tensorcast._" not in shown
    assert "pytest" not in shown


def test_each_type_of_ours_in_an_entry_has_a_link():
    cells = [cell for file in API for cell in read_nb(file).cells if has_entry(cell)]
    parts = [x for cell in cells for each in parts_by_name(cell.source).values() for x in each]
    texts = [each.annotation for part in parts for each in part.arguments]
    names = set(re.findall(r"\w+", " ".join([*texts, *(part.signature for part in parts)])))
    ours = {name for name in names if name in types.__all__ or re.fullmatch(r"[A-Z]|\w+T", name)}
    assert {"Batch", "BatchT", "LoaderT"} < ours <= entry_links().keys()


def test_the_internals_stay_short():
    cells = [cell for file in INTERNALS for cell in read_nb(file).cells]
    assert sum(len(x.source.split()) for x in cells if x.cell_type == "markdown") < 14_000


def test_the_architecture_page_lists_every_internal_module():
    linked = set(re.findall(r"internals/\w+/\w+\.ipynb", on_site("architecture.ipynb")))
    assert linked == {f.relative_to(NBS).as_posix() for f in INTERNALS if f.stem != "99_package"}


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
        ("batch", "list[T]", "What to pick from", ""),
        ("*rest", "int", "More", ""),
        ("keep", "Pattern", "What stays", "('a',)"),
    ]
    text = entry(name, [part], entry_links())
    assert "[Pattern](18_tree.ipynb#pattern) \\= " in text
    assert "[StepResult](14_amp.ipynb#stepresult)" in text
    assert {"DeviceLike", "DtypeLike"} < entry_links().keys()


def on_site(file):
    nb = read_nb(NBS / file)
    NBProcessor(nb=nb, procs=[ShowExports], rm_directives="quarto").process()
    return "\n".join(cell.source for cell in nb.cells)


def test_a_public_page_has_entries_and_an_internals_page_its_source_and_file():
    public, internal = on_site("api/07_boundary.ipynb"), on_site("internals/batch/15_walk.ipynb")
    assert re.findall(r"### (\w+) {.entry}", public) == ["cast_forward"]
    assert not re.search(r"def _|class Cast|#\| export", public)
    assert "Notebook: `nbs/internals/batch/15_walk.ipynb`" in internal
    assert "class Walk:" in internal
    assert "#| export" not in internal


def test_hidden_prose_is_not_on_the_site():
    nb = read_nb(NBS / "api/20_errors.ipynb")
    nb.cells = [mk_cell(text, "markdown") for text in ("#| hide\nA reason", "A rule")]
    NBProcessor(nb=nb, procs=[ShowExports], rm_directives="quarto").process()
    assert [cell.source for cell in nb.cells] == ["A rule"]


def test_a_narrow_screen_gets_labelled_cells_and_breaks_between_names():
    head = "<thead><tr><th>Case</th><th>Against</th></tr></thead>"
    code = "<code>tensorcast.lightning.TransferMixin(x, 0.5) &lt;</code> <code>gpu.json</code>"
    row = f"<tr><td>{code}</td><td>SPDL</td></tr>"
    page = finished(f'<main><table class="table">{head}<tbody>{row}</tbody></table></main>')
    assert '<td data-label="Against">SPDL</td>' in page
    assert "<code>tensorcast.<wbr/>lightning.<wbr/>TransferMixin(<wbr/>x, 0.5) &lt;</code>" in page
    assert "<code>gpu.json</code>" in page


def test_a_long_page_gets_its_contents_for_a_narrow_screen():
    links = "".join(f'<li><a href="#{name}">{name} &lt;</a></li>' for name in "abcde")
    page = finished(f'<nav id="TOC"><ul>{links}</ul></nav><main><header></header>Text</main>')
    assert re.search(f'</header><nav class="narrow-contents">.*{links}.*Text', page, re.DOTALL)


def test_code_wraps_within_its_block_and_only_wide_columns_scroll():
    code = "<pre><code><span>if x:</span><span>    y</span></code></pre>"
    wide = "image   Tensor   3×224×224   float32   cpu"
    report = "fetching   82%\n  Fix: from tensorcast import CachedDataset"
    outputs = f"<pre><code>{report}</code></pre><pre><code>{wide}</code></pre>"
    page = finished(f'<main>{code}<div class="cell-output">{outputs}</div></main>')
    assert '<span>if x:</span><span style="--hang: 6ch">' in page
    assert re.findall('<code data-columns="">(.*?)<', page) == [wide]


def test_search_finds_a_pages_opening_and_each_entry(tmp_path):
    inner = '<section id="f"><h3>f</h3>Does</section>'
    body = f'<h1>T</h1><ul><li>attrs</li></ul><section id="a"><h2>A</h2>Text{inner}</section>'
    (file := tmp_path / "p.html").write_text(f"<main>{body}</main>")
    found = [(each["href"], each["section"], each["text"]) for each in records(file, tmp_path)]
    assert found == [("p.html", "", "attrs"), ("p.html#a", "A", "Text"), ("p.html#f", "f", "Does")]
