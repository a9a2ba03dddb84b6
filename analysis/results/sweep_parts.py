"""List what each finished trial of a stored sweep answered for every image, for the patient-level statistics."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from analysis.errors import abbreviate_list, pluralize
from analysis.patients.design import Design
from analysis.patients.scored_parts import TEST_PART, VALIDATION_PART, GradedImages, ScoredPart
from analysis.results.external_scores import ExternalState
from analysis.results.runs import VALIDATION_FILE, StoredSweep
from analysis.results.stored_plan import StoredPlan, StoredTrial
from analysis.scoring.decisions import RULES
from analysis.scoring.metrics import Graded

EXTERNAL_NOTES = {
    ExternalState.WAITING: "The results on {set} leave out {trials} for which it has not been scored yet. Run the "
    "sweep again to score it.",
    ExternalState.FAILED: "The results on {set} leave out {trials} for which scoring it failed. `ordsweep status` "
    "shows the errors, and running the sweep again retries.",
    ExternalState.NOT_FINITE: "The results on {set} leave out {trials} whose outputs for some of its images were not "
    "finite numbers. Leaving out a network that failed can make its method look better than it is.",
    ExternalState.NOT_REPRODUCED: "To score {set}, {trials} had to be trained again, and did not give the same "
    "validation outputs as the first time. This can happen on a GPU or on other hardware. Those external results come "
    "from networks with the same settings and training images, but not from those that gave the other results.",
}


def scored_parts(stored: StoredSweep, trials: Iterable[StoredTrial]) -> list[ScoredPart]:
    """Return the parts on which these finished trials were scored, each under the trial's decision rule.

    The external sets come last. A trial that has no score on one is left out of it, which `external_notes` reports.
    """
    main_parts: list[ScoredPart] = []
    external_parts: list[ScoredPart] = []
    for trial in trials:
        part_of_trial = partial(ScoredPart, trial.dataset, trial.architecture, trial.method, trial.split)
        load, load_validation = partial(_load, stored, trial), partial(validation_images, stored, trial)
        load_scored = partial(load, stored.scored_file, VALIDATION_FILE)
        main_parts.append(
            part_of_trial(
                main_part(stored.plan), load_scored, None if stored.plan.scored_on_validation else load_validation
            )
        )
        for key, state in stored.external_states(trial).items():
            if state.has_score:
                record = stored.external_record(trial, key)
                validation_file = record.validation_file if state == ExternalState.NOT_REPRODUCED else VALIDATION_FILE
                load_set = partial(load, record.outputs_file, validation_file)
                external_parts.append(part_of_trial(key, load_set, partial(load_validation, validation_file)))
    return main_parts + external_parts


def validation_images(stored: StoredSweep, trial: StoredTrial, file_name: str = VALIDATION_FILE) -> GradedImages:
    return _load(stored, trial, file_name, file_name)


def datasets_without_names(stored: StoredSweep) -> list[str]:
    """List the datasets whose names or attributes neither the plan nor the home has. Earlier plans hold their own."""
    return [
        name
        for name, dataset in stored.plan.datasets.items()
        if stored.plan.format_version >= 3 and not all(map(stored.find_names, dataset.sets))
    ]


def external_notes(stored: StoredSweep, trials: Iterable[StoredTrial]) -> list[str]:
    """Return a note for each way in which these finished trials' results on an external set fall short."""
    titles: defaultdict[tuple[str, str, ExternalState], dict[str, str]] = defaultdict(dict)  # by trial id
    for trial in trials:
        for key, state in stored.external_states(trial).items():
            titles[trial.dataset, key, state].setdefault(trial.trial_id, trial.title)
    notes = [
        EXTERNAL_NOTES[state].format(
            set=f"the external set {key} of {dataset}",
            trials=f"{pluralize(len(of_trial), 'finished trial')} ({abbreviate_list(of_trial.values(), 3, '; ')})",
        )
        for (dataset, key, state), of_trial in titles.items()
        if state in EXTERNAL_NOTES
    ]
    return notes + [
        f"In the external set {key} of {name}, {pluralize(external.dropped, 'row')} could not be used. "
        "Run `ordsweep data` to see why."
        for name, dataset in stored.plan.datasets.items()
        for key, external in dataset.external.items()
        if external.dropped
    ]


def main_part(plan: StoredPlan) -> str:
    """Return the name of the part on which the sweep's own datasets are scored."""
    return VALIDATION_PART if plan.scored_on_validation else TEST_PART


def designs_of(plan: StoredPlan) -> dict[str, Design]:
    """Return the design of each part by its name. An unfinished sweep's design could not be told from its splits."""
    main_design: Design = "fixed" if plan.repeats_are_seeds else "folds" if plan.folds else "holdouts"
    external: dict[str, Design] = {key: "fixed" for dataset in plan.datasets.values() for key in dataset.external}
    return {main_part(plan): main_design, **external}


def _load(stored: StoredSweep, trial: StoredTrial, file_name: str, validation_file: str) -> GradedImages:
    outputs, source = stored.outputs(trial, file_name), stored.source_of(trial, file_name)
    validation = stored.outputs(trial, validation_file) if RULES[trial.rule].is_fitted else None
    images = GradedImages(outputs.ids, outputs.groups, Graded(outputs, trial.rule, validation), groups_span_parts=True)
    if outputs.has_names:
        return replace(images, attributes=source.attributes.of_images(outputs.ids))
    if (names := stored.find_names(source)) is None:
        return replace(images, rows=outputs.ids)
    # The bootstrap draws each patient by their name, so a report on predictions.csv gives the same intervals.
    ids = names.images[rows := outputs.ids]
    return replace(images, ids=ids, groups=names.patients[rows], attributes=names.attributes.of_images(ids), rows=rows)
