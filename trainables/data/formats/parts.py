"""Read a dataset's own words for its official parts, and notice parts that no key of the sweep file names."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from typing import Annotated

from pydantic import AfterValidator, Field

from analysis.tables.cells import comparable, is_blank, normalize_name
from trainables.settings import Settings

# This maps each accepted spelling of a part to its standard name.
PART_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}
MARKED, UNMARKED = {1.0, "true", "yes", "y", "x"}, {0.0, "false", "no", "n"}  # the cells of a column such as `is_test`
# These two are matched against the whole name of a column, as `normalize_name` spells it.
COLUMN_OF_PARTS = re.compile(r"(data ?|train ?(val ?)?test ?)?(split|partition)")
COLUMN_OF_MARKS = re.compile(r"(?:is ?|in )?(train|test|val|hold ?out|held ?out|(?<=.)valid)(?:ing|idation)?(?: ?set)?")
MAX_WORDS = 20  # A column with more different values does not name parts.


def _check_part(part: str) -> str:
    if normalize_name(part) not in PART_NAMES:
        raise ValueError(f"should be train, validation or test, but is {part!r}")
    return part


Part = Annotated[str, AfterValidator(_check_part)]


class NamingParts(Settings):
    """A format inherits this class to accept the key `part_names`."""

    part_names: dict[str, Part] = Field(default_factory=dict)  # the part that each of the dataset's own words means

    def part_meant_by(self, word: str) -> str | None:
        """Return the standard name of the part that a folder, a table or a cell names, or None if it names none."""
        own_words = {normalize_name(own): part for own, part in self.part_names.items()}
        return PART_NAMES.get(normalize_name(own_words.get(normalize_name(word), word)))

    def keys_to_keep_parts(self, column: str | None, cells: Iterable[str]) -> str | None:
        """Return the keys that would read these cells as parts, or None if they do not seem to name any."""
        if len(counts := Counter(cells)) > MAX_WORDS:
            return None
        words = list(dict.fromkeys("" if is_blank(cell) else normalize_name(cell) for cell, _ in counts.most_common()))
        name, known = normalize_name(column or ""), {self.part_meant_by(word) for word in words} - {None}
        others = [word for word in words if not self.part_meant_by(word)]
        if (marks := COLUMN_OF_MARKS.fullmatch(name)) and set(map(comparable, words)) <= {"", *MARKED, *UNMARKED}:
            marked = PART_NAMES.get(marks[1], "test")
            unmarked = "test" if marked == "train" else "train"
            guesses = {word: marked if comparable(word) in MARKED else unmarked for word in others}
        elif len(known) > 1 or (len(words) <= 3 and (known - {"validation"} or COLUMN_OF_PARTS.fullmatch(name))):
            missing = (part for part in ("train", "test", "validation") if part not in known)
            guesses = {word: next(missing, "train") for word in others}
        else:
            return None
        if len({*known, *guesses.values()}) < 2:
            return None
        keys = [] if column is None else [f"`split_column: {column or json.dumps(column)}`"]
        if guesses:
            keys.append(
                f"`part_names: {json.dumps(self.part_names | guesses, ensure_ascii=False)}` (check that this is meant)"
            )
        return ", ".join(keys)
