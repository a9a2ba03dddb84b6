"""Work out which rows of one test set are about the same image, and check that they agree.

A test set is one part of one dataset. Ids mean nothing outside it: two clinics may each have a patient 7.
"""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pandas as pd

from analysis.errors import InputError, abbreviate_list
from analysis.studies.design import is_resampled, read_design
from analysis.studies.from_predictions.rows import Run, codes_of, describe_run, first_positions, refuse_rows
from analysis.studies.from_predictions.without_ids import infer_images
from analysis.studies.parts import TEST_PART
from analysis.tables.cells import BLANKS

# Splits that each test more than this share of the images left too few for training to have been resampled.
LARGEST_TEST_SHARE = 0.9


@dataclass(frozen=True)
class Matched:
    """A test set's runs and images."""

    runs: dict[Run, np.ndarray]  # the positions of each run's rows
    image_of: np.ndarray  # numbers the image of each row
    ids: np.ndarray  # by image number
    groups: np.ndarray | None  # by image number; None if the patients are unknown


def match_images(rows: pd.DataFrame, labels: np.ndarray, ignored_columns: list[str], notes: list[str]) -> Matched:
    runs = rows.groupby(["split", "architecture", "method"], sort=False, observed=True).indices
    runs = dict(sorted(runs.items(), key=lambda run: run[1][0]))
    has_group_column = "group" in rows
    if has_group_column and (rows["group"] == "").all():
        rows = rows.drop(columns="group")
        notes.append(
            "The column group is empty, so the patients are unknown and there are no intervals. If each image is of "
            "a different patient, copy the images' ids into that column."
        )
    for role in (role for role in ("image", "group") if role in rows):
        _require_usable_ids(rows, role)

    image_of = pd.factorize(codes_of(rows["image"]) if "image" in rows else infer_images(rows, labels, runs, notes))[0]
    first_row = first_positions(image_of)
    ids = _names(rows["image"], first_row) if "image" in rows else ("row " + rows.index[first_row].astype(str))
    ids = np.asarray(ids, dtype=object)
    groups = _names(rows["group"], first_row) if "group" in rows else None if has_group_column else ids
    matched = Matched(runs, image_of, ids, groups)

    _require_one_value(rows, "label", labels, matched, first_row)
    if "group" in rows:
        _require_one_value(rows, "group", codes_of(rows["group"]), matched, first_row)
    _require_once_in_each_run(rows, matched, ignored_columns)
    rows_by_split = _require_same_images(rows, matched)
    _require_shared_splits(rows, runs, notes)
    _check_design(rows, matched, rows_by_split, notes)
    return matched


def _names(column: pd.Series, positions: np.ndarray) -> np.ndarray:
    return column.cat.categories.to_numpy()[codes_of(column)[positions]]


def _require_usable_ids(rows: pd.DataFrame, role: str) -> None:
    column = rows[role].cat.remove_unused_categories()
    names, codes = column.cat.categories.astype("str"), codes_of(column)
    refuse_rows(
        rows,
        names.str.lower().isin(BLANKS)[codes],
        lambda row: f"the {role} is missing" + (f" ({names[codes[row]]!r})" if names[codes[row]] else ""),
    )
    refuse_rows(
        rows,
        names.str.fullmatch(r"\d([.,]\d{1,5})?E\+\d\d")[codes],
        lambda row: f"the {role} is {names[codes[row]]}",
        "A spreadsheet has rounded these ids, so different ones may now look the same. Export them again as text.",
    )


def _require_one_value(
    rows: pd.DataFrame, role: str, values: np.ndarray, matched: Matched, first_row: np.ndarray
) -> None:
    earlier = first_row[matched.image_of]
    refuse_rows(
        rows,
        values != values[earlier],
        lambda row: (
            f"the image {matched.ids[matched.image_of[row]]!r} has the {role} {rows[role].iat[row]!r}, but in row "
            f"{rows.index[earlier[row]]} it has the {role} {rows[role].iat[earlier[row]]!r}"
        ),
        f"An image cannot have two {role}s. Its id must be the same in every run, and belong to no other image.",
    )


