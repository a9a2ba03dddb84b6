"""Read a results file: one row per run, from any program."""

import json
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from analysis.errors import InputError, abbreviate_list, raise_if_problems
from analysis.results import ecoc_2022
from analysis.results.metric_columns import PART_WORDS, lower_is_better_among, metric_columns
from analysis.results.options import ReportOptions, match_names
from analysis.results.results import Results
from analysis.scoring.details import RunDetails
from analysis.scoring.metrics import METRICS, is_collapsed
from analysis.tabular.csv_files import without_text_mark
from analysis.tabular.spreadsheet import BLANKS, MOST_BYTES, Table, normalize_name, read_table, strip_zero_decimals

DATASET_COLUMNS = ["dataset", "data set", "data", "database", "corpus", "benchmark"]
SPLIT_COLUMNS = ["split", "partition", "fold", "repeat", "seed"]
FLAGS = ["collapsed", "diverged"]
COSTS = ["epochs", "seconds", "parameters", "model_bytes"]
CURVES = ["train_loss", "val_loss"]


def read_results(path: Path, options: ReportOptions) -> Results:
    if options.rule is not None:
        raise InputError("--rule needs a sweep's saved outputs, which a results file does not have")
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    named = [options.compare or "method", *(options.factors or []), *filter(None, [options.dataset])]
    table = read_table(content, path.name, named, ecoc_2022.COLUMNS, sheet=options.sheet)
    notes = []
    if all(map(table.has, ecoc_2022.COLUMNS)) and not all(map(table.has, named)):
        table, notes = ecoc_2022.in_our_terms(table), [ecoc_2022.NOTE]
        if options.test_share is None and options.repeats != "seeds":
            options = replace(options, test_share=ecoc_2022.TEST_SHARE)

    table = _with_joined_split(table, options.split)
    compare, factors, split = _design(table, options)
    design = [*factors, compare, *filter(None, [split])]
    problems: list[str] = []
    runs = pd.DataFrame({column: _levels(table, column, problems, notes) for column in design})
    if split and (parts := [name for name in runs[split].unique() if re.fullmatch(PART_WORDS, name.lower())]):
        raise InputError(
            f"{table.name}: {split!r} holds {abbreviate_list(parts)}, which are parts, not repeats. Keep only the test rows."
        )
    metrics = metric_columns(
        table, options, runs[[*factors, compare]], [*design, *SPLIT_COLUMNS, *FLAGS, *COSTS], notes
    )
    for column in metrics:
        runs[column] = _numbers(table, column, problems)
    identity = (
        runs[design] if split else pd.DataFrame({"id": table.column("trial_id")} if table.has("trial_id") else {})
    )
    raise_if_problems(problems or _repeated_runs(table, identity), table.name)

    details = _details(table, notes)
    _add_descriptions(runs, table, details)
    notes += _pooled_columns(table, runs) if split is None else []
    lower_is_better = lower_is_better_among(runs, metrics, options, notes)
    # An error's scale is never assumed.
    unit_scale = [m for m in metrics if (METRICS[m].on_unit_scale if m in METRICS else m not in lower_is_better)]
    return Results(
        name=path.stem,
        runs=runs,
        compare=compare,
        factors=factors,
        split=split,
        metrics=metrics,
        lower_is_better=lower_is_better,
        margins=options.margins(runs, metrics, unit_scale),
        dataset_column=_dataset_column([*factors, compare], options, notes),
        ss_type=options.ss_type,
        test_share=options.test_share,
        repeats_are_seeds=options.repeats == "seeds",
        notes=notes,
        details=details,
    )


def _with_joined_split(table: Table, split: str | None) -> Table:
    """Repeated cross-validation names a split by two columns, as in `--split repeat,fold`."""
    if split is None or "," not in split or table.has(split):
        return table
    joined = zip(*(map(strip_zero_decimals, table.column(name.strip())) for name in split.split(",")), strict=True)
    rows = [[*row, "/".join(cells) * all(cells)] for row, cells in zip(table.rows, joined, strict=True)]
    return replace(table, header=[*table.header, split], rows=rows)


def _dataset_column(factors: list[str], options: ReportOptions, notes: list[str]) -> str | None:
    if options.dataset:
        return match_names([options.dataset], factors, "factor")[0]
    named = [factor for factor in factors if normalize_name(factor) in DATASET_COLUMNS]
    if not named and (others := [factor for factor in factors[:-1] if normalize_name(factor) != "architecture"]):
        notes.append(
            f"All runs are taken as on one dataset. If {abbreviate_list(others)} tells datasets apart, name it with --dataset."
        )
    return next(iter(named), None)


def _design(table: Table, options: ReportOptions) -> tuple[str, list[str], str | None]:
    def columns(*names: str) -> list[str]:
        return match_names(names, table.header, "column")

    (compare,) = columns(options.compare or "method")
    usual = [
        name
        for name in columns(*filter(table.has, [options.dataset or "dataset", "architecture", "method"]))
        if name != compare
    ]
    factors = usual if options.factors is None else columns(*options.factors)
    unused = [name for name in columns(*filter(table.has, SPLIT_COLUMNS)) if name not in (compare, *factors)]
    varying = [name for name in unused if len(set(table.column(name))) > 1]
    split = columns(options.split)[0] if options.split else next(iter(varying + unused), None)
    roles = [compare, *factors, *filter(None, [split]), *columns(*options.metrics or [])]
    if twice := [name for name in dict.fromkeys(roles) if roles.count(name) > 1]:
        raise InputError(
            f"the column {twice[0]!r} is given two roles among --compare, --factors, --split and --metrics"
        )
    return compare, factors, split


