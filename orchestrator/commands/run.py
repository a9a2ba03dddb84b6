"""`ordsweep run`: train what is missing, write the report, and register models if the sweep asks for them."""

import shlex
from dataclasses import dataclass

import torch

from analysis.report.folder import Report
from analysis.results import runs
from analysis.results.options import ReportOptions
from orchestrator.commands import reporting
from orchestrator.console import say
from orchestrator.driver import driver
from orchestrator.driver.dispatch import requests_of
from orchestrator.driver.own_metrics import score_own_metrics
from orchestrator.lanes.client import check_before_starting
from orchestrator.planning.plan import Plan, prepare_aloud
from orchestrator.registry.choosing import Wanted
from orchestrator.registry.registering import RegisteredModel, register_sweep
from orchestrator.store.home import Home, PathLike
from orchestrator.store.outages import patiently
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
        place.upload_datasets(dataset.fingerprint for dataset in planned.datasets.values())
    place.note_cluster(sweep.name, None)
    command = shlex.join(["ordsweep", "run", sweep.origin, *(["--address", address] if address else [])])
    return run_plan(planned, place, address, command, retrain)


def run_plan(untuned: Plan, home: Home, address: str | None, command: str, retrain: str | None) -> RunSummary:
    """Run a plan whose datasets are already packed. `command` is stored, to tell the user how to start it again."""
    with driver.sole_driver(untuned, home, address) as dispatcher:
        if retrain is not None:
            return RunSummary(*driver.retrain(untuned, retrain, dispatcher), report=None, models=[])
        planned, trained = driver.train_in_rounds(untuned, dispatcher, command)
        return patiently(lambda: _conclude(planned, home, trained), say)


def _conclude(planned: Plan, home: Home, trained: int) -> RunSummary:
    stored = runs.StoredSweep(home.client(), planned.sweep.name)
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
