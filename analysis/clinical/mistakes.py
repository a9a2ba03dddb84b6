"""Find each method's worst errors, and the images whose labels all methods contradict."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from analysis.clinical.pooled import Pooled
from analysis.scoring.predictions import Predictions

ERROR_COLUMNS = ["image", "group", "label", "prediction", "grades_off", "answers", "number"]
SUSPECT_COLUMNS = ["image", "group", "label", "prediction", "grades_off", "models", "answers", "number"]
ERRORS_LISTED = 20


def typical_errors(pooled: Pooled, predictions: Predictions, numbers: np.ndarray) -> pd.DataFrame:
    """Return each image's median error in ranks over a cell's runs, for the images that it gets wrong.

    `numbers` stand for the images on the page, which shows no name.
    """
    ids, patients = predictions.ids, predictions.patients
    doubt = np.zeros(len(ids))
    if predictions.has_probabilities:
        doubt = 1 - predictions.probabilities[np.arange(len(ids)), predictions.labels]
    answers = pd.DataFrame(
        {"error": predictions.predicted - predictions.labels, "doubt": doubt, "row": np.arange(len(ids))}
    )
    by_image = answers.groupby(pooled.image).agg(
        error=("error", "median"), doubt=("doubt", "mean"), row=("row", "first"), answers=("row", "size")
    )
    wrong = by_image[by_image.error.abs() >= 1]
    return wrong.assign(
        error=np.trunc(wrong.error).astype(int),
        image=ids[wrong.row],
        number=numbers[wrong.row],
        group="" if patients is None else patients[wrong.row],
        rank=predictions.labels[wrong.row],
    )


def worst_errors(typical: pd.DataFrame, classes: Sequence[str]) -> pd.DataFrame:
    """Return the images that are the most grades off.

    Of those equally far off, the most confident errors come first.
    """
    return _named(typical, classes).head(ERRORS_LISTED)[ERROR_COLUMNS]


def smallest_suspicious_error(n_classes: int) -> int:
    """Return how many grades off every method must be. Graders differ by one grade too often for that to mean much."""
    return 1 if n_classes == 2 else max(2, round(n_classes / 5))


def suspicious_errors(typical: pd.DataFrame, n_classes: int) -> pd.DataFrame:
    return typical[typical.error.abs() >= smallest_suspicious_error(n_classes)]


def suspect_labels(suspicious_of_cells: Sequence[pd.DataFrame], classes: Sequence[str]) -> pd.DataFrame:
    """Return the images that are among every cell's suspicious errors, and on the same side of their label."""
    errors = pd.concat(suspicious_of_cells)
    summaries = {"error": "median", "doubt": "mean", "answers": "sum"} | dict.fromkeys(
        ["group", "rank", "number"], "first"
    )
    by_side = errors.groupby(["image", errors.error > 0])
    agreed = by_side.agg(summaries).assign(models=by_side.size()).droplevel(1).reset_index()
    agreed = agreed[agreed.models == len(suspicious_of_cells)]
    return _named(agreed.assign(error=np.trunc(agreed.error).astype(int)), classes)[SUSPECT_COLUMNS]


def _named(errors: pd.DataFrame, classes: Sequence[str]) -> pd.DataFrame:
    names = np.array(classes, dtype=object)
    named = errors.assign(
        label=names[errors["rank"]], prediction=names[errors["rank"] + errors.error], grades_off=errors.error.abs()
    )
    return named.sort_values(["grades_off", "doubt", "image"], ascending=[False, False, True])
