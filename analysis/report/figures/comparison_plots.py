"""Figures of the leading metric: its interactions, its differences and its ranks."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from analysis.report.answer import from_the_side_of
from analysis.report.comparison import Comparison
from analysis.report.figures.canvas import COLOURS, Panels, Picture, look, room_for, short

MOST_PANELS = 8
MOST_PAIRS = 15


def interaction_plot(comparison: Comparison) -> list[Picture]:
    results = comparison.results
    varying = [factor for factor in results.factors if results.runs[factor].nunique() > 1]
    inner = [factor for factor in varying if factor != results.dataset]
    if not varying or not comparison.model.n_runs:
        return []
    if inner and len(results.by_dataset()) <= MOST_PANELS:
        panels, across = results.by_dataset(), inner
    else:
        panels, across = {"": results.runs}, [results.dataset or varying[0]]
    ticks = list(results.runs[across].drop_duplicates().itertuples(index=False, name=None))
    labels = [short(" / ".join(tick)) for tick in ticks]
    grid = Panels(
        [short(name) for name in panels],
        columns=2,
        size=(float(np.clip(0.5 * len(ticks), 3.2, 9)), 2.4),
        left=0.7,
        below=0.55 * room_for(labels),
        legend={short(level): look(place) for place, level in enumerate(results.levels)},
    )
    for axes, runs in zip(grid.axes, panels.values(), strict=True):
        for place, level in enumerate(results.levels):
            cells = dict(iter(runs[runs[results.compare] == level].groupby(across)[comparison.metric]))
            means, sds = np.array([(cells[t].mean(), cells[t].std()) if t in cells else (np.nan,) * 2 for t in ticks]).T
            x = np.arange(len(ticks)) + 0.25 * (place / len(results.levels) - 0.5)
            axes.errorbar(x, means, sds, linewidth=1.1, elinewidth=0.7, **look(place))
        step = 1 + len(ticks) // 60
        axes.set_xticks(range(0, len(ticks), step), labels[::step], rotation=35, ha="right", rotation_mode="anchor")
        axes.locator_params("y", nbins=7)
        axes.set_xlim(-0.6, len(ticks) - 0.5)
    caption = (
        f"Mean {comparison.title}, with one standard deviation each way. Lines that cross suggest "
        f"that the better {results.compare} depends on the {' and '.join(across)}."
    )
    return [grid.picture("interaction", caption, y=short(comparison.metric))]


def interval_plot(comparison: Comparison) -> list[Picture]:
    """The paired tests' intervals where there are any, and Tukey's otherwise."""
    results = comparison.results
    if any(pairs.p.notna().any() for pairs in comparison.paired.values()):
        panels = {name: pairs.assign(p=pairs.p_holm) for name, pairs in comparison.paired.items()}
        test = "the paired t-test over seeds" if results.repeats_are_seeds else "the corrected paired t-test"
    elif comparison.tukey.pairs.p.notna().any():
        panels, test = {"": comparison.tukey.pairs}, "Tukey's test, which speaks of these images only"
    else:
        return []
    ranking = list(comparison.tukey.ranking.level[::-1])
    if len(panels) > MOST_PANELS:
        a, b = ranking[:2]
        rows = {name: from_the_side_of(a, pairs).loc[b] for name, pairs in panels.items()}
        panels = {f"{short(a)} − {short(b)}": pd.DataFrame(rows).T.sort_values("difference", ascending=False)}
    else:
        leaders = ranking if len(ranking) * (len(ranking) - 1) / 2 <= MOST_PAIRS else ranking[:1]
        panels = {short(name): _better_first(pairs, ranking, leaders) for name, pairs in panels.items()}

    first = next(iter(panels.values()))
    size = 2.9, max(0.5, 0.21 * len(first))
    grid = Panels(list(panels), columns=2, size=size, left=room_for([str(label) for label in first.index]), below=0.3)
    margin = results.margins.get(comparison.metric)
    for axes, pairs in zip(grid.axes, panels.values(), strict=True):
        _draw_intervals(axes, pairs, margin, results.alpha)
    caption = (
        f"Differences in {comparison.title} with {results.confidence} intervals, from {test}. A filled point is "
        "significant after adjustment for the number of pairs."
        + (f" The band is the margin of {margin:g}." if margin else "")
    )
    return [grid.picture("differences", caption, x=f"difference in {short(comparison.metric)}")]


def _better_first(pairs: pd.DataFrame, ranking: list[str], leaders: list[str]) -> pd.DataFrame:
    parts = [
        from_the_side_of(a, pairs).loc[ranking[place + 1 :]].rename(lambda b, a=a: f"{short(a)} − {short(b)}")
        for place, a in enumerate(leaders)
    ]
    return pd.concat(parts)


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
    if comparison.friedman is None:
        return []
    ranks = comparison.friedman.iloc[::-1].reset_index(drop=True)
    n_levels, critical = len(ranks), ranks.critical_difference[0]
    labels = [f"{short(row.level)} ({row.mean_rank:.2f})" for row in ranks.itertuples()]
    subsets = ranks.assign(subset=ranks.subsets.str.split()).explode("subset").groupby("subset", sort=False).mean_rank
    spans = [(found.min(), found.max()) for _, found in subsets if len(found) > 1]
    first_label, half = 1 + 0.5 * len(spans), (n_levels + 1) // 2

    side = room_for(labels) * (n_levels - 1) / 4  # in ranks, on an axis four inches long
    grid = Panels([""], 1, (4 + 2 * room_for(labels), 0.22 * (first_label + half + 2.5)), left=0, below=0)
    (axes,) = grid.axes
    axes.set(xlim=(1 - side, max(n_levels + side, 1 + critical)), ylim=(first_label + half - 0.4, -2.6))
    axes.set_axis_off()
    axes.plot([1, n_levels], [0, 0], color="black", linewidth=1)
    for rank in range(1, n_levels + 1, 1 + n_levels // 20):
        axes.plot([rank, rank], [0, -0.25], color="black", linewidth=1)
        axes.text(rank, -0.35, str(rank), ha="center", va="bottom")
    axes.plot([1, 1 + critical], [-1.6, -1.6], color="black", linewidth=1, marker="|")
    axes.text(1, -1.85, f"critical difference, {critical:.2f}", va="bottom")
    for place, (rank, label) in enumerate(zip(ranks.mean_rank, labels, strict=True)):
        on_left = place < half
        y, x = first_label + (place if on_left else n_levels - 1 - place), 1 if on_left else n_levels
        axes.plot([rank, rank, x], [0, y, y], color="#59626d", linewidth=0.8)
        axes.text(x, y, f" {label} ", ha="right" if on_left else "left", va="center")
    for place, span in enumerate(spans, start=1):
        axes.plot(span, [0.5 * place] * 2, color=COLOURS[0], linewidth=3, solid_capstyle="round")
    caption = (
        f"Mean rank by {comparison.title} over {ranks.datasets[0]} datasets; 1 is best. "
        "A bar joins those that the test does not separate."
    )
    return [grid.picture("critical-difference", caption)]
