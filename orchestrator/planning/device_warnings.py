"""Warn about plugins that work on a CPU but would fail on a GPU. Built-in methods and backbones are not run."""

from collections.abc import Callable, Iterable
from functools import partial

from orchestrator.planning.cells import Cell
from orchestrator.planning.datasets import SweepDataset
from orchestrator.stalls import interrupted_if_stuck
from orchestrator.sweep.schema import Sweep
from trainables.plugins.device_checks import backbone_mistake, method_mistake
from trainables.recipe import input_size


def device_warnings(sweep: Sweep, cells: list[Cell], datasets: Iterable[SweepDataset]) -> list[str]:
    size = next((dataset.packed.size for dataset in datasets if dataset.packed), None)
    checks: dict[str, Callable[[], str | None]] = {}
    for cell in cells:
        trial = cell.trial
        if sweep.library.plugin_that_added("METHODS", trial.method):
            checks[f"method {cell.method}"] = partial(method_mistake, trial)
        if size and sweep.library.plugin_that_added("BACKBONES", trial.architecture):
            checks[f"architecture {cell.architecture}"] = partial(
                backbone_mistake, trial, input_size(size, trial.recipe.augment)
            )
    warnings = []
    for subject, find_mistake in checks.items():
        with interrupted_if_stuck(f"the dry run of the {subject}", sweep.resources.check_seconds):
            mistake = find_mistake()
        if mistake:
            warnings.append(
                f"the {subject} would fail on a GPU ({mistake}). Compute with torch, make each new tensor with the "
                "`device=` of an input, and keep a module's constants with `register_buffer`."
            )
    return warnings
