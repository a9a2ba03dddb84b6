"""Measure how often a range holds the true grade, and what is gained by passing uncertain images to a person."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from analysis.clinical.fitting import Advice, images_needed
from analysis.clinical.pooled import Figure, Pooled
from analysis.scoring.decisions import quadratic_costs
from analysis.scoring.metrics import METRICS
from analysis.scoring.predictions import Predictions

RANGE_COLUMNS = ["grade", "images", "coverage", "mean_width", "low", "high", "width_low", "width_high", "groups"]
RANGE_COLUMNS += ["target", "fitted_on", "too_few"]
DEFERRAL_COLUMNS = ["share_passed_on", *Figure._fields[:5]]
SHARES_PASSED_ON = (0, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5)


def range_rows(
    pooled: Pooled, predictions: Predictions, advice: Advice, classes: Sequence[str]
) -> Iterator[tuple[object, ...]]:
    """Yield a row for each true grade that has images. `fitted_on` is the fewest of its images that any fit had."""
    target = advice.calibrations[0].coverage
    fewest = np.min([calibration.counts for calibration in advice.calibrations], axis=0)
    for rank in np.unique(predictions.labels):
        rows = predictions.labels == rank
        own, low, high = pooled.take(rows), advice.low[rows], advice.high[rows]
        covered, width = own.share((low <= rank) & (rank <= high)), own.mean(high - low + 1).clipped(1, len(classes))
        yield (
            *(classes[rank], covered.images, covered.value, width.value, covered.low, covered.high),
            *(width.low, width.high, covered.groups, target, fewest[rank], fewest[rank] < images_needed(target)),
        )


def deferral_rows(pooled: Pooled, predictions: Predictions, advice: Advice) -> Iterator[tuple[object, ...]]:
    """Yield kappa on the images that are left when each run passes on a share of its least certain ones.

    An answer is the less certain, the larger the squared error that its own probabilities expect of it.
    """
    doubt = (advice.probabilities * quadratic_costs(predictions.n_classes)[predictions.predicted]).sum(axis=1)
    position = pd.Series(doubt).groupby(pooled.split).rank(method="first", pct=True).to_numpy()
    for share in SHARES_PASSED_ON:
        if (kept := position <= 1 - share + 1e-9).any():
            own = pooled.take(kept)
            figure = own.figure(*own.by_formula(METRICS["qwk"], predictions.take(kept)), lower_is_better=False)
            yield share, *figure.clipped(-1, 1)[:5]
