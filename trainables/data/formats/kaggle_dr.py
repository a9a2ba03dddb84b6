"""The `kaggle_dr` format: Kaggle's Diabetic Retinopathy Detection (2015), as it is downloaded."""

from typing import Literal

from pydantic import Field

from analysis.errors import InputError
from analysis.tables.spreadsheet import read_table
from trainables.data.files.path_resolver import PathResolver, read_file
from trainables.data.formats.exclusions import Excluding
from trainables.data.formats.file_source import capture
from trainables.data.formats.grades import Grading, Scale
from trainables.data.formats.public_files import PublicFiles
from trainables.data.formats.rows import Row, check_rows
from trainables.data.source import Listing, Source

CLASSES = ["no DR", "mild", "moderate", "severe", "proliferative"]
LABEL_FILES = {"train": "trainLabels.csv", "test": "retinopathy_solution.csv"}
PATIENT_PATTERN = r"^(\d+)_(?:left|right)"
INSTRUCTIONS = """\
Download these from https://www.kaggle.com/c/diabetic-retinopathy-detection into {folder}:
  trainLabels.csv (it may stay zipped)
  train.zip.001 and its other parts, unpacked to train/ (for example with `7z x train.zip.001`)
  test.zip.001 and its other parts, unpacked to test/
  retinopathy_solution.csv, the test labels: a separate download from the competition's discussion pages.
    sampleSubmission.csv is no substitute, as its grades are all zero.
With `parts: [train]` only the first two are needed."""


class KaggleRetinopathy(Source, Excluding):
    description = "Kaggle's Diabetic Retinopathy Detection as downloaded; grouped by patient"
    format: Literal["kaggle_dr"]
    path: str
    parts: list[Literal["train", "test"]] = Field(default=["train", "test"], min_length=1)

    def read(self, resolver: PathResolver) -> Listing:
        files = PublicFiles(self.path, resolver, INSTRUCTIONS)
        label_paths = {part: files.find(LABEL_FILES[part]) for part in self.parts}
        rows = []
        for part, name in label_paths.items():
            if name is None:
                absent = " and ".join(LABEL_FILES[part] for part in label_paths if label_paths[part] is None)
                raise files.missing_error(f"{files.folder} lacks {absent}")
            table = read_table(read_file(files.folder, name), name, ["image", "level"])
            if set(table.column("level")) == {"0"}:
                raise InputError(f"every grade in {name} is 0. It is probably sampleSubmission.csv under another name.")
            cells = zip(table.row_numbers, table.column("image"), table.column("level"), strict=True)
            rows += [
                Row(
                    f"{name}, row {number}",
                    image and f"{part}/{image}",
                    level,
                    capture(PATIENT_PATTERN, image),
                    part,
                    id=image,
                )
                for number, image, level in cells
            ]
        return check_rows(rows, _level_scale, self).listing(lambda _: files.require_image_folders(*label_paths))


def _level_scale(levels: list[str]) -> Scale:
    scale = Grading(classes=[str(level) for level in range(len(CLASSES))]).scale(levels)
    scale.classes = CLASSES
    scale.problems = {grade: f"the level {grade!r} is not one of 0 to 4" for grade in scale.problems}
    return scale
