"""Measure whether a method's probabilities can be taken at face value, before and after temperature scaling."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy import special

from analysis.clinical.fitting import Advice
from analysis.clinical.pooled import Figure, Pooled
from analysis.scoring.calibration import SMALLEST_PROBABILITY
from analysis.scoring.metrics import log_losses, ranked_probability_scores
from analysis.scoring.predictions import Predictions

COLUMNS = ["scaling", "from_class", "measure", *Figure._fields[:5], "temperature"]
BINS, MAX_CUTS_DRAWN = 10, 4
MAX_NEWTON_STEPS = 40


def calibration_rows(
    pooled: Pooled, predictions: Predictions, advice: Advice | None, classes: Sequence[str]
) -> Iterator[tuple[object, ...]]:
    """Yield two scores for the whole scale, and the slope and intercept of "this class or higher" at each cut."""
    for scaling, probabilities, temperature in _versions(predictions, advice):
        version = Predictions.given(predictions.labels, predictions.predicted, predictions.n_classes, probabilities)
        for measure, losses in (("log_loss", log_losses(version)), ("rps", ranked_probability_scores(version))):
            figure = pooled.mean(losses, lower_is_better=True).clipped(0, np.inf)
            yield scaling, "", measure, *figure[:5], temperature
        logits = special.logit(version.interpreted.exceedances.clip(SMALLEST_PROBABILITY, 1 - SMALLEST_PROBABILITY))
        for rank in range(1, predictions.n_classes):
            is_positive, logit, ones = predictions.labels >= rank, logits[:, rank - 1], np.ones(len(logits))
            # The intercept is "calibration in the large", which is fitted with the slope held at 1.
            for measure, columns, offset in (("slope", [logit, ones], 0), ("intercept", [ones], logit)):
                figure = _first_coefficient(pooled, np.array(columns), offset, is_positive)
                yield scaling, classes[rank], measure, *figure[:5], temperature


def cuts_to_draw(n_classes: int) -> list[int]:
    """Return the ranks of a few cuts that are spread over the scale."""
    stretches = np.array_split(np.arange(1, n_classes), min(n_classes - 1, MAX_CUTS_DRAWN))
    return [int(stretch[len(stretch) // 2]) for stretch in stretches]


def reliability_points(predictions: Predictions, advice: Advice | None, ranks: Sequence[int]) -> dict[str, np.ndarray]:
    """Return, for each cut and each bin of probabilities, the number of answers, their mean and the share that is true.

    The keys are "before" and "after", and the arrays have shape (cuts, 3, BINS).
    """
    points = {}
    for scaling, probabilities, _ in _versions(predictions, advice):
        by_cut = []
        for rank in ranks:
            risk = probabilities[:, rank:].sum(axis=1)
            bins = np.minimum((risk * BINS).astype(int), BINS - 1)
            counts, *sums = (np.bincount(bins, weights, BINS) for weights in (None, risk, predictions.labels >= rank))
            by_cut.append([counts, *(each / np.maximum(counts, 1) for each in sums)])
        points[scaling] = np.array(by_cut)
    return points


def _versions(predictions: Predictions, advice: Advice | None) -> Iterator[tuple[str, np.ndarray, float]]:
    yield "before", predictions.probabilities, 1.0
    if advice is not None:
        logarithms = np.log([calibration.temperature for calibration in advice.calibrations])
        yield "after", advice.probabilities, float(np.exp(logarithms.mean()))


def _first_coefficient(
    pooled: Pooled, columns: np.ndarray, offset: np.ndarray | float, is_positive: np.ndarray
) -> Figure:
    """Fit a logistic regression by Newton's method, and return the coefficient of the first of `columns`.

    It has no value if the likelihood has no maximum, as when the columns separate the two kinds of image. statsmodels
    gives the same figures, but takes minutes for the thousands of fits that many methods and classes need.
    """
    if is_positive.all() or not is_positive.any():
        return pooled.counts
    coefficients = np.zeros(len(columns))
    for _ in range(MAX_NEWTON_STEPS):
        fitted = special.expit(coefficients @ columns + offset)
        scores, information = columns * (is_positive - fitted), columns * (fitted * (1 - fitted)) @ columns.T
        if np.linalg.cond(information) > 1e12:
            break
        step = np.linalg.solve(information, scores.sum(axis=1))
        if np.abs(step).max() < 1e-7:
            by_patient = np.array([np.bincount(pooled.patient_split, row) for row in scores])
            return pooled.figure(float(coefficients[0] + step[0]), np.linalg.solve(information, by_patient)[0])
        coefficients += step / max(1, np.abs(step).max() / 2)  # A long step could overshoot for ever.
    return pooled.counts
