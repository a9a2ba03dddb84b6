"""List what each finished trial of a stored sweep answered for every image, for the patient-level statistics."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial

import numpy as np

from analysis.patients.design import Design
from analysis.patients.scored_parts import TEST_PART, GradedImages, ScoredPart
from analysis.results.runs import VALIDATION_FILE, StoredSweep
from analysis.results.stored_plan import StoredPlan, StoredTrial
from analysis.scoring.decisions import RULES
from analysis.scoring.metrics import Graded

# Runs of release 0.1.0 do not hold their images' groups. Given a dataset's fingerprint, this function returns the group
# of each image id, or None if the packed dataset is gone.
FindGroups = Callable[[str], Mapping[str, str] | None]


def scored_parts(
    stored: StoredSweep, trials: Iterable[StoredTrial], find_groups: FindGroups = lambda fingerprint: None
) -> list[ScoredPart]:
    """Return the parts on which these finished trials were scored, each under the trial's decision rule."""
    return [
        ScoredPart(
            trial.dataset,
            trial.architecture,
            trial.method,
            trial.split,
            main_part(stored.plan),
            partial(_load, stored, trial, stored.scored_file, find_groups),
        )
        for trial in trials
    ]


def main_part(plan: StoredPlan) -> str:
    """Return the name of the part on which the sweep's own datasets are scored."""
    return "validation" if plan.scored_on_validation else TEST_PART


def designs_of(plan: StoredPlan) -> dict[str, Design]:
    """Return the design of each part by its name. An unfinished sweep's design could not be told from its splits."""
    return {main_part(plan): "fixed" if plan.repeats_are_seeds else "folds" if plan.folds else "holdouts"}


def _load(stored: StoredSweep, trial: StoredTrial, file_name: str, find_groups: FindGroups) -> GradedImages:
    outputs = stored.outputs(trial, file_name)
    validation = stored.outputs(trial, VALIDATION_FILE) if RULES[trial.rule].is_fitted else None
    groups = outputs.groups
    if groups is None and (group_of := find_groups(stored.plan.datasets[trial.dataset].fingerprint)):
        groups = np.array([group_of[image] for image in outputs.ids])
    return GradedImages(outputs.ids, groups, Graded(outputs, trial.rule, validation))
