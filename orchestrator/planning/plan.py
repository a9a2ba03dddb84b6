"""Expand a sweep into trials, after checking everything that can be checked without training."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import NamedTuple

from analysis.errors import abbreviate_list, pluralize, raise_if_problems
from analysis.results.settling import planned_looks
from analysis.results.stored_plan import (
    Settling,
    StoredDataset,
    StoredMetric,
    StoredPlan,
    StoredSearch,
    StoredTrial,
    Tuning,
)
from orchestrator.planning.cells import Candidate, Cell, resolve_cells
from orchestrator.planning.datasets import Preparation
from orchestrator.sweep.schema import Sweep
from trainables.settings import content_hash
from trainables.trial import Trial


@dataclass(frozen=True)
class PlannedTrial:
    """A trial, with the names that this sweep shows for it."""

    trial: Trial
    row: StoredTrial
    cell_id: str  # shared by the splits of one (dataset, architecture, method), whatever tuning chose for each
    awaits: tuple[str, ...] = ()  # the tuning runs that must finish before its settings are known

    @property
    def id(self) -> str:
        return self.row.trial_id

    @property
    def title(self) -> str:
        if not self.trial.tuning:
            return self.row.title
        return f"{self.row.title} / {self.row.tuned_in_words} / {pluralize(self.trial.recipe.max_epochs, 'epoch')}"


@dataclass(frozen=True)
class Plan:
    """All that a driver needs. It names datasets by fingerprint, so it holds on a machine without their sources."""

    sweep: Sweep
    datasets: dict[str, StoredDataset]
    # Split by split, so that a partial report is balanced. Entries that differ only in their rule share a trial.
    entries: list[PlannedTrial]
    candidates: dict[tuple[str, str], list[Candidate]]  # by architecture and method
    settling: Settling | None
    searches: tuple[StoredSearch, ...] = ()

    @cached_property
    def trials(self) -> list[PlannedTrial]:
        first: dict[str, PlannedTrial] = {}
        return [planned for planned in self.entries if first.setdefault(planned.id, planned) is planned]

    @property
    def rows(self) -> list[StoredTrial]:
        return [planned.row for planned in self.entries]

    @property
    def n_splits(self) -> int:
        return (self.settling and self.settling.splits) or self.sweep.splits.count

    @property
    def tuning(self) -> Tuning | None:
        if (tune := self.sweep.tune) is None:
            return None
        splits = self.sweep.splits
        return Tuning(
            metric=tune.metric,
            candidates=tune.candidates,
            halving=tune.halving,
            sees="official_parts" if splits.official else "tuning_part" if splits.tuning_part else "each_split",
            share=splits.tuning_part,
            awaited={planned.id: list(planned.awaits) for planned in self.trials if planned.awaits},
            searches=[search for search in self.searches if search.split < self.n_splits],
        )

    def stored(self) -> StoredPlan:
        return StoredPlan(
            name=self.sweep.name,
            settings=self.sweep.model_dump(mode="json", exclude_unset=True, by_alias=True),
            scored_share=self.sweep.splits.test or self.sweep.splits.validation,
            scored_on_validation=not self.sweep.splits.test,
            repeats_are_seeds=self.sweep.splits.official,
            datasets=self.datasets,
            trials=self.rows,
            settling=self.settling,
            tuning=self.tuning,
            own_metrics={
                name: StoredMetric(**vars(metric), version=content_hash(plugin.source))
                for name, metric in self.sweep.plugin_metrics.items()
                if (plugin := self.sweep.library.origin("METRICS", name))
            },
        )


class Prepared(NamedTuple):
    plan: Plan
    warnings: list[str]
    n_trials: int  # those of the datasets in `to_download` included
    to_download: dict[str, str]  # what to do for each dataset that is not here, and so has no trials yet


def prepare(sweep: Sweep, cache: Path, allow_missing_downloads: bool = False) -> Prepared:
    """Read, check and pack the datasets. Nothing is packed until the labels of every dataset have passed."""
    cells = resolve_cells(sweep)
    preparation = Preparation(sweep, cache, allow_missing_downloads)
    preparation.check_trainable(cells)
    preparation.pack()
    preparation.check_trainable(cells)  # again, since duplicates and unreadable images are known only now
    sources = preparation.datasets
    fingerprints = {name: source.packed.fingerprint for name, source in sources.items() if source.packed}
    raise_if_problems(preparation.problems + _repeated_datasets(fingerprints))

    warnings = [f"dataset {name}: {warning}" for name, source in sources.items() for warning in source.warnings()]
    recipes = (cell.trial.recipe for cell in cells)
    if late := sorted({step for recipe in recipes for step in recipe.lr_steps or () if step >= recipe.max_epochs}):
        warnings.append(f"`max_epochs` ends training before the rate drops after epoch {abbreviate_list(late)}")
    return Prepared(
        make_plan(sweep, cells, {name: source.stored() for name, source in sources.items()}),
        warnings,
        len({cell.trial.cell_id for cell in cells}) * len(sweep.datasets) * sweep.splits.count,
        preparation.to_download,
    )


def make_plan(sweep: Sweep, cells: list[Cell], datasets: dict[str, StoredDataset]) -> Plan:
    settling = None
    if settle := sweep.splits.settle:
        looks = planned_looks(sweep.splits.count, settle.every)
        settling = Settling(metric=settle.metric, margin=settle.margin, looks=looks)
    candidates = {(cell.architecture, cell.method): cell.candidates for cell in cells}
    return Plan(sweep, datasets, list(_trials(sweep, cells, datasets)), candidates, settling)


def _repeated_datasets(fingerprints: dict[str, str]) -> list[str]:
    first_name: dict[str, str] = {}
    return [
        f"the datasets {twin} and {name} are the same in all but name, so each run would count twice"
        for name, fingerprint in fingerprints.items()
        if (twin := first_name.setdefault(fingerprint, name)) != name
    ]


def _trials(sweep: Sweep, cells: list[Cell], datasets: dict[str, StoredDataset]) -> Iterator[PlannedTrial]:
    for split, (name, dataset), cell in product(range(sweep.splits.count), datasets.items(), cells):
        trial = cell.trial.model_copy(update={"fingerprint": dataset.fingerprint, "split": split})
        row = StoredTrial(
            trial_id=trial.id,
            dataset=name,
            architecture=cell.architecture,
            method=cell.method,
            split=split,
            rule=cell.rule,
        )
        yield PlannedTrial(trial, row, trial.cell_id)
