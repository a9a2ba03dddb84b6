"""Files with more than 8 bits, or more than one frame, give the right pixels or a refusal."""

import io
import struct
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
from PIL import Image

from analysis.errors import InputError
from tests.support import packed, write_image
from trainables.data.preprocessing import Preprocessing, UnreadableImage, prepare

RAMP = np.tile(np.linspace(0, 1, 8), (8, 1))
FOLDER = {"format": "folder", "path": "scans", "size": 8}


def ramp(bits, channels=1):
    return np.dstack([np.rint(RAMP * (2**bits - 1)).astype(np.uint16)] * channels).squeeze()


def grey_tiff(data, bits, photometric):
    tags = {256: 8, 257: 8, 258: bits, 259: 1, 262: photometric, 273: 8, 278: 8, 279: len(data)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<I", 8 + len(data)) + data + struct.pack("<H", len(tags)) + entries + bytes(4)


def dataset_with(content, name, **settings):
    write_image("scans/0/plain.png")
    Path("scans/1").mkdir(exist_ok=True)
    Path("scans/1", name).write_bytes(content)
    return packed(FOLDER | settings)


def assert_is_ramp(pixels):
    assert np.abs(pixels - 255 * RAMP[..., None]).max() <= 0.55


@pytest.mark.parametrize(
    "content",
    [
        grey_tiff((65535 - ramp(16)).astype("<u2").tobytes(), 16, photometric=0),
        grey_tiff(bytes.fromhex("".join(f"{value:03x}" for value in ramp(12).flat)), 12, photometric=1),
    ],
    ids=["zero is white", "12 bits"],
)
def test_a_tiffs_header_is_heeded_and_that_changes_the_fingerprint(content):
    dataset = dataset_with(content, "a.tif")
    assert_is_ramp(dataset.images[1])
    assert dataset.preprocessing.exact_levels
    as_earlier_networks_saw_it = prepare(content, Preprocessing(8, 8, bits=16))
    assert as_earlier_networks_saw_it[0, -1, 0] <= 16


@pytest.mark.parametrize("bits", [8, 12, 14])
@pytest.mark.parametrize(
    ("name", "encode"),
    [
        ("grey.png", lambda bits: imagecodecs.png_encode(ramp(bits))),
        ("colour.png", lambda bits: imagecodecs.png_encode(ramp(bits, 3))),
        ("colour.tif", lambda bits: imagecodecs.tiff_encode(ramp(bits, 3), photometric="rgb")),
        ("colour.ppm", lambda bits: b"P6 # a comment\n8 8 65535\n" + ramp(bits, 3).astype(">u2").tobytes()),
        ("text.ppm", lambda bits: f"P3 8 8 65535 {' '.join(map(str, ramp(bits, 3).flat))}\n".encode()),
    ],
)
def test_one_file_that_leaves_its_top_bits_empty_is_refused_until_bits_is_set(name, encode, bits):
    content = bytes(encode(bits))
    with pytest.raises(InputError, match=rf"(?s)1/{name}: .* reach only {2**bits - 1}.*`bits: {bits}`"):
        dataset_with(content, name, skip_unreadable=True)
    with pytest.raises(UnreadableImage, match="needs `bits`"):
        prepare(content, Preprocessing(8, 8, exact_levels=True))
    assert_is_ramp(packed(FOLDER | {"bits": bits}).images[1])
    dark = packed(FOLDER | {"bits": 16})
    assert dark.images[1].max() <= 64 and not dark.preprocessing.exact_levels


def test_files_of_all_16_bits_need_no_setting_and_fewer_bits_are_then_not_advised():
    dataset = dataset_with(imagecodecs.png_encode(ramp(16)), "full.png")
    assert_is_ramp(dataset.images[1])
    assert dataset.fingerprint == packed(FOLDER | {"bits": 16}).fingerprint
    with pytest.raises(InputError, match="Other images use all 16 bits") as refusal:
        dataset_with(imagecodecs.png_encode(ramp(12)), "fewer.png")
    assert "bits: 12" not in str(refusal.value)


@pytest.mark.parametrize("kind", ["TIFF", "GIF", "PNG", "WEBP"])
def test_a_file_of_several_frames_is_refused(kind):
    first, second = (Image.new("L", (8, 8), grey) for grey in (0, 200))
    first.save(content := io.BytesIO(), kind, save_all=True, append_images=[second])
    with pytest.raises(InputError, match=r"1/film.*has several frames"):
        dataset_with(content.getvalue(), f"film.{kind}")


@pytest.mark.parametrize("kind", ["TIFF", "MPO"])
def test_a_preview_is_no_further_frame(kind):
    preview = Image.new("L", (2, 2))
    preview.encoderinfo = {"tiffinfo": {254: 1}}
    Image.new("L", (8, 8), 200).save(content := io.BytesIO(), kind, save_all=True, append_images=[preview])
    assert (prepare(content.getvalue(), Preprocessing(8, 8)) == 200).all()


def test_files_of_two_depths_are_not_given_one_value_of_bits():
    Path("scans/0").mkdir(parents=True)
    Path("scans/0/twelve.png").write_bytes(imagecodecs.png_encode(ramp(12)))
    with pytest.raises(InputError, match=r"two depths: some reach at most 4095.* save each scaled"):
        dataset_with(imagecodecs.png_encode(ramp(14)), "fourteen.png")
