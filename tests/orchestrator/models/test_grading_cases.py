"""`predict`, `explain`, `evaluate` and --calibrate-on with models of cases, volumes and features."""

import gzip
import io
import shutil
import tracemalloc
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.metrics import cohen_kappa_score

import ordsweep
from analysis.scoring.appearance import Appearance
from analysis.studies.model_options import CaseOptions, LabelOptions
from analysis.tables.patients import plain_spelling
from analysis.wording.findings import Finding, in_words
from orchestrator.models.description import ModelDescription
from orchestrator.models.earlier_formats import load_grader
from orchestrator.models.explanation import explain_case, peak_of
from orchestrator.models.grader import Grader, taking_arrays
from orchestrator.models.grading import grade_sets
from orchestrator.models.image_files import list_cases
from orchestrator.models.intake import Intake
from orchestrator.models.labelled_sets import read_labelled
from orchestrator.models.seen_images import SeenImages, StudyPatients
from orchestrator.store.home import Home
from tests.cases import one_tells_features, one_tells_pictures
from tests.support import FROZEN_TINY, record_without_ray, single_images, small_sweep, write_image
from tests.volume_files import noise, write_volume
from trainables.data.preprocessing import Preprocessing

CLASSES = list("0123")
PAIRS = Intake(CLASSES, Preprocessing(8, 8), files_per_case=(2, 2))
STACKS = PAIRS._replace(files_per_case=(20, 20))
VOLUMES = Intake(CLASSES, Preprocessing(8, 8, depth=4), files_per_case=(1, 1))


def write_cases(folder, n_cases, seed):
    """A folder of twenty pictures for each case, and their table. Return the one picture that tells each grade."""
    cases, labels, places = one_tells_pictures(n_cases, seed=seed)
    rows = []
    for number, (images, label) in enumerate(zip(cases, labels, strict=True)):
        (folder / f"c{number}").mkdir(parents=True)
        for position, pixels in enumerate(images):
            Image.fromarray(pixels).save(folder / f"c{number}/{position}.png")
            rows.append((f"c{number}/{position}.png", f"c{number}", label))
    pd.DataFrame(rows, columns=["image", "stack", "label"]).to_csv(folder / "labels.csv", index=False)
    return [folder / f"c{number}/{place}.png" for number, place in enumerate(places)]


def model_of(folder, empty_store, dataset, architecture, **training):
    home = Home(shutil.copytree(empty_store, folder / "home"))
    sweep = small_sweep(datasets={"own": dataset}, architectures=[architecture], methods=["nominal"])
    record_without_ray(sweep | {"splits": {"count": 1}, "training": training}, home)
    (model,) = ordsweep.register("small", alias="champion", home=home.folder)
    return ordsweep.export(model.uri, out=folder / "model", home=home.folder)


