import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import ordsweep
from analysis.scoring import metrics
from analysis.stored.runs import TUNING_TAG, StoredSweep
from orchestrator.planning.plan import prepare
from orchestrator.planning.resolved_plan import resolve_plan
from orchestrator.store.recorder import RunRecorder
from orchestrator.sweep.sweep_file import load_sweep
from tests.support import dataset_of, record_without_ray, runs_of, small_sweep
from trainables.training.fit import fit


def log_as_an_earlier_release(patch, auc):
    """Those logged no `auc_codes`. `auc` makes their AUC from today's scores."""

    def earlier_scores(predictions):
        scores = metrics.all_scores(predictions)
        return {name: value for name, value in scores.items() if name != "auc_codes"} | {"auc": auc(scores)}

    patch.setattr("orchestrator.store.recorder.all_scores", earlier_scores)


def test_runs_that_logged_the_auc_of_codes_are_scored_again(lanes, home, monkeypatch):
    sweep = small_sweep(methods=["obd"], splits={"count": 1})
    with monkeypatch.context() as earlier_release:
        log_as_an_earlier_release(earlier_release, lambda scores: scores["auc_codes"])
        record_without_ray(sweep, home)
    of_codes = runs_of(home)[0].data.metrics["test_auc"]
    stored = StoredSweep(home.client(), "small")
    test = stored.decided(stored.plan.trials[0], stored.scored_file)
    of_probabilities = np.mean([roc_auc_score(test.labels == k, test.probabilities[:, k]) for k in set(test.labels)])
    assert of_probabilities != pytest.approx(of_codes)

    report = ordsweep.report("small", home=home.folder, metrics=["auc", "auc_codes"])
    expected = pytest.approx([of_probabilities, of_codes])
    assert report.tables["runs"][["auc", "auc_codes"]].iloc[0].tolist() == expected
    assert report.tables["estimates"].value.tolist() == expected

    record_without_ray(sweep, home)
    (run,) = runs_of(home)
    assert [run.data.metrics["test_auc"], run.data.metrics["test_auc_codes"]] == expected


def test_only_exceedances_that_chose_their_epoch_by_the_auc_get_new_ids(home):
    for monitor, marked in (("val_auc", {"obd"}), ("val_loss", set())):
        plan = prepare(load_sweep(small_sweep(training={"monitor": monitor})), home.datasets).plan
        unmarked = [each.trial.model_copy(update={"auc_of_probabilities": None}) for each in plan.trials]
        assert {old.method for old, new in zip(unmarked, plan.trials, strict=True) if old.id != new.id} == marked


def test_a_finished_search_by_the_auc_chooses_by_probabilities(home, monkeypatch):
    tune = {"training": {"lr": [0.001, 0.003, 0.01]}, "metric": "auc", "halving": False}
    sweep = small_sweep(methods=["obd"], splits={"count": 1}, training={"max_epochs": 1}, tune=tune)
    plan, client = prepare(load_sweep(sweep), home.datasets).plan, home.client_for_writing(create=True)
    candidates = resolve_plan(plan, client).to_tune
    recorder, aucs = RunRecorder(home, plan, TUNING_TAG, candidates), {}
    outcomes = [fit(each.trial, dataset_of(each, home)) for each in candidates]
    for planned, outcome in zip(candidates, outcomes, strict=True):
        aucs[planned.trial.recipe.lr] = metrics.METRICS["auc"].score(outcome.validation.under("mode"))
    with monkeypatch.context() as earlier_release:  # The logged values rank the candidates the other way round.
        log_as_an_earlier_release(earlier_release, lambda scores: 1 - scores["auc"])
        for planned, outcome in zip(candidates, outcomes, strict=True):
            recorder.start(planned)
            recorder.finish(planned, outcome)
    assert min(aucs.values()) < max(aucs.values())
    assert resolve_plan(plan, client).plan.trials[0].trial.recipe.lr == max(aucs, key=aucs.get)
