"""A model says when it is unsure, as its sweep's report does, and shows where it looked."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from mlflow.pyfunc import load_model
from PIL import Image

import ordsweep
from analysis.report.card import shorten
from analysis.scoring.appearance import BLANK, UNFAMILIAR
from analysis.stored.runs import StoredSweep
from analysis.wording.findings import Finding
from orchestrator.models.choosing import default_choices
from orchestrator.models.description import ModelDescription
from orchestrator.models.earlier_formats import load_grader
from orchestrator.models.explanation import explain_case, peak_of
from orchestrator.models.grader import taking_arrays
from orchestrator.store.home import Home
from orchestrator.store.packed_datasets import PULLED_FOLDER, keep_appearances
from orchestrator.store.storage import LocalStorage
from tests.orchestrator.models.onnx_folders import assert_same_answers, call_the_graph
from tests.support import record_without_ray, runs_of, small_sweep
from trainables.data.dataset import IMAGES_FILE
from trainables.training.network import Network, read_trial

CLASSES = ["none", "mild", "severe"]
SIDE = 24
PLUGIN = """
import ordsweep
from torch import nn

def trunk():
    return nn.Sequential(nn.Conv2d(3, 12, 3), nn.ReLU(), nn.AdaptiveMaxPool2d(1), nn.Flatten())

