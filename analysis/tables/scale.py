"""Turn the grades that people write into ranks on an ordered scale of classes.

`Scale.fit` finds the classes of one set of grades, and `Scale.ranks` applies them to that set or to any other. The
order of the classes is never guessed. A class that nothing has keeps its rank, so the others are not renumbered.
"""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from analysis.errors import InputError, abbreviate_list, quoted
from analysis.tables.cells import comparable, is_blank, parse_number
from analysis.tables.codes import codes_among_measurements, stray_codes

MAX_CLASSES = 256
LEFT_OUT = -1  # the rank of a blank, and of a grade in `drop_labels`
UNKNOWN = -2  # the rank of any other grade that is not on the scale
WAYS_TO_STATE_A_SCALE = (
    "Name the grades in `classes`, cut a measurement into classes with `bins`, or use `drop_labels`."
)


@dataclass(frozen=True)
class Grading:
    """What the user has said about the grades."""

    # The words that stand for each class, from the lowest class up. The first word of a class is its name.
    classes: Sequence[Sequence[str]] = ()
    bins: Sequence[float] = ()  # the lowest measurement of each class but the first
    drop_labels: Sequence[str] | None = None  # An empty list also says that no measurement is a code for ungradable.

    @property
    def names(self) -> list[str]:
        return [words[0] for words in self.classes]

    @property
    def rank_of(self) -> dict[float | str, int]:
        """Return the rank of each word, by its `comparable` form."""
        return {comparable(word): rank for rank, words in enumerate(self.classes) for word in words}

    @property
    def merges_grades(self) -> bool:
        return len(self.rank_of) > len(self.classes)


class NoScale(InputError):
    """The grades do not show what their scale is. The advice names a dataset's keys, and `problem` has none of it."""

    def __init__(self, problem: str, advice: str = "", codes: Sequence[int] = ()) -> None:
        super().__init__(f"{problem}. {advice}" if advice else problem)
        self.problem = problem
        self.codes = codes  # the grades that look like codes for ungradable, if that is the problem


@dataclass(frozen=True)
class Scale:
    """The ordered classes, and the rule by which a grade belongs to one: it is looked up, or falls into a bin."""

    classes: list[str]  # their names, lowest first
    rank_of: dict[float | str, int] = field(default_factory=dict)  # by the grade's `comparable` form
    bins: Sequence[float] = ()
    drop_labels: Sequence[str] = ()
    lowest_number: int | None = None  # the grade of rank 0, if the grades are consecutive whole numbers

    @classmethod
    def named(cls, classes: Sequence[str], drop_labels: Sequence[str] = ()) -> "Scale":
        """Return the scale whose grades are the names of its classes."""
        return cls(list(classes), {comparable(name): rank for rank, name in enumerate(classes)}, (), drop_labels)

    @classmethod
    def numbered(cls, numbers: range, names: Sequence[str] = (), drop_labels: Sequence[str] = ()) -> "Scale":
        """Return the scale whose grades are these numbers. Without `names`, they also name the classes."""
        rank_of: dict[float | str, int] = {float(number): rank for rank, number in enumerate(numbers)}
        return cls(list(names or map(str, numbers)), rank_of, (), drop_labels, lowest_number=numbers[0])

    @classmethod
    def fit(cls, grades: Iterable[str], settings: Grading) -> "Scale":
        """Find the scale of these grades, or raise `NoScale`. A few of them may still be `UNKNOWN` on it.

        With bins, the grades are measurements. Otherwise they are looked up among the listed classes, or, if they are
        numbers that are not listed, each whole number from the lowest to the highest is a class.
        """
        listed = cls(settings.names, {} if settings.bins else settings.rank_of, (), settings.drop_labels or ())
        distinct = list(dict.fromkeys(grades))
        kept = [grade for grade in distinct if listed.rank(grade) != LEFT_OUT]
        if not kept:
            raise NoScale("no image has a grade")
        numbers = {grade: parse_number(grade) for grade in kept}
        number_of = {grade: number for grade, number in numbers.items() if number is not None}
        if settings.bins:
            return _fit_bins(list(number_of.values()), settings, are_all_numbers=len(number_of) == len(kept))
        if settings.classes and (settings.merges_grades or not number_of or (listed.ranks(kept) >= 0).any()):
            return listed
        if len(number_of) >= len(kept) / 2:
            return _fit_whole_numbers(number_of, settings)
        words = {comparable(grade): grade for grade in distinct if grade in numbers or listed.may_lack_class(grade)}
        raise NoScale(
            f"the grades are words ({abbreviate_list(words.values(), 40)}), and their order cannot be guessed",
            "List them from lowest to highest as `classes: [...]`.",
        )

    def rank(self, grade: str) -> int:
        """Return the rank of a grade's class, counted from 0, or else `LEFT_OUT` or `UNKNOWN`."""
        key = comparable(grade)
        if self.is_in_drop_labels(grade):
            return LEFT_OUT
        if key in self.rank_of:
            return self.rank_of[key]
        if self.bins and isinstance(key, float):
            return bisect_right(self.bins, key)
        return LEFT_OUT if is_blank(grade) else UNKNOWN

    def ranks(self, grades: Iterable[str]) -> np.ndarray:
        """Return the `rank` of each grade, as int64."""
        grades = list(grades)
        rank_of = {grade: self.rank(grade) for grade in set(grades)}
        return np.array([rank_of[grade] for grade in grades], dtype=np.int64)

    def may_lack_class(self, grade: str) -> bool:
        """Check for a "None" that is left out as a blank. Among words, it is probably the name of the lowest class."""
        return grade.casefold() == "none" and self.rank(grade) == LEFT_OUT and not self.is_in_drop_labels(grade)

    def why_left_out(self, grade: str) -> str:
        if self.is_in_drop_labels(grade):
            return f"its grade, {quoted(grade)}, is in `drop_labels`"
        return f"no grade ({quoted(grade)})" if grade else "no grade"

    def why_unknown(self, grade: str) -> str:
        if self.bins:
            complaint = "is not a plain number, which `bins` needs"
        elif self.lowest_number is not None:
            complaint = "is not a number like the other grades"
        else:
            complaint = f"is not in `classes` ({abbreviate_list(self.classes)})"
        return f"the grade {quoted(grade)} {complaint}. Correct it, or add it to `drop_labels`."

    def is_in_drop_labels(self, grade: str) -> bool:
        return comparable(grade) in map(comparable, self.drop_labels)


