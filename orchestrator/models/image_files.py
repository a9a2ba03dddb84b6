"""Find the unlabelled files that a user gives to `predict` or `explain`, join them into cases, and read them."""

import os
import re
import stat
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from analysis.errors import InputError, abbreviate_list, pluralize, problem_of, raise_if_problems
from analysis.studies.model_options import NO_COLUMN, CaseOptions, with_flags_for_keys
from analysis.tables.patients import patient_problems
from orchestrator.console import say
from orchestrator.models.intake import KINDS_IN_WORDS, Intake
from orchestrator.store.home import PathLike
from trainables.data.files.folders import LocalFolder
from trainables.data.files.path_resolver import PathResolver
from trainables.data.formats.general import capture
from trainables.data.formats.image_files import Located, find_files, kinds_of_files, series_in
from trainables.data.formats.label_columns import open_table
from trainables.data.formats.label_table import OneTable, normalize_references
from trainables.data.formats.volume_files import list_files
from trainables.data.preprocessing import UnreadableImage
from trainables.data.source import MAX_CASE_BYTES, FileKind, Row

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


def list_cases(paths: list[Path], options: CaseOptions, intake: Intake) -> list[GivenCase]:
    """Return the cases in the order in which their first files were given."""
    pattern = None if options.case_pattern == NO_COLUMN else options.case_pattern
    if reason := intake.why_not_these_cases(bool(options.case_column or pattern), options.case_pattern == NO_COLUMN):
        raise InputError(with_flags_for_keys(reason))
    if options.case_column:
        named = _read_table(paths, options, intake.file_kind)
    else:
        options.refuse_all_but(["case_pattern"], "files and folders", "It is for the table of --case-column.")
        files = _list_files(paths, intake.file_kind)
        if not pattern:
            return [GivenCase(str(file), [file]) for file in files]
        named = [(capture(pattern, printable_path(file.path)), file) for file in files]
    source = "--case-pattern" if pattern else "--case-column"
    raise_if_problems([problem_of("no case", f"{source} gives no case for {file}") for name, file in named if not name])
    cases: dict[str, dict[Path, GivenFile]] = defaultdict(dict)
    for name, file in named:  # A file that is given twice must not count twice in its case.
        cases[name].setdefault(file.path.absolute(), file)
    raise_if_problems(patient_problems(cases, "cases"))
    say(f"{source} makes {pluralize(len(cases), 'case')} of {pluralize(sum(map(len, cases.values())), 'file')}.")
    return [GivenCase(name, sorted(files.values())) for name, files in cases.items()]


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


def _read_table(paths: list[Path], options: CaseOptions, kind: FileKind) -> list[tuple[str, GivenFile]]:
    """Return each row's case and file. The files are found as a dataset's are, and one that is missing is an error."""
    table_file, *folders = paths
    if not table_file.is_file() or len(folders) > 1 or not all(map(Path.is_dir, folders)):
        raise InputError("with --case-column, give one table, and then the folder of its files if that is another")
    layout = OneTable(path=str(table_file), images=str(folders[0]) if folders else None, **options.given())
    try:
        columns = (layout.columns_in_template or [layout.image_column]) + layout.case_columns
        table = open_table(table_file, layout.path, layout, columns)
    except InputError as error:
        cause, _, about_keys = str(error).partition("\n")  # That advice is for a dataset that lacks a column.
        advice = "\nName the table's columns with --image-column and --case-column." if about_keys else ""
        raise InputError(cause + advice) from None
    resolver = PathResolver(Path.cwd(), cache=Path())  # Local paths need no cache.
    folder, images = layout.rebase_references(normalize_references(layout.image_names(table)), resolver)
    rows = [
        Row(f"{table_file}, row {number}", image, grade="", template=layout.template)
        for number, image in zip(table.index, images, strict=True)
    ]
    found = find_files(lambda _: LocalFolder(Path(folder)), rows, dicom_among_others=True, kind=kind)
    raise_if_problems(found.problems + [problem_of("missing", f"{where}: {why}") for where, why in found.missing])
    files = [_given_file(Path(folder), each) for each in found.files if isinstance(each, Located)]
    return list(zip(layout.case_names(table), files, strict=True))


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
    return sum(map(_bytes_in, content)) if isinstance(content, list) else memoryview(content).nbytes
