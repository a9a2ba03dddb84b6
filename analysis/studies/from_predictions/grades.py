"""Turn one dataset's labels, predictions and probabilities into ranks on one scale. No order is ever guessed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from analysis.errors import InputError, abbreviate_list, pluralize
from analysis.scoring.calibration import SMALLEST_PROBABILITY
from analysis.scoring.decisions import RULES, Outputs
from analysis.scoring.predictions import GivenProbabilities, Predictions
from analysis.studies.from_predictions.columns import OTHER_PREFIX, ignored_columns, is_from_a_report, lowest_grade
from analysis.studies.options import ReportOptions
from analysis.studies.roles import Roles
from analysis.tables.cells import BLANKS, parse_number, parse_range
from analysis.tables.rows import codes_of, refuse_rows
from analysis.tables.scale import MAX_CLASSES, Grading, NoScale, Scale
from analysis.wording.findings import Finding

MAX_ROWS_RIGHT_BY_LUCK = 10
LIST_THE_GRADES = "list all the grades from lowest to highest, as in --classes"
DROP_A_CODE = "If a label means ungradable, leave its rows out with --drop-labels."
# A network that computes in half precision misses a sum of one by less than this.
SUM_TOLERANCE = 0.005
# Differences of cumulative probabilities can fall below zero by this much through rounding alone.
NEGLIGIBLE = 1e-6


@dataclass(frozen=True)
class Answers:
    """The true and the predicted rank of each of a dataset's rows."""

    labels: np.ndarray
    predicted: np.ndarray
    classes: list[str]
    probabilities: np.ndarray | None  # shape (rows, classes), with NaN in the rows of a method that gives none

    def graded(self, run: np.ndarray, **more: Any) -> Predictions:
        """Return the answers in these positions, which must all be of one run."""
        given = self.probabilities
        probabilities = None if given is None or np.isnan(given[run[0], 0]) else given[run]
        return Predictions.given(self.labels[run], self.predicted[run], len(self.classes), probabilities, **more)


def listed_classes(options: ReportOptions) -> list[str] | None:
    """Return the grades in --classes, with a range such as 0..4 written out."""
    if options.classes is None:
        return None
    classes = parse_range(",".join(map(str, options.classes))) or options.classes
    if len(classes) > MAX_CLASSES:
        raise InputError(f"--classes lists {len(classes):,} grades; the limit is {MAX_CLASSES}")
    names = list(map(str, classes))
    if not 2 <= len(Scale.named(names).rank_of) == len(names):
        raise InputError("--classes must list at least two grades, and each of them only once")
    return names


