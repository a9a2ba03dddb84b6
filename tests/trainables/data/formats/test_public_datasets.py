import shutil
from pathlib import Path

import pytest

from analysis.errors import InputError
from tests.public_data import AGES, write_adience, write_kaggle
from tests.support import listed, packed

KAGGLE = {"format": "kaggle_dr", "path": "kaggle", "size": 8}
ADIENCE = {"format": "adience", "path": "adience", "size": 8}


def test_kaggle_pools_both_parts_and_knows_its_patients():
    write_kaggle(Path("kaggle"))
    samples = packed(KAGGLE).samples
    assert samples.counts.tolist() == [16] * 5
    row = samples.ids.index("23_right")
    assert (samples.groups[row], samples.labels[row], samples.parts[row]) == ("23", 3, "test")
    assert len(packed(KAGGLE | {"parts": ["train"]}).samples) == 40


def test_kaggles_separate_test_labels_are_asked_for_and_the_sample_submission_is_not_taken_for_them():
    write_kaggle(Path("kaggle"))
    Path("kaggle/retinopathy_solution.csv").unlink()
    with pytest.raises(InputError, match=r"(?s)lacks retinopathy_solution.csv.*parts: \[train\]"):
        listed(KAGGLE)
    Path("kaggle/sampleSubmission.csv").rename("kaggle/retinopathy_solution.csv")
    with pytest.raises(InputError, match="probably sampleSubmission"):
        listed(KAGGLE)


def test_a_level_outside_kaggles_scale_is_a_problem_and_a_blank_one_is_dropped():
    Path("kaggle").mkdir()
    Path("kaggle/trainLabels.csv").write_text("image,level\n1_left,0\n1_right,4.0\n2_left,5\n2_right,")
    listing = listed(KAGGLE | {"parts": ["train"]})
    assert listing.samples.labels.tolist() == [0, 4]
    assert [problem.partition(":")[0] for problem in listing.problems] == ["trainLabels.csv, row 4"]
    assert listing.dropped == [("trainLabels.csv, row 5", "no grade")]


def test_labels_can_be_read_before_the_images_are_unpacked():
    shutil.rmtree(write_kaggle(Path("kaggle")) / "test")
    assert len(listed(KAGGLE).samples) == 80
    with pytest.raises(InputError, match=r"(?s)no images in test/.*7z"):
        packed(KAGGLE)


def test_every_spelling_of_an_age_gets_its_class_or_is_dropped():
    write_adience(Path("adience"))
    listing = listed(ADIENCE)
    samples = listing.samples
    labels_by_id = {
        sample: label for sample, label in zip(samples.ids, samples.labels, strict=True) if "30601840" in sample
    }
    assert labels_by_id == {
        f"30601840@N02/{face}.1042_1f5_o": label for face, label in enumerate(AGES.values()) if label is not None
    }
    assert (len(listing.dropped), len(set(samples.groups))) == (5 * 7, 5)
    assert listing.classes == ["0-2", "4-6", "8-13", "15-20", "25-32", "38-43", "48-53", "60-100"]


def test_either_release_of_adience_is_found():
    write_adience(Path("adience"))
    write_adience(Path("other"), "faces")
    assert packed(ADIENCE).fingerprint == packed(ADIENCE | {"path": "other"}).fingerprint


def test_adience_has_its_published_folds_only_when_asked():
    write_adience(Path("adience"))
    assert "folds" not in listed(ADIENCE).samples.to_json()
    samples = packed(ADIENCE | {"own_folds": True}).samples
    for group, fold in zip(samples.groups, samples.folds, strict=True):
        assert group in Path(f"adience/fold_{fold}_data.txt").read_text().casefold()
    assert sorted(set(samples.folds)) == list("01234")


def test_an_age_is_never_evaluated_as_an_expression():
    fold = write_adience(Path("adience")) / "fold_2_data.txt"
    fold.write_text(fold.read_text().replace("(4, 6)", "2+3"))
    assert listed(ADIENCE).problems == [
        "fold_2_data.txt, row 4: the age '2+3' is neither a number nor a range such as (25, 32)"
    ]
