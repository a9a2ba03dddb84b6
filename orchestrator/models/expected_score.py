"""Estimate how well a chosen model will do on new patients.

The chosen run's own test score is too good, and so is the mean of its cell, because the cell was chosen on validation
images that are other splits' test images. The choice is therefore repeated inside each split, whose test images had no
say in it, and the winners' test scores are averaged.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from analysis.scoring.metrics import METRICS
from analysis.stats.estimate import Estimate
from analysis.stats.evidence import gather_evidence
from analysis.stored.plan import StoredTrial
from analysis.stored.runs import StoredSweep
from analysis.studies.design import Design
from analysis.studies.parts import Part
from analysis.studies.sweep_parts import designs_of, scored_parts
from orchestrator.models.members import ModelRuns

Scores = dict[str, Estimate]  # by metric, without the metrics that are undefined


def score_of_choosing(stored: StoredSweep, winners: list[StoredTrial]) -> Scores:
    """Average the scores of each split's winner, as if the winners were the runs of one method."""
    parts = [part for part in scored_parts(stored, winners) if part.part == stored.main_part]
    return score_as_one_method(parts, designs_of(stored.plan))


def own_scores(model: ModelRuns) -> dict[str, Scores]:
    """Return the model's own scores on the external sets that it graded, and on an official test set."""
    parts = scored_parts(model, [model.members[0][0]])
    return {
        part.part: score_as_one_method([part], {part.part: "one_model"})
        for part in parts
        if part.part != model.main_part or model.has_official_test_part
    }


def score_as_one_method(parts: Sequence[Part], designs: Mapping[str, Design]) -> Scores:
    """Estimate each built-in metric from one run for each split, whatever their architectures and methods."""
    relabelled = [replace(part, architecture="", method="") for part in parts]
    (evidence,) = gather_evidence(relabelled, list(METRICS), designs)
    return {metric: estimate for metric in METRICS for estimate in evidence.cell_scores(metric).values()}
