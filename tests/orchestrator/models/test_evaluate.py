import json
import shutil
import tarfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import yaml
from mlflow.pyfunc import load_model
from PIL import Image
from sklearn.metrics import cohen_kappa_score

import ordsweep
from analysis.scoring.metrics import all_scores
from analysis.stored.runs import StoredSweep
from analysis.studies.model_options import EvaluateOptions, LabelOptions
from analysis.tables.patients import plain_spelling
from analysis.wording.findings import Finding
from orchestrator.commands.evaluate import _identity
from orchestrator.models.description import ModelDescription
from orchestrator.models.grading import require_known_patients
from orchestrator.models.labelled_sets import read_labelled
from orchestrator.models.seen_images import StudyPatients
from orchestrator.store.home import Home
from orchestrator.store.packed_datasets import find_samples
from tests.orchestrator.models.onnx_folders import assert_same_answers
from tests.support import CHECKOUT, contents_of, record_without_ray, single_images, small_sweep, write_image, write_npz

CLASSES = ["none", "mild", "moderate", "severe"]
CHAMPION = "models:/small-eyes@champion"


def write_patients(folder, n_patients, seed, prefix):
    """Two oblong images of each patient, which brighten with the grade, and their table."""
    random, rows = np.random.default_rng(seed), []
    folder.mkdir()
    for patient in range(n_patients):
        for eye in "lr":
            pixels = random.integers(0, 60, (10, 14, 3)) + 40 * (patient % 4) + random.integers(0, 70)
            Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{prefix}{patient}_{eye}.png")
            rows.append((f"{prefix}{patient}_{eye}", CLASSES[patient % 4], f"{prefix}{patient}"))
    pd.DataFrame(rows, columns=["image", "label", "patient"]).to_csv(folder / "labels.csv", index=False)
    return {"format": "table", "path": str(folder / "labels.csv"), "group_column": "patient", "classes": CLASSES}


@pytest.fixture(scope="module")
def study(empty_store, tmp_path_factory):
    """A folder with a home, a model that was trained on `eyes`, and the new patients of `clinic`."""
    folder = tmp_path_factory.mktemp("study")
    eyes, _ = write_patients(folder / "eyes", 60, 0, "smith"), write_patients(folder / "clinic", 40, 1, "jones")
    sweep = small_sweep(
        datasets={"eyes": eyes | {"size": 12, "resize": "pad"}},
        methods=[{"name": "obd", "rule": "cut_points"}],
        # Patients are not kept whole, so that some test images are of patients whom the model has seen.
        splits={"count": 1, "grouped": False, "test": 0.5, "validation": 0.25},
        training={"max_epochs": 12, "lr": 0.01, "batch_size": 8, "patience": None},
    )
    (folder / "sweep.yaml").write_text(yaml.safe_dump(sweep))
    home = Home(shutil.copytree(empty_store, folder / "home"))
    record_without_ray(sweep, home)
    ordsweep.register("small", home=home.folder)
    ordsweep.export(CHAMPION, out=folder / "model", home=home.folder)
    return folder


@pytest.fixture(scope="module")
def parts(study):
    """The ids of the images in each part, as the run recorded them."""
    stored = StoredSweep(Home(study / "home").client(), "small")
    ids = np.array(find_samples(Home(study / "home"), stored.plan.datasets["eyes"].fingerprint).ids)
    test, validation = (
        ids[stored.outputs(stored.plan.trials[0], f"{p}_outputs.npz").ids] for p in ("test", "validation")
    )
    everything = set(pd.read_csv(study / "eyes/labels.csv").image)
    return {"training": everything - {*test, *validation}, "validation": set(validation), "test": set(test)}


def left_out(report, reason):
    return set(report.tables["left_out"].query("reason == @reason").image)


