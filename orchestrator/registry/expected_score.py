"""Estimate how well a chosen model will do on new patients.

The chosen run's own test score is too good, and so is the mean of its cell, because the cell was chosen on validation
images that are other splits' test images. The choice is therefore repeated inside each split, whose test images had no
say in it, and the winners' test scores are averaged.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from analysis.patients.design import Design
from analysis.patients.estimate import Estimate
from analysis.patients.evidence import gather_evidence
from analysis.patients.scored_parts import ScoredPart
from analysis.results.runs import StoredSweep
from analysis.results.stored_plan import StoredTrial
from analysis.results.sweep_parts import designs_of, main_part, scored_parts
from analysis.scoring.metrics import METRICS
from orchestrator.registry.model_runs import ModelRuns

Scores = dict[str, Estimate]  # by metric, without the metrics that are undefined


def score_of_choosing(stored: StoredSweep, winners: list[StoredTrial]) -> Scores:
    """Average the scores of each split's winner, as if the winners were the runs of one method."""
    parts = [part for part in scored_parts(stored, winners) if part.part == main_part(stored.plan)]
    return score_as_one_method(parts, designs_of(stored.plan))


def own_scores(model: ModelRuns) -> dict[str, Scores]:
    """Return the model's own scores on the external sets that it graded, and on an official test set."""
    parts = scored_parts(model, [model.members[0][0]])
    return {
        part.part: score_as_one_method([part], {part.part: "one_model"})
        for part in parts
        if part.part != main_part(model.plan) or model.has_official_test_part
    }


def score_as_one_method(parts: Sequence[ScoredPart], designs: Mapping[str, Design]) -> Scores:
    """Estimate each built-in metric from one run for each split, whatever their architectures and methods."""
    relabelled = [replace(part, architecture="", method="") for part in parts]
    (evidence,) = gather_evidence(relabelled, list(METRICS), designs)
    return {metric: estimate for metric in METRICS for estimate in evidence.cell_scores(metric).values()}
