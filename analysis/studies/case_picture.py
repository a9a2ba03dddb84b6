"""Show the images of a case, such as its photographs or its slices, side by side in one picture."""

import math
from collections.abc import Callable

import numpy as np

MAX_IMAGES_SHOWN = 9
WHITE = 255


def picture_of_case(n_images: int, read: Callable[[int], np.ndarray]) -> np.ndarray:
    """Return a grid of a case's images, row by row. `read` gives the one at a position, as height x width x 3 uint8.

    Of a larger case only MAX_IMAGES_SHOWN are read. They are evenly spaced, so a volume has its middle in the centre.
    """
    n_shown = min(n_images, MAX_IMAGES_SHOWN)
    images = [read((2 * place + 1) * n_images // (2 * n_shown)) for place in range(n_shown)]
    columns, (height, width, _) = math.ceil(math.sqrt(n_shown)), images[0].shape
    rows, gap = math.ceil(n_shown / columns), math.ceil(width / 50)
    picture = np.full((rows * (height + gap) - gap, columns * (width + gap) - gap, 3), WHITE, np.uint8)
    for place, image in enumerate(images):
        top, left = place // columns * (height + gap), place % columns * (width + gap)
        picture[top : top + height, left : left + width] = image
    return picture
