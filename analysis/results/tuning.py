"""What the report says of tuning. It must say exactly what is independent of what."""

import pandas as pd

from analysis.errors import abbreviate_list
from analysis.results.results import TUNED_COLUMNS
from analysis.results.stored_plan import StoredTrial, Tuning


def chosen_values(trials: list[StoredTrial]) -> pd.DataFrame | None:
    rows = [(t.dataset, t.architecture, t.method, t.split, *item) for t in trials for item in t.tuned.items()]
    return pd.DataFrame(rows, columns=TUNED_COLUMNS, dtype=object) if rows else None


def describe_tuning(tuning: Tuning, trials: list[StoredTrial]) -> str:
    """`trials` are those that have finished."""
    untuned = dict.fromkeys(f"({trial.architecture}, {trial.method})" for trial in trials if not trial.tuned)
    budget = (
        f"Each (dataset, architecture, method){' with something to search' * bool(untuned)} was tuned on validation "
        f"{tuning.metric}, with up to {tuning.candidates} candidates{' and successive halving' * tuning.halving}"
    )
    independence = {
        "official_parts": "once, on the source's training and validation parts. No test image affected the choice.",
        "tuning_part": f"once, on {tuning.share or 0:.0%} of the images that are in no test part. No test image "
        "affected the choice. The results are those of these values, and leave out the luck of the search.",
        "each_split": "anew on each split's training and validation parts. A split's test images did not affect its "
        "own choice, though they took part in other splits' choices. The results are those of each method with its "
        "search.",
    }
    unequal = f" The budgets are not equal: there was no search for {abbreviate_list(untuned, 20)}." if untuned else ""
    return f"{budget}, {independence[tuning.sees]}{unequal}"
