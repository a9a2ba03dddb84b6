"""Find the unlabelled files that a user gives to `predict` or `explain`, join them into cases, and read them."""

import os
import re
import stat
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import pandas as pd

from analysis.errors import InputError, abbreviate_list, pluralize, problem_of, quoted, raise_if_problems
from analysis.studies.model_options import NO_COLUMN, CaseOptions, PredictOptions, with_flags_for_keys
from analysis.tables.cells import is_blank
from analysis.tables.columns import cells_of
from analysis.tables.patients import patient_problems
from orchestrator.console import say
from orchestrator.models.intake import KINDS_IN_WORDS, Intake
from orchestrator.store.home import PathLike
from trainables.data.files.folders import LocalFolder
from trainables.data.files.path_resolver import PathResolver
from trainables.data.formats.general import capture
from trainables.data.formats.image_files import (
    IMAGE_EXTENSION,
    Located,
    find_files,
    hint_at_kind,
    kinds_of_files,
    series_in,
)
from trainables.data.formats.label_columns import open_table, variable_cells
from trainables.data.formats.label_table import OneTable, normalize_references
from trainables.data.formats.volume_files import list_files
from trainables.data.preprocessing import MAX_CASE_BYTES, UnreadableImage
from trainables.data.source import FileKind, Row

BATCH_SIZE = 64
BATCH_FULL_AT_BYTES = 256 * 2**20
Key = TypeVar("Key")


class GivenFile(NamedTuple):
    """A picture, a volume, or a file of features."""

    path: Path
    slices: tuple[str, ...] = ()  # the names of the files in it, if it is the folder of a DICOM series

    def __str__(self) -> str:
        return printable_path(self.path)

    def read(self) -> bytes | list[bytes]:
        """Return the content, or raise `UnreadableImage`."""
        try:
            paths = [self.path / name for name in self.slices] or [self.path]
            if not all(stat.S_ISREG(path.stat().st_mode) for path in paths):
                raise OSError("it is not a plain file")  # Reading a pipe or a device might never end.
            folder = self.path if self.slices else self.path.parent
            return Located(LocalFolder(folder), self.path.name, self.slices).content()
        except (OSError, InputError) as error:
            raise UnreadableImage(f"cannot be read: {getattr(error, 'strerror', None) or error}") from None


class GivenCase(NamedTuple):
    name: str  # the path of its file, unless a column or a pattern names it
    files: list[GivenFile]
    cells: dict[str, str]  # of the model's variables, by their names
    patient: str | None = None

    def read(self, unit: str) -> tuple[list[bytes | list[bytes]], str | None]:
        """Return the content of each file. If one cannot be read, return a single empty file and the reason."""
        contents, n_bytes = [], 0
        for file in self.files:
            try:
                contents.append(file.read())
            except UnreadableImage as error:
                return [b""], f"{file if unit == 'case' else 'the file'} {error}"
            if (n_bytes := n_bytes + _bytes_in(contents[-1])) > MAX_CASE_BYTES:
                return [b""], f"its files are larger than the limit of {MAX_CASE_BYTES // 2**30} GiB for one case"
        return contents, None

    def naming_the_file(self, error: str) -> str:
        """Put the path into a model's error, which can give only a file's number."""
        return re.sub(r"^file (\d+) of the case", lambda found: str(self.files[int(found[1]) - 1]), error)


def existing_paths(given: PathLike | Iterable[PathLike]) -> list[Path]:
    """Check the user's files and folders, as far as that can be done before the model is known."""
    paths = [Path(entry).expanduser() for entry in ([given] if isinstance(given, str | os.PathLike) else given)]
    problems = [problem_of("no file", f"there is no file or folder {path}") for path in paths if not path.exists()]
    raise_if_problems(problems if paths else ["no images were given"])
    return paths


