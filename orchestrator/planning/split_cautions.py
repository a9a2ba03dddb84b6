"""Find what is allowed in a dataset's splits, but probably not what the user wants."""

from collections.abc import Iterable

import numpy as np

from analysis.errors import abbreviate_list
from orchestrator.sweep.split_settings import Splits
from trainables.data.inspection import distinct_test_parts, leaked_share
from trainables.data.samples import Samples
from trainables.data.splits import Split

# A test part leans if its mean class is further than this from the dataset's, in standard deviations of the classes.
MAX_LEAN = 0.1
HARMLESS_LEAN = 0.25  # in ranks. A test part of a few images leans this far through any rounding.


def split_cautions(samples: Samples, classes: list[str], settings: Splits, splits: list[Split]) -> list[str]:
    messages = []
    if samples.folds and not settings.official:
        messages += _describe_own_folds(samples, settings, splits)
    elif repeated := count_repeated_splits(samples, settings, splits):
        messages.append(
            f"it has too few groups or images for {settings.count} different splits. The number of "
            f"different test parts is only {settings.count - repeated}."
        )
    if not settings.official:
        messages += _describe_gaps(samples, classes, splits) if settings.folds else _describe_lean(samples, splits)
    return messages


def _describe_own_folds(samples: Samples, settings: Splits, splits: list[Split]) -> list[str]:
    messages = []
    if settings.repeats > 1:
        messages.append(
            f"its own folds are the same in all {settings.repeats} repeats, which only train them from new seeds. They "
            "count as one repeat, which supports no claim about new patients"
            f"{' and never lets `settle: precision` stop early' if settings.settle == 'precision' else ''}. "
            "For such a claim, let ordsweep draw the folds."
        )
    if leak := leaked_share(samples.groups, splits):
        messages.append(
            f"its own folds divide some groups: {100 * leak:.3g}% of the test images have a group, such as a patient, "
            "that also has images in another fold. The results are likely to be too optimistic."
        )
    return messages


def _describe_gaps(samples: Samples, classes: list[str], folds: list[Split]) -> list[str]:
    """Warn if a fold lacks a class. That can happen to a dataset's own folds, or if few groups hold many classes."""
    fewest = np.min([np.bincount(samples.labels[split.test], minlength=samples.n_classes) for split in folds], axis=0)
    if not (absent := [repr(classes[label]) for label in np.flatnonzero((fewest == 0) & (samples.counts > 0))]):
        return []
    return [
        f"some folds have no image of class {abbreviate_list(absent)}. In those folds, a metric that looks at each "
        "class, such as `amae`, covers only the other classes."
    ]


def _describe_lean(samples: Samples, holdouts: list[Split]) -> list[str]:
    """Warn if the scored images are of lower or higher classes than the dataset, on average over the holdouts."""
    part = "test" if len(holdouts[0].test) else "validation"
    scored, overall = (
        np.mean([samples.labels[getattr(split, part)].mean() for split in holdouts]),
        samples.labels.mean(),
    )
    if abs(scored - overall) <= max(MAX_LEAN * samples.labels.std(), HARMLESS_LEAN):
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