def test_a_subset_of_classes_in_folders_gets_the_answers_of_predict_without_renamed_or_broken_images(study, parts):
    for row in pd.read_csv(study / "clinic/labels.csv").query("label != 'mild'").itertuples():
        Path("new", row.label.upper()).mkdir(parents=True, exist_ok=True)
        shutil.copy(study / f"clinic/{row.image}.png", Path("new", row.label.upper()))
    answers = ordsweep.predict(study / "model", "new")
    labels = [CLASSES.index(Path(file).parent.name.lower()) for file in answers.file]
    Image.open(study / f"eyes/{min(parts['training'])}.png").save("new/NONE/renamed_l.bmp")
    Path("new/SEVERE/broken_l.png").write_text("not an image")

    report = ordsweep.evaluate(
        study / "model", "new", group_pattern="(.*)_", same_patients=False, metrics=["mae", "qwk"]
    )
    (run,) = report.tables["runs"].itertuples()
    assert run.qwk == pytest.approx(cohen_kappa_score(labels, answers["rank"], labels=range(4), weights="quadratic"))
    assert run.mae == pytest.approx(np.abs(answers["rank"] - labels).mean())
    assert (left_out(report, "training"), left_out(report, "unreadable")) == ({"NONE/renamed_l"}, {"SEVERE/broken_l"})
    assert len(pd.read_csv(report.folder / "left_out.csv")) == 2
    expected = [
        Finding("left_out", set="new", counts={"training": 1, "unreadable": 1}, of_either=False),
        Finding("classes_not_scored", set="new", classes=["mild"]),
        Finding("left_out_listed"),
    ]
    assert "\n".join(map(str, expected)) in "\n".join(note for note in report.notes if "unlike" not in note)
    assert "broken_l" not in report.page.read_text()
    assert "own test part" not in " ".join(report.notes)
    assert report.folder.parent == Home().report_folder("evaluations")


def test_another_reading_of_the_same_table_gets_another_report(study, no_page):
    shutil.copytree(study / "clinic", "camera_b")
    plain = {"group_column": "none"}
    readings = plain, plain | {"images": "camera_b"}, {"group_column": "patient", "same_patients": False}, plain
    folders = [
        ordsweep.evaluate(study / "model", study / "clinic/labels.csv", metrics=["qwk"], **options).folder
        for options in readings
    ]
    assert len(set(folders)) == 3 and folders[0] == folders[-1]


def test_the_evaluation_of_a_model_of_single_images_keeps_its_folder():
    settings = {"height": 8, "width": 8}
    model = ModelDescription(classes=["a", "b"], kind="score", rule="rounded_mean", cuts=None, preprocessing=settings)

    def identity(**options):
        trial, given = SimpleNamespace(id="t"), SimpleNamespace(location="/labels.csv")
        return _identity([trial], model, given, EvaluateOptions.parse(options))

    assert identity() == "4b17f8e9c3f63576" != identity(case_column="eye") != identity(case_pattern="eye")
    assert identity(image_column="photo", sheet="2", classes="0,x", group_column="none") == "ab70f3a5e2adce87"


def test_its_own_dataset_loses_the_images_and_the_patients_that_it_has_seen(study, parts, cli, monkeypatch, no_page):
    monkeypatch.setenv("ORDSWEEP_HOME", str(study / "home"))
    status, output, error = cli("evaluate", CHAMPION, study / "sweep.yaml", "--out", "out", "--metrics", "qwk")
    assert status == 0, error
    seen_patients = {image[:-2] for image in parts["training"] | parts["validation"]}
    relatives = {image for image in parts["test"] if image[:-2] in seen_patients}
    assert 0 < len(relatives) < len(parts["test"])
    assert pd.read_csv("out/left_out.csv").groupby("reason").image.agg(set).to_dict() == {
        "training": parts["training"],
        "validation": parts["validation"],
        "same patient": relatives,
    }
    caution = Finding("own_test_images", set="eyes", images=len(parts["test"] - relatives))
    assert str(caution) in " ".join(output.split())


def test_new_images_of_patients_with_known_names_are_scored_only_on_the_users_word(study, parts, no_page):
    write_patients(Path("later"), 64, 5, "Smith0")  # The study's smith7 is Smith07 here.
    seen = {int(image[5:-2]) for image in parts["training"] | parts["validation"]}
    options = {"group_column": "patient", "metrics": ["mae"], "out": "out", "home": study / "home"}
    with pytest.raises(ordsweep.InputError, match=f"{2 * len(seen)} images of {len(seen)} patients.*--same-patients"):
        ordsweep.evaluate(CHAMPION, "later/labels.csv", **options)
    report = ordsweep.evaluate(CHAMPION, "later/labels.csv", same_patients=True, **options)
    assert left_out(report, "same patient") == {f"Smith0{number}_{eye}" for number in seen for eye in "lr"}
    assert report.tables["estimates"].groups[0] == 64 - len(seen)
    assert ordsweep.evaluate(CHAMPION, "later/labels.csv", same_patients=False, **options).tables["left_out"].empty
    with pytest.raises(ordsweep.InputError, match=r"lacks its packed dataset.*--no-same-patients"):
        ordsweep.evaluate(study / "model", "later/labels.csv", group_column="patient", same_patients=True)


