"""Check a dataset before training: find leaks between its parts, and draw a sample of its images."""

import re
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from PIL import Image, ImageDraw

from analysis.errors import EXAMPLES_SHOWN, abbreviate_list
from analysis.tabular.cells import is_blank
from trainables.data.dataset import Dataset
from trainables.data.splits import Split

DAMAGED_ID = re.compile(r"#\S+[!?]|\d([.,]\d+)?e\+\d+", re.IGNORECASE)  # such as #REF! and 1.23E+11
IMAGES_PER_CLASS = 10
TILE_HEIGHT, MAX_TILE_WIDTH, CAPTION_HEIGHT, GAP = 112, 224, 22, 4  # the layout of the contact sheet, in pixels


def group_warnings(groups: list[str]) -> list[str]:
    """Return a message for each sign that the groups may not be the patients."""
    messages = []
    if similar := similar_names(groups):
        examples = abbreviate_list((" and ".join(map(repr, names)) for names in similar), EXAMPLES_SHOWN, "; ")
        messages.append(
            f"some groups look alike, but count as different patients ({examples}). If they are the same, write "
            "them in one way, or their images can be in both training and test parts."
        )
    if damaged := [repr(name) for name in dict.fromkeys(groups) if is_blank(name) or DAMAGED_ID.fullmatch(name)]:
        messages.append(
            f"some groups look like blanks, or like ids that a spreadsheet has changed "
            f"({abbreviate_list(damaged, EXAMPLES_SHOWN)}). All the images with one such name count as one patient."
        )
    if groups and len(set(groups)) == len(groups):
        messages.append("every group has one image, so grouping changes nothing. Is it the right column or pattern?")
    return messages


def similar_names(groups: list[str]) -> list[list[str]]:
    """Return the sets of names that differ only in leading zeros, spaces or punctuation, such as 007 and 7."""
    by_letters_and_numbers = defaultdict(list)
    for name in dict.fromkeys(groups):
        pieces = re.findall(r"\d+|[^\W\d_]", name.casefold())
        by_letters_and_numbers[tuple(piece.lstrip("0") for piece in pieces)].append(name)
    return [names for names in by_letters_and_numbers.values() if len(names) > 1]


def leaked_share(keys: list[str] | None, splits: Iterable[Split]) -> float | None:
    """Return the share of scored images whose key also occurs among the images used in training.

    `keys` holds each image's group, or its copy key. The scored images are the test part, or the validation part
    if there is no test part. The share is averaged over the splits, and is None without keys or splits.
    """
    if keys is None:
        return None
    codes = np.unique(keys, return_inverse=True)[1]
    shares = []
    for split in splits:
        # Validation images choose the epoch, so they count as seen in training unless they are the ones scored.
        scored, seen = (
            (split.test, [split.train, split.validation]) if len(split.test) else (split.validation, [split.train])
        )
        shares.append(np.isin(codes[scored], codes[np.concatenate(seen)]).mean())
    return float(np.mean(shares)) if shares else None


def distinct_test_parts(splits: Iterable[Split]) -> int:
    """Count how many of the splits differ in their test part, or in their validation part if they have no test part."""
    return len({hash((split.test if len(split.test) else split.validation).tobytes()) for split in splits})


def is_nearly_black(dataset: Dataset) -> bool:
    """Check whether the images are as dark as 12-bit data that was read as 16-bit.

    At most a hundred images are checked, spread evenly over the dataset.
    """
    return bool(dataset.images[:: 1 + len(dataset.images) // 100].max() <= 2**12 // 256)


def contact_sheet(dataset: Dataset, classes: list[str]) -> Image.Image:
    """Draw one picture with a row of packed images for each class. Small images are enlarged without smoothing."""
    _, height, width, _ = dataset.images.shape
    scale = min(TILE_HEIGHT / height, MAX_TILE_WIDTH / width)
    tile_size = max(1, round(width * scale)), max(1, round(height * scale))
    row_height = CAPTION_HEIGHT + tile_size[1] + GAP
    sheet = Image.new("RGB", (GAP + IMAGES_PER_CLASS * (tile_size[0] + GAP), len(classes) * row_height), "white")
    resampling = Image.Resampling.NEAREST if scale >= 1 else Image.Resampling.BILINEAR
    for label, name in enumerate(classes):
        rows, top = np.flatnonzero(dataset.samples.labels == label), label * row_height
        ImageDraw.Draw(sheet).text((GAP, top + 2), f"{name} ({len(rows):,} images)", fill="black", font_size=15)
        evenly_spread = np.linspace(0, len(rows) - 1, min(len(rows), IMAGES_PER_CLASS)).astype(int)
        for column, row in enumerate(rows[evenly_spread]):
            image = Image.fromarray(dataset.images[row]).resize(tile_size, resampling)
            sheet.paste(image, (GAP + column * (tile_size[0] + GAP), top + CAPTION_HEIGHT))
    return sheet
