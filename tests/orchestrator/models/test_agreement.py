"""The served program and the ONNX model give the same outputs that the study saved."""

import io
import itertools
import math
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import safetensors.torch
import torch
from mlflow.pyfunc import load_model
from PIL import Image

import ordsweep
from analysis.scoring.decisions import RULES, Outputs
from analysis.stored.runs import StoredSweep
from orchestrator.models.description import ModelDescription
from orchestrator.models.exported_program import export_program, export_programs, save_programs
from orchestrator.models.grader import Grader, torch_program
from orchestrator.models.onnx_model import Rule, convert_to_onnx
from tests.support import CHECKOUT, dataset_of, record_without_ray, small_sweep
from trainables.methods.heads import HEADS, CumulativeLink
from trainables.networks.backbones import Backbone
from trainables.training.checkpoint import copy_for_saving

KINDS_AND_RULES = [
    (kind, rule)
    for kind, rule in itertools.product(["distribution", "exceedance", "score"], RULES)
    if RULES[rule].fits(kind)
]


class OutputsFromPixels(torch.nn.Module):
    """A stand-in network that reads its raw outputs from the pixels. Its exceedances are often out of order."""

    def __init__(self, kind, n_classes):
        super().__init__()
        self.kind, self.n_classes = kind, n_classes

    def forward(self, pixels):
        raw = (pixels.float() - 127.3)[:, 0, :, 0] / 31
        return {"score": raw[:, 0], "exceedance": raw[:, : self.n_classes - 1]}.get(self.kind, raw[:, : self.n_classes])


def make_description(kind, rule, n_classes):
    cuts = list(np.linspace(0.2, n_classes - 1.7, n_classes - 1)) if rule == "cut_points" else None
    classes = [f"é{number}" for number in range(n_classes)]
    return ModelDescription(classes=classes, kind=kind, rule=rule, cuts=cuts, preprocessing={"height": 1, "width": 6})


def random_pixels(count):
    return np.random.default_rng(count).integers(0, 256, (count, 1, 6, 3), dtype=np.uint8)


def assert_decides_like_numpy(answers, network, description, pixels):
    with torch.no_grad():
        raw = network(torch.from_numpy(pixels)).numpy()
    expected = Outputs(description.kind, raw, len(description.classes), description.cuts)
    assert np.array_equal(answers[0], RULES[description.rule].decide(expected))
    assert np.allclose(answers[1], expected.expected_ranks, atol=1e-4, rtol=0)
    assert description.kind == "score" or np.allclose(answers[2], expected.probabilities, atol=1e-4, rtol=0)


def assert_converts(network, description):
    session = onnxruntime.InferenceSession(convert_to_onnx(network, description)[0].SerializeToString())
    for pixels in map(random_pixels, (1, 33)):
        labels, *answers = session.run(None, {"pixels": pixels})
        assert labels.tolist() == [description.classes[rank] for rank in answers[0]]
        assert_decides_like_numpy(answers, network, description, pixels)


@pytest.mark.parametrize(("kind", "rule"), KINDS_AND_RULES)
@pytest.mark.parametrize("n_classes", [2, 6])
def test_the_rules_for_onnx_are_those_of_the_study(kind, rule, n_classes):
    network, description, pixels = (
        OutputsFromPixels(kind, n_classes),
        make_description(kind, rule, n_classes),
        random_pixels(2000),
    )
    assert_decides_like_numpy(
        Rule(description)(network(torch.from_numpy(pixels)).double()), network, description, pixels
    )


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "rule"), KINDS_AND_RULES)
def test_every_kind_and_rule_runs_under_onnxruntime(kind, rule):
    assert_converts(OutputsFromPixels(kind, 6), make_description(kind, rule, 6))


