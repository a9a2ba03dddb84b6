"""Register the best run of each dataset in MLflow, as a version of the model SWEEP-DATASET."""

import re
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

from mlflow.entities.model_registry import ModelVersion

from analysis.clinical.fitting import FORMAT_VERSION
from analysis.errors import InputError, abbreviate_list
from analysis.scoring.metrics import METRICS
from analysis.stored import runs
from analysis.stored.external_scores import ExternalRecord
from analysis.stored.run_store import RunStore
from analysis.studies.parts import TEST_PART
from analysis.wording import markdown
from orchestrator.console import say, warn
from orchestrator.models import CHALLENGER, CHAMPION
from orchestrator.models.champion import objections
from orchestrator.models.choosing import (
    Choice,
    RunFilter,
    candidates_by_dataset,
    choose_run,
    describe_lack_of_referral,
)
from orchestrator.models.expected_score import own_scores
from orchestrator.models.members import ModelRuns
from orchestrator.models.safeguards import CalibrationRequest
from orchestrator.store.home import Home
from orchestrator.store.sweep_artifacts import has_files, upload_model
from trainables.settings import content_hash

# This tag on a version holds a hash of everything that decides its answers, so that none is made twice.
MODEL_TAG = "ordsweep.model"
# This tag holds a hash of the results on which the version's card rests, so that an outdated card is noticed.
CARD_TAG = "ordsweep.card"
MAX_SPLITS_IN_TAG = 100
REST_OF_THE_CARD = "The rest of this card is in"
MODEL_DESCRIPTION = (
    "Grades an image. Load it as models:/{name}@champion, and give it a table whose column `image` holds each file's "
    "bytes, or those as base64 text. Each version's description is its model card."
)


@dataclass(frozen=True)
class RegisteredModel:
    """One version of a model in MLflow's registry."""

    name: str
    version: int
    aliases: list[str]
    run_id: str
    trial: str  # dataset / architecture / method / split
    is_new: bool  # False if this version had been registered before
    # An ensemble's scores on an official test set, which the report lacks. Each has a `value`, `low` and `high`.
    test_scores: dict[str, dict[str, float]] = field(default_factory=dict)

    @property
    def uri(self) -> str:
        return f"models:/{self.name}/{self.version}"


def register_sweep(
    stored: runs.StoredSweep,
    run_filter: RunFilter,
    alias: str | None,
    home: Home,
    request: CalibrationRequest,
) -> tuple[list[RegisteredModel], list[str]]:
    """Register a model for each dataset. Return the models, and a message for each dataset that got none.

    `home` has the packed datasets. They tell which images a model has seen, and the patients in runs of release 0.1.0.
    """
    models, problems = [], []
    by_dataset = candidates_by_dataset(stored, run_filter)
    request.targets.referral_ranks({name: dataset.classes for name, dataset in stored.plan.datasets.items()})
    run_filter = replace(run_filter, refer_from=request.targets.refer_from)
    for dataset, candidates in by_dataset.items():
        try:
            models.append(_register(stored, choose_run(stored, candidates, run_filter), alias, home, request))
        except InputError as error:
            problems.append(f"dataset {dataset}: {error}")
    return models, problems


def model_name(sweep: str, dataset: str) -> str:
    """Return SWEEP-DATASET, with _ in place of any character that could be misread in a model's URI."""
    return f"{sweep}-" + re.sub(r"[^\w .+-]", "_", dataset)


def _register(
    stored: runs.StoredSweep, choice: Choice, alias: str | None, home: Home, request: CalibrationRequest
) -> RegisteredModel:
    client, row = stored.client, choice.trial
    if choice.run_filter.ensemble and len(choice.members) == 1:
        raise InputError(f"an ensemble needs two or more runs, and {row.title} is the only usable one of its kind")
    if choice.cannot_refer and alias is None:
        raise InputError(
            f"{describe_lack_of_referral(choice)}. Use a method that gives them, such as nominal, or give "
            "`ordsweep register` an --alias to accept a model without the column `refer`."
        )
    name, made_from = model_name(stored.plan.name, row.dataset), ModelRuns.of(stored, choice)
    run, run_ids = made_from.run, sorted(run.info.run_id for _, run in made_from.members)
    classes, preprocessing = (dataset := stored.plan.datasets[row.dataset]).classes, dataset.preprocessing
    identity = content_hash([FORMAT_VERSION, *run_ids, row.rule, classes, preprocessing, *request.identity(classes)])
    title = row.title
    if made_from.is_ensemble:
        title = f"{row.dataset} / {row.architecture} / {row.method} / ensemble of {len(run_ids)} splits"
    owner = {"sweep": stored.plan.name, "dataset": row.dataset}
    model = next(iter(client.search_registered_models(f"name = '{name}'")), None)
    if model is not None and not owner.items() <= model.tags.items():
        raise InputError(f"the registered model {name!r} belongs to another sweep or dataset. Rename one of them.")

    alike = client.search_model_versions(f"name = '{name}' AND tags.`{MODEL_TAG}` = '{identity}'")
    existing_versions = [version for version in alike if has_files(client, version)]
    card_basis = _card_basis(stored, row.dataset, made_from)
    against = objections(stored, choice, request.targets)
    if existing_versions:
        version = existing_versions[0]
        if version.tags.get(CARD_TAG) != card_basis:
            _update_card(stored, choice, made_from, version, home)
            client.set_model_version_tag(name, version.version, CARD_TAG, card_basis)
    else:
        say(f"Packing {title} as {name}")
        from orchestrator.models.packing import pack_model

        with tempfile.TemporaryDirectory() as scratch:
            card = _short_card(pack_model(Path(scratch, "model"), stored, choice, made_from, home, request))
            source, model_id = upload_model(home, stored.experiment, run.info.run_id, Path(scratch, "model"))
        if model is None:
            client.create_registered_model(name, owner, MODEL_DESCRIPTION.format(name=markdown.text(name)))
        tags = row.model_dump(exclude={"dataset", "tuned"}) | {MODEL_TAG: identity, CARD_TAG: card_basis}
        if made_from.is_ensemble:
            tags["split"] = abbreviate_list(sorted(member.split for member in choice.members), MAX_SPLITS_IN_TAG)
        version = client.create_model_version(name, source, run.info.run_id, tags, description=card, model_id=model_id)
    aliases = _set_aliases(client, version, alias, not existing_versions, against)
    scores = _test_scores(made_from, home) if made_from.is_ensemble and made_from.has_test_part else {}
    return RegisteredModel(
        name, int(version.version), aliases, str(version.run_id), title, not existing_versions, scores
    )


