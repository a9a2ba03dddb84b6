"""Decide which columns of a results file are metrics, and whether higher or lower values are better for each.

The report's notes say which columns were left out. A direction is never guessed.
"""

import re

import pandas as pd

from analysis.errors import InputError, abbreviate_list
from analysis.scoring.metrics import METRICS
from analysis.studies.from_scores import metric_names
from analysis.studies.from_scores.layout import RunsTable
from analysis.studies.options import ReportOptions, match_names
from analysis.tables.cells import is_blank, normalize_name, parse_number

STARTS_LIKE_NUMBER = re.compile(r"[-+\u2212]?[.,]?\d[\d.,e+\s-]*($|[%±(])", re.IGNORECASE)


def find_metric_columns(runs: RunsTable, factors: pd.DataFrame, not_metrics: list[str], notes: list[str]) -> list[str]:
    """Return the columns that --metrics names, or else the numbers that seem to score a run, the main one first.

    `factors` has one row for each run and one column for each factor. The columns in `not_metrics` are never guessed to
    be metrics.
    """
    table = runs.table
    if runs.options.metrics:
        return match_names(runs.options.metrics, table.header, "column")
    excluded = set(map(normalize_name, not_metrics))
    cells = factors.groupby(list(factors), sort=False).ngroup()
    numeric, unreadable = {}, []
    for column in (name for name in table.header if name and normalize_name(name) not in excluded):
        filled = [value for value in table.column(column) if not is_blank(value)]
        n_numeric = sum(bool(STARTS_LIKE_NUMBER.match(value)) for value in filled)
        if n_numeric > len(filled) / 2 or (column in METRICS and filled):
            numeric[column] = table.column(column)
        elif n_numeric and metric_names.is_named_like_score(column):
            unreadable.append(column)
    metrics = [name for name in numeric if name not in runs.settings and not _is_no_score(name, numeric[name], cells)]
    if any(map(metric_names.is_named_like_score, metrics)):
        metrics = [name for name in metrics if metric_names.is_named_like_score(name) or not _is_grid(numeric[name])]
    if not metrics:
        others = f"{abbreviate_list(numeric)} look like settings, bookkeeping or validation scores. " if numeric else ""
        raise InputError(
            f"{table.name}: no column looks like a metric. {others}Name the metric columns with --metrics. "
            f"The file's columns are: {abbreviate_list(table.header)}."
        )
    lead = max(
        metrics, key=lambda name: (name in METRICS or not _is_grid(numeric[name]), metric_names.claim_to_lead(name))
    )
    # A column of unknown direction stays only if it leads or an option names it. So does auc_codes beside auc.
    options, repeats_auc = runs.options, "auc_codes" if "auc" in metrics else None
    named = [
        options.metric or lead,
        *options.settle,
        *options.lower_is_better,
        *options.higher_is_better,
        *options.margin,
    ]
    metrics = [
        name
        for name in metrics
        if normalize_name(name) in map(normalize_name, named)
        or (name != repeats_auc and _has_direction(name, numeric[name]))
    ] or metrics
    if skipped := [name for name in numeric if name not in metrics]:
        notes.append(
            f"These numeric columns are not treated as metrics: {abbreviate_list(skipped)}. "
            "To choose the metrics yourself, use --metrics."
        )
    if unreadable:
        notes.append(
            f"These columns are left out, because many of their cells are not numbers: {abbreviate_list(unreadable)}."
        )
    return sorted(metrics, key=lambda name: name != lead)


def _has_direction(name: str, values: list[str]) -> bool:
    """Return whether a name says which way is better. An error with negative values may have been negated."""
    sign = metric_names.known_direction(name)
    return sign == 1 or (sign == -1 and all((parse_number(value) or 0) >= 0 for value in values))


def _is_no_score(name: str, values: list[str], cells: pd.Series) -> bool:
    """Return whether a column is bookkeeping or a setting. `cells` numbers each run's combination of the factors."""
    if metric_names.is_bookkeeping(name) or metric_names.is_named_like_setting(name):
        return True
    if metric_names.is_a_symbol(name) and _is_grid(values):
        return True
    # A number that is the same in all the runs of each cell is a setting, unless it is named like a metric.
    is_constant = cells.duplicated().any() and pd.Series(values).groupby(cells).nunique().max() == 1
    return bool(is_constant) and metric_names.likely_direction(name) is None


def _is_grid(values: list[str]) -> bool:
    """Return whether a column has only a few round values, which recur as those of a searched setting do."""
    distinct = {parse_number(value) for value in values} - {None}
    are_round = all(value is not None and (value.is_integer() or float(f"{value:.1g}") == value) for value in distinct)
    return are_round and len(distinct) <= min(len(values) / 3, 5)


def find_lower_is_better(runs: pd.DataFrame, metrics: list[str], options: ReportOptions) -> set[str]:
    """Return the metrics for which lower values are better. The user's options decide first, and then the names."""
    lower, higher = (
        set(match_names(names, metrics, "metric")) for names in (options.lower_is_better, options.higher_is_better)
    )
    if both := lower & higher:
        raise InputError(f"{abbreviate_list(both)} cannot be both --lower-is-better and --higher-is-better")
    directions = {metric: metric_names.known_direction(metric) for metric in metrics if metric not in lower | higher}
    if negative := [metric for metric, sign in directions.items() if sign == -1 and runs[metric].min() < 0]:
        raise InputError(
            f"{abbreviate_list(negative)} is named like an error but has negative values, so it may have been negated. "
            "Say which way is better, with --lower-is-better or --higher-is-better."
        )
    if unknown := [metric for metric, sign in directions.items() if sign is None]:
        raise InputError(
            f"it is not known which way is better for {abbreviate_list(unknown, 30)}. Say so with --higher-is-better "
            "or --lower-is-better, or report on other columns with --metrics."
        )
    return lower | {metric for metric, sign in directions.items() if sign == -1}
