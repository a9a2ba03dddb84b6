import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from analysis.errors import InputError
from tests.dicom_files import dicom_bytes
from tests.support import CHECKOUT, listed, packed, write_image
from trainables.data.copies import duplicate_sets
from trainables.data.dataset import Dataset
from trainables.data.formats.builtin import FORMATS
from trainables.data.opening import open_file
from trainables.data.packing import without_rows
from trainables.data.patients import find_patients
from trainables.data.preprocessing import Preprocessing, prepare
from trainables.settings import content_hash

FOLDER = {"format": "folder", "path": "scans", "size": 8}


@pytest.fixture(autouse=True)
def scans():
    for number in range(6):
        write_image(f"scans/{number % 2}/{number}.bmp")


def noise(*shape, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*shape, 3), dtype=np.uint8))


def fingerprint_in_earlier_releases(dataset, resize="crop"):
    samples = {name: column for name, column in dataset.samples.to_json().items() if name != "pictures"}
    return content_hash([samples, {"height": 8, "width": 8, "resize": resize, "fundus": "none", "bits": 16}])


def names_of_copies(dataset):
    return sorted([dataset.samples.ids[row] for row in rows] for rows in duplicate_sets(dataset.samples))


def test_an_unchanged_source_is_not_read_again(monkeypatch):
    first = packed(FOLDER)
    monkeypatch.setattr("trainables.data.files.folders.LocalFolder.read", None)
    monkeypatch.setattr("trainables.data.packing.cache_lock", None)  # A read-only cache allows none.
    assert packed(FOLDER).folder == first.folder


def test_a_changed_image_is_noticed_even_with_the_same_size_and_date():
    first, status = packed(FOLDER), Path("scans/0/0.bmp").stat()
    os.utime(write_image("scans/0/0.bmp", seed=1), ns=(status.st_atime_ns, status.st_mtime_ns))
    assert Path("scans/0/0.bmp").stat().st_size == status.st_size
    assert packed(FOLDER).fingerprint != first.fingerprint


def test_every_preprocessing_setting_is_part_of_the_fingerprint():
    changes = [{"size": [8, 9]}, {"fundus": "crop"}, {"fundus": "graham"}]
    changes += [{"resize": how} for how in ("crop", "pad", "stretch")]
    assert len({packed(FOLDER | change).fingerprint for change in changes}) == len(changes)


def test_skipping_an_unreadable_image_is_like_not_having_it():
    without = packed(FOLDER, Path("other cache"))
    Path("scans/0/1a.jpg").write_bytes(b"\xff\xd8\xff")
    with pytest.raises(InputError, match=r"(?s)0/1a.jpg.*skip_unreadable"):
        packed(FOLDER)
    assert not Path("cache").exists()
    skipped = packed(FOLDER | {"skip_unreadable": True})
    assert (skipped.fingerprint, skipped.images.tobytes()) == (without.fingerprint, without.images.tobytes())
    with pytest.raises(InputError, match=r"1a\.jpg"):
        packed(FOLDER)


PACKING_SCRIPT = f"from tests.support import packed; print(packed({FOLDER}).fingerprint)"


def start_packing_process(setup_code=""):
    return subprocess.Popen(
        [sys.executable, "-c", setup_code + PACKING_SCRIPT],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env={"PYTHONPATH": CHECKOUT},
    )


@pytest.mark.long
def test_of_two_processes_that_start_together_one_packs_and_the_other_waits():
    slow_down = "import os, time; os.fsync = lambda _: time.sleep(2); "
    (first, first_log), (second, second_log) = (
        process.communicate() for process in [start_packing_process(slow_down), start_packing_process(slow_down)]
    )
    assert first.strip() == second.strip() == packed(FOLDER).fingerprint
    assert (first_log + second_log).count("Packing") == 1


def test_a_packer_that_is_killed_leaves_no_half_dataset():
    killed = start_packing_process("import os; os.fsync = lambda _: os.kill(os.getpid(), 9); ")
    killed.communicate()
    assert killed.returncode == -9
    assert [path.name for path in Path("cache").iterdir()] == ["index"]
    assert packed(FOLDER).images.tobytes() == packed(FOLDER, Path("other cache")).images.tobytes()
    assert not list(Path("cache").rglob("*.partial"))


def test_a_damaged_or_newer_pack_is_refused(monkeypatch):
    folder = packed(FOLDER).folder
    os.truncate(folder / "images.uint8", 10)
    with pytest.raises(InputError, match="damaged"):
        Dataset.open(folder)
    monkeypatch.setattr("trainables.data.dataset.FORMAT_VERSION", 0)
    with pytest.raises(InputError, match="Upgrade"):
        Dataset.open(folder)


