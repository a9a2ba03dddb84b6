"""Renders what people read: the page (one HTML file with no scripts), LaTeX tables, figures and paragraphs."""

import base64
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import TypeVar

import jinja2

from analysis.errors import pluralize
from analysis.report import latex, outline
from analysis.report.analyse import Analysis
from analysis.report.clinical.outline import ClinicalSections, study_sections
from analysis.report.display_tables import Table
from analysis.report.figures import canvas, comparison_plots
from analysis.report.sections import Section
from analysis.studies.study import Study
from analysis.wording.findings import in_words
from analysis.wording.numbers import join_with_and

Captioned = TypeVar("Captioned", Table, canvas.Picture)
MAX_TABLE_ROWS = 2500
PARAGRAPHS_FILE = "paragraphs.txt"
WITHOUT_PREDICTIONS = (
    "Intervals for each score, referral, calibration, grade ranges, subgroups and errors: give each image's prediction "
    "to `ordsweep report --per-image`."
)


def render_documents(analysis: Analysis) -> dict[str, bytes]:
    """Return the content of each document and figure, by its path in the report's folder."""
    comparisons, frames, lead, files = analysis.comparisons, analysis.tables, analysis.lead, {}
    with canvas.report_style():
        first_pictures, differences = comparison_plots.estimates_plot(lead), comparison_plots.interval_plot(lead)
        if not first_pictures:
            first_pictures, differences = differences, []
        if lead.evidence:
            clinical = ClinicalSections(overview := analysis.overview)
            methods, results = in_words(analysis.methods_paragraph), in_words(analysis.results_paragraph)
            files[PARAGRAPHS_FILE] = f"Methods\n\n{methods}\n\nResults\n\n{results}\n".encode()
            scores = outline.results_section(comparisons, [results], differences)
            main, left_out = (
                [*study_sections(overview, frames, methods), scores, *clinical.sections()],
                clinical.left_out(),
            )
        else:
            main, left_out = [outline.results_section(comparisons, [], differences)], [WITHOUT_PREDICTIONS]
        main, further = [section for section in main if section.subsections], outline.further_sections(comparisons)
    if leak := lead.study.any_leak(with_external_sets=True):
        caveat = f"Note that {leak}."
        first_pictures = _with_caveat(first_pictures, caveat)
        main, further = ([_section_with_caveat(section, caveat) for section in each] for each in (main, further))
    subsections = [subsection for section in main + further for subsection in section.subsections]
    pictures = [*first_pictures, *(picture for subsection in subsections for picture in subsection.pictures)]
    for picture in pictures:
        files |= {f"figures/{picture.name}.png": picture.png, f"figures/{picture.name}.pdf": picture.pdf}
    if lead.study.find_pixels and not any(picture.shows_patients for picture in pictures):
        left_out.append(
            "Pictures of the errors: there were none to draw, or `ordsweep data` has to pack the images again."
        )
    if not all(subsection.on_page for subsection in subsections):
        left_out.append(
            "Tests on the other metrics: they are in the CSV files and tables.tex. --metrics puts some on the page."
        )
    page = _render_page(
        lead.study,
        answer=[in_words(each) for each in [analysis.headline, *analysis.answer]],
        first_pictures=first_pictures,
        shows_patients=any(picture.shows_patients for picture in pictures),
        health=[],
        advice=[],
        main=main,
        further=further,
        left_out=left_out,
    )
    tables = [table for subsection in subsections for table in subsection.tables]
    return files | {"report.html": page.encode(), "tables.tex": latex.render_latex(tables).encode()}


def _with_caveat(items: list[Captioned], caveat: str) -> list[Captioned]:
    return [replace(item, caption=f"{item.caption} {caveat}") for item in items]


def _section_with_caveat(section: Section, caveat: str) -> Section:
    """Add a sentence to the caption of every table and figure of results, since each may be copied alone."""
    if section.anchor in ("data", "methods", "tuning"):
        return section
    subsections = [
        replace(each, tables=_with_caveat(each.tables, caveat), pictures=_with_caveat(each.pictures, caveat))
        for each in section.subsections
    ]
    return replace(section, subsections=subsections)


def _render_page(results: Study, **content: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    columns = [
        column for column in (*results.all_factors, results.split) if column and results.runs[column].nunique() > 1
    ]
    design = " \N{MULTIPLICATION SIGN} ".join(f"{column} ({results.runs[column].nunique()})" for column in columns)
    return environment.get_template("page.html").render(
        name=results.name,
        design=": ".join(filter(None, [pluralize(len(results.runs), "run"), design])),
        factors=join_with_and(results.all_factors),
        notes=list(map(str, results.notes)),
        max_rows=MAX_TABLE_ROWS,
        version=metadata.version("ordsweep"),
        **content,
    )
