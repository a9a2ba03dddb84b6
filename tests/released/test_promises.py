"""What each release made public still exists, and what it stored still opens."""

import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import ordsweep
from orchestrator.lanes.checkpoints import TrialCheckpoints
from orchestrator.store.home import Home
from orchestrator.store.storage import checkpoint_key
from tests.released.public_names import public_names
from tests.released.record import FOLDER, unfinished_trial
from tests.support import dataset_of
from trainables.data.dataset import Dataset
from trainables.training.fit import fit
from trainables.training.network import Network


@pytest.fixture(params=sorted(path.parent.name for path in FOLDER.glob("*/names.txt")))
def release(request):
    with tarfile.open(FOLDER / request.param / "stored.tar.xz") as archive:
        archive.extractall(filter="data")
    return FOLDER / request.param


def test_this_version_is_recorded():
    assert (FOLDER / ordsweep.__version__ / "names.txt").exists()


def test_its_runs_give_the_same_report_and_its_names_still_exist(release):
    report, then = ordsweep.report("small"), pd.read_csv("runs.csv", dtype={"trial_id": str, "run_id": str})
    then = then.rename(columns={"auc": "auc_codes"})  # CHANGELOG.md names this change.
    pd.testing.assert_frame_equal(report.tables["runs"][then.columns], then, check_dtype=False)
    assert "could not be read" not in " ".join(report.notes)
    assert set((release / "names.txt").read_text().splitlines()) - public_names(report) == set()


def test_its_sweep_has_nothing_left_to_pack_tune_or_train(release):
    (packed,) = Home().datasets.glob("*/dataset.json")
    assert Dataset.open(packed.parent).fingerprint == ordsweep.data("sweep.yaml")["eyes"].fingerprint
    planned = ordsweep.plan("sweep.yaml")
    assert (planned.finished, planned.planned, planned.to_tune) == (4, 4, 0)


def test_its_checkpoint_resumes(release):
    home = Home()
    planned = unfinished_trial(home)
    checkpoint = TrialCheckpoints(home.storage, checkpoint_key("small", planned.id), None, pytest.fail).latest()
    outcome = fit(planned.trial, dataset_of(planned, home), resume_from=checkpoint)
    assert (outcome.environment["resumed_after"], len(outcome.epochs)) == ("2", 6)


def test_its_weights_load_and_its_model_gives_the_same_answer(release):
    kept = list(Home().artifacts.rglob("weights.safetensors"))
    assert len([Network.from_safetensors(path.read_bytes()) for path in kept]) == 3  # two cells', and the model's
    now, then = ordsweep.predict("models:/small-eyes@champion", "a.png"), pd.read_csv("grades.csv")
    numbers = then.select_dtypes("number").columns.drop("error")
    assert now.label.tolist() == then.label.tolist()
    assert now[numbers].to_numpy(dtype=float) == pytest.approx(then[numbers].to_numpy(dtype=float), abs=1e-4)


@pytest.mark.long
def test_the_predictions_of_its_model_read_back(release):
    random, labels = np.random.default_rng(5), np.arange(60) % 3
    classes = ["none", "mild", "moderate"]
    for number, label in enumerate(labels):
        Path("new", classes[label]).mkdir(parents=True, exist_ok=True)
        pixels = random.integers(0, 120, (12, 12, 3)) + 50 * label
        Image.fromarray(pixels.astype(np.uint8)).save(f"new/{classes[label]}/{number}.png")
    report = ordsweep.evaluate("models:/small-eyes@champion", "new", coverage=0.8)
    again = ordsweep.report(report.folder / "predictions.csv", per_image=True, coverage=0.8)
    for name in report.tables.keys() - {"left_out", "exclusions"}:
        pd.testing.assert_frame_equal(again.tables[name], report.tables[name], atol=1e-6, obj=name)
