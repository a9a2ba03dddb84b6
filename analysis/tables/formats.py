"""List the ways to read a file as rows: as text at each separator, as each sheet, as JSON Lines or Parquet.

A file's content decides its format, not its name. `header.py` chooses among the readings.
"""

import csv
import gzip
import io
import json
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from analysis.errors import InputError, explain_os_error
from analysis.tables.cells import clean_cells
from analysis.tables.text import decode

TABLE_SUFFIXES = {".csv", ".tsv", ".txt", ".xlsx", ".xls", ".parquet"}
MAX_BYTES = 500 * 2**20  # of anything that is held in memory as a whole
BLOCK_BYTES, BLOCK_ROWS = 2**22, 50_000
ROWS_SEARCHED_FOR_HEADER = 100
# If several fit a file equally well, the first is taken. Commas come last, because they also occur in numbers.
SEPARATORS = ";\t|,"
NESTED_CELL = (
    "(a list of values)"  # It stands for each cell of a Parquet column of lists or files, which is not loaded.
)
MAX_BINARY_NAME = 64  # Longer binary cells are taken for files.

NumberedRow = tuple[int, list[str]]


@dataclass(frozen=True)
class Block:
    """Consecutive rows, stored by column. A column is tidied text, except that Parquet's floats stay floats."""

    numbers: np.ndarray  # the number that an editor or a spreadsheet shows for each row
    columns: list[pa.Array]
    # The rows that did not have one cell of one line for each column, as they were written, by their position.
    irregular: dict[int, list[str]] = field(default_factory=dict)


@dataclass(frozen=True)
class Reading:
    """One possible way to read a file."""

    first_rows: list[NumberedRow]  # the filled rows near the top, which are the ones that could be the header
    blocks: Callable[[int, int], Iterator[Block]]  # Given a row's number and a width, it yields the rows from there on.
    sheet: str | None = None
    separator: str = ""
    metadata: dict[bytes, bytes] = field(default_factory=dict)  # of a Parquet file

    @cached_property
    def usual_width(self) -> int:
        """Return the most common number of cells in the first rows, or 0 if there are none."""
        widths = Counter(len(cells) for _, cells in self.first_rows)
        return max(widths, key=lambda width: (widths[width], width), default=0)


def possible_readings(source: Path | bytes, name: str, max_text_bytes: int) -> list[Reading]:
    with _open(source, name) as file:
        signature = file.read(4)
    if signature == b"\xd0\xcf\x11\xe0":
        raise InputError(f"{name} is an old .xls workbook, or has a password. Save it as plain .xlsx or CSV.")
    if signature == b"PAR1":
        with _open_parquet(source, name) as parquet:
            schema, blocks = parquet.schema_arrow, partial(_parquet_blocks, source, name)
            return [Reading([(1, clean_cells(schema.names))], blocks, metadata=schema.metadata or {})]
    if signature == b"PK\x03\x04":
        return _archive_readings(source, name, max_text_bytes)
    texts = partial(_decoded_blocks, source, name, max_text_bytes)
    top = next(texts(), "")
    if re.match(r'[\s\[]*\{\s*"', top):  # Other JSON is refused there, with the form that it needs.
        rows = _json_rows(_decoded_blocks(source, name, MAX_BYTES), name)
        return [Reading(rows[:1], partial(_blocks_of_rows, rows))]
    *usual, by_spaces = (
        Reading(_first_rows(_split_rows([top], 1, each, name)), partial(_text_blocks, texts, each, name), None, each)
        for each in SEPARATORS + " "
    )
    # Names and titles have spaces too, so spaces can separate the columns only in a file in which nothing else does.
    return usual if any(reading.usual_width > 1 for reading in usual) else [*usual, by_spaces]


def as_text(column: pa.Array) -> pa.Array:
    """Return a column of a `Block` as text."""
    return column if column.type == pa.string() else _tidy_text(column)


def _tidy_text(column: pa.Array) -> pa.Array:
    """Return any column as text that `clean_cells` would not change, with "" for a missing value."""
    if pa.types.is_integer(column.type) or column.type in (pa.string(), pa.large_string()):
        column = column.cast(pa.string()).fill_null("")
        if pc.all(pc.string_is_ascii(column)).as_py():
            return pc.ascii_trim_whitespace(column)
    encoded = column.dictionary_encode()  # Python then has to see only the distinct values.
    distinct = clean_cells(list(map(str, encoded.dictionary.to_pylist())))
    return pa.array(distinct, pa.string()).take(encoded.indices).fill_null("")


