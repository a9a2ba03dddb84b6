"""Find rows of the table, and name them in errors.

`rows` is always a data frame whose index holds the row numbers that an editor shows. A *position* counts from 0 within
that frame. Its columns of text are categorical, so that millions of rows can be checked at once.
"""

from collections.abc import Callable

import numpy as np
import pandas as pd

from analysis.errors import EXAMPLES_SHOWN, InputError, pluralize

Run = tuple[str, str, str]  # split, architecture and method


def refuse_rows(rows: pd.DataFrame, is_faulty: np.ndarray, describe: Callable[[int], str], advice: str = "") -> None:
    """Raise an InputError if any row is faulty. `describe` is given a row's position, and says what is wrong there."""
    if not len(faulty := np.flatnonzero(is_faulty)):
        return
    lines = [f"row {rows.index[position]}: {describe(position)}" for position in faulty[:EXAMPLES_SHOWN]]
    if len(faulty) > EXAMPLES_SHOWN:
        lines.append(f"... and {len(faulty) - EXAMPLES_SHOWN:,} more")
    if len(faulty) > 1:
        lines = [f"{pluralize(len(faulty), 'row')} cannot be used", *(f"  - {line}" for line in lines)]
    raise InputError("\n".join([*lines, advice]).rstrip())


def codes_of(column: pd.Series) -> np.ndarray:
    """Return a number for each cell of a categorical column. Equal cells have equal numbers."""
    return column.array.codes


def first_positions(numbers: np.ndarray) -> np.ndarray:
    """Return where each distinct number first occurs, in the order of first occurrence."""
    return np.flatnonzero(~pd.Index(numbers).duplicated())


def describe_run(rows: pd.DataFrame, position: int) -> str:
    """Name a row's run, by as much as is needed to tell it from the table's other runs."""
    roles = [role for role in ("architecture", "split") if len(rows[role].cat.categories) > 1]
    details = ", ".join(f"{role} {rows[role].iat[position]}" for role in roles)
    return rows["method"].iat[position] + (f" ({details})" if details else "")
