"""Read the cells of an .xlsx workbook as the text that Excel shows.

This is the only file that uses a private method of openpyxl. Its fast read-only mode has no public way to see merged
cells or formulas that were never computed, so `_get_source` is used to search a sheet's XML for them.
"""

import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

import openpyxl
from openpyxl.utils import range_boundaries

from analysis.errors import InputError

MAX_UNPACKED_BYTES = 2**30


def read_sheets(content: bytes, name: str) -> dict[str, list[list[str]]]:
    """Return the rows of each sheet by its title. Empty rows are included, so that row numbers match Excel's."""
    try:
        if sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(content)).infolist()) > MAX_UNPACKED_BYTES:
            raise InputError(f"{name} unpacks to more than the limit of 1 GB")
        with warnings.catch_warnings(
            action="ignore"
        ):  # The warnings are about styles and extensions, which are unused.
            values, formulas = (
                openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=computed)
                for computed in (True, False)
            )
            return {sheet.title: _read_sheet(sheet, formulas[sheet.title]) for sheet in values.worksheets}
    except InputError:
        raise
    except Exception as error:  # openpyxl passes on whatever its parsers raise, so no narrower class would do.
        raise InputError(f"{name} is not a readable .xlsx workbook ({error}). Save it as .xlsx or CSV.") from None


def _read_sheet(sheet: Any, with_formulas: Any) -> list[list[str]]:
    """Return a sheet's rows as text. `with_formulas` is the same sheet, loaded with formulas instead of values."""
    with sheet._get_source() as source:
        xml = source.read()
    rows = list(_text_rows(sheet))
    if re.search(rb"</f>(<v ?/>|<v></v>)?</c>", xml):
        # A formula that no spreadsheet has computed has no value. It must not be mistaken for an empty cell.
        for row, cells, computed in zip(rows, _cell_rows(with_formulas), _cell_rows(sheet), strict=True):
            for column, (cell, value) in enumerate(zip(cells, computed, strict=True)):
                if cell.data_type == "f" and value.value is None and value.data_type == "n":
                    row += [""] * (column + 1 - len(row))
                    row[column] = f"{cell.value} (a formula that was never computed)"
    # Cells merged down a column, such as one patient beside two eyes, keep their value in the first row only.
    # The value is copied into the other rows.
    for merged in re.findall(rb'<mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"', xml):
        left, top, _, bottom = (bound or 0 for bound in range_boundaries(merged.decode()))
        if top <= len(rows) and left <= len(rows[top - 1]):
            for row in rows[top:bottom]:
                row += [""] * (left - len(row))
                row[left - 1] = rows[top - 1][left - 1]
    return rows


def _cell_rows(sheet: Any) -> Iterator[tuple]:
    sheet.reset_dimensions()  # Some programs record the wrong size for a sheet, which would cut the table short.
    return sheet.iter_rows()


def _text_rows(sheet: Any) -> Iterator[list[str]]:
    for cells in _cell_rows(sheet):
        row = [_cell_text(cell) for cell in cells]
        while row and not row[-1]:
            row.pop()
        yield row


def _cell_text(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, int | float) and not isinstance(value, bool) and float(value).is_integer():
        # Excel shows the id 7 as 007 if its number format is "000", so the zeros are put back.
        digits = cell.number_format or ""
        return str(int(value)).zfill(len(digits) if set(digits) == {"0"} else 0)
    return str(value)
