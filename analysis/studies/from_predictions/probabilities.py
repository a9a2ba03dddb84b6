"""Check the probabilities of one dataset's rows."""

import numpy as np
import pandas as pd

from analysis.errors import pluralize
from analysis.scoring.calibration import SMALLEST_PROBABILITY
from analysis.studies.from_predictions.rows import refuse_rows

# A network that computes in half precision misses a sum of one by less than this.
SUM_TOLERANCE = 0.005
# Differences of cumulative probabilities can fall below zero by this much through rounding alone.
NEGLIGIBLE = 1e-6


def read_probabilities(rows: pd.DataFrame, columns: list[str], cell_of: np.ndarray) -> np.ndarray | None:
    """Return the probabilities with shape (rows, classes), or None if the dataset has none.

    Columns that are empty at the top of the scale belong to another dataset with more classes. A method that gives no
    probabilities has NaN in all its rows. `cell_of` numbers each row's combination of architecture and method.

    Rounded probabilities are not scaled to a sum of one, because that would break the ties between images.
    """
    filled = [position for position, column in enumerate(columns) if rows[column].notna().any()]
    if not filled:
        return None
    columns = columns[: max(filled[-1] + 1, 2)]
    values = rows[columns].to_numpy(copy=True)
    is_missing = np.isnan(values)
    should_have_them = np.bincount(cell_of, ~is_missing.all(axis=1))[cell_of] > 0
    refuse_rows(
        rows,
        should_have_them & is_missing.any(axis=1),
        lambda row: f"the probability {columns[is_missing[row].argmax()]} is missing",
        "A method must give the probability of every class in all of its rows, or in none.",
    )
    is_negative = values < -NEGLIGIBLE
    refuse_rows(
        rows,
        is_negative.any(axis=1),
        lambda row: f"the probability {columns[values[row].argmin()]} is negative ({values[row].min():g})",
        "If these are logits or logarithms, apply a softmax to them first.",
    )
    totals = values.sum(axis=1)
    is_wrong = abs(totals - 1) > SUM_TOLERANCE
    for decimals in (3, 2):
        # Rounding moves each probability by at most half of the last decimal.
        could_be_rounding = abs(totals[is_wrong] - 1) <= len(columns) * 0.5 * 10**-decimals + NEGLIGIBLE
        is_wrong[is_wrong] = ~(could_be_rounding & (totals[is_wrong] > 0) & _is_rounded(values[is_wrong], decimals))
    refuse_rows(
        rows,
        is_wrong,
        lambda row: f"the probabilities {columns[0]} to {columns[-1]} sum to {totals[row]:.4g}, and not to 1",
        "Each must be the probability of one class, and not a percentage, a logit or a cumulative probability.",
    )
    return np.maximum(values, 0, out=values)


def describe_zeros(probabilities: np.ndarray, labels: np.ndarray) -> list[str]:
    """Return a note if rounding has taken away probabilities on which the log loss depends."""
    with_zero = probabilities[probabilities[np.arange(len(labels)), labels] == 0]
    if not (count := _is_rounded(with_zero, 4).sum()):
        return []
    return [
        f"The true class has a probability of 0 in {pluralize(count, 'row')}, perhaps through rounding. The log loss "
        f"counts that as {SMALLEST_PROBABILITY:g}, and may be far too large. Save more decimals if you need it."
    ]


def _is_rounded(values: np.ndarray, decimals: int) -> np.ndarray:
    return np.isclose(values, values.round(decimals), rtol=0, atol=1e-7).all(axis=1)
