"""Find what a reader of the results should know about a dataset's splits."""

from collections.abc import Iterable

import numpy as np

from analysis.errors import abbreviate_list
from orchestrator.planning.safe_splits import harmless_lean, mean_scored_rank
from orchestrator.sweep.split_settings import Splits
from trainables.data.inspection import distinct_test_parts
from trainables.data.samples import Samples
from trainables.data.splits.split import Split


def split_cautions(samples: Samples, classes: list[str], settings: Splits, splits: list[Split]) -> list[str]:
    if settings.official:
        return []
    messages = _describe_gaps(samples, classes, splits) if settings.folds else _describe_lean(samples, splits)
    if samples.folds and settings.repeats > 1:
        messages.append(
            f"its own folds are the same in all {settings.repeats} repeats, which only train them from new seeds. They "
            "count as one repeat, which supports no claim about new patients"
            f"{' and never lets `settle: precision` stop early' if settings.settle == 'precision' else ''}. "
            "For such a claim, let ordsweep draw the folds."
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
    """Say so if the scored images are of lower or higher classes than the dataset, which no rounding could prevent."""
    part = "test" if len(holdouts[0].test) else "validation"
    scored, overall = mean_scored_rank(samples, holdouts), samples.labels.mean()
    if abs(scored - overall) <= harmless_lean(samples):
        return []
    return [
        f"its {part} parts have a mean rank of {scored:.1f}, against {overall:.1f} in the whole dataset, because each "
        "must hold every class and whole groups. Cross-validation tests every image equally often: "
        "`splits: {folds: 5, repeats: 2}`."
    ]


def count_repeated_splits(samples: Samples, settings: Splits, splits: Iterable[Split]) -> int:
    """Count the splits that were meant to have a test part of their own, but have that of an earlier split."""
    return 0 if settings.official else settings.count - distinct_test_parts(splits)
