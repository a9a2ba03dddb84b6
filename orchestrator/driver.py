"""Plan a sweep, and run it: train what is missing, record it, and write the report."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from analysis import runs
from analysis.errors import counted, some
from analysis.options import ReportOptions
from analysis.report.folder import Report
from orchestrator import reporting
from orchestrator.home import Home
from orchestrator.lanes import messages
from orchestrator.lanes.client import check_before_starting, running_lanes
from orchestrator.own_metrics import score_own_metrics
from orchestrator.plan import Plan, PlannedTrial, make_plan
from orchestrator.progress import SweepProgress, duration, say
from orchestrator.sweep_file import SweepLike, load_sweep
from orchestrator.tracking import Ledger


@dataclass(frozen=True)
class PlanSummary(runs.Status):
    to_download: dict[str, str]  # what to fetch for each public dataset that is not here yet


@dataclass(frozen=True)
class RunSummary:
    status: runs.Status
    trained: int  # by this call
    report: Report | None  # None if no trial has finished


def plan(sweep: SweepLike, *, home: str | os.PathLike[str] | None = None) -> PlanSummary:
    """Check a sweep, pack its datasets, and count how many of its trials are done. Trains nothing."""
    place = Home(home)
    planned = _plan(sweep, place, allow_missing_downloads=True)
    found = {}
    if place.has_store and (experiment := runs.find_experiment(client := place.client(), planned.sweep.name)):
        found = runs.runs_by_trial(client, experiment)
    status = runs.status_of(planned.sweep.name, [each.row for each in planned.trials], found)
    return PlanSummary(**vars(replace(status, planned=planned.n_trials)), to_download=planned.to_download)


def run(sweep: SweepLike, *, address: str | None = None, home: str | os.PathLike[str] | None = None) -> RunSummary:
    """Train the trials that have not finished, on an embedded Ray or the cluster at `address`, and write the report."""
    sweep, place = load_sweep(sweep), Home(home)
    request = messages.Request(**sweep.resources.model_dump())
    check_before_starting(request, address, torch.cuda.device_count())
    planned = _plan(sweep, place)
    with place.lease(sweep.name):
        ledger = Ledger(place, planned)
        missing = ledger.unfinished()
        done = len(planned.trials) - len(missing)
        say(f"{sweep.name}: {counted(len(planned.trials), 'trial')}, {done:,} finished, {len(missing):,} to train")
        if missing:
            _train(missing, _job(planned, missing, request, address), ledger, place.log_file(sweep.name))
        else:
            ledger.adopt_plan()
        stored = runs.StoredSweep(ledger.client, sweep.name)
        score_own_metrics(stored, planned)
        status = stored.status()
        if missing and status.finished:
            say("Writing the report")
        report = reporting.report_sweep(stored, place, ReportOptions()) if status.finished else None
    return RunSummary(status, status.finished - done, report)


def _plan(sweep: SweepLike, home: Home, allow_missing_downloads: bool = False) -> Plan:
    planned = make_plan(load_sweep(sweep), home.datasets, allow_missing_downloads)
    for name, source in planned.sources.items():
        for warning in source.warnings():
            say(f"Warning: dataset {name}: {warning}")
    recipes = (each.trial.recipe for each in planned.trials)
    if late := sorted({step for recipe in recipes for step in recipe.lr_steps or () if step >= recipe.max_epochs}):
        say(f"Warning: `max_epochs` ends training before the rate drops after epoch {some(late)}")
    return planned


def _job(planned: Plan, trials: list[PlannedTrial], request: messages.Request, address: str | None) -> messages.Job:
    return messages.Job(
        trials=[each.trial for each in trials],
        dataset_folders={dataset.fingerprint: str(dataset.folder) for dataset in planned.datasets.values()},
        keep_weights=planned.sweep.keep_models != "none",
        request=request,
        address=address,
        local_gpus=torch.cuda.device_count(),
        user_home=str(Path.home()),
    )


def _train(trials: list[PlannedTrial], job: messages.Job, ledger: Ledger, log_file: Path) -> None:
    by_id = {planned.id: planned for planned in trials}
    say("Starting Ray" if job.address is None else f"Joining the Ray cluster at {job.address}")
    with running_lanes(job, log_file) as lanes:
        ledger.adopt_plan()  # only now, so that a cluster's refusal leaves the sweep's report as it was
        layout = lanes.layout
        gpus = f" and {layout.gpus:g} GPU" if layout.gpus else ""
        say(f"Training {layout.lanes} at a time, each on {layout.cpus:g} CPU{'s' * (layout.cpus > 1)}{gpus}")
        try:
            with SweepProgress([planned.row for planned in trials], layout.lanes) as progress:
                for event in lanes.events:
                    _record(event, by_id[event.trial_id], ledger, progress)
        finally:
            ledger.abandon_running()


def _record(event: messages.TrialEvent, planned: PlannedTrial, ledger: Ledger, progress: SweepProgress) -> None:
    match event:
        case messages.Started():
            ledger.start(planned)
            progress.started(planned.row)
        case messages.EpochEnded(epoch=epoch):
            ledger.log_epoch(planned, epoch)
            progress.epoch_ended(planned.row, epoch)
        case messages.Finished(outcome=outcome):
            ledger.finish(planned, outcome)
            summary = f"{counted(len(outcome.epochs), 'epoch')} in {duration(outcome.seconds)}"
            if outcome.diverged_at is not None:
                summary += f", diverged in epoch {outcome.diverged_at}"
            progress.ended(planned.row, summary, outcome.seconds)
        case messages.Failed(error=error, traceback=traceback):
            ledger.fail(planned, error, traceback)
            progress.ended(planned.row, f"FAILED with {error}", None)
