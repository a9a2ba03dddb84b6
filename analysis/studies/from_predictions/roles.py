"""Decide from a table's header, and from the user's options, what each column says.

A column that is ignored can make an interval too narrow: patients would count as several, or folds as one model. The
usual names of such columns are therefore accepted. Where a column's role is in doubt, the table is refused.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from shlex import quote

from analysis.errors import InputError, abbreviate_list
from analysis.studies.levels import DATASET_COLUMNS, SPLIT_COLUMNS
from analysis.studies.options import ReportOptions, match_names
from analysis.studies.study import FACTORS
from analysis.tables.cells import normalize_name
from analysis.tables.patients import ID, PATIENT, patient_columns

# These patterns are matched against whole names, as `normalize_name` spells them.
GRADE = r"( ?(labels?|class|grade|rank|level))?"
PREDICTION = rf"(y ?)?(pred|preds|predicted|predictions?){GRADE}|y ?hat"
MAYBE_PREDICTION = r"(.* )?(pred|preds|predicted|predictions?|output)( .*)?|(model|ai) (label|class|grade)|label"
TRUTH = rf"(y ?)?(true|truth|ground ?truth|gt|actual|targets?|reference|gold( standard)?){GRADE}"
MAYBE_TRUTH = r"(.* )?(true|truth|gt|grade|diagnosis|consensus)( .*)?|y"
IMAGE = rf"(image|img|file)({ID}| ?path| ?file)|path"
SPLIT = rf"(cv |k ?|outer |random )?({'|'.join(SPLIT_COLUMNS)}|repetition|rep){ID}"
MAYBE_PART = r"split|partition|set|subset|phase|stage|usage|mode"
NUMBERED_PROBABILITY = re.compile(r"(p ?|(?:prob|probs|proba|probability)(?: class)? ?)(\d+)")
# A report's own table of predictions starts with these. Any text after them is an attribute or advice.
REPORT_COLUMNS = [*FACTORS, "split", "part", "image", "group", "label", "prediction"]
NO_PATIENTS = "none"  # the value of --group that makes each image a patient of its own


@dataclass(frozen=True)
class Roles:
    """The columns that fill each role. Several columns can together name a split or an architecture."""

    text: dict[str, list[str]]  # by role, such as "group", for the roles that are filled
    probabilities: list[str]  # from the lowest class to the highest
    lowest_grade: int  # the number in the name of the first of `probabilities`
    maybe_parts: list[str]  # These columns fill the role "part" if their cells are words such as train and test.
    maybe_predictions: list[str]  # These must not hold grades that differ from the predictions that are used.
    maybe_patients: list[str]  # If the header leaves the patient in doubt, the cells of these must settle it.
    ignored: list[str]
    attributes: list[str]  # the columns that make subgroups
    compare: str  # the role whose levels are compared
    is_from_a_report: bool  # whether the header is that of a report's own table, which leaves no role in doubt


def holds_predictions(header: Sequence[str], options: ReportOptions) -> bool:
    """Return whether a table that was given without --per-image has the columns of a table of predictions."""
    names = set(map(normalize_name, header))
    names_other_metrics = bool(options.metrics) and names >= set(map(normalize_name, options.metrics or []))
    return "label" in names and bool(names & {"prediction", "p 0", "p 1"}) and not names_other_metrics


def choose_roles(header: Sequence[str], options: ReportOptions, notes: list[str]) -> Roles:
    compare = normalize_name(options.compare or "method")
    compares_other_column = compare not in FACTORS
    has_no_patients = options.group == NO_PATIENTS and NO_PATIENTS not in header
    named = {
        "label": [options.label_column] if options.label_column else [],
        "method": [options.compare] if options.compare and compares_other_column else [],
        "dataset": [options.dataset] if options.dataset else [],
        "group": [options.group] if options.group and not has_no_patients else [],
        "split": [name.strip() for name in options.split.split(",")] if options.split else [],
    }
    text = {role: match_names(names, header, "column") for role, names in named.items()}
    factors = match_names(options.factors or [], header, "column")
    free = [name for name in header if name and name not in chain(factors, *text.values())]
    attributes = match_names((each.name for each in options.attributes), header, "attribute")
    is_from_a_report = list(header[: len(REPORT_COLUMNS)]) == REPORT_COLUMNS
    if is_from_a_report:
        free = [name for name in free if name in REPORT_COLUMNS or NUMBERED_PROBABILITY.fullmatch(normalize_name(name))]

    def fill(role: str, *patterns: str, many: bool = False) -> None:
        """Give an empty role the free columns that match the first pattern that any of them matches."""
        found = next(filter(None, (_matching(pattern, free) for pattern in patterns)), [])
        if not text.get(role):
            text[role] = found if many else [role] if role in found else found[:1]
            free[:] = [name for name in free if name not in text[role]]

    free += _matching("dataset|architecture|method", factors)
    fill("label", "label")
    fill("prediction", "prediction", PREDICTION, many=True)
    fill("part", "part")
    fill("dataset", *(name for name in DATASET_COLUMNS if name != "data"))
    fill("architecture", "architecture", "backbone|arch|network")
    fill("method", "method", f"(method|model|algorithm|classifier){ID}")
    fill("image", "image", IMAGE)
    fill("split", SPLIT, many=True)
    maybe_patients = []
    if not options.group:
        maybe_patients = [name for name in patient_columns(free) if name not in attributes or _surely_patients([name])]
        fill("group", PATIENT, "group")
    # Results are averaged over architectures, and so over any other factor that is not compared.
    others = [*factors, *(_matching("method", free) if compares_other_column else [])]
    text["architecture"] += [name for name in dict.fromkeys(others) if name not in chain(*text.values())]

    text = {role: columns for role, columns in text.items() if columns}
    probabilities, lowest_grade = _find_probabilities(free, options.classes)
    used = list(chain(*text.values(), probabilities))
    if twice := [name for name in used if used.count(name) > 1]:
        raise InputError(f"the column {twice[0]!r} is given two roles, or two columns have that name")
    if len(text.get("prediction", [])) > 1:
        raise InputError(f"each of {abbreviate_list(text['prediction'])} could be the prediction. Name one prediction.")
    if not options.label_column:
        _require_true_labels(free, has_prediction="prediction" in text)
    if "prediction" not in text and not probabilities:
        raise InputError(
            "a table of predictions needs the true grades, and either a column named prediction or the probability of "
            f"each class in p_0, p_1 and so on. Its columns are: {abbreviate_list(filter(None, header), 40)}."
        )
    if misused := set(attributes) & set(probabilities):
        raise InputError(f"{misused.pop()} holds probabilities, so it cannot make subgroups")
    ignored = [name for name in header if name and name not in used]
    if "group" not in text:
        notes.append(
            "No column names the patient, so each image counts as a patient of its own. If some patients have several "
            "images, the intervals are too narrow and the p-values too small."
        )
    return Roles(
        text,
        probabilities,
        lowest_grade,
        [] if is_from_a_report else _matching(MAYBE_PART, ignored),
        [] if "prediction" in text or options.rule else _matching(MAYBE_PREDICTION, ignored),
        maybe_patients if _are_in_doubt(maybe_patients) else [],
        [name for name in ignored if name not in attributes],
        attributes,
        "method" if compares_other_column else compare,
        is_from_a_report,
    )


def _matching(pattern: str, columns: Iterable[str]) -> list[str]:
    return [name for name in columns if re.fullmatch(pattern, normalize_name(name))]


def _find_probabilities(columns: list[str], classes: Sequence[str | int] | None) -> tuple[list[str], int]:
    """Return the columns of probabilities in the order of their classes, and the number in the first one's name."""
    by_name = {normalize_name(name): name for name in columns}
    named = [by_name.get(normalize_name(f"p_{grade}"), "") for grade in classes or []]
    if named and all(named) and not _matching(r"p \d+", set(columns) - set(named)):
        return named, 0
    by_prefix = defaultdict(list)
    for name in columns:
        if match := NUMBERED_PROBABILITY.fullmatch(normalize_name(name)):
            by_prefix[match[1]].append((int(match[2]), name))
    for prefix in sorted(by_prefix, key=lambda prefix: prefix != "p "):
        numbers, names_in_order = zip(*sorted(by_prefix[prefix]), strict=True)
        if len(numbers) > 1 and numbers == tuple(range(numbers[0], numbers[0] + len(numbers))):
            return list(names_in_order), numbers[0]
        if prefix == "p ":  # Other names, such as p53, need not be probabilities at all.
            raise InputError(
                f"the probabilities are in {abbreviate_list(names_in_order)}, but each class needs one column: "
                "p_0, p_1 and so on. If the grades are not consecutive numbers, list them with --classes."
            )
    return [], 0


