"""Expand a sweep into trials, after checking everything that can be checked without training."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import NamedTuple

from analysis.errors import abbreviate_list, pluralize, raise_if_problems
from analysis.stored.plan import (
    Settling,
    StoredDataset,
    StoredFactor,
    StoredMethod,
    StoredMetric,
    StoredPlan,
    StoredPlugin,
    StoredSearch,
    StoredTrial,
    Tuning,
    without_file_names,
)
from orchestrator.planning.cases import case_problems, thinning_cautions
from orchestrator.planning.cells import Candidate, Cell, device_warnings, resolve_cells
from orchestrator.planning.datasets import DatasetPreparation
from orchestrator.planning.starting_weights import check_unseen, store_starting_weights
from orchestrator.planning.trunk_inputs import memory_warnings
from orchestrator.planning.variants import list_variants, stored_factors
from orchestrator.sweep.entries import MethodEntry
from orchestrator.sweep.schema import Sweep
from trainables.data.columns import columns_file
from trainables.data.dataset import DESCRIPTION_FILE, IMAGES_FILE, Dataset
from trainables.features.extraction import feature_sets
from trainables.plugins.library import Library
from trainables.settings import content_hash
from trainables.trial import Trial, trial_id
from trainables.weights.stored import weights_file


@dataclass(frozen=True)
class PlannedTrial:
    """A trial, together with the names under which this sweep shows it."""

    trial: Trial
    row: StoredTrial  # its entry in the stored plan, which holds those names
    cell_id: str  # It is the same for all splits of a cell, even if tuning chose different settings for them.
    awaits: tuple[str, ...] = ()  # ids of the tuning runs that must finish before its settings are known

    @property
    def id(self) -> str:
        return self.row.trial_id

    @property
    def title(self) -> str:
        if not self.trial.tuning:
            return self.row.title
        return f"{self.row.title} / {self.row.tuned_in_words} / {pluralize(self.trial.recipe.max_epochs, 'epoch')}"

    def in_split(self, split: int) -> "PlannedTrial":
        """Return the same settings in another split, without hashing them again. `cell_id` must be the trial's own."""
        row = self.row.model_copy(update={"trial_id": trial_id(self.cell_id, split), "split": split})
        return PlannedTrial(self.trial.model_copy(update={"split": split}), row, self.cell_id)


