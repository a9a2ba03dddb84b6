"""The command `ordsweep report`, which has more options than all the others."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from analysis.errors import InputError
from orchestrator.cli.options import (
    CoverageOption,
    MetricOption,
    MetricsOption,
    OptionalClusterOption,
    PicturesOption,
    ReferFromOption,
    ReferralRiskOption,
    SensitivityOption,
    SubgroupsOption,
    as_list,
    option,
    split_on_commas,
)


def report_command(
    name_or_table: Annotated[
        str,
        typer.Argument(
            help="A sweep's file or its `name`, or a results file: a CSV, TSV, xlsx or Parquet table with a row for "
            "each run, or a folder with such a table for each method. With --per-image, a table of predictions."
        ),
    ],
    per_image: Annotated[
        bool,
        typer.Option(
            "--per-image",
            help="The table has a row for each prediction. It needs the columns label, and prediction or p_0, p_1 and "
            "so on. It may have method, dataset, architecture, split, part, image and group (the patient).",
        ),
    ] = False,
    wide: Annotated[
        bool,
        typer.Option(
            "--wide",
            help="The table has a column for each method, and a row for each dataset or split. Its cells may be "
            "written as mean(sd). --metrics gives the metric's name.",
        ),
    ] = False,
    out: Annotated[
        Path | None, option("DIR", "The folder to write the report into. Default: reports/NAME in the home folder.")
    ] = None,
    rule: Annotated[
        str | None,
        option("NAME", "For a sweep or --per-image: turn the models' outputs into classes with this decision rule."),
    ] = None,
    compare: Annotated[
        str | None, option("COLUMN", "The column whose values are compared, such as architecture. Default: method.")
    ] = None,
    factors: Annotated[
        str | None,
        option(
            "A,B",
            "For a table: the other columns that the study varied. Default: whichever of dataset, "
            "architecture and method the file has.",
        ),
    ] = None,
    dataset: Annotated[
        str | None,
        option("COLUMN", "For a table: the column that names each row's dataset, if it is not recognised."),
    ] = None,
    split: Annotated[
        str | None,
        option(
            "COLUMN",
            "For a table: the column that says which split a run used. Two can be combined, as in repeat,fold. "
            "Default: a column named split, partition, fold, repeat or seed. With --per-image, all of these together.",
        ),
    ] = None,
    group: Annotated[
        str | None,
        option(
            "COLUMN",
            "With --per-image: the column that names each image's patient, or none. Default: group or patient.",
        ),
    ] = None,
    label_column: Annotated[
        str | None, option("COLUMN", "With --per-image: the column of true grades. Default: label.")
    ] = None,
    drop_labels: Annotated[
        str | None, option("A,B", "With --per-image: leave out images with these true grades, such as ungradable.")
    ] = None,
    classes: Annotated[
        str | None,
        option("A,B,C", "With --per-image: all the grades, lowest first, or a range: 0..4. Default: whole numbers."),
    ] = None,
    metrics: MetricsOption = None,
    metric: MetricOption = None,
    refer_from: ReferFromOption = None,
    sensitivity: SensitivityOption = None,
    coverage: CoverageOption = None,
    referral_risk: ReferralRiskOption = None,
    subgroups: SubgroupsOption = None,
    pictures: PicturesOption = None,
    lower_is_better: Annotated[
        str, option("A,B", "For a results file: metrics for which lower values are better, such as errors or costs.")
    ] = "",
    higher_is_better: Annotated[
        str, option("A,B", "For a results file: metrics for which higher values are better, such as agreement.")
    ] = "",
    sheet: Annotated[str | None, option("NAME", "For an xlsx table: the sheet to read.")] = None,
    ss_type: Annotated[
        int, option("2|3", "Use Type II or Type III sums of squares in the analysis of variance. Default: 3.")
    ] = 3,
    test_share: Annotated[
        float | None,
        option(
            "X",
            "For a results file: the share of the images that each split tested on, such as 0.2. The paired tests "
            "need either this or `--repeats seeds`.",
        ),
    ] = None,
    repeats: Annotated[
        str | None,
        option(
            "holdouts|seeds",
            "For a results file: whether the repeated runs used different random splits (holdouts), or different "
            "seeds on one fixed split (seeds). Default: holdouts.",
        ),
    ] = None,
    margin: Annotated[
        list[str] | None,
        option(
            "METRIC:X",
            "Treat a difference of less than X in this metric as too small to matter. Repeat the option for more "
            "metrics. Default: 0.01 for metrics on a scale of 0 to 1.",
        ),
    ] = None,
    settle: Annotated[
        list[str] | None,
        option(
            "METRIC:X",
            "Also work out after how many splits the study could have stopped, if a difference of less than X in "
            "this metric is too small to matter.",
        ),
    ] = None,
    cluster: OptionalClusterOption = None,
) -> None:
    """Write the statistical report of a sweep or a table.

    A sweep's report covers the trials that have finished so far. A table can come from any program.
    """
    from orchestrator.cli import printing
    from orchestrator.commands.report import report

    written = report(
        name_or_table,
        out=out,
        cluster=cluster,
        rule=rule,
        compare=compare,
        factors=as_list(factors),
        dataset=dataset,
        split=split,
        metrics=as_list(metrics),
        lower_is_better=split_on_commas(lower_is_better),
        higher_is_better=split_on_commas(higher_is_better),
        metric=metric,
        refer_from=refer_from,
        sensitivity=sensitivity,
        coverage=coverage,
        referral_risk=referral_risk,
        subgroups=as_list(subgroups),
        pictures=pictures,
        sheet=sheet,
        ss_type=ss_type,
        test_share=test_share,
        repeats=repeats,
        margin=_parse_margins(margin),
        settle=_parse_margins(settle),
        per_image=per_image,
        wide=wide,
        group=group,
        label_column=label_column,
        drop_labels=as_list(drop_labels),
        classes=as_list(classes),
    )
    printing.print_report(written)


def _parse_margins(arguments: list[str] | None) -> dict[str, float]:
    """Turn arguments such as ["qwk:0.01,mae:0.02", "ccr:0.01"] into a margin for each metric."""
    return dict(_parse_margin(text) for argument in arguments or [] for text in split_on_commas(argument))


def _parse_margin(text: str) -> tuple[str, float]:
    metric, _, number = text.rpartition(":")
    with suppress(ValueError):
        if metric:
            return metric, float(number)
    raise InputError(f"{text!r} should be a metric, a colon and a number, such as qwk:0.01")
