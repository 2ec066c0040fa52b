"""The package as a whole: its public names, its types, its module order and its generated files."""

import ast
import graphlib
import importlib
import inspect
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tensorcast
from tools.readme import CHART, chart, readme

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "tensorcast"
ADAPTERS = (".fastai", ".lightning", ".accelerate", ".transformers")
RETURNED = {
    "amp": "StepResult",
    "boundary": "CastHandle",
    "diagnosis": "Cost Diagnosis",
    "loader_diagnosis": "Finding LoaderDiagnosis",
    "speed": "FastDataset",
    "summary": "Description Row",
}


def signature(function):
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    return found.replace(parameters=bare, return_annotation=found.empty)


def members(cls):
    "The public attributes of a class, with those that its methods assign and its fields."
    source = ast.parse(inspect.getsource(cls))
    assigned = {
        node.attr
        for node in ast.walk(source)
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and getattr(node.value, "id", None) == "self"
    }
    bases = [base for base in cls.__mro__ if base.__name__ != "Explaining"]  # It has users' names
    own = [name for base in bases if "tensorcast" in base.__module__ for name in vars(base)]
    names = {*own, *inspect.get_annotations(cls), *assigned}
    return sorted(n for n in names if n[0] != "_" or n in ("__new__", "__init__", "__call__"))


def is_python(member):
    return inspect.isfunction(member) or inspect.ismethod(member)


def public_api():
    "A line for each public name, under the module that defines it."
    modules = [importlib.import_module(f"tensorcast{name}") for name in ("", *ADAPTERS)]
    values = [getattr(module, name) for module in modules for name in module.__all__]
    found = {(value.__module__, value.__name__): value for value in values}
    for module, names in RETURNED.items():
        module = importlib.import_module(f"tensorcast.{module}")
        found |= {(module.__name__, name): getattr(module, name) for name in names.split()}
    for path, value in sorted(found.items()):
        name = ".".join(path)
        exported = ", also in tensorcast" * (value.__name__ in tensorcast.__all__)
        if inspect.isfunction(value):
            yield f"{name}{signature(value)}{exported}"
            continue
        yield name + exported
        for key in members(value):
            member = getattr(value, key, None)
            yield f"{name}.{key}{signature(member) if is_python(member) else ''}"


def test_public_names_and_signatures():
    assert list(public_api()) == (ROOT / "tests/public_api.txt").read_text().splitlines()


@pytest.mark.slow
def test_a_call_keeps_its_arguments_type(tmp_path):
    calls = ["tc.to_device(b, 0)", "tc.to_plain(b)", "tc.to_dtype(b, 'bf16')", "tc.Transfer()(b)"]
    calls += ["tc.restore_types(b, like=b)", "tc.map_tensors(abs, b)", "tc.pack(b).to(0).unpack()"]
    calls += ["tc.concat(tc.split(b, 2))", "next(iter(tc.DeviceLoader([b], 'cpu')))"]
    lines = ["from typing import assert_type", "import tensorcast as tc", "class B: ...", "b = B()"]
    (tmp_path / "use.py").write_text("\n".join(lines + [f"assert_type({c}, B)" for c in calls]))
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", str(tmp_path / "use.py")]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def imported_modules(source, folder=Path("tensorcast")):
    "The package's modules that `source` imports. A name taken from the package counts as one."
    found = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            above = folder.parts[: len(folder.parts) + 1 - node.level] if node.level else ()
            base = ".".join(filter(None, [*above, node.module]))
            found |= {f"{base}.{alias.name}" for alias in node.names}
    return {f"{name}.".split(".")[1] for name in found if name.split(".")[0] == "tensorcast"}


@pytest.mark.parametrize(
    "source",
    [
        "from .amp import AmpStepper",
        "from . import amp",
        "from tensorcast.amp import AmpStepper",
        "from tensorcast import amp",
        "import torch, tensorcast.amp",
    ],
)
def test_every_form_of_import_is_seen(source):
    assert imported_modules(source) == {"amp"}
    assert imported_modules(source.replace("from .", "from .."), Path("tensorcast/_base")) == {
        "amp"
    }


LAYERS = [["errors"], ["_base"], ["_batch"], ["_convert"], ["_metadata"], ["_samples"]]
LAYERS += [["_kernels"], ["_frameworks", "_pool", "_images"]]
LAYERS += [["_loading"], ["_cache", "_parallel", "_collect", "_amp"]]
LAYERS += [["_hooks"], ["_pillow"], ["_steps"], ["_fetching"], ["_diagnosis"]]


