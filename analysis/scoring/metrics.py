"""The metrics, and the one table that names them.

Classes keep their place on the scale when one is absent, and averages over classes leave absent ones out.
A metric that is undefined, or not applicable to a method, is NaN.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from analysis.scoring.decisions import RULES, Outputs, fit_cuts, quadratic_costs
from analysis.scoring.predictions import Predictions

SMALLEST_PROBABILITY = 1e-7
CALIBRATION_BINS = 15
# What a sweep's table of runs holds beside the metrics.
RUN_COLUMNS = {"trial_id", "dataset", "architecture", "method", "split", "rule", "epochs", "seconds", "collapsed"}
RUN_COLUMNS |= {"diverged", "val_qwk", "best_epoch", "parameters", "model_bytes", "run_id", "loss"}


@dataclass(frozen=True)
class Metric:
    title: str
    compute: Callable[["Graded"], float]
    lower_is_better: bool = False
    needs_probabilities: bool = False  # it is then not applicable to a method that gives only a score
    ignores_rule: bool = False
    on_unit_scale: bool = False  # at most 1, so that a difference of 0.01 is small


class Graded:
    """Predictions under one decision rule: what a metric is computed from. A fitted rule needs `validation`."""

    def __init__(self, predictions: Predictions, rule: str, validation: Predictions | None = None) -> None:
        if not np.isfinite(predictions.outputs).all():
            raise ValueError("the network's outputs are not finite, so they cannot be scored")
        self.n_classes = predictions.n_classes
        self.labels = predictions.labels.astype(np.int64)
        self.has_probabilities = predictions.kind != "score"
        cuts = None
        if RULES[rule].is_fitted and validation is not None:
            cuts = fit_cuts(Outputs(validation.kind, validation.outputs, self.n_classes), validation.labels)
        self.outputs = Outputs(predictions.kind, predictions.outputs, self.n_classes, cuts)
        self.predicted = RULES[rule].decide(self.outputs)

    @cached_property
    def confusion(self) -> np.ndarray:
        """Q x Q counts; rows are true classes and columns predicted ones."""
        cells = self.labels * self.n_classes + self.predicted
        return np.bincount(cells, minlength=self.n_classes**2).reshape(self.n_classes, self.n_classes)

    @property
    def has_collapsed(self) -> bool:
        return is_collapsed(self.confusion)

    @property
    def probabilities(self) -> np.ndarray:
        return self.outputs.probabilities

    def score(self, metric: Metric) -> float:
        return np.nan if metric.needs_probabilities and not self.has_probabilities else float(metric.compute(self))

    def scores(self) -> dict[str, float]:
        return {name: self.score(metric) for name, metric in METRICS.items()}


def is_collapsed(confusion: np.ndarray) -> bool:
    """Whether every image was given the same class."""
    return bool(np.count_nonzero(confusion.sum(axis=0)) == 1)


def qwk(graded: Graded) -> float:
    cost, observed = quadratic_costs(graded.n_classes), graded.confusion
    by_chance = (cost * np.outer(observed.sum(axis=1), observed.sum(axis=0))).sum() / observed.sum()
    return 1 - (cost * observed).sum() / by_chance if by_chance else np.nan


def auc(graded: Graded) -> float:
    present = np.unique(graded.labels)
    if len(present) < 2:
        return np.nan
    areas = []
    for label in present:
        positive = graded.labels == label
        n_positive, n_negative = positive.sum(), (~positive).sum()
        rank_sum = _midranks(graded.outputs.ranking_scores[:, label])[positive].sum()
        areas.append((rank_sum - n_positive * (n_positive + 1) / 2) / (n_positive * n_negative))
    return float(np.mean(areas))


def rmse(graded: Graded) -> float:
    return np.sqrt(np.mean((graded.predicted - graded.labels) ** 2))


def spearman(graded: Graded) -> float:
    if np.ptp(graded.labels) == 0:
        return np.nan
    if graded.has_collapsed:
        return 0.0  # as in the first paper's results; such a run is flagged as collapsed
    return np.corrcoef(_midranks(graded.labels), _midranks(graded.predicted))[0, 1]


def ccr(graded: Graded) -> float:
    return np.mean(graded.predicted == graded.labels)


def ms(graded: Graded) -> float:
    return _sensitivities(graded).min()


def gms(graded: Graded) -> float:
    sensitivities = _sensitivities(graded)
    return np.exp(np.log(sensitivities).mean()) if sensitivities.all() else 0.0


def log_loss(graded: Graded) -> float:
    of_true_class = graded.probabilities[np.arange(len(graded.labels)), graded.labels]
    return -np.log(np.maximum(of_true_class, SMALLEST_PROBABILITY)).mean()


def rps(graded: Graded) -> float:
    reached = np.arange(graded.n_classes) >= graded.labels[:, None]
    return ((graded.probabilities.cumsum(axis=1) - reached) ** 2).sum(axis=1).mean()


def ece(graded: Graded) -> float:
    """How far the most probable class's probability is from how often that class is right, in equal bins."""
    confidence, right = graded.probabilities.max(axis=1), graded.probabilities.argmax(axis=1) == graded.labels
    bins = np.minimum((confidence * CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1)
    return np.abs(np.bincount(bins, confidence - right)).sum() / len(bins)


def scores_at_each_cut(confusion: np.ndarray) -> dict[str, float]:
    """Sensitivity and specificity of "rank k or higher", for k from 1. Their number depends on the dataset."""
    found = {}
    for rank in range(1, len(confusion)):
        for name, side in (("sensitivity", slice(rank, None)), ("specificity", slice(rank))):
            total = confusion[side].sum()
            found[f"{name}_from_{rank}"] = float(confusion[side, side].sum() / total) if total else np.nan
    return found


def _errors(graded: Graded) -> np.ndarray:
    return np.abs(graded.predicted - graded.labels)


def _errors_by_class(graded: Graded) -> np.ndarray:
    totals = np.bincount(graded.labels)
    return np.bincount(graded.labels, _errors(graded))[totals > 0] / totals[totals > 0]


_agreement = partial(Metric, on_unit_scale=True)
_error = partial(Metric, lower_is_better=True)
_of_probabilities = partial(Metric, needs_probabilities=True, ignores_rule=True)

METRICS = {
    "qwk": _agreement("quadratic weighted kappa", qwk),
    "auc": _of_probabilities("average one-against-rest AUC", auc, on_unit_scale=True),
    "rmse": _error("root mean squared error", rmse),
    "spearman": _agreement("Spearman's rank correlation", spearman),
    "ccr": _agreement("accuracy", ccr),
    "ms": _agreement("minimum sensitivity", ms),
    "gms": _agreement("geometric mean of the sensitivities", gms),
    "mae": _error("mean absolute error", lambda graded: _errors(graded).mean()),
    "amae": _error("mean of the classes' mean absolute errors", lambda graded: _errors_by_class(graded).mean()),
    "mmae": _error("largest of the classes' mean absolute errors", lambda graded: _errors_by_class(graded).max()),
    "one_off": _agreement("accuracy to within one class", lambda graded: (_errors(graded) <= 1).mean()),
    "balanced_accuracy": _agreement("mean of the sensitivities", lambda graded: _sensitivities(graded).mean()),
    "rps": _of_probabilities("ranked probability score", rps, lower_is_better=True),
    "log_loss": _of_probabilities("log loss", log_loss, lower_is_better=True),
    "ece": _of_probabilities("expected calibration error", ece, lower_is_better=True, on_unit_scale=True),
}


def _sensitivities(graded: Graded) -> np.ndarray:
    totals = graded.confusion.sum(axis=1)
    return graded.confusion.diagonal()[totals > 0] / totals[totals > 0]


def _midranks(values: np.ndarray) -> np.ndarray:
    """Ranks from 1, with ties given the mean of their ranks."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[inverse]
