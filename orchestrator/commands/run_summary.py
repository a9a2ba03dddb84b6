"""Define what `ordsweep run` returns, and remember it with the report, so that a finished sweep's rerun is quick."""

from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING

from analysis.report.manifest import Report
from analysis.stored.status import Status
from orchestrator.planning.plan import Plan
from orchestrator.store import last_reports
from orchestrator.store.home import Home
from trainables.settings import content_hash

if TYPE_CHECKING:  # It imports MLflow.
    from orchestrator.models.registering import RegisteredModel


@dataclass(frozen=True)
class RunSummary:
    """What a call of `run` did, and the sweep's status afterwards."""

    status: Status
    trained: int  # the number of trials that this call trained, also if only to score an external set
    report: Report | None  # None if no trial has finished, or if `retrain` was given
    models: list["RegisteredModel"]  # empty unless the sweep has `register`


def is_complete(summary: RunSummary) -> bool:
    """Return whether every trial has finished, and has scored every external set."""
    return summary.status.finished >= summary.status.planned and not summary.status.unscored


def remember(summary: RunSummary, plan: Plan, home: Home, command: str, before: last_reports.State | None) -> None:
    """Keep the report, and the whole summary if another run would have nothing to do."""
    if summary.report is None:
        return
    lacks_models = plan.sweep.register_ and len(summary.models) < len(plan.datasets)
    facts = {
        "run": _describe(plan, command) if is_complete(summary) and not lacks_models else None,
        "status": asdict(summary.status),
        "models": [asdict(replace(model, is_new=False, replaced=None)) for model in summary.models],
    }
    last_reports.remember(home, plan.stored(), before, last_reports.Request(), summary.report, **facts)


def recall(plan: Plan, home: Home, command: str) -> RunSummary | None:
    """Return what running the sweep again would return, if nothing has changed since it was remembered."""
    report, facts = last_reports.recall(home, plan.sweep.name, last_reports.Request()) or (None, {})
    if facts.get("run") != _describe(plan, command):
        return None
    models = []
    if facts["models"]:
        from orchestrator.models.registering import RegisteredModel

        models = [RegisteredModel(**model) for model in facts["models"]]
    return RunSummary(Status(**facts["status"]), 0, report, models)


def _describe(plan: Plan, command: str) -> str:
    candidates = [(each.trial.cell_id, each.values) for cell in plan.candidates.values() for each in cell]
    return content_hash(ascii([command, plan.stored().model_dump_json(), candidates]))
