"""Computes the report and writes its folder."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import metadata
from pathlib import Path

import pandas as pd

from analysis.errors import InputError, abbreviate_list
from analysis.report.analyse import analyse
from analysis.report.answer import opening_paragraphs
from analysis.report.manifest import Manifest, Subject, Writer, write_files
from analysis.report.predictions_file import predictions_file_name, write_predictions
from analysis.stats.comparison import Comparison
from analysis.studies.study import Study
from analysis.tables.csv_files import csv_text
from analysis.wording.numbers import name_combinations


@dataclass(frozen=True)
class Report:
    """A report that has been written to a folder."""

    folder: Path
    answer: list[str]  # the opening paragraphs
    notes: list[str]  # warnings, and notes on how the input was read
    tables: dict[str, pd.DataFrame]  # each CSV file except the predictions, by its name without the extension
    alpha: float  # the significance level of its tests
    files: list[str]  # the paths of its files, relative to `folder`
    digest: str  # a hash that is equal for two reports with the same content
    metrics_unfit_for_tukey: list[str] = field(default_factory=list)  # those whose values are too far from normal
    summary: str = ""  # what the commands print, apart from the page's path

    @property
    def page(self) -> Path:
        return self.folder / "report.html"


def write_report(
    results: Study,
    folder: Path,
    source: Path | None = None,
    subject: Subject | None = None,
    more_tables: Mapping[str, pd.DataFrame] | None = None,
) -> Report:
    """Compute the report and write it to `folder`, unless the same report is already there.

    `source` is the results file, if the results came from one. The report refuses to overwrite it. `subject` is
    None if the user chose the folder.
    """
    analysis = analyse(results)
    answers, comparisons, findings = analysis.measurements, analysis.comparisons, analysis.clinical
    results = replace(analysis.study, notes=analysis.notes)
    health, tables = analysis.checks, dict(analysis.tables)
    tables |= more_tables or {}
    files = {f"{name}.csv": csv_text(table).encode() for name, table in tables.items()}
    if source is not None and source.resolve() in [(folder / name).resolve() for name in files]:
        raise InputError(f"the report would overwrite its own input, {source}. Choose another folder with --out.")

    opening = opening_paragraphs(comparisons[0], health)
    notes = [
        *map(str, results.notes),
        *(finding.text for finding in health if finding.status == "warning"),
        *map(str, findings.notes()),
        *(_collect_caveats(comparisons) if comparisons[0].has_repeats else []),
    ]
    other_content = [
        metadata.version("ordsweep"),
        results.name,
        opening,
        notes,
        results.datasets,
        results.options.ss_type,
    ]
    other_content += [
        (results.training.settings if results.training else {}),
        (results.training.versions if results.training else {}),
        results.options.targets,
        results.find_pixels is None,
        _code_digest(),
    ]
    digest = hashlib.sha256(b"".join([*files.values(), repr([*other_content, answers.digest]).encode()]))
    for details in results.details.values():
        digest.update(details.to_json().encode())
    unfit_for_tukey = [comparison.metric for comparison in comparisons if not comparison.assumptions.looks_normal]
    report = Report(
        folder, opening, notes, tables, results.alpha, [], digest.hexdigest(), unfit_for_tukey, "\n\n".join(opening)
    )

    previous = Manifest.read(folder)
    # An unchanged report is not written again, because drawing its figures takes most of the time.
    # A report with pictures always is, since the digest does not say whether the images were found.
    is_same = (previous.digest, previous.subject) == (report.digest, subject) and results.find_pixels is None
    if is_same and previous.is_whole(folder):
        return replace(report, files=list(previous.files))
    # This is imported here because loading matplotlib takes a second, which an unchanged report need not spend.
    from analysis.report.documents import render_documents

    files |= render_documents(analysis)
    writers: dict[str, Writer] = {name: partial(Path.write_bytes, data=content) for name, content in files.items()}
    if answers.evidence and source is None:  # A table of predictions needs no copy of itself in its report.
        writers[predictions_file_name(answers)] = partial(write_predictions, answers, findings)
    kept = write_files(folder, writers, report.digest, subject, source)
    about_kept = [f"Files that had been changed since the last report are kept as {abbreviate_list(kept)}."]
    return replace(report, files=list(writers), notes=[*notes, *about_kept] if kept else notes)


def _code_digest() -> str:
    """Return a hash of the code that lays out and draws the report, so that a newer ordsweep writes it again."""
    files = sorted(path for path in Path(__file__).parents[1].rglob("*") if path.suffix in (".py", ".html", ".toml"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def _collect_caveats(comparisons: list[Comparison]) -> list[str]:
    """Return each distinct caveat once. One that applies to only some of the metrics starts with their names."""
    not_normal = (
        f"Tukey's test cannot be trusted, because too many {name_combinations(comparisons[0].study.all_factors)} "
        "have values that are all identical or are not normally distributed."
    )
    metrics_of: dict[str, list[str]] = {}
    for comparison in comparisons:
        for caveat in comparison.caveats + ([] if comparison.assumptions.looks_normal else [not_normal]):
            metrics_of.setdefault(caveat, []).append(comparison.metric)
    return [
        caveat if len(metrics) == len(comparisons) else f"For {abbreviate_list(metrics, 30)}: {caveat}"
        for caveat, metrics in metrics_of.items()
    ]
