"""Estimate the GPU-hours of the bundled sweep `ecoc-2022` from steps that are timed on made-up images.

Run: python benchmarks/study_hours.py [--device cpu --miniature]
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import groupby
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).parent.parent))
from made_up_data import made_up_dataset

from orchestrator.planning.cells import resolve_cells
from orchestrator.sweep.schema import Sweep
from orchestrator.sweep.sweep_file import load_sweep
from trainables.data.dataset import Dataset
from trainables.training.batches import LaneDevice
from trainables.training.trainer import Trainer
from trainables.trial import Trial

TARGET_HOURS, PUBLISHED_HOURS = 8, 277
PRECISIONS = ["bfloat16", "float32"]  # The target is for the first, and the second is the default.
BATCHES_PER_CALL, MIN_TIMED_SECONDS = 5, 0.2


class Published(NamedTuple):
    n_images: int
    n_classes: int
    side: int
    epochs: dict[str, float]  # the mean length of the loss curves of each architecture's 120 runs


# The sizes are from Barbero-Gómez et al. (2022), and the epochs from results.xlsx of github.com/ayrna/ordinal-cnn-ecoc.
PUBLISHED = {
    "retinopathy": Published(
        88_702, 5, 128, {"mobilenet_v3_large": 8.5, "resnet18": 12.0, "shufflenet_v2_x2_0": 10.3, "vgg11": 14.7}
    ),
    "adience": Published(
        17_702, 8, 256, {"mobilenet_v3_large": 17.3, "resnet18": 23.2, "shufflenet_v2_x2_0": 24.0, "vgg11": 24.4}
    ),
}


class Pace(NamedTuple):
    """The measured seconds to build a trial's network, to train on one image, and to predict one."""

    building: float
    training: float
    predicting: float


def seconds_per_call(work: Callable[[], object]) -> float:
    """`work` must end by reading a result from the device, so that the clock includes the device's work."""
    work()  # This call also chooses kernels and makes the optimiser's state.
    started, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < MIN_TIMED_SECONDS:
        work()
        calls += 1
    return elapsed / calls


def measure_pace(trial: Trial, dataset: Dataset, lane: LaneDevice, n_batches: int) -> Pace:
    started = time.perf_counter()
    trainer = Trainer(trial, dataset, lane)
    trainer.begin_stage(0)
    building = time.perf_counter() - started
    rows = np.resize(trainer.split.train, n_batches * trial.recipe.batch_size)
    return Pace(
        building,
        seconds_per_call(lambda: trainer.train_on(rows)) / len(rows),
        seconds_per_call(lambda: trainer.predict(rows)) / len(rows),
    )


def hours_of_all_splits(sweep: Sweep, n_images: int, epochs: float, pace: Pace) -> float:
    n_test = n_images * sweep.splits.test
    n_validation = (n_images - n_test) * sweep.splits.validation
    epoch = (n_images - n_test - n_validation) * pace.training + n_validation * pace.predicting
    trial = pace.building + epochs * epoch + (n_validation + n_test) * pace.predicting
    return sweep.splits.count * trial / 3600


def estimate(precision: str, device: str, miniature: bool, folder: Path) -> None:
    sweep, lane = load_sweep("ecoc-2022"), LaneDevice(device)
    cells = [cell for cell in resolve_cells(sweep) if not miniature or cell.architecture == "resnet18"]
    changes = {"precision": precision} | ({"batch_size": 2} if miniature else {})
    print(f"\n{precision:34}{'epochs':>8}{'trained/s':>12}{'predicted/s':>13}{'hours':>8}")
    total = 0.0
    for name, published in PUBLISHED.items():
        dataset = made_up_dataset(folder, 16 if miniature else published.side, published.n_classes)
        for architecture, its_cells in groupby(cells, lambda cell: cell.architecture):
            paces, epochs = [], published.epochs[architecture]
            for cell in its_cells:
                trial = cell.trial.model_copy(update={"recipe": cell.trial.recipe.model_copy(update=changes)})
                paces.append(measure_pace(trial, dataset, lane, 1 if miniature else BATCHES_PER_CALL))
            total += (hours := sum(hours_of_all_splits(sweep, published.n_images, epochs, pace) for pace in paces))
            _, training, predicting = map(mean, zip(*paces, strict=True))
            print(
                f"{name:12}{architecture:22}{epochs:>8.1f}{1 / training:>12,.0f}{1 / predicting:>13,.0f}{hours:>8.2f}"
            )
    n_trials = len(PUBLISHED) * len(cells) * sweep.splits.count
    print(f"The {n_trials} trials would take {total:.1f} hours in {precision}.")
    if precision == PRECISIONS[0]:
        verdict = f"{'met' if total <= TARGET_HOURS else 'missed'}, with an estimate of {total:.1f}"
        verdict = verdict if device == "cuda" and not miniature else "not measured"
        print(f"Target of {TARGET_HOURS} H100-hours for ecoc-2022 in {precision}: {verdict}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--miniature", action="store_true", help="time only ResNet18, on two images of 16 pixels")
    options = parser.parse_args()
    torch.set_num_threads(1)  # A lane has one CPU by default.
    sizes = " and ".join(f"{each.n_images:,} images of {each.side} px" for each in PUBLISHED.values())
    print(
        f"The target is {TARGET_HOURS} hours on one H100 in bfloat16. The published runs took {PUBLISHED_HOURS}.\n"
        "Each method's steps are timed here, in images a second. The estimate assumes the following.\n"
        f"- The datasets have {sizes}, and stay in the GPU's memory.\n"
        "- Early stopping ends a trial after as many epochs as the published runs took on average.\n"
        "- One trial at a time has the whole GPU, without compiling.\n"
        "- The sweep itself keeps the default of float32, which trains convolutions in TF32.\n"
        "- Starting workers, splitting, scoring, checkpoints and storing results take no time."
    )
    with tempfile.TemporaryDirectory() as temporary:
        for precision in PRECISIONS:
            estimate(precision, options.device, options.miniature, Path(temporary))
