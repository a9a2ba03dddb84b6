"""`ordsweep explain`: show the images of each case, and the parts of an image, on which a model's grade rests."""

import hashlib
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from analysis.errors import InputError, explain_os_error, pluralize
from analysis.studies.model_options import CaseOptions
from analysis.tables.csv_files import csv_text
from orchestrator.console import warn
from orchestrator.models.description import ModelDescription
from orchestrator.models.earlier_formats import load_grader
from orchestrator.models.grader import Grader
from orchestrator.models.image_files import GivenCase, existing_paths, list_cases, printable_path
from orchestrator.models.intake import Intake
from orchestrator.models.model_location import open_model_folder
from orchestrator.models.version_name import version_columns
from orchestrator.store.home import Home, PathLike
from trainables.data.files.atomic import atomic_write
from trainables.data.files.progress_bar import progress_bar

MAX_CASES, MAX_WINDOWS = 1000, 32
COLUMNS = ["file", "label", "picture", "peak_x", "peak_y", "largest_change", "warning", "error"]
COLUMNS_OF_CASES = ["case", "label", "file", "position", "share", "shares", *COLUMNS[2:]]
NAMES_OF_IMAGES = {"picture": "{file}", "volume": "{file}, slice {position}", "features": "{file}, tile {position}"}


@CaseOptions.as_keywords
def explain(
    uri: PathLike,
    images: PathLike | Iterable[PathLike],
    *,
    out: PathLike = "explanations",
    windows: int = 6,
    cluster: PathLike | None = None,
    home: PathLike | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Write a picture for each image or case into the folder `out`, and return a table with a row for each.

    Files form cases as in `predict`. For a case, `file` and `position` give the picture, slice or tile that counts
    most, and the CSV file `shares` lists them all. `peak_x` and `peak_y` are pixels of that image as the model takes
    it, after cropping and resizing.
    """
    chosen, paths, folder = CaseOptions.parse(options), existing_paths(images), Path(out).expanduser()
    if not 2 <= windows <= MAX_WINDOWS:
        raise InputError(f"--windows must be from 2 to {MAX_WINDOWS}, not {windows}")
    from trainables.networks.placement import strict_float32

    with open_model_folder(uri, Home(home), cluster) as (model, model_name):
        intake, version = ModelDescription.read(model).intake, version_columns(model)
        if intake.only_variables:
            raise InputError("this model has only variables and looks at no image, so there is nothing to draw")
        cases, unit = list_cases(paths, chosen, intake), intake.unit
        if len(cases) > MAX_CASES:
            raise InputError(f"these are {len(cases):,} {unit}s, and each takes seconds; the limit is {MAX_CASES:,}")
        grader = load_grader(model)
    with explain_os_error(f"cannot write to {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
    rows = []
    with progress_bar(f"Explaining {pluralize(len(cases), unit)}", len(cases)) as advance, strict_float32():
        for case in cases:
            row = _explain_one(case, grader, intake, windows, folder / _name_of_files(case, model_name))
            rows.append(row | {"case" if unit == "case" else "file": case.name})
            advance(1)
    table = pd.DataFrame(rows, columns=COLUMNS_OF_CASES if unit == "case" else COLUMNS).assign(**version)
    if failed := int(table["error"].notna().sum()):
        warn(f"{pluralize(failed, unit)} could not be explained. The column `error` says why.")
    return table.astype({name: "Int64" for name in ("position", "peak_x", "peak_y") if name in table})


def _explain_one(case: GivenCase, grader: Grader, intake: Intake, windows: int, stem: Path) -> dict[str, Any]:
    """Write the case's files, whose paths start with `stem`, and return its row of the table."""
    from orchestrator.models.explanation import explain_case, peak_of
    from orchestrator.models.explanation_figure import draw_explanation

    contents, error = case.read(intake.unit)
    row: dict[str, Any] = {"error": error} if error else grader.grade([contents], cells=[[case.cells]])[0]
    if "error" in row:
        return {"error": case.naming_the_file(row["error"])}
    explanation, settings = explain_case(grader, contents, windows, [case.cells]), intake.settings
    counts = [len(grader.prepare([each])) if settings.features else settings.depth or 1 for each in contents]
    places = [(file, position) for file, count in zip(case.files, counts, strict=True) for position in range(count)]
    template = NAMES_OF_IMAGES[intake.file_kind]
    names = [template.format(file=printable_path(Path(file.path.name)), position=at) for file, at in places]
    title = f"{case.name[-80:] if intake.files_per_case else names[0]}: graded {row['label']}"
    row["picture"] = _write(draw_explanation(explanation, names, intake.classes, title), f"{stem}.png")
    if intake.files_per_case:
        shares = pd.DataFrame([(str(file), position) for file, position in places], columns=["file", "position"])
        shares = shares.assign(share=explanation.shares, expected_rank=explanation.ranks_alone).iloc[explanation.order]
        row |= shares.iloc[0].to_dict() | {"shares": _write(csv_text(shares).encode(), f"{stem}.csv")}
    if (changes := explanation.changes) is not None:
        row["peak_y"], row["peak_x"] = peak = peak_of(changes)
        row["largest_change"] = float(changes[peak])
    return row


def _name_of_files(case: GivenCase, model_name: str) -> str:
    """Return a name that no other case or model shares."""
    paths = b"\0".join(
        [*(os.fsencode(file.path.resolve()) for file in case.files), *map(os.fsencode, case.cells.values())]
    )
    mark = hashlib.sha256(paths + os.fsencode(model_name)).hexdigest()[:6]
    first = case.files[0]
    name = first.path.stem if case.name == str(first) else re.sub(r"[^\w+-]+", "-", case.name).strip("-")[-60:]
    return f"{name[:60]}-explained-{mark}"


def _write(content: bytes, path: str) -> str:
    with explain_os_error(f"cannot write {path}"), atomic_write(Path(path)) as draft:
        draft.write_bytes(content)
    return printable_path(Path(path))
