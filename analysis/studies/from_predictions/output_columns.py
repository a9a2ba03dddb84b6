"""Find the columns of a model's outputs. Those with other than the usual names are only suggested to the user."""

import re
from collections import defaultdict
from collections.abc import Sequence
from shlex import quote

from analysis.errors import InputError, abbreviate_list
from analysis.studies.roles import Roles, matching
from analysis.tables.cells import normalize_name
from analysis.tables.scale import MAX_CLASSES

NUMBERED_PROBABILITY = re.compile(r"(p ?|(?:prob|probs|proba|probability)(?: class)? ?)(\d+)")
ANY_NUMBERED = re.compile(r"(.*?)(\d+)")
PREFIXES_OF_CLASSES = ["p_", "prob_", "probs_", "proba_", "probability_", ""]
MAYBE_LIST = r"(.* )?(probs?|probas?|probabilit(y|ies)|logits?|softmax|scores|outputs)"
MAYBE_ABOVE = r"above|exceed|greater|over|cum|cut|thresh|\bg[te]|>"
MAX_NAMES_SUGGESTED = 10


def numbered_probability(column: str) -> re.Match | None:
    return NUMBERED_PROBABILITY.fullmatch(normalize_name(column))


def lowest_grade(columns: Sequence[str]) -> int | None:
    """Return the first number of columns such as p_1, p_2 and p_3, or None if they have other names."""
    numbers = [int(match[2]) for column in columns if (match := numbered_probability(column))]
    return numbers[0] if len(numbers) == len(columns) and _are_consecutive(numbers) else None


def stated_probabilities(names: Sequence[str], classes: Sequence[str | int] | None) -> list[str]:
    """Return the columns in --probability-columns, with a range such as logit_0..logit_4 written out."""
    if len(names) == 1 and (ends := re.fullmatch(r"(.*?)(\d{1,9})\.\.\1(\d{1,9})", names[0])):
        if not 2 <= len(numbers := range(int(ends[2]), int(ends[3]) + 1)) <= MAX_CLASSES:
            raise InputError(f"a range in --probability-columns must rise, and cover at most {MAX_CLASSES} columns")
        names = [ends[1] + str(number).zfill(len(ends[2])) for number in numbers]
    for numbered in _numbered_alike(names, ANY_NUMBERED).values():
        by_number = [name for _, name in numbered]
        is_in_text_order = by_number != list(names) == sorted(by_number)
        if is_in_text_order and not _named_after(classes, names):
            raise InputError(
                f"--probability-columns is sorted as text, so that {by_number[-1]} is not the last. Put the lowest "
                f"grade first, as in --probability-columns {quote(','.join(by_number))}."
            )
    if (in_order := _named_after(classes, names)) and len(in_order) == len(names) and in_order != list(names):
        raise InputError(
            "--probability-columns and --classes give the grades in different orders. Put the lowest first."
        )
    return list(names)


def find_probabilities(columns: list[str], classes: Sequence[str | int] | None) -> list[str]:
    """Return the columns of probabilities in the order of their classes."""
    named = _named_after(classes, columns)
    if named and matching("p .*", named) and not matching(r"p \d+", set(columns) - set(named)):
        return named
    by_prefix = _numbered_alike(columns, NUMBERED_PROBABILITY)
    for prefix in sorted(by_prefix, key=lambda prefix: prefix != "p "):
        numbers, names_in_order = zip(*by_prefix[prefix], strict=True)
        if _are_consecutive(numbers):
            # Numbers that are the classes' names follow --classes, which may run downwards.
            return named if set(named) >= set(names_in_order) else list(names_in_order)
        if prefix == "p ":  # Other names, such as p53, need not be probabilities at all.
            raise InputError(
                f"the probabilities are in {abbreviate_list(names_in_order)}, but each class needs one column: "
                "p_0, p_1 and so on. If the grades are not consecutive numbers, list them with --classes."
            )
    return named


def suggest_columns(roles: Roles) -> str:
    """Say which options would read a table in which neither a prediction nor probabilities were recognised."""
    for prefix, numbered in _numbered_alike(roles.free, ANY_NUMBERED).items():
        numbers, names = zip(*numbered, strict=True)
        if _are_consecutive(numbers) and not re.match(r"pred|model|method|net|reader|rater", prefix):
            return _suggest_outputs(f"{names[0]}..{names[-1]}", prefix)
    if lists := matching(MAYBE_LIST, roles.free):
        return _suggest_outputs(lists[0], normalize_name(lists[0]))
    likely = ",".join((roles.doubts["prediction"] or roles.free)[:MAX_NAMES_SUGGESTED]) or "COLUMN"
    return (
        f"Name the predicted grades, with a column for each model, as in --prediction-column {quote(likely)}. Name a "
        "model's outputs with --probability-columns, or if they are named after the grades, list those with --classes."
    )


def _suggest_outputs(columns: str, name: str) -> str:
    is_above, is_logit = bool(re.search(MAYBE_ABOVE, name)), "logit" in name
    kind, meaning = {
        (False, False): ("probabilities", "the probability of each grade"),
        (False, True): ("logits", "the logit of each grade"),
        (True, False): ("above", "the probability of being above each grade but the last"),
        (True, True): ("above_logits", "the logit of being above each grade but the last"),
    }[is_above, is_logit]
    # Left at its default, the kind is still asked for if the values could mean two things.
    stated = f" --output-kind {kind}" if is_above or is_logit else ""
    return f"If {columns} holds {meaning}, give --probability-columns {quote(columns)}{stated}."


def _named_after(classes: Sequence[str | int] | None, columns: Sequence[str]) -> list[str]:
    """Return a column for each class, such as p_mild or mild, or none unless all have one."""

    def spelled(name: str) -> str:
        return normalize_name(re.sub(r"(?<=[_ ])-(?=\d)", "minus ", name))  # p_-1 is not p_1.

    by_name = {spelled(name): name for name in columns}
    for prefix in PREFIXES_OF_CLASSES:
        if all(named := [by_name.get(spelled(f"{prefix}{grade}"), "") for grade in classes or []]):
            return named
    return []


def _numbered_alike(columns: Sequence[str], pattern: re.Pattern) -> dict[str, list[tuple[int, str]]]:
    """Return the numbers and names of the columns, in order, by the prefix. The pattern has a group for each."""
    by_prefix = defaultdict(list)
    for name in columns:
        if match := pattern.fullmatch(normalize_name(name)):
            by_prefix[match[1]].append((int(match[2]), name))
    return {prefix: sorted(numbered) for prefix, numbered in by_prefix.items()}


def _are_consecutive(numbers: Sequence[int]) -> bool:
    return len(numbers) > 1 and list(numbers) == list(range(numbers[0], numbers[0] + len(numbers)))
