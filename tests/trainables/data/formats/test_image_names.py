import re
from pathlib import Path

import numpy as np
import pytest
import yaml
from pydicom import Dataset, FileMetaDataset, uid

from analysis.errors import InputError
from orchestrator.models.image_files import list_image_files
from tests.support import listed, packed, write_image
from trainables.data.formats.image_files import FileFinder

TABLE = {"format": "table", "path": "labels.csv", "images": "photos", "size": 8}
FOLDER = {"format": "folder", "path": "photos", "size": 8}


def first_advice(settings):
    """Return the first setting that the error proposes."""
    with pytest.raises(InputError) as refusal:
        packed(settings)
    return yaml.safe_load(re.search(r"`(\w+: [^`]+)`", str(refusal.value))[1])


def files_of(settings):
    return [each.file for each in listed(settings).find_images().files]


def test_a_name_is_built_from_columns_which_may_still_name_the_patients():
    Path("labels.csv").write_text("person,side,label\n301.0,L,0\n301.0,R,1\n302.0,L,2")
    files = [write_image(f"photos/{name}.png").name for name in ("301-L", "301-R", "302-L")]
    with pytest.raises(ValueError, match=re.escape("'{person}-{side}'")):
        listed(TABLE | {"image_column": ["person", "side"]})
    settings = TABLE | {"image_column": "{person}-{side}"}
    settings |= first_advice(settings)
    assert (files_of(settings), listed(settings).samples.groups) == (files, ["301", "301", "302"])


def test_ids_may_start_the_names_but_must_fit_one_image():
    Path("labels.csv").write_text("scan,label\n70,0\n7000,1")
    files = [write_image(f"photos/{scan}_export_v2.png").name for scan in (70, 7000)]
    Path("photos/70_export_v2.json").write_text("{}")
    settings = TABLE | first_advice(TABLE | {"image_column": "scan"})
    assert (files_of(settings), packed(settings).samples.ids) == (files, ["70", "7000"])
    write_image("photos/70_mask.png")
    with pytest.raises(InputError, match=r"could be 70_export_v2\.png, 70_mask\.png"):
        packed(settings | {"skip_unreadable": True})
    assert files_of(TABLE | {"image_column": "{scan}*v2"}) == files
    with pytest.raises(InputError, match=r"files such as 70"):
        packed(TABLE | {"image_column": "x{scan}"})


def test_a_wildcard_never_continues_a_number():
    numbers = np.random.default_rng(0).integers(0, 1200, 400).tolist()
    files = [f"{number}{['_', '-', ' ', '.v'][position % 4]}{position}.png" for position, number in enumerate(numbers)]
    finder = FileFinder(files)
    for wanted in range(1200):
        expected = {file for file, number in zip(files, numbers, strict=True) if number == wanted}
        assert set(finder.matches(f"{wanted}*", has_wildcard=True)) == expected


@pytest.mark.parametrize("kind", ["png", "jpg", "tif", "bmp", "webp", "gif", "ppm"])
def test_images_without_an_extension_join_others_only_if_asked_for(kind):
    bare = [write_image(f"photos/{n % 2}/photo{n}.{kind}").rename(f"photos/{n % 2}/photo{n}") for n in range(4)]
    Path("photos/0/LICENSE").write_text("Permission is granted")
    assert packed(FOLDER).samples.counts.tolist() == [2, 2]
    assert list_image_files("photos") == sorted(bare)
    write_image("photos/0/a.png"), write_image("photos/1/b.png")
    assert listed(FOLDER).samples.ids == ["0/a", "1/b"]
    assert sum("without_extension" in reason for _, reason in listed(FOLDER).dropped) == 4
    assert listed(FOLDER | {"without_extension": True}).samples.counts.tolist() == [3, 3]


@pytest.mark.parametrize("name", ["INDEX", "index.dcm", "DICOMDIR"])
def test_a_dicom_directory_is_no_image_under_any_name(name):
    images = [write_image(f"photos/{n}/a.png") for n in range(2)]
    directory = Dataset()
    directory.file_meta = meta = FileMetaDataset()
    meta.MediaStorageSOPClassUID, meta.MediaStorageSOPInstanceUID = uid.MediaStorageDirectoryStorage, "2.25.9"
    meta.TransferSyntaxUID, directory.FileSetID = uid.ExplicitVRLittleEndian, "DISC"
    directory.save_as(f"photos/1/{name}", enforce_file_format=True)
    assert packed(FOLDER | {"dicom": True}).samples.ids == ["0/a", "1/a"]
    assert list_image_files("photos") == images


def test_a_folder_takes_attributes_from_its_paths_and_keeps_its_fingerprint():
    for name in ("0/north/1_L", "1/south/2_R", "1/south/3"):
        write_image(f"photos/{name}.png")
    settings = FOLDER | {"attributes": {"site": "/([^/]+)/", "eye": r"_([LR])\."}}
    values = {name: list(by_id.values()) for name, by_id in listed(settings).attributes.items()}
    assert values == {"site": ["north", "south", "south"], "eye": ["L", "R", ""]}
    assert packed(settings).fingerprint == packed(FOLDER).fingerprint
    with pytest.raises(InputError, match="finds nothing"):
        listed(FOLDER | {"attributes": {"eye": "_(OD|OS)"}})


@pytest.mark.parametrize(
    ("grades", "settings", "labels"),
    [
        ("0 1 2a 2b 3", {}, [0, 1, 2, 2, 3]),
        ("1 2 3 4A 4b 4c", {}, [0, 1, 2, 3, 3, 3]),
        ("0 1 2+ 2", {"classes": [0, 1, 2]}, [0, 1, 2, 2]),
        ("1 2a 2b 3", {"classes": ["no", "some", "many"]}, [0, 1, 1, 2]),
        ("0 1 2 3 4 9", {}, [0, 1, 2, 3, 4]),
        ("0 1 2 3 4 9", {"classes": list("abcde")}, [0, 1, 2, 3, 4]),
    ],
)
def test_the_advice_on_lettered_grades_and_stray_codes_works(grades, settings, labels):
    Path("labels.csv").write_text("image,label\n" + "\n".join(f"i{n},{each}" for n, each in enumerate(grades.split())))
    listing = listed(TABLE | settings | first_advice(TABLE | settings))
    assert (listing.samples.labels.tolist(), listing.problems) == (labels, [])


def test_a_wildcard_takes_neither_a_longer_number_nor_a_mask_for_the_image():
    finder = FileFinder(["12.5_a.png", "70.dcm", "70_mask.png", "8_a.dcm", "8_a.png"])
    assert finder.matches("12*", True) == []
    assert finder.matches("70*", True) == ["70.dcm", "70_mask.png"]
    assert finder.matches("8*", True) == ["8_a.png"]


def test_an_attribute_that_may_name_the_patients_does_not_stand_in_for_groups():
    for n in range(4):
        write_image(f"scans/{n % 2}/p{n // 2}_{n}.png")
    folder = {"format": "folder", "path": "scans", "attributes": {"patient": "^(p.)_"}}
    with pytest.raises(InputError, match="group_pattern"):
        listed(folder)
    assert listed(folder | {"group_pattern": "^(p.)_"}).samples.groups == ["p0", "p1"] * 2
    assert listed(folder | {"group_pattern": None}).samples.groups is None
