"""`ordsweep export`: a model as a folder that needs no registry."""

import shutil
import tempfile
from importlib.util import find_spec
from pathlib import Path

from analysis.errors import InputError
from orchestrator.commands.model_location import model_at
from orchestrator.console import say
from orchestrator.store.home import Home, PathLike
from orchestrator.store.run_files import WEIGHTS_FILE
from trainables.data.files.atomic import atomic_write


def export(
    uri: PathLike,
    *,
    out: PathLike | None = None,
    onnx: bool = False,
    cluster: PathLike | None = None,
    home: PathLike | None = None,
) -> Path:
    """Write a plain MLflow model, or an ONNX one, to the new folder `out`. It appears whole or not at all."""
    if onnx and not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise InputError("--onnx needs more libraries: pip install onnx onnxruntime onnxscript")
    with model_at(uri, Home(home), cluster) as (model, name):
        from orchestrator.registry.model_folder import CARD_FILE, Description, installed, write_model

        description = Description.of(model)
        folder = Path(out or name + "-onnx" * onnx).expanduser().absolute()
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise InputError(f"{folder} already exists. Choose another folder with --out.")
        if folder.resolve().is_relative_to(model.resolve()):
            raise InputError(f"{folder} is inside the model. Choose another folder with --out.")
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder.parent).close()  # This finds out now whether the folder can be written.
        except OSError as error:
            raise InputError(f"cannot write to {folder.parent}: {error.strerror}") from None
        weights = model / "artifacts" / WEIGHTS_FILE
        with atomic_write(folder) as draft:
            if onnx:
                from orchestrator.registry.onnx_model import write_onnx

                draft.mkdir()
                write_onnx(draft, weights, description)
                for file in (model / CARD_FILE, model / "artifacts/preprocessing.py"):
                    shutil.copy(file, draft)
            elif description.torch == installed("torch"):
                shutil.copytree(model, draft)
            else:
                say(f"It was traced under torch {description.torch}. Tracing its weights under {installed('torch')}.")
                write_model(draft, weights, description, (model / CARD_FILE).read_text(encoding="utf-8"), model)
    return folder
