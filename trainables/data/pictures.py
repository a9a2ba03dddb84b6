"""Recognise an image by its pixels, whatever the format, compression and tags of its file."""

import hashlib

import numpy as np
from PIL import Image

from trainables.data.preprocessing import Preprocessing, decode

ROWS_HASHED_AT_ONCE = 64


def picture_of(digest: str, content: bytes | np.ndarray, settings: Preprocessing) -> str:
    """Return the value for `Samples.pictures` of an image, or raise `UnreadableImage`."""
    return hash_picture(digest, decode(content, settings, set(), whole=True))


def hash_picture(digest: str, image: Image.Image) -> str:
    """Hash an image that was decoded at its full size.

    Two images of a single colour, such as failed exposures, need not have anything to do with each other. Such an image
    is known by its file's digest alone.
    """
    if image.getcolors(maxcolors=1):
        return digest
    hashed = hashlib.sha256(repr(image.size).encode())
    for top in range(0, image.height, ROWS_HASHED_AT_ONCE):
        hashed.update(image.crop((0, top, image.width, min(top + ROWS_HASHED_AT_ONCE, image.height))).tobytes())
    return hashed.hexdigest()[:32]
