"""Count the batches that this process has worked on, so that slow work can be told from work that is stuck."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")

_count = 0


def count_progress(batches: Iterable[Item]) -> Iterator[Item]:
    global _count
    for batch in batches:
        _count += 1
        yield batch


def progress_count() -> int:
    return _count