def read_answers(rows: pd.DataFrame, roles: Roles, options: ReportOptions, notes: list[Finding]) -> Answers:
    listed = Scale.named(list(map(str, options.classes))) if options.classes else None
    cells = rows.groupby(["architecture", "method"], sort=False, observed=True)
    cell_of = cells.ngroup().to_numpy()
    probabilities = _read_probabilities(rows, roles["probabilities"], cell_of)
    has_probabilities = np.zeros(len(rows), bool) if probabilities is None else ~np.isnan(probabilities[:, 0])
    labels = _read_grades(rows, "label", listed, np.ones(len(rows), bool))
    refuse_rows(rows, np.isnan(labels), lambda _: "the label is missing", "Delete the rows of images without a grade.")
    _refuse_grades(
        rows, "label", labels % 1 > 0, "is not a whole number", f"If it is a grade, {LIST_THE_GRADES} 0,0.5,1."
    )

    # `given` holds the predictions that are used, and NaN where a rule decides from the probabilities.
    given = _read_grades(rows, "prediction", listed, ~(has_probabilities & (options.rule is not None)))
    by_rule = has_probabilities & (np.bincount(cell_of, ~np.isnan(given))[cell_of] == 0)
    refuse_rows(rows, np.isnan(given) & ~by_rule, lambda _: "the prediction is missing")
    rounds_scores = options.rule is not None and RULES[options.rule].takes_scores
    if not rounds_scores:
        advice = "If it is a score on the scale of the labels, --rule rounded_mean takes the nearest class."
        _refuse_grades(rows, "prediction", given % 1 > 0, "is not a whole number", advice)

    grades = {"label": labels} if rounds_scores else {"label": labels, "prediction": given}
    if probabilities is None:
        scale = listed or _fit_scale(rows, grades, notes)
    else:
        scale = _scale_of_probabilities(rows, grades, probabilities.shape[1], listed, lowest_grade(roles))
    lowest, n_classes = scale.lowest_number or 0, len(scale.classes)
    if scale.classes != list(map(str, range(n_classes))):
        notes.append(Finding("ranks_of_grades", grades=scale.classes))
    labels, predicted = (labels - lowest).astype(np.int16), np.zeros(len(rows), np.int16)
    predicted[~by_rule] = RULES["rounded_mean"].decide(Outputs("score", given[~by_rule] - lowest, n_classes))
    if probabilities is not None:
        predicted[by_rule] = _decide(probabilities[by_rule], options.rule, notes)
        with_zero = probabilities[probabilities[np.arange(len(labels)), labels] == 0]
        if n_rounded := int(_is_rounded(with_zero, 4).sum()):
            notes.append(Finding("true_class_at_zero", rows=n_rounded, smallest=SMALLEST_PROBABILITY))
    if options.rule and not rounds_scores and not has_probabilities.all():
        methods = list(rows["method"][~has_probabilities].unique())
        notes.append(Finding("rule_lacks_probabilities", rule=options.rule, methods=methods))

    answers = Answers(labels, predicted, scale.classes, probabilities)
    if not (options.label_column or is_from_a_report(roles)):
        _require_some_errors(rows, answers, scale, has_unused_column=bool(ignored_columns(roles, options)))
    for column in roles.doubts["prediction"]:
        _require_no_other_predictions(_ranks_of(rows[OTHER_PREFIX + column], scale), column, predicted)
    if not listed:
        for (_, method), cell in cells.indices.items():
            _require_same_numbering(labels[cell], predicted[cell], scale.classes, method)
    return answers


def _read_probabilities(rows: pd.DataFrame, columns: list[str], cell_of: np.ndarray) -> np.ndarray | None:
    """Return the probabilities with shape (rows, classes), or None if the dataset has none.

    Columns that are empty at the top of the scale belong to another dataset with more classes. A method that gives no
    probabilities has NaN in all its rows. `cell_of` numbers each row's combination of architecture and method.

    Rounded probabilities are not scaled to a sum of one, because that would break the ties between images.
    """
    filled = [position for position, column in enumerate(columns) if rows[column].notna().any()]
    if not filled:
        return None
    columns = columns[: max(filled[-1] + 1, 2)]
    values = rows[columns].to_numpy(copy=True)
    is_missing = np.isnan(values)
    should_have_them = np.bincount(cell_of, ~is_missing.all(axis=1))[cell_of] > 0
    refuse_rows(
        rows,
        should_have_them & is_missing.any(axis=1),
        lambda row: f"the probability {columns[is_missing[row].argmax()]} is missing",
        "A method must give the probability of every class in all of its rows, or in none.",
    )
    is_negative = values < -NEGLIGIBLE
    refuse_rows(
        rows,
        is_negative.any(axis=1),
        lambda row: f"the probability {columns[values[row].argmin()]} is negative ({values[row].min():g})",
        "If these are logits or logarithms, apply a softmax to them first.",
    )
    totals = values.sum(axis=1)
    is_wrong = abs(totals - 1) > SUM_TOLERANCE
    for decimals in (3, 2):
        # Rounding moves each probability by at most half of the last decimal.
        could_be_rounding = abs(totals[is_wrong] - 1) <= len(columns) * 0.5 * 10**-decimals + NEGLIGIBLE
        is_wrong[is_wrong] = ~(could_be_rounding & (totals[is_wrong] > 0) & _is_rounded(values[is_wrong], decimals))
    refuse_rows(
        rows,
        is_wrong,
        lambda row: f"the probabilities {columns[0]} to {columns[-1]} sum to {totals[row]:.4g}, and not to 1",
        "Each must be the probability of one class, and not a percentage, a logit or a cumulative probability.",
    )
    return np.maximum(values, 0, out=values)


