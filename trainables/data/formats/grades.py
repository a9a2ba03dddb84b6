"""From grades as people write them to ordered classes. The order is never guessed, and no class is renumbered."""

from bisect import bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Annotated, Self

from pydantic import Field, model_validator

from analysis.errors import InputError, abbreviate_list
from analysis.tabular.spreadsheet import BLANKS, normalize_name, parse_number
from trainables.settings import Settings

MOST_CLASSES = 256


@dataclass
class Scale:
    """What becomes of each distinct grade: a class, a reason to drop its rows, or a problem."""

    classes: list[str]
    labels: dict[str, int] = field(default_factory=dict)
    dropped: dict[str, str] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)


class Grading(Settings):
    """The settings of a format whose user says what the grades mean."""

    classes: Annotated[list[str], Field(min_length=2, max_length=MOST_CLASSES)] | None = None
    bins: Annotated[list[float], Field(min_length=1, max_length=MOST_CLASSES - 1)] | None = None
    drop_labels: list[str] = Field(default_factory=list)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.classes and len(set(map(_key, self.classes))) < len(self.classes):
            raise ValueError("`classes` names a class twice")
        if self.bins and any(low >= high for low, high in pairwise(self.bins)):
            raise ValueError("`bins` must rise: each is the lowest value of the next class")
        if self.bins and self.classes and len(self.classes) != len(self.bins) + 1:
            raise ValueError(f"{len(self.bins)} `bins` make {len(self.bins) + 1} classes, not {len(self.classes)}")
        return self

    def scale(self, grades: Iterable[str], number: Callable[[str], float | None] = parse_number) -> Scale:
        named = {} if self.bins else {_key(name): label for label, name in enumerate(self.classes or [])}
        unwanted = set(map(_key, self.drop_labels))
        distinct = list(dict.fromkeys(grades))
        dropped = {}
        for grade in distinct:
            if _key(grade) in unwanted:
                dropped[grade] = f"its grade, {grade!r}, is in `drop_labels`"
            elif grade.casefold() in BLANKS and _key(grade) not in named:
                dropped[grade] = f"no grade ({grade!r})" if grade else "no grade"
        values = {grade: number(grade) for grade in distinct if grade not in dropped}
        numbers = {grade: value for grade, value in values.items() if value is not None}
        if not values:
            raise InputError("no image has a grade")

        if self.bins:
            scale, fault = self._binned(numbers), "is not a plain number, which `bins` needs"
        elif self.classes and (not numbers or any(_key(grade) in named for grade in values)):
            scale = Scale(self.classes, {grade: named[_key(grade)] for grade in values if _key(grade) in named})
            fault = f"is not in `classes` ({abbreviate_list(self.classes)})"
        elif len(numbers) >= len(values) / 2:
            scale, fault = self._by_value(numbers), "is not a number like the other grades"
        else:
            words = {
                _key(g): g for g in distinct if g in values or (g.casefold() == "none" and _key(g) not in unwanted)
            }
            raise InputError(
                f"the grades are words ({abbreviate_list(words.values(), 40)}), and their order cannot be guessed. "
                "List them from lowest to highest as `classes: [...]`."
            )
        scale.dropped = dropped
        scale.problems = {
            grade: f"the grade {grade!r} {fault}. Correct it, or add it to `drop_labels`."
            for grade in values
            if grade not in scale.labels
        }
        return scale

    def _binned(self, numbers: dict[str, float]) -> Scale:
        assert self.bins is not None
        cuts = [f"{cut:g}" for cut in self.bins]
        names = [f"under {cuts[0]}", *(f"{low} to under {high}" for low, high in pairwise(cuts)), f"{cuts[-1]} or more"]
        labels = {grade: bisect_right(self.bins, value) for grade, value in numbers.items()}
        for outer in (0, len(cuts)):
            if labels and not self.classes and outer not in labels.values():
                raise InputError(
                    f"no grade is {names[outer]}. `bins` lists the cuts between classes, without the scale's two ends."
                )
        return Scale(self.classes or names, labels)

    def _by_value(self, numbers: dict[str, float]) -> Scale:
        advice = "Name the grades in `classes`, cut a measurement into classes with `bins`, or use `drop_labels`."
        if fractions := [grade for grade, value in numbers.items() if not value.is_integer()]:
            raise InputError(f"some grades are not whole numbers ({abbreviate_list(fractions)}). {advice}")
        present = sorted({int(value) for value in numbers.values()})
        lowest, span = present[0], present[-1] - present[0] + 1
        if span > MOST_CLASSES:
            raise InputError(
                f"grades from {lowest} to {present[-1]} make {span:,} classes; the limit is {MOST_CLASSES}. {advice}"
            )
        if self.classes and len(self.classes) != span:
            raise InputError(
                f"the grades run from {lowest} to {present[-1]}, but `classes` has {len(self.classes)} names"
            )
        if not self.classes and span > 2 * len(present):
            raise InputError(
                f"the grades are {abbreviate_list(present)}, so most classes between them would be empty. {advice}"
            )
        if self.classes and all(parse_number(name) is not None for name in self.classes):
            raise InputError(
                f"the grades are {abbreviate_list(present)}, and none of them is in `classes` ({abbreviate_list(self.classes)})"
            )
        names = self.classes or [str(lowest + label) for label in range(span)]
        return Scale(names, {grade: int(value) - lowest for grade, value in numbers.items()})


def require_two_classes(classes: list[str], counts: Iterable[int]) -> None:
    if len(present := [name for name, count in zip(classes, counts, strict=True) if count]) < 2:
        raise InputError(f"there is one class only ({abbreviate_list(present)})")


def class_warnings(classes: list[str], counts: Iterable[int]) -> list[str]:
    empty = [name for name, count in zip(classes, counts, strict=True) if not count]
    warnings = [f"class {name!r} has no images. It keeps its place on the scale." for name in empty]
    if classes[:2] == ["-1", "0"]:
        warnings.append("-1 is taken as the lowest grade. If it means ungradable, set `drop_labels: [-1]`.")
    return warnings


def _key(grade: str) -> float | str:
    number = parse_number(grade)
    return normalize_name(grade) if number is None else number
