"""Figures of one dataset's runs: curves, times, confusion matrices and predicted probabilities."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator

from analysis.report.figures.canvas import COLOURS, Panels, Picture, look, room_for, short
from analysis.results.results import Results
from analysis.scoring.details import PROBABILITY_BINS, RunDetails

MOST_COLUMNS = 4
MOST_CLASSES_WITH_NUMBERS = 10
HISTOGRAM_BARS = 20


@dataclass(frozen=True)
class DatasetPlots:
    results: Results
    dataset: str
    runs: pd.DataFrame
    file_suffix: str

    def pictures(self) -> Iterator[Picture]:
        details = self._details(self.runs)
        if any({"train_loss", "val_loss"} <= each.curves.keys() for each in details):
            yield self._loss_curves()
        for curve, title in (("val_qwk", "kappa"), ("val_log_loss", "log loss")):
            if any(np.isfinite(each.curves.get(curve, [])).any() for each in details):
                yield self._validation_curves(curve, title)
        if "seconds" in self.runs and "seconds" not in self.results.all_factors and self.runs.seconds.notna().any():
            yield self._training_times()
        if len({each.confusion.shape for each in details if each.confusion is not None}) == 1:
            yield self._confusion_matrices()
        if any(each.class_histograms is not None for each in details):
            yield self._true_class_probabilities()
            yield self._class_probabilities()

    def _loss_curves(self) -> Picture:
        styles: dict[str, dict] = {
            "train_loss": {"color": COLOURS[0]},
            "val_loss": {"color": COLOURS[5], "linestyle": "--"},
        }
        cells = self._cells()
        legend = dict(zip(["training", "validation"], styles.values(), strict=True))
        grid = Panels(list(cells), self._columns, (1.6, 1.1), left=0.72, below=0.28, legend=legend)
        for axes, runs in zip(grid.axes, cells.values(), strict=True):
            for curve, style in styles.items():
                axes.plot(*self._mean_curve(runs, curve), linewidth=1.2, marker=".", markersize=2, **style)
            axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
        caption = "loss curves. Each point is the mean of the runs that reached that epoch; losses differ in scale."
        return self._picture(grid, "loss-curves", caption, "epoch", "loss")

    def _validation_curves(self, curve: str, title: str) -> Picture:
        together = len(self.results.levels) <= len(COLOURS)  # more curves than colours get a panel each
        groups = self._groups(self.results.factors_within_dataset) if together else self._cells()
        grid = (
            Panels(list(groups), 3, (2.6, 1.9), legend=self._legend)
            if together
            else Panels(list(groups), self._columns, (1.6, 1.1))
        )
        for axes, runs in zip(grid.axes, groups.values(), strict=True):
            for level, of_level in runs.groupby(self.results.compare, sort=False):
                epochs, means = self._mean_curve(of_level, curve)
                style = look(self.results.levels.index(level) if together else 0)
                axes.plot(epochs, means, linewidth=1.2, markevery=1 + len(epochs) // 8, **style)
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        caption = f"validation {title}. Each point is the mean of the runs that reached that epoch."
        return self._picture(grid, curve, caption, "epoch", f"validation {title}")

    def _training_times(self) -> Picture:
        groups, levels = self._groups(self.results.factors_within_dataset), self.results.levels
        labels = [short(level) for level in levels]
        grid = Panels(list(groups), 2, (2.8, max(0.4, 0.18 * len(levels))), left=room_for(labels), below=0.3)
        for axes, runs in zip(grid.axes, groups.values(), strict=True):
            seconds = runs.groupby(self.results.compare).seconds.agg(["mean", "std"]).reindex(levels).fillna(0)
            axes.barh(range(len(levels)), seconds["mean"], xerr=seconds["std"], color=COLOURS[4], error_kw={"lw": 0.7})
            axes.set_yticks(range(len(levels)), labels)
        longest = max(axes.get_xlim()[1] for axes in grid.axes)
        for axes in grid.axes:
            axes.set(xlim=(0, longest), ylim=(len(levels) - 0.4, -0.6))
        caption = "mean training time, with one standard deviation each way."
        return self._picture(grid, "training-times", caption, "seconds")

    def _confusion_matrices(self) -> Picture:
        cells = self._cells()
        found = [
            [each.confusion for each in self._details(runs) if each.confusion is not None] for runs in cells.values()
        ]
        names = self._class_names(next(len(matrices[0]) for matrices in found if matrices))
        step, slanted = 1 + len(names) // 12, max(map(len, names)) > 2
        room = room_for(names)
        grid = Panels(list(cells), self._columns, (1.55, 1.55), left=room + 0.1, below=0.75 * room if slanted else 0.25)
        for axes, matrices in zip(grid.axes, found, strict=True):
            if not matrices:
                axes.set_axis_off()
                continue
            total = np.sum(matrices, axis=0)
            shares = total / np.maximum(total.sum(axis=1, keepdims=True), 1e-12)
            axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, interpolation="none")
            ticks = range(0, len(names), step)
            axes.set_yticks(ticks, names[::step], fontsize=7)
            axes.set_xticks(
                ticks, names[::step], fontsize=7, rotation=45 * slanted, ha="right" if slanted else "center"
            )
            axes.tick_params(length=0)
            axes.spines[:].set_visible(False)
            for row, column in np.argwhere(shares >= 0.005) if len(names) <= MOST_CLASSES_WITH_NUMBERS else []:
                colour = "white" if shares[row, column] > 0.55 else "black"
                axes.text(
                    column, row, f"{100 * shares[row, column]:.0f}", ha="center", va="center", size=6.5, color=colour
                )
        caption = "mean confusion matrices, in per cent of each true class. Blank is under a half."
        return self._picture(grid, "confusion", caption, "predicted class", "true class")

    def _true_class_probabilities(self) -> Picture:
        histograms = self._summed("true_class_histogram")
        grid = Panels(list(histograms), self._columns, (1.6, 1.2), below=0.28)
        bars = [counts.reshape(HISTOGRAM_BARS, -1).sum(axis=1) / counts.sum() for counts in histograms.values()]
        for axes, shares in zip(grid.axes, bars, strict=True):
            axes.stairs(shares, np.linspace(0, 1, HISTOGRAM_BARS + 1), fill=True, color=COLOURS[0])
            axes.set(xlim=(0, 1), ylim=(0, 1.05 * np.max(bars)), xticks=[0, 0.5, 1])
        caption = "the probability given to the true class, over the scored images of all runs."
        return self._picture(
            grid, "true-class-probability", caption, "probability of the true class", "share of images"
        )

    def _class_probabilities(self) -> Picture:
        histograms = self._summed("class_histograms")
        names = self._class_names(len(next(iter(histograms.values()))))
        grid = Panels(list(histograms), self._columns, (max(1.6, 0.12 * len(names)), 1.4), below=0.75 * room_for(names))
        for axes, by_class in zip(grid.axes, histograms.values(), strict=True):
            boxes = [
                dict(zip(["whislo", "q1", "med", "q3", "whishi"], _quantiles(each), strict=True)) for each in by_class
            ]
            axes.bxp(boxes, showfliers=False, medianprops={"color": COLOURS[5]})
            axes.set_xticks(range(1, len(names) + 1), names, rotation=45, ha="right", fontsize=7)
            axes.set_ylim(-0.02, 1.02)
        caption = "the probability given to each class, over the scored images of all runs. Whiskers reach 5% and 95%."
        return self._picture(grid, "class-probabilities", caption, "class", "probability")

    @property
    def _columns(self) -> int:
        return min(MOST_COLUMNS, len(self.results.levels)) if len(self.results.levels) > 1 else MOST_COLUMNS

    @property
    def _legend(self) -> dict[str, dict]:
        return {short(level): look(place) for place, level in enumerate(self.results.levels)}

    def _cells(self) -> dict[str, pd.DataFrame]:
        return self._groups([*self.results.factors_within_dataset, self.results.compare])

    def _groups(self, factors: list[str]) -> dict[str, pd.DataFrame]:
        """By title, in the order in which the levels first appear."""
        if not factors:
            return {"": self.runs}
        ordered = self.runs.sort_values(factors, key=lambda column: pd.Series(pd.factorize(column)[0], column.index))
        return {"\n".join(map(short, key)): runs for key, runs in ordered.groupby(factors, sort=False)}

    def _details(self, runs: pd.DataFrame) -> list[RunDetails]:
        return [self.results.details[row] for row in runs.index if row in self.results.details]

    def _summed(self, histogram: str) -> dict[str, np.ndarray]:
        found = {
            title: [counts for each in self._details(runs) if (counts := getattr(each, histogram)) is not None]
            for title, runs in self._groups([self.results.compare]).items()
        }
        return {title: np.sum(counts, axis=0) for title, counts in found.items() if counts}

    def _mean_curve(self, runs: pd.DataFrame, curve: str) -> tuple[np.ndarray, np.ndarray]:
        curves = [pd.Series(each.curves[curve]) for each in self._details(runs) if curve in each.curves]
        means = pd.DataFrame(dict(enumerate(curves))).mean(axis=1)
        return np.arange(1, len(means) + 1), means.to_numpy(dtype=float)

    def _class_names(self, n_classes: int) -> list[str]:
        known = self.results.datasets.get(self.dataset)
        return [short(name) for name in (known.classes if known else range(n_classes))]

    def _picture(self, grid: Panels, name: str, caption: str, x: str, y: str = "") -> Picture:
        titled = f"{self.dataset}: {caption}" if self.dataset else caption[0].upper() + caption[1:]
        return grid.picture(f"{name} {self.file_suffix}", titled, x, y)


def _quantiles(counts: np.ndarray) -> np.ndarray:
    """At 5, 25, 50, 75 and 95 per cent, to within half a bin."""
    bins = np.searchsorted(counts.cumsum(), np.array([0.05, 0.25, 0.5, 0.75, 0.95]) * counts.sum())
    return (bins + 0.5) / PROBABILITY_BINS
