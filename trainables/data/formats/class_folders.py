"""The `folder` format: `<class>/<image>`, or `train|val|test/<class>/<image>`."""

from dataclasses import replace
from typing import Literal

from analysis.errors import InputError, abbreviate_list
from analysis.tabular.spreadsheet import normalize_name
from trainables.data.files.folders import ZipFolder
from trainables.data.files.path_resolver import PathResolver
from trainables.data.formats.grades import Grading
from trainables.data.formats.image_files import IMAGE_EXTENSION
from trainables.data.formats.rows import PART_NAMES, GroupPattern, Row, build_listing, group_by_pattern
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
            contents = f" It holds: {abbreviate_list(folder.files)}." if folder.files else ""
            raise InputError(f"there are no JPEG, PNG, TIFF, BMP, WebP, GIF or PPM images in {folder}.{contents}")
        components_of = {file: file.split("/") for file in images}
        if isinstance(folder, ZipFolder) and _have_one_top_folder(list(components_of.values())):
            components_of = {file: components[1:] for file, components in components_of.items()}
        has_parts = any(
            len(components) > 2 and normalize_name(components[0]) in PART_NAMES for components in components_of.values()
        )
        class_depth = 1 if has_parts else 0  # the position of the class's folder in a path

        rows = []
        dropped = [
            Dropped(file, "not a known kind of image file") for file in folder.files if file not in components_of
        ]
        for file, components in components_of.items():
            if len(components) <= class_depth + 1:
                dropped.append(Dropped(file, "not inside a class's folder"))
            else:
                rows.append(
                    Row(
                        where=file,
                        image=file,
                        grade=components[class_depth].strip(),
                        part=components[0] if has_parts else None,
                        id="/".join(components),
                    )
                )
        if not rows:
            raise InputError(
                f"{folder} has no folder for each class. For images with a table of labels, use `format: table`."
            )
        if self.group_pattern:
            rows = group_by_pattern(rows, self.group_pattern)
        listing = build_listing(rows, self.scale(row.grade for row in rows), lambda: folder)
        return replace(listing, dropped=listing.dropped + dropped)


def _have_one_top_folder(paths: list[list[str]]) -> bool:
    """Check whether the class folders all lie inside one extra folder, which zipping a folder adds to every path."""
    return len({path[0] for path in paths}) == 1 and any(len(path) > 2 for path in paths)
