"""Compute the studentized range distribution, on which Tukey's test rests, for many values at once.

SciPy's version takes about 10 ms for each value, and returns rounding noise below p = 1e-13. A report needs tens of
thousands of values, and prints small ones. The tests compare this version with SciPy's, and with the exact t
distribution for two means.
"""

from functools import cache

import numpy as np
from scipy import interpolate, optimize, special

# The probability that standard normal values span a wider range than this is below the smallest float.
WIDEST_RANGE = 56.0


def survival(q: np.ndarray, n_means: int, df: float) -> np.ndarray:
    """Return P(Q > q). `q` may have any shape, and the result has the same shape.

    Q is the range of `n_means` standard normal values, divided by an independent estimate s of their standard deviation
    that has `df` degrees of freedom.
    """
    q = np.asarray(q, dtype=float)
    # The integral is over log s. Its integrand peaks near -log(1 + q² / 2df) / 2, so each q gets a grid around there.
    spread = (2 * df) ** -0.5
    offsets = np.arange(-(10 * spread + 30 / df), 10 * spread + 0.5 * np.log1p(n_means / df), min(spread / 3, 0.04))
    log_s = offsets - 0.5 * np.log1p(q[..., None] ** 2 / (2 * df))
    ranges = q[..., None] * np.exp(log_s)
    log_tail = np.where(ranges > WIDEST_RANGE, -np.inf, _log_range_survival(n_means)(np.minimum(ranges, WIDEST_RANGE)))
    integral = np.exp(_log_density(log_s, df) + log_tail).sum(axis=-1)
    return np.minimum(integral / np.exp(_log_density(offsets, df)).sum(), 1.0)


@cache
def critical_value(alpha: float, n_means: int, df: float) -> float:
    """Return the q for which P(Q > q) equals `alpha`."""
    return optimize.brentq(lambda q: survival(np.array(q), n_means, df) - alpha, 0, 1e6, xtol=1e-12)


def _log_density(log_s: np.ndarray, df: float) -> np.ndarray:
    """Return the logarithm of the density of log s, up to an added constant, in the shape of `log_s`."""
    return df * (log_s - np.expm1(2 * log_s) / 2)


@cache
def _log_range_survival(n_means: int) -> interpolate.BSpline:
    """Return a spline that maps a width w to log P(the range of `n_means` standard normal values exceeds w).

    The probability is an integral over the largest value z. The range exceeds w if any other value is below z - w.
    """
    w = np.concatenate([np.arange(0, 10, 0.025), np.linspace(10, WIDEST_RANGE, 185)])[:, None]
    z = w / 2 + np.arange(-10, 10, 0.05)
    below_z = special.log_ndtr(z)
    one_far_below = np.exp(np.minimum(special.log_ndtr(z - w) - below_z, 0))
    with np.errstate(divide="ignore"):
        any_far_below = np.log(-np.expm1((n_means - 1) * np.log1p(-one_far_below)))
    log_integral = special.logsumexp(-(z**2) / 2 + (n_means - 1) * below_z + any_far_below, axis=1)
    return interpolate.make_interp_spline(w[:, 0], log_integral - log_integral[0], k=5)
