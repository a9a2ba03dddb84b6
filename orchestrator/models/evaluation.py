"""Make the `Study` of one finished model on labelled cases, with notes on what its scores leave out."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from analysis.clinical.fitting import meets_targets
from analysis.errors import abbreviate_list, raise_if_problems
from analysis.scoring.predictions import Predictions
from analysis.studies.case_picture import picture_of_case
from analysis.studies.from_parts import study_of_parts
from analysis.studies.options import ReportOptions
from analysis.studies.parts import Part
from analysis.studies.study import Study
from analysis.wording.findings import Finding, in_words
from orchestrator.models import grading
from orchestrator.models.earlier_formats import all_seen_images
from orchestrator.models.intake import Intake
from orchestrator.models.labelled_sets import LabelledInput, LabelledSet
from orchestrator.models.model_folder import ModelDescription
from orchestrator.models.seen_images import SeenImages, StudyPatients
from orchestrator.store.home import Home
from trainables.trial import Trial

# These are the reasons as the report's table of exclusions gives them, beside those of a dataset's format.
EXCLUSIONS = {
    grading.TRAINING: "the model was trained on it",
    grading.VALIDATION: "the model was chosen or calibrated on it",
    grading.SAME_PATIENT: "the model has seen its patient",
    grading.UNREADABLE: "it could not be graded",
    grading.DROPPED: "its row could not be used",
}


def study_of_model(
    model: Path,
    name: str,
    trials: list[Trial],
    given: LabelledInput,
    options: ReportOptions,
    same_patients: bool | None,
    home: Home,
) -> tuple[Study, pd.DataFrame]:
    """Grade the images with the model in this folder. Also return the table of those that are left out."""
    description, trial = ModelDescription.read(model), trials[0]
    intake = description.intake
    recognised = all_seen_images(model, trials, home, same_patients)
    patients = StudyPatients.of_trials(trials, home) if description.has_patients else StudyPatients()
    sets = {(each.dataset, each.part): each for each in given.with_same_patients(same_patients).sets}
    grader, seen = grading.load_grader(model), recognised or SeenImages()
    answers, account = grading.grade_sets(list(sets.values()), grader, seen, patients)
    accounts = {key: account[(account.dataset == key[0]) & (account.part == key[1])] for key in sets}
    if not answers:
        raise_if_problems([_why_nothing_is_left(sets[key], rows, intake) for key, rows in accounts.items()])
    left_out = account[account.reason.notna()].drop(columns="hashes").reset_index(drop=True)

    notes = [*given.notes, *([] if recognised else [Finding("seen_images_unknown")])]
    for key, labelled in sets.items():
        notes += _notes_on_set(labelled, answers.get(key), accounts[key], seen, intake)
    if len(left_out):
        notes.append(Finding("left_out_listed"))
    if recognised:
        notes.append(Finding("limits_of_recognition", kind=intake.file_kind))
    if trial.weights and not trial.pretrained:
        notes.append(Finding("own_starting_weights"))
    calibration, rank = description.calibration, options.targets.referral_rank(description.classes)
    if calibration and not meets_targets(calibration, options.targets, rank):
        notes.append(Finding("other_targets"))

    def find_pixels(dataset: str, part: str, ids: list[str]) -> list[np.ndarray]:
        labelled, pictures = sets[dataset, part], {}
        files = labelled.images.iterate()
        for case, n_files in labelled.file_counts.items():
            own = list(islice(files, n_files))
            if case in ids:
                images = grader.prepare(own, lambda file: file.read()[1])
                pictures[case] = picture_of_case(len(images), images.__getitem__)
        return [pictures[case] for case in ids]

    parts = [
        Part(dataset, trial.architecture, name, trial.split, part, partial(replace, graded), calibration=calibration)
        for (dataset, part), graded in answers.items()
    ]
    study = study_of_parts(
        f"{name} on {given.name}",
        parts,
        {dataset: description.classes for dataset, _ in sets},
        options,
        notes,
        exclusions={key: Counter(rows.reason.dropna().map(EXCLUSIONS)) for key, rows in accounts.items()},
        find_pixels=find_pixels if options.pictures and not description.settings.features else None,
        unit=intake.unit,
    )
    return study, left_out


def _count_left_out(labelled: LabelledSet, account: pd.DataFrame) -> list[Finding]:
    """Count a set's cases that are not scored. This is for the page, so it names none."""
    counts = Counter(account.reason.dropna())
    in_order = {reason: counts[reason] for reason in EXCLUSIONS if counts[reason]}
    return [Finding("left_out", set=labelled.title, counts=in_order)] if counts else []


def _why_nothing_is_left(labelled: LabelledSet, account: pd.DataFrame, intake: Intake) -> str:
    details = abbreviate_list(filter(None, account.detail), 3, "; ")
    counts = [in_words(each, unit=intake.unit) for each in _count_left_out(labelled, account)]
    return " ".join([f"no {intake.unit} is left to score.", *counts, details]).strip()


def _notes_on_set(
    labelled: LabelledSet, answers: Predictions | None, account: pd.DataFrame, seen: SeenImages, intake: Intake
) -> Iterator[Finding]:
    yield from _count_left_out(labelled, account)
    if answers is None:
        yield Finding("nothing_left", set=labelled.title)
        return
    if n_tested := sum(bool(hashes & seen.in_other_splits) for hashes in account.hashes[account.reason.isna()]):
        yield Finding("own_test_images", set=labelled.title, images=n_tested)
    if answers.is_unfamiliar is not None and (n_unfamiliar := int(answers.is_unfamiliar.sum())):
        yield Finding("unfamiliar_images", set=labelled.title, images=n_unfamiliar)
    (fewest, most), file_counts = intake.files_per_case or (1, 1), labelled.file_counts
    if n_unusual := sum(not fewest <= file_counts[case] <= most for case in answers.ids):
        yield Finding("other_number_of_files", set=labelled.title, cases=n_unusual, fewest=fewest, most=most)
    if absent := [intake.classes[rank] for rank in np.setdiff1d(range(len(intake.classes)), answers.labels)]:
        yield Finding("classes_not_scored", set=labelled.title, classes=absent)
    if labelled.samples.groups is None:
        yield Finding("no_patients_named", set=labelled.title)
