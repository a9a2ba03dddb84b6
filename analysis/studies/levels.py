"""Recognise the factors of a user's table: the usual names of their columns, and the spellings of their levels."""

import re
from collections import Counter
from collections.abc import Iterable

from analysis.errors import abbreviate_list
from analysis.tables.cells import normalize_name, strip_zero_decimals

DATASET_COLUMNS = ["dataset", "data set", "data", "database", "corpus", "benchmark", "dataset name", "dataset id"]
SPLIT_COLUMNS = ["split", "partition", "fold", "repeat", "seed"]


def choose_spellings(cells: Iterable[str], column: str, notes: list[str]) -> dict[str, str]:
    """Return the name that each cell stands for, with one spelling for names that differ only in letter case.

    Names that were merged, and names that look like typing mistakes, are added to `notes`.
    """
    first_spelling: dict[str, str] = {}
    spelling = {
        cell: first_spelling.setdefault(strip_zero_decimals(cell).casefold(), strip_zero_decimals(cell))
        for cell in dict.fromkeys(cells)
    }
    if merged := [f"{cell!r} as {name!r}" for cell, name in spelling.items() if strip_zero_decimals(cell) != name]:
        notes.append(
            f"In the column {column}, names that differ only in letter case count as the same name. "
            f"The report reads {abbreviate_list(merged)}."
        )
    unpunctuated = {
        name: re.sub(r"[\s.,;:_-]", "", normalize_name(name)) for name in first_spelling.values() if name[:1].isalpha()
    }
    occurrences = Counter(unpunctuated.values())
    if alike := [repr(name) for name, bare in unpunctuated.items() if occurrences[bare] > 1]:
        notes.append(
            f"In the column {column}, {abbreviate_list(alike)} look alike, but count as different names. "
            "If they mean the same thing, correct the file."
        )
    return spelling
