from pathlib import Path

import pytest

from analysis.errors import InputError
from orchestrator.planning.plan import prepare
from orchestrator.sweep.sweep_file import load_sweep
from tests.support import small_sweep, trial_for, write_npz
from trainables.methods.builtin import METHODS


def ids(**changes):
    return [planned.id for planned in prepare(load_sweep(small_sweep(**changes)), Path("cache")).plan.trials]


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
    """Stored runs are found by these ids. If this test fails, users would lose their finished trials."""
    trial = trial_for(small_dataset)
    assert (small_dataset.fingerprint, trial.id, trial.seed("trunk")) == (
        "42630b476626c32f",
        "95153bd8a11ef055",
        656828609429743071,
    )


@pytest.mark.parametrize(
    "change",
    [
        {"methods": ["clm_probit", {"name": "again", "method": "clm", "link": "probit"}]},
        {"methods": ["obd", {"name": "again", "method": "obd"}]},
        {"datasets": {name: {"format": "synthetic", "patients": 60} for name in "ab"}},
    ],
)
def test_the_same_runs_cannot_be_counted_twice(change):
    with pytest.raises(InputError, match="count twice"):
        ids(**change)


def test_a_rule_is_part_of_an_id_only_where_it_drives_early_stopping():
    def same_trials(monitor):
        methods = [["nominal"], [{"name": "nominal", "rule": "median"}]]
        return len({tuple(ids(methods=entries, training={"monitor": monitor})) for entries in methods}) == 1

    assert [same_trials(monitor) for monitor in ("val_loss", "val_auc", "val_qwk")] == [True, True, False]


def test_parameters_are_part_of_an_id_with_their_defaults():
    assert (
        ids(methods=["sord"])
        == ids(methods=[{"name": "sord", "alpha": "1"}])
        != ids(methods=[{"name": "sord", "alpha": 2}])
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"methods": [{"name": "qwk_warm", "switch_epoch": 2}]}, "would start after epoch 2, but `max_epochs` is 2"),
        ({"methods": ["regression"], "training": {"monitor": "val_auc"}}, "needs probabilities"),
        ({"training": {"monitor": "qwk"}}, "Did you mean 'val_qwk'"),
        ({"training": {"monitor": None}}, "patience: null"),
        ({"training": {"momentum": 0.9}}, "is for `optimizer: sgd`"),
        ({"training": {"schedule": "cosine", "lr_steps": [5]}}, "go with `lr_steps`"),
        ({"training": {"augment": {"crop": 17}}}, "crop of 17 x 17 pixels does not fit"),
        (
            {"methods": [{"name": "obd", "rule": "cut_points"}], "splits": {"test": 0}},
            "same validation images that are scored",
        ),
        ({"methods": [{"name": "nominal", "loss": "corn"}]}, "only for the head conditional"),
        ({"training": {"class_weights": "none", "class_weight_constant": 1}}, "is for `class_weights: exponential`"),
        ({"architectures": ["alexnet"]}, "alexnet cannot take images of 16 x 16"),
    ],
)
def test_conflicting_settings_are_refused(change, message):
    with pytest.raises(InputError, match=message):
        ids(**change)


def test_an_entrys_augmentation_adds_to_the_sweeps():
    method = {"name": "obd", "training": {"augment": {"zoom": 0.1}}}
    augment = trial_for(None, method=method, augment={"crop": 12}).recipe.augment
    assert (augment.crop, augment.zoom) == ((12, 12), 0.1)


def test_the_stored_plan_describes_each_method_and_credits_nobody_with_a_changed_loss():
    Path("mine.py").write_text(
        "import ordsweep\nMETHODS = {'mine': ordsweep.Method(loss='emd', description='my way', source='Me (2026)')}"
    )
    methods = [
        {"name": "ours", "method": "obd"},
        {"name": "probit", "method": "clm", "link": "probit"},
        {"name": "mixed", "method": "clm", "loss": "emd"},
        "mine",
    ]
    plan = prepare(load_sweep(small_sweep(methods=methods, plugins=["mine.py"])), Path("cache")).plan
    assert {name: (each.description, each.source) for name, each in plan.stored().methods.items()} == {
        "ours": (METHODS["obd"].description, "Barbero-Gómez et al. (2022)"),
        "probit": (METHODS["clm"].description + " (link: probit)", "Barbero-Gómez et al. (2022)"),
        "mixed": ("the head of clm, trained with the loss emd", ""),
        "mine": ("my way", "Me (2026)"),
    }
