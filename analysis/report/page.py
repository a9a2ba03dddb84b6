"""The report as one HTML file, with no script and nothing to fetch."""

import base64
from importlib import metadata
from pathlib import Path

import jinja2

from analysis.errors import pluralize
from analysis.report.display_tables import plain_table
from analysis.report.health import Finding
from analysis.report.outline import Section
from analysis.results.results import Results

MOST_ROWS = 2500


def html_page(
    results: Results, answer: list[str], health: list[Finding], citing: list[tuple[str, str]], sections: list[Section]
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
        answer=answer,
        health=[(finding, finding.table is not None and plain_table(finding.table)) for finding in health],
        notes=results.notes,
        citing=citing,
        sections=sections,
        most_rows=MOST_ROWS,
        version=metadata.version("ordsweep"),
    )
