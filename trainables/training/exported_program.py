"""A trained network as a `torch.export` program, which runs without any of this code."""

import torch
from torch import Tensor, nn

from analysis.errors import InputError
from trainables.plugins.library import describe_plugin_error

TRIED_BATCH_SIZES = (1, 5)


def example_pixels(count: int, size: tuple[int, int]) -> Tensor:
    """Noise at several levels of brightness."""
    noise = torch.rand(count, *size, 3, generator=torch.Generator().manual_seed(count))
    return (noise * torch.linspace(255, 60, count)[:, None, None, None]).to(torch.uint8)


def export_program(network: nn.Module, size: tuple[int, int]) -> torch.export.ExportedProgram:
    """From N x height x width x 3 uint8, for any N. A program that does not give the network's outputs is refused."""
    try:
        batch = {0: torch.export.Dim("batch")}
        program = torch.export.export(network.eval(), (example_pixels(2, size),), dynamic_shapes=(batch,))
        program.example_inputs = None  # they would be stored as a pickle
        traced = program.module()
        with torch.no_grad():
            for pixels in (example_pixels(count, size) for count in TRIED_BATCH_SIZES):
                torch.testing.assert_close(traced(pixels), network(pixels), rtol=1e-5, atol=1e-5, equal_nan=True)
    except Exception as error:  # torch.export has many kinds of its own
        raise InputError(
            f"torch.export cannot trace this network: {describe_plugin_error(error).splitlines()[0]}\n"
            "A plugin's `forward` must not branch on a tensor's values or on the size of the batch."
        ) from error
    graphs = [part.graph for part in program.graph_module.modules() if isinstance(part, torch.fx.GraphModule)]
    for node in (node for graph in graphs for node in graph.nodes):
        node.meta.pop("stack_trace", None)  # which names the folders of this machine
    return program
