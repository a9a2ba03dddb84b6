import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import ordsweep
from analysis.results.runs import StoredSweep
from analysis.scoring import metrics
from tests.support import record_without_ray, runs_of, small_sweep


def test_runs_that_logged_the_auc_of_codes_are_scored_again(home, monkeypatch):
    sweep = small_sweep(methods=["obd"], splits={"count": 1})
    with monkeypatch.context() as earlier_release:
        earlier_release.setitem(metrics.METRICS, "auc", metrics.METRICS["auc_codes"])
        earlier_release.delitem(metrics.METRICS, "auc_codes")
        record_without_ray(sweep, home)
    of_codes = runs_of(home)[0].data.metrics["test_auc"]
    stored = StoredSweep(home.client(), "small")
    _, test = stored.graded(stored.plan.trials[0], "mode")
    of_probabilities = np.mean([roc_auc_score(test.labels == k, test.probabilities[:, k]) for k in set(test.labels)])
    assert of_probabilities != pytest.approx(of_codes)

    report = ordsweep.report("small", home=home.folder, metrics=["auc", "auc_codes"])
    expected = pytest.approx([of_probabilities, of_codes])
    assert report.tables["runs"][["auc", "auc_codes"]].iloc[0].tolist() == expected
    assert report.tables["estimates"].value.tolist() == expected

    record_without_ray(sweep, home)
    (run,) = runs_of(home)
    assert [run.data.metrics["test_auc"], run.data.metrics["test_auc_codes"]] == expected
