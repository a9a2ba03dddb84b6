"""Grade one set of labelled images, leaving out those on which the model's score would be too good."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from enum import StrEnum
from itertools import islice
from typing import NamedTuple

import numpy as np

from analysis.errors import InputError, abbreviate_list, pluralize
from analysis.scoring.predictions import Predictions
from analysis.tables.patients import plain_spelling
from orchestrator.models.grader import Answer, RawOutputGrader, as_file
from orchestrator.models.labelled_sets import LabelledSet
from orchestrator.models.model_folder import ModelDescription
from orchestrator.models.seen_images import SeenImages, StudyPatients, hashes_of
from orchestrator.models.served_model import BATCH_SIZE
from trainables.data.copies import picture_of, without_copies
from trainables.data.files.progress_bar import progress_bar
from trainables.data.patients import name_patients
from trainables.data.preprocessing import Preprocessing, UnreadableImage
from trainables.data.source import Dropped, FoundImages, ImageToRead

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
    images: Predictions | None  # None if no image is left
    left_out: list[LeftOut]
    n_in_other_splits: int  # how many of the scored images may have been validation images of the study's other splits
    hashes: frozenset[int]  # of the scored images


class _OpenedImage(NamedTuple):
    digest: str
    picture: str
    content: bytes | np.ndarray


def require_known_patients(sets: list[LabelledSet], patients: StudyPatients) -> None:
    """Raise an InputError if a set's patients cannot be compared with the model's, and nobody vouches for them."""
    # Only the study's own sweep file gives the patients of DICOM files the pseudonyms that they have in the study.
    named = {plain_spelling(name) for each in sets for name in set(each.samples.groups or ())}
    are_hidden = patients.are_pseudonyms and not patients.names <= named
    for each in sets:
        if each.samples.groups and each.same_patients is not False and (patients.is_missing or are_hidden):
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


def grade_set(
    labelled: LabelledSet,
    grader: RawOutputGrader,
    description: ModelDescription,
    seen: SeenImages | None,
    study_patients: StudyPatients,
) -> GradedSet:
    """Grade the set's images a batch at a time, so that only their answers stay in memory."""
    # An image that cannot be read keeps this stand-in for its hashes, which makes it a copy of no other image.
    digests, pictures = ([f"row {row}" for row in range(len(labelled.samples))] for _ in range(2))
    samples = replace(labelled.samples, digests=digests, pictures=pictures)
    seen = seen or SeenImages(frozenset(), frozenset(), frozenset())
    is_namesake = labelled.namesakes(study_patients)
    answers: dict[int, Answer] = {}
    left_out: dict[int, LeftOut] = {}
    namesakes: list[int] = []

    def unseen_images() -> Iterator[tuple[int, bytes | np.ndarray]]:
        with progress_bar(f"Grading {pluralize(len(samples), 'image')} of {labelled.title}", len(samples)) as advance:
            for row, image in enumerate(_open_all(labelled.images, Preprocessing(**description.preprocessing))):
                advance(1)
                if isinstance(image, Dropped):
                    left_out[row] = LeftOut(samples.ids[row], Reason.UNREADABLE, f"{image.where}: {image.reason}")
                    continue
                digests[row], pictures[row] = image.digest, image.picture
                if (keys := hashes_of(samples, [row])) & seen.train:
                    left_out[row] = LeftOut(samples.ids[row], Reason.TRAINING)
                elif keys & seen.validation:
                    left_out[row] = LeftOut(samples.ids[row], Reason.VALIDATION)
                elif is_namesake[row] and labelled.same_patients is not False:
                    namesakes.append(row)
                else:
                    yield row, image.content

    for batch in _in_batches(unseen_images()):
        for row, answer in zip(batch, grader.grade(list(batch.values())), strict=True):
            if isinstance(answer, Answer):
                answers[row] = answer
            else:
                left_out[row] = LeftOut(samples.ids[row], Reason.UNREADABLE, f"{samples.ids[row]}: {answer}")

    # Whoever has one of the model's own images in this set is surely its patient. A name alone may be another's.
    patients = name_patients(samples)
    seen_patients = {patients[row] for row, image in left_out.items() if image.reason != Reason.UNREADABLE}
    if labelled.same_patients is None and (unsure := [row for row in namesakes if patients[row] not in seen_patients]):
        names = np.unique(patients[unsure])
        raise InputError(
            f"{labelled.title} has {pluralize(len(unsure), 'image')} of {pluralize(len(names), 'patient')} named like "
            f"those of the model's study ({abbreviate_list(names, 3)}). If they are the same people, give "
            "--same-patients, which leaves them out. If not, give --no-same-patients."
        )
    relatives = [row for row in answers if patients[row] in seen_patients]
    left_out |= {row: LeftOut(samples.ids[row], Reason.SAME_PATIENT) for row in namesakes + relatives}

    if labelled.drops_copies:
        row_of = {image: row for row, image in enumerate(samples.ids)}
        for image, reason in without_copies(samples)[2]:
            left_out.setdefault(row_of[image], LeftOut(image, Reason.DROPPED, f"{image}: {reason}"))

    images = None
    if rows := [row for row in answers if row not in left_out]:
        graded = _as_graded([answers[row] for row in rows], samples.labels[rows], description)
        ids = np.array(samples.ids)[rows]
        attributes = {
            name: np.array([values.get(image, "") for image in ids], object)
            for name, values in labelled.attributes.items()
        }
        is_unfamiliar = np.array([answers[row].is_unfamiliar for row in rows])
        images = replace(graded, ids=ids, patients=patients[rows], attributes=attributes, is_unfamiliar=is_unfamiliar)
    return GradedSet(
        labelled,
        images,
        [left_out[row] for row in sorted(left_out)]
        + [LeftOut(where, Reason.DROPPED, f"{where}: {reason}") for where, reason in labelled.dropped],
        sum(bool(hashes_of(samples, [row]) & seen.in_other_splits) for row in rows),
        hashes_of(samples, rows),
    )


def read_pixels(labelled: LabelledSet, ids: list[str], grader: RawOutputGrader) -> list[np.ndarray]:
    """Return these images as the model takes them."""
    found = zip(labelled.samples.ids, labelled.images.iterate(), strict=True)
    wanted = {name: image for name, image in found if name in ids and isinstance(image, ImageToRead)}
    return [grader.prepare(as_file(wanted[name].read()[1])) for name in ids]


def _open_all(images: FoundImages, settings: Preprocessing) -> Iterator[_OpenedImage | Dropped]:
    """Yield each image's hashes and content in order. A few are read at once, because they may be on a network."""

    def open_image(image: ImageToRead | Dropped) -> _OpenedImage | Dropped:
        if isinstance(image, Dropped):
            return image
        try:
            digest, content = image.read()
            return _OpenedImage(digest, picture_of(digest, content, settings), content)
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


def _as_graded(answers: list[Answer], labels: np.ndarray, description: ModelDescription) -> Predictions:
    """Join the ranks that the model's own rule gave to the raw outputs, from which the other metrics are computed."""
    outputs, ranks = np.stack([answer.raw for answer in answers]), np.array([answer.rank for answer in answers])
    ids, n_classes = np.arange(len(labels)), len(description.classes)
    return Predictions(description.kind, outputs, labels.astype(np.int64), ids, n_classes, decided=ranks)
