"""One bad trial, run, tag or name costs no more than itself."""

import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from botocore.exceptions import ClientError

import ordsweep
from analysis.outages import call_store, waiting_out_outages
from tests.support import collect_garbage, graded_well, runs_of, small_sweep


@pytest.mark.parametrize("part", ["test", "validation"])
def test_an_output_that_is_not_finite_fails_only_its_trial(lanes, part):
    def spoil_the_first(result):
        if result.job_id == lanes.trained[0].job_id:
            getattr(result.outcome, part).outputs[1] = np.nan
        return result

    lanes.change = spoil_the_first
    for _ in range(2):
        status = ordsweep.run(graded_well()).status
        assert (status.finished, status.failed) == (1, 1)
        assert f"in the {part} part, the network's outputs are not finite for 1 image" in str(status.failures)


@pytest.mark.parametrize("for_good", [False, True])
def test_deleting_runs_during_a_sweep_stops_nothing(lanes, home, for_good):
    def delete_every_run(result):
        if len(lanes.trained) == 2:
            for run in runs_of(home):
                home.client().delete_run(run.info.run_id)
            if for_good:
                collect_garbage(home)
        # A perfect validation score makes each trial beat the last, whose weights are then deleted.
        validation = result.outcome.validation
        outputs = np.log(np.eye(3, dtype=np.float32)[validation.labels] * 0.7 + 0.1)
        outputs[: 3 - len(lanes.trained)] *= -1
        return replace(result, outcome=replace(result.outcome, validation=replace(validation, outputs=outputs)))

    lanes.change = delete_every_run
    assert ordsweep.run(graded_well(splits={"count": 3})).status.finished == 2
    assert sorted(run.data.params["split"] for run in runs_of(home)) == ["1", "2"]
    for run in runs_of(home):
        assert [point.step for point in home.client().get_metric_history(run.info.run_id, "val_loss")] == [*range(1, 9)]


def test_deleted_tags_change_no_figure(lanes, home):
    sweep = graded_well(methods=[{"name": "nominal", "rule": "rounded_mean"}, "regression"], training={"max_epochs": 3})
    before, client = ordsweep.run(sweep).report.tables, home.client()
    for run in runs_of(home):
        for tag in run.data.tags.keys() - {"trial_id"}:
            client.delete_tag(run.info.run_id, tag)
    client.delete_experiment_tag(run.info.experiment_id, "ordsweep.format_version")
    for after in (ordsweep.report("small").tables, ordsweep.run(sweep).report.tables):
        for name in ("runs", "estimates"):
            pd.testing.assert_frame_equal(after[name], before[name])
    assert len(lanes.trained) == 4


def test_an_experiment_renamed_in_mlflow_reports_under_its_new_name(lanes, home):
    ordsweep.run(graded_well())
    for name, folder in {"renamed": "renamed", "../up": ".._up"}.items():
        home.client().rename_experiment(
            home.client().search_experiments(order_by=["experiment_id DESC"])[0].experiment_id, name
        )
        assert (ordsweep.report(name).folder, ordsweep.status(name).name) == (home.folder / "reports" / folder, name)


@pytest.mark.parametrize("name", ["holders", "study.csv", "study.yaml", "evaluations"])
def test_any_valid_name_can_be_run_reported_and_deleted(lanes, home, name):
    for each in (name, "small", name):
        assert ordsweep.run(graded_well(name=each, splits={"count": 1})).status.finished == 1
    assert ordsweep.report(name).folder == home.folder / "reports" / name
    ordsweep.delete(name)
    assert [each.name for each in ordsweep.sweeps()] == ["small"]


def test_faults_that_waiting_cannot_mend_are_not_retried(lanes, home, monkeypatch):
    monkeypatch.setattr("analysis.outages.time", None)  # Any waiting would fail.

    def upload():
        raise ClientError({"Error": {"Code": "SignatureDoesNotMatch", "Message": "Wrong key"}}, "PutObject")

    with pytest.raises(ordsweep.RunError, match="Check your AWS access key"), waiting_out_outages(print):
        call_store(upload)

    with closing(sqlite3.connect(home.database)) as store:
        store.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        (size,) = store.execute("PRAGMA page_size").fetchone()
        pages = store.execute("SELECT rootpage FROM sqlite_master WHERE tbl_name = 'tags' AND rootpage > 0").fetchall()
    with home.database.open("r+b") as file:
        for (page,) in pages:
            file.seek((page - 1) * size)
            file.write(b"\xff" * size)
    with pytest.raises(ordsweep.RunError, match="store is damaged"):
        ordsweep.run(graded_well())


@pytest.mark.parametrize("space", [{"log": [8, 64]}, {"uniform": [8, 50]}])
def test_a_range_over_a_whole_number_is_rounded(space):
    tune = {"training": {"batch_size": space}, "candidates": 4}
    assert ordsweep.plan(small_sweep(methods=["nominal"], splits={"count": 1}, tune=tune)).to_tune == 4


@pytest.mark.parametrize("n_classes", [4, 5])
def test_plan_names_a_loss_that_exits(n_classes):
    Path("exits.py").write_text(
        "import sys, ordsweep\n"
        "def exits(outputs, labels, weights):\n"
        f"    return sys.exit('bad config') if outputs.shape[1] == {n_classes} else weights @ outputs[:, 0]\n"
        "METHODS = {'exits': ordsweep.Method(loss=exits)}\n"
    )
    with pytest.raises(ordsweep.InputError, match=r"exits.py, line 3: SystemExit: bad config"):
        ordsweep.plan(small_sweep(plugins=["exits.py"], methods=["exits"]))