def too_many_bytes(name: str, limit: int) -> InputError:
    return InputError(f"{name} holds more than the limit of {limit // 2**20:,} MB for such a table")


@contextmanager
def _open(source: Path | bytes, name: str) -> Iterator[IO[bytes] | gzip.GzipFile]:
    """Open the content, unpacking it on the way if it is gzipped."""
    with (
        explain_os_error(f"cannot read {source if isinstance(source, Path) else name}"),
        source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as file,
    ):
        is_gzipped = file.read(2) == b"\x1f\x8b"
        file.seek(0)
        try:
            yield gzip.GzipFile(fileobj=file) if is_gzipped else file
        except (zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise InputError(f"{name} is damaged or cut short ({error})") from None


def _first_rows(rows: Iterable[NumberedRow]) -> list[NumberedRow]:
    filled: list[NumberedRow] = []
    # After an error, the quotation marks make no sense with this separator, which may simply be the wrong one. If it
    # is the right one, reading the whole table meets the same error and reports it.
    with suppress(InputError):
        filled.extend(row for row in islice(rows, ROWS_SEARCHED_FOR_HEADER) if any(row[1]))
    return filled


def _blocks_of_rows(rows: Iterable[NumberedRow], first_row: int, width: int) -> Iterator[Block]:
    filled = ((number, cells) for number, cells in rows if number >= first_row and any(cells))
    while some := list(islice(filled, BLOCK_ROWS)):
        numbers, cells = zip(*some, strict=True)
        padded = (row[:width] + [""] * (width - len(row)) for row in cells)
        yield Block(
            np.array(numbers),
            [pa.array(column, pa.string()) for column in zip(*padded, strict=True)],
            {position: row for position, row in enumerate(cells) if len(row) != width or "\n" in "".join(row)},
        )


def _decoded_blocks(source: Path | bytes, name: str, max_bytes: int) -> Iterator[str]:
    """Yield a text file in pieces that each end with a line."""
    with _open(source, name) as file:
        while block := file.read(BLOCK_BYTES):
            # In UTF-16, which has zero bytes, a byte that looks like a newline is no safe place to cut.
            block += file.read(MAX_BYTES) if b"\0" in block else file.readline(MAX_BYTES)
            if len(block) > MAX_BYTES or file.tell() > max_bytes:
                raise too_many_bytes(name, MAX_BYTES if len(block) > MAX_BYTES else max_bytes)
            yield decode(block, name).removesuffix("\n") + "\n"


def _text_blocks(
    texts: Callable[[], Iterator[str]], separator: str, name: str, first_row: int, width: int
) -> Iterator[Block]:
    """Split text with pyarrow for as long as it is regular, and from there on with the far slower `csv`."""
    rest, number = texts(), first_row
    pieces = chain([next(rest).split("\n", first_row - 1)[-1]], rest)
    for text in pieces:
        if (columns := _split_regular(text, separator, width)) is None:
            yield from _blocks_of_rows(_split_rows(chain([text], pieces), number, separator, name), number, width)
            return
        yield Block(number + np.arange(len(columns[0])), columns)
        number += len(columns[0])


def _split_regular(text: str, separator: str, width: int) -> list[pa.Array] | None:
    """Return the columns of text that has `width` cells on every line, or else None."""
    if separator == " " or "```" in text:
        return None
    # pyarrow accepts any use of quotation marks, so that a stray one would swallow rows unnoticed.
    cell = rf'"([^"\n]|"")*"| *([^" \n{separator}][^\n{separator}]*)?'
    if '"' in text and not pc.match_substring_regex(text, rf"^(({cell})[\n{separator}])*$").as_py():
        return None
    names, content = list(map(str, range(width))), text.encode()
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(content),
            pyarrow.csv.ReadOptions(column_names=names, block_size=len(content) + 1, use_threads=False),
            pyarrow.csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
    except pa.ArrowInvalid:
        return None
    return [_tidy_text(column.combine_chunks()) for column in table.columns]


def _split_rows(texts: Iterable[str], first_row: int, separator: str, name: str) -> Iterator[NumberedRow]:
    csv.field_size_limit(MAX_BYTES)
    lines = (match[0] for text in texts for match in re.finditer(r".*\n", text))
    lines = ("\n" if line.startswith("```") else line.rstrip(" \n") + "\n" for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    number = first_row
    try:
        for cells in reader:
            yield number, clean_cells(cells)
            number = first_row + reader.line_num
    except csv.Error as error:
        raise InputError(f"{name}, row {number}: a quotation mark is unmatched or misplaced ({error})") from None


def _json_rows(texts: Iterable[str], name: str) -> list[NumberedRow]:
    """Read a JSON object from each line. Row 0 is a header of all their keys, and a list stays JSON text."""
    records = {}
    for number, line in enumerate((line for text in texts for line in text.split("\n")[:-1]), 1):
        try:
            pairs = json.loads(line).items() if line.strip() else ()
            records[number] = {key: _json_as_text(value) for key, value in pairs}
        except (ValueError, AttributeError, RecursionError):
            raise InputError(f"{name}, row {number}: JSON Lines needs one whole {{...}} on each line") from None
    keys = list(dict.fromkeys(chain.from_iterable(records.values())))
    rows = [(number, clean_cells([record.get(key, "") for key in keys])) for number, record in records.items()]
    return [(0, clean_cells(keys)), *rows]


def _json_as_text(value: object) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value)


def _archive_readings(source: Path | bytes, name: str, max_text_bytes: int) -> list[Reading]:
    """Return the sheets of a workbook, or the readings of the only file in a zip archive, which stays in memory."""
    with _open(source, name) as file:
        if len(content := file.read(MAX_BYTES + 1)) > MAX_BYTES:
            raise too_many_bytes(name, MAX_BYTES)
        archive = zipfile.ZipFile(io.BytesIO(content))
        if "[Content_Types].xml" not in archive.namelist():
            return possible_readings(_only_file(archive, name), name, max_text_bytes)
    from analysis.tables.workbook import read_sheets  # openpyxl is slow to import.

    sheets = {title: list(enumerate(map(clean_cells, rows), 1)) for title, rows in read_sheets(content, name).items()}
    return [Reading(_first_rows(rows), partial(_blocks_of_rows, rows), title) for title, rows in sheets.items()]


def _only_file(archive: zipfile.ZipFile, name: str) -> bytes:
    members = [m for m in archive.infolist() if not (m.is_dir() or re.search(r"(^|/)(__MACOSX|\.\w)", m.filename))]
    if len(members) != 1 or members[0].filename.lower().endswith((".zip", ".gz")):
        raise InputError(f"{name} is an archive that does not hold exactly one table. Give an .xlsx or CSV file.")
    if members[0].file_size > MAX_BYTES:
        raise too_many_bytes(name, MAX_BYTES)
    try:
        return archive.read(members[0])
    except RuntimeError as error:  # It has a password, or an unknown kind of compression.
        raise InputError(f"{name} cannot be unpacked ({error})") from None


@contextmanager
def _open_parquet(source: Path | bytes, name: str) -> Iterator[pyarrow.parquet.ParquetFile]:
    with _open(source, name) as file:
        try:
            yield pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"{name} is not a readable Parquet file ({error})") from None


