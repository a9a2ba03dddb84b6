"""Run the fine-tuning recipe on one architecture, eager and compiled, and fail unless it computes what it should.

Run: python benchmarks/fine_tuning.py ARCHITECTURE [--data cases|volumes] [--pool P] [--accumulate N] [--device cpu]
With `cpu`, nothing can wait for a device, and the trunk is traced for compiling but not turned into machine code.
"""

import argparse
import math
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).parent.parent))
from made_up_data import made_up_cases, made_up_dataset, made_up_trial, made_up_volumes

from trainables.data.dataset import Dataset
from trainables.features.extraction import Extractor, feature_sets, trunk_size
from trainables.features.feature_set import Shard
from trainables.networks import cpu_rewrites
from trainables.training.batches import LaneDevice
from trainables.training.fit import fit, predict_external
from trainables.training.trainer import Trainer
from trainables.trial import Trial

SIDE, N_CLASSES, BATCH, N_STEPS = 64, 5, 8, 3
DATASETS = {"pictures": made_up_dataset, "cases": made_up_cases, "volumes": made_up_volumes}
TRAINING = {"recipe": "finetune", "batch_size": BATCH, "max_epochs": 2}
# The recipe has the other kinds of change.
AUGMENT_PICTURES, AUGMENT_VOLUMES = {"saturation": 0.1, "hue": 0.02}, {"flip": "all"}
# Each limit is for the length of a difference, as a share of the length of the expected result.
GRADIENT_LIMIT = 0.3  # This allows for TF32. Losing one of a step's two batches would give 0.5 or more.
STRICT_LIMIT = 1e-4  # TF32 would exceed this in ResNet18, though not in a network with few convolutions.


def agrees(what: str, actual: Any, expected: Any, limit: float) -> bool:
    difference = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    print(f"{what}: {difference:.1e} (limit {limit:.1e})" + ("" if difference <= limit else "  DISAGREES"))
    return bool(difference <= limit)


@contextmanager
def refusing_waits(device: torch.device) -> Iterator[None]:
    with ExitStack() as stack:
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("error")
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
        yield


def gradients(trial: Trial, dataset: Dataset, lane: LaneDevice, compiled: bool) -> np.ndarray:
    """Return the gradients of a few steps that must not wait for the device. The weights stay as they started."""
    trainer, seen = Trainer(trial, dataset, lane, compile_trunk=compiled), list[Tensor]()
    trainer.begin_stage(0)
    stepper, generator = trainer.stepper, torch.Generator(lane.device).manual_seed(0)
    stepper.optimizer.register_step_pre_hook(
        lambda *_: seen.append(torch.cat([each.grad.flatten() for each in stepper.parameters]))
    )
    rows = trainer.split.train[: N_STEPS * (trial.recipe.accumulate or 1) * BATCH]
    first, second = (trainer.examples.source.batches(rows, BATCH) for _ in range(2))
    stepper.run(first, trainer.batch_loss, generator, lambda _: 0)  # Compiling and recording CUDA graphs may wait.
    with refusing_waits(lane.device):
        stepper.run(second, trainer.batch_loss, generator, lambda _: 0)
    return torch.stack(seen).cpu().numpy()


def outputs_are_strict(what: str, trial: Trial, dataset: Dataset, lane: LaneDevice, compiled: bool = False) -> bool:
    """Train the trial, and compare the outputs that would be saved with those that its weights give on the CPU."""
    outcome = fit(trial, dataset, lane, compile_trunk=compiled)
    if outcome.diverged_at:
        print(f"{what}: DIVERGED")
        return False
    test = outcome.split.test
    on_cpu, external = (predict_external(outcome.weights, dataset, each) for each in (torch.device("cpu"), lane.device))
    saved = np.stack([outcome.test.outputs, external.outputs[test]])
    return agrees(f"{what}, saved outputs beside the CPU's", saved, on_cpu.outputs[test], STRICT_LIMIT)


def view_agrees(architecture: str, dataset: Dataset, device: torch.device) -> bool:
    """Compare one view's features with the CPU's."""
    entry = {"name": architecture, "frozen": True, "pretrained": False, "views": 1}
    _, view = feature_sets(trial := made_up_trial(dataset, entry, {}))
    shard = Shard(view, trunk_size(trial, dataset.preprocessing), range(2 * BATCH), dataset.preprocessing.depth)
    actual, expected = (Extractor(dataset.find, each).compute(shard) for each in (device, torch.device("cpu")))
    return agrees("one view's features, beside the CPU's", actual, expected, STRICT_LIMIT)


def check(architecture: str, dataset: Dataset, device: str, accumulate: int, pool: str = "mean") -> bool:
    augment = AUGMENT_VOLUMES if dataset.preprocessing.depth else AUGMENT_PICTURES
    entry, training = {"name": architecture, "pool": pool}, TRAINING | {"accumulate": accumulate, "augment": augment}
    lane, trial = LaneDevice(device), made_up_trial(dataset, entry, training)
    lane.budget_bytes = math.inf
    last_blocks = made_up_trial(dataset, entry, training | {"train_blocks": 2, "precision": "bfloat16"})
    results = [
        view_agrees(architecture, dataset, lane.device),
        outputs_are_strict("eager", trial, dataset, lane),
        outputs_are_strict("two blocks in bfloat16", last_blocks, dataset, lane),
    ]
    eager, compiled = (gradients(trial, dataset, lane, compiled) for compiled in (False, True))
    results.append(agrees("compiled, gradients beside the eager ones", compiled, eager, GRADIENT_LIMIT))
    return all([*results, outputs_are_strict("compiled", trial, dataset, lane, compiled=True)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architecture", help="one without dropout, such as resnet18 or timm/test_vit")
    parser.add_argument("--data", choices=DATASETS, default="pictures")
    parser.add_argument("--pool", default="mean", help="how the images of a case are joined")
    parser.add_argument("--accumulate", type=int, default=2, help="with 1, the compiled trunk uses CUDA graphs")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as temporary, ExitStack() as stand_ins:
        if options.device == "cpu":
            trace = partial(torch.compile, backend="aot_eager", dynamic=False)
            stand_ins.enter_context(mock.patch.object(torch, "compile", lambda function, **_: trace(function)))
            stand_ins.enter_context(mock.patch.object(cpu_rewrites, "rewrite_for_cpu"))
        side = SIDE if options.device == "cuda" else SIDE // 2
        dataset = DATASETS[options.data](Path(temporary), side, N_CLASSES)
        passed = check(options.architecture, dataset, options.device, options.accumulate, options.pool)
    sys.exit(0 if passed else 1)
