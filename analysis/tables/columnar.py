"""Read chosen columns of a table that may have millions of rows into a compact data frame.

`spreadsheet.read_table` decides how a file is laid out. It also reads the rows, unless the file is Parquet or is large
and regular text. Those are left to pyarrow, which is many times faster and makes no Python object for each cell.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from analysis.errors import MAX_PROBLEMS_SHOWN, InputError, explain_os_error, problem_of, raise_if_problems
from analysis.tables import readings
from analysis.tables.cells import BLANKS, clean_cells, parse_number, strip_zero_decimals
from analysis.tables.csv_files import without_text_mark
from analysis.tables.spreadsheet import Table, read_table

MAX_ROWS = 30_000_000
MAX_NUMBERS = 250_000_000  # They take 2 GB of memory.
MAX_BYTES = 10 * 2**30
LARGE_BYTES = 2**20  # The layout of a text file is found from this much of it.
BATCH_BYTES = 2**22

Batch = tuple[np.ndarray, list[pa.Array]]  # the numbers of some rows, and their cells in each chosen column


class _IrregularText(Exception):
    """pyarrow cannot read this file, or might read it differently from `read_table`."""


def is_large(path: Path) -> bool:
    with explain_os_error(f"cannot read {path}"):
        return path.stat().st_size > LARGE_BYTES


class TableFile:
    """A CSV, TSV, xlsx or Parquet file whose header has the `required` columns. Text may be zipped or gzipped."""

    def __init__(self, path: Path, required: Sequence[str], sheet: str | None = None) -> None:
        self.name, self._path = path.name, path
        self._parse = lambda content: read_table(content, path.name, required, sheet=sheet)
        with self._open() as file:
            start = file.read(LARGE_BYTES + 1)
        # `_top` has the header and at least the first rows, and `_batches` yields all rows.
        if start.startswith(b"PAR1") and sheet is None:
            with self._open_parquet() as parquet:
                self._top = Table(self.name, clean_cells(parquet.schema_arrow.names), [], [], "")
            self._batches = self._parquet_batches
        elif len(start) > LARGE_BYTES and (top := self._parse_start_of_text(start)):
            self._top, self._batches = top, self._text_batches
        else:
            self._top = self._parse_whole_file()
            self._batches = partial(_table_batches, self._top)
        self.header = self._top.header
        for column in required:
            self._top.position(column)

    def read(self, text_columns: Sequence[str], number_columns: Sequence[str]) -> pd.DataFrame:
        """Return these columns, indexed by the row numbers that an editor shows. Empty rows are left out.

        Text is categorical, and is "" where a cell is empty. Numbers are floats, and are NaN where a cell is blank. A
        comma in a number is a decimal comma.
        """
        columns = [*text_columns, *number_columns]
        try:
            return self._collect(self._batches(columns, len(number_columns)), text_columns, number_columns)
        except _IrregularText as fault:
            table = self._parse_whole_file(str(fault))
            return self._collect(_table_batches(table, columns, len(number_columns)), text_columns, number_columns)

    def _collect(self, batches: Iterable[Batch], texts: Sequence[str], numbers: Sequence[str]) -> pd.DataFrame:
        row_numbers, problems = [], []
        pieces: dict[str, list] = {column: [] for column in (*texts, *numbers)}
        for rows, arrays in batches:
            row_numbers.append(rows)
            for column, cells in zip(pieces, arrays, strict=True):
                if column in texts:
                    pieces[column].append(cells.cast(pa.string()).fill_null(""))
                    continue
                values, unreadable = _to_numbers(cells)
                pieces[column].append(values)
                problems += [
                    problem_of("not a number", f"row {rows[i]}: {column!r} is {cells[i].as_py()!r}, not a plain number")
                    for i in unreadable
                ]
            if len(problems) > MAX_PROBLEMS_SHOWN:
                break
        raise_if_problems(problems, self.name)
        if not sum(map(len, row_numbers)):
            raise InputError(f"{self.name} has no rows below its header")
        joined = {
            column: (_to_categories if column in texts else np.concatenate)(pieces.pop(column))
            for column in list(pieces)
        }
        pa.default_memory_pool().release_unused()
        return pd.DataFrame(joined, index=np.concatenate(row_numbers), copy=False)

    def _parse_start_of_text(self, start: bytes) -> Table | None:
        """Return the top of a large text file as a table, or None if the file has to be read as a whole."""
        if b"\0" in start:  # It is a workbook, an archive, or text in UTF-16.
            return None
        try:
            top = self._parse(start[: start.rfind(b"\n") + 1] or start)
            return None if top.separator == " " else top  # pyarrow would take a run of spaces for empty cells.
        except InputError:
            if self._path.stat().st_size > readings.MAX_BYTES:
                raise
            return None  # The cut may have caused the error, by falling inside a quoted cell.

    def _parse_whole_file(self, fault: str = "it is not plain UTF-8 text") -> Table:
        with self._open() as file:
            content = file.read(readings.MAX_BYTES + 1)
        n_lines = 0 if content.startswith(b"PK") else content.count(b"\n")
        if len(content) > readings.MAX_BYTES or n_lines > readings.MAX_ROWS + 1:
            raise InputError(
                f"{self.name} is too large to be read as an untidy table, for which the limits are "
                f"{readings.MAX_ROWS:,} rows and {readings.MAX_BYTES // 2**20} MB, and {fault}. "
                "Save it as Parquet, or as CSV in UTF-8 with the same number of cells on every line."
            )
        return self._parse(content)

    def _text_batches(self, columns: list[str], n_number_columns: int) -> Iterator[Batch]:
        next_row, n_lines = int(self._top.row_numbers[0]), self._count_lines()
        self._require_within_limits(n_lines - next_row + 1, n_number_columns)
        names = [str(position) for position in range(len(self.header))]
        chosen = [self._top.position(column) for column in columns]
        try:
            with self._open() as file:
                for batch in pyarrow.csv.open_csv(
                    file,
                    pyarrow.csv.ReadOptions(
                        column_names=names, skip_rows=next_row - 1, block_size=BATCH_BYTES, use_threads=False
                    ),
                    pyarrow.csv.ParseOptions(delimiter=self._top.separator, ignore_empty_lines=False),
                    pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
                ):
                    # Files that were joined end to end repeat their header.
                    keep = ~(_rows_equal_to([""] * len(names), batch) | _rows_equal_to(self.header, batch))
                    cells = batch.select(chosen).filter(keep).columns
                    if any(pc.any(pc.starts_with(column, ' "')).as_py() for column in cells):
                        raise _IrregularText("it has spaces before quotation marks")
                    yield next_row + np.flatnonzero(keep), cells
                    next_row += len(batch)
        except pa.ArrowInvalid as error:
            raise _IrregularText(f"it is irregular ({error})") from None
        # A stray quotation mark would otherwise swallow rows unnoticed.
        if next_row - 1 != n_lines:
            raise _IrregularText("its rows are not one to a line")

    def _count_lines(self) -> int:
        """Count the lines, but stop once they are clearly more than the limit."""
        n_lines, n_bytes, last_block = 0, 0, b""
        with self._open() as file:
            while n_lines <= MAX_ROWS + readings.ROWS_SEARCHED_FOR_HEADER and (block := file.read(BATCH_BYTES)):
                n_lines, n_bytes, last_block = n_lines + block.count(b"\n"), n_bytes + len(block), block
                if max(n_bytes, self._path.stat().st_size) > MAX_BYTES:
                    raise InputError(f"{self.name} is larger than the limit of {MAX_BYTES // 2**30} GB")
        return n_lines + (not last_block.endswith(b"\n"))

    def _parquet_batches(self, columns: list[str], n_number_columns: int) -> Iterator[Batch]:
        with self._open_parquet() as parquet:
            self._require_within_limits(parquet.metadata.num_rows, n_number_columns)
            fields = [parquet.schema_arrow.field(self._top.position(column)) for column in columns]
            if nested := [field.name for field in fields if pa.types.is_nested(field.type)]:
                raise InputError(f"{self.name}: each cell of the column {nested[0]!r} must hold one value, not a list")
            names, next_row = [field.name for field in fields], 2  # as in a spreadsheet, whose row 1 is the header
            for batch in parquet.iter_batches(columns=names):
                yield next_row + np.arange(len(batch)), batch.select(names).columns
                next_row += len(batch)

    def _require_within_limits(self, n_rows: int, n_number_columns: int) -> None:
        if n_rows > MAX_ROWS:
            raise InputError(f"{self.name} has more rows than the limit of {MAX_ROWS:,}")
        if n_rows * n_number_columns > MAX_NUMBERS:
            raise InputError(
                f"{self.name} has {n_rows:,} rows of {n_number_columns} numbers; the limit is {MAX_NUMBERS:,} numbers"
            )

    @contextmanager
    def _open(self) -> Iterator[pa.NativeFile]:
        with explain_os_error(f"cannot read {self._path}"):
            with self._path.open("rb") as file:
                is_gzipped = file.read(2) == b"\x1f\x8b"
            with pa.input_stream(self._path, compression="gzip" if is_gzipped else None) as stream:
                yield stream

    @contextmanager
    def _open_parquet(self) -> Iterator[pyarrow.parquet.ParquetFile]:
        with self._open() as file:
            try:
                yield pyarrow.parquet.ParquetFile(file)
            except (pa.ArrowException, OSError) as error:
                raise InputError(f"{self.name} is not a readable Parquet file ({error})") from None


def _table_batches(table: Table, columns: list[str], _n_number_columns: int) -> Iterator[Batch]:
    yield np.array(table.row_numbers), [pa.array(table.column(column), pa.string()) for column in columns]


def _rows_equal_to(cells: list[str], batch: pa.RecordBatch) -> np.ndarray:
    equal = np.ones(len(batch), dtype=bool)
    for cell, column in zip(cells, batch.columns, strict=True):
        if equal.any():
            equal &= pc.equal(pc.utf8_trim(column, " \t\ufeff"), cell).to_numpy(zero_copy_only=False)
    return equal


def _to_numbers(cells: pa.Array) -> tuple[np.ndarray, list[int]]:
    """Return the cells' numbers, and the positions of the cells that are neither a number nor blank."""
    if pa.types.is_floating(cells.type):
        return cells.cast(pa.float64()).to_numpy(zero_copy_only=False), []
    text = pc.ascii_lower(pc.utf8_trim_whitespace(cells.cast(pa.string())))
    text = pc.if_else(pc.is_in(text, pa.array(BLANKS)), None, pc.replace_substring(text, ",", "."))
    with suppress(pa.ArrowInvalid):
        return text.cast(pa.float64()).to_numpy(zero_copy_only=False), []
    values = [np.nan if cell is None else parse_number(cell) for cell in text.to_pylist()]
    return np.array(values, dtype=float), [position for position, value in enumerate(values) if value is None]


def _to_categories(pieces: list[pa.Array]) -> pd.Categorical:
    """Join pieces of a text column. Only the distinct cells are tidied, since there are far fewer of them."""
    encoded = pa.chunked_array(pieces).dictionary_encode().combine_chunks()
    cells = clean_cells(pc.replace_substring(encoded.dictionary, "\N{NO-BREAK SPACE}", " ").to_pylist())
    tidied = [strip_zero_decimals(without_text_mark(cell)) for cell in cells]
    codes, names = pd.factorize(np.array(tidied, dtype=object))
    return pd.Categorical.from_codes(codes[encoded.indices.to_numpy()], pd.Index(names, dtype=object))
