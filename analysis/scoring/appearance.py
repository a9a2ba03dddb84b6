"""Tell whether an image looks unlike a model's training images, from its colours, layout, contrast and sharpness.

This file is copied into every registered model, so it imports only NumPy and the standard library. The network's own
confidence would not do: a network is often surest about an image that is nothing like those it has learned from.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

BLANK = "the image is blank"
UNFAMILIAR = "the image looks unlike the training images"
BLANK_WITHIN = 2  # No colour of a blank image varies by more than this many of its 256 levels.
GRID = 3
MIN_IMAGES = 20
SMALLEST_SPREAD = 0.02  # A trait that hardly varies in training, such as a black corner, must not count for too much.
MARGIN = 1.25  # The limit is this many times the distance within which 99% of held-out training images lie.


def is_blank(decoded: Any) -> bool:
    """Test a Pillow image in RGB. Once it is padded or cut to a fundus, its border would hide that it is blank."""
    return max(high - low for low, high in decoded.getextrema()) <= BLANK_WITHIN


def traits(pixels: np.ndarray) -> np.ndarray:
    """Describe a uint8 image by the mean colour in a grid, and by the logarithms of its contrast and its sharpness."""
    image = pixels.astype(np.float32) / 255
    bands = np.array_split(image, min(GRID, image.shape[0]))
    colours = [cell.mean(axis=(0, 1)) for band in bands for cell in np.array_split(band, min(GRID, image.shape[1]), 1)]
    sharpness = [np.abs(np.diff(image, axis=axis)).sum() / image.size for axis in (0, 1)]
    return np.concatenate([*colours, np.log(np.array([*image.std(axis=(0, 1)), *sharpness]) + 1e-3) / 4])


@dataclass(frozen=True)
class Appearance:
    """What the training images look like on the whole. It holds no image. With no `mean`, it knows only blank ones."""

    mean: list[float] | None = None
    whitening: list[list[float]] | None = None  # It turns a difference from the mean into standard deviations.
    limit: float | None = None

    @classmethod
    def fit(cls, images: Iterable[np.ndarray]) -> "Appearance":
        """Describe every other image, and choose the limit on the rest, which stand for new images."""
        described = np.array([traits(pixels) for pixels in images], dtype=float)
        if len(described) < MIN_IMAGES:
            return cls()
        fitted, held_out = described[::2], described[1::2]
        variances, axes = np.linalg.eigh(np.cov(fitted.T))
        mean, whitening = fitted.mean(axis=0), axes / np.sqrt(variances + SMALLEST_SPREAD**2)
        distances = np.linalg.norm((held_out - mean) @ whitening, axis=1)
        return cls(mean.tolist(), whitening.tolist(), MARGIN * float(np.quantile(distances, 0.99, method="higher")))

    def warning(self, pixels: np.ndarray) -> str | None:
        if np.ptp(pixels, axis=(0, 1)).max() <= BLANK_WITHIN:
            return BLANK
        if self.mean is None or self.limit is None:
            return None
        distance = np.linalg.norm((traits(pixels) - self.mean) @ np.array(self.whitening))
        return UNFAMILIAR if distance > self.limit else None
