"""Define the built-in metrics, and the table METRICS that lists them by name.

If a class has no images, the other classes keep their ranks, and averages over classes leave that class out. A metric
is NaN if it is undefined, or if it does not apply to a method. In the shapes of arrays, N is the number of images and Q
is the number of classes.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np
import scipy  # It imports `scipy.stats` when that is first used, which spares each worker a second.

from analysis.scoring.calibration import SMALLEST_PROBABILITY
from analysis.scoring.decisions import RULES, Outputs, fit_cuts, quadratic_costs
from analysis.scoring.predictions import Predictions

CALIBRATION_BINS = 15
# These names are already used for other things in a sweep's results, so a plugin's metric cannot take one of them.
RUN_COLUMNS = {
    "trial_id",
    "dataset",
    "architecture",
    "method",
    "split",
    "rule",
    "epochs",
    "seconds",
    "collapsed",
    "diverged",
    "val_qwk",
    "best_epoch",
    "parameters",
    "model_bytes",
    "run_id",
    "loss",
}


@dataclass(frozen=True)
class Metric:
    """A measure of a network's predictions. `compute` takes a `Graded` and returns one number."""

    title: str
    compute: Callable[["Graded"], float]
    lower_is_better: bool = False
    needs_probabilities: bool = False  # If so, it does not apply to a method that gives only a score.
    ignores_rule: bool = False  # whether its value is the same under every decision rule
    on_unit_scale: bool = False  # whether it is at most 1, so that a difference of 0.01 counts as small


class GivenProbabilities(Outputs):
    """Outputs whose values are the probabilities themselves. Going through their logarithms could break their ties."""

    @cached_property
    def probabilities(self) -> np.ndarray:
        return self.values.astype(np.float64, copy=False)


class Graded:
    """A network's predictions under one decision rule. Every metric is computed from this.

    `labels` holds the true ranks and `predicted` the predicted ranks, both with shape (N,). A rule that has to be
    fitted, such as `cut_points`, is fitted on `validation`.
    """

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

    @classmethod
    def from_answers(
        cls, labels: np.ndarray, predicted: np.ndarray, n_classes: int, probabilities: np.ndarray | None = None
    ) -> Self:
        """Take ranks that have already been predicted, with probabilities of shape (N, Q) if there are any."""
        graded = cls.__new__(cls)
        graded.n_classes, graded.has_probabilities = n_classes, probabilities is not None
        graded.labels, graded.predicted = labels.astype(np.int64), predicted.astype(np.int64)
        graded.outputs = (
            Outputs("score", predicted, n_classes)
            if probabilities is None
            else GivenProbabilities("distribution", probabilities, n_classes)
        )
        return graded

    @classmethod
    def joined(cls, parts: Sequence["Graded"], rows: np.ndarray | slice = slice(None)) -> Self:
        """Put the answers of several runs of one method end to end, and keep these rows."""
        columns = zip(*((part.labels, part.predicted, part.outputs.values) for part in parts), strict=True)
        labels, predicted, values = ((np.concatenate(each) if len(parts) > 1 else each[0])[rows] for each in columns)
        graded = cls.from_answers(labels, predicted, parts[0].n_classes)
        graded.outputs, graded.has_probabilities = replace(parts[0].outputs, values=values), parts[0].has_probabilities
        return graded

    def take(self, rows: np.ndarray) -> Self:
        return self.joined([self], rows)

    @cached_property
    def confusion(self) -> np.ndarray:
        """Return the counts of images, with shape (Q, Q). Rows are true classes and columns are predicted classes."""
        # scikit-learn's checks of its input cost a millisecond a call, which a sweep of short trials notices.
        cells = self.labels * self.n_classes + self.predicted
        return np.bincount(cells, minlength=self.n_classes**2).reshape(self.n_classes, self.n_classes)

    @cached_property
    def sensitivities(self) -> np.ndarray:
        """Return, for each class that has images, the share of them that were predicted correctly."""
        return self.confusion.diagonal()[present := np.unique(self.labels)] / self.confusion.sum(axis=1)[present]

    @property
    def has_one_grade(self) -> bool:
        return bool(np.ptp(self.labels) == 0)

    @property
    def has_collapsed(self) -> bool:
        return is_collapsed(self.confusion)

    @property
    def probabilities(self) -> np.ndarray:
        """Return the probability of each class, with shape (N, Q)."""
        return self.outputs.probabilities

    def score(self, metric: Metric) -> float:
        """Return the metric's value, or NaN if it has none."""
        lacks_probabilities = metric.needs_probabilities and not self.has_probabilities
        # On images of one grade, kappa's formula gives 0 however many of them are right.
        is_meaningless = metric.compute is qwk and self.has_one_grade
        return np.nan if lacks_probabilities or is_meaningless else float(metric.compute(self))

    def scores(self) -> dict[str, float]:
        return {name: self.score(metric) for name, metric in METRICS.items()}


