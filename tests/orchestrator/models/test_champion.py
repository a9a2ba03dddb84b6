"""Which models become the champion by themselves, and what is said of those that cannot be made."""

import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import confusion_matrix

import ordsweep
from analysis.scoring.decisions import quadratic_costs
from orchestrator.models.champion import kappa_by_luck
from orchestrator.models.description import ModelDescription
from orchestrator.store.home import Home
from tests.support import FROZEN_TINY, record_without_ray, runs_of, small_sweep


def sweep_of(folder, signal, **changes):
    """Two images each of 150 patients, a fifth of whom need referral."""
    random, labels = np.random.default_rng(0), np.repeat(np.arange(150) % 5 // 2, 2)
    level = signal * labels + random.normal(0, 12, 300)
    images = (50 + level[:, None, None, None] + random.integers(0, 60, (300, 8, 8, 3))).clip(0, 255).astype(np.uint8)
    np.savez(folder / "eyes.npz", images=images, labels=labels, groups=np.arange(300) // 2)
    return small_sweep(
        datasets={"eyes": {"format": "npz", "path": str(folder / "eyes.npz")}},
        architectures=[FROZEN_TINY],
        methods=["nominal"],
        splits={"folds": 5, "validation": 0.2},
        training={"max_epochs": 12, "lr": 0.03, "batch_size": 32},
        **changes,
    )


@pytest.fixture(scope="module")
def referring(empty_store, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    home = Home(shutil.copytree(empty_store, folder / "home"))
    record_without_ray(sweep_of(folder, 40, report={"refer_from": "2"}), home)
    return home.folder


@pytest.mark.parametrize(("n_validation", "n_splits"), [(4, 3), (8, 1), (16, 6), (60, 30), (200, 1)])
def test_the_best_epochs_of_the_best_useless_cell_seldom_pass_for_better_than_chance(n_validation, n_splits):
    random, costs, passed = np.random.default_rng(0), quadratic_costs(3), []
    for _ in range(200):
        labels = random.integers(0, 3, 10 * n_validation)
        parts = [random.choice(len(labels), n_validation, replace=False) for _ in range(n_splits)]
        predicted, kappas = random.integers(0, 3, (4, 3, len(labels))), []  # four cells, each with three epochs
        for rows in parts:
            truth, given = labels[rows], predicted[..., rows]
            by_chance = costs[truth].mean(axis=0)[given].mean(axis=-1).clip(1e-9)
            kappas.append((1 - costs[truth, given].mean(axis=-1) / by_chance).max(axis=1))
        passed.append(np.mean(kappas, axis=0).max() > kappa_by_luck(parts, 4, is_tuned_on_them=True))
    assert np.mean(passed) <= 0.04


def test_perfect_answers_beat_chance_on_a_dozen_patients_but_not_on_a_handful():
    assert kappa_by_luck(np.split(np.arange(12), 3), 1, is_tuned_on_them=True) < 0.95
    assert kappa_by_luck([np.arange(5)] * 30, 1, is_tuned_on_them=False) == 1


def test_a_model_of_random_grades_becomes_champion_only_when_asked(home, capsys):
    record_without_ray(sweep_of(Path.cwd(), 0), home)
    assert ordsweep.register("small")[0].aliases == ["challenger"]
    assert "not clearly better than chance" in capsys.readouterr().err
    assert ordsweep.register("small", alias="champion")[0].aliases == ["champion"]


def test_the_model_of_an_unfinished_sweep_becomes_champion_once_that_has_finished(referring, capsys):
    home = Home(shutil.copytree(referring, "ordsweep-runs"))
    worst = min(runs_of(home), key=lambda run: run.data.metrics["best_epoch_val_qwk"]).info.run_id
    home.client().delete_run(worst)
    assert ordsweep.register("small")[0].aliases == ["challenger"]
    assert "only 4 of its dataset's 5 trials have finished" in capsys.readouterr().err
    home.client().restore_run(worst)
    (model,) = ordsweep.register("small")
    assert (model.version, model.aliases) == (1, ["champion"])


def test_a_pooled_threshold_is_the_reports_whose_figures_follow_from_the_column_refer(referring, no_page):
    shutil.copytree(referring, "ordsweep-runs")
    report, (model,) = ordsweep.report("small", metrics=["qwk"]), ordsweep.register("small")
    written = pd.read_csv(report.folder / "predictions.csv")
    for unit in ("image", "group"):
        cases = written.groupby(["split", unit])[["label", "refer"]].max()
        (right_no, _), (_, right_yes) = confusion_matrix(cases.label >= 2, cases.refer)
        hits = report.tables["referral"].query("unit == @unit and threshold == '0.9'").set_index("measure").hits
        assert (hits["sensitivity"], hits["specificity"]) == (right_yes, right_no)

    fitted = ModelDescription.read(folder := ordsweep.export(model.uri)).calibration
    assert fitted.is_pooled and "networks of other splits" in (card := (folder / "MODEL_CARD.md").read_text())
    assert "100 / training images" in card, "the weight decay of a frozen run"
    own = written[written.split == int(model.trial.split()[-1])]
    assert own.refer.tolist() == ((own.referral_probability >= fitted.cut_off) | (own.prediction == 2)).tolist()


@pytest.mark.parametrize("pattern", ["*/artifacts/weights.safetensors", "weights/*.safetensors"])
def test_damaged_weights_are_named_by_a_path_that_exists(referring, pattern):
    home = Home(shutil.copytree(referring, "my home"))
    for file in (files := list(home.artifacts.glob(f"*/{pattern}"))):
        file.write_bytes(file.read_bytes()[:-8])
    with pytest.raises(ordsweep.InputError, match="is damaged") as refusal:
        ordsweep.register("small", home=home.folder)
    assert Path(re.search(r"(/.+) is damaged", str(refusal.value))[1]) in files
