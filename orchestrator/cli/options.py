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
MetricsOption = Annotated[str | None, option("A,B", "Report only these metrics.")]
MetricOption = Annotated[
    str | None, option("NAME", "The metric with which the report leads. Default: the first of --metrics, or else qwk.")
]
ReferFromOption = Annotated[
    str | None, option("GRADE", "Judge the referral of images with this grade or a higher one. Give the class's name.")
]
SensitivityOption = Annotated[
    float | None, option("X", "With --refer-from: the sensitivity for which a threshold is chosen. Default: 0.9.")
]
CoverageOption = Annotated[
    float | None, option("X", "The share of each grade's images whose range should hold that grade. Default: 0.9.")
]
ReferralRiskOption = Annotated[
    float | None,
    option("X", "With --refer-from: the risk at which a referral is just worth making, for net benefit. Default: 0.1."),
]
SubgroupsOption = Annotated[
    str | None,
    option("A,B", "Also score the images by these attributes, such as sex,site. age:40:60 gives the limits of bands."),
]
PicturesOption = Annotated[
    bool | None,
    typer.Option(
        "--pictures/--no-pictures", help="Put patients' images into the page, to show the errors.", show_default=False
    ),
]


def as_list(text: str | None) -> list[str] | None:
    return None if text is None else list(split_on_commas(text))


def split_on_commas(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(",") if name.strip())
