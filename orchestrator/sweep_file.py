"""Read a sweep file, and say on which line each thing is wrong with it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from analysis.errors import InputError, refuse_if_any
from analysis.text import decode
from orchestrator import yaml_text
from orchestrator.bundled import bundled_sweeps
from orchestrator.sweep import Sweep
from trainables.library import Library
from trainables.trial import Plugin

LARGEST_FILE_BYTES = 1_000_000

SweepLike = str | os.PathLike[str] | Mapping[str, Any] | Sweep


def load_sweep(sweep: SweepLike) -> Sweep:
    """A validated sweep, from a file, a bundled sweep's name, or a mapping with a sweep file's keys."""
    if isinstance(sweep, Sweep):
        return sweep
    if isinstance(sweep, Mapping):
        return _validated(dict(sweep), {}, "the sweep", Path.cwd())
    name = os.fspath(sweep)
    path = Path(name).expanduser()
    if path.is_file():
        folder = path.absolute().parent
    elif name in bundled_sweeps():
        path, folder = bundled_sweeps()[name], Path.cwd()
    else:
        raise InputError(
            f"there is no sweep file {name}, nor a bundled sweep of that name ({', '.join(bundled_sweeps())})"
        )
    settings, lines = yaml_text.parse(_text_of(path, name), name)
    if not isinstance(settings, dict):
        raise InputError(f"{name} is not a sweep file: it holds no keys. `ordsweep init` writes one to edit.")
    return _validated(settings, lines, name, folder)


def _validated(settings: dict[str, Any], lines: dict[yaml_text.Location, int], name: str, folder: Path) -> Sweep:
    library = Library(_plugins(settings.get("plugins"), folder))
    try:
        sweep = Sweep.model_validate(settings, context={"library": library})
    except ValidationError as error:
        refuse_if_any(_problems(error.errors(), lines), name)
        raise
    sweep._folder, sweep._library = folder, library
    return sweep


def _plugins(names: Any, folder: Path) -> list[Plugin]:
    """Read before the rest is validated, since they add names that the rest may use."""
    if names is not None and not isinstance(names, list | tuple):
        raise InputError("`plugins` should be a list of Python files, such as [my_loss.py]")
    paths = [folder / Path(str(name)).expanduser() for name in names or []]
    return [Plugin(source=_text_of(path, str(path)), file_name=path.name) for path in paths]


def _text_of(path: Path, name: str) -> str:
    try:
        if path.stat().st_size > LARGEST_FILE_BYTES:
            raise InputError(f"{name} is larger than 1 MB, the limit for a sweep file or a plugin")
        return decode(path.read_bytes(), name)
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}") from None


def _problems(errors: list[ErrorDetails], lines: dict[yaml_text.Location, int]) -> list[str]:
    suggestions = " ".join(error["msg"] for error in errors)
    problems = []
    for error in errors:
        location = error["loc"]
        if error["type"] == "missing" and f"Did you mean {location[-1]!r}" in suggestions:
            continue  # the misspelt key is reported, and is the whole cause
        line = next((lines[location[:end]] for end in range(len(location), 0, -1) if location[:end] in lines), 0)
        keys = ".".join(part for part in location if isinstance(part, str) and part != "[key]")
        place = ", ".join(filter(None, [f"line {line}" if line else "", keys]))
        problems.append((line, f"{place}: {_reason(error)}" if place else _reason(error)))
    return list(dict.fromkeys(text for _, text in sorted(problems)))


def _reason(error: ErrorDetails) -> str:
    given = error["input"]
    if error["type"] == "value_error":
        return str(error["ctx"]["error"])
    if error["type"] == "missing":
        return "this is required"
    expected = {
        "model_type": "should be a mapping of keys to values",
        "dict_type": "should be a mapping of names to settings",
        "tuple_type": "should be a list, such as [60, 80]",
        "list_type": "should be a list, such as [a, b]",
        "int_parsing": "should be a whole number",
        "float_parsing": "should be a number with a decimal point, such as 0.2",
        "bool_parsing": "should be true or false",
    }.get(error["type"], error["msg"].removeprefix("Input "))
    if isinstance(given, dict | list):
        return expected
    hint = " (write null for no value)" if str(given).lower() == "none" and given is not None else ""
    return f"{expected}, but is {'empty' if given is None else repr(given)}{hint}"
