"""`ordsweep predict`: grade files and folders with the very model that is served."""

import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from analysis.errors import InputError, abbreviate_list, pluralize, raise_if_problems
from analysis.tabular.csv_files import write_csv
from orchestrator.commands.model_location import model_at
from orchestrator.console import say, warn
from orchestrator.store.home import Home, PathLike
from trainables.data.files.folders import LocalFolder, read_within_limit
from trainables.data.files.progress_bar import progress_bar
from trainables.data.formats.image_files import IMAGE_EXTENSION

BATCH_SIZE = 64
BATCH_BYTES = 256 * 2**20


def predict(
    uri: PathLike,
    images: PathLike | Iterable[PathLike],
    *,
    out: PathLike | None = None,
    cluster: PathLike | None = None,
    home: PathLike | None = None,
) -> pd.DataFrame:
    """A row for each image file, also written to the CSV file `out`. An unreadable image has its reason in `error`."""
    files = _image_files([images] if isinstance(images, str | os.PathLike) else images)
    destination = None if out is None else _writable(Path(out).expanduser())
    with model_at(uri, Home(home), cluster) as (folder, _):
        from mlflow.pyfunc import load_model

        from orchestrator.registry.model_folder import Description

        Description.of(folder)  # refuses another program's model
        try:
            model: Any = load_model(str(folder), suppress_warnings=True)
        except RuntimeError as error:
            raise InputError(str(error)) from error
        tables = []
        with progress_bar(f"Grading {pluralize(len(files), 'image')}", len(files)) as advance:
            for batch in _batches(files):
                answers = model.predict(pd.DataFrame({"image": [content for _, content, _ in batch]}, dtype=object))
                errors = [ours or theirs for (_, _, ours), theirs in zip(batch, answers["error"], strict=True)]
                answers["error"] = pd.Series(errors, dtype=object)
                answers.insert(0, "file", [os.fsencode(path).decode(errors="backslashreplace") for path, _, _ in batch])
                tables.append(answers)
                advance(len(batch))
    table = pd.concat(tables, ignore_index=True)
    if failed := int(table["error"].notna().sum()):
        warn(f"{pluralize(failed, 'image')} could not be graded. The column `error` says why.")
    if destination is not None:
        write_csv(table, destination)
    return table


def _image_files(given: Iterable[PathLike]) -> list[Path]:
    files, problems = [], []
    for path in (Path(each).expanduser() for each in given):
        if path.is_dir():
            names = LocalFolder(path).files
            files += (found := [path / name for name in names if IMAGE_EXTENSION.search(name)])
            if not found:
                problems.append(f"there are no images in {path}")
            elif others := [name for name in names if not IMAGE_EXTENSION.search(name)]:
                say(
                    f"Passing over {pluralize(len(others), 'file')} in {path} of no known image type: {abbreviate_list(others, 3)}"
                )
        elif path.exists():
            files.append(path)
        else:
            problems.append(f"there is no file or folder {path}")
    raise_if_problems(problems or ([] if files else ["no images were given"]))
    return files


def _writable(path: Path) -> Path:
    """Found out now, and not after an hour of grading."""
    if path.is_dir() or IMAGE_EXTENSION.search(path.name):
        raise InputError(f"--out names the CSV file to write, and {path} is a folder or an image")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InputError(f"cannot write {path}: its folder is missing, or it is closed to you")
    return path


def _batches(files: list[Path]) -> Iterator[list[tuple[Path, bytes, str | None]]]:
    """Each file with its content, and with the reason if it could not be read."""
    batch: list[tuple[Path, bytes, str | None]] = []
    for path in files:
        try:
            if not stat.S_ISREG(path.stat().st_mode):
                raise OSError("it is not a plain file")  # a pipe or a device could be read for ever
            batch.append((path, read_within_limit(LocalFolder(path.parent), path.name), None))
        except OSError as error:
            batch.append((path, b"", f"the file cannot be read: {error.strerror or error}"))
        if len(batch) == BATCH_SIZE or sum(len(content) for _, content, _ in batch) > BATCH_BYTES:
            yield batch
            batch = []
    if batch:
        yield batch
