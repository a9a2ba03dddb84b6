"""The one training loop. A trial is a plain function of its settings and its dataset."""

import math
import platform
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata

import torch
from torch import Tensor

from trainables.data.dataset import Dataset
from trainables.network import Network
from trainables.outcome import Epoch, Outcome
from trainables.training import Training
from trainables.trial import Trial


@dataclass(frozen=True)
class Best:
    epoch: int
    cost: float  # the monitored value, turned so that less is better
    weights: dict[str, Tensor]


def fit(
    trial: Trial,
    dataset: Dataset,
    device: str = "cpu",
    keep_weights: bool = True,
    on_epoch: Callable[[Epoch], None] = lambda epoch: None,
) -> Outcome:
    """Train with each loss until the monitored value stops improving, restore the best weights, and predict."""
    if dataset.fingerprint != trial.fingerprint:
        raise ValueError(f"the trial is for dataset {trial.fingerprint}, not {dataset.fingerprint}")
    started = time.perf_counter()
    training = Training(trial, dataset, torch.device(device))
    network, split, recipe = training.network, training.split, trial.recipe

    epochs: list[Epoch] = []
    best, diverged_at = Best(0, math.inf, _copy_weights(network)), None
    last_epochs = [*filter(None, [trial.parameters.get("switch_epoch")]), recipe.max_epochs]
    for stage, last_epoch in enumerate(last_epochs):
        training.begin_stage(stage)
        first_epoch = len(epochs) + 1
        for number in range(first_epoch, last_epoch + 1):
            if (result := training.run_epoch(number)) is None:
                diverged_at = number
                break
            epoch, cost = result
            epochs.append(epoch)
            on_epoch(epoch)
            # A stage's first epoch is always its best so far, so a second stage can never be undone by the first.
            if number == first_epoch or recipe.monitor is None or cost < best.cost:
                best = Best(number, cost, _copy_weights(network))
            elif recipe.patience is not None and number - best.epoch >= recipe.patience:
                network.load_state_dict(best.weights)  # a further stage goes on from these
                break
        if diverged_at is not None:
            break
    network.load_state_dict(best.weights)

    return Outcome(
        epochs=epochs,
        best_epoch=best.epoch,
        diverged_at=diverged_at,
        split=split,
        validation=training.predict(split.validation),
        test=training.predict(split.test) if len(split.test) else None,
        seconds=time.perf_counter() - started,
        weights=network.to_safetensors() if keep_weights else None,
        parameters=sum(parameter.numel() for parameter in network.parameters()),
        model_bytes=sum(tensor.nbytes for tensor in best.weights.values()),
        environment=_environment(training.device),
    )


def _copy_weights(network: Network) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in network.state_dict().items()}


def _environment(device: torch.device) -> dict[str, str]:
    libraries = ["torch", "torchvision", "numpy", *(["timm"] if "timm" in sys.modules else [])]
    return {
        "version.python": platform.python_version(),
        **{f"version.{name}": metadata.version(name) for name in libraries},
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "threads": str(torch.get_num_threads()),
    }
