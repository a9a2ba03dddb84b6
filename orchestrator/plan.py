"""Expand a sweep into trials, after checking everything that can be checked without training."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import NamedTuple

from analysis.errors import refuse_if_any, some
from analysis.stored_plan import StoredDataset, StoredMetric, StoredPlan, StoredTrial
from orchestrator.cells import Cell, resolve_cells
from orchestrator.datasets import Preparation
from orchestrator.sweep import Sweep
from trainables.settings import content_hash
from trainables.trial import Trial


@dataclass(frozen=True)
class PlannedTrial:
    """A trial, with the names that this sweep shows for it."""

    trial: Trial
    row: StoredTrial

    @property
    def id(self) -> str:
        return self.row.trial_id


@dataclass(frozen=True)
class Plan:
    """All that a driver needs. It names datasets by fingerprint, so it holds on a machine without their sources."""

    sweep: Sweep
    datasets: dict[str, StoredDataset]
    trials: list[PlannedTrial]  # split by split, so that a partial report is balanced
    rows: list[StoredTrial]  # of the report: more than the trials, where entries differ only in their rule

    def stored(self) -> StoredPlan:
        return StoredPlan(
            name=self.sweep.name,
            settings=self.sweep.model_dump(mode="json", exclude_unset=True, by_alias=True),
            scored_share=self.sweep.splits.test or self.sweep.splits.validation,
            scored_on_validation=not self.sweep.splits.test,
            repeats_are_seeds=self.sweep.splits.official,
            datasets=self.datasets,
            trials=self.rows,
            own_metrics={
                name: StoredMetric(**vars(metric), version=content_hash(plugin.source))
                for name, metric in self.sweep.own_metrics.items()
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
    refuse_if_any(preparation.problems + _repeated_datasets(fingerprints))

    warnings = [f"dataset {name}: {warning}" for name, source in sources.items() for warning in source.warnings()]
    recipes = (cell.trial.recipe for cell in cells)
    if late := sorted({step for recipe in recipes for step in recipe.lr_steps or () if step >= recipe.max_epochs}):
        warnings.append(f"`max_epochs` ends training before the rate drops after epoch {some(late)}")
    return Prepared(
        make_plan(sweep, cells, {name: source.stored() for name, source in sources.items()}),
        warnings,
        len({cell.trial.cell_id for cell in cells}) * len(sweep.datasets) * sweep.splits.count,
        preparation.to_download,
    )


def make_plan(sweep: Sweep, cells: list[Cell], datasets: dict[str, StoredDataset]) -> Plan:
    rows = list(_trials(sweep, cells, datasets))
    trials: dict[str, PlannedTrial] = {}
    for planned in rows:
        trials.setdefault(planned.id, planned)
    return Plan(sweep, datasets, list(trials.values()), [planned.row for planned in rows])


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
        yield PlannedTrial(trial, row)
