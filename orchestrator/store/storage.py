"""Where a sweep's large files are kept: the home folder, or a prefix on S3 that every node can reach."""

import shutil
import uuid
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, Protocol

from analysis.errors import InputError
from trainables.data.dataset import DESCRIPTION_FILE, IMAGES_FILE
from trainables.data.files.progress_bar import progress_bar


class Storage(Protocol):
    """A file appears whole or not at all. Keys are paths with forward slashes."""

    def put(self, key: str, source: BinaryIO) -> None: ...

    def get(self, key: str, destination: BinaryIO) -> bool:
        """False only if there is certainly no such file."""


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
        partial = self.new_partial(key)
        try:
            with partial.open("wb") as file:
                shutil.copyfileobj(source, file)
            partial.replace(self.folder / key)
        finally:
            partial.unlink(missing_ok=True)

    def new_partial(self, key: str) -> Path:
        """A name of its own, since a lane that was given up for dead may still be writing the same key."""
        (self.folder / key).parent.mkdir(parents=True, exist_ok=True)
        return self.folder / f"{key}.{uuid.uuid4().hex}.partial"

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
        return [path.relative_to(self.folder).as_posix() for path in (self.folder / folder).glob("*")]


class S3Storage:
    def __init__(self, address: str, region: str | None = None) -> None:
        self.address, self.region = address.rstrip("/"), region
        self.bucket, _, prefix = self.address.removeprefix("s3://").partition("/")
        self.prefix = prefix and f"{prefix}/"
        if not address.startswith("s3://") or not self.bucket:
            raise InputError(f"ORDSWEEP_STORAGE should look like s3://bucket/folder, but is {address!r}")

    def __reduce__(self) -> tuple[type, tuple[str, str | None]]:
        return type(self), (self.address, self.region)  # each process makes its own connection

    @cached_property
    def client(self) -> Any:
        import boto3
        from botocore.config import Config

        config = Config(retries={"mode": "standard"}, max_pool_connections=32)
        return boto3.Session(region_name=self.region).client("s3", config=config)

    def put(self, key: str, source: BinaryIO) -> None:
        self.client.upload_fileobj(source, self.bucket, self.prefix + key)

    def get(self, key: str, destination: BinaryIO) -> bool:
        if self.version(key) is None:
            return False
        self.client.download_fileobj(self.bucket, self.prefix + key, destination)
        return True

    def version(self, key: str) -> str | None:
        """Changes with the file's content. None if there is no such file."""
        try:
            return self.client.head_object(Bucket=self.bucket, Key=self.prefix + key)["ETag"]
        except self.client.exceptions.ClientError as error:
            if error.response["Error"]["Code"] != "404":
                raise
            return None

    def copy(self, key: str, new_key: str) -> None:
        self.client.copy({"Bucket": self.bucket, "Key": self.prefix + key}, self.bucket, self.prefix + new_key)

    def delete(self, key: str) -> None:
        self.client.delete_object(Bucket=self.bucket, Key=self.prefix + key)

    def keys(self, folder: str) -> list[str]:
        return list(self.listing(folder))

    def listing(self, folder: str) -> dict[str, dict[str, Any]]:
        """S3's description of each file, by key."""
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.bucket, Prefix=self.prefix + folder)
        return {item["Key"].removeprefix(self.prefix): item for page in pages for item in page.get("Contents", [])}

    def upload_dataset(self, folder: Path) -> None:
        """Once for each fingerprint. The description goes last, and so says that the dataset is whole."""
        if self.version(dataset_key(folder.name, DESCRIPTION_FILE)) is not None:
            return
        files = [folder / IMAGES_FILE, folder / DESCRIPTION_FILE]
        with progress_bar(f"Uploading dataset {folder.name}", sum(file.stat().st_size for file in files)) as advance:
            for file in files:
                key = self.prefix + dataset_key(folder.name, file.name)
                self.client.upload_file(str(file), self.bucket, key, Callback=advance)
