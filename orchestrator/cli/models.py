"""The commands that make and use models: `register`, `predict` and `export`."""

from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli.options import NameArgument, OptionalClusterOption, option

app = typer.Typer()

UriArgument = Annotated[
    str,
    typer.Argument(
        metavar="URI",
        help="The model: models:/NAME@ALIAS or models:/NAME/VERSION, as printed by `ordsweep register`, or a folder "
        "written by `ordsweep export`.",
    ),
]


@app.command("register")
def register_command(
    name: NameArgument,
    dataset: Annotated[
        str | None, option("NAME", "Register a model for this dataset only. Default: one for each dataset.")
    ] = None,
    architecture: Annotated[str | None, option("NAME", "Choose only among the runs of this architecture.")] = None,
    method: Annotated[str | None, option("NAME", "Choose only among the runs of this method.")] = None,
    metric: Annotated[
        str, option("NAME", "The metric that decides which run is best on the validation images. Default: qwk.")
    ] = "qwk",
    run: Annotated[
        str | None, option("ID", "Register this run, given by its run_id or trial_id in the report's runs.csv.")
    ] = None,
    alias: Annotated[
        str | None,
        option(
            "NAME",
            "Give the model's version this alias, such as champion. Default: champion for a model's first version, and "
            "challenger for later ones.",
        ),
    ] = None,
    cluster: OptionalClusterOption = None,
) -> None:
    """Turn each dataset's best run into a registered model.

    The run is chosen by its results on validation images, never on test images. It becomes a version of the model
    NAME-DATASET in MLflow's model registry.
    """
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
    images: Annotated[
        list[Path], typer.Argument(help="Image files, or folders, which are searched with their subfolders.")
    ],
    out: Annotated[Path | None, option("FILE", "The CSV file to write. Default: standard output.")] = None,
    cluster: OptionalClusterOption = None,
) -> None:
    """Grade images with a registered or exported model.

    The result is a CSV table with a row for each image. If an image cannot be graded, the column `error` says why.
    """
    from analysis.tabular.csv_files import csv_text
    from orchestrator.commands.predict import predict

    table = predict(uri, images, out=out, cluster=cluster)
    print(csv_text(table) if out is None else f"Wrote {out}\n", end="")


@app.command("export")
def export_command(
    uri: UriArgument,
    out: Annotated[
        Path | None, option("DIR", "The folder to create. Default: a folder named after the model and its version.")
    ] = None,
    onnx: Annotated[
        bool,
        typer.Option(
            "--onnx", help="Write the model in ONNX format. It includes the decision rule, so it outputs classes."
        ),
    ] = False,
    cluster: OptionalClusterOption = None,
) -> None:
    """Write a model to a folder that works without ordsweep.

    The folder holds an ordinary MLflow model, or an ONNX model if --onnx is given.
    """
    from orchestrator.commands.export import export

    print(f"Wrote {export(uri, out=out, onnx=onnx, cluster=cluster)}")
