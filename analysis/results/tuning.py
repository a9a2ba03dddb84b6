"""Describe a sweep's tuning for the report: the settings that it chose, and the images that it used to choose them.

The wording must be exact, because readers rely on it to judge whether test images could have influenced a choice.
"""

import pandas as pd

from analysis.errors import abbreviate_list
from analysis.results.results import TUNED_COLUMNS
from analysis.results.stored_plan import StoredTrial, Tuning


def chosen_values(trials: list[StoredTrial]) -> pd.DataFrame | None:
    """Return the table for tuned.csv, with a row for each trial and tuned setting, or None if nothing was tuned."""
    rows = [(t.dataset, t.architecture, t.method, t.split, *item) for t in trials for item in t.tuned.items()]
    return pd.DataFrame(rows, columns=TUNED_COLUMNS, dtype=object) if rows else None


def describe_tuning(tuning: Tuning, trials: list[StoredTrial]) -> str:
    """Return the report's note on how the settings were tuned. `trials` are the trials that have finished."""
    untuned = dict.fromkeys(f"({trial.architecture}, {trial.method})" for trial in trials if not trial.tuned)
    budget = (
        "Settings were tuned separately for each combination of dataset, architecture and method"
        f"{' that had a setting to tune' if untuned else ''}. Each search tried up to {tuning.candidates} candidate "
        f"settings, and chose the one with the best {tuning.metric} on validation images"
        f"{', dropping weak candidates after shorter trainings (successive halving)' if tuning.halving else ''}."
    )
    independence = {
        "official_parts": (
            "The search was done once, on the training and validation images of the dataset's official split. "
            "No test image affected the choice."
        ),
        "tuning_part": (
            f"The search was done once, on {tuning.share or 0:.0%} of the images, which are never used for testing. "
            "No test image affected the choice. The results describe the chosen settings, and do not show how much "
            "they would vary if the search were repeated."
        ),
        "each_split": (
            "The search was done anew on each split, with that split's training and validation images. A split's test "
            "images did not affect its own choice, though they took part in the choices for other splits. The results "
            "describe each method together with its search, and not one fixed choice of settings."
        ),
    }
    unequal = f" The tuning effort was not equal: there was no search for {abbreviate_list(untuned, 20)}."
    return f"{budget} {independence[tuning.sees]}{unequal if untuned else ''}"
