"""Define the plan that is stored with a sweep in MLflow. It lists the sweep's trials and their names in the report.

Its text reaches MLflow and the report's page, so it names no patient and no image file. An image is called by its row
in the packed dataset, as in "image 17".
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import AfterValidator, BaseModel

from analysis.scoring.ratings import Rated
from analysis.stored.external_scores import ExternalRecord
from analysis.wording.units import Unit

FORMAT_VERSION = 3  # upgrade.py reads the earlier versions.
TEST_PART, VALIDATION_PART = "test", "validation"
ALPHA = 0.05  # the significance level, unless a sweep may stop early
SPLITS_BETWEEN_LOOKS = 5
# This is the weight decay of a frozen run that sets none (`Recipe.weight_decay_for`), and how a run logs it by unit.
FROZEN_DECAY_TIMES_IMAGES = 100
FROZEN_DECAY = {unit: f"{FROZEN_DECAY_TIMES_IMAGES} / training {unit}s, at most 1" for unit in ("image", "case")}
# These start the reasons for leaving an image out that are known to name no file. The others describe one bad file.
NAMELESS_REASONS = (
    *("it is ", "it has ", "its grade, ", "its patient ", "no grade", "no rater ", "no age", "the age "),
    *("the image is already listed", "not a known kind ", "not inside ", "a DICOM file among ", "other reasons, "),
    *("its case ", "another image of its case "),
)


def nameless(reason: str) -> str:
    return reason if reason.startswith(NAMELESS_REASONS) else "it is missing or cannot be read"


def _count_without_names(count_by_reason: dict[str, int]) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for reason, count in count_by_reason.items():
        counts[nameless(reason)] += count
    return dict(counts)


Exclusions = Annotated[dict[str, int], AfterValidator(_count_without_names)]

Level = bool | int | float | str  # A setting's value that is null, a list or a mapping is given as text.


def level_in_words(level: Level) -> str:
    """Write a level as a sweep file would."""
    return level if isinstance(level, str) else str(level).lower().removesuffix(".0")


def levels_in_words(levels: Mapping[str, Level]) -> str:
    return ", ".join(f"{name}={level_in_words(level)}" for name, level in levels.items())


class StoredFactor(BaseModel):
    """One key of `vary`."""

    levels: list[Level]  # in the order of the sweep file
    main: Level  # the value that the sweep would have without this factor if that is a level, and else the first
    method: str | None = None  # the name of the one method's entry that it applies to, or None if it is shared by all


class StoredTrial(BaseModel):
    """One row of the plan: a trial, the names under which it is reported, and the decision rule that scores it."""

    trial_id: str
    dataset: str
    architecture: str
    method: str
    split: int
    rule: str
    tuned: dict[str, Any] = {}  # the settings that tuning chose for this trial
    levels: dict[str, Level] = {}  # by the keys of `vary`, for the shared factors and those of this row's method

    @property
    def cell(self) -> tuple[str, ...]:
        """The names that this row shares with those that differ from it only in their split."""
        return self.dataset, self.architecture, self.method, *filter(None, [levels_in_words(self.levels)])

    @property
    def title(self) -> str:
        return " / ".join([*self.cell, f"split {self.split}"])

    @property
    def tuned_in_words(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.tuned.items())


class StoredAttributes(BaseModel):
    """Further facts about a set's images, such as their patients' sex. Each column has a value for each of `ids`."""

    ids: list[str] = []
    columns: dict[str, list[str]] = {}
    ratings: dict[str, list[int]] = {}  # ranks, by the raters as `Predictions.raters` calls them

    @classmethod
    def from_columns(cls, value_by_id: dict[str, dict[str, str]]) -> Self:
        ids = list(next(iter(value_by_id.values()), {}))
        return cls(ids=ids, columns={name: [column[each] for each in ids] for name, column in value_by_id.items()})

    def of_images(self, ids: Iterable[str]) -> dict[str, np.ndarray]:
        rows = [self._row_of[each] for each in ids] if self.columns else []
        return {name: np.array(column, object)[rows] for name, column in self.columns.items()}

    def ratings_of(self, ids: Iterable[str]) -> np.ndarray:
        return np.array(list(self.ratings.values()), np.int16).T[[self._row_of[each] for each in ids]]

    @cached_property
    def _row_of(self) -> dict[str, int]:
        return {each: row for row, each in enumerate(self.ids)}


class StoredCopies(BaseModel):
    """What is known of a dataset's sets of images whose files are identical."""

    sets: int
    with_different_grades: int
    examples: str  # the images in a few of the sets with different grades
    across_parts: list[str]  # a clause for each official part that has copies in an earlier one

    def describe_grades(self, unit: str) -> str:
        which = "the only set" if self.sets == 1 else f"{self.with_different_grades:,} of the {self.sets:,} sets"
        return (
            f"{which} of identical {unit}s "
            f"{'has' if self.with_different_grades == 1 else 'have'} different grades ({self.examples})"
        )


