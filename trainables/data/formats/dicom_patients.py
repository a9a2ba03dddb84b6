"""Group DICOM files by a tag such as PatientID, without letting its values reach any message or stored file."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

from analysis.errors import InputError, pluralize, problem_of
from analysis.tables.patients import count_divided, plain_spelling
from trainables.data.formats.general import FileSource
from trainables.data.formats.image_files import HEADER_BYTES, IMAGE_EXTENSION, NIFTI_EXTENSION, FoundFiles, Located
from trainables.data.preprocessing import UnreadableImage, is_dicom
from trainables.data.source import Dropped, Listing, Row

PARALLEL_READS = 8


def with_groups_from_tag(listing: Listing, source: FileSource, rows: list[Row]) -> Listing:
    """Return the listing with a group for each image, if its files have tags. `rows` are those of its samples.

    Without a chosen tag, PatientID is used, unless anonymising has left it empty or the same in all files. Values such
    as 007 and 7 are one patient: tags are hard to correct, and joining two patients by mistake causes no leak. If the
    listing has groups already, the tag only checks that they divide no patient.

    A hash of a hospital number could be reversed by trying all numbers. Each patient is therefore named by a hash of
    the start of their first file, which only somebody who has that file can compute.
    """
    if not (files := _files_with_tags(listing, source, rows)):
        return listing
    tag = source.group_tag or "PatientID"
    name_of: dict[tuple[str, ...], str] = {}
    secret_names: dict[str, str] = {}
    groups, problems = [], []
    with ThreadPoolExecutor(PARALLEL_READS) as pool:
        for image, found in zip(listing.samples.ids, pool.map(lambda file: _read_tag(file, tag), files), strict=True):
            if found is None:  # Packing reports the file as missing or damaged, or drops it.
                groups.append(f"unreadable {image}")
                continue
            value, file_hash = found
            groups.append(name_of.setdefault(plain_spelling(value), f"patient-{file_hash[:16]}"))
            if value:
                secret_names.setdefault(groups[-1], value)
            else:
                advice = "Add it to `exclude`, or set `group_tag: null` to split without patients."
                problems.append(problem_of("no patient", f"{image}: it has no {tag} tag to name its patient. {advice}"))
    if not source.group_tag and len(secret_names) < 2:
        return listing if listing.samples.groups else replace(listing, secret_names=secret_names)
    if not listing.samples.groups:
        samples = replace(listing.samples, groups=groups)
        return replace(listing, samples=samples, problems=listing.problems + problems, secret_names=secret_names)
    if n_divided := count_divided((name if name in secret_names else "" for name in groups), listing.samples.groups):
        raise InputError(
            f"by the files' PatientID, its groups divide the images of {pluralize(n_divided, 'patient')}. Set "
            "`group_tag: PatientID` in place of `group_column` or `group_pattern`. If that tag does not name the "
            "patients, add `group_tag: null`."
        )
    return listing


def _files_with_tags(listing: Listing, source: FileSource, rows: list[Row]) -> list[Located | Dropped]:
    """Find the files if their tags may have to name the patients, or to check groups from elsewhere."""
    is_declined = "group_tag" in source.model_fields_set
    have_no_tags = all(IMAGE_EXTENSION.search(row.image) or NIFTI_EXTENSION.search(row.image) for row in rows)
    if not source.group_tag and (is_declined or have_no_tags):
        return []
    try:
        images = listing.find_images()
    except InputError:
        if source.group_tag:
            raise
        return []  # Labels can be checked without their images. Packing reports that those are missing.
    assert isinstance(images, FoundFiles)
    return images.files if source.group_tag or images.may_be_dicom else []


def _read_tag(file: Located | Dropped, tag: str) -> tuple[str, str] | None:
    """Return the tag's value, which may be empty, and a hash of the file's start. Return None if it is unreadable.

    A series answers by its first image. Packing refuses it if another has a different patient.
    """
    if isinstance(file, Dropped):
        return None
    for each in (Located(file.folder, member) for member in file.members) if file.members else [file]:
        with suppress(UnreadableImage):
            start = each.read(HEADER_BYTES)
            if (value := each.tag(tag, start) if is_dicom(start) or file.members else "") is not None:
                return value, hashlib.sha256(start).hexdigest()
    return None
