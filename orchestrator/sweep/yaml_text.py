"""YAML with every value left as text, and with the line of each key.

YAML's own guesses at types would turn a class named `no` into False and an id `010` into 8. Left as text, each value
is converted by the setting that it belongs to.
"""

from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from analysis.errors import InputError
from analysis.tabular.text import decode

Location = tuple[str | int, ...]
LARGEST_FILE_BYTES = 1_000_000
MOST_VALUES = 100_000  # aliases can make a small file expand without bound
NULL, MERGE = "tag:yaml.org,2002:null", "tag:yaml.org,2002:merge"


def parse(text: str, name: str) -> tuple[Any, dict[Location, int]]:
    """The document as dicts, lists, strings and None, and the line at which each place in it starts."""
    reader = _Reader(name)
    try:
        documents = [node for node in yaml.compose_all(_tidied(text), yaml.SafeLoader) if node.value != ""]
        if len(documents) > 1:
            raise InputError(f"{name}, line {documents[1].start_mark.line + 1}: a file holds one document, not several")
        return (reader.read(documents[0], ()) if documents else None), reader.lines
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        context = f" ({error.context}, from line {error.context_mark.line + 1})" if error.context_mark else ""
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        raise InputError(f"{name}{line}: not valid YAML: {error.problem}{context}.{hint}") from None
    except yaml.YAMLError as error:
        raise InputError(f"{name}: not valid YAML: {error}") from None
    except RecursionError:
        raise InputError(f"{name}: its values are nested too deeply, or an alias contains itself") from None


def read(path: Path, name: str) -> str:
    try:
        if path.stat().st_size > LARGEST_FILE_BYTES:
            raise InputError(f"{name} is larger than 1 MB, the limit for a file of settings or a plugin")
        return decode(path.read_bytes(), name)
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}") from None


def problems(failure: ValidationError, lines: dict[Location, int], under: Location = ()) -> list[str]:
    """Each with its line. `under` is where in the file the validated part is."""
    errors = failure.errors()
    suggestions = " ".join(error["msg"] for error in errors)
    found = []
    for error in errors:
        location = (*under, *error["loc"])
        if error["type"] == "missing" and f"Did you mean {location[-1]!r}" in suggestions:
            continue  # the misspelt key is reported, and is the whole cause
        line = next((lines[location[:end]] for end in range(len(location), 0, -1) if location[:end] in lines), 0)
        keys = ".".join(part for part in location if isinstance(part, str) and part != "[key]")
        place = ", ".join(filter(None, [f"line {line}" if line else "", keys]))
        found.append((line, f"{place}: {_reason(error)}" if place else _reason(error)))
    return list(dict.fromkeys(text for _, text in sorted(found)))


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


def _tidied(text: str) -> str:
    """Text pasted from a web page brings no-break spaces and code fences, and YAML refuses a tab at a line's end."""
    lines = text.replace("\xa0", " ").split("\n")
    return "\n".join("" if line.startswith("```") else line.rstrip() for line in lines)


class _Reader:
    def __init__(self, name: str) -> None:
        self.lines: dict[Location, int] = {}
        self._name = name
        self._values_read = 0

    def read(self, node: yaml.Node, location: Location) -> Any:
        self._values_read += 1
        if self._values_read > MOST_VALUES:
            raise InputError(f"{self._name} expands to more than {MOST_VALUES:,} values")
        self.lines.setdefault(location, node.start_mark.line + 1)
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, location)
        if isinstance(node, yaml.SequenceNode):
            return [self.read(item, (*location, index)) for index, item in enumerate(node.value)]
        return None if node.tag == NULL else node.value

    def _mapping(self, node: yaml.MappingNode, location: Location) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            if key.tag == MERGE:
                for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(source, yaml.MappingNode):
                        raise InputError(f"{self._name}, line {line}: `<<` merges mappings only")
                    merged = self.read(source, location) | merged
                continue
            if not isinstance(key, yaml.ScalarNode):
                raise InputError(f"{self._name}, line {line}: a key must be plain text")
            if key.value in own:
                first = self.lines[*location, key.value]
                raise InputError(f"{self._name}, line {line}: {key.value!r} is already set on line {first}")
            self.lines[*location, key.value] = line
            own[key.value] = self.read(value, (*location, key.value))
        return merged | own