@dataclass(frozen=True)
class Plan:
    """A sweep's list of trials, with everything else that a driver needs to train them.

    Datasets are identified by their fingerprints, so a plan also works on a machine that lacks the original images.
    """

    sweep: Sweep
    datasets: dict[str, StoredDataset]
    # The entries are ordered by split, so that an unfinished sweep has about as many results in every cell. Methods
    # that differ only in their decision rule have an entry each, but those entries have the same trial id.
    entries: list[PlannedTrial]
    candidates: dict[tuple[str, ...], list[Candidate]]  # by `StoredTrial.cell`
    varied: dict[str, StoredFactor]
    settling: Settling | None
    cautions: tuple[str, ...] = ()  # what the report should tell its readers
    searches: tuple[StoredSearch, ...] = ()
    tuning_runs: tuple[str, ...] = ()  # the ids of those that the searches have used or are waiting for

    @cached_property
    def trials(self) -> list[PlannedTrial]:
        """List each distinct trial once, as the first entry that has its id."""
        first: dict[str, PlannedTrial] = {}
        return [planned for planned in self.entries if first.setdefault(planned.id, planned) is planned]

    @property
    def rows(self) -> list[StoredTrial]:
        return [planned.row for planned in self.entries]

    @property
    def weights(self) -> dict[str, str]:
        """Return the hash of each architecture's starting weights by its name, if it has any."""
        return {planned.row.architecture: planned.trial.weights for planned in self.entries if planned.trial.weights}

    @property
    def input_files(self) -> list[str]:
        """List the files of packed datasets, external sets and weights that the workers need, relative to the cache."""
        sets = [each for dataset in self.datasets.values() for each in dataset.sets]
        packed = [
            f"{each.fingerprint}/{name}"
            for each in sets
            for name in filter(None, (IMAGES_FILE, DESCRIPTION_FILE, each.attributes_file))
        ]
        columns = {columns_file(each.fingerprint, digest) for each in sets for digest in each.columns.values()}
        return [*packed, *sorted(columns), *map(weights_file, dict.fromkeys(self.weights.values()))]

    @property
    def _cached_files(self) -> list[str]:
        """List the files of starting weights and features that any trial or candidate uses."""
        trials = [planned.trial for planned in self.entries if planned.row.split == 0]
        trials += [candidate.trial for candidates in self.candidates.values() for candidate in candidates]
        features = {
            each.file
            for trial in trials
            if trial.frozen
            for dataset in self.datasets.values()
            for external in (None, *(each.fingerprint for each in dataset.external.values()))
            for each in feature_sets(trial.model_copy(update={"fingerprint": dataset.fingerprint}), external)
        }
        return sorted({*features, *map(weights_file, self.weights.values())})

    @property
    def _architectures_3d(self) -> list[str]:
        if not any("depth" in dataset.preprocessing for dataset in self.datasets.values()):
            return []
        entries, library = self.sweep.architectures, self.sweep.library
        return [entry.name for entry in entries if library.backbone(entry.architecture).takes_volumes]

    @property
    def n_splits(self) -> int:
        """Return the number of splits, which is lower than the sweep's `count` if `settle` stopped it early."""
        return (self.settling and self.settling.splits) or self.sweep.splits.count

    @property
    def tuning(self) -> Tuning | None:
        """Describe the searches for the stored plan, or return None if the sweep has no `tune`."""
        if (tune := self.sweep.tune) is None:
            return None
        splits = self.sweep.splits
        return Tuning(
            metric=tune.metric,
            candidates=max(map(len, self.candidates.values()), default=0),
            halving=tune.halving,
            sees="official_parts" if splits.official else "tuning_part" if splits.tuning_part else "each_split",
            share=splits.tuning_part,
            awaited={planned.id: list(planned.awaits) for planned in self.trials if planned.awaits},
            searches=[search for search in self.searches if search.split < self.n_splits],
            runs=list(self.tuning_runs),
        )

    def stored(self) -> StoredPlan:
        """Return the plan in the form that is saved with the MLflow experiment, where reports read it."""
        variants = {
            each.name: each.entry for each in list_variants(self.sweep, self.sweep.architectures[0], self.varied)
        }
        return StoredPlan(
            name=self.sweep.name,
            settings=without_file_names(self.sweep.model_dump(mode="json", exclude_unset=True, by_alias=True)),
            scored_share=self.sweep.splits.scored_share,
            folds=self.sweep.splits.folds,
            scored_on_validation=not self.sweep.splits.test,
            repeats_are_seeds=self.sweep.splits.official,
            datasets=self.datasets,
            trials=self.rows,
            varied=self.varied,
            settling=self.settling,
            tuning=self.tuning,
            cached_files=self._cached_files,
            cautions=list(self.cautions),
            methods={name: _describe_method(entry, self.sweep.library) for name, entry in variants.items()},
            plugins=[StoredPlugin(**vars(plugin)) for plugin in self.sweep.library.plugins],
            architectures_3d=self._architectures_3d,
            variables={entry.name: list(entry.variables) for entry in self.sweep.architectures if entry.variables},
            baselines=[entry.name for entry in self.sweep.architectures if entry.only_variables],
            random_trunks=[
                entry.name
                for entry in self.sweep.architectures
                if entry.frozen and not (entry.pretrained or entry.weights or entry.only_variables)
                if not self.sweep.library.plugin_that_added("BACKBONES", entry.architecture)
            ],
            own_metrics={
                name: StoredMetric(**vars(metric), version=content_hash(plugin.source))
                for name, metric in self.sweep.plugin_metrics.items()
                if (plugin := self.sweep.library.plugin_that_added("METRICS", name))
            },
        )


def _describe_method(entry: MethodEntry, library: Library) -> StoredMethod:
    """Describe an entry's method with what the entry changes. With another loss, it is not its authors' method."""
    method = library.method(entry.method)
    if entry.loss in (None, method.loss):
        description, source = method.description, method.source
    else:
        parts = "head and batch transform" if method.batch else "head"
        description, source = f"the {parts} of {entry.method}, trained with the loss {entry.loss}", ""
    changes = entry.model_dump(
        mode="json", exclude={"name", "method", "loss", "training"}, exclude_defaults=True, exclude_none=True
    )
    if changes := changes | ({"votes": True} if entry.training.votes else {}):
        listed = ", ".join(f"{key}: {value}" for key, value in changes.items())
        description = f"{description or entry.method} ({listed})"
    return StoredMethod(description=description, source=source)


class Prepared(NamedTuple):
    """The result of `prepare`."""

    plan: Plan
    warnings: list[str]
    n_trials: int  # This also counts the trials of the datasets in `to_download`.
    to_download: dict[str, str]  # instructions for each missing dataset, which has no trials in the plan yet


