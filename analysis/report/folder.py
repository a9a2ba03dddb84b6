"""Write the report of a study to a folder."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from importlib import metadata
from pathlib import Path

import pandas as pd

from analysis.errors import InputError
from analysis.report.analyse import Analysis, analyse
from analysis.report.manifest import Manifest, Report, Subject, Writer, write_files
from analysis.report.predictions_file import predictions_file_name, write_predictions
from analysis.report.summary import summarize
from analysis.studies.study import Study
from analysis.tables.csv_files import csv_text
from analysis.wording.findings import Finding


def write_report(
    study: Study,
    folder: Path,
    source: Path | None = None,
    subject: Subject | None = None,
    more_tables: Mapping[str, pd.DataFrame] | None = None,
) -> Report:
    """Compute the report and write it to `folder`, unless the same report is already there.

    `source` is the results file, if the study came from one. The report refuses to overwrite it. `subject` is
    None if the user chose the folder. Only an evaluation has `more_tables`.
    """
    analysis = analyse(study)
    tables = {**analysis.tables, **(more_tables or {})}
    files = {f"{name}.csv": csv_text(table).encode() for name, table in tables.items() if len(table)}
    if source is not None and source.resolve() in [(folder / name).resolve() for name in files]:
        raise InputError(f"the report would overwrite its own input, {source}. Choose another folder with --out.")
    report = Report(
        folder=folder,
        answer=list(map(study.in_words, analysis.answer)),
        notes=_notes(analysis),
        tables=tables,
        alpha=analysis.study.alpha,
        files=[],
        digest=_digest(analysis, files),
        metrics_unfit_for_tukey=[each.metric for each in analysis.comparisons if not each.assumptions.looks_normal],
        summary=summarize(analysis),
    )

    # An unchanged report is not written again, because drawing its figures takes most of the time.
    # A report with pictures always is, since the digest does not say whether the images were found.
    previous = Manifest.read(folder)
    is_same = (previous.digest, previous.subject) == (report.digest, subject) and study.find_pixels is None
    if is_same and previous.is_whole(folder):
        return replace(report, files=list(previous.files))
    # This is imported here because loading matplotlib takes a second, which an unchanged report need not spend.
    from analysis.report.documents import render_documents

    files |= render_documents(analysis)
    writers: dict[str, Writer] = {name: partial(Path.write_bytes, data=content) for name, content in files.items()}
    is_evaluation = more_tables is not None
    if analysis.evidence and (source is None or is_evaluation):  # A table of predictions needs no copy of itself.
        writers[predictions_file_name(analysis)] = partial(write_predictions, analysis, of_model=is_evaluation)
    manifest = Manifest(digest=report.digest, subject=subject, is_evaluation=is_evaluation)
    if kept := write_files(folder, writers, manifest, source):
        note = study.in_words(Finding("edited_files_kept", paths=kept))
        report = replace(report, notes=[*report.notes, note], summary=f"{report.summary}\n{note}", kept_edits=True)
    return replace(report, files=list(writers))


def _notes(analysis: Analysis) -> list[str]:
    lead = analysis.lead
    notes: list[Finding | list[Finding]] = [*analysis.notes]
    notes += [check.findings for check in analysis.checks if check.status == "warning"]
    if analysis.study.is_clinical:
        notes += analysis.clinical.notes()
    else:
        notes += analysis.clinical.notes("readers")
    if lead.has_repeats:
        notes += lead.caveats
        if not lead.assumptions.looks_normal:
            notes.append(Finding("not_normal", metrics=[analysis.study.short_title(lead.metric)]))
    return list(map(analysis.study.in_words, notes))


def _digest(analysis: Analysis, csv_files: dict[str, bytes]) -> str:
    """Hash everything from which the documents are made, including the code, so that a newer one writes them again."""
    study, digest = analysis.study, hashlib.sha256(b"".join(csv_files.values()))
    texts = [analysis.notes, *analysis.answer, analysis.methods_paragraph]
    facts: list[object] = [metadata.version("ordsweep"), study.name, study.unit, study.metrics, study.datasets]
    facts += map(study.in_words, texts)
    facts += [study.options.ss_type, study.options.targets, study.is_clinical, study.find_pixels is None]
    if study.training:
        facts += [study.training.settings, study.training.versions, study.training.plan.methods]
    digest.update(repr(facts).encode())
    for run in analysis.measured_parts:
        answers = run.source.load()
        for array in (run.images, run.patients, answers.labels, answers.outputs):
            digest.update(array.tobytes())
    for details in study.details.values():
        digest.update(details.to_json().encode())
    for path in sorted(Path(__file__).parents[1].rglob("*")):
        if path.suffix in (".py", ".html", ".css", ".tex", ".toml"):
            digest.update(path.read_bytes())
    return digest.hexdigest()
