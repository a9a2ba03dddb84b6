"""Builds the tables that a reader sees, with captions and rounded numbers. The page and the LaTeX file share them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from analysis.stats.comparison import Comparison
from analysis.stats.tukey import Tukey
from analysis.studies.study import Study
from analysis.wording.numbers import (
    MISSING,
    format_estimate,
    format_interval,
    format_number,
    format_p_statement,
    format_p_value,
    format_probability,
    join_with_and,
)

MAX_LEVELS_FOR_ALL_PAIRS = 10  # With more levels, a table of pairs shows only the pairs that include the best level.


@dataclass(frozen=True)
class Entry:
    """The content of one row and column of a table."""

    text: str
    style: str = ""  # "best" for bold, "second" for italics
    sd: str = ""  # a standard deviation, shown in small type after the text
    interval: str = ""  # These two are shown in small type below the text.
    note: str = ""


@dataclass(frozen=True)
class Table:
    caption: str
    header: list[str]
    rows: list[list[Entry]]
    label_columns: int  # This many columns on the left name the row. The others hold numbers.
    block_columns: int = 0  # Neighbouring rows form a block if they agree in this many columns on the left.

    def block_starts(self) -> list[bool]:
        """Return for each row whether it starts a new block, in which case a line is drawn above it."""
        keys = [row[: self.block_columns] for row in self.rows]
        return [index == 0 or key != keys[index - 1] for index, key in enumerate(keys)]


def make_table(
    caption: str,
    header: Sequence[str],
    rows: Sequence[Sequence[Entry | str]],
    label_columns: int,
    block_columns: int = 0,
) -> Table:
    entries = [[value if isinstance(value, Entry) else Entry(str(value)) for value in row] for row in rows]
    return Table(caption, list(header), entries, label_columns, block_columns)


def estimate_entry(value: float, low: float, high: float, note: str = "", signed: bool = False) -> Entry:
    interval = format_interval(low, high) if np.isfinite(low) else ""
    return Entry(format_estimate(value, low, high, signed), interval=interval, note=note)


def plain_table(frame: pd.DataFrame, caption: str = "") -> Table:
    """Turn a data frame into a table. The columns before its first numeric column name the rows."""
    rows = [
        [format_estimate(value, np.nan, np.nan) if isinstance(value, float) else value for value in row]
        for row in frame.itertuples(index=False)
    ]
    numeric = [pd.api.types.is_numeric_dtype(dtype) for dtype in frame.dtypes]
    return make_table(caption, frame.columns, rows, label_columns=[*numeric, True].index(True))


def metric_heading(results: Study, metric: str) -> str:
    """Return the metric's name with an arrow that points in its better direction."""
    arrow = "↑" if results.sign(metric) > 0 else "↓"
    return f"{'validation ' if results.scored_on_validation else ''}{results.short_title(metric)} {arrow}"


def bold_if_significant(p: float, alpha: float) -> Entry:
    return Entry(format_p_value(p), "best" if p < alpha else "")


def means_table(comparisons: list[Comparison], summary: Callable[[Comparison], pd.DataFrame]) -> Table:
    """Tabulate each metric's means and standard deviations, as in Table 2 of Barbero-Gómez et al. (2022).

    `summary` picks one of a comparison's tables of means, and so decides how far the runs are pooled.
    """
    results = comparisons[0].study
    factors = list(summary(comparisons[0]).index.names)
    order = {factor: {level: n for n, level in enumerate(results.runs[factor].unique())} for factor in factors}
    by_row: dict[tuple, dict[str, Entry]] = {}
    for comparison in comparisons:
        table = summary(comparison)
        scores = (results.sign(comparison.metric) * table["mean"]).round(12)
        rivals = scores.groupby(level=factors[:-1]) if factors[:-1] else scores.groupby(np.zeros(len(scores)))
        positions = rivals.rank(method="dense", ascending=False).where(rivals.transform("nunique") > 1)
        reach = 2 * (table["sd"] / np.sqrt(table["n"])).min()  # This decides the decimals of the whole column.
        for key, mean, sd, position in zip(table.index, table["mean"], table["sd"], positions, strict=True):
            entry = Entry(
                format_estimate(mean, -reach, reach),
                {1: "best", 2: "second"}.get(position, ""),
                format_estimate(sd, -reach, reach) if np.isfinite(sd) else "",
            )
            by_row.setdefault(key if isinstance(key, tuple) else (key,), {})[comparison.metric] = entry
    keys = sorted(by_row, key=lambda key: [order[factor][level] for factor, level in zip(factors, key, strict=True)])
    rows = [[*key, *(by_row[key].get(comparison.metric, MISSING) for comparison in comparisons)] for key in keys]
    caption = (
        f"Mean of the runs by {join_with_and(factors)}, with the standard deviation in small type. The best "
        f"{results.compare} is in bold and the second best in italics. ↑ means that higher is better, and ↓ that "
        "lower is better."
    )
    header = [*factors, *(metric_heading(results, comparison.metric) for comparison in comparisons)]
    return make_table(caption, header, rows, label_columns=len(factors), block_columns=len(factors) - 1)


