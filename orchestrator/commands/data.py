"""`ordsweep data`: what a sweep's datasets hold."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from analysis.errors import InputError
from orchestrator.planning.cells import Cell, resolve_cells
from orchestrator.planning.datasets import Preparation, SweepDataset
from orchestrator.store.home import Home, PathLike
from orchestrator.sweep.sweep_file import SweepLike, load_sweep
from trainables.data.inspection import contact_sheet, duplicate_sets, leaked_share
from trainables.settings import content_hash


@dataclass(frozen=True)
class DataDescription:
    """One dataset. What needs the images is None when only the labels were read."""

    images: int
    classes: list[str]
    counts: list[int]
    groups: int | None
    dropped: int
    dropped_rows: dict[str, list[str]]  # the rows or files dropped for each reason
    duplicates: list[dict[str, str]] | None  # for each set of identical images, their ids and classes
    group_leak: float | None  # the share of test images whose group is also in training, over the sweep's splits
    duplicate_leak: float | None  # the same for identical images
    class_share_gap: float | None  # the most by which a class's share of a test part differs from its share of all
    size: list[int]
    fingerprint: str | None
    contact_sheet: str | None
    warnings: list[str]


def data(sweep: SweepLike, *, labels_only: bool = False, home: PathLike | None = None) -> dict[str, DataDescription]:
    """Read, pack and describe each dataset. What would stop the sweep from training is among the warnings."""
    sweep, place = load_sweep(sweep), Home(home)
    cells = resolve_cells(sweep)
    preparation = Preparation(sweep, place.datasets)
    preparation.check_labels() if labels_only else preparation.pack()
    return {name: _describe(dataset, cells, place) for name, dataset in preparation.datasets.items()}


def _describe(dataset: SweepDataset, cells: list[Cell], home: Home) -> DataDescription:
    samples, classes, packed = dataset.samples, dataset.listing.classes, dataset.packed
    try:
        splits = list(dataset.splits())
    except InputError:
        splits = []  # the reason is among the obstacles
    tests = [samples.take(split.test.tolist()) for split in splits if len(split.test)]
    gaps = [np.abs(test.counts / len(test) - samples.counts / len(samples)).max() for test in tests]
    dropped_rows: dict[str, list[str]] = {}
    for where, reason in dataset.dropped:
        dropped_rows.setdefault(reason, []).append(where)
    duplicates = [{samples.ids[row]: classes[samples.labels[row]] for row in rows} for rows in duplicate_sets(samples)]
    size = dataset.sweep.datasets[dataset.name].preprocessing(dataset.listing)
    return DataDescription(
        images=len(samples),
        classes=classes,
        counts=samples.counts.tolist(),
        groups=None if samples.groups is None else len(set(samples.groups)),
        dropped=len(dataset.dropped),
        dropped_rows=dropped_rows,
        duplicates=duplicates if packed else None,
        group_leak=leaked_share(samples.groups, splits),
        duplicate_leak=leaked_share(samples.digests, splits),
        class_share_gap=float(max(gaps)) if gaps else None,
        size=[size.height, size.width],
        fingerprint=packed.fingerprint if packed else None,
        contact_sheet=str(_write_contact_sheet(dataset, home)) if packed else None,
        warnings=dataset.cautions() + dataset.obstacles(cells),
    )


def _write_contact_sheet(dataset: SweepDataset, home: Home) -> Path:
    assert dataset.packed is not None
    stem = re.sub(r"[^\w-]+", "_", dataset.name)
    path = (
        home.datasets / "contact-sheets" / f"{stem}-{content_hash([dataset.name, dataset.packed.fingerprint])[:8]}.png"
    )
    path.parent.mkdir(exist_ok=True)
    contact_sheet(dataset.packed, dataset.listing.classes).save(path)
    return path
