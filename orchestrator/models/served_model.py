"""The code that runs when MLflow loads or serves a model: it takes images and returns their classes.

This file is copied into each model, so it must import nothing from ordsweep.
"""

import base64
import hashlib
import importlib.util
import json
import sys
import warnings
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd
import torch
from mlflow.models import set_model
from mlflow.pyfunc import PythonModel, PythonModelContext
from PIL import Image

BATCH_SIZE = 64
MAX_IMAGE_BYTES = 500 * 2**20
PLAIN_TYPES = {"long": "int64", "double": "float64", "boolean": "bool"}
NULLABLE_TYPES = {"long": "Int64", "double": "Float64", "boolean": "boolean"}


def _import_file(path: str) -> ModuleType:
    """Import a Python file under a name made from its hash.

    That name cannot clash with the host program's modules, or with another model's version of the same file.
    """
    name = f"grader_{hashlib.sha256(Path(path).read_bytes()).hexdigest()[:16]}"
    if name not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location(name, path)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        # Unlike a normal import, `exec` leaves no __pycache__ in the model's folder.
        exec(compile(Path(path).read_bytes(), path, "exec"), vars(sys.modules[name]))
    return sys.modules[name]


def _image_bytes(image: Any) -> bytes:
    """Return an image file's bytes from one input value. Text is decoded as base64, and never read as a path or URL.

    The message of a ValueError is worded to follow "the image".
    """
    if not isinstance(image, str | bytes | bytearray | memoryview):
        raise ValueError("is missing: give a file's bytes, or base64 text")
    if len(image) > MAX_IMAGE_BYTES * (4 / 3 if isinstance(image, str) else 1):
        raise ValueError(f"is larger than the limit of {MAX_IMAGE_BYTES // 2**20} MB")
    if not isinstance(image, str):
        return bytes(image)
    text = "".join((image.partition(",")[2] if image.startswith("data:") else image).split())
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), altchars=b"-_", validate=True)
    except ValueError:
        raise ValueError("is text, but not base64. Paths and URLs are not read.") from None


def output_columns(description: dict[str, Any]) -> dict[str, str]:
    """Return MLflow's type for each column of the answer. Those that a model of 0.1.0 lacks come last."""
    probabilities = [] if description["kind"] == "score" else [f"p_{name}" for name in description["classes"]]
    columns = {"label": "string", "rank": "long", **dict.fromkeys(["expected_rank", *probabilities], "double")}
    columns["error"] = "string"
    if calibration := description.get("calibration"):
        columns |= {"grade_low": "string", "grade_high": "string"}
        if calibration["refer_from"] is not None:
            columns |= {"referral_probability": "double", "refer": "boolean"}
    return columns | ({"warning": "string"} if description.get("appearance") else {})


