"""Check a dataset before training: find leaks between its parts, and draw a sample of its images."""

from collections.abc import Iterable

import numpy as np
from PIL import Image, ImageDraw

from trainables.data.dataset import Dataset
from trainables.data.splits.split import Split

IMAGES_PER_CLASS = 10
TILE_HEIGHT, MAX_TILE_WIDTH, CAPTION_HEIGHT, GAP = 112, 224, 22, 4  # the layout of the contact sheet, in pixels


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
        seen = np.concatenate([split.train, split.validation]) if len(split.test) else split.train
        shares.append(np.isin(codes[split.scored], codes[seen]).mean())
    return float(np.mean(shares)) if shares else None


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
