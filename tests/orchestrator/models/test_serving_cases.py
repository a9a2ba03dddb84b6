"""Models of cases, volumes and features give the study's answers: loaded, over HTTP without ordsweep, and in ONNX."""

import base64
import io
import json
import os
import re
import shutil
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import h5py
import nibabel
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
import yaml
from mlflow.exceptions import MlflowException
from mlflow.pyfunc import load_model
from PIL import Image

import ordsweep
from analysis.scoring.appearance import Appearance
from analysis.scoring.decisions import Outputs
from analysis.studies.sweep_parts import with_names
from orchestrator.lanes.processes import kill_session
from orchestrator.models.description import ModelDescription
from orchestrator.models.exported_program import example_images
from orchestrator.models.grader import Grader, taking_arrays
from orchestrator.models.onnx_model import convert_to_onnx
from orchestrator.models.served_model import ServedModel
from orchestrator.store.packed_datasets import open_sweep
from tests.lanes import lanes_in_this_process
from tests.orchestrator.models.onnx_folders import assert_same_answers, call_the_graph
from tests.orchestrator.models.test_deployment import environment_with_only
from tests.support import (
    FROZEN_TINY,
    files_holding,
    free_port,
    is_listening,
    record_without_ray,
    small_sweep,
    trial_for,
    wait_until,
)
from trainables.training.ensemble import Ensemble
from trainables.training.network import Network

POOLS = ["mean", "max", "attention", "worst"]
SIDE, DEPTH, WIDTH = 8, 4, 12


def as_file(pixels, kind="PNG"):
    Image.fromarray(pixels).save(file := io.BytesIO(), kind)
    return file.getvalue()


def noise(random, *shape):
    return random.integers(0, 256, shape, dtype=np.uint8)


def network_of(pool, architecture="tiny", size=(SIDE, SIDE), method="nominal", split=0):
    trial = trial_for(None, architecture, method, split).model_copy(update={"pool": pool})
    return Network(trial, 3, size).eval()


def describe(files_per_case=(1, 200), images_per_row=1, kind="distribution", **settings):
    return ModelDescription(
        classes=["a", "b", "c"],
        kind=kind,
        rule="rounded_mean",
        cuts=None,
        preprocessing={"height": SIDE, "width": SIDE} | settings,
        appearance=Appearance(),
        files_per_case=files_per_case,
        images_per_row=images_per_row,
    )


def serve(network, description):
    """The served code around a network that has not been exported. Also return the sizes of the trunk's chunks."""
    chunks = []

    def trunk(images):
        chunks.append(len(images))
        return network.features(images)

    programs = map(taking_arrays, (trunk, lambda rows: (network.grade(rows), network.shares(rows))))
    model = ServedModel()
    model._grader = Grader(description.model_dump(), description.copied_modules, *programs)
    return (lambda **columns: model.predict(None, pd.DataFrame(columns))), chunks


def probabilities_of(network, images):
    with torch.no_grad():
        return network(torch.from_numpy(images)).exp().numpy()[0]


