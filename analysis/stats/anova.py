"""Compute a factorial ANOVA with every interaction, from the mean and the number of runs of each cell.

A cell is one combination of the factors' levels. Factors are handled as integer codes and never as a formula, so their
names and levels may be any text. statsmodels gives the same tables, and the tests compare the two, but it takes 8 to 50
times as long.
"""

import math
from collections.abc import Sequence
from functools import cached_property, reduce
from itertools import combinations

import numpy as np
import pandas as pd
import scipy  # It imports `scipy.stats` when that is first used, which spares `plan` a second.
from scipy import linalg
from scipy.sparse.linalg import LinearOperator, lsqr

# A term is a main effect or an interaction. It is written as the positions of its factors, such as (0,) or (0, 2).
Term = tuple[int, ...]
# A spread that is below this fraction of the values' own size is treated as rounding error.
NO_SPREAD = 1e-15


class FactorialModel:
    """A linear model of one metric, with a term for every factor and every interaction.

    `runs` has one row for each run, with a column for the metric and one for each factor. Runs whose metric is
    undefined are left out, and so are factors that have only one level.
    """

    def __init__(self, runs: pd.DataFrame, metric: str, factors: Sequence[str]) -> None:
        runs = runs[np.isfinite(runs[metric])]
        values = runs[metric].to_numpy(dtype=float)
        codes_and_levels = {factor: pd.factorize(runs[factor]) for factor in factors}
        self.factors = [factor for factor in factors if len(codes_and_levels[factor][1]) > 1]
        self.levels = {factor: list(codes_and_levels[factor][1]) for factor in factors}
        self.n_runs = len(values)
        self._shape = tuple(len(self.levels[factor]) for factor in self.factors)
        cell = np.zeros(len(values), dtype=np.int64)
        for factor in self.factors:
            cell = cell * len(self.levels[factor]) + codes_and_levels[factor][0]

        # Centring first keeps the digits that tell runs apart when the values share a large offset.
        self._centre = float(np.median(values)) if len(values) else np.nan
        centred = values - self._centre
        # `_sizes` and `_means` have shape (cells,), and can be reshaped to `_shape` to get one axis for each factor.
        self._sizes = np.bincount(cell, minlength=math.prod(self._shape))
        self._means = np.bincount(cell, centred, len(self._sizes)) / np.maximum(self._sizes, 1)
        self._negligible_sum_sq = len(values) * (NO_SPREAD * np.abs(values).max(initial=0)) ** 2
        self.empty_cells = int((self._sizes == 0).sum())
        self.terms: list[Term] = [
            term for order in range(len(self.factors)) for term in combinations(range(len(self.factors)), order + 1)
        ]

        self.residual_sum_sq = float(((centred - self._means[cell]) ** 2).sum())
        self.residual_df = len(values) - int(np.count_nonzero(self._sizes))
        self.unreplicated = self.residual_df == 0 and len(self.factors) > 1
        if self.unreplicated:
            # With one run per cell, the highest interaction is all that can serve as the error term.
            self.residual_sum_sq, self.residual_df = self._term_sum_sq(self.terms[-1], ss_type=2)
            self.terms.pop()
        if self.residual_sum_sq <= self._negligible_sum_sq:
            self.residual_sum_sq = 0.0

    @property
    def error_variance(self) -> float:
        """Return the residual mean square. It is NaN if it is undefined or zero, since no test is possible then."""
        return self.residual_sum_sq / self.residual_df if self.residual_df and self.residual_sum_sq else np.nan

    @cached_property
    def balanced(self) -> bool:
        """Return whether every cell has the same number of runs."""
        return np.ptp(self._sizes) == 0

    def anova(self, ss_type: int = 3) -> pd.DataFrame:
        """Return the ANOVA table, with a row for each term and a last row for the residual.

        `ss_type` chooses type III sums of squares, with sum-to-zero contrasts, or type II. If any cell is empty, type
        III is undefined and type II is used.
        """
        rows = []
        for term in self.terms:
            sum_sq, df = self._term_sum_sq(term, ss_type)
            f = sum_sq / df / self.error_variance if df else np.nan
            explained = sum_sq + self.residual_sum_sq
            rows.append(
                {
                    "term": ":".join(self.factors[position] for position in term),
                    "sum_sq": sum_sq,
                    "df": df,
                    "f": f,
                    "p": scipy.stats.f.sf(f, df, self.residual_df),
                    "partial_eta_sq": sum_sq / explained if explained and df and self.residual_df else np.nan,
                }
            )
        rows.append({"term": "residual", "sum_sq": self.residual_sum_sq, "df": self.residual_df})
        return pd.DataFrame(rows, columns=["term", "sum_sq", "df", "f", "p", "partial_eta_sq"])

    def marginal_means(self, factor: str) -> pd.DataFrame:
        """Return a table with a row for each level of `factor`, and these columns:

        - `mean` is the unweighted mean of the means of the level's cells.
        - `relative_variance` is the variance of that mean, divided by the error variance.
        - `strata` is the number of combinations of the other factors that were averaged.

        A combination is averaged only if every level has a run in it, so that no level gains from missing a hard
        dataset.
        """
        levels = self.levels[factor]
        if not levels:
            return pd.DataFrame(columns=["mean", "relative_variance", "strata"], dtype=float)

        def by_level(cells: np.ndarray) -> np.ndarray:
            """Reshape an array of shape (cells,) to (levels, combinations of the other factors)."""
            if factor not in self.factors:
                return cells[None, :]
            return np.moveaxis(cells.reshape(self._shape), self.factors.index(factor), 0).reshape(len(levels), -1)

        shared = by_level(self._sizes).all(axis=0)
        strata = int(shared.sum())
        per_stratum = 1 / strata if strata else np.nan
        means = self._centre + by_level(self._means)[:, shared].sum(axis=1) * per_stratum
        variances = (1 / by_level(self._sizes)[:, shared]).sum(axis=1) * per_stratum**2
        return pd.DataFrame({"mean": means, "relative_variance": variances, "strata": strata}, index=levels)

    def _term_sum_sq(self, term: Term, ss_type: int) -> tuple[float, int]:
        """Return the term's sum of squares and its degrees of freedom."""
        if self.empty_cells or (ss_type == 2 and not self.balanced):
            # Type II measures how much the term adds to a model of all the terms that do not contain it.
            (without, rank_without), (with_term, rank_with) = self._fit(term, False), self._fit(term, True)
            sum_sq, df = float(((with_term - without) ** 2).sum()), rank_with - rank_without
        else:
            # Type III tests the hypothesis that all of the term's contrasts among the cell means are zero.
            contrasts = self._contrasts(term)
            estimates = contrasts.T @ self._means
            if self.balanced:  # The contrasts are orthonormal, so there is no system of equations to solve.
                sum_sq = float(self._sizes[0] * estimates @ estimates)
            else:
                covariance = contrasts.T @ (contrasts / self._sizes[:, None])
                sum_sq = float(estimates @ linalg.solve(covariance, estimates, assume_a="pos"))
            df = contrasts.shape[1]
        return (sum_sq if df and sum_sq > self._negligible_sum_sq else 0.0), df

    def _contrasts(self, term: Term) -> np.ndarray:
        """Return the term's orthonormal sum-to-zero contrasts, with shape (cells, degrees of freedom)."""
        parts = [
            linalg.helmert(n_levels).T if position in term else np.full((n_levels, 1), n_levels**-0.5)
            for position, n_levels in enumerate(self._shape)
        ]
        return reduce(np.kron, parts)

    def _fit(self, term: Term, is_included: bool) -> tuple[np.ndarray, int]:
        """Fit all terms that do not contain `term`, and perhaps it too, weighting each cell by its number of runs.

        Return the fitted means times the square roots of those numbers, with shape (cells,), and the model's rank. The
        design matrix is never made, since it would have nearly as many columns as there are cells.
        """
        n_cells, weights = len(self._sizes), np.sqrt(self._sizes)
        others = [position for position in range(len(self._shape)) if position not in term]

        def project(rows: np.ndarray) -> np.ndarray:
            """Return the model's fit to each row of cell means, if every cell had the same weight."""
            unexplained = rows.reshape(-1, *self._shape)
            for positions in [[position] for position in term] + [others] * is_included:
                unexplained = unexplained - unexplained.mean(tuple(1 + each for each in positions), keepdims=True)
            return rows - unexplained.reshape(rows.shape)

        design = LinearOperator((n_cells, n_cells), lambda x: weights * project(x), lambda y: project(weights * y))
        fitted = design @ lsqr(design, self._means * weights, atol=1e-14, btol=1e-14, iter_lim=20 * n_cells)[0]

        # The model loses a dimension for each of its directions that lies within the empty cells. That can be read from
        # the projection's part for the empty cells, or for the filled ones if they are fewer.
        is_sparse = 2 * self.empty_cells > n_cells
        fewer = np.flatnonzero((self._sizes > 0) == is_sparse)
        shares = np.linalg.eigvalsh(project((fewer[:, None] == np.arange(n_cells)).astype(float))[:, fewer])
        df, strata = math.prod(self._shape[p] - 1 for p in term), math.prod(self._shape[p] for p in others)
        rank = (shares > 1e-9).sum() if is_sparse else n_cells - df * (strata - is_included) - (shares > 1 - 1e-9).sum()
        return fitted, int(rank)
