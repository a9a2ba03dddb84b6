"""The formats that came after 0.1.0 still open: features, starting weights, folds, external sets and ensembles."""

import shutil
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import ordsweep
from orchestrator.planning.plan import prepare
from orchestrator.store.home import Home
from orchestrator.store.packed_datasets import open_sweep
from tests.lanes import lanes_in_this_process
from tests.released.public_names import column_names
from tests.released.record import ENSEMBLE, FOLDER, frozen_tables
from tests.support import dataset_of, files_holding
from trainables.training.fit import fit


@pytest.fixture(params=sorted(path.parent.name for path in FOLDER.glob("*/frozen.tar.xz")))
def release(request):
    with tarfile.open(FOLDER / request.param / "frozen.tar.xz") as archive:
        archive.extractall(filter="data")
    return FOLDER / request.param


def test_its_runs_and_its_ensemble_give_the_same_answers_in_the_same_columns(release):
    tables = frozen_tables()
    assert set((release / "frozen-columns.txt").read_text().splitlines()) - column_names(tables) == set()
    # A report fits these anew, in the way that CHANGELOG.md describes. A model keeps what it has fitted.
    refitted = {"predictions": ["grade_low", "grade_high", "referral_probability", "refer"], "grades": []}
    for name, columns in refitted.items():
        tables[name].to_csv("now.csv", index=False)
        now, then = pd.read_csv("now.csv"), pd.read_csv(f"{name}.csv").drop(columns=columns)
        pd.testing.assert_frame_equal(now[then.columns], then, atol=1e-4)


def test_its_sweep_has_nothing_left_to_train_or_score(release):
    planned = ordsweep.plan("sweep.yaml")
    assert (planned.finished, planned.planned, planned.to_score, planned.to_retrain) == (6, 6, 0, 0)


def test_a_new_trial_trains_on_its_stored_features_and_starting_weights(release):
    home, sweep = Home(), Path("sweep.yaml")
    stored = set(home.datasets.rglob("*.npy")) | set(home.datasets.rglob("*.safetensors"))
    sweep.write_text(sweep.read_text().replace("corn", "obd"))
    planned = prepare(ordsweep.load_sweep(sweep), home.datasets).plan.trials[-1]
    assert len(fit(planned.trial, dataset_of(planned, home)).epochs) == 60
    assert set(home.datasets.rglob("*.npy")) | set(home.datasets.rglob("*.safetensors")) == stored


def test_its_ensemble_recognises_the_images_that_it_was_trained_on(release):
    with pytest.raises(ordsweep.InputError, match="no image is left to score"):
        ordsweep.evaluate(ENSEMBLE, "eyes/labels.csv", group_column="patient", same_patients=True)


def test_its_ensemble_grades_no_blank_image_and_refers_an_unfamiliar_one(release):
    Path("odd").mkdir()
    Image.new("RGB", (8, 8)).save("odd/blank.png")
    Image.fromarray(np.tile(np.array([[[90, 0, 0], [0, 0, 0]]], np.uint8), (8, 4, 1))).save("odd/stripes.png")
    blank, stripes = ordsweep.predict(ENSEMBLE, "odd").to_dict("records")
    assert blank["error"] and pd.isna([blank["label"], blank["rank"], blank["refer"]]).all()
    assert (stripes["label"], stripes["refer"], stripes["grade_low"], stripes["grade_high"]) == ("0", True, "0", "2")


def test_clean_takes_the_names_out_of_its_runs_and_changes_no_figure(release):
    home, names = Home(), ["eyes-17", "clinic-17", '"sex"']
    before = ordsweep.report("frozen", subgroups=["sex"], out="before")
    assert all(files_holding(name, home.artifacts) for name in names)
    ordsweep.clean()
    assert [files_holding(name, home.artifacts, home.database) for name in names[:2]] == [[], []]
    assert not any(each.attributes.columns for each in open_sweep(home, "frozen").plan.sets)
    after = ordsweep.report("frozen", subgroups=["sex"], out="after")
    for name in (name for name in before.files if name.endswith(".csv")):
        assert (after.folder / name).read_text() == (before.folder / name).read_text()
    assert ordsweep.clean(dry_run=True) == []
    assert ordsweep.plan("sweep.yaml").finished == 6


def test_clean_keeps_the_names_that_no_packed_dataset_has(release, capsys):
    before = ordsweep.report("frozen", subgroups=["sex"], out="before")
    shutil.rmtree(Home().datasets)
    ordsweep.clean()
    assert "ordsweep data" in capsys.readouterr().err
    after = ordsweep.report("frozen", subgroups=["sex"], out="after")
    for name in ("predictions.csv", "estimates.csv", "subgroups.csv"):
        assert (after.folder / name).read_text() == (before.folder / name).read_text()


def test_its_runs_and_new_ones_agree_on_who_the_patients_are(release):
    home, sweep = Home(), Path("sweep.yaml")
    sweep.write_text(sweep.read_text().replace("- corn", "- corn\n- obd"))
    with lanes_in_this_process():
        summary = ordsweep.run(sweep)
    assert summary.trained == 3
    estimates = summary.report.tables["estimates"].query("part == 'test'")
    assert (set(estimates.method), set(estimates.groups)) == ({"nominal", "corn", "obd"}, {90})
    shutil.rmtree(home.datasets)
    with pytest.raises(ordsweep.InputError, match="ordsweep data"):
        ordsweep.report("frozen")
