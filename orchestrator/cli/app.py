"""The `ordsweep` program. Each command parses its arguments and calls one function in `orchestrator.commands`.

Slow imports stay inside the commands, so that --help is quick. A command's docstring is its --help text.
"""

import atexit
import errno
import gc
import logging
import resource
import shlex
import signal
import sys
import traceback
from bdb import BdbQuit
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from analysis.errors import InputError, RunError
from analysis.studies.options import ReportOptions
from orchestrator.cli import cluster as cluster_cli
from orchestrator.cli import models as models_cli
from orchestrator.cli import tidying as tidying_cli
from orchestrator.cli.options import (
    ClusterOption,
    JsonOption,
    NameArgument,
    OptionalClusterOption,
    RetrainOption,
    SweepArgument,
    option,
    with_flags,
)
from orchestrator.environment import set_environment
from orchestrator.targets.aws import DEFAULT_CLUSTER_FILE

EXIT_FAILED, EXIT_BAD_INPUT, EXIT_INTERRUPTED = 1, 2, 130

app = typer.Typer(
    help="Compare ordinal image classifiers over datasets, architectures and splits.\n\n"
    "A study is called a sweep, and is described by a YAML file. It consists of trials: each trains one architecture "
    "with one method on one split of one dataset.\n\n"
    "Everything is saved in the home folder, which is ./ordsweep-runs unless ORDSWEEP_HOME names another.\n\n"
    "Start with: ordsweep run demo",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(cluster_cli.app, name="cluster")
app.add_typer(models_cli.app)
app.add_typer(tidying_cli.app)


def _print_version(requested: bool) -> None:
    if requested:
        from importlib import metadata

        print(f"ordsweep {metadata.version('ordsweep')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Declare --version. Typer takes the options that precede a command from this function's signature."""


@app.command("init")
def init_command(
    bundled: Annotated[
        str | None,
        typer.Argument(help="A bundled sweep to copy, such as demo. `ordsweep list` names them. Default: a template."),
    ] = None,
    out: Annotated[
        Path | None, option("FILE", "The file to write. Default: sweep.yaml, or the bundled sweep's name with .yaml.")
    ] = None,
) -> None:
    """Write a commented sweep file to edit.

    An existing file is never overwritten.
    """
    from orchestrator.sweep.bundled import write_copy

    path = write_copy(bundled, out)
    print(f"Wrote {path}. Edit it, then start it with: ordsweep run {path}")


@app.command("list")
def list_command() -> None:
    """List everything that a sweep file can name.

    These are the methods, architectures, losses, decision rules, metrics and dataset formats. The sweeps that are
    bundled with ordsweep are listed too.
    """
    from orchestrator.cli import printing
    from orchestrator.sweep import catalogue

    printing.print_catalogue(catalogue.catalogue())


@app.command("data")
def data_command(
    sweep: SweepArgument,
    labels_only: Annotated[
        bool, typer.Option("--labels-only", help="Read only the labels. This is quick, because no image is opened.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Check and describe a sweep's datasets.

    This shows the size of each class, the rows that were dropped, identical images, and any overlap between the
    training and test images. It also packs each dataset: the preprocessed images are saved once, for all trials.
    """
    from orchestrator.cli import printing
    from orchestrator.commands.data import data

    show = printing.print_json if as_json else printing.print_data
    show(data(sweep, labels_only=labels_only))


@app.command("plan")
def plan_command(
    sweep: SweepArgument,
    cluster: Annotated[
        Path | None, option("FILE", "Estimate the GPU-hours and the cost on the AWS cluster that this file describes.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Check a sweep and count its trials, without training.

    This also packs the datasets, and estimates the time and disk space that the remaining trials need.
    """
    from orchestrator.cli import printing
    from orchestrator.commands.plan import plan

    show = printing.print_json if as_json else printing.print_plan
    show(plan(sweep, cluster=cluster))


@app.command("run")
def run_command(
    sweep: SweepArgument,
    address: Annotated[
        str | None,
        option(
            "HOST:PORT",
            "Train on the Ray cluster that is running at this address, or give `auto` to let Ray find it. "
            "Default: start Ray on this machine.",
        ),
    ] = None,
    retrain: RetrainOption = None,
    debug: Annotated[
        str | None,
        option(
            "METHOD",
            "Train only this method's first trial, in this process, so that print and breakpoint() work. "
            "No run is stored.",
        ),
    ] = None,
) -> None:
    """Train a sweep's unfinished trials and write its report.

    Finished trials are not trained again, so the same command resumes a sweep that was interrupted or extended.
    The report's main results are printed at the end.
    """
    from orchestrator.commands.run import run

    if debug is not None:
        with _showing_tracebacks():
            run(sweep, debug=debug, address=address, retrain=retrain)
        return
    summary = run(sweep, address=address, retrain=retrain)
    from orchestrator.cli import printing  # It takes seconds to import, which should not delay Ray's start.
    from orchestrator.commands.run_summary import is_complete

    printing.print_run(summary)
    print("Browse the runs with: ordsweep ui")
    if not is_complete(summary):
        raise typer.Exit(EXIT_FAILED)


@contextmanager
def _showing_tracebacks() -> Iterator[None]:
    """Show where a plugin's error came from, even one that typer, `main` or Python would take for their own."""
    try:
        yield
    except (InputError, RunError):
        raise
    except BdbQuit:  # The user has left the debugger.
        raise typer.Exit(EXIT_INTERRUPTED) from None
    except (Exception, SystemExit):
        traceback.print_exc()
        raise typer.Exit(EXIT_FAILED) from None


@app.command("submit")
def submit_command(
    sweep: SweepArgument,
    cluster: ClusterOption = DEFAULT_CLUSTER_FILE,
    slurm: Annotated[
        str | None,
        option("OPTIONS", 'Submit to Slurm with these options of sbatch, such as "-N 2 --gpus-per-node 4 -t 8:00:00".'),
    ] = None,
    retrain: RetrainOption = None,
) -> None:
    """Start a sweep on the AWS cluster or under Slurm, without waiting for it.

    The AWS cluster must already be up. `ordsweep cluster --help` shows how to start one.
    """
    from orchestrator.commands.submit import submit

    job = submit(sweep, cluster=cluster, slurm=slurm, retrain=retrain)
    scheduler = "Ray" if slurm is None else "Slurm"
    print(f"Submitted as the {scheduler} job {job}. Follow it with `ordsweep status NAME` or `ordsweep ui`.")


@app.command("stop")
def stop_command(name: NameArgument, cluster: OptionalClusterOption = None) -> None:
    """Interrupt a running sweep. Starting it again resumes it."""
    from orchestrator.commands.stop import stop

    print(f"Stopped {name}." if stop(name, cluster=cluster) else f"No sweep named {name} is running.")


@app.command("pull")
def pull_command(
    into: Annotated[Path, typer.Option(metavar="DIR", help="The folder to copy into. It is created if necessary.")],
    cluster: ClusterOption = DEFAULT_CLUSTER_FILE,
) -> None:
    """Copy the cluster's runs and models to a local folder.

    Set ORDSWEEP_HOME to that folder to use them without the cluster. Pulling again fetches only what is new.
    """
    from orchestrator.commands.pull import pull

    print(f"Pulled. To use the copy, run: export ORDSWEEP_HOME={shlex.quote(str(pull(into, cluster=cluster)))}")


@app.command("status")
def status_command(name: NameArgument, cluster: OptionalClusterOption = None, as_json: JsonOption = False) -> None:
    """Count a sweep's finished, failed and running trials.

    This also shows what the sweep is doing now, each running trial's epoch, and each failed trial's error.
    """
    from orchestrator.cli import printing
    from orchestrator.commands.status import status

    show = printing.print_json if as_json else printing.print_status
    show(status(name, cluster=cluster))


@app.command("report")
@with_flags(ReportOptions)
def report_command(
    name_or_table: Annotated[
        str,
        typer.Argument(
            help="A sweep's file or its `name`, or a results file: a CSV, TSV, xlsx or Parquet table with a row for "
            "each run, or a folder with such a table for each method. With --per-image, a table of predictions."
        ),
    ],
    out: Annotated[
        Path | None, option("DIR", "The folder to write the report into. Default: reports/NAME in the home folder.")
    ] = None,
    cluster: OptionalClusterOption = None,
    **options: Any,
) -> None:
    """Write the statistical report of a sweep or a table.

    A sweep's report covers the trials that have finished so far. A table can come from any program.
    """
    from orchestrator.cli import printing
    from orchestrator.commands.report import report

    printing.print_report(report(name_or_table, out=out, cluster=cluster, **options))


@app.command("bundle")
def bundle_command(
    name: NameArgument,
    out: Annotated[Path | None, option("DIR", "The new folder to write. Default: NAME-bundle.")] = None,
    cluster: OptionalClusterOption = None,
) -> None:
    """Write what a reviewer needs to check a finished sweep and run it again.

    That is the sweep file, the plugins, the libraries' versions, the data's fingerprints, the splits and the report.
    It has no images, and no names of patients or their files.
    """
    from orchestrator.commands.bundle import bundle

    print(f"Wrote {bundle(name, out=out, cluster=cluster)}. Read its README.md and sweep.yaml before you share it.")


@app.command("ui")
def ui_command(
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port on 127.0.0.1 to serve the pages on.")] = 5000,
    cluster: Annotated[
        Path | None,
        option(
            "FILE",
            "Show the runs of the cluster that this file describes. Default: the local runs, or if there are none, "
            "those of a cluster to which a sweep was submitted.",
        ),
    ] = None,
) -> None:
    """Browse the runs and models in MLflow's web interface.

    The pages can be reached from this computer only.
    """
    from orchestrator.commands.ui import ui

    ui(port, cluster)


def main() -> None:
    """Run the command line, and turn the errors that users are meant to see into a message and an exit status."""
    set_environment()
    # Most of the start is imports, which make no garbage. Looking for it, then and at the exit, takes seconds.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    # A scheduler's SIGTERM gets the same orderly shutdown as Ctrl-C, for which typer exits with 130.
    # SIGINT is set too, because a shell starts background jobs with that signal ignored.
    for interruption in (signal.SIGINT, signal.SIGTERM):
        signal.signal(interruption, signal.default_int_handler)
    # A name with an accent must not crash the program in a terminal that shows only ASCII.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # This logger prints the traceback of errors that MLflow also raises, and which are reported below.
    logging.getLogger("mlflow.store.db.utils").addFilter(lambda _: False)
    try:
        app()
    except Exception as error:
        if (explained := _explain(error)) is None:
            raise
        print(f"Error: {explained}", file=sys.stderr)
        sys.exit(EXIT_BAD_INPUT if isinstance(explained, InputError) else EXIT_FAILED)


def _explain(error: Exception) -> Exception | None:
    """Return the error as users are meant to see it, or None if it is a fault of ordsweep's that needs a traceback."""
    if isinstance(error, InputError | RunError):
        return error
    advice = "Free some, or raise the limit of `ulimit -v`."
    if isinstance(error, MemoryError):
        return RunError(f"there is not enough memory. {advice}\n{error}".strip())
    # Under a limit on address space, loading torch's libraries fails with an error that has no code.
    cannot_load = type(error) in (ImportError, OSError) and getattr(error, "errno", None) is None
    if cannot_load and resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
        return RunError(f"{type(error).__name__}: {error}\nThere may be too little memory. {advice}")
    if isinstance(error, OSError) and error.errno in (errno.EROFS, errno.EACCES) and error.filename:
        return InputError(f"cannot use {error.filename}: {error.strerror}")
    from analysis.outages import as_store_error

    return as_store_error(error)
