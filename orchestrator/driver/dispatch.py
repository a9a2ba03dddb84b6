"""Carry out a step: turn it into jobs, send those to the executor, and record and show what comes back."""

import traceback
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from analysis.errors import InputError, RunError, pluralize
from analysis.outages import best_effort
from orchestrator.console import Stage, begin_phase, warn, with_progress
from orchestrator.driver.gpu_hours import GpuMeter
from orchestrator.driver.next_step import Action, Step, features_of
from orchestrator.driver.progress import RoundProgress
from orchestrator.driver.requests import external_sets, max_group, resource_requests, training_request
from orchestrator.lanes import messages
from orchestrator.lanes.client import Executor
from orchestrator.lanes.jobs import Extract, Job, Predict, Round, Train
from orchestrator.lanes.layout import describe_hardware
from orchestrator.planning.plan import Plan, PlannedTrial
from orchestrator.store.features import FeatureStore
from orchestrator.store.home import Home
from orchestrator.store.late_scoring import LateScorer, LateTrial
from orchestrator.store.packed_datasets import names_in
from orchestrator.store.recorder import RunRecorder
from orchestrator.store.reuse import read_outcome
from trainables.outcome import ScoringFailure

Record = Callable[[messages.JobEvent], None]  # It writes one event of a job to the store.
Work = dict[str, tuple[Job, Record]]  # by job id


class Dispatcher:
    """Carries out the steps of one driver.

    A method that runs jobs calls `on_accepted` once Ray is running and the jobs are known to fit. The caller stores
    the new plan only then, so that the sweep's report stays as it was if a cluster refuses the jobs.
    """

    def __init__(self, home: Home, executor: Executor, gpu_meter: GpuMeter) -> None:
        self.home, self.features, self._executor, self._gpu_meter = home, FeatureStore(home), executor, gpu_meter
        self.tried: set[str] = set()  # job ids
        self.tried_copies: set[str] = set()  # trial ids
        self.trained: set[str] = set()  # the ids of the trials that have finished training, tuning runs included
        self._failed_features: dict[str, messages.Failed] = {}  # by the key of their trunk

    def train(self, step: Step, recorder: RunRecorder, on_accepted: Callable[[], None], purpose: str = "") -> None:
        plan, folder, keeps = recorder.plan, recorder.checkpoint_folder_name, recorder.keep_models != "none"
        requests = resource_requests(plan.sweep)
        work: Work = {}
        for planned in step.trials:
            basics = planned.id, planned.title, training_request(planned, requests), planned.row.split
            job = Train(*basics, planned.trial, external_sets(planned, plan), folder, keeps)
            work[job.id] = job, partial(_record_training, recorder, planned)
        try:
            self._run(step, plan, work, on_accepted, purpose)
        except BaseException:
            best_effort(recorder.mark_running_as_killed)
            raise

    def copy(self, step: Step, recorder: RunRecorder) -> None:
        """Record other sweeps' runs as this sweep's. A trial whose source cannot be read is left to be trained."""
        noun, find_names = "tuning run" if step.is_tuning else "trial", names_in(self.home)
        begin_phase(f"{step.action.value} {pluralize(len(step.trials), noun)}", Stage.AT_WORK)
        for planned, source in with_progress(list(zip(step.trials, step.sources, strict=True)), noun):
            self.tried_copies.add(planned.id)
            try:
                dataset = recorder.plan.datasets[planned.row.dataset]
                outcome = read_outcome(recorder.client, source, dataset, planned.row.architecture, find_names)
            except InputError as error:
                warn(f"{planned.title} is trained again: {error}")
            else:
                recorder.start(planned)
                recorder.finish(planned, outcome)

    def score(self, step: Step, scorer: LateScorer, on_accepted: Callable[[], None]) -> None:
        """Have finished trials score the external sets that they lack. One without weights is trained again."""
        requests = resource_requests(scorer.plan.sweep)
        work: Work = {}
        for late in step.late:
            planned, request = late.planned, training_request(late.planned, requests)
            job: Job
            if key := scorer.copy_weights(late):
                job = Predict(planned.id, planned.title, request._replace(workers=1), 0, key, late.sets)
            else:
                folder = scorer.checkpoint_folder_name
                job = Train(planned.id, planned.title, request, 0, planned.trial, late.sets, folder, False)
            work[job.id] = job, partial(_record_scoring, scorer, late)
        self._run(step, scorer.plan, work, on_accepted)

    def extract(self, step: Step, plan: Plan, on_accepted: Callable[[], None]) -> None:
        def note_failure(key: str, event: messages.JobEvent) -> None:
            if isinstance(event, messages.Failed):
                self._failed_features.setdefault(key, event)

        requests = resource_requests(plan.sweep)
        work: Work = {}
        for planned, shard in zip(step.trials, step.shards, strict=True):
            job = Extract(shard.id, shard.title, requests[planned.row.architecture], 0, shard)
            work[job.id] = job, partial(note_failure, shard.features.trunk_key)
        self._run(step, plan, work, on_accepted)

    def _run(self, step: Step, plan: Plan, work: Work, on_accepted: Callable[[], None], purpose: str = "") -> None:
        """Run the jobs as one round. `work` has each job and its way into the store, in the order of `step.trials`."""
        self.tried |= work.keys()
        trial_of = dict(zip(work, step.trials, strict=True))
        for failure in [] if step.action is Action.EXTRACT else self._finish_features(step, plan):
            record = work.pop(failure.job_id)[1]
            record(messages.Started(failure.job_id))
            record(failure)
        if not (jobs := [_with_grouping(job, trial_of[job.id], plan) for job, _ in work.values()]):
            return
        if any(job.request.gpus != 0 for job in jobs):
            self._gpu_meter.require_time_left()  # This comes first, so that no node is started in vain.
        searches = _searches(jobs, trial_of) if step.action is Action.TRAIN and step.is_tuning else None
        layout, events = self._executor.run(Round(jobs, searches))
        on_accepted()
        phase = self._describe_round(step.action, layout, len(jobs)) + (f". {purpose}" if purpose else "")
        begin_phase(phase, Stage.AT_WORK)
        gpus = {job.id: job.request.workers * layout.resources[job.request].gpus for job in jobs}
        progress = RoundProgress(jobs, trial_of, min(len(jobs), max(layout.capacity.values())))
        progress.show()
        for event in self._gpu_meter.watch(events, gpus):
            if isinstance(event, messages.WaitingForNodes):
                begin_phase(f"{phase}. {event.text}" if event.text else phase, Stage.AT_WORK)
            elif isinstance(event, messages.JobEvent):
                event = _record_or_fail(work[event.job_id][1], event)
            if isinstance(event, messages.Finished):
                self.trained.add(event.job_id)
            progress.show(event)

    def _finish_features(self, step: Step, plan: Plan) -> list[messages.Failed]:
        """Join the shards that the step needs. Return a failure for each trial whose features could not be made."""
        needs = features_of(step, plan)
        unfinished = {wanted for wanted in dict.fromkeys(each for _, each in needs) if not self.features.finish(wanted)}
        # A trial can be trained without the features of an external set. Only its score on that set then fails.
        causes = {
            planned.id: cause
            for planned, wanted in needs
            if wanted in unfinished and wanted.features.fingerprint == planned.trial.fingerprint
            if (cause := self._failed_features.get(wanted.features.trunk_key))
        }
        return [
            messages.Failed(trial_id, f"its features could not be computed: {cause.error}", cause.traceback)
            for trial_id, cause in causes.items()
        ]

    def _describe_round(self, action: Action, layout: messages.Layout, n_jobs: int) -> str:
        """Say how many jobs are run at a time on each kind of lane."""
        kinds = []
        for (cpus, gpus, workers), capacity in layout.capacity.items():
            hardware = (f"{workers} workers with " if workers > 1 else "") + describe_hardware(cpus, gpus)
            kinds.append(f"up to {min(capacity, n_jobs)} at a time, each on {hardware}")
        arrival = "" if self._executor.settings.location.is_embedded else ", as the cluster's nodes become available"
        return f"{action.value} {', and '.join(kinds)}{arrival}"


