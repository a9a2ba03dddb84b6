"""Compute the report, and write its folder."""

import hashlib
import json
import re
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path

import pandas as pd

from analysis.errors import InputError, abbreviate_list
from analysis.report.advice import what_to_cite
from analysis.report.answer import answer
from analysis.report.comparison import Comparison
from analysis.report.csv_tables import csv_frames
from analysis.report.health import Finding, check_health
from analysis.results.results import Results
from analysis.tabular.csv_files import csv_text

MOST_DATASETS_DRAWN = 8
# Names the files of the last report in a folder, so that stale figures can go and nothing of the user's does.
MANIFEST = ".ordsweep-report.json"
MANIFEST_VERSION = 1


@dataclass(frozen=True)
class Report:
    folder: Path
    answer: list[str]  # the opening sentences
    notes: list[str]  # warnings, and how the input was read
    tables: dict[str, pd.DataFrame]  # each CSV file, by its name without the extension
    alpha: float  # the level of its tests
    files: list[str]  # inside `folder`
    digest: str  # the same for two reports that say the same

    @property
    def page(self) -> Path:
        return self.folder / "report.html"


def write_report(results: Results, folder: Path, source: Path | None = None) -> Report:
    """`source` is the results file, which must not be overwritten."""
    comparisons = [Comparison(results, metric) for metric in results.metrics if results.runs[metric].notna().any()]
    if not comparisons:
        raise InputError(f"no run has a value for {abbreviate_list(results.metrics)}")
    health = check_health(results, comparisons)
    tables = csv_frames(results, comparisons, health)
    files = {f"{name}.csv": csv_text(table).encode() for name, table in tables.items()}
    if source is not None and source.resolve() in [(folder / name).resolve() for name in files]:
        raise InputError(f"the report would overwrite its own input, {source}. Choose another folder with --out.")

    opening = answer(comparisons[0], health)
    notes = [
        *results.notes,
        *(finding.text for finding in health if finding.status == "warning"),
        *_caveats(comparisons),
    ]
    beyond_tables = [metadata.version("ordsweep"), results.name, opening, notes, results.datasets, results.ss_type]
    digest = hashlib.sha256(b"".join([*files.values(), repr(beyond_tables).encode()]))
    for details in results.details.values():
        digest.update(details.to_json().encode())
    report = Report(folder, opening, notes, tables, results.alpha, [], digest.hexdigest())

    before = _manifest(folder)
    if before.get("digest") == report.digest and all(_is_intact(folder / n, h) for n, h in before["files"].items()):
        return replace(report, files=list(before["files"]))  # drawing takes most of a report's time
    files |= _documents(results, comparisons, health, opening)
    _write(folder, files, before.get("files", {}), report.digest)
    return replace(report, files=list(files))


def _caveats(comparisons: list[Comparison]) -> list[str]:
    metrics_of: dict[str, list[str]] = {}
    for each in comparisons:
        not_normal = (
            [] if each.assumptions.looks_normal else ["Too many cells are constant or not normal for Tukey's test."]
        )
        for caveat in each.caveats + not_normal:
            metrics_of.setdefault(caveat, []).append(each.metric)
    return [
        caveat if len(metrics) == len(comparisons) else f"{abbreviate_list(metrics, 30)}: {caveat}"
        for caveat, metrics in metrics_of.items()
    ]


def _documents(
    results: Results, comparisons: list[Comparison], health: list[Finding], opening: list[str]
) -> dict[str, bytes]:
    # Imported here, since matplotlib takes a second that an unchanged report need not spend.
    from analysis.report import latex, outline, page
    from analysis.report.figures import canvas, comparison_plots, run_plots

    datasets, leading = results.by_dataset(), comparisons[0]
    drawn = list(datasets)[:MOST_DATASETS_DRAWN]
    # Names that are not plain could become the same file name, or none.
    plain = all(re.fullmatch(r"[a-z0-9]+([_-][a-z0-9]+)*|", name) and len(name) < 40 for name in drawn)
    with canvas.drawing():
        pictures = {
            "means": comparison_plots.interaction_plot(leading),
            "paired": comparison_plots.interval_plot(leading),
            "ranks": comparison_plots.critical_difference_diagram(leading),
            "training": [
                picture
                for number, name in enumerate(drawn, start=1)
                for picture in run_plots.DatasetPlots(
                    results, name, datasets[name], name if plain else f"{number} {name}"
                ).pictures()
            ],
        }
    cut_short = pictures["training"] and len(drawn) < len(datasets)
    sections = outline.outline(
        comparisons, pictures, [f"Only the first {len(drawn)} datasets are drawn."] * bool(cut_short)
    )
    tables = [table for section in sections for part in section.parts for table in part.tables]
    files = {
        "report.html": page.html_page(results, opening, health, what_to_cite(comparisons), sections).encode(),
        "tables.tex": latex.latex_file(tables).encode(),
    }
    for picture in (picture for group in pictures.values() for picture in group):
        files |= {f"figures/{picture.name}.png": picture.png, f"figures/{picture.name}.pdf": picture.pdf}
    return files


def _manifest(folder: Path) -> dict:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except (OSError, ValueError):
        return {}
    return manifest if isinstance(manifest, dict) and manifest.get("format_version") == MANIFEST_VERSION else {}


def _is_intact(path: Path, checksum: str) -> bool:
    return path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == checksum


def _write(folder: Path, files: dict[str, bytes], earlier: dict[str, str], digest: str) -> None:
    try:
        (folder / "figures").mkdir(parents=True, exist_ok=True)
        for path in list((folder / "figures").iterdir()):
            if _is_intact(path, earlier.get(f"figures/{path.name}", "")):
                path.unlink()
        for name, content in files.items():
            (folder / name).write_bytes(content)
        checksums = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
        (folder / MANIFEST).write_text(
            json.dumps({"format_version": MANIFEST_VERSION, "digest": digest, "files": checksums})
        )
    except OSError as error:
        raise InputError(f"cannot write the report to {error.filename or folder}: {error.strerror}") from None
