"""Plan a sweep, and run it: train what is missing, record it, and write the report."""

import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from analysis import runs
from analysis.errors import InputError, counted
from analysis.options import ReportOptions
from analysis.report.folder import Report
from orchestrator import reporting
from orchestrator.estimates import Estimate, estimate, request_of
from orchestrator.home import Home, PathLike
from orchestrator.lanes import messages
from orchestrator.lanes.client import check_before_starting, local_layout, running_lanes
from orchestrator.lease import home_lease, store_lease
from orchestrator.outages import briefly, patiently
from orchestrator.own_metrics import score_own_metrics
from orchestrator.plan import Plan, PlannedTrial, Prepared, prepare
from orchestrator.progress import TRAINING, SweepProgress, duration, say
from orchestrator.registry.choosing import Wanted
from orchestrator.registry.registering import RegisteredModel, register_sweep
from orchestrator.storage import S3Storage
from orchestrator.sweep import Sweep
from orchestrator.sweep_file import SweepLike, load_sweep
from orchestrator.tracking import Ledger


@dataclass(frozen=True)
class PlanSummary(runs.Status):
    to_download: dict[str, str]  # what to fetch for each public dataset that is not here yet
    estimate: Estimate  # of the trials that are left, on the datasets that are here


@dataclass(frozen=True)
class RunSummary:
    status: runs.Status
    trained: int  # by this call
    report: Report | None  # None if no trial has finished
    models: list[RegisteredModel]  # with `register: true`


def plan(sweep: SweepLike, *, home: PathLike | None = None) -> PlanSummary:
    """Check a sweep, pack its datasets, and count how many of its trials are done. Trains nothing."""
    place = Home(home)
    planned, _, n_trials, to_download = prepare_aloud(load_sweep(sweep), place, allow_missing_downloads=True)
    found = {}
    if place.has_store and (experiment := runs.find_experiment(client := place.client(), planned.sweep.name)):
        found = runs.runs_by_trial(client, experiment)
    status = runs.status_of(planned.sweep.name, [each.row for each in planned.trials], found)
    layout = None
    with suppress(InputError):  # a sweep for a cluster may ask for more than this machine has
        layout = local_layout(
            _requests(planned.sweep), planned.sweep.resources.max_concurrent, torch.cuda.device_count()
        )
    expected = estimate(planned, found, layout, place.datasets)
    return PlanSummary(**vars(replace(status, planned=n_trials)), to_download=to_download, estimate=expected)


def run(
    sweep: SweepLike, *, address: str | None = None, retrain: str | None = None, home: PathLike | None = None
) -> RunSummary:
    """Train the trials that have not finished, on an embedded Ray or the cluster at `address`, and write the report."""
    sweep, place = load_sweep(sweep), Home(home)
    check_before_starting(_requests(sweep), sweep.resources.max_concurrent, address, torch.cuda.device_count())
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


def run_plan(planned: Plan, home: Home, address: str | None, command: str, retrain: str | None) -> RunSummary:
    name = planned.sweep.name
    with _sole_driver(planned, home, retrain) as (ledger, check_lease):
        missing = ledger.unfinished()
        done = len(ledger.trials) - len(missing)
        say(f"{name}: {counted(len(ledger.trials), 'trial')}, {done:,} finished, {len(missing):,} to train")
        if missing:
            job = _job(planned, missing, home, address, bool(retrain))
            _train(missing, job, ledger, home.log_file(name), check_lease, command)
        else:
            patiently(partial(ledger.adopt_plan, command), say)
        trained = len(missing) - len(ledger.unfinished())
        if retrain:
            return RunSummary(ledger.status(), trained, None, [])
        return patiently(partial(_conclude, planned, ledger, home, trained), say)


@contextmanager
def _sole_driver(planned: Plan, home: Home, retrain: str | None) -> Iterator[tuple[Ledger, Callable[[], None]]]:
    name = planned.sweep.name
    with home_lease(home, name):
        ledger = Ledger(home, planned, retrain)
        shared = store_lease(ledger.client, ledger.experiment_id, name)
        with nullcontext(lambda: None) if home.owns_store else shared as check_lease:
            ledger.read_runs()  # only now, since another driver may have been writing
            yield ledger, check_lease


def _requests(sweep: Sweep) -> list[messages.Request]:
    return [messages.Request(*sweep.resources_of(entry.name)) for entry in sweep.architectures]


def _job(planned: Plan, trials: list[PlannedTrial], home: Home, address: str | None, retrain: bool) -> messages.Job:
    sweep = planned.sweep
    requests = {entry.name: request_of(planned, entry.name) for entry in sweep.architectures}
    return messages.Job(
        tasks=[messages.Task(each.trial, requests[each.row.architecture]) for each in trials],
        orders=messages.Orders(
            sweep=sweep.name,
            storage=home.storage,
            packed_datasets=home.datasets,
            keep_weights=retrain or sweep.keep_models != "none",
            checkpoint_seconds=sweep.resources.checkpoint_seconds,
            compile_trunk=sweep.resources.compile,
        ),
        max_concurrent=sweep.resources.max_concurrent,
        attempts=sweep.resources.attempts,
        address=address,
        local_gpus=torch.cuda.device_count(),
        user_home=str(Path.home()),
    )


def _train(
    trials: list[PlannedTrial],
    job: messages.Job,
    ledger: Ledger,
    log_file: Path,
    check_lease: Callable[[], None],
    command: str,
) -> None:
    by_id = {planned.id: planned for planned in trials}
    say("Starting Ray" if job.address is None else f"Joining the Ray cluster at {job.address}")
    with running_lanes(job, log_file) as lanes:
        # Only now, so that a cluster's refusal leaves the sweep's report as it was.
        patiently(partial(ledger.adopt_plan, command), say)
        for (cpus, gpus), room in lanes.layout.room.items():
            each = f"{cpus:g} CPU{'s' * (cpus > 1)}" + (f" and {gpus:g} GPU" if gpus else "")
            as_nodes_come = "" if job.address is None else ", as the cluster finds room"
            say(f"{TRAINING} {min(room, len(trials))} at a time, each on {each}{as_nodes_come}")

        def write(record: Callable[[], None]) -> None:
            check_lease()
            record()

        try:
            at_once = min(len(trials), max(lanes.layout.room.values()))
            with SweepProgress([planned.row for planned in trials], at_once) as progress:
                for event in lanes.events:
                    if isinstance(event, messages.Notice):
                        progress.notice(event.text)
                    else:
                        patiently(partial(write, partial(_record, event, by_id[event.trial_id], ledger)), say)
                        _show(event, by_id[event.trial_id], progress)
        except BaseException:
            briefly(partial(write, ledger.abandon_running))
            raise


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
            progress.started(planned.row)
        case messages.EpochEnded(epoch=epoch):
            progress.epoch_ended(planned.row, epoch)
        case messages.Requeued(reason=reason):
            progress.requeued(planned.row, reason)
        case messages.Finished(outcome=outcome):
            summary = f"{counted(len(outcome.epochs), 'epoch')} in {duration(outcome.seconds)}"
            if outcome.diverged_at is not None:
                summary += f", diverged in epoch {outcome.diverged_at}"
            progress.ended(planned.row, summary, outcome.seconds)
        case messages.Failed(error=error):
            progress.ended(planned.row, f"FAILED with {error}", None)


def _conclude(planned: Plan, ledger: Ledger, home: Home, trained: int) -> RunSummary:
    ledger.tidy_up()
    stored = runs.StoredSweep(ledger.client, planned.sweep.name)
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