def test_a_model_is_not_calibrated_on_new_images_of_its_studys_patients(study):
    shutil.copytree(study / "home", "ordsweep-runs")
    sweep = small_sweep(datasets={"later": write_patients(Path("later"), 72, 5, "smith")})
    Path("later.yaml").write_text(yaml.safe_dump(sweep))
    with pytest.raises(ordsweep.InputError, match=r"(?s)`group_column: patient`.*sweep file"):
        ordsweep.register("small", calibrate_on="later/labels.csv")
    with pytest.raises(ordsweep.InputError, match="120 images of 60 patients"):
        ordsweep.register("small", calibrate_on="later.yaml")
    (model,) = ordsweep.register("small", calibrate_on="later.yaml", same_patients=True)
    assert ModelDescription.read(ordsweep.export(model.uri)).calibration.counts == [6, 6, 6, 6]


def test_a_formats_advice_names_the_flags_of_evaluate(study):
    with pytest.raises(ordsweep.InputError, match=r"as in --group-column patient\..*--group-column none\.$"):
        ordsweep.evaluate(study / "model", study / "clinic/labels.csv")


def test_every_metric_on_the_test_images_is_the_studys(study, parts, no_page):
    table = pd.read_csv(study / "eyes/labels.csv").query("image in @parts['test']")
    pd.DataFrame({"file": table.image, "grade": table.label.map(CLASSES.index) + 1}).to_csv("test.csv", index=False)
    options = {"images": study / "eyes", "image_column": "file", "label_column": "grade", "classes": [1, 2, 3, 4]}
    report = ordsweep.evaluate(study / "model", "test.csv", **options)
    stored = StoredSweep(Home(study / "home").client(), "small")
    scores = all_scores(stored.decided(stored.plan.trials[0], stored.scored_file))
    assert report.tables["runs"].iloc[0][list(scores)].to_dict() == pytest.approx(scores, abs=1e-4)
    assert str(Finding("no_patients_named", set="test")) in report.notes


@pytest.mark.parametrize("absent", [[], ["none", "severe"]])
def test_its_predictions_read_back_to_the_same_figures(study, absent, no_page):
    shutil.copytree(study / "home", "ordsweep-runs")
    (model,) = ordsweep.register("small", refer_from="moderate", sensitivity=0.7, coverage=0.7)
    shutil.copytree(study / "clinic", "clinic")
    stripes = np.indices((10, 14, 3))[0] % 2 * 255
    Image.fromarray(stripes.astype(np.uint8)).save("clinic/jones1_l.png")
    labels = pd.read_csv("clinic/labels.csv").query("label not in @absent")
    labels.assign(eye=labels.image.str[-1]).to_csv("clinic/labels.csv", index=False)
    content = {"subgroups": ["eye"], "metrics": ["qwk", "auc", "log_loss", "sensitivity_from_2"], "precision": 0.05}
    report = ordsweep.evaluate(model.uri, "clinic/labels.csv", group_column="patient", same_patients=False, **content)
    written = pd.read_csv(path := report.folder / "predictions.csv")
    assert written.unfamiliar.any() and written.refer.notna().all() and written.group.nunique() == len(labels) / 2

    again = ordsweep.report(path, per_image=True, **content)
    assert all(len(report.tables[name]) for name in ("estimates", "ranges", "referral", "calibration", "subgroups"))
    assert list(report.tables["precision"].patients) == [len(labels) / 2]
    for name in report.tables.keys() - {"left_out", "exclusions"}:
        pd.testing.assert_frame_equal(again.tables[name], report.tables[name], atol=1e-6, obj=name)
    edited = written.iloc[::-1].drop(columns="architecture")
    edited.to_csv("edited.csv", sep=";", decimal=",", encoding="utf-8-sig", lineterminator="\r\n")
    saved = ordsweep.report("edited.csv", per_image=True, metrics=["qwk"])
    for name in ("ranges", "referral"):
        expected, found = (each.tables[name].select_dtypes("number") for each in (report, saved))
        pd.testing.assert_frame_equal(found, expected, atol=1e-6, obj=name)
    faulty = {
        "column.*unfamiliar": written.drop(columns="unfamiliar"),
        "later release": written.assign(model_facts=written.model_facts.str.replace('"format":1', '"format":2')),
        "not every row": written.assign(model_facts=written.model_facts.str.replace('ture":', 'ture":-')),
    }
    for message, table in faulty.items():
        table.to_csv("faulty.csv", index=False)
        with pytest.raises(ordsweep.InputError, match=message):
            ordsweep.report("faulty.csv", per_image=True)
    without = ordsweep.report(path, per_image=True, drop_labels=["mild"], metrics=["mae"])
    assert without.tables["runs"].mae.item() == pytest.approx(
        written.query("label != 1").eval("label - prediction").abs().mean()
    )
    with pytest.raises(ordsweep.InputError, match="overwrite its own input"):
        options = {"images": "clinic", "classes": [0, 1, 2, 3], "group_column": "group", "out": report.folder}
        ordsweep.evaluate(model.uri, path, **options)


