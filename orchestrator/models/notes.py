"""Tell the user which images an evaluation left out, and why its scores could still be too good."""

from collections import Counter

import numpy as np
import pandas as pd

from analysis.errors import abbreviate_list, pluralize
from analysis.wording.numbers import join_with_and
from orchestrator.models.grading import GradedSet, Reason

LEFT_OUT_TABLE = "left_out"
COUNTED_IN_WORDS = {
    Reason.TRAINING: "{} that the model was trained on",
    Reason.VALIDATION: "{} on which it was chosen or calibrated",
    Reason.SAME_PATIENT: "{} whose patient it has seen",
    Reason.UNREADABLE: "{} that could not be graded",
    Reason.DROPPED: "{} that could not be used",
}
SEEN_IMAGES_UNKNOWN = (
    "It is not known which images this model was trained on. The person who ran this evaluation said that all of these "
    "are of new patients."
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
    "An image that the model has seen is recognised by its pixels, under any name. A copy that was resized or "
    "compressed with loss is not. A patient is recognised by their name, or by such a copy of one of their images."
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
    """Return a sentence that counts the set's images that are not scored. It is for the page, so it names none."""
    counts = Counter(image.reason for image in graded.left_out)
    clauses = [
        words.format(pluralize(counts[reason], "row" if reason == Reason.DROPPED else "image"))
        for reason, words in COUNTED_IN_WORDS.items()
        if counts[reason]
    ]
    return [f"In {graded.source.title}, the scores leave out {join_with_and(clauses)}."] if clauses else []


def explain_empty_set(graded: GradedSet) -> str:
    details = [image.detail for image in graded.left_out if image.detail]
    return " ".join([*describe_left_out(graded), abbreviate_list(details, 3, "; ")]).strip()


def evaluation_notes(graded_sets: list[GradedSet], classes: list[str], knows_seen_images: bool) -> list[str]:
    notes = [] if knows_seen_images else [SEEN_IMAGES_UNKNOWN]
    for graded in graded_sets:
        notes += describe_left_out(graded) + _describe_scored(graded, classes)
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
    if n_unfamiliar := int(np.sum(graded.images.is_unfamiliar)):
        notes.append(
            f"In {title}, the model warns that {pluralize(n_unfamiliar, 'image')} of those scored "
            f"{'looks' if n_unfamiliar == 1 else 'look'} unlike its training images. The ranges and referrals are "
            "those that it gives for such images."
        )
    if absent := [classes[rank] for rank in np.setdiff1d(range(len(classes)), graded.images.labels)]:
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
