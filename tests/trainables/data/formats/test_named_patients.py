"""Patients that the data names are used, or the dataset is refused until a key settles it."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import ordsweep
from analysis.errors import InputError
from analysis.tables.patients import plain_spelling
from orchestrator.models.labelled_sets import LabelOptions, read_labelled
from orchestrator.models.seen_images import StudyPatients
from tests.dicom_files import write_dicom
from tests.support import listed, packed, single_images, small_sweep, write_image

TABLE = {"format": "table", "path": "labels.csv", "size": 8}
FOLDER = {"format": "folder", "path": "scans", "size": 8}


def write_table(column, values):
    rows = (f"{row},{row % 2},{value}" for row, value in enumerate(values))
    Path("labels.csv").write_text("\n".join([f"image,label,{column}", *rows]))


def write_scans(patients, folder="scans", extension=".dcm"):
    for row, patient in enumerate(patients):
        write_dicom(f"{folder}/{row % 2}/{row}{extension}", PatientID=patient)


@pytest.mark.parametrize("column", ["patient_id", "Subject", "MRN", "case"])
def test_a_column_like_a_patients_is_chosen_or_declined(column):
    write_table(column, "aabb")
    with pytest.raises(InputError, match=f"`group_column: {column}`.*`group_column: null`"):
        listed(TABLE)
    assert listed(TABLE | {"group_column": column}).samples.groups == list("aabb")
    assert listed(TABLE | {"group_column": None}).samples.groups is None
    assert listed({"format": "table", "tables": ["labels.csv"], "group_column": None}).samples.groups is None
    assert listed(TABLE | {"group_pattern": r"\d", "group_column": None}).samples.groups == list("0123")


def test_a_column_with_another_role_or_meaning_needs_no_key():
    write_table("patient_age", "1122")
    assert listed(TABLE).samples.groups is None
    write_table("patient", "abcd")
    assert listed(TABLE | {"image_column": "Patient"}).samples.ids == list("abcd")


def test_one_patient_in_two_spellings_is_refused():
    write_table("patient", ["007", "7", "1.2E+11", "11-2"])
    with pytest.raises(InputError, match=r"(?s)'007' and '7'.*a spreadsheet has changed \('1.2e\+11'\)"):
        ordsweep.data(small_sweep(datasets={"d": TABLE | {"group_column": "patient"}}), labels_only=True)
    np.savez("a.npz", images=np.zeros((2, 8, 8), np.uint8), labels=[0, 1], groups=["007", "7"])
    with pytest.raises(InputError, match="'007' and '7'"):
        packed({"format": "npz", "path": "a.npz"})


@pytest.mark.parametrize("extension", [".dcm", ""])
def test_patient_id_is_used_by_default(extension):
    write_scans(["007", "7", "8", "8", "9", "9"], extension=extension)
    Path("labels.csv").write_text("\n".join(["image,label", *(f"{row},{row % 2}" for row in range(6))]))
    for settings in (FOLDER, TABLE | {"images": "scans"}):
        samples = listed(settings).samples
        group_of = {int(Path(each).stem): group for each, group in zip(samples.ids, samples.groups, strict=True)}
        assert len(set(samples.groups)) == 3 and all(group_of[row] == group_of[row + 1] for row in (0, 2, 4))
        assert listed(settings | {"group_tag": None}).samples.groups is None
    assert (
        packed(FOLDER | {"bits": 16}).fingerprint == packed(FOLDER | {"bits": 16, "group_tag": "PatientID"}).fingerprint
    )


@pytest.mark.parametrize("patients", [[""] * 4, ["anonymous"] * 4, ["anonymous", ""] * 2])
def test_anonymised_files_name_no_patients(patients):
    write_scans(patients)
    assert (listed(FOLDER).samples.groups, listed(FOLDER).problems) == (None, [])


def test_files_that_only_partly_name_patients_or_too_few_say_how_to_go_on():
    write_scans(["a", "b", "b", ""])
    with pytest.raises(InputError, match=r"1/3.dcm: it has no PatientID.*`group_tag: null`"):
        packed(FOLDER)
    write_scans(["site a"] * 6 + ["site b"] * 6)
    assert "`group_tag: null`" in ordsweep.data(small_sweep(datasets={"d": FOLDER}), labels_only=True)["d"].warnings[0]


def test_tags_are_compared_with_an_external_sets_tags_and_columns():
    write_scans(["7", "8", "9", "10"])
    write_scans(["8", "009", "11", "12"], "clinic")
    write_table("patient", ["007", "20", "21", "22"])
    for external, n_shared in (({"format": "folder", "path": "clinic"}, 2), (TABLE | {"group_column": "patient"}, 1)):
        external.pop("size", None)
        with pytest.raises(InputError, match=f"also names {n_shared} of its patients"):
            ordsweep.data(small_sweep(datasets={"d": FOLDER | {"external": {"x": external}}}), labels_only=True)


def test_a_column_of_sides_is_not_proposed():
    write_table("eye", "LR" * 10)
    with pytest.raises(InputError, match="`group_column: null`") as refusal:
        listed(TABLE)
    assert "group_column: eye" not in str(refusal.value)


def test_groups_may_not_divide_the_patients_of_another_column():
    write_table("visit_id,mrn", ["1,a", "2,a", "3,b", "3,b"])
    with pytest.raises(InputError, match="as in `group_column: mrn`"):
        listed(TABLE)
    for keys in ({"group_column": "visit_id"}, {"group_pattern": "[0-2]|$"}):
        with pytest.raises(InputError, match=r"divide the images of 1 patient\. .*`group_column: mrn`"):
            listed(TABLE | keys)
    assert listed(TABLE | {"group_column": "visit_id", "attributes": ["MRN"]}).samples.groups == list("1233")
    for rows in (["1,a", "1,a", "1,b", "2,c"], ["1,a", "2,a", "3,a", "4,a"], ["1,NA", "2,NA", "3,a", "4,b"]):
        write_table("family,mrn", rows)
        assert listed(TABLE | {"group_column": "family"}).samples.groups == [row[0] for row in rows]


def test_groups_may_not_divide_the_patients_of_the_tags():
    write_scans("aabb")
    write_table("study_id", "1233")
    by_study = TABLE | {"images": "scans", "group_column": "study_id"}
    with pytest.raises(InputError, match=r"of 1 patient\. Set `group_tag: PatientID`.*`group_tag: null`"):
        listed(by_study)
    assert listed(by_study | {"group_tag": None}).samples.groups == list("1233")
    assert len(set(listed(TABLE | {"images": "scans", "group_tag": "PatientID"}).samples.groups)) == 2
    write_table("study_id", "1133")
    assert listed(by_study).samples.groups == list("1133")


def test_an_array_of_patients_is_chosen_or_declined_and_floats_match_whole_numbers():
    arrays = {"images": np.zeros((4, 8, 8), np.uint8), "labels": [0, 1, 0, 1]}
    np.savez("a.npz", **arrays, patient_id=[3, 3, 4, 4])
    np.savez("b.npz", **arrays, groups=[3.0, 30.0, 5.0, 5.0])
    dataset = {"format": "npz", "path": "a.npz"}
    with pytest.raises(InputError, match=r"`group_column: patient_id`.*`group_column: null`"):
        listed(dataset)
    assert listed(dataset | {"group_column": None}).samples.groups is None
    assert listed(dataset | {"group_column": "patient_id"}).samples.groups == list("3344")
    dataset |= {"group_column": "patient_id", "external": {"x": {"format": "npz", "path": "b.npz"}}}
    with pytest.raises(InputError, match=r"1 of its patients \(3.0\)"):
        ordsweep.data(small_sweep(datasets={"d": dataset}), labels_only=True)


@pytest.mark.parametrize("path", ["scans", "scans.zip"])
def test_subfolders_that_recur_across_grades_may_be_patients(path):
    for name in ("0/ann/a", "0/bob/a", "1/ann/a", "1/cy/a"):
        write_image(f"scans/{name}.png")
    shutil.make_archive("scans", "zip", ".", "scans")
    with pytest.raises(InputError, match="subfolders named ann") as refusal:
        listed(FOLDER | {"path": path})
    pattern = str(refusal.value).split("'")[1]
    assert listed(FOLDER | {"path": path, "group_pattern": pattern}).samples.groups == ["ann", "bob", "ann", "cy"]
    assert listed(FOLDER | {"path": path, "group_pattern": None}).samples.groups is None


@pytest.mark.parametrize(("tags", "expected"), [(["007", "x", "y", "z"], 1), (["007"] * 4, 4), (["anonymous"] * 4, 0)])
def test_the_tags_of_an_external_set_are_known_in_any_spelling_even_if_all_are_one(tags, expected):
    write_scans(["7", "8", "9", "10"])
    write_scans(tags, "clinic")
    sweep = small_sweep(datasets={"d": FOLDER | {"external": {"x": {"format": "folder", "path": "clinic"}}}})
    study = StudyPatients(frozenset(map(plain_spelling, listed(FOLDER).samples.groups)))
    (external,) = read_labelled(sweep, LabelOptions(dataset="x"), single_images(["0", "1"]), Path("cache")).sets
    assert sum(external.namesakes(study)) == expected
    if expected:
        with pytest.raises(InputError, match="also names 1 of its patients"):
            ordsweep.data(sweep, labels_only=True)
