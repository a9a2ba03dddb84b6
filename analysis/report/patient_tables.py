"""Builds the page's tables of scores and differences whose intervals allow for new patients."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from analysis.report.display_tables import (
    MAX_LEVELS_FOR_ALL_PAIRS,
    Entry,
    Table,
    bold_if_significant,
    make_table,
    metric_heading,
)
from analysis.stats.comparison import Comparison
from analysis.stats.conclusions import Conclusion
from analysis.studies.study import SHARED_RULE
from analysis.wording.numbers import MISSING, format_estimate, format_interval, format_p_value


def scores_table(comparisons: Sequence[Comparison], lead: Comparison) -> Table:
    """Tabulate each cell's scores on each part, best first, with their intervals and the counts behind them."""
    results, keys = lead.study, ["dataset", "part", "architecture", "method"]
    figures = [
        {tuple(getattr(row, key) for key in keys): row for row in each.estimates.itertuples()} for each in comparisons
    ]
    cells = pd.concat([each.estimates for each in (lead, *comparisons)]).drop_duplicates(keys)
    cells["test set"] = cells.groupby(["dataset", "part"], sort=False).ngroup()
    cells["merit"] = np.where(
        np.arange(len(cells)) < len(lead.estimates), -results.sign(lead.metric) * cells.value, np.inf
    )
    labels = [name for name in keys[:-1] if cells[name].nunique() > 1] + ["method"]
    widths = [_typical_width([each.estimates]) for each in comparisons]
    rows: list[list[Entry | str]] = []
    for cell in cells.sort_values(["test set", "merit"]).itertuples():
        own = (each.get(tuple(getattr(cell, key) for key in keys)) for each in figures)
        entries = [MISSING if row is None else _score_entry(row, width) for row, width in zip(own, widths, strict=True)]
        counts = [MISSING if pd.isna(count) else f"{count:,}" for count in (cell.images, cell.groups)]
        rows.append([*(getattr(cell, name) for name in labels), *entries, *counts])
    caption = (
        f"Each method's mean scores, with {results.confidence} confidence intervals. ↑ means that higher is better. "
        "Images and patients are counted once, however often they were tested. Where patients are not known, each "
        "image counts as one."
    )
    header = [*labels, *(metric_heading(results, each.metric) for each in comparisons), "images", "patients"]
    return make_table(caption, header, rows, len(labels), block_columns=len({"dataset", "part"} & set(labels)))


def shared_rule_tables(shared: Comparison) -> list[Table]:
    """Tabulate the scores and the differences when every method's outputs are read by the shared rule."""
    tables = [scores_table([shared], shared), differences_table(shared, with_paired_test=False)]
    opening = f"Under the decision rule {SHARED_RULE} for every method."
    return [replace(table, caption=f"{opening} {table.caption}") for table in tables if table.rows]


def differences_table(comparison: Comparison, with_paired_test: bool = True) -> Table:
    """Tabulate the difference between each pair of levels, beside the p-value of the corrected paired t-test."""
    results, conclusions = comparison.study, comparison.conclusions
    labels = ["test set"] if len(conclusions) > 1 else []
    shows_all_pairs = len(results.levels) <= MAX_LEVELS_FOR_ALL_PAIRS
    width = _typical_width([each.pairs for each in conclusions])
    rows: list[list[Entry | str]] = []
    for conclusion in conclusions:
        pairs = comparison.better_first(conclusion.pairs, conclusion.dataset, conclusion.part)
        best, paired_p = (
            conclusion.scores.index[:1],
            _paired_p_values(comparison, conclusion) if with_paired_test else {},
        )
        rows += [
            [
                *([conclusion.title] if labels else []),
                row.a,
                row.b,
                format_estimate(row.difference, 0, width, signed=True),
                format_interval(row.low, row.high, width),
                str(row.splits),
                format_p_value(row.p),
                bold_if_significant(row.p_holm, results.alpha),
                *([format_p_value(paired_p.get(frozenset((row.a, row.b)), np.nan))] if with_paired_test else []),
            ]
            for row in pairs[shows_all_pairs | pairs.a.isin(best) | pairs.b.isin(best)].itertuples()
        ]
    paired_test = "paired t" if results.repeats_are_seeds else "corrected t"
    caption = (
        f"Difference in {metric_heading(results, comparison.metric)} between each pair, a and b, with its confidence "
        "interval (CI). p (Holm) is adjusted for all pairs on all test sets, and is in bold if significant. "
        + (f"The p-value of the {paired_test}-test is not adjusted. " if with_paired_test else "")
        + "A pair has no interval if no claim can be made about it."
        + ("" if shows_all_pairs else " Only pairs with the best one are shown, and the CSV files have them all.")
    )
    header = [*labels, "a", "b", "a − b", f"{results.confidence} CI", "splits", "p", "p (Holm)"]
    header += [f"p ({paired_test})"] if with_paired_test else []
    return make_table(caption, header, rows, label_columns=len(labels) + 2, block_columns=len(labels))


def _typical_width(tables: list[pd.DataFrame]) -> float:
    """Return the median width of the intervals. It decides the decimals of a whole column."""
    widths = np.concatenate([(table.high - table.low).to_numpy(dtype=float) for table in tables])
    return float(np.median(widths[np.isfinite(widths)])) if np.isfinite(widths).any() else np.nan


def _score_entry(row: Any, width: float) -> Entry:
    interval = format_interval(row.low, row.high, width) if np.isfinite(row.low) else ""
    return Entry(format_estimate(row.value, 0, width), interval=interval)


def _paired_p_values(comparison: Comparison, conclusion: Conclusion) -> dict[frozenset[str], float]:
    """Return the paired t-test's p-value for each pair. That test does not cover external sets."""
    paired = None if conclusion.is_external else comparison.paired.get(conclusion.dataset)
    return {} if paired is None else {frozenset((row.a, row.b)): row.p for row in paired.itertuples()}
