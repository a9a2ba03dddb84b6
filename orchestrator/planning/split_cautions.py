"""Find what is allowed in a dataset's splits, but probably not what the user wants."""

from collections.abc import Iterable

import numpy as np

from orchestrator.sweep.split_settings import Splits
from trainables.data.inspection import distinct_test_parts
from trainables.data.samples import Samples
from trainables.data.splits import Split

# A test part leans if its mean class is further than this from the dataset's, in standard deviations of the classes.
MAX_LEAN = 0.1


def split_cautions(samples: Samples, classes: list[str], settings: Splits, splits: list[Split]) -> list[str]:
    messages = []
    if repeated := count_repeated_splits(samples, settings, splits):
        messages.append(
            f"it has too few groups or images for {settings.count} different splits. The number of "
            f"different test parts is only {settings.count - repeated}."
        )
    if not settings.official and not settings.folds:
        messages += _describe_lean(samples, splits)
    return messages


def _describe_lean(samples: Samples, holdouts: list[Split]) -> list[str]:
    """Warn if the scored images are of lower or higher classes than the dataset, on average over the holdouts."""
    part = "test" if len(holdouts[0].test) else "validation"
    scored, overall = (
        np.mean([samples.labels[getattr(split, part)].mean() for split in holdouts]),
        samples.labels.mean(),
    )
    if abs(scored - overall) <= MAX_LEAN * samples.labels.std():
        return []
    return [
        f"its {part} parts lean towards the {'low' if scored < overall else 'high'} classes: their mean rank is "
        f"{scored:.1f}, against {overall:.1f} in the whole dataset. Its classes are small, and every holdout rounds "
        "their shares in the same way. Cross-validation tests every image equally often: "
        "`splits: {folds: 5, repeats: 2}`."
    ]


def count_repeated_splits(samples: Samples, settings: Splits, splits: Iterable[Split]) -> int:
    """Count the splits that were meant to have a test part of their own, but have that of an earlier split."""
    return 0 if settings.official else settings.count - distinct_test_parts(splits)
