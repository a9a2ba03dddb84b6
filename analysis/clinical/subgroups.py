"""Score a method separately on the images that share a value of an attribute, such as a sex, a site or an age band."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from analysis.clinical.pooled import Figure, Pooled
from analysis.scoring.metrics import find_metric, parse_cut_metric
from analysis.scoring.predictions import Predictions

COLUMNS = ["metric", "attribute", "subgroup", *Figure._fields[:5], "small", "note"]
ONE_GRADE = "all its {units} have the same grade"
SMALL_BELOW_PATIENTS = 30


def subgroup_rows(
    pooled: Pooled, predictions: Predictions, attribute: str, subgroup_of_row: pd.Categorical, metrics: Sequence[str]
) -> Iterator[tuple[object, ...]]:
    """Yield each metric in each subgroup. Those whose intervals need a bootstrap, and a plugin's, are left out.

    A row ends with a note, in which `{units}` has yet to be filled in.
    """
    for code, subgroup in enumerate(subgroup_of_row.categories):
        if not (rows := subgroup_of_row.codes == code).any():
            continue
        own, answers = pooled.take(rows), predictions.take(rows)
        is_small = (own.counts.groups or own.counts.images or 0) < SMALL_BELOW_PATIENTS
        for metric in metrics:
            if (known := find_metric(metric)) is None or known.has_corners:
                continue
            figure, note = own.counts, ""
            if known.needs_probabilities and not predictions.has_probabilities:
                note = "the method gives no probabilities"
            elif known.needs_two_grades and answers.has_one_grade:
                note = ONE_GRADE
            elif (share := _as_share(metric, answers)) is not None:
                figure = own.take(share[0]).share(share[1][share[0]])
                note = "" if share[0].any() else "it has no {units} of those grades"
            else:
                figure = own.figure(*own.by_formula(known, answers), known.lower_is_better)
                low, high = known.clip((figure.low, figure.high))
                figure = figure._replace(low=low, high=high)
            yield metric, attribute, subgroup, *figure[:5], is_small, note


def _as_share(metric: str, predictions: Predictions) -> tuple[np.ndarray, np.ndarray] | None:
    """Return which rows the metric counts, and which rows are hits, or None if it is not a plain share."""
    if metric in ("ccr", "one_off"):
        allowed_error = 1 if metric == "one_off" else 0
        return np.ones(len(predictions.labels), bool), predictions.absolute_errors <= allowed_error
    if (cut := parse_cut_metric(metric)) is None:
        return None
    measure, rank = cut
    is_positive = predictions.labels >= rank
    return is_positive == (measure == "sensitivity"), is_positive == (predictions.predicted >= rank)
