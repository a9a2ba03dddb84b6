"""Put a model's folder together from its runs: the network, what lets it say when it is unsure, and the card."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from analysis.errors import InputError
from analysis.patients.scored_parts import GradedImages
from analysis.results import runs
from analysis.results.sweep_parts import validation_images
from orchestrator.console import warn
from orchestrator.registry.card import card_sections, whole_card
from orchestrator.registry.choosing import Choice
from orchestrator.registry.model_folder import ModelDescription, write_model
from orchestrator.registry.model_runs import ModelRuns
from orchestrator.registry.safeguards import CalibrationRequest, fit_appearance
from orchestrator.registry.seen_images import SeenImages, scored_hashes
from orchestrator.store.home import Home
from orchestrator.store.packed_datasets import groups_in
from orchestrator.store.run_files import WEIGHTS_FILE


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
    validation = validation_images(model, row, groups_in(home))
    if validation.graded.has_collapsed:
        cause = "when its runs were averaged" if model.is_ensemble else "when it was trained again"
        raise InputError(
            f"{row.title} collapsed {cause}: it gives all validation images the same class. "
            "Choose another run with --run."
        )
    outputs = validation.graded.outputs
    description = ModelDescription(
        classes=dataset.classes,
        kind=outputs.kind,
        rule=row.rule,
        cuts=None if outputs.cuts is None else outputs.cuts.tolist(),
        preprocessing=dataset.preprocessing,
        appearance=fit_appearance(model.trials[0], home),
    )
    if (seen := SeenImages.of_trials(model.trials, home)) is None:
        warn(
            f"the packed dataset of {row.dataset} was not found, so the model cannot record which images it has "
            "seen, or what they look like. `ordsweep evaluate` will recognise them only in a home that has that "
            "dataset."
        )
    elif description.appearance and not description.appearance.mean:
        warn(
            f"this home lacks the packed pixels of {row.dataset}, or it has too few training images, so the model "
            "will warn only of blank images, and not of unfamiliar ones."
        )
    with tempfile.TemporaryDirectory() as scratch:
        (weights := Path(scratch, WEIGHTS_FILE)).write_bytes(model.weights())
        if outputs.kind == "score" and request.identity(dataset.classes):
            warn(
                f"{row.method} gives no probabilities, so this model has no ranges and refers nobody. --method chooses "
                f"another."
            )
        elif request.images is not None:
            if seen is None:
                raise InputError("--calibrate-on has to leave out the study's images, so it needs that packed dataset")
            # The card measures the calibration on the study's test images, so none of them may be fitted on.
            to_leave_out = replace(seen, validation=seen.validation | scored_hashes(dataset, model.trials, home))
            write_model(draft := Path(scratch, "draft"), weights, description, "", None)
            images, hashes = request.images.grade(draft, to_leave_out)
            description.calibration = request.fit(images, dataset.classes)
            description.calibrated_on = request.images.name
            seen = replace(seen, validation=seen.validation | hashes)
        elif outputs.kind != "score":
            description.calibration = request.fit(_each_image_once(validation), dataset.classes)
        sections = card_sections(stored, choice, model, description, groups_in(home))
        write_model(folder, weights, description, whole_card(sections), seen)
    return sections


def _each_image_once(images: GradedImages) -> GradedImages:
    """Keep an image's first answer. An ensemble's members can share validation images, which must not count twice."""
    first = np.sort(np.unique(images.ids, return_index=True)[1])
    return GradedImages(
        images.ids[first], None if images.groups is None else images.groups[first], images.graded.take(first)
    )
