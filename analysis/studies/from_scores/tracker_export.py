"""Tidy a table of runs that was exported from an experiment tracker, such as MLflow or Weights & Biases.

Any other table passes through unchanged.
"""

import re
from collections import Counter
from dataclasses import replace

from analysis.errors import InputError, abbreviate_list, pluralize
from analysis.studies.from_scores.layout import RunsTable
from analysis.studies.from_scores.metric_names import SETTING_PREFIXES, is_named_like_score, without_prefix
from analysis.studies.levels import DATASET_COLUMNS, SPLIT_COLUMNS
from analysis.studies.options import ReportOptions
from analysis.tables.cells import is_blank, normalize_name
from analysis.tables.spreadsheet import Table

FINISHED = {"finished", "completed", "complete", "success", "succeeded", "done"}
UNFINISHED = {"failed", "killed", "crashed", "running", "scheduled", "pending", "preempted"}
PARENT_COLUMN = re.compile(r"(tags\.)?(mlflow\.)?parent ?run ?id")


def from_tracker_export(table: Table, options: ReportOptions) -> RunsTable:
    settings = [position for position, name in enumerate(table.header) if name.lower().startswith(SETTING_PREFIXES)]
    states = _read_states(table)
    notes: list[str] = []
    keeps_prefixes = _names_any_prefix(table, options)
    table = table if keeps_prefixes else _without_prefixes(table)
    if states or settings:
        reasons = dict.fromkeys(_find_parents(table, options.compare or "method", settings), "parent")
        reasons |= {row: state for row, state in enumerate(states) if state in UNFINISHED}
        table, notes = _leave_out(table, reasons)
    options = _with_prefixed_design(table, options) if keeps_prefixes else options
    return RunsTable(table, options, notes, [table.header[position] for position in settings])


def _names_any_prefix(table: Table, options: ReportOptions) -> bool:
    """Return whether the user asks for columns as they are written. All columns then keep their names."""
    asked = [options.dataset, *(options.split or "").split(","), *(options.factors or []), *(options.metrics or [])]
    asked += [options.compare, *options.lower_is_better, *options.higher_is_better, *options.margin, *options.settle]
    return any(name and name != without_prefix(name) and table.has(name) for name in asked)


def _with_prefixed_design(table: Table, options: ReportOptions) -> ReportOptions:
    """Fill in --dataset and --split from columns such as params.seed, which their usual names would not find."""
    taken = [options.compare or "method", *(options.factors or []), *filter(None, [options.dataset, options.split])]

    def find(usual: list[str]) -> str | None:
        named = (name for name in table.header if normalize_name(without_prefix(name)) in usual and name not in taken)
        return next((name for name in named if name != without_prefix(name) and len(set(table.column(name))) > 1), None)

    dataset = options.dataset or (find(DATASET_COLUMNS) if options.factors is None else None)
    if not options.split and (split := find(SPLIT_COLUMNS)):
        runs = set(zip(*map(table.column, filter(None, [*taken, dataset, split])), strict=True))
        options = replace(options, split=split if len(runs) == len(table.rows) else None)
    return replace(options, dataset=dataset)


def _without_prefixes(table: Table) -> Table:
    """Turn headings such as params.seed into seed, unless two columns would then have the same name."""
    counts = Counter(normalize_name(without_prefix(name)) for name in table.header)
    header = [
        without_prefix(name) if counts[normalize_name(without_prefix(name))] == 1 else name for name in table.header
    ]
    return replace(table, header=header)


def _read_states(table: Table) -> list[str]:
    """Return how each run ended, or nothing if no column holds a tracker's words for that."""
    for position, name in enumerate(table.header):
        if normalize_name(name) in ("status", "state"):
            states = [row[position].casefold() for row in table.rows]
            if FINISHED & set(states) or set(states) <= UNFINISHED:
                return states
    return []


def _find_parents(table: Table, compare: str, settings: list[int]) -> list[int]:
    """Return the rows of the runs that only hold others: those named as parents, and those that are empty."""
    headings = list(map(normalize_name, table.header))
    parent_ids = {row[i] for row in table.rows for i, name in enumerate(headings) if PARENT_COLUMN.fullmatch(name)}
    parent_ids.discard("")
    ids = table.column("run id") if table.has("run id") else [""] * len(table.rows)
    scores = [position for position, name in enumerate(table.header) if is_named_like_score(name)]
    levels = table.column(compare)

    def is_empty(row: list[str], positions: list[int]) -> bool:
        return bool(positions) and all(is_blank(row[position]) for position in positions)

    return [
        index
        for index, row in enumerate(table.rows)
        if ids[index] in parent_ids
        or (levels[index] in ("", "-") and (is_empty(row, scores) or is_empty(row, settings)))
    ]


def _leave_out(table: Table, reasons: dict[int, str]) -> tuple[Table, list[str]]:
    """Remove the rows that are keys of `reasons`, and return a note that accounts for them."""
    if not reasons:
        return table, []
    numbers_by_reason: dict[str, list[int | str]] = {}
    for row, reason in sorted(reasons.items()):
        numbers_by_reason.setdefault(reason, []).append(table.row_numbers[row])
    account = "; ".join(
        f"{pluralize(len(numbers), f'{reason} run')}, in row {abbreviate_list(numbers, 3)}"
        for reason, numbers in numbers_by_reason.items()
    )
    if not (kept := [row for row in range(len(table.rows)) if row not in reasons]):
        raise InputError(f"{table.name} has no finished run with results of its own ({account})")
    note = f"The report leaves out {len(reasons):,} of the file's {len(table.rows):,} rows: {account}."
    if numbers_by_reason.keys() != {"parent"}:
        note += " A method that often fails can look better than it is without its failed runs."
    rows, numbers = [table.rows[row] for row in kept], [table.row_numbers[row] for row in kept]
    return replace(table, rows=rows, row_numbers=numbers), [note]
