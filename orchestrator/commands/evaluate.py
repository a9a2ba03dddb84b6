"""`ordsweep evaluate`: report how well a registered or exported model grades labelled images."""

import os
import re
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from analysis.clinical.fitting import meets_targets
from analysis.errors import InputError, explain_os_error, raise_if_problems
from analysis.report.folder import Report, write_report
from analysis.report.manifest import MANIFEST, Subject
from analysis.scoring.metrics import METRICS, cut_metrics
from analysis.scoring.predictions import Predictions
from analysis.studies.attributes import require_attributes
from analysis.studies.from_parts import study_of_parts
from analysis.studies.options import ReportOptions, Targets
from analysis.studies.parts import Part
from orchestrator.models import notes
from orchestrator.models.grader import RawOutputGrader
from orchestrator.models.grading import GradedSet, grade_set, read_pixels, require_known_patients
from orchestrator.models.labelled_sets import LabelOptions, may_download, read_labelled
from orchestrator.models.model_folder import ModelDescription, artifact_paths
from orchestrator.models.model_location import open_model_folder
from orchestrator.models.seen_images import SeenImages, StudyPatients
from orchestrator.store.home import Home, PathLike
from orchestrator.store.report_folders import choose_folder, describe_options
from orchestrator.sweep.sweep_file import SweepLike
from trainables.settings import content_hash
from trainables.training.ensemble import read_trials
from trainables.trial import Trial

LEFT_OUT_FILE = f"{notes.LEFT_OUT_TABLE}.csv"


def evaluate(
    uri: PathLike,
    labelled: SweepLike,
    *,
    dataset: str | None = None,
    images: PathLike | None = None,
    sheet: str | None = None,
    image_column: str | None = None,
    label_column: str | None = None,
    group_column: str | None = None,
    group_pattern: str | None = None,
    same_patients: bool | None = None,
    classes: Sequence[str] | None = None,
    drop_labels: Sequence[str] | None = None,
    metrics: Sequence[str] | None = None,
    metric: str | None = None,
    refer_from: str | int | None = None,
    sensitivity: float | None = None,
    coverage: float | None = None,
    referral_risk: float | None = None,
    subgroups: Sequence[str] | None = None,
    pictures: bool | None = None,
    out: PathLike | None = None,
    cluster: PathLike | None = None,
    home: PathLike | None = None,
) -> Report:
    """Grade labelled images with a model, and write a report whose intervals count patients.

    `labelled` is a sweep, a table of labels, a folder of class folders or an .npz file. Images that the model has seen
    are left out, and so are those that cannot be read. The report's table `left_out` lists them. `same_patients` says
    whether patients who are named like those of the model's study are the same people, who are then left out too.
    """
    resolved_home = Home(home)
    given_options = ReportOptions(
        metrics=metrics,
        metric=metric,
        refer_from=refer_from,
        sensitivity=sensitivity,
        coverage=coverage,
        referral_risk=referral_risk,
        subgroups=subgroups,
        pictures=pictures,
    )
    label_options = LabelOptions(
        dataset=dataset,
        images=None if images is None else os.fspath(images),
        sheet=sheet,
        image_column=image_column,
        label_column=label_column,
        group_column=group_column,
        group_pattern=group_pattern,
        classes=classes,
        drop_labels=drop_labels,
    )
    with open_model_folder(uri, resolved_home, cluster) as (model, model_name):
        # Whatever can be checked is checked first, since grading can take an hour.
        description = ModelDescription.read(model)
        options = _with_models_targets(given_options, description)
        _require_known_metrics(options, len(description.classes))
        attributes = [attribute.name for attribute in options.attributes]
        if may_download(labelled, label_options):
            resolved_home.create()  # This makes a new home private.
        given = read_labelled(labelled, label_options, description.classes, resolved_home.datasets, attributes)
        classes_of = {each.dataset: description.classes for each in given.sets}
        options.targets.referral_ranks(classes_of)
        require_attributes(options.attributes, {name for each in given.sets for name in each.attributes})
        with explain_os_error("cannot read the model's weights"):
            trials = read_trials(Path(artifact_paths(model)["weights"]).read_bytes())
        trial = trials[0]
        name = f"{model_name} on {given.name}"
        # Many models are exported as "model" and many tables are named labels.csv, so the names alone do not suffice.
        reading = repr(replace(label_options, images=os.path.realpath(images) if images else None))
        answers = description.model_dump_json(exclude={"torch"})
        identity = content_hash([*(each.id for each in trials), answers, given.location, reading, same_patients])
        subject = None if out else Subject(identity, describe_options(given_options))
        folder = (
            choose_folder(_usual_folder(resolved_home, name, identity), subject)
            if subject
            else Path(str(out)).expanduser()
        )
        _require_free_folder(folder, Path(given.location))

        seen = _seen_images(model, trials, resolved_home, same_patients)
        patients = StudyPatients.of_trials(trials, resolved_home) if description.has_patients else StudyPatients()
        require_known_patients(sets := given.sets_with(same_patients), patients)
        grader = RawOutputGrader(model)
        graded_sets = [grade_set(each, grader, description, seen, patients) for each in sets]

    parts = [
        Part(
            graded.source.dataset,
            trial.architecture,
            model_name,
            trial.split,
            graded.source.part,
            partial(_images, graded),
            calibration=description.calibration,
        )
        for graded in graded_sets
        if graded.images is not None
    ]
    if not parts:
        raise_if_problems(["no image is left to score. " + notes.explain_empty_set(each) for each in graded_sets])
    all_notes = given.notes + notes.evaluation_notes(graded_sets, description.classes, seen is not None)
    if trial.weights and not trial.pretrained:
        all_notes.append(notes.OWN_STARTING_WEIGHTS)
    rank = options.targets.referral_rank(description.classes)
    if description.calibration and not meets_targets(description.calibration, options.targets, rank):
        all_notes.append(notes.OTHER_TARGETS)
    results = study_of_parts(name, parts, classes_of, options, all_notes)
    set_of = {(each.dataset, each.part): each for each in given.sets}
    results = replace(
        results,
        exclusions=notes.count_left_out(graded_sets),
        find_pixels=(lambda name, part, ids: read_pixels(set_of[name, part], ids, grader)) if pictures else None,
    )
    left_out = {notes.LEFT_OUT_TABLE: notes.left_out_table(graded_sets)}
    return write_report(results, folder, Path(given.location), subject, left_out)


