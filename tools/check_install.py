"""Install the package in a clean environment outside the checkout, and run the README's example."""

import argparse
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CHECKS = """
import importlib, importlib.resources, importlib.util, sys, tensorcast
assert tensorcast.__file__.startswith(sys.prefix)
assert importlib.resources.files(tensorcast).joinpath("py.typed").is_file()
assert importlib.util.find_spec("fastcore") is None and not {"lmdb", "numba"} & sys.modules.keys()
assert tensorcast.CachedDataset([7])[0] == 7
assert list(tensorcast.speed_up(torch.utils.data.DataLoader([7], num_workers=1))) == [7]
for extra in ("fastai", "lightning", "accelerate", "transformers"):
    try:
        importlib.import_module(f"tensorcast.{extra}")
    except ImportError as error:
        assert f".[{extra}]" in str(error), error
    else:
        raise AssertionError(f"{extra} is installed")
"""


def check(route: str, torch: str, demo: bool, folder: Path) -> None:
    def run(*command: str | Path) -> None:
        subprocess.run(command, cwd=folder, check=True)

    source = f"git+{ROOT.as_uri()}"
    if route != "git":
        # Without `--wheel`, the wheel is built from the sdist, and leaves no build folder behind.
        run(sys.executable, "-m", "build", "--quiet", "--outdir", folder, ROOT)
        source = str(next(folder.glob("*.whl" if route == "wheel" else "*.tar.gz")))
    if route == "wheel":
        modules = {file.relative_to(ROOT).as_posix() for file in ROOT.glob("tensorcast/**/*.py")}
        assert modules <= set(zipfile.ZipFile(source).namelist())
    run(sys.executable, "-m", "venv", "env")
    run(folder / "env/bin/pip", "install", "--quiet", f"torch=={torch}", source)
    example = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)[-1]
    run(folder / "env/bin/python", "-I", "-W", "ignore", "-c", example + CHECKS)
    print(f"{route}: installed, and ran the README's example on torch {torch}")
    if demo:
        run(
            folder / "env/bin/pip",
            "install",
            "--quiet",
            f"torch=={torch}",
            "torchvision",
            "scikit-learn",
        )
        script = [ROOT / "tools/run_notebook.py", ROOT / "nbs/tutorials/00_slow_loader.ipynb"]
        for method in ("fork", "forkserver", "spawn"):
            run(folder / "env/bin/python", "-I", *script, method)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("routes", nargs="+", choices=["wheel", "sdist", "git"])
    parser.add_argument("--torch", default="2.13.0", help="a release other than the tests' own")
    parser.add_argument("--demo", action="store_true", help="also run the demo there")
    args = parser.parse_args()
    for route in args.routes:
        with tempfile.TemporaryDirectory() as folder:
            check(route, args.torch, args.demo, Path(folder).resolve())
