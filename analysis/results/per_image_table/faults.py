"""Word the errors that name rows of the table. A mistake in a program can spoil millions of rows at once."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from analysis.errors import InputError, pluralize

ROWS_SHOWN = 10


def refuse_rows(rows: pd.DataFrame, is_faulty: np.ndarray, describe: Callable[[int], str], advice: str = "") -> None:
    """Raise an InputError if any row is faulty. `describe` is given a row's position, and says what is wrong there."""
    if not len(faulty := np.flatnonzero(is_faulty)):
        return
    lines = [f"row {rows.index[position]}: {describe(position)}" for position in faulty[:ROWS_SHOWN]]
    if len(faulty) > ROWS_SHOWN:
        lines.append(f"... and {len(faulty) - ROWS_SHOWN:,} more")
    if len(faulty) > 1:
        lines = [f"{pluralize(len(faulty), 'row')} cannot be used", *(f"  - {line}" for line in lines)]
    raise InputError("\n".join([*lines, advice]).rstrip())


def codes_of(column: pd.Series) -> np.ndarray:
    """Return a number for each cell of a categorical column. Equal cells have equal numbers."""
    return column.array.codes
