"""Recognise the layout of a user's results, and return them as a table with one row for each run.

A layout is a function from one table to another, which records in `Assumptions` what it has found out. To add one,
write it in `exports.py` and call it from `read_runs`.
"""

import re
from itertools import takewhile
from pathlib import Path

import pandas as pd

from analysis.errors import InputError, abbreviate_list, explain_os_error
from analysis.studies.from_scores import exports
from analysis.studies.from_scores.metric_columns import (
    SETTING_PREFIXES,
    Assumptions,
    is_named_like_score,
    names_a_metric,
)
from analysis.studies.from_scores.wide import from_wide, has_split_columns, stack_scores
from analysis.studies.options import ReportOptions
from analysis.tables import formats
from analysis.tables.cells import normalize_name
from analysis.tables.columns import find_column, has_column
from analysis.tables.header import MissingColumns
from analysis.tables.read import MAX_ROWS, TableFile, too_many_rows
from analysis.tables.rows import errors_about
from analysis.wording.findings import Finding


def read_runs(path: Path, assumed: Assumptions) -> pd.DataFrame:
    options = assumed.options
    if path.is_dir():
        return _read_method_files(path, assumed)
    if options.wide:
        return from_wide(TableFile(path, sheet=options.sheet).read(keep_summary=True), path.stem, assumed)
    required = [assumed.compare, *(options.factors or []), *filter(None, [options.dataset])]
    other_headers = [
        exports.ECOC_COLUMNS,
        [exports.CANDIDATE_COLUMN, "mean_fit_time"],
        [exports.CANDIDATE_COLUMN, "split0_test_score"],
        *([prefix + assumed.compare] for prefix in SETTING_PREFIXES),
    ]
    try:
        file = TableFile(path, required, *other_headers, sheet=options.sheet)
    except MissingColumns as error:
        _refuse_predictions(error.header, path, options)
        raise InputError(
            f"{error}\nName the column whose values are compared with --compare. If each method has a column of its "
            "own, add --wide. If each has a file of its own, give their folder."
        ) from None
    _refuse_predictions(file.headings, path, options)
    table = file.read()
    if _has_all(table.columns, exports.ECOC_COLUMNS) and not _has_all(table.columns, required):
        return exports.from_ecoc_2022(table, assumed)
    if any(map(exports.SCORE_ON_SPLIT.fullmatch, table.columns)):
        return exports.from_cv_results(table, assumed)
    return exports.from_tracker(table, assumed)


def table_files(folder: Path) -> list[Path]:
    """List the folder's tables, without hidden files, Excel's lock files and descriptions."""
    with explain_os_error(f"cannot list {folder}"):
        files = sorted(path for path in folder.iterdir() if path.suffix.lower() in formats.TABLE_SUFFIXES)
    return [path for path in files if not re.match(r"\.|~\$|(readme|licen[cs]e)\.", path.name, re.IGNORECASE)]


def _has_all(headings: list[str], names: list[str]) -> bool:
    return all(has_column(headings, name) for name in names)


def _refuse_predictions(headings: list[str], path: Path, options: ReportOptions) -> None:
    """Refuse a table of predictions, whose labels and probabilities would pass for metrics."""
    has_answers = any(_has_all(headings, ["label", answer]) for answer in ("prediction", "p_0", "p_1"))
    if has_answers and not (options.metrics and _has_all(headings, options.metrics)):
        raise InputError(
            f"{path.name} seems to have a row for each image, and not for each run. Add --per-image to report on it."
        )


def _read_method_files(folder: Path, assumed: Assumptions) -> pd.DataFrame:
    """Join the tables. Each has either a row for each run, or a row for each dataset and a column for each split."""
    if len(files := table_files(folder)) < 2:
        raise InputError(f"the folder {folder} should hold a table of results for each of at least two methods")
    if sum(path.stat().st_size for path in files) > formats.MAX_BYTES:
        raise formats.too_many_bytes(folder.name, formats.MAX_BYTES)
    assumed.notes.append(Finding("files_joined", files=[path.name for path in files]))
    methods, metric_words = _method_names(files)
    tables = []
    for path, method in zip(files, methods, strict=True):
        file = TableFile(path, sheet=assumed.options.sheet)
        table = file.read(keep_summary=(is_wide := has_split_columns(file.headings)))
        with errors_about(path.name):
            table = stack_scores(table, "split", metric_words, assumed) if is_wide else table
        # If the tables name their methods themselves, the files differ in something else, which an option can name.
        added = "file" if has_column(table, assumed.compare) else assumed.compare
        table.insert(table.shape[1], added, method, allow_duplicates=True)
        tables.append(table.set_axis([f"{number} of {path.name}" for number in table.index]))
        if sum(map(len, tables)) > MAX_ROWS:
            raise too_many_rows(folder.name, MAX_ROWS)
    return _join(tables, folder.resolve().name)


def _method_names(files: list[Path]) -> tuple[list[str], str]:
    """Return each file's name without the words with which all begin or end, and those that may name the metric."""
    # Each name becomes its words and what separates them, in turn. At least one word of each must remain.
    pieces = [re.split(r"([_ -]+|(?<!\d)\.|\.(?!\d))", path.stem) for path in files]
    start = _common_words([each[:-1] for each in pieces])
    end = _common_words([each[: len(start) : -1] for each in pieces])
    own = [each[len(start) : len(each) - len(end)] for each in pieces]
    names = ["".join(each) for each in own]
    if len(set(names)) < len(names):
        raise InputError(
            f"two files have the same name, apart from their endings: {abbreviate_list(p.name for p in files)}"
        )
    if any(all(len(each) > 1 and is_named_like_score(each[word]) for each in own) for word in (0, -1)):
        raise InputError(
            f"the files seem to hold different metrics ({abbreviate_list(names)}). Give each metric its own folder."
        )
    last_words = "".join(end[-2::-1])
    return names, last_words if names_a_metric(last_words) else "".join(start[:-1])


def _common_words(lists: list[list[str]]) -> list[str]:
    """Return the pairs of a word and a separator with which all the lists begin."""
    common = [items[0] for items in takewhile(lambda items: len(set(items)) == 1, zip(*lists, strict=False))]
    return common[: len(common) // 2 * 2]


def _join(tables: list[pd.DataFrame], name: str) -> pd.DataFrame:
    """Stack tables that have the same columns, in any order."""
    headings = list(filter(None, tables[0].columns))
    for table in tables:
        if set(map(normalize_name, filter(None, table.columns))) != set(map(normalize_name, headings)):
            raise InputError(
                f"{table.attrs['name']} has the columns {abbreviate_list(table.columns)}, but {tables[0].attrs['name']}"
                f" has {abbreviate_list(headings)}. Give every table the same columns, or move the other file away."
            )
    joined = pd.concat(
        table[[find_column(table, heading) for heading in headings]].set_axis(headings, axis=1) for table in tables
    )
    separators = {table.attrs["separator"] for table in tables}
    joined.attrs = {"name": name, "separator": separators.pop() if len(separators) == 1 else ""}
    return joined
