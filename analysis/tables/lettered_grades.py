"""Recognise grades such as `4a`, which divide a numbered class, and show the `classes` that reads them."""

import json
import re
from collections.abc import Sequence

from analysis.errors import abbreviate_list
from analysis.tables.cells import comparable, is_blank
from analysis.tables.codes import stray_codes
from analysis.tables.scale import Grading, NoScale

LETTERED = re.compile(r"(\d{1,2}) ?[a-z+-]", re.IGNORECASE)


def refuse_lettered_grades(grades: Sequence[str], settings: Grading) -> None:
    """Raise `NoScale` if such grades are not listed, and each has a class to join. Dropping them would bias it."""
    dropped, rank_of = set(map(comparable, settings.drop_labels or ())), settings.rank_of
    kept = {key: grade for grade in grades if (key := comparable(grade)) not in dropped and not is_blank(grade)}
    matches = (LETTERED.fullmatch(grade) for key, grade in kept.items() if key not in rank_of)
    if settings.bins or not (number_of := dict(sorted((match[0], int(match[1])) for match in matches if match))):
        return
    classes = [list(words) for words in settings.classes]
    if rank_of.keys().isdisjoint([*kept, *number_of.values()]):  # The classes are not listed, or are only named.
        present = {*number_of.values(), *(int(key) for key in kept if isinstance(key, float) and abs(key) < 100)}
        present -= set(stray_codes(present))
        numbers = range(min(present), max(present) + 1)
        if classes and len(classes) != len(numbers):
            return
        classes = [[*words, str(number)] for words, number in zip(classes or [[]] * len(numbers), numbers, strict=True)]
    rank_of = Grading(classes).rank_of
    if not all(number in rank_of for number in number_of.values()):
        return
    for grade, number in number_of.items():
        classes[rank_of[number]].append(grade)
    raise NoScale(
        f"some grades are a number and a letter ({abbreviate_list(number_of)})",
        f"To count each with its number, set `classes: [{', '.join(map(_as_yaml, classes))}]`. To keep them apart, "
        "list each as a class of its own.",
    )


def _as_yaml(words: list[str]) -> str:
    text = ", ".join(word if re.fullmatch(r"-?\d+[a-z]?", word) else json.dumps(word) for word in words)
    return f"[{text}]" if len(words) > 1 else text
