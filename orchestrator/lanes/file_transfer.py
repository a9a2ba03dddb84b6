"""Copy datasets, weights, features and checkpoints to and from a node that does not share the driver's disk."""

import os
from pathlib import Path
from typing import Any, BinaryIO

import ray
from filelock import FileLock

from analysis.errors import RunError
from orchestrator.store.storage import CHUNK_BYTES, LocalStorage, S3Storage, Storage, cached_key
from trainables.data.files.atomic import atomic_write

NODE_LABEL = "ray.io/node-id"  # Ray gives every node this label.


def on_node(node: str) -> Any:
    """Return a `ray.remote` decorator for light work that must run on the node with this id.

    The work reserves no CPU, because a head node may offer none to Ray.
    """
    return ray.remote(num_cpus=0, label_selector={NODE_LABEL: node})


def reachable_storage(storage: LocalStorage | S3Storage, driver_node: str) -> Storage:
    """Return the storage for a node that does not share the driver's disk. That disk is then reached through Ray."""
    return storage if isinstance(storage, S3Storage) else _DriverDiskProxy(storage, driver_node)


def fetch_cached(cache_on_driver: Path, storage: Storage, path: str) -> Path:
    """Return where this node can read a file from the driver's folder of packed datasets, weights and features.

    If the node cannot read the driver's copy, the file is downloaded once and kept in the node's cache folder.
    """
    if os.access(cache_on_driver / path, os.R_OK):
        return cache_on_driver / path
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ordsweep")
    (copy := cache / "datasets" / path).parent.mkdir(parents=True, exist_ok=True)
    cache.chmod(0o700)  # The node's other users must not see patients' images.
    with FileLock(f"{copy}.lock"):
        if not copy.exists():
            with atomic_write(copy, holding_lock=True) as draft, draft.open("wb") as file:
                if not storage.get(cached_key(path), file):
                    raise RunError(
                        f"the file {cached_key(path)} has been deleted or was not made. Start the sweep again."
                    )
    return copy


class _DriverDiskProxy:
    """The storage on the driver's disk, as another node uses it. Files pass through Ray's object store in chunks."""

    def __init__(self, storage: LocalStorage, node: str) -> None:
        self._storage, self._node = storage, node

    def put(self, key: str, source: BinaryIO) -> None:
        # The driver's node fetches the chunks one at a time, so it never holds a whole checkpoint in memory.
        chunks = [ray.put(chunk) for chunk in iter(lambda: source.read(CHUNK_BYTES), b"")]
        self._call_on_driver(_put_chunks, self._storage, key, chunks)

    def get(self, key: str, destination: BinaryIO) -> bool:
        if not self._call_on_driver(os.path.exists, path := self._storage.folder / key):
            return False
        offset = 0
        while chunk := self._call_on_driver(_read_chunk, path, offset):
            offset += destination.write(chunk)
        return True

    def _call_on_driver(self, function: Any, *arguments: Any) -> Any:
        return ray.get(on_node(self._node)(function).remote(*arguments))


def _put_chunks(storage: LocalStorage, key: str, chunks: list[Any]) -> None:
    storage.put_chunks(key, (ray.get(chunk) for chunk in chunks))


def _read_chunk(path: Path, offset: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(CHUNK_BYTES)
