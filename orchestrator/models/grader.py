"""Grade images with a model's own network, preprocessing and decision rule, and keep the network's raw outputs."""

import io
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from mlflow.pyfunc import PythonModelContext
from PIL import Image

from analysis.errors import InputError
from orchestrator.models.model_folder import artifact_paths
from orchestrator.models.served_model import Grader
from trainables.networks.placement import strict_float32


class Answer(NamedTuple):
    rank: int
    raw: np.ndarray
    is_unfamiliar: bool


class RawOutputGrader(Grader):
    """Answers exactly as the served model does.

    The served model returns only probabilities. The temperature and `auc_codes` need the raw outputs.
    """

    def __init__(self, model: Path) -> None:
        try:
            self.load_context(PythonModelContext(artifact_paths(model), {}))
        except RuntimeError as error:
            raise InputError(str(error)) from error

    @strict_float32()
    def grade(self, images: list[bytes | np.ndarray]) -> list[Answer | str]:
        """Return each image's answer, or the reason why it has none. An image is a file's bytes or its pixels."""
        rows = self._grade_batch(list(map(as_file, images)))
        return [row.get("error") or Answer(row["rank"], row["raw"], row["warning"] is not None) for row in rows]

    @strict_float32()
    def served_row(self, image: bytes) -> dict[str, Any]:
        return self._grade_batch([image])[0]

    @strict_float32()
    def expected_ranks(self, pixels: torch.Tensor) -> np.ndarray:
        with torch.no_grad():
            return self._as_outputs(self._network(pixels).numpy()).expected_ranks

    def _result_row(self, raw: np.ndarray, warning: str | None) -> dict[str, Any]:
        grades_blanks = self._description["format_version"] < 3
        row = super()._result_row(raw, None if grades_blanks else warning)
        return row if "error" in row else row | {"raw": raw, "warning": warning}

    def _advice(self, raw: np.ndarray, rank: int, is_unfamiliar: bool) -> dict[str, Any]:
        return {}  # The report derives it from the raw outputs.


def as_file(image: bytes | np.ndarray) -> bytes:
    """Wrap pixels in a file that loses nothing, since a model takes only files."""
    if isinstance(image, bytes):
        return image
    Image.fromarray(image).save(file := io.BytesIO(), "PNG", compress_level=0)
    return file.getvalue()
