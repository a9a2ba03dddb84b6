"""`ordsweep status` and `ordsweep sweeps`: show how far one sweep has come, or all of them."""

from dataclasses import dataclass, replace

from analysis.stored.runs import PLAN_TAG, StoredSweep, find_experiment
from analysis.stored.status import Status
from orchestrator.store.damaged_runs import without_damage
from orchestrator.store.home import Home, PathLike
from orchestrator.targets.choosing import open_target
from orchestrator.targets.target import Target
from orchestrator.tidying.sweep_files import DELETED_PREFIX, SweepFiles, all_sweeps


@dataclass(frozen=True)
class SweepSummary:
    """One line of the list of sweeps. A count that is not known is 0."""

    name: str
    state: str
    planned: int = 0
    finished: int = 0
    failed: int = 0
    disk_bytes: int = 0  # of its runs, models, checkpoints and reports, but not of packed datasets, which are shared
    models: tuple[str, ...] = ()  # the names of the registered models that came from it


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


def sweeps(*, cluster: PathLike | None = None, home: PathLike | None = None) -> list[SweepSummary]:
    """List the sweeps by name, with their state and the disk space that they take."""
    with open_target(resolved_home := Home(home), cluster) as target:
        found = [
            SweepFiles(target.home, each)
            for each in all_sweeps(target.home)
            if not each.name.startswith(DELETED_PREFIX)
        ]
        summaries = {files.name: _summarize(files, target) for files in found}
        summaries = {name: SweepSummary(name, "running") for name in target.active_sweeps()} | summaries
    if cluster is None:
        for name, cluster_file in resolved_home.submitted_sweeps().items():
            summaries[name] = replace(summaries.get(name, SweepSummary(name, "")), state=f"submitted to {cluster_file}")
    return [summaries[name] for name in sorted(summaries)]


def _summarize(files: SweepFiles, target: Target) -> SweepSummary:
    if files.is_deleted or (files.plan is None and target.phase(files.name) is None):
        status, state = Status(files.name, 0, 0, 0, 0, {}), "deleted in MLflow" if files.is_deleted else "no plan"
    else:
        status = status_on(target, files.name)
        state = _state_of(status)
    return SweepSummary(
        files.name, state, status.planned, status.finished, status.failed, files.disk_bytes, files.model_names
    )


def _state_of(status: Status) -> str:
    if status.phase:
        return "running"
    if status.interrupted:
        return "interrupted"
    if status.failed:
        return "failed"
    return "finished" if status.finished == status.planned and not status.unscored else "unfinished"
