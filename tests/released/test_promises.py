"""What each release made public still exists, and what it stored still opens."""

import tarfile

import pandas as pd
import pytest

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