def test_a_disk_error_is_neither_skipped_nor_cached_as_an_unreadable_image(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(InputError, match="Is a directory"):
        patch.setattr("trainables.data.files.folders.LocalFolder.read", lambda *_: Path("scans").read_bytes())
        packed(FOLDER | {"skip_unreadable": True})
    assert len(packed(FOLDER).samples) == 6


def test_copies_are_found_by_their_pixels_whatever_the_file():
    noise(200, 200).save("scans/0/photo.jpg")  # It is large enough to be packed from a reduced decoding.
    Image.open("scans/0/photo.jpg").save("scans/0/photo_exported.png")
    for name, patient in (("scan", "a"), ("scan_renamed", "b")):
        Path(f"scans/1/{name}.dcm").write_bytes(dicom_bytes(np.asarray(noise(9, 9)), "RGB", PatientName=patient))
    dataset = packed(FOLDER | {"dicom": True})
    assert names_of_copies(dataset) == [["0/photo", "0/photo_exported"], ["1/scan.dcm", "1/scan_renamed.dcm"]]
    assert len(set(find_patients(dataset.samples))) == 8 and dataset.has_dicom
    assert dataset.fingerprint != fingerprint_in_earlier_releases(dataset, "pad")
    assert len(packed(FOLDER | {"dicom": True, "duplicates": "drop"}).samples) == 8
    loose = open_file("any digest", Path("scans/0/photo.jpg").read_bytes(), Preprocessing(32, 32), {}).hashes.picture
    assert loose == dataset.samples.pictures[dataset.samples.ids.index("0/photo_exported")]


def test_blank_images_and_images_that_only_shrink_alike_are_no_copies():
    for level in (0, 9):
        Image.new("RGB", (9, 9)).save(f"scans/0/blank{level}.png", compress_level=level)
        stripes = np.full((256, 256), 128, np.uint8)
        stripes[:, level % 2 :: 2], stripes[:, 1 - level % 2 :: 2] = 108, 148
        Image.fromarray(stripes).save(f"scans/1/stripes{level}.jpg", quality=100)
    dataset = packed(FOLDER)
    assert np.array_equal(*dataset.images[-2:]) and names_of_copies(dataset) == []


def test_a_copy_is_found_in_another_dataset_even_if_that_was_packed_without_pictures():
    first = packed(FOLDER).samples
    Image.open("scans/0/0.bmp").save("scans/0/0.png")
    Path("scans/0/0.bmp").unlink(), write_image("scans/1/5.bmp", seed=1)
    second = packed(FOLDER | {"size": 4}).samples
    assert second.has_copy_in(first).tolist() == [True] * 5 + [False]
    assert second.has_copy_in(replace(first, pictures=None)).tolist() == [False] + [True] * 4 + [False]


def test_only_a_dataset_with_oblong_images_or_new_copies_gets_another_fingerprint():
    for number, file in enumerate(Path("scans").glob("*/*")):
        noise(16, 16, seed=number // 2).save(file)  # Copies with the same bytes have always been known.
    square, source = packed(FOLDER), FORMATS["folder"](**FOLDER)
    assert square.fingerprint == fingerprint_in_earlier_releases(square) and square.has_dicom is False
    assert packed(FOLDER | {"resize": "pad"}).fingerprint == fingerprint_in_earlier_releases(square, "pad")
    with_edge = np.zeros((8, 16), np.uint8)
    with_edge[:, :2] = 255
    assert prepare(with_edge, source.preprocessing(listed(FOLDER))).max() > 200  # This is what its model would do.

    noise(16, 16, seed=0).save("scans/0/again.png")
    assert packed(FOLDER).fingerprint != fingerprint_in_earlier_releases(packed(FOLDER))
    Image.fromarray(with_edge).save("scans/0/again.png")
    padded, cropped = packed(FOLDER), packed(FOLDER | {"resize": "crop"})
    assert (padded.images[3].max() > 200, cropped.images[3].max()) == (True, 0)
    assert padded.fingerprint != cropped.fingerprint == fingerprint_in_earlier_releases(cropped)


def as_an_earlier_release_wrote_it(path):
    description = json.loads(path.read_text()) | {"format_version": 1}
    del description["samples"]["pictures"], description["has_dicom"]
    path.write_text(json.dumps(description))
    assert Dataset.open(path.parent).has_dicom is None


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("index/*.json", lambda path: path.write_bytes(b"")),
        ("index/*.json", lambda path: path.write_text("[]")),
        ("*/images.uint8", lambda path: os.truncate(path, 10)),
        ("*/images.uint8", Path.unlink),
        ("*/dataset.json", lambda path: os.truncate(path, 10)),
        ("*/dataset.json", lambda path: path.write_text(path.read_text().replace('"labels": [0', '"labels": [1'))),
        ("*/dataset.json", as_an_earlier_release_wrote_it),
    ],
)
def test_a_damaged_or_older_cache_is_packed_again(pattern, damage):
    first = packed(FOLDER)
    expected = first.fingerprint, first.images.tobytes(), first.samples.to_json()
    damage(next(Path("cache").glob(pattern)))
    again = packed(FOLDER)
    assert (again.fingerprint, again.images.tobytes(), again.samples.to_json()) == expected


def test_leaving_rows_out_is_like_not_having_them():
    fewer = without_rows(packed(FOLDER | {"resize": "pad"}), [0], Path("cache"))
    Path("scans/0/0.bmp").unlink()
    expected = packed(FOLDER | {"resize": "pad"}, Path("other cache"))
    assert (fewer.fingerprint, fewer.images.tobytes()) == (expected.fingerprint, expected.images.tobytes())
