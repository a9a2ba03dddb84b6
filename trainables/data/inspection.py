"""Check a dataset before training: find leaks between its parts, and draw a sample of its cases."""

import math
from collections.abc import Iterable

import numpy as np
from PIL import Image, ImageDraw

from analysis.errors import pluralize
from trainables.data.dataset import Dataset
from trainables.data.splits.split import Split

IMAGES_PER_LINE, CASES_PER_CLASS = 10, 4  # A class gets as many whole lines as these cases need.
TILE_HEIGHT, MAX_TILE_WIDTH, CAPTION_HEIGHT, GAP = 112, 224, 22, 4  # the layout of the contact sheet, in pixels
GAP_BETWEEN_CASES = 12


def leaked_share(keys: list[str] | None, splits: Iterable[Split]) -> float | None:
    """Return the share of scored images whose key also occurs among the images used in training.

    `keys` holds each image's group. The scored images are the test part, or the validation part
    if there is no test part. The share is averaged over the splits, and is None without keys or splits.
    """
    if keys is None:
        return None
    codes = np.unique(keys, return_inverse=True)[1]
    shares = [np.isin(codes[split.scored], codes[split.seen]).mean() for split in splits]
    return float(np.mean(shares)) if shares else None


def contact_sheet(dataset: Dataset, classes: list[str]) -> Image.Image:
    """Draw a few cases of each class, each as its packed images from left to right.

    A line has room for ten images. A larger case shows ten of its own, evenly spread and in their order.
    """
    samples, offsets = dataset.samples, dataset.samples.offsets
    images_per_case = min(np.diff(offsets).max(), IMAGES_PER_LINE)
    cases_per_line = IMAGES_PER_LINE // images_per_case
    n_lines = math.ceil(CASES_PER_CLASS / cases_per_line)
    scale = min(TILE_HEIGHT / dataset.size[0], MAX_TILE_WIDTH / dataset.size[1])
    tile_height, tile_width = (max(1, round(side * scale)) for side in dataset.size)
    resampling = Image.Resampling.NEAREST if scale >= 1 else Image.Resampling.BILINEAR
    # The images of one case lie closer together than two cases do.
    gap = GAP if images_per_case == 1 else GAP_BETWEEN_CASES
    case_width, case_height = images_per_case * (tile_width + 1) - 1 + gap, tile_height + gap
    class_height = CAPTION_HEIGHT + n_lines * case_height
    sheet = Image.new("RGB", (GAP + cases_per_line * case_width, len(classes) * class_height), "white")
    for label, name in enumerate(classes):
        rows, top = np.flatnonzero(samples.labels == label), label * class_height
        caption = f"{name} ({pluralize(len(rows), samples.unit)})"
        ImageDraw.Draw(sheet).text((GAP, top + 2), caption, fill="black", font_size=15)
        for place, row in enumerate(_evenly_spread(rows, n_lines * cases_per_line)):
            line, column = divmod(place, cases_per_line)
            for position, index in enumerate(_evenly_spread(np.arange(*offsets[row : row + 2]), images_per_case)):
                tile = Image.fromarray(dataset.images[index]).resize((tile_width, tile_height), resampling)
                left = GAP + column * case_width + position * (tile_width + 1)
                sheet.paste(tile, (left, top + CAPTION_HEIGHT + line * case_height))
    return sheet


def _evenly_spread(items: np.ndarray, count: int) -> np.ndarray:
    """Return at most `count` items, from the first to the last."""
    return items[np.linspace(0, len(items) - 1, min(len(items), count)).round().astype(int)]
