"""Apply what was fitted on labelled images after training: a temperature, ranges of grades and a cut-off for referral.

This file is copied into every registered model, so it imports only NumPy and the standard library.
`analysis.clinical.fitting` does the fitting. Arrays of probabilities have shape (N, Q), for N images and Q classes.
"""

from dataclasses import dataclass

import numpy as np

SMALLEST_PROBABILITY = 1e-7  # An exact zero would stay zero at any temperature.


def with_temperature(probabilities: np.ndarray, temperature: float) -> np.ndarray:
    """Divide the logarithms of the probabilities by the temperature, and make each image's sum to one again."""
    logarithms = np.log(np.maximum(probabilities, SMALLEST_PROBABILITY)) / temperature
    weights = np.exp(logarithms - logarithms.max(axis=1, keepdims=True))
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


@dataclass(frozen=True)
class Calibration:
    """What was fitted for one network. Its methods take probabilities to which `temperature` has been applied."""

    temperature: float
    coverage: float  # the share of each grade's images whose range should hold that grade
    limits: list[float]  # A grade is in an image's range if the mass before it is at most its limit.
    counts: list[int]  # the number of images of each grade on which this was fitted
    refer_from: int | None = None  # the rank of the lowest grade that should be referred
    sensitivity: float | None = None  # the share of such images, or patients, that the cut-offs should refer
    cut_off: float | None = None  # None if none of the images should have been referred
    patient_cut_off: float | None = None  # for referring a patient by their worst image
    cut_off_patients: int = 0  # the number of patients who needed referral among those on whom it was chosen

    def ranges(self, probabilities: np.ndarray, predicted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the lowest and highest rank of each image's range, which always holds its predicted rank."""
        is_plausible = mass_before_each_grade(probabilities) <= self.limits
        low, high = is_plausible.argmax(axis=1), len(self.limits) - 1 - is_plausible[:, ::-1].argmax(axis=1)
        return np.minimum(low, predicted), np.maximum(high, predicted)

    def referral_probabilities(self, probabilities: np.ndarray) -> np.ndarray:
        return np.minimum(probabilities[:, self.refer_from :].sum(axis=1), 1)