class PartCounts(BaseModel):
    counts: list[int]  # the number of images in each class
    groups: int | None = None  # the number of patients


class StoredVariable(BaseModel):
    kind: Literal["number", "category"]
    missing: int  # the number of cases without a value


def variables_key(architecture: str) -> str:
    """Return the key of an architecture's variables in `StoredDataset.columns`."""
    return f"variables of {architecture}"


class StoredExternal(BaseModel):
    """An external test set. Every trial of its parent dataset scores it, and nothing is trained or chosen on it."""

    fingerprint: str
    counts: list[int]  # the number of images in each of the parent's classes, which may be 0
    n_images: int | None = None  # as in `StoredDataset`
    case_sizes: tuple[int, int] = (1, 1)  # as in `StoredDataset`
    dropped: int = 0  # the number of the source's rows that were left out
    exclusions: Exclusions = {}  # how many of those were left out for each reason
    excluded_numbers: list[int] = []  # the images of the source's `exclude`, as its `exclude_numbers` would list them
    # These count the scored images that have a copy, or a patient's name, in the parent. Since version 3 such images
    # are among the exclusions instead, so both are 0.
    shared_images: int = 0
    shared_groups: int = 0
    rated: Rated | None = None  # as in `StoredDataset`
    columns: dict[str, str] = {}  # as in `StoredDataset`
    column_fingerprints: dict[str, str] = {}  # as in `StoredDataset`
    variables: dict[str, StoredVariable] = {}
    attributes_file: str = ""  # its name in the packed set's folder
    attributes: StoredAttributes = StoredAttributes()  # Only a plan of version 2 holds the attributes itself.

    def record_for(self, architecture: str) -> ExternalRecord:
        return ExternalRecord.of(self.fingerprint, self.columns.get(variables_key(architecture)))


class StoredDataset(BaseModel):
    """What the report and the model card need to know about a dataset and its splits."""

    fingerprint: str
    classes: list[str]
    counts: list[int]  # the number of cases in each class
    n_images: int | None = None  # the number of packed pictures, slices or tiles; None if each case is a single image
    case_sizes: tuple[int, int] = (1, 1)  # the fewest and the most of those that one case has
    preprocessing: dict[str, Any] = {}
    dropped: int = 0  # the number of the source's rows that were left out
    exclusions: Exclusions = {}  # how many of those were left out for each reason
    excluded_numbers: list[int] = []  # the images of the source's `exclude`, as its `exclude_numbers` would list them
    groups: int | None = None  # the number of patients
    first_split: dict[str, PartCounts] = {}  # by part
    # What each `train_share` in use, including 1, keeps of that split's training part. It is empty if none is set.
    kept_by_share: dict[float, PartCounts] = {}
    split_mends: list[str] = []  # the fields of `Splitting` that planning has switched on for this dataset
    tuning_mends: list[str] = []  # the same for its tuning runs, whose split may need more
    repeated_splits: int = 0  # the number of splits that have the same test part as an earlier split
    # These are the shares of test images whose group (usually the patient), or whose exact copy, is also on the
    # training side of the split. They are None if unknown.
    group_leak: float | None = None
    duplicate_leak: float | None = None
    # This counts, for each reason, the images that at least one split takes out of its training or validation part.
    taken_out_of_training: dict[str, int] = {}
    copies: StoredCopies | None = None
    has_dicom: bool | None = None  # whether any image is a DICOM file, or None if unknown
    rated: Rated | None = None  # The ratings themselves are in the file of attributes.
    columns: dict[str, str] = {}  # the hash of each file of columns that trials learn from, by a key for its content
    column_fingerprints: dict[str, str] = {}  # of the ratings and of each attribute and variable, for a bundle to pin
    variables: dict[str, StoredVariable] = {}
    attributes_file: str = ""  # its name in the packed dataset's folder
    attributes: StoredAttributes = StoredAttributes()  # Only a plan of version 2 holds the attributes itself.
    external: dict[str, StoredExternal] = {}  # by the key that names each in the sweep file and in the report

    @property
    def sets(self) -> list["StoredDataset | StoredExternal"]:
        return [self, *self.external.values()]

    @property
    def unit(self) -> Unit:
        return "image" if all(each.n_images is None for each in self.sets) else "case"


class StoredMetric(BaseModel):
    """The description of a metric that a plugin defines."""

    title: str
    lower_is_better: bool
    needs_probabilities: bool
    on_unit_scale: bool
    version: str  # a hash of the plugin's source


class StoredMethod(BaseModel):
    """What the report says about a method."""

    description: str
    source: str = ""  # the paper that proposed it


