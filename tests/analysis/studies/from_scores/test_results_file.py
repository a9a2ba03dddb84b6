from pathlib import Path

import pandas as pd
import pytest

from analysis.errors import InputError
from analysis.studies.from_scores.reading import study_of_scores
from analysis.studies.options import ReportOptions
from analysis.wording.findings import Finding
from tests.results_tables import made_up_runs


def read(runs, **options):
    Path("runs.csv").write_text(runs if isinstance(runs, str) else runs.to_csv(index=False))
    study = study_of_scores(Path("runs.csv"), ReportOptions.parse(options))
    assert all(map(str, study.notes))  # Each can be put into words.
    return study


def margins(study):
    return {name: metric.margin for name, metric in study.metrics.items() if metric.margin}


@pytest.mark.parametrize(
    "save",
    [
        lambda runs, path: runs.to_csv(path),
        lambda runs, path: runs.to_csv(path, sep=";", decimal=",", encoding="utf-8-sig", index=False),
        lambda runs, path: runs.to_csv(path, sep="\t", encoding="utf-16", index=False),
        lambda runs, path: runs.to_excel(path, startrow=2, startcol=1, index=False),
        lambda runs, path: runs.set_index(["dataset", "architecture", "method", "split"]).to_excel(path),
        lambda runs, path: runs.astype({"split": float}).to_parquet(path),
        lambda runs, path: runs.assign(method=runs.method.where(runs.split < 3, runs.method.str.upper())).to_csv(path),
    ],
)
def test_a_results_file_however_it_was_saved(save):
    save(made_up_runs(), "saved.xlsx")  # The file's content decides its format, not its name.
    results, clean = study_of_scores(Path("saved.xlsx"), ReportOptions()), read(made_up_runs())
    pd.testing.assert_frame_equal(results.runs, clean.runs)
    assert (list(results.metrics), results.lower_is_better, margins(results)) == (
        ["qwk", "rmse"],
        {"rmse"},
        {"qwk": 0.01},
    )
    assert results.runs.qwk.tolist() == made_up_runs().qwk.tolist()


def test_settings_and_bookkeeping_are_not_metrics():
    runs = made_up_runs()
    runs = runs.assign(momentum=0.9, run_id=runs.index, best_val_qwk=runs.qwk, **{"Test MAE": runs.rmse, "ms": 0.0})
    results = read(runs.assign(neg_mean_squared_error=-runs.rmse, **{"Top-1 accuracy (%)": runs.qwk}))
    assert list(results.metrics) == ["qwk", "rmse", "Test MAE", "ms", "neg_mean_squared_error", "Top-1 accuracy (%)"]
    assert results.lower_is_better == {"rmse", "Test MAE"}
    assert results.notes == [Finding("columns_not_metrics", columns=["momentum", "run_id", "best_val_qwk"])]


@pytest.mark.parametrize(
    "name", ["hausdorff", "accuracy_drop", "1-qwk", "-qwk", "neg_qwk", "error_reduction", "auc_gap", "score"]
)
def test_a_direction_is_never_guessed(name):
    runs = made_up_runs().rename(columns={"rmse": name})
    with pytest.raises(InputError, match=f"which way is better for {name}. .*--lower-is-better"):
        read(runs.drop(columns="qwk"))
    for options in ({"metric": name}, {"metrics": ["qwk", name]}):
        with pytest.raises(InputError, match=f"which way is better for {name}"):
            read(runs, **options)
    assert list((left_out := read(runs)).metrics) == ["qwk"]
    assert left_out.notes == [Finding("columns_not_metrics", columns=[name])]
    assert read(runs, lower_is_better=[name]).lower_is_better == {name}
    assert read(runs, higher_is_better=[name]).lower_is_better == set()


def test_auc_codes_is_reported_only_if_named():
    runs = made_up_runs().assign(auc=lambda runs: runs.qwk, auc_codes=lambda runs: runs.qwk)
    assert list(read(runs).metrics) == ["qwk", "rmse", "auc"]
    assert next(iter(read(runs, metric="auc_codes").metrics)) == "auc_codes"


