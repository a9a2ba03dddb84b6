"""The metrics, and the one table that names them.

Classes keep their place on the scale when one is absent, and averages over classes leave absent ones out.
A metric that is undefined, or not applicable to a method, is NaN.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from scipy import stats
from sklearn import metrics

from analysis.scoring.decisions import RULES, Outputs, fit_cuts
from analysis.scoring.predictions import Predictions

# scikit-learn suspects a regression when there are many classes for few images. On a scale of ages that is normal.
warnings.filterwarnings("ignore", "The number of unique classes is greater than 50%", module="sklearn")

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
        return metrics.confusion_matrix(self.labels, self.predicted, labels=np.arange(self.n_classes))

    @cached_property
    def sensitivities(self) -> np.ndarray:
        """For each class that has images, the share of them that were given that class."""
        return metrics.recall_score(self.labels, self.predicted, labels=np.unique(self.labels), average=None)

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
    if len(np.union1d(graded.labels, graded.predicted)) == 1:
        return np.nan
    # Without `labels`, scikit-learn would close the gap that an absent class leaves on the scale.
    ranks = np.arange(graded.n_classes)
    return metrics.cohen_kappa_score(graded.labels, graded.predicted, labels=ranks, weights="quadratic")


def auc(graded: Graded) -> float:
    if len(present := np.unique(graded.labels)) < 2:
        return np.nan
    return metrics.roc_auc_score(graded.labels[:, None] == present, graded.outputs.ranking_scores[:, present])


def spearman(graded: Graded) -> float:
    if np.ptp(graded.labels) == 0:
        return np.nan
    if graded.has_collapsed:
        return 0.0  # The results of Barbero-Gómez et al. (2022) have 0 here too. The run is flagged as collapsed.
    return stats.spearmanr(graded.labels, graded.predicted).statistic


def rmse(graded: Graded) -> float:
    return metrics.root_mean_squared_error(graded.labels, graded.predicted)


def ccr(graded: Graded) -> float:
    return metrics.accuracy_score(graded.labels, graded.predicted)


def ms(graded: Graded) -> float:
    return graded.sensitivities.min()


def gms(graded: Graded) -> float:
    return stats.gmean(graded.sensitivities)


def log_loss(graded: Graded) -> float:
    # scikit-learn's version cannot clip at SMALLEST_PROBABILITY, as the values stored with earlier runs were.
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
    "mae": _error("mean absolute error", lambda graded: metrics.mean_absolute_error(graded.labels, graded.predicted)),
    "amae": _error("mean of the classes' mean absolute errors", lambda graded: _errors_by_class(graded).mean()),
    "mmae": _error("largest of the classes' mean absolute errors", lambda graded: _errors_by_class(graded).max()),
    "one_off": _agreement("accuracy to within one class", lambda graded: (_errors(graded) <= 1).mean()),
    "balanced_accuracy": _agreement("mean of the sensitivities", lambda graded: graded.sensitivities.mean()),
    "rps": _of_probabilities("ranked probability score", rps, lower_is_better=True),
    "log_loss": _of_probabilities("log loss", log_loss, lower_is_better=True),
    "ece": _of_probabilities("expected calibration error", ece, lower_is_better=True, on_unit_scale=True),
}
