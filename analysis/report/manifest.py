"""Define a written `Report`, and put its files into a folder without losing any file of the user's.

A manifest in the folder lists the files of the last report with their checksums. Only those that are still as they were
written may be replaced or deleted.
"""

import hashlib
import itertools
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, Self

import pandas as pd
from pydantic import BaseModel

from analysis.errors import InputError, abbreviate_list

MANIFEST = ".ordsweep-report.json"
CSV_NAME, PARQUET_NAME = "predictions.csv", "predictions.parquet"

Writer = Callable[[Path], object]  # It writes one of the report's files to the path that it is given.


@dataclass(frozen=True)
class Report:
    """A report that has been written to a folder."""

    folder: Path
    answer: list[str]  # the opening paragraphs
    notes: list[str]  # warnings, and notes on how the input was read
    tables: dict[str, pd.DataFrame]  # each CSV file except the predictions, by its name without the extension
    alpha: float  # the significance level of its tests
    files: list[str]  # the paths of its files, relative to `folder`
    digest: str  # a hash that is equal for two reports with the same content
    metrics_unfit_for_tukey: list[str]  # those whose values are too far from normal
    summary: str  # what the commands print, apart from the page's path
    kept_edits: bool = False  # whether writing it has set aside files that the user had changed

    @property
    def page(self) -> Path:
        return self.folder / "report.html"


class Subject(NamedTuple):
    """What a report is about. A later report with the same subject is an update of it, and any other is not."""

    source: str
    options: str  # empty if none were given


class Manifest(BaseModel):
    format_version: Literal[1] = 1
    digest: str = ""
    files: dict[str, str] = {}  # the checksum of each file, by its path relative to the folder
    subject: Subject | None = None  # None if the user chose the folder, or release 0.1.0 wrote the report
    is_evaluation: bool = False

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Return the manifest of the last report in the folder, or an empty one if there is none that can be read."""
        try:
            return cls.model_validate_json((folder / MANIFEST).read_bytes())
        except (OSError, ValueError):
            return cls()

    def write(self, folder: Path) -> None:
        (folder / MANIFEST).write_text(self.model_dump_json(), encoding="utf-8")

    def intact_files(self, folder: Path) -> set[str]:
        inside = (name for name in self.files if (folder / name).resolve().is_relative_to(folder.resolve()))
        return {name for name in inside if (folder / name).is_file() and _checksum(folder / name) == self.files[name]}

    def is_whole(self, folder: Path) -> bool:
        return len(self.intact_files(folder)) == len(self.files) > 0


def write_files(folder: Path, writers: dict[str, Writer], manifest: Manifest, source: Path | None) -> list[Path]:
    """Replace the folder's report. Return the new paths of any files that the user had changed, which are kept.

    Every file is drafted before the first is replaced, so a full disk leaves the earlier report whole. `manifest` is
    stored with the files' checksums. `source` is the report's input, which is never deleted.
    """
    previous = Manifest.read(folder)
    intact = previous.intact_files(folder)
    in_the_way = [name for name in writers if (folder / name).exists() and name not in intact]
    if manifest.subject is None and (foreign := [name for name in in_the_way if name not in previous.files]):
        raise InputError(
            f"the report would overwrite files in {folder} that are no part of an earlier report: "
            f"{abbreviate_list(foreign)}. Choose another folder with --out."
        )
    try:
        (folder / "figures").mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".draft-", dir=folder) as scratch:
            (Path(scratch) / "figures").mkdir()
            for name, write in writers.items():
                write(Path(scratch, name))
            checksums = {name: _checksum(Path(scratch, name)) for name in writers}
            manifest.model_copy(update={"files": checksums}).write(Path(scratch))
            kept = [_set_aside(folder / name) for name in in_the_way]
            for outdated in (folder / name for name in intact - writers.keys()):
                if source is None or source.resolve() != outdated.resolve():
                    outdated.unlink()
            for name in [*writers, MANIFEST]:
                Path(scratch, name).replace(folder / name)
    except OSError as error:
        raise InputError(f"cannot write the report to {folder}: {error.strerror}") from None
    return kept


def remove_report(folder: Path) -> None:
    """Delete the folder's report, and the folder too if it then holds nothing of the user's."""
    for name in [*Manifest.read(folder).intact_files(folder), MANIFEST]:
        (folder / name).unlink(missing_ok=True)
    for emptied in (folder / "figures", folder):
        with suppress(OSError):
            emptied.rmdir()


def _set_aside(path: Path) -> Path:
    names = (path.with_stem(f"{path.stem}.edited-{number}") for number in itertools.count(1))
    return path.rename(next(name for name in names if not name.exists()))


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
