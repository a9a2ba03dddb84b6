from pathlib import Path

import pytest

from analysis.errors import InputError
from orchestrator.plan import make_plan
from orchestrator.sweep_file import load_sweep
from tests.support import small_sweep, trial_for, write_npz


def ids(**changes):
    return [planned.id for planned in make_plan(load_sweep(small_sweep(**changes)), Path("cache")).trials]


def test_more_splits_or_methods_keep_the_earlier_trials():
    assert ids(splits={"count": 4})[:6] == ids()
    assert set(ids(methods=["clm", "obd", "nominal"])) > set(ids())


def test_names_paths_resources_and_spelt_out_defaults_are_no_part_of_an_id():
    before = ids(datasets={"a": {"format": "npz", "path": write_npz("a.npz")}})
    Path("a.npz").rename("b.npz")
    assert before == ids(
        name="other",
        datasets={"b": {"format": "npz", "path": "b.npz", "size": 8, "classes": ["x", "y", "z"]}},
        architectures=[{"name": "small", "architecture": "tiny", "training": {"weight_decay": 0, "patience": 5}}],
        methods=["nominal", {"name": "ours", "method": "obd"}],
        resources={"cpus": 2},
        keep_models="all",
    )


@pytest.mark.parametrize(
    "change",
    [
        {"training": small_sweep()["training"] | {"lr": 0.02}},
        {"training": small_sweep()["training"] | {"patience": None}},
        {"splits": {"count": 3, "seed": 1}},
        {"splits": {"count": 3, "grouped": False}},
        {"datasets": {"eyes": {"format": "synthetic", "patients": 60, "size": 20}}},
    ],
)
def test_anything_that_changes_the_experiment_changes_every_id(change):
    assert not set(ids(**change)) & set(ids())


def test_ids_and_seeds_stay_as_they_were_released(small_dataset):
    """Stored runs are found by these. If this fails, users would lose their finished trials."""
    trial = trial_for(small_dataset)
    assert (small_dataset.fingerprint, trial.id, trial.seed("trunk")) == (
        "fa4baf13b6bb445e",
        "1bcdc81be179e94f",
        656828609429743071,
    )


@pytest.mark.parametrize(
    "change",
    [
        {"methods": ["obd", {"name": "again", "method": "obd"}]},
        {"datasets": {name: {"format": "synthetic", "patients": 60} for name in "ab"}},
    ],
)
def test_the_same_runs_cannot_be_counted_twice(change):
    with pytest.raises(InputError, match="count twice"):
        ids(**change)
