"""Turn a trained network into `torch.export` programs, which run without ordsweep or its plugins."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from analysis.errors import InputError
from trainables.data.preprocessing import Preprocessing
from trainables.networks.pipeline import Pipeline
from trainables.plugins.library import describe_plugin_error

TRIED_BATCH_SIZES = (1, 5)


class _Trunk(nn.Module):
    """The part of a network that takes a case's images, in chunks of any size."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        return self.network.features(images)


class _Pooling(nn.Module):
    """The part of a network that takes all of one case's features. It gives the raw outputs, and each row's share."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        # A program holds all of its module's weights, even those that it never uses, so the copy has no trunks.
        no_trunks = {id(part.trunk): nn.Identity() for part in network.modules() if isinstance(part, Pipeline)}
        self.network = copy.deepcopy(network, no_trunks)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        return self.network.grade(features), self.network.shares(features)


def example_images(count: int, settings: Preprocessing) -> Tensor:
    """Return `count` prepared images of repeatable noise. Each picture is darker than the one before."""
    generator = torch.Generator().manual_seed(count)
    if settings.features:
        return torch.randn(count, settings.features, generator=generator)
    noise = torch.rand(count, *settings.image_shape, generator=generator)
    return (noise * torch.linspace(255, 60, count)[:, None, None, None]).to(torch.uint8)


def export_programs(
    network: Any, settings: Preprocessing, grades_cases: bool, images_per_row: int = 1
) -> dict[str, torch.export.ExportedProgram]:
    """Return the programs of a model, by the names under which `served_model` asks for them."""
    example = partial(example_images, settings=settings)
    if not grades_cases:
        return {"program": export_program(network, example)}
    trunk = export_program(_Trunk(network), example, images_per_row)
    with torch.no_grad():
        features = network.features(example(max(TRIED_BATCH_SIZES) * images_per_row))
    return {"program": trunk, "pooling": export_program(_Pooling(network), lambda count: features[:count].clone())}


def export_program(network: nn.Module, example: Callable[[int], Tensor], step: int = 1) -> torch.export.ExportedProgram:
    """Export the network as a program that takes any multiple of `step` rows. `example` makes a number of such rows.

    Raises InputError if the network cannot be traced, or if the program's outputs differ from the network's.
    """
    try:
        batch = torch.export.Dim("batch")
        rows = {0: batch if step == 1 else step * batch}
        program = torch.export.export(network.eval(), (example(2 * step),), dynamic_shapes=(rows,))
        program.example_inputs = None  # Otherwise they would be saved with the program, as a pickle.
        traced = program.module()
        with torch.no_grad():
            for inputs in (example(count * step) for count in TRIED_BATCH_SIZES):
                torch.testing.assert_close(traced(inputs), network(inputs), rtol=1e-5, atol=1e-5, equal_nan=True)
    except Exception as error:  # torch.export raises many types of error.
        raise InputError(
            f"torch.export cannot trace this network: {describe_plugin_error(error).splitlines()[0]}\n"
            "A plugin's `forward` must not branch on a tensor's values or on the size of the batch."
        ) from error
    graphs = [module.graph for module in program.graph_module.modules() if isinstance(module, torch.fx.GraphModule)]
    for node in (node for graph in graphs for node in graph.nodes):
        node.meta.pop("stack_trace", None)  # A stack trace would reveal the folders of this machine.
    return program
