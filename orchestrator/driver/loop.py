"""Read the store, take the next step, and repeat until none is left."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from analysis.errors import InputError, pluralize
from analysis.outages import best_effort, waiting_out_outages
from analysis.stored import runs
from analysis.stored.external_scores import describe_late_scoring
from analysis.stored.status import Status
from orchestrator.console import say, warn
from orchestrator.driver.dispatch import Dispatcher
from orchestrator.driver.gpu_hours import GpuMeter
from orchestrator.driver.next_step import Action, Step, Stored, next_look, next_step
from orchestrator.lanes.client import Executor
from orchestrator.planning.plan import Plan, PlannedTrial
from orchestrator.planning.resolved_plan import resolve_plan
from orchestrator.store.damaged_runs import set_aside_damage
from orchestrator.store.home import Home
from orchestrator.store.late_scoring import LateScorer
from orchestrator.store.lease import store_lease
from orchestrator.store.packed_datasets import names_in
from orchestrator.store.recorder import RunRecorder, open_experiment
from orchestrator.store.reuse import OtherSweeps


@contextmanager
def open_dispatcher(plan: Plan, home: Home, executor: Executor) -> Iterator[Dispatcher]:
    """Yield a dispatcher for the sweep's trials.

    Until the block ends, a lease in the store shows this driver to other homes, and keeps out their drivers. The lease
    is checked before each write, and an outage of the store is waited out.
    """
    experiment = open_experiment(home, plan.sweep.name)
    with (
        store_lease(home, experiment.experiment_id, plan.sweep.name) as check_lease,
        waiting_out_outages(say, check_lease),
    ):
        set_aside_damage(home.client(), experiment)
        gpu_meter = GpuMeter(home.client(), experiment.experiment_id, plan.sweep.resources.max_gpu_hours)
        try:
            yield Dispatcher(home, executor, gpu_meter)
        finally:
            best_effort(gpu_meter.save)


def finish_sweep(base_plan: Plan, dispatcher: Dispatcher, command: str) -> tuple[Plan, int]:
    """Do all that the sweep lacks. Return the final plan, and the number of its trials that this call trained.

    `command` is stored with the sweep, to tell the user how to run it again.
    """
    home, others = dispatcher.home, OtherSweeps(dispatcher.home.client(), base_plan)
    step: Step | None = None
    tuning_recorder: RunRecorder | None = None
    while True:
        if step is None or step.is_tuning or base_plan.settling:  # No other results can change the plan.
            plan, to_tune, _ = resolve_plan(base_plan, home.client(), names_in(home))
        recorder = RunRecorder(home, plan)
        scorer = LateScorer(home, plan, recorder.experiment)
        scorer.tidy_up(late := scorer.find_trials(skip=dispatcher.tried))
        missing_shards = dispatcher.features.missing_shards
        stored = Stored(plan, recorder.unfinished(), to_tune, late, others.find_reusable, missing_shards)
        if not (dispatcher.tried or dispatcher.tried_copies):
            say(describe_counts(plan.sweep.name, len(plan.trials), len(stored.to_train), plan.settling is not None))
        if (step := next_step(stored, dispatcher.tried, dispatcher.tried_copies)) is None:
            break
        # Adopting a plan can delete weights, so that waits until no finished trial needs its own for an external set.
        store_plan, adopt_plan = partial(recorder.store_plan, command), partial(recorder.adopt_plan, command)
        if step.is_tuning:
            recorder = tuning_recorder = RunRecorder(home, plan, runs.TUNING_TAG, to_tune)
        match step.action:
            case Action.EXTRACT:
                dispatcher.extract(step, plan, store_plan)
            case Action.SCORE:
                n_kept = sum(each.run_with_weights is not None for each in step.late)
                say(describe_late_scoring(n_kept, len(step.late) - n_kept))
                dispatcher.score(step, scorer, store_plan)
            case Action.COPY:
                adopt_plan()
                dispatcher.copy(step, recorder)
            case Action.TRAIN:
                dispatcher.train(step, recorder, adopt_plan, _describe_purpose(step, stored))

    recorder.adopt_plan(command)
    if plan.sweep.tune:
        (tuning_recorder or RunRecorder(home, plan, runs.TUNING_TAG, to_tune)).tidy_up()
    if stored.to_train and (look := next_look(stored)) < plan.n_splits:
        warn(
            f"with `settle`, ordsweep checks after {pluralize(look, 'split')} whether it can stop. That check needs "
            "all earlier trials, and some failed, so later splits were not started. Fix the cause and run it again."
        )
    return plan, len(dispatcher.trained & {planned.id for planned in plan.trials})


def _describe_purpose(step: Step, stored: Stored) -> str:
    """Say what a round of training is for, if the sweep has several."""
    if step.is_tuning:
        return f"This round of tuning has {pluralize(len(step.trials), 'run')}"
    if stored.plan.settling:
        most = pluralize(stored.plan.n_splits, "split")
        return f"This round brings the sweep to {next_look(stored):,} of at most {most}"
    return ""


def retrain(base_plan: Plan, trial_id: str, dispatcher: Dispatcher) -> tuple[Status, int]:
    """Train one finished trial again, in a run of its own. Return its status, and 1 if it was trained by this call."""
    plan = resolve_plan(base_plan, dispatcher.home.client(), names_in(dispatcher.home)).plan
    if not (wanted := [trial for trial in plan.trials if trial.id == trial_id and not trial.awaits]):
        raise InputError(f"this sweep has no trial {trial_id}. Have its settings or its data changed?")
    recorder = RunRecorder(dispatcher.home, plan, runs.RETRAINED_TAG, wanted)
    recorder.store_trunks()
    train_only(recorder.unfinished(), recorder, dispatcher)
    return recorder.status(), len(dispatcher.trained)


def train_only(trials: list[PlannedTrial], recorder: RunRecorder, dispatcher: Dispatcher) -> None:
    """Train these trials and compute the features that they need, but do nothing else for the sweep."""
    stored = Stored(recorder.plan, trials, [], [], lambda _: {}, dispatcher.features.missing_shards)
    while step := next_step(stored, dispatcher.tried, ()):
        if step.action is Action.EXTRACT:
            dispatcher.extract(step, stored.plan, recorder.mark_running_as_killed)
        else:
            dispatcher.train(step, recorder, recorder.mark_running_as_killed)


def describe_counts(name: str, n_trials: int, n_missing: int, may_settle: bool = False) -> str:
    total = ("up to " if n_missing and may_settle else "") + pluralize(n_trials, "trial")
    return f"{name}: {total}, {n_trials - n_missing:,} finished, {n_missing:,} to train"
