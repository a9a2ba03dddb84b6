"""Read, check and pack a sweep's datasets, and describe them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import islice
from pathlib import Path

import numpy as np

from analysis.errors import InputError, abbreviate_list, pluralize, raise_if_problems
from analysis.stored.plan import PartCounts, StoredDataset, nameless
from orchestrator.planning.attributes_file import save_attributes
from orchestrator.planning.cells import Cell
from orchestrator.planning.copy_findings import find_copies
from orchestrator.planning.external_sets import ExternalSet
from orchestrator.planning.safe_splits import choose_for_tuning, choose_splitting, count_taken_out
from orchestrator.planning.split_cautions import count_repeated_splits, split_cautions
from orchestrator.stalls import interrupted_if_stuck
from orchestrator.sweep.schema import Sweep
from trainables.data.copies import duplicate_sets
from trainables.data.dataset import Dataset
from trainables.data.external import Parent
from trainables.data.files.downloads import DataNotDownloaded
from trainables.data.files.path_resolver import NoSuchPath, PathResolver
from trainables.data.formats.grades import class_warnings, require_two_classes
from trainables.data.inspection import leaked_share
from trainables.data.packing import pack
from trainables.data.samples import PARTS, Samples
from trainables.data.source import Dropped, Listing, Source, count_reasons
from trainables.data.splits.split import Split, SplitKeys, Splitting
from trainables.data.splits.splitter import Splitter
from trainables.features import oversampling
from trainables.plugins.dry_runs import try_backbone
from trainables.plugins.library import load_backbone
from trainables.recipe import input_size
from trainables.trial import Trial


@dataclass
class SweepDataset:
    """One of a sweep's datasets. At first only its labels are read. `pack` reads the images and fills in the rest."""

    name: str
    sweep: Sweep
    listing: Listing
    packed: Dataset | None = None
    dropped_in_packing: list[Dropped] = field(default_factory=list)
    attributes_file: str = ""
    external: dict[str, ExternalSet] = field(default_factory=dict)

    @property
    def source(self) -> Source:
        return self.sweep.datasets[self.name]

    @property
    def samples(self) -> Samples:
        return self.listing.samples if self.packed is None else self.packed.samples

    @property
    def dropped(self) -> list[Dropped]:
        return self.listing.dropped + self.dropped_in_packing

    def pack(self, cache: Path) -> None:
        self.packed, self.dropped_in_packing = pack(self.source, self.listing, cache)
        self.attributes_file = save_attributes(self.packed, self.listing.attributes)
        vars(self).pop("splitting", None)  # Packing reveals the copies, so it has to be chosen again.

    @cached_property
    def splitting(self) -> Splitting:
        return choose_splitting(self.samples, self.listing.classes, self.sweep)

    def _tuning_splitting(self) -> Splitting:
        return choose_for_tuning(self.samples, self.listing.classes, self.sweep, self.splitting)

    def splits(self) -> Iterator[Split]:
        splitter = Splitter(self.samples, self.splitting, self.listing.classes)
        return map(splitter.split, range(self.sweep.splits.count))

    def taken_out_of_training(self) -> dict[str, int]:
        if not self.splitting.drops_leaks:
            return {}
        return count_taken_out(self.samples, self.sweep.splits, islice(self.splits(), self.sweep.splits.folds or 1))

    def training_problems(self, cells: list[Cell]) -> list[str]:
        """Return a message for each reason why the sweep cannot be trained on this dataset."""
        problems = []
        checks: list[Callable[[], object]] = [
            partial(self._check_size, cell.architecture, trial)
            for cell in cells
            for trial in (cell.trial, *(candidate.trial for candidate in cell.candidates))
        ]
        checks.append(partial(require_two_classes, self.listing.classes, self.samples.counts))
        checks += [self._check_named_parts, self._check_splits]
        for check in checks:
            try:
                check()
            except InputError as error:
                problems.append(str(error))
        return list(dict.fromkeys(problems))

    def _check_size(self, architecture: str, trial: Trial) -> None:
        """Raise InputError if the crop is larger than the images, or the trial cannot take their size or number."""
        size = self.source.preprocessing(self.listing)
        height, width = input_size((size.height, size.width), trial.recipe.augment)
        if height > size.height or width > size.width:
            raise InputError(
                f"a crop of {height} x {width} pixels does not fit in images of {size.height} x {size.width}"
            )
        with interrupted_if_stuck(f"the dry run of {architecture}", self.sweep.resources.check_seconds):
            try_backbone(load_backbone(trial), architecture, height, width)
        if trial.recipe.sampling == "ogo_sp" and len(self.samples) > oversampling.MAX_IMAGES:
            raise InputError(
                f"`sampling: ogo_sp` is limited to {oversampling.MAX_IMAGES:,} images. Use `sampling: balanced`."
            )

    def _check_named_parts(self) -> None:
        """Raise InputError if the data holds some images out, and the sweep file does not say what to do."""
        settings = self.sweep.splits
        if (keys := self.listing.keys_for_parts) and (settings.official or "official" not in settings.model_fields_set):
            raise InputError(
                f"it says which images are held out. To keep those parts, give it {keys}, and set `official: true` "
                "under `splits`. To split all images afresh, set `official: false`."
            )
        held_out = [part for part in PARTS[1:] if part in (self.samples.parts or ())]
        if held_out and "official" not in settings.model_fields_set:
            raise InputError(
                f"it has a {' and a '.join(held_out)} part of its own. Under `splits`, set `official: true` to keep "
                "its parts, or `official: false` to pool all its images and split them afresh."
            )

    def _check_splits(self) -> None:
        """Draw every split, which raises InputError if one of them cannot be made."""
        try:
            for _ in self.splits():
                pass
            if self.sweep.tune:
                Splitter(self.samples, self._tuning_splitting(), self.listing.classes).for_tuning(0)
        except InputError as error:
            if len(self.listing.secret_names) < 2 or "group_tag" in self.source.model_fields_set:
                raise
            raise InputError(
                f"{error} Its groups are the {len(self.listing.secret_names):,} values of the files' PatientID. If "
                "those do not name the patients, set `group_tag: null`."
            ) from None

    @property
    def _keeps_official_leaks(self) -> bool:
        return self.sweep.splits.official and not self.sweep.splits.grouped

    def cautions(self) -> list[str]:
        """Return what a reader of the results should know. These are stored, so they name no patient and no file."""
        messages = class_warnings(self.listing.classes, self.samples.counts)
        if self.samples.groups and len(set(self.samples.groups)) == len(self.samples):
            messages.append(
                "every group has one image, so grouping changes nothing. If some patients have several images, its "
                "groups are not the patients."
            )
        with suppress(InputError):  # `training_problems` reports splits that cannot be made.
            messages += split_cautions(self.samples, self.listing.classes, self.sweep.splits, list(self.splits()))
        for key, external in self.external.items():
            messages += [f"external set {key}: {caution}" for caution in external.cautions()]
        return messages

    def findings(self) -> list[str]:
        """Describe for the terminal, with real names, what the stored plan holds as counts for the report to state."""
        messages, settings = [], self.sweep.splits
        copies = find_copies(self.samples, with_ids=True, keeps_leaks=self._keeps_official_leaks)
        if findings := ([copies.describe_grades()] if copies.with_different_grades else []) + copies.across_parts:
            messages.append(f"{', and '.join(findings)}. `duplicates: drop` or `exclude` removes such copies.")
        with suppress(InputError):
            if taken_out := self.taken_out_of_training():
                images = pluralize(sum(taken_out.values()), "image")
                messages.append(f"{images} taken out of training ({_list_counts(taken_out)}).")
            if not settings.grouped and (leak := leaked_share(self.samples.groups, self.splits())):
                messages.append(
                    f"with `grouped: false`, {100 * leak:.3g}% of the scored images have a group, such as a patient, "
                    "that is also trained on. The report states this leak."
                )
            if not self.samples.folds and (repeated := count_repeated_splits(self.samples, settings, self.splits())):
                messages.append(
                    f"it has too few groups or images for {settings.count} different splits. The number of "
                    f"different test parts is only {settings.count - repeated}."
                )
        for key, external in self.external.items():
            messages += [f"external set {key}: {finding}" for finding in external.findings()]
        return messages

    def describe_dropped(self) -> str:
        reasons = _list_counts(count_reasons(self.dropped))
        return f"{pluralize(len(self.dropped), 'row')} dropped ({reasons}). `ordsweep data` lists them."

    def _count_parts(self, split: Split) -> dict[str, PartCounts]:
        assert self.packed is not None
        return {
            part: PartCounts(
                counts=np.bincount(self.samples.labels[rows], minlength=self.samples.n_classes).tolist(),
                groups=len(set(self.packed.patients[rows])),
            )
            for part in PARTS
            if len(rows := getattr(split, part))
        }

    def stored(self) -> StoredDataset:
        """Summarise the packed dataset for the plan that is stored with the sweep."""
        assert self.packed is not None
        return StoredDataset(
            fingerprint=self.packed.fingerprint,
            classes=self.listing.classes,
            counts=self.samples.counts.tolist(),
            preprocessing=self.source.preprocessing(self.listing).to_json(),
            dropped=len(self.dropped),
            exclusions=count_reasons([Dropped(where, nameless(reason)) for where, reason in self.dropped]),
            groups=len(set(self.packed.patients)),
            first_split=self._count_parts(next(self.splits())),
            split_mends=_mends_in(self.splitting),
            tuning_mends=_mends_in(self._tuning_splitting()),
            repeated_splits=count_repeated_splits(self.samples, self.sweep.splits, self.splits()),
            group_leak=leaked_share(self.samples.groups, self.splits()),
            duplicate_leak=leaked_share(self.samples.copy_keys, self.splits()) if duplicate_sets(self.samples) else 0.0,
            taken_out_of_training=self.taken_out_of_training(),
            copies=find_copies(self.samples, keeps_leaks=self._keeps_official_leaks),
            has_dicom=self.packed.has_dicom,
            attributes_file=self.attributes_file,
            external={key: external.stored() for key, external in self.external.items()},
        )


