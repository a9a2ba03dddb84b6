"""Decide which of a sweep's trials to train next, until none is left."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

from analysis.errors import InputError, pluralize
from analysis.results import runs
from orchestrator.console import say, warn
from orchestrator.driver.dispatch import Dispatcher
from orchestrator.planning.plan import Plan, PlannedTrial
from orchestrator.planning.resolved_plan import resolve_plan
from orchestrator.store.home import Home
from orchestrator.store.lease import home_lease, store_lease
from orchestrator.store.outages import retry_store_call
from orchestrator.store.recorder import RunRecorder


def train_in_rounds(base_plan: Plan, dispatcher: Dispatcher, command: str) -> tuple[Plan, int]:
    """The plan as it stands at the end, and how many of its trials were trained.

    An ordinary sweep is one round. Each round of tuning, and each look of settling, is one more.
    """
    home = dispatcher.home
    home.log_file(base_plan.sweep.name).write_bytes(b"")
    attempted: set[str] = set()  # what fails waits for the next run
    while True:
        planned, to_tune, _ = retry_store_call(lambda: resolve_plan(base_plan, home.client()))
        recorder = _open_recorder(home, planned)
        adopt, missing = partial(recorder.adopt_plan, command), recorder.unfinished()
        if not attempted:
            _announce(planned, len(missing))
        look = _next_look(planned, [*to_tune, *missing])
        if due := _due(to_tune, look, attempted):
            say(f"Tuning: {pluralize(len(due), 'run')} in this round")
            dispatcher.train(due, _open_recorder(home, planned, runs.TUNING_TAG, due), adopt)
        elif due := _due(missing, look, attempted):
            dispatcher.train(due, recorder, adopt)
        else:
            break
        attempted |= {each.id for each in due}

    retry_store_call(adopt)
    if planned.sweep.tune:
        retry_store_call(_open_recorder(home, planned, runs.TUNING_TAG, to_tune).tidy_up)
    if missing and look < planned.n_splits:
        warn(f"the look after {look} splits needs what has failed, so later splits were not begun")
    finished = {each.id for each in planned.trials} - {each.id for each in missing}
    return planned, len(attempted & finished)


def _announce(planned: Plan, n_missing: int) -> None:
    total = f"{'up to ' * bool(n_missing and planned.settling)}{pluralize(len(planned.trials), 'trial')}"
    say(f"{planned.sweep.name}: {total}, {len(planned.trials) - n_missing:,} finished, {n_missing:,} to train")


def _due(trials: list[PlannedTrial], look: int, attempted: set[str]) -> list[PlannedTrial]:
    return [each for each in trials if each.row.split < look and not each.awaits and each.id not in attempted]


def _next_look(planned: Plan, unfinished: list[PlannedTrial]) -> int:
    """Nothing beyond it is begun, since the sweep may stop there. A failed trial holds it back."""
    first = min((each.row.split for each in unfinished), default=0)
    return next(look for look in (planned.settling.looks if planned.settling else [planned.n_splits]) if look > first)


def retrain(base_plan: Plan, trial_id: str, dispatcher: Dispatcher) -> tuple[runs.Status, int]:
    """Train one finished trial again, in a run of its own. Return its status, and 1 if it was trained by this call."""
    planned = resolve_plan(base_plan, dispatcher.home.client()).plan
    if not (wanted := [each for each in planned.trials if each.id == trial_id and not each.awaits]):
        raise InputError(f"this sweep has no trial {trial_id}. Have its settings or its data changed?")
    recorder = _open_recorder(dispatcher.home, planned, runs.RETRAINED_TAG, wanted)
    if missing := recorder.unfinished():
        dispatcher.train(missing, recorder, recorder.abandon_running)
    return recorder.status(), len(missing) - len(recorder.unfinished())


@contextmanager
def sole_driver(planned: Plan, home: Home, address: str | None) -> Iterator[Dispatcher]:
    """Hold the leases that keep a second driver off this sweep, and give the means to train its trials."""
    name = planned.sweep.name
    with home_lease(home, name):
        recorder = RunRecorder(home, planned)
        shared = store_lease(recorder.client, recorder.experiment_id, name)
        with nullcontext(lambda: None) if home.owns_store else shared as check_lease:
            yield Dispatcher(planned.sweep, home, address, check_lease)


def _open_recorder(
    home: Home, planned: Plan, id_tag: str = runs.TRIAL_TAG, trials: list[PlannedTrial] | None = None
) -> RunRecorder:
    recorder = retry_store_call(partial(RunRecorder, home, planned, id_tag, trials))
    retry_store_call(recorder.read_runs)
    return recorder
