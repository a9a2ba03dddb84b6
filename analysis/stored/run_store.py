"""Make every call to an MLflow store: to its runs, its registry and its artifacts.

MLflow's client cannot write beside the runs, delete one artifact or erase one run. What does that is used only here.
"""

import errno
import posixpath
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from mlflow import MlflowClient
from mlflow.entities import FileInfo, LoggedModel, Metric, Run, RunTag
from mlflow.entities.model_registry import ModelVersion
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from analysis.outages import Missing, Refused, StoreError, as_store_error, call_store

PAGE_SIZE = 1000
PAUSES_BEFORE_DOWNLOADS = (0, 0.5, 1)  # in seconds, one for each try at a file that can be listed


class NoSuchArtifact(FileNotFoundError):
    """The artifact certainly does not exist. A plain FileNotFoundError may be about a temporary folder."""

    def __init__(self, address: str) -> None:
        super().__init__(errno.ENOENT, "No such artifact", address)


def local_path(address: str) -> Path | None:
    """Return the path of artifacts that lie on a disk, or None if they are on S3 or behind a server."""
    if address.startswith("file:"):
        return Path(url2pathname(urlsplit(address).path))
    return Path(address) if address.startswith("/") else None


class RunStore:
    """MLflow's client, with its methods made safe to try again. They wait and fail as `analysis.outages` says.

    A write may arrive although its answer is lost. Repeating most writes changes nothing, and MLflow drops a metric
    that it has with the same time. So only creating and deleting need care. A search returns all its pages, unless it
    is given `max_results`.
    """

    def __init__(self, uri: str) -> None:
        """Connect, without waiting for a store that does not answer, because its address may well be wrong."""
        self.tracking_uri, self._client = uri, MlflowClient(uri, registry_uri=uri)
        self._client.search_experiments(max_results=1)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith(("_", "create_")):
            raise AttributeError(name)
        method, verb = getattr(self._client, name), name.partition("_")[0]

        def call(*arguments: Any, **options: Any) -> Any:
            if verb == "search" and "max_results" not in options:
                found = list(page := call(*arguments, **options, max_results=PAGE_SIZE))
                while page.token:
                    found += (page := call(*arguments, **options, max_results=PAGE_SIZE, page_token=page.token))
                return found
            with suppress(*[Missing] if verb in ("delete", "restore") else []):  # An earlier attempt has done it.
                return call_store(partial(method, *arguments, **options), writes=verb not in ("get", "search", "list"))

        return call

    def create_experiment(self, name: str, location: str | None = None, tags: dict[str, str] | None = None) -> str:
        return self._create(
            lambda: self._client.create_experiment(name, location, tags),
            lambda: [found.experiment_id] if (found := self._client.get_experiment_by_name(name)) else [],
        )

    def create_run(self, experiment_id: str, tags: dict[str, str] | None = None, run_name: str | None = None) -> Run:
        def find() -> list[Run]:
            found = self._client.search_runs([experiment_id], f"attributes.start_time = {now}")
            return [run for run in found if (tags or {}).items() <= run.data.tags.items()]

        now = now_in_milliseconds()
        return self._create(partial(self._client.create_run, experiment_id, now, tags, run_name), find)

    def create_registered_model(self, name: str, *details: Any) -> None:
        create = partial(self._client.create_registered_model, name, *details)
        self._create(create, lambda: self._client.search_registered_models(f"name = '{name}'"))

    def create_model_version(self, name: str, source: str, *details: Any, **options: Any) -> ModelVersion:
        """Register the files at `source`, which no other version of this model may have."""
        return self._create(
            partial(self._client.create_model_version, name, source, *details, **options),
            lambda: [each for each in self._client.search_model_versions(f"name = '{name}'") if each.source == source],
        )

    def create_logged_model(self, experiment_id: str, name: str, run_id: str) -> LoggedModel:
        mark = uuid.uuid4().hex
        return self._create(
            partial(self._client.create_logged_model, experiment_id, name, run_id, {"mark": mark}),
            lambda: self._client.search_logged_models([experiment_id], f"tags.mark = '{mark}'"),
        )

    def _create(self, create: Callable[[], Any], find: Callable[[], list[Any]]) -> Any:
        """Call `create`. After an attempt that seemed to fail, first see whether `find` has what it made."""
        may_have_arrived = False

        def attempt() -> Any:
            nonlocal may_have_arrived
            if may_have_arrived and (found := find()):
                return found[0]
            may_have_arrived = True
            return create()

        return call_store(attempt, writes=True)

    def log_values(self, run_id: str, metrics: Mapping[str, float], tags: Mapping[str, str]) -> None:
        self.log_batch(run_id, metrics=as_metrics(metrics), tags=[RunTag(*tag) for tag in tags.items()])

    def erase(self, kind: str, its_id: str) -> bool:
        """Remove the rows of a deleted "run" or "experiment" for good. Return False if that cannot be done.

        A server cannot. Nor will `mlflow gc` do: given one run, it also erases all that others have deleted.
        """
        store = getattr(getattr(self._client, "_tracking_client", None), "store", None)
        if erase := getattr(store, f"_hard_delete_{kind}", None):
            with suppress(Missing):
                call_store(partial(erase, its_id), writes=True)
        return erase is not None

    @contextmanager
    def unless_deleted(self, run_id: str) -> Iterator[None]:
        """Ignore the block's failure if a user has deleted the run that it writes to."""
        try:
            yield
        except Refused:
            if not self.is_deleted(run_id):
                raise

    def is_deleted(self, run_id: str) -> bool:
        with suppress(Missing):
            return self.get_run(run_id).info.lifecycle_stage != "active"
        return True

    def files(self, address: str, folder: str = "") -> dict[str, FileInfo]:
        """List one folder of the artifacts at `address`, by their paths from that address."""
        return {file.path: file for file in call_store(partial(self._artifacts(address).list_artifacts, folder))}

    def download(self, address: str, name: str, folder: str) -> Path:
        """Copy a file or folder, or everything if `name` is empty. Raise NoSuchArtifact if it does not exist.

        MLflow turns the cause of a failed download into text, whereas a listing fails with the cause itself. So it is
        an outage only if the listing fails too. What can be listed and still fails a few times is refused.
        """

        def attempt() -> str:
            for pause in PAUSES_BEFORE_DOWNLOADS:
                time.sleep(pause)
                try:
                    return artifacts.download_artifacts(name, folder)
                except Exception as error:
                    listed = [file.path for file in artifacts.list_artifacts(posixpath.dirname(name))]
                    if name and name not in listed:
                        raise NoSuchArtifact(f"{address}/{name}") from None
                    if type(failure := as_store_error(error)) is not StoreError:
                        raise
            raise Refused(
                f"{failure}\nThe store answers, but this cannot be downloaded. Check that the disk of {folder} has "
                "room, that you may read and decrypt the file, and that it is not archived."
            )

        artifacts = self._artifacts(address)
        return Path(call_store(attempt))

    @contextmanager
    def reading(self, address: str, name: str = "") -> Iterator[Path]:
        """Yield a path from which to read a file or folder: the artifact's own if it is on a disk, or a copy's."""
        if on_disk := local_path(address):
            try:
                (on_disk / name).stat()
            except FileNotFoundError:
                raise NoSuchArtifact(str(on_disk / name)) from None
            yield on_disk / name
        else:
            with tempfile.TemporaryDirectory() as folder:
                yield self.download(address, name, folder)

    def upload(self, address: str, source: Path, folder: str = "") -> None:
        """Add a file, or all that a folder holds, to `folder` of the artifacts."""
        artifacts = self._artifacts(address)
        add = artifacts.log_artifacts if source.is_dir() else artifacts.log_artifact
        call_store(partial(add, str(source), folder or None), writes=True)

    @contextmanager
    def writing(self, address: str, folder: str = "") -> Iterator[Path]:
        """Yield an empty folder, whose files are added to `folder` of the artifacts when the block ends."""
        with tempfile.TemporaryDirectory() as scratch:
            yield Path(scratch)
            for file in Path(scratch).iterdir():  # MLflow replaces a file in one step only if it is given singly.
                self.upload(address, file, folder)

    def delete_file(self, address: str, name: str) -> None:
        call_store(partial(self._artifacts(address).delete_artifacts, name), writes=True)

    def _artifacts(self, address: str) -> Any:
        return get_artifact_repository(address, tracking_uri=self.tracking_uri)


def as_metrics(values: Mapping[str, float]) -> list[Metric]:
    return [Metric(name, float(value), now_in_milliseconds(), 0) for name, value in values.items()]


def now_in_milliseconds() -> int:
    return int(time.time() * 1000)
