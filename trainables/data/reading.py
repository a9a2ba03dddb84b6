"""Read a source of any format: put its grades on a scale, check its rows, and give each image an id."""

import posixpath
import re
import unicodedata
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from fnmatch import filter as filter_by_wildcards
from functools import cache, partial

from analysis.errors import (
    EXAMPLES_SHOWN,
    InputError,
    abbreviate_list,
    problem_at,
    problem_of,
    quoted,
    raise_if_problems,
)
from analysis.tables.lettered_grades import refuse_lettered_grades
from analysis.tables.patients import patient_problems
from analysis.tables.scale import LEFT_OUT, UNKNOWN, NoScale, Scale
from trainables.data.cases import joined_into_cases, without_partly_graded
from trainables.data.files.folders import FEATURES_EXTENSION
from trainables.data.files.path_resolver import PathResolver
from trainables.data.formats.dicom_patients import with_groups_from_tag
from trainables.data.formats.general import FileSource
from trainables.data.formats.image_files import VOLUME_EXTENSION, fold_case, without_extension
from trainables.data.opening import first_features
from trainables.data.rated_rows import collect_ratings, require_scale_of_training
from trainables.data.samples import PARTS, Samples
from trainables.data.source import MAX_IMAGES, Dropped, Listing, OtherClasses, Row, Source


def read_source(
    source: Source, resolver: PathResolver, choose_scale: Callable[[list[str]], Scale] | None = None
) -> Listing:
    """Read a source's labels without opening any image, or raise `InputError` if it cannot be used as a whole.

    `choose_scale` is given the distinct grades. By default the scale is fitted to them, as the source's keys say.
    """
    found = source.read_rows(resolver)
    if len(found.rows) > MAX_IMAGES:
        raise InputError(f"there are {len(found.rows):,} images; the limit is {MAX_IMAGES:,}")
    if any(len(row.variables) < len(source.variables) for row in found.rows[:1]):
        raise InputError(
            f"an architecture has `variables` ({', '.join(source.variables)}), which this dataset lacks. Each must be "
            "a column of a `format: table`, or one of the `attributes` of a `format: folder`."
        )
    excluded = _number_exclusions(source, found.rows)
    dropped = [Dropped(found.rows[position].where, "it is in `exclude`") for position in sorted(excluded)]
    rows = [row for position, row in enumerate(found.rows) if position not in excluded]
    problems: list[str] = [problem_at(row.where, row.problem) for row in rows if row.problem]
    if not (rows := [row for row in rows if not row.problem]):
        raise_if_problems(problems)

    grades = list(dict.fromkeys(grade for row in rows for grade in row.all_grades))
    try:
        if source.grading.classes or not choose_scale:
            refuse_lettered_grades(grades, source.grading)
        scale = choose_scale(grades) if choose_scale else Scale.fit(grades, source.grading)
    except NoScale as error:
        raise_if_problems(problems)  # The scale may be unclear only because those rows are left out.
        raise InputError(f"{found.origin}: {error}") from None
    ratings = None
    if found.raters:
        takes_worst = source.case_label == "max"
        ratings, rows = collect_ratings(rows, _sample_ids(rows), found.raters, scale, takes_worst, problems)
        if not (choose_scale or problems):
            require_scale_of_training(rows, scale, ratings.labels_are_median)
    row_of = _usable_rows(without_partly_graded(rows, scale, dropped, problems), scale, dropped, problems)
    ids = list(row_of) if found.keeps_order else sorted(row_of, key=lambda file: (row_of[file].case or "", file))
    rows = [row_of[sample_id] for sample_id in ids]
    samples = _samples_of(ids, rows, scale)
    problems += patient_problems(samples.groups or ())
    try:
        require_two_classes(samples, scale.classes)
    except InputError:
        raise_if_problems(problems)  # If rows were refused, they are the likely reason why classes are missing.
        raise

    attributes = {
        name: {sample_id: row_of[sample_id].attributes[position] for sample_id in ids}
        for position, name in enumerate(found.attributes)
    }
    find_images = cache(partial(found.find_images, rows))
    listing = Listing(
        samples,
        scale,
        find_images,
        found.default_size,
        dropped + found.dropped,
        problems,
        attributes,
        found.keys_for_parts,
        excluded_numbers=list(excluded.values()),
        variables={
            name: {sample_id: row_of[sample_id].variables[position] for sample_id in ids}
            for position, name in enumerate(source.variables)
        },
        ratings=ratings,
    )
    if isinstance(source, FileSource):
        listing = with_groups_from_tag(listing, source, rows)
    if found.error_if_ungrouped and not listing.samples.groups:
        raise InputError(found.error_if_ungrouped)
    if source.features:
        width, extractor = first_features(find_images(), listing.problems)
        listing = replace(listing, feature_width=width, extractor=extractor)
    if source.case_label and not rows[0].case:
        raise InputError("`case_label` needs `case_column` or `case_pattern`, to say which images make a case")
    if rows[0].case or source.features or source.preprocessing(listing).depth:
        return joined_into_cases(listing, rows, source)
    return listing


