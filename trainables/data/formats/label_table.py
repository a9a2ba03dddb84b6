"""The `table` format: a CSV, TSV, xlsx or Parquet file with a row for each image."""

import os
import posixpath
import re
from pathlib import Path
from typing import Literal, Self

from pydantic import model_validator

from analysis.errors import InputError
from analysis.tabular.spreadsheet import BLANKS, read_table, strip_zero_decimals
from trainables.data.files.path_resolver import PathResolver, parent_of
from trainables.data.formats.grades import Grading
from trainables.data.formats.rows import GroupPattern, Row, build_listing, group_by_pattern
from trainables.data.source import Listing, Source


class LabelTable(Source, Grading):
    description = "a CSV, TSV, xlsx or Parquet file of labels, and a folder or zip archive of images"
    format: Literal["table"]
    path: str
    images: str | None = None  # the folder of images; by default the folder that holds the table
    sheet: str | None = None
    image_column: str = "image"
    label_column: str = "label"
    group_column: str | None = None
    group_pattern: GroupPattern | None = None
    split_column: str | None = None
    fold_column: str | None = None

    @model_validator(mode="after")
    def _check_group_settings(self) -> Self:
        if self.group_column and self.group_pattern:
            raise ValueError("give `group_column` or `group_pattern`, not both")
        return self

    def read(self, resolver: PathResolver) -> Listing:
        columns = [self.image_column, self.label_column, self.group_column, self.split_column, self.fold_column]
        table = read_table(resolver.read(self.path), self.path, list(filter(None, columns)), sheet=self.sheet)
        folder, references = self._rebase_references(_normalize_references(table.column(self.image_column)), resolver)
        absent_column: list[str | None] = [None] * len(table.rows)

        def names_in(column: str | None) -> list[str | None]:
            """Read a name such as "NA" as empty. Otherwise all images of unknown patients would form one group."""
            return (
                ["" if cell.casefold() in BLANKS else cell for cell in table.column(column)]
                if column
                else absent_column
            )

        rows = [
            Row(f"{self.path}, row {number}", image, grade, group, part, fold=fold)
            for number, image, grade, group, part, fold in zip(
                table.row_numbers,
                references,
                table.column(self.label_column),
                names_in(self.group_column),
                table.column(self.split_column) if self.split_column else absent_column,
                names_in(self.fold_column),
                strict=True,
            )
        ]
        if self.group_pattern:
            rows = group_by_pattern(rows, self.group_pattern)
        try:
            scale = self.scale((row.grade for row in rows), table.number)
        except InputError as error:
            raise InputError(f"{self.path}, column {self.label_column!r}: {error}") from None
        return build_listing(rows, scale, lambda: resolver.folder(folder))

    def _rebase_references(self, references: list[str], resolver: PathResolver) -> tuple[str, list[str]]:
        """Return the folder of images, and each image's path relative to that folder.

        Usually nothing changes. If some paths are absolute or start with `..`, all are made relative to the deepest
        folder that holds them all.
        """
        folder = self.images or parent_of(self.path)
        if folder.startswith("s3://") or not any(reference.startswith(("/", "../")) for reference in references):
            return folder, references
        named_folder = Path(os.path.normpath(resolver.local(folder).absolute()))
        paths = [reference and os.path.normpath(named_folder / reference) for reference in references]
        common = Path(os.path.commonpath([Path(path).parent for path in paths if path]))
        relative = [path and os.path.relpath(path, common) for path in paths]
        has_absolute_paths = any(reference.startswith("/") for reference in references)
        # Absolute paths may come from another machine, or point to a different copy of the images from the one that
        # `images` names. In both cases, the part of each path after the common folder is looked for in `images`.
        is_other_copy = has_absolute_paths and self.images is not None and not common.is_relative_to(named_folder)
        is_usable = not is_other_copy and common != common.parent and common.is_dir()
        return str(common) if is_usable else folder, relative


def _normalize_references(cells: list[str]) -> list[str]:
    """Turn the cells of the image column into paths with forward slashes and without a drive letter."""
    # Programs often write the id 12 as 12.0. The zero is removed, unless an id such as 12.1 shows that decimals count.
    if not any(re.fullmatch(r"\d+[.,]\d+", strip_zero_decimals(cell)) for cell in cells):
        cells = list(map(strip_zero_decimals, cells))
    paths = (re.sub(r"^\w:/", "/", cell.replace("\\", "/")) for cell in cells)
    return [path and posixpath.normpath(path) for path in paths]
