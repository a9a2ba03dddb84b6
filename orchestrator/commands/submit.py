"""`ordsweep submit`: start a sweep on a cluster."""

from orchestrator.console import warn
from orchestrator.planning.plan import prepare
from orchestrator.store.home import Home, PathLike
from orchestrator.sweep.sweep_file import SweepLike, load_sweep
from orchestrator.targets.aws import DEFAULT_CLUSTER_FILE
from orchestrator.targets.choosing import open_cluster


def submit(
    sweep: SweepLike,
    *,
    cluster: PathLike = DEFAULT_CLUSTER_FILE,
    retrain: str | None = None,
    home: PathLike | None = None,
) -> str:
    """Start a sweep on the cluster, and return the Ray job's id once the head node has accepted it."""
    sweep = load_sweep(sweep)
    with open_cluster(Home(home), cluster) as target, target.home.keeping_files():
        target.require_not_running(sweep.name)
        prepared = prepare(sweep, target.home.datasets)
        warn(*prepared.warnings)
        return target.submit(prepared.plan, retrain)
