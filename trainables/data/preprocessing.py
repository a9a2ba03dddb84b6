"""Turn an image into the pixels that a network sees.

This file is copied into every registered model, so it must import nothing from ordsweep, and cannot be split. It
needs NumPy and Pillow, and imports pydicom and imagecodecs only for the files that need them.
"""

import io
import logging
import math
import re
import struct
import warnings
import zlib
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageFilter, ImageOps, ImageSequence

MAX_PIXELS = 170_000_000
MAX_FILE_BYTES = 500 * 2**20
MAX_FEATURES_BYTES = 2**31  # A large slide has 60,000 tiles, and some extractors give 10 kB for each.
MAX_CASE_BYTES = 8 * 2**30  # of its prepared images
# Pillow can read more formats than these, but it runs external programs for some of them.
FILE_FORMATS = ["JPEG", "PNG", "TIFF", "BMP", "WEBP", "GIF", "PPM"]
RESAMPLING = Image.Resampling.BILINEAR  # Pillow widens this filter when it shrinks an image, which prevents aliasing.
TOO_LARGE = f"has more pixels than the limit of {MAX_PIXELS:,}"
SEVERAL_FRAMES = "Save the frame to grade as a file of its own."
AS_VOLUME = "A study grades it as a volume if its `size` has three numbers."
DICOM_MARK_END = 132  # A DICOM file is recognised by this many of its first bytes.
MAX_DICOM_TAG_BYTES = 2**25
PROGRESSIVE_JPEG_SYNTAXES = ("1.2.840.10008.1.2.4.53", "1.2.840.10008.1.2.4.55")
# pydicom raises these for a look-up table that it cannot apply, such as one of 12 bits or of packed bytes.
TABLE_ERRORS = (TypeError, ValueError, OverflowError, struct.error)
DEEP_PPM_HEADER = re.compile(rb"P[36](?:(?:\s|#[^\r\n]*+)++\d++){2}(?:\s|#[^\r\n]*+)++65535\s")

Resize = Literal["crop", "pad", "stretch"]
Fundus = Literal["none", "crop", "graham"]
Plane = Literal["axial", "coronal", "sagittal", "own"]
# `decode` and `fit` note which settings made a difference to an image, and whether it was decoded at a reduced size.
# volumes.py also notes which default window it chose, and whether the file plainly holds a mask or a scan.
VolumeEffect = Literal["ct_window", "own_range", "mask", "scan"]
Effects = set[Literal["resize", "bits", "deep_colour", "exact_levels", "reduced", "dicom", VolumeEffect]]


class UnreadableImage(ValueError):
    """An image cannot be decoded. The message is written to follow the image's name, as in "a.png is empty"."""


class UnknownDepth(UnreadableImage):
    """A 16-bit file leaves its top bits empty, and nothing says whether it has fewer bits or is merely dark."""

    def __init__(self, highest: int) -> None:
        super().__init__(f"is a 16-bit file whose values reach only {highest}. It needs `bits`, or scaling to 16 bits.")
        self.highest = highest


