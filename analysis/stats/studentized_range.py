"""The studentized range distribution, for many values at once.

scipy's takes about 10 ms a value and returns rounding noise below p = 1e-13. A report needs tens of thousands of
values, and prints small ones. The tests hold this one to scipy's, and to the exact t distribution for two means.
"""

from functools import cache

import numpy as np
from scipy import interpolate, optimize, special

# The chance of a wider range of standard normal values is below the smallest float.
WIDEST_RANGE = 56.0


def survival(q: np.ndarray, n_means: int, df: float) -> np.ndarray:
    """P(Q > q), where Q is the range of `n_means` standard normal values over an estimate s with `df` degrees."""
    q = np.asarray(q, dtype=float)
    # Integrate over log s. The integrand peaks near -log(1 + q² / 2df) / 2, so each q gets its grid around there.
    spread = (2 * df) ** -0.5
    offsets = np.arange(-(10 * spread + 30 / df), 10 * spread + 0.5 * np.log1p(n_means / df), min(spread / 3, 0.04))
    log_s = offsets - 0.5 * np.log1p(q[..., None] ** 2 / (2 * df))
    ranges = q[..., None] * np.exp(log_s)
    log_tail = np.where(ranges > WIDEST_RANGE, -np.inf, _log_range_survival(n_means)(np.minimum(ranges, WIDEST_RANGE)))
    integral = np.exp(_log_density(log_s, df) + log_tail).sum(axis=-1)
    return np.minimum(integral / np.exp(_log_density(offsets, df)).sum(), 1.0)


@cache
def critical_value(alpha: float, n_means: int, df: float) -> float:
    """The q that is exceeded with probability `alpha`."""
    return optimize.brentq(lambda q: survival(np.array(q), n_means, df) - alpha, 0, 1e6, xtol=1e-12)


def _log_density(log_s: np.ndarray, df: float) -> np.ndarray:
    """Of log s, up to a constant."""
    return df * (log_s - np.expm1(2 * log_s) / 2)


@cache
def _log_range_survival(n_means: int) -> interpolate.BSpline:
    """log P(range > w) as a function of w: the largest value is z, and not all of the others are above z - w."""
    w = np.concatenate([np.arange(0, 10, 0.025), np.linspace(10, WIDEST_RANGE, 185)])[:, None]
    z = w / 2 + np.arange(-10, 10, 0.05)
    below_z = special.log_ndtr(z)
    one_far_below = np.exp(np.minimum(special.log_ndtr(z - w) - below_z, 0))
    with np.errstate(divide="ignore"):
        any_far_below = np.log(-np.expm1((n_means - 1) * np.log1p(-one_far_below)))
    log_integral = special.logsumexp(-(z**2) / 2 + (n_means - 1) * below_z + any_far_below, axis=1)
    return interpolate.make_interp_spline(w[:, 0], log_integral - log_integral[0], k=5)
