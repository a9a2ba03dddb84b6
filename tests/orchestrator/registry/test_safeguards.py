"""A model says when it is unsure, as its sweep's report does, and shows where it looked."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from PIL import Image

import ordsweep
from analysis.scoring.appearance import BLANK, UNFAMILIAR
from orchestrator.evaluation.explanation import occlusion_map, peak_of
from orchestrator.evaluation.grader import RawOutputGrader
from orchestrator.registry.model_folder import ModelDescription
from orchestrator.store.home import Home
from tests.support import record_without_ray, small_sweep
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
    with_pictures = ordsweep.report("small", pictures=True, out="pictures", home=study / "home")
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
    for end in ("grade_low", "grade_high"):
        assert list(map(CLASSES.index, served[end])) == logged[end].tolist()
    assert served.referral_probability.to_numpy() == pytest.approx(logged.referral_probability, abs=1e-4)
    assert served.refer.tolist() == logged.refer.tolist()
    assert served.refer.nunique() == 2 and (served.grade_low != served.grade_high).any()
    assert served.warning.notna().mean() < 0.03

    found = report.tables["referral"].query("threshold == '0.9' and measure == 'sensitivity'").iloc[0]
    card = (study / "model/MODEL_CARD.md").read_text()
    assert f"{found.hits} of {found.out_of}" in card and "no guarantee" in card and "Coverage" in card


def test_strange_images_get_a_warning_and_a_broken_one_gets_no_advice(study):
    Image.new("RGB", (SIDE, SIDE)).save("black.png")
    Image.linear_gradient("L").save("gradient.png")
    Path("broken.png").write_text("no image")
    table = ordsweep.predict(study / "model", ["black.png", "gradient.png", "broken.png"])
    assert table.warning.tolist()[:2] == [BLANK, UNFAMILIAR]
    assert table.iloc[2][["grade_low", "refer", "referral_probability"]].isna().all()


def test_predict_says_when_the_label_is_not_the_most_probable_class(study, cli):
    shutil.copytree(study / "model", "model")
    description = ModelDescription.read(Path("model")).model_copy(update={"rule": "cut_points", "cuts": [-2, -1]})
    Path("model/artifacts/grader.json").write_text(description.model_dump_json())
    assert "not the most probable class" in cli("predict", "model", study / "eyes/eyes3.png")[2]
    assert "not the most probable class" not in cli("predict", study / "model", study / "eyes/eyes3.png")[2]


def test_an_evaluation_measures_the_models_own_threshold(study):
    labels, served = pd.read_csv(study / "clinic/labels.csv"), ordsweep.predict(study / "model", study / "clinic")
    referred = served.set_index(served.file.map(lambda name: Path(name).stem)).refer[labels.image].to_numpy()
    report = ordsweep.evaluate(study / "model", study / "clinic/labels.csv", subgroups=["sex"], pictures=True)
    rows = report.tables["referral"].query("unit == 'image' and threshold == '0.9'").set_index("measure")
    assert rows.value["sensitivity"] == pytest.approx(referred[labels.label == "severe"].mean())
    assert rows.value["specificity"] == pytest.approx(1 - referred[labels.label != "severe"].mean())
    assert set(report.tables["subgroups"].images.loc[lambda n: n > 30]) == {45}
    assert "holds pictures" in report.page.read_text()
    other = ordsweep.evaluate(study / "model", study / "clinic/labels.csv", refer_from="mild", out="other")
    assert other.tables["ranges"].equals(report.tables["ranges"])
    assert any("not those that the model gives" in note for note in other.notes)


def test_a_model_is_calibrated_on_named_images_but_never_on_the_studys(study, capsys):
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

    (model,) = ordsweep.register("small", method="regression")
    assert "gives no probabilities" in capsys.readouterr().err
    columns = ordsweep.predict(model.uri, study / "eyes/eyes3.png").columns
    assert list(columns) == ["file", "label", "rank", "expected_rank", "error", "warning"]


def test_the_explanation_peaks_on_the_lesion_but_not_with_random_weights(study):
    severe = pd.read_csv(study / "clinic/labels.csv").query("label == 'severe'").head(12)

    files, lesions = [study / f"clinic/{image}.png" for image in severe.image], severe[["y", "x"]].to_numpy()

    def share_on_the_lesion(peaks):
        return np.mean(np.linalg.norm(np.array(peaks, float) - lesions, axis=1) <= 3)

    table = ordsweep.explain(study / "model", files)
    assert all(Image.open(picture).width > 500 for picture in table.picture)
    assert share_on_the_lesion(table[["peak_y", "peak_x"]]) >= 0.9

    grader, shares = RawOutputGrader(study / "model"), []
    trial = read_trial((study / "model/artifacts/weights.safetensors").read_bytes())
    for split in range(1, 41):  # The split seeds the weights. One network may favour the lesion's colour by chance.
        grader._network = Network(trial.model_copy(update={"split": split}), 3, (SIDE, SIDE)).eval()
        shares.append(share_on_the_lesion([peak_of(occlusion_map(grader, np.array(Image.open(f)), 6)) for f in files]))
    assert np.mean(shares) < 0.45  # The lesion is one of four bright spots.
