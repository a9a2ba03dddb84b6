"""Label files and folders in the forms in which public datasets come."""

import re
import shutil
from itertools import product
from pathlib import Path

import pandas as pd
import pytest

import ordsweep
from orchestrator.planning.datasets import DatasetPreparation
from orchestrator.sweep.sweep_file import load_sweep
from tests.support import listed, packed, record_without_ray, small_sweep, write_image, write_npz, write_workbook

TABLE = {"format": "table", "path": "labels.csv", "size": 8}
FOLDER = {"format": "folder", "path": "scans", "size": 8}
STAGES = ["Stage 0", "Stage 1", "Stage 2"]


def labels_of(text, **settings):
    Path("labels.csv").write_bytes(text.encode())
    listing = listed(TABLE | settings)
    assert listing.problems == []
    return {
        image: listing.classes[label] for image, label in zip(listing.samples.ids, listing.samples.labels, strict=True)
    }


def described(settings, labels_only=False, **splits):
    sweep = small_sweep(datasets={"d": settings}, splits={"count": 2} | splits)
    return ordsweep.data(sweep, labels_only=labels_only)["d"]


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        ("a.png 0\nb.png 2\nc.png 1\n", {"header": False}),
        ("  a.png   0 \r\n  b.png   2\r\n\r\n  c.png   1", {"header": False}),
        ("\ufeffa.png,0\nb.png,2\nc.png,1\n", {"header": False}),
        ("a.png;0,0\nb.png;2,0\nc.png;1,0\n", {"header": False}),
        ("7\t0\ta\n8\t2\tb\n9\t1\tc\n", {"header": False, "image_column": 3}),
        ('"label" "image"\r\n0 "a"\r\n2 "b"\r\n1 "c"\r\n', {}),
        ("Grades of the first image\nimage,label\na,0\nb,2\nc,1", {}),
        (",label\na,0\nb,2\nc,1", {"image_column": ""}),
        ("label\na 0\nb 2\nc 1", {"image_column": ""}),
        ("a 1 0 0\nb 0 0 1\nc 0 1 0", {"header": False, "class_columns": [2, 3, 4], "classes": ["x", "y", "z"]}),
        ("image,label\na,0\nb,2\nc,1\nd,1\nd.png,1", {"exclude": ["d"]}),
        ("label,\n0,a\n2,b\n1,c", {"image_column": ""}),
        ("label site\na 0 x\nb 2 x\nc 1 y", {"image_column": ""}),
        ("image,2,0,1,other\na,0,1,0,1\nb,1.0,,0,1\nc,FALSE,FALSE,TRUE,0\nd,0,0,0,1", {"class_columns": [0, 1, 2]}),
        ("image,left,right\na,0,\nb,NA,2\nc,1,1.0\nd,,", {"label_column": ["left", "right"]}),
        ("image,label\na,clear\nb,B2\nc,A1", {"classes": [[0, "Clear"], [1, "a1", "a2"], [2, "b1", "b2"]]}),
        ("image,label\na,0\nb,4\nc,1\nd,9", {"classes": [0, 1, [2, 3, 4]], "exclude": ["d"]}),
    ],
)
def test_each_form_of_table_gives_the_same_labels(text, settings):
    low, middle, high = "xyz" if "x" in settings.get("classes", []) else "012"
    assert labels_of(text, **settings) == {"a": low, "b": high, "c": middle}


