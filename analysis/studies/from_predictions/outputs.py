"""Read a model's outputs, which are of the kind that --output-kind states, as the probability of each class.

Values that contradict their kind are refused. The kind is never changed to fit them.
"""

from functools import cached_property

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

from analysis.errors import InputError
from analysis.scoring.decisions import Outputs
from analysis.scoring.predictions import GivenProbabilities
from analysis.studies.options import ReportOptions
from analysis.tables.rows import refuse_rows

MAX_ROWS_RIGHT_BY_LUCK = 10
# A network that computes in half precision misses a sum of one by less than this.
SUM_TOLERANCE = 0.005
# Differences of cumulative probabilities can fall below zero by this much through rounding alone.
NEGLIGIBLE = 1e-6
MAX_ROWS_TO_CHECK_ORDER = 5000
CLEAR_GAIN = 3.5  # in standard errors
OTHER_KINDS = (
    "If the columns hold logits or logarithms, give --output-kind logits. If each holds the probability of being above "
    "a grade, give --output-kind above, or for its logit --output-kind above_logits."
)


class GivenExceedances(Outputs):
    """Outputs whose values are the probabilities of being above each cut."""

    @cached_property
    def exceedances(self) -> np.ndarray:
        return self.values

    @cached_property
    def probabilities(self) -> np.ndarray:
        differences = super().probabilities
        # Rounded values give many ties, which the errors of subtraction would break.
        return np.where((self.values == self.values.round(8)).all(axis=1)[:, None], differences.round(8), differences)


def are_of_cuts(options: ReportOptions) -> bool:
    """Return whether there is an output for each cut between two classes, and not for each class."""
    return options.output_kind in ("above", "above_logits")


def default_rule(options: ReportOptions) -> str:
    return "count_above_half" if are_of_cuts(options) else "mode"


def read_outputs(rows: pd.DataFrame, columns: list[str], cell_of: np.ndarray, options: ReportOptions) -> Outputs | None:
    """Return the outputs of a dataset's rows, or None if it has none.

    Columns that are empty at the top of the scale belong to another dataset with more classes. A method that gives no
    outputs has NaN in all its rows. `cell_of` numbers each row's combination of architecture and method.
    """
    filled = [position for position, column in enumerate(columns) if rows[column].notna().any()]
    if not filled:
        return None
    if len(columns) == 1 and not are_of_cuts(options):
        raise InputError(
            f"{columns[0]} has one number for each image. If that is the probability of the higher of two grades, give "
            "--output-kind above, or for its logit --output-kind above_logits. If it is a score on the scale of the "
            "grades, name it with --prediction-column instead, and give --rule rounded_mean."
        )
    columns = columns[: max(filled[-1] + 1, 1 if are_of_cuts(options) else 2)]
    values = rows[columns].to_numpy(copy=True)
    is_missing = np.isnan(values)
    has_outputs = np.bincount(cell_of, ~is_missing.all(axis=1))[cell_of] > 0
    refuse_rows(
        rows,
        has_outputs & is_missing.any(axis=1),
        lambda row: f"the probability {columns[is_missing[row].argmax()]} is missing",
        "A method must give the probability of every class in all of its rows, or in none.",
    )
    if options.output_kind in ("logits", "above_logits"):
        for cell in np.unique(cell_of[has_outputs]):  # One model's file may differ from the others'.
            _require_logits(values[cell_of == cell], options)
    if are_of_cuts(options):
        values = expit(values) if options.output_kind == "above_logits" else values
        _require_exceedances(rows, columns, values, cell_of)
        return GivenExceedances("exceedance", values.clip(0, 1), len(columns) + 1)
    if options.output_kind == "logits":
        refuse_rows(rows, np.isinf(values.max(axis=1)), lambda _: "the highest logit is infinite")
        return GivenProbabilities("distribution", softmax(values, axis=1), len(columns))

    _require_probabilities(rows, columns, values)
    if options.probability_columns and not options.output_kind and not _any_rise(values):
        raise InputError(
            f"{columns[0]} to {columns[-1]} sum to one, but also fall in every row. Say whether they are the "
            "probabilities of the classes (--output-kind probabilities) or of being above each (--output-kind above)."
        )
    # Rounded probabilities are not scaled to a sum of one, because that would break the ties between images.
    return GivenProbabilities("distribution", np.maximum(values, 0, out=values), len(columns))


