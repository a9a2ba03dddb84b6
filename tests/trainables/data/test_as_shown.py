"""Colour profiles, pixels that are not square and floats give the picture that a viewer shows."""

import io
import struct
from dataclasses import replace
from pathlib import Path

import numpy as np
import pydicom
import pytest
from PIL import Image, ImageCms

from tests.dicom_files import dicom_bytes
from tests.support import packed, write_image
from trainables.data.preprocessing import Preprocessing, decode, prepare

SETTINGS = Preprocessing(8, 8, exact_levels=True)
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
IN_ADOBE_RGB, IN_SRGB = (175, 81, 39), (200, 80, 30)  # one colour


def adobe_rgb():
    """A profile with the primaries (adapted to D50) and the gamma of Adobe RGB (1998)."""
    points = {
        b"wtpt": (0.9642, 1, 0.8249),
        b"rXYZ": (0.60974, 0.31111, 0.01947),
        b"gXYZ": (0.20528, 0.62567, 0.06087),
        b"bXYZ": (0.14919, 0.06322, 0.74457),
    }
    tags = {name: struct.pack(">4s4x3i", b"XYZ ", *(round(65536 * v) for v in xyz)) for name, xyz in points.items()}
    tags |= dict.fromkeys([b"rTRC", b"gTRC", b"bTRC"], struct.pack(">4s4xIH6x", b"curv", 1, 563))
    start = 132 + 12 * len(tags)
    table = b"".join(struct.pack(">4sII", name, start + 20 * number, 20) for number, name in enumerate(tags))
    body = SRGB[4:128] + struct.pack(">I", len(tags)) + table + b"".join(tags.values())
    return struct.pack(">I", 4 + len(body)) + body


def saved(image, kind="PNG", **options):
    image.save(content := io.BytesIO(), kind, **options)
    return content.getvalue()


def dataset_with(content, name, **settings):
    write_image("scans/0/plain.png")
    Path("scans/1").mkdir(exist_ok=True)
    Path("scans/1", name).write_bytes(content)
    return packed({"format": "folder", "path": "scans", "size": 8, "dicom": True, "group_tag": None} | settings)


@pytest.mark.parametrize("resize", ["pad", "crop", "stretch"])
@pytest.mark.parametrize("kind", ["PNG", "JPEG", "TIFF", "WEBP", "DICOM"])
def test_a_colour_profile_is_applied_unless_the_network_was_trained_without(kind, resize):
    image, settings = Image.new("RGB", (32, 16), IN_ADOBE_RGB), replace(SETTINGS, resize=resize)
    if kind == "DICOM":
        content = dicom_bytes(np.asarray(image), "RGB", ICCProfile=adobe_rgb())
    else:
        content = saved(image, kind, icc_profile=adobe_rgb(), lossless=True)
    assert prepare(content, settings)[4, 4].tolist() == pytest.approx(IN_SRGB, abs=2)
    assert prepare(content, replace(settings, exact_levels=False))[4, 4].tolist() == pytest.approx(IN_ADOBE_RGB, abs=1)


def test_grahams_filter_gets_the_converted_colours():
    def disc(colour, **options):
        distance = np.hypot(*np.mgrid[-32:32, -32:32])[..., None]
        return saved(Image.fromarray(np.select([distance < 9, distance < 30], [128, colour]).astype("u1")), **options)

    settings = Preprocessing(59, 59, fundus="graham", exact_levels=True)  # the disc's own size
    converted = prepare(disc(IN_ADOBE_RGB, icc_profile=adobe_rgb()), settings).astype(int)
    right, wrong = (np.abs(converted - prepare(disc(colour), settings)).mean() for colour in (IN_SRGB, IN_ADOBE_RGB))
    assert right < wrong / 3


@pytest.mark.parametrize(
    ("profile", "pixels_change"),
    [(adobe_rgb(), True), (SRGB, False), (adobe_rgb()[:150], False), (b"no profile", False)],
    ids=["Adobe RGB", "sRGB", "cut short", "nonsense"],
)
def test_a_profile_changes_the_fingerprint_only_with_the_pixels_and_hides_no_copy(profile, pixels_change):
    dataset = dataset_with(saved(Image.open(write_image("plain.png")), icc_profile=profile), "copy.png")
    assert dataset.preprocessing.exact_levels == pixels_change != np.array_equal(*dataset.images)
    assert dataset.samples.pictures[0] == dataset.samples.pictures[1]


def test_cmyk_with_a_profile_for_rgb_is_read_as_without_one():
    image = Image.new("CMYK", (8, 8), (55, 175, 225, 0))
    assert (prepare(saved(image, "TIFF", icc_profile=adobe_rgb()), SETTINGS) == (200, 80, 30)).all()


