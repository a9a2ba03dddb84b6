"""Find what is allowed in a dataset's splits, but probably not what the user wants."""

from collections.abc import Iterable

from orchestrator.sweep.split_settings import Splits
from trainables.data.inspection import distinct_test_parts
from trainables.data.samples import Samples
from trainables.data.splits import Split


def split_cautions(samples: Samples, classes: list[str], settings: Splits, splits: list[Split]) -> list[str]:
    messages = []
    if repeated := count_repeated_splits(samples, settings, splits):
        messages.append(
            f"it has too few groups or images for {settings.count} different splits. The number of "
            f"different test parts is only {settings.count - repeated}."
        )
    return messages


def count_repeated_splits(samples: Samples, settings: Splits, splits: Iterable[Split]) -> int:
    """Count the splits that were meant to have a test part of their own, but have that of an earlier split."""
    return 0 if settings.official else settings.count - distinct_test_parts(splits)
