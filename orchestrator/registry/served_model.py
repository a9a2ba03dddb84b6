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
from mlflow.pyfunc.model import PythonModel, PythonModelContext
from PIL import Image

BATCH_SIZE = 64
MAX_IMAGE_BYTES = 500 * 2**20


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


class Grader(PythonModel):
    """Grades the column `image` of a table. An image that cannot be graded gets an `error` in its own row only."""

    def load_context(self, context: PythonModelContext) -> None:
        self._description = json.loads(Path(context.artifacts["description"]).read_bytes())
        self._preprocessing = _import_file(context.artifacts["preprocessing"])
        self._decisions = _import_file(context.artifacts["decisions"])
        self._settings = self._preprocessing.Preprocessing(**self._description["preprocessing"])
        try:
            self._network = torch.export.load(context.artifacts["program"]).module()
        except Exception as error:
            raise RuntimeError(
                f"torch {torch.__version__} cannot load this model, which torch {self._description['torch']} wrote. "
                "Install the model's requirements.txt, or rebuild the model from its weights with `ordsweep export`."
            ) from error

    def predict(self, context: Any, model_input: pd.DataFrame, params: dict[str, Any] | None = None) -> pd.DataFrame:
        images, classes = list(model_input["image"]), self._description["classes"]
        rows = [
            row for start in range(0, len(images), BATCH_SIZE) for row in self._grade_batch(images[start:][:BATCH_SIZE])
        ]
        float_columns = ["expected_rank", *(f"p_{name}" for name in classes if self._description["kind"] != "score")]
        table = pd.DataFrame(
            {name: [row.get(name) for row in rows] for name in ["label", "rank", *float_columns, "error"]},
            index=model_input.index,
            dtype=object,
        )
        # If a row has no answer, pandas' nullable types make its values null in JSON, which does not allow NaN.
        int_type, float_type = ("Int64", "Float64") if table["error"].notna().any() else ("int64", "float64")
        return table.astype({"rank": int_type} | dict.fromkeys(float_columns, float_type))

    def _grade_batch(self, images: list[Any]) -> list[dict[str, Any]]:
        rows: list[dict[str, Any]] = [{} for _ in images]
        readable = {}
        for position, image in enumerate(images):
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # `prepare` has its own limit.
                    readable[position] = self._preprocessing.prepare(_image_bytes(image), self._settings)
            except Exception as error:  # No error in one image may keep the others from being graded.
                rows[position]["error"] = f"the image {error}"
        if readable:
            with torch.no_grad():
                raw = self._network(torch.from_numpy(np.stack(list(readable.values())))).numpy()
            for position, outputs in zip(readable, raw, strict=True):
                rows[position] = self._result_row(outputs)
        return rows

    def _result_row(self, raw: np.ndarray) -> dict[str, Any]:
        """Turn the network's raw outputs for one image into that image's row of the result."""
        if not np.isfinite(raw).all():
            return {"error": "the network's outputs for this image are not finite"}
        kind, classes, rule, cuts = (self._description[key] for key in ("kind", "classes", "rule", "cuts"))
        outputs = self._decisions.Outputs(kind, raw[None], len(classes), None if cuts is None else np.array(cuts))
        rank = int(self._decisions.RULES[rule].decide(outputs)[0])
        answer = {"label": classes[rank], "rank": rank, "expected_rank": outputs.expected_ranks[0]}
        if kind != "score":
            answer |= {f"p_{name}": p for name, p in zip(classes, outputs.probabilities[0], strict=True)}
        return answer


set_model(Grader())
