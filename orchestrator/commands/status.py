"""`ordsweep status`: show how far a sweep has come."""

from dataclasses import replace

from analysis.stored.runs import PLAN_TAG, StoredSweep, find_experiment
from analysis.stored.status import Status
from orchestrator.store.damaged_runs import without_damage
from orchestrator.store.home import Home, PathLike
from orchestrator.targets.base import Target
from orchestrator.targets.choosing import open_target


def status(name: str, *, cluster: PathLike | None = None, home: PathLike | None = None) -> Status:
    """Count how many of the trials in the sweep's latest plan have finished, failed or are running."""
    with open_target(Home(home), cluster, name) as target:
        target.report_job(name)
        return status_on(target, name)


def status_on(target: Target, name: str) -> Status:
    if (phase := target.phase(name)) is None:
        return without_damage(StoredSweep(target.home.client(), name)).status().without_driver()
    experiment = find_experiment(target.home.client(), name) if target.home.has_store else None
    if experiment is None or PLAN_TAG not in experiment.tags:  # Its first driver has not stored a plan yet.
        return Status(name, 0, 0, 0, 0, {}, phase=phase)
    return replace(StoredSweep(target.home.client(), name).status(), phase=phase)
