import base64
import io
import json
import shlex
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from mlflow.pyfunc import load_model
from PIL import Image
from scipy import stats

import ordsweep
from analysis.results.runs import StoredSweep
from orchestrator.registry.choosing import RunFilter, candidates_by_dataset, choose_run
from orchestrator.store.home import Home
from tests.support import ordsweep_process, record_without_ray, runs_of, small_sweep, write_image

METHODS = ["nominal", "obd", "regression", {"name": "cuts", "method": "nominal", "rule": "cut_points"}]
SWEEP = small_sweep(
    datasets={"eyes": {"format": "synthetic", "patients": 150}},
    methods=METHODS,
    training={"max_epochs": 8, "lr": 0.003, "batch_size": 16},
    keep_models="all",
)
CHAMPION = "models:/small-eyes@champion"


@pytest.fixture(scope="module")
def trained(empty_store, tmp_path_factory):
    home = Home(shutil.copytree(empty_store, tmp_path_factory.mktemp("trained") / "home"))
    record_without_ray(SWEEP, home)
    ordsweep.register("small", method="nominal", home=home.folder)
    return home.folder


@pytest.fixture
def home(trained):
    return Home(shutil.copytree(trained, "ordsweep-runs"))


@pytest.fixture(scope="module")
def runs(trained):
    return ordsweep.report("small", home=trained).tables["runs"]


def chosen_trial(home, **filters):
    stored = StoredSweep(home.client(), "small")
    return choose_run(stored, candidates_by_dataset(stored, RunFilter(**filters))["eyes"], RunFilter(**filters)).trial


def test_the_best_mean_on_validation_wins_whatever_the_test_results_are(home, runs):
    method = runs.groupby("method").val_qwk.mean().idxmax()
    best = runs.loc[runs[runs.method == method].val_qwk.idxmax()]
    for run in runs_of(home):
        home.client().log_metric(run.info.run_id, "test_qwk", -run.data.metrics["best_epoch_val_qwk"], step=1)
    assert (chosen_trial(home).method, chosen_trial(home).split) == (method, best.split)

    losses = {run.data.tags["trial_id"]: run.data.metrics["best_epoch_val_log_loss"] for run in runs_of(home)}
    assert chosen_trial(home, method="obd", metric="log_loss").trial_id == min(
        runs[runs.method == "obd"].trial_id, key=losses.get
    )
    with pytest.raises(ordsweep.InputError, match="log_loss is undefined"):
        chosen_trial(home, method="regression", metric="log_loss")


def test_a_collapsed_run_is_never_chosen(home, runs):
    ranked = runs[runs.method == "obd"].sort_values("val_qwk", ascending=False, kind="stable")
    for tag, (_, row) in zip(["collapsed", "collapsed_on_validation", "collapsed"], ranked.iterrows(), strict=True):
        assert chosen_trial(home, method="obd").trial_id == row.trial_id
        home.client().set_tag(row.run_id, tag, "true")
    for filters in ({"method": "obd"}, {"run": row.run_id}):
        with pytest.raises(ordsweep.InputError, match="has collapsed"):
            chosen_trial(home, **filters)


def test_aliases_and_registering_twice(home, cli):
    assert "Already registered: models:/small-eyes/1, " + CHAMPION in cli("register", "small", "--method", "nominal")[1]
    (second,) = ordsweep.register("small", method="cuts")
    assert (second.version, second.aliases, second.is_new) == (2, ["challenger"], True)
    (promoted,) = ordsweep.register("small", method="cuts", alias="champion")
    assert (promoted.version, promoted.aliases, promoted.is_new) == (2, ["champion"], False)
    versions = home.client().search_model_versions()
    assert [version.run_id for version in versions if int(version.version) == 2] == [second.run_id]
    assert len(versions) == 2


def test_the_card_has_the_cells_interval_and_the_runs_own_results(home, runs):
    version = home.client().get_model_version("small-eyes", "1")
    version.description = version.description.replace("&emsp;", "")
    kappas, own = (
        runs[runs.method == "nominal"].qwk,
        runs.query(f"method == 'nominal' and run_id == '{version.run_id}'"),
    )
    low, high = stats.t.interval(0.95, 2, kappas.mean(), kappas.std() * np.sqrt(1 / 3 + 0.2 / 0.8))
    assert (
        f"kappa | {kappas.mean():.4f} | {low:.4f} to {min(high, 1):.4f} | {own.qwk.item():.4f} |" in version.description
    )
    matrix = pd.read_csv(home.client().download_artifacts(version.run_id, "confusion_matrix.csv", "."))
    assert f"| {' | '.join(map(str, matrix.iloc[-1]))} |" in version.description
    assert all(text in version.description for text in ("300 images", "20% for testing", "lr 0.003"))


