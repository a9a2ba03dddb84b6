"""Look at a dataset before training on it: duplicates, leaks between parts, and the images themselves."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from PIL import Image, ImageDraw

from trainables.data.dataset import Dataset
from trainables.data.samples import Samples
from trainables.data.splits import Split

IMAGES_PER_CLASS = 10
TILE_HEIGHT, LONGEST_TILE, CAPTION_HEIGHT, GAP = 112, 224, 22, 4


def duplicate_sets(samples: Samples) -> list[list[int]]:
    """The rows of each image that occurs more than once, byte for byte."""
    rows = defaultdict(list)
    for row, digest in enumerate(samples.digests or []):
        rows[digest].append(row)
    return [same for same in rows.values() if len(same) > 1]


def leaked_share(keys: list[str] | None, splits: Iterable[Split]) -> float | None:
    """The mean share of scored images whose key (a group or a digest) also occurs on the training side."""
    if keys is None:
        return None
    codes = np.unique(keys, return_inverse=True)[1]
    shares = []
    for split in splits:
        # Validation images choose the epoch, so they are on the training side unless they are the ones scored.
        scored, seen = (
            (split.test, [split.train, split.validation]) if len(split.test) else (split.validation, [split.train])
        )
        shares.append(np.isin(codes[scored], codes[np.concatenate(seen)]).mean())
    return float(np.mean(shares)) if shares else None


def distinct_test_parts(splits: Iterable[Split]) -> int:
    return len({hash((split.test if len(split.test) else split.validation).tobytes()) for split in splits})


def is_nearly_black(dataset: Dataset) -> bool:
    """As 12-bit data comes out of a 16-bit file. A hundred images, evenly spread, are looked at."""
    return bool(dataset.images[:: 1 + len(dataset.images) // 100].max() <= 2**12 // 256)


def contact_sheet(dataset: Dataset, classes: list[str]) -> Image.Image:
    """A row of images for each class, from the packed pixels and enlarged without smoothing."""
    _, height, width, _ = dataset.images.shape
    scale = min(TILE_HEIGHT / height, LONGEST_TILE / width)
    tile = max(1, round(width * scale)), max(1, round(height * scale))
    row_height = CAPTION_HEIGHT + tile[1] + GAP
    sheet = Image.new("RGB", (GAP + IMAGES_PER_CLASS * (tile[0] + GAP), len(classes) * row_height), "white")
    resampling = Image.Resampling.NEAREST if scale >= 1 else Image.Resampling.BILINEAR
    for label, name in enumerate(classes):
        rows, top = np.flatnonzero(dataset.samples.labels == label), label * row_height
        ImageDraw.Draw(sheet).text((GAP, top + 2), f"{name} ({len(rows):,} images)", fill="black", font_size=15)
        evenly_spread = np.linspace(0, len(rows) - 1, min(len(rows), IMAGES_PER_CLASS)).astype(int)
        for column, row in enumerate(rows[evenly_spread]):
            image = Image.fromarray(dataset.images[row]).resize(tile, resampling)
            sheet.paste(image, (GAP + column * (tile[0] + GAP), top + CAPTION_HEIGHT))
    return sheet
