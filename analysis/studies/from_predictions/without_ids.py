"""Tell which rows are about the same image in a table that has no ids of images, or refuse to guess."""

import numpy as np
import pandas as pd

from analysis.errors import InputError, pluralize
from analysis.studies.from_predictions.rows import Run, codes_of, describe_run, first_positions, refuse_rows

ADD_IMAGE = "Add a column named image, with an id for each image."


def infer_images(rows: pd.DataFrame, labels: np.ndarray, runs: dict[Run, np.ndarray], notes: list[str]) -> np.ndarray:
    """Return a key for each row's image in a table without ids, if that can be done without risk to the intervals."""
    if len(runs) == 1:
        return np.arange(len(rows))
    if "group" in rows:
        return _match_by_patient(rows, labels, runs)
    if len({split for split, _, _ in runs}) > 1:
        raise InputError(
            f"without ids of images or patients, it is unknown which splits tested the same ones. {ADD_IMAGE}"
        )
    notes.append("The table has no column named image. The methods' rows are matched in order, as their labels agree.")
    return _match_in_order(rows, labels, runs)


def _match_in_order(rows: pd.DataFrame, labels: np.ndarray, runs: dict[Run, np.ndarray]) -> np.ndarray:
    first, *others = runs.values()
    keys = np.empty(len(rows), np.int64)
    keys[first] = np.arange(len(first))
    for run in others:
        if len(run) != len(first):
            raise InputError(
                f"{describe_run(rows, first[0])} has {pluralize(len(first), 'row')} from row {rows.index[first[0]]} "
                f"on, but {describe_run(rows, run[0])} has {len(run):,} from row {rows.index[run[0]]} on, so they "
                f"were tested on different images. {ADD_IMAGE}"
            )
        keys[run] = keys[first]
    refuse_rows(
        rows,
        labels != labels[first][keys],
        lambda row: f"its label differs from that in row {rows.index[first[keys[row]]]}, the same place in another run",
        f"The methods were tested on different images, or their rows are in different orders. {ADD_IMAGE}",
    )
    # Equal sequences of labels show that the images are in the same order, unless the rows were sorted by label.
    counts = np.bincount(labels[first])
    changes_if_shuffled = len(first) - (counts**2).sum() / len(first)
    if np.count_nonzero(np.diff(labels[first])) < max(changes_if_shuffled / 4, np.count_nonzero(counts)):
        raise InputError(
            f"the rows are sorted by label, so nothing shows that the methods' images are in one order. {ADD_IMAGE}"
        )
    return keys


def _match_by_patient(rows: pd.DataFrame, labels: np.ndarray, runs: dict[Run, np.ndarray]) -> np.ndarray:
    """Number each patient's images in the order of their labels.

    The statistics leave out whole patients, so it does not matter which of a patient's images is matched with which.
    """
    patient_of, keys = pd.factorize(codes_of(rows["group"]))[0], np.empty(len(rows), np.int64)
    images_in_run = np.empty(len(rows), np.int64)
    for run in runs.values():
        in_order = run[np.argsort(labels[run], kind="stable")]
        by_patient = pd.Series(patient_of[in_order]).groupby(patient_of[in_order])
        keys[in_order] = patient_of[in_order] * len(rows) + by_patient.cumcount()
        images_in_run[in_order] = by_patient.transform("size")
    # A row is compared with the first of its image, or with the first of its patient if the counts of images differ.
    earlier = first_positions(patient_of)[patient_of]
    image_of = pd.factorize(keys)[0]
    earlier = np.where(images_in_run == images_in_run[earlier], first_positions(image_of)[image_of], earlier)
    refuse_rows(
        rows,
        (images_in_run != images_in_run[earlier]) | (labels != labels[earlier]),
        lambda row: (
            f"the group {rows['group'].iat[row]!r} has different images or labels for {describe_run(rows, row)} than "
            f"for {describe_run(rows, earlier[row])} (row {rows.index[earlier[row]]})"
        ),
        f"Without ids of images, every run that tests a patient must test all of their images. {ADD_IMAGE}",
    )
    return keys
