"""Read every run's answers once, and keep only the much smaller evidence that the statistics need."""

import hashlib
from collections import defaultdict
from dataclasses import dataclass

from analysis.errors import abbreviate_list
from analysis.stats.evidence import Evidence, MeasuredPart, measure
from analysis.studies.study import SHARED_RULE, Study


@dataclass(frozen=True)
class Answers:
    """What is known of all runs' answers for single images."""

    evidence: list[Evidence]  # for each dataset and part
    under_shared_rule: list[Evidence]  # the same, on `Study.shared_rule_metric` if there is one
    n_classes: int  # the most that any dataset has
    attributes: list[str]  # the names of those that any dataset has
    digest: str  # a hash of all the answers
    notes: list[str]

    @property
    def parts(self) -> list[MeasuredPart]:
        return [run for evidence in self.evidence for run in evidence.runs]


def read_answers(results: Study) -> Answers:
    """Measure each scored part. One that cannot be read raises an InputError, since it could change the winner."""
    by_test_set: defaultdict[tuple[str, str], list[MeasuredPart]] = defaultdict(list)
    read_alike: defaultdict[tuple[str, str], list[MeasuredPart]] = defaultdict(list)
    attributes: set[str] = set()
    digest, n_classes = hashlib.sha256(), 0
    for part in results.parts:
        images = part.load()
        by_test_set[part.dataset, part.part].append(measured := measure(part, results.metrics, images))
        if metric := results.shared_rule_metric:
            read_alike[part.dataset, part.part].append(measure(part, [metric], images.under(SHARED_RULE)))
        n_classes = max(n_classes, images.n_classes)
        attributes.update(images.attributes)
        for array in (measured.images, measured.patients, images.labels, images.outputs):
            digest.update(array.tobytes())
    evidence, shared = (
        [Evidence(runs, results.designs.get(part), results.lower_is_better) for (_, part), runs in each.items()]
        for each in (by_test_set, read_alike)
    )
    notes = []
    if without_patients := dict.fromkeys(each.dataset for each in evidence if not each.knows_patients):
        notes.append(
            f"There are no patient-level intervals for {abbreviate_list(without_patients)}. Runs of release 0.1.0 do "
            "not say which images belong to the same patient, and the packed dataset that does is not in this home. "
            "To bring it back, run `ordsweep data` on the sweep file. Nothing has to be trained again."
        )
    return Answers(evidence, shared, n_classes, sorted(attributes), digest.hexdigest(), notes)
