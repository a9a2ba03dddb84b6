"""Estimate how long an epoch will take, by timing a few training steps."""

import time
from typing import NamedTuple

import torch

from trainables.data.dataset import Dataset
from trainables.training.batches import DeviceDatasets
from trainables.training.trainer import Trainer
from trainables.trial import Trial

# On a CPU, the timed batch is cut down to this many pixels, because a whole batch of large images takes many seconds.
MAX_PIXELS_IN_A_STEP = 72 * 64 * 64
MIN_TIMED_SECONDS = 0.2
# Predicting an image costs this share of training on it, because a backward pass costs about two forward passes.
PREDICTION_COST = 1 / 3


class Timing(NamedTuple):
    epoch_seconds: float
    model_bytes: int


def time_an_epoch(trial: Trial, dataset: Dataset, device: str, threads: int) -> Timing:
    """Estimate the seconds that one epoch takes, validation included, and measure the size of the weights."""
    earlier_threads = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with torch.random.fork_rng(devices=[]):
            trainer = Trainer(trial, dataset, DeviceDatasets(device))
            trainer.begin_stage(0)
            split, size = trainer.split, trial.recipe.batch_size
            if device == "cpu":
                size = min(size, max(2, MAX_PIXELS_IN_A_STEP // (dataset.images[0].size // 3)))
            rows = split.train[:size]
            trainer.train_on(rows)  # This step is not timed: it also chooses kernels and makes the optimiser's state.
            started, steps = time.perf_counter(), 0
            while (elapsed := time.perf_counter() - started) < MIN_TIMED_SECONDS:
                trainer.train_on(rows)
                steps += 1
    finally:
        torch.set_num_threads(earlier_threads)
    images_per_epoch = len(split.train) + PREDICTION_COST * len(split.validation)
    model_bytes = sum(tensor.nbytes for tensor in trainer.network.state_dict().values())
    return Timing(elapsed / steps / len(rows) * images_per_epoch, model_bytes)