@dataclass(frozen=True)
class Preprocessing:
    """The settings for `prepare`."""

    height: int
    width: int
    resize: Resize = "pad"  # how an image of another shape is made to fit
    fundus: Fundus = "none"  # extra steps for photographs of the retina
    bits: int | None = None  # how many of a 16-bit image's bits are used; None means all, if the image bears that out
    window: tuple[float, float] | None = None  # the centre and width to use in place of a DICOM file's own
    # A network must go on seeing images as the release that trained it read them. Release 0.1.0 did not apply `bits`
    # to colour. Release 0.2.0 ignored DICOM's padding, the real depth of its tables, its HighBit, the shape of its
    # pixels, colour profiles, and the rarer kinds of deep file.
    deep_colour: bool = False
    exact_levels: bool = False
    depth: int | None = None  # If it is set, each file is a volume, which volumes.py brings to this many slices.
    spacing: tuple[float, float, float] | None = None  # a volume's millimetres between slices, rows and columns
    plane: Plane | None = None  # that of a volume's slices; None is axial, or for an array as it is stored
    own_range: bool = False  # whether a volume without a `window` is shown by its own range, even if it looks like CT
    features: int | None = None  # If it is set, each file holds rows of this many features, and there are no pixels.
    extractor: str | None = None  # a hash of the name of the network that computed those features, if a file gave it

    @property
    def image_shape(self) -> tuple[int, ...]:
        """The shape of one prepared image: a picture, a slice of a volume, or the features of a tile."""
        return (self.features,) if self.features else (self.height, self.width, 3)

    @property
    def image_type(self) -> np.dtype:
        return np.dtype(np.float32 if self.features else np.uint8)

    @property
    def image_bytes(self) -> int:
        return math.prod(self.image_shape) * self.image_type.itemsize

    def to_json(self) -> dict[str, Any]:
        """Return the settings that are in use. They are hashed into the fingerprint, which unset ones leave alone."""
        return {name: list(value) if isinstance(value, tuple) else value for name, value in vars(self).items() if value}


def prepare(source: bytes | np.ndarray, settings: Preprocessing) -> np.ndarray:
    """Turn an image file's bytes, or an array of uint8 pixels, into a uint8 array of height x width x 3."""
    return fit(decode(source, settings, set()), settings, set())


