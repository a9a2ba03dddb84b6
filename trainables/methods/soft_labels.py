"""Soft labels, which spread some of a label's probability over the nearby classes.

For Q classes, a table of soft labels is Q x Q. Its row k is the target distribution for an image of rank k.
"""

import math
from typing import Annotated

import numpy as np
import scipy  # It imports `scipy.stats` when that is first used, which spares most workers a second.
from pydantic import Field

Positive = Annotated[float, Field(gt=0)]

# For each number of classes, this lists the first shape parameter of each class's beta distribution. The second shape
# parameters are the same list reversed. The values are those of Vargas et al. (2022), as given in dlordinal 2.7.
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


def rank_distances(n_classes: int) -> np.ndarray:
    return abs(np.subtract.outer(np.arange(n_classes), np.arange(n_classes)))


def beta(n_classes: int) -> np.ndarray:
    """Return labels from one beta distribution for each class, with 0..1 divided equally among the classes."""
    shapes = np.array(PUBLISHED_BETA_SHAPES.get(n_classes) or beta_shapes(n_classes))[:, None]
    return np.diff(scipy.stats.beta.cdf(np.linspace(0, 1, n_classes + 1), shapes, shapes[::-1]))


def beta_shapes(n_classes: int) -> list[int]:
    """Return each class's first shape parameter, for numbers of classes that have no published shapes.

    Each distribution is centred on its class's interval of 0..1, and its standard deviation is at most half that
    interval.
    """
    return [math.ceil((odd * (2 * n_classes - odd) - 1) * odd / (2 * n_classes)) for odd in range(1, 2 * n_classes, 2)]


def binomial(n_classes: int) -> np.ndarray:
    """Return labels from binomial distributions whose probabilities of success are evenly spaced.

    The published probabilities run from 0.1 to 0.9. With ten classes or more, those would put some peaks on the wrong
    class, so a wider range is used.
    """
    lowest = 0.1 if n_classes < 10 else 0.5 / n_classes
    return scipy.stats.binom.pmf(
        np.arange(n_classes), n_classes - 1, np.linspace(lowest, 1 - lowest, n_classes)[:, None]
    )


def exponential(n_classes: int, *, power: Positive = 1.0, temperature: Positive = 1.0) -> np.ndarray:
    """Return labels that are the softmax of -distance^power / temperature."""
    return scipy.special.softmax(-(rank_distances(n_classes) ** float(power)) / temperature, axis=1)


def sord(n_classes: int, *, alpha: Positive = 1.0) -> np.ndarray:
    """Return labels that are the softmax of -alpha * distance."""
    return exponential(n_classes, temperature=1 / alpha)


def triangular(n_classes: int, *, alpha: Annotated[float, Field(gt=0, le=0.2)] = 0.05) -> np.ndarray:
    """Return labels from triangular distributions, on a scale where class k covers the interval from k to k + 1.

    An inner class's triangle is symmetric, and puts `alpha` in each neighbouring class. The triangles of the first and
    the last class have their peaks at the ends of the scale.
    """
    root = math.sqrt(2 * alpha)
    half_width, ranks = 0.5 / (1 - root), np.arange(n_classes)
    starts, widths, peaks = ranks + 0.5 - half_width, np.full(n_classes, 2 * half_width), np.full(n_classes, 0.5)
    for outer, scale in ((0, 1), (-1, (1 - 1 / n_classes) ** 2)):
        root_of_spill = (math.sqrt(1 + 4 * scale * (1 - root**2) * root * (1 - root)) - 1) / 2
        widths[outer], peaks[outer] = 1 / (1 - root_of_spill), -outer
    starts[0], starts[-1] = 0, n_classes - widths[-1]
    return np.diff(scipy.stats.triang.cdf(np.arange(n_classes + 1), peaks[:, None], starts[:, None], widths[:, None]))


def geometric(n_classes: int, *, alpha: Annotated[float, Field(gt=0, lt=1)] = 0.1) -> np.ndarray:
    """Return labels with 1 - alpha on the true class. The rest falls by a factor of alpha with each step away."""
    elsewhere = alpha ** rank_distances(n_classes) - np.eye(n_classes)
    return (1 - alpha) * np.eye(n_classes) + alpha * elsewhere / elsewhere.sum(axis=1, keepdims=True)


def poisson(n_classes: int) -> np.ndarray:
    """Return labels from Poisson distributions. Row k has the rate k + 1/2, which puts its only peak at k."""
    ranks = np.arange(n_classes)
    # A softmax of the logarithms divides each row by its sum. A softmax of the probabilities would be almost uniform.
    return scipy.special.softmax(scipy.stats.poisson.logpmf(ranks, ranks[:, None] + 0.5), axis=1)
