"""From an image to the pixels that a network sees. Needs NumPy and Pillow alone."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageOps


@dataclass(frozen=True)
class Preprocessing:
    height: int
    width: int


def prepare(pixels: np.ndarray, settings: Preprocessing) -> np.ndarray:
    """Scale the short side and crop the centre, to height x width x 3 uint8."""
    image = Image.fromarray(pixels).convert("RGB")
    return np.asarray(ImageOps.fit(image, (settings.width, settings.height), Image.Resampling.BILINEAR))
