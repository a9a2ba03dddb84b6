"""`ordsweep export`: write a model to a folder that can be used without the registry."""

import shutil
from importlib.util import find_spec
from pathlib import Path

from analysis.errors import InputError
from orchestrator.console import say
from orchestrator.models import REPORT_FOLDER
from orchestrator.models.description import ModelDescription
from orchestrator.models.model_location import open_model_folder
from orchestrator.models.requirements import edit_requirements, installed_version
from orchestrator.store.home import Home, PathLike
from trainables.data.files.atomic import atomic_write, require_new_folder


def export(
    uri: PathLike,
    *,
    out: PathLike | None = None,
    onnx: bool = False,
    with_report: bool = False,
    cluster: PathLike | None = None,
    home: PathLike | None = None,
) -> Path:
    """Write an MLflow model for torch, or for onnxruntime, to the new folder `out`, and return the folder's path.

    The report that the version keeps is about the whole sweep, so it is written only `with_report`. A failed export
    leaves no partly written folder behind.
    """
    if onnx and not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise InputError("--onnx needs more libraries: pip install onnx onnxruntime onnxscript")
    with open_model_folder(uri, Home(home), cluster) as (model, name):
        description = ModelDescription.read(model)
        if description.onnx_hash:
            raise InputError(f"{uri} is an ONNX export. Copy the folder, or export the model that it was made of.")
        folder = Path(out or (f"{name}-onnx" if onnx else name)).expanduser().absolute()
        if folder.resolve().is_relative_to(model.resolve()):
            raise InputError(f"{folder} is inside the model. Choose another folder with --out.")
        if with_report and not (model / REPORT_FOLDER).is_dir():
            raise InputError(f"{uri} keeps no report. Leave out --with-report.")
        require_new_folder(folder)
        with atomic_write(folder) as draft:
            if onnx:
                from orchestrator.models.onnx_model import write_onnx

                write_onnx(draft, model, description)
            else:
                _copy(draft, model, description.torch)
            if with_report:
                shutil.copytree(model / REPORT_FOLDER, draft / REPORT_FOLDER)
    return folder


def _copy(folder: Path, model: Path, saved_with: str) -> None:
    without_report = shutil.ignore_patterns(REPORT_FOLDER)
    shutil.copytree(model, folder, ignore=without_report, copy_function=shutil.copyfile)  # The copies must be writable.
    edit_requirements(folder, r"\n[ -]*boto3\b.*", "")  # MLflow needs it only to fetch a model from S3.
    if saved_with != (installed := installed_version("torch")):
        from orchestrator.models.model_folder import trace_again

        say(f"The model was saved with torch {saved_with}. Rebuilding it from its weights for torch {installed}.")
        trace_again(folder, installed)
