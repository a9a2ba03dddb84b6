"""Each (architecture, method) of a sweep, resolved into the settings that its trials share."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

from pydantic import ValidationError

from analysis.errors import InputError, describe_unknown, raise_if_problems
from analysis.scoring.decisions import RULES
from analysis.scoring.metrics import METRICS
from orchestrator.sweep import yaml_text
from orchestrator.sweep.schema import ArchitectureEntry, MethodEntry, Sweep
from orchestrator.sweep.search_space import candidates
from trainables.methods.base import Method
from trainables.plugins import dry_runs
from trainables.plugins.library import method_of
from trainables.recipe import Recipe
from trainables.trial import Trial


@dataclass(frozen=True)
class Candidate:
    values: dict[str, Any]  # of the searched settings
    trial: Trial


@dataclass(frozen=True)
class Cell:
    architecture: str  # as the sweep shows them
    method: str
    rule: str
    trial: Trial  # with no dataset or split yet
    candidates: list[Candidate]  # none if it has nothing to tune


def resolve_cells(sweep: Sweep) -> list[Cell]:
    """Refuses what does not fit together. Entries that differ only in their rule share their trials."""
    cells, problems = [], []
    for architecture in sweep.architectures:
        for method in sweep.methods:
            try:
                trial, rule = _trial(sweep, architecture, method)
                cells.append(
                    Cell(architecture.name, method.name, rule, trial, _candidates(sweep, architecture, method))
                )
            except InputError as error:
                problems.append(f"method {method.name}: {error}")
    first: dict[tuple, Cell] = {}
    for cell in cells:
        if (twin := first.setdefault(_identity(cell), cell)) is not cell:
            problems.append(
                f"({twin.architecture}, {twin.method}) and ({cell.architecture}, {cell.method}) are the same in all "
                "but name, so each run would count twice"
            )
    for name, metric in sweep.plugin_metrics.items():
        dry_runs.try_metric(name, metric)
    raise_if_problems(list(dict.fromkeys(problems or _tuning_problems(sweep, cells))))
    return cells


def _identity(cell: Cell) -> tuple:
    """By head and loss instead of by name, since `clm` with `link: probit` is `clm_probit`."""
    parts, trials = method_of(cell.trial), [each.trial for each in cell.candidates] or [cell.trial]
    settings = tuple(trial.model_copy(update={"method": "", "loss": None}).cell_id for trial in trials)
    return settings, parts.head, repr(parts.loss), cell.rule


def _candidates(sweep: Sweep, architecture: ArchitectureEntry, entry: MethodEntry) -> list[Candidate]:
    """What an entry sets stays as it is, and so does what makes a method itself, such as the link of `clm_probit`."""
    if (tune := sweep.tune) is None:
        return []
    fixed = architecture.training.model_fields_set | entry.training.model_fields_set
    method = sweep.library.method(entry.method, entry.loss)
    free = method.parameters.keys() - method.defaults.keys() - entry.model_fields_set
    space = {("training", name): each for name, each in tune.training.items() if name not in fixed}
    space |= {("method", name): each for name, each in tune.parameters_of(entry.name).items() if name in free}
    found: dict[str, Candidate] = {}
    for point in candidates(space, tune.candidates, sweep.splits.seed) if space else []:
        given = entry.model_dump(exclude_unset=True)
        given["training"] = given.get("training", {})
        for (part, name), value in point.items():
            (given["training"] if part == "training" else given)[name] = value
        try:
            trial, _ = _trial(sweep, architecture, type(entry).model_validate(given))
        except ValidationError as error:
            raise InputError(
                f"a candidate of `tune` does not fit: {'; '.join(yaml_text.problems(error, {}))}"
            ) from None
        resolved = {"training": trial.recipe.model_dump(mode="json"), "method": trial.parameters}
        values = {name if part == "training" else f"method.{name}": resolved[part][name] for part, name in point}
        found.setdefault(trial.cell_id, Candidate(values, trial))
    return list(found.values())


def _tuning_problems(sweep: Sweep, cells: list[Cell]) -> Iterator[str]:
    metrics = {key: part.metric for key, part in [("tune", sweep.tune), ("settle", sweep.splits.settle)] if part}
    for (key, metric), cell in product(metrics.items(), cells):
        if METRICS[metric].needs_probabilities and method_of(cell.trial).kind == "score":
            yield f"`{key}` uses {metric}, which needs probabilities, and {cell.method} gives only a score"
    if sweep.tune:
        keys = [(name, "", name) for name in sweep.tune.training]
        keys += [(key, owner, f"method.{name}") for key, owner, name in sweep.tune.owned_parameters]
        for key, owner, setting in keys:
            owners = (cell for cell in cells if owner in ("", cell.method))
            if not any(setting in each.values for cell in owners for each in cell.candidates):
                yield f"`tune` names {key}, but no method here has it and leaves it unset"


def _trial(sweep: Sweep, architecture: ArchitectureEntry, entry: MethodEntry) -> tuple[Trial, str]:
    """And its decision rule."""
    library = sweep.library
    method = library.method(entry.method, entry.loss)
    rule = entry.rule or method.default_rule
    if RULES[rule].is_fitted and not sweep.splits.test:
        raise InputError(f"with `test: 0`, the rule {rule} would be fitted on the very images that are scored")

    settings: dict[str, Any] = {}
    for layer in (sweep.training, architecture.training, entry.training):
        given = layer.model_dump(exclude_unset=True)
        if given.get("augment") and settings.get("augment"):
            given["augment"] = settings["augment"] | given["augment"]
        settings |= given
    recipe = Recipe(**settings).resolved(
        library.backbone(architecture.architecture, architecture.pretrained).weight_decay
    )
    _check_monitor(sweep, recipe, method)
    monitored = recipe.monitored_metric
    origins = [
        library.origin("BACKBONES", architecture.architecture),
        library.origin("METHODS", entry.method),
        library.origin("METRICS", monitored),
    ]
    trial = Trial(
        fingerprint="",
        architecture=architecture.architecture,
        pretrained=architecture.pretrained,
        method=entry.method,
        loss=None if entry.loss == library.method(entry.method).loss else entry.loss,
        parameters=method.resolved(entry.model_dump(mode="json", include=set(method.parameters)), recipe.max_epochs),
        rule=rule if monitored and not library.metrics[monitored].ignores_rule else None,
        plugins=tuple(dict.fromkeys(filter(None, origins))),
        recipe=recipe,
        splitting=sweep.splits.without_count(),
        split=0,
    )
    if origins[1]:
        dry_runs.try_method(trial)
    return trial, rule


def _check_monitor(sweep: Sweep, recipe: Recipe, method: Method) -> None:
    known = ["val_loss", *(f"val_{name}" for name in sweep.library.metrics)]
    if recipe.monitor is not None and recipe.monitor not in known:
        raise InputError(describe_unknown("monitor", recipe.monitor, known))
    if (name := recipe.monitored_metric) and sweep.library.metrics[name].needs_probabilities and method.kind == "score":
        raise InputError(f"`monitor: {recipe.monitor}` needs probabilities, and its head gives only a score")
