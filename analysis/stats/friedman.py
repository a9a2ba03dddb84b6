"""Compare levels across datasets by Friedman's test and Nemenyi's critical difference (Demšar 2006)."""

import numpy as np
import pandas as pd
from scipy import stats

from analysis.stats import studentized_range
from analysis.stats.tukey import subset_labels
from analysis.stored.plan import ALPHA

MIN_DATASETS = 6
COLUMNS = ["level", "mean_rank", "subsets", "datasets", "chi_sq", "p", "critical_difference"]
NEARLY_INFINITE_DF = 1e8


def friedman(means: pd.DataFrame, sign: int = 1, alpha: float = ALPHA) -> pd.DataFrame:
    """Rank the levels on each dataset, and test whether their mean ranks differ.

    `means` has shape (datasets, levels), and its columns are named after the levels. `sign` is -1 if lower values are
    better. The result has one row for each level, from the worst to the best, and the columns in COLUMNS. Rank 1 is the
    best.
    """
    n_datasets, n_levels = means.shape
    # The means are rounded, so that two which differ only by floating-point error count as tied.
    ranks = stats.rankdata(np.round(-sign * means.to_numpy() / (means.abs().max(axis=None) or 1), 12), axis=1)
    # SciPy's friedmanchisquare refuses to compare two levels, so the statistic is computed here.
    centred = ranks - (n_levels + 1) / 2
    spread = (centred**2).sum()  # Ties make this smaller, which corrects the statistic for them.
    chi_sq = (n_levels - 1) * (centred.sum(axis=0) ** 2).sum() / spread if spread else 0.0
    p = stats.chi2.sf(chi_sq, n_levels - 1)
    q = studentized_range.critical_value(alpha, n_levels, NEARLY_INFINITE_DF)
    critical = q * np.sqrt(n_levels * (n_levels + 1) / (12 * n_datasets))

    worst_first = np.argsort(-ranks.mean(axis=0), kind="stable")
    mean_ranks = ranks.mean(axis=0)[worst_first]
    differing = np.argwhere((mean_ranks[:, None] - mean_ranks > critical) & (p < alpha))
    subsets = subset_labels(n_levels, differing)
    values = [means.columns[worst_first], mean_ranks, subsets, n_datasets, chi_sq, p, critical]
    return pd.DataFrame(dict(zip(COLUMNS, values, strict=True)))
