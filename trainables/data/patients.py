"""Find each case's patient, and keep the patients of scored cases out of training.

A patient's cases are those of one group, together with any that have an image in common with them. Without groups, each
case starts as a patient of its own. Splits keep each patient in one part, and the report's intervals count patients.
"""

from itertools import chain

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
    rows = np.arange(len(samples))
    # Each column gives some values, and the row that has each. Rows are linked to the first one with the same value.
    columns = [(rows, column) for column in (samples.groups, samples.copy_keys) if column]
    if samples.file_hashes:
        keys = list(map(samples.keys_of, range(len(samples))))
        columns.append((rows.repeat(list(map(len, keys))), list(chain.from_iterable(keys))))
    starts, ends = [rows], [rows]
    for owners, values in columns:
        first: dict[str, int] = {}
        starts.append(owners)
        ends.append(owners[[first.setdefault(value, position) for position, value in enumerate(values)]])
    links = np.concatenate(starts), np.concatenate(ends)
    return connected_components(coo_array((np.ones(len(links[0])), links)), directed=False)[1]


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


def require_every_class(samples: Samples, remaining: np.ndarray, classes: list[str], where: str, remedy: str) -> None:
    """Raise `UnavoidableLeak` if taking out the leaks has left some class without a training case."""
    labels, unit = samples.labels, samples.unit
    if absent := [repr(classes[label]) for label in np.setdiff1d(labels, labels[remaining])]:
        raise UnavoidableLeak(
            f"in {where}, every training {unit} of class {abbreviate_list(absent)} has a copy of a scored image or "
            f"shares its patient. {remedy} to have the splits drawn by patient. To keep the given split and have the "
            "report state its leak, set `grouped: false` under `splits`."
        )
