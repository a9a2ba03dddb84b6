import base64
import io
import json
import shlex
from pathlib import Path

import pandas as pd
import pytest
import yaml
from mlflow.pyfunc import load_model
from mlflow.pyfunc.scoring_server import invocations
from PIL import Image

import ordsweep
from analysis.stored.runs import StoredSweep
from analysis.studies.from_sweep import study_of_sweep
from analysis.studies.model_options import RegisterOptions
from analysis.studies.options import ReportOptions
from orchestrator.models.choosing import candidates_by_dataset, choose_run, default_choices
from orchestrator.models.description import ModelDescription
from orchestrator.models.seen_images import SeenImages
from tests.support import ordsweep_process, record_without_ray, write_image

CHAMPION = "models:/small-eyes@champion"


@pytest.fixture(scope="module")
def served(exported):
    return load_model(str(exported))


def chosen_trial(stored, **keywords):
    options = RegisterOptions(**keywords)
    return choose_run(stored, candidates_by_dataset(stored, options)["eyes"], options).trial


def test_the_best_mean_on_validation_wins_whatever_the_test_results_are(stored, runs):
    method = runs.groupby("method").val_qwk.mean().idxmax()
    best = runs.loc[runs[runs.method == method].val_qwk.idxmax()]
    for run in stored.runs.values():
        run.data.metrics["test_qwk"] = -run.data.metrics["best_epoch_val_qwk"]
    assert (chosen_trial(stored).method, chosen_trial(stored).split) == (method, best.split)

    losses = {trial_id: run.data.metrics["best_epoch_val_log_loss"] for trial_id, run in stored.runs.items()}
    lowest = min(runs[runs.method == "obd"].trial_id, key=losses.get)
    assert chosen_trial(stored, method="obd", metric="log_loss").trial_id == lowest
    with pytest.raises(ordsweep.InputError, match="log_loss is undefined"):
        chosen_trial(stored, method="regression", metric="log_loss")


def test_the_reports_lead_metric_chooses_among_the_runs_that_kept_their_weights(stored, runs):
    stored.plan.settings["report"] = {"metrics": ["MAE", "qwk"]}
    worst = runs[runs.method == "regression"].sort_values("val_qwk").trial_id.tolist()
    for error, trial_id in enumerate(worst):
        stored.runs[trial_id].data.metrics["best_epoch_val_mae"] = error / 100
    assert default_choices(stored)["eyes"].trial.trial_id == worst[0]
    stored.runs[worst[0]].data.tags["weights"] = "not kept"
    assert default_choices(stored)["eyes"].trial.trial_id == worst[1]


def test_the_same_runs_make_a_new_version_if_the_sweep_prepares_images_in_another_way(copied, sweep):
    record_without_ray(sweep | {"datasets": {"eyes": sweep["datasets"]["eyes"] | {"resize": "crop"}}}, copied)
    (model,) = ordsweep.register("small", method="nominal")
    assert model.run_id == copied.client().get_model_version("small-eyes", "1").run_id
    settings = [ModelDescription.read(ordsweep.export(uri)).preprocessing for uri in (CHAMPION, model.uri)]
    assert [each["resize"] for each in settings] == ["pad", "crop"]


def test_a_run_that_collapsed_on_validation_is_never_chosen(stored, runs):
    ranked = runs[runs.method == "obd"].sort_values("val_qwk", ascending=False, kind="stable")
    for _, row in ranked.iterrows():
        stored.runs[row.trial_id].data.tags["collapsed"] = "true"  # This is about test images, which choose nothing.
        assert chosen_trial(stored, method="obd").trial_id == row.trial_id
        stored.runs[row.trial_id].data.tags["collapsed_on_validation"] = "true"
    for filters in ({"method": "obd"}, {"run": row.run_id}):
        with pytest.raises(ordsweep.InputError, match="has collapsed"):
            chosen_trial(stored, **filters)


def test_aliases_and_registering_twice(copied, cli):
    assert "Already registered: models:/small-eyes/1, " + CHAMPION in cli("register", "small", "--method", "nominal")[1]
    (second,) = ordsweep.register("small", method="cuts")
    assert (second.version, second.aliases, second.is_new) == (2, ["challenger"], True)
    (promoted,) = ordsweep.register("small", method="cuts", alias="champion")
    assert (promoted.version, promoted.aliases, promoted.is_new) == (2, ["champion"], False)
    versions = copied.client().search_model_versions()
    assert [version.run_id for version in versions if int(version.version) == 2] == [second.run_id]
    assert len(versions) == 2


def test_the_model_holds_no_pickle_and_nothing_of_this_machine(exported, served):
    folder = exported
    assert [line.partition("==")[0] for line in (folder / "requirements.txt").read_text().split()] == [
        *("mlflow", "numpy", "pandas", "pillow", "torch", "safetensors")
    ]
    assert not list(folder.rglob("*.pkl"))
    assert "orchestrator" not in (folder / "MLmodel").read_text()
    contents = [file.read_bytes() for file in (folder / "artifacts").iterdir() if file.suffix != ".npz"]
    assert not any(
        content.startswith((b"\x80\x02", b"PK\x03\x04")) or b"site-packages" in content for content in contents
    )
    example = json.loads((folder / "input_example.json").read_text())
    assert served.predict(pd.DataFrame(**example)).error.tolist() == [None]
    with pytest.raises(ordsweep.InputError, match="already exists"):
        ordsweep.export(folder, out=folder.parent)


