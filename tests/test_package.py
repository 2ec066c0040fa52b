"""The package as a whole: its public names, its types, its module order and its generated files."""

import ast
import importlib
import inspect
import json
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import torch

import tensorcast
from tools.readme import readme

ROOT = Path(__file__).parents[1]
STORED = ROOT / "tests/stored"


def signature(function):
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    return found.replace(parameters=bare, return_annotation=found.empty)


def public_api():
    for module in ("tensorcast", "tensorcast.fastai", "tensorcast.lightning"):
        for name in sorted(importlib.import_module(module).__all__):
            value, name = getattr(sys.modules[module], name), f"{module}.{name}"
            if inspect.isfunction(value):
                yield f"{name}{signature(value)}"
                continue
            yield name
            for key in sorted(vars(value)):
                if not key.startswith("_") or key in ("__new__", "__init__", "__call__"):
                    member = getattr(value, key)
                    yield f"{name}.{key}{signature(member) if inspect.isfunction(member) else ''}"


def test_public_names_and_signatures():
    assert list(public_api()) == (ROOT / "tests/public_api.txt").read_text().splitlines()


def test_stored_transfers_and_callbacks_still_open():
    transfer, callback = pickle.loads((STORED / "transfer_and_callback.pkl").read_bytes())
    for each in (transfer, callback.transfer):
        result = each({"x": torch.ones(1, 2, 2, 2), "boxes": torch.ones(4)})
        assert (result["x"].dtype, result["x"].stride(1)) == (torch.bfloat16, 1)
        assert result["boxes"].dtype == torch.float32
    assert callback.name == "cast_to_tensor"


def test_a_call_keeps_its_arguments_type(tmp_path):
    calls = ["tc.to_device(b, 0)", "tc.to_plain(b)", "tc.to_dtype(b, 'bf16')", "tc.Transfer()(b)"]
    calls += ["tc.restore_types(b, like=b)", "tc.map_tensors(abs, b)", "tc.pack(b).to(0).unpack()"]
    calls += ["tc.concat(tc.split(b, 2))", "next(iter(tc.DeviceLoader([b], 'cpu')))"]
    lines = ["from typing import assert_type", "import tensorcast as tc", "class B: ...", "b = B()"]
    (tmp_path / "use.py").write_text("\n".join(lines + [f"assert_type({c}, B)" for c in calls]))
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", str(tmp_path / "use.py")]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_modules_import_only_from_those_before_them():
    cells = json.loads((ROOT / "nbs/contributing.ipynb").read_text("utf-8"))["cells"]
    table = "".join(cells[1]["source"]).partition("| Modules |")[2].partition("\n\n")[0]
    order = [
        name for row in table.splitlines()[2:] for name in re.findall(r"`(\w+)`", row.split("|")[1])
    ]
    files = {file.stem: file for file in (ROOT / "tensorcast").glob("*.py")}
    assert sorted(order) == sorted(files.keys() - {"__init__", "_modidx"})
    for index, name in enumerate(order):
        nodes = ast.walk(ast.parse(files[name].read_text("utf-8")))
        imported = {
            node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.level
        }
        assert imported <= set(order[:index]), name


def test_importing_loads_nothing_that_torch_has_not():
    program = """
import sys, torch
before = set(sys.modules)
import tensorcast
new = {name.partition(".")[0] for name in set(sys.modules) - before}
assert new - sys.stdlib_module_names == {"tensorcast"}, new
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    assert tensorcast.__version__


def test_the_readme_is_current():
    assert (ROOT / "README.md").read_text("utf-8") == readme(), "run make export"


def test_the_notebooks_are_clean(tmp_path):
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    shutil.copytree(ROOT / "nbs", tmp_path / "nbs")
    subprocess.run([Path(sys.executable).with_name("nbdev-clean")], cwd=tmp_path, check=True)
    for cleaned in tmp_path.rglob("*.ipynb"):
        assert cleaned.read_bytes() == (ROOT / cleaned.relative_to(tmp_path)).read_bytes(), cleaned
