import math

import pytest
import torch

from tests.support import trial_for
from trainables.training import batches, timing
from trainables.training.timing import ASSUMED_GPU_FLOPS, Hardware, time_an_epoch


@pytest.mark.parametrize("groups", [1, 4, 16])
@pytest.mark.parametrize("layer", [torch.nn.Conv2d, torch.nn.ConvTranspose2d])
def test_training_a_convolution_counts_as_three_forward_passes(layer, groups):
    convolution = layer(16, 16, 3, padding=1, groups=groups)
    images = torch.ones(2, 16, 10, 10, requires_grad=True)
    one_operation_a_second = Hardware("cpu", 1, share_of_absent_gpu=1 / ASSUMED_GPU_FLOPS)
    counted = one_operation_a_second.seconds_per_image(lambda: convolution(images).sum().backward(), 2, 2)
    multiply_adds = 16 * 10 * 10 * (16 // groups) * 3 * 3
    assert counted == pytest.approx(3 * 2 * multiply_adds)


def test_workers_divide_the_computing_and_add_the_exchange_of_gradients(small_dataset):
    def seconds(workers, share_of_gpu):
        trial = trial_for(small_dataset, batch_size=24).model_copy(update={"workers": workers})
        return time_an_epoch(trial, small_dataset, Hardware("cpu", 1, share_of_gpu)).epoch_seconds

    assert seconds(4, 1e-9) == pytest.approx(seconds(None, 1e-9) / 4, rel=1e-3)
    # On a fast GPU a step's launching takes all the time, however small its batch is.
    assert seconds(None, 1) < seconds(2, 1) < seconds(4, 1) < 1.01 * seconds(None, 1)


def test_timing_does_not_copy_the_dataset_to_the_device(small_dataset, monkeypatch):
    roomy = batches.LaneDevice()
    roomy.budget_bytes = math.inf
    monkeypatch.setattr(timing, "LaneDevice", lambda _: roomy)
    time_an_epoch(trial_for(small_dataset), small_dataset, Hardware("cpu", 1, 1))
    assert roomy.batch_source(small_dataset.fingerprint, None, None).resident_bytes == 0
