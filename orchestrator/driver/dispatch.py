"""Send trials to Ray, and record and show what comes back."""

import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from analysis.errors import RunError, pluralize
from analysis.results import runs
from orchestrator.console import Stage, begin_phase, format_duration, warn
from orchestrator.driver.features import compute_features
from orchestrator.driver.gpu_hours import GpuMeter
from orchestrator.driver.progress import SweepProgress
from orchestrator.driver.requests import resource_requests, training_request
from orchestrator.lanes import messages
from orchestrator.lanes.client import RayHost
from orchestrator.planning.plan import Plan, PlannedTrial
from orchestrator.store.external_outputs import describe_failure
from orchestrator.store.features import FeatureStore, wanted_features
from orchestrator.store.home import Home
from orchestrator.store.late_scoring import LateScorer, LateTrial
from orchestrator.store.outages import best_effort, retry_store_call
from orchestrator.store.recorder import RunRecorder
from orchestrator.sweep.schema import Sweep
from trainables.outcome import ExternalOutputs, ScoringFailure

Record = Callable[[messages.TrialEvent, PlannedTrial], None]  # It writes one event of a trial to the store.


@dataclass(frozen=True)
class Dispatcher:
    """Trains lists of a sweep's trials on Ray. Ray is started or joined once, for the first list."""

    sweep: Sweep
    home: Home
    host: RayHost
    check_lease: Callable[[], None]  # It raises an error if another driver has taken over the sweep.
    gpu_meter: GpuMeter

    def train(self, trials: list[PlannedTrial], recorder: RunRecorder, on_accepted: Callable[[], None]) -> None:
        """Train the trials, recording each event in MLflow and showing it as progress.

        `on_accepted` is called once Ray is running and the trials are known to fit. The caller stores the new plan only
        then, so that the sweep's report stays as it was if a cluster refuses the trials.
        """
        job = self._build_job(
            self._tasks(trials),
            recorder.checkpoint_folder_name,
            {
                planned.id: messages.ExternalWork(sets)
                for planned in trials
                if (sets := recorder.external_sets(planned))
            },
            keep_weights=recorder.keep_models != "none",
            is_tuning=recorder.id_tag == runs.TUNING_TAG,
        )
        record = partial(_record, recorder=recorder)
        self._run(job, recorder.plan, trials, messages.TRAINING, record, on_accepted, recorder.mark_running_as_killed)

    def score_late(self, trials: list[LateTrial], scorer: LateScorer, on_accepted: Callable[[], None]) -> int:
        """Have finished trials score the external sets that they lack. Return how many were trained again for that."""
        by_id, retrained = {late.planned.id: late for late in trials}, set()

        def record(event: messages.TrialEvent, planned: PlannedTrial) -> None:
            late = by_id[planned.id]
            match event:
                case messages.Scored(external=results):
                    scorer.record(late, results)
                case messages.Finished(outcome=outcome):
                    scorer.record(late, outcome.external, outcome.validation)
                    retrained.add(planned.id)
                case messages.Failed(error=error, traceback=traceback):
                    scorer.record(late, dict.fromkeys(late.fingerprints, ScoringFailure(error, traceback)))

        for late in trials:
            retry_store_call(partial(self._write, scorer.copy_weights, late))
        planned_trials = [late.planned for late in trials]
        work = {late.planned.id: messages.ExternalWork(late.fingerprints, scorer.weights_key(late)) for late in trials}
        job = self._build_job(self._tasks(planned_trials), scorer.checkpoint_folder_name, work)
        self._run(job, scorer.plan, planned_trials, messages.SCORING, record, on_accepted)
        return len(retrained)

    def _run(
        self,
        job: messages.Job,
        plan: Plan,
        trials: list[PlannedTrial],
        activity: str,
        record: Record,
        on_accepted: Callable[[], None],
        on_interrupted: Callable[[], None] = lambda: None,
    ) -> None:
        by_id = {planned.id: planned for planned in trials}
        for failure in self._compute_features(job, plan, trials, on_accepted):
            for event in (messages.Started(failure.trial_id), failure):
                retry_store_call(partial(self._write, record, event, by_id[failure.trial_id]))
            del by_id[failure.trial_id]
        if not (trials := list(by_id.values())):
            return
        layout, events = self._start(replace(job, tasks=self._tasks(trials)), activity, on_accepted)
        try:
            with SweepProgress(trials, min(len(trials), max(layout.capacity.values()))) as progress:
                for message in events:
                    if isinstance(message, messages.Notice):
                        progress.show_notice(message.text)
                    elif isinstance(message, messages.TrialEvent):
                        planned = by_id[message.trial_id]
                        _show(self._record_or_fail(record, message, planned), planned, progress)
        except BaseException:
            best_effort(partial(self._write, on_interrupted))
            raise

    def _record_or_fail(self, record: Record, event: messages.TrialEvent, planned: PlannedTrial) -> messages.TrialEvent:
        """Record the event and return it. A result that cannot be scored becomes the failure of its own trial."""
        try:
            retry_store_call(partial(self._write, record, event, planned))
        except (RunError, OSError):
            raise  # The store or the disk is at fault, and would fail every trial.
        except Exception as error:
            if not isinstance(event, messages.Finished | messages.Scored):
                raise
            event = messages.Failed(planned.id, f"its results could not be scored: {error}", traceback.format_exc())
            retry_store_call(partial(self._write, record, event, planned))
        return event

    def _compute_features(
        self, job: messages.Job, plan: Plan, trials: list[PlannedTrial], on_accepted: Callable[[], None]
    ) -> list[messages.Failed]:
        """Store the features that the trials need. Return a failure for each trial whose features could not be made."""
        requests, needs = resource_requests(self.sweep), []
        for planned in trials:
            external, weights_key = job.lane_config.external.get(planned.id, messages.ExternalWork())
            wanted = wanted_features(planned.trial, plan.datasets[planned.row.dataset], external, weights_key is None)
            needs += [(planned, each) for each in wanted]

        def run_tasks(tasks: list[messages.Task]) -> Iterator[messages.Event]:
            return self._start(self._build_job(tasks, "", {}), messages.COMPUTING, on_accepted)[1]

        requested = [(each, requests[planned.row.architecture]) for planned, each in needs]
        failures = compute_features(requested, FeatureStore(self.home), run_tasks)
        # A trial can be trained without the features of an external set. Only its score on that set then fails.
        failed = {
            planned.id: failures[each.features.key]
            for planned, each in needs
            if each.features.key in failures and each.features.fingerprint == planned.trial.fingerprint
        }
        return [
            messages.Failed(trial_id, f"its features could not be computed: {cause.error}", cause.traceback)
            for trial_id, cause in failed.items()
        ]

    def _start(
        self, job: messages.Job, activity: str, on_accepted: Callable[[], None]
    ) -> tuple[messages.Layout, Iterator[messages.Event]]:
        """Give the job to Ray, and say how it will be run."""
        if any(task.request.gpus != 0 for task in job.tasks):
            self.gpu_meter.require_time_left()  # This comes first, so that no node is started in vain.
        layout, events = self.host.run(job)
        retry_store_call(on_accepted)
        for (cpus, gpus), capacity in layout.capacity.items():
            hardware = f"{cpus:g} {'CPUs' if cpus > 1 else 'CPU'}" + (f" and {gpus:g} GPU" if gpus else "")
            on_a_cluster = "" if self.host.location.is_embedded else ", as the cluster's nodes become available"
            phase = f"{activity} {min(capacity, len(job.tasks))} at a time, each on {hardware}{on_a_cluster}"
            begin_phase(phase, Stage.AT_WORK)
        gpus_by_trial = {task.trial.id: layout.resources[task.request].gpus for task in job.tasks}
        return layout, _showing_the_autoscaler(self.gpu_meter.watch(events, gpus_by_trial), phase)

    def _tasks(self, trials: list[PlannedTrial]) -> list[messages.Task]:
        requests = resource_requests(self.sweep)
        return [messages.Task(planned.trial, training_request(planned, requests)) for planned in trials]

    def _write(self, write_to_store: Callable[..., None], *arguments: object) -> None:
        """Call a function that writes to the store, after checking that this is still the sweep's only driver."""
        self.check_lease()
        write_to_store(*arguments)

    def _build_job(
        self,
        tasks: list[messages.Task],
        checkpoint_folder: str,
        external: dict[str, messages.ExternalWork],
        keep_weights: bool = False,
        is_tuning: bool = False,
    ) -> messages.Job:
        resources = self.sweep.resources
        return messages.Job(
            tasks=tasks,
            lane_config=messages.LaneConfig(
                checkpoint_folder=checkpoint_folder,
                storage=self.home.storage,
                packed_datasets=self.home.datasets,
                keep_weights=keep_weights,
                checkpoint_seconds=resources.checkpoint_seconds,
                compile_trunk=resources.compile,
                external=external,
            ),
            is_tuning=is_tuning,
            max_concurrent=resources.max_concurrent,
            max_attempts=resources.attempts,
            stall_seconds=resources.stall_seconds,
            worker_wait_seconds=resources.worker_wait_seconds,
        )


