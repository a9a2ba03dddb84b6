"""`ordsweep cluster ...`. The hidden commands are those that the head runs."""

from typing import Annotated

import typer

from orchestrator.cli.options import ClusterOption
from orchestrator.targets.aws import DEFAULT_FILE

app = typer.Typer(help="Prepare the AWS cluster that `ray up` starts.", no_args_is_help=True, rich_markup_mode=None)


@app.command()
def init(
    cluster: ClusterOption = DEFAULT_FILE,
    ssh_from: Annotated[str | None, typer.Option(metavar="RANGE", help="The addresses that may use SSH.")] = None,
    bucket: Annotated[str | None, typer.Option(metavar="NAME", help="The S3 bucket, made if need be.")] = None,
    region: Annotated[str | None, typer.Option(metavar="NAME", help="The AWS region.")] = None,
) -> None:
    """Create the bucket, roles and security group, build the wheel, and fill in the cluster file."""
    from orchestrator.targets.aws.provisioning import initialise

    filled = initialise(cluster, ssh_from=ssh_from, bucket=bucket, region=region)
    print(f"Filled in {filled.path}. Its files go to {filled.storage.address}. Next: ordsweep cluster check")


@app.command()
def check(cluster: ClusterOption = DEFAULT_FILE) -> None:
    """Find what is wrong with the cluster file or the AWS account, before money is spent."""
    from orchestrator.targets.aws import checks
    from orchestrator.targets.aws.cluster_file import ClusterFile

    checks.check(ClusterFile.read(cluster))
    print(f"No problems found. Next: ray up {cluster}")


@app.command(hidden=True)
def serve(detach: bool = False) -> None:
    from orchestrator.targets.aws import head_node

    (head_node.serve_detached if detach else head_node.serve)(head_node.Head())


@app.command(hidden=True)
def save() -> None:
    from orchestrator.targets.aws.head_node import Head

    Head().store_copy.save()


@app.command(hidden=True)
def job(key: str) -> None:
    from orchestrator.cli import printing
    from orchestrator.commands.run_on_head import run_on_head

    summary = run_on_head(key)
    printing.print_run(summary)
    raise typer.Exit(summary.status.finished < summary.status.planned)
