"""Apply what was fitted on labelled images after training: a temperature, ranges of grades and a cut-off for referral.

This file is copied into every registered model, so it imports only NumPy and the standard library.
`analysis.clinical.fitting` does the fitting. Arrays of probabilities have shape (N, Q), for N images and Q classes.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

SMALLEST_PROBABILITY = 1e-7  # The log loss counts a smaller probability as this, so that it stays finite.
# This is the version of a model's format. Version 1 has no calibration, no appearance, and no hashes of the images that
# it has seen. Version 2 scales floored probabilities, refers by its cut-off alone, and grades blank images.
FORMAT_VERSION = 3


def logits_of(probabilities: np.ndarray, kind: str) -> np.ndarray:
    """Return the outputs that give these probabilities, for a head of this kind. A zero gives an infinite logit."""
    with np.errstate(divide="ignore"):
        if kind == "distribution":
            return np.log(probabilities)
        below, above = probabilities[:, :-1].cumsum(axis=1), probabilities[:, :0:-1].cumsum(axis=1)[:, ::-1]
        return np.log(above) - np.log(below)


def with_temperature(logits: np.ndarray, kind: str, temperature: float) -> np.ndarray:
    """Divide a head's outputs by the temperature, and return the probability of each class.

    The outputs are the logits of the classes, or those of the cuts if `kind` is "exceedance". Nothing is floored, so
    an image that is clear stays clear, and a probability of zero stays zero.
    """
    scaled = logits.astype(np.float64) / temperature
    if kind == "exceedance":
        above = np.exp(-np.logaddexp(0, -np.minimum.accumulate(scaled, axis=1)))
        return np.pad(above, ((0, 0), (1, 0)), constant_values=1) - np.pad(above, ((0, 0), (0, 1)))
    weights = np.exp(scaled - scaled.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)


def mass_before_each_grade(probabilities: np.ndarray) -> np.ndarray:
    """Return how much probability a growing range holds just before it takes in each grade.

    The range starts at the most probable grade, and grows by whichever neighbour is the more probable. That is the
    greedy algorithm of Lu, Angelopoulos and Pomerantz (2022). The smaller the result, the more plausible the grade.
    """
    n_images, n_classes = probabilities.shape
    rows, masses = np.arange(n_images), np.zeros(probabilities.shape)
    padded = np.pad(probabilities, ((0, 0), (1, 1)), constant_values=-1)  # Grade k is in column k + 1.
    low = high = probabilities.argmax(axis=1)
    held = probabilities[rows, low]
    for _ in range(n_classes - 1):
        grows_down = padded[rows, low] > padded[rows, high + 2]
        low, high = low - grows_down, high + ~grows_down
        added = np.where(grows_down, low, high)
        masses[rows, added] = held
        held = held + probabilities[rows, added]
    return masses


class Answers(NamedTuple):
    """What a calibration says about N images. Each array has a row for each image."""

    probabilities: np.ndarray  # after temperature scaling
    low: np.ndarray  # the lowest rank of the range, which always holds the predicted rank
    high: np.ndarray
    risk: np.ndarray  # the probability of a grade that should be referred; NaN if no such grade was named
    refer: np.ndarray  # 1 or 0; NaN if there is no cut-off


@dataclass(frozen=True)
class Calibration:
    """What was fitted for one network."""

    temperature: float
    coverage: float  # the share of each grade's images whose range should hold that grade
    limits: list[float]  # A grade is in an image's range if the mass before it is at most its limit.
    counts: list[int]  # the number of images of each grade on which this was fitted
    refer_from: int | None = None  # the rank of the lowest grade that should be referred
    sensitivity: float | None = None  # the share of such images that the cut-off should refer
    cut_off: float | None = None  # None if too few of the patients should have been referred
    cut_off_patients: int = 0  # the number of patients who needed referral among those on whom it was chosen
    is_pooled: bool = False  # whether some of those patients were graded by the networks of other splits
    # A model of format 2 has its own, earlier copy of this file, and `ordsweep evaluate` must measure what that gives.
    format_version: int = 2

    def answers(
        self, logits: np.ndarray, kind: str, predicted: np.ndarray, is_unfamiliar: np.ndarray | bool = False
    ) -> Answers:
        """Give ranges and referrals, from a head's outputs and the ranks that its decision rule predicts.

        An image is referred if its predicted grade needs referral, if its risk reaches the cut-off, or if it is
        unfamiliar. The range of an unfamiliar image is the whole scale.
        """
        if self.format_version < 3:
            floored = np.maximum(with_temperature(logits, kind, 1), SMALLEST_PROBABILITY)
            logits, kind, is_unfamiliar = np.log(floored), "distribution", False
        probabilities = with_temperature(logits, kind, self.temperature)
        is_plausible = (mass_before_each_grade(probabilities) <= self.limits) | np.reshape(is_unfamiliar, (-1, 1))
        low, high = is_plausible.argmax(axis=1), len(self.limits) - 1 - is_plausible[:, ::-1].argmax(axis=1)
        risk = refer = np.full(len(predicted), np.nan)
        if self.refer_from is not None:
            risk = np.minimum(probabilities[:, self.refer_from :].sum(axis=1), 1)
            if self.cut_off is not None:
                is_graded_so = (predicted >= self.refer_from) & (self.format_version >= 3)
                refer = (is_graded_so | (risk >= self.cut_off) | is_unfamiliar).astype(float)
        return Answers(probabilities, np.minimum(low, predicted), np.maximum(high, predicted), risk, refer)
