"""Draws figures of one dataset's runs: learning curves, times, confusion matrices and predicted probabilities."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator, MultipleLocator

from analysis.report.figures.canvas import (
    COLOURS,
    INK,
    Panels,
    Picture,
    add_legend,
    file_suffixes,
    inches_for,
    level_colours,
    level_style,
    shorten,
)
from analysis.scoring.details import PROBABILITY_BINS, RunDetails
from analysis.studies.study import Study
from analysis.wording.findings import Finding

MAX_DATASETS_DRAWN = 8
MAX_COLUMNS = 4
MAX_CLASSES_WITH_NUMBERS = 10  # A larger confusion matrix is drawn in colours only.
HISTOGRAM_BARS = 20
SLANTED: dict[str, Any] = {"rotation": 45, "ha": "right"}


def run_plots(study: Study) -> Iterator[Picture]:
    datasets = study.by_dataset()
    drawn = list(datasets)[:MAX_DATASETS_DRAWN]
    for name, suffix in zip(drawn, file_suffixes(drawn), strict=True):
        yield from DatasetPlots(study, name, datasets[name], suffix).pictures()


@dataclass(frozen=True)
class DatasetPlots:
    study: Study
    dataset: str
    runs: pd.DataFrame
    file_suffix: str  # added to each figure's file name, to tell the datasets apart

    def pictures(self) -> Iterator[Picture]:
        """Yield every figure for which the runs have the data."""
        details = self._details(self.runs)
        if any({"train_loss", "val_loss"} <= run.curves.keys() for run in details):
            yield self._loss_curves()
        if terms := {cell: names for cell, runs in self._runs_by_cell().items() if (names := self._terms(runs))}:
            yield self._term_curves(terms)
        for curve, title in (("val_qwk", "kappa"), ("val_log_loss", "log loss")):
            if any(np.isfinite(run.curves.get(curve, [])).any() for run in details):
                yield self._validation_curves(curve, title)
        has_times = "seconds" in self.runs and "seconds" not in self.study.all_factors
        if has_times and not self.study.has_shared_times and self.runs.seconds.notna().any():
            yield self._training_times()
        if len({run.confusion.shape for run in details if run.confusion is not None}) == 1:
            yield self._confusion_matrices()
        if any(run.class_histograms is not None for run in details):
            yield self._true_class_probabilities()
            yield self._class_probabilities()

    def _loss_curves(self) -> Picture:
        grid = self._training_and_validation([(cell, runs, "") for cell, runs in self._runs_by_cell().items()])
        caption = Finding("loss_curves_figure", dataset=self.dataset)
        return grid.to_picture(f"loss-curves {self.file_suffix}", caption, "epoch", "loss")

    def _term_curves(self, terms: dict[str, list[str]]) -> Picture:
        cells = self._runs_by_cell()
        panels = [(f"{cell}\n{shorten(name)}", cells[cell], f".{name}") for cell in terms for name in terms[cell]]
        caption = Finding("loss_terms_figure", dataset=self.dataset)
        grid = self._training_and_validation(panels)
        return grid.to_picture(f"loss-terms {self.file_suffix}", caption, "epoch", "term of the loss")

    def _terms(self, runs: pd.DataFrame) -> list[str]:
        """Return the names of the terms of these runs' loss, whose curves are named like `train_loss.contrast`."""
        curves = (curve.partition(".") for run in self._details(runs) for curve in run.curves)
        return list(dict.fromkeys(term for _, _, term in curves if term))

    def _training_and_validation(self, panels: list[tuple[str, pd.DataFrame, str]]) -> Panels:
        """Draw two curves in each panel, which is given as its title, its runs, and the ending of the curves' names."""
        legend = {"training": {"color": INK}, "validation": {"color": INK, "linestyle": "--"}}
        titles = [title for title, _, _ in panels]
        grid = Panels(titles, self._n_columns, (1.6, 1.1), left=0.72, below=0.28, legend=legend)
        for axes, (_, runs, ending) in zip(grid.axes, panels, strict=True):
            for curve, dash in {"train_loss": "-", "val_loss": "--"}.items():
                epochs, means = self._mean_curve(runs, curve + ending)
                axes.plot(epochs, means, dash, color=self._colour(runs), linewidth=1.2, marker=".", markersize=2)
            axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
        return grid

    def _validation_curves(self, curve: str, title: str) -> Picture:
        panels = []  # As many levels share one as there are colours.
        for name, runs in self._runs_by_panel(self.study.factors_within_dataset).items():
            batch = runs[self.study.compare].map(self.study.whole.levels.index) // len(COLOURS)
            panels += [(name, of_batch) for _, of_batch in runs.groupby(batch)]
        right = 0.45 + inches_for(list(map(shorten, self.study.levels)))
        grid = Panels([name for name, _ in panels], 2, (2.6, 1.9), right=right)
        for axes, (_, runs) in zip(grid.axes, panels, strict=True):
            legend = {}
            for level, level_runs in runs.groupby(self.study.compare, sort=False):
                epochs, means = self._mean_curve(level_runs, curve)
                legend[shorten(level)] = style = level_style(self.study, str(level))
                axes.plot(epochs, means, linewidth=1.2, markevery=1 + len(epochs) // 8, **style)
            add_legend(axes, legend, loc="upper left", bbox_to_anchor=(1, 1))
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        caption = Finding("val_qwk_figure" if curve == "val_qwk" else "val_log_loss_figure", dataset=self.dataset)
        return grid.to_picture(f"{curve} {self.file_suffix}", caption, "epoch", f"validation {title}")

    def _training_times(self) -> Picture:
        panels, levels = self._runs_by_panel(self.study.factors_within_dataset), self.study.levels
        labels, colours = [shorten(level) for level in levels], level_colours(self.study, levels)
        grid = Panels(list(panels), 2, (2.8, max(0.4, 0.18 * len(levels))), left=inches_for(labels), below=0.3)
        for axes, runs in zip(grid.axes, panels.values(), strict=True):
            seconds = runs.groupby(self.study.compare).seconds.agg(["mean", "std"]).reindex(levels).fillna(0)
            axes.barh(range(len(levels)), seconds["mean"], xerr=seconds["std"], color=colours, error_kw={"lw": 0.7})
            axes.set_yticks(range(len(levels)), labels)
        longest = max(axes.get_xlim()[1] for axes in grid.axes)
        for axes in grid.axes:
            axes.set(xlim=(0, longest), ylim=(len(levels) - 0.4, -0.6))
        caption = Finding("training_times_figure", dataset=self.dataset)
        return grid.to_picture(f"training-times {self.file_suffix}", caption, "seconds")

    def _confusion_matrices(self) -> Picture:
        cells = self._runs_by_cell()
        matrices_by_cell = [
            [run.confusion for run in self._details(runs) if run.confusion is not None] for runs in cells.values()
        ]
        names = self._class_names(next(len(matrices[0]) for matrices in matrices_by_cell if matrices))
        step, slanted = 1 + len(names) // 12, max(map(len, names)) > 2
        label_inches = inches_for(names)
        grid = Panels(
            list(cells),
            self._n_columns,
            (1.55, 1.55),
            left=label_inches + 0.1,
            below=0.75 * label_inches if slanted else 0.25,
            share_scales=all(matrices_by_cell),
        )
        for axes, matrices in zip(grid.axes, matrices_by_cell, strict=True):
            if not matrices:
                axes.set_axis_off()
                continue
            total = np.sum(matrices, axis=0)
            shares = total / np.maximum(total.sum(axis=1, keepdims=True), 1e-12)
            axes.imshow(shares, cmap="Greys", vmin=0, vmax=1, interpolation="none")
            ticks = range(0, len(names), step)
            if axes.yaxis.get_visible():
                axes.set_yticks(ticks, names[::step], fontsize=7)
            if axes.xaxis.get_visible():
                axes.set_xticks(ticks, names[::step], fontsize=7, **(SLANTED if slanted else {}))
            axes.tick_params(length=0)
            axes.spines[:].set_visible(False)
            for row, column in np.argwhere(total > 0) if len(names) <= MAX_CLASSES_WITH_NUMBERS else []:
                colour = "white" if shares[row, column] > 0.55 else "black"
                size = min(6.5, 150 / len(names) / max(len(f"{total.max():.0f}"), 3))
                axes.text(column, row, f"{total[row, column]:.0f}", ha="center", va="center", size=size, color=colour)
        caption = Finding("confusion_figure", dataset=self.dataset)
        return grid.to_picture(f"confusion {self.file_suffix}", caption, "predicted class", "true class")

    def _true_class_probabilities(self) -> Picture:
        histograms = self._sum_histograms("true_class_histogram")
        grid = Panels(list(map(shorten, histograms)), self._n_columns, (1.6, 1.2), below=0.28, share_scales=True)
        bars = [counts.reshape(HISTOGRAM_BARS, -1).sum(axis=1) / counts.sum() for counts in histograms.values()]
        for axes, shares, colour in zip(grid.axes, bars, level_colours(self.study, histograms), strict=True):
            axes.stairs(shares, np.linspace(0, 1, HISTOGRAM_BARS + 1), fill=True, color=colour)
            axes.set(xlim=(0, 1), ylim=(0, 1.05 * np.max(bars)))
            axes.xaxis.set_major_locator(MultipleLocator(0.5))
        caption = Finding("true_class_probability_figure", dataset=self.dataset)
        return grid.to_picture(
            f"true-class-probability {self.file_suffix}",
            caption,
            "probability of the true class",
            f"share of {self.study.unit}s",
        )

    def _class_probabilities(self) -> Picture:
        histograms = self._sum_histograms("class_histograms")
        names = self._class_names(len(next(iter(histograms.values()))))
        grid = Panels(
            list(map(shorten, histograms)),
            self._n_columns,
            (max(1.6, 0.12 * len(names)), 1.4),
            below=0.75 * inches_for(names),
            share_scales=True,
        )
        for axes, (level, by_class) in zip(grid.axes, histograms.items(), strict=True):
            x, (lowest, low, median, high, highest) = np.arange(len(names)), np.array(list(map(_quantiles, by_class))).T
            colour, width = level_style(self.study, level)["color"], max(6, min(12, 70 / len(names)))
            axes.vlines(x, lowest, highest, INK, linewidth=0.8)
            axes.vlines(x, low, high, colour, linewidth=width)
            axes.plot(x, median, "_", color="black", markersize=width + 2)
            axes.set(xlim=(-0.5, len(names) - 0.5), ylim=(-0.02, 1.02))
            if axes.xaxis.get_visible():
                axes.set_xticks(x, names, fontsize=7, **SLANTED)
        caption = Finding("class_probabilities_figure", dataset=self.dataset)
        return grid.to_picture(f"class-probabilities {self.file_suffix}", caption, "class", "probability")

    @property
    def _n_columns(self) -> int:
        return min(MAX_COLUMNS, len(self.study.levels)) if len(self.study.levels) > 1 else MAX_COLUMNS

    def _runs_by_cell(self) -> dict[str, pd.DataFrame]:
        return self._runs_by_panel([*self.study.factors_within_dataset, self.study.compare])

    def _runs_by_panel(self, factors: list[str]) -> dict[str, pd.DataFrame]:
        """Divide the runs into panels by `factors`. The keys are the panels' titles, in order of first appearance."""
        if not factors:
            return {"": self.runs}
        ordered = self.runs.sort_values(factors, key=lambda column: pd.Series(pd.factorize(column)[0], column.index))
        return {"\n".join(map(shorten, key)): runs for key, runs in ordered.groupby(factors, sort=False)}

    def _colour(self, runs_of_one_level: pd.DataFrame) -> str:
        return level_style(self.study, runs_of_one_level[self.study.compare].iloc[0])["color"]

    def _details(self, runs: pd.DataFrame) -> list[RunDetails]:
        return [self.study.details[row] for row in runs.index if row in self.study.details]

    def _sum_histograms(self, histogram: str) -> dict[str, np.ndarray]:
        """Add up the named histogram over the runs of each level."""
        by_level = {
            str(level): [counts for run in self._details(runs) if (counts := getattr(run, histogram)) is not None]
            for level, runs in self.runs.groupby(self.study.compare, sort=False)
        }
        return {level: np.sum(counts, axis=0) for level, counts in by_level.items() if counts}

    def _mean_curve(self, runs: pd.DataFrame, curve: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the epochs, and the mean at each epoch over the runs that reached it."""
        curves = [run.curves[curve] for run in self._details(runs) if curve in run.curves]
        by_epoch = np.array(list(zip_longest(*curves, fillvalue=np.nan)), float, ndmin=2)
        means = pd.DataFrame(by_epoch).mean(axis=1).to_numpy()
        return np.arange(1, len(means) + 1), means

    def _class_names(self, n_classes: int) -> list[str]:
        return [shorten(name) for name in self.study.class_names(self.dataset, n_classes)]


def _quantiles(counts: np.ndarray) -> np.ndarray:
    """Return the 5th, 25th, 50th, 75th and 95th percentiles of a histogram over 0 to 1, to within half a bin."""
    bins = np.searchsorted(counts.cumsum(), np.array([0.05, 0.25, 0.5, 0.75, 0.95]) * counts.sum())
    return (bins + 0.5) / PROBABILITY_BINS
