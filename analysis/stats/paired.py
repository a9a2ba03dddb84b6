"""Compare levels split by split, allowing for the overlap between repeated holdouts of one dataset.

Holdouts share images, so their results vary less than results on new data would. The variance is corrected for this as
in Nadeau and Bengio (2003). The probabilities that one level is better, equivalent or worse follow the Bayesian reading
of that test by Benavoli, Corani, Demšar and Zaffalon (2017).
"""

import numpy as np
import pandas as pd
from scipy import special

from analysis.stored.plan import ALPHA

BAYESIAN_COLUMNS = ["margin", "p_better", "p_equivalent", "p_worse"]
COLUMNS = ["a", "b", "splits", "difference", "standard_error", "low", "high", "p", "p_holm", *BAYESIAN_COLUMNS]


def paired_tests(
    scores: np.ndarray,
    levels: list[str],
    test_share: float,
    sign: int = 1,
    margin: float | None = None,
    alpha: float = ALPHA,
) -> pd.DataFrame:
    """Run the corrected paired t-test for every pair of levels on one dataset.

    `scores` has shape (splits, architectures, levels), with NaN for a missing run. A pair's differences are averaged
    over the architectures, which gives one difference for each split. `sign` is -1 if lower scores are better. A
    `test_share` of 0 gives the plain paired t-test, which is the right one for seeds on one fixed split.

    The result has one row for each pair (a, b), and the columns in COLUMNS. `difference` is a minus b, and `p_better`
    is the probability that a is better than b by more than the margin.
    """
    a, b = np.triu_indices(len(levels), k=1)
    differences = scores[..., a] - scores[..., b]  # shape (splits, architectures, pairs)
    # A split counts for a pair only if it has every architecture that the pair has on any split. Otherwise the splits
    # would be averages over different architectures.
    present = np.isfinite(differences)
    shared = present.any(axis=0)
    complete = (present == shared).all(axis=1) & shared.any(axis=0)  # shape (splits, pairs)
    n_splits = complete.sum(axis=0)
    with np.errstate(invalid="ignore", divide="ignore"):
        per_split = np.where(complete, np.nansum(differences, axis=1) / shared.sum(axis=0), 0)
        mean = per_split.sum(axis=0) / n_splits
        variance = (complete * (per_split - mean) ** 2).sum(axis=0) / (n_splits - 1)
        # Differences that are the same on every split have no spread to test against, only rounding error.
        variance[np.sqrt(variance) <= 1e-14 * np.nanmax(np.abs(scores), initial=0)] = np.nan
        error = np.sqrt((1 / n_splits + test_share / (1 - test_share)) * variance)  # Nadeau and Bengio's correction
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
    """Adjust p-values for the number of tests, by Holm's step-down method.

    `p` and the result have shape (tests,). A NaN stands for a test that could not be made. It stays NaN and is not
    counted.
    """
    smallest_first = np.argsort(p)[: np.isfinite(p).sum()]
    adjusted, tests_left = np.full(len(p), np.nan), np.arange(len(smallest_first), 0, -1)
    adjusted[smallest_first] = np.minimum(np.maximum.accumulate(p[smallest_first] * tests_left), 1)
    return adjusted