@pytest.fixture(scope="module")
def study(empty_store, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cases")
    write_cases(folder / "own", 80, seed=0)
    dataset = {"format": "table", "path": str(folder / "own/labels.csv"), "case_column": "stack", "size": 8}
    model = model_of(folder, empty_store, dataset, FROZEN_TINY | {"pool": "worst"})
    own = read_labelled(dataset["path"], LabelOptions(case_column="stack"), STACKS, folder).sets
    account = grade_sets(own, load_grader(model), SeenImages.read(model), StudyPatients())[1]
    seen, telling = account.set_index("image").reason.dropna().to_dict(), write_cases(folder / "new", 16, 1)
    return SimpleNamespace(folder=folder, model=model, new=folder / "new", seen=seen, telling=telling)


def left_out(report):
    return report.tables["left_out"].set_index("image").reason.to_dict()


def names_of(cases):
    return {case.name: [str(file) for file in case.files] for case in cases}


def test_explain_points_to_the_one_image_of_twenty_that_carries_the_grade(study):
    grader = load_grader(study.model)
    for file in study.telling[2::4] + study.telling[3::4]:  # In the lower grades, other pictures are as red by chance.
        files = sorted(file.parent.iterdir())
        assert files[explain_case(grader, [each.read_bytes() for each in files], 2).order[0]] == file
    telling = study.telling[2:4]
    table = ordsweep.explain(study.model, [file.parent for file in telling], case_pattern="([^/]+)/[^/]+$", windows=2)
    assert (table.case.tolist(), table.file.tolist()) == (["c2", "c3"], list(map(str, telling)))
    shares = pd.read_csv(table.shares[1])
    assert shares.share.sum() == pytest.approx(1) and shares.share.is_monotonic_decreasing
    assert (len(shares), shares.file[0], shares.expected_rank.idxmax()) == (20, str(telling[1]), 0)
    assert table.share.min() > 3 / 20 and Image.open(table.picture[0]).height > 1000


def test_a_model_of_cases_grades_each_file_alone_only_on_the_users_word(study, cli):
    for command, given in (("predict", study.new), ("explain", study.new), ("evaluate", study.new / "labels.csv")):
        status, _, error = cli(command, study.model, given)
        assert status == 2 and "--case-pattern none" in " ".join(error.split()), error
    status, output, _ = cli("predict", study.model, study.new / "c0", "--case-pattern", "none")
    table = pd.read_csv(io.StringIO(output))
    assert (status, len(table), set(table.files)) == (0, 20, {1}) and table.warning.str.contains("20 files").all()


def test_evaluate_scores_whole_unseen_cases_as_predict_grades_them_and_reads_back(study, no_page):
    shutil.copytree(study.new, "new")
    seen = {reason: case for case, reason in study.seen.items()}
    Image.open(study.folder / f"own/{seen['training']}/7.png").save("new/c1/3.png", compress_level=0)
    shutil.copy(study.folder / f"own/{seen['validation']}/0.png", "new/c2/19.png")
    Path("new/c2/5.png").write_text("not an image")
    Path("new/c5/11.png").write_text("not an image")
    labels = pd.read_csv("new/labels.csv").query("image != 'c6/0.png'").sample(frac=1, random_state=0)
    labels.assign(patient=labels["stack"].replace("c9", "c1")).to_csv("new/labels.csv", index=False)

    report = ordsweep.evaluate(
        study.model, "new/labels.csv", case_column="stack", group_column="patient", metrics=["qwk"], same_patients=False
    )
    assert left_out(report) == {"c1": "training", "c2": "validation", "c5": "unreadable", "c9": "same patient"}
    unusual = Finding("other_number_of_files", set="labels", cases=1, fewest=20, most=20)
    assert in_words(unusual, unit="case") in report.notes and "1 case of the model's training" in " ".join(report.notes)

    answers = ordsweep.predict(study.model, "new/labels.csv", case_column="stack").set_index("case")
    assert answers.error["c5"].startswith("new/c5/11.png ") and answers.files["c6"] == 19
    written = pd.read_csv(path := report.folder / "predictions.csv").set_index("image")
    assert len(written) == 12 and written.prediction.equals(answers["rank"][written.index].astype(int))
    columns = [f"p_{name}" for name in CLASSES]
    np.testing.assert_allclose(written[columns], answers.loc[written.index, columns].astype(float), atol=1e-5)
    kappa = cohen_kappa_score(written.label, written.prediction, labels=range(4), weights="quadratic")
    again = ordsweep.report(path, per_image=True, metrics=["qwk"])
    assert report.tables["runs"].qwk.item() == pytest.approx(kappa)
    pd.testing.assert_frame_equal(again.tables["estimates"], report.tables["estimates"], atol=1e-6)


@pytest.mark.parametrize("patients", [{}, {"group_pattern": "(.*)/"}])
def test_new_pictures_of_a_case_that_the_model_has_seen_are_known_by_its_name(study, patients, no_page):
    def evaluate(**options):
        labels = study.new / "labels.csv"
        return ordsweep.evaluate(study.model, labels, case_column="stack", metrics=["mae"], **patients, **options)

    with pytest.raises(ordsweep.InputError, match="lacks its packed dataset"):
        evaluate()
    with pytest.raises(ordsweep.InputError, match="named like"):
        evaluate(home=study.folder / "home")
    expected = {case: "same patient" for case in study.seen if (study.new / case).exists()}
    assert left_out(evaluate(home=study.folder / "home", same_patients=True, out="out")) == expected != {}


def test_the_names_of_cases_count_only_where_one_side_names_no_patients():
    for name in ("0/a_l", "0/a_r", "1/b_l", "1/b_r"):
        write_image(f"in/{name}.png")
    a, b = (frozenset([plain_spelling(name)]) for name in "AB")

    def namesakes(patients, **options):
        return read_labelled("in", LabelOptions(**options), PAIRS, Path("cache")).sets[0].namesakes(patients)

    assert namesakes(StudyPatients(names=a, cases=b), case_pattern="(.)_") == [True, True]
    assert namesakes(StudyPatients(names=a, cases=b), case_pattern="(.)_", group_pattern="(.)_") == [True, False]
    files = frozenset([plain_spelling("0/a_l")])
    assert namesakes(StudyPatients(cases=files), case_pattern="none") == [False] * 4


@pytest.mark.parametrize("kind", ["features", "volumes"])
def test_files_that_a_study_would_not_mix_are_not_scored_together(kind):
    for number, name in enumerate(["0/a", "1/b", "1/c"]):
        if kind == "volumes":
            write_volume(f"in/{name}.nii.gz", np.arange(1728, dtype=np.int16).reshape(12, 12, 12) % (2 + 500 * number))
            continue
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        with h5py.File(f"in/{name}.h5", "w") as file:
            file["features"], file.attrs["extractor"] = np.eye(3) + number, ["", "uni", "conch"][number]
    settings = {"height": 8, "width": 8} | ({"depth": 4} if kind == "volumes" else {"features": 3})
    description = ModelDescription(
        classes=CLASSES, kind="score", rule="rounded_mean", cuts=None, preprocessing=settings, files_per_case=(1, 1)
    )
    grader = Grader(description.model_dump(), description.copied_modules, None)
    sets = read_labelled("in", None, description.intake, Path("cache")).sets
    with pytest.raises(ordsweep.InputError, match="as masks do" if kind == "volumes" else "different extractors"):
        grade_sets(sets, grader, SeenImages(), StudyPatients())


@pytest.mark.long
def test_a_model_is_calibrated_on_whole_cases_and_then_knows_each_of_their_files(study):
    shutil.copytree(study.folder / "home", "ordsweep-runs")
    with pytest.raises(ordsweep.InputError, match=r"(?s)--calibrate-on.*`case_column`.*sweep file"):
        ordsweep.register("small", calibrate_on=study.new / "labels.csv")
    shutil.copytree(study.new, "new")
    shutil.copy(study.folder / "own/c40/0.png", "new/c0/0.png")
    sweep = small_sweep(datasets={"new": {"format": "table", "path": "new/labels.csv", "case_column": "stack"}})
    (model,) = ordsweep.register("small", calibrate_on=sweep, same_patients=False)
    assert ModelDescription.read(ordsweep.export(model.uri)).calibration.counts == [3, 4, 4, 4]
    write_cases(Path("later"), 8, seed=2)
    shutil.copy("new/c3/4.png", "later/c7/0.png")
    report = ordsweep.evaluate(
        model.uri, "later/labels.csv", case_column="stack", metrics=["mae"], pictures=True, same_patients=False
    )
    assert left_out(report) == {"c7": "validation"} and any("worst-errors" in str(file) for file in report.files)


@pytest.mark.parametrize("seed", range(3))
def test_a_table_and_a_pattern_make_the_same_cases_of_files_in_any_order(seed):
    random, expected = np.random.default_rng(seed), {}
    for case in ("a", "b.1", "é 7", "=x"):
        expected[case] = [str(write_image(f"in/{case}_{number}.png")) for number in range(random.integers(1, 5))]
    rows = [(Path(file).stem, case) for case, files in expected.items() for file in files]
    table = pd.DataFrame(rows, columns=["photo", "stack"]).sample(frac=1, random_state=seed)
    table.to_csv("cases.csv", index=False)
    files = [Path(f"in/{stem}.png") for stem in table.photo]
    by_table = list_cases(
        [Path("cases.csv"), Path("in")], CaseOptions(case_column="stack", image_column="photo"), PAIRS
    )
    by_pattern = list_cases([*files, Path("in")], CaseOptions(case_pattern="(.*)_"), PAIRS)
    assert names_of(by_table) == names_of(by_pattern) == expected
    assert [case.name for case in by_table] == [case.name for case in by_pattern] == list(table["stack"].unique())


@pytest.mark.parametrize(
    ("given", "options", "intake", "message"),
    [
        ("in", {"case_pattern": "(.*)_"}, single_images(CLASSES), "grades single images"),
        ("in", {"case_pattern": r"(\d)_l"}, PAIRS, "no case for in/7_r.png"),
        ("in", {"case_pattern": "(.*)_"}, PAIRS, "leading zeros"),
        ("in", {"case_pattern": ""}, PAIRS, "--case-pattern: "),
        ("in", {"case_column": ""}, PAIRS, "--case-column: "),
        ("in", {"case_pattern": "("}, PAIRS, "not a valid regular expression"),
        ("in", {"case_pattern": "a", "case_column": "b"}, PAIRS, "not both"),
        ("in", {"case_pattern": "a", "image_column": "b"}, PAIRS, "--image-column does not apply"),
        ("in", {"case_column": "stack"}, PAIRS, "give one table"),
        ("in", {}, VOLUMES, "no volumes in"),
        ("cases.csv", {"case_column": "stacks"}, PAIRS, "stacks"),
        ("cases.csv", {"case_column": "stack"}, PAIRS, "row 3: there is no image 'in/8_r'"),
    ],
)
def test_cases_that_are_unclear_or_incomplete_are_refused(given, options, intake, message):
    for name in ("7_l", "7_r", "007_l"):
        write_image(f"in/{name}.png")
    Path("cases.csv").write_text("image,stack\nin/7_l,7\nin/8_r,7\n")
    with pytest.raises(ordsweep.InputError, match=message):
        list_cases([Path(given)], CaseOptions.parse(options), intake)


def test_each_kind_of_volume_is_one_case_and_a_series_is_read_whole():
    for name in ("a.nii.gz", "b.dcm", "deep/c"):
        write_volume(f"in/{name}", noise())
    cases = list_cases([Path("in"), Path("in/deep/c")], CaseOptions(), VOLUMES)
    assert [case.name for case in cases] == ["in/a.nii.gz", "in/b.dcm", "in/deep/c", "in/deep/c"]
    assert [len(case.read("case")[0][0]) for case in cases[2:]] == [5, 5]


def test_only_the_datasets_of_a_sweep_that_are_what_the_model_grades_are_used():
    for name in ("0/a_l", "0/a_r", "1/b_l", "1/b_r"):
        write_image(f"in/{name}.png")
    folder = {"format": "folder", "path": "in"}
    sweep = small_sweep(
        datasets={
            "single": folder,
            "alone": folder | {"case_pattern": None},
            "pairs": folder | {"case_pattern": "(.*)_"},
            "volumes": {"format": "synthetic", "patients": 20, "size": [4, 8, 8]},
        }
    )
    for intake, expected in ((PAIRS, ["alone", "pairs"]), (single_images(CLASSES), ["single", "alone"])):
        given = read_labelled(sweep, LabelOptions(), intake, Path("cache"))
        assert ([each.dataset for each in given.sets], len(given.notes)) == (expected, 2)
    with pytest.raises(ordsweep.InputError, match="grades volumes, and these are read as pictures"):
        read_labelled(sweep, LabelOptions(dataset="pairs"), VOLUMES, Path("cache"))


@pytest.mark.parametrize("per_row", [1, 12])
def test_the_slice_and_the_spot_that_a_known_network_looks_at_are_found_in_the_second_of_two_volumes(per_row):
    def brightest(images):
        return images.reshape(len(images) // per_row, -1).amax(dim=1, keepdim=True) / 100

    description = ModelDescription(
        classes=CLASSES,
        kind="score",
        rule="rounded_mean",
        cuts=None,
        preprocessing={"height": 12, "width": 12, "depth": 12},
        appearance=Appearance(),
        files_per_case=(2, 2),
        images_per_row=per_row,
    )
    programs = map(taking_arrays, [brightest, lambda rows: (rows.mean(dim=0), torch.ones(len(rows)) / len(rows))])
    volumes = np.zeros((2, 12, 12, 12), np.uint8)
    volumes[1, 8, 3, 9] = 250
    found = explain_case(Grader(description.model_dump(), description.copied_modules, *programs), list(volumes), 12)
    assert (found.order[0], peak_of(found.changes), found.shares.sum()) == (12 + 8, (3, 9), pytest.approx(1))
    assert found.ranks_alone[12 + 8] == pytest.approx(2.5) and found.changes.max() > 2 * per_row / 24


@pytest.mark.long
def test_a_3d_model_grades_and_recognises_a_volume_in_every_kind_of_file(empty_store, tmp_path, no_page):
    volumes = [noise(number) // 4 + np.int16(200 * (number % 3)) for number in range(48)]
    for number, voxels in enumerate(volumes[:42]):
        write_volume(f"own/{number % 3}/v{number}.nii.gz", voxels)
    dataset = {"format": "folder", "path": "own", "size": [4, 8, 8], "window": [400, 800]}
    model = model_of(tmp_path, empty_store, dataset, "tiny_3d", max_epochs=8, lr=0.01, batch_size=4, patience=None)
    for number, voxels in enumerate(volumes):
        write_volume(f"again/{number % 3}/v{number}{'.dcm' if number % 3 else ''}", voxels)
    with mock.patch.object(gzip, "GzipFile", wraps=gzip.GzipFile) as unzipping:
        own = ordsweep.evaluate(model, "own", metrics=["mae"], pictures=False)
    assert unzipping.call_count == 42, "each volume is read once"
    again = ordsweep.evaluate(model, "again", metrics=["mae"])
    by_number = [{Path(name).name.split(".")[0]: why for name, why in left_out(each).items()} for each in (own, again)]
    assert by_number[0] == by_number[1] and set(by_number[0].values()) == {"training", "validation"}
    answers = ordsweep.predict(model, ["own/0/v0.nii.gz", "again/0/v0", "own/1/v1.nii.gz", "again/1/v1.dcm"])
    assert answers.expected_rank[::2].tolist() == answers.expected_rank[1::2].tolist() and answers.error.isna().all()
    (row,) = ordsweep.explain(model, "again/0/v0", windows=2).itertuples()
    assert (row.file, row.label, len(pd.read_csv(row.shares))) == ("again/0/v0", answers.label[0], 4)


@pytest.mark.long
def test_a_model_of_features_names_the_tile_and_never_holds_all_the_slides(empty_store, tmp_path, monkeypatch, no_page):
    cases, labels, places = one_tells_features(n_cases=212, step=4)
    for number, (rows, label) in enumerate(zip(cases, labels, strict=True)):
        (folder := Path("own" if number < 200 else "new", str(label))).mkdir(parents=True, exist_ok=True)
        with h5py.File(folder / f"s{number}.h5", "w") as file:
            file["features"] = rows
    dataset = {"format": "folder", "path": "own", "features": True}
    model = model_of(tmp_path, empty_store, dataset, {"architecture": "none", "pool": "attention"})
    table = ordsweep.explain(model, [f"new/3/s{number}.h5" for number in (203, 207, 211)])
    assert table.position.tolist() == places[203::4].tolist() and table.peak_x.isna().all()
    for number in range(16):
        np.save(f"new/{labels[number]}/shuffled{number}.npy", cases[number][::-1])
    seen = left_out(ordsweep.evaluate(model, "own", metrics=["mae"]))
    expected = {name.replace("/s", "/shuffled").replace(".h5", ".npy"): why for name, why in seen.items()}
    assert left_out(ordsweep.evaluate(model, "new", metrics=["mae"])) == {
        name: why for name, why in expected.items() if Path("new", name).exists()
    }

    monkeypatch.setattr("orchestrator.models.image_files.BATCH_FULL_AT_BYTES", 2**20)
    for number in range(40):
        Path("many", str(number % 2)).mkdir(parents=True, exist_ok=True)
        np.save(f"many/{number % 2}/{number}.npy", np.tile(cases[-1] + number, (400, 1)))  # 1 MB
    grader, intake = load_grader(model), ModelDescription.read(model).intake
    many = read_labelled("many", None, intake, Path("cache")).sets
    tracemalloc.start()
    answers, (_, account) = ordsweep.predict(model, "many"), grade_sets(many, grader, SeenImages(), StudyPatients())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert answers.error.isna().sum() == account.reason.isna().sum() == 40 and peak < 20 * 2**20
