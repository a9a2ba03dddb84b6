"""Turn a table with one row for each run into the report's input. Any program may have written it."""

import json
import re
from dataclasses import replace
from pathlib import Path
from shlex import quote

import numpy as np
import pandas as pd

from analysis.errors import InputError, abbreviate_list, pluralize, problem_of, raise_if_problems
from analysis.scoring.details import RunDetails
from analysis.scoring.metrics import METRICS
from analysis.scoring.predictions import is_collapsed
from analysis.studies.from_scores.finding import read_runs_table
from analysis.studies.from_scores.metric_columns import find_lower_is_better, find_metric_columns
from analysis.studies.from_scores.metric_names import PART_WORDS, is_bookkeeping, is_named_like_score
from analysis.studies.levels import DATASET_COLUMNS, SPLIT_COLUMNS, choose_spellings
from analysis.studies.options import ReportOptions, match_names
from analysis.studies.study import Study, describe_metric, require_within_limits
from analysis.tables.cells import BLANKS, is_blank, normalize_name, strip_zero_decimals
from analysis.tables.csv_files import without_text_mark
from analysis.tables.spreadsheet import Table

FLAGS = ["collapsed", "diverged"]
COSTS = ["epochs", "seconds", "parameters", "model_bytes"]
CURVES = ["train_loss", "val_loss"]


def study_of_scores(path: Path, options: ReportOptions) -> Study:
    if options.rule is not None:
        raise InputError(
            "--rule needs a sweep's saved outputs, which a results file does not have. "
            "If the table has a row for each image, add --per-image."
        )
    options.refuse_clinical_options()
    found = read_runs_table(path, options)
    table, options, notes = found.table, found.options, list(found.notes)
    table = _with_joined_split(table, options.split)
    compare, factors, split = _choose_design_columns(table, options)
    design = [*factors, compare, *filter(None, [split])]
    problems: list[str] = []
    runs = pd.DataFrame({column: _read_levels(table, column, problems, notes) for column in design})
    require_within_limits(runs, [*factors, compare])  # This spares the user the wait for all the numbers.
    if split and (parts := [name for name in runs[split].unique() if re.fullmatch(PART_WORDS, name.lower())]):
        raise InputError(
            f"{table.name}: the column {split!r} should say which split a run used, but it holds "
            f"{abbreviate_list(parts)}, which are the parts of a split. Keep only the rows with test results."
        )
    metrics = find_metric_columns(
        replace(found, table=table), runs[[*factors, compare]], [*design, *SPLIT_COLUMNS, *FLAGS, *COSTS], notes
    )
    metrics = replace(options, metrics=None).choose_metrics(metrics, metrics)
    for column in metrics:
        runs[column] = _read_numbers(table, column, problems)
    identity = (
        runs[design] if split else pd.DataFrame({"id": table.column("trial_id")} if table.has("trial_id") else {})
    )
    raise_if_problems(problems or _describe_duplicate_runs(table, identity), table.name)

    details = _read_details(table, notes)
    _add_flags_and_costs(runs, table, details, notes)
    if split is None and options.factors is None:
        _refuse_forgotten_factors(table, runs, factors, compare)
    if split is None and (copies := len(table.rows) - len(set(map(tuple, table.rows)))):
        notes.append(
            f"{copies} of the rows are exact copies of another row. The file has no split column, so they count as "
            "separate runs. Delete them if they were copied by mistake."
        )
    lower_is_better = find_lower_is_better(runs, metrics, options)
    # An unknown metric for which lower is better could have any scale, so it gets no default margin.
    unit_scale = [m for m in metrics if (METRICS[m].on_unit_scale if m in METRICS else m not in lower_is_better)]
    margins = options.margins(runs, metrics, unit_scale)
    return Study(
        name=path.resolve().name if path.is_dir() else path.stem,
        runs=runs,
        compare=compare,
        factors=factors,
        split=split,
        options=options,
        metrics={
            m: replace(describe_metric(m), lower_is_better=m in lower_is_better, margin=margins.get(m)) for m in metrics
        },
        dataset_column=_choose_dataset_column([*factors, compare], options, notes),
        test_share=options.test_share,
        repeats_are_seeds=options.repeats == "seeds",
        notes=notes,
        details=details,
    )


