"""Recognise the rows of a table that are not data: a second header, a row of totals, or a row that has been broken."""

import math
import re

from analysis.errors import quoted
from analysis.tables.cells import is_blank, parse_number

SUMMARY_WORD = re.compile(r"(grand )?(totals?|sum|mean|average):?", re.IGNORECASE)
FILE_NAME = re.compile(r".+\.[a-z]{3,4}", re.IGNORECASE)
# A row of totals may describe itself in a further cell, as in "Total, all patients" or "Total, 12 images".
SUMMARY_REMARK = re.compile(r"(all|overall|of|n\W)\b.*|\d+ \D+", re.IGNORECASE)


def looks_like_data(cell: str) -> bool:
    """Return whether a cell holds a number or a file's name, which headings seldom do."""
    return parse_number(cell) is not None or bool(FILE_NAME.fullmatch(cell))


def is_another_header(cells: list[str], names: set[str]) -> bool:
    """Return whether at least two of a row's cells, and at least half of its filled cells, are column names.

    A row of data can mention names too, as that of the method `qwk` does beside a column of `qwk` scores.
    """
    shared = len(names.intersection(map(str.casefold, cells)))
    if shared < 2 or shared < sum(map(bool, cells)) / 2:
        return False
    return not any(looks_like_data(cell) for cell in cells if cell.casefold() not in names)


def describe_summary(rows: list[list[str]]) -> str | None:
    """Say why the last row seems to sum up the others, or return None if it does not."""
    *above, last = rows
    index, word = next((index, cell) for index, cell in enumerate(last) if cell)
    if not SUMMARY_WORD.fullmatch(word) or any(row[index] == word for row in above):
        return None
    others = [
        (cell, [row[i] for row in above]) for i, cell in enumerate(last) if i != index and any(row[i] for row in above)
    ]
    # "Sum" is also a surname. Its row then has an id of its own, or else is complete and adds nothing up.
    if any(_is_new_id(cell, column) for cell, column in others):
        return None
    if word.casefold() == "sum" and all(cell and not _could_be_total(cell, column) for cell, column in others):
        return None
    return f"({quoted(word)}) looks like a summary of the rows above it. Delete it."


def _is_new_id(cell: str, column: list[str]) -> bool:
    """Return whether the cell is one more name in a column in which every row has a name of its own."""
    is_name = all(not is_blank(each) and parse_number(each) is None for each in [cell, *column])
    return is_name and len({cell, *column}) == len(column) + 1 and not SUMMARY_REMARK.fullmatch(cell)


def _could_be_total(cell: str, column: list[str]) -> bool:
    if (number := parse_number(cell)) is None:
        return bool(SUMMARY_REMARK.fullmatch(cell))
    return math.isclose(number, sum(parse_number(each) or 0 for each in column), rel_tol=0.05)


def describe_broken_row(cells: list[str], width: int, width_with_empty_headings: int, separator: str) -> str | None:
    """Say what is wrong with a row that a stray comma or quotation mark has broken. Return None for a sound row."""
    if separator == " " and len(cells) != width:  # Nothing shows which of its values is missing or was cut in two.
        return f"has {len(cells)} values for {width} columns. Quote values that have spaces, and write NA for a blank."
    # Commas often occur inside values, so an extra cell suggests that a value was split. With any other separator, a
    # cell without a heading is taken to be somebody's note.
    is_number_cut_at_comma = (
        len(cells) > width and cells[width].isdecimal() and cells[width - 1].lstrip("+-").isdecimal()
    )
    if separator == "," and (is_number_cut_at_comma or any(cells[width_with_empty_headings:])):
        return f"has {len(cells)} values under {width} headings. Quote values that have commas."
    if separator and separator != " " and width > 1:
        # A cell whose later lines all look like rows of the table has probably taken in those rows by mistake.
        for cell in cells:
            if "\n" in cell and all(line.count(separator) >= width - 1 for line in cell.split("\n")[1:]):
                return "has a quotation mark that swallows the rows below it. Remove it."
    return None
