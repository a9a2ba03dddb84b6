"""Define `Analysis`, the one step between a `Study` and every document."""

from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from analysis.clinical.results import ClinicalResults
from analysis.errors import InputError, abbreviate_list
from analysis.report import answer, csv_tables
from analysis.report.advice import what_to_cite
from analysis.report.check import Check
from analysis.report.clinical import paragraphs, study
from analysis.report.health import check_health
from analysis.report.overview import Overview
from analysis.report.patients.answers import Answers, read_answers
from analysis.report.patients.sentences import explain_methods
from analysis.stats.comparison import Comparison
from analysis.stats.evidence import Evidence
from analysis.stats.settling import with_replay
from analysis.studies.study import Study
from analysis.wording.findings import Finding


def analyse(study: Study) -> "Analysis":
    if not any(study.runs[metric].notna().any() for metric in study.metrics):
        raise InputError(
            f"no run has a value for {abbreviate_list(study.metrics)}. Choose another metric with --metrics. "
            "Kappa, the AUC and the rank correlation have none on images that all have the same grade."
        )
    return Analysis(with_replay(study))


def _interim(*texts: object) -> list[Finding]:
    return [Finding("interim", text=text) for text in texts]


@dataclass(frozen=True)
class Analysis:
    study: Study

    @cached_property
    def measurements(self) -> Answers:
        return read_answers(self.study)

    @property
    def evidence(self) -> list[Evidence]:
        return self.measurements.evidence

    @cached_property
    def comparisons(self) -> list[Comparison]:
        study, shared = self.study, None
        metrics = [metric for metric in study.metrics if study.runs[metric].notna().any()]
        if self.measurements.under_shared_rule and (metric := study.shared_rule_metric):
            shared = Comparison(study, metric, self.measurements.under_shared_rule)
        lead = Comparison(study, metrics[0], self.evidence, under_shared_rule=shared)
        return [lead, *(Comparison(study, metric, self.evidence, lead) for metric in metrics[1:])]

    @property
    def lead(self) -> Comparison:
        return self.comparisons[0]

    @cached_property
    def clinical(self) -> ClinicalResults:
        return ClinicalResults(self.study, self.evidence)

    @property
    def is_clinical(self) -> bool:
        options = self.study.options
        asked = options.refer_from is not None or options.subgroups or options.coverage or options.pictures
        return bool(asked) or any(part.calibration for part in self.study.parts)

    @cached_property
    def overview(self) -> Overview:
        return Overview(self.lead, self.clinical)

    def table(self, name: str) -> pd.DataFrame:
        return self.tables[name]

    @cached_property
    def tables(self) -> dict[str, pd.DataFrame]:
        tables = csv_tables.csv_frames(self.study, self.comparisons, self.checks) | self.clinical.tables
        return tables | {
            "data": study.data_frame(self.study, self.evidence),
            "exclusions": study.exclusions_frame(self.study),
        }

    @cached_property
    def checks(self) -> list[Check]:
        return check_health(self.study, self.comparisons)

    @property
    def headline(self) -> list[Finding]:
        return _interim(answer.opening_paragraphs(self.lead, self.checks)[0].split(". ")[0] + ".")

    @property
    def answer(self) -> list[list[Finding]]:
        return [_interim(text) for text in answer.opening_paragraphs(self.lead, self.checks)]

    @property
    def warnings(self) -> list[Finding]:
        return [finding for check in self.checks if check.status == "warning" for finding in check.findings]

    @property
    def notes(self) -> list[Finding]:
        return [*self.study.notes, *_interim(*self.measurements.notes)]

    @property
    def leak_note(self) -> Finding | None:
        leak = self.study.any_leak(with_external_sets=True)
        return Finding("interim", text=f"Note that {leak}.") if leak else None

    @property
    def what_to_cite(self) -> list[Finding]:
        return _interim(*(f"{claim}: {advice}" for claim, advice in what_to_cite(self.comparisons)))

    @property
    def how_computed(self) -> list[Finding]:
        return _interim(*explain_methods([each for comparison in self.comparisons for each in comparison.conclusions]))

    @property
    def where_fitted(self) -> Finding | None:
        return Finding("interim", text=text) if (text := paragraphs.where_fitted(self.overview)) else None

    @property
    def threshold_rule(self) -> list[Finding]:
        return _interim(*paragraphs.describe_threshold(self.overview))

    @property
    def methods_paragraph(self) -> list[Finding]:
        return _interim(paragraphs.methods_paragraph(self.overview, self.table("data"))) if self.evidence else []

    @property
    def results_paragraph(self) -> list[Finding]:
        return _interim(paragraphs.results_paragraph(self.overview)) if self.evidence else []
