"""What a model's folder says about it. Reading that needs neither torch nor MLflow."""

import json
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from pydantic import BaseModel

from analysis.errors import InputError, explain_os_error, require_known_format
from analysis.scoring import appearance, calibration, decisions
from analysis.scoring.appearance import Appearance
from analysis.scoring.calibration import FORMAT_VERSION, Calibration
from orchestrator.models.intake import Intake
from trainables.data import feature_files, preprocessing, variables, volumes
from trainables.data.preprocessing import Preprocessing
from trainables.data.variables import Variable

DESCRIPTION_FILE, CARD_FILE = "grader.json", "MODEL_CARD.md"


class ModelDescription(BaseModel):
    """What a model needs besides its network: how to prepare an image, and how to turn raw outputs into a class."""

    format_version: int = FORMAT_VERSION
    classes: list[str]
    kind: decisions.OutputKind
    rule: str
    cuts: list[float] | None
    preprocessing: dict[str, Any]
    torch: str = ""  # the version of torch that exported the network
    onnx_hash: str | None = None  # that of model.onnx, if onnxruntime runs the network
    calibration: Calibration | None = None
    calibrated_on: str | None = None  # the name of the user's images; None for the validation images
    appearance: Appearance | None = None
    has_patients: bool = True  # whether its study named patients or cases, which earlier formats do not say
    has_dicom: bool = True  # whether its study had DICOM files, or may have had
    files_per_case: tuple[int, int] | None = None  # the fewest and the most in its study; None for single images
    images_per_row: int = 1  # how many images give one row of features: a volume's depth, for a 3D trunk
    variables: list[Variable] = []  # An ensemble has those of each member in turn.
    only_variables: bool = False  # whether it looks at no image

    @classmethod
    def read(cls, model: Path) -> Self:
        """Read the description in a model's folder. Raise an InputError if ordsweep cannot use the model."""
        try:
            stored = json.loads((model / "artifacts" / DESCRIPTION_FILE).read_bytes())
        except (OSError, ValueError):
            raise InputError(f"ordsweep did not make this model: it has no artifacts/{DESCRIPTION_FILE}") from None
        require_known_format(stored.get("format_version"), FORMAT_VERSION, "This model")
        return cls.model_validate(stored)

    @property
    def copied_modules(self) -> dict[str, ModuleType]:
        """The source files that the model carries, by the names of their artifacts."""
        optional = {
            "calibration": (calibration, self.calibration),
            "appearance": (appearance, self.appearance),
            "volumes": (volumes, self.settings.depth),
            "feature_files": (feature_files, self.settings.features),
            "variables": (variables, self.variables or None),
        }
        needed = {name: module for name, (module, use) in optional.items() if use is not None}
        return {"preprocessing": preprocessing, "decisions": decisions, **needed}

    @property
    def settings(self) -> Preprocessing:
        return Preprocessing(**self.preprocessing)

    @property
    def grades_cases(self) -> bool:
        """Whether it pools the images of a case, which may be pictures, a volume's slices or the features of tiles."""
        return self.files_per_case is not None and not self.only_variables

    @property
    def example_cells(self) -> dict[str, Any]:
        """A usual value of each variable, by its name and in the order of the sweep file."""
        return {
            each.name: next(iter(each.categories), None) if each.is_category else float(f"{sum(each.means):.3g}")
            for each in self.variables
        }

    @property
    def intake(self) -> Intake:
        return Intake(self.classes, self.settings, self.files_per_case, tuple(self.example_cells), self.only_variables)


def read_weights(model: Path) -> bytes:
    with explain_os_error("cannot read the model's weights"):
        return (model / "artifacts" / "weights.safetensors").read_bytes()
