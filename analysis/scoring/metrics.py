"""Define `Metric`, and the table METRICS of the built-in ones.

A built-in metric is written once, as a formula that gives its value on many varied samples of the patients at once (see
samples.py). Row 0 is the part as it is, so the same formula gives a run's score and its interval.

If a class has no images, the other classes keep their ranks, and averages over classes leave that class out. A metric
is NaN if it is undefined, or if it does not apply to a method. N is the number of images and Q that of the classes.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from analysis.scoring.calibration import SMALLEST_PROBABILITY
from analysis.scoring.decisions import quadratic_costs
from analysis.scoring.predictions import Predictions
from analysis.scoring.samples import AsItIs, LeavingOneOut, Samples

CALIBRATION_BINS = 15
# These names are already used for other things in a sweep's results, so a plugin's metric cannot take one of them.
RUN_COLUMNS = {
    *("trial_id", "dataset", "architecture", "method", "split", "rule", "epochs", "seconds", "collapsed", "diverged"),
    *("val_qwk", "best_epoch", "parameters", "model_bytes", "run_id", "loss"),
}


@dataclass(frozen=True)
class Metric:
    """A measure of a network's predictions. `compute` takes its `Predictions` and returns one number."""

    title: str
    compute: Callable[[Predictions], float]
    lower_is_better: bool = False
    needs_probabilities: bool = False  # If so, it does not apply to a method that gives only a score.
    ignores_rule: bool = False  # whether its value is the same under every decision rule
    on_unit_scale: bool = False  # whether it is at most 1, so that a difference of 0.01 counts as small

    def applies_to(self, predictions: Predictions) -> bool:
        return predictions.has_probabilities or not self.needs_probabilities

    def score(self, predictions: Predictions) -> float:
        """Return the metric's value, or NaN if it has none."""
        return float(self.compute(predictions)) if self.applies_to(predictions) else np.nan


@dataclass(frozen=True, kw_only=True)
class BuiltInMetric(Metric):
    formula: Callable[[Predictions, Any], np.ndarray]
    short_title: str  # for a table's heading
    lowest: float = 0
    needs_two_grades: bool = False  # On images of one grade, kappa's formula gives 0 however many of them are right.
    # A corner is a minimum, a maximum, a root at zero or an absolute value. Leaving out one patient is too small a
    # change to show what lies beyond it, so such a metric's interval needs a bootstrap.
    has_corners: bool = False

    def applies_to(self, predictions: Predictions) -> bool:
        return super().applies_to(predictions) and not (self.needs_two_grades and predictions.has_one_grade)

    def on_samples(self, predictions: Predictions, samples: Samples) -> np.ndarray:
        with np.errstate(invalid="ignore", divide="ignore"):
            values = self.formula(predictions, samples)
        return values if self.applies_to(predictions) else np.full(len(values), np.nan)

    def clip(self, interval: tuple[float, float]) -> tuple[float, float]:
        """Limit an interval to the values that the metric can take."""
        low, high = np.clip(interval, self.lowest, 1 if self.on_unit_scale else np.inf)
        return float(low), float(high)


def _built_in(title: str, formula: Callable[[Predictions, Any], np.ndarray], **facts: Any) -> BuiltInMetric:
    @np.errstate(invalid="ignore", divide="ignore")
    def compute(predictions: Predictions) -> float:
        return formula(predictions, AsItIs())[0]

    facts.setdefault("short_title", title)
    return BuiltInMetric(title, compute, formula=formula, **facts)


def _mean_by_class(values: np.ndarray, p: Predictions, samples: Samples) -> np.ndarray:
    """Return the mean within each true class, with shape (samples, Q). It is NaN for a class without images."""
    return samples.sums(values, p.labels, p.n_classes) / samples.sums(None, p.labels, p.n_classes)


def _over_classes(by_class: np.ndarray) -> np.ndarray:
    """Average over the classes that have a value."""
    return np.nansum(by_class, axis=1) / (~np.isnan(by_class)).sum(axis=1)


def _class_counts(p: Predictions, samples: Samples) -> tuple[np.ndarray, np.ndarray]:
    """Count the images in each true class, and in each predicted class. Both have shape (samples, Q)."""
    return samples.sums(None, p.labels, p.n_classes), samples.sums(None, p.predicted, p.n_classes)


def _sensitivities(p: Predictions, samples: Samples) -> np.ndarray:
    return _mean_by_class(p.absolute_errors == 0, p, samples)


def _errors_by_class(p: Predictions, samples: Samples) -> np.ndarray:
    return _mean_by_class(p.absolute_errors, p, samples)


