"""Write CSV files in which users' text stays text when a spreadsheet opens them."""

import re
from pathlib import Path

import pandas as pd

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
PLAIN_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)


def write_csv(table: pd.DataFrame, path: Path) -> None:
    path.write_bytes(csv_text(table).encode())


def without_text_mark(cell: str) -> str:
    """Undo `csv_text`'s marking, for a file that is read again."""
    return cell[1:] if cell.startswith("'") and _as_text(cell[1:]) == cell else cell


def csv_text(table: pd.DataFrame) -> str:
    safe = table.rename(columns=_as_text)
    for position, dtype in enumerate(safe.dtypes):
        if not pd.api.types.is_numeric_dtype(dtype):
            safe.isetitem(position, safe.iloc[:, position].astype(object).map(_as_text))
    return safe.to_csv(index=False, lineterminator="\n")


def _as_text(cell: object) -> object:
    """A leading apostrophe is how spreadsheets mark text that looks like a formula."""
    if isinstance(cell, str) and cell.startswith(FORMULA_STARTS) and not PLAIN_NUMBER.fullmatch(cell):
        return f"'{cell}"
    return cell
