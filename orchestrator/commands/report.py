"""`ordsweep report`. It imports neither torch nor Ray, and imports MLflow only to report on a sweep."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from analysis.errors import InputError
from analysis.report.folder import Report, write_report
from analysis.results.options import ReportOptions
from analysis.results.results_file import read_results
from analysis.results.settling import with_replay
from orchestrator.store.home import Home, PathLike
from orchestrator.targets.choosing import open_target

if TYPE_CHECKING:
    from analysis.results.runs import StoredSweep

TABLE_SUFFIXES = {".csv", ".tsv", ".txt", ".xlsx", ".xls", ".parquet", ".zip"}


def report(
    name_or_table: PathLike,
    *,
    out: PathLike | None = None,
    cluster: PathLike | None = None,
    home: PathLike | None = None,
    **options: Any,
) -> Report:
    """Write the report of a sweep's finished trials, or of a results file. `options` are those of the command."""
    name, path, place = os.fspath(name_or_table), Path(name_or_table).expanduser(), Home(home)
    chosen, folder = ReportOptions(**options), Path(out).expanduser() if out else None
    if path.suffix.lower() in (".yaml", ".yml"):
        raise InputError(f"{name} is a sweep file. Give the `name` that it holds.")
    if path.is_file() or path.suffix.lower() in TABLE_SUFFIXES:
        return write_report(
            with_replay(read_results(path, chosen), chosen),
            folder or place.report_folder(path.stem.strip(".") or "table"),
            path,
        )

    from analysis.results.runs import StoredSweep

    with open_target(place, cluster, name) as target:
        return report_sweep(StoredSweep(target.home.client(), name), place, chosen, folder)


def report_sweep(stored: "StoredSweep", home: Home, options: ReportOptions, folder: Path | None = None) -> Report:
    from analysis.results.sweep_results import sweep_results
    from orchestrator.store.report_run import log_report

    name = stored.plan.name if options.rule is None else f"{stored.plan.name}@{options.rule}"
    written = write_report(with_replay(sweep_results(stored, options), options), folder or home.report_folder(name))
    if options == ReportOptions():  # the UI shows the sweep's own report, not somebody's variation of it
        log_report(stored.client, stored.experiment, written)
    return written
