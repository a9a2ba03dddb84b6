"""Frozen trials are trained in groups, and still are separate trials."""

import numpy as np
import pandas as pd
import pytest

import ordsweep
from analysis.stored.run_store import local_path
from analysis.stored.runs import TUNING_TAG, runs_by_trial
from tests.support import dataset_of, record_without_ray, runs_of, small_sweep
from trainables.outcome import Epoch
from trainables.training.fit import fit
from trainables.training.trainer import Trainer

FROZEN = small_sweep(architectures=[{"name": "tiny", "frozen": True, "pretrained": False}], methods=["nominal"])


def sizes_of_groups(lanes):
    return [len(group) for group in lanes.groups if hasattr(group[0], "trial")]


def test_the_candidates_and_the_splits_of_a_method_are_groups(lanes, home):
    changes = {"splits": {"count": 2}, "training": {"max_epochs": 13, "patience": None}}
    status = ordsweep.run(FROZEN | changes | {"tune": {"training": {"lr": [0.1, 0.01]}}}).status
    assert (status.finished, sizes_of_groups(lanes)) == (2, [4, 2])
    client = home.client()
    for run in runs_by_trial(client, client.get_experiment_by_name("small"), TUNING_TAG).values():
        curve = pd.read_csv(local_path(run.info.artifact_uri) / "curves.csv", index_col="epoch").val_loss
        shown = {point.step: point.value for point in client.get_metric_history(run.info.run_id, "val_loss")}
        assert len(curve) == 13
        assert shown == pytest.approx({n: curve[n] for n in (1, 11, 13, run.data.metrics["best_epoch"])})


def test_a_trial_that_would_need_a_checkpoint_is_trained_alone(lanes):
    ordsweep.run(FROZEN | {"splits": {"count": 2}, "resources": {"checkpoint_seconds": 0.001}})
    assert sizes_of_groups(lanes) == [1, 1]


@pytest.mark.parametrize("error", [ValueError("bad"), SystemExit("bad"), MemoryError("bad")])
def test_an_error_in_a_group_fails_only_the_trial_that_has_it(lanes, home, monkeypatch, error):
    def fail_in_one(trainer, *arguments, end_epoch=Trainer.end_epoch):
        if trainer.trial.split == 1:
            raise error
        return end_epoch(trainer, *arguments)

    monkeypatch.setattr(Trainer, "end_epoch", fail_in_one)
    ordsweep.run(FROZEN)
    assert not any("stacked" in run.data.tags for run in runs_of(home))
    states = {run.data.params["split"]: (run.info.status, run.data.tags.get("error", "")) for run in runs_of(home)}
    assert states.pop("0") == states.pop("2") == ("FINISHED", "")
    assert states["1"][0] == "FAILED" and "bad" in states["1"][1]


def test_each_member_has_its_own_curves_and_weights(home):
    plan, _ = record_without_ray(FROZEN, home)
    for planned in plan.trials:
        (run,) = (run for run in runs_of(home) if run.data.tags["trial_id"] == planned.id)
        alone = fit(planned.trial, dataset_of(planned, home))
        curve = [point.value for point in home.client().get_metric_history(run.info.run_id, "val_loss")]
        assert curve == pytest.approx([epoch.val_loss for epoch in alone.epochs], rel=1e-4)
        assert "weights.safetensors" in home.client().files(run.info.artifact_uri)


def test_the_report_compares_no_times_if_some_heads_were_stacked(home):
    record_without_ray(FROZEN | {"methods": ["nominal", "learn_a"]}, home)
    assert {run.data.params["method"] for run in runs_of(home) if "stacked" in run.data.tags} == {"nominal"}
    report = ordsweep.report("small")
    page = next(report.folder.glob("*.html")).read_text()
    assert "Times are left out" in page and "Mean time to train" not in page and ">seconds<" not in page
    assert (report.tables["runs"].seconds > 0).all()


def test_curves_that_are_too_long_for_one_write_are_whole_and_in_order(home):
    plan, recorder = record_without_ray(small_sweep(methods=["nominal"], splits={"count": 1}), home, only=slice(0))
    outcome = fit((planned := plan.trials[0]).trial, dataset_of(planned, home))
    outcome.epochs[:] = [Epoch(number, 0, -number, 0, np.nan) for number in range(1, 321)]
    recorder.start(planned)
    recorder.log_epochs(planned, outcome.epochs[:7])
    recorder.finish(planned, outcome)
    (run,) = runs_of(home)
    points = home.client().get_metric_history(run.info.run_id, "val_loss")
    assert [(point.step, point.value) for point in points] == [(number, -number) for number in range(1, 321)]
    assert (run.data.metrics["val_loss"], run.data.metrics["epochs"]) == (-320, 320)
