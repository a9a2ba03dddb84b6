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
    """Return the CPUs and GPUs that the sweep asks for one trial, by the name of the architecture."""
    return {entry.name: messages.ResourceRequest(*sweep.resources_of(entry.name)) for entry in sweep.architectures}


@dataclass(frozen=True)
class Dispatcher:
    """Trains lists of a sweep's trials on Ray. Ray is started or joined anew for each list."""

    sweep: Sweep
    home: Home
    address: str | None  # of the cluster to join, or None to start Ray on this machine
    check_lease: Callable[[], None]  # It raises an error if another driver has taken over the sweep.

    def train(self, trials: list[PlannedTrial], recorder: RunRecorder, on_accepted: Callable[[], None]) -> None:
        """Train the trials, recording each event in MLflow and showing it as progress.

        `on_accepted` is called once Ray is running and the trials are known to fit. The caller stores the new plan only
        then, so that the sweep's report stays as it was if a cluster refuses the trials.
        """
        by_id = {planned.id: planned for planned in trials}
        say("Starting Ray" if self.address is None else f"Joining the Ray cluster at {self.address}")
        with running_lanes(self._build_job(trials, recorder), self.home.log_file(self.sweep.name)) as (layout, events):
            retry_store_call(on_accepted)
            for (cpus, gpus), capacity in layout.capacity.items():
                hardware = f"{cpus:g} {'CPUs' if cpus > 1 else 'CPU'}" + (f" and {gpus:g} GPU" if gpus else "")
                on_a_cluster = "" if self.address is None else ", as the cluster's nodes become available"
                say(f"{TRAINING_HAS_STARTED} {min(capacity, len(trials))} at a time, each on {hardware}{on_a_cluster}")
            try:
                n_lanes = min(len(trials), max(layout.capacity.values()))
                with SweepProgress(trials, n_lanes) as progress:
                    for event in events:
                        if isinstance(event, messages.Notice):
                            progress.show_notice(event.text)
                        else:
                            retry_store_call(partial(self._write, _record, event, by_id[event.trial_id], recorder))
                            _show(event, by_id[event.trial_id], progress)
            except BaseException:
                best_effort(partial(self._write, recorder.mark_running_as_killed))
                raise

    def _write(self, write_to_store: Callable[..., None], *arguments: object) -> None:
        """Call a function that writes to the store, after checking that this is still the sweep's only driver."""
        self.check_lease()
        write_to_store(*arguments)

    def _build_job(self, trials: list[PlannedTrial], recorder: RunRecorder) -> messages.Job:
        resources, requests = self.sweep.resources, resource_requests(self.sweep)
        return messages.Job(
            tasks=[messages.Task(planned.trial, requests[planned.row.architecture]) for planned in trials],
            lane_config=messages.LaneConfig(
                checkpoint_folder=recorder.checkpoint_folder_name,
                storage=self.home.storage,
                packed_datasets=self.home.datasets,
                keep_weights=recorder.keep_models != "none",
                checkpoint_seconds=resources.checkpoint_seconds,
                compile_trunk=resources.compile,
            ),
            is_tuning=recorder.id_tag == runs.TUNING_TAG,
            max_concurrent=resources.max_concurrent,
            max_attempts=resources.attempts,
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
