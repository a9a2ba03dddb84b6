"""Read a table from a CSV, TSV, xlsx or Parquet file, which may be zipped. Every cell is returned as text.

People's files are rarely clean, so the header, the separator and the sheet are found by looking for the required
columns.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import median_high
from typing import NamedTuple, NoReturn

from analysis.errors import (
    InputError,
    abbreviate_list,
    describe_unknown,
    describe_unknown_all,
    explain_os_error,
    problem_of,
    raise_if_problems,
)
from analysis.tables import readings
from analysis.tables.cells import NUMBER, normalize_name, parse_number
from analysis.tables.readings import Reading
from analysis.tables.suspect_rows import describe_broken_row, describe_summary, is_another_header, looks_like_data

MAY_MARK_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


class MissingColumns(InputError):
    """No row of the file has the required columns. `header` is the row that was probably meant as its header."""

    def __init__(self, message: str, header: list[str]) -> None:
        super().__init__(message)
        self.header = header


@dataclass(frozen=True)
class Table:
    name: str
    header: list[str]
    rows: list[list[str]]  # Every row has as many cells as the header.
    # the number that an editor or a spreadsheet shows for each row, with its file if several were joined
    row_numbers: Sequence[int | str]
    separator: str  # empty for a workbook or a Parquet file

    def has(self, column: str) -> bool:
        return normalize_name(column) in map(normalize_name, self.header)

    def column(self, column: str) -> list[str]:
        position = self.position(column)
        return [row[position] for row in self.rows]

    def position(self, column: str) -> int:
        """Find a column in the header. An exact match of the name is preferred to one under `normalize_name`."""
        indices = [index for index, name in enumerate(self.header) if name == column] or [
            index for index, name in enumerate(self.header) if normalize_name(name) == normalize_name(column)
        ]
        if not indices:
            raise InputError(f"{self.name}: {describe_unknown('column', column, filter(None, self.header))}")
        if len(indices) > 1:
            raise InputError(f"{self.name} has {len(indices)} columns named {column!r}. Rename all but one.")
        return indices[0]

    def number(self, cell: str) -> float | None:
        """Return the number in a cell, or None if it holds none.

        "1,234" and "1.234" could each mean 1234. The first gives None unless the rest of the table shows that its
        commas are decimal marks. The second gives None if the table shows that only its commas are.
        """
        if MAY_MARK_THOUSANDS.fullmatch(cell):
            marks = self._decimal_marks
            has_decimal_commas = "," in marks or (self.separator == ";" and not marks)
            if not (has_decimal_commas if "," in cell else marks != {","}):
                return None
        return parse_number(cell)

    @cached_property
    def _decimal_marks(self) -> set[str]:
        """Return which of the point and the comma some cell clearly uses as a decimal mark."""

        def is_used(mark: str) -> bool:
            cells = (cell for row in self.rows for cell in row if mark in cell)
            return any(NUMBER.fullmatch(cell) and not MAY_MARK_THOUSANDS.fullmatch(cell) for cell in cells)

        return set(filter(is_used, ".,"))


class _Header(NamedTuple):
    reading: Reading
    row_number: int  # 0 if the file has no header
    cells: list[str]

    @property
    def n_filled(self) -> int:
        return sum(map(bool, self.cells))


def read_bytes(path: Path) -> bytes:
    """Return the content of a table's file, unless it is past the limit."""
    with explain_os_error(f"cannot read {path}"):
        if path.stat().st_size > readings.MAX_BYTES:
            raise readings.too_many_bytes(path.name)
        return path.read_bytes()


def read_table(content: bytes, name: str, *column_sets: Sequence[str], sheet: str | None = None) -> Table:
    """Find and read the table in a file's content. `name` is the file's name, for error messages.

    The header must have all the columns of at least one of `column_sets`. It is looked for in the first rows of every
    sheet, or with every separator. If none is found, the error names the missing columns of the first set. The name ""
    stands for a column without a heading.
    """
    candidates = [_Header(each, *row) for each in _readings_of(content, name, sheet) for row in each.first_rows]
    wanted = [set(map(normalize_name, filter(None, columns))) for columns in column_sets]
    headers = [each for each in candidates if any(names <= set(map(normalize_name, each.cells)) for names in wanted)]
    if not headers:
        _raise_missing_columns(name, candidates, column_sets[0])
    _require_one_sheet(name, [each.reading for each in headers], "all have the required columns")
    # Several rows can match: a title may consist of just a column's name, and a wrong separator may leave a few
    # columns intact. The real header is the one with the most filled cells. Spaces are the last resort.
    header = max(
        headers,
        key=lambda each: (
            _is_plausible(each.reading, "" in column_sets[0]),
            each.n_filled,
            each.reading.separator == ",",
        ),
    )
    width = _extent(header.cells)
    if "" in column_sets[0] and all(header.cells[:width]):
        # Between spaces, R and pandas leave out the first heading. Otherwise the column comes after the named ones.
        cells = ["", *header.cells] if header.reading.separator == " " else [*header.cells, ""]
        width, header = width + 1, header._replace(cells=cells[: max(width + 1, len(header.cells))])
    return refuse_summary(_read_rows(name, header, width))


