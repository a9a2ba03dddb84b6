"""From rows that name image files to a listing. Every format of image files ends here."""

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
from trainables.data.source import DEFAULT_SIZE, MOST_IMAGES, Dropped, Listing

PART_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}


class Row(NamedTuple):
    where: str  # how to name it to the user
    image: str  # a path inside the folder of images, perhaps without its extension
    grade: str
    group: str | None = None
    part: str | None = None
    id: str | None = None  # where the image's path is not the same in every copy of the dataset


def _valid_pattern(pattern: str) -> str:
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise ValueError(f"not a valid regular expression: {error}") from None
    if compiled.groups > 1:  # with the eye captured beside the patient, each eye would be a group of its own
        raise ValueError("only the group may be in brackets; write (?:...) for the other parts")
    return pattern


GroupPattern = Annotated[str, AfterValidator(_valid_pattern)]


def grouped_by_pattern(rows: list[Row], pattern: str) -> list[Row]:
    """The group is what the pattern captures in the file's name, or in its path if the pattern has a slash."""

    def group(image: str) -> str:
        match = re.search(pattern, image if "/" in pattern.replace("[^/]", "") else image.rpartition("/")[2])
        return "" if match is None else match[match.re.groups] or ""

    return [row._replace(group=group(row.image)) for row in rows]


def listing_of(
    rows: list[Row], scale: Scale, images: Callable[[], Folder], own_size: tuple[int, int] = DEFAULT_SIZE
) -> Listing:
    if len(rows) > MOST_IMAGES:
        raise InputError(f"there are {len(rows):,} images; the limit is {MOST_IMAGES:,}")
    kept: dict[str, Row] = {}
    dropped, problems = [], []
    for sample, row in zip(_ids(rows), rows, strict=True):
        row = row._replace(
            group=row.group and strip_zero_decimals(row.group).casefold(),
            part=row.part and PART_NAMES.get(normalize_name(row.part), row.part),
        )
        if row.grade in scale.dropped:
            dropped.append(Dropped(row.where, scale.dropped[row.grade]))
        elif problem := _problem(row, scale) or (sample in kept and _conflict(kept[sample], row, scale)):
            problems.append(f"{row.where}: {problem}")
        elif sample in kept:
            dropped.append(Dropped(row.where, "the image is already listed"))
        else:
            kept[sample] = row

    ids = sorted(kept)  # so that the order of rows or files has no say in anything
    ordered = [kept[sample] for sample in ids]
    samples = Samples(
        ids,
        np.array([scale.labels[row.grade] for row in ordered], dtype=np.int64),
        len(scale.classes),
        [row.group for row in ordered if row.group] or None,
        [row.part for row in ordered if row.part] or None,
    )
    try:
        require_two_classes(scale.classes, samples.counts)
    except InputError:
        raise_if_problems(problems)  # the rows that were set aside are the cause
        raise
    references, wheres = [row.image for row in ordered], [row.where for row in ordered]
    return Listing(
        samples, scale.classes, lambda: find_images(images(), references, wheres), own_size, dropped, problems
    )


def _ids(rows: list[Row]) -> list[str]:
    """An image's path without its extension, unless only the extension tells two images apart."""
    names = [unicodedata.normalize("NFC", row.id or row.image) for row in rows]
    stems = [without_extension(name) for name in names]
    extensions = defaultdict(set)
    for name, stem in zip(names, stems, strict=True):
        if name != stem:
            extensions[stem].add(name[len(stem) :].lower())
    return [name if len(extensions.get(stem, ())) > 1 else stem for name, stem in zip(names, stems, strict=True)]


def _problem(row: Row, scale: Scale) -> str | None:
    if not row.image:
        return "there is a grade but no image"
    if row.grade in scale.problems:
        return scale.problems[row.grade]
    if row.group == "":
        return f"{row.image!r} has no group. Every image needs one, in `group_column` or matching `group_pattern`."
    if row.part is not None and row.part not in PART_NAMES.values():
        return f"the part {row.part!r} is none of train, validation and test"
    return None


def _conflict(first: Row, second: Row, scale: Scale) -> str | None:
    for what, differs in (
        ("grade", scale.labels[first.grade] != scale.labels[second.grade]),
        ("group", first.group != second.group),
        ("part", first.part != second.part),
    ):
        if differs:
            return (
                f"{second.image!r} has the {what} {getattr(second, what)!r} here, "
                f"but {getattr(first, what)!r} in {first.where}. Keep one of them."
            )
    return None
