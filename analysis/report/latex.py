"""The report's tables as LaTeX that needs only booktabs. Users' names stay text."""

import re
from collections.abc import Iterator
from dataclasses import replace

from analysis.report.display_tables import Cell, Table

MOST_ROWS = 42
MOST_CHARACTERS = 108  # across 18 cm, at this size
TABLES_PER_FLUSH = 8  # LaTeX holds only so many floats
# In Unicode's order. LaTeX has no omicron.
GREEK = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi - pi rho varsigma sigma tau upsilon "
    "phi chi psi omega"
)
SPECIAL = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "\n": " ", "\t": " "},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"},
    **{"↑": r"$\uparrow$", "↓": r"$\downarrow$", "\N{MINUS SIGN}": "$-$", "²": "$^2$"},
    **{chr(0x3B1 + n): f"$\\{name}$" for n, name in enumerate(GREEK.split()) if name != "-"},
}
OPENING = r"""% Compile this file as it is, \input it, or copy single tables. The tables need \usepackage{booktabs}.
% Names in scripts other than Latin need lualatex or xelatex.
\expandafter\ifx\csname @nodocument\endcsname\relax\let\ordsweepend\relax\else
  \documentclass{article}\usepackage{booktabs}\usepackage[margin=15mm]{geometry}
  \def\ordsweepend{\end{document}}\begin{document}
\fi
"""


def latex_file(tables: list[Table]) -> str:
    pieces = [piece for table in tables for piece in _page_sized(table)]
    body = [_float(piece) + "\\clearpage\n" * (n % TABLES_PER_FLUSH == 0) for n, piece in enumerate(pieces, start=1)]
    return "\n".join([OPENING, *body, "\\ordsweepend\n"])


def escape(text: str) -> str:
    escaped = "".join(
        SPECIAL.get(character, character) for character in text if character.isprintable() or character.isspace()
    )
    return re.sub(r"-(?=-)", "-{}", escaped)  # two hyphens would become a dash


def _page_sized(table: Table) -> Iterator[Table]:
    """Cut a table that is too wide or too long; each piece repeats the columns that name the rows."""
    widths = [
        1 + max([len(heading), *(len(row[column].text) + 0.7 * len(row[column].sd) for row in table.rows)])
        for column, heading in enumerate(table.header)
    ]
    labels = list(range(table.labels))
    bands = [labels.copy()]
    for column in range(table.labels, len(widths)):
        if bands[-1] != labels and sum(widths[kept] for kept in bands[-1]) + widths[column] > MOST_CHARACTERS:
            bands.append(labels.copy())
        bands[-1].append(column)
    for band in bands:
        for start in range(0, len(table.rows), MOST_ROWS):
            yield replace(
                table,
                caption=table.caption + " (Continued.)" * (start > 0 or band is not bands[0]),
                header=[table.header[column] for column in band],
                rows=[[row[column] for column in band] for row in table.rows[start : start + MOST_ROWS]],
            )


def _float(table: Table) -> str:
    def column_kind(column: int) -> str:
        if column >= table.labels:
            return "r"
        return r"p{0.6\linewidth}" if max(len(row[column].text) for row in table.rows) > 45 else "l"

    lines = [
        r"\begin{table}[htbp]",
        r"\centering\footnotesize\setlength{\tabcolsep}{4pt}",
        rf"\caption{{{escape(table.caption)}}}\smallskip",
        r"\makebox[\linewidth]{%",  # centred even on a narrower page
        rf"\begin{{tabular}}{{{''.join(map(column_kind, range(len(table.header))))}}}",
        r"\toprule",
        " & ".join(map(escape, table.header)) + r" \\",
    ]
    for row, starts_block in zip(table.rows, table.block_starts(), strict=True):
        cells = [_cell(cell, is_number=column >= table.labels) for column, cell in enumerate(row)]
        lines += [r"\midrule"] * starts_block + [" & ".join(cells) + r" \\"]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}}", r"\end{table}", ""])


def _cell(cell: Cell, is_number: bool) -> str:
    text = escape(cell.text)
    if is_number:
        text = re.sub(r"(?<!\S)-(?=\d)", "$-$", text)
    if cell.style:
        text = rf"\{'textbf' if cell.style == 'best' else 'textit'}{{{text}}}"
    return text + (rf"\textsubscript{{{cell.sd}}}" if cell.sd else "")
