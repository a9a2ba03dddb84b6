"""`ordsweep predict`: grade image files with the same code that runs when the model is served."""

import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from analysis.errors import InputError, abbreviate_list, pluralize, raise_if_problems
from analysis.tabular.csv_files import write_csv
from orchestrator.commands.model_location import open_model_folder
from orchestrator.console import say, warn
from orchestrator.store.home import Home, PathLike
from trainables.data.files.folders import LocalFolder, read_within_limit
from trainables.data.files.progress_bar import progress_bar
from trainables.data.formats.image_files import DICOM_EXTENSION, IMAGE_EXTENSION, is_dicom_file

BATCH_SIZE = 64
BATCH_FULL_AT_BYTES = 256 * 2**20


def predict(
    uri: PathLike,
    images: PathLike | Iterable[PathLike],
    *,
    out: PathLike | None = None,
    cluster: PathLike | None = None,
    home: PathLike | None = None,
) -> pd.DataFrame:
    """Grade image files and folders of them, and return a table with a row for each file.

    The table is also written to the CSV file `out`, if that is given. An unreadable image raises nothing: its row has
    the reason in the column `error`.
    """
    files = _list_image_files([images] if isinstance(images, str | os.PathLike) else images)
    destination = None if out is None else _require_writable(Path(out).expanduser())
    with open_model_folder(uri, Home(home), cluster) as (folder, _):
        from mlflow.pyfunc import load_model

        from orchestrator.registry.model_folder import ModelDescription

        ModelDescription.read(folder)  # This raises an InputError if the model was not made by ordsweep.
        try:
            model: Any = load_model(str(folder), suppress_warnings=True)
        except RuntimeError as error:
            raise InputError(str(error)) from error
        tables = []
        with progress_bar(f"Grading {pluralize(len(files), 'image')}", len(files)) as advance:
            for batch in _read_in_batches(files):
                answers = model.predict(pd.DataFrame({"image": [content for _, content, _ in batch]}, dtype=object))
                errors = [
                    read_error or model_error
                    for (_, _, read_error), model_error in zip(batch, answers["error"], strict=True)
                ]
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


def _list_image_files(files_and_folders: Iterable[PathLike]) -> list[Path]:
    files, problems = [], []
    for path in (Path(entry).expanduser() for entry in files_and_folders):
        if path.is_dir():
            folder = LocalFolder(path)
            is_image = {name: IMAGE_EXTENSION.search(name) or is_dicom_file(folder, name) for name in folder.files}
            files += (images := [path / name for name in folder.files if is_image[name]])
            if not images:
                problems.append(f"there are no images in {path}")
            elif others := [name for name in folder.files if not is_image[name]]:
                say(
                    f"Skipping {pluralize(len(others), 'file')} in {path} without a known image extension: "
                    f"{abbreviate_list(others, 3)}"
                )
        elif path.exists():
            files.append(path)
        else:
            problems.append(f"there is no file or folder {path}")
    raise_if_problems(problems or ([] if files else ["no images were given"]))
    return files


def _require_writable(path: Path) -> Path:
    """Return `path` if the table can be written there. This is checked first, since grading can take an hour."""
    if path.is_dir() or IMAGE_EXTENSION.search(path.name) or DICOM_EXTENSION.search(path.name):
        raise InputError(f"--out names the CSV file to write, and {path} is a folder or an image")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InputError(f"cannot write {path}: its folder is missing, or you lack permission to write there")
    return path


def _read_in_batches(files: list[Path]) -> Iterator[list[tuple[Path, bytes, str | None]]]:
    """Yield batches of (path, content, error). The error says why a file could not be read, and is otherwise None."""
    batch: list[tuple[Path, bytes, str | None]] = []
    for path in files:
        try:
            if not stat.S_ISREG(path.stat().st_mode):
                raise OSError("it is not a plain file")  # Reading a pipe or a device might never end.
            batch.append((path, read_within_limit(LocalFolder(path.parent), path.name), None))
        except OSError as error:
            batch.append((path, b"", f"the file cannot be read: {error.strerror or error}"))
        if len(batch) == BATCH_SIZE or sum(len(content) for _, content, _ in batch) > BATCH_FULL_AT_BYTES:
            yield batch
            batch = []
    if batch:
        yield batch
