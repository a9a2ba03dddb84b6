"""`ordsweep sweeps`: list the sweeps in a home or on a cluster."""

from dataclasses import dataclass, replace

from analysis.stored.status import Status
from orchestrator.commands.status import status_on
from orchestrator.store.home import Home, PathLike
from orchestrator.targets.base import Target
from orchestrator.targets.choosing import open_target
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
