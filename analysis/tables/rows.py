"""Find rows of a table, and name them in errors.

A table's index holds the row numbers that an editor shows. A *position* counts from 0 within the table.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from analysis.errors import EXAMPLES_SHOWN, InputError, pluralize


@contextmanager
def errors_about(file_name: str) -> Iterator[None]:
    """Put a file's name before the message of any InputError in the block that does not start with it."""
    try:
        yield
    except InputError as error:
        if str(error).startswith((f"{file_name}:", f"{file_name} ", f"{file_name},")):
            raise
        raise InputError(f"{file_name}: {error}") from None


def refuse_rows(table: pd.DataFrame, is_faulty: ArrayLike, describe: Callable[[int], str], advice: str = "") -> None:
    """Raise an InputError if any row is faulty. `describe` is given a row's position, and says what is wrong there."""
    if not len(faulty := np.flatnonzero(is_faulty)):
        return
    lines = [f"row {table.index[position]}: {describe(position)}" for position in faulty[:EXAMPLES_SHOWN]]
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


def first_alike(numbers: np.ndarray) -> np.ndarray:
    """Return, for each number, the position at which it first occurs."""
    in_order = pd.factorize(numbers)[0]
    return first_positions(in_order)[in_order]
