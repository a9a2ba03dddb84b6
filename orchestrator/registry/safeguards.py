"""Fit what lets a model say when it is unsure: its calibration, and its idea of a familiar image."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, Self

import numpy as np

from analysis.clinical.fitting import fit_on, images_needed
from analysis.clinical.targets import Targets
from analysis.errors import InputError, abbreviate_list
from analysis.patients.scored_parts import GradedImages
from analysis.results.options import ReportOptions
from analysis.results.stored_plan import StoredPlan
from analysis.scoring.appearance import Appearance
from analysis.scoring.calibration import Calibration
from orchestrator.console import warn
from orchestrator.store.home import Home
from orchestrator.store.packed_datasets import PackedImages
from trainables.data.splits import Splitter
from trainables.trial import Trial

if TYPE_CHECKING:
    from orchestrator.registry.seen_images import SeenImages

MAX_IMAGES_FOR_THE_APPEARANCE = 2000


class NamedImages(Protocol):
    """Labelled images on which the user wants a model calibrated, in place of its validation images."""

    @property
    def name(self) -> str: ...

    def identity(self, classes: list[str]) -> str:
        """Return a text that changes whenever the images or their labels may have."""

    def grade(self, model: Path, to_leave_out: "SeenImages") -> tuple[GradedImages, frozenset[int]]:
        """Return the model's answers on the images that it may be fitted on, and the hashes of those images."""


@dataclass(frozen=True)
class CalibrationRequest:
    targets: Targets = field(default_factory=Targets)
    images: NamedImages | None = None
    is_explicit: bool = False  # whether a coverage was named, so that an uncalibrated version of 0.1.0 will not do

    @classmethod
    def of(cls, options: ReportOptions, plan: StoredPlan, images: NamedImages | None = None) -> Self:
        """Take the targets from the user's options, or else from the sweep's `report:` section."""
        options = options.with_defaults(plan.report_section)
        return cls(options.targets, images, options.coverage is not None)

    def identity(self, classes: list[str]) -> list[object]:
        """Return what sets the model apart from one with the defaults. For that one, as in 0.1.0, this is nothing."""
        rank, coverage = self.targets.referral_rank(classes), self.targets.coverage
        changes: list[object] = [] if rank is None else [rank, self.targets.sensitivity]
        changes += [coverage] if coverage != Targets.coverage or (self.is_explicit and not changes) else []
        return changes + ([] if self.images is None else [self.images.identity(classes)])

    def fit(self, images: GradedImages, classes: list[str]) -> Calibration:
        """Fit the calibration, and warn of whatever had too few images."""
        rank = self.targets.referral_rank(classes)
        calibration = fit_on(images, self.targets, rank)
        if rank is not None and calibration.cut_off is None:
            raise InputError(
                f"none of the images for the calibration has the grade {classes[rank]} or a higher one, so no "
                "threshold for referral can be chosen. Name other images with --calibrate-on."
            )
        if rank is None and self.targets.refer_from is not None:
            warn(f"this model refers nobody, because {self.targets.refer_from} is not one of its classes")
        warn(*shortfalls(calibration, classes))
        return calibration


def shortfalls(calibration: Calibration, classes: list[str]) -> list[str]:
    """Return a sentence for each part of a calibration that had too few images."""
    sentences, needed = [], images_needed(calibration.coverage)
    if few := [name for name, count in zip(classes, calibration.counts, strict=True) if count < needed]:
        sentences.append(
            f"These grades had fewer than the {needed} images that calibrating a range needs, so they may be covered "
            f"less often: {abbreviate_list(few)}."
        )
    if calibration.sensitivity is not None:
        found, needed = calibration.cut_off_patients, images_needed(calibration.sensitivity)
        if found < needed:
            sentences.append(
                f"The threshold needs {needed} patients who should be referred and had {found}, so it may fall short."
            )
    return sentences


def fit_appearance(trial: Trial, home: Home) -> Appearance:
    """Describe the trial's training images, or a random sample of them. Without its dataset, nothing is described."""
    if (packed := PackedImages.find(home, trial.fingerprint)) is None:
        return Appearance()
    rows = Splitter(packed.samples, trial.splitting).split(trial.split).train
    return Appearance.fit(map(packed.read, np.random.default_rng(0).permutation(rows)[:MAX_IMAGES_FOR_THE_APPEARANCE]))
