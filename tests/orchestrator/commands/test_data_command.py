import json
import shutil
from itertools import groupby
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import pytest
import yaml
from PIL import Image

import ordsweep
from orchestrator.sweep.bundled import bundled_sweeps
from tests.public_data import write_adience, write_kaggle
from tests.support import free_port, ordsweep_process, record_without_ray, small_sweep, write_image


def write_sweep(dataset, **changes):
    Path("sweep.yaml").write_text(yaml.safe_dump(small_sweep(datasets={"d": dataset}, **changes)))
    return "sweep.yaml"


def test_a_dataset_is_described(cli):
    for number in range(40):
        write_image(f"photos/{number}.png", seed=number % 39)
    rows = [f"{number},{number // 2 % 2},p{number // 2}" for number in range(40)]
    Path("labels.csv").write_text("\n".join(["image,label,who", *rows, "blurred,,p0", "gone,1,p1"]))
    dataset = {"format": "table", "path": "labels.csv", "group_column": "who", "size": 8, "skip_unreadable": True}
    description = json.loads(cli("data", write_sweep(dataset), "--json")[1])["d"]
    assert (
        description.items()
        >= {"images": 40, "classes": ["0", "1"], "counts": [20, 20], "groups": 20, "dropped": 2}.items()
    )
    assert (description["duplicates"], description["group_leak"], description["duplicate_leak"]) == (
        [{"0": "0", "39": "1"}],
        0,
        0,
    )

    first_tile = np.asarray(Image.open(description["contact_sheet"]))[22:134:14, 4:116:14]
    pixels = np.fromfile(Path("ordsweep-runs/datasets", description["fingerprint"], "images.uint8"), np.uint8)
    assert np.array_equal(first_tile.ravel(), pixels[: 8 * 8 * 3])

    text = cli("data", "sweep.yaml")[1]
    assert "1 x no grade: labels.csv, row 42" in text
    assert "0 (class 0), 39 (class 1)" in text
    assert "the only set of identical images has different grades (0 = 39)" in cli("plan", "sweep.yaml")[2]


def greys_on_sheet(path, line):
    """Return the grey of each square tile in a line of the first class, with a list for each case."""
    middle = np.asarray(Image.open(path))[22 + 56 + 124 * line, :, 0]
    cases = [[]]
    for grey, run in groupby(middle.tolist()):
        if grey != 255:
            cases[-1].append(grey)
        elif len(list(run)) > 1 and cases[-1]:
            cases.append([])
    return cases[:-1]


def test_the_views_of_a_case_are_counted_and_drawn_side_by_side(cli):
    sizes, rows = [3, 1, 2, 3, 3, 2, 3, 3], ["image,label,eye"]
    for case, size in enumerate(sizes):
        for view in reversed(range(size)):
            Image.new("L", (8, 8), 10 * case + view).save(f"{case}-{view}.png")
            rows.append(f"{case}-{view}.png,{case // 4},eye{case}")
    Path("labels.csv").write_text("\n".join(rows))
    sweep = write_sweep({"format": "table", "path": "labels.csv", "case_column": "eye", "size": 8})
    description = ordsweep.data(sweep)["d"]
    assert (description.images, description.counts, description.size) == (8, [4, 4], [8, 8])
    assert description.images_per_case == {"fewest": 1, "median": 3, "most": 3, "total": 20}
    assert greys_on_sheet(description.contact_sheet, line=0) == [[0, 1, 2], [10], [20, 21]]
    assert greys_on_sheet(description.contact_sheet, line=1) == [[30, 31, 32]]
    assert "d: 8 cases at 8 x 8 pixels" in (text := cli("data", sweep)[1])
    assert "20 images: 1 to 3 in a case" in text


