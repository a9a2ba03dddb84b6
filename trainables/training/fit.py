"""The one training loop. A trial is a plain function of its settings and its dataset."""

import math
import platform
import sys
import time
from collections.abc import Callable
from importlib import metadata

import torch
from torch import Tensor

from trainables.data.dataset import Dataset
from trainables.outcome import Epoch, Outcome
from trainables.training.batches import DeviceDatasets
from trainables.training.checkpoint import Best, Checkpoint
from trainables.training.network import Network
from trainables.training.trainer import Trainer
from trainables.trial import Trial


def fit(
    trial: Trial,
    dataset: Dataset,
    device_datasets: DeviceDatasets | None = None,
    keep_weights: bool = True,
    on_epoch: Callable[[Epoch], None] = lambda epoch: None,
    resume_from: Checkpoint | None = None,
    checkpoint_is_due: Callable[[], bool] = lambda: False,
    on_checkpoint: Callable[[Checkpoint], None] = lambda checkpoint: None,
    compile_trunk: bool = False,
) -> Outcome:
    """Train with each loss until the monitored value stops improving, restore the best weights, and predict.

    `checkpoint_is_due` is asked wherever training could resume. A checkpoint is valid only during `on_checkpoint`.
    """
    if dataset.fingerprint != trial.fingerprint:
        raise ValueError(f"the trial is for dataset {trial.fingerprint}, not {dataset.fingerprint}")
    if resume_from is not None and resume_from.trial_id != trial.id:
        raise ValueError(f"the checkpoint is of trial {resume_from.trial_id}, not {trial.id}")
    started = time.perf_counter() - (resume_from.seconds if resume_from else 0)
    trainer = Trainer(trial, dataset, device_datasets or DeviceDatasets(), compile_trunk)
    network, split, recipe = trainer.network, trainer.split, trial.recipe

    start = resume_from or Checkpoint(trial.id, Best(0, math.inf, _copy_weights(network)))
    epochs, best, diverged_at = list(start.epochs), start.best, None
    for epoch in epochs:
        on_epoch(epoch)  # the earlier attempt may have been cut off before it could report them
    first_stage = epochs[-1].stage - 1 if epochs else 0
    last_epochs = [*filter(None, [trial.parameters.get("switch_epoch")]), recipe.max_epochs]
    for stage in range(first_stage, len(last_epochs)):
        trainer.begin_stage(stage)
        if start.state and stage == first_stage:
            trainer.restore(start.state)
        for number in range(len(epochs) + 1, last_epochs[stage] + 1):
            if (result := trainer.run_epoch(number)) is None:
                diverged_at = number
                break
            epoch, cost = result
            opens_stage = not epochs or epochs[-1].stage != epoch.stage
            epochs.append(epoch)
            on_epoch(epoch)
            # A stage's first epoch is always its best so far, so a second stage can never be undone by the first.
            if opens_stage or recipe.monitor is None or cost < best.cost:
                best = Best(number, cost, _copy_weights(network))
            elif recipe.patience is not None and number - best.epoch >= recipe.patience:
                network.load_state_dict(best.weights)  # a further stage goes on from these
                break
            if number < recipe.max_epochs and checkpoint_is_due():
                on_checkpoint(Checkpoint(trial.id, best, epochs, time.perf_counter() - started, trainer.state()))
        if diverged_at is not None:
            break
    network.load_state_dict(best.weights)

    return Outcome(
        epochs=epochs,
        best_epoch=best.epoch,
        diverged_at=diverged_at,
        split=split,
        validation=trainer.predict(split.validation),
        test=trainer.predict(split.test) if len(split.test) else None,
        seconds=time.perf_counter() - started,
        weights=network.to_safetensors() if keep_weights else None,
        parameters=trainer.n_parameters,
        model_bytes=sum(tensor.nbytes for tensor in best.weights.values()),
        environment=_environment(trainer.device) | ({"resumed_after": str(len(start.epochs))} if resume_from else {}),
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
