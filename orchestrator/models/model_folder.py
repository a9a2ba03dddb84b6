"""Write a trained network as an MLflow pyfunc model, which runs without ordsweep or Ray."""

import base64
import io
import json
import shutil
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from mlflow.models import Model, ModelSignature
from mlflow.pyfunc import save_model
from mlflow.types.schema import AnyType, ColSpec, Schema
from PIL import Image

from orchestrator.models import grader
from orchestrator.models.description import DESCRIPTION_FILE, ModelDescription, read_weights
from orchestrator.models.exported_program import example_images, export_program, export_programs, save_programs
from orchestrator.models.requirements import edit_requirements, requirements_of
from orchestrator.store.run_files import WEIGHTS_FILE
from trainables.training.ensemble import load_model


def json_text(record: dict[str, Any]) -> str:
    """Return JSON with one line for each key, so that a matrix does not take a line for each of its numbers."""
    lines = (f" {json.dumps(key)}: {json.dumps(value, ensure_ascii=False)}" for key, value in record.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"


def write_model(folder: Path, weights: bytes, description: ModelDescription, is_on_s3: bool = False) -> Path:
    """Write what the models for torch and for onnxruntime both have. Return the folder that their programs go into."""
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # MLflow warns about type hints, which users can do nothing about.
        (file := Path(scratch, DESCRIPTION_FILE)).write_text(json_text(description.model_dump(mode="json")), "utf-8")
        save_model(
            str(folder),
            python_model=str(Path(__file__).with_name("served_model.py")),
            artifacts={"description": str(file)},
            signature=_signature(description),
            input_example=_example_request(description),
            pip_requirements=requirements_of(description) + ["boto3"] * is_on_s3,
        )
    _remove_local_paths(folder / "MLmodel")
    if description.onnx_hash:  # MLflow always lists the whole of itself, although this part serves a folder.
        edit_requirements(folder, r"\bmlflow==", "mlflow-skinny==")
    (artifacts := folder / "artifacts").joinpath(WEIGHTS_FILE).write_bytes(weights)
    for name, module in (description.copied_modules | {"grader": grader}).items():
        shutil.copyfile(str(module.__file__), artifacts / f"{name}.py")
    return artifacts


def trace_again(folder: Path, version: str) -> None:
    """Trace a model's network with the installed torch. Its own code stays, and so do its answers."""
    description, artifacts = ModelDescription.read(folder), folder / "artifacts"
    network = load_model(weights := read_weights(folder))
    if (file := artifacts / "program.pt2").exists():  # The code of releases 0.1.0 and 0.2.0 loads this.
        traced = export_program(network, lambda count: example_images(count, description.settings))
        torch.export.save(traced.exported, file)
    else:
        save_programs(artifacts, export_programs(network, description), weights)
    stored = json.loads((file := artifacts / DESCRIPTION_FILE).read_bytes())
    file.write_text(json_text(stored | {"torch": version}), encoding="utf-8")
    edit_requirements(folder, r"\btorch==\S+", f"torch=={version}")


def _remove_local_paths(file: Path) -> None:
    """Remove the local paths that MLflow records in the MLmodel file, because a model may be given to strangers."""
    model = Model.load(file)
    flavor = model.flavors["python_function"]
    flavor["model_code_path"] = Path(flavor["model_code_path"]).name
    for artifact in flavor["artifacts"].values():
        artifact["uri"] = artifact["path"]
    model.save(file)


def _signature(description: ModelDescription) -> ModelSignature:
    # MLflow lets bytes pass as `string`. With `binary` it would refuse a whole request if one row were not base64,
    # and with `any` it cannot read a request in CSV.
    inputs = [] if description.only_variables else [ColSpec("string", "image")]
    if description.grades_cases:
        inputs.append(ColSpec("string", "case"))
    if description.settings.depth and not description.only_variables:
        inputs.append(ColSpec("string", "series", required=False))
    # A variable is `any` all the same. As a `string`, a null in JSON could arrive as the category "None", and as a
    # `double`, a column of whole numbers would be refused.
    inputs += [ColSpec(AnyType(), name) for name in description.example_cells]
    columns = grader.output_columns(description.model_dump())
    outputs = [ColSpec(kind, name, required=False) for name, kind in columns.items()]
    return ModelSignature(Schema([*inputs]), Schema([*outputs]))


def _example_request(description: ModelDescription) -> pd.DataFrame:
    """Return a request with one artificial file. The study's own files are not used, because they may be private."""
    if description.only_variables:
        return pd.DataFrame([description.example_cells])
    settings, file = description.settings, io.BytesIO()
    small = replace(settings, height=min(settings.height, 16), width=min(settings.width, 16))
    if settings.features:
        np.save(file, example_images(1, small).numpy())
    elif settings.depth:
        import nibabel

        file.write(nibabel.Nifti1Image(example_images(4, small)[..., 0].numpy().T, np.eye(4)).to_bytes())
    else:
        Image.fromarray(example_images(1, small)[0].numpy()).save(file, "PNG")
    request = pd.DataFrame([{"image": base64.b64encode(file.getvalue()).decode(), **description.example_cells}])
    return request.assign(case="a") if description.grades_cases else request
