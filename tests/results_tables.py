"""Made-up results with known differences."""

import itertools

import numpy as np
import pandas as pd


def made_up_runs(datasets=("d1", "d2"), architectures=("small", "large"), methods=("a", "b", "c"), splits=5):
    """Each method is 0.05 better than the one before, on both metrics."""
    columns = ["dataset", "architecture", "method", "split"]
    runs = pd.DataFrame(itertools.product(datasets, architectures, methods, range(splits)), columns=columns)
    quality = 0.05 * pd.factorize(runs.method)[0] + np.random.default_rng(0).normal(0, 0.01, len(runs))
    return runs.assign(qwk=(0.3 + quality).round(4), rmse=(1.5 - quality).round(4))
