"""Find each case's patient, and keep the patients of scored cases out of training.

A patient's cases are those of one group, together with any that have an image in common with them. Without groups, each
case starts as a patient of its own. Splits keep each patient in one part, and the report's intervals count patients.
"""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from analysis.errors import InputError, abbreviate_list
from trainables.data.samples import Samples


class UnavoidableLeak(InputError):
    """A given split leaks so much that no network can be trained without the leak."""


def find_patients(samples: Samples) -> np.ndarray:
    """Return the number of each case's patient.

    Two cases have the same patient if they have the same group or an image in common, or are connected by a chain of
    such cases.
    """
    links = [(row, row) for row in range(len(samples))]
    first_of_group: dict[str, int] = {}
    links += [(row, first_of_group.setdefault(group, row)) for row, group in enumerate(samples.groups or ())]
    first_with_key: dict[str, int] = {}
    for row, key in enumerate(samples.copy_keys or ()):
        keys = samples.keys_of(row) if samples.file_hashes else [key]
        links += [(row, first_with_key.setdefault(each, row)) for each in keys]
    return connected_components(coo_array((np.ones(len(links)), tuple(np.transpose(links)))), directed=False)[1]


def name_patients(samples: Samples) -> np.ndarray:
    """Return a name for each case's patient: its group, or the case's own id if the dataset has no groups.

    If copies of an image join several groups or ids, the patient takes the name that comes first in sorted order.
    """
    names, name_of = np.unique(samples.groups or samples.ids, return_inverse=True)
    patient_of = find_patients(samples)
    first_name = np.full(patient_of.max() + 1, len(names))
    np.minimum.at(first_name, patient_of, name_of)
    return names[first_name[patient_of]]


def shares_no_patient(patient_of: np.ndarray, scored: np.ndarray) -> np.ndarray:
    """Return a mask of the images whose patient has none of the `scored` images, which are rows or a mask."""
    return ~np.isin(patient_of, patient_of[scored])


def require_every_class(labels: np.ndarray, remaining: np.ndarray, classes: list[str], where: str, remedy: str) -> None:
    """Raise `UnavoidableLeak` if taking out the leaks has left some class without a training image."""
    if absent := [repr(classes[label]) for label in np.setdiff1d(labels, labels[remaining])]:
        raise UnavoidableLeak(
            f"in {where}, every training image of class {abbreviate_list(absent)} is a copy of a scored image or "
            f"shares its patient. {remedy} to have the splits drawn by patient. To keep the given split and have the "
            "report state its leak, set `grouped: false` under `splits`."
        )
