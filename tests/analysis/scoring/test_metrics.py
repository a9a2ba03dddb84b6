import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from scipy.special import expit, log_softmax, softmax
from sklearn import metrics as sk

from analysis.errors import InputError
from analysis.scoring.metrics import METRICS, all_scores, scores_at_each_cut
from analysis.scoring.predictions import Predictions, is_collapsed

CLASSES = range(5)


def predictions_of(labels, predicted, seed=0):
    # The logits are whole numbers, so that some probabilities are tied.
    logits = np.random.default_rng(seed).integers(0, 3, (len(labels), 5)) + 3.0 * np.eye(5)[predicted]
    ids = np.arange(len(labels)).astype(str)
    return Predictions("distribution", log_softmax(logits, axis=1).astype(np.float32), np.array(labels), ids, 5)


def independent_scores(labels, predicted, probabilities):
    """Compute the metrics from their definitions, because ordsweep itself calls scikit-learn and SciPy for most."""
    present, errors = np.unique(labels), abs(labels - predicted)
    recalls = np.array([np.mean(predicted[labels == k] == k) for k in present])
    errors_by_class = [errors[labels == k].mean() for k in present]

    def area(k):
        margins = probabilities[labels == k, k][:, None] - probabilities[labels != k, k]
        return np.mean((np.sign(margins) + 1) / 2)

    def ranks(values):
        return [(values < value).sum() + (values == value).sum() / 2 for value in values]

    is_constant = len(set(predicted)) == 1 < len(present)
    return {
        "qwk": 1 - np.mean(errors**2) / np.mean((labels[:, None] - predicted) ** 2) if len(present) > 1 else np.nan,
        **dict.fromkeys(["auc", "auc_codes"], np.mean([area(k) for k in present])),
        "rmse": np.mean(errors**2) ** 0.5,
        "spearman": 0.0 if is_constant else np.corrcoef(ranks(labels), ranks(predicted))[0, 1],
        "ccr": np.mean(errors == 0),
        "ms": recalls.min(),
        "gms": recalls.prod() ** (1 / len(recalls)),
        "mae": errors.mean(),
        "amae": np.mean(errors_by_class),
        "mmae": max(errors_by_class),
        "one_off": np.mean(errors <= 1),
        "balanced_accuracy": recalls.mean(),
        "rps": sum(sk.mean_squared_error(labels <= k, probabilities[:, : k + 1].sum(axis=1)) for k in CLASSES),
        "log_loss": sk.log_loss(labels, probabilities, labels=CLASSES),
    }


def check_all_metrics(labels, predicted):
    graded = predictions_of(labels, predicted).under("mode")
    with warnings.catch_warnings(action="ignore"):
        expected = independent_scores(np.array(labels), np.array(predicted), graded.probabilities)
    assert graded.predicted.tolist() == list(predicted)
    assert (graded.confusion == np.histogram2d(labels, predicted, bins=range(6))[0]).all()
    for rank in CLASSES[1:]:
        sides = np.array(labels) >= rank, np.array(predicted) >= rank
        for name, side in (("sensitivity", True), ("specificity", False)):
            expected[f"{name}_from_{rank}"] = sk.recall_score(*sides, pos_label=side, zero_division=np.nan)
    with warnings.catch_warnings(action="error"):  # An undefined metric is NaN, with no library's warning.
        scores = all_scores(graded) | scores_at_each_cut(graded.confusion)
    assert {name: scores[name] for name in expected} == pytest.approx(expected, nan_ok=True, abs=1e-9)
    return graded


@settings(max_examples=50)
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=2, max_size=40))
def test_every_metric_agrees_with_an_independent_calculation(pairs):
    check_all_metrics(*map(list, zip(*pairs, strict=True)))


def test_an_absent_middle_class_keeps_its_place_on_the_scale():
    labels, predicted = [0, 0, 1, 4, 4, 1], [0, 1, 4, 4, 4, 1]
    renumbered = sk.cohen_kappa_score(labels, predicted, weights="quadratic")
    assert all_scores(check_all_metrics(labels, predicted))["qwk"] != pytest.approx(renumbered, abs=0.01)


def test_constant_predictions_score_zero_and_are_flagged():
    graded = check_all_metrics([0, 1, 2, 3, 4, 2], [2] * 6)
    assert is_collapsed(graded.confusion)
    assert [all_scores(graded)[name] for name in ("qwk", "spearman", "ms", "gms")] == [0, 0, 0, 0]


