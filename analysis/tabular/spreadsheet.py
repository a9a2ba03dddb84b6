"""Read a table as people and spreadsheets save it: CSV, TSV, xlsx or Parquet, perhaps zipped. Cells stay text."""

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

MOST_BYTES = 500 * 2**20
MOST_ROWS = 2_000_000
ROWS_SEARCHED_FOR_HEADER = 100
SEPARATORS = ",;\t|"
# How spreadsheets, R and pandas write a cell without a value.
BLANKS = {"", "na", "n/a", "#n/a", "<na>", "nan", "none", "null", "-", "?"}
SUMMARY_ROW = re.compile(r"(grand )?(totals?|sum|mean|average):?", re.IGNORECASE)
NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)
COMMA_MAY_MARK_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")

NumberedRows = Iterator[tuple[int, list[str]]]


def normalize_name(text: str) -> str:
    """What is left of a name once letter case and the choice of space, hyphen or underscore are set aside."""
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", unicodedata.normalize("NFKC", text).casefold().strip())


def parse_number(text: str) -> float | None:
    """With a decimal point or a decimal comma. None if the text is anything else."""
    text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-").strip()
    if not NUMBER.fullmatch(text):
        return None
    number = float(text.replace(",", "."))
    return number if abs(number) < float("inf") else None


def strip_zero_decimals(text: str) -> str:
    """An id that a program has taken for a number, `12.0`, is `12`. Leading zeros stay."""
    return re.sub(r"^(\d+)[.,]0+$", r"\1", text)


@dataclass(frozen=True)
class Table:
    name: str
    header: list[str]
    rows: list[list[str]]  # as wide as the header
    row_numbers: list[int]  # as an editor or a spreadsheet shows them
    separator: str

    def has(self, column: str) -> bool:
        return normalize_name(column) in map(normalize_name, self.header)

    def column(self, column: str) -> list[str]:
        places = [place for place, name in enumerate(self.header) if name == column] or [
            place for place, name in enumerate(self.header) if normalize_name(name) == normalize_name(column)
        ]
        if not places:
            raise InputError(f"{self.name}: {describe_unknown('column', column, filter(None, self.header))}")
        if len(places) > 1:
            raise InputError(f"{self.name} has {len(places)} columns named {column!r}. Rename all but one.")
        return [row[places[0]] for row in self.rows]

    def number(self, cell: str) -> float | None:
        """As `parse_number`, but 1,234 is a number only where the table shows that its commas are decimal ones."""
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
    """One way to see a file as rows: a sheet of a workbook, or text cut at one separator."""

    rows: Callable[[], NumberedRows]
    sheet: str | None = None
    separator: str = ""


def read_table(content: bytes, name: str, *column_sets: Sequence[str], sheet: str | None = None) -> Table:
    """The table whose header is the first row that has all the columns of one of `column_sets`."""
    readings = _readings(content, name)
    if sheet is not None:
        sheets = [reading.sheet for reading in readings if reading.sheet is not None]
        readings = [reading for reading in readings if normalize_name(reading.sheet or "") == normalize_name(sheet)]
        if not readings:
            raise InputError(f"{name}: {describe_unknown('sheet', sheet, sheets)}")
    starts = [(reading, number, cells) for reading in readings for number, cells in _first_rows(reading)]
    if not starts:
        raise InputError(f"{name} is empty")
    wanted = [set(map(normalize_name, columns)) for columns in column_sets]
    headers = [start for start in starts if any(names <= set(map(normalize_name, start[2])) for names in wanted)]
    if not headers:
        likeliest = max(starts, key=lambda s: (len(wanted[0] & set(map(normalize_name, s[2]))), sum(map(bool, s[2]))))[
            2
        ]
        absent = [column for column in column_sets[0] if normalize_name(column) not in map(normalize_name, likeliest)]
        raise_if_problems([describe_unknown("column", column, filter(None, likeliest)) for column in absent], name)
    if len(sheets_with_columns := dict.fromkeys(reading.sheet for reading, _, _ in headers)) > 1:
        raise InputError(
            f"{name}: the sheets {abbreviate_list(sheets_with_columns)} all have these columns. Name the `sheet`."
        )
    # A title may be one of the names alone, and a wrong separator leaves few columns: the fullest row is the header.
    reading, header_row, header = max(headers, key=lambda start: sum(map(bool, start[2])))
    return _table(name, reading, header_row, header)


