"""A stand-in for Ray, for the tests whose subject is the driver. The worker, the training and the store are real."""

from contextlib import contextmanager

import pytest
import torch

from orchestrator.lanes import messages
from orchestrator.lanes.client import RayHost, local_layout
from orchestrator.lanes.machine import this_machine
from orchestrator.lanes.worker import DriverInfo, Worker
from orchestrator.source_files import code_digest


class Lanes:
    """Runs the real worker in this process. `change` may alter each result before the driver gets it."""

    def __init__(self):
        self.trained, self.tuned, self.scored = [], [], []
        self.change = lambda result: result

    def run(self, job):
        return local_layout([task.request for task in job.tasks], 1, this_machine()), self.events(job)

    def events(self, job):
        reported = []
        location = messages.RayLocation("this process", this_machine(), "")
        worker = Worker(DriverInfo(job.lane_config, "", code_digest(), location), (1, 0), reported.append, "")
        for trial, _ in job.tasks:
            yield messages.Started(trial.id)
            result = worker.attempt(trial)
            epochs = [event for event in reported if not isinstance(event, messages.Pulse)]
            if not isinstance(result, messages.Computed):
                (self.tuned if trial.tuning else self.trained if epochs else self.scored).append(result)
            yield from epochs
            yield self.change(result)
            reported.clear()


@contextmanager
def lanes_in_this_process():
    """Reports also get no page and no figures, which take seconds to draw."""
    lanes, threads = Lanes(), torch.get_num_threads()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RayHost, "start", lambda _: None)
        patch.setattr(RayHost, "run", lambda _, job: lanes.run(job))
        patch.setattr("analysis.report.documents.render_documents", lambda *_: {})
        try:
            yield lanes
        finally:
            torch.set_num_threads(threads)
