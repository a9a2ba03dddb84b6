"""Read every run's answers once, and keep only the much smaller evidence that the statistics need."""

import hashlib
from collections import defaultdict
from dataclasses import dataclass

from analysis.errors import InputError, abbreviate_list, pluralize
from analysis.patients.evidence import Evidence
from analysis.patients.influence import MeasuredPart, measure
from analysis.results.results import Results


@dataclass(frozen=True)
class Answers:
    """What is known of all runs' answers for single images."""

    evidence: list[Evidence]  # for each dataset and part
    n_classes: int  # the most that any dataset has
    attributes: list[str]  # the names of those that any dataset has
    digest: str  # a hash of all the answers
    notes: list[str]

    @property
    def parts(self) -> list[MeasuredPart]:
        return [run for evidence in self.evidence for run in evidence.runs]


def read_answers(results: Results) -> Answers:
    """Measure each scored part. One that cannot be read is left out, and a note says so."""
    by_test_set: defaultdict[tuple[str, str], list[MeasuredPart]] = defaultdict(list)
    attributes: set[str] = set()
    digest, n_classes, errors = hashlib.sha256(), 0, []
    for part in results.scored_parts:
        try:
            images = part.load()
        except InputError as error:
            errors.append(str(error))
            continue
        by_test_set[part.dataset, part.part].append(measured := measure(part, results.metrics, images))
        n_classes = max(n_classes, images.graded.n_classes)
        attributes.update(images.attributes)
        for array in (measured.images, measured.patients, images.graded.labels, images.graded.outputs.values):
            digest.update(array.tobytes())
    evidence = [Evidence(runs, results.designs.get(part)) for (_, part), runs in by_test_set.items()]
    notes = []
    if errors:
        notes.append(
            f"{pluralize(len(errors), 'file')} of saved outputs could not be read, so the predictions, estimates and "
            f"comparisons leave those runs out. The first error was: {errors[0]}"
        )
    if without_patients := dict.fromkeys(each.dataset for each in evidence if not each.knows_patients):
        notes.append(
            f"There are no patient-level intervals for {abbreviate_list(without_patients)}. Runs of release 0.1.0 do "
            "not say which images belong to the same patient, and the packed dataset that does is not in this home. "
            "To bring it back, run `ordsweep data` on the sweep file. Nothing has to be trained again."
        )
    return Answers(evidence, n_classes, sorted(attributes), digest.hexdigest(), notes)