@pytest.mark.parametrize("pool", POOLS)
def test_a_case_gets_the_same_answer_in_any_order_and_company_and_goes_through_the_trunk_in_chunks(pool):
    random, network = np.random.default_rng(POOLS.index(pool)), network_of(pool)
    predict, chunks = serve(network, describe())
    sizes = {"007": 1, "7": 150, **{f"é{number}": random.integers(1, 9) for number in range(5)}}
    cases = {name: noise(random, size, SIDE, SIDE, 3) // random.integers(1, 5) for name, size in sizes.items()}
    cases = {name: images.astype(np.uint8) for name, images in cases.items()}
    rows = [(name, as_file(pixels)) for name, images in cases.items() for pixels in images]
    names, files = zip(*(rows[row] for row in random.permutation(len(rows))), strict=True)
    table = predict(case=names, image=files)
    assert table.case.tolist() == list(dict.fromkeys(names)) and table.warning.isna().all()
    assert np.allclose(
        table.filter(like="p_"), [probabilities_of(network, cases[name]) for name in table.case], 0, 1e-6
    )
    assert (max(chunks), sum(chunks)) == (64, len(rows))


def test_lists_in_a_request_are_the_files_of_its_cases():
    random, (predict, _) = np.random.default_rng(0), serve(network_of("mean"), describe())
    a, b, c = (as_file(noise(random, SIDE, SIDE, 3)) for _ in range(3))
    expected = predict(case=["x", "x", "y"], image=[a, b, c])
    pd.testing.assert_frame_equal(predict(case=["x", "y"], image=[[a, b], [c]]), expected)
    pd.testing.assert_frame_equal(predict(case=[["x", "x", "y"]], image=[[a, b, c]]), expected)
    assert predict(case=["x", "y"], image=[[], [c]]).error.notna().tolist() == [True, False]
    with pytest.raises(MlflowException, match="same length"):
        predict(case=[["x", "y"]], image=[[a, b, c]])
    for name in (None, np.nan, "", " ", 7):
        with pytest.raises(MlflowException, match="file 2 needs the name of its `case`"):
            predict(case=["x", name], image=[a, b])


def test_a_bad_file_fails_its_own_case_and_an_unusual_case_is_marked(monkeypatch):
    network, good = network_of("mean"), noise(np.random.default_rng(0), SIDE, SIDE, 3)
    predict, _ = serve(network, describe(files_per_case=(2, 3)))
    monkeypatch.setattr("trainables.data.preprocessing.MAX_CASE_BYTES", 5 * good.nbytes)
    file, white, padded = as_file(good), np.full_like(good, 255), as_file(np.full((2, SIDE, 3), 200, np.uint8))
    cases = {
        "sound": [file, file],
        "one is blank": [file, as_file(white)],
        "few": [file],
        "many": [file] * 4,
        "damaged": [file, file[:40], file],
        "all are blank": [padded, as_file(white)],
        "too large": [file] * 6,
    }
    table = predict(case=list(cases), image=list(cases.values())).set_index("case")
    assert table.label.notna().tolist() == table.error.isna().tolist() == [True] * 4 + [False] * 3
    assert table.warning.dropna().index.tolist() == ["few", "many"]
    assert table.error["damaged"].startswith("file 2 ") and "limit" in table.error["too large"]
    # The study's network saw a blank tile as it is, so the served one must too.
    found = table.filter(like="p_").loc["one is blank"].astype(float)
    assert np.allclose(found, probabilities_of(network, np.stack([good, white])), 0, 1e-6)


def test_a_series_is_one_volume_and_its_slices_are_never_graded_alone(real_data):
    slices = [path.read_bytes() for path in sorted((real_data / "series/good").iterdir())]
    network = network_of("mean", "tiny_3d", (24, SIDE, SIDE))
    predict, chunks = serve(network, describe((1, 3), images_per_row=24, depth=24))
    twin = (real_data / "series/good.nii.gz").read_bytes()
    table = predict(
        case=["series"] * 4 + ["twin"] + ["loose"] * 4 + ["three"] * 9,
        image=[*slices[::-1], twin, *slices, *slices, twin, *slices],
        series=["s"] * 4 + [None] * 5 + ["s"] * 4 + [None] + ["t"] * 4,
    )
    assert table.error.notna().tolist() == [False, False, True, False]
    assert np.ptp(table.filter(like="p_").dropna().to_numpy(float), axis=0).max() < 1e-6
    assert chunks == [24, 24, 48, 24], "a chunk holds whole volumes"


def test_a_volume_of_one_value_gets_no_grade_although_it_is_padded():
    voxels = np.full((2, 8, 4, 4), 100, np.int16)
    voxels[1, -1, -1, -1] = 0
    files = [nibabel.Nifti1Image(each, np.eye(4)).to_bytes() for each in voxels]
    predict, _ = serve(network_of("mean"), describe(depth=DEPTH, window=(0, 400)))
    assert predict(case=["blank", "not"], image=files).error.fillna("").tolist() == ["the case is blank", ""]


def test_a_file_that_needs_a_missing_library_says_so(monkeypatch):
    description = describe(features=4)
    grader = Grader(description.model_dump(), description.copied_modules, None, print)
    torch.save(torch.ones(3, 4), file := io.BytesIO())
    monkeypatch.setitem(sys.modules, "torch", None)
    (row,) = grader.grade([[file.getvalue()]])
    assert row["error"] == "file 1 of the case can be read only with torch, which is not installed"


def test_features_of_another_encoder_or_scale_are_unfamiliar():
    random = np.random.default_rng(0)
    ours, theirs = random.normal(size=(2, 384))

    def slide(centre, n_tiles):
        return (centre + random.normal(0, 0.5, 384) + random.normal(size=(n_tiles, 384))).astype(np.float32)

    appearance = Appearance.fit(slide(ours, 12) for _ in range(200))
    assert sum(appearance.warning(slide(ours, random.integers(12, 300))) is not None for _ in range(100)) <= 1
    for rows in (slide(theirs, 100), slide(ours, 100) / 20, np.zeros((5, 384), np.float32)):
        assert "unlike" in appearance.warning(rows)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["nominal", "obd", "regression"])
