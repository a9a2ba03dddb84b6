"""`ordsweep explain`: draw the parts of each image on which a model's grade rests."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from analysis.errors import InputError, explain_os_error, pluralize
from orchestrator.console import warn
from orchestrator.models.image_files import list_image_files, printable_path, read_image_file
from orchestrator.models.model_location import open_model_folder
from orchestrator.store.home import Home, PathLike
from trainables.data.files.atomic import atomic_write
from trainables.data.files.progress_bar import progress_bar

MAX_IMAGES, MAX_WINDOWS = 1000, 32
COLUMNS = ["file", "label", "picture", "peak_x", "peak_y", "largest_change", "warning", "error"]


def explain(
    uri: PathLike,
    images: PathLike | Iterable[PathLike],
    *,
    out: PathLike = "explanations",
    windows: int = 6,
    cluster: PathLike | None = None,
    home: PathLike | None = None,
) -> pd.DataFrame:
    """Write a picture for each image into the folder `out`, and return a table with a row for each.

    `peak_x` and `peak_y` are pixels of the image as the model takes it, after cropping and resizing.
    """
    files, folder = list_image_files(images), Path(out).expanduser()
    if len(files) > MAX_IMAGES:
        raise InputError(f"these are {len(files):,} images, and each takes seconds; the limit is {MAX_IMAGES:,}")
    if not 2 <= windows <= MAX_WINDOWS:
        raise InputError(f"--windows must be from 2 to {MAX_WINDOWS}, not {windows}")
    from orchestrator.models.explanation import draw_explanation, occlusion_map, peak_of
    from orchestrator.models.grading import load_grader
    from trainables.networks.placement import strict_float32

    with open_model_folder(uri, Home(home), cluster) as (model, model_name):
        grader = load_grader(model)
    with explain_os_error(f"cannot write to {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
    rows = []
    with progress_bar(f"Explaining {pluralize(len(files), 'image')}", len(files)) as advance, strict_float32():
        for path in files:
            content, error = read_image_file(path)
            row: dict[str, Any] = {"error": error} if error else grader.grade([[content]])[0]
            if "error" not in row:
                changes = occlusion_map(grader, pixels := grader.prepare([content])[0], windows)
                png = draw_explanation(pixels, changes, f"{printable_path(Path(path.name))}: graded {row['label']}")
                row["picture"] = printable_path(_write_picture(png, folder, path, model_name))
                row["peak_y"], row["peak_x"] = peak = peak_of(changes)
                row["largest_change"] = float(changes[peak])
            rows.append(row | {"file": printable_path(path)})
            advance(1)
    table = pd.DataFrame(rows, columns=COLUMNS).astype({"peak_x": "Int64", "peak_y": "Int64"})
    if failed := int(table["error"].notna().sum()):
        warn(f"{pluralize(failed, 'image')} could not be explained. The column `error` says why.")
    return table


def _write_picture(png: bytes, folder: Path, image: Path, model_name: str) -> Path:
    """Write the picture under a name that no other image or model shares."""
    mark = hashlib.sha256(os.fsencode(image.resolve()) + os.fsencode(model_name)).hexdigest()[:6]
    destination = folder / f"{image.stem[:60]}-explained-{mark}.png"
    with explain_os_error(f"cannot write {destination}"), atomic_write(destination) as draft:
        draft.write_bytes(png)
    return destination