def is_collapsed(confusion: np.ndarray) -> bool:
    """Return whether a (Q, Q) confusion matrix shows that the same class was predicted for every image."""
    return bool(np.count_nonzero(confusion.sum(axis=0)) == 1)


def qwk(graded: Graded) -> float:
    return kappa_of(graded.confusion)


def kappa_of(observed: np.ndarray) -> float:
    """Return the quadratic weighted kappa of a (Q, Q) confusion matrix, or NaN if it holds one class only."""
    # This is scikit-learn's arithmetic. Its checks of the input would take a fifth of an epoch on stored features.
    costs = quadratic_costs(len(observed))
    by_chance = np.sum(costs * (np.outer(observed.sum(axis=0), observed.sum(axis=1)) / observed.sum()))
    return 1 - np.sum(costs * observed) / by_chance if by_chance else np.nan


def auc(graded: Graded) -> float:
    return _mean_auc(graded, graded.probabilities)


def auc_codes(graded: Graded) -> float:
    """Return the AUC of Barbero-Gómez et al. (2022), which ranks exceedances by their distances to the codes."""
    return _mean_auc(graded, graded.outputs.ranking_scores)


def _mean_auc(graded: Graded, scores: np.ndarray) -> float:
    """Return the area under the ROC curve of each class against the rest, averaged over the classes with images."""
    if len(present := np.unique(graded.labels)) < 2:
        return np.nan
    # This is Mann and Whitney's form. scikit-learn's gives the same number, but takes a tenth of a short trial's time.
    is_positive = graded.labels[:, None] == present
    positions, n_positive = scipy.stats.rankdata(scores[:, present], axis=0), is_positive.sum(axis=0)
    wins = (positions * is_positive).sum(axis=0) - n_positive * (n_positive + 1) / 2
    return np.mean(wins / (n_positive * (len(positions) - n_positive)))


def spearman(graded: Graded) -> float:
    if graded.has_one_grade:
        return np.nan
    if graded.has_collapsed:
        return 0.0  # The results of Barbero-Gómez et al. (2022) have 0 here too. The run is flagged as collapsed.
    return scipy.stats.spearmanr(graded.labels, graded.predicted).statistic


def rmse(graded: Graded) -> float:
    return np.sqrt(np.mean(np.square(absolute_errors(graded), dtype=float)))


def ccr(graded: Graded) -> float:
    """Return the correct classification rate, which is accuracy."""
    return np.mean(graded.labels == graded.predicted)


def ms(graded: Graded) -> float:
    """Return the minimum sensitivity, which is that of the class that is recognised least often."""
    return graded.sensitivities.min()


def gms(graded: Graded) -> float:
    """Return the geometric mean of the classes' sensitivities."""
    return scipy.stats.gmean(graded.sensitivities)


def log_losses(graded: Graded) -> np.ndarray:
    """Return each image's negative logarithm of the probability that was given to its true class."""
    # The values stored with earlier runs were clipped at SMALLEST_PROBABILITY, which scikit-learn's version cannot do.
    of_true_class = graded.probabilities[np.arange(len(graded.labels)), graded.labels]
    return -np.log(np.maximum(of_true_class, SMALLEST_PROBABILITY))


def log_loss(graded: Graded) -> float:
    return log_losses(graded).mean()


def ranked_probability_scores(graded: Graded) -> np.ndarray:
    """Return each image's ranked probability score, which is the squared error of the cumulative probabilities."""
    reached = np.arange(graded.n_classes) >= graded.labels[:, None]
    return ((graded.probabilities.cumsum(axis=1) - reached) ** 2).sum(axis=1)


def rps(graded: Graded) -> float:
    return ranked_probability_scores(graded).mean()


