"""Make the `Study` of finished models on the same labelled cases, with notes on what their scores leave out."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from analysis.clinical.fitting import meets_targets
from analysis.errors import InputError, abbreviate_list, raise_if_problems
from analysis.scoring.predictions import Predictions
from analysis.studies.case_picture import picture_of_case
from analysis.studies.from_parts import study_of_parts
from analysis.studies.options import ReportOptions
from analysis.studies.parts import Part
from analysis.studies.study import Study
from analysis.wording.findings import Finding, in_words
from orchestrator.models import grading
from orchestrator.models.description import ModelDescription, read_weights
from orchestrator.models.earlier_formats import all_seen_images, load_grader
from orchestrator.models.grader import Grader
from orchestrator.models.intake import Intake
from orchestrator.models.labelled_sets import LabelledInput, LabelledSet
from orchestrator.models.seen_images import SeenImages, StudyPatients
from orchestrator.store.home import Home
from trainables.training.weights_header import read_trials
from trainables.trial import Trial

# These are the reasons as the report's table of exclusions gives them, beside those of a dataset's format. If two
# models have different reasons to leave a case out, the earlier one counts.
EXCLUSIONS = {
    grading.TRAINING: "{model} was trained on it",
    grading.VALIDATION: "{model} was chosen or calibrated on it",
    grading.SAME_PATIENT: "{model} has seen its patient",
    grading.UNREADABLE: "it could not be graded",
    grading.DROPPED: "its row could not be used",
}
SetKey = tuple[str, str]  # a dataset and a part


@dataclass(frozen=True, eq=False)
class Model:
    """A finished model in a local folder."""

    folder: Path
    name: str

    @cached_property
    def description(self) -> ModelDescription:
        return ModelDescription.read(self.folder)

    @cached_property
    def trials(self) -> list[Trial]:
        return read_trials(read_weights(self.folder))

    @cached_property
    def grader(self) -> Grader:
        return load_grader(self.folder)


def study_of_models(
    inputs: dict[Model, LabelledInput], options: ReportOptions, same_patients: bool | None, home: Home
) -> tuple[Study, pd.DataFrame]:
    """Score the models on the cases that none of them leaves out. Also return the table of those that are left out.

    `inputs` has the same labelled cases as each model reads them. Only the sets that fit every model are scored.
    """
    first = next(iter(inputs))
    intake, is_comparison = first.description.intake, len(inputs) > 1
    sets_of = _shared_sets({model: each.with_same_patients(same_patients) for model, each in inputs.items()})
    sets = sets_of[first]
    seen, patients = {}, {}
    for model in inputs:  # Grading can take an hour, so both models are checked first.
        try:
            seen[model] = all_seen_images(model.folder, model.trials, home, same_patients)
            has_patients = model.description.has_patients
            patients[model] = StudyPatients.of_trials(model.trials, home) if has_patients else StudyPatients()
            grading.require_known_patients(list(sets_of[model].values()), patients[model])
        except InputError as error:
            raise InputError(f"{model.name}: {error}" if is_comparison else str(error)) from None
    answers, own_accounts = {}, {}
    for model in inputs:
        answers[model], own_accounts[model.name] = grading.grade_sets(
            list(sets_of[model].values()), model.grader, seen[model] or SeenImages(), patients[model]
        )
    account = _joint_account(own_accounts) if is_comparison else own_accounts[first.name]
    accounts = {key: account[(account.dataset == key[0]) & (account.part == key[1])] for key in sets}
    answers = _on_shared_cases(answers)
    counts = {key: _count_left_out(sets[key], rows, is_comparison) for key, rows in accounts.items()}
    if not answers[first]:
        raise_if_problems([_why_nothing_is_left(counts[key], rows, intake) for key, rows in accounts.items()])
    left_out = account[account.reason.notna()].drop(columns="hashes").reset_index(drop=True)

    def about(model: Model, found: Iterator[Finding]) -> list[Finding]:
        return [Finding("of_one_model", name=model.name, note=each) if is_comparison else each for each in found]

    notes = list(dict.fromkeys(note for each in inputs.values() for note in each.notes))
    for key, labelled in sets.items():
        notes += counts[key]
        for model in inputs if key in answers[first] else ():
            own = answers[model][key], accounts[key], seen[model] or SeenImages(), model.description.intake
            notes += about(model, _notes_on_answers(labelled, *own))
            notes += about(model, _notes_on_variables(sets_of[model][key], answers[model][key], model.grader))
        notes += _notes_on_set(labelled, answers[first].get(key), intake.classes)
    if len(left_out):
        notes.append(Finding("left_out_listed"))
    if any(seen.values()):
        notes.append(Finding("limits_of_recognition", kind=intake.file_kind))
    for model in inputs:
        notes += about(model, _notes_on_model(model, options, knows_seen_images=bool(seen[model])))

    def find_pixels(dataset: str, part: str, ids: list[str]) -> list[np.ndarray]:
        labelled, pictures = sets[dataset, part], {}
        files = labelled.images.iterate()
        for case, n_files in labelled.file_counts.items():
            own = list(islice(files, n_files))
            if case in ids:
                images = first.grader.prepare(own, lambda file: file.read()[1])
                pictures[case] = picture_of_case(len(images), images.__getitem__)
        return [pictures[case] for case in ids]

    # A report pairs only the runs that have the same architecture and split, so the models share one name for each.
    architecture = " or ".join(dict.fromkeys(model.trials[0].architecture for model in inputs))
    split = 0 if is_comparison else first.trials[0].split
    parts = [
        Part(dataset, architecture, model.name, split, part, partial(replace, graded), calibration=calibration)
        for model in inputs
        for calibration in [model.description.calibration]
        for (dataset, part), graded in answers[model].items()
    ]
    words = {key: text.format(model="a model" if is_comparison else "the model") for key, text in EXCLUSIONS.items()}
    study = study_of_parts(
        title_of(inputs),
        parts,
        {dataset: intake.classes for dataset, _ in sets},
        options,
        notes,
        exclusions={key: Counter(rows.reason.dropna().map(words)) for key, rows in accounts.items()},
        find_pixels=find_pixels if options.pictures and not intake.settings.features else None,
        unit=intake.unit,
    )
    return replace(study, mixes_rules=False), left_out  # A finished model's rule is part of it.


def title_of(inputs: dict[Model, LabelledInput]) -> str:
    return f"{' against '.join(model.name for model in inputs)} on {next(iter(inputs.values())).name}"


def _shared_sets(inputs: dict[Model, LabelledInput]) -> dict[Model, dict[SetKey, LabelledSet]]:
    sets_of = {model: {(each.dataset, each.part): each for each in given.sets} for model, given in inputs.items()}
    if not (shared := set.intersection(*map(set, sets_of.values()))):
        raise InputError("no dataset of this sweep file fits both models. Evaluate each by itself to see why.")
    return {model: {key: each for key, each in sets.items() if key in shared} for model, sets in sets_of.items()}


def _joint_account(accounts: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """Give each case the first reason that any model has to leave it out, and name the models that have that reason."""
    precedence = {reason: place for place, reason in enumerate(EXCLUSIONS)}
    joint: dict[tuple, dict] = {}
    for name, account in accounts.items():
        # A dropped row can have the name of another, so a name's rows are numbered.
        numbers = account.groupby(["dataset", "part", "image"]).cumcount()
        for row, number in zip(account.to_dict("records"), numbers, strict=True):
            key, place = (row["dataset"], row["part"], row["image"], number), precedence.get(row["reason"], np.inf)
            if key not in joint or place < joint[key]["place"]:
                joint[key] = row | {"place": place, "model": name}
            elif place == joint[key]["place"]:
                joint[key]["model"] = "both"
    return pd.DataFrame(joint.values()).drop(columns="place")


def _on_shared_cases(answers: dict[Model, dict[SetKey, Predictions]]) -> dict[Model, dict[SetKey, Predictions]]:
    """Keep the answers for the cases that every model has scored, and the sets that then have any."""
    shared: dict[Model, dict[SetKey, Predictions]] = {model: {} for model in answers}
    for key, first in next(iter(answers.values())).items():
        ids = pd.Index(first.ids)
        for own in answers.values():
            ids = ids.intersection(own[key].ids if key in own else [], sort=False)
        for model, own in answers.items() if len(ids) else ():
            shared[model][key] = own[key].take(pd.Index(own[key].ids).get_indexer(ids))
    return shared


def _count_left_out(labelled: LabelledSet, account: pd.DataFrame, of_either: bool) -> list[Finding]:
    """Count a set's cases that are not scored. This is for the page, so it names none."""
    counts = Counter(account.reason.dropna())
    in_order = {reason: counts[reason] for reason in EXCLUSIONS if counts[reason]}
    return [Finding("left_out", set=labelled.title, counts=in_order, of_either=of_either)] if counts else []


