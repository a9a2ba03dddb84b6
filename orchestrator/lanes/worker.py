"""The code that runs in a worker process. It repeatedly takes a trial, trains it and reports the result."""

import io
import os
import re
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import ray

from analysis.errors import RunError
from orchestrator.lanes import quick_imports
from orchestrator.lanes.file_transfer import fetch_cached, reachable_storage
from orchestrator.lanes.messages import (
    Computed,
    EpochsEnded,
    Event,
    ExternalWork,
    Failed,
    Finished,
    LaneConfig,
    LaneResources,
    Notice,
    RayLocation,
    Scored,
    Succeeded,
)
from orchestrator.lanes.ray_internals import is_rays_own_exit
from orchestrator.lanes.stall_watch import Pulses
from orchestrator.source_files import code_digest
from orchestrator.store.outages import Result, retry_store_call
from orchestrator.store.storage import checkpoint_key, new_weights_key, shard_key
from trainables.data.dataset import DESCRIPTION_FILE, Dataset
from trainables.features.feature_set import Shard, to_bytes
from trainables.outcome import Epoch, ExternalOutputs, Outcome, ScoringFailure
from trainables.trial import Trial

if TYPE_CHECKING:
    from trainables.features.extraction import Extractor
    from trainables.training.batches import DeviceDatasets
    from trainables.training.checkpoint import Checkpoint

SECONDS_BETWEEN_EPOCH_REPORTS = 2

# Each key is a pattern for errors after which the process must not train another trial. A CUDA context, for example,
# stays broken until its process ends. Each value is the message for the user.
# Running out of memory follows from the sweep's settings and would happen on any node, so it is not held against one.
ADVICE_BY_LACK_OF_MEMORY = {
    r"CUDA.*out of memory|ALLOC(ATION)?_FAILED": "the GPU ran out of memory. Raise `resources.gpus` for this "
    "architecture, so that fewer trials share a GPU, or lower `training.batch_size`",
    r"^MemoryError|can't allocate memory": "the machine ran out of memory. Raise `resources.cpus` for this "
    "architecture, so that fewer trials share a machine, or lower `training.batch_size`",
}
ADVICE_BY_FAULT = ADVICE_BY_LACK_OF_MEMORY | {
    r"^AcceleratorError|CUDA (driver )?error|cuDNN error|CUBLAS_STATUS|No CUDA GPUs|NVIDIA driver": "CUDA failed. If "
    "every trial fails like this, check the node's NVIDIA driver. If only one does, run it with `resources.gpus: 0` to "
    "see the cause",
}


@dataclass(frozen=True)
class DriverInfo:
    """Holds what a worker needs to know about the driver that it works for."""

    lane_config: LaneConfig
    driver_node: str  # Ray's id for the node
    code_digest: str  # a hash of the driver's ordsweep, which the worker's must match
    location: RayLocation


class WorkerFault(NamedTuple):
    """A failure of the worker instead of the trial, which should therefore be tried again in another process."""

    reason: str
    traceback: str
    may_be_the_node: bool = False


class _EpochReports:
    """Collects a trial's epochs and reports them every few seconds.

    Logging a quick epoch takes longer than training it.
    """

    def __init__(self, trial_id: str, report: Callable[[Event], Any]) -> None:
        self._trial_id, self._report, self._last_sent = trial_id, report, time.monotonic()
        self._epochs: list[Epoch] = []

    def add(self, epoch: Epoch) -> None:
        self._epochs.append(epoch)
        if time.monotonic() - self._last_sent >= SECONDS_BETWEEN_EPOCH_REPORTS:
            self.send()

    def send(self) -> None:
        if self._epochs:
            self._report(EpochsEnded(self._trial_id, self._epochs))
        self._epochs, self._last_sent = [], time.monotonic()


