"""Whether a metric meets the ANOVA's assumptions: normal values within cells, and equal variances."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import stats

from analysis.stats.anova import NO_SPREAD
from analysis.stats.tukey import ALPHA

FEWEST_RUNS = 3
# With its mean and deviation taken from the cell, the Kolmogorov-Smirnov test cannot reject fewer values than this.
FEWEST_RUNS_TO_REJECT = 7


@dataclass(frozen=True)
class Assumptions:
    cells: pd.DataFrame  # indexed by the factors: n, sd, constant, statistic, p
    equal_variances_p: float

    @property
    def tested(self) -> int:
        return int((self.cells.n >= FEWEST_RUNS).sum())

    @property
    def constant(self) -> int:
        return int(self.cells.constant.sum())

    @property
    def rejected(self) -> int:
        return int((self.cells.p < ALPHA).sum())

    @property
    def looks_normal(self) -> bool:
        """Among many normal cells some are rejected by chance, so only more than chance would give count against."""
        return bool(self.constant + self.rejected <= stats.binom.ppf(1 - ALPHA, max(self.tested, 1), ALPHA))

    @property
    def is_unchecked(self) -> bool:
        return bool(self.looks_normal and self.cells.n.max() < FEWEST_RUNS_TO_REJECT)

    @property
    def sd_range(self) -> tuple[float, float]:
        return self.cells.sd.min(), self.cells.sd.max()


def check_assumptions(runs: pd.DataFrame, metric: str, factors: list[str]) -> Assumptions:
    """Kolmogorov-Smirnov in each cell, against the normal with the cell's own mean and deviation, as the first paper
    does; and the Brown-Forsythe test of equal variances."""
    by_cell = runs.groupby(factors, sort=False)[metric]
    cells = by_cell.agg(n="count", sd="std")
    cells["constant"] = (cells.n >= FEWEST_RUNS) & (cells.sd <= NO_SPREAD * by_cell.mean().abs())
    testable = (cells.n >= FEWEST_RUNS) & ~cells.constant
    samples = [values.dropna().to_numpy() for _, values in by_cell]
    cells[["statistic", "p"]] = [
        stats.kstest((values - values.mean()) / values.std(ddof=1), "norm") if is_testable else (np.nan, np.nan)
        for values, is_testable in zip(samples, testable, strict=True)
    ]
    return Assumptions(cells, _equal_variances_p([values for values in samples if len(values) >= FEWEST_RUNS]))


def _equal_variances_p(samples: list[np.ndarray]) -> float:
    """The Brown-Forsythe test, which is Levene's test on each value's distance from the median of its cell."""
    distances = [np.abs(values - np.median(values)) for values in samples]
    # If the distances vary in no cell, the test would divide by zero or by rounding error, and seem significant.
    if len(samples) < 2 or max(map(np.std, distances)) <= NO_SPREAD * max(map(np.max, distances)):
        return np.nan
    return stats.levene(*samples, center="median").pvalue
