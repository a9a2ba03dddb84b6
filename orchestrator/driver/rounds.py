"""Decide which of a sweep's trials to train next, until none is left."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from mlflow.entities import Run

from analysis.errors import InputError, pluralize
from analysis.results import runs
from analysis.results.external_scores import describe_late_scoring
from analysis.results.names import FindNames
from analysis.results.status import Status
from orchestrator.console import Stage, begin_phase, say, warn
from orchestrator.driver.dispatch import Dispatcher
from orchestrator.driver.gpu_hours import GpuMeter
from orchestrator.lanes.client import RayHost
from orchestrator.lanes.messages import REUSING
from orchestrator.planning.plan import Plan, PlannedTrial
from orchestrator.planning.resolved_plan import resolve_plan
from orchestrator.store.damaged_runs import set_aside_damage
from orchestrator.store.home import Home
from orchestrator.store.late_scoring import LateScorer, LateTrial, in_batches
from orchestrator.store.lease import store_lease
from orchestrator.store.outages import best_effort, retry_store_call
from orchestrator.store.packed_datasets import names_in
from orchestrator.store.recorder import RunRecorder
from orchestrator.store.reuse import OtherSweeps, read_outcome
from trainables.data.files.progress_bar import progress_bar


def train_in_rounds(base_plan: Plan, dispatcher: Dispatcher, command: str) -> tuple[Plan, int]:
    """Train every unfinished trial. Return the final plan, and the number of its trials that this call trained.

    Each round sends one list of trials to Ray. An ordinary sweep needs a single round. With `tune`, the tuning runs
    come first, in rounds of their own. With `settle`, a round ends at each look, where the sweep checks whether it can
    stop. `command` is stored with the sweep, to tell the user how to run it again.

    Finished trials that lack an external set score it before anything else happens, because a better new trial would
    delete their weights.
    """
    home = dispatcher.home
    others = OtherSweeps(home.client(), base_plan)
    attempted: set[str] = set()  # A failed trial is not retried until the sweep is run again.
    scored_late: set[str] = set()
    reused: set[str] = set()  # Each is tried once. One that cannot be copied is trained.
    n_retrained = 0
    while True:
        plan, to_tune, _ = retry_store_call(lambda: resolve_plan(base_plan, home.client(), names_in(home)))
        recorder = _open_recorder(home, plan)
        adopt_plan, missing = partial(recorder.adopt_plan, command), recorder.unfinished()
        if not (attempted or reused):
            say(describe_counts(plan.sweep.name, len(plan.trials), len(missing), plan.settling is not None))
        # Tuning can reveal further finished trials, so every round looks for them.
        scorer = LateScorer(home, plan, recorder.experiment)
        late = retry_store_call(partial(scorer.find_trials, attempted | scored_late))
        n_retrained += _score_late(late, scorer, dispatcher, partial(recorder.store_plan, command))
        scored_late |= {trial.planned.id for trial in late}
        look = _next_look(plan, [*to_tune, *missing])
        if ready := _ready_trials(to_tune, look, attempted):
            recorder = _open_recorder(home, plan, runs.TUNING_TAG, ready)
        elif not (ready := _ready_trials(missing, look, attempted)):
            break
        untried = [trial for trial in ready if trial.id not in reused]
        if sources := retry_store_call(partial(others.find_reusable, untried, recorder.id_tag)):
            retry_store_call(adopt_plan)
            _copy_trials([trial for trial in ready if trial.id in sources], sources, recorder, dispatcher)
            reused |= sources.keys()
            continue
        if recorder.id_tag == runs.TUNING_TAG:
            say(f"Tuning: {pluralize(len(ready), 'run')} in this round")
        elif plan.settling:
            say(f"This round brings the sweep to {look:,} of at most {pluralize(plan.n_splits, 'split')}")
        dispatcher.train(ready, recorder, adopt_plan)
        attempted |= {trial.id for trial in ready}

    retry_store_call(adopt_plan)
    if plan.sweep.tune:
        retry_store_call(_open_recorder(home, plan, runs.TUNING_TAG, to_tune).tidy_up)
    if missing and look < plan.n_splits:
        warn(
            f"with `settle`, ordsweep checks after {pluralize(look, 'split')} whether it can stop. That check needs "
            "all earlier trials, and some failed, so later splits were not started. Fix the cause and run it again."
        )
    finished = {trial.id for trial in plan.trials} - {trial.id for trial in missing}
    return plan, len(attempted & finished) + n_retrained


def _copy_trials(
    trials: list[PlannedTrial], sources: dict[str, Run], recorder: RunRecorder, dispatcher: Dispatcher
) -> None:
    find_names = names_in(dispatcher.home)
    noun = "tuning run" if recorder.id_tag == runs.TUNING_TAG else "trial"
    begin_phase(f"{REUSING} {pluralize(len(trials), noun)}", Stage.AT_WORK)
    with progress_bar("Copying their results", len(trials)) as advance:
        for planned in trials:
            dispatcher.check_lease()
            _copy_trial(planned, sources[planned.id], recorder, find_names)
            advance(1)


def _copy_trial(planned: PlannedTrial, source: Run, recorder: RunRecorder, find_names: FindNames) -> None:
    try:
        outcome = read_outcome(recorder.client, source, recorder.plan.datasets[planned.row.dataset], find_names)
    except InputError as error:
        warn(f"{planned.title} is trained again: {error}")
        return
    retry_store_call(partial(recorder.start, planned))
    retry_store_call(partial(recorder.log_epochs, planned, outcome.epochs))
    retry_store_call(partial(recorder.finish, planned, outcome))


def describe_counts(name: str, n_trials: int, n_missing: int, may_settle: bool = False) -> str:
    total = ("up to " if n_missing and may_settle else "") + pluralize(n_trials, "trial")
    return f"{name}: {total}, {n_trials - n_missing:,} finished, {n_missing:,} to train"


def _score_late(
    trials: list[LateTrial], scorer: LateScorer, dispatcher: Dispatcher, store_plan: Callable[[], None]
) -> int:
    """Have finished trials score the external sets that they lack. Return how many were trained again for that."""
    retry_store_call(partial(scorer.tidy_up, trials))
    if trials:
        n_kept = sum(late.run_with_weights is not None for late in trials)
        say(describe_late_scoring(n_kept, len(trials) - n_kept))
    return sum(dispatcher.score_late(batch, scorer, store_plan) for batch in in_batches(trials))


def _ready_trials(trials: list[PlannedTrial], look: int, attempted: set[str]) -> list[PlannedTrial]:
    """Select the trials that come before the next look, do not wait for tuning, and have not been attempted yet."""
    return [trial for trial in trials if trial.row.split < look and not trial.awaits and trial.id not in attempted]


def _next_look(plan: Plan, unfinished: list[PlannedTrial]) -> int:
    """Return the number of splits after which the sweep next checks whether it can stop.

    No later split is started, because the sweep may stop there. A failed trial is unfinished, so it keeps the sweep
    from getting past its look. Without `settle`, the only look is after the last split.
    """
    first_split = min((trial.row.split for trial in unfinished), default=0)
    looks = plan.settling.looks if plan.settling else [plan.n_splits]
    return next(look for look in looks if look > first_split)


def retrain(base_plan: Plan, trial_id: str, dispatcher: Dispatcher) -> tuple[Status, int]:
    """Train one finished trial again, in a run of its own. Return its status, and 1 if it was trained by this call."""
    plan = resolve_plan(base_plan, dispatcher.home.client(), names_in(dispatcher.home)).plan
    if not (wanted := [trial for trial in plan.trials if trial.id == trial_id and not trial.awaits]):
        raise InputError(f"this sweep has no trial {trial_id}. Have its settings or its data changed?")
    recorder = _open_recorder(dispatcher.home, plan, runs.RETRAINED_TAG, wanted)
    retry_store_call(recorder.store_trunks)
    if missing := recorder.unfinished():
        dispatcher.train(missing, recorder, recorder.mark_running_as_killed)
    return recorder.status(), len(missing) - len(recorder.unfinished())


@contextmanager
def open_dispatcher(plan: Plan, home: Home, host: RayHost) -> Iterator[Dispatcher]:
    """Yield a dispatcher for the sweep's trials.

    Until the block ends, a lease in the store shows this driver to other homes, and keeps out their drivers.
    """
    recorder = RunRecorder(home, plan)
    with store_lease(home, recorder.experiment_id, plan.sweep.name) as check_lease:
        retry_store_call(partial(set_aside_damage, recorder.client, recorder.experiment))
        gpu_meter = GpuMeter(recorder.client, recorder.experiment_id, plan.sweep.resources.max_gpu_hours)
        try:
            yield Dispatcher(plan.sweep, home, host, check_lease, gpu_meter)
        finally:
            best_effort(gpu_meter.save)


def _open_recorder(
    home: Home, plan: Plan, id_tag: str = runs.TRIAL_TAG, trials: list[PlannedTrial] | None = None
) -> RunRecorder:
    """Create a recorder and read the runs that the store already has, waiting for the store if it does not answer."""
    recorder = retry_store_call(partial(RunRecorder, home, plan, id_tag, trials))
    retry_store_call(recorder.read_runs)
    return recorder
