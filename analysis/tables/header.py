"""Find a table's header, and with it the separator or the sheet. People's files rarely begin with a clean one."""

import re
from collections.abc import Sequence
from statistics import median_high
from typing import NamedTuple

from analysis.errors import InputError, abbreviate_list, describe_unknown, describe_unknown_all
from analysis.tables.cells import normalize_name
from analysis.tables.formats import Reading


class MissingColumns(InputError):
    """No row of the file has the required columns. `header` is the row that was probably meant as its header."""

    def __init__(self, message: str, header: list[str]) -> None:
        super().__init__(message)
        self.header = header


class Header(NamedTuple):
    reading: Reading
    row_number: int  # 0 if the file has no header
    cells: list[str]
    width: int  # the number of the table's columns, which leaves out any empty cells at the end

    @property
    def n_filled(self) -> int:
        return sum(map(bool, self.cells))


def filled_readings(readings: list[Reading], name: str, sheet: str | None) -> list[Reading]:
    """Return the readings of the file, or of its chosen sheet, that give any rows."""
    if sheet is not None:
        sheets = [reading.sheet for reading in readings if reading.sheet is not None]
        readings = [reading for reading in readings if normalize_name(reading.sheet or "") == normalize_name(sheet)]
        if not readings:
            raise InputError(f"{name}: {describe_unknown('sheet', sheet, sheets)}")
    if not (readings := [reading for reading in readings if reading.first_rows]):
        raise InputError(f"{name} is empty")
    return readings


def header_with(column_sets: Sequence[Sequence[str]], readings: list[Reading], name: str) -> Header:
    """Find the row that has all the columns of one of the sets. The name "" stands for a column without a heading."""
    rows = [Header(each, number, cells, _extent(cells)) for each in readings for number, cells in each.first_rows]
    wanted = [set(map(normalize_name, filter(None, columns))) for columns in column_sets]
    headers = [row for row in rows if any(names <= set(map(normalize_name, row.cells)) for names in wanted)]
    if not headers:
        raise _missing_columns(column_sets[0], rows, name)
    _require_one_sheet([each.reading for each in headers], name, "all have the required columns")
    needs_unnamed = "" in column_sets[0]

    def merit(header: Header) -> tuple[bool, int, bool]:
        # Several rows can match: a title may consist of just a column's name, and a wrong separator may leave a few
        # columns intact. The real header is the one with the most filled cells. Spaces are the last resort.
        is_plausible = header.reading.usual_width > 1 if needs_unnamed else header.reading.separator != " "
        return is_plausible, header.n_filled, header.reading.separator == ","

    reading, number, cells, width = header = max(headers, key=merit)
    if not (needs_unnamed and all(cells[:width])):
        return header
    # Between spaces, R and pandas leave out the first heading. Otherwise the column comes after the named ones.
    widened = ["", *cells] if reading.separator == " " else [*cells, ""]
    return Header(reading, number, widened[: max(width + 1, len(cells))], width + 1)


def any_header(readings: list[Reading], name: str) -> Header:
    """Find the first row that reaches as far as most rows do, which a title does not."""
    reading = _best_reading(readings, name)
    width = median_high(_extent(cells) for _, cells in reading.first_rows)
    number, cells = next(row for row in reading.first_rows if _extent(row[1]) >= width)
    above = dict(reading.first_rows).get(number - 1, [])
    if all(above) and 1 < len(above) == width - 1 and all(re.match(r"-?[\d.]", cell) for cell in cells[1:width]):
        # R writes no heading, not even an empty one, above the rows' names. So the row that was found is data.
        number, cells = number - 1, ["", *above]
    return Header(reading, number, cells, _extent(cells))


def numbered_header(readings: list[Reading], name: str) -> Header:
    """Name the columns of a table that has no header 1, 2 and so on."""
    reading = _best_reading(readings, name)
    longest = max(len(cells) for _, cells in reading.first_rows)
    # Spaces and commas also occur inside values, so a row that they make longer than most is probably broken.
    width = reading.usual_width if reading.separator in (" ", ",") else longest
    return Header(reading, 0, [str(n + 1) for n in range(width)], width)


def _extent(cells: list[str]) -> int:
    """Return the number of cells up to the last one that is filled."""
    return max(index for index, cell in enumerate(cells) if cell) + 1


def _best_reading(readings: list[Reading], name: str) -> Reading:
    """Return the only sheet, or the text split at the first separator that divides most of its lines."""
    _require_one_sheet(readings, name, "all have rows")
    return next((reading for reading in readings if reading.usual_width > 1), readings[0])


def _require_one_sheet(fitting: list[Reading], name: str, why: str) -> None:
    if len(sheets := dict.fromkeys(reading.sheet for reading in fitting)) > 1:
        raise InputError(f"{name}: the sheets {abbreviate_list(sheets)} {why}. Choose one with the `sheet` option.")


def _missing_columns(columns: Sequence[str], rows: list[Header], name: str) -> MissingColumns:
    def likeness(row: Header) -> tuple[int, bool, int]:
        """Judge a row by its required columns, by whether it is as wide as the table, and by how many words it has."""
        n_required = len(set(map(normalize_name, filter(None, columns))) & set(map(normalize_name, row.cells)))
        is_wide = row.n_filled > max(1, row.reading.usual_width - 2)
        return n_required, is_wide, sum(bool(re.search(r"[^\W\d]", cell)) for cell in row.cells)

    cells = max(rows, key=likeness).cells
    absent = [column for column in filter(None, columns) if normalize_name(column) not in map(normalize_name, cells)]
    return MissingColumns(f"{name}: {describe_unknown_all('column', absent, filter(None, cells))}", cells)
