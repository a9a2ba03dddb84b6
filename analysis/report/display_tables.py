"""Tables as a reader sees them. The page and the LaTeX file show the same ones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from analysis.report.comparison import Comparison
from analysis.report.numbers import MISSING, format_number, join_with_and, p_equals, p_value, probability
from analysis.results.results import Results
from analysis.stats.tukey import Tukey

MOST_LEVELS_IN_ALL_PAIRS = 10


@dataclass(frozen=True)
class Cell:
    text: str
    style: str = ""  # best (bold) or second (italic)
    sd: str = ""


@dataclass(frozen=True)
class Table:
    caption: str
    header: list[str]
    rows: list[list[Cell]]
    labels: int  # how many of the first columns name the row; the others hold numbers
    block: int = 0  # how many of the first columns are the same within a block of rows

    def block_starts(self) -> list[bool]:
        keys = [row[: self.block] for row in self.rows]
        return [place == 0 or key != keys[place - 1] for place, key in enumerate(keys)]


def _table(
    caption: str, header: Sequence[str], rows: Sequence[Sequence[Cell | str]], labels: int, block: int = 0
) -> Table:
    cells = [[cell if isinstance(cell, Cell) else Cell(str(cell)) for cell in row] for row in rows]
    return Table(caption, list(header), cells, labels, block)


def plain_table(frame: pd.DataFrame, caption: str = "") -> Table:
    rows = [
        [format_number(cell) if isinstance(cell, float) else cell for cell in row]
        for row in frame.itertuples(index=False)
    ]
    numeric = [pd.api.types.is_numeric_dtype(dtype) for dtype in frame.dtypes]
    return _table(caption, frame.columns, rows, labels=[*numeric, True].index(True))


def _heading(results: Results, metric: str) -> str:
    return f"{'validation ' * results.scored_on_validation}{metric} {'↑' if results.sign(metric) > 0 else '↓'}"


def _bold_if_significant(p: float, alpha: float) -> Cell:
    return Cell(p_value(p), "best" if p < alpha else "")


def means_table(comparisons: list[Comparison], summary: Callable[[Comparison], pd.DataFrame]) -> Table:
    """The first paper's Table 2, at any level of pooling."""
    results = comparisons[0].results
    factors = list(summary(comparisons[0]).index.names)
    order = {factor: {level: n for n, level in enumerate(results.runs[factor].unique())} for factor in factors}
    by_row: dict[tuple, dict[str, Cell]] = {}
    for each in comparisons:
        table = summary(each)
        scores = (results.sign(each.metric) * table["mean"]).round(12)
        rivals = scores.groupby(level=factors[:-1]) if factors[:-1] else scores.groupby(np.zeros(len(scores)))
        places = rivals.rank(method="dense", ascending=False).where(rivals.transform("nunique") > 1)
        for key, mean, sd, place in zip(table.index, table["mean"], table["sd"], places, strict=True):
            cell = Cell(
                format_number(mean),
                {1: "best", 2: "second"}.get(place, ""),
                format_number(sd) if np.isfinite(sd) else "",
            )
            by_row.setdefault(key if isinstance(key, tuple) else (key,), {})[each.metric] = cell
    keys = sorted(by_row, key=lambda key: [order[factor][level] for factor, level in zip(factors, key, strict=True)])
    rows = [[*key, *(by_row[key].get(each.metric, MISSING) for each in comparisons)] for key in keys]
    caption = f"Mean and standard deviation of the runs, by {join_with_and(factors)}. Best in bold, second in italics."
    return _table(
        caption,
        [*factors, *(_heading(results, each.metric) for each in comparisons)],
        rows,
        len(factors),
        len(factors) - 1,
    )


def subsets_table(comparison: Comparison, groups: pd.DataFrame, test: str) -> Table:
    """The first paper's Table 3: a column for each homogeneous subset."""
    results = comparison.results
    n_subsets = max((int(number) for subsets in groups.subsets for number in subsets.split()), default=0)
    if not n_subsets:
        rows = [[row.level, format_number(row.mean)] for row in groups.itertuples()]
        return _table(f"Means of {comparison.metric}. {test} could not be made.", [results.compare, "mean"], rows, 1)
    numbers = [str(number) for number in range(1, n_subsets + 1)]
    best = numbers[-1] if n_subsets > 1 else None
    rows = [
        [
            row.level,
            *(Cell(format_number(row.mean), "best" * (n == best)) if n in row.subsets.split() else "" for n in numbers),
        ]
        for row in groups.itertuples()
    ]
    caption = f"{test} on {_heading(results, comparison.metric)}: means in homogeneous subsets, worst first."
    return _table(caption, [results.compare, *(f"subset {number}" for number in numbers)], rows, 1)


def anova_table(comparison: Comparison) -> Table:
    results, (*terms, residual) = comparison.results, comparison.anova.itertuples()
    rows = [
        [
            row.term,
            format_number(row.sum_sq),
            row.df,
            format_number(row.f),
            _bold_if_significant(row.p, results.alpha),
            format_number(row.partial_eta_sq),
        ]
        for row in terms
    ]
    rows.append([residual.term, format_number(residual.sum_sq), residual.df, "", "", ""])
    kind = "II" if results.ss_type == 2 or comparison.model.empty_cells else "III"
    caption = f"ANOVA of {_heading(results, comparison.metric)}, with type {kind} sums of squares."
    return _table(caption, ["term", "sum of squares", "df", "F", "p", "partial η²"], rows, 1)


