"""The base class of the general formats whose images are files, with the keys that they share.

Such a format only has to make a `Row` for each image. This is a complete one, for a text file with lines such as
`2: eyes/7.png`:

    class GradeList(FileSource):
        description = "a text file with a grade and an image on each line"
        format: Literal["grade_list"]
        path: str

        def read(self, resolver: PathResolver) -> Listing:
            rows = []
            for number, line in enumerate(decode(resolver.read(self.path), self.path).splitlines(), start=1):
                grade, _, image = line.partition(": ")
                rows.append(Row(f"{self.path}, line {number}", image, grade, folder=parent_of(self.path)))
            return self.listing_of(rows, resolver.folder)

`source.py` lists the remaining steps of adding a format.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, model_validator

from analysis.errors import InputError
from trainables.data.files.folders import Folder
from trainables.data.formats.dicom_patients import with_groups_from_tag
from trainables.data.formats.exclusions import Excluding
from trainables.data.formats.grades import Grading, Scale
from trainables.data.formats.image_files import IMAGE_EXTENSION, ImageFiles
from trainables.data.formats.parts import NamingParts
from trainables.data.formats.rows import CheckedRows, Row, check_rows
from trainables.data.source import FoundImages, Listing, Source


def _check_pattern(pattern: str) -> str:
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise ValueError(f"not a valid regular expression: {error}") from None
    # If a pattern captured the eye as well as the patient, each eye would become a group of its own.
    if compiled.groups > 1:
        raise ValueError("only one part may be in brackets: put (...) around that part, and write (?:...) elsewhere")
    return pattern


Pattern = Annotated[str, AfterValidator(_check_pattern)]


def capture(pattern: str, path: str) -> str:
    """Return the text that a regular expression captures from an image's path, or "" if it does not match.

    The pattern is searched for in the file's name, or in its whole path if the pattern has a slash other than in
    `[^/]`. A pattern without brackets captures its whole match.
    """
    match = re.search(pattern, path if "/" in pattern.replace("[^/]", "") else path.rpartition("/")[2])
    return "" if match is None else match[match.re.groups] or ""


def _with_stamp_of_its_own(find_images: Callable[[], FoundImages]) -> FoundImages:
    images = find_images()
    return replace(images, stamp=f"{images.stamp}, DICOM asked for")


class FileSource(Source, Grading, Excluding, NamingParts):
    label_pattern: Pattern | None = None
    group_pattern: Pattern | None = None
    group_tag: Literal["PatientID", "StudyInstanceUID"] | None = None  # Only an explicit None ignores PatientID.
    dicom: bool = False  # whether to read DICOM files even if they are mixed with other images

    @model_validator(mode="after")
    def _require_one_source_of_groups(self) -> Self:
        self.refuse_together("group_pattern", "group_tag")
        return self

    def refuse_together(self, *keys: str) -> None:
        if len(given := [f"`{key}`" for key in keys if key in self.model_fields_set and getattr(self, key)]) > 1:
            raise ValueError(f"give {given[0]} or {given[1]}, not both")

    @property
    def asks_for_dicom(self) -> bool:
        return bool(self.dicom or self.window or self.group_tag)

    def listing_of(
        self,
        rows: list[Row],
        open_folder: Callable[[str], Folder],
        make_scale: Callable[[list[str]], Scale] | None = None,
        attributes: Sequence[str] = (),
    ) -> Listing:
        """Apply this class's keys to the rows, check them, and return their listing.

        `open_folder` is given a `Row.folder`. `attributes` names the values in `Row.attributes`.
        """
        checked = check_rows(list(map(self._completed, rows)), make_scale or self.scale, self)
        # Release 0.1.0 dropped DICOM files under `skip_unreadable`, and such a dataset must keep its fingerprint.
        dicom_among_others = self.asks_for_dicom or not self.skip_unreadable
        files = self._files_with_tags(checked, open_folder)
        listing = checked.listing(open_folder, dicom_among_others, files)
        if self.asks_for_dicom:  # An earlier packing may have dropped some of the same files.
            listing = replace(listing, find_images=partial(_with_stamp_of_its_own, listing.find_images))
        if files and (self.group_tag or files.reads_dicom(dicom_among_others)):
            listing = with_groups_from_tag(listing, files.located, self.group_tag)
        values = {
            name: {
                image: row.attributes[position] for image, row in zip(checked.samples.ids, checked.rows, strict=True)
            }
            for position, name in enumerate(attributes)
        }
        return replace(listing, attributes=values)

    def _files_with_tags(self, checked: CheckedRows, open_folder: Callable[[str], Folder]) -> ImageFiles | None:
        """Find the files if their tags may have to name the patients, or to check groups from elsewhere."""
        if self.group_tag:
            return checked.files(open_folder)
        if "group_tag" in self.model_fields_set or all(IMAGE_EXTENSION.search(row.image) for row in checked.rows):
            return None
        try:
            return checked.files(open_folder)
        except InputError:  # Labels can be checked without their images. Packing reports that those are missing.
            return None

    def path_for_patterns(self, row: Row) -> str:
        return row.image

    def _completed(self, row: Row) -> Row:
        if self.group_pattern:
            row = row._replace(group=capture(self.group_pattern, self.path_for_patterns(row)))
        if self.label_pattern:
            grade = capture(self.label_pattern, self.path_for_patterns(row)).strip()
            problem = None if grade else "`label_pattern` finds no grade in its path. Correct it, or use `exclude`."
            row = row._replace(grade=grade, problem=problem)
        if row.part is not None and self.part_names:
            row = row._replace(part=self.part_meant_by(row.part) or row.part)
        return row
