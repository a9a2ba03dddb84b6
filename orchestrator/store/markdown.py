"""Write Markdown for MLflow's descriptions, in which a user's text cannot be mistaken for formatting or a link."""

import re
from collections.abc import Sequence

import numpy as np

MAX_DESCRIPTION_LENGTH = 5000  # MLflow's limit


def text(value: object) -> str:
    """Return `value` as text, with every character that Markdown could interpret escaped.

    The escapes are character references such as `&#42;`. They work in every dialect of Markdown, which backslashes do
    not.
    """
    special = r"[\\`*\[\]<>&|~$#!@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\."
    return re.sub(special, lambda match: f"&#{ord(match[0])};", str(value))


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    # MLflow's UI gives table cells no padding, so each cell ends with a wide space.
    head, *body = ([f"{text(cell)}&emsp;" for cell in row] for row in (header, *rows))
    lines = [head, [":--"] * len(header), *body]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def confusion_matrix(counts: np.ndarray, classes: list[str]) -> str:
    return table(
        ["true class (rows) and predicted class (columns)", *classes],
        [[name, *row] for name, row in zip(classes, counts, strict=True)],
    )


def join_within_limit(sections: list[str], where_the_rest_is: str) -> str:
    """Join the sections into a description that is short enough for MLflow.

    If they do not all fit, the last sections are replaced by the sentence `where_the_rest_is`.
    """
    choices = (sections, *([*sections[:kept], where_the_rest_is] for kept in reversed(range(len(sections)))))
    return next(joined for choice in choices if len(joined := "\n\n".join(choice)) <= MAX_DESCRIPTION_LENGTH)
