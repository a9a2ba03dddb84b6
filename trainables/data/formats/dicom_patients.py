"""Group DICOM files by a tag such as PatientID, without letting its values reach any message or stored file."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from analysis.errors import EXAMPLES_SHOWN, abbreviate_list
from trainables.data.formats.image_files import Located
from trainables.data.inspection import similar_names
from trainables.data.preprocessing import UnreadableImage, is_dicom, open_dicom
from trainables.data.source import Dropped, Listing

HEADER_BYTES = 2**16  # A file's tags nearly always end within this many bytes.
PARALLEL_READS = 8


def with_groups_from_tag(listing: Listing, files: list[Located | Dropped], tag: str) -> Listing:
    """Return the listing with a group for each image. `files` has the file of each of its samples.

    A hash of a hospital number could be reversed by trying all numbers. Each patient is therefore named by a hash of
    the start of their first file, which only somebody who has that file can compute.
    """
    name_of: dict[str, str] = {}
    groups, problems = [], []
    with ThreadPoolExecutor(PARALLEL_READS) as pool:
        for image, found in zip(listing.samples.ids, pool.map(lambda file: _read_tag(file, tag), files), strict=True):
            if found is None:  # Packing reports the file as missing or damaged, or drops it.
                groups.append(f"unreadable {image}")
                continue
            value, file_hash = found
            if not value:
                problems.append(f"{image}: it has no {tag} tag, which `group_tag` needs. Add it to `exclude`.")
            groups.append(name_of.setdefault(value, f"patient-{file_hash[:16]}"))
    return replace(
        listing,
        samples=replace(listing.samples, groups=groups),
        problems=listing.problems + problems,
        warnings=listing.warnings + _describe_similar(name_of, tag),
        secret_names={name: value for value, name in name_of.items()},
    )


def _describe_similar(name_of: dict[str, str], tag: str) -> list[str]:
    if not (similar := similar_names(list(name_of))):
        return []
    examples = abbreviate_list(
        (" and ".join(name_of[each] for each in values) for values in similar), EXAMPLES_SHOWN, "; "
    )
    return [
        f"values of {tag} that differ only in leading zeros or punctuation count as different patients ({examples})."
    ]


def _read_tag(file: Located | Dropped, tag: str) -> tuple[str, str] | None:
    """Return the tag's value, which may be empty, and a hash of the file's start. Return None if it is unreadable."""
    if isinstance(file, Dropped):
        return None
    try:
        start = file.read(HEADER_BYTES)
        value = _value_in(start, tag) if is_dicom(start) else ""
        if value is None:
            value = _value_in(file.read(), tag)
    except UnreadableImage:
        return None
    return None if value is None else (value, hashlib.sha256(start).hexdigest())


def _value_in(content: bytes, tag: str) -> str | None:
    """Return the tag's value, or None if the content is damaged or ends before the tags that describe the pixels."""
    try:
        header = open_dicom(content, stop_before_pixels=True, specific_tags=[tag, "Rows"])
        return str(header.get(tag) or "").strip().casefold() if "Rows" in header else None
    except Exception:  # pydicom raises many kinds of error for a damaged file.
        return None