def _surely_patients(columns: list[str]) -> list[str]:
    return _matching(f"{PATIENT}|group", columns)


def _are_in_doubt(candidates: list[str]) -> bool:
    """Return whether it is unclear which of these names the patient. `group` may also be a study's arm."""
    sure = _surely_patients(candidates)
    return bool(candidates) and not (len(sure) == 1 and (candidates == sure or _matching(PATIENT, sure)))


def require_one_patient_column(candidates: list[str]) -> None:
    """Refuse to choose among columns that may name the patient."""
    if _are_in_doubt(candidates):
        raise InputError(
            f"{abbreviate_list(candidates, separator=' or ')} may name the patient. Say which column does, as in "
            f"--group {quote(candidates[0])}. If each image is of a different patient, give --group {NO_PATIENTS}."
        )


def _require_true_labels(other_columns: list[str], has_prediction: bool) -> None:
    """Refuse a header which suggests that the column `label` holds a model's answers, as it does for many programs."""
    if len(_matching("rank|expected rank", other_columns)) == 2:
        raise InputError(
            "this is the output of `ordsweep predict`, whose column label holds the predicted grades. To score a "
            "model against the true grades, use `ordsweep evaluate`, or add them and name their column with "
            "--label-column."
        )
    if rivals := _matching(TRUTH if has_prediction else f"{TRUTH}|{MAYBE_TRUTH}", other_columns):
        raise InputError(
            f"either label or {abbreviate_list(rivals, separator=' or ')} may hold the true grades. Say which does, "
            f"as in --label-column {quote(rivals[0])}."
        )