def list_cases(paths: list[Path], given: CaseOptions, intake: Intake) -> list[GivenCase]:
    """Return the cases in the order in which their first files were given."""
    options = PredictOptions(**given.given())
    pattern = None if options.case_pattern == NO_COLUMN else options.case_pattern
    names_cases = bool(options.case_column or pattern)
    if intake.only_variables:
        options.refuse_all_but(["case_column", "group_column"], "a model that has only variables and takes no files")
    elif reason := intake.why_not_these_cases(names_cases, options.case_pattern == NO_COLUMN):
        raise InputError(with_flags_for_keys(reason))
    if options.case_column or options.group_column or intake.variables:
        rows = _read_table(paths, options, intake)
    else:
        advice = "It is for the table of --case-column or --group-column."
        options.refuse_all_but(["case_pattern", "group_pattern"], "files and folders", advice)
        rows = [GivenCase(str(file), [file], {}) for file in _list_files(paths, intake.file_kind)]
    if options.group_pattern:
        rows = [row._replace(patient=capture(options.group_pattern, str(row.files[0]))) for row in rows]
    if pattern:
        rows = [row._replace(name=capture(pattern, str(row.files[0]))) for row in rows]
    if options.group_column or options.group_pattern:
        source = "--group-pattern" if options.group_pattern else "--group-column"
        _require_names([row.patient or "" for row in rows], rows, source, "patient")
    if not names_cases:
        return rows
    _require_names([row.name for row in rows], rows, "--case-pattern" if pattern else "--case-column", "case")
    return _join_into_cases(rows)


def _require_names(names: list[str], rows: list[GivenCase], source: str, unit: str) -> None:
    """Check that these names tell the rows' cases or patients apart, and say how many there are."""
    places = (row.files[0] if row.files else f"entry {number} of the table" for number, row in enumerate(rows, start=1))
    nameless = [place for name, place in zip(names, places, strict=True) if not name]
    raise_if_problems([problem_of(f"no {unit}", f"{source} gives no {unit} for {place}") for place in nameless])
    raise_if_problems(patient_problems(names, f"{unit}s"))
    n_files = len({file.path.absolute() for row in rows for file in row.files})
    of_what = pluralize(n_files, "file") if n_files else pluralize(len(rows), "row")
    say(f"{source} makes {pluralize(len(set(names)), unit)} of {of_what}.")


def _join_into_cases(rows: list[GivenCase]) -> list[GivenCase]:
    first_rows: dict[str, GivenCase] = {}
    files: dict[str, dict[Path, GivenFile]] = defaultdict(dict)
    for row in rows:
        first = first_rows.setdefault(row.name, row)
        others = [f"value of the variable {name}" for name, cell in row.cells.items() if cell != first.cells[name]]
        if others := others + ["patient"] * (row.patient != first.patient):
            raise InputError(f"the case {quoted(row.name)} has more than one {others[0]}. Give all its files the same.")
        for file in row.files:  # A file that is given twice must not count twice in its case.
            files[row.name].setdefault(file.path.absolute(), file)
    return [row._replace(files=sorted(files[name].values())) for name, row in first_rows.items()]


def _list_files(paths: list[Path], kind: FileKind) -> list[GivenFile]:
    files, problems = [], []
    wanted = "images" if kind == "picture" else KINDS_IN_WORDS[kind]
    for path in paths:
        if not path.is_dir():
            files.append(GivenFile(path))
            continue
        found, others = _files_in(path, kind)
        files += found
        if not found:
            problems.append(problem_of("no images", f"there are no {wanted} in {path}"))
        elif others:
            say(
                f"Skipping {pluralize(len(others), 'file')} in {path} without a known extension for {wanted}: "
                f"{abbreviate_list(others, 3)}"
            )
    raise_if_problems(problems)
    return files


def _files_in(path: Path, kind: FileKind) -> tuple[list[GivenFile], list[str]]:
    """Return a folder's files of this kind, and the names of its other files."""
    folder = LocalFolder(path)
    if kind == "picture":
        kinds = kinds_of_files(folder)
        images = [GivenFile(path / name) for name in kinds if kinds[name] != "other"]
        return images, [name for name in kinds if kinds[name] == "other"]
    names, others = list_files(folder, kind)
    series = series_in(folder.files) if kind == "volume" else {}
    return [_given_file(path, Located(folder, name, series.get(name, ()))) for name in names], others


