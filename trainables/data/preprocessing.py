"""Turn an image into the pixels that a network sees.

This file is copied into every registered model, so it may depend on NumPy and Pillow only.
"""

import io
import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from PIL import ExifTags, Image, ImageFilter, ImageOps

MAX_PIXELS = 170_000_000
# Pillow can read more formats than these, but it runs external programs for some of them.
FILE_FORMATS = ["JPEG", "PNG", "TIFF", "BMP", "WEBP", "GIF", "PPM"]
RESAMPLING = Image.Resampling.BILINEAR  # Pillow widens this filter when it shrinks an image, which prevents aliasing.

Resize = Literal["crop", "pad", "stretch"]
Fundus = Literal["none", "crop", "graham"]


class UnreadableImage(ValueError):
    """An image cannot be decoded. The message is written to follow the image's name, as in "a.png is empty"."""


@dataclass(frozen=True)
class Preprocessing:
    """The settings for `prepare`.

    Every field is hashed into the fingerprint, so a new field would change the id of every trial.
    """

    height: int
    width: int
    resize: Resize = "crop"  # how an image of another shape is made to fit
    fundus: Fundus = "none"  # extra steps for photographs of the retina
    bits: int = 16  # how many of a 16-bit image's bits are used


def prepare(source: bytes | np.ndarray, settings: Preprocessing) -> np.ndarray:
    """Turn an image file's bytes, or an array of uint8 pixels, into a uint8 array of height x width x 3."""
    image = _decode(source, settings) if isinstance(source, bytes) else _to_rgb(Image.fromarray(source), settings.bits)
    size = settings.width, settings.height
    background = 0
    if settings.fundus != "none":
        image = _crop_to_fundus(image)
    if settings.fundus == "graham":
        image, background = _apply_graham_filter(image.resize((max(size), max(size)), RESAMPLING)), 128
    if settings.resize == "crop":
        return np.asarray(ImageOps.fit(image, size, RESAMPLING))
    if settings.resize == "stretch":
        return np.asarray(image.resize(size, RESAMPLING))
    scale = min(size[0] / image.width, size[1] / image.height)
    scaled = image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))), RESAMPLING)
    padded = Image.new("RGB", size, (background,) * 3)
    padded.paste(scaled, ((size[0] - scaled.width) // 2, (size[1] - scaled.height) // 2))
    return np.asarray(padded)


def _decode(content: bytes, settings: Preprocessing) -> Image.Image:
    """Decode an image file into an upright RGB image, or raise `UnreadableImage`."""
    too_large = f"has more pixels than the limit of {MAX_PIXELS:,}"
    if not content:
        raise UnreadableImage("is empty")
    try:
        image = Image.open(io.BytesIO(content), formats=FILE_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise UnreadableImage(too_large)
        if image.format in ("JPEG", "MPO"):
            _request_reduced_size(image, settings)
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        return _to_rgb(image, settings.bits)
    except UnreadableImage:
        raise
    except Image.DecompressionBombError:
        raise UnreadableImage(too_large) from None
    except Image.UnidentifiedImageError:
        raise UnreadableImage(f"is not a whole image in a known format ({', '.join(FILE_FORMATS)})") from None
    except Exception as error:  # Pillow's decoders raise many kinds of error for a damaged file.
        raise UnreadableImage(f"is damaged or cut short ({error})") from None


def _request_reduced_size(image: Image.Image, settings: Preprocessing) -> None:
    """Ask Pillow to decode a JPEG at a half, a quarter or an eighth of its size, if that leaves enough pixels.

    This takes a fraction of the time of decoding it in full.
    """
    on_its_side = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    width, height = (settings.height, settings.width) if on_its_side else (settings.width, settings.height)
    oversampling = 1 if settings.fundus == "none" else 1.5  # The fundus may fill only part of the frame.
    scale = oversampling * max(width / image.width, height / image.height)
    image.draft(None, (math.ceil(image.width * scale), math.ceil(image.height * scale)))


def _to_rgb(image: Image.Image, bits: int) -> Image.Image:
    """Convert any image to 8-bit RGB. Deeper values are scaled to 0..255, and transparent areas become black."""
    if image.mode.startswith("I") or image.mode == "F":  # Pillow's own conversion would clip these modes to white.
        values, white = np.asarray(image, dtype=np.float32), 1 if image.mode == "F" else 2**bits - 1
        if not (values.min() >= 0 and values.max() <= white):
            raise UnreadableImage(
                f"has values outside 0 to {white}. Check the setting `bits`, or save the image with 8 or 16 bits."
            )
        image = Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _crop_to_fundus(image: Image.Image) -> Image.Image:
    """Crop a photograph of the retina to the square around its bright disc, the fundus.

    Where the camera cut the disc off, the square is filled with black.
    """
    step = max(1, min(image.size) // 256)
    brightness = np.asarray(image.reduce(step)).max(axis=2)
    dark, bright = np.percentile(brightness, [1, 95])
    lit = brightness > min(dark, 30) + max(6, 0.08 * bright)
    if not lit.any():
        return image
    extents = []
    for lit_counts in (lit.sum(axis=0), lit.sum(axis=1)):
        # A column or row with few lit pixels crosses only a caption or a notch, and is not part of the disc.
        on_disc = np.flatnonzero(lit_counts >= 0.1 * lit_counts.max())
        extents.append((int(on_disc[0]) * step, (int(on_disc[-1]) + 1) * step))
    diameter = max(end - start for start, end in extents)
    left, top = ((start + end - diameter) // 2 for start, end in extents)
    return image.crop((left, top, left + diameter, top + diameter))


def _apply_graham_filter(square: Image.Image) -> Image.Image:
    """Bring out local contrast as Graham (2015) did.

    Each pixel becomes mid-grey plus four times its difference from the local mean colour. The disc's rim becomes grey.
    """
    radius = square.width / 2
    local_mean = np.asarray(square.filter(ImageFilter.GaussianBlur(radius / 30)), dtype=np.int16)
    enhanced = np.clip(4 * (np.asarray(square, dtype=np.int16) - local_mean) + 128, 0, 255).astype(np.uint8)
    offsets = np.arange(square.width) + 0.5 - radius
    enhanced[np.hypot(offsets, offsets[:, None]) > 0.9 * radius] = 128
    return Image.fromarray(enhanced)
