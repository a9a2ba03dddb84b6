"""Check the ANOVA's assumptions: that a metric is normally distributed within each cell, with equal variances."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special, stats

from analysis.stats.anova import NO_SPREAD
from analysis.stored.plan import ALPHA

MIN_RUNS_TO_TEST = 3
# The Kolmogorov-Smirnov test uses the cell's own mean and standard deviation. With fewer runs than this, it can
# therefore never reject normality, whatever the values are.
MIN_RUNS_TO_REJECT = 7


@dataclass(frozen=True)
class Assumptions:
    """The results of the checks for one metric. `tested`, `constant` and `rejected` are numbers of cells."""

    cells: pd.DataFrame  # one row for each cell, indexed by the factors, with columns n, sd, constant, statistic and p
    equal_variances_p: float

    @property
    def tested(self) -> int:
        return int((self.cells.n >= MIN_RUNS_TO_TEST).sum())

    @property
    def constant(self) -> int:
        return int(self.cells.constant.sum())

    @property
    def rejected(self) -> int:
        return int((self.cells.p < ALPHA).sum())

    @property
    def looks_normal(self) -> bool:
        """Return whether no more cells are constant or fail the normality test than chance would explain.

        Among many cells that really are normal, a few are expected to fail.
        """
        return bool(self.constant + self.rejected <= stats.binom.ppf(1 - ALPHA, max(self.tested, 1), ALPHA))

    @property
    def is_unchecked(self) -> bool:
        """Return whether the values look normal only because every cell has too few runs to fail the test."""
        return bool(self.looks_normal and self.cells.n.max() < MIN_RUNS_TO_REJECT)


def check_assumptions(runs: pd.DataFrame, metric: str, factors: list[str]) -> Assumptions:
    """Test each cell for normality, and test whether the cells have equal variances.

    `runs` has one row for each run. As in Barbero-Gómez et al. (2022), normality is tested by Kolmogorov-Smirnov
    against the normal distribution with the cell's own mean and standard deviation.
    """
    by_cell = runs.groupby(factors, sort=False)[metric]
    cells = by_cell.agg(n="count", sd="std")
    cells["constant"] = (cells.n >= MIN_RUNS_TO_TEST) & (cells.sd <= NO_SPREAD * by_cell.mean().abs())
    testable = (cells.n >= MIN_RUNS_TO_TEST) & ~cells.constant
    samples = [values.dropna().to_numpy() for _, values in by_cell]
    cells["statistic"] = [
        _distance_from_normal(values) if is_testable else np.nan
        for values, is_testable in zip(samples, testable, strict=True)
    ]
    cells["p"] = stats.kstwo.sf(cells.statistic, cells.n.clip(lower=1))  # `kstest` gives the same, more slowly.
    return Assumptions(cells, _equal_variances_p([values for values in samples if len(values) >= MIN_RUNS_TO_TEST]))


def _distance_from_normal(values: np.ndarray) -> float:
    expected = special.ndtr(np.sort((values - values.mean()) / values.std(ddof=1)))
    steps = np.arange(len(values) + 1) / len(values)
    return max((steps[1:] - expected).max(), (expected - steps[:-1]).max())


def _equal_variances_p(samples: list[np.ndarray]) -> float:
    """Return the p-value of the Brown-Forsythe test, or NaN if the test cannot be made.

    `samples` has one array of shape (runs,) for each cell. The test is Levene's, applied to each value's distance from
    the median of its cell.
    """
    distances = [np.abs(values - np.median(values)) for values in samples]
    # If the distances are constant within every cell, the test divides by zero or by rounding error, and would wrongly
    # seem significant.
    if len(samples) < 2 or max(map(np.std, distances)) <= NO_SPREAD * max(map(np.max, distances)):
        return np.nan
    return stats.levene(*samples, center="median").pvalue
