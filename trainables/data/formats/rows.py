"""Build the `Listing` of a format whose images are files.

Such a format only has to make a `Row` for each image and pass the rows to `build_listing`. That function checks them,
gives each image an id, and later finds and reads the files. This is a complete format, for images with names such as
`patient7_2.png`, where 2 is the grade:

    class GradeInName(Source, Grading):  # Grading adds the keys `classes`, `bins` and `drop_labels`.
        description = "a folder of images named PATIENT_GRADE.png"
        format: Literal["grade_in_name"]
        path: str

        def read(self, resolver: PathResolver) -> Listing:
            folder = resolver.folder(self.path)
            rows = []
            for file in folder.files:
                patient, _, grade = without_extension(file).rpartition("_")
                rows.append(Row(where=file, image=file, grade=grade, group=patient))
            return build_listing(rows, self.scale(row.grade for row in rows), lambda: folder)

`source.py` lists the remaining steps of adding a format.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import AfterValidator

from analysis.errors import InputError, raise_if_problems
from analysis.tabular.spreadsheet import normalize_name, strip_zero_decimals
from trainables.data.files.folders import Folder
from trainables.data.formats.grades import Scale, require_two_classes
from trainables.data.formats.image_files import find_images, without_extension
from trainables.data.samples import Samples
from trainables.data.source import DEFAULT_SIZE, MAX_IMAGES, Dropped, Listing

# This maps each accepted spelling of a part to its standard name.
PART_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}


class Row(NamedTuple):
    """What a source says about one image.

    Set `group` in every row or in none, and likewise `part` and `fold`. An empty `group` is reported as an error, and
    so is an empty `fold` outside the official test part.

    The image's id is made from `image`, unless `id` is set. Set it if the path differs between copies of the dataset,
    because the ids decide the splits and the fingerprint.
    """

    where: str  # its location for messages, such as "labels.csv, row 7"; different in every row
    image: str  # a path inside the folder of images, perhaps without its extension
    grade: str  # as the source writes it; a `Scale` turns it into a class
    group: str | None = None  # the patient or person
    part: str | None = None  # its part in the official split, in any spelling of PART_NAMES
    id: str | None = None
    fold: str | None = None  # the name of its fold, if the dataset has its own


def _check_pattern(pattern: str) -> str:
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise ValueError(f"not a valid regular expression: {error}") from None
    # If a pattern captured the eye as well as the patient, each eye would become a group of its own.
    if compiled.groups > 1:
        raise ValueError(
            "only the group may be in brackets: put (...) around the patient's id, and write (?:...) elsewhere"
        )
    return pattern


GroupPattern = Annotated[str, AfterValidator(_check_pattern)]


def group_by_pattern(rows: list[Row], pattern: str) -> list[Row]:
    """Return the rows with `group` set to the text that a regular expression captures.

    The pattern is searched for in the file's name, or in its whole path if the pattern has a slash other than in
    `[^/]`. A pattern without brackets captures its whole match. A row that does not match gets an empty group.
    """

    def find_group(image: str) -> str:
        match = re.search(pattern, image if "/" in pattern.replace("[^/]", "") else image.rpartition("/")[2])
        return "" if match is None else match[match.re.groups] or ""

    return [row._replace(group=find_group(row.image)) for row in rows]


def build_listing(
    rows: list[Row], scale: Scale, open_folder: Callable[[], Folder], default_size: tuple[int, int] = DEFAULT_SIZE
) -> Listing:
    """Check the rows, and return the listing of those that can be used.

    `scale` says which class each grade belongs to. `open_folder` returns the folder to which each `Row.image` is
    relative. It is not called until the images are needed, so the labels can be checked without them.
    """
    if len(rows) > MAX_IMAGES:
        raise InputError(f"there are {len(rows):,} images; the limit is {MAX_IMAGES:,}")
    kept: dict[str, Row] = {}
    dropped, problems = [], []
    for sample_id, row in zip(_sample_ids(rows), rows, strict=True):
        row = row._replace(
            group=row.group and strip_zero_decimals(row.group).casefold(),
            part=row.part and PART_NAMES.get(normalize_name(row.part), row.part),
            fold=row.fold and strip_zero_decimals(row.fold).casefold(),
        )
        if row.grade in scale.dropped:
            dropped.append(Dropped(row.where, scale.dropped[row.grade]))
        elif problem := _describe_problem(row, scale) or (
            sample_id in kept and _describe_conflict(kept[sample_id], row, scale)
        ):
            problems.append(f"{row.where}: {problem}")
        elif sample_id in kept:
            dropped.append(Dropped(row.where, "the image is already listed"))
        else:
            kept[sample_id] = row

    ids = sorted(kept)  # Sorting ensures that the order of the rows or files affects nothing.
    ordered = [kept[sample_id] for sample_id in ids]
    samples = Samples(
        ids,
        np.array([scale.labels[row.grade] for row in ordered], dtype=np.int64),
        len(scale.classes),
        [row.group for row in ordered if row.group] or None,
        [row.part for row in ordered if row.part] or None,
        folds=[row.fold for row in ordered if row.fold is not None] or None,
    )
    try:
        require_two_classes(scale.classes, samples.counts)
    except InputError:
        raise_if_problems(problems)  # If rows were refused, they are the likely reason why classes are missing.
        raise
    references, locations = [row.image for row in ordered], [row.where for row in ordered]
    return Listing(
        samples,
        scale.classes,
        lambda: find_images(open_folder(), references, locations),
        default_size,
        dropped,
        problems,
    )


def _sample_ids(rows: list[Row]) -> list[str]:
    """Return each row's id: the image's path without its extension, unless only the extension tells images apart."""
    names = [unicodedata.normalize("NFC", row.id or row.image) for row in rows]
    stems = [without_extension(name) for name in names]
    extensions = defaultdict(set)
    for name, stem in zip(names, stems, strict=True):
        if name != stem:
            extensions[stem].add(name[len(stem) :].lower())
    return [name if len(extensions.get(stem, ())) > 1 else stem for name, stem in zip(names, stems, strict=True)]


def _describe_problem(row: Row, scale: Scale) -> str | None:
    """Say what is wrong with a row, or return None if nothing is."""
    if not row.image:
        return "there is a grade but no image"
    if row.grade in scale.problems:
        return scale.problems[row.grade]
    if row.group == "":
        return f"{row.image!r} has no group. Every image needs one, in `group_column` or matching `group_pattern`."
    if row.part is not None and row.part not in PART_NAMES.values():
        return f"the part {row.part!r} is not known. Write train, validation or test."
    if row.fold == "" and row.part != "test":
        return f"{row.image!r} has no fold. With `fold_column`, every image outside an official test part needs one."
    return None


def _describe_conflict(first: Row, second: Row, scale: Scale) -> str | None:
    """Say how two rows for the same image disagree, or return None if they agree."""
    for field, differs in (
        ("grade", scale.labels[first.grade] != scale.labels[second.grade]),
        ("group", first.group != second.group),
        ("part", first.part != second.part),
        ("fold", first.fold != second.fold),
    ):
        if differs:
            return (
                f"{second.image!r} has the {field} {getattr(second, field)!r} here, "
                f"but {getattr(first, field)!r} in {first.where}. Keep one of them."
            )
    return None