def _is_rounded(values: np.ndarray, decimals: int) -> np.ndarray:
    return np.isclose(values, values.round(decimals), rtol=0, atol=1e-7).all(axis=1)


def _read_grades(rows: pd.DataFrame, role: str, listed: Scale | None, wanted: np.ndarray) -> np.ndarray:
    """Return the number in each wanted row, or its rank among the listed classes. The rest, and blanks, are NaN."""
    if role not in rows or not wanted.any():
        return np.full(len(rows), np.nan)
    cells, codes = rows[role].cat.categories, codes_of(rows[role])
    if listed:
        values = np.where((ranks := listed.ranks(cells)) >= 0, ranks, np.nan)
    else:
        values = np.array(list(map(parse_number, cells)), float)
    is_unknown = np.isnan(values) & ~cells.str.casefold().isin(BLANKS)
    refuse_rows(
        rows,
        is_unknown[codes] & wanted,
        lambda row: f"the {role} {cells[codes[row]]!r} is not " + ("in --classes" if listed else "a number"),
        ("" if listed else f"The order of words cannot be guessed, so {LIST_THE_GRADES} none,mild,severe. ")
        + (DROP_A_CODE if role == "label" else ""),
    )
    return np.where(wanted, values[codes], np.nan)


def _refuse_grades(rows: pd.DataFrame, role: str, is_faulty: np.ndarray, fault: str, advice: str) -> None:
    refuse_rows(rows, is_faulty, lambda row: f"the {role} {rows[role].iat[row]} {fault}", advice)


def _scale_of_probabilities(
    rows: pd.DataFrame, grades: dict[str, np.ndarray], n_classes: int, listed: Scale | None, lowest: int
) -> Scale:
    """Return the scale that has one class for each probability, and refuse any grade that is not on it."""
    if listed:
        if n_classes != len(listed.classes):
            raise InputError(f"--classes lists {len(listed.classes)} grades, but there are {n_classes} probabilities")
        return listed
    if n_classes > MAX_CLASSES:
        raise InputError(f"the scale has {n_classes:,} classes; the limit is {MAX_CLASSES}")
    highest = lowest + n_classes - 1
    for role, values in grades.items():
        _refuse_grades(
            rows,
            role,
            (values < lowest) | (values > highest),
            f"has no probability: those are of the classes {lowest} to {highest}",
            f"If the grades are numbered differently from the probabilities' columns, {LIST_THE_GRADES} 1,2,3. "
            + (DROP_A_CODE if role == "label" else ""),
        )
    return Scale.numbered(range(lowest, highest + 1))


