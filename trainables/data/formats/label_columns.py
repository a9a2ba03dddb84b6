"""The keys that say how one table of labels is laid out, and the reading of its grades from one or more columns."""

from collections.abc import Callable
from typing import Annotated

from pydantic import Field

from analysis.errors import InputError, abbreviate_list, problem_of
from analysis.tables.cells import comparable, is_blank
from analysis.tables.patients import names_a_person
from analysis.tables.spreadsheet import MissingColumns, Table, read_table, read_without_header
from analysis.tables.suspect_rows import looks_like_data
from trainables.data.formats.grades import MAX_CLASSES, Grading
from trainables.settings import OneOrMore, Settings, as_list

MARKED, UNMARKED = {1.0, "true", "yes", "y", "x"}, {0.0, "false", "no", "n"}
GradeOrProblem = tuple[str, str | None]


class TableLayout(Settings):
    """A dataset sets these keys for all its tables, and each entry of `tables` may set them again for itself."""

    images: str | None = None  # the folder of images; by default the folder that holds the table
    sheet: str | None = None
    header: bool = True  # Without a header, the columns are named 1, 2 and so on.
    image_column: str = "image"
    label_column: OneOrMore = "label"  # Of several columns, each row fills one.
    group_column: str | None = None
    split_column: str | None = None
    fold_column: str | None = None


ClassColumns = Annotated[list[str], Field(min_length=2, max_length=MAX_CLASSES)]


def open_table(content: bytes, name: str, layout: TableLayout, columns: list[str]) -> Table:
    """Read a table that must have these columns. If it lacks some, the error says which keys would help."""
    if not layout.header:
        return read_without_header(content, name, layout.sheet)
    try:
        return read_table(content, name, columns, sheet=layout.sheet)
    except MissingColumns as error:
        if any(map(looks_like_data, error.header)):
            advice = (
                "If the file has no header, set `header: false`. Its columns are then numbered, and by default the "
                "image is in column 1 and the grade in column 2."
            )
        else:
            advice = "Name the columns with keys such as `image_column` and `label_column`."
            if not error.header[0]:
                advice += ' The first column has no heading. To name that one, write "", as in `image_column: ""`.'
            if layout.label_column in columns and not Table(name, error.header, [], [], "").has(
                str(layout.label_column)
            ):
                advice += " If each class has a column of its own, list those in `class_columns`."
        raise InputError(f"{error}\n{advice}") from None


def patients_not_chosen(columns: list[str], can_be_patients: Callable[[str], bool]) -> str:
    """Ask which of these columns names the patients. Only one that surely does, or whose values fit, is proposed."""
    fitting = [name for name in columns if names_a_person(name) or can_be_patients(name)]
    example = f", as in `group_column: {fitting[0]}`" if fitting else " in `group_column`"
    caveat = (
        "" if fitting and names_a_person(fitting[0]) else " A visit or an eye will not do if a patient has several."
    )
    return (
        f"{abbreviate_list(map(repr, columns), separator=' or ')} may name the patients, whose images must stay "
        f"together. Choose the column that names them{example}.{caveat} If none does, set `group_column: null`."
    )


def grades_in_columns(table: Table, columns: OneOrMore, grading: Grading) -> list[GradeOrProblem]:
    """Return each row's grade, from whichever of the columns is filled."""
    if len(names := as_list(columns)) == 1:
        return [(cell, None) for cell in table.column(names[0])]
    class_words = grading.rank_of_word

    def grade_of(cells: tuple[str, ...]) -> GradeOrProblem:
        filled = [cell for cell in cells if not is_blank(cell) or comparable(cell) in class_words]
        if len(set(map(comparable, filled))) > 1:
            return "", problem_of(
                "not one grade",
                f"it has the grades {abbreviate_list(map(repr, filled))}. Only one column may be filled.",
            )
        return filled[0] if filled else max(cells), None

    return list(map(grade_of, zip(*map(table.column, names), strict=True)))


def marked_columns(table: Table, columns: list[str]) -> list[GradeOrProblem]:
    """Return for each row the name of the one column that is marked, or "" if none is."""

    def grade_of(cells: tuple[str, ...]) -> GradeOrProblem:
        if unclear := [cell for cell in cells if comparable(cell) not in MARKED | UNMARKED and not is_blank(cell)]:
            return "", problem_of(
                "not one grade", f"one of its `class_columns` is {unclear[0]!r}. Each must be 0 or 1."
            )
        marked = [name for name, cell in zip(columns, cells, strict=True) if comparable(cell) in MARKED]
        if len(marked) > 1:
            return "", problem_of(
                "not one grade", f"it is marked as {abbreviate_list(map(repr, marked))}. Only one class may be marked."
            )
        return marked[0] if marked else "", None

    return list(map(grade_of, zip(*map(table.column, columns), strict=True)))
