"""Draws the figures that compare the levels on the report's first metric.

Each public function returns a list with one figure, or an empty list if the results do not allow that figure.
"""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from analysis.report.figures.canvas import COLOURS, Panels, Picture, inches_for, series_style, shorten
from analysis.stats.comparison import Comparison
from analysis.stats.conclusions import pairs_involving

MAX_PANELS = 8
MAX_ESTIMATES = 32  # in all the panels of the figure that leads the page
MAX_PAIRS = 15  # With more pairs than this, only those that include the best level are drawn.


def estimates_plot(comparison: Comparison) -> list[Picture]:
    """Draw each level's score on each test set with its interval, best first.

    This is the figure that leads the page.
    """
    results = comparison.study
    if not (with_intervals := [each for each in comparison.conclusions if each.scores.low.notna().any()]):
        return []
    shown = with_intervals[:MAX_PANELS]
    per_panel = max(MAX_ESTIMATES // len(shown), 3)
    panels = {
        shorten(each.title): each.scores.head(per_panel).rename(shorten).assign(is_hollow=False) for each in shown
    }
    is_cut = len(shown) < len(with_intervals) or any(len(each.scores) > per_panel for each in shown)
    caption = (
        f"Mean {comparison.title} of each {results.compare}, with {results.confidence} confidence intervals."
        f"{' Only the first and best are drawn.' if is_cut else ''}"
        + (
            " Two whose intervals overlap may still differ, since they graded the same patients."
            * (len(results.levels) > 1)
        )
    )
    return [
        forest_plot(panels).to_picture("estimates", caption, x_label=shorten(results.short_title(comparison.metric)))
    ]


def forest_plot(panels: dict[str, pd.DataFrame]) -> Panels:
    """Draw a line for each row's `value`, `low` and `high`, labelled by its index. The panels lie below each other."""
    n_rows = max(map(len, panels.values()))
    left = inches_for([str(label) for rows in panels.values() for label in rows.index])
    grid = Panels(list(panels), 1, (2.5, max(0.45, min(0.22, 0.13 + 1.2 / n_rows) * n_rows)), left=left, below=0.3)
    for axes, rows in zip(grid.axes, panels.values(), strict=True):
        y, (value, low, high) = np.arange(len(rows)), rows[["value", "low", "high"]].to_numpy(dtype=float).T
        axes.hlines(y, low, high, color=COLOURS[0], linewidth=1.3)
        axes.scatter(value, y, 22, np.where(rows.is_hollow, "white", COLOURS[0]), edgecolors=COLOURS[0], zorder=3)
        axes.set_yticks(y, [str(label) for label in rows.index])
        axes.set_ylim(n_rows - 0.4, -0.6)
        axes.grid(axis="x", color="#e4e7eb", linewidth=0.6)
    return grid


def interaction_plot(comparison: Comparison) -> list[Picture]:
    """Draw each level's mean as a line across the architectures, or across the datasets."""
    results = comparison.study
    varying = [factor for factor in results.factors if results.runs[factor].nunique() > 1]
    within_dataset = [factor for factor in varying if factor != results.dataset]
    if not varying or not comparison.model.n_runs:
        return []
    if within_dataset and len(results.by_dataset()) <= MAX_PANELS:
        panels, across = results.by_dataset(), within_dataset
    else:
        panels, across = {"": results.runs}, [results.dataset or varying[0]]
    ticks = list(results.runs[across].drop_duplicates().itertuples(index=False, name=None))
    labels = [shorten(" / ".join(tick)) for tick in ticks]
    grid = Panels(
        [shorten(name) for name in panels],
        columns=2,
        size=(float(np.clip(0.5 * len(ticks), 3.2, 9)), 2.4),
        left=0.7,
        below=0.55 * inches_for(labels),
        legend={shorten(level): series_style(index) for index, level in enumerate(results.levels)},
    )
    for axes, runs in zip(grid.axes, panels.values(), strict=True):
        for index, level in enumerate(results.levels):
            cells = dict(iter(runs[runs[results.compare] == level].groupby(across)[comparison.metric]))
            means, sds = np.array([(cells[t].mean(), cells[t].std()) if t in cells else (np.nan,) * 2 for t in ticks]).T
            x = np.arange(len(ticks)) + 0.25 * (index / len(results.levels) - 0.5)
            axes.errorbar(x, means, sds, linewidth=1.1, elinewidth=0.7, **series_style(index))
        step = 1 + len(ticks) // 60
        axes.set_xticks(range(0, len(ticks), step), labels[::step], rotation=35, ha="right", rotation_mode="anchor")
        axes.locator_params("y", nbins=7)
        axes.set_xlim(-0.6, len(ticks) - 0.5)
    caption = (
        f"Mean {comparison.title} of each {results.compare}. The bars extend one standard deviation above and below "
        f"the mean. Lines that cross suggest that which {results.compare} is better depends on the "
        f"{' and '.join(across)}."
    )
    return [grid.to_picture("interaction", caption, y_label=shorten(results.short_title(comparison.metric)))]


def interval_plot(comparison: Comparison) -> list[Picture]:
    """Draw the differences between pairs of levels, with the intervals of the conclusions or else of Tukey's test."""
    results = comparison.study
    if tested := [each for each in comparison.conclusions if each.has_test]:
        panels = {
            each.title: comparison.better_first(each.pairs.assign(p=each.pairs.p_holm), each.dataset, each.part)
            for each in tested
        }
        test = "the patient-level test" if comparison.rests_on_patients else "the paired t-test"
    elif not comparison.rests_on_patients and comparison.tukey.pairs.p.notna().any():
        panels = {"": comparison.better_first(comparison.tukey.pairs)}
        test = "Tukey's test, which applies only to the images in this study"
    else:
        return []
    ranking = list(comparison.tukey.ranking.level[::-1])
    if len(panels) > MAX_PANELS:
        a, b = ranking[:2]
        rows = {name: pairs_involving(a, pairs).reindex([b]).iloc[0] for name, pairs in panels.items()}
        panels = {f"{shorten(a)} − {shorten(b)}": pd.DataFrame(rows).T.sort_values("difference", ascending=False)}
    else:
        panels = {shorten(name): _labelled(pairs) for name, pairs in panels.items()}

    size = 2.5, max(0.5, 0.19 * max(map(len, panels.values())))
    left = inches_for([str(label) for pairs in panels.values() for label in pairs.index])
    grid = Panels(list(panels), columns=1 if len(panels) < 3 else 2, size=size, left=left, below=0.3)
    margin = results.metrics[comparison.metric].margin
    for axes, pairs in zip(grid.axes, panels.values(), strict=True):
        _draw_intervals(axes, pairs, margin, results.alpha)
    caption = (
        f"Differences in {comparison.title} between pairs, with {results.confidence} confidence intervals from {test}. "
        "A filled point marks a difference that is significant after adjustment for the number of pairs."
        + (
            f" The grey band covers differences of up to {margin:g}, which count as too small to matter."
            if margin
            else ""
        )
    )
    return [
        grid.to_picture(
            "differences", caption, x_label=f"difference in {shorten(results.short_title(comparison.metric))}"
        )
    ]


def _labelled(pairs: pd.DataFrame) -> pd.DataFrame:
    """Label pairs that have the best level first, and keep only that level's if there are many."""
    shown = pairs if len(pairs) <= MAX_PAIRS else pairs[pairs.a == pairs.a.iloc[0]]
    return shown.set_axis([f"{shorten(row.a)} − {shorten(row.b)}" for row in shown.itertuples()])


def _draw_intervals(axes: Axes, pairs: pd.DataFrame, margin: float | None, alpha: float) -> None:
    y = np.arange(len(pairs))
    difference, low, high, p = pairs[["difference", "low", "high", "p"]].to_numpy(dtype=float).T
    if margin:
        axes.axvspan(-margin, margin, color="#e4e7eb", linewidth=0)
    axes.axvline(0, color="black", linewidth=0.7)
    axes.hlines(y, low, high, color=COLOURS[0], linewidth=1.3)
    axes.scatter(difference, y, 22, np.where(p < alpha, COLOURS[0], "white"), edgecolors=COLOURS[0], zorder=3)
    axes.set_yticks(y, [str(label)[:70] for label in pairs.index])
    axes.set_ylim(len(pairs) - 0.4, -0.6)
    axes.use_sticky_edges = False


def critical_difference_diagram(comparison: Comparison) -> list[Picture]:
    """Draw the levels' mean ranks on one axis, with a bar across each subset, as in Demšar (2006)."""
    if comparison.friedman is None:
        return []
    ranks = comparison.friedman.iloc[::-1].reset_index(drop=True)
    n_levels, critical = len(ranks), ranks.critical_difference[0]
    labels = [f"{shorten(row.level)} ({row.mean_rank:.2f})" for row in ranks.itertuples()]
    subsets = ranks.assign(subset=ranks.subsets.str.split()).explode("subset").groupby("subset", sort=False).mean_rank
    spans = [(mean_ranks.min(), mean_ranks.max()) for _, mean_ranks in subsets if len(mean_ranks) > 1]
    first_label_y, half = 1 + 0.5 * len(spans), (n_levels + 1) // 2

    label_margin = inches_for(labels) * (n_levels - 1) / 4  # This converts inches to ranks, on an axis 4 inches long.
    grid = Panels([""], 1, (4 + 2 * inches_for(labels), 0.22 * (first_label_y + half + 2.5)), left=0, below=0)
    (axes,) = grid.axes
    axes.set(
        xlim=(1 - label_margin, max(n_levels + label_margin, 1 + critical)), ylim=(first_label_y + half - 0.4, -2.6)
    )
    axes.set_axis_off()
    axes.plot([1, n_levels], [0, 0], color="black", linewidth=1)
    for rank in range(1, n_levels + 1, 1 + n_levels // 20):
        axes.plot([rank, rank], [0, -0.25], color="black", linewidth=1)
        axes.text(rank, -0.35, str(rank), ha="center", va="bottom")
    axes.plot([1, 1 + critical], [-1.6, -1.6], color="black", linewidth=1, marker="|")
    axes.text(1, -1.85, f"critical difference, {critical:.2f}", va="bottom")
    for index, (rank, label) in enumerate(zip(ranks.mean_rank, labels, strict=True)):
        on_left = index < half
        y, x = first_label_y + (index if on_left else n_levels - 1 - index), 1 if on_left else n_levels
        axes.plot([rank, rank, x], [0, y, y], color="#59626d", linewidth=0.8)
        axes.text(x, y, f" {label} ", ha="right" if on_left else "left", va="center")
    for index, span in enumerate(spans, start=1):
        axes.plot(span, [0.5 * index] * 2, color=COLOURS[0], linewidth=3, solid_capstyle="round")
    caption = (
        f"Mean rank by {comparison.title} over {ranks.datasets[0]} datasets, where rank 1 is best. "
        "Ranks that are joined by a blue bar do not differ significantly."
    )
    return [grid.to_picture("critical-difference", caption)]
