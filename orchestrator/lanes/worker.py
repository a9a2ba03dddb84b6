"""A process that does jobs. It keeps its device and its datasets loaded from one job to the next."""

import io
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import cast

import torch

from analysis.errors import RunError
from analysis.outages import waiting_out_outages
from analysis.stored.external_scores import ExternalRecord
from orchestrator.lanes import messages
from orchestrator.lanes.checkpoints import TrialCheckpoints
from orchestrator.lanes.faults import as_worker_fault
from orchestrator.lanes.file_transfer import fetch_cached
from orchestrator.lanes.jobs import Extract, Job, Predict, Train
from orchestrator.lanes.printed import JobOutput
from orchestrator.lanes.watches import Pulses
from orchestrator.source_files import code_digest
from orchestrator.store.storage import Storage, checkpoint_key, new_weights_key, shard_key
from trainables.data.dataset import DESCRIPTION_FILE, Dataset
from trainables.features.extraction import Extractor
from trainables.features.feature_set import to_bytes
from trainables.networks.placement import emulation_warning
from trainables.outcome import Epoch, ExternalOutputs, Outcome, ScoringFailure
from trainables.plugins.library import describe_plugin_error
from trainables.training.batches import LaneDevice
from trainables.training.checkpoint import Checkpoint
from trainables.training.fit import fit, fit_in_stacks, predict_external
from trainables.world import ALONE, World

SECONDS_BETWEEN_EPOCH_REPORTS = 2
Result = messages.Succeeded | messages.Failed


def uses_cuda(resources: messages.LaneResources) -> bool:
    """If there is an NVIDIA driver but CUDA does not work, jobs must fail. On the CPU they would waste a paid GPU."""
    return bool(resources.gpus) and (torch.cuda.is_available() or Path("/proc/driver/nvidia").exists())


