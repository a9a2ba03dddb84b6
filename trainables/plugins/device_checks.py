"""Find the mistakes in a plugin that would show only on a GPU, without needing one.

The plugin's code runs on torch's `meta` device, whose tensors have shapes but no values.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from analysis.errors import InputError
from trainables.networks.backbones import Backbone
from trainables.networks.transformers import adapt_to_size
from trainables.plugins.dry_runs import N_CLASSES, N_FEATURES, N_IMAGES
from trainables.plugins.library import describe_plugin_error, load_backbone, load_method
from trainables.trial import Trial

# These operations copy from one device to another, or take only the shape of their second tensor.
ACCEPT_TWO_DEVICES = {"to", "type_as", "copy_", "new_tensor", "view_as", "expand_as", "reshape_as"}


class _DeviceMistake(InputError):
    pass


class _AsOnAGpu(TorchFunctionMode):
    """Treats `meta` as a GPU, and refuses what CUDA would. The `meta` device alone lets much of that pass."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name in ("numpy", "__array__") and args[0].is_meta:
            raise _DeviceMistake("a tensor on the GPU is given to NumPy")
        if _mixes_devices(name, args, kwargs):
            raise _DeviceMistake(f"`{name.strip('_')}` gets one tensor on the GPU and another on the CPU")
        return function(*args, **kwargs)


def _mixes_devices(operation: str, args: Any, kwargs: dict[str, Any]) -> bool:
    if operation in ("__getitem__", "__setitem__"):  # An index may be on the CPU, whatever it is applied to.
        return args[0].is_cpu and any(index.is_meta for index in _tensors_in(args[1]))
    tensors = list(_tensors_in([args, list(kwargs.values())]))
    # A single number on the CPU can be combined with a tensor on any device.
    is_mixed = any(each.is_meta for each in tensors) and any(each.is_cpu and each.ndim for each in tensors)
    return is_mixed and operation not in ACCEPT_TWO_DEVICES


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors_in(item)


def method_mistake(trial: Trial) -> str | None:
    """Describe the first device mistake in the trial's head or losses, or return None if none is found."""

    def run() -> None:
        method = load_method(_with_separate_plugins(trial))
        backbone = Backbone(trunk=torch.nn.Identity, features=N_FEATURES)
        head = method.build_head(backbone, N_CLASSES, trial.parameters).to("meta")
        with _AsOnAGpu():
            outputs = head(torch.empty(N_IMAGES, N_FEATURES, device="meta"))
            labels = torch.empty(N_IMAGES, dtype=torch.int64, device="meta")
            for loss in method.build_losses(trial.parameters):
                loss(outputs, labels, torch.empty(N_IMAGES, device="meta"))

    return _first_mistake(run)


def backbone_mistake(trial: Trial, size: tuple[int, int]) -> str | None:
    """Describe the first device mistake in the trial's trunk, or return None if none is found."""

    def run() -> None:
        adapt_to_size(trunk := load_backbone(_with_separate_plugins(trial)).trunk(), size)
        trunk.to("meta")
        with _AsOnAGpu():
            for is_training in (True, False):
                trunk.train(is_training)(torch.empty(N_IMAGES, 3, *size, device="meta"))

    return _first_mistake(run)


def _with_separate_plugins(trial: Trial) -> Trial:
    """Change the text of the trial's plugins, so that they are loaded again as other modules.

    A plugin may move one of its global tensors to its input's device, and no values come back from `meta`.
    """
    plugins = tuple(plugin.model_copy(update={"source": f"{plugin.source}\n# on meta"}) for plugin in trial.plugins)
    return trial.model_copy(update={"plugins": plugins})


def _first_mistake(run: Callable[[], None]) -> str | None:
    try:
        with torch.random.fork_rng(devices=[]):
            run()
    except _DeviceMistake as mistake:
        return describe_plugin_error(mistake)
    except (Exception, SystemExit):
        # Code that reads a tensor's values cannot go on without them, though it would work on a GPU.
        return None
    return None
