"""Decide whether a command is about this machine or about a cluster. No other module makes that decision."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path

from analysis.errors import InputError
from orchestrator.store.home import Home, PathLike
from orchestrator.targets.aws import DEFAULT_CLUSTER_FILE
from orchestrator.targets.aws.cluster import AwsCluster
from orchestrator.targets.aws.cluster_file import ClusterFile
from orchestrator.targets.slurm.cluster import SlurmCluster
from orchestrator.targets.slurm.options import read_options
from orchestrator.targets.target import Cluster, LocalTarget, Target


def open_target(home: Home, cluster_file: PathLike | None, sweep_name: str = "") -> AbstractContextManager[Target]:
    """Open the cluster that the user named, or else the place where this sweep was last started from this home."""
    cluster_file = cluster_file or home.submitted_sweeps().get(sweep_name)
    if cluster_file:
        return open_cluster(home, cluster_file)
    return nullcontext(SlurmCluster(home) if (home.folder / "slurm").is_dir() else LocalTarget(home))


def open_for_submitting(home: Home, cluster_file: PathLike, slurm: str | None) -> AbstractContextManager[Cluster]:
    """Open Slurm if there are options for it, even empty ones, and otherwise the cluster that the file describes."""
    if slurm is None:
        return open_cluster(home, cluster_file)
    if Path(cluster_file) != DEFAULT_CLUSTER_FILE:
        raise InputError("give either --slurm or --cluster, since a sweep is submitted to one of them")
    read_options(slurm)  # Packing the datasets can take long, so bad options are refused first.
    return nullcontext(SlurmCluster(home, slurm))


@contextmanager
def open_cluster(home: Home, cluster_file: PathLike) -> Iterator[Cluster]:
    """Open the cluster that this file describes. Any connection to it is closed when the block ends."""
    with ExitStack() as connections:
        yield AwsCluster(ClusterFile.read(cluster_file), home, connections)