def in_groups(**tags):
    groups, measures = pydicom.Dataset(), pydicom.Dataset()
    measures.update(tags)
    groups.PixelMeasuresSequence = [measures]
    return {"SharedFunctionalGroupsSequence": [groups]}


def disc_of_pixels(height, width):
    """A round disc that fills 0.8 of a square frame, which has this many pixels."""
    rows, columns = np.meshgrid(np.linspace(-1, 1, height), np.linspace(-1, 1, width), indexing="ij")
    return (255 * (np.hypot(rows, columns) < 0.8)).astype(np.uint8)


@pytest.mark.parametrize(
    ("shape", "tags"),
    [
        ((50, 100), {"PixelAspectRatio": [2, 1]}),
        ((900, 300), {"PixelSpacing": [0.1, 0.3], "ImagerPixelSpacing": [1, 1]}),
        ((50, 100), {"PixelSpacing": [0, 0], "PixelAspectRatio": None, "ImagerPixelSpacing": [0.4, 0.2]}),
        ((50, 100), in_groups(PixelSpacing=[2, 1])),
        ((100, 100), {"PixelSpacing": 2}),
    ],
)
@pytest.mark.parametrize("resize", ["pad", "crop"])
def test_a_disc_stays_round_whatever_the_shape_of_its_pixels(shape, tags, resize):
    content = dicom_bytes(disc_of_pixels(*shape), **tags)
    is_lit = prepare(content, Preprocessing(100, 100, resize, exact_levels=True))[..., 0] > 127
    assert [is_lit.any(axis).sum() for axis in (0, 1)] == pytest.approx([80, 80], abs=2)


@pytest.mark.parametrize(
    ("spacing", "resize", "pixels_change"), [(2, "pad", True), (2, "stretch", False), (1.001, "pad", False)]
)
def test_the_shape_of_pixels_changes_the_fingerprint_only_with_the_pixels(spacing, resize, pixels_change):
    content = dicom_bytes(disc_of_pixels(50, 100), PixelSpacing=[spacing, 1])
    dataset = dataset_with(content, "a.dcm", resize=resize)
    earlier = prepare(content, Preprocessing(8, 8, resize))
    assert dataset.preprocessing.exact_levels == pixels_change != np.array_equal(dataset.images[1], earlier)


@pytest.mark.parametrize(("name", "kind"), [("FloatPixelData", "<f4"), ("DoubleFloatPixelData", "<f8")])
@pytest.mark.parametrize(
    ("tags", "window", "expected"),
    [
        ({}, None, [0, 51, 102, 255, 0]),
        ({"WindowCenter": 0.5, "WindowWidth": 1}, None, [0, 102, 204, 255, 0]),
        ({"WindowCenter": 0.5, "WindowWidth": 1, "VOILUTFunction": "SIGMOID"}, None, [30, 102, 196, 254, 0]),
        ({}, (0, 4), [128, 153, 178, 255, 0]),
    ],
)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_floats_are_windowed_and_one_that_is_no_number_is_black(name, kind, tags, window, expected):
    file = pydicom.dcmread(io.BytesIO(dicom_bytes(np.zeros((1, 5), np.uint8), **tags)))
    del file.PixelData, file.BitsStored, file.HighBit, file.PixelRepresentation
    file.update({name: np.array([0, 0.4, 0.8, 2, np.nan], kind).tobytes(), "BitsAllocated": 8 * int(kind[2])})
    file.save_as(content := io.BytesIO())
    shown = prepare(content.getvalue(), Preprocessing(1, 5, window=window, exact_levels=True))
    assert shown[0, :, 0].tolist() == pytest.approx(expected, abs=1)


def test_floats_that_an_earlier_release_could_read_keep_its_pixels_unless_the_fingerprint_says_otherwise():
    file = pydicom.dcmread(io.BytesIO(dicom_bytes(np.zeros((1, 3), np.uint8), WindowCenter=2, WindowWidth=4)))
    del file.PixelData
    file.update({"FloatPixelData": np.array([0, 1, 3], "<f4").tobytes(), "BitsAllocated": 32, "BitsStored": 32})
    file.save_as(content := io.BytesIO())
    for exact, expected in ((False, [0, 85, 255]), (True, [0, 64, 191])):
        image = decode(content.getvalue(), Preprocessing(1, 3, exact_levels=exact), effects := set())
        assert (np.asarray(image)[0, :, 0].tolist(), "exact_levels" in effects) == (expected, exact)
