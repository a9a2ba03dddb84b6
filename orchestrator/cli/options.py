"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer


def option(placeholder: str, description: str) -> Any:
    return typer.Option(metavar=placeholder, help=description, show_default=False)


SweepArgument = Annotated[str, typer.Argument(metavar="SWEEP", help="A sweep file, or a bundled sweep's name.")]
NameArgument = Annotated[str, typer.Argument(metavar="NAME", help="A sweep's `name`.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
ClusterOption = Annotated[Path, typer.Option(metavar="FILE", help="The cluster file.")]
WhereOption = Annotated[Path | None, option("FILE", "Ask this cluster. Default: where the sweep was last started.")]
RetrainOption = Annotated[str | None, option("TRIAL_ID", "Only train this finished trial again, for its weights.")]
