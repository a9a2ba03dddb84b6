"""Read a table of predictions into a report's `Study`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from analysis.errors import InputError, abbreviate_list, pluralize
from analysis.scoring.decisions import RULES
from analysis.scoring.predictions import Predictions
from analysis.studies.from_parts import study_of_parts
from analysis.studies.from_predictions.design import (
    OTHER_PREFIX,
    name_rows,
    require_clear_patients,
    rows_in_use,
    without_labels,
)
from analysis.studies.from_predictions.grades import MAX_CLASSES, Answers, read_answers
from analysis.studies.from_predictions.matching import Matched, count_divided_patients, match_images
from analysis.studies.from_predictions.roles import Roles, choose_roles
from analysis.studies.from_predictions.rows import Run, codes_of
from analysis.studies.options import ReportOptions
from analysis.studies.parts import TEST_PART, VALIDATION_PART, Part, is_external
from analysis.studies.study import Study
from analysis.tables.cells import normalize_name, parse_range
from analysis.tables.columnar import TableFile
from analysis.tables.spreadsheet import MissingColumns


class _Parts(NamedTuple):
    parts: list[Part]  # each run's answers on each part
    classes: dict[str, list[str]]  # by dataset
    overlaps: dict[tuple[str, str], str]  # as in `Study`


def study_of_predictions(path: Path, options: ReportOptions) -> Study:
    if options.rule is not None and RULES[options.rule].is_fitted:
        raise InputError(
            f"the rule {options.rule} must be fitted on validation images, which --per-image does not use. Choose one "
            f"of: {abbreviate_list(name for name, rule in RULES.items() if not rule.is_fitted)}."
        )
    notes: list[str] = []
    options = _with_classes_listed(options)
    try:
        file = TableFile(path, [options.label_column or "label"], options.sheet)
    except MissingColumns as error:
        raise InputError(f"{error}\nName the column of true grades with --label-column.") from None
    with _errors_about(file.name):
        roles = choose_roles(file.header, options, notes)
    doubtful = chain(roles.maybe_parts, roles.maybe_predictions, roles.maybe_patients)
    text_columns = chain(*roles.text.values(), doubtful, roles.attributes)
    rows = file.read(list(dict.fromkeys(text_columns)), roles.probabilities)
    with _errors_about(file.name):
        rows = name_rows(rows, roles, path.stem, notes)
        may_name_arms = not options.group and list(map(normalize_name, roles.text.get("group", []))) == ["group"]
        require_clear_patients(rows, roles, may_name_arms)
        rows, exclusions = without_labels(rows, options.drop_labels) if options.drop_labels else (rows, {})
        rows, overlaps = rows_in_use(rows, bool(roles.probabilities), notes)
        notes += _describe_rule(rows, roles, options.rule)
        parts, classes, divided = _with_usable_validation_rows(rows, roles, options, notes)
    results = study_of_parts(path.stem, parts, classes, replace(options, compare=roles.compare), notes)
    if "auc_codes" in results.metrics:
        raise InputError("auc_codes needs a network's raw outputs, which a table of predictions lacks. Use auc.")
    return replace(results, exclusions=exclusions, leaks={key: [leak] for key, leak in (divided | overlaps).items()})


def _with_classes_listed(options: ReportOptions) -> ReportOptions:
    text = options.classes if isinstance(options.classes, str) else ",".join(map(str, options.classes or []))
    if (scale := parse_range(text)) is None:
        return options
    if len(scale) > MAX_CLASSES:
        raise InputError(f"--classes lists {len(scale):,} grades; the limit is {MAX_CLASSES}")
    return replace(options, classes=list(scale))


@contextmanager
def _errors_about(file_name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{file_name}: {error}") from None


def _describe_rule(rows: pd.DataFrame, roles: Roles, rule: str | None) -> list[str]:
    if rule is None:
        return [] if "prediction" in rows else ["Each image's prediction is its most probable class."]
    if not RULES[rule].takes_scores and rows[roles.probabilities].isna().all(axis=None):
        raise InputError(f"the rule {rule} needs probabilities in the columns p_0, p_1 and so on, and there are none")
    return [
        f"The predictions are made by the decision rule {rule}. If you choose a rule by comparing its test results "
        "with those of other rules, the test images take part in the choice, and its results will look too good."
    ]


def _with_usable_validation_rows(rows: pd.DataFrame, roles: Roles, options: ReportOptions, notes: list[str]) -> _Parts:
    """Read the parts. A fault in validation rows that are not scored costs only the fitting on them."""
    try:
        return _scored_parts(rows, roles, options, notes)
    except InputError as error:
        have_test_rows = rows["dataset"][rows["part"] == TEST_PART].unique()
        if not (is_unscored := (rows["part"] == VALIDATION_PART) & rows["dataset"].isin(have_test_rows)).any():
            raise
        notes.append(f"Nothing is fitted on the validation rows, because of this: {' '.join(str(error).split())}")
        return _scored_parts(rows[~is_unscored], roles, options, notes)


def _scored_parts(rows: pd.DataFrame, roles: Roles, options: ReportOptions, notes: list[str]) -> _Parts:
    parts, classes, overlaps = [], {}, {}
    places_of: dict[str, list[str]] = {}  # by note: the datasets that it is about
    are_numbers = all(name.isdecimal() and str(int(name)) == name for name in rows["split"].cat.categories)
    datasets = _divide(rows, "dataset")
    for dataset, positions in datasets.items():
        own_rows = _take(rows, positions)
        own_notes: list[str] = []
        answers = read_answers(own_rows, roles, options, own_notes)
        classes[dataset], by_part = answers.classes, _divide(own_rows, "part")
        to_fit_on = _validation_loaders(own_rows, by_part.get(VALIDATION_PART, np.zeros(0, int)), answers)
        if TEST_PART in by_part:
            by_part.pop(VALIDATION_PART, None)
        for part, in_part in by_part.items():
            part_rows = _take(own_rows, in_part).drop(columns=roles.probabilities)
            matched = match_images(part_rows, answers.labels[in_part], roles.ignored, own_notes)
            if (TEST_PART not in by_part or not is_external(part)) and (n_divided := count_divided_patients(matched)):
                patients = pluralize(n_divided, "patient")
                overlaps[dataset, part] = f"the splits divide the images of {patients} between parts"
            attributes = {name: part_rows[OTHER_PREFIX + name].array for name in roles.attributes}
            for (split, architecture, method), run in matched.runs.items():
                load = partial(_load, answers, in_part, matched, run, attributes)
                number = int(split) if are_numbers else split
                load_validation = None if part == VALIDATION_PART else to_fit_on.get((split, architecture, method))
                parts.append(Part(dataset, architecture, method, number, part, load, load_validation))
        for note in dict.fromkeys(own_notes):
            places_of.setdefault(note, []).append(dataset)
    notes += [
        note if len(places) == len(datasets) else f"For {abbreviate_list(places)}: {note}"
        for note, places in places_of.items()
    ]
    return _Parts(parts, classes, overlaps)


def _validation_loaders(
    rows: pd.DataFrame, positions: np.ndarray, answers: Answers
) -> dict[Run, Callable[[], Predictions]]:
    """Return a function for each run that gives its answers on its validation images."""

    def load(own: np.ndarray) -> Predictions:
        patients = codes_of(rows["group"])[own] if "group" in rows and (rows["group"].iloc[own] != "").all() else own
        return answers.graded(own, ids=own, patients=patients)

    runs = rows.iloc[positions].groupby(["split", "architecture", "method"], sort=False, observed=True).indices
    return {run: partial(load, positions[own]) for run, own in runs.items()}


def _divide(rows: pd.DataFrame, role: str) -> dict[str, np.ndarray]:
    """Return the positions of each level's rows."""
    return rows.groupby(role, sort=False, observed=True).indices


def _take(rows: pd.DataFrame, positions: np.ndarray) -> pd.DataFrame:
    return rows if len(positions) == len(rows) else rows.iloc[positions]  # Most tables need no copy.


def _load(
    answers: Answers, in_part: np.ndarray, matched: Matched, run: np.ndarray, attributes: dict[str, pd.Categorical]
) -> Predictions:
    images = matched.image_of[run]
    groups = None if matched.groups is None else matched.groups[images]
    values = {name: column[run] for name, column in attributes.items()}
    return answers.graded(in_part[run], ids=matched.ids[images], patients=groups, attributes=values)
