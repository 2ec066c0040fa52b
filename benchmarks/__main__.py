"""Run the benchmarks, print them, and record them for the benchmarks page."""

import argparse
import importlib
import importlib.metadata
import json
import math
import os
import platform
import sys
import time
import traceback
from pathlib import Path
from typing import Any

import torch

from benchmarks.timing import Setup

GROUPS = {
    "cpu": [
        "movers",
        "steps",
        "ops",
        "loading",
        "pooling",
        "speeding",
        "keeping",
        "caching",
        "fitting",
        "amp",
        "samples",
        "collecting",
        "parallel",
        "package",
    ],
    "gpu": ["copying", "steps", "amp"],
}
PEERS = [
    "torch",
    "torchvision",
    "pillow",
    "fastai",
    "lightning",
    "accelerate",
    "transformers",
    "monai",
    "timm",
    "albumentations",
    "optree",
    "spdl",
]
GPU_SECONDS = 360  # With the tests, `make gpu-check` then takes under ten minutes
RESULTS = Path(__file__).with_name("results")


def machine(device: torch.device) -> dict[str, Any]:
    installed = {d.name.lower(): d.version for d in importlib.metadata.distributions()}
    capabilities = getattr(torch.cpu, "get_capabilities", dict)()  # Only in a recent torch
    processor = capabilities.get("cpu_name", platform.machine())
    return {
        "hardware": f"{processor}, {os.cpu_count()} cores",
        "accelerator": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "python": platform.python_version(),
        "versions": {name: installed[name] for name in PEERS if name in installed},
    }


def line(row: dict[str, Any]) -> str:
    verdict = {None: "", True: "met", False: "MISSED"}[row["met"]]
    target = f"{verdict} (at most {row['at_most']:.3g})" if verdict else ""
    control = f" control {row['control']:.3f}" if row["control"] else ""
    micros = row["seconds"][row["subject"]] * 1e6
    return (
        f"{row['case']:<56}{micros:>12,.1f} µs {row['ratio']:>7.3f} × {row['against']:<16}"
        f"{target}{control} {row['notes'] or ''}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suite", choices=GROUPS)
    parser.add_argument("groups", nargs="*", help="run only these, and keep the others' results")
    parser.add_argument("--tiny", action="store_true", help="tiny sizes; records nothing")
    parser.add_argument("--out", type=Path, default=RESULTS, help="folder for the results")
    args = parser.parse_args()
    if unknown := set(args.groups) - set(GROUPS[args.suite]):
        parser.error(f"no group {min(unknown)}; choose from {', '.join(GROUPS[args.suite])}")

    accelerator = torch.accelerator.current_accelerator(check_available=True)
    device = accelerator if args.suite == "gpu" and accelerator else torch.device("cpu")
    setup = Setup(device, args.tiny)
    if args.suite == "gpu" and not accelerator:
        print("No accelerator: running on the CPU at a tiny size. Nothing is measured.")
        setup.tiny = True
    torch.set_num_threads(1)

    file = args.out / f"{args.suite}.json"
    groups = json.loads(file.read_text())["groups"] if args.groups and file.exists() else {}
    about, failed = machine(device), []
    deadline = time.monotonic() + (GPU_SECONDS if args.suite == "gpu" else math.inf)
    for name in args.groups or GROUPS[args.suite]:
        groups[name] = []
        try:
            module = importlib.import_module(f"benchmarks.{name}")
            for row in (module.run if args.suite == "cpu" else module.run_on_accelerator)(setup):
                print(f"{row['case']}: ran" if setup.tiny else line(row), flush=True)
                groups[name].append(row | {"hardware": about["hardware"]})  # Groups run apart
                if not setup.tiny:  # At once, so that a later failure loses nothing
                    args.out.mkdir(parents=True, exist_ok=True)
                    file.write_text(json.dumps({**about, "groups": groups}, indent=1) + "\n")
                if time.monotonic() > deadline:
                    sys.exit(f"Out of time in {name}. Name the remaining groups in another run.")
        except Exception:
            traceback.print_exc()
            failed.append(name)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