def _test_scores(ensemble: ModelRuns, home: Home) -> dict[str, dict[str, float]]:
    scores = {}
    for metric, estimate in own_scores(ensemble)[TEST_PART].items():
        low, high = METRICS[metric].clip(estimate.interval())
        scores[metric] = {"value": float(estimate.value), "low": float(low), "high": float(high)}
    return scores


def _card_basis(stored: runs.StoredSweep, dataset: str, model: ModelRuns) -> str:
    """Return a hash of the dataset's finished trials and external sets, on which the figures in a card depend."""
    finished = [(trial.trial_id, trial.rule, trial.title) for trial in stored.finished() if trial.dataset == dataset]
    external = {
        key: (each.fingerprint, *(ExternalRecord(each.fingerprint).state(run.data.tags) for _, run in model.members))
        for key, each in stored.plan.datasets[dataset].external.items()
    }
    return content_hash([finished, external])


def _update_card(stored: runs.StoredSweep, choice: Choice, model: ModelRuns, version: ModelVersion, home: Home) -> None:
    """Write an existing version's card again. A description that somebody has edited in MLflow is left as it is."""
    from orchestrator.models.card import card_sections, whole_card
    from orchestrator.models.model_folder import CARD_FILE, DESCRIPTION_FILE, ModelDescription

    say(f"Updating the model card of models:/{version.name}/{version.version}")
    location, _, folder_name = str(version.source).rpartition("/")
    with tempfile.TemporaryDirectory() as scratch:
        stored.client.download(location, f"{folder_name}/artifacts/{DESCRIPTION_FILE}", scratch)
        sections = card_sections(stored, choice, model, ModelDescription.read(Path(scratch, folder_name)))
        file = stored.client.download(location, f"{folder_name}/{CARD_FILE}", scratch)
        shown = (version.description or "").partition(REST_OF_THE_CARD)[0]
        if file.read_text(encoding="utf-8").startswith(shown):
            stored.client.update_model_version(version.name, version.version, _short_card(sections))
        else:
            warn(
                "its description in MLflow has been edited, so it keeps its old figures. "
                f"The new card is {version.source}/{CARD_FILE}."
            )
        file.write_text(whole_card(sections), encoding="utf-8")
        stored.client.upload(location, file, folder_name)


def _short_card(sections: list[str]) -> str:
    """Return as much of the card as fits into the description of a model version."""
    return markdown.join_within_limit(
        sections, f"{REST_OF_THE_CARD} the model's file MODEL_CARD.md. `ordsweep export` gives you that file."
    )


def _set_aliases(
    client: RunStore, version: ModelVersion, alias: str | None, is_new: bool, against: list[str]
) -> list[str]:
    """Give the version its aliases, and return all that it then has.

    It gets `alias`, if there is one. It becomes the champion if the model has none whose files still exist, and nothing
    speaks `against` it. Otherwise a new version becomes the challenger, unless `alias` was given. A challenger that is
    promoted to champion stops being the challenger.
    """
    name, number = version.name, str(version.version)
    version_by_alias = {key: str(holder) for key, holder in client.get_registered_model(name).aliases.items()}
    new_aliases = [alias] if alias else []
    has_champion = CHAMPION in version_by_alias and has_files(client, client.get_model_version_by_alias(name, CHAMPION))
    if not has_champion and not against:
        new_aliases.append(CHAMPION)
    elif is_new and not alias:
        new_aliases.append(CHALLENGER)
    if not has_champion and CHAMPION not in new_aliases:
        warn(
            f"models:/{name}/{number} does not become the champion, because {'; and '.join(against)}. To make it the "
            "champion all the same, give `ordsweep register` the option --alias champion."
        )
    for new_alias in new_aliases:
        client.set_registered_model_alias(name, new_alias, number)
    if CHAMPION in new_aliases and CHALLENGER not in new_aliases and version_by_alias.get(CHALLENGER) == number:
        client.delete_registered_model_alias(name, CHALLENGER)
    return sorted(client.get_model_version(name, number).aliases)
