"""The part of `ordsweep run` that a cluster's head node also does: train a plan's trials, report, and register."""

from analysis.studies.model_options import RegisterOptions
from analysis.studies.options import ReportOptions
from orchestrator.commands.kept_report import write_kept_report
from orchestrator.commands.report import report_sweep
from orchestrator.commands.run_summary import RunSummary, remember
from orchestrator.console import begin_phase, warn
from orchestrator.driver import loop
from orchestrator.driver.plugin_metrics import score_plugin_metrics
from orchestrator.lanes.client import Executor
from orchestrator.models.registering import RegisteredModel, register_sweep
from orchestrator.planning.plan import Plan
from orchestrator.store.home import Home
from orchestrator.store.last_reports import state_of
from orchestrator.store.namesakes import require_same_study
from orchestrator.store.packed_datasets import open_sweep


def run_plan(
    base_plan: Plan, home: Home, executor: Executor, command: str, retrain: str | None, check_name: bool = False
) -> RunSummary:
    """Run a plan whose datasets are already packed. `command` is stored, to tell the user how to start it again.

    A submitted job does not `check_name`, because that takes the sweep's file, and `submit` has done it.
    """
    if check_name:
        require_same_study(home, base_plan)
    begin_phase("Looking for finished trials")
    with loop.open_dispatcher(base_plan, home, executor) as dispatcher:
        if retrain is not None:
            return RunSummary(*loop.retrain(base_plan, retrain, dispatcher), report=None, models=[])
        planned, trained = loop.finish_sweep(base_plan, dispatcher, command)
        executor.close()
        if planned.sweep.plugin_metrics:
            score_plugin_metrics(open_sweep(home, planned.sweep.name), planned)
        before = state_of(home, planned.sweep.name)
        summary = _report_and_register(planned, home, trained)
    remember(summary, base_plan, home, command, before)
    return summary


def _report_and_register(planned: Plan, home: Home, trained: int) -> RunSummary:
    """Write the report, and register models if the sweep asks for them."""
    stored = open_sweep(home, planned.sweep.name)
    if not (status := stored.status()).finished:
        return RunSummary(status, trained, None, [])
    begin_phase("Writing the report")
    report = report_sweep(stored, home, ReportOptions())
    models: list[RegisteredModel] = []
    if planned.sweep.register_:
        problems = ["some trials have not finished. `ordsweep register` chooses among those that have."]
        if status.finished == status.planned:
            begin_phase("Registering the best models")
            options = RegisterOptions(ensemble=planned.sweep.register_ == "ensemble")
            models, problems = register_sweep(stored, options, home, write_kept_report)
        warn(*(f"no model was registered: {problem}" for problem in problems))
    return RunSummary(status, trained, report, models)
