"""Compare all pairs of levels by a permutation test, which assumes neither normal values nor equal variances.

SciPy's permutation_test is not used, because it judges each statistic alone and cannot use their maximum to adjust for
the number of pairs.
"""

import numpy as np
import pandas as pd

PERMUTATIONS = 4999
MAX_VALUES_PER_BATCH = 2_000_000
COLUMNS = ["a", "b", "blocks", "difference", "p"]


def permutation_test(blocks: np.ndarray, levels: list[str], permutations: int = PERMUTATIONS) -> pd.DataFrame:
    """Test every pair of levels by shuffling the levels' values within each block.

    `blocks` has shape (blocks, levels) and no missing values. A block is one combination of dataset, architecture and
    split. The result has one row for each pair (a, b), and the columns in COLUMNS.

    A pair's p-value is the share of shuffles in which the largest paired t statistic of any pair is at least as large
    as this pair's observed one. That adjusts for the number of pairs. The shuffles are seeded, so the result is
    repeatable.
    """
    a, b = np.triu_indices(len(levels), k=1)
    centred = blocks - blocks.mean(axis=1, keepdims=True)

    def statistics(values: np.ndarray) -> np.ndarray:
        """Return each pair's statistic, with shape (..., pairs), from `values` of shape (..., blocks, levels).

        The statistic is the absolute sum of the differences, divided by the root of their sum of squares. It orders the
        pairs as |t| does, but is also defined when the differences are all the same.
        """
        sums, products = values.sum(axis=-2), values.swapaxes(-1, -2) @ values
        both = products[..., a, a] + products[..., b, b]
        squares = both - 2 * products[..., a, b]
        return abs(sums[..., a] - sums[..., b]) / np.sqrt(np.where(squares > 1e-13 * both, squares, np.inf))

    observed = statistics(centred)
    random = np.random.default_rng(0)
    batch_size = max(1, MAX_VALUES_PER_BATCH // max(centred.size, len(levels) ** 2))
    n_at_least_as_large = np.zeros(len(a))
    for start in range(0, permutations, batch_size):
        copies = np.repeat(centred[None], min(batch_size, permutations - start), axis=0)
        largest = statistics(random.permuted(copies, axis=2, out=copies)).max(axis=1)
        n_at_least_as_large += (largest[:, None] >= observed * (1 - 1e-9)).sum(axis=0)
    names, means = np.array(levels, dtype=object), blocks.mean(axis=0)
    values = [names[a], names[b], len(blocks), means[a] - means[b], (n_at_least_as_large + 1) / (permutations + 1)]
    return pd.DataFrame(dict(zip(COLUMNS, values, strict=True)))