def pairs_table(comparison: Comparison) -> Table:
    results, p_values = comparison.results, {"p, Tukey": comparison.tukey.pairs.p}
    caption = f"Pairs on {_heading(results, comparison.metric)}, on these images. Intervals are Tukey's."
    if comparison.permutation:
        p_values["p, permutation"] = comparison.permutation.pairs.p
        if scope := comparison.permutation_scope:
            caption += f" The permutation test is{scope}."
    rows: list[list[Cell | str]] = [
        [*_pair(row), *(_bold_if_significant(p[row.Index], results.alpha) for p in p_values.values())]
        for row in _shown(comparison, comparison.tukey.pairs).itertuples()
    ]
    header = ["a", "b", "a − b", f"{results.confidence} interval", *p_values]
    return _table(caption + _rest(comparison), header, rows, 2)


def paired_table(comparison: Comparison) -> Table:
    results, margin = comparison.results, comparison.results.margins.get(comparison.metric)
    named = [results.dataset] if results.dataset else []
    rows: list[list[Cell | str]] = [
        [
            *[dataset] * len(named),
            *_pair(row),
            str(row.splits),
            _bold_if_significant(row.p_holm, results.alpha),
            *map(probability, (row.p_better, row.p_equivalent, row.p_worse)),
        ]
        for dataset, pairs in comparison.paired.items()
        for row in _shown(comparison, pairs).itertuples()
    ]
    header = [
        *named,
        "a",
        "b",
        "a − b",
        f"{comparison.results.confidence} interval",
        "splits",
        "p, Holm",
        "a better",
        "alike",
        "b better",
    ]
    test = "Paired t-test over seeds" if results.repeats_are_seeds else "Corrected paired t-test"
    band = f"; alike is within {margin:g}" if margin else "; no margin is set for alike"
    caption = (
        f"{test} on {_heading(results, comparison.metric)}. Intervals are not adjusted. The last three columns are"
    )
    return _table(
        f"{caption} posterior probabilities{band}.{_rest(comparison)}", header, rows, len(named) + 2, len(named)
    )


def within_table(comparison: Comparison) -> Table:
    def ranking(found: Tukey) -> str:
        return ", ".join(f"{row.level} [{row.subsets or 'untested'}]" for row in found.ranking.itertuples())

    factors = comparison.results.factors
    rows = [[*(level or "all" for level in key), ranking(found)] for key, found in comparison.tukey_within.items()]
    caption = f"Tukey's subsets on {comparison.metric} within parts of the design, each on its own error term."
    return _table(caption, [*factors, "worst to best [subsets]"], rows, len(factors) + 1)


def friedman_table(comparison: Comparison, ranks: pd.DataFrame) -> Table:
    test = ranks.iloc[0]
    caption = (
        f"Mean ranks on {comparison.metric} over {test.datasets} datasets, worst first. Friedman's statistic is "
        f"{test.chi_sq:.2f}, {p_equals(test.p)}; the critical difference is {test.critical_difference:.2f}."
    )
    rows = [[row.level, f"{row.mean_rank:.2f}", row.subsets] for row in ranks.itertuples()]
    return _table(caption, [comparison.results.compare, "mean rank", "subsets"], rows, 1)


def assumptions_table(comparisons: list[Comparison]) -> Table:
    rows = []
    for each in comparisons:
        found = each.assumptions
        test = ("Tukey" if found.looks_normal else "permutation") + " (too few runs to check)" * found.is_unchecked
        counts = map(str, (found.tested, found.constant, found.rejected))
        rows.append([each.metric, *counts, p_value(found.equal_variances_p), test])
    header = ["metric", "cells tested", "constant", "not normal", "p, equal variances", "test to use"]
    return _table("Kolmogorov-Smirnov tests in each cell, and the Brown-Forsythe test.", header, rows, 1)


def costs_table(results: Results) -> Table | None:
    """The first paper's Table 1, with the training times of its Figures 8 and 9."""
    formats = {
        "parameters": ("parameters", lambda n: f"{n:,.0f}"),
        "model_bytes": ("size, MB", lambda n: f"{n / 1e6:,.2f}"),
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
    header = [*results.all_factors, *(formats[name][0] for name in columns)]
    return _table(
        "What each cell costs: the mean over its runs.", header, rows, len(results.all_factors), len(results.factors)
    )


def _shown(comparison: Comparison, pairs: pd.DataFrame) -> pd.DataFrame:
    if not _rest(comparison):
        return pairs
    best = comparison.tukey.ranking.level.iloc[-1]
    return pairs[(pairs.a == best) | (pairs.b == best)]


def _rest(comparison: Comparison) -> str:
    many = len(comparison.tukey.ranking) > MOST_LEVELS_IN_ALL_PAIRS
    return " Only the pairs with the best overall are shown; the CSV has all." * many


def _pair(row: Any) -> list[str]:
    interval = f"{format_number(row.low)} to {format_number(row.high)}" if np.isfinite(row.low) else MISSING
    return [row.a, row.b, format_number(row.difference, signed=True), interval]
