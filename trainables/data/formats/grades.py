"""Turn the grades that people write into ordered classes.

The order of the classes is never guessed. A class without images keeps its rank, so the others are not renumbered.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from analysis.errors import EXAMPLES_SHOWN, InputError, abbreviate_list, problem_of
from analysis.tables.cells import comparable, is_blank, parse_number, parse_range
from analysis.tables.codes import codes_among_measurements, stray_codes
from trainables.settings import OneOrMore, Settings, as_list

MAX_CLASSES = 256


@dataclass
class Scale:
    """The classes of a dataset, and what becomes of each distinct grade. Every grade is a key of one of the dicts."""

    classes: list[str]  # the names of the classes, lowest first
    labels: dict[str, int] = field(default_factory=dict)  # the rank of each usable grade
    dropped: dict[str, str] = field(default_factory=dict)  # the reason why rows with this grade are left out
    problems: dict[str, str] = field(default_factory=dict)  # the error message for rows with this grade


def _expand_range(classes: Any) -> Any:
    """Turn `18..90` into a list of those whole numbers."""
    if not isinstance(classes, str):
        return classes
    if (scale := parse_range(classes)) is None:
        raise ValueError("should be a list, such as [none, mild, severe], or a range of whole numbers, such as 0..4")
    return list(scale[: MAX_CLASSES + 1])


Classes = Annotated[list[OneOrMore], Field(min_length=2, max_length=MAX_CLASSES), BeforeValidator(_expand_range)]


class Grading(Settings):
    """The sweep file's keys that say what a dataset's grades mean. A format inherits this class to accept them."""

    # A class is one word, or a list of the words that stand for it. The first of those is its name.
    classes: Classes | None = None
    bins: Annotated[list[float], Field(min_length=1, max_length=MAX_CLASSES - 1)] | None = None
    drop_labels: list[str] = Field(default_factory=list)

    @model_validator(mode="after")
    def _check_classes_and_bins(self) -> Self:
        if len(self.rank_of_word) < sum(len(set(map(comparable, words))) for words in self.words_by_class):
            raise ValueError("`classes` names a class twice")
        if self.bins and self.merges_grades:
            raise ValueError("with `bins`, `classes` only names the bins. Give each class one name")
        if self.bins and any(low >= high for low, high in pairwise(self.bins)):
            raise ValueError("`bins` must be in increasing order: each is the lowest value of the next class")
        if self.bins and self.classes and len(self.classes) != len(self.bins) + 1:
            raise ValueError(f"{len(self.bins)} `bins` make {len(self.bins) + 1} classes, not {len(self.classes)}")
        return self

    @property
    def words_by_class(self) -> list[list[str]]:
        return [as_list(words) for words in self.classes or []]

    @property
    def class_names(self) -> list[str]:
        return [words[0] for words in self.words_by_class]

    @property
    def rank_of_word(self) -> dict[float | str, int]:
        return {comparable(word): rank for rank, words in enumerate(self.words_by_class) for word in words}

    @property
    def merges_grades(self) -> bool:
        return len(self.rank_of_word) > len(self.words_by_class)

    def scale(self, grades: Iterable[str], to_number: Callable[[str], float | None] = parse_number) -> Scale:
        """Decide the classes from all the grades of a dataset. `to_number` parses a grade, or returns None.

        With `bins`, the grades are measurements. Otherwise they are looked up in `classes`, or, if they are numbers
        that `classes` does not list, each whole number from the lowest to the highest is a class.
        """
        rank_of_name = {} if self.bins else self.rank_of_word
        to_drop = set(map(comparable, self.drop_labels))
        distinct = list(dict.fromkeys(grades))
        dropped = {}
        for grade in distinct:
            if comparable(grade) in to_drop:
                dropped[grade] = f"its grade, {grade!r}, is in `drop_labels`"
            elif is_blank(grade) and comparable(grade) not in rank_of_name:
                dropped[grade] = f"no grade ({grade!r})" if grade else "no grade"
        values = {grade: to_number(grade) for grade in distinct if grade not in dropped}
        numbers = {grade: value for grade, value in values.items() if value is not None}
        if not values:
            raise InputError("no image has a grade")

        if self.bins:
            scale, complaint = self._scale_from_bins(self.bins, numbers), "is not a plain number, which `bins` needs"
        elif rank_of_name and (
            self.merges_grades or not numbers or any(comparable(grade) in rank_of_name for grade in values)
        ):
            scale = Scale(
                self.class_names,
                {grade: rank_of_name[comparable(grade)] for grade in values if comparable(grade) in rank_of_name},
            )
            complaint = f"is not in `classes` ({abbreviate_list(self.class_names)})"
        elif len(numbers) >= len(values) / 2:
            scale, complaint = self._scale_from_whole_numbers(numbers), "is not a number like the other grades"
        else:
            # "None" was dropped as a blank above, but among words it is probably a class, so the message lists it.
            words = {
                comparable(grade): grade
                for grade in distinct
                if grade in values or (grade.casefold() == "none" and comparable(grade) not in to_drop)
            }
            raise InputError(
                f"the grades are words ({abbreviate_list(words.values(), 40)}), and their order cannot be guessed. "
                "List them from lowest to highest as `classes: [...]`."
            )
        scale.dropped = dropped
        scale.problems = {
            grade: problem_of(
                "unknown grade", f"the grade {grade!r} {complaint}. Correct it, or add it to `drop_labels`."
            )
            for grade in values
            if grade not in scale.labels
        }
        return scale

    def _scale_from_bins(self, bins: list[float], numbers: dict[str, float]) -> Scale:
        has_no_codes = "drop_labels" in self.model_fields_set and not self.drop_labels
        if not has_no_codes and (codes := codes_among_measurements(numbers.values())):
            instead = ", and `exclude` the images that it drops" if self.drop_labels else ""
            raise self._stray_codes_error(codes, f"Otherwise set `drop_labels: []`{instead}.")
        cuts = [f"{cut:g}" for cut in bins]
        names = [f"under {cuts[0]}", *(f"{low} to under {high}" for low, high in pairwise(cuts)), f"{cuts[-1]} or more"]
        labels = {grade: bisect_right(bins, value) for grade, value in numbers.items()}
        for end_rank in (0, len(cuts)):
            if labels and not self.classes and end_rank not in labels.values():
                raise InputError(
                    f"no grade is {names[end_rank]}. "
                    "`bins` lists the cuts between classes, without the scale's two ends."
                )
        return Scale(self.class_names or names, labels)

    def _scale_from_whole_numbers(self, numbers: dict[str, float]) -> Scale:
        advice = "Name the grades in `classes`, cut a measurement into classes with `bins`, or use `drop_labels`."
        if fractions := [grade for grade, value in numbers.items() if not value.is_integer()]:
            raise InputError(f"some grades are not whole numbers ({abbreviate_list(fractions)}). {advice}")
        present = sorted({int(value) for value in numbers.values()})
        lowest, n_classes = present[0], present[-1] - present[0] + 1
        if len(self.classes or ()) != n_classes and (codes := stray_codes(present)):
            if self.classes:
                raise self._stray_codes_error(
                    codes, f"Otherwise give `classes` {n_classes:,} names, one for each value."
                )
            whole_scale = f"set `classes: {lowest}..{present[-1]}`" if n_classes <= MAX_CLASSES else "use `bins`"
            raise self._stray_codes_error(codes, f"If every value is on the scale, {whole_scale}.")
        if n_classes > MAX_CLASSES:
            raise InputError(
                f"grades from {lowest} to {present[-1]} make {n_classes:,} classes; "
                f"the limit is {MAX_CLASSES}. {advice}"
            )
        if self.classes and len(self.classes) != n_classes:
            raise InputError(
                f"the grades run from {lowest} to {present[-1]}, but `classes` has {len(self.classes)} names. "
                f"Give {n_classes}, one for each value."
            )
        if not self.classes and n_classes > 2 * len(present):
            raise InputError(
                f"the grades are {abbreviate_list(present)}, so most classes between them would be empty. {advice}"
            )
        if self.classes and all(parse_number(name) is not None for name in self.class_names):
            raise InputError(
                f"the grades are {abbreviate_list(present)}, "
                f"and none of them is in `classes` ({abbreviate_list(self.class_names)})"
            )
        names = self.class_names or [str(lowest + label) for label in range(n_classes)]
        return Scale(names, {grade: int(value) - lowest for grade, value in numbers.items()})

    def _stray_codes_error(self, codes: list[int], otherwise: str) -> InputError:
        to_drop = ", ".join([*self.drop_labels, *map(str, codes)])
        return InputError(
            f"{'the grade' if len(codes) == 1 else 'each of the grades'} {abbreviate_list(codes)} stands apart from "
            f"the others, as a code for ungradable would. To leave those images out, set `drop_labels: [{to_drop}]`. "
            f"{otherwise}"
        )


def require_two_classes(classes: list[str], counts: Iterable[int]) -> None:
    """Raise an error unless at least two classes have images. `counts` is the number of images in each class."""
    if len(present := [name for name, count in zip(classes, counts, strict=True) if count]) < 2:
        raise InputError(f"there is one class only ({abbreviate_list(present)}), and at least two are needed")


def class_warnings(classes: list[str], counts: Iterable[int]) -> list[str]:
    """Return a warning if some classes have no images."""
    empty = [name for name, count in zip(classes, counts, strict=True) if not count]
    warnings = []
    if len(empty) == 1:
        warnings.append(f"class {empty[0]!r} has no images. It keeps its place on the scale.")
    elif empty:
        warnings.append(
            f"{len(empty)} of the {len(classes)} classes have no images ({abbreviate_list(empty, EXAMPLES_SHOWN)}), "
            "and keep their places on the scale. If the grade is a measurement, cut it into classes with `bins`."
        )
    return warnings
