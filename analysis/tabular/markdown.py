"""Markdown for MLflow's descriptions, in which users' text stays text."""

import re
from collections.abc import Sequence

import numpy as np

LONGEST_DESCRIPTION = 5000  # MLflow's limit


def text(given: object) -> str:
    """Character references work in every dialect, which backslashes do not."""
    special = r"[\\`*\[\]<>&|~$#!@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\."
    return re.sub(special, lambda found: f"&#{ord(found[0])};", str(given))


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    head, *body = ([f"{text(cell)}&emsp;" for cell in row] for row in (header, *rows))  # the UI gives cells no padding
    lines = [head, [":--"] * len(header), *body]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def confusion_matrix(counts: np.ndarray, classes: list[str]) -> str:
    return table(["true, then predicted", *classes], [[name, *row] for name, row in zip(classes, counts, strict=True)])


def join_within_limit(sections: list[str], where_the_rest_is: str) -> str:
    choices = (sections, *([*sections[:kept], where_the_rest_is] for kept in reversed(range(len(sections)))))
    return next(joined for choice in choices if len(joined := "\n\n".join(choice)) <= LONGEST_DESCRIPTION)