def _mends_in(splitting: Splitting) -> list[str]:
    return sorted(splitting.model_dump(exclude_none=True).keys() - SplitKeys.model_fields.keys())


def _list_counts(count_by_reason: dict[str, int]) -> str:
    return abbreviate_list((f"{reason}: {count:,}" for reason, count in count_by_reason.items()), 3, "; ")


class DatasetPreparation:
    """Reads, checks and packs all datasets of a sweep. Creating it reads their labels.

    Every dataset goes through a step before any goes on to the next, so that the user sees all of that step's problems
    at once. With `allow_missing_downloads`, a public dataset that has not been downloaded is not a problem. It is left
    out, and `to_download` says how to get it.
    """

    def __init__(self, sweep: Sweep, cache: Path, allow_missing_downloads: bool = False) -> None:
        self.datasets: dict[str, SweepDataset] = {}
        self.to_download: dict[str, str] = {}
        self.problems: list[str] = []
        self._sources, self._cache, self._allow_missing_downloads = sweep.datasets, cache, allow_missing_downloads
        # Everything that has to be packed, by the name of its dataset and, for an external set, its key.
        self._packable: dict[tuple[str, str | None], SweepDataset | ExternalSet] = {}
        resolver = PathResolver(sweep.folder, cache)
        for name, source in sweep.datasets.items():
            with self._collecting_problems(name):
                parent = Parent.read(source, resolver)
                self.datasets[name] = self._packable[name, None] = SweepDataset(name, sweep, parent.listing)
                for key, settings in source.external.items():
                    with self._collecting_problems(name, key):
                        external = ExternalSet(
                            *parent.read_external(settings, resolver), parent.listing, not settings.bits
                        )
                        external.check_patients()
                        self.datasets[name].external[key] = self._packable[name, key] = external
        # Bad rows are not reported yet. Only packing finds a dataset's bad images, and both are then listed together.
        self._with_bad_rows = [place for place, dataset in self._packable.items() if dataset.listing.problems]

    def check_labels(self) -> None:
        """Raise InputError for the problems found so far, including bad rows, without reading any image."""
        for place in self._with_bad_rows:
            with self._collecting_problems(*place):
                raise_if_problems(self._packable[place].listing.problems)
        raise_if_problems(self.problems)

    def check_trainable(self, cells: list[Cell]) -> None:
        """Add to `problems` every reason why these cells cannot be trained on a dataset. Nothing is raised."""
        for name, dataset in self.datasets.items():
            if (name, None) not in self._with_bad_rows:
                self.problems += [f"dataset {name}: {obstacle}" for obstacle in dataset.training_problems(cells)]

    def check_reportable(self, sweep: Sweep) -> None:
        """Add to `problems` if `report:` names a grade, attribute or metric that there is not. Nothing is raised."""
        if len(self.datasets) == len(sweep.datasets) and not self.to_download:
            classes = {name: dataset.listing.classes for name, dataset in self.datasets.items()}
            attributes = {name for each in self._packable.values() for name in each.listing.attributes}
            self.problems += sweep.report.problems(classes, attributes, list(sweep.library.metrics))

    def pack(self) -> None:
        """Pack every dataset, and raise InputError if there are problems.

        If a problem is already known, nothing is written. Only the datasets with bad rows are then read, to list their
        bad images too.
        """
        for place in self._with_bad_rows if self.problems or self._with_bad_rows else self._packable:
            with self._collecting_problems(*place):
                self._packable[place].pack(self._cache)
        raise_if_problems(self.problems)
        for name, dataset in self.datasets.items():
            for key, external in dataset.external.items():
                with self._collecting_problems(name, key):
                    external.leave_out_shared(dataset.samples, self._cache)
        raise_if_problems(self.problems)

    @contextmanager
    def _collecting_problems(self, name: str, key: str | None = None) -> Iterator[None]:
        """Catch an InputError about a dataset or its external set `key`, to report it together with the others."""
        title = name if key is None else f"{name}, external set {key}"
        try:
            with _saying_how_to_get(self._sources[name] if key is None else self._sources[name].external[key]):
                yield
        except InputError as error:
            if isinstance(error, DataNotDownloaded) and self._allow_missing_downloads:
                self.to_download[title] = str(error)
                if key is None:
                    self.datasets.pop(name, None)
                elif name in self.datasets:
                    self.datasets[name].external.pop(key, None)
            else:
                self.problems.append(f"dataset {title}: {error}")


@contextmanager
def _saying_how_to_get(source: Source) -> Iterator[None]:
    """Treat a missing path as a download that is still to be made, if the sweep file says how to get the data."""
    try:
        yield
    except NoSuchPath as error:
        if source.how_to_get:
            raise DataNotDownloaded(f"{error}.\n{source.how_to_get.strip()}") from None
        raise