BACKBONES = {"spotter": ordsweep.Backbone(trunk=trunk, features=12)}
"""


def write_images(folder, count, seed):
    """Rough images with three harmless spots, and one red lesion whose strength is roughly the grade.

    Each spot has a colour of its own. Any network that pools by the maximum would overlook the loss of one of three
    equal spots, and so single out the lesion without having learnt anything.
    """
    random, rows = np.random.default_rng(seed), []
    folder.mkdir()
    for number in range(count):
        pixels, grade = random.integers(40, 110, (SIDE, SIDE, 3)), number % 3
        *spots, (y, x) = random.integers(2, SIDE - 5, (4, 2))
        for (top, left), channels in zip(spots, ([1], [2], [1, 2]), strict=True):
            pixels[top : top + 3, left : left + 3, channels] += 130
        pixels[y : y + 3, x : x + 3, 0] += int(np.clip(60 * grade + random.normal(0, 18), 0, 145))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{folder.name}{number}.png")
        rows.append((f"{folder.name}{number}", CLASSES[grade], "FM"[number % 2], x + 1, y + 1))
    pd.DataFrame(rows, columns=["image", "label", "sex", "x", "y"]).to_csv(folder / "labels.csv", index=False)
    return {"format": "table", "path": str(folder / "labels.csv"), "classes": CLASSES, "attributes": ["sex"]}


@pytest.fixture(scope="module")
def study(empty_store, tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    (folder / "spotter.py").write_text(PLUGIN)
    write_images(folder / "clinic", 90, 1)
    sweep = small_sweep(
        plugins=[str(folder / "spotter.py")],
        datasets={"eyes": write_images(folder / "eyes", 450, 0) | {"size": SIDE, "exclude": ["eyes0"]}},
        architectures=["spotter"],
        methods=[{"name": "nominal", "rule": "rounded_mean"}, "regression"],
        splits={"count": 1, "test": 0.25, "validation": 0.25},
        training={"max_epochs": 25, "lr": 0.01, "batch_size": 16, "patience": None},
        report={"metric": "mae", "refer_from": "severe", "subgroups": ["sex"]},
    )
    (folder / "sweep.yaml").write_text(yaml.safe_dump(sweep))
    record_without_ray(sweep, home := Home(shutil.copytree(empty_store, folder / "home")))
    (model,) = ordsweep.register("small", method="nominal", home=home.folder)
    ordsweep.export(model.uri, out=folder / "model", home=home.folder)
    return folder


@pytest.fixture(scope="module")
def report(study):
    return ordsweep.report(study / "sweep.yaml", home=study / "home")


def test_the_sweep_files_section_shapes_the_report_and_pictures_come_only_on_request(study, report):
    assert report.tables["estimates"].metric[0] == "mae" and set(report.tables["subgroups"].subgroup) == {"F", "M"}
    totals = report.tables["data"].query("grade == '' and split == 0").set_index("part").images
    assert list(totals.index) == ["train", "validation", "test"] and totals.sum() == 449
    assert report.tables["exclusions"][["reason", "rows"]].values.tolist() == [["it is in `exclude`", 1]]
    assert "holds pictures" not in report.page.read_text()
    with_pictures = ordsweep.report("small", pictures=True, metrics=["mae"], out="pictures", home=study / "home")
    assert "holds pictures" in with_pictures.page.read_text() and len(with_pictures.tables["referral"])
    assert "figures/worst-errors-eyes.png" in set(with_pictures.files) - set(report.files)
    assert not list((study / "home/artifacts").rglob("worst-errors*"))


@pytest.mark.parametrize("section", [{"refer_from": "grave"}, {"subgroups": "site"}, {"metric": "kapa"}, {"colour": 1}])
def test_a_mistake_in_the_section_is_found_before_any_training(study, section):
    with pytest.raises(ordsweep.InputError, match=r"grave|site|kapa|colour"):
        ordsweep.plan(yaml.safe_load((study / "sweep.yaml").read_text()) | {"report": section})


def test_the_served_columns_and_the_card_match_the_report(study, report):
    logged = pd.read_csv(report.folder / "predictions.csv").query("method == 'nominal'")
    served = ordsweep.predict(study / "model", [study / f"eyes/{image}.png" for image in logged.image])
    assert served.warning.notna().mean() < 0.03
    logged, served = logged[served.warning.isna().to_numpy()], served[served.warning.isna()]
    for end in ("grade_low", "grade_high"):
        assert list(map(CLASSES.index, served[end])) == logged[end].tolist()
    assert served.referral_probability.to_numpy() == pytest.approx(logged.referral_probability, abs=1e-4)
    assert served.refer.tolist() == logged.refer.tolist()
    assert served.refer.nunique() == 2 and (served.grade_low != served.grade_high).any()
    assert served.refer[served.label == "severe"].all()

    found = report.tables["referral"].query("threshold == '0.9' and measure == 'sensitivity'").iloc[0]
    card = (study / "model/MODEL_CARD.md").read_text()
    assert f"{found.hits} of {found.out_of}" in card and "no guarantee" in card and "| coverage |" in card
    assert f"referred {found.hits} of the {found.out_of} that needed it" in shorten(card)
    assert f"Its test part has {report.tables['ranges'].images.sum()} images" in card


def write_strange_images():
    Image.new("RGB", (SIDE, SIDE)).save("black.png")
    Image.linear_gradient("L").resize((SIDE, SIDE)).point(lambda level: level // 8).save("gradient.png")
    Image.new("RGB", (2 * SIDE, SIDE), "white").save("white.png")  # It is padded with black.
    return ["black.png", "white.png", "gradient.png"]


def test_a_blank_image_gets_no_grade_and_an_unfamiliar_one_is_referred(study, cli):
    Path("broken.png").write_text("no image")
    table = ordsweep.predict(study / "model", [*write_strange_images(), "broken.png"]).set_index("file")
    assert table.error["black.png"] == table.error["white.png"] == BLANK
    assert (
        table.loc[["black.png", "broken.png"]]
        .drop(columns=["error", "model_version", "model_hash"])
        .isna()
        .all(axis=None)
    )
    assert set(table.model_version) == {"models:/small-eyes/1"}
    strange = table.loc["gradient.png"]
    assert strange.label != "severe" and strange.referral_probability < 0.01
    assert (strange.warning, strange.refer, strange.grade_low, strange.grade_high) == (
        UNFAMILIAR,
        True,
        "none",
        "severe",
    )

    old = Path(shutil.copytree(study / "model", "old"))
    description = ModelDescription.read(old).model_copy(update={"format_version": 2})
    (old / "artifacts/grader.json").write_text(description.model_dump_json())
    assert ordsweep.predict(old, ["white.png", "broken.png"]).set_index("file").error["white.png"] == BLANK

    status, output, error = cli("predict", study / "model", "black.png", "broken.png")
    assert (status, BLANK in output, "no image could be graded" in error) == (2, True, True)


def test_the_onnx_folder_gives_the_answers_of_the_torch_model(study):
    files = [*write_strange_images(), *(study / f"clinic/clinic{number}.png" for number in range(30))]
    model = Path(shutil.copytree(study / "model", "own"))
    with (model / "artifacts/appearance.py").open("a") as code:  # A model's code may differ from the installed one.
        code.write("BLANK_WITHIN = 3\n")
    Image.fromarray(np.eye(SIDE, dtype=np.uint8) * 3).save("faint.png")
    served, images = ordsweep.predict(model, files), [Path(file).read_bytes() for file in files]
    folder = ordsweep.export(model, onnx=True)
    assert ordsweep.predict(folder, [files[-1], "faint.png"]).error.tolist() == [None, BLANK]
    assert_same_answers(ordsweep.predict(folder, files), served)
    request = pd.DataFrame({"image": [*images, b"no image"]})
    assert_same_answers(*(load_model(str(each)).predict(request) for each in (folder, model)))
    requirements = [line.partition("==")[0] for line in (folder / "requirements.txt").read_text().split()]
    assert requirements == ["mlflow-skinny", "numpy", "pandas", "pillow", "onnxruntime"]
    with pytest.raises(ordsweep.InputError, match="is an ONNX export"):
        ordsweep.export(folder, out="again")

    direct = call_the_graph(folder, images=images)
    assert [each.name for each in direct.graph.get_outputs()] == ["label", "rank", "expected_rank", "probabilities"]
    (labels,), answers = direct.graph.run(["label"], {"pixels": direct.pixels}), direct.answers
    assert len((folder / "preprocessing.json").read_text().splitlines()) < 20
    assert list(labels) == served.label.fillna("").tolist() and labels[0] == labels[1] == ""
    assert answers.refer[2:].tolist() == served.refer[2:].tolist()
    assert [CLASSES[rank] for rank in answers.high[2:]] == served.grade_high[2:].tolist()

    # The served parts find their weights by their place in this file.
    (folder / "model.onnx").write_bytes(b"\x08\x0a" + (folder / "model.onnx").read_bytes())
    with pytest.raises(ordsweep.InputError, match="has been changed"):
        ordsweep.predict(folder, files)


def test_a_pulled_home_makes_the_same_model_and_one_without_the_dataset_makes_none(study):
    home = Home(shutil.copytree(study / "home", "ordsweep-runs"))
    bucket = LocalStorage(Path("bucket").absolute())
    shutil.move(home.datasets, bucket.folder / "datasets")
    shutil.copytree(bucket.folder, home.folder / PULLED_FOLDER, ignore=lambda _, names: {IMAGES_FILE} & set(names))
    with pytest.raises(ordsweep.InputError, match="lacks the packed dataset"):
        ordsweep.register("small", coverage=0.8)
    keep_appearances(home, bucket)
    pulled = ModelDescription.read(ordsweep.export(ordsweep.register("small", coverage=0.8)[0].uri)).appearance
    assert pulled.mean and pulled == ModelDescription.read(study / "model").appearance


def test_a_method_that_cannot_refer_is_passed_over_and_registered_only_with_an_alias(study):
    home = Home(shutil.copytree(study / "home", "ordsweep-runs"))
    (run,) = (run for run in runs_of(home) if run.data.tags["output_kind"] == "score")
    home.client().log_metric(run.info.run_id, "best_epoch_val_mae", 0, step=1)
    choice = default_choices(StoredSweep(home.client(), "small"))["eyes"]
    assert (choice.trial.method, choice.metric) == ("nominal", "mae")
    with pytest.raises(ordsweep.InputError, match=r"regression gives no probabilities.*--alias"):
        ordsweep.register("small", method="regression")
    home.client().delete_registered_model_alias("small-eyes", "champion")
    (model,) = ordsweep.register("small", method="regression", alias="grades_only")
    columns = ordsweep.predict(model.uri, study / "eyes/eyes3.png").columns
    assert model.aliases == ["grades_only"]
    assert list(columns) == [
        "file",
        "label",
        "rank",
        "expected_rank",
        "error",
        "warning",
        "model_version",
        "model_hash",
    ]


def test_a_threshold_with_too_few_cases_is_refused_and_the_advice_works(study):
    shutil.copytree(study / "home", "ordsweep-runs")
    with pytest.raises(ordsweep.InputError, match="needs 99 patients of grade severe") as refusal:
        ordsweep.register("small", sensitivity=0.99)
    assert ordsweep.register("small", sensitivity=float(str(refusal.value).split()[-1].rstrip(".")))[0].is_new


def test_predict_says_when_the_label_is_not_the_most_probable_class(study, cli):
    shutil.copytree(study / "model", "model")
    description = ModelDescription.read(Path("model")).model_copy(update={"rule": "cut_points", "cuts": [-2, -1]})
    Path("model/artifacts/grader.json").write_text(description.model_dump_json())
    assert "not the most probable class" in cli("predict", "model", study / "eyes/eyes3.png")[2]
    assert "not the most probable class" not in cli("predict", study / "model", study / "eyes/eyes3.png")[2]


def test_an_evaluation_measures_the_models_own_threshold(study, request):
    labels, served = pd.read_csv(study / "clinic/labels.csv"), ordsweep.predict(study / "model", study / "clinic")
    referred = served.set_index(served.file.map(lambda name: Path(name).stem)).refer[labels.image].to_numpy()
    report = ordsweep.evaluate(
        study / "model", study / "clinic/labels.csv", subgroups=["sex"], pictures=True, metrics=["mae"]
    )
    rows = report.tables["referral"].query("unit == 'image' and threshold == '0.9'").set_index("measure")
    assert rows.value["sensitivity"] == pytest.approx(referred[labels.label == "severe"].mean())
    assert rows.value["specificity"] == pytest.approx(1 - referred[labels.label != "severe"].mean())
    assert set(report.tables["subgroups"].images.loc[lambda n: n > 30]) == {45}
    assert "holds pictures" in report.page.read_text()
    request.getfixturevalue("no_page")
    other = ordsweep.evaluate(study / "model", study / "clinic/labels.csv", refer_from="mild", metrics=["mae"])
    assert other.tables["ranges"].equals(report.tables["ranges"])
    assert str(Finding("other_targets")) in set(other.notes) - set(report.notes)


def test_an_evaluation_counts_the_referrals_of_unfamiliar_images_and_scores_no_blank_one(study, no_page):
    shutil.copytree(study / "clinic", "dark")
    for file in Path("dark").glob("*.png"):
        Image.open(file).point(lambda level: level // 4).save(file)
    Image.new("RGB", (2 * SIDE, SIDE), "grey").save("dark/clinic0.png")
    tables = ordsweep.evaluate(study / "model", "dark/labels.csv", metrics=["mae"]).tables
    rows = tables["referral"].query("unit == 'image' and threshold == '0.9'").set_index("measure")
    assert (rows.value["sensitivity"], rows.value["specificity"], set(tables["ranges"].mean_width)) == (1, 0, {3})
    assert tables["left_out"].detail.tolist() == [f"clinic0: {BLANK}"]


def test_a_model_is_calibrated_on_named_images_but_never_on_the_studys(study):
    shutil.copytree(study / "home", "ordsweep-runs")
    assert not ordsweep.register("small", method="nominal")[0].is_new
    with pytest.raises(ordsweep.InputError, match="all the images of labels are left out"):
        pd.read_csv(study / "eyes/labels.csv")[1:].to_csv("labels.csv", index=False)
        shutil.copytree(study / "eyes", ".", ignore=shutil.ignore_patterns("*.csv"), dirs_exist_ok=True)
        ordsweep.register("small", method="nominal", calibrate_on="labels.csv")
    (model,) = ordsweep.register("small", method="nominal", calibrate_on=study / "clinic/labels.csv")
    assert model.version == 2 and ModelDescription.read(ordsweep.export(model.uri)).calibration.counts == [30, 30, 30]
    with pytest.raises(ordsweep.InputError, match="90 images on which it was chosen or calibrated"):
        ordsweep.evaluate(model.uri, study / "clinic/labels.csv")


def severe_cases(study):
    """Return some files with a strong lesion, and its row and column in each."""
    severe = pd.read_csv(study / "clinic/labels.csv").query("label == 'severe'").head(12)
    return [study / f"clinic/{image}.png" for image in severe.image], severe[["y", "x"]].to_numpy()


def peaks_on_the_lesions(grader, files, lesions):
    peaks = np.array([peak_of(explain_case(grader, [file.read_bytes()], 6).changes) for file in files])
    return peaks, np.mean(np.linalg.norm(peaks - lesions, axis=1) <= 3)


def test_the_explanation_peaks_on_the_lesion(study):
    files, lesions = severe_cases(study)
    peaks, share = peaks_on_the_lesions(load_grader(study / "model"), files, lesions)
    table = ordsweep.explain(study / "model", files[:2])
    assert share >= 0.9 and table[["peak_y", "peak_x"]].to_numpy().tolist() == peaks[:2].tolist()
    assert all(Image.open(picture).width > 500 for picture in table.picture)


@pytest.mark.long
def test_the_explanation_does_not_find_the_lesion_with_random_weights(study):
    grader, cases, shares = load_grader(study / "model"), severe_cases(study), []
    trial = read_trial((study / "model/artifacts/weights.safetensors").read_bytes())
    for split in range(1, 41):  # The split seeds the weights. One network may favour the lesion's colour by chance.
        grader.network = taking_arrays(Network(trial.model_copy(update={"split": split}), 3, (SIDE, SIDE)).eval())
        shares.append(peaks_on_the_lesions(grader, *cases)[1])
    assert np.mean(shares) < 0.45  # The lesion is one of four bright spots.
