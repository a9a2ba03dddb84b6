"""The metrics, and the one table that names them.

Classes keep their place on the scale when one is absent, and averages over classes leave absent ones out.
A metric that is undefined is NaN.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from analysis import decisions
from analysis.predictions import Predictions

SMALLEST_PROBABILITY = 1e-7


class Graded:
    """Predictions under one decision rule: what a metric is computed from."""

    def __init__(self, predictions: Predictions, rule: str) -> None:
        if not np.isfinite(predictions.outputs).all():
            raise ValueError("the network's outputs are not finite, so they cannot be scored")
        self._predictions = predictions
        self.n_classes = predictions.n_classes
        self.labels = predictions.labels.astype(np.int64)
        self.predicted = decisions.RULES[rule](predictions.kind, predictions.outputs)

    @cached_property
    def confusion(self) -> np.ndarray:
        """Q x Q counts; rows are true classes and columns predicted ones."""
        cells = self.labels * self.n_classes + self.predicted
        return np.bincount(cells, minlength=self.n_classes**2).reshape(self.n_classes, self.n_classes)

    @cached_property
    def probabilities(self) -> np.ndarray:
        return decisions.probabilities(self._predictions.kind, self._predictions.outputs)

    @cached_property
    def ranking_scores(self) -> np.ndarray:
        return decisions.ranking_scores(self._predictions.kind, self._predictions.outputs)

    def scores(self) -> dict[str, float]:
        return {name: float(metric.compute(self)) for name, metric in METRICS.items()}


def is_collapsed(confusion: np.ndarray) -> bool:
    """Whether every image was given the same class."""
    return bool(np.count_nonzero(confusion.sum(axis=0)) == 1)


def qwk(graded: Graded) -> float:
    ranks = np.arange(graded.n_classes)
    cost = np.subtract.outer(ranks, ranks) ** 2
    observed = graded.confusion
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
        rank_sum = _midranks(graded.ranking_scores[:, label])[positive].sum()
        areas.append((rank_sum - n_positive * (n_positive + 1) / 2) / (n_positive * n_negative))
    return float(np.mean(areas))


def rmse(graded: Graded) -> float:
    return np.sqrt(np.mean((graded.predicted - graded.labels) ** 2))


def spearman(graded: Graded) -> float:
    if np.ptp(graded.labels) == 0:
        return np.nan
    if is_collapsed(graded.confusion):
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


@dataclass(frozen=True)
class Metric:
    title: str
    compute: Callable[[Graded], float]
    lower_is_better: bool = False
    on_unit_scale: bool = True  # at most 1, so that a difference of 0.01 is small


METRICS = {
    "qwk": Metric("quadratic weighted kappa", qwk),
    "auc": Metric("average one-against-rest AUC", auc),
    "rmse": Metric("root mean squared error", rmse, lower_is_better=True, on_unit_scale=False),
    "spearman": Metric("Spearman's rank correlation", spearman),
    "ccr": Metric("accuracy", ccr),
    "ms": Metric("minimum sensitivity", ms),
    "gms": Metric("geometric mean of the sensitivities", gms),
    "log_loss": Metric("log loss", log_loss, lower_is_better=True, on_unit_scale=False),
}


def _sensitivities(graded: Graded) -> np.ndarray:
    totals = graded.confusion.sum(axis=1)
    return graded.confusion.diagonal()[totals > 0] / totals[totals > 0]


def _midranks(values: np.ndarray) -> np.ndarray:
    """Ranks from 1, with ties given the mean of their ranks."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[inverse]