def subsets_table(comparison: Comparison, ranking: pd.DataFrame, test: str) -> Table:
    """Tabulate the levels' means with one column for each subset, as in Table 3 of Barbero-Gómez et al. (2022)."""
    results = comparison.study
    n_subsets = max((int(number) for subsets in ranking.subsets for number in subsets.split()), default=0)
    if not n_subsets:
        return make_table(
            f"Mean {comparison.title} of each {results.compare}. {test} could not be carried out.",
            [results.compare, "mean"],
            [[row.level, format_number(row.mean)] for row in ranking.itertuples()],
            label_columns=1,
        )
    numbers = [str(number) for number in range(1, n_subsets + 1)]
    reach = (comparison.tukey.pairs.high - comparison.tukey.pairs.low).min() / 2
    best_subset = numbers[-1] if n_subsets > 1 else None
    rows = [
        [
            row.level,
            *(
                Entry(format_estimate(row.mean, -reach, reach), "best" if number == best_subset else "")
                if number in row.subsets.split()
                else ""
                for number in numbers
            ),
        ]
        for row in ranking.itertuples()
    ]
    caption = (
        f"{test} on {metric_heading(results, comparison.metric)}. The rows give the mean of each {results.compare}, "
        "from worst to best. Means in the same column (a subset) do not differ significantly."
    )
    return make_table(caption, [results.compare, *(f"subset {number}" for number in numbers)], rows, label_columns=1)


def anova_table(comparison: Comparison) -> Table:
    results, (*terms, residual) = comparison.study, comparison.anova.itertuples()
    rows = [
        [
            row.term,
            format_number(row.sum_sq),
            row.df,
            format_number(row.f),
            bold_if_significant(row.p, results.alpha),
            format_number(row.partial_eta_sq),
        ]
        for row in terms
    ]
    rows.append([residual.term, format_number(residual.sum_sq), residual.df, "", "", ""])
    ss_type = "II" if results.options.ss_type == 2 or comparison.model.empty_cells else "III"
    caption = (
        f"ANOVA of {metric_heading(results, comparison.metric)}, with type {ss_type} sums of squares. Factors joined "
        "by a colon are an interaction, df is the degrees of freedom, and partial η² is the effect size. Significant "
        "p-values are in bold."
    )
    return make_table(caption, ["term", "sum of squares", "df", "F", "p", "partial η²"], rows, label_columns=1)


def pairs_table(comparison: Comparison) -> Table:
    """Tabulate Tukey's test for each pair of levels, beside the permutation test if there is one."""
    results, p_values = comparison.study, {"p (Tukey)": comparison.tukey.pairs.p}
    caption = (
        f"Difference in {metric_heading(results, comparison.metric)} between each pair, a and b, for the images in "
        "this study only. The confidence intervals (CI) are from Tukey's test. Significant p-values are in bold."
    )
    if comparison.permutation:
        p_values["p (permutation)"] = comparison.permutation.pairs.p
        if scope := comparison.permutation_scope:
            caption += f" The permutation test uses only {scope}."
    rows: list[list[Entry | str]] = [
        [*_pair_entries(row), *(bold_if_significant(p[row.Index], results.alpha) for p in p_values.values())]
        for row in _pairs_to_show(comparison, comparison.better_first(comparison.tukey.pairs)).itertuples()
    ]
    header = ["a", "b", "a − b", f"{results.confidence} CI", *p_values]
    return make_table(caption + _note_on_hidden_pairs(comparison), header, rows, label_columns=2)


def paired_table(comparison: Comparison) -> Table:
    """Tabulate the paired t-test and the Bayesian probabilities for each pair of levels on each dataset."""
    results, margin = comparison.study, comparison.study.metrics[comparison.metric].margin
    dataset_heading = [results.dataset] if results.dataset else []
    rows: list[list[Entry | str]] = [
        [
            *([dataset] if results.dataset else []),
            *_pair_entries(row),
            str(row.splits),
            bold_if_significant(row.p_holm, results.alpha),
            *map(format_probability, (row.p_better, row.p_equivalent, row.p_worse)),
        ]
        for dataset, pairs in comparison.paired.items()
        for row in _pairs_to_show(comparison, comparison.better_first(pairs, dataset)).itertuples()
    ]
    header = [
        *dataset_heading,
        "a",
        "b",
        "a − b",
        f"{results.confidence} CI",
        "splits",
        "p (Holm)",
        "a better",
        "equivalent",
        "b better",
    ]
    test = "Paired t-test over random seeds" if results.repeats_are_seeds else "Corrected paired t-test"
    probabilities = (
        f"that a is better by more than {margin:g}, that the two are equivalent (within {margin:g}), and that "
        f"b is better by more than {margin:g}"
        if margin
        else "that a is better and that b is better. None is given for equivalence, since no margin is set"
    )
    caption = (
        f"{test} on {metric_heading(results, comparison.metric)} for each pair, a and b. The p-values are adjusted "
        "for multiple comparisons (bold if significant), but the confidence intervals (CI) are not. After the "
        f"p-value come the Bayesian posterior probabilities {probabilities}.{_note_on_hidden_pairs(comparison)}"
    )
    return make_table(caption, header, rows, label_columns=len(dataset_heading) + 2, block_columns=len(dataset_heading))


