"""An MLflow pyfunc model that needs neither ordsweep nor Ray."""

import base64
import io
import json
import tempfile
import warnings
from importlib import metadata
from pathlib import Path
from typing import Any, Self

import pandas as pd
import torch
from mlflow.models import Model, ModelSignature
from mlflow.pyfunc import save_model
from mlflow.types.schema import AnyType, ColSpec, Schema
from PIL import Image
from pydantic import BaseModel

from analysis.errors import InputError, require_known_format
from analysis.scoring import decisions
from trainables.data import preprocessing
from trainables.training.exported_program import example_pixels, export_program
from trainables.training.network import Network

FORMAT_VERSION = 1
DESCRIPTION_FILE, CARD_FILE = "grader.json", "MODEL_CARD.md"
REQUIREMENTS = ["mlflow", "numpy", "pandas", "pillow", "torch"]


class Description(BaseModel):
    """All that a network's raw outputs need around them."""

    format_version: int = FORMAT_VERSION
    classes: list[str]
    kind: decisions.OutputKind
    rule: str
    cuts: list[float] | None
    preprocessing: dict[str, Any]
    torch: str = ""  # the version that traced the program

    @classmethod
    def of(cls, model: Path) -> Self:
        try:
            stored = json.loads((model / "artifacts" / DESCRIPTION_FILE).read_bytes())
        except (OSError, ValueError):
            raise InputError(f"this is not a model of ordsweep's: it has no artifacts/{DESCRIPTION_FILE}") from None
        require_known_format(stored.get("format_version"), FORMAT_VERSION, "This model")
        return cls.model_validate(stored)

    @property
    def size(self) -> tuple[int, int]:
        return self.preprocessing["height"], self.preprocessing["width"]


def installed(name: str) -> str:
    return metadata.version(name).partition("+")[0]  # torch+cpu is not on every index


def write_model(folder: Path, weights: Path, description: Description, card: str, sources: Path | None = None) -> None:
    """`sources` is an earlier model's folder, whose own preprocessing and rules are then kept."""
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # MLflow's advice on type hints, which is not for our users
        files = {"program": Path(scratch, "program.pt2"), "description": Path(scratch, DESCRIPTION_FILE)}
        network = Network.from_safetensors(weights.read_bytes())
        torch.export.save(export_program(network, description.size), files["program"])
        traced = description.model_copy(update={"torch": installed("torch")})
        files["description"].write_text(traced.model_dump_json(indent=1), encoding="utf-8")
        for name, module in {"preprocessing": preprocessing, "decisions": decisions}.items():
            files[name] = sources / "artifacts" / f"{name}.py" if sources else Path(str(module.__file__))
        save_model(
            str(folder),
            python_model=str(Path(__file__).with_name("served_model.py")),
            artifacts={name: str(path) for name, path in (files | {"weights": weights}).items()},
            signature=_signature(description),
            input_example=pd.DataFrame({"image": [_example_image(description.size)]}),
            # boto3, since MLflow fetches a model from S3 with it.
            pip_requirements=[f"{name}=={installed(name)}" for name in REQUIREMENTS] + ["boto3"],
        )
    (folder / CARD_FILE).write_text(card, encoding="utf-8")
    _forget_origins(folder / "MLmodel")


def _forget_origins(file: Path) -> None:
    """MLflow notes the folders from which it copied, and a model is passed on to strangers."""
    model = Model.load(file)
    flavor = model.flavors["python_function"]
    flavor["model_code_path"] = Path(flavor["model_code_path"]).name
    for artifact in flavor["artifacts"].values():
        artifact["uri"] = artifact["path"]
    model.save(file)


def _signature(description: Description) -> ModelSignature:
    probabilities = [] if description.kind == "score" else [f"p_{name}" for name in description.classes]
    columns = {"label": "string", "rank": "long", **dict.fromkeys(["expected_rank", *probabilities], "double")}
    return ModelSignature(
        # Not `binary`, with which MLflow would refuse a whole request for one row that is not base64.
        Schema([ColSpec(AnyType(), "image")]),
        Schema([ColSpec(kind, name, required=False) for name, kind in (columns | {"error": "string"}).items()]),
    )


def _example_image(size: tuple[int, int]) -> str:
    """Made up, since a study's own images may be private."""
    file = io.BytesIO()
    Image.fromarray(example_pixels(1, (min(size[0], 16), min(size[1], 16)))[0].numpy()).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()
