"""What a Ray Train worker runs: take a trial, train it, report, and again."""

import os
import re
import time
import traceback
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray

from analysis.errors import RunError
from orchestrator.lanes.messages import EpochEnded, Event, Failed, Finished, Notice, Orders, Shape
from orchestrator.lanes.shipping import fetch_dataset, reachable
from orchestrator.outages import patiently
from orchestrator.source_files import code_digest
from orchestrator.storage import Storage, checkpoint_key
from trainables.data.dataset import Dataset
from trainables.trial import Trial

if TYPE_CHECKING:
    from trainables.feed import Feeds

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
class Lane:
    name: str
    shape: Shape
    queue: Any  # the TrialQueue actor
    orders: Orders
    driver_node: str
    drivers_code: str
    user_home: str | None  # to be given back, where an embedded Ray was started under a private one

    def run(self) -> None:
        import torch  # here, so that only workers pay for it and not the processes that pass a Lane along

        from trainables.feed import Feeds

        if code_digest() != self.drivers_code:
            raise RuntimeError("this node's ordsweep is not the same as the driver's. Install one on all nodes.")
        if self.user_home is not None:
            os.environ["HOME"] = self.user_home
        torch.set_num_threads(max(1, int(self.shape.cpus)))
        # float32 means float32: cuDNN would otherwise round convolutions to TF32 on recent GPUs.
        torch.backends.cudnn.allow_tf32 = False
        storage = reachable(self.orders.storage, self.driver_node)

        @cache
        def dataset(fingerprint: str) -> Dataset:
            return patiently(lambda: fetch_dataset(self.orders.packed_datasets / fingerprint, storage), self._tell)

        @cache
        def feeds() -> Feeds:
            return Feeds(self._device(), self.shape.gpus)

        while (trial := self._next_trial()) is not None:
            try:
                result: Event = self._train(trial, dataset(trial.fingerprint), feeds(), storage)
            except Exception as error:
                summary = f"{type(error).__name__}: {error}"
                advice = next((text for fault, text in ADVICE_BY_FAULT.items() if re.search(fault, summary)), None)
                if advice or isinstance(error, RunError):  # the second is for storage that this node cannot use
                    reason = f"{advice} [{summary.splitlines()[0][:200]}]" if advice else str(error)
                    # Too little memory is the sweep's setting, and would be the same on any node.
                    lost = self.queue.lane_lost if "memory" in (advice or "") else self.queue.node_failed
                    ray.get(lost.remote(self.name, reason, traceback.format_exc()))
                    return
                result = Failed(trial.id, summary, traceback.format_exc())
            ray.get(self._report(result))

    def _next_trial(self) -> Trial | None:
        while ray.get(self.queue.is_backed_up.remote()):
            time.sleep(0.1)
        return ray.get(self.queue.take.remote(self.name, ray.get_runtime_context().get_node_id()))

    def _train(self, trial: Trial, dataset: Dataset, feeds: "Feeds", storage: Storage) -> Finished:
        from orchestrator.lanes.checkpoints import TrialCheckpoints
        from trainables.fit import fit

        key = checkpoint_key(self.orders.sweep, trial.id)
        with TrialCheckpoints(storage, key, self.orders.checkpoint_seconds, self._tell) as checkpoints:
            outcome = fit(
                trial,
                dataset,
                feeds,
                keep_weights=self.orders.keep_weights,
                on_epoch=lambda epoch: self._report(EpochEnded(trial.id, epoch)),
                resume_from=checkpoints.latest(),
                checkpoint_is_due=checkpoints.is_due,
                on_checkpoint=checkpoints.save,
                compile_trunk=self.orders.compile_trunk and feeds.device.type == "cuda",
            )
        return Finished(trial.id, outcome)

    def _device(self) -> str:
        import torch

        if self.shape.gpus and (torch.cuda.is_available() or Path("/proc/driver/nvidia").exists()):
            return "cuda"  # Ray shows a worker only its own GPU. One that is broken must fail, not be billed unused.
        if self.shape.gpus:
            self._tell("Warning: Ray counts a GPU on a node that has no NVIDIA driver, so its trials run on the CPU.")
        return "cpu"

    def _report(self, event: Event) -> Any:
        # Not `ray.train.report`, which would block until the controller's next poll.
        return self.queue.report.remote(self.name, event)

    def _tell(self, text: str) -> None:
        self._report(Notice(text))
