"""Define `Finding`, and put findings into words.

The analysis never writes a sentence. It returns a code and values, and `sentences/*.toml` has a Jinja template for each
code. A template marks `code` and **bold** as Markdown does. The values cannot: a user's text stays text in any medium.
"""

import re
import tomllib
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from analysis import errors
from analysis.wording import numbers

# Before a template is filled in, its own marks are replaced by these characters, which no value keeps.
CODE, BOLD = "\x01", "\x02"


class Finding:
    """Something to tell the reader. A value may be another finding, such as a reason, or a list of them."""

    def __init__(self, code: str, /, **values: Any) -> None:
        self.code, self.values = code, values

    def __repr__(self) -> str:
        return f"Finding({self.code!r}, **{self.values!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Finding) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(self.code)

    def __str__(self) -> str:
        return in_words(self)


class Medium(NamedTuple):
    """How plain text, code and bold text are written in one kind of document. `bold` gets text that is escaped."""

    text: Callable[[str], str] = str
    code: Callable[[str], str] = "`{}`".format
    bold: Callable[[str], str] = str


PLAIN = Medium()


def in_words(findings: Finding | Iterable[Finding], medium: Medium = PLAIN) -> str:
    """Return a finding in words, or several as one paragraph."""

    def by_turns(text: str, mark: str, outside: Callable[[str], str], inside: Callable[[str], str]) -> str:
        return "".join((inside if place % 2 else outside)(piece) for place, piece in enumerate(text.split(mark)))

    def escape(text: str) -> str:
        return by_turns(text, CODE, medium.text, medium.code)

    marked = _fill_in([findings] if isinstance(findings, Finding) else list(findings))
    return by_turns(marked, BOLD, escape, lambda text: medium.bold(escape(text)))


class _Marked(str):
    """The words of a finding, with its template's marks."""


def _fill_in(value: Any) -> str:
    """Return the text that stands for a value in a sentence."""
    if isinstance(value, Finding):
        return _Marked(re.sub(" +", " ", _template(value.code).render(value.values)).strip())
    if isinstance(value, list | tuple):
        return _Marked(" ".join(filter(None, map(_fill_in, value))))
    return value if isinstance(value, _Marked) else re.sub(f"[{CODE}{BOLD}]", "", str(value))


def _joining(join: Callable[..., str]) -> Callable[..., str]:
    return lambda values, *options: _Marked(join([_fill_in(value) for value in values], *options))


ENVIRONMENT = jinja2.Environment(undefined=jinja2.StrictUndefined, finalize=_fill_in)
ENVIRONMENT.filters |= {
    "and_list": _joining(numbers.join_with_and),  # a, b and c
    "or_list": _joining(lambda names: numbers.join_with_and(names, "or")),
    "without_full_stop": lambda sentence: _Marked(_fill_in(sentence).removesuffix(".")),
    "short_list": _joining(errors.abbreviate_list),  # a, b and 3 more
    "counted": errors.pluralize,  # 1,200 trials
    "plural": "{}s".format,
    "combinations": numbers.name_combinations,
    "commas": "{:,}".format,
    "g": "{:g}".format,
    "number": numbers.format_number,
    "p_value": numbers.format_p_statement,
}
ENVIRONMENT.globals |= {"estimate": numbers.format_estimate, "interval": numbers.format_interval}


@cache
def sentences() -> dict[str, str]:
    """Return every template by its code."""
    files = sorted((Path(__file__).parent / "sentences").glob("*.toml"))
    return {code: text for file in files for code, text in tomllib.loads(file.read_text("utf-8")).items()}


@cache
def _template(code: str) -> jinja2.Template:
    source = re.sub(r"\s+", " ", sentences()[code])
    return ENVIRONMENT.from_string(source.replace("`", CODE).replace("**", BOLD))
