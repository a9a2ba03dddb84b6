"""Preprocess a source's images once, and save them as a packed dataset that all trials read.

Each packed dataset is a folder in the cache, named by its fingerprint. The folder appears complete or not at all.
Computing a fingerprint means reading every image, so the cache also has an index, which finds the fingerprint of an
unchanged source from its stamp, labels and preprocessing settings. Whatever is damaged in the cache is packed again.
A source that has changed is read again, but only its new files are decoded.
"""

import json
import os
import shutil
from bisect import bisect_left
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from analysis.errors import InputError, pluralize, problem_at, problem_of, quoted, raise_if_problems
from trainables.data.copies import without_copies
from trainables.data.dataset import (
    FORMAT_VERSION,
    IMAGES_FILE,
    DamagedDataset,
    Dataset,
    write_description,
)
from trainables.data.decoded_files import NOTE, DecodedFiles, note_on
from trainables.data.files.atomic import atomic_write, draft_path
from trainables.data.files.path_resolver import cache_lock
from trainables.data.files.progress_bar import progress_bar
from trainables.data.opening import OpenedFile, Unreadable, open_cases, open_files
from trainables.data.preprocessing import Effects, Preprocessing
from trainables.data.samples import Hashes, Samples
from trainables.data.source import Dropped, FoundImages, Listing, Source, by_file, why_too_large
from trainables.data.volumes import CT_WINDOW
from trainables.settings import content_hash

# A source that is already known to have errors is refused. Its images are still opened, so that the message can list
# the damaged ones too, but only if they are small enough for that to be quick.
MAX_BYTES_OPENED_TO_LIST_PROBLEMS = 2**30
BYTES_MOVED_AT_ONCE = 2**24
SKIP_ADVICE = "Repair or replace the images, or set `skip_unreadable: true` to drop them."


class Packed(NamedTuple):
    dataset: Dataset
    unreadable: list[Dropped]  # the images that `skip_unreadable` left out
    copies: list[Dropped]  # those that `duplicates: drop` removed, and the other images of an unreadable one's case


class _WrittenCase(NamedTuple):
    hashes: Hashes
    size: int
    share_cut: float
    effects: tuple  # These are not sets, which would take a gigabyte for the largest dataset.
    extractor: str  # empty if none of its files names one


def pack(source: Source, listing: Listing, cache: Path, inherits_bits: bool = False) -> Packed:
    """Return the packed dataset of a source, packing it into `cache` first unless an up-to-date one is there.

    `inherits_bits` says that the source's `bits` was given for other images, so that these must bear it out.
    """
    try:
        images = listing.find_images()
    except InputError as error:
        if listing.problems:
            raise_if_problems([*listing.problems, str(error)])
        raise
    if listing.problems or images.problems or (images.missing and not source.skip_unreadable):
        _raise_all_problems(source, listing, images)

    settings = source.resize, source.duplicates, source.preprocessing(listing).to_json()
    checks = ["inherited bits"] if inherits_bits and source.bits else []
    index_key = content_hash([FORMAT_VERSION, images.stamp, listing.samples.to_json(), settings, *checks])
    index_file = cache / "index" / f"{index_key}.json"
    if (packed := _open_indexed(index_file, cache)) is None:  # Looking needs no lock, so the cache may be read-only.
        if checks:
            _check_inherited_bits(images, source.preprocessing(listing))
        with cache_lock(index_file.with_suffix(".lock")):
            packed = _open_indexed(index_file, cache) or _pack_anew(source, listing, images, index_file, cache)
    # The dataset may have been packed earlier with `skip_unreadable`, and the setting removed since.
    _check_unreadable(source, packed.unreadable, len(packed.dataset.samples), listing.samples.unit)
    return packed


