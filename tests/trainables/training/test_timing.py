import pytest
import torch

from trainables.training.timing import ASSUMED_GPU_FLOPS, Hardware


@pytest.mark.parametrize("groups", [1, 4, 16])
@pytest.mark.parametrize("layer", [torch.nn.Conv2d, torch.nn.ConvTranspose2d])
def test_training_a_convolution_counts_as_three_forward_passes(layer, groups):
    convolution = layer(16, 16, 3, padding=1, groups=groups)
    images = torch.ones(2, 16, 10, 10, requires_grad=True)
    one_operation_a_second = Hardware("cpu", 1, share_of_absent_gpu=1 / ASSUMED_GPU_FLOPS)
    counted = one_operation_a_second.seconds_per_image(lambda: convolution(images).sum().backward(), 2, 2)
    multiply_adds = 16 * 10 * 10 * (16 // groups) * 3 * 3
    assert counted == pytest.approx(3 * 2 * multiply_adds)