class Grader(PythonModel):
    """Grades the column `image` of a table. An image that cannot be graded gets an `error` in its own row only."""

    def load_context(self, context: PythonModelContext) -> None:
        self._description = json.loads(Path(context.artifacts["description"]).read_bytes())
        self._preprocessing = _import_file(context.artifacts["preprocessing"])
        self._decisions = _import_file(context.artifacts["decisions"])
        self._settings = self._preprocessing.Preprocessing(**self._description["preprocessing"])
        self._calibration = self._appearance = None
        if fitted := self._description.get("calibration"):
            self._calibration = _import_file(context.artifacts["calibration"]).Calibration(**fitted)
        if fitted := self._description.get("appearance"):
            self._looks = _import_file(context.artifacts["appearance"])
            self._appearance = self._looks.Appearance(**fitted)
        try:
            self._network = torch.export.load(context.artifacts["program"]).module()
        except Exception as error:
            raise RuntimeError(
                f"torch {torch.__version__} cannot load this model, which torch {self._description['torch']} wrote. "
                "Install the model's requirements.txt, or rebuild the model from its weights with `ordsweep export`."
            ) from error

    def predict(self, context: Any, model_input: pd.DataFrame, params: dict[str, Any] | None = None) -> pd.DataFrame:
        # MLflow passes on the request {"inputs": {"image": [a, b, c]}} as one row, which holds the whole list.
        column = model_input["image"]
        if any(isinstance(cell, list | np.ndarray) for cell in column):
            column = column[[not (isinstance(cell, list) and not cell) for cell in column]].explode(ignore_index=True)
        images, columns = list(column), output_columns(self._description)
        rows = [
            row for start in range(0, len(images), BATCH_SIZE) for row in self._grade_batch(images[start:][:BATCH_SIZE])
        ]
        table = pd.DataFrame(
            {name: [row.get(name) for row in rows] for name in columns}, index=column.index, dtype=object
        )
        # If a row has no answer, pandas' nullable types make its values null in JSON, which does not allow NaN.
        types = NULLABLE_TYPES if table["error"].notna().any() else PLAIN_TYPES
        return table.astype({name: types[kind] for name, kind in columns.items() if kind in types})

    def prepare(self, image: Any) -> np.ndarray:
        """Return the pixels that the network takes for one input value. Those of a blank image are all black."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # The preprocessing has its own limit.
            if self._appearance is None or self._description["format_version"] < 3:  # Their code has no `decode`.
                return self._preprocessing.prepare(_image_bytes(image), self._settings)
            decoded = self._preprocessing.decode(_image_bytes(image), self._settings, set())
        pixels = self._preprocessing.fit(decoded, self._settings, set())
        return np.zeros_like(pixels) if self._looks.is_blank(decoded) else pixels

    def _grade_batch(self, images: list[Any]) -> list[dict[str, Any]]:
        rows: list[dict[str, Any]] = [{} for _ in images]
        readable = {}
        for position, image in enumerate(images):
            try:
                readable[position] = self.prepare(image)
            except Exception as error:  # No error in one image may keep the others from being graded.
                rows[position]["error"] = f"the image {error}"
        if readable:
            with torch.no_grad():
                raw = self._network(torch.from_numpy(np.stack(list(readable.values())))).numpy()
            for (position, pixels), outputs in zip(readable.items(), raw, strict=True):
                rows[position] = self._result_row(outputs, self._appearance and self._appearance.warning(pixels))
        return rows

    def _result_row(self, raw: np.ndarray, warning: str | None) -> dict[str, Any]:
        """Turn the network's raw outputs for one image into that image's row of the result."""
        if warning and warning == self._looks.BLANK:
            return {"error": warning}
        if not np.isfinite(raw).all():
            return {"error": "the network's outputs for this image are not finite"}
        kind, classes, rule = (self._description[key] for key in ("kind", "classes", "rule"))
        outputs = self._as_outputs(raw[None])
        rank = int(self._decisions.RULES[rule].decide(outputs)[0])
        answer = {"label": classes[rank], "rank": rank, "expected_rank": outputs.expected_ranks[0]}
        if kind != "score":
            answer |= {f"p_{name}": p for name, p in zip(classes, outputs.probabilities[0], strict=True)}
        return answer | self._advice(raw, rank, is_unfamiliar=warning is not None) | {"warning": warning}

    def _as_outputs(self, raw: np.ndarray) -> Any:
        kind, classes, cuts = (self._description[key] for key in ("kind", "classes", "cuts"))
        return self._decisions.Outputs(kind, raw, len(classes), None if cuts is None else np.array(cuts))

    def _advice(self, raw: np.ndarray, rank: int, is_unfamiliar: bool) -> dict[str, Any]:
        """Return one image's range of grades, and whether to refer it, as far as the model was fitted for these."""
        if self._calibration is None:
            return {}
        classes = self._description["classes"]
        answers = self._calibration.answers(raw[None], self._description["kind"], np.array([rank]), is_unfamiliar)
        ends = {"grade_low": classes[answers.low[0]], "grade_high": classes[answers.high[0]]}
        if self._calibration.refer_from is None:
            return ends
        return ends | {"referral_probability": float(answers.risk[0]), "refer": bool(answers.refer[0])}


set_model(Grader())
