"""Find and drop the cases that are copies of each other, whatever the format, compression and tags of their files."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from trainables.data.patients import name_patients
from trainables.data.samples import PARTS, Samples
from trainables.data.source import Dropped
from trainables.data.splits.split import Split


def duplicate_sets(samples: Samples) -> list[list[int]]:
    """Return a list of rows for each whole case that occurs more than once.

    Sets whose grades differ come first, and next those that cross the official split.
    """
    rows_by_key = defaultdict(list)
    for row, key in enumerate(samples.copy_keys or []):
        rows_by_key[key].append(row)
    sets = [rows for rows in rows_by_key.values() if len(rows) > 1]
    return sorted(sets, key=lambda rows: (not grades_differ(samples, rows), not crosses_parts(samples, rows)))


def sharing_sets(samples: Samples) -> list[list[int]]:
    """Return the sets of rows that have an image in common, whether or not they are copies as a whole."""
    rows_by_key = defaultdict(list)
    for row in range(len(samples)):
        for key in dict.fromkeys(samples.keys_of(row)):
            rows_by_key[key].append(row)
    return [list(rows) for rows in sorted({tuple(rows) for rows in rows_by_key.values() if len(rows) > 1})]


def copied_share(samples: Samples, splits: Iterable[Split]) -> float | None:
    """Return the mean share of the splits' scored cases that have an image in common with one seen in training."""
    sharing = np.unique([row for rows in sharing_sets(samples) for row in rows])
    shares = []
    for split in splits if samples.digests else ():
        scored, seen = (samples.take(np.intersect1d(rows, sharing)) for rows in (split.scored, split.seen))
        shares.append(scored.has_copy_in(seen).sum() / len(split.scored))
    return float(np.mean(shares)) if shares else None


def grades_differ(samples: Samples, rows: list[int]) -> bool:
    return len(set(samples.labels[rows])) > 1


def crosses_parts(samples: Samples, rows: list[int]) -> bool:
    return samples.parts is not None and len({samples.parts[row] for row in rows}) > 1


def without_copies(samples: Samples) -> tuple[list[int], Samples, list[Dropped]]:
    """Return the rows that remain, their samples, and an account of the others.

    Of copies with one grade, one remains. It is an official test image if there is one, so that the test part stays as
    it was published. Of copies with different grades none remains, since nothing says which is right.
    """
    reasons: dict[int, str] = {}
    original = "a case" if samples.files else "an image"
    for rows in duplicate_sets(samples):
        if grades_differ(samples, rows):
            reasons |= dict.fromkeys(rows, "it has a copy with another grade")
        else:
            kept = max(rows, key=lambda row: PARTS.index(samples.parts[row]) if samples.parts else 0)
            reasons |= {row: f"it is a copy of {original} that is kept" for row in rows if row != kept}
    if samples.groups:  # Two names that share an image are one patient, which would no longer show without the copy.
        samples = replace(samples, groups=name_patients(samples).tolist())
    remaining = [row for row in range(len(samples)) if row not in reasons]
    return remaining, samples.take(remaining), [Dropped(samples.ids[row], reason) for row, reason in reasons.items()]
