"""Decides what the clinical sections show.

Each leads with the best model on each test set, and folds the others away.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import pandas as pd

from analysis.clinical.mistakes import smallest_suspicious_error
from analysis.errors import pluralize
from analysis.report.clinical import study, tables
from analysis.report.clinical.plots import ClinicalPlots
from analysis.report.display_tables import Table
from analysis.report.figures.canvas import Picture, file_suffixes
from analysis.report.overview import Overview
from analysis.report.sections import Section, Subsection, unless_long
from analysis.scoring.predictions import is_collapsed

MAX_CLASSES_IN_A_TABLE = 12
ERRORS_SHOWN, SUSPECTS_SHOWN = 8, 50
Build = Callable[[pd.DataFrame, Overview], Table]


def study_sections(overview: Overview, frames: Mapping[str, pd.DataFrame], methods: str) -> list[Section]:
    data = [unless_long("Images and patients in each part", study.data_tables(frames["data"]))]
    if len(frames["exclusions"]):
        data.append(unless_long("Exclusions", [study.exclusions_table(frames["exclusions"])]))
    if any(not dataset.first_split for dataset in overview.study.datasets.values()):
        data.append(
            Subsection(
                paragraphs=[
                    "To count the training and validation parts too, run the sweep again. Nothing is retrained."
                ]
            )
        )
    how = [Subsection(paragraphs=[methods])]
    if overview.study.training.settings if overview.study.training else {}:
        settings = [study.settings_table(overview.study), study.versions_table(overview.study)]
        how.append(Subsection("Training settings, weights and versions", tables=settings, folded=True))
    return [Section("data", "Data", data), Section("methods", "Methods", how)]


class ClinicalSections:
    def __init__(self, overview: Overview) -> None:
        self._overview, self._findings = overview, overview.clinical
        suffixes = file_suffixes(
            [each.dataset + f"-{each.part}" * (each.title != each.dataset) for each in overview.drawn]
        )
        self._plots = [ClinicalPlots(overview, *each) for each in zip(overview.drawn, suffixes, strict=True)]

    def sections(self) -> list[Section]:
        """Return the sections whose input is there."""
        tables_of = self._findings.tables
        sections = [
            Section("referral", "Referral", list(self._referral()) if len(tables_of["referral"]) else []),
            Section("calibration", "Calibration", list(self._calibration()) if len(tables_of["calibration"]) else []),
            Section("ranges", "Grade ranges", list(self._ranges()) if len(tables_of["ranges"]) else []),
            Section("subgroups", "Subgroups", list(self._subgroups()) if len(tables_of["subgroups"]) else []),
            Section("errors", "Errors", list(self._errors())),
        ]
        return [section for section in sections if section.subsections]

    def left_out(self) -> list[str]:
        """Return a line on how to get each section whose input is missing."""
        advice = {
            "referral": "Referral: name the lowest grade that needs one with --refer-from.",
            "calibration": "Calibration and grade ranges: these need a method that gives the probability of each "
            "class.",
            "subgroups": "Subgroups: name attributes of the images with --subgroups, such as sex,site.",
        }
        lines = [line for table, line in advice.items() if self._findings.tables[table].empty]
        if self._findings.tables["ranges"].empty and len(self._findings.tables["calibration"]):
            lines.append("Grade ranges: these need validation images, or more patients.")
        if self._overview.study.find_pixels is None:
            lines.append("Pictures of the errors: add --pictures to the report of a sweep, or to `ordsweep evaluate`.")
        if len(self._overview.drawn) < len(self._overview.test_sets):
            lines.append(
                f"Figures: only the first {len(self._overview.drawn)} test sets have them. The tables cover all."
            )
        return lines

    def _pictures(self, draw: Callable[[ClinicalPlots], Iterator[Picture]]) -> list[Picture]:
        return [picture for plots in self._plots for picture in draw(plots)]

    def _best_then_all(self, table: str, title: str, *builders: Build) -> Iterator[Subsection]:
        leading, everything = self._overview.leading(table), self._overview.everything(table)
        yield unless_long(title, [build(leading, self._overview) for build in builders])
        if len(everything) > len(leading):
            yield Subsection(
                "Every model", tables=[build(everything, self._overview) for build in builders], folded=True
            )

    def _referral(self) -> Iterator[Subsection]:
        targets = self._overview.study.options.targets
        text = (
            f"An image needs referral if its grade is {targets.refer_from} or higher, and a patient does if their "
            f"worst image does. By its own rule, a model refers the images to which it gives such a grade."
        )
        if threshold := " ".join([]):
            text += (
                f" For the target, a threshold was chosen for a sensitivity of {targets.sensitivity:g} among images, "
                f"{'on other images'}. {threshold} A patient is referred if any of their images is."
            )
        yield Subsection(
            paragraphs=[text, *map(str, self._findings.notes("referral"))],
            pictures=self._pictures(ClinicalPlots.referral),
        )
        yield from self._best_then_all("referral", "The best model on each test set", tables.referral_table)

    def _calibration(self) -> Iterator[Subsection]:
        text = "A model is calibrated if its probabilities come true as often as they say."
        if fitted := "on other images":
            text += (
                f" Temperature scaling divides the logits by one number, which was fitted {fitted}. It is left at 1 "
                "unless it clearly improves the fit there."
            )
        notes = self._findings.notes("calibration")
        yield Subsection(paragraphs=[text, *map(str, notes)], pictures=self._pictures(ClinicalPlots.calibration))
        builders = tables.calibration_scores_table, tables.calibration_cuts_table
        yield from self._best_then_all("calibration", "Scores, slopes and intercepts", *builders)

    def _ranges(self) -> Iterator[Subsection]:
        text = (
            "Each image gets a range of neighbouring grades that should hold its true grade (Lu, Angelopoulos and "
            "Pomerantz 2022). One limit for all grades would cover the rare ones too seldom, so each grade has its "
            f"own. The limits were fitted {'on other images'}. The coverage below is measured, not "
            f"guaranteed."
        )
        yield Subsection(
            paragraphs=[text, *map(str, self._findings.notes("ranges"))], pictures=self._pictures(ClinicalPlots.ranges)
        )
        yield from self._best_then_all("ranges", "Coverage of each grade", tables.ranges_table)
        deferral = tables.deferral_table(self._overview.leading("deferral"), self._overview)
        yield Subsection("Passing uncertain images to a person", tables=[deferral], folded=True)

    def _subgroups(self) -> Iterator[Subsection]:
        text = (
            "These figures pool each model's answers over all splits. Kappa also depends on how widely the grades vary "
            "within a subgroup, so a lower kappa need not mean larger errors. No difference between subgroups is "
            "tested."
        )
        notes = self._findings.notes("subgroups")
        yield Subsection(paragraphs=[text, *map(str, notes)], pictures=self._pictures(ClinicalPlots.subgroups))
        metrics = list(dict.fromkeys([self._overview.subgroup_metric, "mae", "ccr"]))
        yield from self._best_then_all(
            "subgroups", "Scores in each subgroup", partial(tables.subgroups_table, metrics=metrics)
        )

    def _errors(self) -> Iterator[Subsection]:
        overview = self._overview
        small_scales = [
            each for each in overview.drawn if len(overview.classes(each.dataset)) <= MAX_CLASSES_IN_A_TABLE
        ]
        yield Subsection(tables=[tables.confusion_table(test_set, overview) for test_set in small_scales])
        if len(worst := overview.rows("worst_errors", [test_set.best for test_set in overview.test_sets])):
            caption = "the worst errors, the most confident first. worst_errors.csv has those of every model."
            shown = tables.images_table(worst.groupby("test set").head(ERRORS_SHOWN), caption)
            pictures = self._galleries("worst-errors", worst, "the best model's worst errors.")
            yield Subsection("The worst errors", pictures=pictures, tables=[shown], folded=not pictures)
        yield from self._suspect_labels()

    def _suspect_labels(self) -> Iterator[Subsection]:
        overview, suspects = self._overview, self._findings.tables["suspect_labels"]
        gaps = sorted({smallest_suspicious_error(len(overview.classes(each.dataset))) for each in overview.test_sets})
        text = (
            f"{'Every model puts' if overview.has_several_cells else 'The model puts'} "
            f"{pluralize(len(suspects), 'image')} at least {' or '.join(map(str, gaps))} "
            f"{'grade' if gaps == [1] else 'grades'} from the label, on the same side."
        )
        if any(is_collapsed(curves.confusion) for curves in self._findings.cells.values()):
            text = (
                f"The search for doubtful labels leaves out any model that gave all images one grade. It found "
                f"{pluralize(len(suspects), 'image')} that all the others put far from the label, on the same side."
            )
        if suspects.empty:
            yield Subsection(paragraphs=[text])
            return
        text += (
            " These may be mistakes in the labels, or images that are hard to grade. Have them graded again without "
            "showing the predictions. Do not correct or drop only these, because that would flatter every score."
        )
        title_of = {(each.dataset, each.part): each.title for each in overview.test_sets}
        titled = suspects.assign(
            **{"test set": [title_of[key] for key in zip(suspects.dataset, suspects.part, strict=True)]}
        )
        table = tables.images_table(titled.head(SUSPECTS_SHOWN), "labels to check. suspect_labels.csv lists them all.")
        pictures = self._galleries("suspect-labels", titled, "the labels that are most likely to be mistakes.")
        yield Subsection(paragraphs=[text])
        yield Subsection("Labels to check", pictures=pictures, tables=[table], folded=not pictures)

    def _galleries(self, name: str, rows: pd.DataFrame, caption: str) -> list[Picture]:
        return self._pictures(
            lambda plots: plots.gallery(name, rows[rows["test set"] == plots.test_set.title], caption)
        )
