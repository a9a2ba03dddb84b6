"""Tell whether an image looks unlike a model's training images, from its colours, layout, contrast and sharpness.

This file is copied into every registered model, so it imports only NumPy and the standard library. The network's own
confidence would not do: a network is often surest about an image that is nothing like those it has learned from.

A case of several images is judged as a whole, by the mean of their traits. Of a thousand tiles, some are always odd.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

BLANK = "the image is blank"
UNFAMILIAR = "the image looks unlike the training images"
BLANK_WITHIN = 2  # No colour of a blank image varies by more than this many of its 256 levels.
GRID = 3
FEATURE_GROUPS = 32
MIN_IMAGES = 20
SMALLEST_SPREAD = 0.02  # A trait that hardly varies in training, such as a black corner, must not count for too much.
MARGIN = 1.25  # The limit is this many times the distance within which 99% of held-out training images lie.


def is_blank(decoded: Any) -> bool:
    """Test a Pillow image in RGB. Once it is padded or cut to a fundus, its border would hide that it is blank."""
    return max(high - low for low, high in decoded.getextrema()) <= BLANK_WITHIN


def traits(images: np.ndarray) -> np.ndarray:
    """Describe a case: its n x height x width x 3 pixels, the pixels of its one image, or its n x features floats."""
    if images.ndim == 2:
        return _traits_of_features(images)
    return np.mean([_traits_of_pixels(pixels) for pixels in images.reshape(-1, *images.shape[-3:])], axis=0)


def _traits_of_features(rows: np.ndarray) -> np.ndarray:
    """Give the direction and the size of features, which differ for another encoder, even of the same width."""
    sizes = np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=float) / rows.shape[1]) + 1e-12
    direction = (1 / sizes).astype(rows.dtype) @ rows / len(rows)
    groups = np.array_split(direction, min(FEATURE_GROUPS, len(direction)))
    return np.array([*(group.sum() / np.sqrt(len(group)) for group in groups), np.log(sizes.mean())])


def _traits_of_pixels(pixels: np.ndarray) -> np.ndarray:
    """Describe a uint8 image by the mean colour in a grid, and by the logarithms of its contrast and its sharpness."""
    image = _planes(pixels) / np.float32(255)
    bands = np.array_split(image, min(GRID, image.shape[1]), 1)
    colours = [cell.mean(axis=(1, 2)) for band in bands for cell in np.array_split(band, min(GRID, image.shape[2]), 2)]
    sharpness = [np.abs(np.diff(image, axis=axis)).sum() / image.size for axis in (1, 2)]
    return np.concatenate([*colours, np.log(np.array([*image.std(axis=(1, 2)), *sharpness]) + 1e-3) / 4])


def _planes(pixels: np.ndarray) -> np.ndarray:
    """Put the colours first. NumPy reduces an image many times as fast then."""
    return np.ascontiguousarray(np.moveaxis(pixels, -1, 0))


@dataclass(frozen=True)
class Appearance:
    """What the training images look like on the whole. It holds no image. With no `mean`, it knows only blank ones."""

    mean: list[float] | None = None
    whitening: list[list[float]] | None = None  # It turns a difference from the mean into standard deviations.
    limit: float | None = None

    @classmethod
    def fit(cls, cases: Iterable[np.ndarray]) -> "Appearance":
        """Describe every other case, and choose the limit on the rest, which stand for new cases."""
        described = np.array([traits(images) for images in cases], dtype=float)
        if len(described) < MIN_IMAGES:
            return cls()
        fitted, held_out = described[::2], described[1::2]
        variances, axes = np.linalg.eigh(np.cov(fitted.T))
        mean, whitening = fitted.mean(axis=0), axes / np.sqrt(variances + SMALLEST_SPREAD**2)
        distances = np.linalg.norm((held_out - mean) @ whitening, axis=1)
        return cls(mean.tolist(), whitening.tolist(), MARGIN * float(np.quantile(distances, 0.99, method="higher")))

    def warning(self, images: np.ndarray) -> str | None:
        """Judge one case, in any form that `traits` takes. It is blank if all of its images are."""
        pictures = images.reshape(-1, *images.shape[-3:])
        if images.ndim > 2 and all(np.ptp(_planes(each), axis=(1, 2)).max() <= BLANK_WITHIN for each in pictures):
            return BLANK
        if self.mean is None or self.limit is None:
            return None
        distance = np.linalg.norm((traits(images) - self.mean) @ np.array(self.whitening))
        return UNFAMILIAR if distance > self.limit else None
