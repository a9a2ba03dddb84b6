"""Recognise and convert `results.xlsx`, the 960 runs that Barbero-Gómez et al. (2022) published."""

from dataclasses import replace

from analysis.studies.from_scores.layout import RunsTable
from analysis.studies.options import ReportOptions
from analysis.tables.spreadsheet import Table

# A file that has all of these columns is recognised as the published one.
COLUMNS = ["base_folder", "model", "classifier_type", "partition", "weighted_kappa_quadratic", "rmse"]
TEST_SHARE = 0.2
NOTE = (
    "Recognised the results file of Barbero-Gómez et al. (2022). It stores RMSE as a negative number; the negation "
    "has been undone. This report uses ordsweep's names, so the file's method ordinal_ecoc is called obd. "
    "That study tested on 20% of the images in each split."
)
RENAMED_COLUMNS = {
    "base_folder": "dataset",
    "model": "architecture",
    "classifier_type": "method",
    "partition": "split",
    "weighted_kappa_quadratic": "qwk",
    "mean_roc_auc": "auc_codes",
    "rmse": "rmse",
    "spearman_rank_correlation": "spearman",
    "accuracy": "ccr",
    "minimum_sensitivity": "ms",
    "gmean_sensitivity": "gms",
    "training_time": "seconds",
    **{name: name for name in ("confusion_matrix", "train_loss", "val_loss")},
}
RENAMED_LEVELS = {
    "ordinal_ecoc": "obd",
    "ordinal_clm": "clm",
    "ordinal_qwk": "qwk",
    "shufflenet_x2_0": "shufflenet_v2_x2_0",
}


def from_published_file(table: Table, options: ReportOptions) -> RunsTable:
    """Return the table with ordsweep's names for its columns, architectures and methods, and with RMSE positive."""
    columns = {ours: table.column(theirs) for theirs, ours in RENAMED_COLUMNS.items() if table.has(theirs)}
    # The file gives a folder's path. The dataset's name is the second to last part of that path.
    columns["dataset"] = [path.rstrip("/").split("/")[-2:][0] for path in columns["dataset"]]
    columns["rmse"] = [cell.removeprefix("-") for cell in columns["rmse"]]
    for factor in ("architecture", "method"):
        columns[factor] = [RENAMED_LEVELS.get(name, name) for name in columns[factor]]
    if options.test_share is None and options.repeats != "seeds":
        options = replace(options, test_share=TEST_SHARE)
    rows = [list(row) for row in zip(*columns.values(), strict=True)]
    return RunsTable(replace(table, header=list(columns), rows=rows), options, [NOTE])