def _table(name: str, reading: _Reading, header_row: int, header: list[str]) -> Table:
    rows, numbers, problems = [], [], []
    width = max(place for place, cell in enumerate(header) if cell) + 1
    names = set(map(str.casefold, filter(None, header)))
    for number, cells in reading.rows():
        if not any(cells[:width]) or cells[:width] == header[:width]:  # joined files repeat their header
            continue
        if number != header_row - 1 and _is_another_header(cells, names):
            problems.append(
                f"rows {number} and {header_row} are two different headers. Give every row the same columns."
            )
        if number < header_row:
            continue
        if fault := _broken_row(cells, width, len(header), reading.separator):
            problems.append(f"row {number} {fault}")
        rows.append(cells[:width] + [""] * (width - len(cells)))
        numbers.append(number)
        if len(rows) > MOST_ROWS:
            raise InputError(f"{name} has more rows than the limit of {MOST_ROWS:,}")
    if not rows:
        raise InputError(f"{name} has no rows below its header")
    place, first_cell = next((place, cell) for place, cell in enumerate(rows[-1]) if cell)
    if SUMMARY_ROW.fullmatch(first_cell) and sum(row[place] == first_cell for row in rows) == 1:
        problems.append(f"row {numbers[-1]} ({first_cell!r}) looks like a summary of the rows above it. Delete it.")
    raise_if_problems(problems, name)
    return Table(name, header[:width], rows, numbers, reading.separator)


def _is_another_header(cells: list[str], names: set[str]) -> bool:
    shared = len(names.intersection(map(str.casefold, cells)))
    return shared >= 2 and shared >= sum(map(bool, cells)) / 2


def _broken_row(cells: list[str], width: int, with_empty_headings: int, separator: str) -> str | None:
    # Only commas also occur inside values. With any other separator, a cell without a heading is somebody's note.
    cut_number = len(cells) > width and cells[width].isdecimal() and cells[width - 1].lstrip("+-").isdecimal()
    if separator == "," and (cut_number or any(cells[with_empty_headings:])):
        return f"has {len(cells)} values under {width} headings. Quote values that have commas."
    if separator and width > 1:
        for cell in cells:
            if "\n" in cell and all(line.count(separator) >= width - 1 for line in cell.split("\n")[1:]):
                return "has a quotation mark that swallows the rows below it. Remove it."
    return None


def _first_rows(reading: _Reading) -> NumberedRows:
    try:
        yield from (row for row in islice(reading.rows(), ROWS_SEARCHED_FOR_HEADER) if any(row[1]))
    except InputError:
        return  # quotes that make no sense with this separator; if it is the right one, `_table` says so


def _readings(content: bytes, name: str) -> list[_Reading]:
    if len(content) > MOST_BYTES:
        raise InputError(f"{name} is larger than the limit of {MOST_BYTES // 2**20} MB for a table")
    if content.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError(f"{name} is an old .xls workbook, or has a password. Save it as plain .xlsx or CSV.")
    if content.startswith(b"PAR1"):
        return [_Reading(partial(_numbered, _parquet_rows(content, name)))]
    if content.startswith(b"PK\x03\x04"):
        if (inner := _only_member(content, name)) is not None:
            return _readings(inner, name)
        from analysis.tabular.workbook import read_sheets

        return [_Reading(partial(_numbered, rows), title) for title, rows in read_sheets(content, name).items()]
    text = decode(content, name)
    return [_Reading(partial(_text_rows, text, separator, name), separator=separator) for separator in SEPARATORS]


def _only_member(content: bytes, name: str) -> bytes | None:
    """The one file in a zip archive, which is read in memory and never unpacked. None for a workbook."""
    try:
        archive = zipfile.ZipFile(io.BytesIO(content))
        if "[Content_Types].xml" in archive.namelist():
            return None
        members = [m for m in archive.infolist() if not (m.is_dir() or re.search(r"(^|/)(__MACOSX|\.\w)", m.filename))]
        if len(members) != 1 or members[0].filename.lower().endswith(".zip"):
            raise InputError(f"{name} is an archive that does not hold exactly one table. Give an .xlsx or CSV file.")
        if members[0].file_size > MOST_BYTES:
            raise InputError(f"{name} unpacks to more than the limit of {MOST_BYTES // 2**20} MB for a table")
        return archive.read(members[0])
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise InputError(f"{name} is damaged or cut short ({error})") from None


def _parquet_rows(content: bytes, name: str) -> list[list[str]]:
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(io.BytesIO(content))
        if file.metadata.num_rows > MOST_ROWS:
            raise InputError(f"{name} has more rows than the limit of {MOST_ROWS:,}")
        columns = file.read().to_pydict()
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{name} is not a readable Parquet file ({error})") from None
    values = zip(*columns.values(), strict=True)
    return [list(columns), *(["" if cell is None else str(cell) for cell in row] for row in values)]


def _text_rows(text: str, separator: str, name: str) -> NumberedRows:
    csv.field_size_limit(MOST_BYTES)
    lines = ("\n" if line.startswith("```") else line.rstrip(" \n") + "\n" for line in io.StringIO(text))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    start = 1
    try:
        for cells in reader:
            yield start, _cleaned(cells)
            start = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{name}, row {start}: a quotation mark is unmatched or misplaced ({error})") from None


def _numbered(rows: Iterable[list[str]]) -> NumberedRows:
    return enumerate(map(_cleaned, rows), start=1)


def _cleaned(cells: list[str]) -> list[str]:
    return [
        cell.strip() if cell.isascii() else unicodedata.normalize("NFC", cell).replace("\u200b", "").strip()
        for cell in cells
    ]
