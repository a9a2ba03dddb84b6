"""Recognise the layout of a user's results, and return them as a table with one row for each run.

To add a layout, write a function that returns a `RunsTable` in a file of its own, and call it from `read_runs_table`.
"""

from pathlib import Path

from analysis.errors import InputError
from analysis.studies.from_predictions.roles import holds_predictions
from analysis.studies.from_scores import cv_results, ecoc_2022
from analysis.studies.from_scores.layout import RunsTable
from analysis.studies.from_scores.method_files import read_method_files
from analysis.studies.from_scores.metric_names import SETTING_PREFIXES
from analysis.studies.from_scores.tracker_export import from_tracker_export
from analysis.studies.from_scores.wide import read_wide
from analysis.studies.options import ReportOptions
from analysis.tables.columnar import TableFile, is_large
from analysis.tables.spreadsheet import MissingColumns, Table, read_bytes, read_table


def read_runs_table(path: Path, options: ReportOptions) -> RunsTable:
    if path.is_dir():
        return read_method_files(path, options)
    if options.wide:
        return read_wide(path, options)
    required = [options.compare or "method", *(options.factors or []), *filter(None, [options.dataset])]
    table = _read_file(path, required, options)
    if all(map(table.has, ecoc_2022.COLUMNS)) and not all(map(table.has, required)):
        return ecoc_2022.from_published_file(table, options)
    if cv_results.is_cv_results(table):
        return cv_results.from_cv_results(table, options)
    return from_tracker_export(table, options)


def _read_file(path: Path, required: list[str], options: ReportOptions) -> Table:
    """Read the table, but refuse one of predictions, whose labels and probabilities would pass for metrics."""
    has_a_row_for_each_image = InputError(
        f"{path.name} seems to have a row for each image, and not for each run. Add --per-image to report on it."
    )
    if is_large(path) and _holds_predictions(path, options):  # This spares the user a long wait.
        raise has_a_row_for_each_image
    other_headers = [
        ecoc_2022.COLUMNS,
        [cv_results.CANDIDATE_COLUMN, "mean_fit_time"],
        [cv_results.CANDIDATE_COLUMN, "split0_test_score"],
        *([prefix + required[0]] for prefix in SETTING_PREFIXES),
    ]
    try:
        table = read_table(read_bytes(path), path.name, required, *other_headers, sheet=options.sheet)
    except MissingColumns as error:
        if holds_predictions(error.header, options):
            raise has_a_row_for_each_image from None
        raise InputError(
            f"{error}\nName the column whose values are compared with --compare. If each method has a column of its "
            "own, add --wide. If each has a file of its own, give their folder."
        ) from None
    if holds_predictions(table.header, options):
        raise has_a_row_for_each_image
    return table


def _holds_predictions(path: Path, options: ReportOptions) -> bool:
    try:
        return holds_predictions(TableFile(path, ["label"], options.sheet).header, options)
    except InputError:
        return False
