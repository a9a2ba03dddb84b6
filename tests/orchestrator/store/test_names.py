"""The names of patients and images, and their attributes, stay with the dataset and in the CSV files on disk."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import ordsweep
from analysis.scoring.predictions import Predictions
from tests.support import files_holding, small_sweep

SECRETS = ["mrn-", "scan-of-", "1961-03-"]


def write_clinic(folder, n_patients, seed):
    """Two images of each patient, whose brightness gives the grade. Some labels are far off, and one file is empty."""
    random, rows = np.random.default_rng(seed), []
    Path(folder).mkdir()
    for number in range(2 * n_patients):
        patient, name = number // 2, f"scan-of-{number}.png"
        pixels = 40 + 70 * (patient % 3) + random.integers(0, 30, (8, 8, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(Path(folder, name))
        label = 2 if patient in (0, 30) else patient % 3
        rows.append((name, label, f"mrn-{folder}{patient}", f"1961-03-{1 + patient % 28:02}", "fm"[patient % 2]))
    Path(folder, "scan-of-3.png").write_bytes(b"")
    pd.DataFrame(rows, columns=["image", "label", "patient", "born", "sex"]).to_csv(f"{folder}/labels.csv", index=False)
    table = {"format": "table", "path": f"{folder}/labels.csv", "group_column": "patient"}
    return table | {"attributes": ["born", "sex"], "skip_unreadable": True, "exclude": ["scan-of-5.png"]}


@pytest.fixture
def sweep():
    eyes = write_clinic("eyes", 90, seed=0) | {"size": 8, "external": {"clinic": write_clinic("clinic", 12, seed=1)}}
    return small_sweep(
        datasets={"eyes": eyes},
        methods=["nominal"],
        splits={"folds": 2, "validation": 0.3},
        training={"max_epochs": 6, "lr": 0.01, "batch_size": 8},
        report={"subgroups": ["sex"], "metrics": ["qwk", "ms"]},
        register=True,
    )


def test_no_name_reaches_mlflow_a_model_or_the_page_and_the_csv_files_keep_them(sweep, home, lanes):
    summary = ordsweep.run(sweep)
    report = summary.report
    assert len(summary.models) == 1
    public = [home.artifacts, home.database, report.page, report.folder / "tables.tex"]
    assert [files_holding(secret, *public) for secret in SECRETS] == [[], [], []]

    given = pd.read_csv("eyes/labels.csv").assign(image=lambda table: table.image.str.removesuffix(".png"))
    written = pd.read_csv(report.folder / "predictions.csv").query("part == 'test'")
    both = written.merge(given, on="image")
    assert len(both) == len(written) == 178
    assert (
        both[["group", "label_x", "born_x"]].values.tolist() == both[["patient", "label_y", "born_y"]].values.tolist()
    )

    packed_order = sorted(written.image)
    errors = report.tables["worst_errors"].query("part == 'test'")
    assert len(errors) and [packed_order[number] for number in errors.number] == errors.image.tolist()
    for file in home.artifacts.rglob("test_outputs.npz"):
        outputs = Predictions.load(file)
        patients = given.set_index("image").patient[np.array(packed_order)[outputs.ids]]
        assert pd.factorize(outputs.patients)[0].tolist() == pd.factorize(patients)[0].tolist()


def test_clean_removes_attributes_that_the_sweep_has_dropped(sweep, home, lanes):
    ordsweep.run(sweep := sweep | {"register": False})
    for table in (sweep["datasets"]["eyes"], sweep["datasets"]["eyes"]["external"]["clinic"]):
        table["attributes"] = ["sex"]
    ordsweep.run(sweep)
    ordsweep.clean()
    assert files_holding("1961-03-", home.folder) == []
    assert set(ordsweep.report("small").tables["subgroups"].subgroup) == {"f", "m"}


def test_a_home_without_the_dataset_reports_by_number_until_it_is_packed_again(sweep, home, lanes):
    whole = ordsweep.run(sweep | {"register": False}).report
    shutil.rmtree(home.datasets)
    numbered = ordsweep.report("small", out="numbered")
    assert [files_holding(secret, numbered.folder) for secret in SECRETS] == [[], [], []]
    assert numbered.tables["subgroups"].empty and any("ordsweep data" in note for note in numbered.notes)
    kappas = (report.tables["estimates"].query("metric == 'qwk'") for report in (numbered, whole))
    pd.testing.assert_frame_equal(*kappas)

    ordsweep.data(sweep)
    again = ordsweep.report("small", out="again")
    for name in ("predictions.csv", "estimates.csv", "subgroups.csv"):
        assert (again.folder / name).read_text() == (whole.folder / name).read_text()
