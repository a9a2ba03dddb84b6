"""Read and grade the labelled images that `ordsweep register --calibrate-on` names."""

from pathlib import Path

from analysis.errors import InputError, pluralize
from analysis.scoring.predictions import Predictions
from orchestrator.console import warn
from orchestrator.models.grader import RawOutputGrader
from orchestrator.models.grading import grade_set, require_known_patients
from orchestrator.models.labelled_sets import LabelledInput, read_labelled
from orchestrator.models.model_folder import ModelDescription
from orchestrator.models.seen_images import SeenImages, StudyPatients
from orchestrator.sweep.sweep_file import SweepLike
from trainables.settings import content_hash


class CalibrationImages:
    """The images are read anew for each model, because their labels have to be put on that model's scale."""

    def __init__(self, labelled: SweepLike, cache: Path, same_patients: bool | None) -> None:
        self._labelled, self._cache, self.name = labelled, cache, ""
        self._same_patients = same_patients

    def identity(self, classes: list[str]) -> str:
        sets = self._read(classes).sets_with(self._same_patients)
        return content_hash([(each.samples.to_json(), each.images.stamp, each.same_patients) for each in sets])

    def grade(
        self, model: Path, to_leave_out: SeenImages, patients: StudyPatients
    ) -> tuple[Predictions, frozenset[int]]:
        description, grader = ModelDescription.read(model), RawOutputGrader(model)
        require_known_patients(given := self._read(description.classes).sets_with(self._same_patients), patients)
        sets = [grade_set(each, grader, description, to_leave_out, patients) for each in given]
        reasons = "the model was trained, chosen or tested on them or their patients, or they cannot be used"
        if not (usable := [each.images for each in sets if each.images is not None]):
            raise InputError(f"--calibrate-on: all the images of {self.name} are left out, because {reasons}")
        if n_left_out := sum(len(each.left_out) for each in sets):
            warn(f"the calibration leaves out {pluralize(n_left_out, 'image')} of {self.name}, because {reasons}")
        joined = Predictions.joined(usable)
        return joined, frozenset().union(*(each.hashes for each in sets))

    def _read(self, classes: list[str]) -> LabelledInput:
        try:
            given = read_labelled(self._labelled, None, classes, self._cache)
        except InputError as error:
            raise InputError(f"--calibrate-on: {error}") from None
        self.name = given.name
        return given
