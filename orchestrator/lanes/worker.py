"""What a worker runs: take a trial, train it, report, and again."""

import os
import re
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import ray

from analysis.errors import RunError
from orchestrator.lanes.file_transfer import fetch_dataset, reachable
from orchestrator.lanes.messages import EpochEnded, Event, Failed, Finished, LaneConfig, LaneResources, Notice
from orchestrator.source_files import code_digest
from orchestrator.store.outages import retry_store_call
from orchestrator.store.storage import checkpoint_key
from trainables.data.dataset import Dataset
from trainables.outcome import Epoch
from trainables.trial import Trial

if TYPE_CHECKING:
    from trainables.training.batches import DeviceDatasets

# After these the process cannot be trusted with another trial: a CUDA context stays broken until it ends.
ADVICE_BY_FAULT = {
    r"CUDA.*out of memory|CUBLAS_STATUS_ALLOC_FAILED": "the GPU ran out of memory. Raise `resources.gpus` for this "
    "architecture, so that fewer trials share a GPU, or lower `training.batch_size`",
    r"^MemoryError|can't allocate memory": "the machine ran out of memory. Raise `resources.cpus` for this "
    "architecture, so that fewer trials share a machine, or lower `training.batch_size`",
    r"^AcceleratorError|CUDA (driver )?error|cuDNN error|CUBLAS_STATUS|No CUDA GPUs|NVIDIA driver": "CUDA failed. If "
    "every trial fails so, check the node's NVIDIA driver; if one does, run it with `resources.gpus: 0` to see why",
}


@dataclass(frozen=True)
class DriverInfo:
    """What a worker needs to know of its driver."""

    lane_config: LaneConfig
    driver_node: str
    drivers_code: str
    user_home: str | None  # to be given back, where an embedded Ray was started under a private one


class WorkerFault(NamedTuple):
    """The trial should be tried again, in another process."""

    reason: str
    traceback: str
    may_be_the_node: bool = False


class Worker:
    """One process's hold on its device and datasets, from trial to trial."""

    def __init__(self, driver_info: DriverInfo, shape: LaneResources, report: Callable[[Event], object]) -> None:
        import torch  # here, so that only workers pay for it and not the processes that pass a Lane along

        if code_digest() != driver_info.drivers_code:
            raise RuntimeError("this node's ordsweep is not the same as the driver's. Install one on all nodes.")
        if driver_info.user_home is not None:
            os.environ["HOME"] = driver_info.user_home
        self._lane_config, self._shape, self._report = driver_info.lane_config, LaneResources(*shape), report
        self._storage = reachable(driver_info.lane_config.storage, driver_info.driver_node)
        self._datasets: dict[str, Dataset] = {}
        torch.set_num_threads(max(1, int(self._shape.cpus)))
        # float32 means float32: cuDNN would otherwise round convolutions to TF32 on recent GPUs.
        torch.backends.cudnn.allow_tf32 = False

    def attempt(self, trial: Trial) -> Finished | Failed | WorkerFault:
        try:
            return self._train(trial)
        except RunError as error:  # from storage that this node cannot use
            return WorkerFault(str(error), traceback.format_exc(), may_be_the_node=True)
        except Exception as error:
            summary = f"{type(error).__name__}: {error}"
            for fault, advice in ADVICE_BY_FAULT.items():
                if re.search(fault, summary):
                    # Too little memory is the sweep's setting, and would be the same on any node.
                    reason = f"{advice} [{summary.splitlines()[0][:200]}]"
                    return WorkerFault(reason, traceback.format_exc(), may_be_the_node="memory" not in advice)
            return Failed(trial.id, summary, traceback.format_exc())

    def _train(self, trial: Trial) -> Finished:
        from orchestrator.lanes.checkpoints import TrialCheckpoints
        from trainables.training.fit import fit

        lane_config, key = self._lane_config, checkpoint_key(self._lane_config.checkpoints, trial.id)
        if trial.fingerprint not in self._datasets:
            fetch = partial(fetch_dataset, lane_config.packed_datasets / trial.fingerprint, self._storage)
            self._datasets[trial.fingerprint] = retry_store_call(fetch, self._tell)

        def on_epoch(epoch: Epoch) -> None:
            self._report(EpochEnded(trial.id, epoch))

        with TrialCheckpoints(self._storage, key, lane_config.checkpoint_seconds, self._tell) as checkpoints:
            outcome = fit(
                trial,
                self._datasets[trial.fingerprint],
                self._device_datasets,
                keep_weights=lane_config.keep_weights,
                on_epoch=on_epoch,
                resume_from=checkpoints.latest(),
                checkpoint_is_due=checkpoints.is_due,
                on_checkpoint=checkpoints.save,
                compile_trunk=lane_config.compile_trunk and self._device_datasets.device.type == "cuda",
            )
        return Finished(trial.id, outcome)

    @cached_property
    def _device_datasets(self) -> "DeviceDatasets":
        import torch

        from trainables.training.batches import DeviceDatasets

        if self._shape.gpus and (torch.cuda.is_available() or Path("/proc/driver/nvidia").exists()):
            # Ray shows a worker only its own GPU. One that is broken must fail, and not be billed unused.
            return DeviceDatasets("cuda", self._shape.gpus)
        if self._shape.gpus:
            self._tell("Warning: Ray counts a GPU on a node that has no NVIDIA driver, so its trials run on the CPU.")
        return DeviceDatasets("cpu")

    def _tell(self, text: str) -> None:
        self._report(Notice(text))


@dataclass(frozen=True)
class Lane:
    name: str
    shape: LaneResources
    queue: Any  # the TrialQueue actor
    driver_info: DriverInfo

    def run(self) -> None:
        # Not `ray.train.report`, which would block until the controller's next poll.
        report = partial(self.queue.report.remote, self.name)
        worker = Worker(self.driver_info, self.shape, report)
        while (trial := self._next_trial()) is not None:
            if isinstance(result := worker.attempt(trial), WorkerFault):
                lost = self.queue.node_failed if result.may_be_the_node else self.queue.lane_lost
                ray.get(lost.remote(self.name, result.reason, result.traceback))
                return
            ray.get(report(result))

    def give_up_if_not_needed(self) -> None:
        """A lane that goes on waiting for a node would make the autoscaler start one after the last trial was taken."""
        if not ray.get(self.queue.keep_waiting.remote(self.name)):
            raise RuntimeError("this lane is no longer needed")

    def _next_trial(self) -> Trial | None:
        while ray.get(self.queue.is_backed_up.remote()):
            time.sleep(0.1)
        return ray.get(self.queue.take.remote(self.name, ray.get_runtime_context().get_node_id()))
