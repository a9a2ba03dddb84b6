"""Read, check and pack a sweep's datasets, and describe them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from analysis.errors import EXAMPLES_SHOWN, InputError, abbreviate_list, pluralize, raise_if_problems
from analysis.stored.plan import PartCounts, StoredDataset, StoredExternal
from orchestrator.planning.attributes_file import save_attributes
from orchestrator.planning.cells import Cell
from orchestrator.planning.image_sets import ExternalSet, ImageSet, describe_shared_images, find_copies
from orchestrator.planning.safe_splits import SafeSplits
from orchestrator.planning.scarce_labels import check_scarce_labels, shares_of
from orchestrator.planning.trunk_inputs import check_trunk_input
from orchestrator.planning.variables import choose_kinds, describe_unlearnt
from orchestrator.stalls import interrupted_if_stuck
from orchestrator.sweep.schema import Sweep
from trainables.data.columns import save_columns
from trainables.data.copies import copied_share
from trainables.data.external import read_external
from trainables.data.files.path_resolver import DataNotDownloaded, NoSuchPath, PathResolver
from trainables.data.inspection import leaked_share
from trainables.data.reading import read_source, require_two_classes
from trainables.data.samples import PARTS
from trainables.data.source import count_reasons
from trainables.data.splits.scarce_labels import ScarceLabels
from trainables.data.splits.split import Split, SplitKeys, Splitting
from trainables.features import oversampling
from trainables.trial import Trial


@dataclass(kw_only=True)
class SweepDataset(ImageSet):
    """One of a sweep's datasets, with its splits and its external sets."""

    name: str
    sweep: Sweep
    external: dict[str, ExternalSet] = field(default_factory=dict)

    def pack(self, cache: Path) -> None:
        super().pack(cache)
        assert self.packed is not None
        self.attributes_file = save_attributes(self.packed, self.listing)
        if "_splits" in vars(self):
            self._splits = self._splits.once_packed(self.samples)

    @cached_property
    def _splits(self) -> SafeSplits:
        return SafeSplits(self.samples, self.listing.classes, self.sweep.splits)

    def splits(self) -> list[Split]:
        return self._splits.drawn

    def training_problems(self, cells: list[Cell]) -> list[str]:
        """Return a message for each reason why the sweep cannot be trained on this dataset."""
        problems = []
        checks: list[Callable[[], object]] = [
            partial(self._check_size, cell.architecture, trial)
            for cell in cells
            for trial in (cell.trial, *(candidate.trial for candidate in cell.candidates))
        ]
        checks.append(partial(require_two_classes, self.samples, self.listing.classes))
        checks.append(partial(self._check_votes, cells))
        checks += [self._check_named_parts, self._check_splits, partial(self._check_scarce_labels, cells)]
        for check in checks:
            try:
                check()
            except InputError as error:
                problems.append(str(error))
        return list(dict.fromkeys(problems))

    def _check_size(self, architecture: str, trial: Trial) -> None:
        """Raise InputError if the trial cannot take images of this kind, size or number."""
        with interrupted_if_stuck(f"the dry run of {architecture}", self.sweep.resources.check_seconds):
            check_trunk_input(trial, architecture, self.source.preprocessing(self.listing))
        if trial.recipe.sampling == "ogo_sp" and len(self.samples) > oversampling.MAX_IMAGES:
            raise InputError(
                f"`sampling: ogo_sp` is limited to {oversampling.MAX_IMAGES:,} {self.samples.unit}s. "
                "Use `sampling: balanced`."
            )

    def _check_votes(self, cells: list[Cell]) -> None:
        if _needs_votes(cells) and not (self.rated and self.rated.ratings):
            raise InputError(
                "`votes` needs the grades of single raters, and it has none. Name their columns with `raters` or "
                "`rater_column`, or remove `votes`."
            )

    def save_votes(self, cells: list[Cell]) -> None:
        """Only each grade's count is kept, so that the raters' names and order change no trial's id."""
        if (ratings := self.listing.ratings) and self.packed and _needs_votes(cells):
            ranks = ratings.of(ids := self.samples.ids)
            counts = np.stack([(ranks == rank).sum(axis=1) for rank in range(self.samples.n_classes)], axis=1)
            self.columns["votes"] = save_columns(self.packed, {"votes": dict(zip(ids, counts.tolist(), strict=True))})

    def _check_named_parts(self) -> None:
        """Raise InputError if the data holds some images out, and the sweep file does not say what to do."""
        settings, unit = self.sweep.splits, self.samples.unit
        if (keys := self.listing.keys_for_parts) and (settings.official or "official" not in settings.model_fields_set):
            raise InputError(
                f"it says which {unit}s are held out. To keep those parts, give it {keys}, and set `official: true` "
                f"under `splits`. To split all {unit}s afresh, set `official: false`."
            )
        held_out = [part for part in PARTS[1:] if part in (self.samples.parts or ())]
        if held_out and "official" not in settings.model_fields_set:
            raise InputError(
                f"it has a {' and a '.join(held_out)} part of its own. Under `splits`, set `official: true` to keep "
                f"its parts, or `official: false` to pool all its {unit}s and split them afresh."
            )

    def _check_splits(self) -> None:
        """Draw every split, which raises InputError if one of them cannot be made."""
        try:
            self.splits()
            if self.sweep.tune:
                self._splits.splitting_for_tuning()
        except InputError as error:
            if len(self.listing.secret_names) < 2 or "group_tag" in self.source.model_fields_set:
                raise
            raise InputError(
                f"{error} Its groups are the {len(self.listing.secret_names):,} values of the files' PatientID. If "
                "those do not name the patients, set `group_tag: null`."
            ) from None

    def _check_scarce_labels(self, cells: list[Cell]) -> None:
        if not any(cell.trial.recipe.train_share or cell.trial.recipe.label_noise for cell in cells):
            return
        try:
            splits, for_tuning = self.splits(), self._splits.drawn_for_tuning() if self.sweep.tune else []
        except InputError:
            return  # `_check_splits` says why they cannot be made.
        check = partial(check_scarce_labels, samples=self.samples, classes=self.listing.classes)
        check(cells, splitting=self._splits.splitting, splits=splits)
        if tuned := [cell for cell in cells if len(cell.candidates) > 1]:
            try:
                check(tuned, splitting=self._splits.splitting, splits=for_tuning)
            except InputError as error:
                raise InputError(f"in the {self.samples.unit}s that `tune` trains on, {error}") from None

    @property
    def _keeps_official_leaks(self) -> bool:
        return self.sweep.splits.official and not self.sweep.splits.grouped

    def cautions(self) -> list[str]:
        """Return what a reader of the results should know. These are stored, so they name no patient and no file."""
        messages, classes, unit = self.cut_volumes() + self.idle_raters(), self.listing.classes, self.samples.unit
        empty = [name for name, count in zip(classes, self.samples.counts, strict=True) if not count]
        if len(empty) == 1:
            messages.append(f"class {empty[0]!r} has no {unit}s. It keeps its place on the scale.")
        elif empty:
            messages.append(
                f"{len(empty)} of the {len(classes)} classes have no {unit}s "
                f"({abbreviate_list(empty, EXAMPLES_SHOWN)}), and keep their places on the scale. If the grade is a "
                "measurement, cut it into classes with `bins`."
            )
        if self.samples.groups and len(set(self.samples.groups)) == self.samples.n_files:
            messages.append(
                f"every group has one {unit}, so grouping changes nothing. If some patients have several {unit}s, its "
                "groups are not the patients."
            )
        with suppress(InputError):  # `training_problems` reports splits that cannot be made.
            messages += self._splits.cautions()
        messages += describe_unlearnt(self.listing, self.listing, self.kinds)
        for key, external in self.external.items():
            messages += [f"external set {key}: {caution}" for caution in external.cautions()]
        return messages

    def findings(self) -> list[str]:
        """Describe for the terminal, with real names, what the stored plan holds as counts for the report to state."""
        messages = []
        copies = find_copies(self.samples, with_ids=True, keeps_leaks=self._keeps_official_leaks)
        grades = [copies.describe_grades(self.samples.unit)] if copies.with_different_grades else []
        if findings := grades + copies.across_parts:
            messages.append(f"{', and '.join(findings)}. `duplicates: drop` or `exclude` removes such copies.")
        messages += describe_shared_images(self.samples)
        with suppress(InputError):
            messages += self._splits.findings()
        for key, external in self.external.items():
            messages += [f"external set {key}: {finding}" for finding in external.findings()]
        return messages

    def describe_dropped(self) -> str:
        reasons = abbreviate_list((f"{why}: {count:,}" for why, count in count_reasons(self.dropped).items()), 3, "; ")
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

    def _count_kept(self, share: float) -> PartCounts:
        scarce = ScarceLabels(self.samples, self._splits.splitting)
        return self._count_parts(scarce.thinned(self.splits()[0], 0, share))["train"]

    def stored(self, cells: Sequence[Cell] = ()) -> StoredDataset:
        """Summarise the packed dataset for the plan that is stored with the sweep."""
        assert self.packed is not None
        splits, copies = self._splits, find_copies(self.samples, keeps_leaks=self._keeps_official_leaks)
        given, packed = self.source.preprocessing(self.listing), self.packed.preprocessing
        found = {key: getattr(packed, key) for key in ("window", "own_range", "extractor")}  # by reading all files
        return StoredDataset(
            **self.stored_facts(),
            classes=self.listing.classes,
            preprocessing=replace(given, **found).to_json(),
            groups=len(set(self.packed.patients)),
            first_split=self._count_parts(splits.drawn[0]),
            kept_by_share={share: self._count_kept(share) for share in shares_of(cells)},
            split_mends=_mends_in(splits.splitting),
            tuning_mends=_mends_in(splits.splitting_for_tuning() if self.sweep.tune else splits.splitting),
            repeated_splits=splits.count_repeated(),
            group_leak=leaked_share(self.samples.groups, splits.drawn),
            duplicate_leak=copied_share(self.samples, splits.drawn) or 0.0,
            taken_out_of_training=splits.count_taken_out(),
            copies=copies,
            has_dicom=self.packed.has_dicom,
            external={key: StoredExternal(**external.stored_facts()) for key, external in self.external.items()},
        )