def test_one_true_class_leaves_agreement_undefined():
    scores = all_scores(check_all_metrics([1, 1, 1], [1, 1, 1]))
    assert np.isnan([scores["qwk"], scores["auc"], scores["spearman"]]).all()


def test_log_loss_is_clipped():
    certain = Predictions("distribution", np.array([[0, -200]], np.float32), np.array([1]), np.array(["a"]), 2)
    assert all_scores(certain.under("mode"))["log_loss"] == pytest.approx(-np.log(1e-7))


def test_outputs_that_are_not_finite_are_never_scored():
    broken = Predictions("distribution", np.full((1, 2), np.nan, np.float32), np.array([1]), np.array(["a"]), 2)
    with pytest.raises(ValueError, match="not finite"):
        broken.under("mode")


def test_saved_outputs_come_back_whole_unless_a_later_release_wrote_them(tmp_path, monkeypatch):
    original = predictions_of([0, 1, 4], [0, 2, 4])
    original.save(tmp_path / "outputs.npz")
    np.testing.assert_equal(vars(Predictions.load(tmp_path / "outputs.npz")), vars(original))
    monkeypatch.setattr("analysis.scoring.predictions.FORMAT_VERSION", 0)
    with pytest.raises(InputError, match="Upgrade ordsweep"):
        Predictions.load(tmp_path / "outputs.npz")


def test_class_averages_leave_absent_classes_out_and_keep_the_distances():
    scores = all_scores(check_all_metrics([0, 4], [4, 0]))
    assert (scores["amae"], scores["mmae"], scores["one_off"]) == (4, 4, 0)


def test_calibration_error_by_hand():
    outputs = np.log([[0.9, 0.1], [0.9, 0.1], [0.45, 0.55], [0.45, 0.55]])
    predictions = Predictions("distribution", outputs, np.array([0, 1, 1, 1]), np.array(list("abcd")), 2)
    assert all_scores(predictions.under("mode"))["ece"] == pytest.approx((0.9 - 0.5) / 2 + (1 - 0.55) / 2)


def test_what_a_score_cannot_give_is_not_applicable():
    scores = all_scores(
        Predictions("score", np.array([0.2, 1.1]), np.array([0, 1]), np.array(["a", "b"]), 2).under("rounded_mean")
    )
    assert {name for name, value in scores.items() if np.isnan(value)} == {"auc", "auc_codes", "rps", "log_loss", "ece"}


def test_cut_points_come_from_the_validation_part_alone():
    def part(scores, labels):
        return Predictions("score", np.array(scores), np.array(labels), np.array(labels).astype(str), 2)

    validation = part([2.0, 4.0], [0, 1])
    assert part([1.0, 2.9, 3.1], [0, 1, 1]).under("cut_points", validation).predicted.tolist() == [0, 0, 1]


def test_the_auc_of_exceedances_comes_from_their_probabilities():
    random = np.random.default_rng(0)
    labels = np.arange(80) % 4
    logits = (labels[:, None] - np.arange(3) + 2 * random.normal(size=(80, 3))).astype(np.float32)
    scores = all_scores(Predictions("exceedance", logits, labels, labels.astype(str), 4).under("nearest_code"))
    above = expit(logits.astype(float))
    probabilities = -np.diff(np.minimum.accumulate(above, axis=1), axis=1, prepend=1, append=0)
    nearness = softmax(-cdist(above, [[0, 0, 0], [1, 0, 0], [1, 1, 0], [1, 1, 1]]), axis=1)
    assert scores["auc"] == pytest.approx(sk.roc_auc_score(labels, probabilities, multi_class="ovr"))
    assert scores["auc_codes"] == pytest.approx(sk.roc_auc_score(labels, nearness, multi_class="ovr"))
    assert abs(scores["auc"] - scores["auc_codes"]) > 0.01


def test_kappa_has_no_value_on_one_grade_but_the_formula_that_chooses_epochs_keeps_its_own():
    graded = predictions_of([2, 2, 2, 2], [2, 2, 2, 1]).under("mode")
    assert np.isnan(all_scores(graded)["qwk"]) and METRICS["qwk"].compute(graded) == 0
