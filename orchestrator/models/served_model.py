"""The code that runs when MLflow loads or serves a model: it hands a request's files to the model's `Grader`.

This file is copied into each model, so it must import nothing from ordsweep.
"""

import base64
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from mlflow.exceptions import MlflowException
from mlflow.models import set_model
from mlflow.pyfunc import PythonModel, PythonModelContext


class _Series(list):
    """The input values that are the slices of one volume."""


def _image_bytes(image: Any, limit: int) -> bytes:
    """Return an image file's bytes from one input value. Text is decoded as base64, and never read as a path or URL.

    The message of a ValueError is worded to follow "the image".
    """
    if not isinstance(image, str | bytes | bytearray | memoryview):
        raise ValueError("is missing: give a file's bytes, or base64 text")
    if len(image) > limit * (4 / 3 if isinstance(image, str) else 1):
        raise ValueError(f"is larger than the limit of {limit // 2**20} MB")
    if not isinstance(image, str):
        return bytes(image)
    text = "".join((image.partition(",")[2] if image.startswith("data:") else image).split())
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), altchars=b"-_", validate=True)
    except ValueError:
        raise ValueError("is text, but not base64. Paths and URLs are not read, so give the file's bytes.") from None


def _content(file: Any, limit: int) -> bytes | list[bytes]:
    return [_image_bytes(each, limit) for each in file] if isinstance(file, _Series) else _image_bytes(file, limit)


def _one_row_per_file(request: pd.DataFrame) -> pd.DataFrame:
    """Spread lists over rows. MLflow passes on {"inputs": {"image": [a, b, c]}} as one row, with the whole list."""
    listed = [name for name in request if any(isinstance(cell, list | np.ndarray) for cell in request[name])]
    if not listed or ("image" in request and "image" not in listed):
        return request
    try:
        return request.explode(listed, ignore_index=True)
    except ValueError:
        raise MlflowException.invalid_parameter_value(f"the lists of {listed} must have the same length") from None


def _rows_by_case(request: pd.DataFrame) -> dict[str, list[Any]]:
    cases: dict[str, list[Any]] = {}
    for number, row in enumerate(request.to_dict("records"), start=1):
        # The whole request is refused, because any of its cases might be graded without this file.
        if not (isinstance(case := row["case"], str) and case.strip()):
            raise MlflowException.invalid_parameter_value(f"file {number} needs the name of its `case`, as text")
        cases.setdefault(case, []).append(row)
    return cases


def _files_in(rows: Sequence[Mapping[str, Any]]) -> list[Any]:
    """Return the files of one case. The rows of one `series` count as one file."""
    files: dict[str | int, Any] = {}
    for number, row in enumerate(rows):
        if isinstance(series := row.get("series"), str) and series:
            files.setdefault(series, _Series()).append(row["image"])
        else:
            files[number] = row.get("image")
    return list(files.values())


class ServedModel(PythonModel):
    """Grades the files in the column `image` of a table. A model of cases also needs the column `case`.

    Each variable is a further column. The answer has a row for each case. One that cannot be graded gets an `error` in
    its own row only.
    """

    def load_context(self, context: PythonModelContext) -> None:
        file, code = Path(context.artifacts["description"]).with_name("grader.py"), dict[str, Any]()
        exec(compile(file.read_bytes(), file, "exec"), code)
        self._grader = code["Grader"].load(file.parent)

    def predict(self, context: Any, model_input: pd.DataFrame, params: dict[str, Any] | None = None) -> pd.DataFrame:
        if self._grader.pooling:
            by_name = _rows_by_case(_one_row_per_file(model_input))
            cells, index = list(by_name.values()), None
        else:
            is_filled = [not (isinstance(cell, list) and not cell) for cell in model_input.iloc[:, 0]]
            request = _one_row_per_file(model_input.loc[is_filled])
            cells, index = [[row] for row in request.to_dict("records")], request.index
        limits = self._grader.code["preprocessing"]
        limit = limits.MAX_FEATURES_BYTES if self._grader.settings.features else limits.MAX_FILE_BYTES
        rows = self._grader.grade(list(map(_files_in, cells)), partial(_content, limit=limit), cells)
        if self._grader.pooling:
            rows = [row | {"case": name} for row, name in zip(rows, by_name, strict=True)]
        return self._grader.table(rows, index)


set_model(ServedModel())