def test_ten_slices_of_a_volume_are_drawn_in_order(cli):
    for number in range(4):
        voxels = np.broadcast_to(10 * np.arange(19, dtype=np.int16) + number, (8, 8, 19))
        nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), f"{number}.nii.gz")
    Path("labels.csv").write_text("image,label\n" + "".join(f"{number}.nii.gz,{number // 2}\n" for number in range(4)))
    sweep = write_sweep({"format": "table", "path": "labels.csv", "size": [19, 8, 8], "window": [127.5, 255]})
    description = ordsweep.data(sweep)["d"]
    assert (description.size, description.images_per_case["total"]) == ([19, 8, 8], 76)
    assert greys_on_sheet(description.contact_sheet, line=1) == [list(range(1, 190, 20))]
    assert "76 slices: 19 in each case" in cli("data", sweep)[1]


def test_features_are_described_without_a_sheet(cli):
    for number in range(4):
        np.save(f"{number}.npy", np.random.default_rng(number).normal(size=(10 + number, 6)))
    Path("labels.csv").write_text("image,label\n" + "".join(f"{number}.npy,{number // 2}\n" for number in range(4)))
    sweep = write_sweep({"format": "table", "path": "labels.csv", "features": True})
    assert ordsweep.data(sweep, labels_only=True)["d"].images_per_case is None
    description = ordsweep.data(sweep)["d"]
    assert (description.features, description.size, description.contact_sheet) == (6, [], None)
    assert description.images_per_case == {"fewest": 10, "median": 11, "most": 13, "total": 46}
    assert "4 cases with 6 features for each tile" in cli("data", sweep)[1]


def test_repeated_splits_are_pointed_out_even_with_the_home_among_the_images():
    for number in range(6):
        Path(str(number % 2)).mkdir(exist_ok=True)
        Image.fromarray(np.full((8, 8), 4095 - number, np.uint16)).save(f"{number % 2}/{number}.png")
    dataset = {"format": "folder", "path": ".", "size": 8, "bits": 12}
    (repeated,) = ordsweep.data(small_sweep(datasets={"d": dataset}, splits={"count": 99}))["d"].warnings
    assert "different test parts is only 9" in repeated
    assert ordsweep.data(small_sweep(datasets={"d": dataset}, splits={"count": 1}))["d"].warnings == []


def test_splitting_by_image_shows_its_leak_from_the_labels_alone():
    sweep = small_sweep(datasets={"d": {"format": "synthetic", "patients": 2000}}, splits={"grouped": False})
    assert ordsweep.data(sweep, labels_only=True)["d"].group_leak == pytest.approx(0.8, abs=0.01)


def test_labels_only_needs_no_image_and_writes_nothing(cli):
    Path("labels.csv").write_text("image,label\na,0\nb,1\nc,2\nd,4")
    sweep = write_sweep({"format": "table", "path": "labels.csv", "images": "not here"})
    description = json.loads(cli("data", sweep, "--labels-only", "--json")[1])["d"]
    assert (description["counts"], description["groups"]) == ([1, 1, 1, 0, 1], None)
    assert "class '3' has no images" in description["warnings"][0]
    assert "too small to split" in description["warnings"][1]
    assert not Path("ordsweep-runs").exists()


def test_the_problems_of_all_datasets_are_listed_together(cli):
    Path("labels.csv").write_text("image,label\na,0\nb,1\nc,two")
    datasets = {"one": {"format": "table", "path": "labels.csv"}, "two": {"format": "folder", "path": "absent"}}
    Path("sweep.yaml").write_text(yaml.safe_dump(small_sweep(datasets=datasets)))
    status, _, error = cli("run", "sweep.yaml")
    assert status == 2
    assert all(text in error for text in ("row 4: the grade 'two'", "no image 'a'", "absent does not exist"))
    assert not Path("ordsweep-runs").exists()


def test_the_study_of_barbero_gomez_et_al_can_be_planned_without_its_data(cli):
    status, output, _ = cli("plan", "ecoc-2022")
    assert status == 0
    for text in ("960 planned", "retinopathy_solution.csv", "fold_0_data.txt", str(Path("data/adience").absolute())):
        assert text in output
    assert json.loads(cli("plan", "ecoc-2022", "--json")[1])["planned"] == 960
    assert cli("run", "ecoc-2022")[0] == 2
    assert not list(Path().iterdir())