def test_a_package_imports_only_those_above_it():
    allowed = set()
    for layer in LAYERS:
        for name in layer:
            files = [*PACKAGE.glob(f"{name}/**/*.py"), *PACKAGE.glob(f"{name}.py")]
            assert files
            for file in files:
                found = imported_modules(file.read_text("utf-8"), file.parent.relative_to(ROOT))
                assert found <= {*allowed, name}, file
        allowed.update(layer)
    private = {path.stem for path in PACKAGE.glob("_[a-z]*")} - {"_modidx"}
    assert private == allowed - {"errors"}


def test_the_public_modules_import_each_other_in_one_direction():
    "Imports inside functions, and those for type checkers, count too."
    files = list(PACKAGE.glob("[a-z]*.py"))
    imports = {file.stem: imported_modules(file.read_text("utf-8")) for file in files}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # It raises on a cycle
    assert order.index("transfer") < order.index("loader")
    adapters = {name[1:] for name in ADAPTERS}
    assert [name for name in imports.keys() - adapters if imports[name] & adapters] == []


def test_other_libraries_classes_are_named_in_few_places():
    naming = re.compile(r"lineage\(|Foreign\(|\.__name__ (==|!=) \"_?[A-Z]")
    files = [file for file in PACKAGE.rglob("*.py") if naming.search(file.read_text("utf-8"))]
    places = {file.relative_to(PACKAGE).as_posix() for file in files}
    others = {
        each for each in places if not each.startswith(("_frameworks/", "_hooks/", "_steps/"))
    }
    assert others == {"_base/foreign.py", "_batch/libraries.py"}


def test_no_private_package_has_more_than_ten_modules():
    counts = {path.name: len([*path.glob("[a-z]*.py")]) for path in PACKAGE.glob("_[a-z]*/")}
    assert {name: count for name, count in counts.items() if count > 10} == {}


def test_the_source_is_plain():
    "One assignment for each name, and few annotations that tell nothing."
    nodes = [node for x in PACKAGE.rglob("*.py") for node in ast.walk(ast.parse(x.read_bytes()))]
    assignments = [node for node in nodes if isinstance(node, ast.Assign)]
    unpacking = [node for node in assignments if isinstance(node.targets[0], ast.Tuple)]
    assert [ast.unparse(node) for node in unpacking if isinstance(node.value, ast.Tuple)] == []
    written = [getattr(node, name, None) for node in nodes for name in ("annotation", "returns")]
    annotations = [ast.unparse(each) for each in written if each]
    assert annotations.count("Any") < 0.15 * len(annotations)


def test_every_warning_goes_through_one_function():
    files = [file for file in PACKAGE.rglob("*.py") if "warnings.warn" in file.read_text("utf-8")]
    assert files == [PACKAGE / "errors.py"]


def test_importing_loads_only_numpy_beside_torch():
    program = """
import sys, torch
before = set(sys.modules)
import tensorcast
new = {name.partition(".")[0] for name in set(sys.modules) - before}
assert new - sys.stdlib_module_names <= {"tensorcast", "numpy"}, new
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    assert tensorcast.__version__


def test_the_readme_is_current():
    assert (ROOT / "README.md").read_text("utf-8") == readme(), "run make export"
    assert (ROOT / CHART).read_bytes() == chart(), "run make export"


def test_the_notebooks_are_clean(tmp_path):
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    shutil.copytree(ROOT / "nbs", tmp_path / "nbs")
    subprocess.run([Path(sys.executable).with_name("nbdev-clean")], cwd=tmp_path, check=True)
    for cleaned in tmp_path.rglob("*.ipynb"):
        assert cleaned.read_bytes() == (ROOT / cleaned.relative_to(tmp_path)).read_bytes(), cleaned


@pytest.mark.slow
def test_the_gpu_checks_need_none_of_the_frameworks():
    program = """
import sys, pytest, runpy
missing = "lightning pytorch_lightning fastai fastcore nbdev lmdb cloudpickle numba xxhash"
sys.modules.update(dict.fromkeys(missing.split()))
assert pytest.main(["--collect-only", "-q", *sys.argv[1:]]) == 0
sys.argv[1:] = ["gpu", "copying", "--tiny"]
runpy.run_module("benchmarks", run_name="__main__")
"""
    command = [sys.executable, "-c", program, *ROOT.glob("tests/test_gpu*.py")]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "an epoch of ResNet-18: ran" in result.stdout