def test_a_table_may_only_list_files_whose_names_hold_the_grade():
    assert labels_of("image\nx/3_a.png\nx/4_b.png", label_pattern=r"^\d") == {"x/3_a": "3", "x/4_b": "4"}


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        ("a.png 0\nb.png 1", {}, "header: false"),
        ("a.png 0\nb.png 1\nmy c.png 1", {"header": False}, "row 3 has 3 values for 2 columns"),
        ("image,label\na,0\nb,1\nc,2", {"header": False}, "row 1: the grade 'label' is not a number"),
        (",label\na,0\nb,1", {}, 'image_column: ""'),
        ("image,x,y\na,1,0\nb,0,1\nc,1,1", {"class_columns": ["x", "y"]}, "row 4: it is marked as 'x', 'y'"),
        ("image,x,y\na,1,0\nb,0,1\nc,0.7,0.3", {"class_columns": ["x", "y"]}, "row 4: .* is '0.7'"),
        ("image,x,y\na,0,\nb,,1\nc,0,1", {"label_column": ["x", "y"]}, "row 4: it has the grades '0', '1'"),
        ("", {"class_columns": ["x", "y"], "label_column": "x"}, "not both"),
        ("", {"classes": [["a", "b"], ["B", "c"]]}, "names a class twice"),
        ("", {"path": ["a.csv", "b.csv"]}, "write `tables"),
        ("", {"path": None, "tables": {"train": "a.csv", "site": "b.csv"}}, "only some of the tables"),
        *(("", {"attributes": [name]}, "cannot take a column") for name in ("refer", "grade_low")),
        ("", {"attributes": ["Group"]}, "cannot take a column named 'Group'"),
        ("image,label\na,0\nb,1", {"exclude": ["z"]}, "no image is named 'z'"),
        ("image,label\nx/a,0\ny/a,1", {"exclude": ["a"]}, "'a' could be x/a, y/a"),
    ],
)
def test_what_cannot_be_read_with_certainty_is_refused(text, settings, message):
    Path("labels.csv").write_text(text)
    with pytest.raises(ordsweep.InputError, match=message):
        described(TABLE | settings, labels_only=True)


def test_several_tables_keep_each_image_beside_its_own_label_although_names_repeat():
    for seed, name in enumerate(["train/1.png", "train/2.png", "test/1.png"]):
        write_image(name, seed)
    Path("train.txt").write_text("1.png 0\n2.png 1")
    write_workbook("test.xlsx", s=[["file", "grade"], [1, 2]])
    tables = [
        {"path": "train.txt", "images": "train", "header": False},
        {"path": "test.xlsx", "images": "test", "image_column": "file", "label_column": "grade"},
    ]
    joined = packed({"format": "table", "tables": tables, "size": 8})
    Path("labels.csv").write_text("image,label,set\ntrain/1,0,train\ntrain/2,1,train\ntest/1,2,test")
    assert joined.fingerprint == packed(TABLE | {"split_column": "set"}).fingerprint


def test_one_file_in_two_tables_is_refused():
    write_image("a.png"), write_image("b.png")
    for name in ("train.csv", "test.csv"):
        Path(name).write_text("image,label\na,0\nb,1")
    with pytest.raises(ordsweep.InputError, match=r"train\.csv, row 2: 'a' is the same file as in test\.csv, row 2"):
        packed({"format": "table", "tables": ["train.csv", "test.csv"]})


def test_an_external_set_shares_its_datasets_words_for_the_classes():
    Path("labels.csv").write_text("a 0\nb 1\nc 2")
    Path("clinic.txt").write_text("x 2\ny 0")
    clinic = {"format": "table", "path": "clinic.txt", "header": False}
    sweep = small_sweep(datasets={"d": TABLE | {"header": False, "classes": [0, [1, 2]], "external": {"c": clinic}}})
    (dataset,) = DatasetPreparation(load_sweep(sweep), Path("cache")).datasets.values()
    assert (dataset.samples.labels.tolist(), dataset.external["c"].samples.labels.tolist()) == ([0, 1, 1], [1, 0])


