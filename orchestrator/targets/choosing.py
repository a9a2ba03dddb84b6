"""Decide whether a command is about this machine or about a cluster. No other module makes that decision."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

from orchestrator.store.home import Home, PathLike
from orchestrator.targets.aws.cluster import AwsCluster
from orchestrator.targets.aws.cluster_file import ClusterFile
from orchestrator.targets.base import Cluster, Target
from orchestrator.targets.local import LocalTarget


def open_target(home: Home, cluster_file: PathLike | None, sweep_name: str = "") -> AbstractContextManager[Target]:
    """Open the cluster that the user named, or else the place where this sweep was last started from this home."""
    cluster_file = cluster_file or home.submitted_sweeps().get(sweep_name)
    return open_cluster(home, cluster_file) if cluster_file else nullcontext(LocalTarget(home))


@contextmanager
def open_cluster(home: Home, cluster_file: PathLike) -> Iterator[Cluster]:
    """Open the cluster that this file describes. Any connection to it is closed when the block ends."""
    with ExitStack() as connections:
        yield AwsCluster(ClusterFile.read(cluster_file), home, connections)