def _holds_files(parquet: pyarrow.parquet.ParquetFile, column: pa.Field) -> bool:
    if column.type not in (pa.binary(), pa.large_binary(), pa.binary_view()):
        return False
    cells = (cell for batch in parquet.iter_batches(16, columns=[column.name]) for cell in batch[0].to_pylist())
    return any(len(cell) > MAX_BINARY_NAME for cell in islice(filter(None, cells), 16))


def _parquet_blocks(source: Path | bytes, name: str, _first_row: int, _width: int) -> Iterator[Block]:
    with _open_parquet(source, name) as parquet:
        fields, number = list(parquet.schema_arrow), 2  # as in a spreadsheet, whose row 1 is the header
        flat = [each.name for each in fields if not (pa.types.is_nested(each.type) or _holds_files(parquet, each))]
        if len(set(flat)) < len(flat):
            raise InputError(f"{name} has several columns of one name. Rename all but one.")
        for batch in parquet.iter_batches(columns=flat):
            columns = [batch[each.name] if each.name in flat else pa.repeat(NESTED_CELL, len(batch)) for each in fields]
            yield Block(
                number + np.arange(len(batch)),
                [each.cast(pa.float64()) if pa.types.is_floating(each.type) else _tidy_text(each) for each in columns],
            )
            number += len(batch)
