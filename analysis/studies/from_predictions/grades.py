"""Turn one dataset's labels, predictions and probabilities into ranks on one scale. No order is ever guessed."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from analysis.errors import InputError, abbreviate_list, pluralize
from analysis.scoring.decisions import RULES, Outputs
from analysis.scoring.predictions import GivenProbabilities, Predictions
from analysis.studies.from_predictions.design import OTHER_PREFIX
from analysis.studies.from_predictions.probabilities import describe_zeros, read_probabilities
from analysis.studies.from_predictions.roles import Roles
from analysis.studies.from_predictions.rows import codes_of, refuse_rows
from analysis.studies.options import ReportOptions
from analysis.tables.cells import BLANKS, comparable, parse_number
from analysis.tables.codes import stray_codes

MAX_CLASSES = 256
MAX_ROWS_RIGHT_BY_LUCK = 10
LIST_THE_GRADES = "list all the grades from lowest to highest, as in --classes"
DROP_A_CODE = "If a label means ungradable, leave its rows out with --drop-labels."


@dataclass(frozen=True)
class Answers:
    """The true and the predicted rank of each of a dataset's rows."""

    labels: np.ndarray
    predicted: np.ndarray
    classes: list[str]
    probabilities: np.ndarray | None  # shape (rows, classes), with NaN in the rows of a method that gives none

    def graded(self, run: np.ndarray, **more: object) -> Predictions:
        """Return the answers in these positions, which must all be of one run."""
        given = self.probabilities
        probabilities = None if given is None or np.isnan(given[run[0], 0]) else given[run]
        return Predictions.given(self.labels[run], self.predicted[run], len(self.classes), probabilities, **more)


def read_answers(rows: pd.DataFrame, roles: Roles, options: ReportOptions, notes: list[str]) -> Answers:
    cells = rows.groupby(["architecture", "method"], sort=False, observed=True)
    cell_of = cells.ngroup().to_numpy()
    probabilities = read_probabilities(rows, roles.probabilities, cell_of)
    has_probabilities = np.zeros(len(rows), bool) if probabilities is None else ~np.isnan(probabilities[:, 0])
    labels = _read_grades(rows, "label", options.classes, np.ones(len(rows), bool))
    refuse_rows(rows, np.isnan(labels), lambda _: "the label is missing", "Delete the rows of images without a grade.")
    _require_whole(rows, "label", labels, f"If it is a grade, {LIST_THE_GRADES} 0,0.5,1.")

    # `given` holds the predictions that are used, and NaN where a rule decides from the probabilities.
    given = _read_grades(rows, "prediction", options.classes, ~(has_probabilities & (options.rule is not None)))
    by_rule = has_probabilities & (np.bincount(cell_of, ~np.isnan(given))[cell_of] == 0)
    refuse_rows(rows, np.isnan(given) & ~by_rule, lambda _: "the prediction is missing")
    rounds_scores = options.rule is not None and RULES[options.rule].takes_scores
    if not rounds_scores:
        advice = "If it is a score on the scale of the labels, --rule rounded_mean takes the nearest class."
        _require_whole(rows, "prediction", given, advice)

    grades = {"label": labels} if rounds_scores else {"label": labels, "prediction": given}
    lowest, classes = _find_scale(rows, grades, probabilities, roles, options, notes)
    if (n_classes := len(classes)) > MAX_CLASSES:
        raise InputError(f"the scale has {n_classes:,} classes; the limit is {MAX_CLASSES}")
    labels, predicted = (labels - lowest).astype(np.int16), np.zeros(len(rows), np.int16)
    predicted[~by_rule] = RULES["rounded_mean"].decide(Outputs("score", given[~by_rule] - lowest, n_classes))
    if probabilities is not None:
        predicted[by_rule] = _decide(probabilities[by_rule], options.rule, notes)
        notes += describe_zeros(probabilities, labels)
    if not (options.label_column or roles.is_from_a_report):
        _require_some_errors(rows, roles, Answers(labels, predicted, classes, probabilities))
    for column in roles.maybe_predictions:
        _require_no_other_predictions(rows[OTHER_PREFIX + column], column, predicted, classes)
    if options.rule and not rounds_scores and not has_probabilities.all():
        notes.append(
            f"The rule {options.rule} needs probabilities. These methods give none, so they keep their predictions: "
            f"{abbreviate_list(rows['method'][~has_probabilities].unique())}."
        )
    if not options.classes:
        for (_, method), cell in cells.indices.items():
            _require_same_numbering(labels[cell], predicted[cell], range(lowest, lowest + n_classes), method)
    return Answers(labels, predicted, classes, probabilities)