def ece(graded: Graded) -> float:
    """Return the expected calibration error.

    Images are put into bins of equal width by the probability of their most probable class. In each bin, the mean of
    that probability is compared with how often that class is right. The gaps are averaged, weighted by the bins' sizes.
    """
    bins, overconfidence = calibration_bins(graded)
    return np.abs(np.bincount(bins, overconfidence)).sum() / len(bins)


def calibration_bins(graded: Graded) -> tuple[np.ndarray, np.ndarray]:
    """Return each image's bin, and the probability of its most probable class less 1 if that class is right."""
    confidence, right = graded.probabilities.max(axis=1), graded.probabilities.argmax(axis=1) == graded.labels
    return np.minimum((confidence * CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1), confidence - right


def clip_to_range(metric: str, interval: tuple[float, float]) -> tuple[float, float]:
    """Limit an interval to the values that a built-in metric, or a score at a cut, can take."""
    lowest = -1 if metric in ("qwk", "spearman") else 0
    highest = np.inf if metric in METRICS and not METRICS[metric].on_unit_scale else 1
    low, high = np.clip(interval, lowest, highest)
    return float(low), float(high)


def scores_at_each_cut(confusion: np.ndarray) -> dict[str, float]:
    """Return the sensitivity and specificity of the question "is the rank k or higher?", for k from 1 to Q - 1.

    `confusion` has shape (Q, Q). These metrics are not in METRICS, because their number depends on the dataset.
    """
    scores = {}
    for rank in range(1, len(confusion)):
        for name, side in (("sensitivity", slice(rank, None)), ("specificity", slice(rank))):
            total = confusion[side].sum()
            scores[f"{name}_from_{rank}"] = float(confusion[side, side].sum() / total) if total else np.nan
    return scores


def parse_cut_metric(metric: str) -> tuple[str, int] | None:
    """Return the measure and the rank in a name from `scores_at_each_cut`, or None if it is another metric."""
    found = re.fullmatch(r"(sensitivity|specificity)_from_(\d+)", metric)
    return (found[1], int(found[2])) if found else None


def absolute_errors(graded: Graded) -> np.ndarray:
    return np.abs(graded.predicted - graded.labels)


def _mean_error_by_class(graded: Graded) -> np.ndarray:
    totals = np.bincount(graded.labels)
    return np.bincount(graded.labels, absolute_errors(graded))[totals > 0] / totals[totals > 0]


_agreement_metric = partial(Metric, on_unit_scale=True)
_error_metric = partial(Metric, lower_is_better=True)
_probability_metric = partial(Metric, needs_probabilities=True, ignores_rule=True)

METRICS = {
    "qwk": _agreement_metric("quadratic weighted kappa", qwk),
    "auc": _probability_metric("average one-against-rest AUC", auc, on_unit_scale=True),
    "rmse": _error_metric("root mean squared error", rmse),
    "spearman": _agreement_metric("Spearman's rank correlation", spearman),
    "ccr": _agreement_metric("accuracy", ccr),
    "ms": _agreement_metric("minimum sensitivity", ms),
    "gms": _agreement_metric("geometric mean of the sensitivities", gms),
    "mae": _error_metric("mean absolute error", lambda graded: np.mean(absolute_errors(graded))),
    "amae": _error_metric(
        "mean of the classes' mean absolute errors", lambda graded: _mean_error_by_class(graded).mean()
    ),
    "mmae": _error_metric(
        "largest of the classes' mean absolute errors", lambda graded: _mean_error_by_class(graded).max()
    ),
    "one_off": _agreement_metric("accuracy to within one class", lambda graded: (absolute_errors(graded) <= 1).mean()),
    "balanced_accuracy": _agreement_metric("mean of the sensitivities", lambda graded: graded.sensitivities.mean()),
    "rps": _probability_metric("ranked probability score", rps, lower_is_better=True),
    "log_loss": _probability_metric("log loss", log_loss, lower_is_better=True),
    "ece": _probability_metric("expected calibration error", ece, lower_is_better=True, on_unit_scale=True),
    "auc_codes": _probability_metric("average AUC by distances to the classes' codes", auc_codes, on_unit_scale=True),
}
# For most methods `auc_codes` only repeats `auc`, so it is reported only if it is asked for.
DEFAULT_METRICS = [name for name in METRICS if name != "auc_codes"]