@pytest.mark.slow
@pytest.mark.parametrize("n_classes", [2, 5])
@pytest.mark.parametrize("name", [*HEADS, "probit", "cloglog"])
def test_every_head_runs_under_onnxruntime_far_into_its_tails(name, n_classes):
    torch.manual_seed(0)
    backbone = Backbone(trunk=None, features=6)
    head = HEADS[name](backbone, n_classes) if name in HEADS else CumulativeLink(backbone, n_classes, link=name)
    network = torch.nn.Sequential(OutputsFromPixels("distribution", 6), torch.nn.Linear(6, 6), head)
    network[1].weight.data *= 20
    assert_converts(network, make_description(head.kind, "rounded_mean", n_classes))


def assert_serves_the_saved_outputs(home, sweep, onnx=True):
    plan, _ = record_without_ray(sweep, home)
    stored = StoredSweep(home.client(), "small")
    for row in plan.rows:
        dataset = dataset_of(plan.trials[0], home)
        (model,) = ordsweep.register("small", method=row.method)
        study = stored.decided(row, stored.scored_file)
        ids = np.load(stored.client.download_artifacts(model.run_id, "split.npz", "."))["test"]
        pixels, classes = np.array(dataset.images[ids]), plan.datasets["eyes"].classes
        files = [io.BytesIO() for _ in pixels]
        for file, image in zip(files, pixels, strict=True):
            Image.fromarray(image).save(file, "PNG")
        folders = [ordsweep.export(model.uri, onnx=each) for each in sorted({False, onnx})]
        served = [load_model(str(folder)) for folder in folders]
        session = onnx and onnxruntime.InferenceSession(folders[1] / "model.onnx")
        for folder in folders:
            sizes = sorted(file.stat().st_size for file in folder.rglob("*"))
            assert sum(sizes[:-1]) < 0.02 * sizes[-1] + 400_000, "the weights are in one file only"
        for count in (1, 33):
            tables = [
                each.predict(pd.DataFrame({"image": [file.getvalue() for file in files[:count]]})) for each in served
            ]
            answers = [[table.label, table["rank"], table.expected_rank, table.filter(like="p_")] for table in tables]
            answers += [session.run(None, {"pixels": pixels[:count]})] if onnx else []
            for labels, ranks, expected_ranks, *probabilities in answers:
                assert (len(ranks), list(ranks)) == (count, study.predicted[:count].tolist())
                assert list(labels) == [classes[rank] for rank in ranks]
                assert np.allclose(expected_ranks, study.interpreted.expected_ranks[:count], atol=1e-4, rtol=0)
                if study.has_probabilities:
                    assert np.allclose(probabilities[0], study.probabilities[:count], atol=1e-4, rtol=0)


def sweep_of(architecture, methods, size=16, **training):
    return small_sweep(
        datasets={"eyes": {"format": "synthetic", "patients": 100, "size": size}},
        architectures=[architecture],
        methods=methods,
        splits={"count": 1},
        training={"max_epochs": 6, "lr": 0.01, "batch_size": 8, "patience": None} | training,
    )


@pytest.mark.long
def test_a_cropping_and_standardising_model_with_fitted_cuts(home):
    methods = [{"name": "clm_probit", "rule": "cut_points"}]
    assert_serves_the_saved_outputs(home, sweep_of("tiny", methods, standardize=True, augment={"crop": 14}))


@pytest.mark.slow
def test_every_kind_and_rule_is_served(home):
    of_kind = {"distribution": "nominal", "exceedance": "obd", "score": "regression"}
    methods = [{"name": f"{kind} {rule}", "method": of_kind[kind], "rule": rule} for kind, rule in KINDS_AND_RULES]
    assert_serves_the_saved_outputs(home, sweep_of("tiny", methods, max_epochs=25), onnx=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    "architecture",
    ["vgg11", "resnet18", "mobilenet_v3_large", "shufflenet_v2_x2_0", "beckham_resnet", "timm/resnet10t", "plugin"],
)
def test_every_architecture_and_a_plugin(home, architecture, monkeypatch):
    # After so few steps a large network predicts one class, which `register` would refuse.
    # Its probabilities must agree all the same, so that check is switched off.
    monkeypatch.setattr("analysis.scoring.predictions.is_collapsed", lambda _: False)
    sweep = sweep_of(architecture, ["obd"], size=32, lr=1e-4, max_epochs=1, batch_size=48)
    if architecture == "plugin":
        sweep = sweep_of("two_convolutions", ["gaussian"]) | {"plugins": [str(CHECKOUT / "docs/examples/my_parts.py")]}
    assert_serves_the_saved_outputs(home, sweep)


