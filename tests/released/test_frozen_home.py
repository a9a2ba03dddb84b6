"""The formats that came after 0.1.0 still open: features, starting weights, folds, external sets and ensembles."""

import tarfile
from pathlib import Path

import pandas as pd
import pytest

import ordsweep
from orchestrator.planning.plan import prepare
from orchestrator.store.home import Home
from tests.released.public_names import column_names
from tests.released.record import ENSEMBLE, FOLDER, frozen_tables
from tests.support import dataset_of
from trainables.training.fit import fit


@pytest.fixture(params=sorted(path.parent.name for path in FOLDER.glob("*/frozen.tar.xz")))
def release(request):
    with tarfile.open(FOLDER / request.param / "frozen.tar.xz") as archive:
        archive.extractall(filter="data")
    return FOLDER / request.param


def test_its_runs_and_its_ensemble_give_the_same_answers_in_the_same_columns(release):
    tables = frozen_tables()
    assert set((release / "frozen-columns.txt").read_text().splitlines()) - column_names(tables) == set()
    for name in ("predictions", "grades"):
        tables[name].to_csv("now.csv", index=False)
        now, then = pd.read_csv("now.csv"), pd.read_csv(f"{name}.csv")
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
        ordsweep.evaluate(ENSEMBLE, "eyes/labels.csv")
