import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from analysis.errors import InputError
from tests.support import listed, packed, write_image, write_workbook

TABLE = {"format": "table", "path": "labels.csv", "images": "photos", "size": 8}
IMAGES = ["007.png", "12.jpg", "34/34_l2.jpg", "zoë.JPG"]


def write_labels(*rows, header="image,label"):
    Path("labels.csv").write_text("\n".join([header, *rows]))


def classes_and_labels_of(*grades, **settings):
    write_labels(*(f"i{row};{grade}" for row, grade in enumerate(grades)), header="image;label")
    listing = listed(TABLE | settings)
    return listing.classes, listing.samples.labels.tolist()


@pytest.fixture
def reference_dataset():
    """Write four images and a plainly written table of their labels, and return the packed dataset."""
    for name in IMAGES:
        write_image(f"photos/{name}")
    write_labels(*(f"{name},{grade}" for name, grade in zip(IMAGES, [0, 1, 2, 1], strict=True)))
    return packed(TABLE)


@pytest.mark.parametrize(
    "rows",
    [
        ["007,0", "12,1", "34/34_l2,2", "zoë,1"],
        ["zoe\u0308.jpg,1", "34\\34_l2.jpg,2", "12.0,1", "./007.PNG,0"],
        ["007,1.0", '12,"2,0"', "34/34_l2, 3", "zoë,2"],
        ["007,0", "12,1", "34/34_l2,2", "zoë,1", "12.jpg,1.0", "ungradable,", "other,NA"],
        ["C:\\study\\007,0", "C:\\study\\12,1", "C:\\study\\34\\34_l2,2", "C:\\study\\zoë,1"],
        ["../photos/007,0", "../photos/12,1", "../photos/34/34_l2,2", "../photos/zoë,1"],
    ],
)
def test_other_ways_to_write_the_rows_give_the_same_dataset(reference_dataset, rows):
    write_labels(*rows)
    assert packed(TABLE).fingerprint == reference_dataset.fingerprint


def test_a_workbook_a_zip_archive_and_a_moved_copy_give_the_same_dataset(reference_dataset):
    write_workbook("labels.xlsx", s=[["Image", "Label"], ["007", 0], [12, 1], ["34/34_l2", 2], ["zoë", 1]])
    shutil.make_archive("photos", "zip", ".", "photos")
    shutil.copytree("photos", "copy")
    for change in ({"path": "labels.xlsx"}, {"images": "photos.zip"}, {"images": "copy"}):
        assert packed(TABLE | change).fingerprint == reference_dataset.fingerprint


def test_each_image_is_packed_beside_its_own_label():
    from PIL import Image

    for name, grey in (("b", 10), ("a", 20), ("c", 30)):
        Image.new("L", (9, 9), grey).save(f"{name}.png")
    write_labels("c,2", "a,1", "b,0")
    dataset = packed(TABLE | {"images": None})
    assert np.array_equal(dataset.images[:, 0, 0, 0], 10 + 10 * dataset.samples.labels)


@pytest.mark.parametrize(
    ("grades", "settings", "expected"),
    [
        (["10", "9", "8"], {}, (["8", "9", "10"], [2, 1, 0])),
        (["0", "1", "2", "4"], {}, (["0", "1", "2", "3", "4"], [0, 1, 2, 4])),
        (["Mild", "none", "mild ", "NA"], {"classes": ["None", "mild", "NA"]}, (["None", "mild", "NA"], [1, 0, 1, 2])),
        (["1", "3", "2"], {"classes": ["low", "mid", "high"]}, (["low", "mid", "high"], [0, 2, 1])),
        (["1", "3", "2,0"], {"classes": [3, 2, 1]}, (["3", "2", "1"], [2, 0, 1])),
        (["0,5", "0", "1"], {"classes": [0, 0.5, 1]}, (["0", "0.5", "1"], [1, 0, 2])),
        (["17,9", "18", "65", "64"], {"bins": [18, 65]}, (["under 18", "18 to under 65", "65 or more"], [0, 1, 2, 1])),
        (["0", "1", "9", "blurred"], {"drop_labels": [9, "Blurred"]}, (["0", "1"], [0, 1])),
        (["-1", "1", "0"], {"classes": "-1..1"}, (["-1", "0", "1"], [0, 2, 1])),
        (["-1", "1", "0"], {"classes": ["worse", "same", "better"]}, (["worse", "same", "better"], [0, 2, 1])),
        (["1", "2", "5"], {"classes": "1..5"}, (["1", "2", "3", "4", "5"], [0, 1, 4])),
        (["17", "18", "19", "999"], {"bins": [18], "drop_labels": []}, (["under 18", "18 or more"], [0, 1, 1, 1])),
    ],
)
def test_grades_become_ordered_classes(grades, settings, expected):
    assert classes_and_labels_of(*grades, **settings) == expected


@pytest.mark.parametrize(
    ("grades", "settings", "message"),
    [
        (["severe", "Mild", "mild", "None"], {}, r"words \(severe, mild, None\).*`classes"),
        (["2", "2.0", ""], {}, "one class only"),
        (["", ""], {}, "no image has a grade"),
        (["0", "10", "20"], {}, "most classes between them would be empty"),
        (["0", "1", "99"], {}, r"`drop_labels: \[99\]`.*`classes: 0..99`"),
        (["-1", "0", "1", "9"], {"drop_labels": [9]}, r"`drop_labels: \[9, -1\]`.*`classes: -1..1`"),
        (["0", "1", "2", "9"], {"classes": ["a", "b", "c"]}, r"`drop_labels: \[9\]`"),
        (["17", "18", "19", "999"], {"bins": [18]}, r"`drop_labels: \[999\]`.*`drop_labels: \[\]`"),
        (["0", "1e12"], {}, "the limit is 256"),
        (["0.5", "1"], {}, "not whole numbers"),
        (["1", "2"], {"classes": ["a", "b", "c"]}, "from 1 to 2, but `classes` has 3"),
        (["1", "2"], {"classes": [5, 6]}, "none of them is in `classes`"),
        (["5", "30"], {"bins": [0, 18, 100]}, "without the scale's two ends"),
    ],
)
def test_grades_without_a_certain_order_are_refused(grades, settings, message):
    with pytest.raises(InputError, match=message):
        classes_and_labels_of(*grades, **settings)


