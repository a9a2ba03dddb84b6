"""`ordsweep predict`: grade images or cases with the same code that runs when the model is served."""

import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from analysis.errors import InputError, abbreviate_list, explain_os_error, pluralize
from analysis.scoring.decisions import RULES
from analysis.studies.model_options import PredictOptions
from analysis.tables.csv_files import write_csv
from orchestrator.console import say, warn
from orchestrator.models.description import ModelDescription
from orchestrator.models.earlier_formats import load_grader, warn_of_earlier_referral
from orchestrator.models.image_files import existing_paths, in_batches, list_cases
from orchestrator.models.model_location import open_model_folder
from orchestrator.models.patient_answers import by_patient
from orchestrator.models.version_name import version_columns
from orchestrator.store.home import Home, PathLike
from trainables.data.files.atomic import atomic_write
from trainables.data.files.progress_bar import progress_bar
from trainables.data.formats.image_files import DICOM_EXTENSION, IMAGE_EXTENSION, hint_at_kind


@PredictOptions.as_keywords
def predict(
    uri: PathLike,
    images: PathLike | Iterable[PathLike],
    *,
    out: PathLike | None = None,
    cluster: PathLike | None = None,
    home: PathLike | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Grade files and folders of them, and return a table with a row for each image, or for each case.

    `case_pattern` says which files form a case. So does `case_column`, and then `images` is a table that lists them.
    A model with variables needs such a table too, with a column for each. With `group_pattern` or `group_column`, which
    name the patients, each patient gets one row, from their worst image.

    The answers are also written to the CSV file `out`, if that is given. An unreadable file raises nothing: its row has
    the reason in the column `error`.
    """
    chosen, paths = PredictOptions.parse(options), existing_paths(images)
    destination = None if out is None else _require_writable(Path(out).expanduser())
    if destination and destination.is_file() and destination.samefile(paths[0]):
        raise InputError(f"--out would overwrite the table of cases, {destination}. Choose another file.")
    with open_model_folder(uri, Home(home), cluster) as (folder, _):
        description, version = ModelDescription.read(folder), version_columns(folder)
        cases = list_cases(paths, chosen, description.intake)
        grader = load_grader(folder)
    rows, read_errors, unit = [], {}, grader.unit

    def read_all() -> Iterator[tuple[int, list[Any]]]:
        for row, case in enumerate(cases):
            contents, read_errors[row] = case.read(unit)
            yield row, contents

    with progress_bar(f"Grading {pluralize(len(cases), unit)}", len(cases)) as advance:
        for batch in in_batches(read_all()):
            rows += grader.grade(list(batch.values()), cells=[[cases[row].cells] for row in batch])
            advance(len(batch))
    table = grader.table(rows)
    names = [case.name for case in cases]
    if description.grades_cases:
        table["case"] = names
        table.insert(1, "files", [len(case.files) for case in cases])
    else:
        table.insert(0, "case" if unit == "case" else "file", names)
    errors = [case.naming_the_file(error) for case, error in zip(cases, table["error"].fillna(""), strict=True)]
    table["error"] = pd.Series([read_errors[row] or error or None for row, error in enumerate(errors)], dtype=object)
    warn_of_earlier_referral(description)
    if failed := int(table["error"].notna().sum()):
        warn(f"{pluralize(failed, unit)} could not be graded. The column `error` says why.")
    if doubtful := int(table["warning"].notna().sum()):
        warn(f"the grades of {pluralize(doubtful, unit)} should not be trusted. The column `warning` says why.")
    if chosen.group_column or chosen.group_pattern:
        table = by_patient(table, [str(case.patient) for case in cases], unit)
    elif description.kind != "score":
        _explain_unlikely_labels(table[table["error"].isna()], description.classes, description.rule, unit)
    table = table.assign(**version)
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


def _explain_unlikely_labels(graded: pd.DataFrame, classes: list[str], rule: str, unit: str) -> None:
    """Say if a label is not the most probable class, which a reader of the table would take for a mistake."""
    probabilities = graded[[f"p_{name}" for name in classes]].to_numpy(dtype=float)
    of_labels = probabilities[np.arange(len(graded)), graded["rank"].to_numpy(dtype=int)]
    if len(names := graded["case" if unit == "case" else "file"][of_labels < probabilities.max(axis=1)]):
        say(
            f"For {pluralize(len(names), unit)}, the label is not the most probable class: "
            f"{abbreviate_list(names, 3)}. The model's rule, {rule}, is this: {RULES[rule].description}."
        )


def _require_writable(path: Path) -> Path:
    """Return `path` if the table can be written there. This is checked first, since grading can take an hour."""
    is_image = IMAGE_EXTENSION.search(path.name) or DICOM_EXTENSION.search(path.name) or hint_at_kind(path.name)
    if path.is_dir() or is_image:
        raise InputError(f"--out names the CSV file to write, and {path} is a folder or an image")
    needed = [path, path.resolve().parent] if path.is_file() else [path if path.exists() else path.parent]
    if not all(os.access(each, os.W_OK) for each in needed):
        raise InputError(f"cannot write {path}: its folder is missing, or you lack permission to write there")
    return path
