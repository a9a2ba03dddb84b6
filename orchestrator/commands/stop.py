"""`ordsweep stop`: interrupt a running sweep."""

from orchestrator.store.home import Home, PathLike
from orchestrator.targets.choosing import open_target


def stop(name: str, *, cluster: PathLike | None = None, home: PathLike | None = None) -> bool:
    """Interrupt a sweep, here or on its cluster, and return whether it was running. Starting it again resumes it."""
    with open_target(Home(home), cluster, name) as target:
        return target.stop(name)
