"""Work out the full settings of each pair of architecture and method in a sweep, and check that they can be used."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import Any

from pydantic import TypeAdapter, ValidationError

from analysis.errors import InputError, describe_unknown, problem_of, raise_if_problems
from analysis.scoring.decisions import RULES
from analysis.scoring.metrics import METRICS
from analysis.stored.plan import Level, levels_in_words, variables_key
from orchestrator.planning.training_settings import merge_training
from orchestrator.planning.variants import list_variants, stored_factors
from orchestrator.stalls import interrupted_if_stuck
from orchestrator.sweep import yaml_text
from orchestrator.sweep.entries import ArchitectureEntry, MethodEntry
from orchestrator.sweep.schema import Sweep
from orchestrator.sweep.search_space import draw_candidates
from trainables.methods.base import Method
from trainables.plugins import dry_runs
from trainables.plugins.library import load_method
from trainables.recipe import Recipe
from trainables.trial import Trial


@dataclass(frozen=True)
class Candidate:
    """One combination of settings that a search tries."""

    values: dict[str, Any]  # the value of each searched setting, by its name
    trial: Trial  # a template with those values, which has no dataset or split yet


@dataclass(frozen=True)
class Cell:
    """The settings of one architecture with one method at one level of each factor, for every dataset and split.

    `architecture` and `method` are the names that the report shows.
    """

    architecture: str
    method: str
    rule: str
    trial: Trial  # a template, which has no dataset or split yet
    candidates: list[Candidate]  # empty if the cell has nothing to tune
    levels: dict[str, Level] = field(default_factory=dict)

    @property
    def column_keys(self) -> dict[str, str]:
        """For each use in `Trial.columns`, this gives the key of its file in `StoredDataset.columns`."""
        keys = {"variables": variables_key(self.architecture)} if self.trial.variables else {}
        return keys | ({"votes": "votes"} if self.trial.recipe.votes else {})


def resolve_cells(sweep: Sweep, weights: Mapping[str, str] | None = None) -> list[Cell]:
    """Return a cell for each architecture, method and combination of levels. Raise InputError if any settings conflict.

    Method entries that differ only in their decision rule get separate cells, but share their trials. `weights` has
    the hash of each architecture's starting weights. Without it, the cells can be checked but not trained.
    """
    cells, varied = [], stored_factors(sweep)
    problems: list[str] = []
    for architecture in sweep.architectures:
        digest = architecture.weights if weights is None else weights.get(architecture.name)
        for name, method, levels in list_variants(sweep, architecture, varied):
            try:
                trial, rule = _build_trial(sweep, architecture, digest, method)
                candidates = _list_candidates(sweep, architecture, digest, method)
                cells.append(Cell(architecture.name, name, rule, trial, candidates, levels))
            except InputError as error:
                where = f"method {method.name}" + (f" with {levels_in_words(levels)}" if levels else "")
                problems.append(problem_of(f"{method.name}: {error}", f"{where}: {error}"))
    problems += _repeated_cells(cells)
    for name, metric in sweep.plugin_metrics.items():
        with interrupted_if_stuck(f"the metric {name}", sweep.resources.check_seconds):
            dry_runs.try_metric(name, metric)
    raise_if_problems(list(dict.fromkeys(problems or _tuning_problems(sweep, cells))))
    return cells


def _repeated_cells(cells: list[Cell]) -> Iterator[str]:
    """Yield a message for each cell that the report could not tell from an earlier one, by its trials or its name."""
    first_by_identity: dict[tuple, Cell] = {}
    first_by_name: dict[tuple[str, str], Cell] = {}
    for cell in cells:
        twin = first_by_identity.setdefault(_identity(cell), cell)
        differing = [key for key, level in cell.levels.items() if twin.levels.get(key, level) != level]
        if differing and (twin.architecture, twin.levels.keys()) == (cell.architecture, cell.levels.keys()):
            first, second = (levels_in_words({key: each.levels[key] for key in differing}) for each in (twin, cell))
            yield (
                f"`vary`: {first} and {second} give the same trials on {cell.architecture}, so each run would count "
                "twice. Remove a level, or any architecture on which the setting has no effect."
            )
        elif twin is not cell:
            yield (
                f"({twin.architecture}, {twin.method}) and ({cell.architecture}, {cell.method}) differ only in "
                "their names, so each run would count twice. Remove one of them."
            )
        if first_by_name.setdefault((cell.architecture, cell.method), cell).levels.keys() != cell.levels.keys():
            yield f"`vary` makes a method called {cell.method}, which is also an entry's name. Rename that entry."


def _identity(cell: Cell) -> tuple:
    """Return a value that is equal for two cells if they would train and score the same thing.

    Methods are compared by their parts instead of by name, because `clm` with `link: probit` is `clm_probit`.
    """
    method, trials = load_method(cell.trial), [candidate.trial for candidate in cell.candidates] or [cell.trial]
    settings = tuple(trial.model_copy(update={"method": "", "loss": None}).cell_id for trial in trials)
    return settings, method.head, repr(method.loss), method.transform_function, cell.rule


def _list_candidates(
    sweep: Sweep, architecture: ArchitectureEntry, weights: str | None, entry: MethodEntry
) -> list[Candidate]:
    """List the distinct candidates that `tune` gives this architecture and method.

    A setting is not searched if the architecture's or the method's entry sets it. Nor is a parameter that defines the
    method, such as the link of `clm_probit`.
    """
    if (tune := sweep.tune) is None:
        return []
    fixed = architecture.training.model_fields_set | entry.training.model_fields_set
    method = sweep.library.method(entry.method, entry.loss)
    free = method.parameters.keys() - method.defaults.keys() - entry.model_fields_set
    space = {("training", name): choices for name, choices in tune.training.items() if name not in fixed}
    space |= {("method", name): choices for name, choices in tune.parameters_of(entry.name).items() if name in free}
    by_cell_id: dict[str, Candidate] = {}
    for point in draw_candidates(space, tune.candidates, sweep.splits.seed) if space else []:
        settings: dict[str, Any] = {"training": {}} | entry.model_dump(exclude_unset=True)
        for (section, name), value in point.items():
            owner = type(entry.training if section == "training" else entry)
            if not space[section, name].choices and _is_whole_number(owner.model_fields[name].annotation):
                value = round(value)
            (settings["training"] if section == "training" else settings)[name] = value
        try:
            trial, _ = _build_trial(sweep, architecture, weights, type(entry).model_validate(settings))
        except ValidationError as error:
            raise InputError(
                f"`tune` would try an invalid value: {'; '.join(yaml_text.describe_problems(error, {}))}"
            ) from None
        resolved = {"training": trial.recipe.model_dump(mode="json"), "method": trial.parameters}
        values = {
            name if section == "training" else f"method.{name}": resolved[section][name] for section, name in point
        }
        by_cell_id.setdefault(trial.cell_id, Candidate(values, trial))
    return list(by_cell_id.values())


def _is_whole_number(annotation: Any) -> bool:
    schema = TypeAdapter(annotation).json_schema()
    return {each.get("type") for each in schema.get("anyOf", [schema])} - {"null"} == {"integer"}


def _tuning_problems(sweep: Sweep, cells: list[Cell]) -> Iterator[str]:
    """Yield a message for each setting of `tune` or `settle` that cannot work with these cells."""
    metrics = {
        key: section.metric for key, section in [("tune", sweep.tune), ("settle", sweep.splits.settle)] if section
    }
    for (key, metric), cell in product(metrics.items(), cells):
        if METRICS[metric].needs_probabilities and load_method(cell.trial).kind == "score":
            yield f"`{key}` uses {metric}, which needs probabilities, but {cell.method} gives only a score"
    if sweep.tune:
        # Each item holds a key of `tune`, the method that it is for ("" for all), and its name in `Candidate.values`.
        keys = [(name, "", name) for name in sweep.tune.training]
        keys += [(key, owner, f"method.{name}") for key, owner, name in sweep.tune.parameter_keys]
        for key, owner, setting in keys:
            owners = (cell for cell in cells if owner in ("", cell.method))
            if not any(setting in candidate.values for cell in owners for candidate in cell.candidates):
                yield (
                    f"`tune` names {key}, but there is nothing to search: each method that it applies to either has no "
                    "such setting or has a fixed value for it"
                )


def _build_trial(
    sweep: Sweep, architecture: ArchitectureEntry, weights: str | None, entry: MethodEntry
) -> tuple[Trial, str]:
    """Build the template trial for one architecture and method. Return it with its decision rule."""
    library = sweep.library
    method = library.method(entry.method, entry.loss)
    rule = entry.rule or method.default_rule
    if RULES[rule].is_fitted and not sweep.splits.test:
        raise InputError(
            f"with `test: 0`, the rule {rule} would be fitted on the same validation images that are scored. "
            "Add a test part, or choose another rule."
        )

    recipe = merge_training(sweep, architecture, entry.training)
    if recipe.label_noise and not sweep.splits.test:
        raise InputError(
            "`label_noise` moves validation grades, and with `test: 0` those are the grades that are scored. Add a "
            "test part, or remove `label_noise`."
        )
    if (workers := sweep.workers_of(architecture.name)) > recipe.batch_size:
        raise InputError(
            f"{architecture.name} has `workers: {workers}`, but they would share batches of only {recipe.batch_size} "
            "images or cases. `batch_size` counts those of all workers together, so raise it or use fewer workers."
        )
    if recipe.train_blocks:
        dry_runs.try_training_blocks(
            library.backbone(architecture.architecture), architecture.name, recipe.train_blocks
        )
    if recipe.sampling == "ogo_sp" and architecture.pool not in ("mean", "max"):
        raise InputError(
            f"`sampling: ogo_sp` needs one fixed row of features for each case, which `pool: {architecture.pool}` does "
            "not give. Use `sampling: balanced`, or `pool: mean` or `max`."
        )
    if method.batch and architecture.variables and not architecture.frozen:
        raise InputError(
            f"it transforms the pixels of a batch, which would no longer match the `variables` of {architecture.name}. "
            "With `frozen: true`, it transforms the features and the variables together."
        )
    if method.batch and recipe.votes:
        raise InputError(
            "its batch transform makes soft targets from the reference grades, so it cannot also train on `votes`. "
            "Give it `training: {votes: false}`, or remove it."
        )
    _check_monitor(sweep, recipe, method)
    monitored = recipe.monitored_metric
    source_plugins = [
        library.plugin_that_added("BACKBONES", architecture.architecture),
        library.plugin_that_added("METHODS", entry.method),
        library.plugin_that_added("METRICS", monitored),
    ]
    trial = Trial(
        fingerprint="",
        architecture=architecture.architecture,
        pretrained=architecture.pretrained,
        weights=weights,
        frozen=architecture.frozen or None,
        views=architecture.views or None,
        views_by_content=True if architecture.views else None,
        pool=None if architecture.pool == "mean" else architecture.pool,  # The plan fills it in where there are cases.
        variables=tuple(architecture.variables) or None,
        only_variables=architecture.only_variables or None,
        method=entry.method,
        loss=None if entry.loss == library.method(entry.method).loss else entry.loss,
        parameters=method.resolved(entry.model_dump(mode="json", include=set(method.parameters)), recipe.max_epochs),
        # The rule is part of the trial, and so of its id, only if it affects which epoch is chosen.
        rule=rule if monitored and not library.metrics[monitored].ignores_rule else None,
        auc_of_probabilities=True if monitored == "auc" and method.kind == "exceedance" else None,
        plugins=tuple(dict.fromkeys(filter(None, source_plugins))),
        recipe=recipe,
        workers=workers if workers > 1 else None,
        splitting=sweep.splits.as_splitting(),
        split=0,
    )
    # Other built-in parts always fit together.
    if source_plugins[1] or ((trial.loss or recipe.votes) and method.needs_features):
        with interrupted_if_stuck("its dry run", sweep.resources.check_seconds):
            dry_runs.try_method(trial)
    return trial, rule


def _check_monitor(sweep: Sweep, recipe: Recipe, method: Method) -> None:
    """Raise InputError if `monitor` names an unknown metric, or one that cannot be computed for this method."""
    known = ["val_loss", *(f"val_{name}" for name in sweep.library.metrics)]
    if recipe.monitor is not None and recipe.monitor not in known:
        raise InputError(describe_unknown("monitor", recipe.monitor, known))
    if (name := recipe.monitored_metric) and sweep.library.metrics[name].needs_probabilities and method.kind == "score":
        raise InputError(f"`monitor: {recipe.monitor}` needs probabilities, but this method's head gives only a score")


def device_warnings(sweep: Sweep, cells: list[Cell], size: tuple[int, ...] | None) -> list[str]:
    """Warn of plugins that work on a CPU but would fail on a GPU. Trunks are tried only if the images have a `size`."""
    checks: dict[str, Callable[[], str | None]] = {}
    for cell in cells:
        trial = cell.trial
        if sweep.library.plugin_that_added("METHODS", trial.method):
            checks[f"method {cell.method}"] = partial(dry_runs.method_mistake, trial)
        if size and sweep.library.plugin_that_added("BACKBONES", trial.architecture):
            checks[f"architecture {cell.architecture}"] = partial(dry_runs.backbone_mistake, trial, size)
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
