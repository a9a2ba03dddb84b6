"""The commands that make and use models: `register`, `promote`, `predict`, `explain`, `evaluate` and `export`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from analysis.errors import InputError
from analysis.studies.model_options import CaseOptions, EvaluateOptions, PredictOptions, RegisterOptions
from orchestrator.cli.options import NameArgument, OptionalClusterOption, option, with_flags

if TYPE_CHECKING:
    import pandas as pd

app = typer.Typer()

UriArgument = Annotated[
    str,
    typer.Argument(
        metavar="URI",
        help="The model: models:/NAME@ALIAS or models:/NAME/VERSION, as printed by `ordsweep register`, or a folder "
        "written by `ordsweep export`.",
    ),
]
ImagesArgument = Annotated[
    list[Path],
    typer.Argument(
        help="Files, or folders, which are searched with their subfolders. With --case-column or --group-column, or "
        "for a model with variables: a table that lists the files, and then their folder if that is not the table's."
    ),
]


@app.command("register")
@with_flags(RegisterOptions)
def register_command(name: NameArgument, cluster: OptionalClusterOption = None, **options: Any) -> None:
    """Turn each dataset's best run into a registered model.

    The run is chosen by its results on validation images, never on test images. It becomes a version of the model
    NAME-DATASET in MLflow's model registry.
    """
    options = RegisterOptions.parse(options).given()  # A bad value is refused before the slow imports.
    from orchestrator.cli import printing
    from orchestrator.commands.register import register

    printing.print_models(register(name, cluster=cluster, **options), cluster)


@app.command("promote")
def promote_command(
    model: Annotated[str, typer.Argument(help="The registered model's name, which is NAME-DATASET.")],
    version: Annotated[str, typer.Argument(help="The version's number, or an alias such as challenger.")],
    cluster: OptionalClusterOption = None,
) -> None:
    """Make any version of a model its champion.

    The champion is the version in use. The one that it replaces is kept, so promoting that one goes back.
    """
    from orchestrator.cli.printing import print_promotion
    from orchestrator.commands.register import promote

    print_promotion(promote(model, version, cluster=cluster), cluster)


@app.command("predict")
@with_flags(PredictOptions)
def predict_command(
    uri: UriArgument,
    images: ImagesArgument,
    out: Annotated[Path | None, option("FILE", "The CSV file to write. Default: standard output.")] = None,
    cluster: OptionalClusterOption = None,
    **options: Any,
) -> None:
    """Grade images or cases with a registered or exported model.

    The result is a CSV table with a row for each, or for each patient. If one cannot be graded, the column `error`
    says why.
    """
    from analysis.tables.csv_files import csv_text
    from orchestrator.commands.predict import predict

    table = predict(uri, images, out=out, cluster=cluster, **options)
    print(csv_text(table) if out is None else f"Wrote {out}\n", end="")
    _fail_if_nothing_was_graded(table)


def _fail_if_nothing_was_graded(table: "pd.DataFrame") -> None:
    if table["error"].notna().all():
        unit = "patient" if "group" in table else "case" if "case" in table else "image"
        raise InputError(f"no {unit} could be graded. The column `error` says why.")


@app.command("explain")
@with_flags(CaseOptions)
def explain_command(
    uri: UriArgument,
    images: ImagesArgument,
    out: Annotated[Path, option("DIR", "The folder for the pictures. Default: explanations.")] = Path("explanations"),
    windows: Annotated[
        int, option("N", "How many windows fit across an image. More give finer and slower maps. Default: 6.")
    ] = 6,
    cluster: OptionalClusterOption = None,
    **options: Any,
) -> None:
    """Draw the images and their parts on which a model's grade rests.

    Each part is blurred in turn, and the picture shows how that changes the grade. A CSV table lists the pictures, and
    names the image, slice or tile that counts most in each case.
    """
    from analysis.tables.csv_files import csv_text
    from orchestrator.commands.explain import explain

    print(csv_text(table := explain(uri, images, out=out, windows=windows, cluster=cluster, **options)), end="")
    _fail_if_nothing_was_graded(table)


@app.command("evaluate")
@with_flags(EvaluateOptions)
def evaluate_command(
    uri: UriArgument,
    labelled: Annotated[
        str,
        typer.Argument(
            metavar="SWEEP_OR_TABLE_OR_FOLDER",
            help="The labelled images: a sweep file, a table of labels, a folder or zip archive with a folder for each "
            "class, or an .npz file.",
        ),
    ],
    out: Annotated[
        Path | None, option("DIR", "The folder for the report. Default: one in the home's reports/evaluations.")
    ] = None,
    cluster: OptionalClusterOption = None,
    **options: Any,
) -> None:
    """Report how well a model grades labelled images or cases.

    The scores come with intervals that count patients. Images that the model was trained on or chosen on are left out,
    together with the other images of their patients. --against compares it with a second model.
    """
    options = EvaluateOptions.parse(options).given()  # A bad value is refused before the slow imports.
    from orchestrator.cli.printing import print_report
    from orchestrator.commands.evaluate import evaluate

    print_report(evaluate(uri, labelled, out=out, cluster=cluster, **options))


@app.command("export")
def export_command(
    uri: UriArgument,
    out: Annotated[
        Path | None, option("DIR", "The folder to create. Default: a folder named after the model and its version.")
    ] = None,
    onnx: Annotated[
        bool,
        typer.Option("--onnx", help="Convert the network to ONNX, so that the model needs no torch."),
    ] = False,
    with_report: Annotated[
        bool,
        typer.Option("--with-report", help="Add the version's report, which covers all the datasets of its sweep."),
    ] = False,
    cluster: OptionalClusterOption = None,
) -> None:
    """Write a model to a folder that works without ordsweep.

    The folder holds an ordinary MLflow model, with its requirements.
    """
    from orchestrator.commands.export import export

    print(f"Wrote {export(uri, out=out, onnx=onnx, with_report=with_report, cluster=cluster)}")
