"""Turn a trained network into a `torch.export` program, which runs without ordsweep or its plugins."""

import torch
from torch import Tensor, nn

from analysis.errors import InputError
from trainables.plugins.library import describe_plugin_error

TRIED_BATCH_SIZES = (1, 5)


def example_pixels(count: int, size: tuple[int, int]) -> Tensor:
    """Return `count` uint8 images of repeatable noise, each darker than the one before."""
    noise = torch.rand(count, *size, 3, generator=torch.Generator().manual_seed(count))
    return (noise * torch.linspace(255, 60, count)[:, None, None, None]).to(torch.uint8)


def export_program(network: nn.Module, size: tuple[int, int]) -> torch.export.ExportedProgram:
    """Export the network as a program that takes N x height x width x 3 uint8 images, for any N.

    Raises InputError if the network cannot be traced, or if the program's outputs differ from the network's.
    """
    try:
        batch = {0: torch.export.Dim("batch")}
        program = torch.export.export(network.eval(), (example_pixels(2, size),), dynamic_shapes=(batch,))
        program.example_inputs = None  # Otherwise they would be saved with the program, as a pickle.
        traced = program.module()
        with torch.no_grad():
            for pixels in (example_pixels(count, size) for count in TRIED_BATCH_SIZES):
                torch.testing.assert_close(traced(pixels), network(pixels), rtol=1e-5, atol=1e-5, equal_nan=True)
    except Exception as error:  # torch.export raises many types of error.
        raise InputError(
            f"torch.export cannot trace this network: {describe_plugin_error(error).splitlines()[0]}\n"
            "A plugin's `forward` must not branch on a tensor's values or on the size of the batch."
        ) from error
    graphs = [module.graph for module in program.graph_module.modules() if isinstance(module, torch.fx.GraphModule)]
    for node in (node for graph in graphs for node in graph.nodes):
        node.meta.pop("stack_trace", None)  # A stack trace would reveal the folders of this machine.
    return program
