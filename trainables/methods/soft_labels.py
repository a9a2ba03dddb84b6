"""Q x Q tables of targets: row k is the distribution that stands in for the label k."""

import math
from typing import Annotated

import numpy as np
from pydantic import Field
from scipy import special, stats

Positive = Annotated[float, Field(gt=0)]

# The first shape parameter for each class, as Vargas, Gutiérrez and Hervás-Martínez tabulate them (dlordinal 2.7).
# The second is the same list reversed.
PUBLISHED_BETA_SHAPES = {
    3: [1, 4, 4],
    4: [1, 6, 10, 6],
    5: [1, 6, 12, 14, 8],
    6: [1, 7, 15, 20, 20, 10],
    7: [1, 7, 16, 24, 28, 26, 12],
    8: [1, 7, 17, 27, 35, 37, 31, 14],
    9: [1, 8, 18, 30, 40, 47, 47, 40, 16],
    10: [1, 8, 19, 32, 45, 55, 59, 57, 45, 18],
    11: [1, 8, 20, 34, 48, 60, 69, 73, 68, 51, 21],
    12: [1, 8, 20, 35, 51, 65, 77, 85, 85, 76, 56, 23],
    13: [1, 8, 20, 36, 53, 70, 84, 95, 100, 98, 84, 61, 25],
    14: [1, 2, 5, 9, 13, 18, 23, 27, 28, 28, 27, 23, 17, 27],
}


def distances(n_classes: int) -> np.ndarray:
    return abs(np.subtract.outer(np.arange(n_classes), np.arange(n_classes)))


def beta(n_classes: int) -> np.ndarray:
    shapes = np.array(PUBLISHED_BETA_SHAPES.get(n_classes) or beta_shapes(n_classes))[:, None]
    return np.diff(stats.beta.cdf(np.linspace(0, 1, n_classes + 1), shapes, shapes[::-1]))


def beta_shapes(n_classes: int) -> list[int]:
    """Centred on the class's interval of 0..1, with a standard deviation of at most half that interval."""
    return [math.ceil((odd * (2 * n_classes - odd) - 1) * odd / (2 * n_classes)) for odd in range(1, 2 * n_classes, 2)]


def binomial(n_classes: int) -> np.ndarray:
    """The published chances run from 0.1 to 0.9. From ten classes up those would peak at the wrong class."""
    lowest = 0.1 if n_classes < 10 else 0.5 / n_classes
    return stats.binom.pmf(np.arange(n_classes), n_classes - 1, np.linspace(lowest, 1 - lowest, n_classes)[:, None])


def exponential(n_classes: int, *, power: Positive = 1.0, temperature: Positive = 1.0) -> np.ndarray:
    return special.softmax(-(distances(n_classes) ** float(power)) / temperature, axis=1)


def sord(n_classes: int, *, alpha: Positive = 1.0) -> np.ndarray:
    return exponential(n_classes, temperature=1 / alpha)


def triangular(n_classes: int, *, alpha: Annotated[float, Field(gt=0, le=0.2)] = 0.05) -> np.ndarray:
    """Triangles that leave `alpha` in each neighbouring class. The outer classes' peak at the ends of the scale."""
    root = math.sqrt(2 * alpha)
    half_width, ranks = 0.5 / (1 - root), np.arange(n_classes)
    starts, widths, peaks = ranks + 0.5 - half_width, np.full(n_classes, 2 * half_width), np.full(n_classes, 0.5)
    for outer, scale in ((0, 1), (-1, (1 - 1 / n_classes) ** 2)):
        root_of_spill = (math.sqrt(1 + 4 * scale * (1 - root**2) * root * (1 - root)) - 1) / 2
        widths[outer], peaks[outer] = 1 / (1 - root_of_spill), -outer
    starts[0], starts[-1] = 0, n_classes - widths[-1]
    return np.diff(stats.triang.cdf(np.arange(n_classes + 1), peaks[:, None], starts[:, None], widths[:, None]))


def geometric(n_classes: int, *, alpha: Annotated[float, Field(gt=0, lt=1)] = 0.1) -> np.ndarray:
    """1 - alpha on the true class, and the rest falling by a factor of alpha with each step away from it."""
    elsewhere = alpha ** distances(n_classes) - np.eye(n_classes)
    return (1 - alpha) * np.eye(n_classes) + alpha * elsewhere / elsewhere.sum(axis=1, keepdims=True)


def poisson(n_classes: int) -> np.ndarray:
    """A rate of k + 1/2 peaks at k alone. Divided by its sum: a softmax of probabilities would be almost uniform."""
    ranks = np.arange(n_classes)
    return special.softmax(stats.poisson.logpmf(ranks, ranks[:, None] + 0.5), axis=1)