def _pack_anew(source: Source, listing: Listing, images: FoundImages, index_file: Path, cache: Path) -> Packed:
    preprocessing = source.preprocessing(listing)
    # The images go into a draft folder, since the fingerprint that names it is known only after reading them.
    with draft_path(index_file.with_suffix(""), holding_lock=True) as draft_folder:
        draft_folder.mkdir()
        file, known = draft_folder / IMAGES_FILE, DecodedFiles(cache, preprocessing)
        samples, unreadable, copies, effects, extractor = _write_images(
            file, listing.samples, images, preprocessing, known
        )
        _check_unreadable(source, unreadable, len(samples), listing.samples.unit)
        if source.duplicates == "drop":
            rows, remaining, repeated = without_copies(samples)
            if not rows:
                raise InputError(
                    f"every {samples.unit} has a copy with another grade, so `duplicates: drop` would leave none"
                )
            _keep_rows(file, samples.offsets * preprocessing.image_bytes, rows)
            if not preprocessing.features:
                first_files = samples.offsets // (preprocessing.depth or 1)
                _keep_rows(draft_folder / known.notes_file, first_files * NOTE.itemsize, rows)
            samples, copies = remaining, copies + by_file(repeated, samples)
        hashed = replace(_as_hashed(source, preprocessing, effects), extractor=extractor)
        dataset = _finish(draft_folder, samples, hashed, "dicom" in effects, cache)
    with atomic_write(index_file, holding_lock=True) as draft:
        draft.write_text(json.dumps({"fingerprint": dataset.fingerprint, "unreadable": unreadable, "copies": copies}))
    return Packed(dataset, unreadable, copies)


def without_rows(dataset: Dataset, rows: Collection[int], cache: Path) -> Dataset:
    """Return a packed dataset of the other rows, which has a fingerprint of its own."""
    remaining = sorted(set(range(len(dataset.samples))) - set(rows))
    samples = dataset.samples.take(remaining)
    fingerprint = _fingerprint_of(samples, dataset.preprocessing)
    if found := _open_if_whole(cache / fingerprint):
        return found
    lock = cache / "index" / f"{fingerprint}.lock"
    with cache_lock(lock), draft_path(lock.with_suffix(""), holding_lock=True) as draft_folder:
        draft_folder.mkdir()
        shutil.copyfile(dataset.folder / IMAGES_FILE, draft_folder / IMAGES_FILE)
        _keep_rows(draft_folder / IMAGES_FILE, dataset.samples.offsets * dataset.preprocessing.image_bytes, remaining)
        return _finish(draft_folder, samples, dataset.preprocessing, bool(dataset.has_dicom), cache)


def _open_indexed(index_file: Path, cache: Path) -> Packed | None:
    """Return what an entry of the index names, or None if the entry or the dataset is missing or damaged."""
    try:
        entry = json.loads(index_file.read_bytes())
        unreadable, copies = (
            [Dropped(where, problem_of(kind, reason)) for where, reason in entry[kind]]
            for kind in ("unreadable", "copies")
        )
        dataset = _open_if_whole(cache / entry["fingerprint"])
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return None if dataset is None else Packed(dataset, unreadable, copies)


def _open_if_whole(folder: Path) -> Dataset | None:
    """Return None for a dataset that is missing, cut short or altered, or that was packed without its pictures."""
    try:
        dataset = Dataset.open(folder)
    except DamagedDataset:
        return None
    is_whole = dataset.samples.pictures and _fingerprint_of(dataset.samples, dataset.preprocessing) == folder.name
    return dataset if is_whole else None


def _as_hashed(source: Source, preprocessing: Preprocessing, effects: Effects) -> Preprocessing:
    """Give the settings that changed no image the values of earlier releases, so that the fingerprint stays theirs.

    The default window that a dataset's volumes chose becomes a setting, so that a model does not choose again.
    """
    if preprocessing.depth or preprocessing.features:
        window = CT_WINDOW if "ct_window" in effects else preprocessing.window
        return replace(preprocessing, window=window, own_range="own_range" in effects)
    return replace(
        preprocessing,
        resize=source.resize or ("pad" if "resize" in effects else "crop"),
        bits=source.bits or 16,
        deep_colour="deep_colour" in effects,
        exact_levels="exact_levels" in effects,
    )


def _fingerprint_of(samples: Samples, hashed: Preprocessing) -> str:
    return content_hash([samples.identity(), hashed.to_json()])


