"""The errors that users are meant to see, and the phrases that their messages share."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches

MOST_PROBLEMS_SHOWN = 200


class InputError(Exception):
    """Something that the user gave cannot be used. The message names the cause; the command exits with 2."""


class RunError(Exception):
    """Ray or its workers failed as a whole. Finished trials are safe, and running again resumes."""


def raise_if_problems(problems: Sequence[str], where: str = "", advice: str = "") -> None:
    """Raise one error that lists every problem, so that the user can mend them in one go."""
    if not problems:
        return
    prefix = f"{where}: " if where else ""
    if len(problems) == 1:
        raise InputError(prefix + problems[0] + (f"\n{advice}" if advice else ""))
    lines = ["  - " + problem.replace("\n", "\n  ") for problem in problems[:MOST_PROBLEMS_SHOWN]]
    if len(problems) > MOST_PROBLEMS_SHOWN:
        lines.append(f"  ... and {len(problems) - MOST_PROBLEMS_SHOWN:,} more")
    raise InputError("\n".join([f"{prefix}{len(problems):,} problems", *lines, advice]).rstrip())


def describe_unknown(kind: str, name: str, known: Iterable[str]) -> str:
    """Say that `name` is no known `kind`, with the nearest one and the choices."""
    choices = list(known)
    nearest = get_close_matches(name.lower(), choices, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return f"unknown {kind} {name!r}.{hint} Known: {abbreviate_list(choices, 40) or 'none'}."


def abbreviate_list(names: Iterable[object], most: int = 10, separator: str = ", ") -> str:
    """The first few names, and how many more there are."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return separator.join(texts[:most]) + rest


def pluralize(number: int, noun: str) -> str:
    """'1 trial', '1,200 trials'."""
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def require_known_format(found: object, newest: int, what: str) -> None:
    """Refuse stored data from a later release, which this one could only misread."""
    if not isinstance(found, int) or found > newest:
        raise InputError(f"{what} has format {found}, and this ordsweep reads up to {newest}. Upgrade ordsweep.")
