"""The `table` format: a CSV, TSV or xlsx file with a row for each image."""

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
from trainables.data.formats.rows import GroupPattern, Row, grouped_by_pattern, listing_of
from trainables.data.source import Listing, Source


class LabelTable(Source, Grading):
    description = "a CSV, TSV or xlsx file of labels, and a folder or zip archive of images"
    format: Literal["table"]
    path: str
    images: str | None = None  # unset: the table's own folder
    sheet: str | None = None
    image_column: str = "image"
    label_column: str = "label"
    group_column: str | None = None
    group_pattern: GroupPattern | None = None
    split_column: str | None = None

    @model_validator(mode="after")
    def _one_source_of_groups(self) -> Self:
        if self.group_column and self.group_pattern:
            raise ValueError("give `group_column` or `group_pattern`, not both")
        return self

    def read(self, resolver: PathResolver) -> Listing:
        columns = [self.image_column, self.label_column, self.group_column, self.split_column]
        table = read_table(resolver.read(self.path), self.path, list(filter(None, columns)), sheet=self.sheet)
        folder, references = self._rooted(_references(table.column(self.image_column)), resolver)
        nothing: list[str | None] = [None] * len(table.rows)
        groups = table.column(self.group_column) if self.group_column else nothing
        rows = [
            # "NA" in the group column would otherwise make one patient of all whose patient is unknown.
            Row(f"{self.path}, row {number}", image, grade, "" if group and group.casefold() in BLANKS else group, part)
            for number, image, grade, group, part in zip(
                table.row_numbers,
                references,
                table.column(self.label_column),
                groups,
                table.column(self.split_column) if self.split_column else nothing,
                strict=True,
            )
        ]
        if self.group_pattern:
            rows = grouped_by_pattern(rows, self.group_pattern)
        try:
            scale = self.scale((row.grade for row in rows), table.number)
        except InputError as error:
            raise InputError(f"{self.path}, column {self.label_column!r}: {error}") from None
        return listing_of(rows, scale, lambda: resolver.folder(folder))

    def _rooted(self, references: list[str], resolver: PathResolver) -> tuple[str, list[str]]:
        """Absolute paths, and those that start with `..`, become relative to the folder that holds them all."""
        folder = self.images or parent_of(self.path)
        if folder.startswith("s3://") or not any(reference.startswith(("/", "../")) for reference in references):
            return folder, references
        start = Path(os.path.normpath(resolver.local(folder).absolute()))
        paths = [reference and os.path.normpath(start / reference) for reference in references]
        root = Path(os.path.commonpath([Path(path).parent for path in paths if path]))
        relative = [path and os.path.relpath(path, root) for path in paths]
        absolute = any(reference.startswith("/") for reference in references)
        # Absolute paths may be from another machine, or to another copy than `images` names. Then what follows their
        # common start is looked for in `images`.
        elsewhere = absolute and self.images is not None and not root.is_relative_to(start)
        return folder if elsewhere or root == root.parent or not root.is_dir() else str(root), relative


def _references(cells: list[str]) -> list[str]:
    # 12.0 is the id 12, as a program writes it, unless ids such as 12.1 show that the digits are meant.
    if not any(re.fullmatch(r"\d+[.,]\d+", strip_zero_decimals(cell)) for cell in cells):
        cells = list(map(strip_zero_decimals, cells))
    paths = (re.sub(r"^\w:/", "/", cell.replace("\\", "/")) for cell in cells)
    return [path and posixpath.normpath(path) for path in paths]