def read_on_scale(source: Source, resolver: PathResolver, scale: Scale) -> Listing:
    """Read a source's labels as ranks on this scale, or raise `OtherClasses` if it has a grade that is not on it."""

    def require_known(grades: list[str]) -> Scale:
        if others := [grade for grade in grades if scale.rank(grade) == UNKNOWN or scale.may_lack_class(grade)]:
            raise OtherClasses(others, scale.classes)
        return scale

    return read_source(source, resolver, require_known)


def require_two_classes(samples: Samples, classes: list[str]) -> None:
    if not (present := [name for name, count in zip(classes, samples.counts, strict=True) if count]):
        raise InputError("no image has a grade")
    if len(present) == 1:
        raise InputError(f"there is one class only ({present[0]}), and at least two are needed")


def _usable_rows(rows: list[Row], scale: Scale, dropped: list[Dropped], problems: list[str]) -> dict[str, Row]:
    """Return the rows that can be used by their ids, and add each of the others to `dropped` or to `problems`."""
    usable: dict[str, Row] = {}
    ranks = scale.ranks(row.grade for row in rows).tolist()
    for sample_id, row, rank in zip(_sample_ids(rows), rows, ranks, strict=True):
        if rank == LEFT_OUT:
            dropped.append(Dropped(row.where, row.why_ungraded or scale.why_left_out(row.grade)))
        elif problem := _describe_problem(row, rank, scale):
            problems.append(problem_at(row.where, problem))
        elif sample_id not in usable:
            usable[sample_id] = row
        elif conflict := _describe_conflict(usable[sample_id], row, scale):
            problems.append(problem_at(row.where, conflict))
        else:
            dropped.append(Dropped(row.where, "the image is already listed"))
    return usable


def _samples_of(ids: list[str], rows: list[Row], scale: Scale) -> Samples:
    return Samples(
        ids,
        scale.ranks(row.grade for row in rows),
        len(scale.classes),
        groups=[row.group for row in rows if row.group] or None,
        parts=[row.part for row in rows if row.part] or None,
        folds=[row.fold for row in rows if row.fold is not None] or None,
    )


def _sample_ids(rows: list[Row]) -> list[str]:
    """Return each row's id: the image's path without its extension, unless only the extension tells images apart."""
    names = [unicodedata.normalize("NFC", row.id or row.image) for row in rows]
    stems = [without_extension(name) for name in names]
    extensions = defaultdict(set)
    for name, stem in zip(names, stems, strict=True):
        if name != stem:
            extensions[stem].add(name[len(stem) :].lower())
    return [name if len(extensions.get(stem, ())) > 1 else stem for name, stem in zip(names, stems, strict=True)]


def _describe_problem(row: Row, rank: int, scale: Scale) -> str | None:
    """Say what is wrong with a row, or return None if nothing is."""
    if not row.image:
        return "there is a grade but no image"
    if rank == UNKNOWN:
        return problem_of("unknown grade", scale.why_unknown(row.grade))
    if row.group == "":
        return problem_of(
            "no group",
            f"{quoted(row.image)} has no group. Every image needs one, in `group_column` or matching `group_pattern`.",
        )
    if row.case == "":
        return problem_of(
            "no case",
            f"{quoted(row.image)} has no case. Every image needs one, in `case_column` or matching `case_pattern`.",
        )
    if row.part is not None and row.part not in PARTS:
        return problem_of(
            "unknown part",
            f"the part {quoted(row.part)} is not known. Write train, validation or test, or use `part_names`.",
        )
    if row.fold == "" and row.part != "test":
        return problem_of(
            "no fold",
            f"{quoted(row.image)} has no fold. With `fold_column`, "
            "every image outside an official test part needs one.",
        )
    return None


