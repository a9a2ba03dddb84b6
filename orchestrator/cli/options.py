"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer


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


def split_on_commas(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(",") if name.strip())
