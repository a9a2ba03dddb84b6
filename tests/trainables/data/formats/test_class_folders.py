import shutil
import zipfile
from pathlib import Path

import pytest

from analysis.errors import InputError
from tests.support import listed, packed, write_image

FOLDER = {"format": "folder", "path": "scans", "size": 8}


def write_scans(*names):
    for name in names:
        write_image(f"scans/{name}")


def test_numeric_folders_sort_as_numbers_and_clutter_is_ignored():
    write_scans("10/a.png", "9/b.JPG", "9/deeper/c.png", "9/._b.jpg", "__MACOSX/9/b.jpg", "9/.ipynb_checkpoints/b.png")
    for name in (".DS_Store", "9/Thumbs.db", "9/photo.heic"):
        Path("scans", name).touch()
    Path("scans/9/loop").symlink_to(Path("scans").absolute())
    listing = listed(FOLDER)
    assert (listing.classes, listing.samples.counts.tolist()) == (["9", "10"], [2, 1])
    assert listing.dropped == [("9/photo.heic", "not a known kind of image file")]


def test_parts_classes_and_groups_are_read_from_the_paths():
    write_scans("train/Mild/1_a.png", "train/none/2_a.png", "valid/mild/3_a.png", "test/none/3_b.png")
    with pytest.raises(InputError, match="order cannot be guessed"):
        listed(FOLDER)
    samples = listed(FOLDER | {"classes": ["none", "mild"], "group_pattern": r"^(\d+)_"}).samples
    assert sorted(zip(samples.groups, samples.parts, samples.labels, strict=True)) == [
        ("1", "train", 1),
        ("2", "train", 0),
        ("3", "test", 0),
        ("3", "validation", 1),
    ]


@pytest.mark.parametrize("root_and_base_folder", [("scans", "."), (".", "scans")])
def test_a_zip_archive_is_the_same_dataset(root_and_base_folder):
    write_scans("0/a.png", "1/b.png")
    shutil.make_archive("archive", "zip", *root_and_base_folder)
    assert packed(FOLDER | {"path": "archive.zip"}).fingerprint == packed(FOLDER).fingerprint


@pytest.mark.parametrize("name", ["../0/out.png", "/0/out.png", "0\\..\\..\\out.png", "C:/0/out.png"])
def test_archive_members_cannot_escape(name):
    with zipfile.ZipFile("archive.zip", "w") as archive:
        archive.writestr(name, b"x")
    with pytest.raises(InputError, match="points outside the archive"):
        packed(FOLDER | {"path": "archive.zip"})


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ("MAX_ARCHIVE_BYTES", "unpacks to more than the limit"),
        ("MAX_FILE_BYTES", "is larger than the limit"),
        ("MAX_FILES", "holds more files than the limit"),
    ],
)
def test_an_archive_over_a_limit_is_refused(monkeypatch, limit, message):
    write_scans("0/a.png", "1/b.png")
    shutil.make_archive("archive", "zip", "scans")
    assert len(packed(FOLDER | {"path": "archive.zip"}, Path("other cache")).samples) == 2
    monkeypatch.setattr(f"trainables.data.files.folders.{limit}", 1)
    with pytest.raises(InputError, match=message):
        packed(FOLDER | {"path": "archive.zip"})


def test_images_without_class_folders_are_sent_to_the_table_format():
    write_scans("a.png", "b.png")
    with pytest.raises(InputError, match="format: table"):
        listed(FOLDER)
