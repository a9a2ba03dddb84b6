"""Register the best run of each dataset in MLflow, as a version of the model SWEEP-DATASET."""

import re
import shlex
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlflow.entities.model_registry import ModelVersion
from mlflow.entities.model_registry import RegisteredModel as ModelInRegistry

from analysis.errors import InputError, abbreviate_list
from analysis.scoring.calibration import FORMAT_VERSION
from analysis.scoring.metrics import METRICS
from analysis.stored.plan import levels_in_words
from analysis.stored.run_store import RunStore, local_path
from analysis.stored.runs import StoredSweep
from analysis.studies.model_options import RegisterOptions
from analysis.studies.parts import TEST_PART
from analysis.wording import markdown
from analysis.wording.findings import in_words
from analysis.wording.units import unit_words
from orchestrator.console import begin_phase, say, warn
from orchestrator.models import CHALLENGER, CHAMPION, REPORT_FOLDER
from orchestrator.models.champion import objections
from orchestrator.models.choosing import Choice, candidates_by_dataset, choose_run, describe_lack_of_referral
from orchestrator.models.members import Members
from orchestrator.models.version_name import MODEL_TAG, name_version
from orchestrator.store.home import Home
from orchestrator.store.sweep_artifacts import address_of, has_files, upload_model
from trainables.settings import content_hash

if TYPE_CHECKING:
    from analysis.report.card import Card
    from orchestrator.models.labelled_sets import LabelledInput

# This tag holds a hash of the results on which the version's card rests, so that an outdated card is noticed.
CARD_TAG = "ordsweep.card"
REPORT_TAG = "ordsweep.kept_report"  # likewise for the report that it keeps
PROMOTED_TAG = "ordsweep.has_been_champion"
MAX_SPLITS_IN_TAG = 100
# It fills a folder with the report that a version keeps, for the targets that were given to `register`.
ReportWriter = Callable[[StoredSweep, Home, Path, RegisterOptions], None]
MODEL_DESCRIPTION = (
    "Grades {a_unit}. Load it as models:/{name}@champion, and give it a table whose column `image` holds each file's "
    "bytes, or those as base64 text. Each version's description is its model card, which has an example, and names any "
    "further columns."
)


@dataclass(frozen=True)
class RegisteredModel:
    """One version of a model in MLflow's registry."""

    name: str
    version: int
    aliases: list[str]
    run_id: str
    trial: str  # dataset / architecture / method / any levels / split
    is_new: bool  # False if this version had been registered before
    # An ensemble's scores on an official test set, which the report lacks. Each has a `value`, `low` and `high`.
    test_scores: dict[str, dict[str, float]] = field(default_factory=dict)
    replaced: int | None = None  # the version that was the champion until this call made this one the champion
    report: str | None = None  # the path or address of the page of the report that this version keeps

    @property
    def uri(self) -> str:
        return f"models:/{self.name}/{self.version}"


def register_sweep(
    stored: StoredSweep, options: RegisterOptions, home: Home, write_report: ReportWriter
) -> tuple[list[RegisteredModel], list[str]]:
    """Register a model for each dataset. Return the models, and a message for each dataset that got none.

    `home` has the packed datasets, which tell which images a model has seen.
    """
    models, problems, plan = [], [], stored.plan
    by_dataset = candidates_by_dataset(stored, options)
    options.targets_for(plan.report_section).referral_ranks(
        {name: each.classes for name, each in plan.datasets.items()}
    )
    for dataset, candidates in by_dataset.items():
        try:
            models.append(_register(stored, choose_run(stored, candidates, options), home, write_report))
        except InputError as error:
            problems.append(f"dataset {dataset}: {error}")
    return models, problems


def promote_version(client: RunStore, version: ModelVersion) -> RegisteredModel:
    name_version(client, version)
    if _usable_champion(client, version.name) == int(version.version):
        say(f"Version {version.version} is the champion already.")
    replaced = _make_champion(client, version)
    tags = client.get_registered_model(version.name).tags | version.tags
    split = tags.get("split", "")
    names = [tags.get(key) for key in ("dataset", "architecture", "method", "levels")]
    title = " / ".join(filter(None, [*names, split and (f"split {split}" if split.isdecimal() else "ensemble")]))
    return _describe(client, version, title, is_new=False, replaced=replaced)


