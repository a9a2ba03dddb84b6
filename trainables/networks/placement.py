"""Put a network on its device. Training, timing, feature extraction and external scoring all do so through here."""

import warnings
from itertools import chain

import torch
from torch import Tensor, nn

from trainables.networks.pipeline import Pipeline


def move_to_device(network: Pipeline, device: torch.device, *, is_plugin: bool) -> None:
    """Move the network, and on a GPU choose its arithmetic and its layout in memory.

    The layout of a plugin's backbone is left alone, because its code may depend on the one that it has on a CPU.
    """
    network.to(device)
    if device.type == "cpu":
        return
    # On recent GPUs, cuDNN would otherwise compute float32 convolutions in the less precise TF32 format. The setting
    # is for the whole process, and has to last until the backward pass.
    torch.backends.cudnn.allow_tf32 = False
    if warning := emulation_warning(network.precision, device):
        warnings.warn(warning, stacklevel=1)
    if not is_plugin:
        # Tensor cores work on channels-last tensors, and without TF32 they serve only the half precisions.
        network.pixel_layout = torch.contiguous_format if network.precision == "float32" else torch.channels_last
        if network.pixel_layout == torch.channels_last:
            network.to(memory_format=torch.channels_last)


def emulation_warning(precision: str, device: torch.device) -> str | None:
    """Return a warning if this GPU has no hardware for the precision, which torch then emulates without a word."""
    if precision != "bfloat16" or device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False):
        return None
    return (
        f"the {torch.cuda.get_device_name(device)} only emulates bfloat16, which is slow. "
        "Use `training: {precision: float16}` on this GPU."
    )


class TrunkMemory:
    """Gives each new trunk the memory that the last trunk of the same form had. That one must no longer be in use.

    A CUDA graph is recorded for the addresses of a trunk's tensors. For each new set of addresses torch records another
    graph, which it never frees, and it searches through all of them at every step.
    """

    def __init__(self) -> None:
        self._tensors_by_form: dict[tuple, list[Tensor]] = {}

    def adopt(self, trunk: nn.Module) -> None:
        """Move the trunk's parameters and buffers, without changing their values."""
        tensors = dict(chain(trunk.named_parameters(), trunk.named_buffers()))
        form = tuple((name, tensor.shape, tensor.stride(), tensor.dtype) for name, tensor in tensors.items())
        if form not in self._tensors_by_form:
            self._tensors_by_form[form] = [torch.empty_like(tensor) for tensor in tensors.values()]
        for tensor, memory in zip(tensors.values(), self._tensors_by_form[form], strict=True):
            tensor.data = memory.copy_(tensor.detach())
