"""Define `Study`, which is all that a report or a model card takes, wherever it came from."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd

from analysis.errors import InputError, abbreviate_list
from analysis.scoring.details import RunDetails
from analysis.scoring.metrics import METRICS, find_metric, parse_cut_metric
from analysis.scoring.ratings import Rated
from analysis.stored.plan import (
    ALPHA,
    Settling,
    StoredDataset,
    StoredFactor,
    StoredMetric,
    StoredPlan,
    StoredTrial,
    level_in_words,
)
from analysis.studies.design import Design
from analysis.studies.focus import Focus
from analysis.studies.options import ReportOptions
from analysis.studies.parts import Part, level_of
from analysis.wording.findings import PLAIN, Finding, Medium, in_words, renamed
from analysis.wording.units import Unit

FACTORS = ["dataset", "architecture", "method"]  # With the keys of `vary`, they name a cell of a sweep.
# In a report's tables of runs and of predictions, this column follows those of `vary`, and marks the main condition.
MAIN_COLUMN = "main_condition"
MAX_CELLS = 5000  # combinations of the factors
MAX_LEVELS = 200  # levels of the factor that is compared
TUNED_COLUMNS = ["dataset", "architecture", "method", "split", "setting", "value"]
# Given a dataset, a part and some cases' ids, such a function returns a `picture_of_case` for each, or nothing if
# there are no pixels.
FindPixels = Callable[[str, str, list[str]], list[np.ndarray]]
# Methods whose rules differ are also compared under this one. It suits every kind of output, and needs no fitting.
SHARED_RULE = "rounded_mean"
# The values of findings that name the compared factor or its levels.
NAMING_LEVELS = {
    "compared",
    "name",
    "names",
    "levels",
    "leaders",
    "by_set",
    "first",
    "rivals",
    "close",
    "a",
    "b",
    "changed",
}


def require_within_limits(runs: pd.DataFrame, factors: list[str]) -> None:
    """Raise an InputError if the design is too large to report on. The last of `factors` is the compared one."""
    n_levels = [runs[factor].nunique() for factor in factors]
    if (cells := math.prod(n_levels)) > MAX_CELLS:
        raise InputError(f"{abbreviate_list(factors)} make {cells:,} combinations; the limit is {MAX_CELLS:,}")
    if n_levels[-1] > MAX_LEVELS:
        raise InputError(f"{factors[-1]} has {n_levels[-1]:,} levels to compare; the limit is {MAX_LEVELS}")


@dataclass(frozen=True)
class ReportedMetric:
    """What a study knows about one of its metrics, whether that is built in, a plugin's or a file's column."""

    title: str
    short_title: str  # for a table's heading
    lower_is_better: bool
    margin: float | None = None  # a difference that is too small to matter
    not_for: Sequence[str] = ()  # the methods that cannot give it, because they give no probabilities


def describe_metric(name: str, plugins: Mapping[str, StoredMetric] | None = None) -> ReportedMetric:
    """Describe a built-in metric or a plugin's. Any other is called by its name, and higher is taken to be better."""
    if built_in := find_metric(name):
        return ReportedMetric(built_in.title, built_in.short_title, built_in.lower_is_better)
    if own := (plugins or {}).get(name):
        return ReportedMetric(own.title or name, own.title or name, own.lower_is_better)
    return ReportedMetric(name, name, False)


@dataclass(frozen=True)
class Training:
    """What only a sweep knows: how its runs were planned and trained."""

    plan: StoredPlan
    trials: list[StoredTrial]  # one for each row of `Study.runs`
    unfinished: pd.DataFrame  # trial, state and error of each planned trial without a result
    settings: dict[tuple[str, str], dict[str, str]]  # by architecture and method
    versions: dict[str, list[str]]  # of the libraries that trained the runs
    # By dataset: the trial that `ordsweep register` chooses, or the reason why it chooses none.
    to_register: dict[str, StoredTrial | str] = field(default_factory=dict)

    @property
    def untuned_methods(self) -> list[str]:
        """The methods that had no tuning search although others had one, which makes their comparison unequal."""
        tuned = {trial.method for trial in self.trials if trial.tuned}
        return list(dict.fromkeys(trial.method for trial in self.trials if tuned and trial.method not in tuned))

    @property
    def tuned(self) -> pd.DataFrame:
        """What tuning chose: a row for each trial and setting."""
        factors = [*FACTORS, *self.plan.varied]
        rows = [
            (*(level_of(trial, factor) for factor in factors), trial.split, *item)
            for trial in self.trials
            for item in trial.tuned.items()
        ]
        return pd.DataFrame(rows, columns=[*factors, *TUNED_COLUMNS[len(FACTORS) :]], dtype=object)


