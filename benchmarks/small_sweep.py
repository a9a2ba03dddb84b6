"""Run a small sweep on Ray with MLflow, and fail unless each trial finishes on the device that is meant for it.

Run: python benchmarks/small_sweep.py [--device cpu] [--workers N]
"""

import argparse
import importlib
import inspect
import os
import sys
import tempfile
import tomllib
from pathlib import Path
from typing import Any

import torch
from gpu_check import CHECKOUT, SKIPPED

sys.path.insert(0, str(CHECKOUT))
from cpu_trial import has_opened_a_gpu

import ordsweep
from orchestrator.environment import set_environment

# The frozen trials use this method, which fails if their lane has opened a GPU. Planning tries it in this process.
PLUGIN = f"""
import ctypes, os, torch
from ordsweep import Method

{inspect.getsource(has_opened_a_gpu)}

def loss(log_probabilities, labels, weights):
    if os.getpid() != {os.getpid()} and log_probabilities.device.type == "cpu" and has_opened_a_gpu():
        raise RuntimeError("a lane that trains on the CPU has opened a GPU")
    return weights @ torch.nn.functional.nll_loss(log_probabilities, labels, reduction="none")

METHODS = {{"watched": Method(loss=loss)}}
"""


def sweep_of(folder: Path, gpus: int, workers: int) -> dict[str, Any]:
    (plugin := folder / "watched.py").write_text(PLUGIN)
    tuned = {"architecture": "tiny", "training": {"recipe": "finetune", "accumulate": 2}}
    return {
        "name": "gpu-check",
        "plugins": [str(plugin)],
        "datasets": {"made-up": {"format": "synthetic", "patients": 60, "size": 16}},
        "architectures": [
            tuned | {"name": "fine-tuned"},
            {"name": "frozen", "architecture": "tiny_wide", "frozen": True, "pretrained": False, "views": 1},
            *([tuned | {"name": "shared", "resources": {"workers": workers}}] if workers > 1 else []),
        ],
        "methods": ["watched"],
        "splits": {"count": 2},
        "training": {"max_epochs": 2, "batch_size": 8},
        "resources": {"cpus": 1, "gpus": gpus, "max_concurrent": 2},
    }


def run(folder: Path, device: str, workers: int) -> bool:
    from orchestrator.store.home import Home

    summary = ordsweep.run(sweep_of(folder, int(device == "cuda"), workers), home=folder / "home")
    client = Home(folder / "home").client()
    runs = client.search_runs([client.get_experiment_by_name("gpu-check").experiment_id], "tags.trial_id LIKE '%'")
    misplaced = 0
    for each in runs:
        architecture, used = (each.data.params | each.data.tags)["architecture"], each.data.tags.get("device")
        print(f"{architecture}: {each.info.status.lower()} on {used}")
        misplaced += (used == "cpu") != (device == "cpu" or architecture == "frozen")
    print(f"{summary.status.finished} of {summary.status.planned} trials finished, {misplaced} on the wrong device.")
    return summary.status.finished == summary.status.planned and not misplaced


def stand_in_for_an_installation(folder: Path) -> None:
    """The report states ordsweep's version, which a bare checkout does not make known to Python."""
    version = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["version"]
    (info := folder / f"ordsweep-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: ordsweep\nVersion: {version}\n")
    sys.path.append(str(folder))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--workers", type=int, help="for one further entry; 2 if there are two GPUs")
    options = parser.parse_args()
    for name in ("MLFLOW_TRACKING_URI", "ORDSWEEP_STORAGE", "RAY_ADDRESS"):  # The user's own stores stay untouched.
        os.environ.pop(name, None)
    set_environment()
    try:
        for module in ("ray", "mlflow", "orchestrator.commands.run_plan"):
            importlib.import_module(module)
    except ModuleNotFoundError as error:
        print(f"No sweep was run, because this Python has no {error.name}.")
        sys.exit(SKIPPED)
    n_workers = options.workers or (min(2, torch.cuda.device_count()) if options.device == "cuda" else 1)
    if n_workers == 1:
        print("`workers: 2` is skipped, because it needs two GPUs.")
    with tempfile.TemporaryDirectory() as temporary:
        stand_in_for_an_installation(Path(temporary))
        sys.exit(0 if run(Path(temporary), options.device, n_workers) else 1)
