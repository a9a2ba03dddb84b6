"""The state of torch's switches for TF32, which is all that a CPU can show of it."""

import pytest
import torch
from torch import nn

from tests.support import FROZEN_TINY, trial_for
from trainables.features.extraction import Extractor, feature_sets
from trainables.features.feature_set import Shard
from trainables.networks.placement import strict_float32
from trainables.training.fit import fit, predict_external

CPU, BACKENDS = torch.device("cpu"), torch.backends


def switches():
    return tuple(each.fp32_precision for each in (BACKENDS.cudnn.conv, BACKENDS.cuda.matmul, BACKENDS.mkldnn.matmul))


@pytest.fixture
def seen():
    """The mode of each batch normalisation that has run, with the switches at that time."""
    states = set()

    def note(module, _):
        if isinstance(module, nn.BatchNorm2d):
            states.add((module.training, switches()))

    with nn.modules.module.register_module_forward_pre_hook(note):
        yield states


def test_training_has_tf32_convolutions_and_every_saved_output_is_strict(small_dataset, seen, monkeypatch):
    monkeypatch.setattr("trainables.networks.cpu_rewrites.rewrite_for_cpu", lambda *_: None)
    trial, (features,) = trial_for(small_dataset, max_epochs=2), feature_sets(trial_for(small_dataset, FROZEN_TINY))
    seen.clear()
    training, predicting = (True, ("tf32", "none", "none")), (False, ("ieee", "none", "none"))
    outcome = fit(trial, small_dataset)
    assert seen == {training, predicting}
    for work in (
        lambda: predict_external(outcome.weights, small_dataset, CPU),
        lambda: Extractor(small_dataset.find, CPU).compute(Shard(features, small_dataset.size, range(2))),
    ):
        seen.clear()
        work()
        assert seen == {predicting}
    assert switches() == training[1] and BACKENDS.cudnn.allow_tf32


def test_a_callers_lower_precision_is_suspended_and_comes_back_after_an_error():
    BACKENDS.cuda.matmul.fp32_precision, BACKENDS.mkldnn.matmul.fp32_precision = "tf32", "bf16"
    try:
        with pytest.raises(KeyError), strict_float32():
            assert switches() == ("ieee",) * 3
            raise KeyError
        assert switches() == ("tf32", "tf32", "bf16")
    finally:
        BACKENDS.cuda.matmul.fp32_precision = BACKENDS.mkldnn.matmul.fp32_precision = "none"


def test_a_callers_general_switch_stays_in_charge():
    with BACKENDS.flags(fp32_precision="tf32"), strict_float32():
        assert switches() == ("ieee",) * 3
    assert switches()[1:] == ("none", "none")


def test_a_plugin_may_use_cudnns_flags_while_it_predicts():
    with strict_float32():
        with BACKENDS.cudnn.flags(enabled=False):
            pass
        assert switches()[0] != "tf32"
    assert switches()[0] == "tf32"
