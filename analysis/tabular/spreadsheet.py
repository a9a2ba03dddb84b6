"""Read a table from a CSV, TSV, xlsx or Parquet file, which may be zipped. Every cell is returned as text.

People's files are rarely clean, so the header, the separator and the sheet are found by looking for the required
columns.
"""

import csv
import io
import re
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice

from analysis.errors import InputError, abbreviate_list, describe_unknown, raise_if_problems
from analysis.tabular.text import decode

MAX_BYTES = 500 * 2**20
MAX_ROWS = 2_000_000
ROWS_SEARCHED_FOR_HEADER = 100
SEPARATORS = ",;\t|"
# These are the ways in which spreadsheets, R and pandas write a cell that has no value.
BLANKS = {"", "na", "n/a", "#n/a", "<na>", "nan", "none", "null", "-", "?"}
SUMMARY_ROW = re.compile(r"(grand )?(totals?|sum|mean|average):?", re.IGNORECASE)
NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)
COMMA_MAY_MARK_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")

NumberedRows = Iterator[tuple[int, list[str]]]


def normalize_name(text: str) -> str:
    """Return a name in lower case with single spaces between its words, so that "Image_ID" matches "image id"."""
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", unicodedata.normalize("NFKC", text).casefold().strip())


def parse_number(text: str) -> float | None:
    """Return the finite number in `text`, which may have a decimal point or a decimal comma, or else None."""
    text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-").strip()
    if not NUMBER.fullmatch(text):
        return None
    number = float(text.replace(",", "."))
    return number if abs(number) < float("inf") else None


def strip_zero_decimals(text: str) -> str:
    """Turn `12.0` into `12`, to restore an id that some program saved as a number. Leading zeros are kept."""
    return re.sub(r"^(\d+)[.,]0+$", r"\1", text)