def _raise_all_problems(source: Source, listing: Listing, images: FoundImages) -> None:
    """Raise one error that lists the problems of the rows together with those of the images."""
    unreadable, advice = [], ""
    if not source.skip_unreadable:
        unreadable, advice = images.missing, "The other images have not been opened yet. "
        if images.total_bytes <= MAX_BYTES_OPENED_TO_LIST_PROBLEMS:
            failed = (
                file for file in open_files(images, source.preprocessing(listing)) if isinstance(file, Unreadable)
            )
            unreadable, advice = [Dropped(where, reason) for where, reason, highest in failed if highest is None], ""
    problems = listing.problems + images.problems + [problem_at(where, reason) for where, reason in unreadable]
    if len(images.missing) == listing.samples.n_files:  # Skipping them would leave nothing.
        advice = "No image was found. Check that `images` names their folder, and `image_column` their names."
    elif unreadable:
        advice += SKIP_ADVICE
    raise_if_problems(problems, advice=advice)


def _check_unreadable(source: Source, unreadable: list[Dropped], n_readable: int, unit: str) -> None:
    """Raise an error that lists any unreadable images, unless the user chose to skip them and others remain."""
    if not (source.skip_unreadable and n_readable):
        advice = SKIP_ADVICE if n_readable else f"No {unit} could be read."
        raise_if_problems([problem_at(where, reason) for where, reason in unreadable], advice=advice)


def _write_images(
    path: Path, samples: Samples, images: FoundImages, preprocessing: Preprocessing, known: DecodedFiles
) -> tuple[Samples, list[Dropped], list[Dropped], Effects, str | None]:
    """Write the images of each case whose files can all be read to `path`, and the notes on those files beside it.

    Return the samples of those cases, the unreadable files, the other files of their cases, the effects on any image
    that is written, and the extractor that any of its files names.
    """
    needed = max(samples.offsets[-1] * preprocessing.image_bytes, images.total_bytes if preprocessing.features else 0)
    if needed > (free := shutil.disk_usage(path.parent).free):
        raise InputError(f"packing needs {needed / 1e9:,.1f} GB under {path.parent}, and {free / 1e9:,.1f} GB are free")
    kept: dict[int, _WrittenCase] = {}
    failed: list[Unreadable] = []
    lost: list[Dropped] = []
    effects: Effects = set()
    title = f"Packing {pluralize(len(samples), samples.unit)}"
    with (
        path.open("wb") as file,
        path.with_name(known.notes_file).open("wb") as notes,
        progress_bar(title, len(samples)) as advance,
    ):
        for row, files in enumerate(open_cases(samples, images, preprocessing, find=known.find)):
            case, failures = _write_case(file, notes, samples.ids[row], files, preprocessing)
            failed += failures.values()
            if case:
                kept[row] = case
                effects.update(case.effects)
            elif samples.files:
                others = (name for position, name in enumerate(samples.files[row]) if position not in failures)
                lost += [Dropped(name, "another image of its case cannot be read") for name in others]
            advance(1)
        file.flush()
        os.fsync(file.fileno())  # Without this, a power cut could leave a file that looks complete but holds zeros.
    _check_depth([each for each in failed if each.highest is not None], others_use_16_bits="bits" in effects)
    written = replace(
        samples.take(list(kept)).with_hashes([case.hashes for case in kept.values()]),
        sizes=[case.size for case in kept.values()] if samples.files else None,
        shares_cut=[round(case.share_cut, 3) for case in kept.values()] if preprocessing.spacing else None,
    )
    unreadable = [Dropped(where, reason) for where, reason, _ in failed]
    return written, unreadable, lost, effects, max((case.extractor for case in kept.values()), default="") or None


