"""From an image to the pixels that a network sees. Needs NumPy and Pillow alone, so that it can be copied."""

import io
import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from PIL import ExifTags, Image, ImageFilter, ImageOps

MOST_PIXELS = 170_000_000
# Pillow knows more, but hands some of them to other programs.
FILE_FORMATS = ["JPEG", "PNG", "TIFF", "BMP", "WEBP", "GIF", "PPM"]
RESAMPLING = Image.Resampling.BILINEAR  # Pillow widens the filter when it shrinks, so nothing aliases

Resize = Literal["crop", "pad", "stretch"]
Fundus = Literal["none", "crop", "graham"]


class UnreadableImage(ValueError):
    pass


@dataclass(frozen=True)
class Preprocessing:
    height: int
    width: int
    resize: Resize = "crop"
    fundus: Fundus = "none"
    bits: int = 16  # how many of a 16-bit image's bits are used


def prepare(source: bytes | np.ndarray, settings: Preprocessing) -> np.ndarray:
    """An image file's bytes, or an array of uint8 pixels, to height x width x 3 uint8."""
    image = _decoded(source, settings) if isinstance(source, bytes) else _rgb(Image.fromarray(source), settings.bits)
    size = settings.width, settings.height
    background = 0
    if settings.fundus != "none":
        image = _cropped_to_fundus(image)
    if settings.fundus == "graham":
        image, background = _graham(image.resize((max(size), max(size)), RESAMPLING)), 128
    if settings.resize == "crop":
        return np.asarray(ImageOps.fit(image, size, RESAMPLING))
    if settings.resize == "stretch":
        return np.asarray(image.resize(size, RESAMPLING))
    scale = min(size[0] / image.width, size[1] / image.height)
    inner = image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))), RESAMPLING)
    padded = Image.new("RGB", size, (background,) * 3)
    padded.paste(inner, ((size[0] - inner.width) // 2, (size[1] - inner.height) // 2))
    return np.asarray(padded)


def _decoded(content: bytes, settings: Preprocessing) -> Image.Image:
    too_large = f"has more pixels than the limit of {MOST_PIXELS:,}"
    if not content:
        raise UnreadableImage("is empty")
    try:
        image = Image.open(io.BytesIO(content), formats=FILE_FORMATS)
        if image.width * image.height > MOST_PIXELS:
            raise UnreadableImage(too_large)
        if image.format in ("JPEG", "MPO"):
            _decode_at_reduced_size(image, settings)
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        return _rgb(image, settings.bits)
    except UnreadableImage:
        raise
    except Image.DecompressionBombError:
        raise UnreadableImage(too_large) from None
    except Image.UnidentifiedImageError:
        raise UnreadableImage(f"is not a whole image in a known format ({', '.join(FILE_FORMATS)})") from None
    except Exception as error:  # Pillow's decoders raise many kinds of error for a damaged file
        raise UnreadableImage(f"is damaged or cut short ({error})") from None


def _decode_at_reduced_size(image: Image.Image, settings: Preprocessing) -> None:
    """A JPEG can be decoded at a half, a quarter or an eighth of its size, in a fraction of the time."""
    on_its_side = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    width, height = (settings.height, settings.width) if on_its_side else (settings.width, settings.height)
    spare = 1 if settings.fundus == "none" else 1.5  # the fundus may fill only part of the frame
    scale = spare * max(width / image.width, height / image.height)
    image.draft(None, (math.ceil(image.width * scale), math.ceil(image.height * scale)))


def _rgb(image: Image.Image, bits: int) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":  # Pillow's own conversion would clip these to white
        values, white = np.asarray(image, dtype=np.float32), 1 if image.mode == "F" else 2**bits - 1
        if not (values.min() >= 0 and values.max() <= white):
            raise UnreadableImage(f"has values outside 0 to {white}. Check `bits`, or save it with 8 or 16.")
        image = Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _cropped_to_fundus(image: Image.Image) -> Image.Image:
    """The square around the lit disc. Where the camera cut the disc off, the square is filled with black."""
    step = max(1, min(image.size) // 256)
    brightness = np.asarray(image.reduce(step)).max(axis=2)
    dark, bright = np.percentile(brightness, [1, 95])
    lit = brightness > min(dark, 30) + max(6, 0.08 * bright)
    if not lit.any():
        return image
    extents = []
    for coverage in (lit.sum(axis=0), lit.sum(axis=1)):
        crossing = np.flatnonzero(coverage >= 0.1 * coverage.max())  # which leaves out a caption or a notch
        extents.append((int(crossing[0]) * step, (int(crossing[-1]) + 1) * step))
    diameter = max(end - start for start, end in extents)
    left, top = ((start + end - diameter) // 2 for start, end in extents)
    return image.crop((left, top, left + diameter, top + diameter))


def _graham(square: Image.Image) -> Image.Image:
    """Graham (2015): four times the difference from the local mean colour, around grey, without the rim."""
    radius = square.width / 2
    local_mean = np.asarray(square.filter(ImageFilter.GaussianBlur(radius / 30)), dtype=np.int16)
    enhanced = np.clip(4 * (np.asarray(square, dtype=np.int16) - local_mean) + 128, 0, 255).astype(np.uint8)
    offsets = np.arange(square.width) + 0.5 - radius
    enhanced[np.hypot(offsets, offsets[:, None]) > 0.9 * radius] = 128
    return Image.fromarray(enhanced)