def test_a_bad_image_spoils_its_own_row_only(served):
    good = write_image("good.png").read_bytes()
    Image.new("1", (14_000, 14_000)).save(huge := io.BytesIO(), "PNG")
    bad = [b"", good[:60], huge.getvalue(), str(Path("good.png").absolute()), "http://127.0.0.1:9/a.png", None, 7, "é"]
    text = base64.encodebytes(good).decode()
    images = [good, *bad, text, f"data:image/png;base64,{text}"]
    answers = served.predict(pd.DataFrame({"image": images}, index=range(100, 111)))
    assert answers.error.notna().tolist() == answers.label.isna().tolist() == [False, *[True] * 8, False, False]
    assert "more pixels than the limit" in answers.error[103]
    assert len(answers.dropna(subset="label").drop_duplicates()) == 1
    json.dumps(answers.to_dict("records"), allow_nan=False)


def test_every_form_of_request_gives_a_row_for_each_image(exported, served):
    all_files = [write_image(f"{number}.png") for number in range(3)]
    expected = ordsweep.predict(exported, all_files).expected_rank.tolist()
    for files in (all_files[:1], all_files):
        images = [base64.b64encode(file.read_bytes()).decode() for file in files]
        records = [{"image": image} for image in images]
        forms = [
            {"dataframe_split": {"columns": ["image"], "data": [[image] for image in images]}},
            {"dataframe_records": records},
        ]
        forms += [{key: value} for key in ("inputs", "instances") for value in ({"image": images}, records, images)]
        bodies = [(json.dumps(form), "application/json") for form in forms] + [
            ("\n".join(["image", *images]), "text/csv")
        ]
        for body, content_type in bodies:
            answer = invocations(body, content_type, served, served.metadata.get_input_schema())
            assert [row["expected_rank"] for row in json.loads(answer.response)["predictions"]] == pytest.approx(
                expected[: len(files)], abs=1e-5
            ), body[:40]


def test_predict_takes_files_and_folders_and_keeps_names_as_text(copied, cli):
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


@pytest.mark.slow
def test_predict_answers_as_the_served_model_without_the_slow_libraries(trained, served):
    image = write_image("a.png")
    done = ordsweep_process("predict", CHAMPION, image, ORDSWEEP_HOME=str(trained), PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert imported & {"torch", "mlflow", "sqlalchemy", "scipy", "sympy", "torchvision", "torch._dynamo"} == {"torch"}
    expected = served.predict(pd.DataFrame({"image": [Path(image).read_bytes()]})).to_csv(index=False)
    found = pd.read_csv(io.StringIO(done.stdout)).drop(columns="file")
    pd.testing.assert_frame_equal(found, pd.read_csv(io.StringIO(expected)))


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
def test_what_does_not_exist_is_named_with_what_does(trained, monkeypatch, cli, arguments, message):
    monkeypatch.setenv("ORDSWEEP_HOME", str(trained))
    write_image("a.png")
    status, _, error = cli(*arguments)
    assert (status, message in error) == (2, True), error


def test_a_later_torch_traces_the_plain_weights_again(exported):
    old, image = ordsweep.export(exported, out="old"), write_image("a.png")
    expected = ordsweep.predict(old, image)
    description = old / "artifacts/grader.json"
    description.write_text(json.dumps(json.loads(description.read_text()) | {"torch": "1.0"}))
    (old / "artifacts/program.py").write_bytes(b"a format that is no longer read")
    with pytest.raises(ordsweep.InputError, match="rebuild the model from its weights with `ordsweep export`"):
        ordsweep.predict(old, image)
    pd.testing.assert_frame_equal(ordsweep.predict(new := ordsweep.export(old, out="new"), image), expected)
    assert SeenImages.read(new) == SeenImages.read(old) is not None


@pytest.mark.slow
def test_a_run_without_weights_is_trained_again_by_the_command_that_is_given(copied, sweep, cli, runs):
    Path("my sweep.yaml").write_text(yaml.safe_dump(sweep | {"keep_models": "none", "resources": {"cpus": 1}}))
    assert cli("run", "my sweep.yaml")[0] == 0
    ordsweep.clean()
    status, _, error = cli("register", "small", "--method", "obd")
    assert (status, "its weights were not kept" in error) == (2, True)
    done = ordsweep_process(*shlex.split(error.splitlines()[-1])[1:])
    assert done.returncode == 0, done.stderr

    assert cli("run", "my sweep.yaml")[0] == 0
    (model,) = ordsweep.register("small", method="obd")
    stored = StoredSweep(copied.client(), "small")
    retrained = stored.client.get_run(model.run_id).data.tags["retrained_trial_id"]
    assert retrained == chosen_trial(stored, method="obd").trial_id
    pd.testing.assert_frame_equal(study_of_sweep(stored, ReportOptions()).runs, runs)
