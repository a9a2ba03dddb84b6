"""Write the sections of the model card on its ranges of grades, its threshold for referral and its warnings."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pandas as pd

from analysis.clinical.fitting import images_needed
from analysis.clinical.referral import RULE
from analysis.clinical.results import ClinicalResults
from analysis.errors import abbreviate_list, pluralize
from analysis.scoring.calibration import Calibration
from analysis.stats.evidence import gather_evidence
from analysis.studies.from_parts import study_of_parts
from analysis.studies.options import ReportOptions, Targets
from analysis.studies.parts import TEST_PART
from analysis.studies.sweep_parts import scored_parts
from analysis.wording import markdown
from analysis.wording.numbers import MISSING, format_estimate, format_interval
from orchestrator.models.members import ModelRuns
from orchestrator.models.model_folder import ModelDescription

REFERRAL_MEASURES = {"auc": "AUC", "sensitivity": "sensitivity", "specificity": "specificity"}
REFERRAL_MEASURES |= {"ppv": "positive predictive value", "npv": "negative predictive value"}


def safeguard_sections(model: ModelRuns, description: ModelDescription) -> list[str]:
    """Describe what the model carries, and measure it on its own test images."""
    sentences = ["A blank image gets an `error` and no grade."]
    if description.appearance and description.appearance.mean:
        sentences.append(
            "The column `warning` marks an unfamiliar image, whose colours, contrast or sharpness are unlike the "
            "study's. An image without a warning may still be of the wrong kind."
        )
    if (calibration := description.calibration) is None:
        return [
            f"### When it is unsure\n\n{' '.join(sentences)} The method gives no probabilities, so it has no ranges."
        ]
    sentences += _describe_fit(model, description, calibration)
    measured = list(_measure(model, description.classes, calibration))
    sentences.append(
        "The tables give what was measured, with 95% intervals. They take every image to be familiar, whereas "
        "`ordsweep evaluate` also counts what the warning adds."
        if measured
        else "**There are no test images on which to measure this.** `ordsweep evaluate` does so on new ones."
    )
    return [f"### When it is unsure\n\n{' '.join(sentences)}", *measured]


def _describe_fit(model: ModelRuns, description: ModelDescription, calibration: Calibration) -> Iterator[str]:
    classes = description.classes
    yield (
        f"`grade_low` to `grade_high` is a range that should hold the true grade for a share of "
        f"{calibration.coverage:g} of each grade's images. For an unfamiliar image it is the whole scale."
    )
    needed = images_needed(calibration.coverage)
    if few := [markdown.text(name) for name, n in zip(classes, calibration.counts, strict=True) if n < needed]:
        yield f"The share may be lower for the grades that had fewer than {needed} images: {abbreviate_list(few)}."
    if calibration.refer_from is not None:
        yield (
            f"`referral_probability` is that of {markdown.text(classes[calibration.refer_from])} or higher. `refer` is "
            f"true if the model gives such a grade, if the image is unfamiliar, or if that probability reaches "
            f"{calibration.cut_off:.3g}, which aims at a sensitivity of at least {calibration.sensitivity:g}."
        )
    images = f"{sum(calibration.counts):,} validation images, which also chose the model"
    if description.calibrated_on is not None:
        images = f"{sum(calibration.counts):,} images of {markdown.text(description.calibrated_on)}"
    elif model.validates_members_singly:
        images += " and were graded by single members"
    yield f"This was fitted on {images}."
    if calibration.is_pooled:
        yield (
            f"They had too few cases for the threshold, so it rests on {calibration.cut_off_patients:,} patients who "
            "needed referral, some of whom were graded by the networks of other splits."
        )
    yield "**It is no guarantee.**"
    if calibration.temperature != 1:
        yield (
            f"The ranges and the referral use a temperature of {calibration.temperature:.2f}. The columns `p_…` are "
            "the network's own probabilities."
        )


def _measure(model: ModelRuns, classes: list[str], calibration: Calibration) -> Iterator[str]:
    row, has_test_images = model.members[0][0], model.has_test_part and not model.plan.scored_on_validation
    parts = [
        replace(part, calibration=calibration)
        for part in scored_parts(model, [row])
        if has_test_images or part.part != model.main_part
    ]
    if not parts:
        return
    evidence = gather_evidence(parts, ["qwk"], {part.part: "one_model" for part in parts})
    targets = Targets.of(calibration, classes)
    options = ReportOptions(
        refer_from=targets.refer_from, sensitivity=calibration.sensitivity, coverage=targets.coverage
    )
    tables = ClinicalResults(study_of_parts(row.dataset, parts, {row.dataset: classes}, options, []), evidence).tables
    for part in (part.part for part in parts):
        ranges, referral, cuts = (
            tables[name][tables[name].part == part] for name in ("ranges", "referral", "calibration")
        )
        images = pluralize(int(ranges.images.sum()), "test image" if part == TEST_PART else "image")
        pieces = [f"On its own {images}:" if part == TEST_PART else f"On {images} of {markdown.text(part)}:"]
        pieces.append(_ranges_table(ranges))
        if len(referral):
            pieces.append(_referral_table(referral[referral.unit == "image"]))
        yield "\n\n".join([*pieces, _calibration_table(cuts[cuts.from_class != ""])])


def _with_interval(value: float, row: Any) -> str:
    if pd.isna(value):
        return MISSING
    interval = f" ({format_interval(row.low, row.high)})" if pd.notna(row.low) else ""
    return format_estimate(value, row.low, row.high) + interval


def _ranges_table(ranges: pd.DataFrame) -> str:
    rows = [
        [row.grade, row.images, _with_interval(row.coverage, row), f"{row.mean_width:.1f}"]
        for row in ranges.itertuples()
    ]
    return markdown.table(["True grade", "Images", "Coverage", "Mean width"], rows)


def _referral_table(referral: pd.DataFrame) -> str:
    rows = [
        [
            REFERRAL_MEASURES[row.measure],
            _with_interval(row.value, row),
            "" if pd.isna(row.hits) else f"{row.hits:,} of {row.out_of:,}",
        ]
        for row in referral.itertuples()
        if row.measure in REFERRAL_MEASURES and (row.threshold != RULE or row.measure == "auc")
    ]
    return markdown.table(["Referral", "Score", "Images"], rows)


def _calibration_table(cuts: pd.DataFrame) -> str:
    rows = [
        [grade, *(_with_interval(row.value, row) for row in own.itertuples())]
        for grade, own in cuts.groupby("from_class", sort=False)
    ]
    headings = ["Slope of p (ideally 1)", "Intercept of p (ideally 0)", "Slope, scaled", "Intercept, scaled"]
    return markdown.table(["Calibration from grade", *headings], rows)
