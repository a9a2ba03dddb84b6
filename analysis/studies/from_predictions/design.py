"""Say which run, part, image and patient each row belongs to, and leave out the rows that are not test results."""

import re
from collections.abc import Callable, Sequence
from itertools import chain

import numpy as np
import pandas as pd

from analysis.errors import InputError, abbreviate_list, pluralize, raise_if_problems
from analysis.studies.from_predictions.roles import Roles, require_one_patient_column
from analysis.studies.from_predictions.rows import codes_of, refuse_rows
from analysis.studies.levels import choose_spellings
from analysis.studies.parts import TEST_PART, VALIDATION_PART
from analysis.studies.study import FACTORS
from analysis.tables.cells import comparable, is_blank, normalize_name
from analysis.tables.patients import PATIENT, PERSON, patient_problems, similar_names

TRAINING_PART = "training"
# Only whole names are matched, because an external set may well be called "external validation".
PART_NAMES = {
    TRAINING_PART: r"train(ing|ed)?( ?(set|data|val|\d+))?",
    VALIDATION_PART: r"(val|valid|validate|validation|dev|tune|tuning)( ?(set|data|\d+))?",
    TEST_PART: r"test(ing)?( ?(set|data))?",
}
UNNAMED = {"architecture": "unnamed", "method": "model", "split": "0", "part": TEST_PART}
MAX_RUNS = 50_000
MAX_ARMS, MIN_IMAGES_IN_AN_ARM = 5, 10
OTHER_PREFIX = "other: "  # It keeps any further column, such as an attribute, apart from those of the roles.


def name_rows(table: pd.DataFrame, roles: Roles, default_dataset: str, notes: list[str]) -> pd.DataFrame:
    """Return the rows with each column under the name of its role.

    The columns dataset, architecture, method, split and part are always present. Probabilities keep their own names.
    """
    columns_of = _with_part_column(table, roles)
    if renamed := [
        f"the {'patient' if role == 'group' else role} from {' and '.join(columns)}"
        for role, columns in columns_of.items()
        if list(map(normalize_name, columns)) != [role]
    ]:
        notes.append(f"The report takes {abbreviate_list(renamed)}.")
    if ignored := [name for name in roles.ignored if [name] != columns_of.get("part")]:
        notes.append(f"These columns are ignored: {abbreviate_list(ignored, 20)}.")
    rows = table.reindex(columns=roles.probabilities)
    for role in ("label", "prediction", "image", "group"):
        if role in columns_of:
            rows[role] = table[columns_of[role][0]]
    for name in (*roles.attributes, *roles.maybe_predictions, *roles.maybe_patients):
        rows[OTHER_PREFIX + name] = table[name]
    for role, default in (UNNAMED | {"dataset": default_dataset}).items():
        # A column that is empty throughout says as little as one that is absent.
        levels = [_read_levels(table, name, notes) for name in columns_of.get(role, []) if (table[name] != "").any()]
        rows[role] = _joined(levels) if levels else pd.Categorical.from_codes(np.zeros(len(rows), np.int8), [default])
    rows["part"] = _renamed(rows["part"], lambda name: _usual_part(name) or name)
    if (n_runs := rows.groupby([*FACTORS, "split", "part"], observed=True).ngroups) > MAX_RUNS:
        raise InputError(
            f"its datasets, architectures, methods, splits and parts make {n_runs:,} runs; the limit is {MAX_RUNS:,}"
        )
    return rows


def _usual_part(name: str) -> str | None:
    return next((part for part, pattern in PART_NAMES.items() if re.fullmatch(pattern, normalize_name(name))), None)


def _with_part_column(table: pd.DataFrame, roles: Roles) -> dict[str, list[str]]:
    """Return the columns of each role. Many programs write train or test in a column named split, which is the part."""
    columns_of = dict(roles.text)
    for column in (*roles.text.get("split", []), *roles.maybe_parts):
        names = table[column].cat.categories
        if not (parts := set(filter(None, map(_usual_part, names)))):
            continue
        columns_of["split"] = [name for name in columns_of.get("split", []) if name != column]
        if "part" in columns_of and parts == {TEST_PART} and len(names) == 1:
            continue
        if "part" in columns_of or any(name.isdecimal() for name in names):
            raise InputError(
                f"the column {column!r} holds {abbreviate_list(names)}, so it is unclear which rows are test results. "
                "Put train, validation or test in a column named part, and only the split's number in split."
            )
        columns_of["part"] = [column]
    return {role: columns for role, columns in columns_of.items() if columns}


def _read_levels(table: pd.DataFrame, column: str, notes: list[str]) -> pd.Categorical:
    refuse_rows(table, table[column] == "", lambda _: f"{column!r} is empty")
    return _renamed(table[column], choose_spellings(table[column].cat.categories, column, notes).__getitem__)


def _renamed(column: pd.Series, rename: Callable[[str], str]) -> pd.Categorical:
    """Rename a column's categories, and merge those that get the same name."""
    codes, names = pd.factorize(column.cat.categories.map(rename))
    return pd.Categorical.from_codes(codes[codes_of(column)], names)


