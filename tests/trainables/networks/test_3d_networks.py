"""Trunks that take volumes: what reaches them, their starting weights, and what planning refuses."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from scipy import stats
from torch import nn

from analysis.errors import InputError
from orchestrator.planning.cells import device_warnings, resolve_cells
from orchestrator.planning.plan import prepare
from orchestrator.planning.trunk_inputs import check_trunk_input
from orchestrator.sweep.sweep_file import load_sweep
from tests.support import CHECKOUT, packed, small_sweep, store_features, trial_for
from trainables.data.preprocessing import Preprocessing
from trainables.features.extraction import feature_sets
from trainables.networks.backbones import Backbone
from trainables.networks.cpu_rewrites import rewrite_for_cpu
from trainables.networks.pipeline import Pipeline
from trainables.networks.placement import move_to_device, put_channels_last
from trainables.networks.trunks import blocks_of
from trainables.plugins.dry_runs import bytes_kept_for_backward
from trainables.training.fit import fit
from trainables.training.network import Network
from trainables.weights.stored import StartingWeights, weights_file

SIZE = (5, 12, 9)
VOLUMES = torch.randint(0, 256, (3, *SIZE), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
SLICES = VOLUMES.flatten(0, 1)[..., None].expand(-1, -1, -1, 3)
VOXELS = VOLUMES[:, None].expand(-1, 3, -1, -1, -1) / 255
KINETICS = [0.43216, 0.394666, 0.37645], [0.22803, 0.22145, 0.216989]
PLUGIN = re.search(r"## A 3D backbone.*?```python\n(.*?)```", (CHECKOUT / "docs/plugins.md").read_text(), re.DOTALL)[1]


def started(entry="tiny_3d", **recipe):
    trial = trial_for(None, entry, **recipe)
    weights = trial.weights and StartingWeights.load(Path("cache", weights_file(trial.weights)))
    return Network(trial, 5, SIZE, weights).eval()


def test_each_volume_is_standardised_as_a_whole_after_its_central_crop():
    network = started(standardize=True, augment={"crop": [8, 5]})
    network.trunk = nn.Identity()
    expected = stats.zscore(VOXELS[..., 2:10, 2:7].numpy(), axis=(2, 3, 4))
    np.testing.assert_allclose(network.features(SLICES), expected, atol=1e-5)


@pytest.mark.parametrize(("flips", "axis"), [("horizontal", 4), ("vertical", 3)])
def test_flips_are_averaged_in_the_plane_of_the_slices(flips, axis):
    network = started(average_flips=flips)
    torch.testing.assert_close(network.features(SLICES), (network.trunk(VOXELS) + network.trunk(VOXELS.flip(axis))) / 2)


def test_a_2d_trunk_gets_the_slices_of_the_volumes_that_a_3d_trunk_gets():
    trial = trial_for(None, augment={"rotate": 30, "shift": 0.2, "flip": "all", "contrast": 0.3})
    flat, folded = Network(trial, 5, SIZE[1:], depth=SIZE[0]), Network(trial, 5, SIZE)
    flat.trunk = folded.trunk = nn.Identity()
    slices, volumes = (each.features(SLICES, torch.Generator().manual_seed(0)) for each in (flat, folded))
    assert slices[7].equal(volumes[1, :, 2]) and not volumes.equal(VOXELS)


def test_3d_kernels_have_weight_decay_and_each_stage_is_a_block():
    network = started(optimizer="adamw", weight_decay=0.1)
    decayed, _ = network.parameter_groups(10)
    assert [parameter.ndim for parameter in decayed["params"]] == [5, 5, 5, 2]
    assert [len(block) for block in blocks_of(network.trunk, takes_volumes=True)] == [3, 3, 3]


def test_3d_kernels_in_a_trunk_for_pictures_are_trained_as_in_release_0_2():
    network = Network(trial_for(None, optimizer="adamw", weight_decay=0.1), 5)
    network.trunk = started().trunk
    decayed, _ = network.parameter_groups(10)
    assert [parameter.ndim for parameter in decayed["params"]] == [2]
    assert [len(block) for block in blocks_of(network.trunk)] == [9]


@pytest.mark.parametrize("n_volumes", [1, 3])
def test_the_layout_for_a_cpu_leaves_the_gradients_alone(n_volumes):
    plain, rewritten = started().double(), started()
    rewrite_for_cpu(rewritten, SIZE)
    plain.train().trunk(VOXELS[:n_volumes].double().contiguous()).square().sum().backward()
    rewritten.train().features(SLICES[: n_volumes * SIZE[0]].contiguous()).square().sum().backward()
    for actual, expected in zip(rewritten.trunk.parameters(), plain.trunk.parameters(), strict=True):
        torch.testing.assert_close(actual.grad, expected.grad.float(), atol=1e-3, rtol=1e-3)


def test_tensor_cores_get_volumes_and_kernels_with_their_channels_last():
    network, seen = Pipeline(nn.Conv3d(3, 4, 3), nn.Identity(), precision="float16", depth=5, takes_volumes=True), []
    network.trunk.register_forward_pre_hook(lambda trunk, inputs: seen.extend([trunk.weight, *inputs]))
    move_to_device(network, torch.device("meta"), is_plugin=False)
    network.eval().features(SLICES.to("meta"))
    assert [tensor.is_contiguous(memory_format=torch.channels_last_3d) for tensor in seen] == [True, True]


def test_a_network_may_have_both_kinds_of_kernel():
    put_channels_last(layers := nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv3d(3, 4, 3)))
    assert [layer.weight.stride(1) for layer in layers] == [1, 1]


@pytest.mark.parametrize(
    ("name", "is_published"),
    [("mc3_18", True), pytest.param("swin3d_t", False, marks=pytest.mark.long)],
)
def test_a_video_network_gives_torchvisions_features_from_its_weights(name, is_published, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", "torch")
    theirs, published = torchvision.models.get_model(name).eval(), torchvision.models.get_model_weights(name).DEFAULT
    (path := Path("torch/hub/checkpoints", Path(published.url).name)).parent.mkdir(parents=True)
    torch.save(theirs.state_dict(), path)
    theirs.fc = theirs.head = nn.Identity()
    start = {"pretrained": True} if is_published else {"weights": str(path), "normalisation": KINETICS}
    expected = theirs(torchvision.transforms.Normalize(*KINETICS)(VOXELS.transpose(1, 2)).transpose(1, 2))
    torch.testing.assert_close(started({"name": name} | start).features(SLICES), expected, atol=1e-4, rtol=1e-3)


def test_a_3d_network_that_ordsweep_saved_starts_another_but_no_2d_one():
    saved = Network(trial_for(None, "tiny_3d", split=1), 5, SIZE).eval()
    Path("own.safetensors").write_bytes(saved.to_safetensors())
    assert started({"name": "tiny_3d", "weights": "own.safetensors"}).features(SLICES).equal(saved.features(SLICES))
    for other in ("tiny", "timm/test_vit"):
        with pytest.raises(InputError, match="checkpoint of another network"):
            trial_for(None, {"name": other, "weights": "own.safetensors"})


def test_a_3d_trunk_with_batch_normalisation_is_fine_tuned_at_a_resnets_rate():
    torch.save(started().trunk.state_dict(), "w.pt")
    assert trial_for(None, {"name": "tiny_3d", "weights": "w.pt"}, recipe="finetune").recipe.trunk_lr_factor == 0.3


def check(architecture, size, plugin=PLUGIN, **training):
    Path("own.py").write_text(plugin)
    sweep = load_sweep(small_sweep(architectures=[architecture], training=training, plugins=["own.py"]))
    *depth, height, width = size
    cells = resolve_cells(sweep)
    check_trunk_input(cells[0].trial, architecture, Preprocessing(height, width, depth=next(iter(depth), None)))
    return device_warnings(sweep, cells, size)


@pytest.mark.parametrize(
    ("architecture", "size", "augment", "message"),
    [
        ("tiny_3d", (8, 8), None, "tiny_3d is a 3D network, but this dataset holds no volumes"),
        ("tiny_3d", (3, 8, 8), None, r"3 x 8 x 8 voxels are too small for tiny_3d.*`size: \[4, 8, 8\]`"),
        ("tiny_3d", (8, 8, 8), {"crop": 3}, "8 x 3 x 3 voxels are too small"),
        ("tiny_3d", (8, 8, 8), {"crop": 9}, "crop of 9 x 9 pixels does not fit"),
        ("tiny_3d", (8, 8, 8), {"crop": [4, 4, 4]}, "crop"),
        ("tiny", (8, 8, 8), {"hue": 0.1}, "volumes are grey"),
        ("tiny", (8, 8), {"flip": "all"}, "Write `flip: both`"),
        # This has as many patches as the size that it is built for, so it would run.
        pytest.param("mvit_v1_b", (64, 112, 112), None, "built for 16 x 224 x 224", marks=pytest.mark.long),
    ],
)
def test_planning_refuses_what_cannot_take_the_dataset(architecture, size, augment, message):
    with pytest.raises(InputError, match=message):
        check(architecture, size, augment=augment)


def test_a_2d_network_takes_a_volume_of_any_depth():
    assert check("tiny", (2, 8, 8), augment={"flip": "all"}) == []


def test_the_documented_plugin_passes_and_its_mistakes_are_named():
    name, tried = "two_convolutions_3d", PLUGIN.replace(", smallest_side=5", "")
    assert check(name, (5, 5, 5), tried) == []
    with pytest.raises(InputError, match="cannot take volumes of 4 x 5 x 5 voxels"):
        check(name, (4, 5, 5), tried)
    with pytest.raises(InputError, match="lacks `takes_volumes=True`"):
        check(name, (5, 5, 5), tried.replace(", takes_volumes=True", ""))
    with pytest.raises(InputError, match="one row of `features` numbers for each volume"):
        check(name, (5, 5, 5), tried.replace("features=24", "features=16"))
    on_the_cpu = "import torch\n" + tried.replace("volumes[:, :1]", "volumes[:, :1] * torch.ones(5)")
    (warning,) = check(name, (5, 5, 5), on_the_cpu)
    assert "would fail on a GPU" in warning


def test_the_memory_of_a_step_is_what_the_layers_keep():
    def trunk():
        return nn.Sequential(nn.Conv3d(3, 8, 1), nn.ReLU(), nn.Conv3d(8, 2, 1), nn.Flatten())

    # The input is kept, and so is the activation, which both the ReLU and the second convolution need.
    backbone = Backbone(trunk=trunk, features=2, takes_volumes=True)
    assert [bytes_kept_for_backward(backbone, (10, 10, 10), blocks) for blocks in (None, 1)] == [44_000, 32_000]


def test_planning_warns_of_a_batch_that_needs_much_memory(monkeypatch):
    def warns(entry, **training):
        datasets = {"balls": {"format": "synthetic", "patients": 40, "size": [8, 16, 16]}}
        sweep = load_sweep(small_sweep(architectures=[entry], datasets=datasets, training=training))
        return any("a training step" in warning for warning in prepare(sweep, Path("cache")).warnings)

    # A volume takes tiny_3d 0.23 MB.
    monkeypatch.setattr("orchestrator.planning.trunk_inputs.LARGE_BATCH_BYTES", 3e6)
    assert warns("tiny_3d", batch_size=16) and warns("tiny", batch_size=16)
    assert not warns("tiny_3d", batch_size=10) and not warns("tiny_3d", batch_size=16, precision="bfloat16")


@pytest.fixture(scope="module")
def rods(tmp_path_factory):
    """Each slice shows one bright dot. Only whether the dots of successive slices line up tells the classes apart."""
    random, labels = np.random.default_rng(0), np.arange(120) % 2
    volumes = random.integers(0, 40, (len(labels), 8, 8, 8), dtype=np.uint8)
    for volume, is_broken in zip(volumes, labels, strict=True):
        places = np.repeat(random.integers(0, 8, (2, 2)), 4, axis=0)
        volume[np.arange(8), *(places[[0, 4] * 4] if is_broken else places).T] = 255
    np.savez(path := tmp_path_factory.mktemp("rods") / "rods.npz", images=volumes, labels=labels)
    return packed({"format": "npz", "path": str(path), "size": [8, 8, 8]}, cache=path.parent)


def test_a_3d_network_learns_what_no_slice_shows(rods):
    def accuracy(architecture):
        recipe = {"lr": 0.02, "batch_size": 16, "max_epochs": 12, "augment": {"flip": "all"}}
        test = fit(trial_for(rods, architecture, monitor=None, patience=None, **recipe), rods).test
        return np.mean(test.outputs.argmax(axis=1) == test.labels)

    assert accuracy("tiny_3d") > 0.9 and accuracy("tiny") < 0.75


def test_a_frozen_3d_trunk_stores_a_row_for_each_volume_and_its_whole_network_repeats_the_answers(rods):
    trial = trial_for(rods, {"name": "tiny_3d", "frozen": True, "pretrained": False, "views": 1}, max_epochs=2)
    store_features(trial, rods)
    plain, view = (np.load(rods.find(each.file)) for each in feature_sets(trial))
    assert plain.shape == view.shape == (120, 32) and not np.allclose(plain, view)
    outcome = fit(trial, rods)
    whole = Network.from_safetensors(outcome.weights).with_trunk(
        StartingWeights.load(rods.find(weights_file(trial.weights)))
    )
    outputs = whole(torch.from_numpy(np.array(rods.images)), sizes=rods.samples.sizes).detach()
    np.testing.assert_allclose(outputs[outcome.split.test], outcome.test.outputs, atol=1e-4)


def test_a_trunk_that_has_seen_the_scored_volumes_is_refused_at_any_size(rods):
    Path("own.safetensors").write_bytes(fit(trial_for(rods, "tiny_3d", max_epochs=1), rods).weights)
    datasets = {"rods": {"format": "npz", "path": str(rods.folder.parent / "rods.npz"), "size": [6, 12, 12]}}
    sweep = small_sweep(architectures=[{"name": "tiny_3d", "weights": "own.safetensors"}], datasets=datasets)
    with pytest.raises(InputError, match="of the cases that this sweep scores"):
        prepare(load_sweep(sweep), rods.folder.parent)