def test_the_predictions_of_a_regression_model_read_back(study, home, no_page):
    eyes = yaml.safe_load((study / "sweep.yaml").read_text())["datasets"]
    record_without_ray(small_sweep(datasets=eyes, methods=["regression"], splits={"count": 1}), home)
    (model,) = ordsweep.register("small", home=home.folder)
    options = {"group_column": "patient", "same_patients": False, "home": home.folder}
    report = ordsweep.evaluate(model.uri, study / "clinic/labels.csv", refer_from="moderate", **options)
    again = ordsweep.report(report.folder / "predictions.csv", per_image=True, refer_from="moderate")
    for name in report.tables.keys() - {"left_out", "exclusions"}:
        pd.testing.assert_frame_equal(again.tables[name], report.tables[name], atol=1e-6, obj=name)


def test_a_model_holds_no_name_of_a_file_or_patient(study):
    assert not [file for file in (study / "model").rglob("*") if file.is_file() and b"smith" in file.read_bytes()]


def test_the_card_of_a_split_that_divides_patients_says_that_its_scores_are_too_good(study):
    assert "**The scores are too good**" in (study / "model/MODEL_CARD.md").read_text().partition("### Data")[0]


def test_the_patients_of_dicom_files_can_be_compared_only_beside_the_whole_study():
    study_sweep = small_sweep(datasets={"eyes": {"format": "npz", "path": str(write_npz("eyes.npz", (1, 1)))}})
    (labelled,) = read_labelled(study_sweep, LabelOptions(), single_images(["0", "1"]), Path("cache")).sets
    first, second, new = (f"patient-{number:016x}" for number in range(3))
    patients = StudyPatients(frozenset(map(plain_spelling, [first, second])), are_pseudonyms=True)
    own, later = (replace(labelled, samples=replace(labelled.samples, groups=[first, g])) for g in (second, new))
    with pytest.raises(ordsweep.InputError, match="DICOM ids are stored nowhere"):
        require_known_patients([later], patients)
    require_known_patients([own, later], patients)
    assert later.namesakes(patients) == [True, False]


def test_it_refuses_when_the_model_has_seen_everything(study, parts):
    pd.read_csv(study / "eyes/labels.csv").query("image in @parts['training']").to_csv("seen.csv", index=False)
    with pytest.raises(ordsweep.InputError, match=f"no image is left.* {len(parts['training'])} images of the model's"):
        ordsweep.evaluate(study / "model", "seen.csv", images=study / "eyes", group_column="none")
    assert not contents_of(Home().folder)


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (["mild", "awful"], [], "no class 'awful'. Its classes are none, mild, moderate, severe"),
        ([0, 1, 2, 3], [], "no class '0', '1', '2', '3'"),
        (["None", 1, 2], ["--classes", "0,1,2,3"], "no class 'None'"),
        ([0, 1], ["--classes", "0,1"], "lists 2 grades, but the model has 4 classes"),
        ([0, 1], ["--classes", "0,1,1,2"], "names a class twice"),
        (CLASSES, ["--dataset", "eyes"], "--dataset does not apply to a table"),
        (CLASSES, ["--group-column", "person"], "person"),
        (CLASSES, ["--metrics", "qwq"], "Did you mean 'qwk'"),
        (CLASSES, ["--out", "labels.csv"], "cannot write the report"),
        (CLASSES, ["--out", "of a sweep"], "holds the report of a sweep"),
    ],
)
def test_bad_input_is_refused_before_any_image_is_graded(study, cli, labels, options, message):
    pd.DataFrame({"image": [f"jones{row}_l" for row in range(len(labels))], "label": labels}).to_csv("labels.csv")
    Path("of a sweep").mkdir()
    Path("of a sweep/.ordsweep-report.json").write_text("{}")
    status, _, error = cli("evaluate", study / "model", "labels.csv", "--images", study / "clinic", *options)
    assert (status, message in error, "Grading" in error) == (2, True, False), error