def promote_command(name: str, version: int | str) -> str:
    return shlex.join(["ordsweep", "promote", name, str(version)])


def model_name(sweep: str, dataset: str) -> str:
    """Return SWEEP-DATASET, with _ in place of any character that could be misread in a model's URI."""
    return f"{sweep}-" + re.sub(r"[^\w .+-]", "_", dataset)


def _register(stored: StoredSweep, choice: Choice, home: Home, write_report: ReportWriter) -> RegisteredModel:
    client, row, options = stored.client, choice.trial, choice.options
    if options.ensemble and len(choice.members) == 1:
        raise InputError(f"an ensemble needs two or more runs, and {row.title} is the only usable one of its kind")
    if choice.cannot_refer and options.alias is None:
        raise InputError(
            f"{describe_lack_of_referral(choice)}. Use a method that gives them, such as nominal, or give "
            "`ordsweep register` an --alias to accept a model without the column `refer`."
        )
    name, members, title = model_name(stored.plan.name, row.dataset), Members(stored, choice.members), row.title
    if members.is_ensemble:
        title = " / ".join([*row.cell, f"ensemble of {len(members.rows)} splits"])
    calibrate_on = _read_calibration_images(options, members, home)
    identity = _identity(members, choice, calibrate_on)
    model = _find_model(client, name)
    if model is not None and not _owner_tags(members).items() <= model.tags.items():
        raise InputError(f"the registered model {name!r} belongs to another sweep or dataset. Rename one of them.")

    alike = client.search_model_versions(f"name = '{name}' AND tags.`{MODEL_TAG}` = '{identity}'")
    version = next((each for each in alike if has_files(client, each)), None)
    is_new = version is None
    against = [in_words(each, unit=members.dataset.unit) for each in objections(stored, choice)]
    if version is None:
        begin_phase(f"Packing {title} as {name}")
        version = _make_version(name, identity, members, choice, calibrate_on, home)
    elif version.tags.get(CARD_TAG) != _card_basis(members):
        say(f"Updating the model card of models:/{name}/{version.version}")
        _write_card(_card_of_version(version, members, choice), version, members)
    # The aliases come first, since a version that is interrupted is no longer new, and would get none.
    replaced = _set_aliases(client, version, options.alias, is_new, against)
    # The report on which a version became the champion stays, whatever becomes of the sweep.
    kept = version.tags.get(REPORT_TAG)
    if kept is None or (kept != _card_basis(members) and PROMOTED_TAG not in version.tags):
        _keep_report(version, members, options, home, write_report)
    return _describe(client, version, title, is_new=is_new, test_scores=_test_scores(members), replaced=replaced)


def _describe(client: RunStore, version: ModelVersion, title: str, **more: Any) -> RegisteredModel:
    version = client.get_model_version(version.name, version.version)
    address = address_of(client, version)
    page = f"{local_path(address) or address}/{REPORT_FOLDER}/report.html" if REPORT_TAG in version.tags else None
    number, aliases = int(version.version), sorted(version.aliases)
    return RegisteredModel(version.name, number, aliases, str(version.run_id), title, report=page, **more)


def _keep_report(
    version: ModelVersion, members: Members, options: RegisterOptions, home: Home, write_report: ReportWriter
) -> None:
    """Put the sweep's report among the version's files, where it outlives the sweep as the card does."""
    client = members.stored.client
    address = address_of(client, version)
    outdated = set(client.files(address, REPORT_FOLDER))
    try:
        with client.writing(address, REPORT_FOLDER) as folder:
            write_report(members.stored, home, folder, options)
            outdated -= {f"{REPORT_FOLDER}/{file.name}" for file in folder.iterdir()}
    except InputError as error:
        warn(f"the sweep's report cannot be kept with models:/{version.name}/{version.version}: {error}")
        return
    for name in outdated:
        client.delete_file(address, name)
    client.set_model_version_tag(version.name, version.version, REPORT_TAG, _card_basis(members))


