"""The code that runs when MLflow loads or serves a model: it takes images and returns their classes.

This file is copied into each model, so it must import nothing from ordsweep.
"""

import base64
import hashlib
import importlib.util
import json
import sys
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, Self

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
        raise ValueError("is text, but not base64. Paths and URLs are not read, so give the file's bytes.") from None


def output_columns(description: dict[str, Any]) -> dict[str, str]:
    """Return MLflow's type for each column of the answer. Those that a model of 0.1.0 lacks come last."""
    probabilities = [] if description["kind"] == "score" else [f"p_{name}" for name in description["classes"]]
    columns = {"label": "string", "rank": "long", **dict.fromkeys(["expected_rank", *probabilities], "double")}
    columns["error"] = "string"
    if calibration := description["calibration"]:
        columns |= {"grade_low": "string", "grade_high": "string"}
        if calibration["refer_from"] is not None:
            columns |= {"referral_probability": "double", "refer": "boolean"}
    return columns | {"warning": "string"}


class Grader:
    """A network with the code that prepares its images and reads its outputs. `code` has those modules by name."""

    def __init__(self, description: dict[str, Any], code: Mapping[str, Any], network: Callable[..., Any]) -> None:
        self.description, self.code, self.network = description, code, network
        self.settings = code["preprocessing"].Preprocessing(**description["preprocessing"])

    @classmethod
    def load(cls, artifacts: Mapping[str, str]) -> Self:
        """Load a model's own files, whose paths are given by name."""
        description = json.loads(Path(artifacts["description"]).read_bytes())
        code = {name: _import_file(path) for name, path in artifacts.items() if path.endswith(".py")}
        try:
            network = torch.export.load(artifacts["program"]).module()
        except Exception as error:
            raise RuntimeError(
                f"torch {torch.__version__} cannot load this model, which torch {description['torch']} wrote. "
                "Install the model's requirements.txt, or rebuild the model from its weights with `ordsweep export`."
            ) from error
        return cls(description, code, network)

    def grade(self, images: list[Any], read: Callable[[Any], bytes | np.ndarray] | None = None) -> list[dict[str, Any]]:
        """Return a row for each image, with either its answer and the network's `outputs`, or an `error`.

        An image is a file's bytes or an array of pixels, or whatever `read` turns into one of these.
        """
        rows: list[dict[str, Any]] = [{} for _ in images]
        readable = {}
        for position, image in enumerate(images):
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # `prepare` has its own limit.
                    readable[position] = self.prepare(read(image) if read else image)
            except Exception as error:  # No error in one image may keep the others from being graded.
                rows[position]["error"] = f"the image {error}"
        if readable:
            outputs = self.run(torch.from_numpy(np.stack(list(readable.values()))))
            for (position, pixels), raw in zip(readable.items(), outputs, strict=True):
                verdict = self.judge(pixels)
                rows[position] = verdict if "error" in verdict else self._answer(raw, verdict["warning"])
        return rows

    def prepare(self, image: bytes | np.ndarray) -> np.ndarray:
        """Return the pixels that the network takes. Those of a blank image are all black."""
        decoded = self.code["preprocessing"].decode(image, self.settings, set())
        pixels = self.code["preprocessing"].fit(decoded, self.settings, set())
        return np.zeros_like(pixels) if self.code["appearance"].is_blank(decoded) else pixels

    def judge(self, pixels: np.ndarray) -> dict[str, Any]:
        """Return the `error` of a blank image, or else the image's `warning`, which is None if it looks familiar."""
        appearance = self.code["appearance"]
        warning = appearance.Appearance(**self.description["appearance"]).warning(pixels)
        return {"error" if warning == appearance.BLANK else "warning": warning}

    def run(self, pixels: torch.Tensor) -> np.ndarray:
        """Return the network's raw outputs for N x height x width x 3 pixels."""
        with torch.no_grad():
            return self.network(pixels).numpy()

    def interpret(self, raw: np.ndarray) -> Any:
        """Return the `Outputs` of decisions.py, which give each image's probabilities and expected rank."""
        kind, classes, cuts = (self.description[key] for key in ("kind", "classes", "cuts"))
        return self.code["decisions"].Outputs(kind, raw, len(classes), None if cuts is None else np.array(cuts))

    def _answer(self, raw: np.ndarray, warning: str | None) -> dict[str, Any]:
        if not np.isfinite(raw).all():
            return {"error": "the network's outputs for this image are not finite"}
        classes, outputs = self.description["classes"], self.interpret(raw[None])
        rank = int(self.code["decisions"].RULES[self.description["rule"]].decide(outputs)[0])
        answer = {"label": classes[rank], "rank": rank, "expected_rank": outputs.expected_ranks[0]}
        if self.description["kind"] != "score":
            answer |= {f"p_{name}": p for name, p in zip(classes, outputs.probabilities[0], strict=True)}
        return answer | {"warning": warning, "outputs": raw}


class ServedModel(PythonModel):
    """Grades the column `image` of a table. An image that cannot be graded gets an `error` in its own row only."""

    def load_context(self, context: PythonModelContext) -> None:
        self._grader = Grader.load(context.artifacts)
        fitted = self._grader.description["calibration"]
        self._calibration = fitted and self._grader.code["calibration"].Calibration(**fitted)

    def predict(self, context: Any, model_input: pd.DataFrame, params: dict[str, Any] | None = None) -> pd.DataFrame:
        # MLflow passes on the request {"inputs": {"image": [a, b, c]}} as one row, which holds the whole list.
        column = model_input["image"]
        if any(isinstance(cell, list | np.ndarray) for cell in column):
            column = column[[not (isinstance(cell, list) and not cell) for cell in column]].explode(ignore_index=True)
        images, columns = list(column), output_columns(self._grader.description)
        rows = [
            row | self._advice(row)
            for start in range(0, len(images), BATCH_SIZE)
            for row in self._grader.grade(images[start : start + BATCH_SIZE], _image_bytes)
        ]
        table = pd.DataFrame(
            {name: [row.get(name) for row in rows] for name in columns}, index=column.index, dtype=object
        )
        # If a row has no answer, pandas' nullable types make its values null in JSON, which does not allow NaN.
        types = NULLABLE_TYPES if table["error"].notna().any() else PLAIN_TYPES
        return table.astype({name: types[kind] for name, kind in columns.items() if kind in types})

    def _advice(self, row: dict[str, Any]) -> dict[str, Any]:
        """Return one image's range of grades, and whether to refer it, as far as the model was fitted for these."""
        if self._calibration is None or "error" in row:
            return {}
        classes, kind = self._grader.description["classes"], self._grader.description["kind"]
        is_unfamiliar = row["warning"] is not None
        answers = self._calibration.answers(row["outputs"][None], kind, np.array([row["rank"]]), is_unfamiliar)
        ends = {"grade_low": classes[answers.low[0]], "grade_high": classes[answers.high[0]]}
        if self._calibration.refer_from is None:
            return ends
        return ends | {"referral_probability": float(answers.risk[0]), "refer": bool(answers.refer[0])}


set_model(ServedModel())
