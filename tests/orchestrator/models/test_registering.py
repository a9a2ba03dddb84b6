import base64
import io
import json
import shlex
import shutil
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from mlflow.pyfunc import load_model
from mlflow.pyfunc.scoring_server import invocations
from PIL import Image
from scipy import stats
from sklearn.metrics import cohen_kappa_score

import ordsweep
from analysis.stored.runs import StoredSweep
from orchestrator.models.card import card_sections
from orchestrator.models.choosing import RunFilter, candidates_by_dataset, choose_run, default_choices
from orchestrator.models.members import ModelRuns
from orchestrator.models.model_folder import ModelDescription
from orchestrator.models.seen_images import SeenImages
from orchestrator.store.home import Home
from tests.support import ordsweep_process, record_without_ray, runs_of, small_sweep, trial_for, write_image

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


def test_the_reports_lead_metric_chooses_among_the_runs_that_kept_their_weights(home, runs):
    stored = StoredSweep(home.client(), "small")
    stored.plan.settings["report"] = {"metrics": ["MAE", "qwk"]}
    worst = runs[runs.method == "regression"].sort_values("val_qwk").trial_id.tolist()
    for error, trial_id in enumerate(worst):
        stored.runs[trial_id].data.metrics["best_epoch_val_mae"] = error / 100
    assert default_choices(stored)["eyes"].trial.trial_id == worst[0]
    stored.runs[worst[0]].data.tags["weights"] = "not kept"
    assert default_choices(stored)["eyes"].trial.trial_id == worst[1]


def test_the_same_runs_make_a_new_version_if_the_sweep_prepares_images_in_another_way(home):
    record_without_ray(SWEEP | {"datasets": {"eyes": SWEEP["datasets"]["eyes"] | {"resize": "crop"}}}, home)
    (model,) = ordsweep.register("small", method="nominal")
    assert model.run_id == home.client().get_model_version("small-eyes", "1").run_id
    settings = [ModelDescription.read(ordsweep.export(uri)).preprocessing for uri in (CHAMPION, model.uri)]
    assert [each["resize"] for each in settings] == ["pad", "crop"]


def test_a_run_that_collapsed_on_validation_is_never_chosen(home, runs):
    ranked = runs[runs.method == "obd"].sort_values("val_qwk", ascending=False, kind="stable")
    for _, row in ranked.iterrows():
        home.client().set_tag(row.run_id, "collapsed", "true")  # This tag is about test images, which choose nothing.
        assert chosen_trial(home, method="obd").trial_id == row.trial_id
        home.client().set_tag(row.run_id, "collapsed_on_validation", "true")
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


def card_of(stored, **filters):
    run_filter = RunFilter(**filters)
    choice = choose_run(stored, candidates_by_dataset(stored, run_filter)["eyes"], run_filter)
    model = ModelRuns.of(stored, choice)
    vars(model)["trials"] = [trial_for(None)]  # The chosen run may have kept no weights to read this from.
    with tempfile.TemporaryDirectory() as scratch:
        description = ModelDescription.read(ordsweep.export(CHAMPION, out=f"{scratch}/model"))
    sections = card_sections(stored, choice, model, description)
    return "\n".join(sections).replace("&emsp;", "")


def test_the_card_scores_each_splits_own_winner_with_an_interval_over_patients(home, runs):
    stored = StoredSweep(home.client(), "small")
    winners = runs[runs.method == runs.split.map({0: "obd", 1: "regression", 2: "nominal"})]
    for trial_id in winners.trial_id:
        stored.runs[trial_id].data.metrics["best_epoch_val_qwk"] = 1.0
    influences = []
    for winner in winners.itertuples():
        trial = next(t for t in stored.plan.trials if (t.method, t.split) == (winner.method, winner.split))
        graded, patients = stored.decided(trial, stored.scored_file), stored.outputs(trial, "test_outputs.npz").patients
        without = {
            patient: cohen_kappa_score(
                graded.labels[patients != patient],
                graded.predicted[patients != patient],
                labels=range(5),
                weights="quadratic",
            )
            for patient in set(patients)
        }
        influences.append((winner.qwk - pd.Series(without)) / 3)
    influences, mean = pd.concat(influences, axis=1).fillna(0), winners.qwk.mean()
    of_patients = (1.5 + 2 * max(0.55 - mean, 0)) * (influences.sum(axis=1) ** 2).sum()
    of_training = max(winners.qwk.var() / 3 - (influences**2).sum().sum(), 0)
    df_a, df_b = (
        min(len(x) - 1, 2 * len(x) * np.mean(x**2) ** 2 / np.var(x**2))
        for x in (influences.sum(axis=1).to_numpy(), winners.qwk.to_numpy() - mean)
    )
    df = (of_patients + of_training) ** 2 / (of_patients**2 / df_a + of_training**2 / df_b)
    half_width = stats.t.ppf(0.975, df) * np.sqrt(of_patients + of_training)
    low, high = mean - 1.5 * half_width, min(mean + half_width, 1)

    card = card_of(stored)
    assert f"kappa | {mean:.4f} | {low:.4f} to {high:.4f} |" in card.partition("### Expected performance")[2]
    assert f"{2 * len(influences)} different test images of {len(influences)} patients" in card
    assert "needs at least 10 different random splits, and has 3" in card
    assert "A person" not in card and "had not finished" not in card


