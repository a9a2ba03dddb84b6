"""A test of all pairs that assumes neither normal values nor equal variances.

SciPy's permutation_test judges each statistic alone, and cannot adjust for the number of pairs by their maximum.
"""

import numpy as np
import pandas as pd

PERMUTATIONS = 4999
VALUES_AT_A_TIME = 2_000_000
COLUMNS = ["a", "b", "blocks", "difference", "p"]


def permutation_test(blocks: np.ndarray, levels: list[str], permutations: int = PERMUTATIONS) -> pd.DataFrame:
    """`blocks` has a row for each (dataset, architecture, split) and a column for each level, and no gaps.

    Levels are shuffled within each row. A pair's p-value is the share of shuffles in which any pair's paired t
    statistic is as large as its own, which adjusts for the number of pairs. The shuffles are seeded.
    """
    a, b = np.triu_indices(len(levels), k=1)
    centred = blocks - blocks.mean(axis=1, keepdims=True)

    def statistics(values: np.ndarray) -> np.ndarray:
        """|sum of differences| / root of their sum of squares: it rises with |t|, and exists when t does not."""
        sums, products = values.sum(axis=-2), values.swapaxes(-1, -2) @ values
        both = products[..., a, a] + products[..., b, b]
        squares = both - 2 * products[..., a, b]
        return abs(sums[..., a] - sums[..., b]) / np.sqrt(np.where(squares > 1e-13 * both, squares, np.inf))

    observed = statistics(centred)
    random = np.random.default_rng(0)
    at_a_time = max(1, VALUES_AT_A_TIME // max(centred.size, len(levels) ** 2))
    as_large = np.zeros(len(a))
    for start in range(0, permutations, at_a_time):
        copies = np.repeat(centred[None], min(at_a_time, permutations - start), axis=0)
        largest = statistics(random.permuted(copies, axis=2, out=copies)).max(axis=1)
        as_large += (largest[:, None] >= observed * (1 - 1e-9)).sum(axis=0)
    names, means = np.array(levels, dtype=object), blocks.mean(axis=0)
    values = [names[a], names[b], len(blocks), means[a] - means[b], (as_large + 1) / (permutations + 1)]
    return pd.DataFrame(dict(zip(COLUMNS, values, strict=True)))
