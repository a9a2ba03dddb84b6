"""Divide images into subgroups by an attribute, such as a sex, a site or an age band."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
import pandas as pd

from analysis.errors import InputError, describe_unknown, quoted
from analysis.tables.cells import is_blank, normalize_name, parse_number, strip_zero_decimals

MISSING, EACH = "(missing)", "each"
MAX_NUMBERS_WITHOUT_BANDS = 12
MAX_SUBGROUPS = 100


@dataclass(frozen=True)
class Attribute:
    """An attribute as the user asked for it: `age`, `age:40:60` with the limits of its bands, or `site:each`."""

    name: str
    cuts: tuple[float, ...] | None = None  # None to choose them if there are many numbers, and () for no bands

    @classmethod
    def parse(cls, text: str) -> Self:
        name, *limits = (piece.strip() for piece in text.split(":"))
        if limits == [EACH]:
            return cls(name, ())
        cuts = tuple(number for number in map(parse_number, limits) if number is not None)
        if not limits or len(cuts) < len(limits):  # The colons are part of the name.
            return cls(text.strip())
        if any(low >= high for low, high in pairwise(cuts)):
            raise InputError(f"the limits of the bands in {text!r} must rise, as in age:40:60")
        return cls(name, cuts)

    def subgroups(self, values: Sequence[str]) -> dict[str, str]:
        """Map each distinct value to its subgroup, in the order in which the subgroups are shown."""
        counts = pd.Series(values, dtype=object).value_counts(sort=False)
        # "None" and "-" are real values for an attribute such as a treatment or a test's result.
        missing = {
            value: MISSING for value in counts.index if is_blank(value) and value.casefold() not in ("none", "-")
        }
        numbers = {value: parse_number(value) for value in counts.index if value not in missing}
        words = [value for value, number in numbers.items() if number is None]
        if self.cuts and words:
            raise InputError(f"{self.name} cannot be divided into bands, because it holds {quoted(words[0])}")
        if words or self.cuts == () or not (self.cuts or len(set(numbers.values())) > MAX_NUMBERS_WITHOUT_BANDS):
            spelling: dict[object, str] = {}  # Values that differ only in their case, or as 1 and 1.0, are the same.
            names = {
                value: spelling.setdefault(strip_zero_decimals(normalize_name(value)), strip_zero_decimals(value))
                for value in sorted(numbers, key=lambda value: (numbers[value] or 0, value.casefold(), value))
            }
            if len(spelling) > MAX_SUBGROUPS:
                advice = f", and not all are numbers ({quoted(words[0])})" if words else ""
                raise InputError(
                    f"{self.name} has {len(spelling):,} different values{advice}; the limit is {MAX_SUBGROUPS} "
                    f"subgroups"
                )
            return names | missing
        ordered = pd.Series(numbers, dtype=float).sort_values()
        cuts = self.cuts or _quartiles(np.repeat(ordered.to_numpy(), counts[ordered.index]))
        limits = [f"{cut:.12g}" for cut in cuts]
        bands = [f"under {limits[0]}", *(f"{a} to under {b}" for a, b in pairwise(limits)), f"{limits[-1]} or more"]
        return {value: bands[np.searchsorted(cuts, number, "right")] for value, number in ordered.items()} | missing


def _quartiles(numbers: np.ndarray) -> tuple[float, ...]:
    """Return the quartiles, rounded to at most a tenth of the numbers' spread so that the bands read well."""
    decimals = int(-np.floor(np.log10((np.ptp(np.quantile(numbers, [0.05, 0.95])) or np.ptp(numbers)) / 10)))
    return tuple(np.unique(np.quantile(numbers, [0.25, 0.5, 0.75]).round(decimals)).tolist())


def require_attributes(attributes: Sequence[Attribute], known: Iterable[str]) -> None:
    spellings = {normalize_name(name): name for name in sorted(known)}
    for attribute in attributes:
        if normalize_name(attribute.name) not in spellings:
            raise InputError(
                f"--subgroups: {describe_unknown('attribute', attribute.name, spellings.values())} In a sweep file, "
                "list the table's column under the dataset's `attributes`, and run the sweep again. Nothing is "
                "retrained."
            )
