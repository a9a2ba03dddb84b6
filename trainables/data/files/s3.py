"""A folder of files on S3. Credentials, region and endpoint are boto3's usual ones."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from analysis.errors import InputError
from trainables.data.files.folders import CLUTTER, FileState, check_file_count
from trainables.data.files.progress_bar import progress_bar

MOST_CONNECTIONS = 64


class S3Folder:
    def __init__(self, address: str) -> None:
        self._bucket, _, prefix = address.removeprefix("s3://").partition("/")
        self._prefix = f"{prefix.rstrip('/')}/" if prefix.strip("/") else ""
        self._states: dict[str, FileState] = {}
        with self._naming(""):
            config = Config(max_pool_connections=MOST_CONNECTIONS, retries={"mode": "standard"})
            self._client = boto3.Session().client("s3", config=config)

    def __str__(self) -> str:
        return f"s3://{self._bucket}/{self._prefix}"

    @cached_property
    def files(self) -> list[str]:
        with self._naming(""):
            for page in self._client.get_paginator("list_objects_v2").paginate(
                Bucket=self._bucket, Prefix=self._prefix
            ):
                for item in page.get("Contents", []):
                    self._states[item["Key"].removeprefix(self._prefix)] = FileState(item["Size"], item["ETag"])
                check_file_count(len(self._states), self)
        return sorted(name for name in self._states if name and not name.endswith("/") and not CLUTTER.search(name))

    def state(self, name: str) -> FileState:
        if name not in self._states:
            with self._naming(name):
                head = self._client.head_object(Bucket=self._bucket, Key=self._prefix + name)
            self._states[name] = FileState(head["ContentLength"], head["ETag"])
        return self._states[name]

    def read(self, name: str) -> bytes:
        with self._naming(name):
            return self._client.get_object(Bucket=self._bucket, Key=self._prefix + name)["Body"].read()

    def download(self, name: str, destination: Path) -> None:
        with self._naming(name), progress_bar(f"Downloading {self}{name}", self.state(name).size) as advance:
            self._client.download_file(self._bucket, self._prefix + name, str(destination), Callback=advance)

    @contextmanager
    def _naming(self, name: str) -> Iterator[None]:
        """Not an OSError: `skip_unreadable` must never drop an image because the network or a password failed."""
        try:
            yield
        except (BotoCoreError, ClientError) as error:
            absent = isinstance(error, ClientError) and error.response["Error"]["Code"] in ("404", "NoSuchKey")
            raise InputError(
                f"{self}{name} does not exist" if absent else f"cannot read {self}{name}: {error}"
            ) from None
