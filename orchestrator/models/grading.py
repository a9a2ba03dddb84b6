"""Grade labelled cases with a model, leaving out those on which its score would be too good."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from analysis.errors import InputError, abbreviate_list, pluralize
from analysis.scoring.predictions import Predictions
from analysis.tables.patients import plain_spelling
from orchestrator.models.grader import Grader
from orchestrator.models.image_files import in_batches
from orchestrator.models.labelled_sets import LabelledSet
from orchestrator.models.seen_images import SeenImages, StudyPatients, hashes_of, image_hash
from trainables.data.copies import without_copies
from trainables.data.files.progress_bar import progress_bar
from trainables.data.opening import OpenedFile, Unreadable, open_cases
from trainables.data.patients import name_patients
from trainables.data.preprocessing import Preprocessing
from trainables.data.samples import Hashes
from trainables.networks.placement import strict_float32

# These say why a case is not scored. The dataset's format drops a row that has no grade, for example.
TRAINING, VALIDATION, SAME_PATIENT = "training", "validation", "same patient"
UNREADABLE, DROPPED = "unreadable", "dropped"
ACCOUNT_COLUMNS = ["dataset", "part", "image", "reason", "detail", "hashes"]


def grade_sets(
    sets: list[LabelledSet], grader: Grader, seen: SeenImages, patients: StudyPatients
) -> tuple[dict[tuple[str, str], Predictions], pd.DataFrame]:
    """Return the answers by dataset and part, and an account with a row for each case and each dropped row.

    In the account, `reason` is null for the cases that are scored. A set with no such case has no answers.
    """
    require_known_patients(sets, patients)
    answers, account = {}, []
    for labelled in sets:
        key = labelled.dataset, labelled.part
        predictions, rows = _grade_set(labelled, grader, seen, patients)
        rows += [(where, DROPPED, f"{where}: {reason}", frozenset()) for where, reason in labelled.dropped]
        account += [(*key, *row) for row in rows]
        if predictions is not None:
            answers[key] = predictions
    return answers, pd.DataFrame(account, columns=ACCOUNT_COLUMNS)


def require_known_patients(sets: list[LabelledSet], patients: StudyPatients) -> None:
    """Raise an InputError if a set's patients cannot be compared with the model's, and nobody vouches for them."""
    # Only the study's own sweep file gives the patients of DICOM files the pseudonyms that they have in the study.
    named = {plain_spelling(name) for each in sets for name in set(each.samples.groups or ())}
    are_hidden = patients.are_pseudonyms and not patients.names <= named
    for each in sets:
        has_names = each.samples.groups or each.samples.named_cases
        if has_names and each.same_patients is not False and (patients.is_missing or are_hidden):
            cause, remedy = (
                ("this home lacks its packed dataset", "use the home of its study, or run `ordsweep data SWEEP_FILE`")
                if patients.is_missing
                else (
                    "their DICOM ids are stored nowhere",
                    "evaluate the study's whole sweep file, with these as an external set",
                )
            )
            raise InputError(
                f"the patients of {each.title} cannot be compared with those on whom the model was trained, because "
                f"{cause}. If all of them are new, say so with --no-same-patients. Otherwise {remedy}."
            )


@strict_float32()
def _grade_set(
    labelled: LabelledSet, grader: Grader, seen: SeenImages, study_patients: StudyPatients
) -> tuple[Predictions | None, list[tuple[Any, ...]]]:
    """Grade the set a batch at a time, so that only the answers stay in memory. Also give its rows of the account."""
    samples, settings, unit = labelled.samples, Preprocessing(**grader.description["preprocessing"]), grader.unit
    is_namesake = labelled.namesakes(study_patients)
    left_out: dict[int, tuple[str, str]] = {}  # the reason and any detail, by row
    namesakes: list[int] = []
    hashes_by_row: list[Hashes] = []

    def unseen_cases() -> Iterator[tuple[int, list[Any]]]:
        with progress_bar(f"Grading {pluralize(len(samples), unit)} of {labelled.title}", len(samples)) as advance:
            for row, files in enumerate(map(list, open_cases(samples, labelled.images, settings, grader.code))):
                advance(1)
                opened = [file for file in files if isinstance(file, OpenedFile)]
                # If no file can be read, a stand-in for its hashes makes the case a copy of no other.
                own = Hashes.of_case([file.hashes for file in opened] or [Hashes.of_file(f"row {row}", None)])
                hashes_by_row.append(own)
                # One file that the model has seen is enough, whatever the others are.
                if (hashes := set(map(image_hash, [own.digest, own.picture, *own.of_files]))) & seen.train:
                    left_out[row] = TRAINING, ""
                elif hashes & seen.validation:
                    left_out[row] = VALIDATION, ""
                elif unreadable := [file for file in files if isinstance(file, Unreadable)]:
                    left_out[row] = UNREADABLE, f"{unreadable[0].where}: {unreadable[0].reason}"
                elif is_namesake[row] and labelled.same_patients is not False:
                    namesakes.append(row)
                else:
                    yield row, [file.content for file in opened]

    answers = {}
    for batch in in_batches(unseen_cases()):
        cells = [labelled.cells_of(samples.ids[row]) for row in batch]
        for row, answer in zip(batch, grader.grade(list(batch.values()), cells=cells), strict=True):
            if "error" in answer:
                left_out[row] = UNREADABLE, f"{samples.ids[row]}: {answer['error']}"
            else:
                answers[row] = answer["outputs"], answer["rank"], answer["is_unfamiliar"]
    samples = samples.with_hashes(hashes_by_row)

    # Whoever has one of the model's own images in this set is surely its patient. A name alone may be another's.
    patients = name_patients(samples)
    seen_patients = {patients[row] for row, (reason, _) in left_out.items() if reason != UNREADABLE}
    if labelled.same_patients is None and (unsure := [row for row in namesakes if patients[row] not in seen_patients]):
        names = np.unique(patients[unsure])
        raise InputError(
            f"{labelled.title} has {pluralize(len(unsure), unit)} of {pluralize(len(names), 'patient')} named like "
            f"those of the model's study ({abbreviate_list(names, 3)}). If they are the same people, give "
            "--same-patients, which leaves them out. If not, give --no-same-patients."
        )
    relatives = [row for row in answers if patients[row] in seen_patients]
    left_out |= dict.fromkeys(namesakes + relatives, (SAME_PATIENT, ""))
    if labelled.drops_copies:
        row_of = {image: row for row, image in enumerate(samples.ids)}
        for image, reason in without_copies(samples)[2]:
            left_out.setdefault(row_of[image], (DROPPED, f"{image}: {reason}"))

    account = [
        (image, *left_out.get(row, (None, "")), hashes_of(samples, [row])) for row, image in enumerate(samples.ids)
    ]
    if not (rows := [row for row in answers if row not in left_out]):
        return None, account
    outputs, ranks, is_unfamiliar = map(np.array, zip(*(answers[row] for row in rows), strict=True))
    ids = np.array(samples.ids)[rows]
    predictions = Predictions(
        kind=grader.description["kind"],
        outputs=outputs,
        labels=samples.labels[rows].astype(np.int64),
        ids=ids,
        n_classes=len(grader.description["classes"]),
        patients=patients[rows],
        decided=ranks,
        attributes={
            name: np.array([values.get(image, "") for image in ids], object)
            for name, values in labelled.attributes.items()
        },
        is_unfamiliar=is_unfamiliar,
    )
    if rated := labelled.ratings:
        are_median = rated.labels_are_median
        predictions = replace(predictions, ratings=rated.of(ids), raters=rated.raters, labels_are_median=are_median)
    return predictions, account
