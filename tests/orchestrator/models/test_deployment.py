"""Somebody who has never installed ordsweep serves a model of real photographs."""

import base64
import json
import os
import re
import subprocess
import sys
import urllib.request
from importlib import metadata
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from packaging.requirements import Requirement
from PIL import Image

import ordsweep
from analysis.stored.runs import StoredSweep
from orchestrator.lanes.processes import kill_session
from orchestrator.models.model_location import open_model_folder
from orchestrator.store.home import Home
from orchestrator.store.packed_datasets import find_samples
from tests.orchestrator.models.onnx_folders import assert_same_answers
from tests.support import (
    CHECKOUT,
    DINOV2,
    free_port,
    is_listening,
    own_network,
    record_without_ray,
    small_sweep,
    wait_until,
)

URI = "models:/small-leaves@champion"
PREDICT_SCRIPT = f"""
import importlib.util, pathlib, sys, mlflow, pandas
assert not any(map(importlib.util.find_spec, ["ordsweep", "trainables", "analysis", "ray", "torchvision", "timm"]))
images = pandas.DataFrame({{"image": [pathlib.Path(name).read_bytes() for name in sys.argv[1:]]}})
mlflow.pyfunc.load_model("{URI}").predict(images).to_json("answers.json", orient="records")
"""
PREPROCESS_SCRIPT = """
import json, pathlib, sys, numpy, preprocessing
settings = preprocessing.Preprocessing(**json.load(open("preprocessing.json"))["settings"])
numpy.save("pixels", [preprocessing.prepare(pathlib.Path(name).read_bytes(), settings) for name in sys.argv[1:]])
"""


def environment_with_only(requirements, folder):
    """Create a virtual environment with only these packages and their dependencies, and return its Python.

    The packages are linked from the current environment, because installing them again would take gigabytes.
    """
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    packages, waiting, seen = next(folder.glob("lib/*/site-packages")), list(map(Requirement, requirements)), set()
    while waiting:
        if (key := str(requirement := waiting.pop())) in seen:
            continue
        seen.add(key)
        distribution = metadata.distribution(requirement.name)
        assert requirement.specifier.contains(distribution.version, prereleases=True)
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(distribution.locate_file(top))
        for needed in map(Requirement, distribution.requires or []):
            if not needed.marker or any(
                needed.marker.evaluate({"extra": extra}) for extra in {"", *requirement.extras}
            ):
                waiting.append(needed)
    return folder / "bin/python"


@pytest.mark.slow
@pytest.mark.parametrize("frozen", [False, True])
def test_bracols_photographs_get_the_studys_answers_in_python_over_http_and_in_onnx(
    home, real_data, aws, monkeypatch, request, frozen
):
    aws.client("s3").create_bucket(Bucket="bucket")
    monkeypatch.setenv("ORDSWEEP_STORAGE", "s3://bucket")
    leaves = {"path": str(real_data / "bracol/dataset-full.csv"), "images": str(real_data / "bracol/leaf")}
    leaves |= {"format": "table", "image_column": "id", "label_column": "severity", "size": [32, 64]}
    training = {"max_epochs": 3, "lr": 1e-3}
    sweep = small_sweep(datasets={"leaves": leaves}, architectures=["resnet18"], methods=["obd"], splits={"count": 1})
    if frozen:
        request.getfixturevalue("model_hub")
        leaves["size"], sweep["architectures"], training = [28, 56], [{"name": DINOV2, "frozen": True}], {}
    plan, _ = record_without_ray(sweep | {"training": training}, Home())
    (model,) = ordsweep.register("small", refer_from=2, alias="champion")
    assert home.client().get_model_version(model.name, "1").source.startswith("s3://")
    stored = StoredSweep(home.client(), "small")
    study, classes = stored.decided(plan.rows[0], stored.scored_file), plan.datasets["leaves"].classes
    rows = np.load(stored.client.download_artifacts(model.run_id, "test_outputs.npz", "."))["ids"]
    ids = np.array(find_samples(Home(), stored.plan.datasets["leaves"].fingerprint).ids)[rows]
    files = [real_data / f"bracol/leaf/{Path(name).stem}.jpg" for name in ids]
    assert len(files) > 300

    def assert_as_in_the_study(labels, probabilities):
        assert list(labels) == [classes[rank] for rank in study.predicted]
        assert np.abs(np.asarray(probabilities) - study.probabilities).max() < 1e-4

    with open_model_folder(URI, Home(), None) as (registered, _):
        requirements = (registered / "requirements.txt").read_text().split()
    assert "boto3" in requirements and "boto3" not in (ordsweep.export(URI) / "conda.yaml").read_text()
    python = environment_with_only(requirements, Path("venv").absolute())
    clean_environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    clean_environment |= {"MLFLOW_TRACKING_URI": home.tracking_uri, "PATH": f"{python.parent}:/usr/bin:/bin"}
    subprocess.run([python, "-c", PREDICT_SCRIPT, *files], env=clean_environment, check=True)
    table = pd.read_json("answers.json", dtype={"label": str})
    assert_as_in_the_study(table.label, table.filter(like="p_"))
    assert table.warning.notna().mean() < 0.02

    def post_images(images):
        body = json.dumps({"dataframe_records": [{"image": image} for image in images]}).encode()
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/invocations", body, {"Content-Type": "application/json"}
        )
        with urllib.request.urlopen(request) as response:
            return pd.DataFrame(json.load(response, parse_constant=pytest.fail)["predictions"])

    port = free_port()
    (python.parent / "uvicorn").write_text(f'#!/bin/sh\nexec {python} -m uvicorn "$@"\n')
    (python.parent / "uvicorn").chmod(0o755)
    serve = [python, "-m", "mlflow", "models", "serve", "-m", URI, "--port", str(port), "--env-manager", "local"]
    with subprocess.Popen(serve, env=clean_environment, start_new_session=True) as server:
        try:
            wait_until(lambda: is_listening(port) or server.poll())
            texts = [base64.b64encode(file.read_bytes()).decode() for file in files]
            mixed = post_images([texts[0], str(files[0]), f"file://{files[0]}", texts[1][:400], None])
            assert mixed.error.notna().tolist() == [False, True, True, True, True]
            assert mixed.refer.notna().tolist() == [True, False, False, False, False]
            table = post_images(texts)
            assert_as_in_the_study(table.label, table.filter(like="p_"))
            # The manual's command must take a photograph that is far longer than a command line may be.
            Image.fromarray(np.random.default_rng(0).integers(0, 256, (1500, 2000, 3), np.uint8)).save("eye.jpg")
            (command,) = re.findall(r"^.*eye\.jpg.*\n +curl .*$", (CHECKOUT / "docs/models.md").read_text(), re.M)
            answer = json.loads(subprocess.check_output(command.replace("5001", str(port)), shell=True))
            assert [row["label"] for row in answer["predictions"]] == ordsweep.predict(URI, "eye.jpg").label.tolist()
        finally:
            kill_session(server.pid)

    # The exported folder needs no store and no network.
    offline = [*own_network(), python, "-c", PREDICT_SCRIPT.replace(URI, f"{model.name}-1"), *files[:8]]
    subprocess.run(offline, env=clean_environment | {"HOME": str(Path.cwd())}, check=True)
    assert pd.read_json("answers.json", dtype={"label": str}).label.tolist() == table.label[:8].tolist()

    folder = ordsweep.export(URI, onnx=True)
    subprocess.run([python, "-c", PREPROCESS_SCRIPT, *files], env=clean_environment, cwd=folder, check=True)
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    assert_as_in_the_study(*session.run(["label", "probabilities"], {"pixels": np.load(folder / "pixels.npy")}))