def _levels(table: Table, column: str, problems: list[str], notes: list[str]) -> list[str]:
    cells = [without_text_mark(cell) for cell in table.column(column)]
    problems += [f"row {n}: {column!r} is empty" for n, cell in zip(table.row_numbers, cells, strict=True) if not cell]
    first_spelling: dict[str, str] = {}
    spelling = {
        cell: first_spelling.setdefault(strip_zero_decimals(cell).casefold(), strip_zero_decimals(cell))
        for cell in dict.fromkeys(cells)
    }
    if merged := [f"{cell!r} as {name!r}" for cell, name in spelling.items() if strip_zero_decimals(cell) != name]:
        notes.append(f"In {column}, names that differ only in letter case are one: read {abbreviate_list(merged)}.")
    letters = {
        name: re.sub(r"[\s.,;:_-]", "", normalize_name(name)) for name in first_spelling.values() if name[:1].isalpha()
    }
    times = Counter(letters.values())
    if alike := [repr(name) for name, bare in letters.items() if times[bare] > 1]:
        notes.append(
            f"In {column}, {abbreviate_list(alike)} look alike, but are taken as different. Correct them if they are not."
        )
    return [spelling[cell] for cell in cells]


def _numbers(table: Table, column: str, problems: list[str]) -> list[float]:
    values = []
    for number, cell in zip(table.row_numbers, table.column(column), strict=True):
        value = table.number(cell)
        if value is None and cell.casefold() not in BLANKS:
            problems.append(f"row {number}: {column!r} is {cell!r}, not a plain number. Correct it, or leave it empty.")
        values.append(np.nan if value is None else value)
    return values


def _repeated_runs(table: Table, identity: pd.DataFrame) -> list[str]:
    first_row: dict[tuple, int] = {}
    return [
        f"rows {first_row[key]} and {number} are the same run ({', '.join(key)}). "
        "Delete one, or name the column that tells them apart: in --factors, or as in --split repeat,fold."
        for number, key in zip(table.row_numbers, identity.itertuples(index=False, name=None), strict=False)
        if first_row.setdefault(key, number) != number
    ]


def _pooled_columns(table: Table, runs: pd.DataFrame) -> list[str]:
    """Without a split column, a forgotten factor or a pasted row would pass for further repeats."""
    notes = []
    unused = [name for name in table.header if name and name not in runs]
    if factors := [name for name in unused if 1 < len(set(table.column(name))) <= len(runs) / 2]:
        notes.append(
            f"Runs that differ in {abbreviate_list(factors)} are taken as repeats. If that is a factor, add it to --factors."
        )
    if copies := len(table.rows) - len(set(map(tuple, table.rows))):
        notes.append(f"{copies} of the rows repeat another exactly. With no split column, they count as further runs.")
    return notes


def _details(table: Table, notes: list[str]) -> dict[int, RunDetails]:
    """Confusion matrices and loss curves, where cells hold them as lists."""
    found: dict[str, list[np.ndarray]] = {}
    for column, dimensions in {"confusion_matrix": 2, **dict.fromkeys(CURVES, 1)}.items():
        if table.has(column) and table.column(column)[0].startswith("["):
            try:
                arrays = [np.array(json.loads(cell), dtype=float) for cell in table.column(column)]
            except (ValueError, TypeError, RecursionError):
                arrays = []
            if arrays and all(a.ndim == dimensions and a.size and len(set(a.shape)) == 1 for a in arrays):
                found[column] = arrays
            else:
                notes.append(f"The column {column} is left out: not every cell holds a list of the right shape.")
    return {
        row: RunDetails(
            found["confusion_matrix"][row] if "confusion_matrix" in found else None,
            {name: found[name][row] for name in CURVES if name in found},
        )
        for row in range(len(table.rows) if found else 0)
    }


def _flags(table: Table, column: str) -> list[bool]:
    meanings = {**dict.fromkeys(["true", "yes", "1"], True), **dict.fromkeys(["false", "no", "0", *BLANKS], False)}
    cells = [strip_zero_decimals(cell).casefold() for cell in table.column(column)]
    unclear = [(number, cell) for number, cell in zip(table.row_numbers, cells, strict=True) if cell not in meanings]
    raise_if_problems(
        [f"row {number}: {column!r} is {cell!r}, not true or false" for number, cell in unclear], table.name
    )
    return [meanings[cell] for cell in cells]


def _add_descriptions(runs: pd.DataFrame, table: Table, details: dict[int, RunDetails]) -> None:
    for column in (name for name in [*FLAGS, *COSTS] if table.has(name) and name not in runs):
        runs[column] = _flags(table, column) if column in FLAGS else _numbers(table, column, [])
    confusions = [each.confusion for each in details.values() if each.confusion is not None]
    if confusions and "collapsed" not in runs:
        runs["collapsed"] = list(map(is_collapsed, confusions))
    if details and "val_loss" in details[0].curves and "epochs" not in runs:
        runs["epochs"] = [len(each.curves["val_loss"]) for each in details.values()]
