"""`ordsweep report`: write the statistical report of a sweep, a results file or a table of predictions.

This module imports neither torch nor Ray, and imports MLflow only to report on a sweep.
"""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from analysis.errors import InputError
from analysis.report.folder import Report, write_report
from analysis.results.options import ReportOptions
from analysis.results.per_image_table.reading import read_predictions
from analysis.results.results_table.method_files import table_files
from analysis.results.results_table.reading import read_results
from analysis.results.settling import with_replay
from analysis.tabular.readings import TABLE_SUFFIXES
from orchestrator.console import warn
from orchestrator.store.home import Home, PathLike
from orchestrator.sweep.report_settings import read_name_and_report
from orchestrator.targets.choosing import open_target

if TYPE_CHECKING:
    from analysis.results.runs import StoredSweep

Section = Mapping[str, Any]


def report(
    name_or_table: PathLike,
    *,
    out: PathLike | None = None,
    cluster: PathLike | None = None,
    home: PathLike | None = None,
    **options: Any,
) -> Report:
    """Write the report of a sweep, of a file or folder of results, or with `per_image=True` of predictions.

    A sweep is given by its name or its file.
    `options` are the command's options as keywords, such as `metrics=["qwk", "mae"]`.
    """
    name, path, resolved_home = os.fspath(name_or_table), Path(name_or_table).expanduser(), Home(home)
    report_options, folder = ReportOptions(**options), Path(out).expanduser() if out else None
    if path.suffix.lower() in (".yaml", ".yml"):
        name, section = read_name_and_report(path)
        return _report_by_name(name, resolved_home, cluster, report_options, folder, section)
    if not (cluster or report_options.per_image) and _is_folder_of_tables(name, path, resolved_home):
        if folder is not None and folder.resolve() == path.resolve():
            raise InputError(f"the report's tables would pass for methods in {path}. Choose another folder with --out.")
        results = with_replay(read_results(path, report_options), report_options)
        return write_report(results, folder or resolved_home.report_folder(f"{results.name}@folder"), path)
    if path.is_file() or path.suffix.lower() in (*TABLE_SUFFIXES, ".zip"):
        read = read_predictions if report_options.per_image else read_results
        return write_report(
            with_replay(read(path, report_options), report_options),
            folder or resolved_home.report_folder(_folder_name(path.stem.strip(".") or "table", report_options)),
            path,
        )
    if report_options.per_image:
        raise InputError(
            f"--per-image needs a table of predictions, and there is no file {name}. "
            "If that is a sweep's name, leave the option out: a sweep's report always uses its answers for each image."
        )
    return _report_by_name(name, resolved_home, cluster, report_options, folder)


def _report_by_name(
    name: str,
    home: Home,
    cluster: PathLike | None,
    options: ReportOptions,
    folder: Path | None,
    section: Section | None = None,
) -> Report:
    from analysis.results.runs import StoredSweep

    with open_target(home, cluster, name) as target:
        return report_sweep(StoredSweep(target.home.client(), name), home, options, folder, section)


def _is_folder_of_tables(name: str, path: Path, home: Home) -> bool:
    """Return whether the name means a folder of results. If a sweep has the same name, it means the sweep."""
    if not (path.is_dir() and table_files(path)) or name in home.submitted_sweeps():
        return False
    if "/" in name or not home.has_store:
        return True
    from analysis.results.runs import find_experiment

    return find_experiment(home.client(), name) is None


def report_sweep(
    stored: "StoredSweep",
    home: Home,
    options: ReportOptions,
    folder: Path | None = None,
    section: Section | None = None,
) -> Report:
    """Write a stored sweep's report. If no option was changed, also save the report in MLflow.

    `section` replaces the `report:` section with which the sweep was last run.
    """
    from analysis.results.sweep_results import sweep_results
    from orchestrator.store.packed_datasets import groups_in, pixels_in
    from orchestrator.store.report_run import log_report

    section = stored.plan.report_section if section is None else section
    chosen = options.with_defaults(section)
    results = with_replay(sweep_results(stored, chosen, groups_in(home)), chosen)
    if chosen.pictures:
        results = replace(results, find_pixels=pixels_in(home, stored.plan))
    written = write_report(results, folder or home.report_folder(_folder_name(stored.plan.name, options)))
    # MLflow's UI should show the sweep's standard report, and not a variation that somebody tried. A report
    # with --no-pictures does replace it, so that pictures can be taken out of MLflow again.
    is_unchanged = options in (ReportOptions(), ReportOptions(pictures=False))
    if is_unchanged and ReportOptions().with_defaults(section) == ReportOptions().with_defaults(
        stored.plan.report_section
    ):
        if chosen.pictures:
            warn("the report holds pictures of patients, and goes into MLflow. `report --no-pictures` takes them out.")
        log_report(stored.client, stored.experiment, written)
    return written


def _folder_name(name: str, options: ReportOptions) -> str:
    return name if options.rule is None else f"{name}@{options.rule}"
