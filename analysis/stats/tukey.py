"""Compare all pairs of levels by Tukey's HSD test, and find the subsets of levels that do not differ.

The test uses the error term of the full factorial model. The usual library functions allow only one factor, so they
would count the differences between datasets and between architectures as noise.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from analysis.stats import studentized_range
from analysis.stats.anova import FactorialModel
from analysis.stored.plan import ALPHA


@dataclass(frozen=True)
class Tukey:
    pairs: pd.DataFrame  # one row for each pair, with columns a, b, difference (a minus b), low, high and p
    ranking: pd.DataFrame  # one row for each level, from the worst to the best, with columns level, mean and subsets


def tukey(model: FactorialModel, factor: str, lower_is_better: bool = False, alpha: float = ALPHA) -> Tukey:
    """Compare the marginal means of every two levels of `factor`.

    Kramer's form of the test allows for cells with unequal numbers of runs. If the model has no error variance, no test
    is made: the intervals and p-values are NaN, and the subsets are empty.
    """
    marginal = model.marginal_means(factor)
    levels, means = marginal.index.to_numpy(), marginal["mean"].to_numpy()
    variances = marginal["relative_variance"].to_numpy() * model.error_variance
    a, b = np.triu_indices(len(levels), k=1)
    differences = means[a] - means[b]
    scale = np.sqrt((variances[a] + variances[b]) / 2)
    testable = len(levels) > 1 and np.isfinite(scale).all()
    p = half_width = np.full(len(a), np.nan)
    if testable:
        p = studentized_range.survival(abs(differences) / scale, len(levels), model.residual_df)
        half_width = scale * studentized_range.critical_value(alpha, len(levels), model.residual_df)
    pairs = pd.DataFrame(
        {
            "a": levels[a],
            "b": levels[b],
            "difference": differences,
            "low": differences - half_width,
            "high": differences + half_width,
            "p": p,
        }
    )

    worst_first = np.argsort(-means if lower_is_better else means, kind="stable")
    rank = np.argsort(worst_first)
    differing = zip(rank[a[p < alpha]], rank[b[p < alpha]], strict=True)
    memberships = subset_labels(len(levels), differing) if testable else [""] * len(levels)
    ranking = pd.DataFrame({"level": levels[worst_first], "mean": means[worst_first], "subsets": memberships})
    return Tukey(pairs, ranking)


def subset_labels(n_levels: int, differing: Iterable[Sequence[int]]) -> list[str]:
    """Return, for each level, the numbers of the subsets that it belongs to, such as "1" or "1 2".

    Levels are numbered from 0, starting with the worst. `differing` lists the pairs of levels that differ
    significantly, and has shape (pairs, 2) if it is an array.
    """
    subsets = list(enumerate(homogeneous_subsets(n_levels, differing), start=1))
    return [" ".join(str(number) for number, subset in subsets if level in subset) for level in range(n_levels)]


def homogeneous_subsets(n_levels: int, differing: Iterable[Sequence[int]]) -> list[frozenset[int]]:
    """Return the largest sets of levels that contain none of the pairs in `differing`.

    A level can be in several sets. The sets are sorted by the mean of their levels' numbers.
    """
    subsets = {frozenset(range(n_levels))}
    for a, b in differing:
        broken = {subset for subset in subsets if a in subset and b in subset}
        subsets -= broken
        pieces = {subset - {level} for subset in broken for level in (a, b)}
        subsets |= {piece for piece in pieces if not any(piece <= whole for whole in subsets)}
    return sorted(subsets, key=lambda subset: (np.mean(list(subset)), sorted(subset)))