@dataclass(frozen=True)
class Table:
    name: str
    header: list[str]
    rows: list[list[str]]  # Every row has as many cells as the header.
    row_numbers: list[int]  # the number that an editor or a spreadsheet shows for each row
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

        "1,234" could mean 1234 or 1.234. It is read as 1.234 if the rest of the table shows that its commas are decimal
        commas, and otherwise gives None.
        """
        return None if COMMA_MAY_MARK_THOUSANDS.fullmatch(cell) and not self._has_decimal_commas else parse_number(cell)

    @cached_property
    def _has_decimal_commas(self) -> bool:
        return self.separator == ";" or any(
            "," in cell and NUMBER.fullmatch(cell) and not COMMA_MAY_MARK_THOUSANDS.fullmatch(cell)
            for row in self.rows
            for cell in row
        )


@dataclass(frozen=True)
class _Reading:
    """One possible way to read a file as rows: one sheet of a workbook, or the text split at one separator."""

    rows: Callable[[], NumberedRows]
    sheet: str | None = None
    separator: str = ""


def read_table(content: bytes, name: str, *column_sets: Sequence[str], sheet: str | None = None) -> Table:
    """Find and read the table in a file's content. `name` is the file's name, for error messages.

    The header must have all the columns of at least one of `column_sets`. It is looked for in the first rows of every
    sheet, or with every separator. If none is found, the error names the missing columns of the first set.
    """
    readings = _possible_readings(content, name)
    if sheet is not None:
        sheets = [reading.sheet for reading in readings if reading.sheet is not None]
        readings = [reading for reading in readings if normalize_name(reading.sheet or "") == normalize_name(sheet)]
        if not readings:
            raise InputError(f"{name}: {describe_unknown('sheet', sheet, sheets)}")
    candidates = [(reading, number, cells) for reading in readings for number, cells in _first_rows(reading)]
    if not candidates:
        raise InputError(f"{name} is empty")
    wanted = [set(map(normalize_name, columns)) for columns in column_sets]
    headers = [
        (reading, number, cells)
        for reading, number, cells in candidates
        if any(names <= set(map(normalize_name, cells)) for names in wanted)
    ]
    if not headers:
        # The row that was probably meant as the header has the most required columns, and then the most filled cells.
        likeliest = max(
            (cells for _, _, cells in candidates),
            key=lambda cells: (len(wanted[0] & set(map(normalize_name, cells))), sum(map(bool, cells))),
        )
        absent = [column for column in column_sets[0] if normalize_name(column) not in map(normalize_name, likeliest)]
        raise_if_problems([describe_unknown("column", column, filter(None, likeliest)) for column in absent], name)
    if len(sheets_with_columns := dict.fromkeys(reading.sheet for reading, _, _ in headers)) > 1:
        raise InputError(
            f"{name}: the sheets {abbreviate_list(sheets_with_columns)} all have the required columns. "
            "Choose one with the `sheet` option."
        )
    # Several rows can match: a title may consist of just a column's name, and a wrong separator may leave a few
    # columns intact. The real header is the one with the most filled cells.
    reading, header_row, header = max(headers, key=lambda candidate: sum(map(bool, candidate[2])))
    return _read_below_header(name, reading, header_row, header)


def _read_below_header(name: str, reading: _Reading, header_row: int, header: list[str]) -> Table:
    """Collect the rows below the header, and raise an InputError that lists any which cannot be trusted."""
    rows, numbers, problems = [], [], []
    width = max(index for index, cell in enumerate(header) if cell) + 1
    names = set(map(str.casefold, filter(None, header)))
    for number, cells in reading.rows():
        if not any(cells[:width]) or cells[:width] == header[:width]:  # Concatenated files repeat their header.
            continue
        if number != header_row - 1 and _is_another_header(cells, names):
            problems.append(
                f"rows {number} and {header_row} are two different headers. Give every row the same columns."
            )
        if number < header_row:
            continue
        if fault := _describe_broken_row(cells, width, len(header), reading.separator):
            problems.append(f"row {number} {fault}")
        rows.append(cells[:width] + [""] * (width - len(cells)))
        numbers.append(number)
        if len(rows) > MAX_ROWS:
            raise InputError(f"{name} has more rows than the limit of {MAX_ROWS:,}")
    if not rows:
        raise InputError(f"{name} has no rows below its header")
    index, first_cell = next((index, cell) for index, cell in enumerate(rows[-1]) if cell)
    if SUMMARY_ROW.fullmatch(first_cell) and sum(row[index] == first_cell for row in rows) == 1:
        problems.append(f"row {numbers[-1]} ({first_cell!r}) looks like a summary of the rows above it. Delete it.")
    raise_if_problems(problems, name)
    return Table(name, header[:width], rows, numbers, reading.separator)


def _is_another_header(cells: list[str], names: set[str]) -> bool:
    """Return whether at least two of a row's cells, and at least half of its filled cells, are column names."""
    shared = len(names.intersection(map(str.casefold, cells)))
    return shared >= 2 and shared >= sum(map(bool, cells)) / 2


def _describe_broken_row(cells: list[str], width: int, width_with_empty_headings: int, separator: str) -> str | None:
    """Say what is wrong with a row that a stray comma or quotation mark has broken. Return None for a sound row."""
    # Commas often occur inside values, so an extra cell suggests that a value was split. With any other separator, a
    # cell without a heading is taken to be somebody's note.
    is_number_cut_at_comma = (
        len(cells) > width and cells[width].isdecimal() and cells[width - 1].lstrip("+-").isdecimal()
    )
    if separator == "," and (is_number_cut_at_comma or any(cells[width_with_empty_headings:])):
        return f"has {len(cells)} values under {width} headings. Quote values that have commas."
    if separator and width > 1:
        # A cell whose later lines all look like rows of the table has probably taken in those rows by mistake.
        for cell in cells:
            if "\n" in cell and all(line.count(separator) >= width - 1 for line in cell.split("\n")[1:]):
                return "has a quotation mark that swallows the rows below it. Remove it."
    return None


