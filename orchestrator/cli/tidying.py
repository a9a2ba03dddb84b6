"""The commands that list, rename and delete sweeps, and free disk space."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli.options import JsonOption, NameArgument, OptionalClusterOption, option

if TYPE_CHECKING:
    from orchestrator.tidying.items import Deletion

app = typer.Typer(rich_markup_mode=None)

YesOption = Annotated[bool, typer.Option("--yes", "-y", help="Delete without asking.")]
DryRunOption = Annotated[bool, typer.Option("--dry-run", help="Only show what would be deleted.")]
WholeClusterOption = Annotated[
    Path | None, option("FILE", "Use the cluster that this file describes. Default: this home.")
]


@app.command("sweeps")
def sweeps_command(cluster: WholeClusterOption = None, as_json: JsonOption = False) -> None:
    """List the sweeps, with their state and disk space."""
    from orchestrator.cli import printing
    from orchestrator.commands.status import sweeps

    show = printing.print_json if as_json else printing.print_sweeps
    show(sweeps(cluster=cluster))


@app.command("rename")
def rename_command(
    name: NameArgument,
    new_name: Annotated[str, typer.Argument(metavar="NEW_NAME", help="The name that it gets.")],
    cluster: OptionalClusterOption = None,
) -> None:
    """Give a sweep another name.

    Its registered models keep their names, so whatever uses them goes on working.
    """
    from orchestrator.commands.tidying import rename

    rename(name, new_name, cluster=cluster)
    print(f"Renamed {name} to {new_name}. Change `name:` in its sweep file too.")


@app.command("delete")
def delete_command(
    name: NameArgument, yes: YesOption = False, dry_run: DryRunOption = False, cluster: OptionalClusterOption = None
) -> None:
    """Delete a sweep's runs, checkpoints and reports for good.

    This shows what will go, and asks first. The sweep's registered models go on working. Its packed images stay until
    `ordsweep clean`.
    """
    from orchestrator.commands.tidying import delete

    _show_ask_and_delete(partial(delete, name, cluster=cluster), yes, dry_run)


@app.command("clean")
def clean_command(yes: YesOption = False, dry_run: DryRunOption = False, cluster: WholeClusterOption = None) -> None:
    """Free the disk space that no sweep needs.

    That is the runs of earlier settings, whatever was deleted in MLflow, contact sheets, and the packed datasets,
    features and weights that no sweep uses or keeps. It also takes the names of patients and images out of the runs of
    earlier releases. This shows what will go, and asks first. Registered models and running sweeps are left alone.
    """
    from orchestrator.commands.tidying import clean

    _show_ask_and_delete(partial(clean, cluster=cluster), yes, dry_run)


def _show_ask_and_delete(command: Callable[..., list["Deletion"]], yes: bool, dry_run: bool) -> None:
    from orchestrator.cli import printing

    def confirm(deletions: list["Deletion"]) -> bool:
        printing.print_deletions(deletions)
        return typer.confirm("Delete these for good? (--yes skips this question)", abort=True, err=True)

    if not (deletions := command(dry_run=dry_run, confirm=None if yes else confirm)):
        print("There is nothing to delete.")
        return
    if dry_run or yes:
        printing.print_deletions(deletions)
    if not dry_run:
        print(f"Freed {printing.decimal(sum(each.disk_bytes for each in deletions))}.")