def _seen_images(model: Path, trials: list[Trial], home: Home, same_patients: bool | None) -> SeenImages | None:
    """Join what the model recorded with what the home knows, since earlier formats hold no hashes of pixels."""
    recorded, in_home = SeenImages.read(model), SeenImages.of_trials(trials, home)
    if recorded is None and in_home is None and same_patients is not False:
        raise InputError(
            "it is not known which images this model was trained on: models of release 0.1.0 do not list them, and "
            "this home lacks the packed dataset. Pack it again with `ordsweep data SWEEP_FILE`. Or, if all these "
            "images are of new patients, say so with --no-same-patients."
        )
    return recorded | in_home if recorded and in_home else recorded or in_home


def _images(graded: GradedSet) -> Predictions:
    assert graded.images is not None
    return graded.images


def _with_models_targets(options: ReportOptions, model: ModelDescription) -> ReportOptions:
    """Take the targets that the user did not give from those that the model was fitted for."""
    if (own := model.calibration) is None:
        return options
    grade = Targets.of(own, model.classes).refer_from
    return options.with_defaults({"refer_from": grade, "sensitivity": own.sensitivity, "coverage": own.coverage})


def _require_known_metrics(options: ReportOptions, n_classes: int) -> None:
    options.choose_metrics([], [*METRICS, *cut_metrics(n_classes)])


def _usual_folder(home: Home, name: str, identity: str) -> Path:
    """Return a folder one level below those of the sweeps' reports, so that it can be none of them."""
    return home.report_folder("evaluations") / (re.sub(r"[^\w.+-]+", "-", name)[:60] + f"-{identity[:6]}")


def _require_free_folder(folder: Path, source: Path) -> None:
    """Raise an InputError unless the report can be written to `folder` without replacing anything but an evaluation."""
    if (folder / MANIFEST).exists() and not (folder / LEFT_OUT_FILE).exists():
        raise InputError(f"{folder} holds the report of a sweep or a results file. Choose another folder with --out.")
    if (folder / LEFT_OUT_FILE).resolve() == source.resolve():
        raise InputError(f"the report would overwrite its own input, {source}. Choose another folder with --out.")
    with explain_os_error(f"cannot write the report to {folder}"):
        tempfile.TemporaryFile(dir=next(path for path in (folder, *folder.parents) if path.exists())).close()
