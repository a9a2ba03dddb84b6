"""Convert the tables that certain programs write: scikit-learn, experiment trackers, and one published study."""

import re
from collections import Counter
from itertools import chain

import numpy as np
import pandas as pd

from analysis.errors import InputError
from analysis.studies.from_scores.metric_columns import (
    SETTING_PREFIXES,
    Assumptions,
    is_named_like_score,
    likely_direction,
    without_prefix,
)
from analysis.studies.options import match_names
from analysis.studies.roles import DATASET_COLUMNS, SPLIT_COLUMNS, matching, stated_columns
from analysis.tables.cells import is_blank, normalize_name
from analysis.tables.columns import cells_of, find_column, has_column
from analysis.wording.findings import Finding

CANDIDATE_COLUMN = "params"
SCORE_ON_SPLIT = re.compile(r"split(\d+)_(test_.+)")

FINISHED = {"finished", "completed", "complete", "success", "succeeded", "done"}
UNFINISHED = {"failed", "killed", "crashed", "running", "scheduled", "pending", "preempted"}
PARENT_COLUMN = r"(tags\.)?(mlflow\.)?parent ?run ?id"

# A file that has all of these columns is the one that Barbero-Gómez et al. (2022) published.
ECOC_COLUMNS = ["base_folder", "model", "classifier_type", "partition", "weighted_kappa_quadratic", "rmse"]
ECOC_TEST_SHARE = 0.2
ECOC_HEADINGS = {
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
ECOC_LEVELS = {
    "ordinal_ecoc": "obd",
    "ordinal_clm": "clm",
    "ordinal_qwk": "qwk",
    "shufflenet_x2_0": "shufflenet_v2_x2_0",
}


def from_ecoc_2022(table: pd.DataFrame, assumed: Assumptions) -> pd.DataFrame:
    """Give the published runs ordsweep's names for their columns, architectures and methods, and a positive RMSE."""
    ours = {find_column(table, theirs): name for theirs, name in ECOC_HEADINGS.items() if has_column(table, theirs)}
    runs = table[list(ours)].rename(columns=ours).replace({"architecture": ECOC_LEVELS, "method": ECOC_LEVELS})
    # The file gives a folder's path. The dataset's name is the second to last part of that path.
    runs["dataset"] = [path.rstrip("/").split("/")[-2:][0] for path in runs["dataset"]]
    runs["rmse"] = runs["rmse"].str.removeprefix("-")
    if assumed.options.test_share is None and assumed.options.repeats != "seeds":
        assumed.imply(test_share=ECOC_TEST_SHARE)
    assumed.notes.append(Finding("read_ecoc_2022"))
    return runs


def from_cv_results(table: pd.DataFrame, assumed: Assumptions) -> pd.DataFrame:
    """Convert scikit-learn's `cv_results_`, which has a row for each candidate and a column for each split."""
    options = assumed.options
    assumed.imply(compare=options.compare or ("method" if has_column(table, "method") else CANDIDATE_COLUMN))
    if options.metrics and all(has_column(table, name) for name in options.metrics):  # such as mean_test_score
        return table
    matches = list(filter(None, map(SCORE_ON_SPLIT.fullmatch, table.columns)))
    splits, metrics = (list(dict.fromkeys(match[group] for match in matches)) for group in (1, 2))
    settings = table.loc[:, [not re.match(r"split\d+_", name) for name in table.columns]]
    runs = settings.loc[table.index.repeat(len(splits))]
    runs.insert(0, "split", splits * len(table), allow_duplicates=True)
    for name in metrics:
        scores = table[[find_column(table, f"split{split}_{name}") for split in splits]]
        runs.insert(runs.shape[1], name, scores.to_numpy().ravel(), allow_duplicates=True)

    reported = match_names(options.metrics or metrics, metrics, "metric")
    # scikit-learn negates errors so that higher is better. An error with positive values came from somewhere else.
    lower = [name for name in reported if likely_direction(name) == -1 and not cells_of(runs, name)[0].startswith("-")]
    lower += match_names(options.lower_is_better, reported, "metric")
    higher = [name for name in reported if name not in lower]
    assumed.imply(metrics=reported, higher_is_better=[*options.higher_is_better, *higher])
    assumed.notes.append(Finding("read_cv_results", splits=len(splits)))
    return runs


def from_tracker(table: pd.DataFrame, assumed: Assumptions) -> pd.DataFrame:
    """Tidy an export of a tracker such as MLflow or Weights & Biases. Any other table passes through unchanged."""
    options = assumed.options
    is_setting = np.array([name.lower().startswith(SETTING_PREFIXES) for name in table.columns])
    states = _read_states(table)
    asked = [*chain(*stated_columns(options, table).values()), *assumed.named_metrics]
    # If the user asks for any column as it is written, all columns keep their names.
    keeps_prefixes = any(name != without_prefix(name) and has_column(table, name) for name in asked)
    table = table if keeps_prefixes else _without_prefixes(table)
    assumed.settings = list(table.columns[is_setting])
    if states is not None or is_setting.any():
        reasons = np.where(_is_parent(table, assumed.compare, is_setting), "parent", "")
        reasons = reasons if states is None else np.where(states.isin(UNFINISHED), states, reasons)
        table = _leave_out(table, reasons, assumed.notes)
    if keeps_prefixes:
        _imply_prefixed_design(table, assumed)
    return table


def _without_prefixes(table: pd.DataFrame) -> pd.DataFrame:
    """Turn headings such as params.seed into seed, unless two columns would then have the same name."""
    short = {name: without_prefix(name) for name in table.columns}
    counts = Counter(normalize_name(short[name]) for name in table.columns)
    return table.rename(columns={name: each for name, each in short.items() if counts[normalize_name(each)] == 1})


def _imply_prefixed_design(table: pd.DataFrame, assumed: Assumptions) -> None:
    """Fill in --dataset and --split from columns such as params.seed, which their usual names would not find."""
    options = assumed.options
    taken = [assumed.compare, *(options.factors or []), *filter(None, [options.dataset, options.split])]
    prefixed = [name for name in table.columns if name != without_prefix(name) and name not in taken]

    def find(usual: list[str]) -> str | None:
        named = (name for name in prefixed if normalize_name(without_prefix(name)) in usual)
        return next((name for name in named if len(set(cells_of(table, name))) > 1), None)

    assumed.imply(dataset=options.dataset or (find(DATASET_COLUMNS) if options.factors is None else None))
    if not options.split and (split := find(SPLIT_COLUMNS)):
        design = [find_column(table, name) for name in filter(None, [*taken, assumed.options.dataset, split])]
        assumed.imply(split=None if table.duplicated(design).any() else split)


def _read_states(table: pd.DataFrame) -> pd.Series | None:
    """Return how each run ended, or None if no column holds a tracker's words for that."""
    candidates = (cells.str.lower() for name, cells in table.items() if normalize_name(name) in ("status", "state"))
    return next((each for each in candidates if each.isin(FINISHED).any() or each.isin(UNFINISHED).all()), None)


def _is_parent(table: pd.DataFrame, compare: str, is_setting: np.ndarray) -> np.ndarray:
    """Mark the runs that only hold others: those that are named as parents, and those that are empty."""
    parent_ids = set(table[matching(PARENT_COLUMN, table.columns)].to_numpy().ravel()) - {""}
    is_named = has_column(table, "run id") and table[find_column(table, "run id")].isin(parent_ids).to_numpy()
    is_score = np.array(list(map(is_named_like_score, table.columns)))
    is_empty = [table.loc[:, kind].map(is_blank).all(axis=1) for kind in (is_score, is_setting) if kind.any()]
    return is_named | (np.isin(cells_of(table, compare), ["", "-"]) & np.any(is_empty, axis=0))


def _leave_out(table: pd.DataFrame, reasons: np.ndarray, notes: list[Finding]) -> pd.DataFrame:
    """Remove the rows for which a reason is given, and account for them."""
    rows = {str(reason): table.index[reasons == reason].tolist() for reason in dict.fromkeys(reasons) if reason}
    if not rows:
        return table
    account = Finding("runs_by_state", rows_by_state=rows)
    if not (is_kept := reasons == "").any():
        raise InputError(f"it has no finished run with results of its own ({account})")
    counts = {"left_out": int((~is_kept).sum()), "rows": len(table)}
    notes.append(Finding("runs_left_out", **counts, account=account, some_failed=list(rows) != ["parent"]))
    return table[is_kept]
