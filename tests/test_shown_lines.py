"""The lines that the start and switching pages show in their text run as they are shown.

A fenced Python block runs alone, with its own imports and the names of `program()`. A call in
backquotes, as in a table, gets the imports that the page has shown before it. The pages' cells
run in `test_notebooks.py`.
"""

import ast
import re
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from cached import picture, temp  # noqa: F401
from fastai.data.core import DataLoaders
from fastai.learner import CastToTensor, Learner
from fastcore.nbio import read_nb
from torch import nn
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

ROOT = Path(__file__).parents[1]
PAGES = ["index", "switching"]
PUBLIC = set(
    re.findall(r"(?m)^tensorcast\.\w+\.(\w+)", (ROOT / "tests/public_api.txt").read_text())
)
CODE = re.compile(r"```(\w*)\n(.*?)```|`([^`\n]+)`", re.DOTALL)
pytestmark = pytest.mark.filterwarnings("ignore::tensorcast.TensorcastWarning")


def program():
    "The names that a page may take for the reader's own."
    dataset = [{"x": torch.full((2,), float(i)), "y": i % 2} for i in range(4)]
    loader, model = DataLoader(dataset, 2), nn.Linear(2, 1)
    pairs = [(item["x"], item["x"][:1]) for item in dataset]
    return {
        "dataset": dataset,
        "loader": loader,
        "batch": next(iter(loader)),
        "device": torch.device("cpu"),
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters(), 0.1),
        "accelerator": Accelerator(cpu=True),
        "learn": Learner(DataLoaders.from_dsets(pairs, pairs, bs=2), model, nn.MSELoss()),
    }


def pieces(page):
    "Each piece of Python that the page shows, in order, as `(form, source)`."
    for cell in read_nb(ROOT / f"nbs/{page}.ipynb").cells:
        if cell.cell_type == "code" and not cell.directives:
            yield "cell", cell.source
        outputs = [
            each.get("data", {}).get("text/markdown", "") for each in cell.get("outputs", ())
        ]
        for text in [cell.source] if cell.cell_type == "markdown" else outputs:
            for language, block, span in CODE.findall("".join(text)):
                if language == "python" or span:
                    yield ("span", span) if span else ("block", block)


def statements(source):
    "The imports in `source` and the rest, as source. A class may be shown without a body."
    for attempt in (source, f"{source}: ..."):
        try:
            body = ast.parse(attempt).body
        except SyntaxError:
            continue
        imports = [each for each in body if isinstance(each, ast.Import | ast.ImportFrom)]
        rest = [each for each in body if each not in imports]
        return ast.unparse(imports), ast.unparse(rest)
    return "", ""


def lines_to_run(page):
    shown = ""
    for form, source in pieces(page):
        imports, rest = statements(source)
        shown += imports and f"{imports}\n"
        used = re.findall(r"(\w+)(?=\()", rest) + re.findall(r"(?<=\()\w+Mixin", rest)
        if form == "block":
            yield source
        elif form == "span" and PUBLIC.intersection(used):
            yield shown + rest


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", PAGES)
def test_each_line_runs_with_the_imports_that_are_shown(page):
    lines = list(lines_to_run(page))
    assert lines
    for source in lines:
        try:
            exec(source, program() | {"__name__": "__main__"})
        except Exception as error:
            error.add_note(f"{page}.ipynb shows:\n{source}")
            raise


@pytest.mark.parametrize("page", PAGES)
def test_fastais_star_import_does_not_take_over_a_line(page):
    blocks = [
        text for form, text in pieces(page) if form == "block" and "tensorcast.fastai" in text
    ]
    names, added = program(), set()
    for imports, rest in map(statements, blocks):
        exec(f"{imports}\nfrom fastai.vision.all import *\n{rest}", names)
        added |= {type(cb) for cb in names["learn"].cbs if "tensorcast" in type(cb).__module__}
    wanted = set(re.findall(r"(CastToTensor|CacheItems)\(", "".join(blocks)))
    assert {cls.__name__ for cls in added} == wanted != set()
    assert any(isinstance(cb, CastToTensor) for cb in names["learn"].cbs), "no cast is left"


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("page", "name"), [("index", "speed_up"), ("switching", "speed_up"), ("switching", "Cached")]
)
def test_the_lines_take_an_image_folder_with_a_classic_compose(page, name, workers, tmp_path):
    for index in range(10):
        (folder := tmp_path / f"images/{index % 2}").mkdir(parents=True, exist_ok=True)
        picture(index)[0].resize((400, 300)).save(folder / f"{index}.jpg")
    steps = [transforms.RandomResizedCrop(24), transforms.RandomHorizontalFlip()]
    steps += [transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.2] * 3)]
    dataset = ImageFolder(tmp_path / "images", transforms.Compose(steps))
    stock = DataLoader(dataset, 4, shuffle=True, num_workers=workers)

    names = {"loader": stock, "dataset": dataset}
    (line,) = (text for form, text in pieces(page) if form == "block" and name in text)
    exec(line, names)
    loader = names["loader"]
    if name == "Cached":
        loader = DataLoader(names["dataset"], 4, shuffle=True, num_workers=workers)

    def two_epochs(loader):
        torch.manual_seed(0)
        return [*loader, *loader]

    torch.testing.assert_close(two_epochs(loader), two_epochs(stock), rtol=0, atol=0)
    assert "10 items" in repr(loader.dataset)
