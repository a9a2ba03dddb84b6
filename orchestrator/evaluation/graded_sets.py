"""Grade one set of labelled images, leaving out those on which the model's score would be too good."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from enum import StrEnum
from itertools import islice
from typing import NamedTuple

import numpy as np

from analysis.errors import pluralize
from analysis.patients.scored_parts import GradedImages
from analysis.scoring.decisions import Outputs
from analysis.scoring.metrics import Graded
from orchestrator.evaluation.grader import Answer, RawOutputGrader, as_file
from orchestrator.evaluation.labelled_sets import LabelledSet
from orchestrator.registry.model_folder import ModelDescription
from orchestrator.registry.seen_images import SeenImages, image_hash
from orchestrator.registry.served_model import BATCH_SIZE
from trainables.data.copies import without_copies
from trainables.data.files.progress_bar import progress_bar
from trainables.data.preprocessing import UnreadableImage
from trainables.data.source import Dropped, FoundImages, ImageToRead
from trainables.data.units import name_units

BATCH_FULL_AT_BYTES = 256 * 2**20
PARALLEL_READS = 8


class Reason(StrEnum):
    """Why an image is not scored."""

    TRAINING = "training"
    VALIDATION = "validation"
    SAME_PATIENT = "same patient"
    UNREADABLE = "unreadable"
    DROPPED = "dropped"  # The dataset's format left its row out, for example because it has no grade.


class LeftOut(NamedTuple):
    image: str  # its id, or the location of a dropped row
    reason: Reason
    detail: str = ""


@dataclass(frozen=True)
class GradedSet:
    """A model's answers on one labelled set, and an account of every image that has none."""

    source: LabelledSet
    images: GradedImages | None  # None if no image is left
    left_out: list[LeftOut]
    n_in_other_splits: int  # how many of the scored images may have been validation images of the study's other splits
    hashes: frozenset[int]  # of the scored images


class _OpenedImage(NamedTuple):
    digest: str
    content: bytes | np.ndarray


def grade_set(
    labelled: LabelledSet, grader: RawOutputGrader, description: ModelDescription, seen: SeenImages | None
) -> GradedSet:
    """Grade the set's images a batch at a time, so that only their answers stay in memory."""
    samples = labelled.samples
    seen = seen or SeenImages(frozenset(), frozenset(), frozenset())
    # An image that cannot be read keeps this stand-in for a digest, which makes it a copy of no other image.
    digests = [f"row {row}" for row in range(len(samples))]
    answers: dict[int, Answer] = {}
    left_out: dict[int, LeftOut] = {}

    def unseen_images() -> Iterator[tuple[int, bytes | np.ndarray]]:
        with progress_bar(f"Grading {pluralize(len(samples), 'image')} of {labelled.title}", len(samples)) as advance:
            for row, image in enumerate(_open_all(labelled.images)):
                advance(1)
                if isinstance(image, Dropped):
                    left_out[row] = LeftOut(samples.ids[row], Reason.UNREADABLE, f"{image.where}: {image.reason}")
                    continue
                digests[row] = image.digest
                if (key := image_hash(image.digest)) in seen.train or key in seen.validation:
                    left_out[row] = LeftOut(
                        samples.ids[row], Reason.TRAINING if key in seen.train else Reason.VALIDATION
                    )
                else:
                    yield row, image.content

    for batch in _in_batches(unseen_images()):
        for row, answer in zip(batch, grader.grade(list(batch.values())), strict=True):
            if isinstance(answer, Answer):
                answers[row] = answer
            else:
                left_out[row] = LeftOut(samples.ids[row], Reason.UNREADABLE, f"{samples.ids[row]}: {answer}")

    # The model holds no patient's name. Its patients are recognised as those who have one of its images in this set.
    patients = name_units(replace(samples, digests=digests))
    seen_patients = {patients[row] for row, image in left_out.items() if image.reason != Reason.UNREADABLE}
    left_out |= {
        row: LeftOut(samples.ids[row], Reason.SAME_PATIENT) for row in answers if patients[row] in seen_patients
    }

    if labelled.drops_copies:
        row_of = {image: row for row, image in enumerate(samples.ids)}
        for image, reason in without_copies(replace(samples, digests=digests))[2]:
            left_out.setdefault(row_of[image], LeftOut(image, Reason.DROPPED, f"{image}: {reason}"))

    images = None
    if rows := [row for row in answers if row not in left_out]:
        graded = _as_graded([answers[row] for row in rows], samples.labels[rows], description)
        ids = np.array(samples.ids)[rows]
        attributes = {name: [values.get(image, "") for image in ids] for name, values in labelled.attributes.items()}
        images = GradedImages(ids, patients[rows], graded, attributes)
    return GradedSet(
        labelled,
        images,
        [left_out[row] for row in sorted(left_out)]
        + [LeftOut(where, Reason.DROPPED, f"{where}: {reason}") for where, reason in labelled.dropped],
        sum(image_hash(digests[row]) in seen.in_other_splits for row in rows),
        frozenset(image_hash(digests[row]) for row in rows),
    )


def read_pixels(labelled: LabelledSet, ids: list[str], grader: RawOutputGrader) -> list[np.ndarray]:
    """Return these images as the model takes them."""
    found = zip(labelled.samples.ids, labelled.images.iterate(), strict=True)
    wanted = {name: image for name, image in found if name in ids and isinstance(image, ImageToRead)}
    return [grader.prepare(as_file(wanted[name].read()[1])) for name in ids]


def _open_all(images: FoundImages) -> Iterator[_OpenedImage | Dropped]:
    """Yield each image's digest and content in order. A few are read at once, because they may be on a network."""

    def open_image(image: ImageToRead | Dropped) -> _OpenedImage | Dropped:
        try:
            return image if isinstance(image, Dropped) else _OpenedImage(*image.read())
        except UnreadableImage as error:
            return Dropped(image.where, f"the image {error}")

    waiting = images.iterate()
    with ThreadPoolExecutor(PARALLEL_READS) as pool:
        while next_few := list(islice(waiting, PARALLEL_READS)):
            yield from pool.map(open_image, next_few)


def _in_batches(images: Iterator[tuple[int, bytes | np.ndarray]]) -> Iterator[dict[int, bytes | np.ndarray]]:
    """Group the images, keyed by their rows, into batches of limited length and of limited size in bytes."""
    batch, n_bytes = {}, 0
    for row, content in images:
        batch[row] = content
        n_bytes += memoryview(content).nbytes  # type: ignore[arg-type]
        if len(batch) == BATCH_SIZE or n_bytes > BATCH_FULL_AT_BYTES:
            yield batch
            batch, n_bytes = {}, 0
    if batch:
        yield batch


def _as_graded(answers: list[Answer], labels: np.ndarray, description: ModelDescription) -> Graded:
    """Join the ranks that the model's own rule gave to the raw outputs, from which the other metrics are computed."""
    outputs = Outputs(description.kind, np.stack([answer.raw for answer in answers]), len(description.classes))
    ranks = np.array([answer.rank for answer in answers])
    probabilities = None if outputs.kind == "score" else outputs.probabilities
    graded = Graded.from_answers(labels, ranks, outputs.n_classes, probabilities)
    graded.outputs = outputs
    return graded