def within_table(comparison: Comparison) -> Table:
    """Tabulate Tukey's subsets within each dataset, and within each combination of the other factors."""

    def describe_ranking(test: Tukey) -> str:
        return ", ".join(f"{row.level} [{row.subsets or 'untested'}]" for row in test.ranking.itertuples())

    factors = comparison.study.factors
    rows = [
        [*(level or "all" for level in key), describe_ranking(test)] for key, test in comparison.tukey_within.items()
    ]
    caption = (
        f"Tukey's test on {comparison.title}, repeated for each row using only that row's runs. The numbers in "
        "brackets are subsets: within a row, two names that share a number do not differ significantly."
    )
    return make_table(caption, [*factors, "worst to best [subsets]"], rows, label_columns=len(factors) + 1)


def friedman_table(comparison: Comparison, ranks: pd.DataFrame) -> Table:
    test = ranks.iloc[0]
    caption = (
        f"Mean rank by {comparison.title} over {test.datasets} datasets, from worst to best (rank 1 is best). "
        f"Friedman's statistic is {test.chi_sq:.2f}, {format_p_statement(test.p)}. If that is significant, two mean "
        f"ranks differ significantly when they are more than {test.critical_difference:.2f} apart (Nemenyi's critical "
        "difference). Rows that share a subset number do not."
    )
    rows = [[row.level, f"{row.mean_rank:.2f}", row.subsets] for row in ranks.itertuples()]
    return make_table(caption, [comparison.study.compare, "mean rank", "subsets"], rows, label_columns=1)


def assumptions_table(comparisons: list[Comparison]) -> Table:
    rows = []
    for comparison in comparisons:
        checks = comparison.assumptions
        test = "Tukey" if checks.looks_normal else "permutation"
        rows.append(
            [
                comparison.study.short_title(comparison.metric),
                *map(str, (checks.tested, checks.constant, checks.rejected)),
                format_p_value(checks.equal_variances_p),
                f"{test} (too few runs to check)" if checks.is_unchecked else test,
            ]
        )
    caption = (
        "Checks of the ANOVA's assumptions. A cell is constant if all its runs have the same value, and not normal if "
        "a Kolmogorov-Smirnov test rejects a normal distribution for it. The p-value is from the Brown-Forsythe test, "
        "and a small one indicates that the cells' variances differ."
    )
    header = ["metric", "cells tested", "constant", "not normal", "p (equal variances)", "test to use"]
    return make_table(caption, header, rows, label_columns=1)


def costs_table(results: Study) -> Table | None:
    """Tabulate each cell's network size and training time, or return None if the results record neither.

    This corresponds to Table 1 and Figures 8 and 9 of Barbero-Gómez et al. (2022).
    """
    formats = {
        "parameters": ("parameters", lambda n: f"{n:,.0f}"),
        "model_bytes": ("size (MB)", lambda n: f"{n / 1e6:,.2f}"),
        "epochs": ("epochs", lambda n: f"{n:.1f}"),
        "seconds": ("seconds", lambda n: f"{n:,.1f}"),
    }
    columns = [name for name in formats if name in results.runs and name not in results.all_factors]
    if not columns:
        return None
    means = results.runs.groupby(results.all_factors, sort=False)[columns].mean().reset_index()
    rows = [
        [*row[: -len(columns)], *(formats[name][1](n) for name, n in zip(columns, row[-len(columns) :], strict=True))]
        for row in means.itertuples(index=False)
    ]
    return make_table(
        "The cost of training one network, as a mean over the runs of each row. For a frozen architecture these "
        "figures cover only the head, and leave out the trunk and the time taken to compute its features.",
        [*results.all_factors, *(formats[name][0] for name in columns)],
        rows,
        label_columns=len(results.all_factors),
        block_columns=len(results.factors),
    )


def _pairs_to_show(comparison: Comparison, pairs: pd.DataFrame) -> pd.DataFrame:
    if len(comparison.tukey.ranking) <= MAX_LEVELS_FOR_ALL_PAIRS:
        return pairs
    best = comparison.tukey.ranking.level.iloc[-1]
    return pairs[(pairs.a == best) | (pairs.b == best)]


def _note_on_hidden_pairs(comparison: Comparison) -> str:
    return (
        f" Only pairs that include the best {comparison.study.compare} overall are shown. The CSV files have all."
        if len(comparison.tukey.ranking) > MAX_LEVELS_FOR_ALL_PAIRS
        else ""
    )


def _pair_entries(row: Any) -> list[str]:
    """Return a pair's two names, their difference and its confidence interval, as text."""
    return [
        row.a,
        row.b,
        format_estimate(row.difference, row.low, row.high, signed=True),
        format_interval(row.low, row.high),
    ]
