"""Send trials to Ray, and record and show what comes back."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from analysis.errors import counted
from analysis.results import runs
from orchestrator.console import TRAINING, duration, say
from orchestrator.driver.progress import SweepProgress
from orchestrator.lanes import messages
from orchestrator.lanes.client import running_lanes
from orchestrator.planning.plan import PlannedTrial
from orchestrator.store.home import Home
from orchestrator.store.outages import briefly, patiently
from orchestrator.store.tracking import Ledger
from orchestrator.sweep.sweep import Sweep


def requests_of(sweep: Sweep) -> dict[str, messages.Request]:
    return {entry.name: messages.Request(*sweep.resources_of(entry.name)) for entry in sweep.architectures}


@dataclass(frozen=True)
class Dispatcher:
    sweep: Sweep
    home: Home
    address: str | None
    check_lease: Callable[[], None]

    def train(self, trials: list[PlannedTrial], ledger: Ledger, once_accepted: Callable[[], None]) -> None:
        """`once_accepted` waits for Ray, so that a cluster's refusal leaves the sweep's report as it was."""
        by_id = {planned.id: planned for planned in trials}
        say("Starting Ray" if self.address is None else f"Joining the Ray cluster at {self.address}")
        with running_lanes(self._job(trials, ledger), self.home.log_file(self.sweep.name)) as lanes:
            patiently(once_accepted, say)
            for (cpus, gpus), room in lanes.layout.room.items():
                each = f"{cpus:g} CPU{'s' * (cpus > 1)}" + (f" and {gpus:g} GPU" if gpus else "")
                as_nodes_come = "" if self.address is None else ", as the cluster finds room"
                say(f"{TRAINING} {min(room, len(trials))} at a time, each on {each}{as_nodes_come}")
            try:
                at_once = min(len(trials), max(lanes.layout.room.values()))
                with SweepProgress(trials, at_once) as progress:
                    for event in lanes.events:
                        if isinstance(event, messages.Notice):
                            progress.notice(event.text)
                        else:
                            patiently(partial(self._write, _record, event, by_id[event.trial_id], ledger), say)
                            _show(event, by_id[event.trial_id], progress)
            except BaseException:
                briefly(partial(self._write, ledger.abandon_running))
                raise

    def _write(self, record: Callable[..., None], *arguments: object) -> None:
        self.check_lease()
        record(*arguments)

    def _job(self, trials: list[PlannedTrial], ledger: Ledger) -> messages.Job:
        resources, requests = self.sweep.resources, requests_of(self.sweep)
        return messages.Job(
            tasks=[messages.Task(each.trial, requests[each.row.architecture]) for each in trials],
            orders=messages.Orders(
                checkpoints=ledger.checkpoints,
                storage=self.home.storage,
                packed_datasets=self.home.datasets,
                keep_weights=ledger.keep_models != "none",
                checkpoint_seconds=resources.checkpoint_seconds,
                compile_trunk=resources.compile,
            ),
            is_tuning=ledger.id_tag == runs.TUNING_TAG,
            max_concurrent=resources.max_concurrent,
            attempts=resources.attempts,
            address=self.address,
            local_gpus=torch.cuda.device_count(),
            user_home=str(Path.home()),
        )


def _record(event: messages.TrialEvent, planned: PlannedTrial, ledger: Ledger) -> None:
    match event:
        case messages.Started():
            ledger.start(planned)
        case messages.EpochEnded(epoch=epoch):
            ledger.log_epoch(planned, epoch)
        case messages.Requeued():
            ledger.suspend(planned)
        case messages.Finished(outcome=outcome):
            ledger.finish(planned, outcome)
        case messages.Failed(error=error, traceback=traceback):
            ledger.fail(planned, error, traceback)


def _show(event: messages.TrialEvent, planned: PlannedTrial, progress: SweepProgress) -> None:
    match event:
        case messages.Started():
            progress.started(planned)
        case messages.EpochEnded(epoch=epoch):
            progress.epoch_ended(planned, epoch)
        case messages.Requeued(reason=reason):
            progress.requeued(planned, reason)
        case messages.Finished(outcome=outcome):
            summary = f"{counted(len(outcome.epochs), 'epoch')} in {duration(outcome.seconds)}"
            if outcome.diverged_at is not None:
                summary += f", diverged in epoch {outcome.diverged_at}"
            progress.ended(planned, summary, outcome.seconds)
        case messages.Failed(error=error):
            progress.ended(planned, f"FAILED with {error}", None)
