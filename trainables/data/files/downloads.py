"""Fetch a file from a URL, and check it."""

import hashlib
import http.client
import urllib.request
from pathlib import Path

from analysis.errors import InputError
from trainables.data.files.progress_bar import progress_bar

LARGEST_DOWNLOAD_BYTES = 100 * 2**30
TIMEOUT_SECONDS = 30


class DataNotDownloaded(InputError):
    """Public data is not here yet. The message says what to fetch and where to put it; `plan` goes on without it."""


def has_checksum(path: Path, checksum: str) -> bool:
    algorithm, _, expected = checksum.partition(":")
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest() == expected


def download(url: str, checksum: str, destination: Path, by_hand: Path) -> None:
    """`by_hand` is where a user without a connection can put the file instead."""
    try:
        with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response, destination.open("wb") as file:
            total = int(response.headers.get("Content-Length", 0))
            with progress_bar(f"Downloading {by_hand.name}", total or None) as advance:
                while chunk := response.read(2**16):
                    if max(total, file.tell()) > LARGEST_DOWNLOAD_BYTES:
                        raise InputError(f"{url} is larger than the limit of 100 GB")
                    advance(file.write(chunk))
    except (OSError, ValueError, http.client.HTTPException) as error:
        other = " The file that is there now has another checksum." if by_hand.exists() else ""
        raise DataNotDownloaded(
            f"could not download {url} ({getattr(error, 'reason', error)}).\n"
            f"Download it some other way, and save it as {by_hand}.{other}"
        ) from None
    if not has_checksum(destination, checksum):
        raise InputError(
            f"what came from {url} does not have the checksum {checksum}: it was cut short, or has changed"
        )
