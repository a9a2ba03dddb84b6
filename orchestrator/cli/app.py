"""The command line: arguments in, one call out. Heavy imports stay inside the commands, so that --help is quick."""

import json
import logging
import os
import shlex
import signal
import sys
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from analysis.errors import InputError, RunError
from orchestrator.cli import cluster as cluster_cli
from orchestrator.cli import models as registry_cli
from orchestrator.cli.options import (
    ClusterOption,
    JsonOption,
    NameArgument,
    RetrainOption,
    SweepArgument,
    WhereOption,
    option,
)
from orchestrator.targets.aws import DEFAULT_FILE

EXIT_FAILED, EXIT_BAD_INPUT = 1, 2

app = typer.Typer(
    help="Compare ordinal image classifiers over datasets, architectures and splits.\n\n"
    "State lives in ORDSWEEP_HOME (default ./ordsweep-runs). Start with: ordsweep run demo",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(cluster_cli.app, name="cluster")
app.add_typer(registry_cli.app)


def _names(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(",") if name.strip())


def _margins(given: list[str] | None) -> dict[str, float]:
    return dict(_metric_and_number(text) for each in given or [] for text in _names(each))


def _metric_and_number(text: str) -> tuple[str, float]:
    metric, _, number = text.rpartition(":")
    with suppress(ValueError):
        if metric:
            return metric, float(number)
    raise InputError(f"{text!r} should be a metric, a colon and a number, such as qwk:0.01")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib import metadata

        print(f"ordsweep {metadata.version('ordsweep')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command("init")
def init_command(
    bundled: Annotated[str | None, typer.Argument(help="Start from this bundled sweep.")] = None,
    out: Annotated[Path | None, typer.Option(help="The file to write.")] = None,
) -> None:
    """Write a commented sweep file to edit."""
    from orchestrator.sweep.bundled import write_copy

    path = write_copy(bundled, out)
    print(f"Wrote {path}. Edit it, then: ordsweep run {path}")


@app.command("list")
def list_command() -> None:
    """List the methods, architectures, rules, metrics, formats and bundled sweeps."""
    from orchestrator.cli import printing
    from orchestrator.sweep import catalogue

    printing.print_catalogue(catalogue.catalogue())


@app.command("data")
def data_command(
    sweep: SweepArgument,
    labels_only: Annotated[bool, typer.Option("--labels-only", help="Read the labels and open no image.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Read and pack a sweep's datasets, and describe them."""
    from orchestrator.cli import printing
    from orchestrator.commands.data import data

    found = data(sweep, labels_only=labels_only)
    print(json.dumps({name: asdict(each) for name, each in found.items()})) if as_json else printing.print_data(found)


@app.command("plan")
def plan_command(sweep: SweepArgument, as_json: JsonOption = False) -> None:
    """Check a sweep and count its trials, without training."""
    from orchestrator.cli import printing
    from orchestrator.commands.plan import plan

    found = plan(sweep)
    print(json.dumps(asdict(found))) if as_json else printing.print_plan(found)


@app.command("run")
def run_command(
    sweep: SweepArgument,
    address: Annotated[str | None, typer.Option(help="A running Ray cluster: auto, or HOST:PORT.")] = None,
    retrain: RetrainOption = None,
) -> None:
    """Train what is missing, write the report and print the groups."""
    from orchestrator.cli import printing
    from orchestrator.commands.run import run

    summary = run(sweep, address=address, retrain=retrain)
    printing.print_run(summary)
    printing.line("Browse the runs with: ordsweep ui")
    if summary.status.finished < summary.status.planned:
        raise typer.Exit(EXIT_FAILED)


@app.command("submit")
def submit_command(sweep: SweepArgument, cluster: ClusterOption = DEFAULT_FILE, retrain: RetrainOption = None) -> None:
    """Start a sweep on the cluster, and return."""
    from orchestrator.commands.submit import submit

    job = submit(sweep, cluster=cluster, retrain=retrain)
    print(f"Submitted as the Ray job {job}. Follow it with `ordsweep status NAME` or `ordsweep ui`.")


@app.command("stop")
def stop_command(name: NameArgument, cluster: WhereOption = None) -> None:
    """Interrupt a running sweep. Starting it again resumes it."""
    from orchestrator.commands.stop import stop

    print(f"Stopped {name}." if stop(name, cluster=cluster) else f"No sweep named {name} is running.")


@app.command("pull")
def pull_command(
    into: Annotated[Path, typer.Option(metavar="DIR", help="The home to make or bring up to date.")],
    cluster: ClusterOption = DEFAULT_FILE,
) -> None:
    """Copy the cluster's runs and registered models into a home of their own."""
    from orchestrator.commands.pull import pull

    print(f"Pulled. To use it: export ORDSWEEP_HOME={shlex.quote(str(pull(into, cluster=cluster)))}")


@app.command("status")
def status_command(name: NameArgument, cluster: WhereOption = None, as_json: JsonOption = False) -> None:
    """Show how far a sweep has come."""
    from orchestrator.cli import printing
    from orchestrator.commands.status import status

    found = status(name, cluster=cluster)
    print(json.dumps(asdict(found))) if as_json else printing.print_status(found)


@app.command("report")
def report_command(
    name_or_table: Annotated[
        str, typer.Argument(help="A sweep's `name`, or a CSV, TSV, xlsx or Parquet file with a row for each run.")
    ],
    out: Annotated[Path | None, typer.Option(help="The folder to write.")] = None,
    rule: Annotated[str | None, option("NAME", "Score a sweep's saved outputs by this decision rule.")] = None,
    compare: Annotated[str | None, option("COLUMN", "What to compare. Default: method.")] = None,
    factors: Annotated[str | None, option("A,B", "The other factors. Default: dataset,architecture.")] = None,
    dataset: Annotated[str | None, option("COLUMN", "The factor that tells datasets apart.")] = None,
    split: Annotated[str | None, option("COLUMN", "What pairs the runs, or two as A,B. Default: split.")] = None,
    metrics: Annotated[str | None, option("A,B", "The metrics; the first leads the report.")] = None,
    lower_is_better: Annotated[str, option("A,B", "Metrics that are errors or costs.")] = "",
    higher_is_better: Annotated[str, option("A,B", "Metrics that are named like errors but are not.")] = "",
    sheet: Annotated[str | None, option("NAME", "The workbook's sheet.")] = None,
    ss_type: Annotated[int, option("2|3", "The type of the sums of squares.")] = 3,
    test_share: Annotated[float | None, option("X", "The share of images in each test part.")] = None,
    repeats: Annotated[str | None, option("seeds", "The repeats are seeds on one fixed split.")] = None,
    margin: Annotated[list[str] | None, option("METRIC:X", "A difference too small to matter; repeatable.")] = None,
    settle: Annotated[list[str] | None, option("METRIC:X", "Replay stopping early, with this margin.")] = None,
    cluster: WhereOption = None,
) -> None:
    """Write the report of a sweep's finished trials, or of a results file."""
    from orchestrator.cli import printing
    from orchestrator.commands.report import report

    written = report(
        name_or_table,
        out=out,
        cluster=cluster,
        rule=rule,
        compare=compare,
        factors=None if factors is None else _names(factors),
        dataset=dataset,
        split=split,
        metrics=None if metrics is None else _names(metrics),
        lower_is_better=_names(lower_is_better),
        higher_is_better=_names(higher_is_better),
        sheet=sheet,
        ss_type=ss_type,
        test_share=test_share,
        repeats=repeats,
        margin=_margins(margin),
        settle=_margins(settle),
    )
    printing.print_report(written)


@app.command("ui")
def ui_command(
    port: Annotated[int, typer.Option(min=1, max=65535)] = 5000,
    cluster: Annotated[Path | None, typer.Option(metavar="FILE", help="Show this cluster's runs.")] = None,
) -> None:
    """Serve the MLflow UI for this store or a cluster's, on this computer only."""
    from orchestrator.commands.ui import ui

    ui(port, cluster)


def main() -> None:
    # A scheduler's SIGTERM gets the same orderly end as Ctrl-C, for which typer exits with 130.
    for interruption in (signal.SIGINT, signal.SIGTERM):  # a shell starts background jobs with SIGINT ignored
        signal.signal(interruption, signal.default_int_handler)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # for names in an ASCII terminal
    # MLflow's own retries are silent for minutes, and can create a run twice. `outages.retry_store_call` does the waiting.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    logging.getLogger("mlflow.store.db.utils").addFilter(lambda _: False)  # it logs tracebacks of what it raises
    try:
        app()
    except (InputError, RunError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(EXIT_BAD_INPUT if isinstance(error, InputError) else EXIT_FAILED)
    except Exception as error:
        from orchestrator.store.outages import describe_store_error

        if (reason := describe_store_error(error)) is None:
            raise
        print(f"Error: {reason}", file=sys.stderr)
        sys.exit(EXIT_FAILED)
