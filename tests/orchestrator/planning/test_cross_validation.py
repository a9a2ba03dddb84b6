import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import cohen_kappa_score

import ordsweep
from analysis.stored.runs import StoredSweep
from orchestrator.driver.dispatch import Dispatcher
from orchestrator.planning import resolved_plan
from orchestrator.planning.plan import prepare
from orchestrator.sweep.split_settings import Splits
from orchestrator.sweep.sweep_file import load_submitted_sweep
from tests.orchestrator.planning.test_tuning_and_settling import trained  # noqa: F401
from tests.support import ordsweep_process, runs_of, small_sweep, write_image

PRECISION = {"folds": 2, "repeats": 6, "settle": "precision"}


def prepared(**changes):
    return prepare(ordsweep.load_sweep(small_sweep(**changes)), Path("cache"))


def test_more_repeats_and_a_rule_for_stopping_keep_the_earlier_trials():
    two, six = (
        [row.trial_id for row in prepared(splits=splits).plan.rows]
        for splits in ({"folds": 2, "repeats": 2}, PRECISION)
    )
    assert (len(set(two)), len(set(six)), six[:8]) == (8, 24, two)
    assert not set(two) & {row.trial_id for row in prepared(splits={"count": 4}).plan.rows}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("splits", [PRECISION, {"folds": 4}, {"count": 6, "settle": {"margin": 0.1}}])
def test_the_settings_survive_being_stored_and_submitted(splits):
    plan = prepared(splits=splits).plan
    stored = plan.stored()
    assert stored.settings["splits"] == splits
    assert stored.scored_share == 1 / splits.get("folds", 5)
    assert load_submitted_sweep(json.loads(json.dumps(stored.settings)), []).splits == plan.sweep.splits
    assert Splits(**plan.sweep.splits.model_dump()).count == plan.n_splits


@pytest.mark.parametrize(
    ("splits", "message"),
    [
        ({"folds": 5, "count": 5}, "Remove `count`"),
        ({"folds": 5, "test": 0.2}, "each fold is tested in turn.*Remove `test`"),
        ({"folds": 5, "test": 0, "official": True}, "official test part is always tested"),
        ({"repeats": 2}, "needs `folds`"),
        ({"settle": "precision"}, "needs `folds`"),
        ({"folds": 5, "settle": "precision"}, "`repeats` as the most that may run"),
        (PRECISION | {"settle": "precise"}, "write `settle: precision`"),
        ({"cross_validation": 5}, "Did you mean 'folds'"),
        ({"settle": {"margin": 0.1, "evry": 2}}, "Did you mean 'every'"),
        ({"folds": 50}, "dataset eyes: class .* too few for 50 folds"),
    ],
)
def test_settings_that_cannot_work_are_refused(splits, message):
    with pytest.raises(ordsweep.InputError, match=message):
        prepared(splits=splits)


@pytest.mark.parametrize(
    ("splits", "caution"),
    [
        ({"folds": 5}, "one repeat of cross-validation gives scores, but supports no claim"),
        ({"folds": 2, "repeats": 2, "official": True}, "at least 5 models"),
        ({"settle": {"margin": 0.01}}, "settles Tukey's table only"),
    ],
)
def test_settings_that_support_no_claim_get_a_caution(splits, caution):
    (message,) = Splits(**splits).cautions()
    assert caution in message
    assert Splits(**PRECISION).cautions() == Splits(folds=5, official=True).cautions() == []


