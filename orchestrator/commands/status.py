"""`ordsweep status`: show how far a sweep has come."""

from analysis.results.runs import Status, StoredSweep
from orchestrator.store.home import Home, PathLike
from orchestrator.targets.choosing import open_target


def status(name: str, *, cluster: PathLike | None = None, home: PathLike | None = None) -> Status:
    """Count how many of the trials in the sweep's latest plan have finished, failed or are running."""
    with open_target(Home(home), cluster, name) as target:
        target.report_job(name)
        return StoredSweep(target.home.client(), name).status()
