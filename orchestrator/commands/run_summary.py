"""What `ordsweep run` returns."""

from dataclasses import dataclass

from analysis.report.folder import Report
from analysis.stored.status import Status
from orchestrator.models.registering import RegisteredModel


@dataclass(frozen=True)
class RunSummary:
    """What a call of `run` did, and the sweep's status afterwards."""

    status: Status
    trained: int  # the number of trials that this call trained, also if only to score an external set
    report: Report | None  # None if no trial has finished, or if `retrain` was given
    models: list[RegisteredModel]  # empty unless the sweep has `register`


def is_complete(summary: RunSummary) -> bool:
    """Return whether every trial has finished, and has scored every external set."""
    return summary.status.finished >= summary.status.planned and not summary.status.unscored
