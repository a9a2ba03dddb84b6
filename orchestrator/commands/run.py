"""`ordsweep run`: train what is missing, write the report, and register models if the sweep asks for them."""

import shlex
from dataclasses import dataclass

import torch

from analysis.report.folder import Report
from analysis.results import runs
from analysis.results.options import ReportOptions
from orchestrator.commands.report import report_sweep
from orchestrator.console import say, warn
from orchestrator.driver import rounds
from orchestrator.driver.dispatch import resource_requests
from orchestrator.driver.plugin_metrics import score_plugin_metrics
from orchestrator.lanes.client import check_before_starting
from orchestrator.planning.plan import Plan, prepare
from orchestrator.registry.choosing import RunFilter
from orchestrator.registry.registering import RegisteredModel, register_sweep
from orchestrator.registry.safeguards import CalibrationRequest
from orchestrator.store.home import Home, PathLike
from orchestrator.store.outages import retry_store_call
from orchestrator.sweep.sweep_file import SweepLike, load_sweep


@dataclass(frozen=True)
class RunSummary:
    """What a call of `run` did, and the sweep's status afterwards."""

    status: runs.Status
    trained: int  # the number of trials that this call trained, also if only to score an external set
    report: Report | None  # None if no trial has finished, or if `retrain` was given
    models: list[RegisteredModel]  # empty unless the sweep has `register: true`


def run(
    sweep: SweepLike, *, address: str | None = None, retrain: str | None = None, home: PathLike | None = None
) -> RunSummary:
    """Train the trials that have not finished, and write the report.

    Ray is started on this machine, unless `address` names a running Ray cluster. With `retrain`, only the finished
    trial with that id is trained again, to recover its weights.
    """
    sweep, resolved_home = load_sweep(sweep), Home(home)
    requests = list(resource_requests(sweep).values())
    check_before_starting(requests, sweep.resources.max_concurrent, address, torch.cuda.device_count())
    planned, warnings, _, _ = prepare(sweep, resolved_home.datasets)
    warn(*warnings)
    if address is not None:
        resolved_home.upload_inputs(planned.input_files)
    resolved_home.remember_cluster(sweep.name, None)
    command = shlex.join(["ordsweep", "run", sweep.origin, *(["--address", address] if address else [])])
    return run_plan(planned, resolved_home, address, command, retrain)


def run_plan(base_plan: Plan, home: Home, address: str | None, command: str, retrain: str | None) -> RunSummary:
    """Run a plan whose datasets are already packed. `command` is stored, to tell the user how to start it again."""
    with rounds.hold_sweep(base_plan, home, address) as dispatcher:
        if retrain is not None:
            return RunSummary(*rounds.retrain(base_plan, retrain, dispatcher), report=None, models=[])
        planned, trained = rounds.train_in_rounds(base_plan, dispatcher, command)
        return retry_store_call(lambda: _report_and_register(planned, home, trained))


def _report_and_register(planned: Plan, home: Home, trained: int) -> RunSummary:
    """Score any plugin metrics, write the report, and register models if the sweep asks for them."""
    stored = runs.StoredSweep(home.client(), planned.sweep.name)
    score_plugin_metrics(stored, planned)
    if not (status := stored.status()).finished:
        return RunSummary(status, trained, None, [])
    if trained:
        say("Writing the report")
    report = report_sweep(stored, home, ReportOptions())
    models: list[RegisteredModel] = []
    if planned.sweep.register_:
        problems = ["some trials have not finished. `ordsweep register` chooses among those that have."]
        if status.finished == status.planned:
            request = CalibrationRequest.of(ReportOptions(), stored.plan)
            models, problems = register_sweep(stored, RunFilter(), None, home, request)
        warn(*(f"no model was registered: {problem}" for problem in problems))
    return RunSummary(status, trained, report, models)
