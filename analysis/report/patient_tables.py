"""Builds the page's tables of scores and differences whose intervals allow for new patients."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from analysis.report.comparison import Comparison
from analysis.report.display_tables import (
    MAX_LEVELS_FOR_ALL_PAIRS,
    Entry,
    Table,
    bold_if_significant,
    estimate_entry,
    make_table,
    metric_heading,
)
from analysis.report.numbers import MISSING, format_estimate, format_interval, format_p_value
from analysis.report.patients.conclusions import Conclusion


def scores_table(comparisons: Sequence[Comparison], lead: Comparison) -> Table:
    """Tabulate each cell's scores on each part, best first, with their intervals and the counts behind them."""
    results, keys = lead.results, ["dataset", "part", "architecture", "method"]
    figures = [
        {tuple(getattr(row, key) for key in keys): row for row in each.estimates.itertuples()} for each in comparisons
    ]
    cells = pd.concat([each.estimates for each in (lead, *comparisons)]).drop_duplicates(keys)
    cells["test set"] = cells.groupby(["dataset", "part"], sort=False).ngroup()
    cells["merit"] = np.where(
        np.arange(len(cells)) < len(lead.estimates), -results.sign(lead.metric) * cells.value, np.inf
    )
    labels = [name for name in keys[:-1] if cells[name].nunique() > 1] + ["method"]
    rows: list[list[Entry | str]] = []
    for cell in cells.sort_values(["test set", "merit"]).itertuples():
        own = (each.get(tuple(getattr(cell, key) for key in keys)) for each in figures)
        entries = [MISSING if row is None else estimate_entry(row.value, row.low, row.high) for row in own]
        counts = [MISSING if pd.isna(count) else f"{count:,}" for count in (cell.images, cell.groups)]
        rows.append([*(getattr(cell, name) for name in labels), *entries, *counts])
    caption = (
        f"Each method's mean scores, with {results.confidence} confidence intervals. ↑ means that higher is better. "
        f"The last two columns count the distinct images and patients. Where patients are not known, each image counts "
        f"as one."
    )
    header = [*labels, *(metric_heading(results, each.metric) for each in comparisons), "images", "patients"]
    return make_table(caption, header, rows, len(labels), block_columns=len({"dataset", "part"} & set(labels)))


def differences_table(comparison: Comparison) -> Table:
    """Tabulate the difference between each pair of levels, beside the p-value of the corrected paired t-test."""
    results, conclusions = comparison.results, comparison.conclusions
    labels = ["test set"] if len(conclusions) > 1 else []
    shows_all_pairs = len(results.levels) <= MAX_LEVELS_FOR_ALL_PAIRS
    rows: list[list[Entry | str]] = []
    for conclusion in conclusions:
        pairs = comparison.better_first(conclusion.pairs, conclusion.dataset, conclusion.part)
        best, paired_p = conclusion.scores.index[:1], _paired_p_values(comparison, conclusion)
        rows += [
            [
                *([conclusion.title] if labels else []),
                row.a,
                row.b,
                format_estimate(row.difference, row.low, row.high, signed=True),
                format_interval(row.low, row.high),
                str(row.splits),
                format_p_value(row.p),
                bold_if_significant(row.p_holm, results.alpha),
                format_p_value(paired_p.get(frozenset((row.a, row.b)), np.nan)),
            ]
            for row in pairs[shows_all_pairs | pairs.a.isin(best) | pairs.b.isin(best)].itertuples()
        ]
    paired_test = "paired t" if results.repeats_are_seeds else "corrected t"
    caption = (
        f"Difference in {metric_heading(results, comparison.metric)} between each pair, a and b, with its confidence "
        "interval (CI). p (Holm) is adjusted for all pairs on all test sets, and is in bold if significant. The last "
        f"column gives the unadjusted p-value of the {paired_test}-test for comparison. A pair has no interval if its "
        "splits are too few for a claim, or if its difference does not vary."
        + ("" if shows_all_pairs else " Only pairs with the best one are shown, and comparisons.csv has them all.")
    )
    header = [*labels, "a", "b", "a − b", f"{results.confidence} CI", "splits", "p", "p (Holm)", f"p ({paired_test})"]
    return make_table(caption, header, rows, label_columns=len(labels) + 2, block_columns=len(labels))


def _paired_p_values(comparison: Comparison, conclusion: Conclusion) -> dict[frozenset[str], float]:
    """Return the paired t-test's p-value for each pair. That test does not cover external sets."""
    paired = None if conclusion.is_external else comparison.paired.get(conclusion.dataset)
    return {} if paired is None else {frozenset((row.a, row.b)): row.p for row in paired.itertuples()}
