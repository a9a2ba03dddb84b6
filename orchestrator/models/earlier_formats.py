"""How the models of earlier releases differ from today's. Each runs its own copies of the source files.

Release 0.1.0 wrote format 1, which has no calibration, no appearance and no hashes of the images that it has seen.
Release 0.2.0 wrote format 2, which grades blank images, refers by its threshold alone, and has no hashes of pixels.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from analysis.errors import InputError
from analysis.scoring import calibration
from analysis.scoring.appearance import is_blank
from orchestrator.console import warn
from orchestrator.models.description import ModelDescription
from orchestrator.models.grader import Grader, Program
from orchestrator.store.home import Home
from trainables.data.preprocessing import Preprocessing, UnreadableImage, decode

if TYPE_CHECKING:  # These are slow to import, and `predict` does without them.
    from orchestrator.models.seen_images import SeenImages
    from trainables.trial import Trial


def load_grader(model: Path) -> Grader:
    """Load a model's own network, preprocessing and decision rule, so that it answers as it does when it is served."""
    kind = EarlierGrader if is_of_earlier_format(ModelDescription.read(model)) else Grader
    try:
        return kind.load(model / "artifacts")
    except RuntimeError as error:
        raise InputError(str(error)) from error


def is_of_earlier_format(model: ModelDescription) -> bool:
    return model.format_version < 3


class EarlierGrader(Grader):
    """Grades with a model of format 1 or 2. Unlike a served one of format 2, it grades no blank image."""

    def __init__(self, description: dict[str, Any], code: Mapping[str, Any], network: Program) -> None:
        """Its own calibration.py has other functions. Today's gives the same numbers for what that one fitted."""
        super().__init__(ModelDescription(**description).model_dump(), {**code, "calibration": calibration}, network)

    def _open(self, content: Any) -> tuple[np.ndarray, bool]:
        pixels = self.code["preprocessing"].prepare(content, self.settings)
        return pixels[None], "appearance" in self.code and _is_blank_image(content, self.description["preprocessing"])

    def judge(self, images: np.ndarray, n_files: int) -> str | None:
        return super().judge(images[0], n_files)


def all_seen_images(model: Path, trials: list["Trial"], home: Home, same_patients: bool | None) -> "SeenImages | None":
    """Join the hashes that a model holds with those of the home's packed dataset. Return None if neither has any."""
    from orchestrator.models.seen_images import SeenImages

    recorded, in_home = SeenImages.read(model), SeenImages.of_trials(trials, home)
    if recorded is None and in_home is None and same_patients is not False:
        raise InputError(
            "it is not known which images this model was trained on: models of release 0.1.0 do not list them, and "
            "this home lacks the packed dataset. Pack it again with `ordsweep data SWEEP_FILE`. Or, if all these "
            "images are of new patients, say so with --no-same-patients."
        )
    return recorded | in_home if recorded and in_home else recorded or in_home


def warn_of_earlier_referral(model: ModelDescription) -> None:
    refers = model.calibration is not None and model.calibration.refer_from is not None
    if refers and is_of_earlier_format(model) and not model.onnx_hash:  # An ONNX export is served with today's code.
        warn(
            "this model is of release 0.2.0. These answers follow today's rule for referral, but serving it would "
            "not. `ordsweep register NAME --alias champion` replaces it."
        )


def _is_blank_image(image: bytes | np.ndarray, preprocessing: dict[str, Any]) -> bool:
    try:
        return is_blank(decode(image, Preprocessing(**preprocessing), set()))
    except UnreadableImage:
        return False