def _given_file(folder: Path, located: Located) -> GivenFile:
    return GivenFile(folder / located.file, tuple(Path(member).name for member in located.members))


def _read_table(paths: list[Path], options: PredictOptions, intake: Intake) -> list[GivenCase]:
    """Return each row as a case of its own."""
    table_file, *folders = paths
    is_table = table_file.is_file() and not (IMAGE_EXTENSION.search(table_file.name) or hint_at_kind(table_file.name))
    if not is_table or len(folders) > 1 or not all(map(Path.is_dir, folders)):
        cause = f"with {'--case-column' if options.case_column else '--group-column'},"
        if intake.variables:
            cause = f"the model needs the columns {abbreviate_list(intake.variables, 40)} for each {intake.unit}, so"
        raise InputError(f"{cause} give one table, and then the folder of its files if that is another")
    keys = {key: value for key, value in options.given().items() if key in OneTable.model_fields}
    layout = OneTable(path=str(table_file), images=str(folders[0]) if folders else None, **keys)
    columns = [] if intake.only_variables else layout.columns_in_template or [layout.image_column]
    columns += [*layout.case_columns, *filter(None, [layout.group_column]), *intake.variables]
    try:
        table = open_table(table_file, layout.path, layout, columns)
    except InputError as error:
        cause, _, about_keys = str(error).partition("\n")  # That advice is for a dataset that lacks a column.
        advice = "\nName the table's columns with --image-column, --case-column and --group-column."
        if intake.variables:
            advice = f"\nThe model's variables must keep their names: {abbreviate_list(intake.variables, 40)}.{advice}"
        raise InputError(cause + advice * bool(about_keys)) from None
    if intake.only_variables:
        rows = [GivenCase(f"row {number}", [], {}) for number in table.index]
    else:
        rows = [GivenCase(str(file), [file], {}) for file in _files_of_table(table, layout, intake.file_kind)]
    for name in intake.variables:
        for row, cell in zip(rows, variable_cells(table, name), strict=True):
            row.cells[name] = cell
    if layout.case_columns:
        rows = [row._replace(name=name) for row, name in zip(rows, layout.case_names(table), strict=True)]
    if layout.group_column:
        patients = ("" if is_blank(cell) else cell for cell in cells_of(table, layout.group_column))
        rows = [row._replace(patient=patient) for row, patient in zip(rows, patients, strict=True)]
    return rows


def _files_of_table(table: pd.DataFrame, layout: OneTable, kind: FileKind) -> list[GivenFile]:
    """Return each row's file. The files are found as a dataset's are, and one that is missing is an error."""
    resolver = PathResolver(Path.cwd(), cache=Path())  # Local paths need no cache.
    folder, images = layout.rebase_references(normalize_references(layout.image_names(table)), resolver)
    rows = [
        Row(f"{layout.path}, row {number}", image, grade="", template=layout.template)
        for number, image in zip(table.index, images, strict=True)
    ]
    found = find_files(lambda _: LocalFolder(Path(folder)), rows, dicom_among_others=True, kind=kind)
    raise_if_problems(found.problems + [problem_of("missing", f"{where}: {why}") for where, why in found.missing])
    files = [_given_file(Path(folder), each) for each in found.files if isinstance(each, Located)]
    assert len(files) == len(table)
    return files


def printable_path(path: Path) -> str:
    return os.fsencode(path).decode(errors="backslashreplace")


def in_batches(cases: Iterable[tuple[Key, list[Any]]]) -> Iterator[dict[Key, list[Any]]]:
    """Group the contents of cases' files, each case with a key, into batches of limited length and of limited size."""
    batch, n_bytes = {}, 0
    for key, contents in cases:
        batch[key] = contents
        n_bytes += _bytes_in(contents)
        if len(batch) == BATCH_SIZE or n_bytes > BATCH_FULL_AT_BYTES:
            yield batch
            batch, n_bytes = {}, 0
    if batch:
        yield batch


def _bytes_in(content: Any) -> int:
    if isinstance(content, list):
        return sum(map(_bytes_in, content))
    return memoryview(getattr(content, "images", content)).nbytes  # A prepared volume has `images`.
