"""How the models of earlier releases differ from today's. Each runs its own copies of the source files.

Release 0.1.0 wrote format 1, which has no calibration, no appearance and no hashes of the images that it has seen.
Release 0.2.0 wrote format 2, which grades blank images, refers by its threshold alone, and has no hashes of pixels.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from analysis.errors import InputError
from analysis.scoring import calibration
from analysis.scoring.appearance import BLANK, UNFAMILIAR, is_blank
from orchestrator.console import warn
from orchestrator.models.description import ModelDescription
from orchestrator.models.grader import Grader, Program
from orchestrator.models.seen_images import SeenImages
from orchestrator.store.home import Home
from trainables.data.preprocessing import Preprocessing, UnreadableImage, decode
from trainables.trial import Trial

NULLABLE_COLUMNS = {"rank": "Int64", "refer": "boolean"}


def is_of_earlier_format(model: ModelDescription) -> bool:
    return model.format_version < 3


class EarlierGrader(Grader):
    """Grades with a model of format 1 or 2. Like `by_todays_rules`, it lets one of format 2 grade no blank image."""

    def __init__(self, description: dict[str, Any], code: Mapping[str, Any], network: Program) -> None:
        """Its own calibration.py has other functions. Today's gives the same numbers for what that one fitted."""
        super().__init__(ModelDescription(**description).model_dump(), {**code, "calibration": calibration}, network)

    def _open(self, content: Any) -> tuple[np.ndarray, bool]:
        pixels = self.code["preprocessing"].prepare(content, self.settings)
        return pixels[None], "appearance" in self.code and _is_blank_image(content, self.description["preprocessing"])

    def judge(self, images: np.ndarray, n_files: int) -> str | None:
        return super().judge(images[0], n_files)


def all_seen_images(model: Path, trials: list[Trial], home: Home, same_patients: bool | None) -> SeenImages | None:
    """Join the hashes that a model holds with those of the home's packed dataset. Return None if neither has any."""
    recorded, in_home = SeenImages.read(model), SeenImages.of_trials(trials, home)
    if recorded is None and in_home is None and same_patients is not False:
        raise InputError(
            "it is not known which images this model was trained on: models of release 0.1.0 do not list them, and "
            "this home lacks the packed dataset. Pack it again with `ordsweep data SWEEP_FILE`. Or, if all these "
            "images are of new patients, say so with --no-same-patients."
        )
    return recorded | in_home if recorded and in_home else recorded or in_home


def warn_of_earlier_referral(model: ModelDescription) -> None:
    if is_of_earlier_format(model) and model.calibration is not None and model.calibration.refer_from is not None:
        warn(
            "this model is of release 0.2.0. These answers follow today's rule for referral, but serving it would "
            "not. `ordsweep register NAME --alias champion` replaces it."
        )


def by_todays_rules(answers: pd.DataFrame, images: Sequence[bytes], model: ModelDescription) -> pd.DataFrame:
    """Correct what a served model of format 2 answered for these image files. Any other's answers stay as they are."""
    if not is_of_earlier_format(model) or "warning" not in answers:
        return answers
    answers, is_unfamiliar = answers.copy(), answers["warning"] == UNFAMILIAR
    if model.calibration is not None:
        answers.loc[is_unfamiliar, ["grade_low", "grade_high"]] = model.classes[0], model.classes[-1]
        if "refer" in answers:
            is_high = (answers["rank"] >= model.calibration.refer_from).fillna(False)
            answers.loc[is_unfamiliar | is_high, "refer"] = True
    blank = (answers["warning"] == BLANK) | np.array([_is_blank_image(each, model.preprocessing) for each in images])
    if blank.any():
        answers = answers.astype({name: kind for name, kind in NULLABLE_COLUMNS.items() if name in answers})
        answers.loc[blank] = None
        answers.loc[blank, "error"] = BLANK
    return answers


def _is_blank_image(image: bytes | np.ndarray, preprocessing: dict[str, Any]) -> bool:
    try:
        return is_blank(decode(image, Preprocessing(**preprocessing), set()))
    except UnreadableImage:
        return False
