"""Draw an explanation: the image that counts most under its map, and what each of the case's images adds."""

import io
from collections.abc import Sequence

import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure, FigureBase
from matplotlib.ticker import MaxNLocator, PercentFormatter

from orchestrator.models.explanation import Explanation

WIDTH, RUNNERS_UP = 9, 5


def draw_explanation(explanation: Explanation, names: Sequence[str], classes: list[str], title: str) -> bytes:
    """Return a PNG. `names` has one for each of the case's images."""
    images, first, changes = explanation.images, explanation.order[0], explanation.changes
    heights = {}  # of the rows that apply, in inches
    if changes is not None:
        heights["map"] = min(max(4 * images.shape[1] / images.shape[2], 2), 8) + 0.3
    if changes is not None and len(images) > 1:
        heights["runners-up"] = 2.2
    if changes is None or len(images) > 1:
        heights["shares"] = 3.2
    figure = Figure(figsize=(WIDTH, sum(heights.values()) + 0.3), layout="constrained")
    panels = figure.subfigures(len(heights), height_ratios=list(heights.values()), squeeze=False)
    rows = dict(zip(heights, panels.flat, strict=True))

    def caption(position: int) -> str:
        return f"{names[position]}\nshare {explanation.shares[position]:.1%}" if "shares" in rows else ""

    if changes is not None:
        _draw_map(rows["map"], images[first], changes, caption(first))
    if "runners-up" in rows:
        for axes in (strip := rows["runners-up"].subplots(1, RUNNERS_UP)):
            axes.set_axis_off()
        for axes, position in zip(strip, explanation.order[1:], strict=False):
            axes.imshow(images[position])
            axes.set_title(caption(position), fontsize=7, parse_math=False)
    if "shares" in rows:
        _draw_shares(rows["shares"], explanation, classes, names[first])
    figure.suptitle(title, parse_math=False)
    figure.savefig(file := io.BytesIO(), format="png", dpi=130)
    return file.getvalue()


def _draw_map(panel: FigureBase, pixels: np.ndarray, changes: np.ndarray, caption: str) -> None:
    """Draw the image as the model saw it, beside the same image under the map."""
    plain, marked = panel.subplots(1, 2)
    plain.imshow(pixels)
    plain.set_title(caption, fontsize=9, parse_math=False)
    marked.imshow(pixels.mean(axis=2), cmap="gray", vmin=0, vmax=255)
    # A small change stays pale, so that an image on which nothing matters does not look as if something did.
    largest = max(float(np.abs(changes).max()), 0.05)
    colours = ScalarMappable(Normalize(-largest, largest), "RdBu_r")
    # Where nothing changes, the map is transparent and does not hide the image.
    marked.imshow(colours.to_rgba(changes, alpha=0.8 * np.sqrt(np.abs(changes) / largest)), interpolation="bilinear")
    panel.colorbar(colours, ax=marked, label="lowers (blue) or raises (red)\nthe expected grade", shrink=0.8)
    for axes in (plain, marked):
        axes.set_axis_off()


def _draw_shares(panel: FigureBase, explanation: Explanation, classes: list[str], name_of_first: str) -> None:
    above, below = panel.subplots(2, sharex=True)
    positions, first = np.arange(len(explanation.shares)), explanation.order[0]
    above.vlines(positions, 0, explanation.shares, color="#4c5560")
    for axes, values in ((above, explanation.shares), (below, explanation.ranks_alone)):
        axes.plot(positions, values, ".", color="#4c5560")
        axes.plot(first, values[first], "o", color="#b2182b")
    above.set(ylabel="share", ylim=(0, 1.15 * explanation.shares.max()))
    above.yaxis.set_major_formatter(PercentFormatter(1))
    below.set_ylabel("grade alone")
    below.set_xlabel(f"the case's images in order (red: {name_of_first})", parse_math=False)
    below.xaxis.set_major_locator(MaxNLocator(integer=True))
    ranks = np.unique(np.linspace(0, len(classes) - 1, 5).round().astype(int))
    below.set_yticks(ranks, [classes[rank][:12] for rank in ranks], parse_math=False)
