"""Writes the report's tables as LaTeX that needs only booktabs. Names from users are escaped, so they stay text."""

import re
from collections.abc import Iterator
from dataclasses import replace

from analysis.report.display_tables import Entry, Table

MAX_ROWS_PER_PAGE = 42
MAX_CHARACTERS_PER_ROW = 108  # This many fit across 18 cm in the font size of the tables.
TABLES_PER_CLEARPAGE = 8  # LaTeX can hold only a limited number of tables that it has not yet placed on a page.
# The letters are in Unicode's order. A hyphen stands in for omicron, for which LaTeX has no command.
GREEK = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi - pi rho varsigma sigma tau upsilon "
    "phi chi psi omega"
)
ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "\n": " ", "\t": " "},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"},
    **{"↑": r"$\uparrow$", "↓": r"$\downarrow$", "\N{MINUS SIGN}": "$-$", "²": "$^2$", "†": r"$\dagger$"},
    **{chr(0x3B1 + n): f"$\\{name}$" for n, name in enumerate(GREEK.split()) if name != "-"},
}
PREAMBLE = r"""% Compile this file as it is, \input it, or copy single tables. The tables need \usepackage{booktabs}.
% Names in scripts other than Latin need lualatex or xelatex.
\expandafter\ifx\csname @nodocument\endcsname\relax\let\ordsweepend\relax\else
  \documentclass{article}\usepackage{booktabs}\usepackage[margin=15mm]{geometry}
  \def\ordsweepend{\end{document}}\begin{document}
\fi
"""


def render_latex(tables: list[Table]) -> str:
    pieces = [piece for table in tables for piece in _divide_into_pages(table)]
    body = [
        _format_table(piece) + ("\\clearpage\n" if number % TABLES_PER_CLEARPAGE == 0 else "")
        for number, piece in enumerate(pieces, start=1)
    ]
    return "\n".join([PREAMBLE, *body, "\\ordsweepend\n"])


def escape(text: str) -> str:
    escaped = "".join(
        ESCAPES.get(character, character) for character in text if character.isprintable() or character.isspace()
    )
    return re.sub(r"-(?=-)", "-{}", escaped)  # LaTeX would turn two hyphens into a dash.


def _divide_into_pages(table: Table) -> Iterator[Table]:
    """Divide a table into pieces that each fit on a page. Every piece repeats the columns that name the rows."""
    widths = [
        1 + max([len(heading), *(_width(row[column]) for row in table.rows)])
        for column, heading in enumerate(table.header)
    ]
    labels = list(range(table.label_columns))
    column_sets = [labels.copy()]
    for column in range(table.label_columns, len(widths)):
        width_with_column = sum(widths[kept] for kept in column_sets[-1]) + widths[column]
        if column_sets[-1] != labels and width_with_column > MAX_CHARACTERS_PER_ROW:
            column_sets.append(labels.copy())
        column_sets[-1].append(column)
    for columns in column_sets:
        for start in range(0, len(table.rows), MAX_ROWS_PER_PAGE):
            yield replace(
                table,
                caption=table.caption + (" (Continued.)" if start > 0 or columns is not column_sets[0] else ""),
                header=[table.header[column] for column in columns],
                rows=[[row[column] for column in columns] for row in table.rows[start : start + MAX_ROWS_PER_PAGE]],
            )


def _width(entry: Entry) -> float:
    return len(entry.text) + 0.7 * len(entry.sd) + sum(len(each) + 3 for each in (entry.interval, entry.note) if each)


def _format_table(table: Table) -> str:
    def column_type(column: int) -> str:
        if column >= table.label_columns:
            return "r"
        return r"p{0.6\linewidth}" if max(len(row[column].text) for row in table.rows) > 45 else "l"

    lines = [
        r"\begin{table}[htbp]",
        r"\centering\footnotesize\setlength{\tabcolsep}{4pt}",
        rf"\caption{{{escape(table.caption)}}}\smallskip",
        r"\makebox[\linewidth]{%",  # The box keeps the table centred even if it is wider than the text.
        rf"\begin{{tabular}}{{{''.join(map(column_type, range(len(table.header))))}}}",
        r"\toprule",
        " & ".join(map(escape, table.header)) + r" \\",
    ]
    for row, starts_block in zip(table.rows, table.block_starts(), strict=True):
        entries = [_format_entry(entry, is_number=column >= table.label_columns) for column, entry in enumerate(row)]
        lines.append(("\\midrule\n" if starts_block else "") + " & ".join(entries) + r" \\")
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}}", r"\end{table}", ""])


def _format_entry(entry: Entry, is_number: bool) -> str:
    text = escape(
        entry.text + (f" ({entry.interval})" if entry.interval else "") + (f", {entry.note}" if entry.note else "")
    )
    if is_number:
        text = re.sub(r"(?<![^\s(])-(?=\d)", "$-$", text)
    if entry.style:
        text = rf"\{'textbf' if entry.style == 'best' else 'textit'}{{{text}}}"
    return text + (rf"\textsubscript{{{entry.sd}}}" if entry.sd else "")
