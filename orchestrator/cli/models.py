"""The commands for models."""

from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli.options import NameArgument, WhereOption, option

app = typer.Typer()

UriArgument = Annotated[
    str, typer.Argument(metavar="URI", help="models:/NAME@ALIAS, models:/NAME/VERSION, or an exported folder.")
]


@app.command("register")
def register_command(
    name: NameArgument,
    dataset: Annotated[str | None, option("NAME", "Only this dataset's model.")] = None,
    architecture: Annotated[str | None, option("NAME", "Choose among this architecture's runs.")] = None,
    method: Annotated[str | None, option("NAME", "Choose among this method's runs.")] = None,
    metric: Annotated[str, option("NAME", "The validation metric that chooses. Default: qwk.")] = "qwk",
    run: Annotated[str | None, option("ID", "This run or trial.")] = None,
    alias: Annotated[str | None, option("NAME", "Give the version this alias, such as champion.")] = None,
    cluster: WhereOption = None,
) -> None:
    """Register each dataset's best run on validation as a model."""
    from orchestrator.cli import printing
    from orchestrator.commands.register import register

    printing.print_models(
        register(
            name,
            dataset=dataset,
            architecture=architecture,
            method=method,
            metric=metric,
            run=run,
            alias=alias,
            cluster=cluster,
        )
    )


@app.command("predict")
def predict_command(
    uri: UriArgument,
    images: Annotated[list[Path], typer.Argument(help="Image files, and folders of them.")],
    out: Annotated[Path | None, option("FILE", "The CSV file to write. Default: standard output.")] = None,
    cluster: WhereOption = None,
) -> None:
    """Grade images with a model."""
    from analysis.tabular.csv_files import csv_text
    from orchestrator.commands.predict import predict

    table = predict(uri, images, out=out, cluster=cluster)
    print(csv_text(table) if out is None else f"Wrote {out}\n", end="")


@app.command("export")
def export_command(
    uri: UriArgument,
    out: Annotated[Path | None, option("DIR", "The folder to make. Default: the model's name and version.")] = None,
    onnx: Annotated[bool, typer.Option("--onnx", help="Write ONNX, with the decision rule inside.")] = False,
    cluster: WhereOption = None,
) -> None:
    """Write a model to a plain MLflow model folder, or to ONNX."""
    from orchestrator.commands.export import export

    print(f"Wrote {export(uri, out=out, onnx=onnx, cluster=cluster)}")