@pytest.fixture
def table():
    """Write 24 images of 12 patients. One patient has an image in each of two folds."""
    for number in range(24):
        write_image(Path(f"images/{number}.png"), seed=number)
    folds = ["2.0", *(str(1 + number // 8) for number in range(1, 24))]
    return pd.DataFrame({"image": range(24), "label": [0, 0, 1, 1] * 6, "patient": np.arange(24) // 2, "Fold": folds})


def describe(table, splits, **keys):
    table.to_csv("labels.csv", index=False)
    source = {"format": "table", "path": "labels.csv", "images": "images", "size": 8, "group_column": "patient"}
    return ordsweep.data(small_sweep(datasets={"own": source | keys}, splits=splits))["own"]


def test_own_folds_keep_divided_patients_out_of_training_and_count_as_one_repeat(table):
    described = describe(table, {"folds": 3, "repeats": 2}, fold_column="fold")
    repeats, taken_out = described.warnings
    assert described.group_leak == 0 and "count as one repeat" in repeats and "2 images taken out" in taken_out
    as_published = describe(table, {"folds": 3, "grouped": False}, fold_column="fold")
    assert as_published.group_leak == pytest.approx((1 / 7 + 1 / 9 + 0) / 3) and "8.47%" in as_published.warnings[0]

    without = describe(table, {"folds": 3})
    moved = describe(table.assign(Fold=np.arange(24) // 8), {"folds": 3}, fold_column="fold")
    assert (without.group_leak, moved.group_leak, moved.warnings) == (0, 0, [])
    assert len({described.fingerprint, without.fingerprint, moved.fingerprint}) == 3


def test_a_fold_that_lacks_a_class_is_reported(table):
    table["Fold"] = [0, 0] + [1] * 10 + [2] * 12
    assert "some folds have no image of class '1'" in describe(table, {"folds": 3}, fold_column="fold").warnings[0]


def test_rows_without_a_fold_or_with_two_are_named(table):
    table.loc[[3, 5], "Fold"] = ["", "NA"]
    with pytest.raises(
        ordsweep.InputError, match=r"(?s)row 5: '3' has no fold.*row 7: .*row 26: '23' has the fold '1'"
    ):
        describe(pd.concat([table, table[-1:].assign(Fold=1)]), {"folds": 3}, fold_column="fold")


def removable_share(stored, repeats, planned_repeats):
    """Work out the stopping rule's W / (A + B) for a sweep's only method, by deleting each patient in turn."""
    scores, changes = [], []
    for trial in stored.finished()[: 2 * repeats]:
        groups, graded = stored.outputs(trial, stored.scored_file).patients, stored.decided(trial, stored.scored_file)

        def kappa(kept, graded=graded):
            return cohen_kappa_score(graded.labels[kept], graded.predicted[kept], labels=range(5), weights="quadratic")

        scores.append(kappa(slice(None)))
        changes.append({patient: scores[-1] - kappa(groups != patient) for patient in set(groups)})
    e = pd.DataFrame(changes).fillna(0).to_numpy() / len(scores)
    p, c, factor = (e.sum(axis=0) ** 2).sum(), (e**2).sum(), 1.5 + 2 * np.clip(0.55 - np.mean(scores), 0, 0.55)
    b, n = max(0, np.var(scores, ddof=1) / len(scores) - c), np.clip((repeats * c - p) / (repeats - 1), 0, p)
    return (factor * n + b) * (1 - repeats / planned_repeats) / (factor * p + b)


def test_a_sweep_stops_at_the_first_repeat_that_is_precise_enough(home, trained, monkeypatch):  # noqa: F811
    sweep = small_sweep(methods=["obd"], splits=PRECISION, training={"max_epochs": 3, "lr": 0.01, "batch_size": 16})
    report = ordsweep.run(sweep).report
    settled, stored = report.tables["settled"].iloc[0], StoredSweep(home.client(), "small")
    repeats = settled.splits // 2
    shares = [removable_share(stored, earlier, 6) for earlier in range(2, repeats + 1)]
    assert min(shares[:-1], default=1) > 0.2 >= shares[-1]
    assert [len(batch) for batch in trained] == [4] + [2] * (repeats - 2)
    assert (settled.alpha, settled.looks, pd.isna(settled.margin)) == (0.05, 5, True)
    assert f"It stopped after {repeats} of 6 repeats" in " ".join(report.notes)

    measured, measure = [], resolved_plan.measure
    monkeypatch.setattr(resolved_plan, "measure", lambda part, metrics: measured.append(part) or measure(part, metrics))
    plan = resolved_plan.resolve_plan(prepare(ordsweep.load_sweep(sweep), home.datasets).plan, home.client()).plan
    assert [part.split for part in measured] == list(range(plan.n_splits)) == list(range(settled.splits))


def test_each_fold_has_its_own_search(home, trained):  # noqa: F811
    sweep = small_sweep(methods=["obd"], splits={"folds": 2}, tune={"training": {"lr": [0.01, 0.02]}})
    assert ordsweep.run(sweep).report.tables["tuned"].split.tolist() == [0, 1]
    assert [len(batch) for batch in trained] == [4, 2]


@pytest.mark.slow
def test_a_live_sweep_stops_on_precision_and_then_trains_nothing(home, monkeypatch):
    Path("sweep.yaml").write_text(json.dumps(small_sweep(splits=PRECISION, resources={"max_concurrent": 1})))
    done = ordsweep_process("run", "sweep.yaml")
    assert done.returncode == 0, done.stderr
    assert "This round brings the sweep to 4 of at most 12 splits" in done.stdout + done.stderr

    monkeypatch.setattr(Dispatcher, "train", None)
    again = ordsweep.run("sweep.yaml")
    n_splits = again.report.tables["settled"].splits.item()
    assert n_splits in (4, 6, 8, 10)
    assert "Up to 12 splits were planned" in (again.report.folder / "paragraphs.txt").read_text()
    assert (again.trained, again.status.planned, len(runs_of(home))) == (0, 2 * n_splits, 2 * n_splits)