def _qwk(p: Predictions, samples: Samples) -> np.ndarray:
    true, predicted = _class_counts(p, samples)
    by_chance = (true @ quadratic_costs(p.n_classes) * predicted).sum(axis=1) / true.sum(axis=1) ** 2
    return 1 - samples.mean(p.absolute_errors**2) / by_chance


def _spearman(p: Predictions, samples: LeavingOneOut) -> np.ndarray:
    true, predicted = _class_counts(p, samples)
    # All the images of a class are tied, so they share their mean position. It is measured from the sample's middle.
    true_position, predicted_position = (
        counts.cumsum(axis=1) - counts / 2 - counts.sum(axis=1, keepdims=True) / 2 for counts in (true, predicted)
    )
    products = (true_position @ p.confusion * predicted_position).sum(axis=1) - samples.left_out(
        lambda: true_position[samples.row_of, p.labels] * predicted_position[samples.row_of, p.predicted]
    )
    true_spread = (true * true_position**2).sum(axis=1)
    predicted_spread = (predicted * predicted_position**2).sum(axis=1)
    # A run that collapsed has 0, as in the results of Barbero-Gómez et al. (2022).
    has_collapsed = (predicted_spread == 0) & (true_spread > 0)
    return np.where(has_collapsed, 0, products / np.sqrt(true_spread * predicted_spread))


def _auc(p: Predictions, samples: LeavingOneOut, scores: np.ndarray) -> np.ndarray:
    """Return the classes' mean AUC. One class's AUC is the share of (positive, negative) pairs in the right order."""
    counts = samples.sums(None, p.labels, p.n_classes)
    right_pairs = np.zeros(counts.shape)
    for rank in np.flatnonzero(counts[0]):
        is_positive, position = p.labels == rank, np.unique(scores[:, rank], return_inverse=True)[1]
        wins = _count_below(position[is_positive], position[~is_positive])
        lost = samples.left_out(partial(_right_pairs_by_image, wins, position, is_positive, samples))
        right_pairs[:, rank] = wins.sum() - lost
    return _over_classes(right_pairs / (counts * (counts.sum(axis=1, keepdims=True) - counts)))


def _right_pairs_by_image(
    wins: np.ndarray, position: np.ndarray, is_positive: np.ndarray, samples: LeavingOneOut
) -> np.ndarray:
    """Count the rightly ordered pairs that go with each image. One within a patient counts for only one of its two."""
    pairs = np.zeros(len(position))
    pairs[is_positive] = wins
    pairs[~is_positive] = _count_below(-position[~is_positive], -position[is_positive])
    # Ordered by patient first, the negatives below a positive are those of earlier patients and those it beats.
    patient_start = samples.row_of * (len(position) + 1)
    within_patient = patient_start + position + 1
    pairs[is_positive] -= _count_below(within_patient[is_positive], within_patient[~is_positive])
    pairs[is_positive] += _count_below(patient_start[is_positive], within_patient[~is_positive])
    return pairs


