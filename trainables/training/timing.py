"""How long an epoch will take, from a few steps."""

import time
from typing import NamedTuple

import torch

from trainables.data.dataset import Dataset
from trainables.training.batches import DeviceDatasets
from trainables.training.trainer import Trainer
from trainables.trial import Trial

MOST_PIXELS_IN_A_STEP = 72 * 64 * 64  # on a CPU, where a whole batch of large images takes many seconds
LEAST_SECONDS = 0.2
PREDICTION_COST = 1 / 3  # of a training step, which goes forward once and backward twice


class Timing(NamedTuple):
    epoch_seconds: float
    model_bytes: int


def time_an_epoch(trial: Trial, dataset: Dataset, device: str, threads: int) -> Timing:
    earlier_threads = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with torch.random.fork_rng(devices=[]):
            trainer = Trainer(trial, dataset, DeviceDatasets(device))
            trainer.begin_stage(0)
            split, size = trainer.split, trial.recipe.batch_size
            if device == "cpu":
                size = min(size, max(2, MOST_PIXELS_IN_A_STEP // (dataset.images[0].size // 3)))
            rows = split.train[:size]
            trainer.train_on(rows)  # the first step also chooses kernels and makes the optimiser's state
            started, steps = time.perf_counter(), 0
            while (elapsed := time.perf_counter() - started) < LEAST_SECONDS:
                trainer.train_on(rows)
                steps += 1
    finally:
        torch.set_num_threads(earlier_threads)
    images = len(split.train) + PREDICTION_COST * len(split.validation)
    model_bytes = sum(tensor.nbytes for tensor in trainer.network.state_dict().values())
    return Timing(elapsed / steps / len(rows) * images, model_bytes)