def _write_case(
    file: BinaryIO, notes: BinaryIO, name: str, files: Iterable[OpenedFile | Unreadable], preprocessing: Preprocessing
) -> tuple[_WrittenCase | None, dict[int, Unreadable]]:
    """Append a case's images. If some of its files cannot be read, only return those, by their position."""
    start, start_of_notes, size = file.tell(), notes.tell(), 0
    written, failures = [], {}
    for position, opened in enumerate(files):
        if isinstance(opened, Unreadable):
            failures[position] = opened
            continue
        assert opened.images is not None
        size += len(opened.images)
        if reason := why_too_large(size, preprocessing):  # Only now is it known how many tiles have features.
            raise InputError(f"the case {quoted(name)} {reason}")
        file.write(np.ascontiguousarray(opened.images).data)
        if not preprocessing.features:  # Those need no decoding.
            notes.write(note_on(opened))
        written.append(opened._replace(images=None))
    if failures:
        file.truncate(file.seek(start))
        notes.truncate(notes.seek(start_of_notes))
        return None, failures
    return _WrittenCase(
        Hashes.of_case([each.hashes for each in written]),
        size,
        share_cut=float(max(each.share_cut for each in written)),
        effects=tuple({effect for each in written for effect in each.effects}),
        extractor=max(each.extractor or "" for each in written),
    ), {}


def _check_inherited_bits(images: FoundImages, preprocessing: Preprocessing) -> None:
    """Refuse images whose 16-bit files all stay below a quarter of white. The first brighter one ends the search."""
    bits, dark = preprocessing.bits or 16, []
    for file in open_files(images, replace(preprocessing, bits=None, deep_colour=False)):
        if isinstance(file, OpenedFile):
            if "bits" in file.effects:
                return
        elif file.highest is not None:
            if file.highest >= 2**bits / 4:
                return
            dark.append(file)
    _check_depth(dark, others_use_16_bits=False, bits_if_dark=bits)


def _check_depth(images: list[Unreadable], others_use_16_bits: bool, bits_if_dark: int = 16) -> None:
    """Refuse 16-bit files that may hold fewer bits. They are whole, so `skip_unreadable` does not drop them."""
    if not images:
        return
    maxima = sorted(image.highest or 0 for image in images)
    bits = max(8, maxima[-1].bit_length())
    bits += bits % 2
    n_lower = bisect_left(maxima, 2**bits // 4)  # These would fit into two bits fewer.
    if others_use_16_bits:
        advice = "Other images use all 16 bits. If these have fewer, save them scaled to 16 bits, or `exclude` them."
    elif bits > 8 and n_lower >= len(maxima) / 10 and maxima[n_lower] >= 2 * maxima[n_lower - 1]:
        advice = (
            f"The files seem to be of two depths: some reach at most {maxima[n_lower - 1]}, and the others at least "
            f"{maxima[n_lower]}. No value of `bits` fits both, so save each scaled to 16 bits."
        )
        bits_if_dark = bits
    else:
        advice = (
            f"If the images have {bits} bits, so that {2**bits - 1} is white, set `bits: {bits}` beside their `format`."
        )
    advice += f" If they are only dark, set `bits: {bits_if_dark}`."
    raise_if_problems([problem_of("depth", f"{image.where}: {image.reason}") for image in images], advice=advice)


def _keep_rows(path: Path, offsets: np.ndarray, rows: list[int]) -> None:
    """Take the other cases out of a file, by moving each of these up. `offsets` says at which byte each case starts."""
    starts, end = offsets.tolist(), 0
    with path.open("r+b", buffering=0) as file:
        for row in rows:
            for start in range(starts[row], starts[row + 1], BYTES_MOVED_AT_ONCE):
                length = min(BYTES_MOVED_AT_ONCE, starts[row + 1] - start)
                if start != end:
                    os.pwrite(file.fileno(), os.pread(file.fileno(), length, start), end)
                end += length
        file.truncate(end)
        os.fsync(file.fileno())


def _finish(draft_folder: Path, samples: Samples, hashed: Preprocessing, has_dicom: bool, cache: Path) -> Dataset:
    """Describe a draft whose pixels are written, and move it into the cache under its fingerprint."""
    folder = cache / _fingerprint_of(samples, hashed)
    write_description(draft_folder, folder.name, samples, hashed, has_dicom)
    try:
        draft_folder.rename(folder)
    except OSError:
        if not folder.is_dir():
            raise
        # If it is whole, another copy of the same source was packed first.
        is_whole = _open_if_whole(folder) is not None
        for file in sorted(draft_folder.glob("*.notes" if is_whole else "*"), reverse=True):  # The description is last.
            file.replace(folder / file.name)  # This does not disturb a process that is reading it.
    return Dataset.open(folder)
