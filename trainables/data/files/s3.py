"""Read files on S3. boto3 finds the credentials, the region and the endpoint in its usual places."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from analysis.errors import InputError
from trainables.data.files.folders import IGNORED_FILES, FileState, check_file_count
from trainables.data.files.progress_bar import progress_bar

MAX_CONNECTIONS = 64


class S3Prefix:
    """A location such as s3://bucket/folder, and the client that reaches it. Keys are relative to that location."""

    def __init__(self, address: str, region: str | None = None) -> None:
        self.address, self.region = address.rstrip("/"), region
        self.bucket, _, prefix = self.address.removeprefix("s3://").partition("/")
        self.prefix = f"{prefix}/" if prefix else ""

    @cached_property
    def client(self) -> Any:
        import boto3  # It is imported here, so that commands which never use S3 start sooner.
        from botocore.config import Config

        config = Config(retries={"mode": "standard"}, max_pool_connections=MAX_CONNECTIONS)
        return boto3.Session(region_name=self.region).client("s3", config=config)

    def head(self, key: str) -> dict[str, Any]:
        """Return S3's description of one file."""
        return self.client.head_object(Bucket=self.bucket, Key=self.prefix + key)

    def listing(self, folder: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield the key and S3's description of each file under `folder`."""
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.bucket, Prefix=self.prefix + folder)
        return ((item["Key"].removeprefix(self.prefix), item) for page in pages for item in page.get("Contents", []))


class S3Folder(S3Prefix):
    """A user's folder of images on S3, which can be read like a local one."""

    def __init__(self, address: str) -> None:
        super().__init__(address)
        self._states: dict[str, FileState] = {}

    def __str__(self) -> str:
        return f"{self.address}/"

    @cached_property
    def files(self) -> list[str]:
        with self._explain_errors(""):
            for name, item in self.listing():
                self._states[name] = FileState(item["Size"], item["ETag"])
                check_file_count(len(self._states), self)
        return sorted(
            name for name in self._states if name and not name.endswith("/") and not IGNORED_FILES.search(name)
        )

    def state(self, name: str) -> FileState:
        if name not in self._states:
            with self._explain_errors(name):
                head = self.head(name)
            self._states[name] = FileState(head["ContentLength"], head["ETag"])
        return self._states[name]

    def read(self, name: str, n_bytes: int | None = None) -> bytes:
        start = {"Range": f"bytes=0-{n_bytes - 1}"} if n_bytes and self.state(name).size > n_bytes else {}
        with self._explain_errors(name):
            return self.client.get_object(Bucket=self.bucket, Key=self.prefix + name, **start)["Body"].read()

    def download(self, name: str, destination: Path) -> None:
        with self._explain_errors(name), progress_bar(f"Downloading {self}{name}", self.state(name).size) as advance:
            self.client.download_file(self.bucket, self.prefix + name, str(destination), Callback=advance)

    @contextmanager
    def _explain_errors(self, name: str) -> Iterator[None]:
        """Turn boto3's errors into an `InputError` that names the file.

        It must not be an OSError, which could mark the image as unreadable. `skip_unreadable` would then drop an image
        only because the network or the credentials failed.
        """
        from botocore.exceptions import BotoCoreError, ClientError  # Training must be importable without botocore.

        try:
            yield
        except (BotoCoreError, ClientError) as error:
            is_missing = isinstance(error, ClientError) and error.response["Error"]["Code"] in ("404", "NoSuchKey")
            raise InputError(
                f"{self}{name} does not exist" if is_missing else f"cannot read {self}{name}: {error}"
            ) from None