def _needs_votes(cells: list[Cell]) -> bool:
    return any(cell.trial.recipe.votes for cell in cells)


def _mends_in(splitting: Splitting) -> list[str]:
    return sorted(splitting.model_dump(exclude_none=True).keys() - SplitKeys.model_fields.keys())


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
        self._packable: dict[tuple[str, str | None], ImageSet] = {}
        resolver = PathResolver(sweep.folder, cache)
        for name, source in sweep.datasets.items():
            with self._collecting_problems(name):
                parent = read_source(source.with_variables(sweep.variables), resolver)
                dataset = SweepDataset(source=source, listing=parent, name=name, sweep=sweep)
                if not parent.problems:  # Otherwise some rows are missing, and the dataset is refused for that.
                    dataset.read_variables(choose_kinds(parent, sweep.variables))
                self.datasets[name] = self._packable[name, None] = dataset
                for key, settings in source.external.items():
                    with self._collecting_problems(name, key):
                        own, listing = read_external(source, parent, settings.with_variables(sweep.variables), resolver)
                        external = ExternalSet(
                            source=own, listing=listing, inherits_bits=not settings.bits, parent=parent
                        )
                        external.check_patients()
                        external.read_variables(dataset.kinds)
                        dataset.external[key] = self._packable[name, key] = external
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
        """Add to `problems` if `report:` names a grade, attribute or metric that there is not. Nothing is raised.

        A factor that has the name of an attribute or a metric is a problem too.
        """
        if len(self.datasets) == len(sweep.datasets) and not self.to_download:
            classes = {name: dataset.listing.classes for name, dataset in self.datasets.items()}
            attributes = {name for each in self._packable.values() for name in each.listing.attributes}
            self.problems += [
                f"`vary`: the report's tables could not have a column for the factor {key}, since "
                f"{'an attribute' if key in attributes else 'a metric'} has that name. Rename that one."
                for key in sweep.vary
                if key in attributes or key in sweep.library.metrics
            ]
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
            with self._collecting_problems(name):
                dataset.check_fingerprint()
                dataset.save_variables(dataset.sweep.architectures)
            for key, external in dataset.external.items():
                with self._collecting_problems(name, key):
                    external.check_like(dataset.packed)
                    external.leave_out_shared(dataset.samples, self._cache)
                    external.check_fingerprint()
                    external.save_variables(dataset.sweep.architectures)
        raise_if_problems(self.problems)

    @contextmanager
    def _collecting_problems(self, name: str, key: str | None = None) -> Iterator[None]:
        """Catch an InputError about a dataset or its external set `key`, to report it together with the others."""
        title = name if key is None else f"{name}, external set {key}"
        try:
            yield
        except InputError as error:
            source = self._sources[name] if key is None else self._sources[name].external[key]
            if isinstance(error, NoSuchPath) and source.how_to_get:
                error = DataNotDownloaded(f"{error}.\n{source.how_to_get.strip()}")
            if not (isinstance(error, DataNotDownloaded) and self._allow_missing_downloads):
                self.problems.append(f"dataset {title}: {error}")
                return
            self.to_download[title] = str(error)
            if key is None:
                self.datasets.pop(name, None)
            elif name in self.datasets:
                self.datasets[name].external.pop(key, None)
