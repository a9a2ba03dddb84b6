"""The formats `kaggle_dr` and `adience`, which read public datasets as their users download them."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Literal

from pydantic import Field

from analysis.errors import InputError, problem_of, quoted
from analysis.tables.cells import comparable, is_blank
from analysis.tables.columns import cells_of
from trainables.data.files.path_resolver import DataNotDownloaded, PathResolver, read_file
from trainables.data.formats.general import capture, standard_name
from trainables.data.formats.image_files import find_files
from trainables.data.source import FoundImages, Row, Rows, Source

KAGGLE_CLASSES = ("no DR", "mild", "moderate", "severe", "proliferative")
KAGGLE_TABLES = {"train": "trainLabels.csv", "test": "retinopathy_solution.csv"}
KAGGLE_PATIENT = r"^(\d+)_(?:left|right)"
KAGGLE_INSTRUCTIONS = """\
Download these from https://www.kaggle.com/c/diabetic-retinopathy-detection into {folder}:
  trainLabels.csv (it may stay zipped)
  train.zip.001 and its other parts, unpacked to train/ (for example with `7z x train.zip.001`)
  test.zip.001 and its other parts, unpacked to test/
  retinopathy_solution.csv, the test labels: a separate download from the competition's discussion pages.
    sampleSubmission.csv is no substitute, as its grades are all zero.
