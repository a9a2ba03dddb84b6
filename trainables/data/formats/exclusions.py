"""The key `exclude`, which leaves named images out of a dataset."""

import posixpath
from collections import defaultdict
from fnmatch import filter as filter_by_wildcards

from pydantic import Field

from analysis.errors import EXAMPLES_SHOWN, abbreviate_list, problem_of, raise_if_problems
from trainables.data.formats.image_files import DICOM_EXTENSION, fold_case, without_extension
from trainables.settings import Settings

EXCLUDED = "it is in `exclude`"


class Excluding(Settings):
    """A format inherits this class to accept the key."""

    exclude: list[str] = Field(default_factory=list)

    def excluded_rows(self, names: list[str]) -> set[int]:
        """Return the positions of the images that `exclude` lists. An entry that fits no image is an error."""
        if not self.exclude:
            return set()
        folded = list(map(_fold, names))
        rows_by_path, paths_by_short_name = defaultdict(list), defaultdict(list)
        for row, path in enumerate(folded):
            rows_by_path[path].append(row)
        for path in rows_by_path:
            for short_name in {_stem(path), posixpath.basename(path), _stem(posixpath.basename(path))}:
                paths_by_short_name[short_name].append(path)
        excluded: set[int] = set()
        problems = []
        for entry in self.exclude:
            name = _fold(entry)
            paths = [name] if name in rows_by_path else paths_by_short_name[name] or paths_by_short_name[_stem(name)]
            if len(paths) > 1:
                examples = abbreviate_list((names[rows_by_path[path][0]] for path in paths), EXAMPLES_SHOWN)
                problems.append(
                    problem_of("ambiguous", f"`exclude`: {entry!r} could be {examples}. Write the whole id.")
                )
            elif not (paths := paths or filter_by_wildcards(rows_by_path, name)):
                problems.append(
                    problem_of(
                        "no image", f"`exclude`: no image is named {entry!r}. Their names look like {names[0]!r}."
                    )
                )
            # A table may list one image twice, with and without its extension.
            longer = [path for path in paths_by_short_name[name] if _stem(path) == name != path]
            paths = [*paths, *map(_stem, paths), *(longer if len(longer) == 1 else [])]
            excluded.update(row for path in paths for row in rows_by_path.get(path, []))
        raise_if_problems(problems)
        return excluded


def _fold(name: str) -> str:
    return fold_case(name.replace("\\", "/"))


def _stem(name: str) -> str:
    return DICOM_EXTENSION.sub("", without_extension(name))
