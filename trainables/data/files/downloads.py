"""Download a file from a URL, and verify its checksum."""

import hashlib
import http.client
import urllib.request
from pathlib import Path

from analysis.errors import InputError
from trainables.data.files.progress_bar import progress_bar

MAX_DOWNLOAD_BYTES = 100 * 2**30
TIMEOUT_SECONDS = 30


class DataNotDownloaded(InputError):
    """A public dataset has not been downloaded yet. The message says what to fetch and where to put it.

    `ordsweep plan` shows the message and carries on without the dataset.
    """


def has_checksum(path: Path, checksum: str) -> bool:
    """Check a file against a checksum of the form `md5:DIGITS` or `sha256:DIGITS`."""
    algorithm, _, expected = checksum.partition(":")
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest() == expected


def download(url: str, checksum: str, destination: Path, manual_copy: Path) -> None:
    """Download `url` to `destination`, and verify its checksum.

    If the download fails, the error asks the user to fetch the file some other way and save it as `manual_copy`.
    """
    try:
        with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response, destination.open("wb") as file:
            total = int(response.headers.get("Content-Length", 0))
            with progress_bar(f"Downloading {manual_copy.name}", total or None) as advance:
                while chunk := response.read(2**16):
                    if max(total, file.tell()) > MAX_DOWNLOAD_BYTES:
                        raise InputError(f"{url} is larger than the limit of 100 GB")
                    advance(file.write(chunk))
    except (OSError, ValueError, http.client.HTTPException) as error:
        wrong_copy_note = " The file that is there now has another checksum." if manual_copy.exists() else ""
        raise DataNotDownloaded(
            f"could not download {url} ({getattr(error, 'reason', error)}).\n"
            f"Download it some other way, and save it as {manual_copy}.{wrong_copy_note}"
        ) from None
    if not has_checksum(destination, checksum):
        raise InputError(
            f"the file from {url} does not have the checksum {checksum}. "
            "Either the download was cut short, or the file has changed."
        )
