"""Find a column of a table by a name that a person typed, and read the numbers in its cells."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import cache

import pandas as pd

from analysis.errors import InputError, describe_unknown
from analysis.tables.cells import NUMBER, normalize_name, parse_number
from analysis.tables.rows import errors_about

MAY_MARK_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


def has_column(headings: Iterable, name: str) -> bool:
    """Check a table, or a list of headings, for a column of this name in any spelling."""
    return normalize_name(name) in map(normalize_name, headings)


def find_heading(headings: Sequence[str], name: str) -> str:
    """Return the one heading of this name. An exact match is preferred to another spelling."""
    found = [heading for heading in headings if heading == name] or [
        heading for heading in headings if normalize_name(heading) == normalize_name(name)
    ]
    if not found:
        raise InputError(describe_unknown("column", name, filter(None, headings)))
    if len(found) > 1:
        raise InputError(f"it has {len(found)} columns named {name!r}. Rename all but one.")
    return found[0]


def find_column(table: pd.DataFrame, name: str) -> str:
    with errors_about(table.attrs["name"]):
        return find_heading(list(table.columns), name)


def cells_of(table: pd.DataFrame, name: str) -> list[str]:
    return table[find_column(table, name)].tolist()


def number_parser(table: pd.DataFrame) -> Callable[[str], float | None]:
    """Return a function that gives the number in one of the table's cells, or None if it holds none.

    "1,234" and "1.234" could each mean 1234. The first gives None unless the rest of the table shows that its commas
    are decimal marks. The second gives None if the table shows that only its commas are.
    """

    @cache
    def is_decimal_mark(mark: str) -> bool:
        cells = (cell for _, column in table.items() for cell in column.tolist() if mark in cell)
        return any(NUMBER.fullmatch(cell) and not MAY_MARK_THOUSANDS.fullmatch(cell) for cell in cells)

    def number(cell: str) -> float | None:
        if not MAY_MARK_THOUSANDS.fullmatch(cell):
            return parse_number(cell)
        points, commas = is_decimal_mark("."), is_decimal_mark(",")
        is_clear = commas or (table.attrs["separator"] == ";" and not points) if "," in cell else points or not commas
        return parse_number(cell) if is_clear else None

    return number