def test_a_sweeps_classes_are_matched_by_name_and_other_datasets_are_passed_over():
    arrays = {"format": "npz", "path": str(write_npz("arrays.npz", counts=(2, 3)))}
    sweep = small_sweep(datasets={"top": arrays | {"classes": ["Mild", "Severe"]}, "other": arrays})
    given = read_labelled(sweep, LabelOptions(), single_images(CLASSES), Path("cache"))
    assert [(each.dataset, each.samples.counts.tolist()) for each in given.sets] == [("top", [0, 2, 0, 3])]
    assert [(note.code, note.values["dataset"]) for note in given.notes] == [("dataset_not_evaluated", "other")]
    for name, message in {"other": "dataset other: the model has no class '0'", "tip": "Did you mean 'top'"}.items():
        with pytest.raises(ordsweep.InputError, match=message):
            read_labelled(sweep, LabelOptions(dataset=name), single_images(CLASSES), Path("cache"))


def test_a_model_of_the_first_release_knows_its_images_and_patients_only_while_the_packed_dataset_exists(no_page):
    with tarfile.open(CHECKOUT / "tests/released/0.1.0/stored.tar.xz") as archive:
        archive.extractall(filter="data")
    client = Home().client()
    run_id = client.get_model_version("small-eyes", "1").run_id
    split = np.load(client.download_artifacts(run_id, "split.npz", "."))
    assert ordsweep.explain(CHAMPION, write_image("a.png"), windows=2).picture.notna().all()
    report = ordsweep.evaluate(CHAMPION, "sweep.yaml", metrics=["qwk"])
    assert (len(left_out(report, "training")), len(left_out(report, "validation"))) == (
        len(split["train"]),
        len(split["validation"]),
    )
    assert report.tables["runs"].qwk.item() == pytest.approx(client.get_run(run_id).data.metrics["test_qwk"])
    (model,) = ordsweep.register("small")
    assert (model.version, model.aliases) == (2, ["challenger"])
    assert str(Finding("card_intervals")) in client.get_model_version("small-eyes", "2").description

    shutil.rmtree(Home().datasets)
    with pytest.raises(ordsweep.InputError, match=r"not known which images.*ordsweep data.*--no-same-patients"):
        ordsweep.evaluate(CHAMPION, "sweep.yaml", metrics=["qwk"])
    report = ordsweep.evaluate(CHAMPION, "sweep.yaml", metrics=["qwk"], same_patients=False)
    assert report.tables["left_out"].empty
    assert str(Finding("seen_images_unknown")) in report.notes
    client.delete_model_version_tag("small-eyes", "2", "ordsweep.card")
    ordsweep.register("small")
    card = client.get_model_version("small-eyes", "2").description
    assert str(Finding("card_without_intervals")) in card and "counted as one patient" not in card


def test_a_model_of_the_second_release_keeps_its_answers_when_it_is_rebuilt_or_evaluated(no_page):
    with tarfile.open(CHECKOUT / "tests/released/0.2.0/frozen.tar.xz") as archive:
        archive.extractall(filter="data")
    old = ordsweep.export("models:/frozen-eyes@champion", out="old")
    served = ordsweep.predict(old, "clinic")
    assert ordsweep.explain(old, served.file[0], windows=2).label.tolist() == [served.label[0]]
    file = old / "artifacts/grader.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"torch": "1.0"}))
    pd.testing.assert_frame_equal(ordsweep.predict(ordsweep.export(old, out="new"), "clinic"), served)

    report = ordsweep.evaluate(old, "clinic/labels.csv", group_column="none", metrics=["qwk"])
    rows = report.tables["referral"].query("unit == 'image' and threshold == '0.9'").set_index("measure")
    ranges, widths = report.tables["ranges"], served.grade_high.astype(int) - served.grade_low.astype(int) + 1
    assert rows.out_of["ppv"] == served.refer.sum()
    assert ranges.mean_width @ ranges.images == pytest.approx(widths.sum())


