"""The training loop that every method uses, and the scoring of external sets."""

import math
import platform
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from analysis.scoring.predictions import Predictions, number_patients
from trainables.data.columns import read_columns
from trainables.data.dataset import Dataset
from trainables.data.variables import encode
from trainables.networks.placement import move_to_device, strict_float32
from trainables.outcome import Epoch, Outcome, version_tags
from trainables.training.batches import BatchSource, LaneDevice
from trainables.training.checkpoint import BestEpoch, Checkpoint
from trainables.training.network import Network
from trainables.training.stored_features import FeatureCases, open_views
from trainables.training.trainer import Trainer
from trainables.trial import Trial
from trainables.world import ALONE, World


def fit(
    trial: Trial,
    dataset: Dataset,
    lane_device: LaneDevice | None = None,
    keep_weights: bool = True,
    on_epoch: Callable[[Epoch], None] = lambda epoch: None,
    resume_from: Checkpoint | None = None,
    checkpoint_is_due: Callable[[], bool] = lambda: False,
    on_checkpoint: Callable[[Checkpoint], None] = lambda checkpoint: None,
    compile_trunk: bool = False,
    world: World = ALONE,
) -> Outcome:
    """Train a trial, restore the weights of its best epoch, and predict its validation and test parts.

    The result depends only on the trial and its dataset. Training has one stage for each of the method's losses. A
    stage ends at its last epoch, or earlier if the monitored value stops improving.

    `checkpoint_is_due` is called after each epoch from which training could resume. If it returns true,
    `on_checkpoint` gets a checkpoint. That shares its tensors with the network, so save it before the call returns.

    Every worker in `world` makes this call with the same trial and `resume_from`, and gets the same predictions. Any
    one of them can take the checkpoints alone.
    """
    if dataset.fingerprint != trial.fingerprint:
        raise ValueError(f"the trial is for dataset {trial.fingerprint}, not {dataset.fingerprint}")
    if (trial.pool is None) != (dataset.samples.sizes is None or bool(trial.only_variables)):
        raise ValueError("a trial needs a pooling if its dataset has cases of several images, and otherwise has none")
    if resume_from is not None and resume_from.trial_id != trial.id:
        raise ValueError(f"the checkpoint is of trial {resume_from.trial_id}, not {trial.id}")
    if world.size != (trial.workers or 1):
        raise ValueError(f"the trial is for {trial.workers or 1} workers, not {world.size}")
    started = time.perf_counter() - (resume_from.seconds if resume_from else 0)
    trainer = Trainer(trial, dataset, lane_device or LaneDevice(), compile_trunk, world=world)
    network, split, recipe = trainer.network, trainer.split, trial.recipe

    start = resume_from or Checkpoint(trial.id, BestEpoch(0, math.inf, network.copy_weights()))
    epochs, best, diverged_at = list(start.epochs), start.best, None
    for epoch in epochs:
        on_epoch(epoch)  # The earlier attempt may have been cut off before it could report these epochs.
    first_stage = epochs[-1].stage - 1 if epochs else 0
    switch_epoch = trial.parameters.get("switch_epoch")
    last_epoch_by_stage = [switch_epoch, recipe.max_epochs] if switch_epoch else [recipe.max_epochs]
    for stage in range(first_stage, len(last_epoch_by_stage)):
        trainer.begin_stage(stage)
        if start.state and stage == first_stage:
            trainer.restore(start.state)
        for number in range(len(epochs) + 1, last_epoch_by_stage[stage] + 1):
            # Rank 0 decides for all, because a plugin's metric or loss may give each worker another value.
            if (result := world.broadcast(trainer.run_epoch(number))) is None:
                diverged_at = number
                break
            epoch, cost = result
            is_first_of_stage = not epochs or epochs[-1].stage != epoch.stage
            epochs.append(epoch)
            on_epoch(epoch)
            # The best epoch is chosen afresh in each stage, so that an epoch of the first stage is never
            # preferred to those of the second.
            if is_first_of_stage or recipe.monitor is None or cost < best.cost:
                best = BestEpoch(number, cost, trainer.validated_network.copy_weights())
            elif recipe.patience is not None and number - best.epoch >= recipe.patience:
                network.load_state_dict(best.weights)  # The next stage, if there is one, starts from these weights.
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
        parameters=trainer.examples.n_parameters,
        model_bytes=sum(tensor.nbytes for tensor in best.weights.values()),
        environment=_environment(trainer.device) | ({"resumed_after": str(len(start.epochs))} if resume_from else {}),
    )


def fit_together(
    trials: Sequence[Trial], dataset: Dataset, lane_device: LaneDevice | None = None, keep_weights: bool = True
) -> Iterator[tuple[Trial, Outcome | Exception]]:
    """Train trials that have the same `stack_key`. Yield each as soon as it has finished or failed."""
    for trial in trials:
        try:
            yield trial, fit(trial, dataset, lane_device, keep_weights)
        except Exception as error:
            yield trial, error


def _environment(device: torch.device) -> dict[str, str]:
    """Return the library versions, the device and the number of threads, which are recorded with the run."""
    return {
        "version.python": platform.python_version(),
        **version_tags("torch", "torchvision", "timm", "numpy"),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "threads": str(torch.get_num_threads()),
    }


@torch.no_grad()
@strict_float32()
def predict_external(weights: bytes, dataset: Dataset, device: torch.device, variables: str = "") -> Predictions:
    """Return the raw outputs for all the cases of an external set. They may include values that are not finite.

    The network is rebuilt from its file of weights, even straight after training. A set therefore gets the same outputs
    whether it was there from the start or was added later, and cannot affect the training. `variables` is the hash of
    the set's file of them, if the network takes any.
    """
    samples = dataset.samples
    network = Network.from_safetensors(weights)
    move_to_device(network, device, is_plugin=network.has_plugin_backbone, only_predicts=True)
    trial, rows = network.trial, np.arange(len(samples))
    inputs = open_views(trial, dataset, is_external=True)[0] if trial.frozen else dataset.images
    source: BatchSource | FeatureCases
    if trial.frozen and trial.pool and samples.sizes:
        source = FeatureCases([inputs], samples.labels, samples.sizes, device)
    elif trial.only_variables:
        source = BatchSource(inputs, samples.labels, device)
    else:  # Each image is needed only once, so the set does not take the place of a dataset that is on the device.
        source = BatchSource(inputs, samples.labels, device, sizes=samples.sizes, depth=network.depth)
    if network.variables:
        source.variables = torch.from_numpy(encode(network.variables, read_columns(dataset, variables))).to(device)
    outputs = source.outputs(network, rows, trial.recipe).float().cpu().numpy()
    patients = number_patients(dataset.patients)
    return Predictions(network.head.kind, outputs, samples.labels, rows, samples.n_classes, patients)
