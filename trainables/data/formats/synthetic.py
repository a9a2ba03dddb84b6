"""The `synthetic` format: drawings that resemble photographs of the retina or, as volumes, CT scans of lung nodules.

They are not medical data and show nothing about real patients.
"""

from collections.abc import Iterator
from functools import partial
from typing import Literal

import numpy as np
from pydantic import Field

from analysis.tables.scale import Grading
from trainables.data.files.path_resolver import PathResolver
from trainables.data.source import FoundImages, ImageToRead, Row, Rows, Source

DRAWING_VERSION = 1  # Raise this when the drawing changes, so that the fingerprint changes too.
SIDE = 32
CLASSES = ["none", "mild", "moderate", "severe", "proliferative"]
GRADE_SHARES = [0.44, 0.2, 0.18, 0.11, 0.07]
OTHER_EYE_DIFFERS = 0.25  # Each eye is moved one grade from its patient's grade with half of this probability.
LABEL_NOISE = 0.15  # the probability that a label is moved one step from the grade that is drawn
# These are the mean numbers of each kind of lesion, by grade. The counts are Poisson, so neighbouring grades overlap.
HAEMORRHAGES = [0.2, 2.5, 5, 9, 13]
EXUDATES = [0.1, 0.3, 2, 4, 7]
NODULE_SIDE = 16
NODULE_CLASSES = ["benign", "unlikely", "indeterminate", "suspicious", "malignant"]
NODULE_RADII = [0.2, 0.27, 0.34, 0.41, 0.48]  # the means by grade, where the volume reaches from -1 to 1
SPIKES = [0, 0.5, 1.5, 3, 5]


class Synthetic(Source):
    description = "drawn retinas or, with three numbers in `size`, lung nodules; two per patient, noisy labels"
    format: Literal["synthetic"]
    patients: int = Field(default=600, ge=1, le=500_000)
    seed: int = Field(default=0, ge=0, lt=2**32)
    same_patients: bool | None = False  # Every set numbers its drawn patients from 0.

    @property
    def grading(self) -> Grading:
        return Grading([[name] for name in self._classes])

    @property
    def _classes(self) -> list[str]:
        return NODULE_CLASSES if self.file_kind == "volume" else CLASSES

    def read_rows(self, resolver: PathResolver) -> Rows:
        # NumPy never changes the numbers that RandomState generates, so an upgrade draws the same images.
        random = np.random.RandomState(self.seed)
        patient_grades = random.choice(len(CLASSES), size=self.patients, p=GRADE_SHARES)
        grades = _move_some_by_one(patient_grades.repeat(2), OTHER_EYE_DIFFERS / 2, random)
        labels = _move_some_by_one(grades, LABEL_NOISE, random)
        groups = [f"{patient:06d}" for patient in range(self.patients) for _ in range(2)]
        ids = [f"{group}_{('left', 'right')[row % 2]}" for row, group in enumerate(groups)]
        rows = list(map(Row, ids, ids, (self._classes[label] for label in labels), groups))
        stamp = f"synthetic {DRAWING_VERSION} {self.seed}"
        draw = self._draw_nodules if self.file_kind == "volume" else self._draw_eyes

        def iterate(kept: set[str]) -> Iterator[ImageToRead]:
            for sample_id, pixels in zip(ids, draw(grades), strict=True):
                if sample_id in kept:
                    yield ImageToRead(sample_id, sample_id, partial(with_digest, sample_id, pixels))

        def with_digest(sample_id: str, pixels: np.ndarray) -> tuple[str, np.ndarray]:
            # The digest says how the image is drawn, and is not a hash of its pixels. Rounding may differ between
            # processors, and that must not change the ids of trials.
            return f"{stamp} {self.patients} {sample_id}", pixels

        def find_images(kept: list[Row]) -> FoundImages:
            return FoundImages(partial(iterate, {row.image for row in kept}), stamp)

        return Rows(rows, find_images, self.format, default_size=(SIDE, SIDE), keeps_order=True)

    def _draw_eyes(self, grades: np.ndarray) -> Iterator[np.ndarray]:
        """Yield each patient's left and right eye. They share a colour, and the right eye is mirrored."""
        random = np.random.RandomState([self.seed, 1])
        for left, right in grades.reshape(-1, 2):
            colour = random.uniform([150, 65, 25], [215, 115, 60])
            yield _draw_eye(left, colour, random)
            yield _draw_eye(right, colour, random)[:, ::-1]

    def _draw_nodules(self, grades: np.ndarray) -> Iterator[np.ndarray]:
        random = np.random.RandomState([self.seed, 2])
        return (_draw_nodule(grade, random) for grade in grades)