def test_mlflow_shows_the_card_of_the_runs_that_pass_the_filter(home, runs):
    version = home.client().get_model_version("small-eyes", "1")
    card = version.description.replace("&emsp;", "")
    assert f"kappa | {runs[runs.method == 'nominal'].qwk.mean():.4f} |" in card
    assert "A person limited the candidates to the method nominal" in card
    matrix = pd.read_csv(home.client().download_artifacts(version.run_id, "confusion_matrix.csv", "."))
    whole_card = (ordsweep.export(CHAMPION) / "MODEL_CARD.md").read_text().replace("&emsp;", "")
    assert f"| {' | '.join(map(str, matrix.iloc[-1]))} |" in whole_card
    assert all(text in card for text in ("300 images", "20% for testing", "lr 0.003"))


def test_the_card_says_what_limits_its_figures(home, runs):
    stored = StoredSweep(home.client(), "small")
    picked = card_of(stored, run=runs.run_id[runs.qwk.idxmax()])
    assert "It is not an estimate for this model" in picked and "Expected performance" not in picked

    for run in runs[runs.split == 0].run_id:
        stored.runs[home.client().get_run(run).data.tags["trial_id"]].data.tags["collapsed_on_validation"] = "true"
    del stored.runs[runs.query("method == 'obd' and split == 2").trial_id.item()]
    stored.plan.repeats_are_seeds = True
    card = card_of(stored, metric="rmse")
    assert "the mean over 3 splits" in card, "a split in which every run collapsed must still count"
    assert "In 1 split some candidates had not finished" in card
    assert "holds for that training set only" in card

    stored.plan.scored_on_validation = True
    card = card_of(stored)
    assert "The study had no test images" in card and "Expected performance" not in card


def test_registering_again_brings_the_card_up_to_date_but_keeps_a_persons_edits(home, runs):
    client, nominal = home.client(), runs[runs.method == "nominal"]
    others = nominal[nominal.run_id != client.get_model_version("small-eyes", "1").run_id]
    client.delete_run(others.run_id.iloc[0])
    (model,) = ordsweep.register("small", method="nominal")
    assert (model.version, model.is_new) == (1, False)
    assert "the mean over 2 splits" in client.get_model_version("small-eyes", "1").description

    client.update_model_version("small-eyes", "1", "Approved by the ethics board.")
    client.restore_run(others.run_id.iloc[0])
    ordsweep.register("small", method="nominal")
    assert client.get_model_version("small-eyes", "1").description == "Approved by the ethics board."
    assert "the mean over 3 splits" in (ordsweep.export(CHAMPION) / "MODEL_CARD.md").read_text()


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


def test_every_form_of_request_gives_a_row_for_each_image(home):
    model = load_model(str(ordsweep.export(CHAMPION, out="model")))
    for n_images in (1, 3):
        files = [write_image(f"{number}.png") for number in range(n_images)]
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
        expected = ordsweep.predict("model", files).expected_rank.tolist()
        for body, content_type in bodies:
            answer = invocations(body, content_type, model, model.metadata.get_input_schema())
            assert [row["expected_rank"] for row in json.loads(answer.response)["predictions"]] == pytest.approx(
                expected
            ), body[:40]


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
    pd.testing.assert_frame_equal(ordsweep.predict(new := ordsweep.export(old, out="new"), image), expected)
    assert SeenImages.read(new) == SeenImages.read(old) is not None


@pytest.mark.slow
def test_a_run_without_weights_is_trained_again_by_the_command_that_is_given(home, cli, runs):
    Path("my sweep.yaml").write_text(yaml.safe_dump(SWEEP | {"keep_models": "none", "resources": {"cpus": 1}}))
    assert cli("run", "my sweep.yaml")[0] == 0
    ordsweep.clean()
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
