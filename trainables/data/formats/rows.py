"""Check the rows of a format whose images are files, give each image an id, and build the `Listing`.

A new format normally reaches this through `FileSource`, in file_source.py, which has a complete example.
"""

import unicodedata
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from analysis.errors import InputError, problem_at, problem_of, raise_if_problems
from analysis.tables.cells import normalize_name, strip_zero_decimals
from analysis.tables.patients import patient_problems
from trainables.data.files.folders import Folder
from trainables.data.formats.exclusions import EXCLUDED, Excluding
from trainables.data.formats.grades import Scale, require_two_classes
from trainables.data.formats.image_files import ImageFiles, Reference, without_extension
from trainables.data.samples import Samples
from trainables.data.source import MAX_IMAGES, Dropped, Listing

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
    folder: str = ""  # the path of the folder that holds the image, if the dataset has several
    attributes: tuple[str, ...] = ()  # the values of the dataset's `attributes`
    problem: str | None = None  # what is wrong with the row, if the format has already noticed something


@dataclass(frozen=True)
class CheckedRows:
    """The rows that can be used, in the order of their `samples`, and what became of the others."""

    rows: list[Row]
    samples: Samples
    classes: list[str]
    dropped: list[Dropped]
    problems: list[str]

    def files(self, open_folder: Callable[[str], Folder]) -> ImageFiles:
        """Find each row's file. `open_folder` is given a `Row.folder`."""
        folder_of = {path: open_folder(path) for path in dict.fromkeys(row.folder for row in self.rows)}
        return ImageFiles([Reference(row.where, folder_of[row.folder], row.image) for row in self.rows])

    def listing(
        self, open_folder: Callable[[str], Folder], dicom_among_others: bool = False, files: ImageFiles | None = None
    ) -> Listing:
        """Return the listing, with `files` if they have been found already.

        No folder is opened until the images are needed, so labels can be checked alone.
        """
        return Listing(
            self.samples,
            self.classes,
            lambda: (files or self.files(open_folder)).to_read(dicom_among_others),
            dropped=self.dropped,
            problems=self.problems,
        )


def check_rows(rows: list[Row], make_scale: Callable[[list[str]], Scale], settings: Excluding) -> CheckedRows:
    """Sort out the rows that can be used. `make_scale` is given their grades, and says which class each belongs to."""
    if len(rows) > MAX_IMAGES:
        raise InputError(f"there are {len(rows):,} images; the limit is {MAX_IMAGES:,}")
    excluded = settings.excluded_rows([row.id or row.image for row in rows])
    dropped = [Dropped(rows[position].where, EXCLUDED) for position in sorted(excluded)]
    rows = [row for position, row in enumerate(rows) if position not in excluded]
    problems: list[str] = [problem_at(row.where, row.problem) for row in rows if row.problem]
    if not (rows := [row for row in rows if not row.problem]):
        raise_if_problems(problems)
    scale = make_scale([row.grade for row in rows])
    kept: dict[str, Row] = {}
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
            problems.append(problem_at(row.where, problem))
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
    problems += patient_problems(samples.groups or ())
    try:
        require_two_classes(scale.classes, samples.counts)
    except InputError:
        raise_if_problems(problems)  # If rows were refused, they are the likely reason why classes are missing.
        raise
    return CheckedRows(ordered, samples, scale.classes, dropped, problems)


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
        return problem_of(
            "no group",
            f"{row.image!r} has no group. Every image needs one, in `group_column` or matching `group_pattern`.",
        )
    if row.part is not None and row.part not in PART_NAMES.values():
        return problem_of(
            "unknown part", f"the part {row.part!r} is not known. Write train, validation or test, or use `part_names`."
        )
    if row.fold == "" and row.part != "test":
        return problem_of(
            "no fold",
            f"{row.image!r} has no fold. With `fold_column`, every image outside an official test part needs one.",
        )
    return None


def _describe_conflict(first: Row, second: Row, scale: Scale) -> str | None:
    """Say how two rows for the same image disagree, or return None if they agree."""
    for field, differs in (
        ("grade", scale.labels[first.grade] != scale.labels[second.grade]),
        ("group", first.group != second.group),
        ("part", first.part != second.part),
        ("fold", first.fold != second.fold),
        ("attributes", first.attributes != second.attributes),
    ):
        if differs:
            return problem_of(
                "conflict",
                f"{second.image!r} has the {field} {getattr(second, field)!r} here, "
                f"but {getattr(first, field)!r} in {first.where}. Keep one of them.",
            )
    return None