@pytest.mark.slow
@pytest.mark.parametrize("archive", ["0.1.0/stored", "0.2.0/stored", "0.2.0/frozen"])
def test_a_model_of_an_earlier_release_gives_the_same_answers_in_onnx(archive):
    with tarfile.open(CHECKOUT / f"tests/released/{archive}.tar.xz") as opened:
        opened.extractall(filter="data")
    (name,) = (model.name for model in Home().client().search_registered_models())
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (5, 20, 30, 3), np.uint8)):
        Image.fromarray(pixels // (number + 1)).save(f"{number}.png")
    files, folder = sorted(Path().glob("?.png")), ordsweep.export(name, onnx=True)
    expected = ordsweep.predict(name, files)
    assert_same_answers(ordsweep.predict(folder, files)[expected.columns], expected)
    served = load_model(str(folder)).predict(pd.DataFrame({"image": [file.read_bytes() for file in files]}))
    assert_same_answers(served[expected.columns[1:]].astype(expected.dtypes[1:]), expected.drop(columns="file"))


@pytest.mark.slow
def test_an_onnx_export_is_evaluated_and_explained_like_its_model(no_page):
    with tarfile.open(CHECKOUT / "tests/released/0.2.0/frozen.tar.xz") as archive:
        archive.extractall(filter="data")
    models = ["frozen-eyes", ordsweep.export("frozen-eyes", onnx=True)]
    reports = [ordsweep.evaluate(each, "clinic/labels.csv", group_column="none", metrics=["qwk"]) for each in models]
    for name in ("left_out", "ranges"):
        assert_same_answers(*(report.tables[name].select_dtypes("number") for report in reports))
    file = next(Path("clinic").rglob("*.png"))
    changes = [
        ordsweep.explain(each, file, windows=2, out=f"maps{n}").largest_change[0] for n, each in enumerate(models)
    ]
    assert changes[0] == pytest.approx(changes[1], abs=1e-3)


def test_a_sweeps_external_sets_are_parts_of_their_own_on_the_models_scale():
    clinic = {"format": "npz", "path": str(write_npz("clinic.npz", counts=(0, 0, 2, 4), seed=1))}
    eyes = {"format": "npz", "path": str(write_npz("eyes.npz", counts=(3,) * 4)), "classes": CLASSES}
    sweep = small_sweep(datasets={"eyes": eyes | {"external": {"clinic": clinic}}})
    for chosen, expected in {None: ["test", "clinic"], "clinic": ["clinic"]}.items():
        sets = read_labelled(sweep, LabelOptions(dataset=chosen), single_images(CLASSES), Path("cache")).sets
        assert ([each.part for each in sets], sets[-1].samples.counts.tolist()) == (expected, [0, 0, 2, 4])


def test_copies_are_dropped_if_the_sweep_file_says_so(study, no_page):
    clinic = write_patients(Path("clinic"), 8, 2, "lee")
    shutil.copy("clinic/lee0_l.png", "clinic/lee1_l.png")
    sweep = small_sweep(datasets={"clinic": clinic | {"duplicates": "drop"}})
    report = ordsweep.evaluate(study / "model", sweep, metrics=["mae"], same_patients=False)
    assert (report.tables["left_out"].image.tolist(), report.tables["estimates"].images[0]) == (
        ["lee0_l", "lee1_l"],
        14,
    )


def test_a_model_of_release_0_2_0_scores_the_images_that_predict_grades(no_page):
    with tarfile.open(CHECKOUT / "tests/released/0.2.0/frozen.tar.xz") as archive:
        archive.extractall(filter="data")
    files = [write_image(f"new/{number % 3}/{number}.png") for number in range(6)]
    Image.new("RGB", (8, 8)).save(files[0])
    Image.new("RGB", (16, 8), "white").save(files[1])  # It is padded with black.
    answers = ordsweep.predict("frozen-eyes", files)
    report = ordsweep.evaluate("frozen-eyes", "new", same_patients=False, metrics=["mae"])
    assert answers.error.notna().tolist() == [True] * 2 + [False] * 4 and len(left_out(report, "unreadable")) == 2
    assert report.tables["runs"].mae.item() == pytest.approx(np.abs(answers["rank"][2:] - [2, 0, 1, 2]).mean())
