"""Read a column with all of an image's outputs in one cell, as Python, NumPy, PyTorch, R or Parquet write a list."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet

from analysis.errors import InputError, quoted
from analysis.tables.cells import BLANKS
from analysis.tables.read import MAX_COMPACT_NUMBERS
from analysis.tables.rows import codes_of, refuse_rows
from analysis.tables.scale import MAX_CLASSES

# This is what surrounds the numbers in `tensor([0.1, 0.9], device='cuda:0')` or `[np.float32(0.1), np.float32(0.9)]`.
WRAPPING = r",\s*\w+=[^,)]*|[A-Za-z][\w.]*\(|[\[\](){}]"
NUMBER = r"[+-]?((\d+\.?\d*|\.\d+)([eE][+-]?\d+)?|[iI]nf)"
# A comma between digits is a decimal mark if something else separates the numbers, or in a number without brackets.
OTHER_SEPARATOR = r";|^[^.]*[|\s][^.]*$"
NUMBER_WITH_COMMA = r"^[+-]?\d+,\d+([eE][+-]?\d+)?$"


def is_parquet_list(path: Path, column: str) -> bool:
    try:
        return pa.types.is_nested(parquet.read_schema(path).field(column).type)
    except (pa.ArrowInvalid, KeyError):
        return False


def read_parquet_lists(path: Path, column: str, table: pd.DataFrame) -> pd.DataFrame:
    """Return a column for each place in the lists. Row 2 of `table` is the file's first."""
    lists = parquet.read_table(path, columns=[column])[column].take(table.index.to_numpy() - 2)
    try:
        return _spread(lists.cast(pa.large_list(pa.float64())).combine_chunks(), column).set_axis(table.index)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        raise InputError(f"each cell of the column {column!r} must hold one list of numbers") from None


def split_lists(table: pd.DataFrame, column: str) -> pd.DataFrame:
    """Return a column for each place in the lists of a text column. A plain number is a list of one."""
    text, codes = pa.array(table[column].cat.categories.to_numpy(), pa.large_string()), codes_of(table[column])
    text = pc.if_else(pc.is_in(pc.ascii_lower(text), pa.array(BLANKS)), None, text)
    is_nested = pc.match_substring_regex(text, r"\][\s,;)]*[A-Za-z.(]*\[")
    is_one_number = pc.match_substring_regex(text, NUMBER_WITH_COMMA)
    text = pc.utf8_trim_whitespace(pc.replace_substring_regex(text, WRAPPING, ""))
    has_decimal_commas = pc.or_(is_one_number, pc.match_substring_regex(text, OTHER_SEPARATOR))
    text = pc.if_else(has_decimal_commas, pc.replace_substring_regex(text, r"(\d),(\d)", r"\1.\2"), text)
    is_list = pc.and_not(pc.match_substring_regex(text, rf"^{NUMBER}((\s*[,;|]\s*|\s+){NUMBER})*$"), is_nested)
    refuse_rows(
        table,
        ~is_list.fill_null(True).to_numpy(zero_copy_only=False)[codes],
        lambda row: f"{column!r} is {quoted(table[column].iat[row])}, not a list of numbers",
        "Write one whole list, as in [0.7, 0.2, 0.1].",
    )
    for separator in ",;|":
        text = pc.replace_substring(text, separator, " ")
    lists = pc.ascii_split_whitespace(text).cast(pa.large_list(pa.float64()))
    return _spread(lists, column).take(codes).set_axis(table.index)


def _spread(lists: pa.LargeListArray, column: str) -> pd.DataFrame:
    """Shorter lists end in NaN, as the probabilities of a dataset with fewer classes do."""
    lengths = lists.value_lengths().fill_null(0).to_numpy()
    if (width := lengths.max()) > (limit := min(MAX_CLASSES, MAX_COMPACT_NUMBERS // len(lists))):
        raise InputError(f"the column {column!r} has lists of {width:,} numbers; the limit is {limit}")
    values = np.full((len(lists), width), np.nan)
    values[np.arange(width) < lengths[:, None]] = lists.flatten().to_numpy(zero_copy_only=False)
    return pd.DataFrame(values, columns=[column] if width == 1 else [f"{column}[{place}]" for place in range(width)])