@pytest.mark.slow
def test_the_onnx_folder_is_served_from_a_small_environment_without_torch(home):
    """This really installs the requirements. Those of DICOM make them the largest that a model of pictures has."""
    training = {"max_epochs": 8, "lr": 0.003, "batch_size": 16}
    eyes = {"format": "synthetic", "patients": 150}
    record_without_ray(
        small_sweep(datasets={"eyes": eyes}, methods=["obd"], splits={"count": 1}, training=training), home
    )
    original = ordsweep.export(ordsweep.register("small", refer_from="moderate", sensitivity=0.5)[0].uri)
    file = original / "artifacts/grader.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"has_dicom": True}))
    folder, venv = ordsweep.export(original, onnx=True), Path("venv").absolute()
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    environment |= {
        "PATH": f"{venv}/bin:/usr/bin:/bin",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_MODEL_CATALOG_URI": "",
    }
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    subprocess.run(["pip", "install", "--quiet", "-r", folder / "requirements.txt"], env=environment, check=True)
    megabytes = int(subprocess.check_output(["du", "-s", "--block-size=MB", venv], text=True).partition("MB")[0])
    print(f"The environment takes {megabytes} MB.")
    packages = " ".join(each.name for each in venv.glob("lib/*/site-packages/*"))
    assert megabytes < 700 and not re.search("torch|nvidia|boto|ordsweep", packages)

    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (4, 20, 30, 3), np.uint8)):
        Image.fromarray(pixels * (number > 0) // (number + 1)).save(f"{number}.png")
    files, port = sorted(Path().glob("?.png")), free_port()
    body = "\n".join(["image", *(base64.b64encode(file.read_bytes()).decode() for file in files)]).encode()
    serve = ["mlflow", "models", "serve", "-m", folder, "--port", str(port), "--env-manager", "local"]
    with subprocess.Popen(serve, env=environment, start_new_session=True) as server:
        try:
            wait_until(lambda: is_listening(port) or server.poll())
            request = urllib.request.Request(f"http://127.0.0.1:{port}/invocations", body, {"Content-Type": "text/csv"})
            with urllib.request.urlopen(request) as response:
                served = pd.DataFrame(json.load(response, parse_constant=pytest.fail)["predictions"])
        finally:
            kill_session(server.pid)
    expected = ordsweep.predict(original, files).drop(columns="file")
    assert served.error.notna().tolist() == [True, False, False, False] and "refer" in served
    assert_same_answers(served.astype(expected.dtypes).convert_dtypes(), expected.convert_dtypes())
