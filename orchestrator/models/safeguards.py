"""Fit a model's calibration, which gives its ranges of grades and its threshold for referral."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, Self

from analysis.clinical.fitting import Cases, fit_calibration, images_needed
from analysis.errors import InputError
from analysis.scoring.calibration import Calibration
from analysis.scoring.predictions import Predictions
from analysis.scoring.samples import patients_of
from analysis.stored.plan import StoredPlan
from analysis.studies.options import ReportOptions, Targets

if TYPE_CHECKING:
    from orchestrator.models.seen_images import SeenImages, StudyPatients


class NamedImages(Protocol):
    """Labelled images on which the user wants a model calibrated, in place of its validation images."""

    @property
    def name(self) -> str: ...

    def identity(self, classes: list[str]) -> str:
        """Return a text that changes whenever the images or their labels may have."""

    def grade(
        self, model: Path, to_leave_out: "SeenImages", patients: "StudyPatients"
    ) -> tuple[Predictions, frozenset[int]]:
        """Return the model's answers on the images that it may be fitted on, and the hashes of those images."""


@dataclass(frozen=True)
class CalibrationRequest:
    targets: Targets = field(default_factory=Targets)
    images: NamedImages | None = None

    @classmethod
    def of(cls, options: ReportOptions, plan: StoredPlan, images: NamedImages | None = None) -> Self:
        """Take the targets from the user's options, or else from the sweep's `report:` section."""
        options = options.with_defaults(plan.report_section)
        return cls(options.targets, images)

    def identity(self, classes: list[str]) -> list[object]:
        """Return what sets the model apart from others of the same runs."""
        rank = self.targets.referral_rank(classes)
        referral = [] if rank is None else [rank, self.targets.sensitivity]
        return [*referral, self.targets.coverage, *([] if self.images is None else [self.images.identity(classes)])]

    def fit(
        self,
        images: Predictions,
        classes: list[str],
        temperature: float | None = None,
        more_cases: Callable[[], Cases | None] = lambda: None,
    ) -> Calibration:
        """Fit the calibration. Raise an InputError if there are too few cases for its threshold."""
        rank, target = self.targets.referral_rank(classes), self.targets.sensitivity
        calibration = fit_calibration(
            images, patients_of(images), self.targets, rank, temperature=temperature, more_cases=more_cases
        )
        if rank is not None and calibration.cut_off is None:
            found, source = calibration.cut_off_patients, self.images.name if self.images else "the validation images"
            lower = f", or ask for --sensitivity {math.floor(100 * found / (found + 1)) / 100:g}" if found else ""
            raise InputError(
                f"a threshold for a sensitivity of {target:g} needs {images_needed(target)} patients of grade "
                f"{classes[rank]} or higher, and there {'is' if found == 1 else 'are'} {found} in {source}. Give "
                f"`ordsweep register` more labelled images with --calibrate-on{lower}."
            )
        return calibration
