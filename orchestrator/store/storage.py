"""Keep a sweep's large files, either in the home folder or in a folder on S3 that every node can reach."""

import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO, Protocol

from analysis.errors import InputError
from trainables.data.dataset import DESCRIPTION_FILE, IMAGES_FILE
from trainables.data.files.atomic import atomic_write
from trainables.data.files.progress_bar import progress_bar
from trainables.data.files.s3 import S3Prefix

CHUNK_BYTES = 64 * 2**20


class Storage(Protocol):
    """A place for files, each of which appears whole or not at all. A file's key is a path with forward slashes."""

    def put(self, key: str, source: BinaryIO) -> None: ...

    def get(self, key: str, destination: BinaryIO) -> bool:
        """Copy a file into `destination`. Return False only if it certainly does not exist; any doubt raises."""


def dataset_key(fingerprint: str, file_name: str) -> str:
    return f"datasets/{fingerprint}/{file_name}"


def checkpoint_folder(sweep: str) -> str:
    return f"checkpoints/{sweep}/"


def checkpoint_key(sweep: str, trial_id: str) -> str:
    return f"{checkpoint_folder(sweep)}{trial_id}.safetensors"


class LocalStorage:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def put(self, key: str, source: BinaryIO) -> None:
        self.put_chunks(key, iter(lambda: source.read(CHUNK_BYTES), b""))

    def put_chunks(self, key: str, chunks: Iterable[bytes]) -> None:
        (self.folder / key).parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(self.folder / key) as draft, draft.open("wb") as file:
            file.writelines(chunks)

    def get(self, key: str, destination: BinaryIO) -> bool:
        try:
            with (self.folder / key).open("rb") as file:
                shutil.copyfileobj(file, destination)
        except FileNotFoundError:
            return False
        return True

    def delete(self, key: str) -> None:
        (self.folder / key).unlink(missing_ok=True)

    def keys(self, folder: str) -> list[str]:
        """Return the keys of the files in `folder`."""
        return [path.relative_to(self.folder).as_posix() for path in (self.folder / folder).glob("*")]


class S3Storage(S3Prefix):
    def __init__(self, address: str, region: str | None = None) -> None:
        super().__init__(address, region)
        if not address.startswith("s3://") or not self.bucket:
            raise InputError(f"ORDSWEEP_STORAGE should look like s3://bucket/folder, but is {address!r}")

    def __reduce__(self) -> tuple[type, tuple[str, str | None]]:
        """Pickle only the address and the region."""
        return type(self), (self.address, self.region)  # Each process has to make its own S3 client.

    def put(self, key: str, source: BinaryIO) -> None:
        self.client.upload_fileobj(source, self.bucket, self.prefix + key)

    def get(self, key: str, destination: BinaryIO) -> bool:
        if self.version(key) is None:
            return False
        self.client.download_fileobj(self.bucket, self.prefix + key, destination)
        return True

    def version(self, key: str) -> str | None:
        """Return text that changes whenever the file's content does, or None if there is no such file."""
        try:
            return self.head(key)["ETag"]
        except self.client.exceptions.ClientError as error:
            if error.response["Error"]["Code"] != "404":
                raise
            return None

    def copy(self, key: str, new_key: str) -> None:
        self.client.copy({"Bucket": self.bucket, "Key": self.prefix + key}, self.bucket, self.prefix + new_key)

    def delete(self, key: str) -> None:
        self.client.delete_object(Bucket=self.bucket, Key=self.prefix + key)

    def keys(self, folder: str) -> list[str]:
        return [key for key, _ in self.listing(folder)]

    def upload_dataset(self, folder: Path) -> None:
        """Upload the packed dataset in `folder`, unless one with the same fingerprint is already on S3.

        The description file is uploaded last, so its presence shows that the dataset is complete.
        """
        if self.version(dataset_key(folder.name, DESCRIPTION_FILE)) is not None:
            return
        files = [folder / IMAGES_FILE, folder / DESCRIPTION_FILE]
        with progress_bar(f"Uploading dataset {folder.name}", sum(file.stat().st_size for file in files)) as advance:
            for file in files:
                key = self.prefix + dataset_key(folder.name, file.name)
                self.client.upload_file(str(file), self.bucket, key, Callback=advance)