def _make_version(
    name: str, identity: str, members: Members, choice: Choice, calibrate_on: "LabelledInput | None", home: Home
) -> ModelVersion:
    from analysis.report.card import shorten
    from orchestrator.models.card import make_card
    from orchestrator.models.description import CARD_FILE
    from orchestrator.models.packing import pack_model

    client, run_id = members.stored.client, members.runs[0].info.run_id
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "model")
        card = make_card(members, choice, pack_model(folder, members, choice, calibrate_on, home))
        # The registry has yet to give the number. A version that is interrupted keeps this card, and so never has none.
        without_number = card.text(f"models:/{name}/VERSION")
        (folder / CARD_FILE).write_text(without_number, encoding="utf-8")
        source, model_id = upload_model(home, members.stored.experiment, run_id, folder)
    if _find_model(client, name) is None:
        about = MODEL_DESCRIPTION.format(name=markdown.text(name), **unit_words(members.dataset.unit))
        client.create_registered_model(name, _owner_tags(members), about)
    tags = choice.trial.model_dump(exclude={"dataset", "tuned", "levels"}) | {MODEL_TAG: identity}
    if choice.trial.levels:
        tags["levels"] = levels_in_words(choice.trial.levels)
    if members.is_ensemble:
        tags["split"] = abbreviate_list(sorted(member.split for member in members.rows), MAX_SPLITS_IN_TAG)
    version = client.create_model_version(
        name, source, run_id, tags, description=shorten(without_number), model_id=model_id
    )
    _write_card(card, version, members)
    return version


def _find_model(client: RunStore, name: str) -> ModelInRegistry | None:
    return next(iter(client.search_registered_models(f"name = '{name}'")), None)


def _owner_tags(members: Members) -> dict[str, str]:
    return {"sweep": members.stored.plan.name, "dataset": members.chosen.dataset}


def _read_calibration_images(options: RegisterOptions, members: Members, home: Home) -> "LabelledInput | None":
    """Read the labels of --calibrate-on. That is done for each model, because they have to be put on its scale."""
    if options.calibrate_on is None:
        return None
    from orchestrator.models.intake import Intake
    from orchestrator.models.labelled_sets import read_labelled
    from orchestrator.store.packed_datasets import find_samples
    from trainables.data.preprocessing import Preprocessing

    dataset, variables = members.dataset, members.trials[0].variables or ()
    if (samples := find_samples(home, dataset.fingerprint)) is None:
        raise InputError("--calibrate-on needs the packed dataset. `ordsweep data SWEEP_FILE` packs it again.")
    intake = Intake(dataset.classes, Preprocessing(**dataset.preprocessing), samples.files_per_case, variables)
    try:
        given = read_labelled(options.calibrate_on, None, intake, home.datasets)
    except InputError as error:
        raise InputError(f"--calibrate-on: {error}") from None
    return given.with_same_patients(options.same_patients)


def _identity(members: Members, choice: Choice, calibrate_on: "LabelledInput | None") -> str:
    dataset, targets = members.dataset, choice.targets
    run_ids = sorted(run.info.run_id for run in members.runs)
    rank = targets.referral_rank(dataset.classes)
    fitted_for: list[object] = [targets.coverage] if rank is None else [rank, targets.sensitivity, targets.coverage]
    if calibrate_on is not None:
        sets = [(each.samples.to_json(), each.images.stamp, each.same_patients) for each in calibrate_on.sets]
        fitted_for.append(content_hash(sets))
    return content_hash(
        [FORMAT_VERSION, *run_ids, choice.trial.rule, dataset.classes, dataset.preprocessing, *fitted_for]
    )


def _test_scores(members: Members) -> dict[str, dict[str, float]]:
    if not (members.is_ensemble and members.has_test_part and (study := members.study())):
        return {}
    from analysis.report.card import scores_on

    scores = {}
    for metric, estimate in scores_on(study, TEST_PART).items():
        low, high = METRICS[metric].clip(estimate.interval())
        scores[metric] = {"value": float(estimate.value), "low": float(low), "high": float(high)}
    return scores


