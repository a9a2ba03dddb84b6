import os
from pathlib import Path

import numpy as np
import pytest

from analysis.errors import InputError
from tests.support import packed, write_npz

NPZ = {"format": "npz", "path": "data.npz"}
IMAGES = np.random.default_rng(0).integers(0, 256, (6, 4, 5, 3), dtype=np.uint8)
LABELS = np.array([0, 1, 2, 0, 1, 2])


def test_retinamnist_is_read_whole(real_data):
    dataset = packed({"format": "npz", "path": str(real_data / "retinamnist.npz")})
    with np.load(real_data / "retinamnist.npz") as arrays:
        for kind, packed_array in (("images", dataset.images), ("labels", dataset.samples.labels[:, None])):
            assert np.array_equal(
                packed_array, np.concatenate([arrays[f"{p}_{kind}"] for p in ("train", "val", "test")])
            )
    assert dataset.samples.counts.tolist() == [714, 186, 326, 282, 92]
    assert isinstance(dataset.images, np.memmap)


@pytest.mark.parametrize(
    ("images", "labels"),
    [
        (IMAGES, LABELS.astype(np.uint8)[:, None]),
        (IMAGES, LABELS + 1.0),
        (np.asfortranarray(IMAGES), LABELS.astype(">i4")),
    ],
)
def test_other_ways_to_save_the_same_arrays_give_the_same_dataset(images, labels):
    np.savez("clean.npz", images=IMAGES, labels=LABELS)
    np.savez_compressed("data.npz", images=images, labels=labels)
    assert packed(NPZ).fingerprint == packed(NPZ | {"path": "clean.npz"}).fingerprint


@pytest.mark.parametrize("grey", [IMAGES[..., 0], IMAGES[..., :1]])
def test_grey_images_fill_all_three_channels(grey):
    np.savez("data.npz", images=grey, labels=LABELS)
    assert np.array_equal(packed(NPZ).images, IMAGES[..., :1].repeat(3, axis=3))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": IMAGES, "y": LABELS}, "no array named images or labels. It holds: x, y"),
        ({"images": IMAGES, "labels": LABELS[:5]}, "one value for each of 6 images"),
        ({"images": IMAGES, "labels": np.eye(3)[LABELS]}, "one value for each of 6 images"),
        ({"images": IMAGES, "labels": LABELS / 2}, "whole numbers"),
        ({"images": IMAGES, "labels": LABELS.astype(object)}, "pickled"),
        ({"images": IMAGES, "labels": np.array(list("01201x"))}, "image 5: the grade 'x'"),
        ({"images": IMAGES, "labels": LABELS * 0}, "one class only"),
        ({"images": IMAGES, "labels": LABELS * 1000}, "the limit is"),
        ({"images": IMAGES, "labels": LABELS, "more_images": IMAGES}, "more_images would be left out"),
        ({"images": IMAGES / 255, "labels": LABELS}, "uint8"),
        ({"images": IMAGES.transpose(0, 3, 1, 2), "labels": LABELS}, "N, height, width, channels"),
    ],
)
def test_bad_arrays_are_refused(arrays, message):
    np.savez("data.npz", **arrays)
    with pytest.raises(InputError, match=message):
        packed(NPZ)


def test_a_download_that_was_cut_short_is_refused():
    os.truncate(write_npz("data.npz"), 500)
    with pytest.raises(InputError, match="not a readable"):
        packed(NPZ)


def test_a_source_is_packed_once_and_again_when_it_changes():
    write_npz("data.npz")
    first = packed(NPZ)
    written = (first.folder / "images.uint8").stat().st_mtime_ns
    Path("data.npz").rename("moved.npz")
    assert packed(NPZ | {"path": "moved.npz"}).folder == first.folder
    assert (first.folder / "images.uint8").stat().st_mtime_ns == written
    write_npz("moved.npz", seed=1)
    changed = [packed(NPZ | {"path": "moved.npz"} | more).fingerprint for more in ({}, {"size": 16})]
    assert len({first.fingerprint, *changed}) == 3


def test_parts_and_groups_are_read_from_prefixed_arrays():
    arrays = {"images": IMAGES, "labels": LABELS, "groups": np.array(list("aabbcc"))}
    np.savez("data.npz", **{f"{part}_{name}": array for part in ("train", "valid") for name, array in arrays.items()})
    samples = packed(NPZ).samples
    assert (samples.parts, samples.groups) == (["train"] * 6 + ["validation"] * 6, list("aabbcc") * 2)
