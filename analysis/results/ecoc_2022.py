"""Recognise `results.xlsx`, the 960 runs that Barbero-Gómez, Gutiérrez and Hervás-Martínez (2022) published."""

from dataclasses import replace

from analysis.tabular.spreadsheet import Table

COLUMNS = ["base_folder", "model", "classifier_type", "partition", "weighted_kappa_quadratic", "rmse"]
TEST_SHARE = 0.2
NOTE = (
    "Recognised the results file of Barbero-Gómez, Gutiérrez and Hervás-Martínez (2022). It stores RMSE negated; "
    "the negation has been undone. Its names are ordsweep's here (ordinal_ecoc is obd), and its test share is 0.2."
)
OUR_COLUMNS = {
    "base_folder": "dataset",
    "model": "architecture",
    "classifier_type": "method",
    "partition": "split",
    "weighted_kappa_quadratic": "qwk",
    "mean_roc_auc": "auc",
    "rmse": "rmse",
    "spearman_rank_correlation": "spearman",
    "accuracy": "ccr",
    "minimum_sensitivity": "ms",
    "gmean_sensitivity": "gms",
    "training_time": "seconds",
    **{name: name for name in ("confusion_matrix", "train_loss", "val_loss")},
}
OUR_NAMES = {"ordinal_ecoc": "obd", "ordinal_clm": "clm", "ordinal_qwk": "qwk", "shufflenet_x2_0": "shufflenet_v2_x2_0"}


def in_our_terms(table: Table) -> Table:
    columns = {ours: table.column(theirs) for theirs, ours in OUR_COLUMNS.items() if table.has(theirs)}
    columns["dataset"] = [path.rstrip("/").split("/")[-2:][0] for path in columns["dataset"]]
    columns["rmse"] = [cell.removeprefix("-") for cell in columns["rmse"]]
    for factor in ("architecture", "method"):
        columns[factor] = [OUR_NAMES.get(name, name) for name in columns[factor]]
    return replace(table, header=list(columns), rows=[list(row) for row in zip(*columns.values(), strict=True)])
