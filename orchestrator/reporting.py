"""Look at a stored sweep. Imports neither torch nor Ray."""

import os
from pathlib import Path

from analysis.report import Report, write_report
from analysis.runs import Status, StoredSweep
from orchestrator.home import Home


def status(name: str, *, home: str | os.PathLike[str] | None = None) -> Status:
    """How many of the trials in the sweep's latest plan have finished, failed or are running."""
    return StoredSweep(Home(home).client(), name).status()


def report(
    name: str, *, out: str | os.PathLike[str] | None = None, home: str | os.PathLike[str] | None = None
) -> Report:
    """Write the report of the sweep's finished trials."""
    place = Home(home)
    results = StoredSweep(place.client(), name).results()
    return write_report(results, Path(out) if out else place.report_folder(name))
