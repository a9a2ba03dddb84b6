"""Write Markdown, in which a user's text cannot be mistaken for formatting or a link."""

import re
from collections.abc import Sequence

import numpy as np

from analysis.wording.findings import Medium

MAX_DESCRIPTION_LENGTH = 5000  # MLflow's limit
# MLflow's UI gives table cells no padding, so there each cell ends with a wide space. What follows it keeps it from
# being trimmed.
CELL_PADDING = "\N{EM SPACE}\N{ZERO WIDTH SPACE}"


def text(value: object) -> str:
    """Return `value` as text on one line, with every character that Markdown could interpret escaped.

    The escapes are character references such as `&#42;`. They work in every dialect of Markdown, which backslashes do
    not.
    """
    special = r"[\\`*\[\]<>&|~$#!@\r\n]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\."
    return re.sub(special, lambda match: f"&#{ord(match[0])};", str(value))


MARKDOWN = Medium(text, bold="**{}**".format)


def table(header: Sequence[object], rows: Sequence[Sequence[object]]) -> str:
    head, *body = ([text(cell) for cell in row] for row in (header, *rows))
    lines = [head, [":--"] * len(header), *body]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def confusion_matrix(counts: np.ndarray, classes: list[str]) -> str:
    return table(
        ["true class (rows) and predicted class (columns)", *classes],
        [[name, *row] for name, row in zip(classes, counts, strict=True)],
    )


def join_within_limit(sections: list[str], where_the_rest_is: str) -> str:
    """Join the sections into a description for MLflow's UI.

    If they do not all fit, the last sections are replaced by the sentence `where_the_rest_is`.
    """
    shown = [re.sub(r"(?<!:--) \|", f"{CELL_PADDING} |", section) for section in sections]
    description = "\n\n".join(shown)
    while len(description) > MAX_DESCRIPTION_LENGTH:
        shown.pop()
        description = "\n\n".join([*shown, where_the_rest_is])
    return description
