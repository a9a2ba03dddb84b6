"""Define the errors that users are meant to see, and helpers that word their messages."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches

MAX_PROBLEMS_SHOWN = 200


class InputError(Exception):
    """The user's input cannot be used. The message names the cause, and the command exits with status 2."""


class RunError(Exception):
    """Ray or its workers failed as a whole. Finished trials are kept, and running the sweep again resumes it."""


@contextmanager
def explain_os_error(what_failed: str, advice: str = "") -> Iterator[None]:
    """Turn an OSError in the block into an InputError such as "cannot read labels.csv: Permission denied"."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{what_failed}: {error.strerror or error}" + (f". {advice}" if advice else "")) from None


def raise_if_problems(problems: Sequence[str], where: str = "", advice: str = "") -> None:
    """Raise one InputError that lists all the problems, if there are any, so that the user can fix them together.

    The message starts with `where`, which is usually a file name, and ends with `advice`.
    """
    if not problems:
        return
    prefix = f"{where}: " if where else ""
    if len(problems) == 1:
        raise InputError(prefix + problems[0] + (f"\n{advice}" if advice else ""))
    lines = ["  - " + problem.replace("\n", "\n  ") for problem in problems[:MAX_PROBLEMS_SHOWN]]
    if len(problems) > MAX_PROBLEMS_SHOWN:
        lines.append(f"  ... and {len(problems) - MAX_PROBLEMS_SHOWN:,} more")
    raise InputError("\n".join([f"{prefix}{len(problems):,} problems", *lines, advice]).rstrip())


def describe_unknown(kind: str, name: str, known: Iterable[str]) -> str:
    """Return a message that says `name` is unknown, suggests the closest known name and lists the known names.

    `kind` says what sort of thing was asked for, such as "method" or "column".
    """
    choices = list(known)
    nearest = get_close_matches(name.lower(), choices, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return f"unknown {kind} {name!r}.{hint} Known: {abbreviate_list(choices, 40) or 'none'}."


def abbreviate_list(names: Iterable[object], max_shown: int = 10, separator: str = ", ") -> str:
    """Join the first `max_shown` names and count the rest, as in "a, b and 3 more"."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - max_shown:,} more" if len(texts) > max_shown else ""
    return separator.join(texts[:max_shown]) + rest


def pluralize(number: int, noun: str) -> str:
    """Return the number followed by the noun in singular or plural, as in "1 trial" and "1,200 trials"."""
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def require_known_format(stored_version: object, newest_version: int, what: str) -> None:
    """Raise an InputError if a later release of ordsweep stored the data, because this one could misread it."""
    if not isinstance(stored_version, int) or stored_version > newest_version:
        raise InputError(
            f"{what} has format {stored_version}, but this version of ordsweep reads only formats up to "
            f"{newest_version}. Upgrade ordsweep."
        )
