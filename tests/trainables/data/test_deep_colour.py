from pathlib import Path

import imagecodecs
import numpy as np
import pytest

from tests.support import packed
from trainables.data.preprocessing import Preprocessing, UnreadableImage, prepare
from trainables.settings import content_hash

VALUES = np.random.default_rng(0).integers(0, 4096, (4, 4, 3), dtype=np.uint16)
OPAQUE = np.full((4, 4, 1), 65535, np.uint16)
SETTINGS = Preprocessing(4, 4, bits=12, deep_colour=True)


@pytest.mark.parametrize(
    ("content", "values"),
    [
        (imagecodecs.png_encode(VALUES), VALUES),
        (imagecodecs.png_encode(np.dstack([VALUES, OPAQUE])), VALUES),
        (imagecodecs.png_encode(np.dstack([VALUES[..., 0], OPAQUE])), VALUES[..., :1]),
        (imagecodecs.tiff_encode(VALUES, photometric="rgb", compression="lzw"), VALUES),
    ],
    ids=["RGB", "RGBA", "grey with opacity", "TIFF"],
)
def test_twelve_bits_of_colour_span_the_whole_range(content, values):
    assert np.abs(prepare(bytes(content), SETTINGS) - values / 4095 * 255).max() <= 0.501


def test_values_beyond_the_bits_are_refused_and_networks_of_the_first_release_see_what_they_saw():
    with pytest.raises(UnreadableImage, match="outside 0 to 4095"):
        prepare(bytes(imagecodecs.png_encode(VALUES * 16)), SETTINGS)
    assert (prepare(bytes(imagecodecs.png_encode(VALUES)), Preprocessing(4, 4, bits=12)) == VALUES >> 8).all()


@pytest.mark.parametrize(("values", "keeps_fingerprint"), [(VALUES[..., 0].copy(), True), (VALUES, False)])
def test_only_datasets_whose_pixels_change_get_a_new_fingerprint(values, keeps_fingerprint):
    for label in (0, 1):
        Path(f"scans/{label}").mkdir(parents=True)
        Path(f"scans/{label}/a.png").write_bytes(imagecodecs.png_encode(values >> label))
    dataset = packed({"format": "folder", "path": "scans", "bits": 12, "size": 4})
    first_release = {"height": 4, "width": 4, "resize": "crop", "fundus": "none", "bits": 12}
    assert (dataset.fingerprint == content_hash([dataset.samples.identity(), first_release])) == keeps_fingerprint
    assert dataset.images.max() > 200