class Worker:
    """Trains trials in one process, and keeps its device and datasets loaded from one trial to the next."""

    def __init__(
        self, driver_info: DriverInfo, resources: LaneResources, report: Callable[[Event], Any], node: str
    ) -> None:
        # torch is imported here so that only workers load it, and not the processes that merely pass a Lane along.
        # The training code is imported now, so that the seconds which that takes are not held against a trial.
        import torch

        import trainables.training.fit  # noqa: F401

        torch.optim.SGD([torch.zeros(1)])  # The first optimiser of a process imports torch's compiler.
        quick_imports.restore()
        if code_digest() != driver_info.code_digest:
            raise RuntimeError("this node's ordsweep differs from the driver's. Install the same version on all nodes.")
        if driver_info.location.is_embedded:  # An embedded Ray starts with a temporary HOME.
            os.environ["HOME"] = driver_info.location.user_home
        self._config, self._resources, self._report = driver_info.lane_config, LaneResources(*resources), report
        # The nodes of an embedded Ray share the driver's file system.
        sees_drivers_disk = driver_info.location.is_embedded or node == driver_info.driver_node
        storage = driver_info.lane_config.storage
        self._storage = storage if sees_drivers_disk else reachable_storage(storage, driver_info.driver_node)
        self._pulses = Pulses(node, report)
        self._datasets: dict[str, Dataset] = {}
        torch.set_num_threads(max(1, int(self._resources.cpus)))

    def attempt(self, trial: Trial | Shard) -> Succeeded | Failed | WorkerFault:
        """Train a trial or compute a shard, once. An error gives `Failed` or `WorkerFault`, by what is to blame."""
        try:
            with self._pulses.during(trial.id):
                return self._compute(trial) if isinstance(trial, Shard) else self._train_and_score(trial)
        except RunError as error:  # This error means that the node cannot use the storage.
            return WorkerFault(str(error), traceback.format_exc(), may_be_the_node=True)
        except BaseException as error:  # A plugin may also call `sys.exit`, or raise KeyboardInterrupt.
            if is_rays_own_exit(error):
                raise
            summary = f"{type(error).__name__}: {error}"
            for pattern, advice in ADVICE_BY_FAULT.items():
                if re.search(pattern, summary):
                    reason = f"{advice} [{summary.splitlines()[0][:200]}]"
                    return WorkerFault(reason, traceback.format_exc(), pattern not in ADVICE_BY_LACK_OF_MEMORY)
            return Failed(trial.id, summary, traceback.format_exc())

    def _compute(self, shard: Shard) -> Computed:
        self._upload(shard_key(shard.id), to_bytes(self._extractor.compute(shard)))
        return Computed(shard.id)

    def _train_and_score(self, trial: Trial) -> Finished | Scored:
        fingerprints, weights_key = self._config.external.get(trial.id, ExternalWork())
        if weights_key is not None:
            started, weights = time.perf_counter(), self._transfer(partial(self._download, weights_key))
            return Scored(trial.id, self._score_external(weights, fingerprints), time.perf_counter() - started)
        outcome = self._train(trial, keep_weights=self._config.keep_weights or bool(fingerprints))
        if outcome.weights is not None and fingerprints:
            outcome = replace(outcome, external=self._score_external(outcome.weights, fingerprints))
        if outcome.weights is None or not self._config.keep_weights:
            return Finished(trial.id, replace(outcome, weights=None))
        key = new_weights_key(self._config.checkpoint_folder, trial.id)
        try:
            self._upload(key, outcome.weights)
        except RunError:  # The driver may still be able to store them, and otherwise it stops the sweep with the cause.
            return Finished(trial.id, outcome)
        return Finished(trial.id, replace(outcome, weights=None), key)

    def _train(self, trial: Trial, keep_weights: bool) -> Outcome:
        from orchestrator.lanes.checkpoints import TrialCheckpoints
        from trainables.networks.placement import emulation_warning
        from trainables.training.fit import fit

        if warning := emulation_warning(trial.recipe.precision, self._device_datasets.device):
            self._notify(f"Warning: {warning}")
        config, key = self._config, checkpoint_key(self._config.checkpoint_folder, trial.id)
        dataset, epochs = self._dataset(trial.fingerprint), _EpochReports(trial.id, self._report)
        checkpoints = TrialCheckpoints(self._storage, key, config.checkpoint_seconds, self._notify)

        def save(checkpoint: "Checkpoint") -> None:
            epochs.send()  # The queue has to know of this progress, because it gives the trial new attempts.
            checkpoints.save(checkpoint)

        try:
            return fit(
                trial,
                dataset,
                self._device_datasets,
                keep_weights=keep_weights,
                on_epoch=epochs.add,
                resume_from=self._transfer(checkpoints.latest),
                checkpoint_is_due=checkpoints.is_due,
                on_checkpoint=save,
                compile_trunk=config.compile_trunk and self._device_datasets.device.type == "cuda",
            )
        finally:
            epochs.send()
            self._transfer(checkpoints.close)

    def _score_external(self, weights: bytes, fingerprints: tuple[str, ...]) -> ExternalOutputs:
        """Predict each external set. An error is kept as that set's result, so that it does not cost the trial."""
        from trainables.training.external import predict_external

        results: ExternalOutputs = {}
        for fingerprint in fingerprints:
            try:
                dataset = self._dataset(fingerprint)
                results[fingerprint] = predict_external(weights, dataset, self._device_datasets.device)
            except (Exception, SystemExit) as error:
                summary = f"{type(error).__name__}: {error}"
                if is_rays_own_exit(error) or any(re.search(pattern, summary) for pattern in ADVICE_BY_FAULT):
                    raise  # This process must not go on.
                results[fingerprint] = ScoringFailure(summary, traceback.format_exc())
        return results

    def _dataset(self, fingerprint: str) -> Dataset:
        if fingerprint not in self._datasets:
            folder = self._find(f"{fingerprint}/{DESCRIPTION_FILE}").parent
            self._datasets[fingerprint] = Dataset.open(folder, self._find)
        return self._datasets[fingerprint]

    def _find(self, path: str) -> Path:
        return self._transfer(partial(fetch_cached, self._config.packed_datasets, self._storage, path))

    def _transfer(self, action: Callable[[], Result]) -> Result:
        with self._pulses.excused():
            return retry_store_call(action, self._notify)

    @cached_property
    def _extractor(self) -> "Extractor":
        from trainables.features.extraction import Extractor

        return Extractor(self._find, self._device_datasets.device)

    def _upload(self, key: str, content: bytes) -> None:
        self._transfer(lambda: self._storage.put(key, io.BytesIO(content)))

    def _download(self, key: str) -> bytes:
        if not self._storage.get(key, content := io.BytesIO()):
            raise FileNotFoundError(f"{key} has been deleted from the storage")
        return content.getvalue()

    @cached_property
    def _device_datasets(self) -> "DeviceDatasets":
        import torch

        from trainables.training.batches import DeviceDatasets

        if self._resources.gpus and (torch.cuda.is_available() or Path("/proc/driver/nvidia").exists()):
            # Ray shows a worker only its own GPU, so no index is needed. If there is an NVIDIA driver but CUDA does not
            # work, the trial must fail. Falling back to the CPU would leave the user paying for an unused GPU.
            return DeviceDatasets("cuda", self._resources.gpus)
        if self._resources.gpus:
            self._notify("Warning: Ray counts a GPU on a node that has no NVIDIA driver, so its trials run on the CPU.")
        return DeviceDatasets("cpu")

    def _notify(self, text: str) -> None:
        self._report(Notice(text))


