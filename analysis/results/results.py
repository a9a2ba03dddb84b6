"""Define `Results`, the input of a report, whether it came from a sweep or from a results file."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from analysis.clinical.subgroups import Attribute
from analysis.clinical.targets import Targets
from analysis.errors import InputError, abbreviate_list, pluralize
from analysis.patients.design import Design
from analysis.patients.scored_parts import TEST_PART, ScoredPart, name_test_set
from analysis.results.stored_plan import Settling, StoredDataset, StoredSearch, StoredTrial
from analysis.scoring.details import RunDetails
from analysis.scoring.metrics import METRICS, parse_cut_metric
from analysis.stats.tukey import ALPHA

FACTORS = ["dataset", "architecture", "method"]  # Together they name a cell of a sweep.
MAX_CELLS = 5000  # combinations of the factors
MAX_LEVELS = 200  # levels of the factor that is compared
MAX_LEAKS_LISTED = 3
TUNED_COLUMNS = ["dataset", "architecture", "method", "split", "setting", "value"]
# Given a dataset, a part and some images' ids, such a function returns their pixels, or nothing if those are gone.
FindPixels = Callable[[str, str, list[str]], list[np.ndarray]]
# Methods whose rules differ are also compared under this one. It suits every kind of output, and needs no fitting.
SHARED_RULE = "rounded_mean"
# This is the weight decay of a frozen run that sets none (`Recipe.weight_decay_for`), and how such a run logs it.
FROZEN_DECAY_TIMES_IMAGES = 100
FROZEN_DECAY = f"{FROZEN_DECAY_TIMES_IMAGES} / training images, at most 1"
SHORT_TITLES = {
    "qwk": "kappa",
    "auc": "AUC",
    "auc_codes": "AUC by codes",
    "spearman": "rank correlation",
    "gms": "geometric mean sensitivity",
    "amae": "mean class error",
    "mmae": "largest class error",
    "one_off": "within one class",
    "balanced_accuracy": "balanced accuracy",
    "ece": "calibration error",
}


def require_within_limits(runs: pd.DataFrame, factors: list[str]) -> None:
    """Raise an InputError if the design is too large to report on. The last of `factors` is the compared one."""
    n_levels = [runs[factor].nunique() for factor in factors]
    if (cells := math.prod(n_levels)) > MAX_CELLS:
        raise InputError(f"{abbreviate_list(factors)} make {cells:,} combinations; the limit is {MAX_CELLS:,}")
    if n_levels[-1] > MAX_LEVELS:
        raise InputError(f"{factors[-1]} has {n_levels[-1]:,} levels to compare; the limit is {MAX_LEVELS}")


@dataclass(frozen=True)
class Results:
    """A table with one row for each run, together with what its columns mean and what else is known of the runs."""

    name: str
    runs: pd.DataFrame
    compare: str  # the column whose levels are compared
    factors: list[str]  # the columns of the other factors, such as dataset and architecture
    split: str | None  # the column that says which runs share a split
    metrics: list[str]  # The first one is the report's main metric.
    lower_is_better: set[str]
    dataset_column: str | None = None
    titles: dict[str, str] = field(default_factory=dict)  # the full names of metrics that are not built in
    margins: dict[str, float] = field(default_factory=dict)  # by metric: a difference too small to matter
    ss_type: int = 3  # the type of the ANOVA's sums of squares
    alpha: float = ALPHA  # The significance level is lower for a sweep that could have stopped early.
    settlings: list[Settling] = field(default_factory=list)
    # The runs of a cell are either holdouts, each of which tests on `test_share` of the images, or different seeds on
    # one fixed split. If neither is known, the report can say nothing about new images.
    test_share: float | None = None
    repeats_are_seeds: bool = False
    notes: list[str] = field(default_factory=list)  # sentences that tell the user how the input was read

    # What each run answered for every image, if that is known. All intervals and tests about patients come from these.
    scored_parts: list[ScoredPart] = field(default_factory=list)
    designs: dict[str, Design] = field(default_factory=dict)  # by part; any other part's is recognised from its splits

    classes: dict[str, list[str]] = field(default_factory=dict)  # by dataset: their names, lowest first
    targets: Targets = field(default_factory=Targets)
    attributes: list[Attribute] = field(default_factory=list)  # those that make the subgroups
    exclusions: dict[tuple[str, str], dict[str, int]] = field(default_factory=dict)  # by dataset and part, and reason
    # By dataset and part: a clause that says how a table's own rows show that scored patients were trained on.
    overlaps: dict[tuple[str, str], str] = field(default_factory=dict)
    mixes_rules: bool = False  # whether no one rule gives every method's predictions, and all can be read anew
    find_pixels: FindPixels | None = None  # It is set only if the user asked for pictures.

    # A sweep supplies all of the fields below, and a table only a few of them.
    details: dict[int, RunDetails] = field(default_factory=dict)  # by row of `runs`
    datasets: dict[str, StoredDataset] = field(default_factory=dict)
    unfinished: pd.DataFrame | None = None  # trial, state and error of each planned trial without a result
    unfinished_methods: list[str] = field(default_factory=list)
    cautions: list[str] = field(default_factory=list)  # those that were stored with the plan
    # By dataset: the trial that `ordsweep register` chooses, or the reason why it chooses none.
    to_register: dict[str, StoredTrial | str] = field(default_factory=dict)
    tuned: pd.DataFrame | None = None  # what tuning chose: a row for each trial and setting
    searches: list[StoredSearch] = field(default_factory=list)
    folds: int | None = None
    settings: dict[tuple[str, str], dict[str, str]] = field(default_factory=dict)  # by architecture and method
    versions: dict[str, list[str]] = field(default_factory=dict)  # of the libraries that trained the runs
    tuned_once: bool = False  # whether each cell had one search for all of its splits
    scored_on_validation: bool = False
    not_applicable: dict[str, list[str]] = field(default_factory=dict)  # by metric: the methods that cannot give it

    def __post_init__(self) -> None:
        require_within_limits(self.runs, self.all_factors)

    @property
    def confidence(self) -> str:
        """Return the confidence level of the report's intervals as text, such as "95%"."""
        return f"{100 * (1 - self.alpha):.4g}%"

    @property
    def n_cells(self) -> int:
        """Return the number of combinations of the factors' levels, including combinations that have no run."""
        return math.prod(self.runs[factor].nunique() for factor in self.all_factors)

    @property
    def all_factors(self) -> list[str]:
        return [*self.factors, self.compare]

    @property
    def levels(self) -> list[str]:
        return list(self.runs[self.compare].unique())

    @property
    def dataset(self) -> str | None:
        """Return the column that names the dataset, or None if there is none or if datasets are what is compared."""
        return self.dataset_column if self.dataset_column in self.factors else None

    @property
    def factors_within_dataset(self) -> list[str]:
        return [factor for factor in self.factors if factor != self.dataset]

    def by_dataset(self) -> dict[str, pd.DataFrame]:
        """Return the runs of each dataset. If `self.dataset` is None, there is one entry, with an empty name."""
        return dict(iter(self.runs.groupby(self.dataset, sort=False))) if self.dataset else {"": self.runs}

    @property
    def shared_rule_metric(self) -> str | None:
        """Return the metric on which the methods are also compared under SHARED_RULE, or None if there is no need."""
        follow_rule = (m for m in self.metrics if parse_cut_metric(m) or (m in METRICS and not METRICS[m].ignores_rule))
        return next(follow_rule, None) if self.mixes_rules and self.compare == "method" else None

    @property
    def rules_differ(self) -> str:
        """Return the verb for mixed rules. A table does not name its rules, and may have one that is not built in."""
        return "differ" if "rule" in self.runs else "may differ"

    def leak(self, dataset: str, part: str = TEST_PART) -> str:
        """Return a clause that says how a part's scored images overlap with training, or "" if none is known to."""
        if (stored := self.datasets.get(dataset)) is None:
            return self.overlaps.get((dataset, part), "")
        if external := stored.external.get(part):
            total = sum(external.counts)
            shares = external.shared_groups / total, external.shared_images / total
            leaks = "had a patient's name that the training dataset also has", "had a copy in the training dataset"
        else:
            shares = stored.group_leak or 0, stored.duplicate_leak or 0
            leaks = "were of a patient who was also seen in training", "had a copy that was seen in training"
        return " and ".join(
            f"{100 * share:.3g}% of the scored images {leak}"
            for share, leak in zip(shares, leaks, strict=True)
            if share
        )

    @property
    def leakable_parts(self) -> list[tuple[str, str]]:
        """Return the datasets and parts for which `leak` may have a clause, apart from a sweep's external sets."""
        return [*((name, TEST_PART) for name in self.datasets), *self.overlaps]

    def any_leak(self, with_external_sets: bool = False) -> str:
        """Return a clause like that of `leak`, for a statement about all the datasets together."""
        parts = self.leakable_parts
        parts += [(name, key) for name, each in self.datasets.items() for key in each.external if with_external_sets]
        leaks = [f"in {name_test_set(*part)} {leak}" for part in parts if (leak := self.leak(*part))]
        if len(leaks) > MAX_LEAKS_LISTED:
            return f"{pluralize(len(leaks), 'test set')} share patients or images with training"
        return ", and ".join(leaks)

    def sign(self, metric: str) -> int:
        """Return -1 if lower is better for the metric, and otherwise 1. After multiplying by this, higher is better."""
        return -1 if metric in self.lower_is_better else 1

    def title(self, metric: str) -> str:
        if cut := parse_cut_metric(metric):
            measure, rank = cut
            return f"{measure} from rank {rank}"
        return METRICS[metric].title if metric in METRICS else self.titles.get(metric) or metric

    def short_title(self, metric: str) -> str:
        """Return the words for a metric in a table's heading."""
        return SHORT_TITLES.get(metric) or self.title(metric)

    def class_names(self, dataset: str, n_classes: int) -> list[str]:
        """Return the names of a dataset's classes, or their ranks if the names are not known."""
        return self.classes.get(dataset) or list(map(str, range(n_classes)))