def better_order(probabilities: np.ndarray, labels: np.ndarray, own: np.ndarray, classes: list[str]) -> list[str]:
    """Return the classes in another usual order of outputs, if the rows `own` fit it far better. Otherwise return [].

    Many programs number classes by sorting their names as text. The fit is how much more probability an image's true
    class has than that class has on average, so a model that merely favours a common class fits no order.
    """
    own = own[:: 1 + len(own) // MAX_ROWS_TO_CHECK_ORDER]
    excess, labels, images = probabilities[own] - probabilities[own].mean(axis=0), labels[own], np.arange(len(own))
    best, best_gain = [], 0.0
    for order in (sorted(classes), classes[::-1]):
        columns = np.array([order.index(name) for name in classes])
        gains = excess[images, columns[labels]] - excess[images, labels]
        if gains.sum() > max(best_gain, CLEAR_GAIN * np.linalg.norm(gains)):
            best, best_gain = order, gains.sum()
    return best


def is_rounded(values: np.ndarray, decimals: int) -> np.ndarray:
    return np.isclose(values, values.round(decimals), rtol=0, atol=1e-7).all(axis=1)


def _any_rise(values: np.ndarray) -> bool:
    return bool((np.diff(values, axis=1) > NEGLIGIBLE).any())


def _misses_sum_of_one(values: np.ndarray) -> np.ndarray:
    totals = values.sum(axis=1)
    is_wrong = abs(totals - 1) > SUM_TOLERANCE
    for decimals in (3, 2):
        # Rounding moves each probability by at most half of the last decimal.
        could_be_rounding = abs(totals[is_wrong] - 1) <= values.shape[1] * 0.5 * 10**-decimals + NEGLIGIBLE
        is_wrong[is_wrong] = ~(could_be_rounding & (totals[is_wrong] > 0) & is_rounded(values[is_wrong], decimals))
    return is_wrong


def _require_probabilities(rows: pd.DataFrame, columns: list[str], values: np.ndarray) -> None:
    refuse_rows(
        rows,
        (values < -NEGLIGIBLE).any(axis=1),
        lambda row: f"the probability {columns[values[row].argmin()]} is negative ({values[row].min():g})",
        OTHER_KINDS,
    )
    refuse_rows(
        rows,
        _misses_sum_of_one(values),
        lambda row: f"the probabilities {columns[0]} to {columns[-1]} sum to {values[row].sum():.4g}, and not to 1",
        f"Each must be the probability of one class, and not a percentage. {OTHER_KINDS}",
    )


def _require_logits(values: np.ndarray, options: ReportOptions) -> None:
    """Refuse to put one method's probabilities through a second softmax or sigmoid."""
    if len(values) > MAX_ROWS_RIGHT_BY_LUCK and values.min() >= 0 and values.max() <= 1:
        kind = "above" if _misses_sum_of_one(values).any() else "probabilities"
        raise InputError(
            f"--output-kind is {options.output_kind}, but all of a method's outputs lie between 0 and 1, as "
            f"probabilities do. If they are, give --output-kind {kind}."
        )


def _require_exceedances(rows: pd.DataFrame, columns: list[str], values: np.ndarray, cell_of: np.ndarray) -> None:
    """A network's exceedances may rise here and there. Refuse those whose pattern is that of another kind."""
    is_outside = (values < -NEGLIGIBLE) | (values > 1 + NEGLIGIBLE)
    refuse_rows(
        rows,
        is_outside.any(axis=1),
        lambda row: f"{columns[is_outside[row].argmax()]} is {values[row][is_outside[row]][0]:g}, not a probability",
        "If the columns hold the logits of being above each grade, give --output-kind above_logits.",
    )
    for own in (values[cell_of == cell] for cell in np.unique(cell_of)):
        if len(own) > MAX_ROWS_RIGHT_BY_LUCK and _any_rise(own) and not _misses_sum_of_one(own).any():
            raise InputError(
                f"{columns[0]} to {columns[-1]} sum to one in every row, and do not always fall, so they seem to be "
                "the probabilities of the classes. Give --output-kind probabilities."
            )
        if own[:, -1].mean() > own[:, 0].mean():
            raise InputError(
                f"{columns[-1]} is on average higher than {columns[0]}, but a higher cut is less often passed. List "
                "the lowest cut first. If they are the probabilities of being at most a grade, subtract each from 1."
            )
