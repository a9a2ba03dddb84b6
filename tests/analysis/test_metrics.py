import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import log_softmax
from sklearn import metrics as sk

from analysis.errors import InputError
from analysis.metrics import Graded, is_collapsed
from analysis.predictions import Predictions

CLASSES = range(5)


def predictions_of(labels, predicted, seed=0):
    logits = np.random.default_rng(seed).integers(0, 3, (len(labels), 5)) + 3.0 * np.eye(5)[predicted]  # with ties
    ids = np.arange(len(labels)).astype(str)
    return Predictions("distribution", log_softmax(logits, axis=1).astype(np.float32), np.array(labels), ids, 5)


def independent_scores(labels, predicted, probabilities):
    present = np.unique(labels)
    recalls = sk.recall_score(labels, predicted, labels=present, average=None)
    return {
        "qwk": sk.cohen_kappa_score(labels, predicted, labels=CLASSES, weights="quadratic"),
        "auc": np.mean([sk.roc_auc_score(labels == k, probabilities[:, k]) for k in present]),
        "rmse": sk.root_mean_squared_error(labels, predicted),
        "spearman": 0.0 if len(set(predicted)) == 1 < len(present) else stats.spearmanr(labels, predicted).statistic,
        "ccr": sk.accuracy_score(labels, predicted),
        "ms": recalls.min(),
        "gms": stats.gmean(recalls),
        "log_loss": sk.log_loss(labels, probabilities, labels=CLASSES),
    }


def check(labels, predicted):
    graded = Graded(predictions_of(labels, predicted), "mode")
    with warnings.catch_warnings(action="ignore"):
        expected = independent_scores(np.array(labels), np.array(predicted), graded.probabilities)
    assert graded.predicted.tolist() == list(predicted)
    assert (graded.confusion == sk.confusion_matrix(labels, predicted, labels=CLASSES)).all()
    scores = graded.scores()
    assert {name: scores[name] for name in expected} == pytest.approx(expected, nan_ok=True, abs=1e-9)
    return graded


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=2, max_size=40))
def test_every_metric_agrees_with_scikit_learn_or_scipy(pairs):
    check(*map(list, zip(*pairs, strict=True)))


def test_an_absent_middle_class_keeps_its_place_on_the_scale():
    labels, predicted = [0, 0, 1, 4, 4, 1], [0, 1, 4, 4, 4, 1]
    renumbered = sk.cohen_kappa_score(labels, predicted, weights="quadratic")
    assert check(labels, predicted).scores()["qwk"] != pytest.approx(renumbered, abs=0.01)


def test_constant_predictions_score_zero_and_are_flagged():
    graded = check([0, 1, 2, 3, 4, 2], [2] * 6)
    assert is_collapsed(graded.confusion)
    assert [graded.scores()[name] for name in ("qwk", "spearman", "ms", "gms")] == [0, 0, 0, 0]


def test_one_true_class_leaves_agreement_undefined():
    scores = check([1, 1, 1], [1, 1, 1]).scores()
    assert np.isnan([scores["qwk"], scores["auc"], scores["spearman"]]).all()


def test_log_loss_is_clipped():
    certain = Predictions("distribution", np.array([[0, -200]], np.float32), np.array([1]), np.array(["a"]), 2)
    assert Graded(certain, "mode").scores()["log_loss"] == pytest.approx(-np.log(1e-7))


def test_outputs_that_are_not_finite_are_never_scored():
    broken = Predictions("distribution", np.full((1, 2), np.nan, np.float32), np.array([1]), np.array(["a"]), 2)
    with pytest.raises(ValueError, match="not finite"):
        Graded(broken, "mode")


def test_saved_outputs_come_back_whole_unless_a_later_release_wrote_them(tmp_path, monkeypatch):
    original = predictions_of([0, 1, 4], [0, 2, 4])
    original.save(tmp_path / "outputs.npz")
    np.testing.assert_equal(vars(Predictions.load(tmp_path / "outputs.npz")), vars(original))
    monkeypatch.setattr("analysis.predictions.FORMAT_VERSION", 0)
    with pytest.raises(InputError, match="Upgrade ordsweep"):
        Predictions.load(tmp_path / "outputs.npz")