def test_other_names_for_the_columns():
    runs = made_up_runs().set_axis(["Corpus", "net", "loss fn", "rep", "score", "cost"], axis=1)
    options = {"compare": "loss_fn", "factors": ["corpus", "net"], "split": "rep", "lower_is_better": ["cost"]}
    results = read(runs, **options, higher_is_better=["score"], margin={"cost": 0.5})
    assert (results.dataset, results.compare, margins(results)) == ("Corpus", "loss fn", {"score": 0.01, "cost": 0.5})


def test_a_forgotten_factor_is_refused():
    runs = made_up_runs().rename(columns={"architecture": "net"})
    unsplit = runs.drop(columns="split")
    with pytest.raises(InputError, match=r"differ in net.*--factors=dataset,net\..*--factors=dataset\."):
        read(unsplit)
    assert [read(unsplit, factors=names).n_cells for names in (["dataset", "net"], ["dataset"])] == [12, 6]
    with pytest.raises(InputError, match=r"(?s)row 17: it is the same run as row 2 \(d1, a, 0\).*--factors"):
        read(runs)


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ("d1,small,a,9,failed,1", {}, "row 62: 'qwk' is 'failed', not a plain number"),
        ("d1,small,a,9,inf,1", {}, "row 62: 'qwk' is 'inf'"),
        ("d1,small,a,9,0.5 ± 0.1,1", {}, "row 62: 'qwk' is '0.5 ± 0.1'"),
        ("d1,small,a,train,0.9,1", {}, "holds train, which are the parts of a split"),
        ("d1,small,,9,0.5,1", {}, "row 62: 'method' is empty"),
        ("d1,small,a,0.0,0.5,1", {}, "row 62: it is the same run as row 2"),
        ("d1,small,a,9,0.5,-1", {"metric": "rmse"}, "rmse is named like an error but has negative values"),
        ("", {"compare": "methd"}, "unknown column 'methd'. Did you mean 'method'"),
        ("", {"metrics": ["auc"]}, "unknown column 'auc'"),
        ("", {"metrics": ["split"]}, "two roles"),
        ("", {"margin": {"kappa": 0.1}}, "unknown metric 'kappa'"),
        ("", {"test_share": 20}, "between 0 and 1"),
        ("", {"factors": ["dataset", "architecture", "qwk", "rmse"], "metrics": ["x"]}, "unknown column 'x'"),
    ],
)
def test_bad_results_are_named_with_their_row(row, options, message):
    with pytest.raises(InputError, match=message):
        read(made_up_runs().to_csv(index=False) + row, **options)


def test_repeated_cross_validation_is_one_dataset():
    runs = (
        made_up_runs(range(10), ["x"])
        .drop(columns="architecture")
        .rename(columns={"dataset": "repeat", "split": "fold"})
    )
    assert read(runs, split="repeat,fold").runs["repeat,fold"].nunique() == 50
    as_factor = read(runs, factors=["repeat"])
    assert as_factor.dataset is None
    assert as_factor.notes == [Finding("one_dataset_assumed", factors=["repeat"])]
    assert read(runs, dataset="repeat").dataset == "repeat"


def test_flags_as_pandas_writes_them():
    runs = made_up_runs()
    assert read(runs.assign(collapsed=[1.0, None, 0.0] * 20)).runs.collapsed.tolist() == [True, False, False] * 20


def test_a_name_that_was_probably_mistyped_is_pointed_out():
    assert read(made_up_runs().to_csv(index=False) + "d1,small.,A,9,0.3,1").notes == [
        Finding("names_look_alike", column="architecture", names=["'small'", "'small.'"]),
        Finding("names_merged", column="method", names=["'A'"]),
    ]


def test_what_cannot_be_used_is_noted():
    runs = made_up_runs().drop(columns="split").assign(val_loss="[1, x]", f1=["0.5", "low", "high"] * 20)
    assert read(pd.concat([runs, runs[:2]]), factors=["dataset", "architecture"]).notes == [
        Finding("columns_not_numbers", columns=["f1"]),
        Finding("lists_unreadable", column="val_loss"),
        Finding("rows_copied", rows=2),
    ]
