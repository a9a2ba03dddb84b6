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
from analysis.results.options import ReportOptions
from analysis.results.results_table.reading import read_results
from tests.results_tables import made_up_runs
from tests.support import record_without_ray, small_sweep

RUNS = made_up_runs([f"set{n}" for n in range(8)], ["x"], ["a_net", "b", "c"], 4).drop(columns=["architecture", "rmse"])
WIDE = RUNS[RUNS.split == 0].pivot(index="dataset", columns="method", values="qwk")
ONE_DATASET = RUNS[RUNS.dataset == "set0"].drop(columns="dataset")


def read(path="runs.csv", **options):
    return read_results(Path(path), ReportOptions(**options))


def scores(results):
    keys = [*results.factors, results.compare, *filter(None, [results.split])]
    return results.runs.set_index(keys)[results.metrics[0]].to_dict()


@pytest.mark.parametrize(
    "save",
    [
        lambda: WIDE.to_csv("qwk.csv"),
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
    assert (results.metrics, results.dataset) == (["qwk"], "dataset")


def test_wide_rows_may_be_splits_and_the_metric_may_be_named():
    ONE_DATASET.pivot(index="split", columns="method", values="qwk").rename_axis("fold").to_csv("runs.csv")
    results = read(wide=True, metrics=["error"])
    assert (results.split, results.factors, results.lower_is_better, len(results.runs)) == ("fold", [], {"error"}, 12)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (WIDE.to_csv(), {}, "add --wide"),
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
    assert results.metrics == ["qwk"]
    write_method_files("results", wide, ending="_mae")
    with pytest.raises(ordsweep.InputError, match="different metrics"):
        read("results")


def test_a_folder_gets_friedmans_test_unless_a_sweep_has_its_name(home):
    write_method_files("small")
    friedman = ordsweep.report("small").tables["friedman"]
    means = RUNS.pivot_table("qwk", "dataset", "method")
    assert friedman.p.iloc[0] == pytest.approx(stats.friedmanchisquare(*means.T.to_numpy()).pvalue)
    record_without_ray(small_sweep(methods=["nominal"], splits={"count": 1}), home)
    assert ordsweep.report("small", metrics=["qwk"]).tables["runs"].method.tolist() == ["nominal"]


def test_a_real_grid_search_of_scikit_learn():
    scoring = ["neg_mean_absolute_error", "r2"]
    search = GridSearchCV(Ridge(), {"alpha": [1, 30]}, scoring=scoring, refit=False, return_train_score=True)
    published = pd.DataFrame(search.fit(*make_regression(50, 3, noise=9, random_state=0)).cv_results_)
    published.to_csv("runs.csv")
    results = read()
    assert (results.metrics, results.lower_is_better) == ([f"test_{name}" for name in scoring], set())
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
    plain, as_written = read(), read(compare="params.method", split="params.seed")
    assert (plain.metrics, as_written.metrics) == (["test_qwk"], ["metrics.test_qwk"])
    assert scores(plain) == scores(as_written) == expected
    assert "leaves out 2 of the file's 14 rows" in plain.notes[0]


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
    assert ((results := read()).metrics, len(results.runs)) == (["test/acc", "loss"], 12)


def test_durations_are_costs_and_an_unreadable_one_is_reported():
    ONE_DATASET.assign(duration=range(12), seconds=["1,740.2", *range(11)]).to_csv("runs.csv", index=False)
    assert (read().metrics, read(metrics=["duration"]).lower_is_better) == (["qwk"], {"duration"})
    assert "1 cell that could not be read, such as row 2: 'seconds' is '1,740.2'" in " ".join(read().notes)


def test_a_column_named_dataset_name_tells_datasets_apart():
    RUNS[RUNS.split == 0].drop(columns="split").rename(columns={"dataset": "dataset_name"}).to_csv("runs.csv")
    assert read().dataset == "dataset_name"