def _move_some_by_one(grades: np.ndarray, chance: float, random: np.random.RandomState) -> np.ndarray:
    """Move each grade one step up or down with probability `chance`, without leaving the scale."""
    steps = random.choice([-1, 0, 1], size=len(grades), p=[chance / 2, 1 - chance, chance / 2])
    return np.clip(grades + steps, 0, len(CLASSES) - 1)


def _draw_eye(grade: int, colour: np.ndarray, random: np.random.RandomState) -> np.ndarray:
    """Draw a round retina with four vessels, the optic disc, and a number of lesions that depends on the grade."""
    y, x = np.meshgrid(*2 * [np.linspace(-1, 1, SIDE)], indexing="ij")
    image = colour * (1 - 0.35 * (x**2 + y**2))[..., None]

    def paint(opacity: np.ndarray, paint_colour: list[int]) -> None:
        image[:] += opacity[..., None] * (paint_colour - image)

    def spot(centre_x: float, centre_y: float, radius: float) -> np.ndarray:
        return np.exp(-((x - centre_x) ** 2 + (y - centre_y) ** 2) / (2 * radius**2))

    disc_x, disc_y = random.normal([0.55, 0], 0.05)
    for bend in (-0.7, -0.3, 0.3, 0.7):
        vessel_y = disc_y + random.normal(bend, 0.06) * np.sqrt(abs(x - disc_x))
        paint(0.35 * np.exp(-(((y - vessel_y) / 0.05) ** 2)), [110, 25, 20])
    paint(0.9 * spot(disc_x, disc_y, 0.11), [255, 225, 150])
    for means, lesion_colour in ((HAEMORRHAGES, [70, 5, 5]), (EXUDATES, [255, 240, 130])):
        for _ in range(random.poisson(means[grade])):
            angle, distance = random.uniform(0, 2 * np.pi), 0.85 * np.sqrt(random.uniform())
            lesion = spot(distance * np.cos(angle), distance * np.sin(angle), random.uniform(0.035, 0.06))
            paint(random.uniform(0.5, 0.95) * lesion, lesion_colour)
    exposed = image * random.uniform(0.75, 1.1) + random.normal(0, 4, image.shape)
    return (np.clip(exposed, 0, 255) * (x**2 + y**2 <= 1)[..., None]).astype(np.uint8)


def _draw_nodule(grade: int, random: np.random.RandomState) -> np.ndarray:
    """Draw a piece of lung with two vessels, and a nodule whose size and number of spikes depend on the grade."""
    points = np.stack(np.meshgrid(*3 * [np.linspace(-1, 1, NODULE_SIDE)], indexing="ij"), axis=-1)

    def rod(start: np.ndarray, length: float, radius: float) -> np.ndarray:
        direction = random.normal(size=3)
        direction /= np.linalg.norm(direction)
        nearest = start + ((points - start) @ direction).clip(0, length)[..., None] * direction
        return np.exp(-((points - nearest) ** 2).sum(axis=-1) / (2 * radius**2))

    centre, radius = random.uniform(-0.25, 0.25, 3), random.normal(NODULE_RADII[grade], 0.03)
    distance = np.linalg.norm((points - centre) * random.uniform(0.9, 1.1, 3), axis=-1)
    parts = [1 / (1 + np.exp((distance - radius) / 0.04))]
    parts += [0.8 * rod(centre, radius + 0.35, 0.07) for _ in range(random.poisson(SPIKES[grade]))]
    parts += [0.6 * rod(random.uniform(-1, 1, 3), 3, 0.08) for _ in range(2)]
    tissue = np.max(parts, axis=0)
    return np.clip(35 + random.uniform(150, 190) * tissue + random.normal(0, 8, tissue.shape), 0, 255).astype(np.uint8)
