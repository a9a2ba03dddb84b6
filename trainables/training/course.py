"""The course of a trial's training: its stages, its best epoch, when it stops, and its outcome."""

import math
import platform
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from trainables.data.dataset import Dataset
from trainables.outcome import Epoch, Outcome, version_tags
from trainables.training.batches import LaneDevice
from trainables.training.checkpoint import BestEpoch, Checkpoint
from trainables.training.trainer import Trainer
from trainables.trial import Trial
from trainables.world import ALONE, World


class Course:
    """Sets up a trial's `trainer`, and decides from the result of each epoch how training goes on."""

    def __init__(
        self,
        trial: Trial,
        dataset: Dataset,
        lane_device: LaneDevice,
        resume_from: Checkpoint | None = None,
        compile_trunk: bool = False,
        world: World = ALONE,
    ) -> None:
        if dataset.fingerprint != trial.fingerprint:
            raise ValueError(f"the trial is for dataset {trial.fingerprint}, not {dataset.fingerprint}")
        if (trial.pool is None) != (dataset.samples.sizes is None or bool(trial.only_variables)):
            raise ValueError(
                "a trial needs a pooling if its dataset has cases of several images, and otherwise has none"
            )
        if resume_from is not None and resume_from.trial_id != trial.id:
            raise ValueError(f"the checkpoint is of trial {resume_from.trial_id}, not {trial.id}")
        if world.size != (trial.workers or 1):
            raise ValueError(f"the trial is for {trial.workers or 1} workers, not {world.size}")
        self.seconds = resume_from.seconds if resume_from else 0.0
        with timing([self]):
            self.trainer = Trainer(trial, dataset, lane_device, compile_trunk, world=world)
        self._recipe, self._resume_from = trial.recipe, resume_from
        start = resume_from or Checkpoint(trial.id, BestEpoch(0, math.inf, self.trainer.network.copy_weights()))
        self.epochs, self._best = list(start.epochs), start.best
        self._diverged_at: int | None = None
        self._stopped_early = False
        switch_epoch, max_epochs = trial.parameters.get("switch_epoch"), trial.recipe.max_epochs
        self._last_epochs = [switch_epoch, max_epochs] if switch_epoch else [max_epochs]  # of each stage
        self._first_stage = self.epochs[-1].stage - 1 if self.epochs else 0
        self._stage = self._first_stage - 1

    def begin_next_stage(self) -> bool:
        """Begin the next stage, or else return false."""
        if self._diverged_at is not None or self._stage + 1 == len(self._last_epochs):
            return False
        self._stage, self._stopped_early = self._stage + 1, False
        self.trainer.begin_stage(self._stage)
        if self._resume_from and self._resume_from.state and self._stage == self._first_stage:
            self.trainer.restore(self._resume_from.state)
        return True

    @property
    def next_epoch(self) -> int:
        return len(self.epochs) + 1

    @property
    def stage_is_over(self) -> bool:
        return self._stopped_early or self.next_epoch > self._last_epochs[self._stage]

    @property
    def is_over(self) -> bool:
        return self._diverged_at is not None or (self.stage_is_over and self._stage + 1 == len(self._last_epochs))

    @property
    def can_resume(self) -> bool:
        return not self._stopped_early and self.next_epoch <= self._recipe.max_epochs

    def add(self, result: tuple[Epoch, float] | None) -> None:
        """Take what `Trainer.run_epoch` returns for the next epoch."""
        if result is None:
            self._diverged_at, self._stopped_early = self.next_epoch, True
            return
        (epoch, cost), patience = result, self._recipe.patience
        is_first_of_stage = not self.epochs or self.epochs[-1].stage != epoch.stage
        self.epochs.append(epoch)
        # The best epoch is chosen afresh in each stage, so that an epoch of the first stage is never preferred to those
        # of the second.
        if is_first_of_stage or self._recipe.monitor is None or cost < self._best.cost:
            self._best = BestEpoch(epoch.number, cost, self.trainer.validated_network.copy_weights())
        elif patience is not None and epoch.number - self._best.epoch >= patience:
            self.trainer.network.load_state_dict(self._best.weights)  # The next stage, if any, starts from these.
            self._stopped_early = True

    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.trainer.trial.id, self._best, self.epochs, self.seconds, self.trainer.state())

    def outcome(self, keep_weights: bool) -> Outcome:
        """Restore the weights of the best epoch, and predict the validation and test parts."""
        trainer, split = self.trainer, self.trainer.split
        trainer.network.load_state_dict(self._best.weights)
        with timing([self]):
            validation, test = (
                trainer.predict(split.validation),
                trainer.predict(split.test) if len(split.test) else None,
            )
        return Outcome(
            epochs=self.epochs,
            best_epoch=self._best.epoch,
            diverged_at=self._diverged_at,
            split=split,
            validation=validation,
            test=test,
            seconds=self.seconds,
            weights=trainer.network.to_safetensors() if keep_weights else None,
            parameters=trainer.examples.n_parameters,
            model_bytes=sum(tensor.nbytes for tensor in self._best.weights.values()),
            environment=self._environment(),
        )

    def _environment(self) -> dict[str, str]:
        """Return the library versions, the device and the number of threads, which are recorded with the run."""
        device = self.trainer.device
        return {
            "version.python": platform.python_version(),
            **version_tags("torch", "torchvision", "timm", "numpy"),
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
            "threads": str(torch.get_num_threads()),
            **({"resumed_after": str(len(self._resume_from.epochs))} if self._resume_from else {}),
        }


@contextmanager
def timing(courses: list[Course]) -> Iterator[None]:
    """Share out the seconds of a block among the courses that it works on."""
    started = time.perf_counter()
    yield
    seconds = time.perf_counter() - started
    for course in courses:
        course.seconds += seconds / len(courses)
