"""`ordsweep submit`: start a sweep on a cluster."""

from orchestrator.console import warn
from orchestrator.driver.requests import resource_requests
from orchestrator.lanes.layout import layout_for_nodes
from orchestrator.planning.plan import prepare
from orchestrator.store.home import Home, PathLike
from orchestrator.store.namesakes import require_same_study
from orchestrator.sweep.sweep_file import SweepLike, load_sweep
from orchestrator.targets.aws import DEFAULT_CLUSTER_FILE
from orchestrator.targets.choosing import open_for_submitting


def submit(
    sweep: SweepLike,
    *,
    cluster: PathLike = DEFAULT_CLUSTER_FILE,
    slurm: str | None = None,
    retrain: str | None = None,
    home: PathLike | None = None,
) -> str:
    """Start a sweep on a cluster, and return its job's id once the cluster has accepted it.

    With `slurm`, which holds options for sbatch, it goes to Slurm. Otherwise it goes to the AWS cluster.
    """
    sweep = load_sweep(sweep)
    with open_for_submitting(Home(home), cluster, slurm) as target, target.home.keeping_files():
        target.home.require_writable()
        target.require_not_running(sweep.name)
        if nodes := target.most_nodes():
            layout_for_nodes(resource_requests(sweep).values(), nodes)
        prepared = prepare(sweep, target.home.datasets)
        warn(*prepared.warnings)
        require_same_study(target.home, prepared.plan)
        return target.submit(prepared.plan, retrain)
