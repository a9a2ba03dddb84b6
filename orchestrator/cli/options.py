"""Arguments and options that several commands share."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, get_origin

import typer
from pydantic.fields import FieldInfo

from analysis.options import Function, Options, flag_of


def option(placeholder: str, description: str) -> Any:
    """Declare an option whose help shows no automatic default, so that `description` can state it in words."""
    return typer.Option(metavar=placeholder, help=description, show_default=False)


SweepArgument = Annotated[
    str, typer.Argument(metavar="SWEEP", help="The path of a sweep file, or the name of a bundled sweep, such as demo.")
]
NameArgument = Annotated[str, typer.Argument(metavar="NAME", help="The sweep's name, as given by `name:` in its file.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON, for use in scripts.")]
ClusterOption = Annotated[Path, typer.Option(metavar="FILE", help="The file that describes the AWS cluster.")]
OptionalClusterOption = Annotated[
    Path | None,
    option("FILE", "Use the cluster that this file describes. Default: wherever the sweep was last started."),
]
RetrainOption = Annotated[
    str | None,
    option(
        "TRIAL_ID",
        "Train only this finished trial again, to recover weights that were not kept. The report does not change.",
    ),
]


def with_flags(options: type[Options]) -> Callable[[Function], Function]:
    """Give a command that takes `**options` a flag for each of these options. The model parses the flags' text."""

    def decorate(command: Function) -> Function:
        signature = inspect.signature(command)
        *own, _ = signature.parameters.values()
        flags = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=_flag(name, field))
            for name, field in options.model_fields.items()
        ]
        command.__signature__ = signature.replace(parameters=[*own, *flags])  # type: ignore[attr-defined]
        return command

    return decorate


def _flag(name: str, field: FieldInfo) -> Any:
    """Return the annotation from which Typer makes an option's flag."""
    flag = flag_of(name)
    value_type: Any = str
    if field.annotation is bool:
        value_type = bool
    elif field.annotation == bool | None:
        value_type, flag = bool, f"{flag}/{flag_of(f'no_{name}')}"
    elif get_origin(field.annotation) is dict:
        value_type = list[str]  # The flag can be repeated.
    declaration = typer.Option(flag, metavar=field.title or None, help=field.description, show_default=False)
    return Annotated[value_type | None, declaration]
