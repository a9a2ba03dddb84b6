"""Say which columns of a user's table fill which role, for a table of scores and for one of predictions alike.

What the user states comes first. Only a role that is still empty is filled by the usual names of its column.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np
import pandas as pd

from analysis.errors import InputError, quoted
from analysis.studies.options import ReportOptions
from analysis.tables.cells import normalize_name, strip_zero_decimals
from analysis.tables.columns import find_heading, has_column
from analysis.tables.csv_files import without_text_mark
from analysis.tables.rows import refuse_rows
from analysis.wording.findings import Finding

DATASET_COLUMNS = ["dataset", "data set", "data", "database", "corpus", "benchmark", "dataset name", "dataset id"]
SPLIT_COLUMNS = ["split", "partition", "fold", "repeat", "seed"]


class Roles:
    """The columns of each role, such as "split". Several columns can fill one role, but no column can fill two."""

    def __init__(self, headings: Iterable[str]) -> None:
        self.headings = list(headings)
        self.columns: dict[str, list[str]] = {}  # by role
        self.free = list(filter(None, self.headings))  # the columns that may still be given a role by their names
        self.doubts: dict[str, list[str]] = {}  # by role: the columns that may fill it, which only their cells can show

    def __getitem__(self, role: str) -> list[str]:
        return self.columns.get(role, [])

    @property
    def used(self) -> list[str]:
        return list(chain(*self.columns.values()))

    def assign(self, role: str, names: Iterable[str]) -> None:
        """Add columns, whose names may be in any spelling, to a role."""
        for heading in [find_heading(self.headings, name) for name in names]:
            if earlier := [other for other, columns in self.columns.items() if heading in columns]:
                raise InputError(f"the column {heading!r} is given two roles, {earlier[0]} and {role}. Choose one.")
            self.columns.setdefault(role, []).append(heading)
            self.free = [name for name in self.free if name != heading]

    def fill(self, role: str, *patterns: str, many: bool = False) -> None:
        """Give an empty role a free column, or all of them, that match the first pattern that any column matches."""
        found = next(filter(None, (matching(pattern, self.free) for pattern in patterns)), [])
        if not self[role]:
            self.assign(role, found if many else [role] if role in found else found[:1])


def matching(pattern: str, columns: Iterable[str]) -> list[str]:
    """Return the columns whose whole names, as `normalize_name` spells them, match the pattern."""
    return [name for name in columns if re.fullmatch(pattern, normalize_name(name))]


def stated_columns(options: ReportOptions, headings: Iterable[str]) -> dict[str, list[str]]:
    """Return the names that the user gave for each role. An option that names columns is added here."""
    single = {
        "compare": options.compare,
        "dataset": options.dataset,
        "group": options.group,
        "label": options.label_column,
        "split": options.split,
    }
    stated = {role: [name] if name else [] for role, name in single.items()}
    if options.split and not has_column(headings, options.split):
        stated["split"] = [name.strip() for name in options.split.split(",")]
    several = {
        "factors": options.factors,
        "metrics": options.metrics,
        "prediction": options.prediction_column,
        "probabilities": options.probability_columns,
    }
    return stated | {role: names or [] for role, names in several.items()}


def read_levels(table: pd.DataFrame, columns: Sequence[str], notes: list[Finding]) -> pd.Categorical:
    """Return each row's level of a factor. Several columns are joined, so that repeat 1 and fold 3 become "1/3"."""
    column, *others = columns
    refuse_rows(table, table[column] == "", lambda _: f"{column!r} is empty")
    codes, cells = pd.factorize(table[column])
    merged, names = pd.factorize(pd.Index(_choose_spellings(list(map(without_text_mark, cells)), column, notes)))
    codes = merged[codes]
    if others:
        rest = read_levels(table, others, notes)
        codes, pairs = pd.factorize(codes.astype(np.int64) * len(rest.categories) + rest.codes)
        names = names[pairs // len(rest.categories)] + "/" + rest.categories[pairs % len(rest.categories)]
    if not names.is_unique:
        raise InputError(
            f"the name {quoted(names[names.duplicated()][0])} has two meanings. Remove the slashes from names."
        )
    return pd.Categorical.from_codes(codes, names)


def _choose_spellings(cells: list[str], column: str, notes: list[Finding]) -> list[str]:
    """Return the name that each cell stands for, with one spelling for names that differ only in letter case."""
    cells = list(map(strip_zero_decimals, cells))
    first_spelling: dict[str, str] = {}
    names = [first_spelling.setdefault(cell.casefold(), cell) for cell in cells]
    if merged := [repr(cell) for cell, name in zip(cells, names, strict=True) if cell != name]:
        notes.append(Finding("names_merged", column=column, names=merged))
    unpunctuated = {name: re.sub(r"[\s.,;:_-]", "", normalize_name(name)) for name in names if name[:1].isalpha()}
    occurrences = Counter(unpunctuated.values())
    if alike := [repr(name) for name, bare in unpunctuated.items() if occurrences[bare] > 1]:
        notes.append(Finding("names_look_alike", column=column, names=alike))
    return names