def test_the_model_holds_no_pickle_and_nothing_of_this_machine(home):
    folder = ordsweep.export(CHAMPION)
    assert [line.partition("==")[0] for line in (folder / "requirements.txt").read_text().split()] == [
        *("mlflow", "numpy", "pandas", "pillow", "torch", "boto3")
    ]
    assert not list(folder.rglob("*.pkl"))
    assert "orchestrator" not in (folder / "MLmodel").read_text()
    with zipfile.ZipFile(folder / "artifacts/program.pt2") as program:
        contents = [program.read(name) for name in program.namelist()]
    assert not any(
        content.startswith((b"\x80\x02", b"PK\x03\x04")) or b"site-packages" in content for content in contents
    )
    example = json.loads((folder / "input_example.json").read_text())
    assert load_model(str(folder)).predict(pd.DataFrame(**example)).error.tolist() == [None]
    with pytest.raises(ordsweep.InputError, match="already exists"):
        ordsweep.export(CHAMPION)


def test_a_bad_image_spoils_its_own_row_only(home):
    good = write_image("good.png").read_bytes()
    Image.new("1", (14_000, 14_000)).save(huge := io.BytesIO(), "PNG")
    bad = [b"", good[:60], huge.getvalue(), str(Path("good.png").absolute()), "http://127.0.0.1:9/a.png", None, 7, "é"]
    text = base64.encodebytes(good).decode()
    images = [good, *bad, text, f"data:image/png;base64,{text}"]
    model = load_model(str(ordsweep.export(CHAMPION)))
    answers = model.predict(pd.DataFrame({"image": images}, index=range(100, 111)))
    assert answers.error.notna().tolist() == answers.label.isna().tolist() == [False, *[True] * 8, False, False]
    assert "more pixels than the limit" in answers.error[103]
    assert len(answers.dropna(subset="label").drop_duplicates()) == 1
    json.dumps(answers.to_dict("records"), allow_nan=False)


def test_predict_takes_files_and_folders_and_keeps_names_as_text(home, cli):
    for number in range(70):
        write_image(f"photos/in side/{number:02}.JPG")
    for name, content in {"photos/._a.jpg": "x", "photos/notes.txt": "x", "=broken.png": "x"}.items():
        Path(name).write_text(content)
    status, output, error = cli("predict", CHAMPION, "photos", "=broken.png")
    table = pd.read_csv(io.StringIO(output))
    assert (status, len(table), table.file.iloc[-1]) == (0, 71, "'=broken.png")
    assert list(table.columns[:4]) == ["file", "label", "rank", "expected_rank"]
    assert table.filter(like="p_")[:70].sum(axis=1).tolist() == pytest.approx([1] * 70)
    assert table.error.notna().sum() == 1
    assert "notes.txt" in error and "1 image could not be graded" in error
    assert cli("predict", "small-eyes/1", "photos", "=broken.png", "--out", "a.csv")[0] == 0
    assert Path("a.csv").read_text() == output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["predict", "models:/small-eye@champion", "a.png"], "Did you mean 'small-eyes'"),
        (["predict", "models:/small-eyes@best", "a.png"], "unknown alias 'best'. Known: champion"),
        (["export", "models:/small-eyes/7"], "no version 7. It has: 1"),
        (["predict", CHAMPION, "b.png"], "no file or folder b.png"),
        (["predict", CHAMPION, "a.png", "--out", "a.png"], "is a folder or an image"),
        (["register", "small", "--method", "odb"], "Did you mean 'obd'"),
        (["register", "small", "--run", "0123"], "no finished run"),
        (["register", "small", "--alias", "v2"], "'v2' cannot be an alias"),
    ],
)
def test_what_does_not_exist_is_named_with_what_does(home, cli, arguments, message):
    write_image("a.png")
    status, _, error = cli(*arguments)
    assert (status, message in error) == (2, True), error


def test_a_later_torch_traces_the_plain_weights_again(home):
    old, image = ordsweep.export(CHAMPION, out="old"), write_image("a.png")
    expected = ordsweep.predict(old, image)
    description = old / "artifacts/grader.json"
    description.write_text(json.dumps(json.loads(description.read_text()) | {"torch": "1.0"}))
    (old / "artifacts/program.pt2").write_bytes(b"a format that is no longer read")
    with pytest.raises(ordsweep.InputError, match="rebuild the model from its weights with `ordsweep export`"):
        ordsweep.predict(old, image)
    pd.testing.assert_frame_equal(ordsweep.predict(ordsweep.export(old, out="new"), image), expected)


@pytest.mark.slow
def test_a_run_without_weights_is_trained_again_by_the_command_that_is_given(home, cli, runs):
    Path("my sweep.yaml").write_text(yaml.safe_dump(SWEEP | {"keep_models": "none", "resources": {"cpus": 1}}))
    assert cli("run", "my sweep.yaml")[0] == 0
    status, _, error = cli("register", "small", "--method", "obd")
    assert (status, "its weights were not kept" in error) == (2, True)
    done = ordsweep_process(*shlex.split(error.splitlines()[-1])[1:])
    assert done.returncode == 0, done.stderr

    assert cli("run", "my sweep.yaml")[0] == 0
    (model,) = ordsweep.register("small", method="obd")
    assert (
        home.client().get_run(model.run_id).data.tags["retrained_trial_id"] == chosen_trial(home, method="obd").trial_id
    )
    pd.testing.assert_frame_equal(ordsweep.report("small").tables["runs"], runs)