def _require_some_errors(rows: pd.DataFrame, roles: Roles, answers: Answers) -> None:
    """Refuse labels that are the model's own answers, whichever rule the report is asked to apply."""
    labels, classes = answers.labels, answers.classes

    def gives_labels(rule: str, among: slice) -> bool:
        assert answers.probabilities is not None
        outputs = GivenProbabilities("distribution", answers.probabilities[among], len(classes))
        return bool((RULES[rule].decide(outputs) == labels[among]).all())

    if "prediction" in rows:
        are_alike = bool(roles.ignored) and (_ranks_of(rows["prediction"], classes) == labels).all()
    else:  # The first rows nearly always show an error, which spares a pass over the rest.
        rules = [name for name, rule in RULES.items() if not rule.is_fitted and gives_labels(name, slice(1000))]
        are_alike = any(gives_labels(rule, slice(None)) for rule in rules)
    if are_alike and len(labels) > MAX_ROWS_RIGHT_BY_LUCK:
        raise InputError(
            "in every row, label is the class that the model predicts, so it seems to hold the prediction. "
            "Name the column of true grades with --label-column. If the model really made no error, give "
            "--label-column label."
        )


def _ranks_of(cells: pd.Series, classes: list[str]) -> np.ndarray:
    """Return each cell's rank among the classes, or -1."""
    rank_of = {comparable(grade): rank for rank, grade in enumerate(classes)}
    return np.array([rank_of.get(comparable(cell), -1) for cell in cells.cat.categories])[codes_of(cells)]


def _require_no_other_predictions(cells: pd.Series, column: str, predicted: np.ndarray, classes: list[str]) -> None:
    """Refuse to score the most probable classes beside a column that may hold the model's own, different answers."""
    ranks = _ranks_of(cells, classes)
    if (ranks >= 0).mean() > 0.5 and (n_other := (ranks != predicted).sum()):
        raise InputError(
            f"the column {column} may hold the model's own prediction, and differs from the most probable class in "
            f"{pluralize(n_other, 'row')}. To score it, rename it to prediction. To ignore it, give --rule mode."
        )


def _read_grades(rows: pd.DataFrame, role: str, classes: Sequence[str | int] | None, wanted: np.ndarray) -> np.ndarray:
    """Return the number in each wanted row, or its grade's position in `classes`. The rest, and blanks, are NaN."""
    if role not in rows:
        return np.full(len(rows), np.nan)
    rank_of = {comparable(str(grade)): rank for rank, grade in enumerate(classes or [])}
    if classes is not None and not 2 <= len(rank_of) == len(classes):
        raise InputError("--classes must list at least two grades, and each of them only once")
    cells, codes = rows[role].cat.categories, codes_of(rows[role])
    values = np.array([rank_of.get(comparable(cell)) if classes else parse_number(cell) for cell in cells], float)
    is_unknown = np.isnan(values) & ~cells.str.casefold().isin(BLANKS)
    refuse_rows(
        rows,
        is_unknown[codes] & wanted,
        lambda row: f"the {role} {cells[codes[row]]!r} is not " + ("in --classes" if classes else "a number"),
        ("" if classes else f"The order of words cannot be guessed, so {LIST_THE_GRADES} none,mild,severe. ")
        + (DROP_A_CODE if role == "label" else ""),
    )
    return np.where(wanted, values[codes], np.nan)


def _require_whole(rows: pd.DataFrame, role: str, values: np.ndarray, advice: str) -> None:
    refuse_rows(rows, values % 1 > 0, lambda row: f"the {role} {rows[role].iat[row]} is not a whole number", advice)