With `parts: [train]` only the first two are needed."""

ADIENCE_AGES = {
    f"{low}-{high}": range(low, high + 1)
    for low, high in [(0, 2), (4, 6), (8, 13), (15, 20), (25, 32), (38, 43), (48, 53), (60, 100)]
}
ADIENCE_TABLES = [f"fold_{fold}_data.txt" for fold in range(5)]
ADIENCE_PREFIXES = {"aligned": "landmark_aligned_face", "faces": "coarse_tilt_aligned_face"}
ADIENCE_INSTRUCTIONS = """\
Download these from https://talhassner.github.io/home/projects/Adience/Adience-data.html into {folder}:
  fold_0_data.txt to fold_4_data.txt
  aligned.tar.gz, unpacked to aligned/ (`tar xzf aligned.tar.gz`); or faces.tar.gz, unpacked to faces/"""


class KaggleRetinopathy(Source):
    description = "Kaggle's Diabetic Retinopathy Detection as downloaded; grouped by patient"
    fixed_classes = KAGGLE_CLASSES
    format: Literal["kaggle_dr"]
    path: str
    parts: list[Literal["train", "test"]] = Field(default=["train", "test"], min_length=1)

    def read_rows(self, resolver: PathResolver) -> Rows:
        download = _Download(self.path, resolver, KAGGLE_INSTRUCTIONS)
        parts, rows = list(dict.fromkeys(self.parts)), []
        class_of: dict[float | str, str] = dict(enumerate(KAGGLE_CLASSES))
        for part, file in zip(parts, download.require_files([KAGGLE_TABLES[part] for part in parts]), strict=True):
            lines = list(download.read_columns(file, ["image", "level"]))
            if {level for *_, level in lines} == {"0"}:
                raise InputError(f"every grade in {file} is 0. It is probably sampleSubmission.csv under another name.")
            for where, image, level in lines:
                grade = level if is_blank(level) else class_of.get(comparable(level))
                problem = f"the level {quoted(level)} is not one of 0 to 4" if grade is None else None
                path, patient = image and f"{part}/{image}", capture(KAGGLE_PATIENT, image)
                rows.append(Row(where, path, grade or "", patient, part, id=image, problem=problem))
        return Rows(rows, partial(download.find_images, parts), self.path)


class Adience(Source):
    description = "the Adience faces as downloaded, in eight age classes; grouped by the photo album's owner"
    fixed_classes = tuple(ADIENCE_AGES)
    format: Literal["adience"]
    path: str
    release: Literal["aligned", "faces"] | None = None  # By default it is the one present, or `aligned` if both are.
    own_folds: bool = False  # whether cross-validation uses the five published folds

    def read_rows(self, resolver: PathResolver) -> Rows:
        download = _Download(self.path, resolver, ADIENCE_INSTRUCTIONS)
        only_faces = download.has_folder("faces") and not download.has_folder("aligned")
        release, rows = self.release or ("faces" if only_faces else "aligned"), []
        for number, file in enumerate(download.require_files(ADIENCE_TABLES)):
            fold, columns = str(number) if self.own_folds else None, ["user_id", "original_image", "face_id", "age"]
            for where, user, photo, face, age in download.read_columns(file, columns):
                image = f"{release}/{user}/{ADIENCE_PREFIXES[release]}.{face}.{photo}"
                # As in the official folds, the group is the user and not the face: an album's photos share scenes.
                row = Row(where, image, "", standard_name(user), id=f"{user}/{face}.{photo}", fold=fold)
                rows.append(_with_class_of_age(row, age))
        return Rows(rows, partial(download.find_images, [release]), self.path, default_size=(256, 256))


def _with_class_of_age(row: Row, age: str) -> Row:
    """Grade the row by the class that contains this age, or this range of ages, if a single one does."""
    if is_blank(age):
        return row._replace(why_ungraded="no age")
    if (match := re.fullmatch(r"(\d{1,3})|\(\s*(\d{1,3})\s*,\s*(\d{1,3})\s*\)", age)) is None:
        message = f"the age {quoted(age)} is neither a number nor a range such as (25, 32)"
        return row._replace(problem=problem_of("unknown grade", message))
    youngest, oldest = int(match[1] or match[2]), int(match[1] or match[3])
    for name, ages in ADIENCE_AGES.items():
        if ages[0] <= youngest <= oldest <= ages[-1]:
            return row._replace(grade=name)
    return row._replace(why_ungraded=f"the age {age} does not lie inside one class")


class _Download:
    """The folder into which a public dataset was downloaded. `instructions` is shown whenever something is missing."""

    def __init__(self, path: str, resolver: PathResolver, instructions: str) -> None:
        local = None if path.startswith("s3://") else resolver.local(path)
        self._instructions = instructions.format(folder=local or path)
        if local is not None and not local.exists():
            raise DataNotDownloaded(f"the folder {local} does not exist.\n{self._instructions}")
        self._folder = resolver.folder(path)

    def require_files(self, names: list[str]) -> list[str]:
        """Return the path of the file with each name, zipped or not. Of several, the least deeply nested is chosen."""
        path_of = {}
        for name in names:
            accepted = (name.lower(), f"{name.lower()}.zip", f"{name.lower().rpartition('.')[0]}.zip")
            if matching := [file for file in self._folder.files if file.rpartition("/")[2].lower() in accepted]:
                path_of[name] = min(matching, key=lambda file: (file.count("/"), file.endswith(".zip")))
        if absent := [name for name in names if name not in path_of]:
            raise DataNotDownloaded(f"{self._folder} lacks {', '.join(absent)}.\n{self._instructions}")
        return list(path_of.values())

    def read_columns(self, file: str, columns: list[str]) -> Iterator[tuple[str, ...]]:
        """Yield the location of each row of a table, followed by its cells in these columns."""
        from analysis.tables.read import read_table  # It needs pyarrow, which `make gpu-check` does without.

        table = read_table(read_file(self._folder, file), columns, name=file)
        places = (f"{file}, row {number}" for number in table.index)
        return zip(places, *(cells_of(table, name) for name in columns), strict=True)

    def has_folder(self, name: str) -> bool:
        """Check whether any file lies in a subfolder with this name, at any depth."""
        return any(f"/{name}/" in f"/{file}" for file in self._folder.files)

    def find_images(self, subfolders: Sequence[str], rows: list[Row]) -> FoundImages:
        if absent := [f"{name}/" for name in subfolders if not self.has_folder(name)]:
            raise DataNotDownloaded(f"{self._folder} has no images in {' or '.join(absent)}.\n{self._instructions}")
        return find_files(lambda _: self._folder, rows)
