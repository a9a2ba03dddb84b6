import io
import re
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import safetensors.torch
import torch
import yaml
from mlflow.pyfunc import load_model
from PIL import Image
from sklearn.metrics import cohen_kappa_score, roc_auc_score

import ordsweep
from analysis.scoring.decisions import Outputs
from analysis.stored.outputs import TEST_FILE
from analysis.stored.runs import StoredSweep
from orchestrator.models.description import ModelDescription
from tests.lanes import lanes_in_this_process
from tests.support import FROZEN_TINY, record_without_ray, small_sweep
from trainables.training.ensemble import average_outputs

TRAINING = {"max_epochs": 8, "lr": 0.03, "batch_size": 8}


@pytest.fixture
def official():
    random, arrays = np.random.default_rng(0), {}
    for part, count in (("train", 20), ("val", 4), ("test", 15)):
        arrays[f"{part}_labels"] = labels = np.repeat(np.arange(3), count)
        level = (labels + random.normal(0, 0.5, len(labels))).clip(-1, 3)[:, None, None, None]
        arrays[f"{part}_images"] = (40 + 30 * level + random.integers(0, 80, (len(labels), 8, 8, 3))).astype(np.uint8)
    np.savez("eyes.npz", **arrays)
    return arrays


def sweep_of(architecture, method, **changes):
    settings = {"datasets": {"eyes": {"format": "npz", "path": "eyes.npz"}}, "splits": {"official": True, "folds": 3}}
    return small_sweep(architectures=[architecture], methods=[method], **({"training": TRAINING} | settings | changes))


def own_kappa_on(card):
    return float(re.search(r"own scores\n\n[^#]*?kappa \| (\S+)", card)[1])


def as_files(images):
    files = [io.BytesIO() for _ in images]
    for file, image in zip(files, images, strict=True):
        Image.fromarray(image).save(file, "PNG")
    return pd.DataFrame({"image": [file.getvalue() for file in files]})


@pytest.mark.parametrize("kind", ["distribution", "exceedance", "score"])
def test_probabilities_are_averaged(kind):
    raw = 8 * torch.randn(3, 20, 4, generator=torch.Generator().manual_seed(0))
    raw = {"distribution": raw.log_softmax(dim=2), "exceedance": raw, "score": raw[..., 0]}[kind]
    measure = {"distribution": "probabilities", "exceedance": "exceedances", "score": "expected_ranks"}[kind]
    *members, averaged = (
        getattr(Outputs(kind, each.numpy(), 4), measure) for each in [*raw, average_outputs(kind, raw)]
    )
    assert np.allclose(averaged, np.mean(members, axis=0), atol=1e-6)


@pytest.mark.parametrize("architecture", [FROZEN_TINY, pytest.param("tiny", marks=pytest.mark.long)])
def test_an_ensemble_serves_the_mean_of_its_members_and_its_card_scores_that_mean(
    home, official, architecture, no_page
):
    training = TRAINING | {"average_flips": "horizontal"}
    plan, _ = record_without_ray(sweep_of(architecture, "nominal", training=training, keep_models="all"), home)
    stored = StoredSweep(home.client(), "small")
    expected = np.mean([np.exp(stored.outputs(row, TEST_FILE).outputs) for row in plan.rows], axis=0)
    shutil.rmtree(home.datasets / "weights", ignore_errors=True)  # The sweep's artifacts have the trunk too.
    (model,) = ordsweep.register("small", ensemble=True)
    assert (model.trial.endswith("ensemble of 3 splits"), ordsweep.register("small", ensemble=True)[0].is_new) == (
        True,
        False,
    )

    folder = ordsweep.export(model.uri)
    served = load_model(str(folder)).predict(as_files(official["test_images"]))
    session = onnxruntime.InferenceSession(ordsweep.export(model.uri, onnx=True) / "model.onnx")
    for found in (served.filter(like="p_"), *session.run(["probabilities"], {"pixels": official["test_images"]})):
        assert np.allclose(found, expected, atol=1e-4)
    kappa = cohen_kappa_score(official["test_labels"], expected.argmax(axis=1), weights="quadratic")
    card = (folder / "MODEL_CARD.md").read_text()
    assert own_kappa_on(card) == pytest.approx(kappa, abs=0.0051) and model.test_scores["qwk"][
        "value"
    ] == pytest.approx(kappa)
    trunks = [
        name for name in safetensors.torch.load_file(folder / "artifacts/weights.safetensors") if "trunk.0.w" in name
    ]
    assert len(trunks) == (3 if architecture == "tiny" else 1)

    evaluation = ordsweep.evaluate(model.uri, "eyes.npz")
    assert len(evaluation.tables["left_out"]) == 72
    assert evaluation.tables["estimates"].query("metric == 'qwk'").value.item() == pytest.approx(kappa)


