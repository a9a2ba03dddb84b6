"""Write CSV files in which a spreadsheet cannot mistake a user's text for a formula."""

import re
from pathlib import Path

import pandas as pd

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
PLAIN_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)
# Stains are graded as -, +/-, + and ++. Signs alone can compute nothing, and must still match the user's labels.
ONLY_SIGNS = re.compile(r"[-+/]+")


def write_csv(table: pd.DataFrame, path: Path) -> None:
    path.write_bytes(csv_text(table).encode())


def without_text_mark(cell: str) -> str:
    """Remove the apostrophe that `csv_text` puts before text that looks like a formula."""
    return cell[1:] if cell.startswith("'") and _starts_like_formula(cell[1:]) else cell


def csv_text(table: pd.DataFrame) -> str:
    """Return the table as CSV, with an apostrophe before any heading or text that looks like a formula."""
    safe = table.rename(columns=_with_text_mark)
    for position, dtype in enumerate(safe.dtypes):
        if not pd.api.types.is_numeric_dtype(dtype):
            column = safe.iloc[:, position]
            if not pd.api.types.is_string_dtype(column) or any(map(_starts_like_formula, column.dropna().unique())):
                safe.isetitem(position, column.astype(object).map(_with_text_mark))
    return safe.to_csv(index=False, lineterminator="\n")


def _with_text_mark(cell: object) -> object:
    """Put an apostrophe before text that looks like a formula, which is how spreadsheets mark a cell as text."""
    if isinstance(cell, str) and _starts_like_formula(cell) and not ONLY_SIGNS.fullmatch(cell):
        return f"'{cell}"
    return cell


def _starts_like_formula(text: str) -> bool:
    return text.startswith(FORMULA_STARTS) and not PLAIN_NUMBER.fullmatch(text)