def _joined(columns: list[pd.Categorical]) -> pd.Categorical:
    """Join columns cell by cell, so that repeat 1 and fold 3 become "1/3"."""
    if len(columns) == 1:
        return columns[0]
    first, rest = columns[0], _joined(columns[1:])
    codes, pairs = pd.factorize(first.codes.astype(np.int64) * len(rest.categories) + rest.codes)
    names = first.categories[pairs // len(rest.categories)] + "/" + rest.categories[pairs % len(rest.categories)]
    if not names.is_unique:
        raise InputError(f"the name {names[names.duplicated()][0]!r} has two meanings. Remove the slashes from names.")
    return pd.Categorical.from_codes(codes, names)


def without_labels(
    rows: pd.DataFrame, dropped: Sequence[str | int]
) -> tuple[pd.DataFrame, dict[tuple[str, str], dict[str, int]]]:
    """Leave out the rows with these labels. Also count the images that this takes from each dataset and part."""
    unwanted = {comparable(str(label)) for label in dropped}
    is_dropped = np.array([comparable(cell) in unwanted for cell in rows["label"].cat.categories])[
        codes_of(rows["label"])
    ]
    if is_dropped.all():
        raise InputError("--drop-labels leaves no rows")
    reason, exclusions = f"the label is {abbreviate_list(dropped, separator=' or ')}", {}
    for key, own in rows[is_dropped & ~_is_unscored(rows)].groupby(["dataset", "part"], observed=True):
        if "image" in own:
            count = own["image"].nunique()
        else:  # Every run that tests a patient has all of their images.
            patient = ["group"] if "group" in own else ["dataset"]
            in_each_run = own.groupby([*patient, "split", "architecture", "method"], observed=True).size()
            count = in_each_run.groupby(patient, observed=True).max().sum()
        exclusions[key] = {reason: int(count)}
    return rows[~is_dropped], exclusions


def _is_unscored(rows: pd.DataFrame) -> pd.Series:
    """Mark the training rows, and the validation rows of the datasets that have test rows."""
    return (rows["part"] == TRAINING_PART) | ((rows["part"] == VALIDATION_PART) & _dataset_has(rows, TEST_PART))


def _has_own_patients(rows: pd.DataFrame) -> pd.Series:
    """Mark the rows of external sets. Beside training rows and no test rows, any part may be the test part."""
    lacks_test_part = _dataset_has(rows, TRAINING_PART) & ~_dataset_has(rows, TEST_PART)
    return ~rows["part"].isin(list(PART_NAMES)) & ~lacks_test_part


def _dataset_has(rows: pd.DataFrame, part: str) -> pd.Series:
    return rows["dataset"].isin(rows["dataset"][rows["part"] == part].unique())


def rows_in_use(
    rows: pd.DataFrame, has_probabilities: bool, notes: list[str]
) -> tuple[pd.DataFrame, dict[tuple[str, str], str]]:
    """Leave out training rows. Validation rows beside test rows are not scored, but stay if they can be fitted on.

    Also return a clause for each part on which a run was scored on patients or images that it had learnt from.
    """
    left_out, is_validation = _is_unscored(rows), rows["part"] == VALIDATION_PART
    if left_out.all():
        raise InputError("every row is of the training part, and scores on training images say nothing about new ones")
    if len(without_test := rows["dataset"][is_validation & ~left_out].unique()):
        notes.append(
            f"There are no test rows for {abbreviate_list(without_test)}, so the validation rows are scored. If those "
            "images helped to choose an epoch or a setting, the scores are too good."
        )
    if not left_out.any():
        return rows, {}
    notes.append(f"The scores leave out {pluralize(left_out.sum(), 'row')} of training or validation images.")
    overlaps = {}
    if unit := next((role for role in ("group", "image") if role in rows), None):
        is_named, key = rows[unit] != "", [*FACTORS, "split", unit]
        used = rows.loc[left_out & is_named, key].drop_duplicates()
        scored = rows.loc[~left_out & ~_has_own_patients(rows) & is_named, [*key, "part"]].drop_duplicates()
        n_scored, n_used = (
            each.groupby(["dataset", "part"], observed=True)[unit].nunique() for each in (scored, used.merge(scored))
        )
        overlaps = {
            test_set: f"the rows for training or validation have {count:,} of the "
            + pluralize(n_scored[test_set], "scored patient" if unit == "group" else "scored image")
            for test_set, count in n_used.items()
        }
    can_be_fitted_on = is_validation & has_probabilities & ~rows["dataset"].isin([name for name, _ in overlaps])
    return rows[~left_out | can_be_fitted_on], overlaps


def _has_few_values(column: pd.Series, rows: pd.DataFrame) -> bool:
    """Return whether a column seems to name the arms of a study, or sides such as left and right."""
    n_values, n_images = len(column.cat.categories), rows["image"].nunique() if "image" in rows else len(rows)
    return n_values <= MAX_ARMS and n_images > MIN_IMAGES_IN_AN_ARM * n_values


def require_clear_patients(rows: pd.DataFrame, roles: Roles, may_name_arms: bool) -> None:
    """Refuse a doubt about the patients' column, and a patient who is written in two ways."""
    require_one_patient_column(
        [
            name
            for name in roles.maybe_patients
            if re.fullmatch(f"{PATIENT}|{PERSON}", normalize_name(name))
            or not _has_few_values(rows[OTHER_PREFIX + name], rows)
        ]
    )
    if "group" not in rows or roles.is_from_a_report:
        return
    # An external set has its own patients, but a dataset's other parts share theirs.
    source = np.where(_has_own_patients(rows), codes_of(rows["part"]), -1)
    for _, column in rows["group"].groupby([rows["dataset"], source], observed=True):
        names = [name for name in column.unique() if not is_blank(name)]
        raise_if_problems(patient_problems(chain(*similar_names(names))))
    names = rows["group"].cat.categories
    if may_name_arms and len(names) > 1 and _has_few_values(rows["group"], rows):
        raise InputError(
            f"the column group holds only {abbreviate_list(names)}, which may be arms of the study and not patients. "
            "If they are patients, give --group group. If each image is of a different patient, give --group none."
        )
