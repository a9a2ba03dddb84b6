"""The work that lanes do. The queue, the rule for retries and the watch for stalls treat all jobs alike.

Training code is imported inside the methods, so that the processes which only pass a job along need not load torch.
"""

import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from analysis.errors import RunError
from orchestrator.lanes.faults import as_worker_fault, summarize
from orchestrator.lanes.messages import (
    Computed,
    EpochsEnded,
    Failed,
    Finished,
    ResourceRequest,
    Scored,
    Succeeded,
    WorkerFault,
)
from orchestrator.store.storage import checkpoint_key, new_weights_key, shard_key
from trainables.features.feature_set import Shard, to_bytes
from trainables.outcome import Epoch, ExternalOutputs, Outcome, ScoringFailure
from trainables.trial import Trial

if TYPE_CHECKING:
    from orchestrator.lanes.worker import Worker
    from trainables.training.checkpoint import Checkpoint

SECONDS_BETWEEN_EPOCH_REPORTS = 2


@dataclass(frozen=True)
class Job:
    """One piece of work for one lane."""

    id: str
    title: str
    request: ResourceRequest
    split: int  # The queue keeps the work on different splits level.

    def attempt(self, worker: "Worker") -> Succeeded | Failed:
        """Do the work once. Raise a WorkerFault if this process must not do more.

        Each of the lane's workers calls this, and the result of the one with rank 0 counts.
        """
        try:
            with worker.pulses.during(self.id):
                return self.run(worker)
        except BaseException as error:  # A plugin may also call `sys.exit`, or raise KeyboardInterrupt.
            if fault := as_worker_fault(error, worker.node):
                raise fault from None
            # Other workers may be waiting for this one, and the error may only show that one of them has died.
            if worker.world.size > 1:
                raise WorkerFault(summarize(error), traceback.format_exc()) from None
            return Failed(self.id, summarize(error), traceback.format_exc())

    def run(self, worker: "Worker") -> Succeeded:
        raise NotImplementedError


class Round(NamedTuple):
    """The jobs that the driver sends together. It sends the next round only when all of these have ended."""

    jobs: list[Job]
    searches: list[list[str]] | None = None  # In a round of tuning, this lists the ids of each search's jobs.


@dataclass(frozen=True)
class Train(Job):
    """Train a trial, from its checkpoint if it has one, and apply it to the external sets with these fingerprints."""

    trial: Trial
    external: tuple[str, ...]
    checkpoint_folder: str  # the name of the sweep's folder of checkpoints in the storage
    keep_weights: bool

    def run(self, worker: "Worker") -> Finished:
        outcome = self._fit(worker)
        if outcome.weights is not None and self.external:
            outcome = replace(outcome, external=_predict(worker, outcome.weights, self.external))
        if outcome.weights is None or not self.keep_weights:
            return Finished(self.id, replace(outcome, weights=None))
        key = new_weights_key(self.checkpoint_folder, self.id)
        try:
            worker.upload(key, outcome.weights)
        except (RunError, OSError):  # The driver may still be able to store them, or else stops with the cause.
            return Finished(self.id, outcome)
        return Finished(self.id, replace(outcome, weights=None), key)

    def _fit(self, worker: "Worker") -> Outcome:
        from orchestrator.lanes.checkpoints import TrialCheckpoints
        from trainables.networks.placement import emulation_warning
        from trainables.training.fit import fit

        if warning := emulation_warning(self.trial.recipe.precision, worker.device):
            worker.notify(f"Warning: {warning}")
        is_first = worker.world.rank == 0  # The other workers hold the same state, so they save nothing.
        key, every_seconds = checkpoint_key(self.checkpoint_folder, self.id), worker.settings.checkpoint_seconds
        checkpoints = TrialCheckpoints(worker.storage, key, every_seconds if is_first else None, worker.notify)
        epochs = _EpochReports(self.id, worker.report if is_first else lambda _: None)

        def save(checkpoint: "Checkpoint") -> None:
            epochs.send()  # The queue has to know of this progress, because it gives the trial new attempts.
            checkpoints.save(checkpoint)

        with worker.transferring():
            latest = checkpoints.latest() if is_first else None
        try:
            return fit(
                self.trial,
                worker.dataset(self.trial.fingerprint),
                worker.lane_device,
                keep_weights=is_first and (self.keep_weights or bool(self.external)),
                on_epoch=epochs.add,
                resume_from=worker.world.broadcast(latest),
                checkpoint_is_due=checkpoints.is_due,
                on_checkpoint=save,
                compile_trunk=worker.settings.compile and worker.device.type == "cuda",
                world=worker.world,
            )
        finally:
            epochs.send()
            with worker.transferring():
                checkpoints.close()


@dataclass(frozen=True)
class Predict(Job):
    """Apply weights that are in the storage to the external sets with these fingerprints."""

    weights_key: str
    external: tuple[str, ...]

    def run(self, worker: "Worker") -> Scored:
        started = time.perf_counter()
        outputs = _predict(worker, worker.download(self.weights_key), self.external)
        return Scored(self.id, outputs, time.perf_counter() - started)


@dataclass(frozen=True)
class Extract(Job):
    """Compute a shard of a frozen trunk's features, and put it in the storage."""

    shard: Shard

    def run(self, worker: "Worker") -> Computed:
        started = time.perf_counter()
        worker.upload(shard_key(self.shard.id), to_bytes(worker.extractor.compute(self.shard)))
        return Computed(self.id, time.perf_counter() - started)


def _predict(worker: "Worker", weights: bytes, fingerprints: tuple[str, ...]) -> ExternalOutputs:
    """Predict each external set. An error is kept as that set's result, so that it does not cost the trial."""
    from trainables.training.fit import predict_external

    results: ExternalOutputs = {}
    for fingerprint in fingerprints:
        try:
            results[fingerprint] = predict_external(weights, worker.dataset(fingerprint), worker.device)
        except (Exception, SystemExit) as error:
            if not isinstance(error, RunError | OSError) and as_worker_fault(error, worker.node):
                raise  # This process must not go on.
            results[fingerprint] = ScoringFailure(summarize(error), traceback.format_exc())
    return results


class _EpochReports:
    """Reports a trial's epochs every few seconds, because logging a quick epoch takes longer than training it."""

    def __init__(self, job_id: str, report: Callable[[EpochsEnded], object]) -> None:
        self._job_id, self._report, self._last_sent = job_id, report, time.monotonic()
        self._epochs: list[Epoch] = []

    def add(self, epoch: Epoch) -> None:
        self._epochs.append(epoch)
        if time.monotonic() - self._last_sent >= SECONDS_BETWEEN_EPOCH_REPORTS:
            self.send()

    def send(self) -> None:
        if self._epochs:
            self._report(EpochsEnded(self._job_id, self._epochs))
        self._epochs, self._last_sent = [], time.monotonic()