def _fit_bins(measurements: list[float], settings: Grading, are_all_numbers: bool) -> Scale:
    has_no_codes = settings.drop_labels is not None and not settings.drop_labels
    if not has_no_codes and (codes := codes_among_measurements(measurements)):
        instead = ", and `exclude` the images that it drops" if settings.drop_labels else ""
        raise _stray_codes_error(codes, settings, f"Otherwise set `drop_labels: []`{instead}.")
    cuts = [f"{cut:g}" for cut in settings.bins]
    names = [f"under {cuts[0]}", *(f"{low} to under {high}" for low, high in pairwise(cuts)), f"{cuts[-1]} or more"]
    filled = {bisect_right(settings.bins, measurement) for measurement in measurements}
    for end in (0, len(cuts)):
        # A grade such as "1,250.5" is reported as unknown, and may be the one that belongs at this end.
        if are_all_numbers and end not in filled and not settings.classes:
            raise NoScale(
                f"no grade is {names[end]}", "`bins` lists the cuts between classes, without the scale's two ends."
            )
    return Scale(settings.names or names, {}, settings.bins, settings.drop_labels or ())


def _fit_whole_numbers(number_of: dict[str, float], settings: Grading) -> Scale:
    if fractions := [grade for grade, number in number_of.items() if not number.is_integer()]:
        raise NoScale(f"some grades are not whole numbers ({abbreviate_list(fractions)})", WAYS_TO_STATE_A_SCALE)
    present, names = sorted({int(number) for number in number_of.values()}), settings.names
    lowest, highest = present[0], present[-1]
    n_classes = highest - lowest + 1
    if len(names) != n_classes and (codes := stray_codes(present)):
        if names:
            raise _stray_codes_error(
                codes, settings, f"Otherwise give `classes` {n_classes:,} names, one for each value."
            )
        whole_scale = f"set `classes: {lowest}..{highest}`" if n_classes <= MAX_CLASSES else "use `bins`"
        raise _stray_codes_error(codes, settings, f"If every value is on the scale, {whole_scale}.")
    if n_classes > MAX_CLASSES:
        raise NoScale(
            f"grades from {lowest} to {highest} make {n_classes:,} classes; the limit is {MAX_CLASSES}",
            WAYS_TO_STATE_A_SCALE,
        )
    if names and len(names) != n_classes:
        raise NoScale(
            f"the grades run from {lowest} to {highest}, but `classes` has {len(names)} names",
            f"Give {n_classes}, one for each value.",
        )
    if not names and n_classes > 2 * len(present):
        raise NoScale(
            f"the grades are {abbreviate_list(present)}, so most classes between them would be empty",
            WAYS_TO_STATE_A_SCALE,
        )
    if names and all(parse_number(name) is not None for name in names):
        raise NoScale(
            f"the grades are {abbreviate_list(present)}, and none of them is in `classes` ({abbreviate_list(names)})"
        )
    return Scale.numbered(range(lowest, highest + 1), names, settings.drop_labels or ())


def _stray_codes_error(codes: list[int], settings: Grading, otherwise: str) -> NoScale:
    to_drop = ", ".join([*(settings.drop_labels or ()), *map(str, codes)])
    return NoScale(
        f"{'the grade' if len(codes) == 1 else 'each of the grades'} {abbreviate_list(codes)} stands apart from the "
        "others, as a code for ungradable would",
        f"To leave those images out, set `drop_labels: [{to_drop}]`. {otherwise}",
        codes,
    )