def _with_grouping(job: Job, planned: PlannedTrial, plan: Plan) -> Job:
    if isinstance(job, Train) and (key := job.trial.stack_key):
        return replace(job, group_key=key, max_group=max_group(planned, plan))
    return job


def _searches(jobs: list[Job], trial_of: dict[str, PlannedTrial]) -> list[list[str]]:
    by_search = defaultdict(list)
    for job in jobs:
        row = trial_of[job.id].row
        by_search[row.cell, row.split].append(job.id)
    return list(by_search.values())


def _record_or_fail(record: Record, event: messages.JobEvent) -> messages.JobEvent:
    """Record the event and return it. A result that cannot be scored becomes the failure of its own trial."""
    try:
        record(event)
    except (RunError, OSError):
        raise  # The store or the disk is at fault, and would fail every trial.
    except Exception as error:
        if not isinstance(event, messages.Succeeded):
            raise
        event = messages.Failed(event.job_id, f"its results could not be scored: {error}", traceback.format_exc())
        record(event)
    return event


def _record_training(recorder: RunRecorder, planned: PlannedTrial, event: messages.JobEvent) -> None:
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


def _record_scoring(scorer: LateScorer, late: LateTrial, event: messages.JobEvent) -> None:
    match event:
        case messages.Scored(external=results):
            scorer.record(late, results)
        case messages.Finished(outcome=outcome):
            scorer.record(late, outcome.external, outcome.validation)
        case messages.Failed(error=error, traceback=traceback):
            scorer.record(late, dict.fromkeys(late.sets, ScoringFailure(error, traceback)))