def write_patients(grades):
    for patient in range(1, 11):
        for grade in {patient % 3, patient // 4}:
            write_image(f"scans/{patient}/{grades[grade]}/{patient}.png")


@pytest.mark.parametrize("grades", [STAGES, ["0", "1", "2"], ["normal", "mild", "ungradable"]])
def test_patients_are_not_taken_for_grades(grades):
    write_patients(grades)
    with pytest.raises(ordsweep.InputError, match=r"a level further down.*label_pattern"):
        listed(FOLDER)
    shutil.make_archive("scans", "zip", ".", "scans")
    settings = FOLDER | {"classes": grades, "label_pattern": "^[^/]+/([^/]+)/", "group_pattern": "^([^/]+)/"}
    for path in ("scans", "scans.zip"):
        samples = listed(settings | {"path": path}).samples
        assert (samples.counts.tolist(), len(set(samples.groups))) == ([5, 6, 5], 10)


@pytest.mark.parametrize(
    ("subfolders", "is_doubtful"),
    [
        (lambda grade: ["left", "right"], True),
        (lambda grade: ["0", "1"], True),
        (lambda grade: [f"{grade}1", f"{grade}2"], False),
        (lambda grade: [f"grade {grade}"], False),
        (lambda grade: [f"grade {2 * grade}", f"grade {2 * grade + 1}"], False),
    ],
)
def test_subfolders_that_recur_in_the_classes_need_a_pattern(subfolders, is_doubtful):
    for grade in range(9):
        for name in subfolders(grade):
            write_image(f"scans/{grade}/{name}/a.png")
    settled = listed(FOLDER | {"label_pattern": "^([^/]+)/"})
    assert settled.samples.counts.tolist() == [len(subfolders(0))] * 9
    if is_doubtful:
        with pytest.raises(
            ordsweep.InputError, match=re.escape("If they are the grades, set `label_pattern: '^([^/]+)/'`")
        ):
            listed(FOLDER)
    else:
        assert listed(FOLDER).samples.to_json() == settled.samples.to_json()


@pytest.mark.parametrize("n_patients", [3, 4, 12])
def test_numbered_patients_who_each_have_every_grade_are_not_taken_for_grades(n_patients):
    for patient, grade in product(range(1, n_patients + 1), range(4)):
        write_image(f"scans/{patient}/{grade}/a.png")
    with pytest.raises(ordsweep.InputError, match="a level further down"):
        listed(FOLDER)


def test_grades_below_a_patients_visits_are_noticed():
    for patient in range(4):
        write_image(f"scans/{patient}/visit{patient}/Stage {patient % 2}/a.png")
    with pytest.raises(ordsweep.InputError, match="further down, in the folders Stage 0, Stage 1"):
        listed(FOLDER)


def test_images_that_were_converted_from_dicom_keep_their_ids():
    write_image("scans/0/a.dcm.png"), write_image("scans/1/b.dcm.png")
    assert listed(FOLDER).samples.ids == ["0/a.dcm", "1/b.dcm"]


def test_ages_in_names_and_parts_with_other_names():
    for name in ("learn/7_a.png", "learn/18_b.png", "hold out/40_c.png", "hold out/x.png"):
        write_image(f"scans/{name}")
    settings = FOLDER | {
        "label_pattern": r"^(\d+)_",
        "bins": [18],
        "part_names": {"learn": "train", "Hold_out": "test"},
    }
    assert "hold out/x.png: `label_pattern` finds no grade" in listed(settings).problems[0]
    samples = listed(settings | {"exclude": ["x.png"]}).samples
    assert list(zip(samples.parts, samples.labels, strict=True)) == [("test", 1), ("train", 1), ("train", 0)]


def test_exclude_works_for_arrays_too():
    write_npz("a.npz", counts=(2, 2, 1))
    assert packed({"format": "npz", "path": "a.npz", "exclude": [4, 0]}).samples.counts.tolist() == [1, 2]


def write_copies():
    """Write 24 training and 6 test images. 1 = 5 and 3 = 27 have one grade each, and 8 = 9 have two."""
    original = {5: 1, 9: 8, 27: 3}
    rows = [(n, n % 2, "train" if n < 24 else "test", "fm"[n % 3 == 0], f"{n:02}") for n in range(30)]
    for n in range(30):
        write_image(f"{n}.png", original.get(n, n))
    pd.DataFrame(rows, columns=["image", "label", "set", "sex", "patient"]).to_csv("labels.csv", index=False)
    return TABLE | {"split_column": "set", "group_column": None}


def test_copies_are_counted_named_and_dropped():
    settings = write_copies()
    found = described(settings, official=True, grouped=False)
    assert [set(each) for each in found.duplicates] == [{"8", "9"}, {"3", "27"}, {"1", "5"}]
    assert "1 of the 3 sets of identical images has different grades (8 = 9), and 1 of 6 official" in found.warnings[0]
    without = packed(settings | {"duplicates": "drop"})
    by_hand = packed(settings | {"exclude": [8, 9, 3, 5]}, Path("other cache"))
    assert (len(without.samples), without.fingerprint) == (26, by_hand.fingerprint)
    assert (without.images == by_hand.images).all()
    assert described(settings | {"duplicates": "drop"}).dropped == 4


def test_a_dropped_copy_still_joins_its_two_patients():
    samples = packed(write_copies() | {"group_column": "patient", "duplicates": "drop"}).samples
    assert samples.groups[samples.ids.index("27")] == "03"


def test_the_report_counts_copies_and_carries_attributes_which_change_no_trial(home):
    settings = write_copies()
    splits = {"official": True, "count": 1, "grouped": False}
    sweep = small_sweep(datasets={"d": settings}, methods=["nominal"], splits=splits)
    record_without_ray(sweep, home)
    _, recorder = record_without_ray(sweep | {"datasets": {"d": settings | {"attributes": ["sex"]}}}, home, slice(0))
    assert recorder.unfinished() == []
    report = ordsweep.report("small")
    predictions = pd.read_csv(report.folder / "predictions.csv")
    assert dict(zip(predictions.image, predictions.sex, strict=True)) == dict(zip(range(24, 30), "mffmff", strict=True))
    health = report.tables["health"].set_index("check").text
    # In the order of their ids, the files 27 and 3 are in the rows 20 and 23.
    assert "1 of 6 official test images has an exact copy" in health["Leakage"]
    assert "(image 20 = image 23)" in health["Leakage"]
    assert "1 of the 3 sets" in health["Identical images"]


def test_a_sparse_measurement_is_pointed_out():
    Path("labels.csv").write_text("\n".join(["image,label", *(f"{n},{10 + n // 4 * 2}" for n in range(20))]))
    (empty,) = described(TABLE, True).warnings
    assert "4 of the 9 classes have no images" in empty and "`bins`" in empty


def test_one_cause_is_one_message():
    write_image("photos/other.png")
    Path("labels.csv").write_text("\n".join(["image,label", *(f"eye {n},{n % 2}" for n in range(103)), "x,many"]))
    with pytest.raises(ordsweep.InputError) as refusal:
        packed(TABLE | {"images": "photos"})
    message = str(refusal.value)
    assert (message.count("there is no image"), "103 are alike" in message, "'many'" in message) == (3, True, True)
    assert "Check that `images` names their folder" in message and "skip_unreadable" not in message


@pytest.mark.long
def test_idrid_loads_as_it_is_downloaded(real_data):
    tables = {
        part: {
            "path": str(real_data / f"idrid/2. Groundtruths/{letter}. IDRiD_Disease Grading_{word} Labels.csv"),
            "images": str(real_data / f"idrid/1. Original Images/{letter}. {word} Set"),
        }
        for part, letter, word in (("train", "a", "Training"), ("test", "b", "Testing"))
    }
    columns = {"image_column": "Image name", "label_column": "Retinopathy grade"}
    found = described({"format": "table", "tables": tables, "size": 8} | columns, official=True)
    assert (found.images, found.counts, found.parts) == (516, [168, 25, 168, 93, 62], {"train": 413, "test": 103})
    assert (len(found.duplicates), found.duplicates_with_different_grades, found.duplicates_across_parts) == (6, 3, 1)
    assert found.duplicate_leak == 0
    assert "1 image taken out of training (it is a copy of a test or validation image: 1)." in found.warnings
