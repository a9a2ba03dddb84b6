"""The `folder` format: `<class>/<image>`, or `train|val|test/<class>/<image>`."""

from dataclasses import replace
from typing import Literal

from analysis.errors import InputError, abbreviate_list
from analysis.tabular.spreadsheet import normalize_name
from trainables.data.files.folders import ZipFolder
from trainables.data.files.path_resolver import PathResolver
from trainables.data.formats.grades import Grading
from trainables.data.formats.image_files import IMAGE_EXTENSION
from trainables.data.formats.rows import PART_NAMES, GroupPattern, Row, grouped_by_pattern, listing_of
from trainables.data.source import Dropped, Listing, Source


class ClassFolders(Source, Grading):
    description = "a folder or zip archive with a folder for each class, perhaps inside train, val and test"
    format: Literal["folder"]
    path: str
    group_pattern: GroupPattern | None = None

    def read(self, resolver: PathResolver) -> Listing:
        folder = resolver.folder(self.path)
        images = [file for file in folder.files if IMAGE_EXTENSION.search(file)]
        if not images:
            found = f" It holds: {abbreviate_list(folder.files)}." if folder.files else ""
            raise InputError(f"there are no JPEG, PNG, TIFF, BMP, WebP, GIF or PPM images in {folder}.{found}")
        steps = {file: file.split("/") for file in images}
        if isinstance(folder, ZipFolder) and _share_a_wrapper(list(steps.values())):
            steps = {file: path[1:] for file, path in steps.items()}
        has_parts = any(len(path) > 2 and normalize_name(path[0]) in PART_NAMES for path in steps.values())
        class_step = int(has_parts)

        rows = []
        dropped = [Dropped(file, "not a known kind of image file") for file in folder.files if file not in steps]
        for file, path in steps.items():
            if len(path) <= class_step + 1:
                dropped.append(Dropped(file, "not inside a class's folder"))
            else:
                rows.append(
                    Row(file, file, path[class_step].strip(), None, path[0] if has_parts else None, "/".join(path))
                )
        if not rows:
            raise InputError(
                f"{folder} has no folder for each class. For images with a table of labels, use `format: table`."
            )
        if self.group_pattern:
            rows = grouped_by_pattern(rows, self.group_pattern)
        listing = listing_of(rows, self.scale(row.grade for row in rows), lambda: folder)
        return replace(listing, dropped=listing.dropped + dropped)


def _share_a_wrapper(paths: list[list[str]]) -> bool:
    """Zipping a folder puts its own name before every path."""
    return len({path[0] for path in paths}) == 1 and any(len(path) > 2 for path in paths)