def _first_rows(reading: _Reading) -> NumberedRows:
    """Yield the non-empty rows near the top of the file, which are the ones that could be the header."""
    try:
        yield from (row for row in islice(reading.rows(), ROWS_SEARCHED_FOR_HEADER) if any(row[1]))
    except InputError:
        # The quotation marks make no sense with this separator, which may simply be the wrong one. If it is the right
        # one, `_read_below_header` meets the same error and reports it.
        return


def _possible_readings(content: bytes, name: str) -> list[_Reading]:
    """Return every way in which the file could be read as rows. Its content decides its format, not its name."""
    if len(content) > MAX_BYTES:
        raise InputError(f"{name} is larger than the limit of {MAX_BYTES // 2**20} MB for a table")
    if content.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError(f"{name} is an old .xls workbook, or has a password. Save it as plain .xlsx or CSV.")
    if content.startswith(b"PAR1"):
        return [_Reading(partial(_numbered, _parquet_rows(content, name)))]
    if content.startswith(b"PK\x03\x04"):
        if (inner := _unzip_single_file(content, name)) is not None:
            return _possible_readings(inner, name)
        from analysis.tabular.workbook import read_sheets

        return [_Reading(partial(_numbered, rows), title) for title, rows in read_sheets(content, name).items()]
    text = decode(content, name)
    return [_Reading(partial(_text_rows, text, separator, name), separator=separator) for separator in SEPARATORS]


def _unzip_single_file(content: bytes, name: str) -> bytes | None:
    """Return the content of the only file in a zip archive, or None if the archive is an .xlsx workbook.

    The file is read in memory and is never unpacked to disk.
    """
    try:
        archive = zipfile.ZipFile(io.BytesIO(content))
        if "[Content_Types].xml" in archive.namelist():
            return None
        members = [m for m in archive.infolist() if not (m.is_dir() or re.search(r"(^|/)(__MACOSX|\.\w)", m.filename))]
        if len(members) != 1 or members[0].filename.lower().endswith(".zip"):
            raise InputError(f"{name} is an archive that does not hold exactly one table. Give an .xlsx or CSV file.")
        if members[0].file_size > MAX_BYTES:
            raise InputError(f"{name} unpacks to more than the limit of {MAX_BYTES // 2**20} MB for a table")
        return archive.read(members[0])
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise InputError(f"{name} is damaged or cut short ({error})") from None


def _parquet_rows(content: bytes, name: str) -> list[list[str]]:
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(io.BytesIO(content))
        if file.metadata.num_rows > MAX_ROWS:
            raise InputError(f"{name} has more rows than the limit of {MAX_ROWS:,}")
        columns = file.read().to_pydict()
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{name} is not a readable Parquet file ({error})") from None
    values = zip(*columns.values(), strict=True)
    return [list(columns), *(["" if cell is None else str(cell) for cell in row] for row in values)]


def _text_rows(text: str, separator: str, name: str) -> NumberedRows:
    csv.field_size_limit(MAX_BYTES)
    lines = ("\n" if line.startswith("```") else line.rstrip(" \n") + "\n" for line in io.StringIO(text))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    first_line = 1
    try:
        for cells in reader:
            yield first_line, clean_cells(cells)
            first_line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{name}, row {first_line}: a quotation mark is unmatched or misplaced ({error})") from None


def _numbered(rows: Iterable[list[str]]) -> NumberedRows:
    return enumerate(map(clean_cells, rows), start=1)


def clean_cells(cells: list[str]) -> list[str]:
    """Strip surrounding spaces, remove zero-width spaces, and give accented letters one Unicode form."""
    return [
        cell.strip() if cell.isascii() else unicodedata.normalize("NFC", cell).replace("\u200b", "").strip()
        for cell in cells
    ]
