"""Put a model's folder together from its runs: the network, and what lets it say when it is unsure."""

from pathlib import Path

from analysis.errors import InputError
from analysis.scoring.appearance import MIN_IMAGES
from analysis.stored.outputs import VALIDATION_FILE
from orchestrator.models.calibrating import fit_on_given_images, fit_on_validation
from orchestrator.models.choosing import Choice
from orchestrator.models.description import ModelDescription
from orchestrator.models.exported_program import export_programs, save_programs
from orchestrator.models.grader import Grader, torch_program
from orchestrator.models.labelled_sets import LabelledInput
from orchestrator.models.members import Members
from orchestrator.models.model_folder import write_model
from orchestrator.models.requirements import installed_version
from orchestrator.models.seen_images import SEEN_IMAGES_FILE, SeenImages
from orchestrator.store.home import Home
from orchestrator.store.packed_datasets import find_appearance, find_samples
from trainables.training.ensemble import load_model

COLUMNS_OF_FILES = {"image", "case", "series"}  # in a request


def pack_model(
    folder: Path, members: Members, choice: Choice, calibrate_on: LabelledInput | None, home: Home
) -> ModelDescription:
    """Write the model to `folder`. It is calibrated on its validation images, unless others are given."""
    row, dataset, validation = choice.trial, members.dataset, members.answers(VALIDATION_FILE)
    if validation.has_collapsed:
        cause = "when its runs were averaged" if members.is_ensemble else "when it was trained again"
        raise InputError(
            f"{row.title} collapsed {cause}: it gives all validation images the same class. "
            "Choose another run with --run."
        )
    seen, appearance = SeenImages.of_trials(members.trials, home), find_appearance(home, dataset.fingerprint)
    if seen is None or appearance is None or (samples := find_samples(home, dataset.fingerprint)) is None:
        raise InputError(
            "a model must know which images it has seen and what they look like, but this home lacks the packed "
            "dataset. `ordsweep data SWEEP_FILE` packs it again, and so does `ordsweep pull` for a cluster's sweep."
        )
    if appearance.mean is None and choice.targets.referral_rank(dataset.classes) is not None:
        raise InputError(
            f"a model that refers must know an unfamiliar image, which takes {MIN_IMAGES} training {dataset.unit}s"
        )
    if calibrate_on is not None and not validation.has_probabilities:
        raise InputError(f"{row.method} gives no probabilities, so --calibrate-on has nothing to fit")
    if taken := sorted(COLUMNS_OF_FILES.intersection(members.trials[0].variables or ())):
        raise InputError(
            f"a model takes its files by the column {taken[0]}, so no variable can have that name. Rename it."
        )
    network = load_model(weights := members.weights())
    description = ModelDescription(
        classes=dataset.classes,
        kind=validation.kind,
        rule=row.rule,
        cuts=None if validation.cuts is None else validation.cuts.tolist(),
        preprocessing=dataset.preprocessing,
        torch=installed_version("torch"),
        appearance=appearance,
        has_patients=dataset.group_leak is not None or bool(samples.named_cases),
        has_dicom=dataset.has_dicom is not False,
        files_per_case=samples.files_per_case,
        images_per_row=network.images_per_row,
        variables=list(network.variables),
        only_variables=bool(members.trials[0].only_variables),
    )
    if calibrate_on is None and validation.has_probabilities:
        description.calibration = fit_on_validation(members, choice)
    programs = export_programs(network, description)
    if calibrate_on is not None:
        modules = (torch_program(each.source, each.tensors) for each in programs.values())
        grader = Grader(description.model_dump(), description.copied_modules, *modules)
        description.calibration, hashes = fit_on_given_images(calibrate_on, grader, members, choice.targets, seen, home)
        description.calibrated_on = calibrate_on.name
        seen |= SeenImages(validation=hashes)
    artifacts = write_model(folder, weights, description, members.runs[0].info.artifact_uri.startswith("s3://"))
    save_programs(artifacts, programs, weights)
    seen.save(artifacts / SEEN_IMAGES_FILE)
    return description