def _why_nothing_is_left(counts: list[Finding], account: pd.DataFrame, intake: Intake) -> str:
    details = abbreviate_list(filter(None, account.detail), 3, "; ")
    return " ".join([f"no {intake.unit} is left to score.", in_words(counts, unit=intake.unit), details]).strip()


def _notes_on_set(labelled: LabelledSet, answers: Predictions | None, classes: list[str]) -> Iterator[Finding]:
    if answers is None:
        yield Finding("nothing_left", set=labelled.title)
        return
    if absent := [classes[rank] for rank in np.setdiff1d(range(len(classes)), answers.labels)]:
        yield Finding("classes_not_scored", set=labelled.title, classes=absent)
    if labelled.samples.groups is None:
        yield Finding("no_patients_named", set=labelled.title)


def _notes_on_answers(
    labelled: LabelledSet, answers: Predictions, account: pd.DataFrame, seen: SeenImages, intake: Intake
) -> Iterator[Finding]:
    if n_tested := sum(bool(hashes & seen.in_other_splits) for hashes in account.hashes[account.reason.isna()]):
        yield Finding("own_test_images", set=labelled.title, images=n_tested)
    if answers.is_unfamiliar is not None and (n_unfamiliar := int(answers.is_unfamiliar.sum())):
        yield Finding("unfamiliar_images", set=labelled.title, images=n_unfamiliar)
    (fewest, most), file_counts = intake.files_per_case or (1, 1), labelled.file_counts
    if n_unusual := sum(not fewest <= file_counts[case] <= most for case in answers.ids):
        yield Finding("other_number_of_files", set=labelled.title, cases=n_unusual, fewest=fewest, most=most)


def _notes_on_variables(labelled: LabelledSet, answers: Predictions, grader: Grader) -> Iterator[Finding]:
    warnings = Counter(warning for case in answers.ids for warning in grader.encode(labelled.cells_of(case))[1])
    for warning, count in warnings.items():
        yield Finding("doubtful_variable", set=labelled.title, images=count, warning=warning)


def _notes_on_model(model: Model, options: ReportOptions, knows_seen_images: bool) -> Iterator[Finding]:
    trial, calibration = model.trials[0], model.description.calibration
    if not knows_seen_images:
        yield Finding("seen_images_unknown")
    if trial.weights and not trial.pretrained:
        yield Finding("own_starting_weights")
    rank = options.targets.referral_rank(model.description.classes)
    if calibration and not meets_targets(calibration, options.targets, rank):
        yield Finding("other_targets")
