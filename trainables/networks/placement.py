"""Put a network on its device, and choose its arithmetic. Training, timing and predicting all do so through here."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from trainables.networks.pipeline import Pipeline

FIRST_GENERATION_WITH_TF32 = 8  # the compute capability of NVIDIA's Ampere
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}  # by a tensor's number of axes


def move_to_device(network: Pipeline, device: torch.device, *, is_plugin: bool, only_predicts: bool = False) -> None:
    """Move the network, and on a GPU choose its layout in memory.

    The layout of a plugin's backbone is left alone, because its code may depend on the one that it has on a CPU.
    """
    network.to(device)
    if device.type == "cpu":
        return
    if warning := emulation_warning(network.precision, device):
        warnings.warn(warning, stacklevel=1)
    if not is_plugin:
        # Tensor cores work on channels-last tensors. They serve float32 only as TF32, and so only in training.
        uses_tensor_cores = network.precision != "float32" or (not only_predicts and _has_tf32(device))
        channels_last = torch.channels_last_3d if network.takes_volumes else torch.channels_last
        network.pixel_layout = channels_last if uses_tensor_cores else torch.contiguous_format
        if uses_tensor_cores:
            put_channels_last(network)


def put_channels_last(network: nn.Module) -> None:
    """Lay out the kernels with their channels last. `Module.to` does that only if they all have as many axes."""
    for tensor in chain(network.parameters(), network.buffers()):
        if tensor.ndim in CHANNELS_LAST:
            tensor.data = tensor.data.to(memory_format=CHANNELS_LAST[tensor.ndim])


def _has_tf32(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_properties(device).major >= FIRST_GENERATION_WITH_TF32


@contextmanager
def strict_float32() -> Iterator[None]:
    """Compute float32 with all its bits in this block or function, and then leave torch's switches as they were.

    Every output that is saved is computed so. Training keeps torch's defaults, by which convolutions on a GPU use TF32.
    """
    backends: Any = torch.backends
    switches = [backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul]
    switches += [backends.mkldnn.conv, backends.mkldnn.rnn, backends.mkldnn.matmul]
    lowered = [(switch, switch.fp32_precision) for switch in switches if switch.fp32_precision not in ("ieee", "none")]
    # Code that reads cuDNN's older switch, such as a plugin's `cudnn.flags`, fails unless it agrees with the others.
    if had_tf32 := backends.cudnn.conv.fp32_precision == backends.cudnn.rnn.fp32_precision == "tf32":
        backends.cudnn.allow_tf32 = False
    for switch, _ in lowered:
        switch.fp32_precision = "ieee"
    try:
        yield
    finally:
        for switch, earlier in lowered:
            switch.fp32_precision = "none"  # A switch that took its value from a more general one goes on doing so.
            if switch.fp32_precision != earlier:
                switch.fp32_precision = earlier
        if had_tf32:
            backends.cudnn.allow_tf32 = True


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
