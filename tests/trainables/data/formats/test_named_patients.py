"""Patients that the data names are used, or the dataset is refused until a key settles it."""

from pathlib import Path

import numpy as np
import pytest

import ordsweep
from analysis.errors import InputError
from tests.dicom_files import write_dicom
from tests.support import listed, packed, small_sweep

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
    assert listed(TABLE | {"group_pattern": r"\d"}).samples.groups == list("0123")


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
        listed({"format": "npz", "path": "a.npz"})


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
