"""List the ways in which a file's bytes could be read as rows of text. `spreadsheet.py` chooses among them."""

import csv
import io
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice

from analysis.errors import InputError
from analysis.tables.cells import clean_cells
from analysis.tables.text import decode

MAX_BYTES = 500 * 2**20
MAX_ROWS = 2_000_000
ROWS_SEARCHED_FOR_HEADER = 100
# If several fit a file equally well, the first is taken. Commas come last, because they also occur in numbers.
SEPARATORS = ";\t|,"
TABLE_SUFFIXES = {".csv", ".tsv", ".txt", ".xlsx", ".xls", ".parquet"}
FILLED_LINE = re.compile(rb"[^\s,;|\0][^\r\n]*")

NumberedRows = Iterator[tuple[int, list[str]]]


@dataclass(frozen=True)
class Reading:
    """One possible way to read a file as rows: one sheet of a workbook, or the text split at one separator."""

    rows: Callable[[], NumberedRows]
    sheet: str | None = None
    separator: str = ""

    @cached_property
    def first_rows(self) -> list[tuple[int, list[str]]]:
        """Return the non-empty rows near the top of the file, which are the ones that could be the header."""
        rows: list[tuple[int, list[str]]] = []
        # After an error, the quotation marks make no sense with this separator, which may simply be the wrong one. If
        # it is the right one, reading the whole table meets the same error and reports it.
        with suppress(InputError):
            rows.extend(row for row in islice(self.rows(), ROWS_SEARCHED_FOR_HEADER) if any(row[1]))
        return rows

    @cached_property
    def usual_width(self) -> int:
        """Return the most common number of cells in those rows, or 0 if there are none."""
        widths = Counter(len(cells) for _, cells in self.first_rows)
        return max(widths, key=lambda width: (widths[width], width), default=0)


def possible_readings(content: bytes, name: str) -> list[Reading]:
    """Return every way in which the file could be read as rows. Its content decides its format, not its name."""
    if len(content) > MAX_BYTES:
        raise too_many_bytes(name)
    if content.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError(f"{name} is an old .xls workbook, or has a password. Save it as plain .xlsx or CSV.")
    if content.startswith(b"PAR1"):
        return [Reading(partial(_numbered, _parquet_rows(content, name)))]
    if content.startswith(b"PK\x03\x04"):
        if (inner := _unzip_single_file(content, name)) is not None:
            return possible_readings(inner, name)
        from analysis.tables.workbook import read_sheets

        return [Reading(partial(_numbered, rows), title) for title, rows in read_sheets(content, name).items()]
    if _has_too_many_lines(content):
        raise too_many_rows(name)
    text = decode(content, name)
    *usual, by_spaces = (Reading(partial(_text_rows, text, each, name), separator=each) for each in SEPARATORS + " ")
    # Names and titles have spaces too, so spaces can separate the columns only in a file in which nothing else does.
    return usual if any(reading.usual_width > 1 for reading in usual) else [*usual, by_spaces]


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
            raise too_many_rows(name)
        columns = file.read().to_pydict()
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{name} is not a readable Parquet file ({error})") from None
    values = zip(*columns.values(), strict=True)
    return [list(columns), *(["" if cell is None else str(cell) for cell in row] for row in values)]


def _text_rows(text: str, separator: str, name: str) -> NumberedRows:
    csv.field_size_limit(MAX_BYTES)
    lines = (
        match[0] for match in re.finditer(r".*\n|.+", text)
    )  # io.StringIO would copy the text at four times its size.
    lines = ("\n" if line.startswith("```") else line.rstrip(" \n") + "\n" for line in lines)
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


def too_many_rows(name: str) -> InputError:
    return InputError(f"{name} has more rows than the limit of {MAX_ROWS:,}")


def too_many_bytes(name: str) -> InputError:
    return InputError(f"{name} is larger than the limit of {MAX_BYTES // 2**20} MB for a table")


def _has_too_many_lines(content: bytes) -> bool:
    """Count the lines before they are decoded and split, which takes many times the file's size in memory."""
    most = MAX_ROWS + ROWS_SEARCHED_FOR_HEADER
    if max(content.count(b"\n"), content.count(b"\r")) <= most:
        return False
    return next(islice(FILLED_LINE.finditer(content), most, None), None) is not None
