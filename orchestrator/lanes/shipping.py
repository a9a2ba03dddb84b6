"""Bring a packed dataset to a node that does not share the driver's disk. Each node fetches it once."""

import os
from pathlib import Path
from typing import Any

import ray
from filelock import FileLock

from trainables.data.dataset import DESCRIPTION_FILE, IMAGES_FILE, Dataset

CHUNK_BYTES = 64 * 2**20


def on_node(node: str) -> Any:
    """A `ray.remote` decorator for light work that must run on one node, which may have no CPUs to give."""
    return ray.remote(num_cpus=0, label_selector={"ray.io/node-id": node})


def fetch_dataset(folder_on_driver: str, driver_node: str) -> Dataset:
    original = Path(folder_on_driver)
    if os.access(original / DESCRIPTION_FILE, os.R_OK):
        return Dataset.open(original)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ordsweep", "datasets")
    cache.mkdir(parents=True, exist_ok=True)
    copy = cache / original.name
    with FileLock(copy.with_suffix(".lock")):
        if not copy.exists():
            scratch = copy.with_suffix(".partial")
            scratch.mkdir(exist_ok=True)
            for name in (DESCRIPTION_FILE, IMAGES_FILE):
                _copy_from(driver_node, original / name, scratch / name)
            scratch.rename(copy)
    return Dataset.open(copy)


def _copy_from(node: str, source: Path, destination: Path) -> None:
    read = on_node(node)(_read_chunk)
    with destination.open("wb") as file:
        while chunk := ray.get(read.remote(source, file.tell())):
            file.write(chunk)


def _read_chunk(path: Path, offset: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(CHUNK_BYTES)
