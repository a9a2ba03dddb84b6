"""Expand a sweep into trials, after checking everything that can be checked without training."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from analysis.errors import refuse_if_any
from analysis.stored_plan import StoredPlan, StoredTrial
from orchestrator.datasets import Preparation, SweepDataset
from orchestrator.sweep import Sweep
from trainables.data.dataset import Dataset
from trainables.methods import METHODS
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
    sweep: Sweep
    sources: dict[str, SweepDataset]
    datasets: dict[str, Dataset]
    trials: list[PlannedTrial]  # split by split, so that a partial report is balanced
    to_download: dict[str, str]  # what to do for each dataset that is not here, and so has no trials yet

    def stored(self) -> StoredPlan:
        return StoredPlan(
            name=self.sweep.name,
            settings=self.sweep.model_dump(mode="json", exclude_unset=True),
            scored_share=self.sweep.splits.test or self.sweep.splits.validation,
            scored_on_validation=not self.sweep.splits.test,
            repeats_are_seeds=self.sweep.splits.official,
            datasets={name: source.stored() for name, source in self.sources.items()},
            trials=[planned.row for planned in self.trials],
        )


def make_plan(sweep: Sweep, cache: Path, allow_missing_downloads: bool = False) -> Plan:
    """Nothing is packed until the labels of every dataset have passed."""
    preparation = Preparation(sweep, cache, allow_missing_downloads)
    preparation.problems += _repeated_entries(sweep)
    preparation.check_trainable()
    preparation.pack()
    preparation.check_trainable()  # again, since duplicates and unreadable images are known only now
    datasets = {name: source.packed for name, source in preparation.datasets.items() if source.packed}
    refuse_if_any(preparation.problems + _repeats("datasets", {name: d.fingerprint for name, d in datasets.items()}))
    return Plan(sweep, preparation.datasets, datasets, list(_trials(sweep, datasets)), preparation.to_download)


def _repeated_entries(sweep: Sweep) -> list[str]:
    cells = {
        f"({architecture.name}, {method.name})": (
            architecture.architecture,
            method.method,
            sweep.recipe(architecture, method),
        )
        for architecture in sweep.architectures
        for method in sweep.methods
    }
    return _repeats("entries", cells)


def _repeats(kind: str, content_by_name: dict) -> list[str]:
    first_name: dict = {}
    return [
        f"the {kind} {first_name[content]} and {name} are the same in all but name, so each run would count twice"
        for name, content in content_by_name.items()
        if first_name.setdefault(content, name) != name
    ]


def _trials(sweep: Sweep, datasets: dict[str, Dataset]) -> Iterator[PlannedTrial]:
    splitting = sweep.splits.without_count()
    cells = [(a, m, sweep.recipe(a, m)) for a in sweep.architectures for m in sweep.methods]
    for split in range(sweep.splits.count):
        for name, dataset in datasets.items():
            for architecture, method, recipe in cells:
                trial = Trial(
                    fingerprint=dataset.fingerprint,
                    architecture=architecture.architecture,
                    method=method.method,
                    recipe=recipe,
                    splitting=splitting,
                    split=split,
                )
                row = StoredTrial(
                    trial_id=trial.id,
                    dataset=name,
                    architecture=architecture.name,
                    method=method.name,
                    split=split,
                    rule=METHODS[method.method].rule,
                )
                yield PlannedTrial(trial, row)
