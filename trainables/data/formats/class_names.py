"""Read the names that a Parquet file's metadata gives to numbered classes, as Hugging Face writes them.

Those numbers often follow the alphabet, so they must not order the classes unnoticed.
"""

import json
import re

import pandas as pd

from analysis.errors import InputError, abbreviate_list
from analysis.tables.cells import comparable, parse_number
from analysis.tables.scale import Grading

WITHHELD = "-1"


def class_names_in(table: pd.DataFrame) -> dict[str, list[str]]:
    """Return the names for each column of numbers that has some."""
    try:
        features = json.loads(table.attrs["metadata"].get(b"huggingface", b"{}")).get("info", {}).get("features", {})
        return {
            column.strip(): [str(word).strip() for word in feature["names"]]
            for column, feature in features.items()
            if isinstance(feature, dict) and {"names", "_type"} <= feature.keys()
        }
    except (ValueError, AttributeError, TypeError):
        name = table.attrs["name"]
        raise InputError(f"{name}: its metadata is damaged, so the names of its classes cannot be read") from None


def with_class_names(table: pd.DataFrame) -> pd.DataFrame:
    """Put names in place of their numbers, and drop the metadata that described those."""
    table, class_names = table.copy(), class_names_in(table)
    table.attrs["metadata"] = {}
    for heading in class_names.keys() & set(table.columns):
        name_of = {str(number): name for number, name in enumerate(class_names[heading])} | {WITHHELD: "", "": ""}
        if others := sorted(set(table[heading]) - name_of.keys()):
            raise InputError(
                f"{table.attrs['name']}: its metadata has no name for {heading!r} {abbreviate_list(others)}"
            )
        table[heading] = table[heading].map(name_of)
    return table


def require_stated_order(names_in_tables: list[list[str]], grading: Grading, is_stated: bool) -> None:
    """Raise InputError if numbers that stay numbers may not be in the order of the names that they stand for.

    `is_stated` says whether the user listed the classes for these tables. Otherwise they may be a model's.
    """
    names = max(names_in_tables, key=len, default=[])
    meanings = abbreviate_list((f"{number} is {name}" for number, name in enumerate(names)), 40)
    if other := next((each for each in names_in_tables if each != names[: len(each)]), None):
        raise InputError(
            f"its tables' metadata number the classes differently: in one {meanings}, but another has "
            f"{abbreviate_list(other, 40)}. Write the names in place of the numbers."
        )
    # If the names are numbers too, such as ages, `classes` and `bins` could be meant for either.
    values = [value for value in map(parse_number, names) if value is not None]
    if len(values) == len(names) and values != [*range(len(names))] and (grading.bins or not _rises(values)):
        raise InputError(
            f"its metadata says that {meanings}, so its numbers do not give the order or the size of the grades. "
            "Write the names in place of the numbers."
        )
    dropped, rank_of = set(map(comparable, grading.drop_labels or ())), grading.rank_of
    kept = {number: name for number, name in enumerate(names) if number not in dropped}
    if is_stated and not grading.bins and not rank_of.keys().isdisjoint(kept):
        return  # `classes` places the numbers itself.
    ranks = {number: rank_of[comparable(name)] for number, name in kept.items() if comparable(name) in rank_of}
    if ranks and len(ranks) == len(kept) and _rises(list(ranks.values())):
        return
    if not _rises(list(ranks.values())) or _follow_alphabet(names):
        order = sorted(kept, key=lambda number: ranks.get(number, len(rank_of)))
        example = ", ".join(f"[{json.dumps(kept[number], ensure_ascii=False)}, {number}]" for number in order)
        raise InputError(
            f"its metadata says that {meanings}, which may not be the order of the scale. List each class with its "
            f"number, and put the lowest first: `classes: [{example}]`. If the numbers are in the right order, "
            f"`classes: [{', '.join(map(str, kept))}]` says so."
        )


def _follow_alphabet(names: list[str]) -> bool:
    """Check whether only the alphabet explains the order. Names such as `grade 2` show theirs."""
    numbers = [float(match[0]) for name in names if (match := re.search(r"(?:^-)?\d+(?:\.\d+)?", name))]
    if len(numbers) == len(names) and _rises(numbers):
        return False
    return names in (sorted(names), sorted(names, key=str.casefold))


def _rises(numbers: list[int] | list[float]) -> bool:
    return numbers == sorted(set(numbers))