def test_a_sweep_can_register_an_ensemble_and_print_its_scores(cli, home, official, no_page):
    Path("sweep.yaml").write_text(yaml.safe_dump(sweep_of(FROZEN_TINY, "nominal", register="ensemble")))
    with lanes_in_this_process():
        status, output, _ = cli("run", "sweep.yaml")
        (model,) = ordsweep.run("sweep.yaml").models
    stored = StoredSweep(home.client(), "small")
    mean = np.mean([np.exp(stored.outputs(row, TEST_FILE).outputs) for row in stored.plan.trials], axis=0)
    expected = {
        "qwk": cohen_kappa_score(official["test_labels"], mean.argmax(axis=1), weights="quadratic"),
        "auc": roc_auc_score(official["test_labels"], mean, multi_class="ovr"),
        "ccr": np.mean(official["test_labels"] == mean.argmax(axis=1)),
    }
    assert (status, model.is_new) == (0, False)
    for metric, value in expected.items():
        score = model.test_scores[metric]
        assert score["low"] < score["value"] == pytest.approx(value)
        assert f"{metric}  {value:.4f} ({score['low']:.4f} to {score['high']:.4f})" in output
    (single,) = ordsweep.register("small")
    kappa = stored.client.get_run(single.run_id).data.metrics["test_qwk"]
    card = (ordsweep.export(single.uri) / "MODEL_CARD.md").read_text()
    assert (single.version, single.test_scores) == (2, {})
    assert own_kappa_on(card) == pytest.approx(kappa, abs=0.0051)


def test_an_ensemble_of_cross_validation_is_given_no_score_on_its_own_dataset(home, official):
    method, splits = {"name": "obd", "rule": "cut_points"}, {"folds": 3, "official": False}
    record_without_ray(sweep_of("tiny", method, splits=splits, keep_models="all"), home)
    (model,) = ordsweep.register("small", ensemble=True, refer_from=1)
    card = ((folder := ordsweep.export(model.uri)) / "MODEL_CARD.md").read_text()
    assert model.test_scores == {}
    assert ModelDescription.read(folder).calibration.temperature == 1, "its members' temperature would not suit it"
    assert "cannot score this ensemble" in card and "| " not in card and "no test images on which" in card
    with pytest.raises(ordsweep.InputError, match=r"no image is left to score.* of the model's training part"):
        ordsweep.evaluate(model.uri, "eyes.npz")


def test_an_ensemble_needs_several_runs_with_their_weights(home, official):
    record_without_ray(sweep_of("tiny", "nominal"), home, only=slice(1))
    with pytest.raises(ordsweep.InputError, match="two or more runs"):
        ordsweep.register("small", ensemble=True)
    record_without_ray(sweep_of("tiny", "nominal"), home)
    with pytest.raises(ordsweep.InputError, match=r"(?s)2 of the ensemble's 3 runs.*--retrain.*--retrain"):
        ordsweep.register("small", ensemble=True)
