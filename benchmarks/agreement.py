"""Train every built-in method briefly on the CPU and on another device, and fail unless the results agree.

Run: python benchmarks/agreement.py [--device cpu]
With `cpu`, the second training runs on the CPU much as on a GPU: with resident images, no rewrites and other kernels.
"""

import argparse
import math
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import safetensors.numpy
import torch

sys.path.insert(0, str(Path(__file__).parent.parent))
from made_up_data import made_up_dataset

from orchestrator.planning.cells import resolve_cells
from orchestrator.sweep.sweep_file import load_sweep
from trainables.data.dataset import Dataset
from trainables.methods.builtin import METHODS
from trainables.networks import cpu_rewrites
from trainables.networks.placement import strict_float32
from trainables.outcome import Outcome
from trainables.training.batches import LaneDevice
from trainables.training.fit import fit
from trainables.training.network import Network
from trainables.trial import Trial

SIDE, N_CLASSES = 16, 5
# Dropout and augmentation are left out, because a GPU draws other random numbers. Adam is too, because it turns the
# rounding error of a gradient near zero into a whole step. The second epoch reaches a method's second loss.
TRAINING = {"optimizer": "sgd", "lr": 0.003, "batch_size": 32, "max_epochs": 2, "monitor": None, "patience": None}


class Differences(NamedTuple):
    """Each is the length of the difference between two results, as a share of the length of the CPU's."""

    losses: float
    outputs: float
    updates: float  # what training added to the parameters


# Rounding can change which pixel a ReLU or a maximum lets through, which shows most in the updates.
LIMITS = Differences(losses=1e-4, outputs=1e-4, updates=1e-2)


def trials_by_method(dataset: Dataset) -> dict[str, Trial]:
    sweep = {"name": "agreement", "datasets": {"unread": {"format": "synthetic"}}, "architectures": ["tiny"]}
    cells = resolve_cells(load_sweep(sweep | {"methods": list(METHODS), "training": TRAINING}))
    return {cell.method: cell.trial.model_copy(update={"fingerprint": dataset.fingerprint}) for cell in cells}


@strict_float32()  # TF32's rounding would hide small faults.
def fit_as_on_a_gpu(trial: Trial, dataset: Dataset, device: str) -> Outcome:
    lane = LaneDevice(device)
    lane.budget_bytes = math.inf
    with mock.patch.object(cpu_rewrites, "rewrite_for_cpu"), torch.backends.mkldnn.flags(False, allow_tf32=None):
        return fit(trial, dataset, lane)


def differences(trial: Trial, on_cpu: Outcome, on_device: Outcome) -> Differences:
    if on_cpu.diverged_at or on_device.diverged_at:
        return Differences(math.inf, math.inf, math.inf)
    start = {name: value.detach().numpy() for name, value in Network(trial, N_CLASSES).named_parameters()}

    def results(outcome: Outcome) -> list[np.ndarray]:
        weights = safetensors.numpy.load(outcome.weights)
        return [
            np.array([(epoch.train_loss, epoch.val_loss) for epoch in outcome.epochs]),
            outcome.test.outputs,
            np.concatenate([(weights[name] - value).ravel() for name, value in start.items()]),
        ]

    pairs = zip(results(on_cpu), results(on_device), strict=True)
    return Differences(*(np.linalg.norm(actual - expected) / np.linalg.norm(expected) for expected, actual in pairs))


def compare(trials: dict[str, Trial], dataset: Dataset, device: str) -> list[str]:
    """Print a row for each method, and return those that disagree."""
    print(f"Relative differences between cpu and {device} after two epochs of SGD in strict float32:")
    print(f"{'':20}" + "".join(f"{name:>10}" for name in Differences._fields))
    print(f"{'(the limit)':20}" + "".join(f"{limit:>10.1e}" for limit in LIMITS))
    disagreeing = []
    for method, trial in trials.items():
        found = differences(trial, fit(trial, dataset), fit_as_on_a_gpu(trial, dataset, device))
        agrees = all(value <= limit for value, limit in zip(found, LIMITS, strict=True))
        print(f"{method:20}" + "".join(f"{value:>10.1e}" for value in found) + ("" if agrees else "  DISAGREES"))
        disagreeing += [] if agrees else [method]
    return disagreeing


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    device = parser.parse_args().device
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as temporary:
        dataset = made_up_dataset(Path(temporary), SIDE, N_CLASSES)
        disagreeing = compare(trials_by_method(dataset), dataset, device)
    print(f"{len(METHODS) - len(disagreeing)} of {len(METHODS)} methods agree.")
    sys.exit(1 if disagreeing else 0)