class WithConstants(torch.nn.Module):
    """It has what a plugin's network may have, and a file of weights lacks."""

    def __init__(self):
        super().__init__()
        self.layer, self.plain = torch.nn.Linear(3, 4), torch.rand(4)
        self.register_buffer("unsaved", torch.rand(3), persistent=False)

    def forward(self, pixels):
        with torch.no_grad():
            colours = pixels.float().mean(dim=(1, 2)) * self.unsaved / torch.tensor([200.0, 250.0, 300.0])
        return (self.layer(colours) + self.plain).clamp(max=math.inf)


def test_a_program_has_its_constants_beside_it_and_its_weights_elsewhere():
    network, description, folder = WithConstants(), make_description("distribution", "mode", 4), Path()
    Path("weights.safetensors").write_bytes(weights := safetensors.torch.save(network.state_dict()))
    Path("grader.json").write_text(description.model_dump_json())
    shutil.copy(description.copied_modules["preprocessing"].__file__, folder)
    save_programs(folder, export_programs(network, description), weights)
    assert sum(each.numel() for each in safetensors.torch.load_file("program.safetensors").values()) == 4 + 3 + 3
    grader, pixels = Grader.load(folder), random_pixels(70)
    with Path("weights.safetensors").open("r+b") as file:  # Another version overwrites the folder of a running server.
        file.write(bytes(len(weights)))
    assert np.allclose(grader.run(pixels), network(torch.from_numpy(pixels)).detach(), atol=1e-6)


class WithChannelsLast(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleDict({"a 'name'\n": torch.nn.Conv2d(3, 4, 3, padding=1)})
        self.to(memory_format=torch.channels_last)

    def forward(self, pixels):
        maps = self.layers["a 'name'\n"](pixels.permute(0, 3, 1, 2).contiguous() / 255)
        return maps.permute(0, 2, 3, 1).contiguous().view(pixels.shape[0], -1)


def test_a_program_runs_with_the_stored_weights_whatever_their_names_and_layout_were():
    network, pixels = WithChannelsLast(), torch.randint(256, (3, 4, 4, 3), dtype=torch.uint8)
    stored, expected = copy_for_saving(network.state_dict()), network(pixels).detach()
    traced = export_program(network, lambda count: pixels[:1].repeat(count, 1, 1, 1))
    assert np.allclose(torch_program(traced.source, stored)(pixels)[0], expected, atol=1e-6)


def test_a_network_that_cannot_be_traced_is_refused_and_leaves_no_model(home, monkeypatch):
    monkeypatch.setattr("analysis.scoring.predictions.is_collapsed", lambda _: False)
    Path("moody.py").write_text(
        "import ordsweep\n"
        "class Moody(ordsweep.Head):\n"
        "    def __init__(self, backbone, n_classes):\n"
        "        super().__init__()\n"
        "        self.block = backbone.block(n_classes)\n"
        "    def forward(self, features):\n"
        "        return self.block(features if features.sum() > 0 else -features).log_softmax(1)\n"
        "METHODS = {'moody': ordsweep.Method(head=Moody, loss='cross_entropy')}"
    )
    record_without_ray(sweep_of("tiny", ["moody"], max_epochs=1) | {"plugins": ["moody.py"]}, home)
    with pytest.raises(ordsweep.InputError, match="cannot trace this network"):
        ordsweep.register("small")
    assert home.client().search_registered_models() == []