def _with_joined_split(table: Table, split: str | None) -> Table:
    """Add one column that joins several, if --split names several, as in `--split repeat,fold`.

    Repeated cross-validation needs this, because it identifies a split by two columns. The joined cell is empty if any
    of its parts is empty.
    """
    if split is None or "," not in split or table.has(split):
        return table
    joined = zip(*(map(strip_zero_decimals, table.column(name.strip())) for name in split.split(",")), strict=True)
    rows = [[*row, "/".join(cells) if all(cells) else ""] for row, cells in zip(table.rows, joined, strict=True)]
    return replace(table, header=[*table.header, split], rows=rows)


def _choose_dataset_column(factors: list[str], options: ReportOptions, notes: list[str]) -> str | None:
    """Return the factor that names the dataset, or None. The last of `factors` is the one that is compared."""
    if options.dataset:
        return match_names([options.dataset], factors, "factor")[0]
    named = [factor for factor in factors if normalize_name(factor) in DATASET_COLUMNS]
    if not named and (others := [factor for factor in factors[:-1] if normalize_name(factor) != "architecture"]):
        notes.append(
            f"All runs are assumed to be on the same dataset. If {abbreviate_list(others)} says which dataset a run "
            "used, name that column with --dataset."
        )
    return next(iter(named), None)


def _choose_design_columns(table: Table, options: ReportOptions) -> tuple[str, list[str], str | None]:
    """Return the column to compare, the columns of the other factors, and the split column if there is one."""

    def columns(*names: str) -> list[str]:
        return match_names(names, table.header, "column")

    (compare,) = columns(options.compare or "method")
    default_factors = [
        name
        for name in columns(
            *filter(
                table.has, [options.dataset or _guess_dataset_column(table, compare, options), "architecture", "method"]
            )
        )
        if name != compare
    ]
    factors = default_factors if options.factors is None else columns(*options.factors)
    unused = [name for name in columns(*filter(table.has, SPLIT_COLUMNS)) if name not in (compare, *factors)]
    varying = [name for name in unused if len(set(table.column(name))) > 1]
    split = columns(options.split)[0] if options.split else next(iter(varying + unused), None)
    roles = [compare, *factors, *filter(None, [split]), *columns(*options.metrics or [])]
    if twice := [name for name in dict.fromkeys(roles) if roles.count(name) > 1]:
        raise InputError(
            f"the column {twice[0]!r} is given two roles. Use it for only one of --compare, --factors, --split "
            "and --metrics."
        )
    return compare, factors, split


def _guess_dataset_column(table: Table, compare: str, options: ReportOptions) -> str:
    """Return a column that is named like the dataset's, has no other role, and has values that the levels share."""
    taken = set(map(normalize_name, [compare, *(options.split or "").split(","), *(options.metrics or [])]))
    for name in filter(table.has, [] if table.has("dataset") else DATASET_COLUMNS):
        names, pairs = set(table.column(name)), set(zip(table.column(name), table.column(compare), strict=True))
        if name not in taken and 1 < len(names) < len(pairs):
            return name
    return "dataset"


def _read_levels(table: Table, column: str, problems: list[str], notes: list[str]) -> list[str]:
    """Return the cells of a factor or split column, with one spelling for names that differ only in letter case.

    Empty cells are added to `problems`.
    """
    cells = [without_text_mark(cell) for cell in table.column(column)]
    problems += [
        problem_of("empty", f"row {n}: {column!r} is empty")
        for n, cell in zip(table.row_numbers, cells, strict=True)
        if not cell
    ]
    spelling = choose_spellings(cells, column, notes)
    return [spelling[cell] for cell in cells]


def _read_numbers(table: Table, column: str, problems: list[str]) -> list[float]:
    """Return a column's numbers, with NaN for blank cells. Any other cell is also NaN, and is added to `problems`."""
    values = []
    for number, cell in zip(table.row_numbers, table.column(column), strict=True):
        value = table.number(cell)
        if value is None and not is_blank(cell):
            problems.append(
                problem_of(
                    "not a number",
                    f"row {number}: {column!r} is {cell!r}, not a plain number. Correct it, or leave it empty.",
                )
            )
        values.append(np.nan if value is None else value)
    return values


