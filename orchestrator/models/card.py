"""Gather what a model's card rests on. `analysis.report.card` puts it into words."""

from dataclasses import asdict, replace
from functools import partial
from typing import Any

from analysis.outages import read_in_threads
from analysis.report.card import Card, ModelFacts
from analysis.scoring.metrics import METRICS
from analysis.stored.plan import FROZEN_DECAY, StoredTrial, levels_in_words
from analysis.stored.runs import StoredSweep
from analysis.studies.from_parts import study_of_parts
from analysis.studies.from_sweep import leaks_of
from analysis.studies.options import ReportOptions
from analysis.studies.parts import Part
from analysis.studies.study import Study
from analysis.studies.sweep_parts import PARALLEL_DOWNLOADS, designs_of, with_names
from analysis.wording.findings import Finding
from orchestrator.models.choosing import Choice
from orchestrator.models.description import ModelDescription
from orchestrator.models.members import Members
from trainables.trial import Trial
from trainables.weights.published import licence

INTERNAL_SETTINGS = ("deep_colour", "exact_levels", "extractor")
SETTINGS_OF_TRIAL = {"architecture", "pretrained", "weights", "frozen", "views", "pool", "method", "loss", "workers"}


def make_card(members: Members, choice: Choice, description: ModelDescription) -> Card:
    trial = members.trials[0]
    facts = ModelFacts(
        plan=members.stored.plan,
        trial=choice.trial,
        run_ids=[run.info.run_id for run in members.runs],
        best_epoch=int(members.runs[0].data.metrics["best_epoch"]),
        metric=choice.metric,
        limits=choice.options,
        n_incomplete_splits=choice.n_incomplete_splits,
        history=_history(members, choice),
        licence=licence_of(trial),
        splitting=dict(trial.splitting),
        training=_training_settings(trial, members.dataset.unit),
        preprocessing={key: value for key, value in description.preprocessing.items() if key not in INTERNAL_SETTINGS},
        files_per_case=description.files_per_case,
        has_probabilities=description.kind != "score",
        knows_unfamiliar_images=bool(
            description.appearance and description.appearance.mean and not trial.only_variables
        ),
        calibration=description.calibration,
        calibrated_on=description.calibrated_on,
        validates_singly=members.validates_singly,
        variables=[asdict(each) for each in description.variables[: len(description.example_cells)]],
        example_cells=description.example_cells,
        only_variables=description.only_variables,
    )
    of_choosing = None if members.is_ensemble else study_of_choosing(members.stored, choice.winners)
    return Card(facts, members.study(description.calibration), of_choosing)


def study_of_choosing(stored: StoredSweep, winners: list[StoredTrial]) -> Study:
    """Return a study of one method: to take whichever candidate is best on a split's validation images."""
    plan, file_name = stored.plan, stored.scored_file

    def read(row: StoredTrial) -> Part:
        answers = with_names(stored, row, file_name, stored.decided(row, file_name))
        return Part(row.dataset, "any", "best on validation", row.split, stored.main_part, partial(replace, answers))

    return study_of_parts(
        plan.name,
        list(read_in_threads(read, winners, PARALLEL_DOWNLOADS)),
        {name: dataset.classes for name, dataset in plan.datasets.items()},
        ReportOptions(metrics=list(METRICS)),
        [],
        designs=designs_of(plan),
        leaks=leaks_of(plan),
        unit=plan.datasets[winners[0].dataset].unit,
    )


def licence_of(trial: Trial) -> Finding | None:
    """A model holds its starting weights, or weights that were made from them, so their licence may bind its users."""
    if trial.pretrained:
        return Finding("licence_of_published_weights", licence=licence(trial.architecture))
    return Finding("licence_unknown") if trial.weights else None


def _history(members: Members, choice: Choice) -> list[Finding]:
    """Say why the model was chosen, and whatever was unusual in its training."""
    stored, row, is_ensemble = members.stored, choice.trial, members.is_ensemble
    history = [choice.reason]
    if is_ensemble and (n_collapsed := len(choice.cell) - len(members.rows)):
        history.append(Finding("ensemble_without_collapsed", runs=n_collapsed))
    if {run.info.run_id for run in members.runs} != {stored.runs[each.trial_id].info.run_id for each in members.rows}:
        history.append(Finding("model_trained_again", is_ensemble=is_ensemble))
    if (n_finished := len(stored.finished())) < len(stored.plan.trials):
        history.append(Finding("model_of_unfinished_sweep", finished=n_finished, planned=len(stored.plan.trials)))
    if condition := stored.plan.condition_of(row):
        history.append(Finding("model_of_condition", condition=levels_in_words(condition)))
    if row.tuned:
        history.append(Finding("model_tuned", settings=row.tuned_in_words, split=row.split, is_ensemble=is_ensemble))
    if any(run.data.tags["diverged"] == "true" for run in members.runs):
        history.append(Finding("model_diverged", is_ensemble=is_ensemble))
    return history


def _training_settings(trial: Trial, unit: str) -> dict[str, Any]:
    settings = trial.recipe.model_dump(mode="json", exclude_none=True) | trial.parameters
    settings.setdefault("weight_decay", FROZEN_DECAY[unit])
    return settings | trial.model_dump(include=SETTINGS_OF_TRIAL, exclude_defaults=True)
