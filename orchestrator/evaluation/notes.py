"""Tell the user which images an evaluation left out, and why its scores could still be too good."""

from collections import Counter

import numpy as np
import pandas as pd

from analysis.errors import abbreviate_list, pluralize
from analysis.report.numbers import join_with_and
from orchestrator.evaluation.graded_sets import GradedSet, Reason

LEFT_OUT_TABLE = "left_out"
SEEN_IN_WORDS = {
    Reason.TRAINING: "{} that the model was trained on",
    Reason.VALIDATION: "{} on which it was chosen or calibrated",
    Reason.SAME_PATIENT: "{} whose patient it has seen in those",
}
SEEN_IMAGES_UNKNOWN = (
    "It is not known which images this model was trained on, so none was left out for that reason. If some of these "
    "images or patients were in its study, the scores are too good. The model does not list its images (those of "
    "release 0.1.0 do not), and this home does not have its packed dataset. To pack that again, run "
    "`ordsweep data SWEEP_FILE`."
)
OWN_STARTING_WEIGHTS = (
    "The model started from a file of weights. Images on which those weights were trained are not recognised, so if "
    "any are among these, the scores are too good."
)
OTHER_TARGETS = (
    "The model was not registered with this grade for referral, sensitivity or coverage. A threshold or ranges for "
    "another target have to be cross-fitted on these images, and are not those that the model gives."
)
REASONS_IN_WORDS = {
    Reason.TRAINING: "the model was trained on it",
    Reason.VALIDATION: "the model was chosen or calibrated on it",
    Reason.SAME_PATIENT: "the model has seen its patient",
    Reason.UNREADABLE: "it could not be graded",
    Reason.DROPPED: "its row could not be used",
}
LIMITS_OF_RECOGNITION = (
    "An image that the model has seen is recognised only as an exact copy, under any name. A copy that was resized or "
    "saved in another format is not. A patient is recognised only if the set also holds such an exact copy of one of "
    "their images. Make sure that the other patients are new."
)


def left_out_table(graded_sets: list[GradedSet]) -> pd.DataFrame:
    rows = [
        (graded.source.dataset, graded.source.part, image, str(reason), detail)
        for graded in graded_sets
        for image, reason, detail in graded.left_out
    ]
    return pd.DataFrame(rows, columns=["dataset", "part", "image", "reason", "detail"])


def count_left_out(graded_sets: list[GradedSet]) -> dict[tuple[str, str], dict[str, int]]:
    """Count the images that were left out, by dataset and part, and then by reason."""
    return {
        (graded.source.dataset, graded.source.part): Counter(REASONS_IN_WORDS[each.reason] for each in graded.left_out)
        for graded in graded_sets
    }


def describe_left_out(graded: GradedSet) -> list[str]:
    """Return sentences that count the set's images that are not scored, by the reason."""
    details = {reason: [image.detail for image in graded.left_out if image.reason == reason] for reason in Reason}
    title, notes = graded.source.title, []
    seen = [words.format(pluralize(len(details[r]), "image")) for r, words in SEEN_IN_WORDS.items() if details[r]]
    if seen:
        notes.append(f"In {title}, the scores leave out {join_with_and(seen)}.")
    if unreadable := details[Reason.UNREADABLE]:
        notes.append(
            f"In {title}, the scores leave out {pluralize(len(unreadable), 'image')} that could not be graded "
            f"({abbreviate_list(unreadable, 3, '; ')})."
        )
    if dropped := details[Reason.DROPPED]:
        notes.append(
            f"In {title}, the scores leave out {pluralize(len(dropped), 'row')} that could not be used "
            f"({abbreviate_list(dropped, 3, '; ')})."
        )
    return notes


def evaluation_notes(graded_sets: list[GradedSet], classes: list[str], knows_seen_images: bool) -> list[str]:
    notes = [] if knows_seen_images else [SEEN_IMAGES_UNKNOWN]
    for graded in graded_sets:
        notes += (
            describe_left_out(graded) + _describe_scored(graded, classes) + _describe_namesakes(graded, graded_sets)
        )
    if any(graded.left_out for graded in graded_sets):
        notes.append(f"{LEFT_OUT_TABLE}.csv lists everything that was left out.")
    return notes + ([LIMITS_OF_RECOGNITION] if knows_seen_images else [])


def _describe_scored(graded: GradedSet, classes: list[str]) -> list[str]:
    title, notes = graded.source.title, []
    if graded.images is None:
        return [f"In {title}, no image is left to score."]
    if graded.n_in_other_splits:
        notes.append(
            f"In {title}, the scores include {pluralize(graded.n_in_other_splits, 'image')} from the model's own test "
            "part. It was not trained on them. But if its study had several splits, they were validation images of "
            "others, and helped to choose its architecture and method, so the scores can be too good. The expected "
            "performance on the model's card is free of this."
        )
    if absent := [classes[rank] for rank in np.setdiff1d(range(len(classes)), graded.images.graded.labels)]:
        notes.append(
            f"In {title}, no scored image is of class {abbreviate_list(map(repr, absent))}. The other classes keep "
            "their ranks, but the scores cannot be compared with those on a set that has every class."
        )
    if graded.source.samples.groups is None:
        notes.append(
            f"In {title}, no patients are named, so each image counts as one patient. If a patient has several images, "
            "the intervals are too narrow."
        )
    return notes


def _describe_namesakes(graded: GradedSet, graded_sets: list[GradedSet]) -> list[str]:
    """Warn of patients who are named like one that the model has seen in another set of the same dataset.

    They are not left out, because two sources often give the same number to different patients.
    """
    if graded.images is None or graded.source.samples.groups is None:
        return []
    seen_names = set()
    for other in graded_sets:
        if other is not graded and other.source.dataset == graded.source.dataset and other.source.samples.groups:
            group_of = dict(zip(other.source.samples.ids, other.source.samples.groups, strict=True))
            seen_names |= {group_of[left.image] for left in other.left_out if left.reason in SEEN_IN_WORDS}
    group_of = dict(zip(graded.source.samples.ids, graded.source.samples.groups, strict=True))
    if not (n_images := sum(group_of[image] in seen_names for image in graded.images.ids)):
        return []
    return [
        f"In {graded.source.title}, the scores include {pluralize(n_images, 'image')} whose patient has the same name "
        "as one that the model has seen. If they are the same people, the scores are too good."
    ]
