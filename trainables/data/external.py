"""Read an external test set onto the classes of its parent dataset, and with its parent's preprocessing.

A format normally works out the classes from the grades that it finds. That would shift the ranks of an external set
that lacks the lowest class, so here every grade is looked up among the parent's instead.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from analysis.errors import InputError, abbreviate_list
from analysis.tables.cells import comparable, is_blank, parse_number
from analysis.tables.patients import plain_spelling
from trainables.data.files.path_resolver import PathResolver
from trainables.data.formats.grades import Grading, Scale
from trainables.data.source import PREPROCESSING_KEYS, Listing, Source

ToNumber = Callable[[str], float | None]


@dataclass(frozen=True)
class Parent:
    """A dataset whose labels have been read, and which can now read its external sets."""

    source: Source
    listing: Listing
    # If the dataset's grades are consecutive numbers to which `classes` gives names, this is the lowest of them.
    lowest_number: float | None

    @classmethod
    def read(cls, source: Source, resolver: PathResolver) -> "Parent":
        if not (source.external and isinstance(source, Grading)):
            return cls(source, source.read(resolver), None)
        scales = []

        def keep_scale(grades: list[str], to_number: ToNumber) -> Scale:
            scales.append(source.scale(grades, to_number))
            return scales[-1]

        listing = _read_with_scale(source, resolver, keep_scale)
        return cls(source, listing, None if source.bins or source.merges_grades else _lowest_number(scales[-1]))

    def read_external(self, external: Source, resolver: PathResolver) -> tuple[Source, Listing]:
        """Return the external set's settings with this dataset's preprocessing, and its labels as this one's ranks."""
        preprocessing = self.source.preprocessing(self.listing)
        settings = self.source.model_dump(include=set(PREPROCESSING_KEYS))
        settings["size"] = (preprocessing.height, preprocessing.width)
        settings["bits"] = external.bits or self.source.bits  # This describes the files, which may be of another depth.
        if isinstance(external, Grading):
            listing = _read_with_scale(external, resolver, lambda *grades: self._scale_of(external, *grades))
        else:
            listing = external.read(resolver)
        ranks = self._ranks_of(listing.classes)
        samples = replace(listing.samples, labels=ranks[listing.samples.labels], n_classes=len(self.listing.classes))
        if not samples.groups and listing.secret_names and external.same_patients is not False:
            # One PatientID in all files is no placeholder if the dataset has a patient of that name.
            ((name, secret),) = listing.secret_names.items()
            if plain_spelling(secret) in self.listing.spellings().values():
                samples = replace(samples, groups=[name] * len(samples))
        if samples.groups and listing.secret_names:
            # Each source makes up its own names for the patients in its tags. Those in both must have the same name.
            name_here = {plain_spelling(secret): name for name, secret in self.listing.secret_names.items()}
            renamed = {own: name_here.get(plain_spelling(secret), own) for own, secret in listing.secret_names.items()}
            groups = [renamed.get(name, name) for name in samples.groups]
            samples = replace(samples, groups=groups)
            listing = replace(listing, secret_names=self.listing.secret_names | listing.secret_names)
        return external.model_copy(update=settings), replace(listing, samples=samples, classes=self.listing.classes)

    def _scale_of(self, external: Grading, grades: list[str], to_number: ToNumber) -> Scale:
        """Decide what the external set's grades mean: what its own keys say, or else the same as in this dataset."""
        own = self.source if isinstance(self.source, Grading) else Grading()
        has_own_scale = external.class_names or (external.bins and external.bins != own.bins)
        has_own_drops = has_own_scale or "drop_labels" in external.model_fields_set
        drop_labels = external.drop_labels if has_own_drops else own.drop_labels
        to_drop = set(map(comparable, drop_labels))
        numbers = {key for key in set(map(comparable, set(grades))) - to_drop if isinstance(key, float)}
        rank_of, rank_of_number = self._rank_of_name, self._rank_of_number
        if has_own_scale:
            # Repeating the dataset's `classes` must work even if the set lacks the lowest or the highest of them.
            repeats_classes = not (external.bins or external.merges_grades) and list(
                map(comparable, external.class_names)
            ) == list(rank_of)
            if repeats_classes and numbers and numbers <= rank_of_number.keys():
                return self._look_up(grades, rank_of_number, to_drop)
            return external.scale(grades, to_number)
        if own.bins and numbers and not external.bins and numbers <= rank_of.keys():
            raise InputError(
                "its grades could be the names of its dataset's classes, or measurements for that dataset's `bins`. "
                "Give it `classes` or `bins` of its own to say which."
            )
        if own.bins and (external.bins or numbers - rank_of.keys()):
            # An empty `drop_labels` says that there are no codes, which only the set can say of itself.
            drops: dict[str, Any] = {"drop_labels": drop_labels} if drop_labels or has_own_drops else {}
            return Grading(classes=[*self.listing.classes], bins=own.bins, **drops).scale(grades, to_number)
        return self._look_up(
            grades, rank_of_number if numbers and rank_of_number else rank_of | own.rank_of_word, to_drop
        )

    @property
    def _rank_of_name(self) -> dict[float | str, int]:
        return {comparable(name): rank for rank, name in enumerate(self.listing.classes)}

    @property
    def _rank_of_number(self) -> dict[float | str, int]:
        if self.lowest_number is None:
            return {}
        return {self.lowest_number + rank: rank for rank in range(len(self.listing.classes))}

    def _look_up(self, grades: list[str], rank_of: dict[float | str, int], to_drop: set[float | str]) -> Scale:
        scale, others = Scale(self.listing.classes), []
        for grade in dict.fromkeys(grades):
            if comparable(grade) in to_drop:
                scale.dropped[grade] = f"its grade, {grade!r}, is in `drop_labels`"
            elif comparable(grade) in rank_of:
                scale.labels[grade] = rank_of[comparable(grade)]
            elif is_blank(grade):
                scale.dropped[grade] = f"no grade ({grade!r})" if grade else "no grade"
            else:
                others.append(grade)
        if others:
            raise self._other_classes_error(
                others,
                "Correct them, or list them in its `drop_labels`. If they are numbers that stand for those classes, "
                "give it `classes` with the name of each number from its lowest to its highest.",
            )
        if not scale.labels:
            raise InputError("no image has a grade")
        return scale

    def _ranks_of(self, classes: list[str]) -> np.ndarray:
        """Return the rank that each of these classes has in this dataset."""
        rank_of = self._rank_of_name
        if others := [name for name in classes if comparable(name) not in rank_of]:
            raise self._other_classes_error(others, "If they are the same classes, give them the same names.")
        ranks = [rank_of[comparable(name)] for name in classes]
        if any(low >= high for low, high in pairwise(ranks)):
            raise InputError(
                f"its classes ({abbreviate_list(classes)}) are not in the same order as those of its dataset "
                f"({abbreviate_list(self.listing.classes)})"
            )
        return np.array(ranks, dtype=np.int64)

    def _other_classes_error(self, others: list[str], advice: str) -> InputError:
        known = abbreviate_list(self.listing.classes)
        if self.lowest_number is not None:
            known += f", numbered from {self.lowest_number:g}"
        return InputError(
            f"it has classes that its dataset lacks: {abbreviate_list(map(repr, sorted(others)))}. "
            f"The dataset's classes are {known}. {advice}"
        )


def _read_with_scale(
    source: Source, resolver: PathResolver, make_scale: Callable[[list[str], ToNumber], Scale]
) -> Listing:
    """Read a source whose format has the keys of `Grading`, with `make_scale` in place of `Grading.scale`."""

    def scale(_: Any, grades: Iterable[str], to_number: ToNumber = parse_number) -> Scale:
        return make_scale(list(grades), to_number)

    with_scale: Any = type(type(source).__name__, (type(source),), {"scale": scale, "__module__": __name__})
    return with_scale.model_construct(source.model_fields_set, **dict(source)).read(resolver)


def _lowest_number(scale: Scale) -> float | None:
    """Return the grade of rank 0 if the grades are numbers that are not the names of their classes, or else None."""
    names = set(map(comparable, scale.classes))
    for grade, rank in scale.labels.items():
        if isinstance(number := comparable(grade), float) and number not in names:
            return number - rank
    return None
