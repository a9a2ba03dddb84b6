"""Show what would be deleted, ask, and then delete no more than was shown."""

import shutil
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from orchestrator.store.storage import size_on_disk


@dataclass(frozen=True)
class Deletion:
    """One kind of thing that is deleted, or would be."""

    what: str
    count: int
    disk_bytes: int


Confirm = Callable[[list[Deletion]], bool]


class Item(NamedTuple):
    """One thing that could be deleted."""

    what: str  # its kind, in the plural, as the user is told; empty for a step that is not worth telling
    key: str  # This tells it from every other item.
    disk_bytes: int
    delete: Callable[[], object]


def path_item(what: str, path: Path) -> Item:
    def delete() -> None:
        if path.is_dir():
            # A packed dataset is taken to be whole if its folder exists, so the folder goes at once.
            shutil.rmtree(path.rename(path.with_name(f"{path.name}.partial")))
        else:
            path.unlink(missing_ok=True)

    return Item(what, str(path), size_on_disk(path), delete)


def delete_if_confirmed(
    survey: Callable[[], AbstractContextManager[list[Item]]], dry_run: bool, confirm: Confirm | None
) -> list[Deletion]:
    """Return what was deleted, or with `dry_run` what would be.

    `survey` finds the items and holds the locks that keep them unused. It is called again after the question, so that
    no lock is held while a user thinks, and nothing goes that has come into use meanwhile.
    """
    agreed = None
    if dry_run or confirm:
        with survey() as shown:
            summary = _summarize(shown)
        if dry_run:
            return summary
        if not (shown and confirm and confirm(summary)):
            return []
        agreed = {item.key for item in shown}
    with survey() as items:
        for item in (deleted := [item for item in items if agreed is None or item.key in agreed]):
            item.delete()
    return _summarize(deleted)


def _summarize(items: list[Item]) -> list[Deletion]:
    sizes = defaultdict(list)
    for item in items:
        sizes[item.what].append(item.disk_bytes)
    return [Deletion(what, len(each), sum(each)) for what, each in sizes.items() if what]