class Worker:
    """Does jobs on one node. `report` sends an event to the queue."""

    def __init__(
        self,
        settings: messages.LaneSettings,
        resources: messages.LaneResources,
        report: Callable[[messages.Event], object],
        storage: Storage,
        node: str,
        world: World = ALONE,
    ) -> None:
        if code_digest() != settings.code_digest:
            raise RuntimeError("this node's ordsweep differs from the driver's. Install the same version on all nodes.")
        self._settings, self._resources, self._report = settings, resources, report
        self._storage, self._node, self._world = storage, node, world
        self._pulses, self._output = Pulses(world.rank, report), JobOutput(report)
        self._datasets: dict[str, Dataset] = {}
        torch.optim.SGD([torch.zeros(1)])  # The first optimiser of a process imports torch's compiler.
        torch.set_num_threads(max(1, int(resources.cpus)))

    def attempt(self, jobs: list[Job]) -> Iterator[Result]:
        """Do a group of jobs, and yield each result as it comes. Raise a WorkerFault if this process must not do more.

        Each of the lane's workers calls this, and the results of the one with rank 0 count.
        """
        left, first = {job.id: job for job in jobs}, jobs[0]
        results: Iterator[Result] = (self._do(job) for job in jobs)
        if len(jobs) > 1:
            results = self._train_together(cast(list[Train], jobs))
        title = first.title + (" and its companions" if len(jobs) > 1 else "")
        title += f" / worker {self._world.rank}" if self._world.size > 1 else ""
        while left:
            try:
                with self._pulses.during(first.id), self._output.during(title):
                    result = next(results, None)
            except messages.WorkerFault:
                raise
            except BaseException as error:  # A plugin may also call `sys.exit`, or raise KeyboardInterrupt.
                result = self._failure(first, error)
                if len(jobs) > 1:  # The error may be that of any of them.
                    self._notify(f"A group of trials goes on one by one, after {result.error}")
                    break
            if result is None:  # No stack suits the rest.
                break
            del left[result.job_id]
            yield result
        for job in left.values():
            yield from self.attempt([job])

    def _failure(self, job: Job, error: BaseException) -> messages.Failed:
        if fault := as_worker_fault(error, self._node):
            raise fault from None
        cause = describe_plugin_error(error), "".join(traceback.format_exception(error))
        # Other workers may be waiting for this one, and the error may only show that one of them has died.
        if self._world.size > 1:
            raise messages.WorkerFault(*cause) from None
        return messages.Failed(job.id, *cause)

    def _train_together(self, jobs: list[Train]) -> Iterator[Result]:
        job_of, trials = {job.trial.id: job for job in jobs}, [job.trial for job in jobs]
        keep_weights = any(job.keep_weights or job.external for job in jobs)
        self._warn_of_emulation(jobs[0])
        for trial, outcome in fit_in_stacks(trials, self._dataset(trials[0].fingerprint), self._lane, keep_weights):
            yield self._finish(job_of[trial.id], outcome)

    def _do(self, job: Job) -> messages.Succeeded:
        if isinstance(job, Train):
            return self._finish(job, self._fit(job))
        started = time.perf_counter()
        if isinstance(job, Predict):
            outputs = self._predict(self._download(job.weights_key), job.external)
            return messages.Scored(job.id, outputs, time.perf_counter() - started)
        assert isinstance(job, Extract)
        self._upload(shard_key(job.shard.id), to_bytes(self._extractor.compute(job.shard)))
        return messages.Computed(job.id, time.perf_counter() - started)

    def _finish(self, job: Train, outcome: Outcome) -> messages.Finished:
        if outcome.weights is not None and job.external:
            outcome = replace(outcome, external=self._predict(outcome.weights, job.external))
        if outcome.weights is None or not job.keep_weights:
            return messages.Finished(job.id, replace(outcome, weights=None))
        key = new_weights_key(job.checkpoint_folder, job.id)
        try:
            self._upload(key, outcome.weights)
        except (RunError, OSError):  # The driver may still be able to store them, or else stops with the cause.
            return messages.Finished(job.id, outcome)
        return messages.Finished(job.id, replace(outcome, weights=None), key)

    def _warn_of_emulation(self, job: Train) -> None:
        if warning := emulation_warning(job.trial.recipe.precision, self._lane.device):
            self._notify(f"Warning: {warning}")

    def _fit(self, job: Train) -> Outcome:
        self._warn_of_emulation(job)
        is_first = self._world.rank == 0  # The other workers hold the same state, so they save nothing.
        key, every_seconds = checkpoint_key(job.checkpoint_folder, job.id), self._settings.checkpoint_seconds
        checkpoints = TrialCheckpoints(self._storage, key, every_seconds if is_first else None, self._notify)
        epochs = _EpochReports(job.id, self._report if is_first else lambda _: None)

        def save(checkpoint: Checkpoint) -> None:
            epochs.send()  # The queue has to know of this progress, because it gives the trial new attempts.
            checkpoints.save(checkpoint)

        with self._transferring():
            latest = checkpoints.latest() if is_first else None
        try:
            return fit(
                job.trial,
                self._dataset(job.trial.fingerprint),
                self._lane,
                keep_weights=is_first and (job.keep_weights or bool(job.external)),
                on_epoch=epochs.add,
                resume_from=self._world.broadcast(latest),
                checkpoint_is_due=checkpoints.is_due,
                on_checkpoint=save,
                compile_trunk=self._settings.compile and self._lane.device.type == "cuda",
                world=self._world,
            )
        except BaseException:
            epochs.send()  # An outcome would have brought them.
            raise
        finally:
            with self._transferring():
                checkpoints.close()

    def _predict(self, weights: bytes, external: tuple[str, ...]) -> ExternalOutputs:
        """Predict each external set. An error is kept as that set's result, so that it does not cost the trial."""
        results: ExternalOutputs = {}
        for record in map(ExternalRecord, external):
            try:
                dataset = self._dataset(record.fingerprint)
                results[record.id] = predict_external(weights, dataset, self._lane.device, record.variables)
            except (Exception, SystemExit) as error:
                if not isinstance(error, RunError | OSError) and as_worker_fault(error, self._node):
                    raise  # This process must not go on.
                results[record.id] = ScoringFailure(describe_plugin_error(error), traceback.format_exc())
        return results

    @cached_property
    def _lane(self) -> LaneDevice:
        if uses_cuda(self._resources):
            return LaneDevice(f"cuda:{torch.cuda.current_device()}", self._resources.gpus)
        if self._resources.gpus:
            self._notify("Warning: Ray counts a GPU on a node that has no NVIDIA driver, so its trials run on the CPU.")
        return LaneDevice("cpu")

    @cached_property
    def _extractor(self) -> Extractor:
        return Extractor(self._find, self._lane.device)

    def _dataset(self, fingerprint: str) -> Dataset:
        if fingerprint not in self._datasets:
            folder = self._find(f"{fingerprint}/{DESCRIPTION_FILE}").parent
            self._datasets[fingerprint] = Dataset.open(folder, self._find)
        return self._datasets[fingerprint]

    def _find(self, path: str) -> Path:
        with self._transferring():
            return fetch_cached(self._settings.packed_datasets, self._storage, path)

    def _upload(self, key: str, content: bytes) -> None:
        with self._transferring():
            self._storage.put(key, io.BytesIO(content))

    def _download(self, key: str) -> bytes:
        with self._transferring():
            if not self._storage.get(key, content := io.BytesIO()):
                raise FileNotFoundError(f"{key} has been deleted from the storage")
        return content.getvalue()

    @contextmanager
    def _transferring(self) -> Iterator[None]:
        """Let the block use the storage. It waits out an outage, and however long it takes, that is no stall."""
        with self._pulses.excused(), waiting_out_outages(self._notify):
            yield

    def _notify(self, text: str) -> None:
        self._report(messages.Notice(text))


class _EpochReports:
    """Reports a trial's epochs every few seconds, because logging a quick epoch takes longer than training it."""

    def __init__(self, job_id: str, report: Callable[[messages.EpochsEnded], object]) -> None:
        self._job_id, self._report, self._last_sent = job_id, report, time.monotonic()
        self._epochs: list[Epoch] = []

    def add(self, epoch: Epoch) -> None:
        self._epochs.append(epoch)
        if time.monotonic() - self._last_sent >= SECONDS_BETWEEN_EPOCH_REPORTS:
            self.send()

    def send(self) -> None:
        if self._epochs:
            self._report(messages.EpochsEnded(self._job_id, self._epochs))
        self._epochs, self._last_sent = [], time.monotonic()