def prepare(
    sweep: Sweep,
    cache: Path,
    allow_missing_downloads: bool = False,
    on_settings_checked: Callable[[], object] = lambda: None,
) -> Prepared:
    """Read, check and pack the datasets into `cache`, and make the sweep's plan.

    Nothing is packed until the labels of every dataset have passed their checks.
    """
    cells = resolve_cells(sweep, store_starting_weights(sweep, cache))
    on_settings_checked()
    preparation = DatasetPreparation(sweep, cache, allow_missing_downloads)
    preparation.check_trainable(cells)
    preparation.check_reportable(sweep)
    preparation.pack()
    # The check is repeated because only packing reveals duplicates and unreadable images.
    preparation.check_trainable(cells)
    datasets = preparation.datasets
    packed = {name: dataset.packed for name, dataset in datasets.items() if dataset.packed}
    raise_if_problems(preparation.problems + _repeated_datasets(packed) + case_problems(cells, packed))
    check_unseen(sweep, datasets.values(), cache)
    for dataset in datasets.values():
        dataset.save_votes(cells)

    cautions = [f"dataset {name}: {caution}" for name, dataset in datasets.items() for caution in dataset.cautions()]
    cautions += _training_cautions(sweep, cells) + thinning_cautions(cells, packed)
    # These are only printed. The report finds them out from the rest of the plan, or they do not bear on its results.
    printed = [f"dataset {name}: {finding}" for name, dataset in datasets.items() for finding in dataset.findings()]
    printed += [f"dataset {name}: {each.describe_dropped()}" for name, each in datasets.items() if each.dropped]
    sizes = ((*filter(None, [dataset.preprocessing.depth]), *dataset.size) for dataset in packed.values())
    printed += sweep.splits.cautions() + device_warnings(sweep, cells, next(sizes, None))
    printed += memory_warnings(cells, packed, sweep.resources.check_seconds)
    return Prepared(
        make_plan(sweep, cells, {name: dataset.stored(cells) for name, dataset in datasets.items()}, cautions),
        cautions + printed,
        len({cell.trial.cell_id for cell in cells}) * len(sweep.datasets) * sweep.splits.count,
        preparation.to_download,
    )


def _training_cautions(sweep: Sweep, cells: list[Cell]) -> list[str]:
    """Return a message for each training setting that is used as it was given, but is probably not meant."""
    messages = []
    kinds = {entry.frozen for entry in sweep.architectures}
    if len(kinds) > 1 and "lr" in {*sweep.training.model_fields_set, *sweep.vary}:
        messages.append(
            "the sweep's `lr` applies both to frozen and to trained trunks, which need very different rates. Set it "
            "under the `training` of each architecture instead."
        )
    recipes = (cell.trial.recipe for cell in cells)
    if late_steps := sorted(
        {step for recipe in recipes for step in recipe.lr_steps or () if step >= recipe.max_epochs}
    ):
        messages.append(
            f"`lr_steps` lowers the learning rate after epoch {abbreviate_list(late_steps)}, but `max_epochs` "
            "ends training before that has any effect"
        )
    return messages


def make_plan(
    sweep: Sweep, cells: list[Cell], datasets: dict[str, StoredDataset], cautions: Sequence[str] = ()
) -> Plan:
    """Make the plan for packed datasets. `resolve_plan` later applies existing results to it."""
    pairs = list(_in_first_split(cells, datasets))
    entries = [planned.in_split(split) for split in range(sweep.splits.count) for planned, _ in pairs]
    candidates = {planned.row.cell: cell.candidates for planned, cell in pairs}
    return Plan(sweep, datasets, entries, candidates, stored_factors(sweep), sweep.splits.settling(), tuple(cautions))


def _repeated_datasets(datasets: dict[str, Dataset]) -> list[str]:
    """Return a message for each dataset that has the same fingerprint as an earlier one."""
    first_name: dict[str, str] = {}
    return [
        f"the datasets {twin} and {name} differ only in their names, so each run would count twice. Remove one."
        for name, dataset in datasets.items()
        if (twin := first_name.setdefault(dataset.fingerprint, name)) != name
    ]


def _in_first_split(cells: list[Cell], datasets: dict[str, StoredDataset]) -> Iterator[tuple[PlannedTrial, Cell]]:
    for (name, dataset), cell in product(datasets.items(), cells):
        splitting = cell.trial.splitting.model_copy(update=dict.fromkeys(dataset.split_mends, True))
        pool = None if dataset.n_images is None or cell.trial.only_variables else cell.trial.pool or "mean"
        columns = {use: dataset.columns[key] for use, key in cell.column_keys.items()} or None
        place = {"fingerprint": dataset.fingerprint, "columns": columns, "pool": pool, "splitting": splitting}
        trial = cell.trial.model_copy(update=place | {"split": 0})
        row = StoredTrial(
            trial_id=trial.id,
            dataset=name,
            architecture=cell.architecture,
            method=cell.method,
            split=0,
            rule=cell.rule,
            levels=cell.levels,
        )
        yield PlannedTrial(trial, row, trial.cell_id), cell
