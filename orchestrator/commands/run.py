"""`ordsweep run`: train what is missing, write the report, and register models if the sweep asks for them."""

import shlex
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import torch

from analysis.results import runs
from analysis.results.options import ReportOptions
from orchestrator.commands import last_run
from orchestrator.commands.last_run import RunSummary
from orchestrator.commands.report import report_sweep
from orchestrator.console import begin_phase, logging_to, say, warn
from orchestrator.driver import rounds
from orchestrator.driver.dispatch import resource_requests
from orchestrator.driver.plugin_metrics import score_plugin_metrics
from orchestrator.lanes.client import RayHost, check_before_starting
from orchestrator.lanes.messages import RayLocation
from orchestrator.planning.plan import Plan, prepare
from orchestrator.registry.choosing import RunFilter
from orchestrator.registry.registering import RegisteredModel, register_sweep
from orchestrator.registry.safeguards import CalibrationRequest
from orchestrator.store.home import Home, PathLike
from orchestrator.store.lease import home_lease
from orchestrator.store.outages import retry_store_call
from orchestrator.sweep.sweep_file import SweepLike, load_sweep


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
    command = shlex.join(["ordsweep", "run", sweep.origin, *(["--address", address] if address else [])])
    with driving(sweep.name, resolved_home, address) as host:
        begin_phase("Reading and checking the datasets")
        planned, warnings, _, _ = prepare(sweep, resolved_home.datasets)
        warn(*warnings)
        if address is not None:
            resolved_home.upload_inputs(planned.input_files)
        resolved_home.remember_cluster(sweep.name, None)
        return run_plan(planned, resolved_home, host, command, retrain)


@contextmanager
def driving(name: str, home: Home, address: str | None) -> Iterator[RayHost]:
    """Make this process the sweep's only driver in this home, and keep its log. Yield a host that is not started yet."""
    location = RayLocation(address, torch.cuda.device_count(), str(Path.home()))
    with (
        home.keeping_files(),
        home_lease(home, name),
        logging_to(home.log_file(name)),
        closing(RayHost(location, home.log_file(name))) as host,
    ):
        yield host


def run_plan(base_plan: Plan, home: Home, host: RayHost, command: str, retrain: str | None) -> RunSummary:
    """Run a plan whose datasets are already packed. `command` is stored, to tell the user how to start it again."""
    if retrain is None and (unchanged := last_run.recall(base_plan, home, command)):
        say(rounds.describe_counts(base_plan.sweep.name, unchanged.status.planned, 0))
        return unchanged
    begin_phase("Looking for finished trials")
    with rounds.open_dispatcher(base_plan, home, host) as dispatcher:
        if retrain is not None:
            return RunSummary(*rounds.retrain(base_plan, retrain, dispatcher), report=None, models=[])
        planned, trained = rounds.train_in_rounds(base_plan, dispatcher, command)
        host.close()
        summary = retry_store_call(lambda: _report_and_register(planned, home, trained))
    last_run.remember(summary, base_plan, home, command)
    return summary


def _report_and_register(planned: Plan, home: Home, trained: int) -> RunSummary:
    """Score any plugin metrics, write the report, and register models if the sweep asks for them."""
    stored = runs.StoredSweep(home.client(), planned.sweep.name)
    score_plugin_metrics(stored, planned)
    if not (status := stored.status()).finished:
        return RunSummary(status, trained, None, [])
    begin_phase("Writing the report")
    report = report_sweep(stored, home, ReportOptions())
    models: list[RegisteredModel] = []
    if planned.sweep.register_:
        problems = ["some trials have not finished. `ordsweep register` chooses among those that have."]
        if status.finished == status.planned:
            begin_phase("Registering the best models")
            request = CalibrationRequest.of(ReportOptions(), stored.plan)
            models, problems = register_sweep(stored, RunFilter(), None, home, request)
        warn(*(f"no model was registered: {problem}" for problem in problems))
    return RunSummary(status, trained, report, models)
