"""What is set up for a GPU. The `meta` device stands in for one wherever no values are needed."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from tests.support import trial_for
from trainables.networks.pipeline import Pipeline
from trainables.networks.placement import TrunkMemory, emulation_warning, move_to_device
from trainables.recipe import Augmentation
from trainables.training.batches import LaneDevice
from trainables.training.checkpoint import Checkpoint
from trainables.training.fit import fit, predict_external
from trainables.training.network import Network
from trainables.training.trainer import Trainer

needs_a_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
META = torch.device("meta")


@pytest.mark.parametrize("augmentation", [None, Augmentation(rotate=9)])
@pytest.mark.parametrize(
    ("precision", "generation", "only_predicts", "layout"),
    [
        ("float32", 7, False, torch.contiguous_format),
        ("float32", 8, False, torch.channels_last),
        ("float32", 8, True, torch.contiguous_format),
        ("bfloat16", 8, True, torch.channels_last),
        ("float16", 7, False, torch.channels_last),
    ],
)
def test_the_layout_is_channels_last_where_tensor_cores_are_used(
    pretend_gpu, monkeypatch, precision, generation, only_predicts, layout, augmentation
):
    network, seen = Pipeline(nn.Conv2d(3, 4, 3), nn.Identity(), precision=precision, augmentation=augmentation), []
    network.trunk.register_forward_pre_hook(lambda trunk, inputs: seen.extend([trunk.weight, *inputs]))
    monkeypatch.setattr(network, "to", lambda *_, **options: nn.Module.to(network, META, **options))
    pretend_gpu.major = generation
    move_to_device(network, torch.device("cuda"), is_plugin=False, only_predicts=only_predicts)
    network.eval()(torch.empty(2, 8, 8, 3, dtype=torch.uint8, device=META), torch.Generator())
    assert [tensor.is_contiguous(memory_format=layout) for tensor in seen] == [True, True]


def test_a_plugins_backbone_keeps_its_layout():
    network = Pipeline(nn.Conv2d(3, 4, 3), nn.Identity(), precision="bfloat16")
    move_to_device(network, META, is_plugin=True)
    assert network.trunk.weight.is_contiguous() and network.pixel_layout is None


@pytest.fixture
def pretend_gpu(monkeypatch):
    """Answers torch's questions about a GPU, and records the calls that manage its memory."""
    gpu = SimpleNamespace(name="Tesla T4", major=7, total_memory=16 * 2**30, calls=[])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", lambda *given: gpu.calls.append(given))
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: gpu.calls.append("released"))
    return gpu


def test_emulated_bfloat16_gets_a_warning(pretend_gpu, monkeypatch):
    gpu = torch.device("cuda")
    monkeypatch.setattr(Pipeline, "to", lambda *_, **__: None)
    with pytest.warns(UserWarning, match="Tesla T4 only emulates bfloat16"):
        move_to_device(Pipeline(nn.Identity(), nn.Identity(), precision="bfloat16"), gpu, is_plugin=False)
    assert emulation_warning("float16", gpu) is None
    pretend_gpu.major = 8
    assert emulation_warning("bfloat16", gpu) is None


@pytest.mark.parametrize(("share", "calls"), [(0.25, [(0.25, None), "released", "released"]), (1, [])])
def test_only_a_lane_that_shares_a_gpu_limits_and_releases_its_memory(small_dataset, pretend_gpu, share, calls):
    lane = LaneDevice("cuda", share)
    lane.device = META
    for split in range(2):
        Trainer(trial_for(small_dataset, split=split), small_dataset, lane)
    assert pretend_gpu.calls == calls


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=needs_a_gpu)])
def test_a_lane_cannot_take_more_than_its_share_of_a_real_gpu(device):
    LaneDevice(device, 0.25)
    try:
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(torch.cuda.get_device_properties(device).total_memory // 3, dtype=torch.uint8, device=device)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_a_gpu)])
def test_a_lanes_compiled_trunks_lie_at_the_same_addresses_with_their_own_weights(small_dataset, device):
    lane, trunks, addresses = LaneDevice(device), [], []
    for architecture, split in [("tiny", 0), ("tiny_wide", 0), ("tiny", 1)]:
        trial = trial_for(small_dataset, architecture, split=split)
        trunks.append(Trainer(trial, small_dataset, lane, compile_trunk=True).network.trunk.state_dict())
        torch.testing.assert_close(trunks[-1], Network(trial, 5).trunk.state_dict(), rtol=0, atol=0, check_device=False)
        addresses.append([tensor.data_ptr() for tensor in trunks[-1].values()])
    assert addresses[0] == addresses[2] != addresses[1]


def test_a_trunk_keeps_its_layout_in_reused_memory():
    memory, plain, channels_last = TrunkMemory(), nn.Conv2d(3, 4, 3), nn.Conv2d(3, 4, 3)
    memory.adopt(plain)
    memory.adopt(channels_last.to(memory_format=torch.channels_last))
    assert channels_last.weight.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_a_gpu)])
def test_a_channels_last_trial_resumes_and_scores_an_external_set(small_dataset, device, tmp_path):
    trial = trial_for(small_dataset, precision="bfloat16", max_epochs=2, monitor=None, patience=None)
    lane, file = LaneDevice(device), tmp_path / "checkpoint"
    whole = fit(trial, small_dataset, lane, checkpoint_is_due=lambda: True, on_checkpoint=lambda c: c.write(file))
    resumed = fit(trial, small_dataset, lane, resume_from=Checkpoint.from_bytes(file.read_bytes()))
    assert np.allclose(resumed.test.outputs, whole.test.outputs, atol=0.01)
    external = predict_external(whole.weights, small_dataset, lane.device)
    assert np.allclose(external.outputs[whole.split.test], whole.test.outputs, atol=1e-4)
