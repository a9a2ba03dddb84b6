"""Results in the forms in which papers, benchmarks and experiment trackers give them."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.datasets import make_regression
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV

import ordsweep
from analysis.studies.from_scores import metric_columns
from analysis.studies.from_scores.reading import study_of_scores
from analysis.studies.options import ReportOptions
from analysis.wording.findings import Finding
from tests.results_tables import made_up_runs
from tests.support import record_without_ray, small_sweep

RUNS = made_up_runs([f"set{n}" for n in range(8)], ["x"], ["a_net", "b", "c"], 4).drop(columns=["architecture", "rmse"])
WIDE = RUNS[RUNS.split == 0].pivot(index="dataset", columns="method", values="qwk")
ONE_DATASET = RUNS[RUNS.dataset == "set0"].drop(columns="dataset")


def read(path="runs.csv", **options):
    study = study_of_scores(Path(path), ReportOptions(**options))
    assert all(map(str, study.notes))  # Each can be put into words.
    return study


def scores(results):
    keys = [*results.factors, results.compare, *filter(None, [results.split])]
    return results.runs.set_index(keys)[next(iter(results.metrics))].to_dict()


@pytest.mark.parametrize(
    "save",
    [
        lambda: WIDE.to_csv("qwk.csv"),
        lambda: WIDE.to_csv("qwk.csv", sep="\t", index_label=False),
        lambda: WIDE.T.rename_axis("Model").to_csv("qwk.csv"),
        lambda: Path("qwk.csv").write_text(
            WIDE.assign(c_std=0.1).to_csv() + "Average (8 sets),1,1,1,1\np-value,0,0,0,0"
        ),
        lambda: WIDE.rename_axis("Data:").to_csv("qwk.csv", sep=";", decimal=","),
        lambda: WIDE.reset_index().to_csv("qwk.csv"),
        lambda: (WIDE.rename_axis(None).to_excel("t.xlsx", startrow=2, startcol=1), Path("t.xlsx").rename("qwk.csv")),
        lambda: Path("qwk.csv").write_text("Table 2, kappa\n" + WIDE.to_csv()),
        lambda: WIDE.map("**{}** ± 0.02".format).assign(Average=0.5).to_csv("qwk.csv"),
        lambda: pd.concat([WIDE.map("{}(0.4)".format), pd.DataFrame(2, ["Mean rank", "Avg."], WIDE.columns)]).to_csv(
            "qwk.csv"
        ),
    ],
)
def test_a_column_for_each_method(save):
    save()
    assert scores(results := read("qwk.csv", wide=True)) == WIDE.stack().to_dict()
    assert (list(results.metrics), results.dataset) == (["qwk"], "dataset")


def test_wide_rows_may_be_splits_and_the_metric_may_be_named():
    ONE_DATASET.pivot(index="split", columns="method", values="qwk").rename_axis("fold").to_csv("runs.csv")
    results = read(wide=True, metrics=["error"])
    assert (results.split, results.factors, results.lower_is_better, len(results.runs)) == ("fold", [], {"error"}, 12)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (WIDE.to_csv(), {}, "add --wide"),
        (WIDE.to_csv(header=False), {"wide": True}, "first row holds scores"),
        ("A,B,C\n81,78,70\n85,80,72", {"wide": True}, "first column holds scores"),
        (WIDE.assign(n=range(150, 158)).to_csv(), {"wide": True}, "n seems to hold counts"),
        ("dataset,A,A\nx,1,2\ny,2,3", {"wide": True}, "two columns of the same name"),
        ("method;mse\na;1.234\na;987,5\nb;2,5", {}, "row 2: 'mse' is '1.234'"),
        ("method;mse;f1\na;1,234;0.5\na;987;0.6", {}, "row 2: 'mse' is '1,234'"),
        (WIDE.to_csv(index=False), {"wide": True}, "first column holds scores"),
        (WIDE.to_csv() + 'set9,0.5,"1,740.2",0.5', {"wide": True}, "row 10: 'b' is '1,740.2'"),
        (WIDE.to_csv() + "set9,0.5,50%,0.5", {"wide": True}, "row 10: 'b' is '50%'"),
        ("method,depth,lr\na,2,0.1\na,4,0.2\nb,2,0.1\nb,4,0.2", {}, "depth, lr look like settings.*--metrics"),
    ],
)
def test_what_would_be_a_guess_is_refused(text, options, message):
    Path("runs.csv").write_text(text)
    with pytest.raises(ordsweep.InputError, match=message):
        read(**options)


def write_method_files(folder, wide=True, ending="_qwk"):
    Path(folder).mkdir(exist_ok=True)
    for method, runs in RUNS.groupby("method"):
        table = runs.pivot(index="dataset", columns="split", values="qwk").rename_axis("resample")
        (table if wide else runs.drop(columns="method")).to_csv(f"{folder}/results_{method}{ending}.csv")


@pytest.mark.parametrize("wide", [True, False])
def test_a_file_for_each_method(wide):
    write_method_files("results", wide)
    results = read("results")
    assert scores(results) == RUNS.astype({"split": str}).set_index(["dataset", "method", "split"]).qwk.to_dict()
    assert list(results.metrics) == ["qwk"]
    write_method_files("results", wide, ending="_mae")
    with pytest.raises(ordsweep.InputError, match="different metrics"):
        read("results")


def test_a_folder_gets_friedmans_test():
    write_method_files("small")
    friedman = ordsweep.report("small").tables["friedman"]
    means = RUNS.pivot_table("qwk", "dataset", "method")
    assert friedman.p.iloc[0] == pytest.approx(stats.friedmanchisquare(*means.T.to_numpy()).pvalue)


@pytest.mark.long
def test_a_sweep_comes_before_a_folder_of_its_name(home):
    write_method_files("small")
    record_without_ray(small_sweep(methods=["nominal"], splits={"count": 1}), home)
    assert ordsweep.report("small", metrics=["qwk"]).tables["runs"].method.tolist() == ["nominal"]


def test_a_real_grid_search_of_scikit_learn():
    scoring = ["neg_mean_absolute_error", "r2"]
    search = GridSearchCV(Ridge(), {"alpha": [1, 30]}, scoring=scoring, refit=False, return_train_score=True)
    published = pd.DataFrame(search.fit(*make_regression(50, 3, noise=9, random_state=0)).cv_results_)
    published.to_csv("runs.csv")
    results = read()
    assert (list(results.metrics), results.lower_is_better) == ([f"test_{name}" for name in scoring], set())
    means = results.runs.groupby("params").test_r2.mean()
    assert (means.tolist(), results.runs.split.nunique()) == (pytest.approx(published.mean_test_r2.tolist()), 5)
    assert read(compare="param_alpha").levels == ["1", "30"]
    assert len(read(compare="params", metrics=["mean_test_r2"]).runs) == 2


def test_a_real_export_of_mlflow_with_a_parent_and_a_retry(home):
    client = home.client()
    experiment = client.create_experiment("study")
    parent = client.create_run(experiment).info.run_id
    client.log_param(parent, "method", "b"), client.log_metric(parent, "test_qwk", 0.9), client.set_terminated(parent)
    for state, method, seed, qwk in [("FAILED", "b", 0, 0.01), *(("FINISHED", *row) for row in ONE_DATASET.to_numpy())]:
        run = client.create_run(experiment, tags={"mlflow.parentRunId": parent}).info.run_id
        for name, value in {"method": method, "seed": seed, "gamma": qwk / 7}.items():
            client.log_param(run, name, value)
        (
            client.log_metric(run, "val_loss", qwk),
            client.log_metric(run, "test_qwk", qwk),
            client.set_terminated(run, state),
        )

    import mlflow

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", home.tracking_uri)
        mlflow.search_runs([experiment]).to_csv("runs.csv")
    expected = ONE_DATASET.astype({"split": str}).set_index(["method", "split"]).qwk.to_dict()
    plain, as_written = read(), read(compare="params.method")
    assert (list(plain.metrics), list(as_written.metrics)) == (["test_qwk"], ["metrics.test_qwk"])
    assert scores(plain) == scores(as_written) == expected
    account = Finding("runs_by_state", rows_by_state={"failed": [14], "parent": [15]})
    assert plain.notes[0] == Finding("runs_left_out", left_out=2, rows=14, account=account, some_failed=True)


def test_an_export_of_weights_and_biases_is_led_by_its_test_score():
    random = np.random.default_rng(0)
    runs = ONE_DATASET.rename(columns={"qwk": "test/acc", "split": "seed"})
    for position, (name, values) in enumerate(
        {
            "State": "finished",
            "Runtime": random.integers(9, 99, 12),
            "depth": random.integers(1, 9, 12),
            "C": [0.1, 10] * 6,
            "val/acc": random.random(12),
            "loss": random.random(12),
            "_step": random.integers(9, 99, 12),
        }.items()
    ):
        runs.insert(position, name, values)
    pd.concat([runs, runs[:1].assign(State="crashed")]).to_csv("runs.csv", index=False)
    assert (list((results := read()).metrics), len(results.runs)) == (["test/acc", "loss"], 12)


def test_durations_are_costs_and_an_unreadable_one_is_reported():
    ONE_DATASET.assign(duration=range(12), seconds=["1,740.2", *range(11)]).to_csv("runs.csv", index=False)
    assert (list(read().metrics), read(metrics=["duration"]).lower_is_better) == (["qwk"], {"duration"})
    note = read().notes[-1]
    assert (note.code, note.values["cells"]) == ("costs_unreadable", 1) and "row 2: 'seconds' is '1,740.2'" in str(note)


def test_a_column_named_dataset_name_tells_datasets_apart():
    RUNS[RUNS.split == 0].drop(columns="split").rename(columns={"dataset": "dataset_name"}).to_csv("runs.csv")
    assert read().dataset == "dataset_name"


@pytest.mark.parametrize(
    ("columns", "lead"),
    [
        ("grad_accum_steps loss_weight accuracy", "accuracy"),
        ("dice iou loss", "dice"),
        ("novelty loss", "novelty"),
        ("r2 mse", "r2"),
        ("alpha test_overlap", "test_overlap"),
        ("trainAcc valAcc testAcc", "testAcc"),
        ("mae_hours duration", "mae_hours"),
    ],
)
def test_which_column_leads(columns, lead):
    values = dict.fromkeys(columns.split(), ONE_DATASET.qwk)
    ONE_DATASET.drop(columns="qwk").assign(**values).to_csv("runs.csv", index=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(metric_columns, "known_direction", lambda name: 1)
        assert next(iter(read().metrics)) == lead


@pytest.mark.parametrize(
    ("files", "methods", "metric", "lower"),
    [
        (["ce_loss", "focal_loss"], ["ce", "focal"], "score", False),
        (["a_neg_mae", "b_neg_mae"], ["a", "b"], "neg_mae", False),
        (["a_fittime", "b_fittime"], ["a", "b"], "fittime", True),
        (["lr_0.01", "lr_0.1"], ["0.01", "0.1"], "score", False),
    ],
)
def test_what_the_names_of_files_say(files, methods, metric, lower):
    for name in files:
        Path(f"{name}.csv").write_text("dataset,0,1\nx,0.5,0.6\ny,0.7,0.8")
    results = read(".", higher_is_better=["score"] if metric == "score" else [])
    assert (results.levels, list(results.metrics), bool(results.lower_is_better)) == (methods, [metric], lower)


def test_a_positive_error_on_each_split_is_better_when_lower():
    Path("runs.csv").write_text("method,split0_test_mae,split1_test_mae\na,0.5,0.6\nb,0.7,0.8")
    assert read().lower_is_better == {"test_mae"}
