"""Keep a scored image's copies and its patient's other images out of training, where the dataset gives the parts.

The scored part stays whole, so that its results can be compared with published ones. Random splits need none of this,
because they keep each unit in one part.
"""

import numpy as np

from analysis.errors import InputError, abbreviate_list


class UnavoidableLeak(InputError):
    """A given split leaks so much that no network can be trained without the leak."""


def shares_no_unit(unit_of: np.ndarray, scored: np.ndarray) -> np.ndarray:
    """Return a mask of the images whose unit has none of the `scored` images, which are given as rows or as a mask."""
    return ~np.isin(unit_of, unit_of[scored])


def require_every_class(labels: np.ndarray, remaining: np.ndarray, classes: list[str], where: str, remedy: str) -> None:
    """Raise `UnavoidableLeak` if taking out the leaks has left some class without a training image."""
    if absent := [repr(classes[label]) for label in np.setdiff1d(labels, labels[remaining])]:
        raise UnavoidableLeak(
            f"in {where}, every training image of class {abbreviate_list(absent)} is a copy of a scored image or "
            f"shares its patient. {remedy} to have the splits drawn by patient. To keep the given split and have the "
            "report state its leak, set `grouped: false` under `splits`."
        )
