"""`ordsweep ui`: browse the runs in MLflow."""

from orchestrator.console import say
from orchestrator.store.home import Home, PathLike
from orchestrator.targets.choosing import open_target


def ui(port: int, cluster: PathLike | None) -> None:
    """Show this home's runs. Show a cluster's if one is named, or if this home has only ever submitted sweeps."""
    home = Home()
    submitted_to = sorted(set(home.submitted_sweeps().values()))
    if cluster is None and home.has_store:
        for path in submitted_to:
            say(f"These are the local runs. To see the cluster's runs: ordsweep ui --cluster {path}")
    else:
        cluster = cluster or next(iter(submitted_to), None)
    with open_target(home, cluster) as target:
        target.show_ui(port)
