"""`ordsweep predict`: grade image files with the same code that runs when the model is served."""

import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from analysis.errors import InputError, abbreviate_list, explain_os_error, pluralize
from analysis.scoring.decisions import RULES
from analysis.tables.csv_files import write_csv
from orchestrator.console import say, warn
from orchestrator.models.image_files import in_batches, list_image_files, printable_path, read_image_file
from orchestrator.models.model_location import open_model_folder
from orchestrator.store.home import Home, PathLike
from trainables.data.files.atomic import atomic_write
from trainables.data.files.progress_bar import progress_bar
from trainables.data.formats.image_files import DICOM_EXTENSION, IMAGE_EXTENSION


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
    files = list_image_files(images)
    destination = None if out is None else _require_writable(Path(out).expanduser())
    with open_model_folder(uri, Home(home), cluster) as (folder, _):
        from mlflow.pyfunc import load_model

        from orchestrator.models.earlier_formats import by_todays_rules, warn_of_earlier_referral
        from orchestrator.models.model_folder import ModelDescription

        description = ModelDescription.read(folder)
        try:
            model: Any = load_model(str(folder), suppress_warnings=True)
        except RuntimeError as error:
            raise InputError(str(error)) from error
        tables, read_errors = [], {}

        def read_all() -> Iterator[tuple[int, bytes]]:
            for row, path in enumerate(files):
                content, read_errors[row] = read_image_file(path)
                yield row, content

        with progress_bar(f"Grading {pluralize(len(files), 'image')}", len(files)) as advance:
            for batch in in_batches(read_all()):
                contents = list(batch.values())
                answers = model.predict(pd.DataFrame({"image": contents}, dtype=object))
                tables.append(by_todays_rules(answers, contents, description))
                advance(len(batch))
    table = pd.concat(tables, ignore_index=True)
    table.insert(0, "file", list(map(printable_path, files)))
    table["error"] = pd.Series([read_errors[row] or error for row, error in enumerate(table["error"])], dtype=object)
    warn_of_earlier_referral(description)
    if failed := int(table["error"].notna().sum()):
        warn(f"{pluralize(failed, 'image')} could not be graded. The column `error` says why.")
    if "warning" in table and (doubtful := int(table["warning"].notna().sum())):
        warn(f"the grades of {pluralize(doubtful, 'image')} should not be trusted. The column `warning` says why.")
    if description.kind != "score":
        _explain_unlikely_labels(table[table["error"].isna()], description.classes, description.rule)
    if destination is not None:
        _write_whole(table, destination)
    return table


def _write_whole(table: pd.DataFrame, path: Path) -> None:
    """Write the table so that a failure, such as a full disk, leaves an earlier file as it was."""
    with explain_os_error(f"cannot write {path}"):
        if path.exists() and not path.is_file():  # A pipe or a device, such as /dev/stdout, cannot be replaced.
            write_csv(table, path)
            return
        with atomic_write(path.resolve()) as draft:
            write_csv(table, draft)
            if path.exists():
                shutil.copymode(path, draft)


def _explain_unlikely_labels(graded: pd.DataFrame, classes: list[str], rule: str) -> None:
    """Say if a label is not the most probable class, which a reader of the table would take for a mistake."""
    probabilities = graded[[f"p_{name}" for name in classes]].to_numpy(dtype=float)
    of_labels = probabilities[np.arange(len(graded)), graded["rank"].to_numpy(dtype=int)]
    if len(files := graded["file"][of_labels < probabilities.max(axis=1)]):
        say(
            f"For {pluralize(len(files), 'image')}, the label is not the most probable class: "
            f"{abbreviate_list(files, 3)}. The model's rule, {rule}, is this: {RULES[rule].description}."
        )


def _require_writable(path: Path) -> Path:
    """Return `path` if the table can be written there. This is checked first, since grading can take an hour."""
    if path.is_dir() or IMAGE_EXTENSION.search(path.name) or DICOM_EXTENSION.search(path.name):
        raise InputError(f"--out names the CSV file to write, and {path} is a folder or an image")
    needed = [path, path.resolve().parent] if path.is_file() else [path if path.exists() else path.parent]
    if not all(os.access(each, os.W_OK) for each in needed):
        raise InputError(f"cannot write {path}: its folder is missing, or you lack permission to write there")
    return path
