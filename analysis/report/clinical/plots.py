"""Draws the figures of the clinical findings. Each has one panel, so that it stays legible on a phone."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from analysis.clinical.referral import FALSE_ALARM_RATES, RISKS, RULE
from analysis.clinical.results import Cell
from analysis.report.figures.canvas import COLOURS, Panels, Picture, inches_for, series_style, shorten
from analysis.report.figures.comparison_plots import forest_plot
from analysis.report.overview import Overview, TestSet

MAX_LINES = 4
MIN_ANSWERS_IN_A_BIN = 5
MAX_GRADES_LABELLED = 12
GALLERY_COLUMNS, IMAGES_IN_A_GALLERY = 4, 12
GUIDE: dict[str, Any] = {"color": "#8a929c", "linewidth": 0.8, "linestyle": ":"}
SQUARE, OBLONG = (2.7, 2.7), (2.7, 1.9)


@dataclass(frozen=True)
class ClinicalPlots:
    """The figures of one test set. Each method yields nothing if the findings do not allow its figure."""

    overview: Overview
    test_set: TestSet
    file_suffix: str

    def styles(self, cells: list[Cell]) -> dict[Cell, dict[str, Any]]:
        """Give each cell the colour that its level has in the other figures, unless two would then look alike."""
        results = self.overview.study
        places = [results.levels.index(getattr(cell, results.compare)) for cell in cells]
        if len({place % len(COLOURS) for place in places}) < len(cells):
            places = list(range(len(cells)))
        return {cell: series_style(place) for cell, place in zip(cells, places, strict=True)}

    def referral(self) -> Iterator[Picture]:
        curves, grade = self.overview.clinical.cells, self.overview.study.options.targets.refer_from
        if not (cells := [cell for cell in self.test_set.cells if curves[cell].roc is not None][:MAX_LINES]):
            return
        styles = self.styles(cells)
        lines = {shorten(self.overview.name_of(cell)): {"color": styles[cell]["color"]} for cell in cells}
        markers = {"own rule": "o", "target": "s"}
        legend = lines | {
            name: {"marker": marker, "color": "black", "linestyle": ""} for name, marker in markers.items()
        }
        grid = Panels([""], 1, SQUARE, legend=legend)
        (axes,) = grid.axes
        axes.plot([0, 1], [0, 1], **GUIDE)
        for cell in cells:
            colour = styles[cell]["color"]
            axes.plot([0, *FALSE_ALARM_RATES], np.append(0, np.asarray(curves[cell].roc)), color=colour, linewidth=1.3)
            for threshold, rows in self.overview.rows("referral", [cell]).query("unit == 'image'").groupby("threshold"):
                value, marker = rows.set_index("measure").value, markers["own rule" if threshold == RULE else "target"]
                axes.plot(1 - value["specificity"], value["sensitivity"], marker, color=colour, markersize=5)
        axes.set(xlim=(-0.02, 1), ylim=(0, 1.02))
        caption = f"ROC curves for referring images of grade {grade} or higher{self._which(cells)}."
        yield self._finish(grid, "roc", caption, "1 − specificity", "sensitivity")

        by_name = zip(lines, (curves[cell].decision for cell in cells), strict=False)
        if not (decisions := {name: curve for name, curve in by_name if curve is not None}):
            return
        grid = Panels([""], 1, SQUARE, legend={name: lines[name] for name in decisions} | {"refer all": GUIDE})
        (axes,) = grid.axes
        for name, (benefit, _) in decisions.items():
            axes.plot(RISKS, benefit, linewidth=1.3, **lines[name])
        of_all = next(iter(decisions.values()))[1]
        axes.plot(RISKS, of_all, **GUIDE)
        axes.axhline(0, color="black", linewidth=0.7)
        axes.set(xlim=(0, RISKS[-1]), ylim=(-0.1 * max(of_all[0], 0.05), 1.1 * max(of_all[0], 0.05)))
        caption = (
            "the net benefit of referring the images whose calibrated probability reaches each "
            f"risk{self._which(cells)}."
        )
        yield self._finish(grid, "net-benefit", caption, "risk that merits a referral", "net benefit")

    def calibration(self) -> Iterator[Picture]:
        for cell in self.overview.best_with("calibration", self.test_set)[:1]:
            curves, classes = self.overview.clinical.cells[cell], self.overview.classes(cell.dataset)
            legend = {f"from {shorten(classes[rank])}": series_style(n) for n, rank in enumerate(curves.cuts)}
            for scaling, by_cut in curves.reliability.items():
                grid = Panels([""], 1, SQUARE, legend=legend)
                (axes,) = grid.axes
                axes.plot([0, 1], [0, 1], **GUIDE)
                for number, (counts, predicted, observed) in enumerate(by_cut):
                    filled = counts >= MIN_ANSWERS_IN_A_BIN
                    axes.plot(predicted[filled], observed[filled], linewidth=1, **series_style(number))
                axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
                caption = (
                    f"reliability of {self.overview.name_of(cell)} {scaling} temperature scaling. Each line is for one "
                    f"grade or a higher one. Bins of fewer than {MIN_ANSWERS_IN_A_BIN} answers are not drawn."
                )
                yield self._finish(grid, f"reliability-{scaling}", caption, "predicted probability", "observed share")

    def ranges(self) -> Iterator[Picture]:
        if not (cells := self.overview.best_with("ranges", self.test_set)[:MAX_LINES]):
            return
        rows = self.overview.rows("ranges", cells[:1])
        step, labels = 1 + len(rows) // MAX_GRADES_LABELLED, [shorten(grade) for grade in rows.grade]
        is_slanted = max(map(len, labels)) > 3
        grid = Panels([""], 1, OBLONG, below=0.6 * inches_for(labels) if is_slanted else 0.35)
        (axes,) = grid.axes
        axes.axhline(rows.target.iloc[0], **GUIDE)
        axes.vlines(range(len(rows)), rows.low, rows.high, color=COLOURS[0], linewidth=1 if step == 1 else 0.4)
        fills = np.where(rows.too_few, "white", COLOURS[0])
        axes.scatter(range(len(rows)), rows.coverage, 20 / step, fills, edgecolors=COLOURS[0], zorder=3)
        slant: dict[str, Any] = {"rotation": 35, "ha": "right"} if is_slanted else {}
        axes.set_xticks(range(0, len(rows), step), labels[::step], **slant)
        axes.set(xlim=(-0.5, len(rows) - 0.5), ylim=(None, 1.01))
        caption = (
            f"coverage of the ranges of {rows.model.iloc[0]}, with confidence intervals. The dotted line is the target."
            + (" A hollow point had too few images for its own calibration." if rows.too_few.any() else "")
        )
        yield self._finish(grid, "coverage", caption, "true grade", "coverage")

        styles = self.styles(cells)
        grid = Panels([""], 1, OBLONG, legend={shorten(self.overview.name_of(cell)): styles[cell] for cell in cells})
        for cell, style in styles.items():
            rows = self.overview.rows("deferral", [cell])
            grid.axes[0].plot(100 * rows.share_passed_on, rows.value, linewidth=1.1, **style)
            if cell == cells[0]:
                grid.axes[0].fill_between(
                    100 * rows.share_passed_on, rows.low, rows.high, color=style["color"], alpha=0.15, linewidth=0
                )
        caption = (
            f"kappa on the images that are left after the least certain are passed to a person{self._which(cells)}. "
            f"The band is the confidence interval of {self.overview.name_of(cells[0])}."
        )
        yield self._finish(grid, "deferral", caption, "images passed on, %", "kappa on the rest")

    def subgroups(self) -> Iterator[Picture]:
        metric, results = self.overview.subgroup_metric, self.overview.study
        rows = self.overview.rows("subgroups", [self.test_set.best]).query("metric == @metric")
        if len(rows):
            labels = [f"{shorten(f'{row.attribute}: {row.subgroup}')} ({row.images:,})" for row in rows.itertuples()]
            grid = forest_plot({"": rows.set_axis(labels).assign(is_hollow=rows.small.to_numpy())})
            caption = (
                f"{results.title(metric)} of {rows.model.iloc[0]} in each subgroup, with {results.confidence} "
                f"confidence intervals. In brackets is the number of images. A hollow point marks a small subgroup."
            )
            yield self._finish(grid, "subgroups", caption, results.short_title(metric), "")

    def gallery(self, name: str, rows: pd.DataFrame, caption: str) -> Iterator[Picture]:
        """Draw the first of these images, if the user asked for pictures and the pixels are at hand."""
        find_pixels, rows = self.overview.study.find_pixels, rows.head(IMAGES_IN_A_GALLERY)
        if rows.empty or find_pixels is None:
            return
        if not (pixels := find_pixels(self.test_set.dataset, self.test_set.part, list(rows.image))):
            return
        titles = [f"image {row.number}\nlabel {row.label[:9]}, given {row.prediction[:9]}" for row in rows.itertuples()]
        shape = float(np.clip(pixels[0].shape[0] / pixels[0].shape[1], 0.4, 1.5))
        grid = Panels(titles, GALLERY_COLUMNS, (1.7, 1.7 * shape), left=0.08, below=0.02)
        for axes, image in zip(grid.axes, pixels, strict=True):
            axes.imshow(image)
            axes.title.set_fontsize(7)
            axes.set_axis_off()
        yield replace(self._finish(grid, name, caption, "", ""), shows_patients=True)

    def _which(self, cells: list) -> str:
        return f", for the {len(cells)} best models" if len(cells) < len(self.test_set.cells) else ""

    def _finish(self, grid: Panels, name: str, caption: str, x_label: str, y_label: str) -> Picture:
        return grid.to_picture(f"{name} {self.file_suffix}", f"{self.test_set.title}: {caption}", x_label, y_label)
