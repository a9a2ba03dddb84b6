"""Read a CSV, TSV, xlsx or Parquet file, which may be zipped or gzipped, into a data frame.

The frame's index holds the row numbers that an editor or a spreadsheet shows. Its columns are the headings as they are
written, so they may repeat or be empty. Its `attrs` are the file's `name`, its `separator`, which is "" unless the
file is text, and its `metadata`, which only Parquet has. Empty rows and repeats of the header are left out, and rows
that cannot be trusted are refused.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from analysis.errors import MAX_PROBLEMS_SHOWN, InputError, problem_of, quoted, raise_if_problems
from analysis.tables import formats
from analysis.tables.cells import BLANKS, parse_number, strip_zero_decimals
from analysis.tables.csv_files import without_text_mark
from analysis.tables.formats import Block, as_text
from analysis.tables.header import any_header, filled_readings, header_with, numbered_header
from analysis.tables.suspect_rows import (
    SUMMARY_WORD,
    describe_broken_row,
    describe_summary,
    is_another_header,
    looks_like_data,
)

MAX_ROWS = 2_000_000
# Chosen columns are stored compactly, so their table may be larger. That many numbers take 2 GB of memory.
MAX_COMPACT_ROWS, MAX_COMPACT_NUMBERS, MAX_COMPACT_BYTES = 30_000_000, 250_000_000, 10 * 2**30


def read_table(
    source: Path | bytes, *column_sets: Sequence[str], name: str = "", sheet: str | None = None, header: bool = True
) -> pd.DataFrame:
    """Return every cell as text. `name` is what messages call the file, by default the name in its path.

    The header is the row that has all the columns of one of `column_sets`. If there is none, `MissingColumns` names
    those that the first set lacks. Without any sets, the header is the first row that is as wide as the table.
    """
    return TableFile(source, *column_sets, name=name, sheet=sheet, header=header).read()


def too_many_rows(name: str, limit: int) -> InputError:
    return InputError(f"{name} has more rows than the limit of {limit:,}")


class TableFile:
    """A table whose header has been found, for callers that look at it before they read. See `read_table`."""

    def __init__(
        self,
        source: Path | bytes,
        *column_sets: Sequence[str],
        name: str = "",
        sheet: str | None = None,
        header: bool = True,
        may_be_huge: bool = False,
    ) -> None:
        self.name = name = source.name if isinstance(source, Path) and not name else name
        max_bytes = MAX_COMPACT_BYTES if may_be_huge else formats.MAX_BYTES
        readings = filled_readings(formats.possible_readings(source, name, max_bytes), name, sheet)
        if not header:
            self._header = numbered_header(readings, name)
        else:
            self._header = header_with(column_sets, readings, name) if column_sets else any_header(readings, name)
        self.headings = self._header.cells[: self._header.width]
        # Headings that are numbers, such as those of folds, say nothing about a row in which the same numbers occur.
        self._words = {heading.casefold() for heading in self.headings if heading and not looks_like_data(heading)}

    def read(self, keep_summary: bool = False) -> pd.DataFrame:
        """Return every cell as text. A last row of totals is refused, unless the caller will deal with it."""
        blocks = list(self._blocks(MAX_ROWS, keep_summary))
        columns = zip(*(map(as_text, block.columns) for block in blocks), strict=True)
        table = pd.DataFrame(dict(enumerate(pd.array(pa.chunked_array(pieces), "str") for pieces in columns)))
        return self._labelled(table, self.headings, [block.numbers for block in blocks])

    def read_compactly(self, text_columns: Sequence[str], number_columns: Sequence[str]) -> pd.DataFrame:
        """Return only these columns of a table that may have millions of rows, without a Python object for each cell.

        Text is categorical, and `12.0` is `12` in it. Numbers are floats, and are NaN where a cell is blank. A comma in
        a number is a decimal comma.
        """
        positions = {name: self.headings.index(name) for name in (*text_columns, *number_columns)}
        if twice := [name for name in positions if self.headings.count(name) > 1]:
            raise InputError(f"{self.name} has several columns named {quoted(twice[0])}. Rename all but one.")
        pieces: dict[str, list] = {name: [] for name in positions}
        numbers, problems = [], []
        for block in self._blocks(min(MAX_COMPACT_ROWS, MAX_COMPACT_NUMBERS // max(1, len(number_columns)))):
            numbers.append(block.numbers)
            for name, position in positions.items():
                if (cells := block.columns[position])[0].as_py() == formats.NESTED_CELL:
                    raise InputError(f"{self.name}: each cell of the column {name!r} must hold one value, not a list")
                values, unreadable = (as_text(cells), []) if name in text_columns else _to_numbers(cells)
                pieces[name].append(values)
                problems += [
                    problem_of(
                        "number", f"row {block.numbers[i]}: {name!r} is {quoted(str(cells[i]))}, not a plain number"
                    )
                    for i in unreadable
                ]
            if len(problems) > MAX_PROBLEMS_SHOWN:
                break
        raise_if_problems(problems, self.name)
        joined = {
            name: (_to_categories if name in text_columns else np.concatenate)(pieces.pop(name)) for name in positions
        }
        pa.default_memory_pool().release_unused()
        return self._labelled(pd.DataFrame(joined, copy=False), list(positions), numbers)

    def _labelled(self, table: pd.DataFrame, headings: list[str], numbers: list[np.ndarray]) -> pd.DataFrame:
        table.columns, table.index = pd.Index(headings), pd.Index(np.concatenate(numbers))
        reading = self._header.reading
        table.attrs = {"name": self.name, "separator": reading.separator, "metadata": reading.metadata}
        return table

    def _blocks(self, max_rows: int, keep_summary: bool = False) -> Iterator[Block]:
        """Yield the rows of data, and at the end raise an InputError that lists any which cannot be trusted."""
        reading, header_row, cells, width = self._header
        problems: list[str] = []
        for number, above in reading.first_rows:
            if number < header_row - 1:  # The row just above may name groups of columns.
                problems += self._other_header(number, above)
        n_rows, last = 0, None
        for block in reading.blocks(max(header_row, 1), len(cells)):
            if (is_data := self._find_data(block, problems)).any():
                if (n_rows := n_rows + is_data.sum()) > max_rows:
                    raise too_many_rows(self.name, max_rows)
                columns = block.columns[:width]
                last = Block(block.numbers[is_data], columns if is_data.all() else [c.filter(is_data) for c in columns])
                yield last
        if last is None:
            raise InputError(f"{self.name} has no rows below its header")
        raise_if_problems(problems, self.name)
        positions = range(len(last.numbers))
        may_sum_up = not keep_summary and any(map(SUMMARY_WORD.fullmatch, _rows_at(last, positions[-1:])[0]))
        if may_sum_up and (fault := describe_summary(_rows_at(last, positions))):
            raise InputError(f"{self.name}: row {last.numbers[-1]} {fault}")

    def _find_data(self, block: Block, problems: list[str]) -> np.ndarray:
        """Return which rows are data, and add to `problems`. Only the few suspect rows are looked at one by one."""
        reading, header_row, headings, width = self._header
        filled = [_is_filled(column) for column in block.columns]
        is_data = np.any(filled[:width], axis=0) & (block.numbers != header_row)
        spellings = pc.ascii_lower(pa.array([*filter(None, self.headings), *self._words], pa.string()))
        n_headings = sum(
            pc.is_in(pc.ascii_lower(column), spellings).to_numpy(zero_copy_only=False)
            for column in block.columns
            if column.type == pa.string()
        )
        is_suspect = np.any(filled[width:], axis=0) | (n_headings >= min(2, self._header.n_filled)) & is_data
        is_suspect[list(block.irregular)] = True
        suspects = np.flatnonzero(is_suspect & is_data).tolist()
        repeated = self.headings if self.headings[-1] else self.headings[:-1]
        for position, cells in zip(suspects, _rows_at(block, suspects), strict=True):
            number, cells = block.numbers[position], block.irregular.get(position, cells)
            if header_row and cells[: len(repeated)] == repeated:  # Files that were joined repeat their header.
                is_data[position] = False
                continue
            problems += self._other_header(number, cells)
            if fault := describe_broken_row(cells, width, len(headings), reading.separator):
                problems.append(problem_of("broken row", f"row {number} {fault}"))
        return is_data

    def _other_header(self, number: int, cells: list[str]) -> list[str]:
        if not is_another_header(cells, self._words):
            return []
        rows = f"rows {number} and {self._header.row_number}"
        return [problem_of("two headers", f"{rows} are two different headers. Give every row the same columns.")]


def _is_filled(column: pa.Array) -> np.ndarray:
    is_filled = pc.not_equal(column, "") if column.type == pa.string() else column.is_valid()
    return is_filled.to_numpy(zero_copy_only=False)


def _rows_at(block: Block, positions: Sequence[int]) -> list[list[str]]:
    chosen = pa.array(positions, pa.int64())
    return list(map(list, zip(*(as_text(column.take(chosen)).to_pylist() for column in block.columns), strict=True)))


def _to_numbers(cells: pa.Array) -> tuple[np.ndarray, list[int]]:
    """Return the cells' numbers, and the positions of the cells that are neither a number nor blank."""
    with suppress(pa.ArrowInvalid):
        return cells.cast(pa.float64()).to_numpy(zero_copy_only=False), []
    text = pc.if_else(pc.is_in(pc.ascii_lower(cells), pa.array(BLANKS)), None, pc.replace_substring(cells, ",", "."))
    with suppress(pa.ArrowInvalid):
        return text.cast(pa.float64()).to_numpy(zero_copy_only=False), []
    values = [np.nan if cell is None else parse_number(cell) for cell in text.to_pylist()]
    return np.array(values, dtype=float), [position for position, value in enumerate(values) if value is None]


def _to_categories(pieces: list[pa.Array]) -> pd.Categorical:
    """Join pieces of a text column. Only the distinct cells are tidied, since there are far fewer of them."""
    encoded = pa.chunked_array(pieces).dictionary_encode().combine_chunks()
    cells = pc.replace_substring(encoded.dictionary, "\N{NO-BREAK SPACE}", " ").to_pylist()
    codes, names = pd.factorize(np.array([strip_zero_decimals(without_text_mark(c)) for c in cells], dtype=object))
    return pd.Categorical.from_codes(codes[encoded.indices.to_numpy()], pd.Index(names, dtype=object))
