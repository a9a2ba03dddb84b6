"""Run a sweep: train what is missing, record it, and write the report."""

import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from mlflow import MlflowClient

from analysis.errors import InputError, counted
from analysis.report.folder import Report
from analysis.results import runs
from analysis.results.options import ReportOptions
from orchestrator.commands import reporting
from orchestrator.console import say
from orchestrator.driver.dispatch import Dispatcher, requests_of
from orchestrator.driver.own_metrics import score_own_metrics
from orchestrator.lanes.client import check_before_starting
from orchestrator.planning.plan import Plan, PlannedTrial, prepare_aloud
from orchestrator.planning.standing import standing
from orchestrator.registry.choosing import Wanted
from orchestrator.registry.registering import RegisteredModel, register_sweep
from orchestrator.store.home import Home, PathLike
from orchestrator.store.lease import home_lease, store_lease
from orchestrator.store.outages import patiently
from orchestrator.store.storage import S3Storage
from orchestrator.store.tracking import Ledger
from orchestrator.sweep.sweep_file import SweepLike, load_sweep


@dataclass(frozen=True)
class RunSummary:
    status: runs.Status
    trained: int  # by this call
    report: Report | None  # None if no trial has finished
    models: list[RegisteredModel]  # with `register: true`


def run(
    sweep: SweepLike, *, address: str | None = None, retrain: str | None = None, home: PathLike | None = None
) -> RunSummary:
    """Train the trials that have not finished, on an embedded Ray or the cluster at `address`, and write the report."""
    sweep, place = load_sweep(sweep), Home(home)
    requests = list(requests_of(sweep).values())
    check_before_starting(requests, sweep.resources.max_concurrent, address, torch.cuda.device_count())
    planned = prepare_aloud(sweep, place.datasets).plan
    if address is not None:
        upload_datasets(planned, place)
    place.note_cluster(sweep.name, None)
    command = shlex.join(["ordsweep", "run", sweep.origin, *(["--address", address] if address else [])])
    return run_plan(planned, place, address, command, retrain)


def upload_datasets(planned: Plan, home: Home) -> None:
    if isinstance(home.storage, S3Storage):
        for dataset in planned.datasets.values():
            patiently(partial(home.storage.upload_dataset, home.datasets / dataset.fingerprint), say)


def run_plan(untuned: Plan, home: Home, address: str | None, command: str, retrain: str | None) -> RunSummary:
    with _sole_driver(untuned, home) as (client, check_lease):
        dispatcher = Dispatcher(untuned.sweep, home, address, check_lease)
        if retrain is not None:
            return _retrain(standing(untuned, client).plan, retrain, dispatcher)
        home.log_file(untuned.sweep.name).write_bytes(b"")
        planned, trained = _train_in_rounds(untuned, client, dispatcher, command)
        return patiently(partial(_conclude, planned, client, home, trained), say)


def _train_in_rounds(untuned: Plan, client: MlflowClient, dispatcher: Dispatcher, command: str) -> tuple[Plan, int]:
    """The plan as it stands at the end, and how many of its trials were trained.

    An ordinary sweep is one round. Each round of tuning, and each look of settling, is one more.
    """
    home = dispatcher.home
    attempted: set[str] = set()  # what fails waits for the next run
    while True:
        planned, to_tune, _ = patiently(partial(standing, untuned, client), say)
        ledger = _ledger(home, planned)
        adopt, missing = partial(ledger.adopt_plan, command), ledger.unfinished()
        if not attempted:
            _announce(planned, len(missing))
        look = _next_look(planned, [*to_tune, *missing])
        if due := _due(to_tune, look, attempted):
            say(f"Tuning: {counted(len(due), 'run')} in this round")
            dispatcher.train(due, _ledger(home, planned, runs.TUNING_TAG, due), adopt)
        elif due := _due(missing, look, attempted):
            dispatcher.train(due, ledger, adopt)
        else:
            break
        attempted |= {each.id for each in due}

    patiently(adopt, say)
    if planned.sweep.tune:
        patiently(_ledger(home, planned, runs.TUNING_TAG, to_tune).tidy_up, say)
    if missing and look < planned.n_splits:
        say(f"Warning: the look after {look} splits needs what has failed, so later splits were not begun")
    finished = {each.id for each in planned.trials} - {each.id for each in missing}
    return planned, len(attempted & finished)


def _announce(planned: Plan, n_missing: int) -> None:
    total = f"{'up to ' * bool(n_missing and planned.settling)}{counted(len(planned.trials), 'trial')}"
    say(f"{planned.sweep.name}: {total}, {len(planned.trials) - n_missing:,} finished, {n_missing:,} to train")


def _due(trials: list[PlannedTrial], look: int, attempted: set[str]) -> list[PlannedTrial]:
    return [each for each in trials if each.row.split < look and not each.awaits and each.id not in attempted]


def _next_look(planned: Plan, unfinished: list[PlannedTrial]) -> int:
    """Nothing beyond it is begun, since the sweep may stop there. A failed trial holds it back."""
    first = min((each.row.split for each in unfinished), default=0)
    return next(look for look in (planned.settling.looks if planned.settling else [planned.n_splits]) if look > first)


def _retrain(planned: Plan, trial_id: str, dispatcher: Dispatcher) -> RunSummary:
    if not (wanted := [each for each in planned.trials if each.id == trial_id and not each.awaits]):
        raise InputError(f"this sweep has no trial {trial_id}. Have its settings or its data changed?")
    ledger = _ledger(dispatcher.home, planned, runs.RETRAINED_TAG, wanted)
    if missing := ledger.unfinished():
        dispatcher.train(missing, ledger, ledger.abandon_running)
    return RunSummary(ledger.status(), len(missing) - len(ledger.unfinished()), None, [])


@contextmanager
def _sole_driver(planned: Plan, home: Home) -> Iterator[tuple[MlflowClient, Callable[[], None]]]:
    name = planned.sweep.name
    with home_lease(home, name):
        ledger = Ledger(home, planned)
        shared = store_lease(ledger.client, ledger.experiment_id, name)
        with nullcontext(lambda: None) if home.owns_store else shared as check_lease:
            yield ledger.client, check_lease


def _ledger(
    home: Home, planned: Plan, id_tag: str = runs.TRIAL_TAG, trials: list[PlannedTrial] | None = None
) -> Ledger:
    ledger = patiently(partial(Ledger, home, planned, id_tag, trials), say)
    patiently(ledger.read_runs, say)
    return ledger


def _conclude(planned: Plan, client: MlflowClient, home: Home, trained: int) -> RunSummary:
    stored = runs.StoredSweep(client, planned.sweep.name)
    score_own_metrics(stored, planned)
    if not (status := stored.status()).finished:
        return RunSummary(status, trained, None, [])
    if trained:
        say("Writing the report")
    report = reporting.report_sweep(stored, home, ReportOptions())
    models: list[RegisteredModel] = []
    if planned.sweep.register_:
        problems = ["some trials have not finished. `ordsweep register` chooses among those that have."]
        if status.finished == status.planned:
            models, problems = register_sweep(stored, Wanted())
        for problem in problems:
            say(f"Warning: no model was registered: {problem}")
    return RunSummary(status, trained, report, models)
