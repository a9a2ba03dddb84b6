"""Read a folder that has one table of results for each method."""

import re
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from analysis.errors import InputError, abbreviate_list, explain_os_error
from analysis.studies.from_scores.layout import RunsTable
from analysis.studies.from_scores.metric_names import is_named_like_score, names_a_metric
from analysis.studies.from_scores.wide import choose_metric_name, names_a_split, stack_scores
from analysis.studies.options import ReportOptions
from analysis.tables import readings
from analysis.tables.cells import normalize_name
from analysis.tables.spreadsheet import Table, read_any_table, read_bytes, refuse_summary


def table_files(folder: Path) -> list[Path]:
    """List the folder's tables, without hidden files, Excel's lock files and descriptions."""
    with explain_os_error(f"cannot list {folder}"):
        files = sorted(path for path in folder.iterdir() if path.suffix.lower() in readings.TABLE_SUFFIXES)
    return [path for path in files if not re.match(r"\.|~\$|(readme|licen[cs]e)\.", path.name, re.IGNORECASE)]


def read_method_files(folder: Path, options: ReportOptions) -> RunsTable:
    """Join the tables. Each has either a row for each run, or a row for each dataset and a column for each split."""
    if len(files := table_files(folder)) < 2:
        raise InputError(f"the folder {folder} should hold a table of results for each of at least two methods")
    if sum(path.stat().st_size for path in files) > readings.MAX_BYTES:
        raise readings.too_many_bytes(folder.name)
    methods, shared_start, shared_end = _method_names(files)
    metric_words = shared_end if names_a_metric(shared_end) else shared_start
    compare, tables, notes = options.compare or "method", [], []
    for path, method in zip(files, methods, strict=True):
        table = read_any_table(read_bytes(path), path.name, options.sheet)
        if sum(map(names_a_split, table.header)) > 1:
            stacked = stack_scores(table, "split", choose_metric_name(metric_words, options), options)
            table, options = stacked.table, replace(options, metrics=stacked.table.header[-1:])
            notes += stacked.notes
        else:
            refuse_summary(table)
        # If the tables name their methods themselves, the files differ in something else, which an option can name.
        added = "file" if table.has(compare) else compare
        table = replace(table, header=[*table.header, added], rows=[[*row, method] for row in table.rows])
        tables.append(table)
        if sum(len(each.rows) for each in tables) > readings.MAX_ROWS:
            raise readings.too_many_rows(folder.name)
    notes.insert(0, f"The files {abbreviate_list(path.name for path in files)} are read as one table.")
    return RunsTable(_join(tables, folder.name), options, list(dict.fromkeys(notes)))


def _method_names(files: list[Path]) -> tuple[list[str], str, str]:
    """Return each file's name without the words with which all of them begin or end, and those two texts."""
    pieces = [
        re.split(r"([_ -]+|(?<!\d)\.|\.(?!\d))", path.stem) for path in files
    ]  # words and what separates them, in turn
    # At least one word of each name must remain.
    start = _common_start([each[:-1] for each in pieces])
    start = start[: len(start) // 2 * 2]
    end = _common_start([each[: len(start) : -1] for each in pieces])
    end = end[: len(end) // 2 * 2]
    own = [each[len(start) : len(each) - len(end)] for each in pieces]
    names = ["".join(each) for each in own]
    if len(set(names)) < len(names):
        raise InputError(
            f"two files have the same name, apart from their endings: {abbreviate_list(p.name for p in files)}"
        )
    for word in (0, -1):
        if all(len(each) > 1 and is_named_like_score(each[word]) for each in own):
            raise InputError(
                f"the files seem to hold different metrics ({abbreviate_list(names)}). Give each metric its own folder."
            )
    return names, "".join(start[:-1]), "".join(end[-2::-1])


def _common_start(lists: list[list[str]]) -> list[str]:
    return [items[0] for items in takewhile(lambda items: len(set(items)) == 1, zip(*lists, strict=False))]


def _join(tables: list[Table], name: str) -> Table:
    """Stack tables that have the same columns, in any order. Each row is numbered within its own file."""
    header = list(filter(None, tables[0].header))
    for table in tables:
        if set(map(normalize_name, filter(None, table.header))) != set(map(normalize_name, header)):
            raise InputError(
                f"{table.name} has the columns {abbreviate_list(table.header)}, but {tables[0].name} has "
                f"{abbreviate_list(header)}. Give every table the same columns, or move the other file away."
            )
    rows = [list(row) for table in tables for row in zip(*map(table.column, header), strict=True)]
    numbers = [f"{number} of {table.name}" for table in tables for number in table.row_numbers]
    separators = {table.separator for table in tables}
    return Table(name, header, rows, numbers, separators.pop() if len(separators) == 1 else "")