def fit(image: Image.Image, settings: Preprocessing, effects: Effects) -> np.ndarray:
    """Bring a decoded image to the network's size, with square pixels and in sRGB."""
    size = settings.width, settings.height
    background = 0
    if (aspect := image.info.get("pixel_aspect", 1)) != 1 and (settings.resize, settings.fundus) != ("stretch", "none"):
        sides = np.array([image.width / min(aspect, 1), image.height * max(aspect, 1)])
        sides *= min(1, 4 * max(size) / sides.max())  # More pixels than this would only take time.
        image = image.resize((max(1, round(sides[0])), max(1, round(sides[1]))), RESAMPLING)
        effects.add("exact_levels")
    if settings.fundus != "none":
        image = _crop_to_fundus(image)
    if settings.fundus == "graham":
        image, background = _apply_graham_filter(_to_srgb(image.resize((max(size),) * 2, RESAMPLING), effects)), 128
    if image.width * settings.height != image.height * settings.width:
        effects.add("resize")
    if settings.resize != "pad":
        resize = ImageOps.fit if settings.resize == "crop" else Image.Image.resize
        return np.asarray(_to_srgb(resize(image, size, RESAMPLING), effects))
    scale = min(size[0] / image.width, size[1] / image.height)
    scaled = image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))), RESAMPLING)
    padded = Image.new("RGB", size, (background,) * 3)
    padded.paste(_to_srgb(scaled, effects), ((size[0] - scaled.width) // 2, (size[1] - scaled.height) // 2))
    return np.asarray(padded)


def decode(source: bytes | np.ndarray, settings: Preprocessing, effects: Effects, whole: bool = False) -> Image.Image:
    """Return the upright RGB image, or raise `UnreadableImage`. Without `whole`, a large JPEG comes out smaller.

    Its colour profile and the shape of its pixels are left in its `info` for `fit`. They cost less there, and a copy
    that has lost these tags is still recognised.
    """
    if not isinstance(source, bytes):
        return _to_rgb(Image.fromarray(source))
    if not source:
        raise UnreadableImage("is empty")
    try:
        if is_dicom(source):  # This comes first, because some DICOM files also pass for TIFF.
            return _decode_dicom(source, settings, effects)
        image: Image.Image = Image.open(io.BytesIO(source), formats=FILE_FORMATS)
        if (n_pixels := image.width * image.height) > MAX_PIXELS:
            raise UnreadableImage(TOO_LARGE)
        if _has_several_frames(image):
            raise UnreadableImage(f"has several frames. {SEVERAL_FRAMES}")
        if image.format in ("JPEG", "MPO") and not whole:
            _request_reduced_size(image, settings)
        if image.width * image.height < n_pixels:
            effects.add("reduced")
        profile = image.info.get("icc_profile") if settings.exact_levels else None
        if image.mode.startswith("I") or image.mode == "F":  # Pillow's own conversion would clip these modes to white.
            image = _decode_deep_grey(image, settings, effects)
        elif _has_deep_colour(source, image, settings):
            image = _decode_deep_colour(source, image, settings, effects)
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode == "CMYK" and profile:
            image, profile = _to_srgb(image, effects), None
        image = _to_rgb(image)
        image.info = {"icc_profile": profile}
        return image
    except UnreadableImage:
        raise
    except ModuleNotFoundError as error:
        raise UnreadableImage(f"can be read only with a package that is missing: pip install {error.name}") from None
    except Image.DecompressionBombError:
        raise UnreadableImage(TOO_LARGE) from None
    except Image.UnidentifiedImageError:
        raise UnreadableImage(f"is not a whole image in a known format ({', '.join(FILE_FORMATS)}, DICOM)") from None
    except Exception as error:  # The decoders raise many kinds of error for a damaged file.
        if is_dicom(source):  # Only the kind of error is passed on, because its message may quote a tag.
            problem = "is a DICOM file that is damaged, or whose compression is not supported"
            raise UnreadableImage(f"{problem} ({type(error).__name__})") from None
        raise UnreadableImage(f"is damaged or cut short ({error})") from None


def _has_several_frames(image: Any) -> bool:
    """A JPEG's further frames are previews, and so are the pages that a TIFF marks as reduced or as masks."""
    if image.format != "TIFF":
        return image.format != "MPO" and getattr(image, "is_animated", False)
    kinds = [page.getexif().get(ExifTags.Base.NewSubfileType, 0) for page in ImageSequence.Iterator(image)]
    image.seek(0)
    return any(not kind & 0b101 for kind in kinds[1:])


def _request_reduced_size(image: Image.Image, settings: Preprocessing) -> None:
    """Ask Pillow to decode a JPEG at a half, a quarter or an eighth of its size, if that leaves enough pixels.

    This takes a fraction of the time of decoding it in full.
    """
    on_its_side = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    width, height = (settings.height, settings.width) if on_its_side else (settings.width, settings.height)
    oversampling = 1 if settings.fundus == "none" else 1.5  # The fundus may fill only part of the frame.
    scale = oversampling * max(width / image.width, height / image.height)
    image.draft(None, (math.ceil(image.width * scale), math.ceil(image.height * scale)))


def _to_rgb(image: Image.Image) -> Image.Image:
    """Convert an 8-bit image to RGB. Transparent areas become black."""
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_srgb(image: Image.Image, effects: Effects) -> Image.Image:
    """Apply the colour profile of an RGB or CMYK image, if it has one that differs from sRGB."""
    profile = image.info.get("icc_profile")
    if not isinstance(profile, bytes) or (transform := _srgb_transform(profile, image.mode)) is None:
        return image
    if (converted := transform.apply(image)).tobytes() != image.tobytes():
        effects.add("exact_levels")
    return converted


@lru_cache
def _srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return None for the many versions of sRGB itself, and, as viewers do, for a damaged or a misplaced profile."""
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    probe = Image.fromarray(np.mgrid[0:256:15, 0:256:15, 0:256:15].T.reshape(1, -1, 3).astype(np.uint8))
    is_srgb = mode == "RGB" and np.abs(np.asarray(transform.apply(probe), int) - probe).mean() < 1
    return None if is_srgb else transform


def _to_8_bits(values: np.ndarray, bits: int | None, effects: Effects) -> np.ndarray:
    white, highest = 2 ** (bits or 16) - 1, values.max()
    if not (values.min() >= 0 and highest <= white):
        raise UnreadableImage(
            f"has values outside 0 to {white}. Check the setting `bits`, or save the image with 8 or 16 bits."
        )
    if bits is None and highest:
        if highest < 2**14:
            raise UnknownDepth(int(highest))
        effects.add("bits")
    return np.rint(values.astype(np.float32) * (255 / white)).astype(np.uint8)


def _decode_deep_grey(image: Any, settings: Preprocessing, effects: Effects) -> Image.Image:
    tags = dict(image.tag_v2) if image.format == "TIFF" and settings.exact_levels else {}
    bits = 1 if image.mode == "F" else settings.bits  # Floats run from 0 to 1.
    if tags.get(ExifTags.Base.BitsPerSample) == (12,) and (bits or 16) > 12:
        bits = 12
        effects.add("exact_levels")
    ImageOps.exif_transpose(image, in_place=True)
    grey = _to_8_bits(np.asarray(image), bits, effects)
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # Zero is white, which Pillow heeds only up to 8 bits.
        grey = 255 - grey
        effects.add("exact_levels")
    return Image.fromarray(grey)


def _has_deep_colour(content: bytes, image: Any, settings: Preprocessing) -> bool:
    """Return whether a file has several channels of 16 bits, and its top 8 bits, which Pillow keeps, will not do."""
    is_deep = {
        "PNG": content[24:25] == b"\x10",  # This is the header's bit depth.
        "TIFF": image.format == "TIFF" and 16 in image.tag_v2.get(ExifTags.Base.BitsPerSample, ()),
        "PPM": settings.exact_levels and DEEP_PPM_HEADER.match(content),
    }.get(image.format)
    return bool(is_deep) and (settings.deep_colour or settings.bits is None)


def _decode_deep_colour(content: bytes, opened: Any, settings: Preprocessing, effects: Effects) -> Image.Image:
    if settings.bits is None and np.asarray(opened)[..., :3].max() > 2**14 // 256:
        effects.add("bits")
        return opened
    if opened.mode == "CMYK":
        raise UnreadableImage("is a 16-bit CMYK file, to which `bits` cannot apply. Save it as RGB.")
    if header := DEEP_PPM_HEADER.match(content):
        samples = content[header.end() :]
        values = np.frombuffer(samples, ">u2") if content[1:2] == b"6" else np.array(samples.split(), np.uint16)
        values = values[: 3 * opened.height * opened.width].reshape(opened.height, opened.width, 3)
    else:
        import imagecodecs

        is_png = opened.format == "PNG"
        values = imagecodecs.png_decode(content) if is_png else imagecodecs.tiff_decode(content, index=0)
        if not is_png and opened.tag_v2.get(ExifTags.Base.PlanarConfiguration) == 2:
            values = np.moveaxis(values, 0, 2)
    n_colours = 1 if values.shape[2] == 2 else 3
    channels = [_to_8_bits(values[..., :n_colours], settings.bits, effects)]
    if settings.bits is None:  # The depth is not in doubt after all.
        return opened
    effects.update(["deep_colour", "exact_levels"] if header else ["deep_colour"])
    if opened.has_transparency_data:  # Opacity uses all 16 bits, however few the colours use.
        channels.append(_to_8_bits(values[..., n_colours : n_colours + 1], 16, effects))
    image = Image.fromarray(np.concatenate(channels, axis=2))
    image.getexif()[ExifTags.Base.Orientation] = opened.getexif().get(ExifTags.Base.Orientation, 1)
    return image


def is_dicom(content: bytes) -> bool:
    return content[DICOM_MARK_END - 4 : DICOM_MARK_END] == b"DICM"


def open_dicom(content: bytes, as_volume: bool = False, **options: Any) -> Any:
    """Parse a DICOM file with pydicom, whose warnings are silenced because they quote tags that can name a patient.

    With `as_volume` it may have several frames, and the caller must have checked their number and size.
    """
    from pydicom import FileMetaDataset, dcmread, filereader, uid

    logging.getLogger("pydicom").setLevel(logging.CRITICAL + 1)
    warnings.filterwarnings("ignore", module="pydicom")
    (stream := io.BytesIO(content)).seek(DICOM_MARK_END)
    meta = filereader.read_dataset(stream, False, True, stop_when=lambda tag, *_: tag.group != 2)
    if meta.get("TransferSyntaxUID") == uid.DeflatedExplicitVRLittleEndian:
        # pydicom would unpack the whole file before it read any tag, however large that made it.
        deflated = stream.read()
        start = io.BytesIO(zlib.decompressobj(-zlib.MAX_WBITS).decompress(deflated, MAX_DICOM_TAG_BYTES))
        tags = filereader.read_dataset(start, False, True, stop_when=lambda tag, *_: tag.group >= 0x7FE0)
        if options.get("stop_before_pixels"):
            tags.file_meta = FileMetaDataset(meta)
            return tags
        n_pixels = int(tags.get("NumberOfFrames") or 1) * tags.Rows * tags.Columns if as_volume else _count_pixels(tags)
        n_bytes = n_pixels * min(tags.SamplesPerPixel * tags.BitsAllocated, 64) // 8 + MAX_DICOM_TAG_BYTES
        if len(zlib.decompressobj(-zlib.MAX_WBITS).decompress(deflated, n_bytes)) == n_bytes:
            raise UnreadableImage("is a DICOM file that unpacks to far more than its image")
    return dcmread(io.BytesIO(content), **options)


def _count_pixels(file: Any) -> int:
    if (n_frames := int(file.get("NumberOfFrames") or 1)) > 1:
        raise UnreadableImage(f"is a DICOM file of {n_frames:,} frames. {SEVERAL_FRAMES} {AS_VOLUME}")
    if file.Rows * file.Columns > MAX_PIXELS:
        raise UnreadableImage(TOO_LARGE)
    return file.Rows * file.Columns


def _decode_dicom(content: bytes, settings: Preprocessing, effects: Effects) -> Image.Image:
    """Decode a DICOM file into the RGB image that a viewer would show."""
    file = open_dicom(content)
    if not {"PixelData", "FloatPixelData", "DoubleFloatPixelData"} & set(file.dir("PixelData")):
        raise UnreadableImage("is a DICOM file that holds no image, or is cut short")
    _count_pixels(file)
    values = _stored_values(file)
    if values.shape[:2] != (file.Rows, file.Columns) or values.ndim != (2 if file.SamplesPerPixel == 1 else 3):
        raise UnreadableImage(f"is a DICOM file of several frames. {SEVERAL_FRAMES}")
    if settings.exact_levels and (corrected := _correct_bits(values, file)) is not values:
        values = corrected
        effects.add("exact_levels")
    # An "enhanced" file keeps its transforms and spacing in nested sequences, where pydicom's functions do not look.
    for groups in [*file.get("SharedFunctionalGroupsSequence", []), *file.get("PerFrameFunctionalGroupsSequence", [])]:
        for name in ("PixelValueTransformationSequence", "FrameVOILUTSequence", "PixelMeasuresSequence"):
            for tags in groups.get(name, []):
                file.update(tags)

    # A file of floats should have neither tag, and pydicom cannot apply a window without them. Any range will do.
    if lacks_range := values.dtype.kind == "f" and not ("BitsStored" in file and "PixelRepresentation" in file):
        file.BitsStored, file.PixelRepresentation = 16, 0

    def show(exact: bool) -> np.ndarray:
        if file.PhotometricInterpretation == "PALETTE COLOR":
            brightness = _palette_brightness(levels, file, exact)
        elif values.ndim == 3:
            brightness = levels / (2**file.BitsStored - 1)
        else:
            brightness = _dicom_brightness(levels, file, settings.window, exact, exact or lacks_range)
        return np.rint(255 * np.nan_to_num(brightness).clip(0, 1)).astype(np.uint8)

    levels = np.unique(values)  # Transforming each distinct value once takes far less memory than each pixel.
    earlier, shown = show(exact=False), show(settings.exact_levels)
    effects.update(["dicom"] if np.array_equal(earlier, shown) else ["dicom", "exact_levels"])
    if values.itemsize > 2:
        table, values = shown, np.searchsorted(levels, values)
    else:
        table = np.zeros((2**16, *shown.shape[1:]), np.uint8)
        table[levels] = shown  # Negative values count from the table's end.
    image = Image.fromarray(table[values]).convert("RGB")
    if settings.exact_levels:
        image.info = {"icc_profile": file.get("ICCProfile"), "pixel_aspect": _pixel_aspect(file)}
    return image


def _pixel_aspect(file: Any) -> float:
    """Return a pixel's height as a multiple of its width, or 1 if they are within 1% or the file does not say."""
    for name in ("PixelSpacing", "ImagerPixelSpacing", "NominalScannedPixelSpacing", "PixelAspectRatio"):
        with suppress(TypeError, ValueError, ZeroDivisionError):  # The tag is absent, empty or malformed.
            height, width = map(float, file.get(name))
            if 0.01 < height / width < 100:
                return height / width if abs(height / width - 1) > 0.01 else 1
    return 1


def _stored_values(file: Any, **options: Any) -> np.ndarray:
    """Unpack the pixels, with YBR colours as RGB. Decoders differ slightly, so the same one is always chosen."""
    from pydicom import pixels, uid

    if file.file_meta.TransferSyntaxUID in PROGRESSIVE_JPEG_SYNTAXES:  # They are retired, so pydicom has no decoder.
        file.file_meta.TransferSyntaxUID = uid.JPEGExtended12Bit
    if not (syntax := file.file_meta.TransferSyntaxUID).is_compressed or syntax == uid.RLELossless:
        return pixels.pixel_array(file, **options)
    import imagecodecs  # noqa: F401  (Inside the plugin, its absence would look like a damaged file.)

    with suppress(ValueError):  # It has been added already.
        pixels.get_decoder(syntax).add_plugin(__name__, (__name__, "_decode_frame"))
    return pixels.pixel_array(file, decoding_plugin=__name__, **options)


def frame_values(file: Any, number: int, tags: Any) -> np.ndarray:
    """Return one frame of a grey DICOM file in physical units, by the modality transform in `tags`."""
    stored = _correct_bits(_stored_values(file, index=number), file, index=number)
    return _physical_values(stored, tags, exact=True)


def _correct_bits(values: np.ndarray, file: Any, **options: Any) -> np.ndarray:
    """Return `values` itself unless pydicom misread them. It ignores HighBit, and takes a JPEG's sign from its top bit.

    The value is in the BitsStored bits that end at HighBit (PS3.5 8.1.1).
    """
    from pydicom import uid

    if values.dtype.kind == "f":
        return values
    n_bits, width, is_signed = file.BitsStored, 8 * values.itemsize, values.dtype.kind == "i"
    top = file.HighBit + 1 if file.get("HighBit") else n_bits
    contradiction = "is a DICOM file whose values do not fit its tags BitsStored and HighBit. Correct those tags."

    def fits(numbers: np.ndarray, bits: int, signed: bool) -> bool:
        lowest = -(2 ** (bits - 1)) if signed else 0
        return lowest <= int(numbers.min()) and int(numbers.max()) < lowest + 2**bits

    if top < n_bits and not fits(values, top, is_signed):
        raise UnreadableImage(contradiction)
    if n_bits < top <= width:
        cells = _stored_values(file, correct_unused_bits=False, **options)
        # Some programs write the last allocated bit as HighBit, although their values lie in the lowest bits.
        lie_low = fits(cells, n_bits, False) or fits(cells, n_bits, is_signed)
        if cells.any() and not (lie_low and (cells % 2 ** (top - n_bits)).any()):
            return (cells << (width - top)) >> (width - n_bits)
    if is_signed and not fits(values, n_bits, True):
        if fits(values, n_bits, False):
            return (values << (width - n_bits)) >> (width - n_bits)
        if file.file_meta.TransferSyntaxUID in uid.JPEGLSTransferSyntaxes:
            raise UnreadableImage(contradiction)
    return values


def is_available(syntax: str) -> bool:
    """This and `_decode_frame` make this file a plugin that decodes the JPEG formats for pydicom."""
    return True


def _decode_frame(frame: bytes, runner: Any) -> bytes:
    import imagecodecs
    from pydicom import uid

    if runner.transfer_syntax in uid.JPEG2000TransferSyntaxes:
        values = imagecodecs.jpeg2k_decode(frame)
        if runner.photometric_interpretation in ("YBR_ICT", "YBR_RCT"):
            runner.set_option("photometric_interpretation", "RGB")
    elif b"\xff\xd9" not in frame[frame.rfind(b"\xff\xda") :]:  # No end follows the scan. libjpeg would add grey.
        raise ValueError("the frame is cut short")
    elif runner.transfer_syntax in uid.JPEGLSTransferSyntaxes:
        values = imagecodecs.jpegls_decode(frame)
    else:  # Naming one colour space twice leaves the conversion to pydicom, which knows the real one.
        space = "RGB" if runner.samples_per_pixel == 3 else None
        values = imagecodecs.jpeg_decode(frame, colorspace=space, outcolorspace=space)
        is_ybr = runner.photometric_interpretation in ("YBR_FULL", "YBR_FULL_422")
        if is_ybr and values.itemsize > 1:  # pydicom converts only 8 bits.
            values = imagecodecs.jpeg8_decode(frame, colorspace="YCbCr", outcolorspace="RGB")
            runner.set_option("photometric_interpretation", "RGB")
    if values.shape[:2] != (runner.rows, runner.columns):
        raise ValueError("the frame has another size than the file declares")
    runner.set_option("planar_configuration", 0)
    runner.set_option("bits_allocated", 8 * values.itemsize)
    return values.tobytes()


def _white_of_table(highest: int, declared_bits: int) -> int:
    """Return the entry that means white. Some tables declare 16 bits and hold 8 or 12, or the other way round."""
    used_bits = max(8, int(highest).bit_length())
    return 2 ** (declared_bits if 0 <= declared_bits - used_bits <= 1 else used_bits) - 1


def _palette_brightness(stored: np.ndarray, file: Any, exact: bool) -> np.ndarray:
    from pydicom import pixels

    if not exact or "RedPaletteColorLookupTableData" not in file:  # pydicom reads only segmented palettes right.
        with suppress(*TABLE_ERRORS):
            colours = pixels.apply_color_lut(stored, file)[..., :3]
            return colours / np.iinfo(colours.dtype).max
    descriptor = file.RedPaletteColorLookupTableDescriptor
    names = [f"{colour}PaletteColorLookupTableData" for colour in ("Red", "Green", "Blue")]
    table = np.stack([_entries(file[name].value, descriptor, file) for name in names], axis=1)
    return _look_up(stored, table, descriptor) / _white_of_table(table.max(), descriptor[2])


def _physical_values(stored: np.ndarray, file: Any, exact: bool) -> np.ndarray:
    """Apply the modality transform, which is a rescaling or a look-up table."""
    from pydicom import pixels

    _remove_if_empty(file, "RescaleSlope", "RescaleIntercept")
    if not file.get("ModalityLUTSequence"):
        return pixels.apply_modality_lut(stored, file)
    if not exact:  # pydicom's index overflows in a long table for signed values.
        with suppress(*TABLE_ERRORS):
            return pixels.apply_modality_lut(stored, file)
    descriptor = file.ModalityLUTSequence[0].LUTDescriptor
    table = _entries(file.ModalityLUTSequence[0].LUTData, descriptor, file)
    return _look_up(stored, table, _with_sign(descriptor, stored.dtype.kind == "i"))


def _remove_if_empty(file: Any, *names: str) -> None:
    for name in names:
        if name in file and file[name].is_empty:
            del file[name]


def _with_sign(descriptor: Any, is_signed: bool) -> tuple[int, int]:
    """Return a table's length and first input. That is signed if the inputs can be negative (PS3.3 C.11.2.1.1).

    A file with implicit types does not say so itself, and -1024 is then read as 64512.
    """
    return descriptor[0], int(np.array(descriptor[1]).astype(np.int16 if is_signed else np.uint16))


def _dicom_brightness(
    stored: np.ndarray, file: Any, window: tuple[float, float] | None, exact: bool, exact_floats: bool
) -> np.ndarray:
    """Turn a grey DICOM image's stored values into brightness, from 0 for black to 1 for white.

    The modality transform gives physical units, such as Hounsfield's. The VOI (values of interest) transform, which is
    a window or a look-up table, then says which of them to show. Without one, the image's own range is shown.
    """
    from pydicom import pixels

    _remove_if_empty(file, "WindowCenter", "WindowWidth", "VOILUTFunction")
    is_padding = (_find_padding(stored, file) | ~np.isfinite(stored)) & exact
    values = _physical_values(stored, file, exact)
    if window:
        file.WindowCenter, file.WindowWidth, file.VOILUTFunction = *window, "LINEAR"
    if not window and file.get("VOILUTSequence"):
        descriptor = file.VOILUTSequence[0].LUTDescriptor
        table = _entries(file.VOILUTSequence[0].LUTData, descriptor, file)
        # A table that covers none of the image's values may have lost the sign of its first input.
        is_misread = exact and (values.max() < descriptor[1] or values.min() >= descriptor[1] + len(table))
        values = _look_up(values, table, _with_sign(descriptor, values.max() < 2**15) if is_misread else descriptor)
        black, white = 0.0, _white_of_table(table.max(), descriptor[2]) if exact else 2 ** descriptor[2] - 1
    elif "WindowCenter" in file and (width := np.ravel(file.get("WindowWidth", 0))[0]) > 0:
        is_float = stored.dtype.kind == "f" and exact_floats
        if (width < 1 or is_float) and file.get("VOILUTFunction", "LINEAR") == "LINEAR":
            file.VOILUTFunction = "LINEAR_EXACT"  # The other form of the formula is for whole numbers.
        # The range of pydicom's result depends on the file, and shows in what becomes of the most extreme values.
        values, (black, white) = (pixels.apply_windowing(each, file) for each in (values, np.array([-np.inf, np.inf])))
    else:
        content = values if is_padding.all() else values[~is_padding]
        black, white = float(content.min()), float(content.max())
    brightness = (values.astype(np.float64) - black) / ((white - black) or 1)
    is_inverted = file.PhotometricInterpretation == "MONOCHROME1" or file.get("PresentationLUTShape") == "INVERSE"
    return np.where(is_padding, 0, 1 - brightness if is_inverted else brightness)


def _find_padding(stored: np.ndarray, file: Any) -> np.ndarray:
    """Return which values only fill the frame around the image (PS3.3 C.7.5.1.1.2)."""
    kind = {"f4": "Float", "f8": "DoubleFloat"}.get(stored.dtype.str[1:], "")
    ends = [file.get(f"{kind}PixelPadding{name}") for name in ("Value", "RangeLimit")]
    if ends[0] is None:
        return np.zeros(stored.shape, bool)
    limits = np.array([end for end in ends if end is not None])
    limits = limits.astype(stored.dtype) if stored.itemsize == 2 else limits  # -2000 may be written as 63536.
    return (limits.min() <= stored) & (stored <= limits.max())


def _entries(data: Any, descriptor: Any, file: Any) -> np.ndarray:
    if not isinstance(data, bytes):
        return np.asarray(data)
    if len(data) < 2 * (descriptor[0] or 2**16):
        return np.frombuffer(data, np.uint8)
    return np.frombuffer(data, "<u2" if file.file_meta.TransferSyntaxUID.is_little_endian else ">u2")


def _look_up(values: np.ndarray, table: np.ndarray, descriptor: Any) -> np.ndarray:
    """Apply a look-up table. pydicom's own functions go wrong if a table of 8-bit entries has more than 256."""
    return table[(np.rint(values.astype(float)).astype(int) - descriptor[1]).clip(0, (descriptor[0] or 2**16) - 1)]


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
