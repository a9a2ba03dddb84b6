"""Decide which columns of a results file are metrics, and whether higher or lower values are better for each.

Every guess is added to the report's notes, so that the user can correct it.
"""

import re

import pandas as pd

from analysis.errors import InputError, abbreviate_list
from analysis.results.options import ReportOptions, match_names
from analysis.scoring.metrics import METRICS
from analysis.tabular.spreadsheet import BLANKS, Table, normalize_name

PART_WORDS = r"(train|training|val|valid|validation)"
# Columns with these names hold numbers that describe a run but do not score it.
BOOKKEEPING = re.compile(
    r"|unnamed.*|index|rownames|row|(.* )?(id|seed|epochs?|time|seconds)|run|trial|rule|"
    r"(sensitivity|specificity) from \d+|lr|batch size|"
    rf"(.* )?{PART_WORDS}( .*)?"
)
ERROR_WORDS = re.compile(
    r"(?<![a-z])(r?ms[el]e?|[am]?mae|mape|mze|loss|logloss|errors?|err|rps|ece|brier|nll)(?![a-z])"
)
SCORE_WORDS = re.compile(r"acc|kappa|qwk|auc|f1|precision|recall|sensitivity|specificity|correlation|spearman")


def find_metric_columns(
    table: Table, options: ReportOptions, factors: pd.DataFrame, not_metrics: list[str], notes: list[str]
) -> list[str]:
    """Return the columns that --metrics names, or else the numeric columns that seem to score a run, with qwk first.

    `factors` has one row for each run and one column for each factor. The columns in `not_metrics` are never guessed to
    be metrics.
    """
    if options.metrics:
        return match_names(options.metrics, table.header, "column")
    excluded = set(map(normalize_name, not_metrics))
    metrics, skipped = [], []
    cells = factors.groupby(list(factors), sort=False).ngroup()
    for column in table.header:
        if normalize_name(column) in excluded or not column:
            continue
        values = table.column(column)
        filled = [value for value in values if value.casefold() not in BLANKS]
        n_numeric = sum(bool(re.match(r"[-+\u2212]?[.,]?\d[\d.,e+\s-]*($|[%±(])", value.lower())) for value in filled)
        if n_numeric <= len(filled) / 2 and not (column in METRICS and filled):
            continue
        # A number that is the same in all the runs of each cell is a setting, unless it is named like a metric.
        is_setting = cells.duplicated().any() and pd.Series(values).groupby(cells).nunique().max() == 1
        if BOOKKEEPING.fullmatch(normalize_name(column)) or (is_setting and _known_direction(column) is None):
            skipped.append(column)
        else:
            metrics.append(column)
    if not metrics:
        raise InputError(
            f"{table.name}: no column looks like a metric. Name the metric columns with --metrics. "
            f"The file's columns are: {abbreviate_list(table.header)}."
        )
    if skipped:
        notes.append(
            f"These numeric columns are not treated as metrics: {abbreviate_list(skipped)}. "
            "To choose the metrics yourself, use --metrics."
        )
    return sorted(metrics, key=lambda name: normalize_name(name) not in ("qwk", "test qwk"))


def _known_direction(metric: str) -> int | None:
    """Return 1 if the metric's name suggests that higher is better, -1 for lower, and None if it suggests neither."""
    name = normalize_name(metric)
    if known := METRICS.get(name.replace(" ", "_")):
        return -1 if known.lower_is_better else 1
    if name.startswith(("neg ", "negative ")) and "likelihood" not in name:
        return 1
    return -1 if ERROR_WORDS.search(name) else 1 if SCORE_WORDS.search(name) else None


def find_lower_is_better(runs: pd.DataFrame, metrics: list[str], options: ReportOptions, notes: list[str]) -> set[str]:
    """Return the metrics for which lower values are better. The user's options decide first, and then the names."""
    lower, higher = (
        set(match_names(names, metrics, "metric")) for names in (options.lower_is_better, options.higher_is_better)
    )
    if both := lower & higher:
        raise InputError(f"{abbreviate_list(both)} cannot be both --lower-is-better and --higher-is-better")
    directions = {metric: _known_direction(metric) for metric in metrics if metric not in lower | higher}
    if negative := [metric for metric, sign in directions.items() if sign == -1 and runs[metric].min() < 0]:
        raise InputError(
            f"{abbreviate_list(negative)} is named like an error but has negative values, so it may have been negated. "
            "Say which way is better, with --lower-is-better or --higher-is-better."
        )
    # Only the direction of a built-in metric is certain. `1-qwk` and `accuracy_drop` are named like scores, for
    # example, but lower is better for both.
    guessed = {metric: sign or 1 for metric, sign in directions.items() if metric not in METRICS}
    for sign, way, option in ((1, "Higher", "--lower-is-better"), (-1, "Lower", "--higher-is-better")):
        if assumed := [metric for metric in guessed if guessed[metric] == sign]:
            notes.append(
                f"{way} is taken as better for {abbreviate_list(assumed, 30)}. If that is wrong, use {option}."
            )
    return lower | {metric for metric, sign in directions.items() if sign == -1}