def _describe_duplicate_runs(table: Table, identity: pd.DataFrame) -> list[str]:
    """Return a message for each row that has the same values in `identity` as an earlier row."""
    first_row: dict[tuple, int | str] = {}
    return [
        problem_of(
            "same run",
            f"rows {first_row[key]} and {number} are the same run ({', '.join(key)}). "
            "Delete one of them. If another column tells them apart, add it to --factors, or to --split as in "
            "--split repeat,fold.",
        )
        for number, key in zip(table.row_numbers, identity.itertuples(index=False, name=None), strict=False)
        if first_row.setdefault(key, number) != number
    ]


def _refuse_forgotten_factors(table: Table, runs: pd.DataFrame, factors: list[str], compare: str) -> None:
    """Without a split column, runs that differ in a forgotten factor would count as repeats of one experiment."""
    unused = [name for name in table.header if not (name in runs or is_bookkeeping(name) or is_named_like_score(name))]
    cells = list(runs[[*factors, compare]].itertuples(index=False))

    def divides_cells(column: list[str]) -> bool:
        return len(set(column)) <= len(runs) / 2 and len(set(zip(cells, column, strict=True))) > len(set(cells))

    if varied := [name for name in unused if name != "confusion_matrix" and divides_cells(table.column(name))]:
        raise InputError(
            f"{table.name}: the runs differ in {abbreviate_list(varied)}. If the study varied that on purpose, give "
            f"--factors={quote(','.join([*factors, *varied]))}. If they are repeats of one experiment, give "
            f"--factors={quote(','.join(factors))}."
        )


def _read_details(table: Table, notes: list[str]) -> dict[int, RunDetails]:
    """Return each row's confusion matrix and loss curves, if the file has columns that hold them as JSON lists."""
    arrays_by_column: dict[str, list[np.ndarray]] = {}
    for column, dimensions in {"confusion_matrix": 2, **dict.fromkeys(CURVES, 1)}.items():
        if table.has(column) and table.column(column)[0].startswith("["):
            try:
                arrays = [np.array(json.loads(cell), dtype=float) for cell in table.column(column)]
            except (ValueError, TypeError, RecursionError):
                arrays = []
            if arrays and all(a.ndim == dimensions and a.size and len(set(a.shape)) == 1 for a in arrays):
                arrays_by_column[column] = arrays
            else:
                notes.append(f"The column {column} is left out: not every cell holds a list of the right shape.")
    return {
        row: RunDetails(
            arrays_by_column["confusion_matrix"][row] if "confusion_matrix" in arrays_by_column else None,
            {name: arrays_by_column[name][row] for name in CURVES if name in arrays_by_column},
        )
        for row in range(len(table.rows) if arrays_by_column else 0)
    }


def _read_flags(table: Table, column: str) -> list[bool]:
    meanings = {**dict.fromkeys(["true", "yes", "1"], True), **dict.fromkeys(["false", "no", "0", *BLANKS], False)}
    cells = [strip_zero_decimals(cell).casefold() for cell in table.column(column)]
    unclear = [(number, cell) for number, cell in zip(table.row_numbers, cells, strict=True) if cell not in meanings]
    raise_if_problems(
        [
            problem_of("not a flag", f"row {number}: {column!r} is {cell!r}, not true or false")
            for number, cell in unclear
        ],
        table.name,
    )
    return [meanings[cell] for cell in cells]


def _add_flags_and_costs(runs: pd.DataFrame, table: Table, details: dict[int, RunDetails], notes: list[str]) -> None:
    """Add the file's FLAGS and COSTS columns to `runs`. Derive `collapsed` and `epochs` from `details` if absent."""
    unreadable: list[str] = []
    for column in (name for name in [*FLAGS, *COSTS] if table.has(name) and name not in runs):
        runs[column] = _read_flags(table, column) if column in FLAGS else _read_numbers(table, column, unreadable)
    if unreadable:
        notes.append(
            f"The costs leave out {pluralize(len(unreadable), 'cell')} that could not be read, such as {unreadable[0]}"
        )
    confusions = [run_details.confusion for run_details in details.values() if run_details.confusion is not None]
    if confusions and "collapsed" not in runs:
        runs["collapsed"] = list(map(is_collapsed, confusions))
    if details and "val_loss" in details[0].curves and "epochs" not in runs:
        runs["epochs"] = [len(run_details.curves["val_loss"]) for run_details in details.values()]
