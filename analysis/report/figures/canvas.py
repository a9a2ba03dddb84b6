"""Provides what all figures share: their style, a grid of panels, and saving as PNG and PDF."""

import io
import math
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from analysis.studies.study import Study
from analysis.wording.findings import Finding

# These colours belong to the compared levels. The first six are Okabe and Ito's, which colour-blind readers can tell
# apart. Further levels repeat the colours with other markers, which also serve in black and white.
COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#6a3d9a", "#8c6d31"]
MARKERS = "os^DvP*"
INK, FAINT = "#3b434c", "#e4e7eb"  # for whatever is not about one level
INCHES_PER_CHARACTER = 0.075
GAP = 0.3  # inches between panels that share their scales
MAX_LABEL_LENGTH = 32
STYLE: dict[Any, Any] = {
    "font.size": 8.5,
    "axes.titlesize": 9,
    "axes.titley": 1.0,  # A fixed position saves matplotlib a slow search for one.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "legend.frameon": False,
    "text.parse_math": False,  # A name with two dollar signs must not be read as a formula.
    "pdf.fonttype": 42,  # This embeds TrueType fonts, because publishers refuse Type 3 fonts.
}


@dataclass(frozen=True)
class Picture:
    """A finished figure in both file formats."""

    name: str  # its file name, without the extension
    caption: Finding
    width_inches: float
    png: bytes
    pdf: bytes
    shows_patients: bool = False
    of_all_conditions: bool = False  # If not, its caption must name the main condition.


@contextmanager
def report_style() -> Iterator[None]:
    """Apply the report's style in place of the user's matplotlib settings, and silence warnings of missing glyphs."""
    with matplotlib.rc_context({**matplotlib.rcParamsDefault, "backend": "agg", **STYLE}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def level_style(study: Study, level: str) -> dict[str, Any]:
    """Return the colour and marker that a level, usually a method, has in every figure."""
    place = study.whole.levels.index(level)
    return {"color": COLOURS[place % len(COLOURS)], "marker": MARKERS[place % len(MARKERS)], "markersize": 4.5}


def level_colours(study: Study, levels: Iterable[str]) -> list[str]:
    return [level_style(study, level)["color"] for level in levels]


def file_suffixes(names: Sequence[str]) -> list[str]:
    """Return what tells these datasets' files apart.

    Unusual names could be reduced to the same, so those get numbers.
    """
    are_plain = all(re.fullmatch(r"[a-z0-9]+([_-][a-z0-9]+)*|", name) and len(name) < 40 for name in names)
    is_enough = are_plain and len(set(names)) == len(names)
    return [name if is_enough else f"{number} {name}" for number, name in enumerate(names, start=1)]


def shorten(label: object) -> str:
    """Put a label on one line, and replace its middle with an ellipsis if it is too long."""
    text = " ".join(str(label).split())
    return text if len(text) <= MAX_LABEL_LENGTH else f"{text[: MAX_LABEL_LENGTH - 13]}…{text[-12:]}"


def inches_for(labels: Sequence[str]) -> float:
    return 0.25 + INCHES_PER_CHARACTER * max(map(len, labels), default=0)


def add_legend(owner: Figure | Axes, styles: dict[str, dict[str, Any]], **place: Any) -> None:
    # The labels are set afterwards, because matplotlib hides a label that starts with an underscore.
    handles = [Line2D([], [], **style) for style in styles.values()]
    box = owner.legend(handles, ["x"] * len(styles), borderaxespad=0, **place)
    for text, label in zip(box.get_texts(), styles, strict=True):
        text.set_text(label)


class Panels:
    """A figure with one panel for each title, arranged in a grid.

    `size` is a panel's width and height, and `left`, `below` and `right` are the space for its labels, all in inches.
    The layout is computed here because matplotlib's layout engines would double the time that a report takes.

    Panels that `share_scales` have ticks only at the edges of the grid, since ticks take most of the time to draw.
    """

    def __init__(
        self,
        titles: Sequence[str],
        columns: int,
        size: tuple[float, float],
        left: float = 0.55,
        below: float = 0.35,
        legend: dict[str, dict[str, Any]] | None = None,
        right: float = 0,
        share_scales: bool = False,
    ) -> None:
        columns = min(columns, len(titles))
        rows, above = math.ceil(len(titles) / columns), 0.12 + 0.16 * max(len(title.splitlines()) for title in titles)
        step_x, step_y = (
            size[0] + right + (GAP if share_scales else left),
            above + size[1] + (0 if share_scales else below),
        )
        width = 0.45 + left + size[0] + right + (columns - 1) * step_x
        legend_columns = max(1, int(width / (0.35 + inches_for(list(legend or [""])))))
        legend_height = 0.2 * math.ceil(len(legend or []) / legend_columns)
        height = 0.3 + legend_height + above + size[1] + below + (rows - 1) * step_y
        self.figure = Figure((width, height))
        self.axes: list[Axes] = []
        for index, title in enumerate(titles):
            row, column = divmod(index, columns)
            x, y = 0.25 + left + column * step_x, 0.25 + below + (rows - 1 - row) * step_y
            self.axes.append(axes := self.figure.add_axes((x / width, y / height, size[0] / width, size[1] / height)))
            axes.set_title(title)
            axes.locator_params(nbins=4)
            for axis, is_at_edge in ((axes.xaxis, index + columns >= len(titles)), (axes.yaxis, column == 0)):
                axis.set_visible(is_at_edge or not share_scales)
                axis.set_label_coords(0, 0)  # The label is empty, but matplotlib would measure every tick to place it.
        if legend:
            add_legend(self.figure, legend, loc="upper center", ncols=legend_columns)

    def to_picture(self, name: str, caption: Finding, x_label: str = "", y_label: str = "") -> Picture:
        """Add the axis labels that all panels share, and render the figure."""
        width, height = self.figure.get_size_inches()
        self.figure.text(0.5 + 0.3 / width, 0.08 / height, x_label, ha="center", va="bottom")
        self.figure.text(0.06 / width, 0.5, y_label, ha="left", va="center", rotation=90)
        png, pdf = io.BytesIO(), io.BytesIO()
        self.figure.savefig(png, format="png", dpi=min(160, 8000 / height))
        self.figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
        return Picture(
            re.sub(r"[^A-Za-z0-9_]+", "-", name).strip("-")[:80], caption, width, png.getvalue(), pdf.getvalue()
        )
