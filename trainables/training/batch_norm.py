"""Batch normalisation over the images of all workers.

torch's SyncBatchNorm runs only on GPUs, waits for the device in each layer, and replaces the layers, which loses what
a subclass adds, such as timm's activations. Here each layer stays, and only its call of `batch_norm` is replaced.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from trainables.world import sum_over_workers


class WholeBatchNorms(TorchFunctionMode):
    """Makes the layers that it has adopted use the statistics of all workers' inputs, while `is_on`."""

    is_on = False

    def adopt(self, trunk: nn.Module) -> None:
        # These layers are never compiled. A compiler could reorder their exchanges on some workers and not on others.
        forward = torch.compiler.disable(_forward)
        for layer in trunk.modules():
            if hasattr(layer, "running_mean"):
                layer.forward = partial(forward, self, layer)  # Unlike a closure, this follows a copy of the layer.

    def __torch_function__(self, function: Callable, types: Any, arguments: Any = (), options: Any = None) -> Any:
        return (_batch_norm if function is functional.batch_norm else function)(*arguments, **(options or {}))


def _forward(norms: WholeBatchNorms, layer: nn.Module, *arguments: Any, **options: Any) -> Any:
    with norms if norms.is_on else nullcontext():
        return type(layer).forward(layer, *arguments, **options)


def _batch_norm(
    inputs: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    """Do what `functional.batch_norm` would do if it had the inputs of all workers."""
    if not training:
        return functional.batch_norm(inputs, running_mean, running_var, weight, bias, eps=eps)
    count, mean, variance = _statistics(inputs.detach())
    if running_mean is not None and running_var is not None:
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(variance * count / (count - 1), momentum)
    weight, bias = torch.ones_like(mean) if weight is None else weight, torch.zeros_like(mean) if bias is None else bias
    return _Normalise.apply(inputs, weight, bias, count, mean, variance, eps)


def _statistics(inputs: Tensor) -> Tensor:
    """Return each channel's count, mean and variance over all workers, in float32 or better."""
    inputs = inputs.to(torch.promote_types(inputs.dtype, torch.float32))
    variance, mean = torch.stack(torch.var_mean(inputs, _all_but_channels(inputs), correction=0)).double()
    # With fewer bits than float64, the variance would be lost in the difference of two large squares.
    moments = torch.stack([torch.ones_like(mean), mean, variance + mean**2])
    count, total, squares = sum_over_workers(moments * (inputs.numel() // len(mean)))
    mean = total / count
    return torch.stack([count, mean, (squares / count - mean**2).clamp(min=0)]).to(inputs.dtype)


class _Normalise(torch.autograd.Function):
    """Normalises with the whole batch's statistics, and sends the gradient back through them too.

    It does not use torch's backward pass, which on a CPU is wrong for a single channels-last image (torch 2.14).
    """

    @staticmethod
    def forward(context: Any, *arguments: Any) -> Tensor:
        inputs, weight, bias, count, mean, variance, context.eps = arguments
        context.save_for_backward(inputs, weight, count, mean, variance)
        return functional.batch_norm(inputs, mean, variance, weight, bias, eps=context.eps)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (of_outputs,), (inputs, weight, count, mean, variance) = gradients, context.saved_tensors
        normalise = partial(functional.batch_norm, inputs, mean, variance, eps=context.eps)
        of_weight = (of_outputs * normalise()).sum(_all_but_channels(inputs), dtype=mean.dtype)
        of_bias = of_outputs.sum(_all_but_channels(inputs), dtype=mean.dtype)
        # The part that flows through the statistics is linear in the normalised inputs.
        scale = weight * (variance + context.eps).rsqrt()
        slope, offset = -scale / count * sum_over_workers(torch.stack([of_weight, of_bias]))
        of_inputs = normalise(slope, offset).addcmul_(of_outputs, scale.view(-1, *[1] * (inputs.ndim - 2)))
        return of_inputs, of_weight, of_bias, None, None, None, None


def _all_but_channels(inputs: Tensor) -> list[int]:
    return [0, *range(2, inputs.ndim)]