def _showing_the_autoscaler(events: Iterator[messages.Event], phase: str) -> Iterator[messages.Event]:
    """Pass the events on, apart from news of the autoscaler, which is added to the phase that `status` shows."""
    for event in events:
        if isinstance(event, messages.WaitingForNodes):
            begin_phase(f"{phase}. {event.text}" if event.text else phase)
        else:
            yield event


def _record(event: messages.TrialEvent, planned: PlannedTrial, recorder: RunRecorder) -> None:
    match event:
        case messages.Started():
            recorder.start(planned)
        case messages.EpochsEnded(epochs=epochs):
            recorder.log_epochs(planned, epochs)
        case messages.Requeued():
            recorder.suspend(planned)
        case messages.Finished(outcome=outcome, weights_key=weights_key):
            recorder.finish(planned, outcome, weights_key)
        case messages.Failed(error=error, traceback=traceback):
            recorder.fail(planned, error, traceback)


def _show(event: messages.TrialEvent, planned: PlannedTrial, progress: SweepProgress) -> None:
    match event:
        case messages.Started():
            progress.started(planned)
        case messages.EpochsEnded(epochs=epochs):
            progress.epoch_ended(planned, epochs[-1])
        case messages.Stalled(text=text):
            warn(f"{planned.title} {text}")
        case messages.Requeued(reason=reason):
            progress.requeued(planned, reason)
        case messages.Finished(outcome=outcome):
            summary = f"{pluralize(len(outcome.epochs), 'epoch')} in {format_duration(outcome.seconds)}"
            if outcome.diverged_at is not None:
                summary += f", diverged in epoch {outcome.diverged_at}"
            progress.ended(planned, summary, outcome.seconds)
            _show_external_failures(outcome.external, planned)
        case messages.Scored(external=results, seconds=seconds):
            progress.ended(planned, f"its kept weights were applied in {format_duration(seconds)}", seconds)
            _show_external_failures(results, planned)
        case messages.Failed(error=error):
            progress.ended(planned, f"FAILED with {error}", None)


def _show_external_failures(results: ExternalOutputs, planned: PlannedTrial) -> None:
    errors = filter(None, map(describe_failure, results.values()))
    warn(*(f"{planned.title} could not score an external set: {error}" for error in errors))
