"""Trace a trained network into programs that run without ordsweep or its plugins.

A program is a Python function that only calls torch's operators, and takes its weights as arguments. So a model holds
its weights once, and loads without the parts of torch that trace, which take seconds to import.
"""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from analysis.errors import InputError
from orchestrator.models.description import ModelDescription
from orchestrator.models.grader import torch_program
from trainables.data.preprocessing import Preprocessing
from trainables.plugins.library import describe_plugin_error
from trainables.training.checkpoint import Tensors, copy_for_saving

TRIED_BATCH_SIZES = (1, 5)


class Traced(NamedTuple):
    exported: ExportedProgram
    source: str
    tensors: Tensors  # by their names in the file of weights, if they are in it


class _Trunk(nn.Module):
    """The part of a network that takes a case's images, in chunks of any size."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        return self.network.features(images)


class _Pooling(_Trunk):
    """The part of a network that takes all of one case's features. It gives the raw outputs, and each row's share."""

    def forward(self, features: Tensor, variables: Tensor | None = None) -> Any:
        return self.network.grade(features, variables=variables), self.network.shares(features)


def example_images(count: int, settings: Preprocessing) -> Tensor:
    """Return `count` prepared images of repeatable noise. Each picture is darker than the one before."""
    generator = torch.Generator().manual_seed(count)
    if settings.features:
        return torch.randn(count, settings.features, generator=generator)
    noise = torch.rand(count, *settings.image_shape, generator=generator)
    return (noise * torch.linspace(255, 60, count)[:, None, None, None]).to(torch.uint8)


def example_variables(count: int, network: Any) -> dict[str, Tensor]:
    """Return repeatable noise as the keyword `variables` of `count` cases, or nothing if the network takes none."""
    if not (variables := getattr(network, "variables", ())):
        return {}
    shape = count, sum(variable.width for variable in variables)
    return {"variables": torch.randn(shape, generator=torch.Generator().manual_seed(count))}


def export_programs(network: Any, description: ModelDescription) -> dict[str, Traced]:
    """Return the programs of a model, by the names under which `grader` asks for them."""

    def example(count: int) -> Tensor:
        return torch.empty(count, 0) if description.only_variables else example_images(count, description.settings)

    if description.grades_cases:
        trunk = export_program(_Trunk(network), example, description.images_per_row)
        return {"program": trunk, "pooling": export_pooling(network, description)}
    whole = export_program(network, example, of_each_row=partial(example_variables, network=network))
    return {"program": whole}


def export_pooling(network: Any, description: ModelDescription) -> Traced:
    with torch.no_grad():
        rows = network.features(
            example_images(max(TRIED_BATCH_SIZES) * description.images_per_row, description.settings)
        )
    return export_program(
        _Pooling(network), lambda count: rows[:count].clone(), of_all_rows=example_variables(1, network)
    )


def save_programs(artifacts: Path, programs: dict[str, Traced], weights: bytes) -> None:
    """Write each program, and beside it the few constants that it needs and the file of weights lacks."""
    stored = safetensors.torch.load(weights)
    for name, (_, source, tensors) in programs.items():
        constants = {key: each for key, each in tensors.items() if key not in stored or not stored[key].equal(each)}
        (artifacts / f"{name}.py").write_text(source, "utf-8")
        (artifacts / f"{name}.safetensors").write_bytes(safetensors.torch.save(copy_for_saving(constants)))


def export_program(
    network: nn.Module,
    example: Callable[[int], Tensor],
    step: int = 1,
    *,
    of_each_row: Callable[[int], dict[str, Tensor]] = lambda _: {},
    of_all_rows: dict[str, Tensor] | None = None,
) -> Traced:
    """Export the network as a program that takes any multiple of `step` rows. `example` makes a number of such rows.

    Keyword arguments either have as many rows, and `of_each_row` makes them, or keep the shape of `of_all_rows`.

    Raises InputError if the network cannot be traced, or if the program's outputs differ from the network's.
    """
    fixed = of_all_rows or {}
    # A trace can depend on how the weights lie in memory, and a served model reads them as contiguous.
    for tensor in [*network.parameters(), *network.buffers()]:
        tensor.data = tensor.data.contiguous()
    try:
        batch, first, growing = torch.export.Dim("batch"), example(2 * step), of_each_row(2 * step)
        shapes = [{0: batch if step == 1 else step * batch}] * (1 + len(growing)) + [None] * len(fixed)
        program = torch.export.export(network.eval(), (first,), growing | fixed, dynamic_shapes=tuple(shapes))
        if any(program.graph_module.children()):  # This inlines any block under `no_grad` or `autocast`.
            program = program.run_decompositions({})
        program.example_inputs = None  # Otherwise they would be saved with the program, as a pickle.
        traced = Traced(program, *_as_python(program))
        run = torch_program(traced.source, traced.tensors)
        for count in TRIED_BATCH_SIZES:
            inputs, keywords = example(count * step), of_each_row(count * step) | fixed
            with torch.no_grad():
                found, expected = run(inputs, *keywords.values()), network(inputs, **keywords)
            expected = [each.numpy() for each in (expected if isinstance(expected, tuple) else [expected])]
            torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5, equal_nan=True)
    except Exception as error:  # torch.export raises many types of error.
        raise InputError(
            f"torch.export cannot trace this network: {describe_plugin_error(error).splitlines()[0]}\n"
            "A plugin's `forward` must not branch on a tensor's values or on the size of the batch."
        ) from error
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # A stack trace would reveal the folders of this machine.
    return traced


def _as_python(program: ExportedProgram) -> tuple[str, Tensors]:
    held, code = program.state_dict | program.constants, program.graph.python_code("self")
    targets = [each.target for each in program.graph_signature.input_specs if each.target]
    names = [target.removeprefix("network.").removeprefix("members.") for target in targets]
    used = set(re.findall(r"\w+", code.src))
    imports = "".join(f"{_import_line(name, value)}\n" for name, value in code.globals.items() if name in used)
    source = f'"""A network that torch.export traced."""\n\n{imports}\nTENSORS = {names!r}\n{code.src}\n'
    return source, {name: held[target].contiguous() for name, target in zip(names, targets, strict=True)}


def _import_line(name: str, value: Any) -> str:
    if isinstance(value, float):
        return f"{name} = float('{value}')"
    if isinstance(value, ModuleType):
        return f"import {value.__name__} as {name}"
    return f"from {value.__module__} import {value.__name__} as {name}"
