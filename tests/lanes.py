"""An executor without Ray, for tests whose subject is not the lanes. The queue, the worker and the jobs are real."""

from contextlib import contextmanager
from functools import partial

import pytest
import torch

from analysis.errors import RunError
from orchestrator.lanes import messages
from orchestrator.lanes.jobs import Extract, Predict
from orchestrator.lanes.queue import JobQueue
from orchestrator.lanes.worker import Worker


class Lanes:
    """What the executors have done. `change` may alter each result before the driver gets it."""

    def __init__(self):
        self.rounds, self.groups, self.trained, self.tuned, self.scored = [], [], [], [], []
        self.change = lambda result: result

    def note(self, job, result):
        if not isinstance(job, Extract):
            (self.scored if isinstance(job, Predict) else self.tuned if job.trial.tuning else self.trained).append(
                result
            )
        return self.change(result)


class InThisProcess:
    """Runs each round on one lane, with one thread, whatever its jobs ask for."""

    def __init__(self, settings, log_file=None, lanes=None):
        self.settings, self.lanes, self.threads = settings, lanes or Lanes(), torch.get_num_threads()

    def start(self):
        pass

    def expect(self, jobs):
        pass

    def run(self, round_):
        self.lanes.rounds.append(round_.jobs)
        queue, resources = JobQueue(self.settings.attempts), messages.LaneResources(1, 0)
        layout = messages.Layout({job.request: resources for job in round_.jobs}, {resources: 1}, 1, None)
        queue.begin(round_.jobs, layout)
        return layout, self.events(queue, resources)

    def events(self, queue, resources):
        (lane,) = queue.poll().unplaced
        queue.place([lane], {"here"})
        worker, ended = (
            Worker(self.settings, resources, partial(queue.report, lane), self.settings.storage, "here"),
            None,
        )
        while not ended:
            jobs = queue.take(lane, "here", 0)
            self.lanes.groups.append(jobs)
            yield from queue.poll().events
            try:
                for result in worker.attempt(jobs):
                    yield from (event for event in queue.poll().events if not isinstance(event, messages.Pulse))
                    queue.report(lane, self.lanes.note(next(job for job in jobs if job.id == result.job_id), result))
            except messages.WorkerFault as fault:
                queue.workers_lost([lane], {lane: fault})
            events, _, _, ended = queue.poll()
            yield from (event for event in events if not isinstance(event, messages.Pulse))
        if ended.error:
            raise RunError(ended.error)

    def close(self):
        torch.set_num_threads(self.threads)


@contextmanager
def lanes_in_this_process():
    """Reports also get no page and no figures, which take seconds to draw."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("orchestrator.commands.run.RayExecutor", partial(InThisProcess, lanes=(lanes := Lanes())))
        patch.setattr("analysis.report.documents.render_documents", lambda *_: {})
        yield lanes
