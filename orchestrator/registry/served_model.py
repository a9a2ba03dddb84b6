"""An image grader for MLflow. This file is copied into each model, and must import nothing of ordsweep."""

import base64
import binascii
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
LARGEST_IMAGE_BYTES = 500 * 2**20


def _module(path: str) -> ModuleType:
    """Under a name of its own, which can clash neither with the host's modules nor with another model's."""
    name = f"grader_{hashlib.sha256(Path(path).read_bytes()).hexdigest()[:16]}"
    if name not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location(name, path)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        exec(compile(Path(path).read_bytes(), path, "exec"), vars(sys.modules[name]))  # and leaves no __pycache__
    return sys.modules[name]


def _content(image: Any) -> bytes:
    """Text is base64 and nothing else: never a path or an address."""
    if not isinstance(image, str | bytes | bytearray | memoryview):
        raise ValueError("is missing: give a file's bytes, or base64 text")
    if len(image) > LARGEST_IMAGE_BYTES * (4 / 3 if isinstance(image, str) else 1):
        raise ValueError(f"is larger than the limit of {LARGEST_IMAGE_BYTES // 2**20} MB")
    if not isinstance(image, str):
        return bytes(image)
    text = "".join((image.partition(",")[2] if image.startswith("data:") else image).split())
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), altchars=b"-_", validate=True)
    except (binascii.Error, ValueError):
        raise ValueError("is text, but not base64. Paths and URLs are not read.") from None


class Grader(PythonModel):
    def load_context(self, context: PythonModelContext) -> None:
        self._description = json.loads(Path(context.artifacts["description"]).read_bytes())
        self._preprocessing = _module(context.artifacts["preprocessing"])
        self._decisions = _module(context.artifacts["decisions"])
        self._settings = self._preprocessing.Preprocessing(**self._description["preprocessing"])
        try:
            self._network = torch.export.load(context.artifacts["program"]).module()
        except Exception as error:
            raise RuntimeError(
                f"torch {torch.__version__} cannot load this program, which torch {self._description['torch']} wrote. "
                "Install the model's requirements, or trace it anew with `ordsweep export`."
            ) from error

    def predict(self, context: Any, model_input: pd.DataFrame, params: dict[str, Any] | None = None) -> pd.DataFrame:
        images, classes = list(model_input["image"]), self._description["classes"]
        rows = [row for start in range(0, len(images), BATCH_SIZE) for row in self._grade(images[start:][:BATCH_SIZE])]
        numbers = ["expected_rank", *(f"p_{name}" for name in classes if self._description["kind"] != "score")]
        table = pd.DataFrame(
            {name: [row.get(name) for row in rows] for name in ["label", "rank", *numbers, "error"]},
            index=model_input.index,
            dtype=object,
        )
        # Where a row has no answer, its cells must reach JSON as null and not as NaN.
        whole, real = ("Int64", "Float64") if table["error"].notna().any() else ("int64", "float64")
        return table.astype({"rank": whole} | dict.fromkeys(numbers, real))

    def _grade(self, images: list[Any]) -> list[dict[str, Any]]:
        rows: list[dict[str, Any]] = [{} for _ in images]
        readable = {}
        for place, image in enumerate(images):
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # `prepare` has its own limit
                    readable[place] = self._preprocessing.prepare(_content(image), self._settings)
            except Exception as error:  # whatever one image does, the others are answered
                rows[place]["error"] = f"the image {error}"
        if readable:
            with torch.no_grad():
                raw = self._network(torch.from_numpy(np.stack(list(readable.values())))).numpy()
            for place, outputs in zip(readable, raw, strict=True):
                rows[place] = self._answer(outputs)
        return rows

    def _answer(self, raw: np.ndarray) -> dict[str, Any]:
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
