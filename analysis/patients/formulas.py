"""Compute each built-in metric on many varied samples of one test part at once.

Every function returns one value for each row of its `samples` (see samples.py). The functions agree with those in
`analysis.scoring.metrics`, which would take hours if they were called once for each of thousands of patients.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from analysis.patients.samples import LeavingOneOut, VariedSamples
from analysis.scoring import metrics
from analysis.scoring.decisions import quadratic_costs
from analysis.scoring.metrics import Graded, absolute_errors


def _mean(values: np.ndarray, samples: VariedSamples) -> np.ndarray:
    one_bin = np.zeros(len(values), dtype=np.int64)
    return (samples.sums(values, one_bin, 1) / samples.sums(None, one_bin, 1))[:, 0]


def _mean_by_class(values: np.ndarray, graded: Graded, samples: VariedSamples) -> np.ndarray:
    """Return the mean within each true class, with shape (samples, classes). It is NaN for a class without images."""
    return samples.sums(values, graded.labels, graded.n_classes) / samples.sums(None, graded.labels, graded.n_classes)


def _over_classes(by_class: np.ndarray) -> np.ndarray:
    """Average over the classes that have a value."""
    return np.nansum(by_class, axis=1) / (~np.isnan(by_class)).sum(axis=1)


def _class_counts(graded: Graded, samples: VariedSamples) -> tuple[np.ndarray, np.ndarray]:
    """Count the images in each true class, and in each predicted class. Both have shape (samples, classes)."""
    return samples.sums(None, graded.labels, graded.n_classes), samples.sums(None, graded.predicted, graded.n_classes)


def _sensitivities(graded: Graded, samples: VariedSamples) -> np.ndarray:
    return _mean_by_class(absolute_errors(graded) == 0, graded, samples)


def _qwk(graded: Graded, samples: VariedSamples) -> np.ndarray:
    true, predicted = _class_counts(graded, samples)
    if graded.has_one_grade:
        return np.full(len(true), np.nan)
    by_chance = (true @ quadratic_costs(graded.n_classes) * predicted).sum(axis=1) / true.sum(axis=1) ** 2
    return 1 - _mean(absolute_errors(graded) ** 2, samples) / by_chance


def _spearman(graded: Graded, samples: LeavingOneOut) -> np.ndarray:
    true, predicted = _class_counts(graded, samples)
    # All the images of a class are tied, so they share their mean position. It is measured from the sample's middle.
    true_position, predicted_position = (
        counts.cumsum(axis=1) - counts / 2 - counts.sum(axis=1, keepdims=True) / 2 for counts in (true, predicted)
    )
    products = (true_position @ graded.confusion * predicted_position).sum(axis=1) - samples.left_out(
        true_position[samples.row_of, graded.labels] * predicted_position[samples.row_of, graded.predicted]
    )
    true_spread = (true * true_position**2).sum(axis=1)
    predicted_spread = (predicted * predicted_position**2).sum(axis=1)
    has_collapsed = (predicted_spread == 0) & (true_spread > 0)
    return np.where(has_collapsed, 0, products / np.sqrt(true_spread * predicted_spread))


def _auc(graded: Graded, samples: LeavingOneOut, scores: np.ndarray) -> np.ndarray:
    """Return the classes' mean AUC. One class's AUC is the share of (positive, negative) pairs in the right order.

    Leaving a patient out removes every pair that has one of their images. A pair within the patient has two of them, so
    it is removed twice and must be added once again.
    """
    counts = samples.sums(None, graded.labels, graded.n_classes)
    right_pairs = np.zeros(counts.shape)
    for rank in np.flatnonzero(counts[0]):
        is_positive = graded.labels == rank
        position = np.unique(scores[:, rank], return_inverse=True)[1]
        wins = _count_below(position[is_positive], position[~is_positive])
        pairs_of_image = np.zeros(len(position))
        pairs_of_image[is_positive] = wins
        pairs_of_image[~is_positive] = _count_below(-position[~is_positive], -position[is_positive])
        # Ordered by patient first, the negatives below a positive are those of earlier patients and those it beats.
        patient_start = samples.row_of * (len(position) + 1)
        within_patient = patient_start + position + 1
        pairs_of_image[is_positive] -= _count_below(within_patient[is_positive], within_patient[~is_positive])
        pairs_of_image[is_positive] += _count_below(patient_start[is_positive], within_patient[~is_positive])
        right_pairs[:, rank] = wins.sum() - samples.left_out(pairs_of_image)
    return _over_classes(right_pairs / (counts * (counts.sum(axis=1, keepdims=True) - counts)))


def _count_below(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Count, for each value, the others that are smaller. One that is equal counts as a half."""
    others = np.sort(others)
    return (np.searchsorted(others, values, "left") + np.searchsorted(others, values, "right")) / 2