@pytest.mark.parametrize("pool", POOLS)
def test_onnx_pools_any_number_of_images(pool, method):
    members = [network_of(pool, method=method, split=split) for split in range(2)]
    network = Ensemble(members).eval() if method == "obd" else members[0]
    description = describe(kind=members[0].head.kind)
    session = onnxruntime.InferenceSession(convert_to_onnx(network, description)[0].SerializeToString())
    for count in (1, 2, 3, 70, 1000):
        pixels = example_images(count, description.settings)
        pixels[1:2] = 0
        with torch.no_grad():
            expected = Outputs(description.kind, network(pixels).numpy(), 3).expected_ranks
        assert np.allclose(session.run(["expected_rank"], {"pixels": pixels.numpy()})[0], expected, 0, 1e-5)
    labels, ranks = session.run(["label", "rank"], {"pixels": np.zeros((3, SIDE, SIDE, 3), np.uint8)})
    assert (labels.tolist(), ranks.tolist()) == ([""], [-1])


def write_file(kind, path, level, random):
    if kind == "pictures":
        path.with_suffix(".jpg").write_bytes(as_file(noise(random, 20, 30, 3) // 3 + np.uint8(60 * level), "JPEG"))
    elif kind == "volumes":
        voxels = random.normal(250 * level - 600, 100, (9, 10, 6)).astype(np.int16)
        nibabel.save(nibabel.Nifti1Image(voxels, np.diag([-1, 1, 2, 1])), path.with_suffix(".nii.gz"))
    else:
        with h5py.File(path.with_suffix(".h5"), "w") as file:
            file["features"] = random.normal(level, 1, (random.integers(1, 100), WIDTH)).astype(np.float32)


def write_cases(kind, surname, seed):
    """Write 48 cases of one to three files, and their labels."""
    random, rows = np.random.default_rng(seed), []
    for number in range(48):
        (folder := Path(f"files/{surname}{number}")).mkdir(parents=True)
        for position in range(1 + number // 3 % 3):
            write_file(kind, folder / str(position), number % 3 + random.uniform(0, 0.7), random)
        rows += [(path.relative_to("files").as_posix(), folder.name, number % 3) for path in folder.iterdir()]
    pd.DataFrame(rows, columns=["image", "case", "label"]).to_csv("labels.csv", index=False)


def study_of(kind, architecture, home, **changes):
    write_cases(kind, "Smith", seed=0)
    dataset = {"format": "table", "path": "labels.csv", "images": "files", "case_column": "case"} | {
        "pictures": {"size": SIDE},
        "volumes": {"size": [DEPTH, SIDE, SIDE], "spacing": [2, 1, 1], "window": [-300, 1000], "plane": "coronal"},
        "features": {"features": True},
    }[kind]
    training = {"max_epochs": 8, "lr": 0.02, "batch_size": 4, "patience": None}
    settings = {"methods": ["nominal"], "splits": {"count": 1}, "training": training, "keep_models": "all"} | changes
    sweep = small_sweep(datasets={"eyes": dataset}, architectures=[architecture], **settings)
    Path("sweep.yaml").write_text(yaml.safe_dump(sweep))
    return record_without_ray(sweep, home)[0]


def request_for(cases):
    rows = [(case, path.read_bytes()) for case in cases for path in Path("files", case).iterdir()]
    return pd.DataFrame(rows, columns=["case", "image"])


def answers_of_the_study(home, row):
    stored = open_sweep(home, "small")
    return with_names(stored, row, stored.scored_file, stored.decided(row, stored.scored_file))


def assert_as_in_the_study(table, study):
    assert (table.case.tolist(), table["rank"].tolist()) == (study.ids.tolist(), study.predicted.tolist())
    assert np.allclose(table.filter(like="p_"), study.probabilities, 0, 1e-4)


def program_in_card(folder):
    return re.search(r"```python\n(.*?)```", (folder / "MODEL_CARD.md").read_text(), re.S)[1]


@pytest.mark.parametrize(
    ("kind", "architecture", "needs"),
    [
        pytest.param("pictures", FROZEN_TINY | {"pool": "attention"}, set(), marks=pytest.mark.long),
        pytest.param("volumes", "tiny_3d", {"nibabel"}, marks=pytest.mark.long),
        pytest.param("features", {"name": "none", "pool": "worst"}, {"h5py"}, marks=pytest.mark.long),
        pytest.param("pictures", {"name": "tiny", "pool": "worst"}, set(), marks=pytest.mark.slow),
        pytest.param("volumes", {"name": "tiny", "pool": "max"}, {"nibabel"}, marks=pytest.mark.slow),
    ],
)
def test_a_registered_model_gives_the_studys_answers_from_raw_files(home, kind, architecture, needs):
    study = answers_of_the_study(home, study_of(kind, architecture, home).rows[0])
    (model,) = ordsweep.register("small")
    served = load_model(str(folder := ordsweep.export(model.uri)))
    assert_as_in_the_study(table := served.predict(request_for(study.ids)), study)
    assert table.warning.notna().sum() <= 1
    with pytest.raises(MlflowException, match=r"missing inputs.*case"):
        served.predict(request_for(study.ids)[["image"]])
    assert set(re.findall("nibabel|h5py|pydicom", (folder / "requirements.txt").read_text())) == needs
    assert files_holding("Smith", folder, home.database, home.artifacts) == []
    card = (folder / "MODEL_CARD.md").read_text()
    assert "1 to 3 files" in card and "images" not in card and "The dataset has 48 cases" in card

    shutil.copytree(Path("files", study.ids[0]), folder.parent / "one-case")
    program = program_in_card(folder).replace(model.uri, folder.name)
    exec(program, variables := {})
    assert variables["answers"].expected_rank.tolist() == pytest.approx([table.expected_rank[0]])

    converted = ordsweep.export(model.uri, onnx=True)
    assert_same_answers(load_model(str(converted)).predict(request_for(study.ids)), table)
    by_size = {len(request_for([case])): row for row, case in enumerate(study.ids)}
    assert len(by_size) > 1
    for row in by_size.values():
        found = call_the_graph(converted, files=request_for([study.ids[row]]).image.tolist())
        assert np.allclose(found.probabilities, study.probabilities[[row]], 0, 1e-4)
        assert found.rank.tolist() == [study.predicted[row]]
        assert [str(found.answers.low[0]), str(found.answers.high[0])] == [table.grade_low[row], table.grade_high[row]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "architecture"),
    [("pictures", FROZEN_TINY | {"pool": "attention"}), ("volumes", "tiny_3d"), ("features", "none")],
)
def test_an_ensemble_of_cases_serves_the_mean_of_its_members_also_when_it_is_rebuilt(
    home, kind, architecture, monkeypatch
):
    plan, request = study_of(kind, architecture, home, splits={"count": 2}), request_for(["Smith4", "Smith8"])

    def served(model, **options):
        return load_model(str(ordsweep.export(model.uri, **options))).predict(request).filter(like="p_")

    expected = np.mean([served(*ordsweep.register("small", run=row.trial_id)) for row in plan.rows], axis=0)
    (ensemble,) = ordsweep.register("small", ensemble=True)
    assert np.allclose(served(ensemble), expected, 0, 1e-5)
    assert np.allclose(served(ensemble, onnx=True), expected, 0, 1e-4)
    monkeypatch.setattr("orchestrator.commands.export.installed_version", lambda _: "99")
    assert np.allclose(served(ensemble, out="rebuilt"), expected, 0, 1e-5)
    assert ModelDescription.read(Path("rebuilt")).torch == "99"


@pytest.mark.slow
def test_a_run_of_cases_is_trained_again_and_calibrated_on_other_cases(home):
    plan = study_of("pictures", {"name": "tiny", "pool": "attention"}, home, keep_models="none")
    study = answers_of_the_study(home, plan.rows[0])
    with pytest.raises(ordsweep.InputError, match="--retrain"):
        ordsweep.register("small")
    with lanes_in_this_process():
        ordsweep.run("sweep.yaml", retrain=plan.rows[0].trial_id)
    write_cases("pictures", "Jones", seed=1)
    (model,) = ordsweep.register("small", calibrate_on="sweep.yaml", refer_from=1)
    folder = ordsweep.export(model.uri)
    assert_as_in_the_study(load_model(str(folder)).predict(request_for(study.ids)), study)
    assert ModelDescription.read(folder).calibration.counts == [16, 16, 16]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "architecture"),
    [("pictures", {"name": "tiny", "pool": "attention"}), ("volumes", "tiny"), ("features", "none")],
)
def test_a_server_without_ordsweep_gives_the_studys_answers(home, kind, architecture):
    study = answers_of_the_study(home, study_of(kind, architecture, home).rows[0])
    folder = ordsweep.export(ordsweep.register("small")[0].uri)
    python = environment_with_only((folder / "requirements.txt").read_text().split(), Path("venv").absolute())
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    environment["PATH"] = f"{python.parent}:/usr/bin:/bin"
    assert subprocess.run([python, "-c", "import trainables"], env=environment, capture_output=True).returncode
    (python.parent / "uvicorn").write_text(f'#!/bin/sh\nexec {python} -m uvicorn "$@"\n')
    (python.parent / "uvicorn").chmod(0o755)
    port, files = free_port(), request_for(study.ids)
    files["image"] = [base64.b64encode(file).decode() for file in files.image]

    def post(body):
        content, kind = (body, "text/csv") if isinstance(body, str) else (json.dumps(body), "application/json")
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/invocations", content.encode(), {"Content-Type": kind}
        )
        with urllib.request.urlopen(request) as response:
            return pd.DataFrame(json.load(response, parse_constant=pytest.fail)["predictions"])

    command = [python, "-m", "mlflow", "models", "serve", "-m", folder, "--port", str(port), "--env-manager", "local"]
    with subprocess.Popen(command, env=environment, start_new_session=True) as server:
        try:
            wait_until(lambda: is_listening(port) or server.poll())
            for body in (
                files.to_csv(index=False),
                {"dataframe_records": files.to_dict("records")},
                {"dataframe_split": files.to_dict("split")},
                {"inputs": files.to_dict("list")},
                {"instances": files.to_dict("records")},
                {"dataframe_records": files.groupby("case", sort=False).agg(list).reset_index().to_dict("records")},
            ):
                assert_as_in_the_study(post(body), study)
            numbered = files[:3].assign(case=["007", "7", "7.0"])
            assert post(numbered.to_csv(index=False)).case.tolist() == ["007", "7", "7.0"]
            assert post({"dataframe_records": numbered.to_dict("records")}).case.tolist() == ["007", "7", "7.0"]
            assert post(json.loads((folder / "serving_input_example.json").read_text())).label.notna().all()
            for unclear in (files[["image"]], files.assign(case=files.case.mask(files.index == 1))):
                with pytest.raises(urllib.error.HTTPError, match="400"):
                    post(unclear.to_csv(index=False))
        finally:
            kill_session(server.pid)
