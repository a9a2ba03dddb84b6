"""Each (architecture, method) of a sweep, resolved into the settings that its trials share."""

from dataclasses import dataclass
from typing import Any

from analysis.decisions import RULES
from analysis.errors import InputError, refuse_if_any, unknown
from orchestrator.sweep import ArchitectureEntry, MethodEntry, Sweep
from trainables import dry_runs
from trainables.library import method_of
from trainables.method import Method
from trainables.recipe import Recipe
from trainables.trial import Trial


@dataclass(frozen=True)
class Cell:
    architecture: str  # as the sweep shows them
    method: str
    rule: str
    trial: Trial  # with no dataset or split yet


def resolve_cells(sweep: Sweep) -> list[Cell]:
    """Refuses what does not fit together. Entries that differ only in their rule share their trials."""
    cells, problems = [], []
    for architecture in sweep.architectures:
        for method in sweep.methods:
            try:
                cells.append(_cell(sweep, architecture, method))
            except InputError as error:
                problems.append(f"method {method.name}: {error}")
    first: dict[tuple, Cell] = {}
    for cell in cells:
        # By head and loss instead of by name, since `clm` with `link: probit` is `clm_probit`.
        parts, nameless = method_of(cell.trial), cell.trial.model_copy(update={"method": "", "loss": None})
        if (twin := first.setdefault((nameless.cell_id, parts.head, repr(parts.loss), cell.rule), cell)) is not cell:
            problems.append(
                f"({twin.architecture}, {twin.method}) and ({cell.architecture}, {cell.method}) are the same in all "
                "but name, so each run would count twice"
            )
    for name, metric in sweep.own_metrics.items():
        dry_runs.try_metric(name, metric)
    refuse_if_any(list(dict.fromkeys(problems)))
    return cells


def _cell(sweep: Sweep, architecture: ArchitectureEntry, entry: MethodEntry) -> Cell:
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
    return Cell(architecture.name, entry.name, rule, trial)


def _check_monitor(sweep: Sweep, recipe: Recipe, method: Method) -> None:
    known = ["val_loss", *(f"val_{name}" for name in sweep.library.metrics)]
    if recipe.monitor is not None and recipe.monitor not in known:
        raise InputError(unknown("monitor", recipe.monitor, known))
    if (name := recipe.monitored_metric) and sweep.library.metrics[name].needs_probabilities and method.kind == "score":
        raise InputError(f"`monitor: {recipe.monitor}` needs probabilities, and its head gives only a score")
