"""Renders the report as a single HTML file that has no scripts and needs no network."""

import base64
from importlib import metadata
from pathlib import Path

import jinja2

from analysis.errors import pluralize
from analysis.report.display_tables import plain_table
from analysis.report.health import Finding
from analysis.report.numbers import join_with_and
from analysis.report.outline import Section
from analysis.results.results import Results

MAX_TABLE_ROWS = 2500


def render_page(
    results: Results, answer: list[str], health: list[Finding], advice: list[tuple[str, str]], sections: list[Section]
) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    columns = [*results.all_factors, *filter(None, [results.split])]
    design = " \N{MULTIPLICATION SIGN} ".join(f"{column} ({results.runs[column].nunique()})" for column in columns)
    return environment.get_template("page.html").render(
        name=results.name,
        design=f"{pluralize(len(results.runs), 'run')}: {design}",
        factors=join_with_and(results.all_factors),
        answer=answer,
        health=[(finding, None if finding.table is None else plain_table(finding.table)) for finding in health],
        notes=results.notes,
        advice=advice,
        sections=sections,
        max_rows=MAX_TABLE_ROWS,
        version=metadata.version("ordsweep"),
    )