def _card_basis(members: Members) -> str:
    """Return a hash of the dataset's finished trials and external sets, on which the figures in a card depend."""
    trials = [trial for trial in members.stored.finished() if trial.dataset == members.chosen.dataset]
    external = {key: each.fingerprint for key, each in members.dataset.external.items()}
    return content_hash(
        [[(trial.trial_id, trial.rule, trial.title) for trial in trials], external, members.scored_files]
    )


def _card_of_version(version: ModelVersion, members: Members, choice: Choice) -> "Card":
    from orchestrator.models.card import make_card
    from orchestrator.models.description import DESCRIPTION_FILE, ModelDescription

    client = members.stored.client
    with client.reading(address_of(client, version), f"artifacts/{DESCRIPTION_FILE}") as file:
        return make_card(members, choice, ModelDescription.model_validate_json(file.read_bytes()))


def _write_card(card: "Card", version: ModelVersion, members: Members) -> None:
    """Put the card among the version's files and into its description, unless somebody has edited that in MLflow."""
    from analysis.report.card import shorten
    from orchestrator.models.description import CARD_FILE

    name_version(client := members.stored.client, version)  # It is done here, so that it is repeated if interrupted.
    address, text = address_of(client, version), card.text(f"models:/{version.name}/{version.version}")
    with client.reading(address, CARD_FILE) as file:
        earlier = file.read_text(encoding="utf-8")
    # The description has the new text already if an earlier call was interrupted before it wrote the file.
    if not version.description or version.description in (shorten(earlier), shorten(text)):
        client.update_model_version(version.name, version.version, shorten(text))
    else:
        warn(
            "its description in MLflow has been edited, so it keeps its old figures. "
            f"The new card is {version.source}/{CARD_FILE}."
        )
    with client.writing(address) as folder:
        (folder / CARD_FILE).write_text(text, encoding="utf-8")
    client.set_model_version_tag(version.name, version.version, CARD_TAG, _card_basis(members))


def _set_aliases(
    client: RunStore, version: ModelVersion, alias: str | None, is_new: bool, against: list[str]
) -> int | None:
    """Give the version its aliases, and return the number of any champion that it replaces.

    It gets `alias`, if there is one. It becomes the champion if the model has none whose files still exist, and nothing
    speaks `against` it. Otherwise a new version becomes the challenger, unless `alias` was given.
    """
    name, number = version.name, str(version.version)
    new_aliases = [alias] if alias else []
    has_champion = _usable_champion(client, name) is not None
    if not has_champion and not against:
        new_aliases.append(CHAMPION)
    elif is_new and not alias:
        new_aliases.append(CHALLENGER)
    if not has_champion and CHAMPION not in new_aliases:
        reasons = "; and ".join(against)
        warn(
            f"models:/{name}/{number} does not become the champion, because {reasons}. To make it the "
            f"champion all the same, run: {promote_command(name, number)}"
        )
    replaced = _make_champion(client, version) if CHAMPION in new_aliases else None
    for new_alias in set(new_aliases) - {CHAMPION}:
        client.set_registered_model_alias(name, new_alias, number)
    return replaced


def _make_champion(client: RunStore, version: ModelVersion) -> int | None:
    """Return the number of the champion that it replaces, if any. A challenger that is promoted stops being one."""
    name, number = version.name, str(version.version)
    earlier = _usable_champion(client, name)
    client.set_model_version_tag(name, number, PROMOTED_TAG, "true")
    client.set_registered_model_alias(name, CHAMPION, number)
    if str(client.get_registered_model(name).aliases.get(CHALLENGER)) == number:
        client.delete_registered_model_alias(name, CHALLENGER)
    return None if earlier == int(number) else earlier


def _usable_champion(client: RunStore, name: str) -> int | None:
    """Return the number of the model's champion, unless it has none or that one's files are gone."""
    number = client.get_registered_model(name).aliases.get(CHAMPION)
    return int(number) if number and has_files(client, client.get_model_version(name, number)) else None
