"""The subcommands of `ordsweep cluster`. The hidden ones are run on a cluster's nodes, and not by users."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli.options import ClusterOption, option
from orchestrator.targets.aws import DEFAULT_CLUSTER_FILE

if TYPE_CHECKING:
    from orchestrator.commands.run_summary import RunSummary

app = typer.Typer(
    help="Prepare a cluster on AWS.\n\n"
    "Run `ordsweep cluster init`, then `ordsweep cluster check`. Then start the cluster with `ray up cluster.yaml`.",
    no_args_is_help=True,
    rich_markup_mode=None,
)


@app.command()
def init(
    cluster: ClusterOption = DEFAULT_CLUSTER_FILE,
    ssh_from: Annotated[
        str | None,
        option(
            "RANGE",
            "The IP addresses that may reach the cluster by SSH, such as 203.0.113.0/24. Required unless the "
            "cluster file sets `ssh_from`.",
        ),
    ] = None,
    bucket: Annotated[
        str | None,
        option(
            "NAME",
            "The S3 bucket for datasets and results. It is created if it does not exist. Default: the cluster "
            "file's, or else ordsweep-ACCOUNT-REGION-USER.",
        ),
    ] = None,
    region: Annotated[
        str | None, option("NAME", "The AWS region, such as us-east-1. Default: the cluster file's.")
    ] = None,
) -> None:
    """Create what the cluster needs, and write the cluster file.

    This creates an S3 bucket, IAM roles and a security group in your AWS account, and builds the ordsweep package that
    the cluster's machines install. It starts no machine.
    """
    from orchestrator.targets.aws.provisioning import initialise

    cluster_file = initialise(cluster, ssh_from=ssh_from, bucket=bucket, region=region)
    print(
        f"Filled in {cluster_file.path}. The cluster will save its files in {cluster_file.storage.address}. "
        "Next: ordsweep cluster check"
    )


@app.command()
def check(cluster: ClusterOption = DEFAULT_CLUSTER_FILE) -> None:
    """Check the cluster file and the AWS account for problems.

    Run this before `ray up`, which starts machines that cost money.
    """
    from orchestrator.targets.aws import checks
    from orchestrator.targets.aws.cluster_file import ClusterFile

    checks.check(ClusterFile.read(cluster))
    print(f"No problems found. Next: ray up {cluster}")


@app.command(hidden=True)
def serve(detach: Annotated[bool, typer.Option(help="Run in the background.")] = False) -> None:
    """Run the MLflow server on the head node."""
    from orchestrator.targets.aws import head_node

    (head_node.serve_detached if detach else head_node.serve)(head_node.HeadNode())


@app.command(hidden=True)
def save() -> None:
    """Copy the head node's MLflow database to S3."""
    from orchestrator.targets.aws.head_node import HeadNode

    (node := HeadNode()).forget_deleted_sweeps()
    node.store_copy.save()


@app.command(hidden=True)
def job(key: Annotated[str, typer.Argument(help="The S3 key of the plan that `ordsweep submit` uploaded.")]) -> None:
    """Run a submitted sweep on the head node."""
    from orchestrator.commands.submit import run_on_head

    _print_and_exit(run_on_head(key))


@app.command(hidden=True)
def slurm_job(home: Path, name: str) -> None:
    """Run a submitted sweep inside its Slurm job."""
    from orchestrator.targets.slurm.allocation import interrupt_before_the_time_limit

    interrupt_before_the_time_limit()  # This comes before the slow imports, since the signal would otherwise kill.
    from orchestrator.commands.submit import run_in_slurm

    if summary := run_in_slurm(home, name):
        _print_and_exit(summary)


def _print_and_exit(summary: "RunSummary") -> None:
    from orchestrator.cli import printing
    from orchestrator.commands.run_summary import is_complete

    printing.print_run(summary)
    raise typer.Exit(0 if is_complete(summary) else 1)