def _find_scale(
    rows: pd.DataFrame,
    grades: dict[str, np.ndarray],
    probabilities: np.ndarray | None,
    roles: Roles,
    options: ReportOptions,
    notes: list[str],
) -> tuple[int, list[str]]:
    """Return the number that stands for the lowest class, and the names of the classes."""
    if options.classes:
        if probabilities is not None and probabilities.shape[1] != len(options.classes):
            raise InputError(
                f"--classes lists {len(options.classes)} grades, but there are {probabilities.shape[1]} probabilities"
            )
        lowest, names = 0, list(options.classes)
    else:
        if probabilities is None:
            scale = _scale_of_numbers(rows, grades, notes)
        else:
            scale = range(roles.lowest_grade, roles.lowest_grade + probabilities.shape[1])
            for role, values in grades.items():
                _require_probability(rows, role, values, scale)
        lowest, names = scale[0], list(scale)
    if any(str(name) != str(rank) for rank, name in enumerate(names)):
        notes.append(f"The grades are {abbreviate_list(names)}. Their ranks are 0 to {len(names) - 1}.")
    return lowest, list(map(str, names))


def _require_probability(rows: pd.DataFrame, role: str, values: np.ndarray, scale: range) -> None:
    refuse_rows(
        rows,
        (values < scale[0]) | (values > scale[-1]),
        lambda row: (
            f"the {role} is {values[row]:g}, but the probabilities are of the classes {scale[0]} to {scale[-1]}"
        ),
        f"If the grades are numbered differently from the probabilities' columns, {LIST_THE_GRADES} 1,2,3. "
        + (DROP_A_CODE if role == "label" else ""),
    )


def _scale_of_numbers(rows: pd.DataFrame, grades: dict[str, np.ndarray], notes: list[str]) -> range:
    """Return every whole number from the lowest grade to the highest."""
    present = sorted(map(int, pd.unique(np.concatenate(list(grades.values())))))
    if len(present) < 2:
        raise InputError(f"there is one grade only ({present[0]}), and at least two are needed")
    codes = stray_codes(present) or [grade for grade in present if grade < 0]
    whole_scale = f"--classes={present[0]}..{present[-1]}"
    for role, values in grades.items():
        to_drop = f"give --drop-labels={','.join(map(str, codes))}" if role == "label" else "give the image a grade"
        refuse_rows(
            rows,
            np.isin(values, codes),
            lambda row, role=role: f"the {role} {rows[role].iat[row]} lies apart from the other grades",  # type: ignore[misc]
            f"If it is a code for ungradable, {to_drop}. If it is a grade, list the whole scale: {whole_scale}.",
        )
    if present[-1] - present[0] + 1 >= 2 * len(present):
        raise InputError(
            f"the grades are {abbreviate_list(present)}, so at least half of the classes between them would be empty. "
            f"{DROP_A_CODE} Otherwise {LIST_THE_GRADES} 0,10,20."
        )
    scale = range(present[0], present[-1] + 1)
    if absent := sorted(set(scale) - set(present)):
        notes.append(
            f"No row has the grade {abbreviate_list(absent, separator=' or ')}. Such a grade keeps its place on the "
            "scale, so an error across it counts as more than one step. If it does not exist, use --classes."
        )
    return scale


def _decide(probabilities: np.ndarray, rule: str | None, notes: list[str]) -> np.ndarray:
    if rule in (None, "mode"):
        is_highest = probabilities == probabilities.max(axis=1, keepdims=True)
        if ties := (is_highest.sum(axis=1) > 1).sum():
            notes.append(f"In {pluralize(ties, 'row')} several classes are the most probable. The lowest is taken.")
    return RULES[rule or "mode"].decide(GivenProbabilities("distribution", probabilities, probabilities.shape[1]))


def _require_same_numbering(labels: np.ndarray, predicted: np.ndarray, scale: range, method: str) -> None:
    """Refuse labels that seem to be counted from 1 beside predictions that are counted from 0, or the reverse."""
    if predicted.min() == 0 < labels.min():
        offset = -1
    elif labels.min() == 0 < predicted.min() and predicted.max() > labels.max():
        offset = 1
    else:
        return
    if np.mean(predicted == labels + offset) > np.mean(predicted == labels):
        raise InputError(
            f"the labels seem to be counted from {scale[labels.min()]}, but the predictions of {method} from "
            f"{scale[predicted.min()]}: they agree more often when shifted by one. Number them alike. If they are "
            f"right as they are, confirm the scale with --classes={scale[0]}..{scale[-1]}."
        )
