"""Paired comparisons that allow for the overlap between repeated holdouts of one dataset.

Nadeau and Bengio (2003) for the variance; Benavoli, Corani, Demšar and Zaffalon (2017) for the Bayesian reading of it.
"""

import gc

import numpy as np
import pandas as pd
from scipy import special
from statsmodels.stats.multitest import multipletests

from analysis.stats.tukey import ALPHA

COLUMNS = ["a", "b", "splits", "difference", "standard_error", "low", "high", "p", "p_holm"]
COLUMNS += ["margin", "p_better", "p_equivalent", "p_worse"]


def paired_tests(
    scores: np.ndarray,
    levels: list[str],
    test_share: float,
    sign: int = 1,
    margin: float | None = None,
    alpha: float = ALPHA,
) -> pd.DataFrame:
    """Every pair of levels on one dataset. `scores` is splits x architectures x levels, with NaN for a missing run.

    A `test_share` of 0 gives the plain paired t-test, which is right for seeds on one fixed split.
    `p_better` is the probability that a is better than b by more than the margin; `sign` is -1 where lower is better.
    """
    a, b = np.triu_indices(len(levels), k=1)
    differences = scores[..., a] - scores[..., b]
    # A split counts only if it has every architecture that the pair has anywhere, so that all splits weigh alike.
    present = np.isfinite(differences)
    shared = present.any(axis=0)
    complete = (present == shared).all(axis=1) & shared.any(axis=0)
    n_splits = complete.sum(axis=0)
    with np.errstate(invalid="ignore", divide="ignore"):
        per_split = np.where(complete, np.nansum(differences, axis=1) / shared.sum(axis=0), 0)
        mean = per_split.sum(axis=0) / n_splits
        variance = (complete * (per_split - mean) ** 2).sum(axis=0) / (n_splits - 1)
        # Differences that are the same on every split have no spread to test against, only rounding error.
        variance[np.sqrt(variance) <= 1e-14 * np.nanmax(np.abs(scores), initial=0)] = np.nan
        error = _standard_error(variance, n_splits, test_share)
    df = np.maximum(n_splits - 1, 1)
    half_width = special.stdtrit(df, 1 - alpha / 2) * error
    p = 2 * special.stdtr(df, -abs(mean) / error)
    better = special.stdtr(df, (sign * mean - (margin or 0)) / error)
    worse = special.stdtr(df, (-sign * mean - (margin or 0)) / error)
    equivalent = np.maximum(1 - better - worse, 0) if margin else np.nan
    names = np.array(levels, dtype=object)
    values = [names[a], names[b], n_splits, mean, error, mean - half_width, mean + half_width, p, holm(p)]
    return pd.DataFrame(dict(zip(COLUMNS, [*values, margin or np.nan, better, equivalent, worse], strict=True)))


def holm(p: np.ndarray) -> np.ndarray:
    """Holm's step-down adjustment, over the tests that could be made."""
    tested, adjusted = np.isfinite(p), np.full(len(p), np.nan)  # statsmodels would count each NaN as a test.
    # statsmodels runs a full garbage collection in every call, which would add seconds to a report. Objects that
    # are frozen are not examined, so the collection takes no time.
    gc.freeze()
    adjusted[tested] = multipletests(p[tested], method="holm")[1] if tested.any() else []
    gc.unfreeze()
    return adjusted


def mean_interval(values: np.ndarray, test_share: float) -> tuple[float, float]:
    """For one level's mean over splits, with the same correction."""
    if len(values) < 2:
        return np.nan, np.nan
    error = _standard_error(values.var(ddof=1), len(values), test_share)
    half_width = special.stdtrit(len(values) - 1, 1 - ALPHA / 2) * error
    return values.mean() - half_width, values.mean() + half_width


def _standard_error(variance: np.ndarray, n_splits: np.ndarray | int, test_share: float) -> np.ndarray:
    return np.sqrt((1 / n_splits + test_share / (1 - test_share)) * variance)