def _count_below(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Count, for each value, the others that are smaller. One that is equal counts as a half."""
    others = np.sort(others)
    return (np.searchsorted(others, values, "left") + np.searchsorted(others, values, "right")) / 2


def log_losses(p: Predictions) -> np.ndarray:
    """Return each image's negative logarithm of the probability that was given to its true class."""
    return -np.log(np.maximum(p.probabilities[np.arange(len(p.labels)), p.labels], SMALLEST_PROBABILITY))


def ranked_probability_scores(p: Predictions) -> np.ndarray:
    """Return each image's ranked probability score, which is the squared error of the cumulative probabilities."""
    reached = np.arange(p.n_classes) >= p.labels[:, None]
    return ((p.probabilities.cumsum(axis=1) - reached) ** 2).sum(axis=1)


def _ece(p: Predictions, samples: Samples) -> np.ndarray:
    """Return the expected calibration error.

    Images are put into bins of equal width by the probability of their most probable class. In each bin, the mean of
    that probability is compared with how often that class is right. The gaps are averaged, weighted by the bins' sizes.
    """
    confidence, is_right = p.probabilities.max(axis=1), p.probabilities.argmax(axis=1) == p.labels
    bins = np.minimum((confidence * CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1)
    gaps, counts = (samples.sums(values, bins, CALIBRATION_BINS) for values in (confidence - is_right, None))
    return np.abs(gaps).sum(axis=1) / counts.sum(axis=1)


def _score_at_cut(measure: str, rank: int, p: Predictions, samples: Samples) -> np.ndarray:
    is_positive = (p.labels >= rank).astype(np.int64)
    is_right = (p.predicted >= rank) == is_positive
    by_side = samples.sums(is_right, is_positive, 2) / samples.sums(None, is_positive, 2)
    return by_side[:, int(measure == "sensitivity")]


_agreement = partial(_built_in, on_unit_scale=True)
_correlation = partial(_agreement, lowest=-1, needs_two_grades=True)
_error = partial(_built_in, lower_is_better=True)
_probability_error = partial(_error, needs_probabilities=True, ignores_rule=True)
_area = partial(_agreement, needs_probabilities=True, ignores_rule=True, needs_two_grades=True)

METRICS = {
    "qwk": _correlation("quadratic weighted kappa", _qwk, short_title="kappa"),
    "auc": _area(
        "average one-against-rest AUC", lambda p, samples: _auc(p, samples, p.probabilities), short_title="AUC"
    ),
    "rmse": _error("root mean squared error", lambda p, samples: np.sqrt(samples.mean(p.absolute_errors**2))),
    "spearman": _correlation("Spearman's rank correlation", _spearman, short_title="rank correlation"),
    "ccr": _agreement("accuracy", lambda p, samples: samples.mean(p.absolute_errors == 0)),
    "ms": _agreement(
        "minimum sensitivity", lambda p, samples: np.fmin.reduce(_sensitivities(p, samples), axis=1), has_corners=True
    ),
    "gms": _agreement(
        "geometric mean of the sensitivities",
        lambda p, samples: np.exp(_over_classes(np.log(_sensitivities(p, samples)))),
        short_title="geometric mean sensitivity",
        has_corners=True,
    ),
    "mae": _error("mean absolute error", lambda p, samples: samples.mean(p.absolute_errors)),
    "amae": _error(
        "mean of the classes' mean absolute errors",
        lambda p, samples: _over_classes(_errors_by_class(p, samples)),
        short_title="mean class error",
    ),
    "mmae": _error(
        "largest of the classes' mean absolute errors",
        lambda p, samples: np.fmax.reduce(_errors_by_class(p, samples), axis=1),
        short_title="largest class error",
        has_corners=True,
    ),
    "one_off": _agreement(
        "accuracy to within one class",
        lambda p, samples: samples.mean(p.absolute_errors <= 1),
        short_title="within one class",
    ),
    "balanced_accuracy": _agreement(
        "mean of the sensitivities",
        lambda p, samples: _over_classes(_sensitivities(p, samples)),
        short_title="balanced accuracy",
    ),
    "rps": _probability_error(
        "ranked probability score", lambda p, samples: samples.mean(ranked_probability_scores(p))
    ),
    "log_loss": _probability_error("log loss", lambda p, samples: samples.mean(log_losses(p))),
    "ece": _probability_error(
        "expected calibration error", _ece, short_title="calibration error", on_unit_scale=True, has_corners=True
    ),
    # This is the AUC of Barbero-Gómez et al. (2022).
    "auc_codes": _area(
        "average AUC by distances to the classes' codes",
        lambda p, samples: _auc(p, samples, p.interpreted.ranking_scores),
        short_title="AUC by codes",
    ),
}
# For most methods `auc_codes` only repeats `auc`, so it is reported only if it is asked for.
DEFAULT_METRICS = [name for name in METRICS if name != "auc_codes"]


def all_scores(predictions: Predictions) -> dict[str, float]:
    return {name: metric.score(predictions) for name, metric in METRICS.items()}


def cut_metrics(n_classes: int) -> list[str]:
    """Name the sensitivity and specificity of the question "is the rank k or higher?", for k from 1 to Q - 1.

    They are not in METRICS, because their number depends on the dataset.
    """
    return [f"{measure}_from_{rank}" for rank in range(1, n_classes) for measure in ("sensitivity", "specificity")]


@np.errstate(invalid="ignore", divide="ignore")
def score_confusion(names: list[str], confusion: np.ndarray) -> dict[str, float]:
    """Return metrics that need no probabilities from a (Q, Q) confusion matrix. Each cell acts as one heavy image."""
    labels, predicted = np.nonzero(confusion)
    cells, counts = Predictions.given(labels, predicted, len(confusion)), AsItIs(confusion[labels, predicted])
    return {name: float(metric.formula(cells, counts)[0]) for name in names if (metric := find_metric(name))}


def scores_at_each_cut(confusion: np.ndarray) -> dict[str, float]:
    return score_confusion(cut_metrics(len(confusion)), confusion)


def parse_cut_metric(name: str) -> tuple[str, int] | None:
    """Return the measure and the rank in a name from `cut_metrics`, or None if it is another metric."""
    found = re.fullmatch(r"(sensitivity|specificity)_from_(\d+)", name)
    return (found[1], int(found[2])) if found else None


@cache
def find_metric(name: str) -> BuiltInMetric | None:
    """Return one of METRICS or a score at a cut, or None if the name is a plugin's or that of a file's column."""
    if cut := parse_cut_metric(name):
        return _agreement("{} from rank {}".format(*cut), partial(_score_at_cut, *cut))
    return METRICS.get(name)
