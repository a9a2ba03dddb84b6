"""Find the sets of images that are not independent of each other: those of one patient, and the copies of one image.

Such a set is a *unit*. Splits keep each unit in one part, and the report's intervals treat it as one patient.
"""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from trainables.data.samples import Samples


def find_units(samples: Samples) -> np.ndarray:
    """Return the number of the unit to which each image belongs.

    Two images are in the same unit if they have the same group or the same pixels, or are connected by a chain of such
    images.
    """
    rows = np.arange(len(samples))
    linked_rows = [rows]
    for column in (samples.groups, samples.copy_keys):
        if column is not None:
            first_row: dict[str, int] = {}
            linked_rows.append(np.array([first_row.setdefault(value, row) for row, value in enumerate(column)]))
    links = (np.tile(rows, len(linked_rows)), np.concatenate(linked_rows))
    return connected_components(coo_array((np.ones(len(links[0])), links)), directed=False)[1]


def name_units(samples: Samples) -> np.ndarray:
    """Return a name for each image's unit: its group, or the image's own id if the dataset has no groups.

    If copies of an image join several groups or ids into one unit, it takes the name that comes first in sorted order.
    """
    names, name_of = np.unique(samples.groups or samples.ids, return_inverse=True)
    unit_of = find_units(samples)
    first_name = np.full(unit_of.max() + 1, len(names))
    np.minimum.at(first_name, unit_of, name_of)
    return names[first_name[unit_of]]