@dataclass(frozen=True)
class Lane:
    """One lane. The host creates it, and Ray Train calls `run` in the lane's worker process."""

    name: str
    resources: LaneResources
    queue: Any  # the TrialQueue actor
    driver_info: DriverInfo

    def run(self) -> None:
        """Train trials from the queue until it tells this lane to exit or the worker has a fault."""
        # Events go straight to the queue, because `ray.train.report` would block until Ray Train's next poll.
        report = partial(self.queue.report.remote, self.name)
        worker = Worker(self.driver_info, self.resources, report, ray.get_runtime_context().get_node_id())
        while (trial := self._next_trial()) is not None:
            if isinstance(result := worker.attempt(trial), WorkerFault):
                report_fault = self.queue.node_failed if result.may_be_the_node else self.queue.lane_lost
                ray.get(report_fault.remote(self.name, result.reason, result.traceback))
                return
            ray.get(report(result))

    def give_up_if_not_needed(self) -> None:
        """Raise an error, which ends the lane, if no trial is left for it while it is still waiting for a node.

        If it went on waiting, the autoscaler would start a node that has nothing to train.
        """
        if not ray.get(self.queue.should_keep_waiting.remote(self.name)):
            raise RuntimeError("this lane is no longer needed")

    def _next_trial(self) -> Trial | Shard | None:
        while ray.get(self.queue.is_backed_up.remote()):
            time.sleep(0.1)
        return ray.get(self.queue.take.remote(self.name, ray.get_runtime_context().get_node_id()))
