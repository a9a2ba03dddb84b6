"""The packages that a model needs, which its requirements.txt and conda.yaml list."""

import re
from importlib import metadata
from pathlib import Path

from orchestrator.models.description import ModelDescription


def installed_version(name: str) -> str:
    """Return a package's version without a suffix such as "+cpu", which not every package index offers."""
    return metadata.version(name).partition("+")[0]


def requirements_of(description: ModelDescription) -> list[str]:
    settings = description.settings
    is_needed = {
        "pydicom": description.has_dicom,
        "imagecodecs": description.has_dicom or settings.deep_colour,
        "nibabel": settings.depth,
        "h5py": settings.features,
    }
    names = [
        "mlflow",
        "numpy",
        "pandas",
        "pillow",
        *(["onnxruntime"] if description.onnx_hash else ["torch", "safetensors"]),
    ]
    return [f"{name}=={installed_version(name)}" for name in [*names, *filter(is_needed.get, is_needed)]]


def edit_requirements(folder: Path, pattern: str, replacement: str) -> None:
    for file in (folder / "requirements.txt", folder / "conda.yaml"):
        file.write_text(re.sub(pattern, replacement, file.read_text("utf-8")), "utf-8")
