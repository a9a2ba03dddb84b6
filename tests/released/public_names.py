"""List the names on which a user's program can rely."""

import dataclasses
import inspect

import typer.main
from pydantic import BaseModel

import ordsweep
from orchestrator.cli.app import app
from orchestrator.driver.estimates import Estimate
from orchestrator.sweep.catalogue import catalogue
from orchestrator.sweep.schema import MethodEntry, Sweep
from orchestrator.sweep.search_space import Range
from orchestrator.targets.aws.cluster_file import Values
from trainables.data.formats.builtin import FORMATS
from trainables.methods.builtin import METHODS
from trainables.methods.heads import HEADS

NOT_PUBLIC = {"digest", "summary", "findings"}  # the fields of `Report` that only ordsweep itself reads


def public_names(report):
    """A line for each thing that a program can rely on."""
    lines = {*_python_names(), *_commands(typer.main.get_command(app), "ordsweep")}
    for model in [Sweep, MethodEntry, Range, Values, *FORMATS.values()]:
        lines |= set(_keys(model, model.__name__))
    lines |= {f"name {kind.split(',')[0]}: {name}" for kind, names in catalogue().items() for name in names}
    lines |= {f"name Heads: {name}" for name in HEADS}
    lines |= {f"key {name}.{key}" for name, method in METHODS.items() for key in method.parameters}
    return lines | column_names(report.tables)


def column_names(tables):
    return {f"column {name}.csv: {column}" for name, table in tables.items() for column in table}


def _python_names():
    for name in ordsweep.__all__:
        yield f"python {name}"
        found = getattr(ordsweep, name)
        if inspect.isfunction(found) or name in ("Method", "Metric", "Backbone"):
            for place, each in enumerate(inspect.signature(found).parameters.values()):
                yield f"python {name}({each.name}{f' at {place}' * (each.kind is each.POSITIONAL_OR_KEYWORD)})"
        elif dataclasses.is_dataclass(found):
            properties = [key for key, _ in inspect.getmembers(found, lambda member: isinstance(member, property))]
            fields = [field.name for field in dataclasses.fields(found)]
            yield from (f"python {name}.{key}" for key in [*fields, *properties] if key not in NOT_PUBLIC)
    yield from (f"python PlanSummary.estimate.{field.name}" for field in dataclasses.fields(Estimate))


def _commands(command, path):
    yield f"command {path}"
    yield from (f"command {path} {each.opts[0]}" for each in command.params)
    for name, inner in getattr(command, "commands", {}).items():
        if not inner.hidden:
            yield from _commands(inner, f"{path} {name}")


def _keys(model, path):
    for name, field in model.model_fields.items():
        yield f"key {path}.{field.alias or name}"
        for inner in (field.annotation, *getattr(field.annotation, "__args__", ())):
            if inspect.isclass(inner) and issubclass(inner, BaseModel):
                yield from _keys(inner, f"{path}.{name}")
