"""Turn an image into the pixels that a network sees.

This file is copied into every registered model, so it must import nothing from ordsweep, and cannot be split. It
needs NumPy and Pillow, and imports pydicom and imagecodecs only for the files that need them.
"""

import io
import logging
import math
import warnings
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from PIL import ExifTags, Image, ImageFilter, ImageOps

MAX_PIXELS = 170_000_000
# Pillow can read more formats than these, but it runs external programs for some of them.
FILE_FORMATS = ["JPEG", "PNG", "TIFF", "BMP", "WEBP", "GIF", "PPM"]
RESAMPLING = Image.Resampling.BILINEAR  # Pillow widens this filter when it shrinks an image, which prevents aliasing.
TOO_LARGE = f"has more pixels than the limit of {MAX_PIXELS:,}"
DICOM_MARK_END = 132  # A DICOM file is recognised by this many of its first bytes.

Resize = Literal["crop", "pad", "stretch"]
Fundus = Literal["none", "crop", "graham"]


class UnreadableImage(ValueError):
    """An image cannot be decoded. The message is written to follow the image's name, as in "a.png is empty"."""


@dataclass(frozen=True)
class Preprocessing:
    """The settings for `prepare`."""

    height: int
    width: int
    resize: Resize = "crop"  # how an image of another shape is made to fit
    fundus: Fundus = "none"  # extra steps for photographs of the retina
    bits: int = 16  # how many of a 16-bit image's bits are used
    window: tuple[float, float] | None = None  # the centre and width to use in place of a DICOM file's own
    # Whether `bits` also applies to 16-bit colour. Release 0.1.0 kept only the top 8 bits of such files, and the
    # networks that it trained on them must go on seeing them so.
    deep_colour: bool = False

    def to_json(self) -> dict[str, Any]:
        """Return the settings that are in use. They are hashed into the fingerprint, which unset ones leave alone."""
        return {name: list(value) if isinstance(value, tuple) else value for name, value in vars(self).items() if value}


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
    if not content:
        raise UnreadableImage("is empty")
    if is_dicom(content):  # This comes first, because some DICOM files also pass for TIFF.
        return _decode_dicom(content, settings.window)
    try:
        image: Image.Image = Image.open(io.BytesIO(content), formats=FILE_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise UnreadableImage(TOO_LARGE)
        if image.format in ("JPEG", "MPO"):
            _request_reduced_size(image, settings)
        if settings.deep_colour and has_deep_colour(content):
            image = _decode_deep_colour(content, image, settings.bits)
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        return _to_rgb(image, settings.bits)
    except UnreadableImage:
        raise
    except Image.DecompressionBombError:
        raise UnreadableImage(TOO_LARGE) from None
    except Image.UnidentifiedImageError:
        raise UnreadableImage(f"is not a whole image in a known format ({', '.join(FILE_FORMATS)}, DICOM)") from None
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
        image = Image.fromarray(_to_8_bits(np.asarray(image), white=1 if image.mode == "F" else 2**bits - 1))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_8_bits(values: np.ndarray, white: int) -> np.ndarray:
    if not (values.min() >= 0 and values.max() <= white):
        raise UnreadableImage(
            f"has values outside 0 to {white}. Check the setting `bits`, or save the image with 8 or 16 bits."
        )
    return np.rint(values.astype(np.float32) * (255 / white)).astype(np.uint8)


def has_deep_colour(content: bytes) -> bool:
    """Return whether a file is a PNG or TIFF with several channels of 16 bits, of which Pillow would keep the top 8."""
    if content.startswith(b"\x89PNG"):
        return content[24] == 16 and content[25] != 0  # These are the header's bit depth and colour type.
    if content.startswith((b"II", b"MM")) and not is_dicom(content):
        image: Any = Image.open(io.BytesIO(content), formats=["TIFF"])
        return image.mode in ("RGB", "RGBA") and 16 in image.tag_v2.get(ExifTags.Base.BitsPerSample, ())
    return False


def _decode_deep_colour(content: bytes, opened: Any, bits: int) -> Image.Image:
    import imagecodecs

    values = imagecodecs.png_decode(content) if opened.format == "PNG" else imagecodecs.tiff_decode(content, index=0)
    if opened.format == "TIFF" and opened.tag_v2.get(ExifTags.Base.PlanarConfiguration) == 2:
        values = np.moveaxis(values, 0, 2)
    n_colours = 1 if values.shape[2] == 2 else 3
    channels = [_to_8_bits(values[..., :n_colours], 2**bits - 1)]
    if opened.has_transparency_data:  # Opacity uses all 16 bits, however few the colours use.
        channels.append(_to_8_bits(values[..., n_colours : n_colours + 1], 2**16 - 1))
    image = Image.fromarray(np.concatenate(channels, axis=2))
    image.getexif()[ExifTags.Base.Orientation] = opened.getexif().get(ExifTags.Base.Orientation, 1)
    return image


def is_dicom(content: bytes) -> bool:
    return content[DICOM_MARK_END - 4 : DICOM_MARK_END] == b"DICM"


def open_dicom(content: bytes, **options: Any) -> Any:
    """Parse a DICOM file with pydicom, whose warnings are silenced because they quote tags that can name a patient."""
    import pydicom

    logging.getLogger("pydicom").setLevel(logging.CRITICAL + 1)
    warnings.filterwarnings("ignore", module="pydicom")
    return pydicom.dcmread(io.BytesIO(content), **options)


def _decode_dicom(content: bytes, window: tuple[float, float] | None) -> Image.Image:
    """Decode a DICOM file into the RGB image that a viewer would show, or raise `UnreadableImage`."""
    from pydicom import pixels, uid

    try:
        file = open_dicom(content)
        if not {"PixelData", "FloatPixelData", "DoubleFloatPixelData"} & set(file.dir("PixelData")):
            raise UnreadableImage("is a DICOM file that holds no image, or is cut short")
        if (n_frames := int(file.get("NumberOfFrames") or 1)) > 1:
            raise UnreadableImage(
                f"is a DICOM file of {n_frames:,} frames. Save the frame to grade as a file of its own."
            )
        if file.Rows * file.Columns > MAX_PIXELS:
            raise UnreadableImage(TOO_LARGE)
        # Decoders of lossy formats differ slightly, so the result must not depend on which ones are installed.
        syntax = file.file_meta.TransferSyntaxUID
        decoder = "pylibjpeg" if syntax.is_compressed and syntax != uid.RLELossless else ""
        values = pixels.pixel_array(file, decoding_plugin=decoder)  # This converts YBR colours to RGB.
        if values.shape[:2] != (file.Rows, file.Columns) or values.ndim != (2 if file.SamplesPerPixel == 1 else 3):
            raise UnreadableImage("is a DICOM file of several frames. Save the frame to grade as a file of its own.")
        if file.PhotometricInterpretation == "PALETTE COLOR":
            colours = pixels.apply_color_lut(values, file)[..., :3]
            brightness = colours / np.iinfo(colours.dtype).max
        elif values.ndim == 3:
            brightness = values / (2**file.BitsStored - 1)
        else:
            brightness = _dicom_brightness(values, file, window)
        return Image.fromarray(np.rint(255 * brightness.clip(0, 1)).astype(np.uint8)).convert("RGB")
    except UnreadableImage:
        raise
    except Exception as error:  # Only the kind of error is passed on, because its message may quote a tag.
        raise UnreadableImage(
            f"is a DICOM file that is damaged, or whose compression is not supported ({type(error).__name__})"
        ) from None


def _dicom_brightness(stored: np.ndarray, file: Any, window: tuple[float, float] | None) -> np.ndarray:
    """Turn a grey DICOM image's stored values into brightness, from 0 for black to 1 for white.

    The modality transform gives physical units, such as Hounsfield's. The VOI (values of interest) transform, which is
    a window or a look-up table, then says which of them to show. Without one, the image's own range is shown.
    """
    from pydicom import pixels

    # An "enhanced" file keeps both transforms in nested sequences, where pydicom's functions do not look.
    for groups in [*file.get("SharedFunctionalGroupsSequence", []), *file.get("PerFrameFunctionalGroupsSequence", [])]:
        for transform in [*groups.get("PixelValueTransformationSequence", []), *groups.get("FrameVOILUTSequence", [])]:
            file.update(transform)
    for name in ("RescaleSlope", "RescaleIntercept", "WindowCenter", "WindowWidth", "VOILUTFunction"):
        if name in file and file[name].is_empty:
            del file[name]
    values = pixels.apply_modality_lut(stored, file)
    if window:
        file.WindowCenter, file.WindowWidth, file.VOILUTFunction = *window, "LINEAR"
    if not window and file.get("VOILUTSequence"):
        values = _look_up(values, file.VOILUTSequence[0], file.file_meta.TransferSyntaxUID.is_little_endian)
        black, white = 0.0, 2 ** file.VOILUTSequence[0].LUTDescriptor[2] - 1
    elif "WindowCenter" in file and (width := np.ravel(file.get("WindowWidth", 0))[0]) > 0:
        if width < 1 and file.get("VOILUTFunction", "LINEAR") == "LINEAR":
            file.VOILUTFunction = "LINEAR_EXACT"  # Only this form of the formula allows so narrow a window.
        # The range of pydicom's result depends on the file, and shows in what becomes of the most extreme values.
        values, (black, white) = (pixels.apply_windowing(each, file) for each in (values, np.array([-np.inf, np.inf])))
    else:
        black, white = float(values.min()), float(values.max())
    brightness = (values.astype(np.float64) - black) / ((white - black) or 1)
    is_inverted = file.PhotometricInterpretation == "MONOCHROME1" or file.get("PresentationLUTShape") == "INVERSE"
    return 1 - brightness if is_inverted else brightness


def _look_up(values: np.ndarray, table: Any, is_little_endian: bool) -> np.ndarray:
    """Apply a VOI look-up table. pydicom's own function goes wrong if a table of 8-bit entries has more than 256."""
    n_entries, first_value = table.LUTDescriptor[0] or 2**16, table.LUTDescriptor[1]
    if isinstance(entries := table.LUTData, bytes):
        words = "<u2" if is_little_endian else ">u2"
        entries = np.frombuffer(entries, words if len(entries) >= 2 * n_entries else np.uint8)
    return np.asarray(entries)[(np.rint(values).astype(np.int64) - first_value).clip(0, n_entries - 1)]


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