class StoredPlugin(BaseModel):
    file_name: str
    source: str


class Settling(BaseModel):
    """The rule by which a sweep may stop before its last split, and whether it did. settling.py explains the rule."""

    metric: str
    rule: Literal["tukey", "precision"] = "tukey"
    margin: float | None  # None for the rule `precision`
    looks: list[int]  # the numbers of splits after which the sweep checks whether it can stop
    splits: int | None = None  # the number of splits after which it settled, if it has
    replayed: bool = False  # whether the rule was only applied afterwards, to finished results

    @property
    def alpha(self) -> float:
        """The significance level of each look. Tukey's rule divides ALPHA by the number of planned looks."""
        return ALPHA / len(self.looks) if self.rule == "tukey" else ALPHA


def planned_looks(n_splits: int, every: int = SPLITS_BETWEEN_LOOKS) -> list[int]:
    """Return the numbers of splits after which the results are checked, such as [5, 10, 12] for 12 splits."""
    return [*range(every, n_splits, every), n_splits]


class StoredSearch(BaseModel):
    """The record of a tuning search that has finished and chosen its settings."""

    dataset: str
    architecture: str
    method: str
    split: int
    levels: dict[str, Level] = {}
    runs: int  # the number of tuning runs in the search
    collapsed: int  # how many of those runs predicted one class for every image


class Tuning(BaseModel):
    """How a sweep is tuned, which searches have finished, and which trials are still waiting for theirs."""

    metric: str
    candidates: int  # No search has more than this many.
    halving: bool
    sees: Literal["each_split", "tuning_part", "official_parts"]  # which images the searches use
    share: float | None = None  # the share of the images that is in the tuning part
    # This maps the id of each trial whose settings are not chosen yet to the ids of its unfinished tuning runs.
    awaited: dict[str, list[str]] = {}
    searches: list[StoredSearch] = []
    runs: list[str] | None = None  # the ids of the tuning runs on which the searches rest, or None if not recorded

    @property
    def is_done_once(self) -> bool:
        """Return whether each cell has one search for all of its splits, instead of one search for each split."""
        return self.sees != "each_split"


class StoredPlan(BaseModel):
    format_version: int = FORMAT_VERSION
    name: str
    settings: dict[str, Any]  # what the sweep file said
    scored_share: float  # the share of the images in the test part, or in the validation part if there is none
    scored_on_validation: bool = False
    repeats_are_seeds: bool = False  # whether there is one fixed split, which is trained from several seeds
    folds: int | None = None  # the number of folds in each repeat of cross-validation, if the sweep uses it
    datasets: dict[str, StoredDataset]
    trials: list[StoredTrial]  # Methods that differ only in their rule have a row each, with the same trial id.
    varied: dict[str, StoredFactor] = {}  # by the keys of `vary`
    methods: dict[str, StoredMethod] = {}  # by the sweep's name of the method
    architectures_3d: list[str] = []  # the sweep's names of those that take a volume whole
    variables: dict[str, list[str]] = {}  # by the sweep's name of each architecture that has any
    baselines: list[str] = []  # the names of those that have variables alone, and see no image
    random_trunks: list[str] = []  # the names of the built-in ones that are frozen at random weights
    own_metrics: dict[str, StoredMetric] = {}  # the metrics that plugins define
    plugins: list[StoredPlugin] | None = None  # None if the plan is from before these and `excluded_numbers` were kept
    settling: Settling | None = None
    tuning: Tuning | None = None
    cached_files: list[str] = []  # the starting weights and features in use, relative to the folder of packed datasets
    cautions: list[str] = []  # what a reader of the results should know about the study, each in whole sentences

    @property
    def sets(self) -> list[StoredDataset | StoredExternal]:
        """Every dataset and external set."""
        return [each for dataset in self.datasets.values() for each in dataset.sets]

    @property
    def unit(self) -> Unit:
        return "case" if any(dataset.unit == "case" for dataset in self.datasets.values()) else "image"

    @property
    def main_condition(self) -> dict[str, Level]:
        """The main level of each factor that applies to all methods."""
        return {name: factor.main for name, factor in self.varied.items() if factor.method is None}

    def condition_of(self, row: StoredTrial) -> dict[str, Level]:
        """Return a row's level of each factor that applies to all methods."""
        return {name: row.levels[name] for name in self.main_condition}

    @property
    def report_section(self) -> dict[str, Any]:
        """The options under `report:` in the sweep file."""
        return self.settings.get("report", {})


def without_file_names(settings: dict[str, Any]) -> dict[str, Any]:
    for dataset in settings["datasets"].values():
        for source in (dataset, *dataset.get("external", {}).values()):
            source.pop("exclude", None)
    return settings
