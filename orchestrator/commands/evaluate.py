"""`ordsweep evaluate`: report how well a registered or exported model grades labelled images."""

import os
import re
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from analysis.errors import InputError, explain_os_error
from analysis.report.folder import write_report
from analysis.report.manifest import CSV_NAME, MANIFEST, PARQUET_NAME, Manifest, Report, Subject
from analysis.scoring.metrics import METRICS, cut_metrics
from analysis.studies.attributes import require_attributes
from analysis.studies.model_options import EvaluateOptions
from orchestrator.models.description import ModelDescription
from orchestrator.models.evaluation import Model, study_of_models, title_of
from orchestrator.models.labelled_sets import LabelledInput, may_download, read_labelled
from orchestrator.models.model_location import open_model_folder, uri_beside
from orchestrator.models.rivals import as_rival, with_shared_targets
from orchestrator.store.home import Home, PathLike
from orchestrator.store.report_folders import choose_folder, describe_options
from orchestrator.sweep.sweep_file import SweepLike
from trainables.settings import content_hash
from trainables.trial import Trial

LEFT_OUT_TABLE = "left_out"
LEFT_OUT_FILE = f"{LEFT_OUT_TABLE}.csv"
# Folders that exist are named by a hash of these options, in this order, and of a model's description without these
# facts. Anything newer counts only where it is used.
OPTIONS_ALWAYS_HASHED = """
    dataset images sheet image_column label_column group_column group_pattern classes drop_labels
""".split()  # noqa: SIM905
FACTS_OF_CASES = ("files_per_case", "images_per_row")
FACTS_OF_VARIABLES = ("variables", "only_variables")


@EvaluateOptions.as_keywords
def evaluate(
    uri: PathLike,
    labelled: SweepLike,
    *,
    out: PathLike | None = None,
    cluster: PathLike | None = None,
    home: PathLike | None = None,
    **options: Any,
) -> Report:
    """Grade labelled images or cases with a model, and write a report whose intervals count patients.

    `labelled` is a sweep, a table of labels, a folder of class folders or an .npz file. Images that the model has seen
    are left out, and so are those that cannot be read. The report's table `left_out` lists them. `same_patients` says
    whether patients who are named like those of the model's study are the same people, who are then left out too.

    `against` names a second model. Both are scored on the images that neither has seen, and their difference is tested.
    """
    chosen, resolved_home = EvaluateOptions.parse(options), Home(home)
    with ExitStack() as folders:
        # Whatever can be checked is checked first, since grading can take an hour.
        models = [Model(*folders.enter_context(open_model_folder(uri, resolved_home, cluster)))]
        if chosen.against is not None:
            other = open_model_folder(uri_beside(uri, chosen.against), resolved_home, cluster)
            models.append(as_rival(Model(*folders.enter_context(other)), models[0]))
        content, classes = with_shared_targets(models, chosen.report), models[0].description.classes
        content.choose_metrics([], [*METRICS, *cut_metrics(len(classes))])
        content.targets.referral_ranks({models[0].name: classes})
        if may_download(labelled, chosen.labels):
            resolved_home.create()  # This makes a new home private.
        attributes = [attribute.name for attribute in content.attributes]
        inputs = {
            model: read_labelled(labelled, chosen.labels, model.description.intake, resolved_home.datasets, attributes)
            for model in models
        }
        given = inputs[models[0]]
        require_attributes(content.attributes, {column for each in given.sets for column in each.attributes})
        if out:
            folder, subject = Path(out).expanduser(), None
        else:
            identities = [_identity(model.trials, model.description, given, chosen) for model in models]
            identity = content_hash(identities) if len(models) > 1 else identities[0]
            subject = Subject(identity, describe_options(chosen.report))
            folder = choose_folder(_usual_folder(resolved_home, title_of(inputs), identity), subject)
        _require_free_folder(folder, Path(given.location))
        study, left_out = study_of_models(inputs, content, chosen.same_patients, resolved_home)
    return write_report(study, folder, Path(given.location), subject, {LEFT_OUT_TABLE: left_out})


def _identity(trials: list[Trial], model: ModelDescription, given: LabelledInput, options: EvaluateOptions) -> str:
    """Names would not do, since many models are exported as "model" and many tables are named labels.csv."""
    labels = options.labels.with_changes(images=os.path.realpath(options.images) if options.images else None)
    values = dict.fromkeys(OPTIONS_ALWAYS_HASHED) | labels.given()
    reading = f"LabelOptions({', '.join(f'{name}={value!r}' for name, value in values.items())})"
    unused = [*(() if model.grades_cases else FACTS_OF_CASES), *(() if model.variables else FACTS_OF_VARIABLES)]
    answers = model.model_dump_json(exclude={"torch", "onnx_hash", *unused})
    return content_hash([*(trial.id for trial in trials), answers, given.location, reading, options.same_patients])


def _usual_folder(home: Home, name: str, identity: str) -> Path:
    """Return a folder one level below those of the sweeps' reports, so that it can be none of them."""
    return home.report_folder("evaluations") / (re.sub(r"[^\w.+-]+", "-", name)[:60] + f"-{identity[:6]}")


def _require_free_folder(folder: Path, source: Path) -> None:
    """Raise an InputError unless the report can be written to `folder` without replacing anything but an evaluation."""
    # The manifest of release 0.2.0 does not tell an evaluation, but each had this file.
    is_evaluation = Manifest.read(folder).is_evaluation or (folder / LEFT_OUT_FILE).exists()
    if (folder / MANIFEST).exists() and not is_evaluation:
        raise InputError(f"{folder} holds the report of a sweep or a results file. Choose another folder with --out.")
    if source.resolve() in [(folder / name).resolve() for name in (LEFT_OUT_FILE, CSV_NAME, PARQUET_NAME)]:
        raise InputError(f"the report would overwrite its own input, {source}. Choose another folder with --out.")
    with explain_os_error(f"cannot write the report to {folder}"):
        tempfile.TemporaryFile(dir=next(path for path in (folder, *folder.parents) if path.exists())).close()