@pytest.mark.parametrize("missing", ["labels.csv", "photos"])
def test_a_sweep_file_can_say_how_to_get_its_data(cli, missing):
    if missing == "photos":
        Path("labels.csv").write_text("image,label\n" + "".join(f"{n}.png,{n % 2}\n" for n in range(30)))
    dataset = {"format": "table", "path": "labels.csv", "images": "photos"}
    assert cli("plan", write_sweep(dataset))[0] == 2
    sweep = write_sweep(dataset | {"how_to_get": "Ask the clinic for {it}."})
    advice = f"{Path(missing).absolute()} does not exist.\nAsk the clinic for {{it}}."
    (planned, plan, _), (ran, _, error) = cli("plan", sweep), cli("run", sweep)
    assert (planned, ran) == (0, 2)
    assert advice in plan and advice in error


def test_the_retinamnist_sweep_offline(cli, real_data, monkeypatch):
    monkeypatch.setattr("urllib.request._opener", None)
    monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{free_port()}")  # A closed port simulates being offline.
    monkeypatch.setenv("no_proxy", "")
    status, _, error = cli("run", "retinamnist")
    assert status == 2
    assert f"save it as {Path('retinamnist.npz').absolute()}" in error
    shutil.copy(real_data / "retinamnist.npz", ".")
    assert ordsweep.data("retinamnist")["retinamnist"].counts == [714, 186, 326, 282, 92]


def test_the_study_of_beckham_and_pal_in_miniature(home):
    assert ordsweep.plan("squared-error-2016").planned == 14
    write_kaggle(Path("data/kaggle_dr"))
    sweep = yaml.safe_load(bundled_sweeps()["squared-error-2016"].read_text())
    sweep["datasets"]["retinopathy"]["size"], sweep["training"]["augment"]["crop"] = 20, 16
    sweep["training"]["max_epochs"], sweep["methods"][-1]["switch_epoch"] = 2, 1
    record_without_ray(sweep | {"keep_models": "none"}, home)
    report = ordsweep.report("squared-error-2016")
    runs = report.tables["runs"]
    assert (len(runs), set(runs.best_epoch), runs.diverged.any()) == (14, {2}, False)
    assert set(runs.method[runs.log_loss.isna()]) == {"learn_a", "learn_a_sigmoid"}
    assert any("validation images" in note for note in report.notes)


@pytest.mark.slow
def test_bracol_runs_from_its_csv_as_published(real_data):
    dataset = {"format": "table", "path": str(real_data / "bracol/dataset-full.csv"), "size": [32, 64]}
    dataset |= {"images": str(real_data / "bracol/leaf"), "image_column": "id", "label_column": "severity"}
    sweep = write_sweep(dataset, splits={"count": 2}, training={"lr": 3e-3, "batch_size": 32, "max_epochs": 10})
    assert ordsweep.data(sweep)["d"].counts == [274, 966, 345, 106, 56]
    assert (ordsweep.run(sweep).report.tables["runs"].qwk > 0.3).all()


@pytest.mark.slow
def test_the_study_of_barbero_gomez_et_al_in_miniature():
    write_kaggle(Path("data/kaggle_dr"))
    write_adience(Path("data/adience"))
    sweep = yaml.safe_load(bundled_sweeps()["ecoc-2022"].read_text())
    for dataset in sweep["datasets"].values():
        dataset["size"] = 32
    sweep["training"]["max_epochs"], sweep["splits"]["count"] = 1, 2
    Path("sweep.yaml").write_text(yaml.safe_dump(sweep))
    done = ordsweep_process("run", "sweep.yaml")
    assert done.returncode == 0, done.stderr
    runs = pd.read_csv("ordsweep-runs/reports/ecoc-2022/runs.csv")
    assert runs.groupby(["dataset", "architecture", "method"]).size().tolist() == [2] * 32
    assert len(list(Path("ordsweep-runs").rglob("weights.safetensors"))) == 32
    shutil.rmtree("ordsweep-runs")  # The weights take five gigabytes.