def _ece(graded: Graded, samples: VariedSamples) -> np.ndarray:
    bins, overconfidence = metrics.calibration_bins(graded)
    gaps, counts = (samples.sums(values, bins, metrics.CALIBRATION_BINS) for values in (overconfidence, None))
    return np.abs(gaps).sum(axis=1) / counts.sum(axis=1)


def _score_at_cut(graded: Graded, samples: VariedSamples, rank: int, is_sensitivity: bool) -> np.ndarray:
    is_positive = (graded.labels >= rank).astype(np.int64)
    is_right = (graded.predicted >= rank) == is_positive
    return (samples.sums(is_right, is_positive, 2) / samples.sums(None, is_positive, 2))[:, int(is_sensitivity)]


Formula = Callable[..., np.ndarray]
JACKKNIFE_FORMULAS: dict[str, Formula] = {
    "qwk": _qwk,
    "auc": lambda graded, samples: _auc(graded, samples, graded.probabilities),
    "auc_codes": lambda graded, samples: _auc(graded, samples, graded.outputs.ranking_scores),
    "spearman": _spearman,
    "rmse": lambda graded, samples: np.sqrt(_mean(absolute_errors(graded) ** 2, samples)),
    "mae": lambda graded, samples: _mean(absolute_errors(graded), samples),
    "ccr": lambda graded, samples: _mean(absolute_errors(graded) == 0, samples),
    "one_off": lambda graded, samples: _mean(absolute_errors(graded) <= 1, samples),
    "amae": lambda graded, samples: _over_classes(_mean_by_class(absolute_errors(graded), graded, samples)),
    "balanced_accuracy": lambda graded, samples: _over_classes(_sensitivities(graded, samples)),
    "rps": lambda graded, samples: _mean(metrics.ranked_probability_scores(graded), samples),
    "log_loss": lambda graded, samples: _mean(metrics.log_losses(graded), samples),
}
# These metrics have corners: a minimum, a maximum, a root at zero or an absolute value. Leaving out one patient is too
# small a change to show what lies beyond a corner, so the jackknife would misjudge their variance.
BOOTSTRAP_FORMULAS: dict[str, Formula] = {
    "ms": lambda graded, samples: np.fmin.reduce(_sensitivities(graded, samples), axis=1),
    "gms": lambda graded, samples: np.exp(_over_classes(np.log(_sensitivities(graded, samples)))),
    "mmae": lambda graded, samples: np.fmax.reduce(_mean_by_class(absolute_errors(graded), graded, samples), axis=1),
    "ece": _ece,
}


def formula_of(metric: str) -> Formula | None:
    """Return the metric's function, or None if the metric is not built in."""
    if cut := metrics.parse_cut_metric(metric):
        measure, rank = cut
        return partial(_score_at_cut, rank=rank, is_sensitivity=measure == "sensitivity")
    return JACKKNIFE_FORMULAS.get(metric) or BOOTSTRAP_FORMULAS.get(metric)