def _describe_conflict(first: Row, second: Row, scale: Scale) -> str | None:
    """Say how two rows for the same image disagree, or return None if they agree."""
    for field, differs in (
        ("grade", scale.rank(first.grade) != scale.rank(second.grade)),
        ("group", first.group != second.group),
        ("case", first.case != second.case),
        ("part", first.part != second.part),
        ("fold", first.fold != second.fold),
        ("attributes", first.attributes != second.attributes),
        ("variables", first.variables != second.variables),
    ):
        if differs:
            may_be_raters = field == "grade" and not (first.ratings or second.ratings)
            return problem_of(
                "conflict",
                f"{quoted(second.image)} has the {field} {quoted(getattr(second, field))} here, "
                f"but {quoted(getattr(first, field))} in {first.where}. Keep one of them"
                + (
                    ", or name the column of raters in `rater_column` if each row is a rating."
                    if may_be_raters
                    else "."
                ),
            )
    return None


def _number_exclusions(source: Source, rows: list[Row]) -> dict[int, int]:
    """Map the position of each excluded row to its number, which does not depend on the order of a table's rows."""
    if not (source.exclude or source.exclude_numbers):
        return {}
    named, numbers = _excluded_rows(source.exclude, rows), set(source.exclude_numbers)
    if max(numbers, default=-1) >= len(rows):
        raise InputError(f"`exclude_numbers` has {max(numbers)}, but there are only {len(rows):,} images, from 0")
    names = [unicodedata.normalize("NFC", row.id or row.image) for row in rows]
    in_order = sorted(range(len(rows)), key=names.__getitem__)
    return {position: number for number, position in enumerate(in_order) if position in named or number in numbers}


def _excluded_rows(exclude: list[str], rows: list[Row]) -> set[int]:
    """Return the positions of the images, and cases, that `exclude` lists. An entry that fits none is an error."""
    if not exclude:
        return set()
    names = [row.id or row.image for row in rows]
    rows_by_path, rows_by_case, paths_by_short_name = defaultdict(list), defaultdict(list), defaultdict(list)
    for row, name in enumerate(names):
        rows_by_path[_comparable_path(name)].append(row)
        rows_by_case[rows[row].case].append(row)
    for path in rows_by_path:
        for short_name in {_stem(path), posixpath.basename(path), _stem(posixpath.basename(path))}:
            paths_by_short_name[short_name].append(path)
    excluded: set[int] = set()
    problems, in_order = [], sorted(rows_by_path)
    for entry in exclude:
        name = _comparable_path(entry)
        paths = [name] if name in rows_by_path else paths_by_short_name[name] or paths_by_short_name[_stem(name)]
        if of_case := rows_by_case.get(entry):
            if (of_images := {row for path in paths for row in rows_by_path[path]}) and of_images != set(of_case):
                message = (
                    f"`exclude`: {entry!r} could be the case or the image {quoted(names[min(of_images)])}. Write "
                    "the image with its extension, or each of the case's images."
                )
                problems.append(problem_of("ambiguous", message))
            excluded.update(of_case)
            continue
        if len(paths) > 1:
            examples = abbreviate_list((names[rows_by_path[path][0]] for path in paths), EXAMPLES_SHOWN)
            problems.append(problem_of("ambiguous", f"`exclude`: {entry!r} could be {examples}. Write the whole id."))
        elif not (paths := paths or _fitting(name, in_order)):
            message = f"`exclude`: no image is named {entry!r}. Their names look like {quoted(names[0])}."
            problems.append(problem_of("no image", message))
        # A table may list one image twice, with and without its extension.
        longer = [path for path in paths_by_short_name[name] if _stem(path) == name != path]
        paths = [*paths, *map(_stem, paths), *(longer if len(longer) == 1 else [])]
        excluded.update(row for path in paths for row in rows_by_path.get(path, []))
    raise_if_problems(problems)
    return excluded


def _fitting(pattern: str, in_order: list[str]) -> list[str]:
    """Only the paths that start as the pattern does are tried, so that a long list of patterns stays quick."""
    start = re.split(r"[*?[]", pattern)[0]
    first, end = (bisect_left(in_order, each) for each in (start, start + "\U0010ffff"))
    return filter_by_wildcards(in_order[first:end], pattern)


def _comparable_path(name: str) -> str:
    return fold_case(name.replace("\\", "/"))


def _stem(name: str) -> str:
    return FEATURES_EXTENSION.sub("", VOLUME_EXTENSION.sub("", without_extension(name)))
