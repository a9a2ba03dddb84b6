"""What a Ray Train worker runs: take a trial, train it, report, and again."""

import os
import time
import traceback
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from typing import Any

import ray

from orchestrator.lanes.messages import EpochEnded, Failed, Finished, Layout, TrialEvent
from orchestrator.lanes.shipping import fetch_dataset
from trainables.data.dataset import Dataset
from trainables.trial import Trial


@dataclass(frozen=True)
class Lane:
    name: str
    queue: Any  # the TrialQueue actor
    layout: Layout
    dataset_folders: dict[str, str]
    driver_node: str
    keep_weights: bool
    version: str  # the driver's ordsweep
    user_home: str | None  # to be given back, where an embedded Ray was started under a private one

    def run(self) -> None:
        import torch  # here, so that only workers pay for it and not the processes that pass a Lane along

        if (own := metadata.version("ordsweep")) != self.version:
            raise RuntimeError(f"this node has ordsweep {own}, and the driver has {self.version}")
        if self.user_home is not None:
            os.environ["HOME"] = self.user_home
        torch.set_num_threads(max(1, int(self.layout.cpus)))
        # float32 means float32: cuDNN would otherwise round convolutions to TF32 on recent GPUs.
        torch.backends.cudnn.allow_tf32 = False

        @cache
        def dataset(fingerprint: str) -> Dataset:
            return fetch_dataset(self.dataset_folders[fingerprint], self.driver_node)

        while (trial := self._next_trial()) is not None:
            try:
                result: TrialEvent = self._train(trial, dataset(trial.fingerprint))
            except Exception as error:
                result = Failed(trial.id, f"{type(error).__name__}: {error}", traceback.format_exc())
            ray.get(self.queue.report.remote(self.name, result))

    def _next_trial(self) -> Trial | None:
        while ray.get(self.queue.is_backed_up.remote()):
            time.sleep(0.1)
        return ray.get(self.queue.take.remote(self.name))

    def _train(self, trial: Trial, dataset: Dataset) -> Finished:
        from trainables.fit import fit

        outcome = fit(
            trial,
            dataset,
            device="cuda" if self.layout.gpus else "cpu",  # Ray shows a worker only its own GPU
            keep_weights=self.keep_weights,
            # Not `ray.train.report`, which would block until the controller's next poll.
            on_epoch=lambda epoch: self.queue.report.remote(self.name, EpochEnded(trial.id, epoch)),
        )
        return Finished(trial.id, outcome)
