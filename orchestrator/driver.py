"""Plan a sweep, and run it: train what is missing, record it, and write the report."""

import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial

import torch
from mlflow import MlflowClient

from analysis import runs
from analysis.errors import InputError, counted
from analysis.options import ReportOptions
from analysis.report.folder import Report
from orchestrator import reporting
from orchestrator.dispatch import Dispatcher, requests_of
from orchestrator.estimates import Estimate, estimate
from orchestrator.home import Home, PathLike
from orchestrator.lanes.client import check_before_starting, local_layout
from orchestrator.lease import home_lease, store_lease
from orchestrator.outages import patiently
from orchestrator.own_metrics import score_own_metrics
from orchestrator.plan import Plan, PlannedTrial, Prepared, prepare
from orchestrator.progress import say
from orchestrator.registry.choosing import Wanted
from orchestrator.registry.registering import RegisteredModel, register_sweep
from orchestrator.standing import standing
from orchestrator.storage import S3Storage
from orchestrator.sweep import Sweep
from orchestrator.sweep_file import SweepLike, load_sweep
from orchestrator.tracking import Ledger


@dataclass(frozen=True)
class PlanSummary(runs.Status):
    to_download: dict[str, str]  # what to fetch for each public dataset that is not here yet
    to_tune: int  # runs in the current round of every search
    estimate: Estimate  # of the trials that are left, tuning apart, on the datasets that are here


@dataclass(frozen=True)
class RunSummary:
    status: runs.Status
    trained: int  # by this call
    report: Report | None  # None if no trial has finished
    models: list[RegisteredModel]  # with `register: true`


def plan(sweep: SweepLike, *, home: PathLike | None = None) -> PlanSummary:
    """Check a sweep, pack its datasets, and count how many of its trials are done. Trains nothing."""
    place = Home(home)
    untuned, _, n_trials, to_download = prepare_aloud(load_sweep(sweep), place, allow_missing_downloads=True)
    client = place.client() if place.has_store else None
    (planned, to_tune), found = standing(untuned, client), {}
    if client and (experiment := runs.find_experiment(client, planned.sweep.name)):
        found = runs.runs_by_trial(client, experiment)
    status = runs.status_of(planned.sweep.name, planned.rows, found)
    layout, requests = None, list(requests_of(planned.sweep).values())
    with suppress(InputError):  # a sweep for a cluster may ask for more than this machine has
        layout = local_layout(requests, planned.sweep.resources.max_concurrent, torch.cuda.device_count())
    return PlanSummary(
        **vars(replace(status, planned=n_trials) if to_download else status),
        to_download=to_download,
        to_tune=len(to_tune),
        estimate=estimate(planned, found, layout, place.datasets),
    )


def run(
    sweep: SweepLike, *, address: str | None = None, retrain: str | None = None, home: PathLike | None = None
) -> RunSummary:
    """Train the trials that have not finished, on an embedded Ray or the cluster at `address`, and write the report."""
    sweep, place = load_sweep(sweep), Home(home)
    requests = list(requests_of(sweep).values())
    check_before_starting(requests, sweep.resources.max_concurrent, address, torch.cuda.device_count())
    planned = prepare_aloud(sweep, place).plan
    if address is not None:
        upload_datasets(planned, place)
    place.note_cluster(sweep.name, None)
    command = shlex.join(["ordsweep", "run", sweep.origin, *(["--address", address] if address else [])])
    return run_plan(planned, place, address, command, retrain)


def prepare_aloud(sweep: Sweep, home: Home, allow_missing_downloads: bool = False) -> Prepared:
    prepared = prepare(sweep, home.datasets, allow_missing_downloads)
    for warning in prepared.warnings:
        say(f"Warning: {warning}")
    return prepared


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
        attempted: set[str] = set()  # what fails waits for the next run
        while True:  # once for an ordinary sweep; else for each round of tuning, and each look of settling
            planned, to_tune = patiently(partial(standing, untuned, client), say)
            ledger = _ledger(home, planned)
            missing = ledger.unfinished()
            if not attempted:
                done = len(planned.trials) - len(missing)
                total = f"{'up to ' * bool(missing and planned.settling)}{counted(len(planned.trials), 'trial')}"
                say(f"{planned.sweep.name}: {total}, {done:,} finished, {len(missing):,} to train")
            ready = [each for each in missing if not each.waits_for_tuning]
            look = _next_look(planned, [*to_tune, *missing])
            tuning, training = (
                [each for each in trials if each.row.split < look and each.id not in attempted]
                for trials in (to_tune, ready)
            )
            adopt = partial(ledger.adopt_plan, command)
            if tuning:
                say(f"Tuning: {counted(len(tuning), 'run')} in this round")
                dispatcher.train(tuning, _ledger(home, planned, runs.TUNING_TAG, tuning), adopt)
            elif training:
                dispatcher.train(training, ledger, adopt)
            else:
                break
            attempted |= {each.id for each in tuning or training}
        patiently(adopt, say)
        if planned.sweep.tune:
            patiently(_ledger(home, planned, runs.TUNING_TAG, to_tune).tidy_up, say)
        if missing and look < planned.n_splits:
            say(f"Warning: the look after {look} splits needs what has failed, so later splits were not begun")
        trained = len(attempted & {each.id for each in planned.trials} - {each.id for each in missing})
        return patiently(partial(_conclude, planned, client, home, trained), say)


def _next_look(planned: Plan, unfinished: list[PlannedTrial]) -> int:
    """Nothing beyond it is begun, since the sweep may stop there. A failed trial holds it back."""
    first = min((each.row.split for each in unfinished), default=0)
    return next(look for look in (planned.settling.looks if planned.settling else [planned.n_splits]) if look > first)


def _retrain(planned: Plan, trial_id: str, dispatcher: Dispatcher) -> RunSummary:
    if not (wanted := [each for each in planned.trials if each.id == trial_id and not each.waits_for_tuning]):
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