def read_without_header(content: bytes, name: str, sheet: str | None = None) -> Table:
    """Read a table that has no header. Its columns are named 1, 2 and so on."""
    reading = _best_reading(content, name, sheet)
    # Spaces and commas also occur inside values, so a row that they make longer than most is probably broken.
    width = (
        reading.usual_width if reading.separator in (" ", ",") else max(len(cells) for _, cells in reading.first_rows)
    )
    return refuse_summary(_read_rows(name, _Header(reading, 0, [str(n + 1) for n in range(width)]), width))


def read_any_table(content: bytes, name: str, sheet: str | None = None) -> Table:
    """Read a table whose headings are not known beforehand. Any rows of totals are left in it.

    Its header is the first row that reaches as far as most rows do, which a title does not.
    """
    reading = _best_reading(content, name, sheet)
    width = median_high(_extent(cells) for _, cells in reading.first_rows)
    header = next(_Header(reading, number, cells) for number, cells in reading.first_rows if _extent(cells) >= width)
    above = dict(reading.first_rows).get(header.row_number - 1, [])
    if all(above) and 1 < len(above) == width - 1 and all(re.match(r"-?[\d.]", cell) for cell in header.cells[1:width]):
        # R writes no heading, not even an empty one, above the rows' names. So the row that was found is data.
        header = _Header(reading, header.row_number - 1, ["", *above])
    return _read_rows(name, header, _extent(header.cells))


def _is_plausible(reading: Reading, needs_unnamed_column: bool) -> bool:
    return reading.usual_width > 1 if needs_unnamed_column else reading.separator != " "


def _readings_of(content: bytes, name: str, sheet: str | None) -> list[Reading]:
    """Return the ways to read the file, or its chosen sheet, that give any rows."""
    possible = readings.possible_readings(content, name)
    if sheet is not None:
        sheets = [reading.sheet for reading in possible if reading.sheet is not None]
        possible = [reading for reading in possible if normalize_name(reading.sheet or "") == normalize_name(sheet)]
        if not possible:
            raise InputError(f"{name}: {describe_unknown('sheet', sheet, sheets)}")
    if not (possible := [reading for reading in possible if reading.first_rows]):
        raise InputError(f"{name} is empty")
    return possible


def _best_reading(content: bytes, name: str, sheet: str | None) -> Reading:
    """Return the only sheet that has rows, or the text split at the first separator that divides most of its lines."""
    possible = _readings_of(content, name, sheet)
    _require_one_sheet(name, possible, "all have rows")
    return next((reading for reading in possible if reading.usual_width > 1), possible[0])


def _require_one_sheet(name: str, fitting: list[Reading], why: str) -> None:
    if len(sheets := dict.fromkeys(reading.sheet for reading in fitting)) > 1:
        raise InputError(f"{name}: the sheets {abbreviate_list(sheets)} {why}. Choose one with the `sheet` option.")


def _raise_missing_columns(name: str, candidates: list[_Header], columns: Sequence[str]) -> NoReturn:
    def likeness(header: _Header) -> tuple[int, bool, int]:
        """Judge a row by its required columns, by whether it is as wide as the table, and by how early it comes."""
        n_required = len(set(map(normalize_name, filter(None, columns))) & set(map(normalize_name, header.cells)))
        is_wide = header.n_filled > max(1, header.reading.usual_width - 2)
        return n_required, is_wide, sum(bool(re.search(r"[^\W\d]", cell)) for cell in header.cells)

    cells = max(candidates, key=likeness).cells
    absent = [column for column in filter(None, columns) if normalize_name(column) not in map(normalize_name, cells)]
    raise MissingColumns(f"{name}: {describe_unknown_all('column', absent, filter(None, cells))}", cells)


def _extent(cells: list[str]) -> int:
    """Return the number of cells up to the last one that is filled."""
    return max(index for index, cell in enumerate(cells) if cell) + 1


def _read_rows(name: str, header: _Header, width: int) -> Table:
    """Collect the rows below the header, and raise an InputError that lists any which cannot be trusted."""
    reading, header_row, headings = header
    rows, numbers, problems, repeated = [], [], [], headings[: _extent(headings)]
    # Headings that are numbers, such as those of folds, say nothing about a row in which the same numbers occur.
    names = {heading.casefold() for heading in headings if heading and not looks_like_data(heading)}
    for number, cells in reading.rows():
        # Concatenated files repeat their header.
        if number == header_row or not any(cells[:width]) or (header_row and cells[: len(repeated)] == repeated):
            continue
        if number != header_row - 1 and is_another_header(cells, names):
            problems.append(
                problem_of(
                    "two headers",
                    f"rows {number} and {header_row} are two different headers. Give every row the same columns.",
                )
            )
        if number < header_row:
            continue
        if fault := describe_broken_row(cells, width, len(headings), reading.separator):
            problems.append(problem_of("broken row", f"row {number} {fault}"))
        rows.append(cells[:width] + [""] * (width - len(cells)))
        numbers.append(number)
        if len(rows) > readings.MAX_ROWS:
            raise readings.too_many_rows(name)
    if not rows:
        raise InputError(f"{name} has no rows below its header")
    raise_if_problems(problems, name)
    return Table(name, headings[:width], rows, numbers, reading.separator)


def refuse_summary(table: Table) -> Table:
    """Return the table as it is, or raise an InputError if its last row holds totals."""
    if fault := describe_summary(table.rows):
        raise InputError(f"{table.name}: row {table.row_numbers[-1]} {fault}")
    return table
