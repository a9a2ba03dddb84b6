"""Builds the page's tables of scores and differences whose intervals allow for new patients."""

import numpy as np
import pandas as pd

from analysis.report.comparison import Comparison
from analysis.report.display_tables import (
    MAX_LEVELS_FOR_ALL_PAIRS,
    Entry,
    Table,
    bold_if_significant,
    make_table,
    metric_heading,
)
from analysis.report.numbers import MISSING, format_interval, format_number, format_p_value
from analysis.report.patients.conclusions import Conclusion


def scores_table(comparison: Comparison) -> Table:
    """Tabulate each cell's score on each part, with its interval and the numbers of images and groups behind it."""
    results, estimates = comparison.results, comparison.estimates
    labels = [name for name in ("dataset", "part", "architecture") if estimates[name].nunique() > 1] + ["method"]
    rows: list[list[Entry | str]] = [
        [
            *(getattr(row, name) for name in labels),
            format_number(row.value),
            format_interval(row.low, row.high),
            f"{row.images:,}",
            MISSING if pd.isna(row.groups) else f"{row.groups:,}",
        ]
        for row in estimates.itertuples()
    ]
    heading = metric_heading(results, comparison.metric)
    caption = (
        f"Mean {heading} of each method, with its confidence interval (CI). The last two columns count the distinct "
        "images and groups that were tested. A group is a patient, or a single image if the patients are not known."
    )
    header = [*labels, heading, f"{results.confidence} CI", "images", "groups"]
    return make_table(caption, header, rows, label_columns=len(labels), block_columns=len(labels) - 1)


def differences_table(comparison: Comparison) -> Table:
    """Tabulate the difference between each pair of levels, beside the p-value of the corrected paired t-test."""
    results, conclusions = comparison.results, comparison.conclusions
    labels = ["test set"] if len(conclusions) > 1 else []
    shows_all_pairs = len(results.levels) <= MAX_LEVELS_FOR_ALL_PAIRS
    rows: list[list[Entry | str]] = []
    for conclusion in conclusions:
        pairs, best, paired_p = conclusion.pairs, conclusion.scores.index[:1], _paired_p_values(comparison, conclusion)
        rows += [
            [
                *([conclusion.title] if labels else []),
                row.a,
                row.b,
                format_number(row.difference, signed=True),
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
        + ("" if shows_all_pairs else " Only pairs with the best level are shown, and comparisons.csv has them all.")
    )
    header = [*labels, "a", "b", "a − b", f"{results.confidence} CI", "splits", "p", "p (Holm)", f"p ({paired_test})"]
    return make_table(caption, header, rows, label_columns=len(labels) + 2, block_columns=len(labels))


def _paired_p_values(comparison: Comparison, conclusion: Conclusion) -> dict[frozenset[str], float]:
    """Return the paired t-test's p-value for each pair. That test does not cover external sets."""
    paired = None if conclusion.is_external else comparison.paired.get(conclusion.dataset)
    return {} if paired is None else {frozenset((row.a, row.b)): row.p for row in paired.itertuples()}