def _require_once_in_each_run(rows: pd.DataFrame, matched: Matched, ignored_columns: list[str]) -> None:
    earlier = np.empty(len(rows), np.int64)
    for run in matched.runs.values():
        numbers = pd.factorize(matched.image_of[run])[0]
        earlier[run] = run[first_positions(numbers)[numbers]]
    refuse_rows(
        rows,
        earlier != np.arange(len(rows)),
        lambda row: (
            f"{describe_run(rows, row)} has the image {matched.ids[matched.image_of[row]]!r} twice, here and in row "
            f"{rows.index[earlier[row]]}"
        ),
        "Delete rows that were copied by mistake."
        + (
            f" If one of the ignored columns ({abbreviate_list(ignored_columns)}) tells the runs apart, name it with "
            "--compare, --factors or --split, as in --split repeat,fold."
            if ignored_columns
            else " If the rows are of different runs, tell them apart in a column named method or split."
        ),
    )


def _require_same_images(rows: pd.DataFrame, matched: Matched) -> list[np.ndarray]:
    """Check that all runs of a split have the same images, and return the rows of each split's first run."""
    first_run: dict[str, np.ndarray] = {}
    lacking = np.full(len(rows), -1)  # for each row, a row of a run that lacks its image
    for (split, _, _), run in matched.runs.items():
        first = first_run.setdefault(split, run)
        for one, other in ((run, first), (first, run)):
            lacking[one[~np.isin(matched.image_of[one], matched.image_of[other])]] = other[0]
    _refuse_lacking(rows, matched, lacking, "Methods that were tested on different images cannot be compared.")
    return list(first_run.values())


def _refuse_lacking(rows: pd.DataFrame, matched: Matched, lacking: np.ndarray, advice: str) -> None:
    refuse_rows(
        rows,
        lacking >= 0,
        lambda row: (
            f"{describe_run(rows, row)} was tested on the image {matched.ids[matched.image_of[row]]!r}, but "
            f"{describe_run(rows, lacking[row])} was not"
        ),
        advice,
    )


def _require_shared_splits(rows: pd.DataFrame, runs: dict[Run, np.ndarray], notes: list[str]) -> None:
    """Refuse two methods that share no split. Some runs may be missing, as they are from an unfinished sweep."""
    splits_of: dict[str, dict[str, int]] = {}  # by method and split: the number of its first row
    for (split, _, method), run in runs.items():
        splits_of.setdefault(method, {}).setdefault(split, rows.index[run[0]])
    for pair in combinations(splits_of, 2):
        if splits_of[pair[0]].keys().isdisjoint(splits_of[pair[1]]):
            a, b = (
                f"{method} (split {abbreviate_list(splits_of[method], 5)}, from row {min(splits_of[method].values())})"
                for method in pair
            )
            raise InputError(
                f"{a} and {b} share no split, so they count as tested on different images. "
                "Runs on the same images need the same name for their split."
            )
    n_splits = len({split for split, _, _ in runs})
    if incomplete := [method for method, splits in splits_of.items() if len(splits) < n_splits]:
        notes.append(
            f"Some of the {n_splits} splits have no rows for {abbreviate_list(incomplete)}. "
            "Two methods are compared on the splits that both have."
        )


def _check_design(rows: pd.DataFrame, matched: Matched, rows_by_split: list[np.ndarray], notes: list[str]) -> None:
    """Look for signs that the splits are not what they will be taken for."""
    tested = [np.sort(matched.image_of[run]) for run in rows_by_split]
    if not is_resampled(read_design(tested)):
        if rows["part"].iat[0] == TEST_PART:
            notes.append(
                "All the rows of a run are taken to come from one trained model. If they are the pooled folds of a "
                "cross-validation, the intervals are too narrow: add a column named fold."
            )
        return
    if np.mean(list(map(len, tested))) > LARGEST_TEST_SHARE * len(matched.ids):
        lacking = np.full(len(matched.ids), -1)
        for run, images in zip(rows_by_split, tested, strict=True):
            lacking[np.setdiff1d(np.arange(len(lacking)), images)] = run[0]
        advice = "The splits test nearly the same images, but not quite. On a fixed test set, each needs every image."
        _refuse_lacking(rows, matched, lacking[matched.image_of], advice)


def count_divided_patients(matched: Matched) -> int:
    """Count the patients of whom a split tests only some images. Its training part then has the others."""
    if matched.groups is None:
        return 0
    patient_of = pd.factorize(matched.groups)[0]
    n_images = np.bincount(patient_of)
    is_divided = np.zeros(len(n_images), bool)
    for run in {split: run for (split, _, _), run in matched.runs.items()}.values():
        n_tested = np.bincount(patient_of[matched.image_of[run]], minlength=len(n_images))
        is_divided |= (n_tested > 0) & (n_tested < n_images)
    return int(is_divided.sum())
