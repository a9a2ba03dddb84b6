"""Expand a sweep into trials, after checking everything that can be checked without training."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from analysis.errors import InputError, refuse_if_any
from analysis.stored_plan import StoredDataset, StoredPlan, StoredTrial
from orchestrator.sweep import Sweep
from trainables.backbones import BACKBONES
from trainables.data.dataset import Dataset
from trainables.data.packing import pack
from trainables.data.samples import Samples
from trainables.data.source import Listing
from trainables.data.splits import Splitter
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
    listings: dict[str, Listing]
    datasets: dict[str, Dataset]
    trials: list[PlannedTrial]  # split by split, so that a partial report is balanced

    def stored(self) -> StoredPlan:
        datasets = {
            name: StoredDataset(
                fingerprint=dataset.fingerprint,
                classes=self.listings[name].classes,
                counts=dataset.samples.counts.tolist(),
            )
            for name, dataset in self.datasets.items()
        }
        return StoredPlan(
            name=self.sweep.name,
            settings=self.sweep.model_dump(mode="json", exclude_unset=True),
            test_share=self.sweep.splits.test,
            datasets=datasets,
            trials=[planned.row for planned in self.trials],
        )


def make_plan(sweep: Sweep, cache: Path) -> Plan:
    """Nothing is written under `cache` until the labels of every dataset have passed."""
    problems: list[str] = []
    listings: dict[str, Listing] = {}
    for name, source in sweep.datasets.items():
        with _noting(problems, name):
            listings[name] = listing = source.read(sweep.folder)
            problems += _size_problems(sweep, name, listing)
            _check_splits(sweep, listing.samples, listing.classes)
    refuse_if_any(problems + _repeated_entries(sweep))

    datasets: dict[str, Dataset] = {}
    for name, listing in listings.items():
        with _noting(problems, name):
            datasets[name] = pack(listing, sweep.datasets[name].preprocessing(listing), cache)
            _check_splits(sweep, datasets[name].samples, listing.classes)  # duplicates are known only now
    refuse_if_any(problems + _repeats("datasets", {name: d.fingerprint for name, d in datasets.items()}))
    return Plan(sweep, listings, datasets, list(_trials(sweep, datasets)))


@contextmanager
def _noting(problems: list[str], dataset: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        problems.append(f"dataset {dataset}: {error}")


def _check_splits(sweep: Sweep, samples: Samples, classes: list[str]) -> None:
    splitter = Splitter(samples, sweep.splits, classes)
    for number in range(sweep.splits.count):
        splitter.split(number)


def _size_problems(sweep: Sweep, name: str, listing: Listing) -> list[str]:
    size = sweep.datasets[name].preprocessing(listing)
    return [
        f"dataset {name}: images of {size.height} x {size.width} pixels are too small for {entry.name}. "
        f"Give the dataset `size: {smallest}` or more."
        for entry in sweep.architectures
        if min(size.height, size.width) < (smallest := BACKBONES[entry.architecture].smallest_side)
    ]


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