def test_a_grade_that_may_have_a_thousands_mark_is_read_only_if_the_table_or_a_key_settles_it():
    write_labels("a,900", 'b,"1,250"', "c,2000")
    (problem,) = listed(TABLE | {"bins": [1000]}).problems
    assert problem.kind == "unclear" and problem.startswith("labels.csv, row 3")
    assert listed(TABLE | {"classes": [900, "1,250", 2000]}).samples.labels.tolist() == [0, 1, 2]
    write_labels('a,"900,5"', 'b,"1,250"', "c,2000")
    assert listed(TABLE | {"bins": [1000]}).samples.labels.tolist() == [0, 0, 1]


def test_a_measurement_that_is_no_plain_number_is_named_although_its_bin_is_then_empty():
    write_labels("a,5", "b,900", "c,1 250")
    assert [problem.kind for problem in listed(TABLE | {"bins": [10, 1000]}).problems] == ["unknown grade"]


def test_dropped_rows_are_counted_with_their_reasons():
    write_labels("a,0", "b,", "c,1", "a,0")
    assert listed(TABLE).dropped == [
        ("labels.csv, row 3", "no grade"),
        ("labels.csv, row 5", "the image is already listed"),
    ]


def test_groups_and_parts_are_read_from_columns_or_a_pattern():
    write_labels("1_a,0,P1,Train", "1_b,1,p1,val", "2_a,1,2.0,TEST", "2_b,1,2,test", header="image,label,who,set")
    samples = listed(TABLE | {"group_column": "who", "split_column": "set"}).samples
    assert (samples.groups, samples.parts) == (["p1", "p1", "2", "2"], ["train", "validation", "test", "test"])
    assert listed(TABLE | {"group_pattern": r"^(\d+)_"}).samples.groups == ["1", "1", "2", "2"]


def test_every_problem_is_listed_at_once_and_nothing_is_written():
    for name in ("good.png", "fine.png", "two.png", "two.jpg", "twice.png", "cut.jpg"):
        write_image(f"photos/{name}", size=(64, 64))
    Path("photos/cut.jpg").write_bytes(Path("photos/cut.jpg").read_bytes()[:1500])
    Path("photos/empty.jpg").touch()
    Path("photos/text.jpg").write_text("<html>")
    rows = ["good,0,p", "fine,1,p", "two,0,p", "twice,0,p", "twice,1,p", "cut,1,p", "empty,1,p", "text,1,p", "gone,1,p"]
    write_labels(*rows, "x,__import__('os').mkdir('ran'),p", "y,1,NA", ",1,p", "GOOD,0,p", header="image,label,who")
    with pytest.raises(InputError) as refusal:
        packed(TABLE | {"group_column": "who"})
    for expected in (
        "10 problems",
        r"row 4: 'two' could be two.jpg, two.png",
        r"row 6: 'twice' has the grade '1' here, but '0' in labels.csv, row 5",
        r"row 7: cut.jpg is damaged or cut short",
        r"row 8: empty.jpg is empty",
        r"row 9: text.jpg is not a whole image",
        r"row 10: there is no image 'gone'",
        r"row 11: the grade .* is not a number",
        r"row 12: 'y' has no group",
        r"row 13: there is a grade but no image",
        r"row 2: 'good' is the same file as in labels.csv, row 14",
    ):
        assert re.search(expected, str(refusal.value))
    assert {path.name for path in Path().iterdir()} == {"labels.csv", "photos"}


@pytest.mark.long
def test_the_bracol_dataset_is_read_as_published(real_data):
    folder = real_data / "bracol"
    settings = {"path": str(folder / "dataset-full.csv"), "images": str(folder / "leaf"), "size": [16, 32]}
    dataset = packed(TABLE | settings | {"image_column": "id", "label_column": "severity"})
    assert dataset.samples.counts.tolist() == [274, 966, 345, 106, 56]
    assert dataset.images.shape == (1747, 16, 32, 3)


def test_a_file_of_the_same_name_in_a_subfolder_does_not_stand_in_for_a_missing_image(reference_dataset):
    write_image("photos/masks/gone.png")
    write_labels("007,0", "12,1", "gone,1")
    with pytest.raises(InputError, match=r"no image 'gone'.*If masks/gone.png is meant"):
        packed(TABLE)


def test_the_named_folder_wins_over_absolute_paths_to_another_copy(reference_dataset):
    for name in IMAGES:
        write_image(f"raw/{name}", seed=0)
    write_labels(*(f"{Path('raw', name).absolute()},{grade}" for name, grade in zip(IMAGES, [0, 1, 2, 1], strict=True)))
    assert packed(TABLE).fingerprint == reference_dataset.fingerprint != packed(TABLE | {"images": None}).fingerprint


def test_ids_with_a_decimal_part_are_taken_as_written():
    write_labels("1.0,0", "1.1,1")
    assert listed(TABLE).samples.ids == ["1.0", "1.1"]


def test_a_pattern_that_would_make_each_eye_a_group_is_refused():
    with pytest.raises(ValueError, match="only one part may be in brackets"):
        listed(TABLE | {"group_pattern": r"^(\d+)_(left|right)"})
