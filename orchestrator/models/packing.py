"""Put a model's folder together from its runs: the network, what lets it say when it is unsure, and the card."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from analysis.clinical.fitting import Cases, cases_of_cell
from analysis.errors import InputError
from analysis.scoring.appearance import MIN_IMAGES
from analysis.scoring.calibration import Calibration
from analysis.scoring.predictions import Predictions
from analysis.scoring.samples import patients_of
from analysis.stored import runs
from analysis.studies.sweep_parts import scored_parts, validation_images
from orchestrator.models.card import card_sections, whole_card
from orchestrator.models.choosing import Choice
from orchestrator.models.members import ModelRuns
from orchestrator.models.model_folder import ModelDescription, write_model
from orchestrator.models.safeguards import CalibrationRequest
from orchestrator.models.seen_images import SeenImages, StudyPatients, scored_hashes
from orchestrator.store.home import Home
from orchestrator.store.packed_datasets import find_appearance
from orchestrator.store.run_files import WEIGHTS_FILE
from trainables.data.samples import PARTS


def pack_model(
    folder: Path,
    stored: runs.StoredSweep,
    choice: Choice,
    model: ModelRuns,
    home: Home,
    request: CalibrationRequest,
) -> list[str]:
    """Write the model to `folder`, and return the sections of its card."""
    row, dataset = choice.trial, stored.plan.datasets[choice.trial.dataset]
    validation = validation_images(model, row)
    if validation.has_collapsed:
        cause = "when its runs were averaged" if model.is_ensemble else "when it was trained again"
        raise InputError(
            f"{row.title} collapsed {cause}: it gives all validation images the same class. "
            "Choose another run with --run."
        )
    seen, appearance = SeenImages.of_trials(model.trials, home), find_appearance(home, dataset.fingerprint)
    if seen is None or appearance is None:
        raise InputError(
            "a model must know which images it has seen and what they look like, but this home lacks the packed "
            "dataset. `ordsweep data SWEEP_FILE` packs it again, and so does `ordsweep pull` for a cluster's sweep."
        )
    outputs = validation.interpreted
    if appearance.mean is None and request.targets.referral_rank(dataset.classes) is not None:
        raise InputError(f"a model that refers must know an unfamiliar image, which takes {MIN_IMAGES} training images")
    description = ModelDescription(
        classes=dataset.classes,
        kind=outputs.kind,
        rule=row.rule,
        cuts=None if outputs.cuts is None else outputs.cuts.tolist(),
        preprocessing=dataset.preprocessing,
        appearance=appearance,
        has_patients=dataset.group_leak is not None,
        has_dicom=dataset.has_dicom is not False,
    )
    with tempfile.TemporaryDirectory() as scratch:
        (weights := Path(scratch, WEIGHTS_FILE)).write_bytes(model.weights())
        if request.images is not None:
            if outputs.kind == "score":
                raise InputError(f"{row.method} gives no probabilities, so --calibrate-on has nothing to fit")
            # The card measures the calibration on the study's test images, so none of them may be fitted on.
            to_leave_out = replace(seen, validation=seen.validation | scored_hashes(dataset, model.trials, home))
            write_model(draft := Path(scratch, "draft"), weights, description, "", None)
            patients = StudyPatients.of_trials(model.trials, home, PARTS)
            images, hashes = request.images.grade(draft, to_leave_out, patients)
            description.calibration = request.fit(images, dataset.classes)
            description.calibrated_on = request.images.name
            seen = replace(seen, validation=seen.validation | hashes)
        elif outputs.kind != "score":
            description.calibration = _fit_on_validation(stored, choice, model, validation, request)
        sections = card_sections(stored, choice, model, description)
        write_model(folder, weights, description, whole_card(sections), seen)
    return sections


def _fit_on_validation(
    stored: runs.StoredSweep,
    choice: Choice,
    model: ModelRuns,
    validation: Predictions,
    request: CalibrationRequest,
) -> Calibration:
    classes = stored.plan.datasets[choice.trial.dataset].classes
    if model.is_ensemble:
        # An average is less confident than its members, so a temperature that suits them would make it worse.
        return request.fit(_each_image_once(validation), classes, 1.0 if model.validates_members_singly else None)

    def more_cases() -> Cases | None:
        """As in the report, the model's test patients are left out, since its card measures the threshold on them."""
        rank = request.targets.referral_rank(classes)
        parts = (validation_images(stored, trial) for trial in choice.cell)
        if rank is None or (cases := cases_of_cell(parts, rank)) is None:
            return None
        return cases.without(patients_of(scored_parts(model, [choice.trial])[0].load()))

    return request.fit(validation, classes, more_cases=more_cases)


def _each_image_once(images: Predictions) -> Predictions:
    """Keep an image's first answer. An ensemble's members can share validation images, which must not count twice."""
    first = np.sort(np.unique(images.ids, return_index=True)[1])
    return images.take(first)