@dataclass(frozen=True)
class Study:
    """A table with one row for each run, what its columns mean, and what the runs answered if that is known."""

    name: str
    options: ReportOptions
    runs: pd.DataFrame
    metrics: dict[str, ReportedMetric]  # by their columns. The first one leads the report.
    compare: str  # the column whose levels are compared
    factors: list[str]  # the columns of the other factors, such as dataset and architecture
    split: str | None  # the column that says which runs share a split
    dataset_column: str | None
    # The runs of a cell are either holdouts, each of which tests on `test_share` of the images, or different seeds on
    # one fixed split. If neither is known, the report can say nothing about new images.
    test_share: float | None = None
    repeats_are_seeds: bool = False
    details: dict[int, RunDetails] = field(default_factory=dict)  # by row of `runs`
    notes: list[Finding] = field(default_factory=list)  # how the input was read
    settlings: list[Settling] = field(default_factory=list)
    focus: Focus | None = None  # Without one, the report is about the best level on each test set.

    # What each run answered for every case. All intervals and tests about patients come from these.
    parts: list[Part] = field(default_factory=list)
    # It is "image" only if every case of every dataset is a single image, so that a paper has one word throughout.
    unit: Unit = "image"
    designs: dict[str, Design] = field(default_factory=dict)  # by part; any other part's is recognised from its splits
    classes: dict[str, list[str]] = field(default_factory=dict)  # by dataset: their names, lowest first
    exclusions: dict[tuple[str, str], dict[str, int]] = field(default_factory=dict)  # by dataset and part, and reason
    rated: dict[tuple[str, str], Rated] = field(default_factory=dict)  # by dataset and part, as `exclusions` are
    leaks: dict[tuple[str, str], list[Finding]] = field(default_factory=dict)  # by dataset and part
    scored_on_validation: bool = False
    mixes_rules: bool = False  # whether no one rule gives every method's predictions, and all can be read anew
    has_shared_times: bool = False  # whether some runs' `seconds` are shares of a stack's, and so not comparable
    find_pixels: FindPixels | None = None  # It is set only if the user asked for pictures.

    training: Training | None = None

    # Each key of `vary` is a column of `runs`, which holds its levels as text. A reader gives the study of all runs,
    # whose `factors` include those that apply to all methods. `conditions_of` divides it into studies without them.
    varied: dict[str, StoredFactor] = field(default_factory=dict)
    condition: dict[str, str] = field(default_factory=dict)  # the levels that all runs of such a study share
    part_of: "Study | None" = None

    def __post_init__(self) -> None:
        require_within_limits(self.runs, self.all_factors)

    @property
    def whole(self) -> "Study":
        """The study of the runs of every condition."""
        return self.part_of or self

    @property
    def condition_factors(self) -> list[str]:
        """The keys of `vary` that apply to all methods, apart from the one that is compared."""
        return [name for name, factor in self.varied.items() if factor.method is None and name != self.compare]

    def levels_of(self, factor: str) -> list[str]:
        """Return the levels of a key of `vary` as text, in the order of the sweep file."""
        return list(map(level_in_words, self.varied[factor].levels))

    def levels_of_methods(self, methods: pd.Series) -> dict[str, pd.Series]:
        """Return these methods' levels of each factor that applies to one method. Any other method has ""."""
        runs = self.whole.runs
        return {
            name: methods.map(dict(zip(runs["method"], runs[name], strict=True))).fillna("")
            for name, factor in self.varied.items()
            if factor.method
        }

    def name_model(self, run: Part | StoredTrial) -> str:
        """Return a run's method, with its level of the compared factor if that is a key of `vary`."""
        return self._name_model(run.method, level_of(run, self.compare))

    def by_model(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return the table with such names in its column `method`, so that it tells the compared levels apart."""
        if self.compare not in self.varied:
            return table
        return table.assign(method=list(map(self._name_model, table["method"], table[self.compare])))

    def _name_model(self, method: str, level: str) -> str:
        return f"{method} ({self.compare}={level})" if self.compare in self.varied else method

    def in_words(self, findings: Finding | Iterable[Finding], medium: Medium = PLAIN) -> str:
        """Put findings about this study into words that count its unit. A level such as 0.1 gets its factor's name."""
        if self.compare in self.varied:
            names = {level: f"{self.compare}={level}" for level in self.levels_of(self.compare)}
            said = [findings] if isinstance(findings, Finding) else list(findings)
            findings = renamed(said, names | {self.compare: "setting"}, NAMING_LEVELS)
        return in_words(findings, medium, self.unit)

    @property
    def alpha(self) -> float:
        """The significance level, which is lower for a sweep that could have stopped early."""
        return next((settling.alpha for settling in self.settlings if not settling.replayed), ALPHA)

    @property
    def confidence(self) -> str:
        """Return the confidence level of the report's intervals as text, such as "95%"."""
        return f"{100 * (1 - self.alpha):.4g}%"

    @property
    def is_clinical(self) -> bool:
        """Whether the study asks for clinical evidence. A registered model's calibration always does."""
        options = self.options
        asked = options.refer_from is not None or options.subgroups or options.coverage or options.pictures
        return bool(asked) or any(part.calibration for part in self.parts)

    @property
    def datasets(self) -> dict[str, StoredDataset]:
        """What a sweep's plan says about each dataset."""
        return self.training.plan.datasets if self.training else {}

    @property
    def excludes_files(self) -> bool:
        """Whether `exclusions` count the files of cases, as a sweep's do, and so not the study's unit."""
        return self.unit == "case" and self.training is not None

    @property
    def lower_is_better(self) -> set[str]:
        return {name for name, metric in self.metrics.items() if metric.lower_is_better}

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

    def varying(self, factors: Sequence[str]) -> list[str]:
        """Return those of these columns that have several levels. A sentence names no other."""
        return [factor for factor in factors if self.runs[factor].nunique() > 1]

    @property
    def cell_factors(self) -> list[str]:
        """The factors that tell the cells apart."""
        return self.varying(self.all_factors) or [self.compare]

    def by_dataset(self) -> dict[str, pd.DataFrame]:
        """Return the runs of each dataset. If `self.dataset` is None, there is one entry, with an empty name."""
        return self._by_dataset

    @cached_property
    def _by_dataset(self) -> dict[str, pd.DataFrame]:
        return dict(iter(self.runs.groupby(self.dataset, sort=False))) if self.dataset else {"": self.runs}

    @property
    def shared_rule_metric(self) -> str | None:
        """Return the metric on which the methods are also compared under SHARED_RULE, or None if there is no need."""
        follow_rule = (m for m in self.metrics if parse_cut_metric(m) or (m in METRICS and not METRICS[m].ignores_rule))
        return next(follow_rule, None) if self.mixes_rules and self.compare == "method" else None

    def under(self, rule: str) -> "Study":
        """Return the study with its parts' outputs read by a rule that needs no fitting. `runs` stays as it is."""

        def read_anew(part: Part) -> Part:
            return replace(part, load=lambda: part.load().under(rule), plugin_scores={})

        return replace(self, parts=list(map(read_anew, self.parts)))

    def sign(self, metric: str) -> int:
        """Return -1 if lower is better for the metric, and otherwise 1. After multiplying by this, higher is better."""
        return -1 if metric in self.lower_is_better else 1

    def title(self, metric: str) -> str:
        return (self.metrics.get(metric) or describe_metric(metric)).title

    def short_title(self, metric: str) -> str:
        return (self.metrics.get(metric) or describe_metric(metric)).short_title

    def class_names(self, dataset: str, n_classes: int) -> list[str]:
        """Return the names of a dataset's classes, or their ranks if the names are not known."""
        return self.classes.get(dataset) or list(map(str, range(n_classes)))
