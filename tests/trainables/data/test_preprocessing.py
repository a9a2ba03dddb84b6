import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps
from scipy.ndimage import gaussian_filter

from trainables.data.preprocessing import Preprocessing, UnreadableImage, prepare

RAMP = np.tile(np.linspace(0, 255, 16).astype(np.uint8), (8, 1))
GREY = Image.fromarray(RAMP)


def encode(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        *(encode(GREY.convert(mode)) for mode in ("L", "LA", "P", "RGB", "RGBA")),
        encode(GREY.convert("CMYK"), "TIFF"),
        encode(GREY.convert("RGB").convert("CMYK"), "JPEG", quality=100),
        *(encode(Image.fromarray(RAMP.astype(np.uint16) * 257), kind) for kind in ("PNG", "TIFF")),
        encode(Image.fromarray((RAMP.astype(np.uint16) * 257).astype(">u2")), "TIFF"),
        encode(Image.fromarray(RAMP.astype(np.float32) / 255), "TIFF"),
        encode(GREY, "BMP"),
        encode(GREY, "WEBP", lossless=True),
    ],
    ids=range(13),
)
def test_every_kind_of_image_gives_the_same_pixels(content):
    pixels = prepare(content, Preprocessing(8, 16))
    assert (pixels.shape, pixels.dtype) == ((8, 16, 3), np.uint8)
    assert abs(pixels.astype(int) - RAMP[..., None]).max() <= 1


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF"])
def test_a_photograph_is_turned_upright(kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    on_its_side = GREY.resize((1600, 800), Image.Resampling.NEAREST).rotate(90, expand=True)
    pixels = prepare(encode(on_its_side, kind, exif=exif), Preprocessing(8, 16))
    assert abs(pixels.astype(int) - RAMP[..., None]).max() <= 4


def test_crop_pad_and_stretch():
    crop, pad, stretch = (prepare(RAMP, Preprocessing(8, 8, how))[..., 0] for how in ("crop", "pad", "stretch"))
    assert np.array_equal(crop, RAMP[:, 4:12])
    assert stretch[0, 1:-1] == pytest.approx(RAMP[0].reshape(8, 2).mean(axis=1)[1:-1], abs=1)
    assert np.array_equal(pad, np.pad(stretch[:4], ((2, 2), (0, 0))))


def test_a_jpeg_decoded_at_reduced_size_looks_the_same():
    smooth = gaussian_filter(np.random.default_rng(0).normal(128, 1500, (800, 1200)), 12).clip(0, 255)
    content = encode(Image.fromarray(smooth.astype(np.uint8)), "JPEG", quality=95)
    in_full = ImageOps.fit(Image.open(io.BytesIO(content)), (64, 64), Image.Resampling.BILINEAR)
    assert abs(prepare(content, Preprocessing(64, 64, "crop"))[..., 0] - np.asarray(in_full, float)).mean() < 1


def photograph(frame, centre, radius, background=0):
    """Return a PNG of a disc with one dark lesion, half way from its centre to its right edge."""
    image = Image.new("RGB", frame, (background,) * 3)
    ImageDraw.Draw(image).circle(centre, radius, (180, 90, 40))
    ImageDraw.Draw(image).circle((centre[0] + radius / 2, centre[1]), radius / 25, (140, 60, 30))
    ImageDraw.Draw(image).text((2, 2), "OD", "white")
    return encode(image)


def test_the_fundus_is_framed_alike_whatever_the_camera_did():
    settings = Preprocessing(64, 64, fundus="crop")
    tight = prepare(photograph((600, 600), (300, 300), 299), Preprocessing(64, 64)).astype(float)
    off_centre = prepare(photograph((1500, 1000), (600, 520), 400, background=6), settings)
    cut_off = prepare(photograph((900, 500), (450, 250), 300), settings)
    assert abs(off_centre - tight).mean() < 2.5
    assert abs(cut_off - tight)[8:-8].mean() < 2
    assert not cut_off[:4].any()
    assert not prepare(np.zeros((9, 9), np.uint8), settings).any()


def test_grahams_method_follows_its_definition():
    content = photograph((900, 700), (450, 350), 300)
    cropped = prepare(content, Preprocessing(240, 240, fundus="crop")).astype(float)
    expected = np.clip(4 * (cropped - gaussian_filter(cropped, (4, 4, 0))) + 128, 0, 255)
    expected[np.hypot(*(np.indices((240, 240)) - 119.5)) > 108] = 128
    pixels = prepare(content, Preprocessing(240, 240, fundus="graham"))
    assert abs(pixels - expected).max() < 12
    assert pixels[120, 180, 0] < 70


@pytest.mark.parametrize("side", [13_100, 60_000])
def test_a_huge_image_is_refused_from_its_header(side):
    content = bytearray(encode(GREY))
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    with pytest.raises(UnreadableImage, match="more pixels than the limit"):
        prepare(bytes(content), Preprocessing(8, 8))
