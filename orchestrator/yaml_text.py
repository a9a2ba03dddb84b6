"""YAML with every value left as text, and with the line of each key.

YAML's own guesses at types would turn a class named `no` into False and an id `010` into 8. Left as text, each value
is converted by the setting that it belongs to.
"""

from typing import Any

import yaml

from analysis.errors import InputError

Location = tuple[str | int, ...]
MOST_VALUES = 100_000  # aliases can make a small file expand without bound
NULL, MERGE = "tag:yaml.org,2002:null", "tag:yaml.org,2002:merge"


def parse(text: str, name: str) -> tuple[Any, dict[Location, int]]:
    """The document as dicts, lists, strings and None, and the line at which each place in it starts."""
    reader = _Reader(name)
    try:
        documents = [node for node in yaml.compose_all(_tidied(text), yaml.SafeLoader) if node.value != ""]
        if len(documents) > 1:
            raise InputError(f"{name}, line {documents[1].start_mark.line + 1}: a file holds one sweep, not several")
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
