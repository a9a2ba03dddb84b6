"""The commands that make and use models: `register`, `predict`, `explain`, `evaluate` and `export`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from analysis.errors import InputError
from orchestrator.cli.options import (
    CoverageOption,
    MetricOption,
    MetricsOption,
    NameArgument,
    OptionalClusterOption,
    PicturesOption,
    ReferFromOption,
    ReferralRiskOption,
    SensitivityOption,
    SubgroupsOption,
    as_list,
    option,
)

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
SamePatientsOption = Annotated[
    bool | None,
    typer.Option(
        "--same-patients/--no-same-patients",
        help="Whether patients who are named like those of the model's study are the same people, and are left out.",
        show_default=False,
    ),
]
ImagesArgument = Annotated[
    list[Path], typer.Argument(help="Image files, or folders, which are searched with their subfolders.")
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
        str | None,
        option("NAME", "The metric that decides which run is best on the validation images. Default: the report's."),
    ] = None,
    run: Annotated[
        str | None, option("ID", "Register this run, given by its run_id or trial_id in the report's runs.csv.")
    ] = None,
    alias: Annotated[
        str | None,
        option(
            "NAME",
            "Give the model's version this alias, such as champion. Default: champion if the model has none, and the "
            "sweep has finished and beats chance. Otherwise challenger.",
        ),
    ] = None,
    ensemble: Annotated[
        bool,
        typer.Option("--ensemble", help="Average the runs of all the splits of the best architecture and method."),
    ] = False,
    refer_from: Annotated[
        str | None,
        option("GRADE", "Let the model refer images with this grade or a higher one. Give the class's name."),
    ] = None,
    sensitivity: SensitivityOption = None,
    coverage: CoverageOption = None,
    calibrate_on: Annotated[
        str | None,
        option(
            "PATH",
            "Labelled images on which to fit the ranges and the threshold: a sweep file, a table of labels or "
            "a folder of classes. Default: the run's validation images.",
        ),
    ] = None,
    same_patients: SamePatientsOption = None,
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
            ensemble=ensemble,
            refer_from=refer_from,
            sensitivity=sensitivity,
            coverage=coverage,
            calibrate_on=calibrate_on,
            same_patients=same_patients,
            cluster=cluster,
        )
    )


@app.command("predict")
def predict_command(
    uri: UriArgument,
    images: ImagesArgument,
    out: Annotated[Path | None, option("FILE", "The CSV file to write. Default: standard output.")] = None,
    cluster: OptionalClusterOption = None,
) -> None:
    """Grade images with a registered or exported model.

    The result is a CSV table with a row for each image. If an image cannot be graded, the column `error` says why.
    """
    from analysis.tables.csv_files import csv_text
    from orchestrator.commands.predict import predict

    table = predict(uri, images, out=out, cluster=cluster)
    print(csv_text(table) if out is None else f"Wrote {out}\n", end="")
    _fail_if_nothing_was_graded(table)


def _fail_if_nothing_was_graded(table: "pd.DataFrame") -> None:
    if table["error"].notna().all():
        raise InputError("no image could be graded. The column `error` says why.")


@app.command("explain")
def explain_command(
    uri: UriArgument,
    images: ImagesArgument,
    out: Annotated[Path, option("DIR", "The folder for the pictures. Default: explanations.")] = Path("explanations"),
    windows: Annotated[
        int, option("N", "How many windows fit across an image. More give finer and slower maps. Default: 6.")
    ] = 6,
    cluster: OptionalClusterOption = None,
) -> None:
    """Draw the parts of each image on which a model's grade rests.

    Each part is blurred in turn, and the picture shows how that changes the grade. A CSV table lists the pictures.
    """
    from analysis.tables.csv_files import csv_text
    from orchestrator.commands.explain import explain

    print(csv_text(table := explain(uri, images, out=out, windows=windows, cluster=cluster)), end="")
    _fail_if_nothing_was_graded(table)


@app.command("evaluate")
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
    dataset: Annotated[
        str | None,
        option("NAME", "For a sweep file: use only this dataset or external set. Default: all whose classes fit."),
    ] = None,
    images: Annotated[
        str | None, option("DIR", "For a table: the folder or zip archive of images. Default: the table's folder.")
    ] = None,
    sheet: Annotated[str | None, option("NAME", "For an xlsx table: the sheet to read.")] = None,
    image_column: Annotated[
        str | None, option("NAME", "For a table: the column that names the image files. Default: image.")
    ] = None,
    label_column: Annotated[str | None, option("NAME", "For a table: the column of grades. Default: label.")] = None,
    group_column: Annotated[
        str | None, option("NAME", "For a table: the column that names the patient, or none if no column does.")
    ] = None,
    group_pattern: Annotated[
        str | None, option("REGEX", "For a table or folder: a pattern that finds the patient in a file's name.")
    ] = None,
    same_patients: SamePatientsOption = None,
    classes: Annotated[
        str | None,
        option(
            "A,B", "How the labels write each of the model's classes, lowest first. Default: by the classes' names."
        ),
    ] = None,
    drop_labels: Annotated[str | None, option("A,B", "Leave out images with these grades, such as ungradable.")] = None,
    metrics: MetricsOption = None,
    metric: MetricOption = None,
    refer_from: ReferFromOption = None,
    sensitivity: SensitivityOption = None,
    coverage: CoverageOption = None,
    referral_risk: ReferralRiskOption = None,
    subgroups: SubgroupsOption = None,
    pictures: PicturesOption = None,
    out: Annotated[
        Path | None, option("DIR", "The folder for the report. Default: one in the home's reports/evaluations.")
    ] = None,
    cluster: OptionalClusterOption = None,
) -> None:
    """Report how well a model grades labelled images.

    The scores come with intervals that count patients. Images that the model was trained on or chosen on are left out,
    together with the other images of their patients.
    """
    from orchestrator.cli.report_printing import print_report
    from orchestrator.commands.evaluate import evaluate

    print_report(
        evaluate(
            uri,
            labelled,
            dataset=dataset,
            images=images,
            sheet=sheet,
            image_column=image_column,
            label_column=label_column,
            group_column=group_column,
            group_pattern=group_pattern,
            same_patients=same_patients,
            classes=as_list(classes),
            drop_labels=as_list(drop_labels),
            metrics=as_list(metrics),
            metric=metric,
            refer_from=refer_from,
            sensitivity=sensitivity,
            coverage=coverage,
            referral_risk=referral_risk,
            subgroups=as_list(subgroups),
            pictures=pictures,
            out=out,
            cluster=cluster,
        )
    )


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
