"""Read an external test set onto the classes of its parent dataset, and with its parent's preprocessing.

A scale that was fitted to the set's own grades would shift its ranks if it lacked the lowest class. Its grades are
therefore looked up on the parent's scale, unless its own keys say what they mean.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from analysis.errors import InputError, abbreviate_list
from analysis.tables.cells import comparable
from analysis.tables.lettered_grades import refuse_lettered_grades
from analysis.tables.patients import plain_spelling
from analysis.tables.scale import UNKNOWN, Grading, NoScale, Scale
from trainables.data.files.path_resolver import PathResolver
from trainables.data.preprocessing import Preprocessing
from trainables.data.reading import read_source
from trainables.data.source import PREPROCESSING_KEYS, Listing, Source


def read_external(
    parent: Source, parents_listing: Listing, external: Source, resolver: PathResolver
) -> tuple[Source, Listing]:
    """Return the external set's settings with its parent's preprocessing, and its labels as its parent's ranks."""
    scale = parents_listing.scale
    settings = parent.model_dump(include=set(PREPROCESSING_KEYS))
    settings["size"] = None if parent.features else parent.size or parents_listing.default_size
    settings["bits"] = external.bits or parent.bits  # This describes the files, which may be of another depth.
    # These two keys say which kind of file to look for.
    of_same_kind = external.model_copy(update={key: settings[key] for key in ("size", "features")})
    listing = read_source(of_same_kind, resolver, partial(_choose_scale, scale, parent.grading, of_same_kind.grading))
    _require_same_kind(listing, parents_listing, parent.preprocessing(parents_listing))
    _require_same_classes(listing.classes, scale)
    listing = _with_parents_pseudonyms(listing.with_classes(scale.classes), parents_listing, external.same_patients)
    return external.model_copy(update=settings), listing


def _require_same_kind(listing: Listing, parent: Listing, preprocessing: Preprocessing) -> None:
    """Raise InputError unless the set's samples are what a model of its parent dataset grades."""
    if listing.feature_width and listing.feature_width != parent.feature_width:
        raise InputError(
            f"its files have {listing.feature_width:,} features for each tile, but those of its dataset have "
            f"{parent.feature_width}. Both must come from the same network."
        )
    if len(listing.default_size) == 3 and not preprocessing.depth:
        raise InputError("it holds volumes, but its dataset does not")
    if listing.names_cases and not parent.samples.files:
        raise InputError("it joins images into cases, but its dataset grades single images. Remove its key for cases.")
    joins_files = parent.samples.n_files > len(parent.samples)
    if (joins_files and not listing.names_cases) or (parent.samples.files and not listing.samples.files):
        raise InputError(
            "its dataset grades cases, so it needs `case_column` or `case_pattern` too. If each of its files is a "
            "whole case, let that key name the files themselves."
        )


def _choose_scale(scale: Scale, parents: Grading, own: Grading, grades: list[str]) -> Scale:
    """Decide what the set's grades mean, from its `own` keys, and from its parent's keys and `scale`."""
    has_own_scale = own.classes or (own.bins and own.bins != parents.bins)
    # An empty `drop_labels` says that there are no codes, which only the set can say of itself.
    drop_labels = own.drop_labels if has_own_scale or own.drop_labels is not None else parents.drop_labels or None
    by_name = Scale.named(scale.classes, drop_labels or ())
    by_number = replace(scale, drop_labels=by_name.drop_labels) if scale.lowest_number is not None else None
    numbers = {key for key in map(comparable, grades) if isinstance(key, float)}
    numbers -= set(map(comparable, by_name.drop_labels))
    if has_own_scale:
        # Repeating the parent's `classes` must work even if the set lacks the lowest or the highest of them.
        repeats_classes = not own.bins and own.rank_of == by_name.rank_of
        if repeats_classes and by_number and numbers and numbers <= by_number.rank_of.keys():
            return _require_known(by_number, grades, scale)
        return Scale.fit(grades, own)
    if parents.bins and (own.bins or numbers - by_name.rank_of.keys()):
        return Scale.fit(grades, Grading([[name] for name in scale.classes], parents.bins, drop_labels))
    if parents.bins and numbers:
        raise NoScale(
            "its grades could be the names of its dataset's classes, or measurements for that dataset's `bins`",
            "Give it `classes` or `bins` of its own to say which.",
        )
    by_word = replace(by_name, rank_of=by_name.rank_of | parents.rank_of)
    return _require_known(by_number if by_number and numbers else by_word, grades, scale)


def _require_known(chosen: Scale, grades: list[str], parents: Scale) -> Scale:
    if others := [grade for grade in grades if chosen.rank(grade) == UNKNOWN]:
        refuse_lettered_grades(grades, Grading([[name] for name in parents.classes], (), chosen.drop_labels))
        raise NoScale(
            _describe_other_classes(others, parents),
            "Correct them, or list them in its `drop_labels`. If they are numbers that stand for those classes, "
            "give it `classes` with the name of each number from its lowest to its highest.",
        )
    return chosen


def _require_same_classes(classes: list[str], parents: Scale) -> None:
    """Raise InputError unless the parent has each of these classes, even those without images, in the same order."""
    ranks = Scale.named(parents.classes).ranks(classes)
    if others := [name for name, rank in zip(classes, ranks, strict=True) if rank < 0]:
        advice = "If they are the same classes, give them the same names."
        raise InputError(f"{_describe_other_classes(others, parents)}. {advice}")
    if (np.diff(ranks) <= 0).any():
        raise InputError(
            f"its classes ({abbreviate_list(classes)}) are not in the same order as those of its dataset "
            f"({abbreviate_list(parents.classes)})"
        )


def _describe_other_classes(others: list[str], parents: Scale) -> str:
    renames_numbers = parents.lowest_number is not None and parents.classes[0] != str(parents.lowest_number)
    return (
        f"it has classes that its dataset lacks: {abbreviate_list(map(repr, sorted(others)))}. "
        f"The dataset's classes are {abbreviate_list(parents.classes)}"
        + (f", numbered from {parents.lowest_number}" if renames_numbers else "")
    )


def _with_parents_pseudonyms(listing: Listing, parent: Listing, same_patients: bool | None) -> Listing:
    """Each source makes up its own names for the patients in its DICOM tags. Give those in both the same name."""
    if not listing.secret_names:
        return listing
    groups = listing.samples.groups
    if not groups:
        # One PatientID in all files is no placeholder if the parent has a patient of that name.
        ((name, secret),) = listing.secret_names.items()
        if same_patients is False or plain_spelling(secret) not in parent.spellings().values():
            return listing
        groups = [name] * len(listing.samples)
    parents_name = {plain_spelling(secret): name for name, secret in parent.secret_names.items()}
    renamed = {name: parents_name.get(plain_spelling(secret), name) for name, secret in listing.secret_names.items()}
    samples = replace(listing.samples, groups=[renamed.get(name, name) for name in groups])
    return replace(listing, samples=samples, secret_names=parent.secret_names | listing.secret_names)
