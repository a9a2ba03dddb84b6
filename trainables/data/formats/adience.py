"""The `adience` format: the Adience faces with their age labels, as they are downloaded."""

import re
from dataclasses import replace
from typing import Literal

from analysis.errors import problem_of
from analysis.tables.cells import is_blank
from analysis.tables.spreadsheet import read_table
from trainables.data.files.path_resolver import PathResolver, read_file
from trainables.data.formats.exclusions import Excluding
from trainables.data.formats.grades import Scale
from trainables.data.formats.public_files import PublicFiles
from trainables.data.formats.rows import Row, check_rows
from trainables.data.source import Listing, Source

AGE_CLASSES = [(0, 2), (4, 6), (8, 13), (15, 20), (25, 32), (38, 43), (48, 53), (60, 100)]
FOLD_FILES = [f"fold_{fold}_data.txt" for fold in range(5)]
COLUMNS = ["user_id", "original_image", "face_id", "age"]
FILE_PREFIXES = {"aligned": "landmark_aligned_face", "faces": "coarse_tilt_aligned_face"}
INSTRUCTIONS = """\
Download these from https://talhassner.github.io/home/projects/Adience/Adience-data.html into {folder}:
  fold_0_data.txt to fold_4_data.txt
  aligned.tar.gz, unpacked to aligned/ (`tar xzf aligned.tar.gz`); or faces.tar.gz, unpacked to faces/"""


class Adience(Source, Excluding):
    description = "the Adience faces as downloaded, in eight age classes; grouped by the photo album's owner"
    format: Literal["adience"]
    path: str
    release: Literal["aligned", "faces"] | None = None  # By default it is the one present, or `aligned` if both are.
    own_folds: bool = False  # whether cross-validation uses the five published folds

    def read(self, resolver: PathResolver) -> Listing:
        files = PublicFiles(self.path, resolver, INSTRUCTIONS)
        fold_paths = {name: files.find(name) for name in FOLD_FILES}
        if absent := [name for name in FOLD_FILES if fold_paths[name] is None]:
            raise files.missing_error(f"{files.folder} lacks {', '.join(absent)}")
        only_faces = files.has_folder("faces") and not files.has_folder("aligned")
        release = self.release or ("faces" if only_faces else "aligned")
        rows = []
        for fold_number, name in enumerate(filter(None, fold_paths.values())):
            fold = str(fold_number) if self.own_folds else None
            table = read_table(read_file(files.folder, name), name, COLUMNS)
            for number, user, photo, face, age in zip(table.row_numbers, *map(table.column, COLUMNS), strict=True):
                image = f"{release}/{user}/{FILE_PREFIXES[release]}.{face}.{photo}"
                # As in the official folds, the group is the user and not the face: an album's photos share scenes.
                rows.append(Row(f"{name}, row {number}", image, age, user, id=f"{user}/{face}.{photo}", fold=fold))
        listing = check_rows(rows, _age_scale, self).listing(lambda _: files.require_image_folders(release))
        return replace(listing, default_size=(256, 256))


def _age_scale(ages: list[str]) -> Scale:
    """Map each age, or range of ages, to the class that contains it. Drop those that no single class contains."""
    scale = Scale([f"{low}-{high}" for low, high in AGE_CLASSES])
    for age in set(ages):
        match = re.fullmatch(r"(\d{1,3})|\(\s*(\d{1,3})\s*,\s*(\d{1,3})\s*\)", age)
        if is_blank(age):
            scale.dropped[age] = "no age"
        elif match is None:
            scale.problems[age] = problem_of(
                "unknown grade", f"the age {age!r} is neither a number nor a range such as (25, 32)"
            )
        else:
            youngest, oldest = int(match[1] or match[2]), int(match[1] or match[3])
            containing_classes = [
                label for label, (low, high) in enumerate(AGE_CLASSES) if low <= youngest <= oldest <= high
            ]
            if containing_classes:
                scale.labels[age] = containing_classes[0]
            else:
                scale.dropped[age] = f"the age {age} does not lie inside one class"
    return scale
