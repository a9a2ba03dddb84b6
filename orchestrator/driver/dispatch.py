"""Send trials to Ray, and record and show what comes back."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from analysis.errors import pluralize
from analysis.results import runs
from orchestrator.console import TRAINING_HAS_STARTED, format_duration, say
from orchestrator.driver.progress import SweepProgress
from orchestrator.lanes import messages
from orchestrator.lanes.client import running_lanes
from orchestrator.planning.plan import PlannedTrial
from orchestrator.store.home import Home
from orchestrator.store.outages import best_effort, retry_store_call
from orchestrator.store.recorder import RunRecorder
from orchestrator.sweep.schema import Sweep


def resource_requests(sweep: Sweep) -> dict[str, messages.ResourceRequest]:
    return {entry.name: messages.ResourceRequest(*sweep.resources_of(entry.name)) for entry in sweep.architectures}


@dataclass(frozen=True)
class Dispatcher:
    sweep: Sweep
    home: Home
    address: str | None
    check_lease: Callable[[], None]

    def train(self, trials: list[PlannedTrial], recorder: RunRecorder, once_accepted: Callable[[], None]) -> None:
        """`once_accepted` waits for Ray, so that a cluster's refusal leaves the sweep's report as it was."""
        by_id = {planned.id: planned for planned in trials}
        say("Starting Ray" if self.address is None else f"Joining the Ray cluster at {self.address}")
        with running_lanes(self._job(trials, recorder), self.home.log_file(self.sweep.name)) as lanes:
            retry_store_call(once_accepted)
            for (cpus, gpus), room in lanes.layout.room.items():
                each = f"{cpus:g} CPU{'s' * (cpus > 1)}" + (f" and {gpus:g} GPU" if gpus else "")
                as_nodes_come = "" if self.address is None else ", as the cluster finds room"
                say(f"{TRAINING_HAS_STARTED} {min(room, len(trials))} at a time, each on {each}{as_nodes_come}")
            try:
                at_once = min(len(trials), max(lanes.layout.room.values()))
                with SweepProgress(trials, at_once) as progress:
                    for event in lanes.events:
                        if isinstance(event, messages.Notice):
                            progress.notice(event.text)
                        else:
                            retry_store_call(partial(self._write, _record, event, by_id[event.trial_id], recorder))
                            _show(event, by_id[event.trial_id], progress)
            except BaseException:
                best_effort(partial(self._write, recorder.abandon_running))
                raise

    def _write(self, record: Callable[..., None], *arguments: object) -> None:
        self.check_lease()
        record(*arguments)

    def _job(self, trials: list[PlannedTrial], recorder: RunRecorder) -> messages.Job:
        resources, requests = self.sweep.resources, resource_requests(self.sweep)
        return messages.Job(
            tasks=[messages.Task(each.trial, requests[each.row.architecture]) for each in trials],
            lane_config=messages.LaneConfig(
                checkpoints=recorder.checkpoints,
                storage=self.home.storage,
                packed_datasets=self.home.datasets,
                keep_weights=recorder.keep_models != "none",
                checkpoint_seconds=resources.checkpoint_seconds,
                compile_trunk=resources.compile,
            ),
            is_tuning=recorder.id_tag == runs.TUNING_TAG,
            max_concurrent=resources.max_concurrent,
            attempts=resources.attempts,
            address=self.address,
            local_gpus=torch.cuda.device_count(),
            user_home=str(Path.home()),
        )


def _record(event: messages.TrialEvent, planned: PlannedTrial, recorder: RunRecorder) -> None:
    match event:
        case messages.Started():
            recorder.start(planned)
        case messages.EpochEnded(epoch=epoch):
            recorder.log_epoch(planned, epoch)
        case messages.Requeued():
            recorder.suspend(planned)
        case messages.Finished(outcome=outcome):
            recorder.finish(planned, outcome)
        case messages.Failed(error=error, traceback=traceback):
            recorder.fail(planned, error, traceback)


def _show(event: messages.TrialEvent, planned: PlannedTrial, progress: SweepProgress) -> None:
    match event:
        case messages.Started():
            progress.started(planned)
        case messages.EpochEnded(epoch=epoch):
            progress.epoch_ended(planned, epoch)
        case messages.Requeued(reason=reason):
            progress.requeued(planned, reason)
        case messages.Finished(outcome=outcome):
            summary = f"{pluralize(len(outcome.epochs), 'epoch')} in {format_duration(outcome.seconds)}"
            if outcome.diverged_at is not None:
                summary += f", diverged in epoch {outcome.diverged_at}"
            progress.ended(planned, summary, outcome.seconds)
        case messages.Failed(error=error):
            progress.ended(planned, f"FAILED with {error}", None)
