"""Fit a model's calibration, which gives its ranges of grades and its threshold for referral."""

import math

import numpy as np

from analysis.clinical.fitting import Cases, cases_of_cell, fit_calibration, images_needed
from analysis.errors import InputError, pluralize
from analysis.scoring.calibration import Calibration
from analysis.scoring.predictions import Predictions
from analysis.scoring.samples import patients_of
from analysis.stored.outputs import VALIDATION_FILE
from analysis.studies.options import Targets
from analysis.studies.sweep_parts import validation_images
from orchestrator.console import warn
from orchestrator.models.choosing import Choice
from orchestrator.models.grader import Grader
from orchestrator.models.grading import grade_sets
from orchestrator.models.labelled_sets import LabelledInput
from orchestrator.models.members import Members
from orchestrator.models.seen_images import SeenImages, StudyPatients, scored_hashes
from orchestrator.store.home import Home
from trainables.data.samples import PARTS


def fit_on_validation(members: Members, choice: Choice) -> Calibration:
    stored, classes, images = members.stored, members.dataset.classes, members.answers(VALIDATION_FILE)
    rank = choice.targets.referral_rank(classes)

    def more_cases() -> Cases | None:
        """As in the report, the model's test patients are left out, since its card measures the threshold on them."""
        if rank is None or members.is_ensemble:
            return None
        cases = cases_of_cell((validation_images(stored, trial) for trial in choice.cell), rank)
        return None if cases is None else cases.without(patients_of(members.answers(stored.scored_file)))

    # An ensemble's members can share validation images, which must not count twice.
    images = images.take(np.sort(np.unique(images.ids, return_index=True)[1]))
    # An average is less confident than its members, so a temperature that suits them would make it worse.
    temperature = 1.0 if members.validates_singly else None
    calibration = fit_calibration(
        images, patients_of(images), choice.targets, rank, temperature=temperature, more_cases=more_cases
    )
    _require_threshold(calibration, classes, f"the validation {members.dataset.unit}s")
    return calibration


def fit_on_given_images(
    given: LabelledInput, grader: Grader, members: Members, targets: Targets, seen: SeenImages, home: Home
) -> tuple[Calibration, frozenset[int]]:
    """Fit on the images of --calibrate-on. Also return the hashes of those that were used."""
    # The card measures the calibration on the study's test images, so none of them may be fitted on.
    to_leave_out = seen | SeenImages(validation=scored_hashes(members.dataset, members.trials, home))
    answers, account = grade_sets(
        given.sets, grader, to_leave_out, StudyPatients.of_trials(members.trials, home, PARTS)
    )
    reasons = "the model was trained, chosen or tested on them or their patients, or they cannot be used"
    if not answers:
        raise InputError(f"--calibrate-on: all the {grader.unit}s of {given.name} are left out, because {reasons}")
    images, classes = Predictions.joined(list(answers.values())), members.dataset.classes
    if n_left_out := len(account) - len(images.ids):
        warn(f"the calibration leaves out {pluralize(n_left_out, grader.unit)} of {given.name}, because {reasons}")
    calibration = fit_calibration(images, patients_of(images), targets, targets.referral_rank(classes))
    _require_threshold(calibration, classes, given.name)
    return calibration, frozenset().union(*account.hashes[account.reason.isna()])


def _require_threshold(calibration: Calibration, classes: list[str], source: str) -> None:
    """Raise an InputError if the model is to refer, but there were too few cases for its threshold."""
    if calibration.refer_from is None or calibration.sensitivity is None or calibration.cut_off is not None:
        return
    found, target = calibration.cut_off_patients, calibration.sensitivity
    lower = f", or ask for --sensitivity {math.floor(100 * found / (found + 1)) / 100:g}" if found else ""
    raise InputError(
        f"a threshold for a sensitivity of {target:g} needs {images_needed(target)} patients of grade "
        f"{classes[calibration.refer_from]} or higher, and there {'is' if found == 1 else 'are'} {found} in {source}. "
        f"Give `ordsweep register` more labelled images with --calibrate-on{lower}."
    )