def _fit_scale(rows: pd.DataFrame, grades: dict[str, np.ndarray], notes: list[Finding]) -> Scale:
    """Return the scale of every whole number from the lowest grade to the highest."""
    present = sorted(map(int, pd.unique(np.concatenate(list(grades.values())))))
    if len(present) < 2:
        raise InputError(f"there is one grade only ({present[0]}), and at least two are needed")
    advice = f"{DROP_A_CODE} Otherwise {LIST_THE_GRADES} 0,10,20."

    def refuse_codes(codes: Sequence[int]) -> None:
        for role, values in grades.items():
            to_drop = f"give --drop-labels={','.join(map(str, codes))}" if role == "label" else "give the image a grade"
            _refuse_grades(
                rows,
                role,
                np.isin(values, codes),
                "lies apart from the other grades",
                f"If it is a code for ungradable, {to_drop}. If it is a grade, list the whole scale: "
                f"--classes={present[0]}..{present[-1]}.",
            )

    try:
        scale = Scale.fit(map(str, present), Grading())
    except NoScale as error:
        refuse_codes(error.codes)
        raise InputError(f"{error.problem}. {advice}") from None
    refuse_codes([grade for grade in present if grade < 0])
    if len(absent := [name for name in scale.classes if int(name) not in present]) >= len(present):
        raise InputError(f"the grades are {abbreviate_list(present)}, so half of the classes would be empty. {advice}")
    if absent:
        notes.append(Finding("grades_absent", grades=absent))
    return scale


def _decide(probabilities: np.ndarray, rule: str | None, notes: list[Finding]) -> np.ndarray:
    if rule in (None, "mode"):
        is_highest = probabilities == probabilities.max(axis=1, keepdims=True)
        if ties := int((is_highest.sum(axis=1) > 1).sum()):
            notes.append(Finding("modes_tied", rows=ties))
    return RULES[rule or "mode"].decide(GivenProbabilities("distribution", probabilities, probabilities.shape[1]))


def _ranks_of(cells: pd.Series, scale: Scale) -> np.ndarray:
    return scale.ranks(cells.cat.categories)[codes_of(cells)]


def _require_some_errors(rows: pd.DataFrame, answers: Answers, scale: Scale, has_unused_column: bool) -> None:
    """Refuse labels that are the model's own answers, whichever rule the report is asked to apply."""
    labels = answers.labels

    def gives_labels(rule: str, among: slice) -> bool:
        assert answers.probabilities is not None
        outputs = GivenProbabilities("distribution", answers.probabilities[among], len(scale.classes))
        return bool((RULES[rule].decide(outputs) == labels[among]).all())

    if "prediction" in rows:
        are_alike = has_unused_column and (_ranks_of(rows["prediction"], scale) == labels).all()
    else:  # The first rows nearly always show an error, which spares a pass over the rest.
        rules = [name for name, rule in RULES.items() if not rule.is_fitted and gives_labels(name, slice(1000))]
        are_alike = any(gives_labels(rule, slice(None)) for rule in rules)
    if are_alike and len(labels) > MAX_ROWS_RIGHT_BY_LUCK:
        raise InputError(
            "in every row, label is the class that the model predicts, so it seems to hold the prediction. "
            "Name the column of true grades with --label-column. If the model really made no error, give "
            "--label-column label."
        )


def _require_no_other_predictions(ranks: np.ndarray, column: str, predicted: np.ndarray) -> None:
    """Refuse to score the most probable classes beside a column that may hold the model's own, different answers."""
    if (ranks >= 0).mean() > 0.5 and (n_other := (ranks != predicted).sum()):
        raise InputError(
            f"the column {column} may hold the model's own prediction, and differs from the most probable class in "
            f"{pluralize(n_other, 'row')}. To score it, rename it to prediction. To ignore it, give --rule mode."
        )


def _require_same_numbering(labels: np.ndarray, predicted: np.ndarray, classes: list[str], method: str) -> None:
    """Refuse labels that seem to be counted from 1 beside predictions that are counted from 0, or the reverse."""
    if predicted.min() == 0 < labels.min():
        offset = -1
    elif labels.min() == 0 < predicted.min() and predicted.max() > labels.max():
        offset = 1
    else:
        return
    if np.mean(predicted == labels + offset) > np.mean(predicted == labels):
        raise InputError(
            f"the labels seem to be counted from {classes[labels.min()]}, but the predictions of {method} from "
            f"{classes[predicted.min()]}: they agree more often when shifted by one. Number them alike. If they are "
            f"right as they are, confirm the scale with --classes={classes[0]}..{classes[-1]}."
        )
