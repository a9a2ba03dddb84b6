"""What a report is made from: one row per run, and what its columns mean."""

import math
from dataclasses import dataclass, field

import pandas as pd

from analysis.errors import InputError, abbreviate_list
from analysis.results.stored_plan import Settling, StoredDataset, StoredSearch
from analysis.scoring.details import RunDetails
from analysis.scoring.metrics import METRICS
from analysis.stats.tukey import ALPHA

MOST_CELLS = 5000  # combinations of the factors
MOST_LEVELS = 200
TUNED_COLUMNS = ["dataset", "architecture", "method", "split", "setting", "value"]


@dataclass(frozen=True)
class Results:
    name: str
    runs: pd.DataFrame
    compare: str  # the column whose levels are compared
    factors: list[str]  # the other factors of the design
    split: str | None  # the column that pairs runs
    metrics: list[str]  # the first leads the report
    lower_is_better: set[str]
    dataset_column: str | None = None
    titles: dict[str, str] = field(default_factory=dict)  # of metrics that are not built in
    margins: dict[str, float] = field(default_factory=dict)  # differences too small to matter
    ss_type: int = 3
    alpha: float = ALPHA  # lower for a sweep that could have stopped early
    settlings: list[Settling] = field(default_factory=list)
    # How the repeats relate to each other. With neither known, nothing can be said of new images.
    test_share: float | None = None
    repeats_are_seeds: bool = False
    notes: list[str] = field(default_factory=list)  # how the input was read

    # Known for a sweep, and in part for a results file.
    details: dict[int, RunDetails] = field(default_factory=dict)  # by row of `runs`
    datasets: dict[str, StoredDataset] = field(default_factory=dict)
    unfinished: pd.DataFrame | None = None  # trial, state and error of each planned trial without a result
    tuned: pd.DataFrame | None = None  # what tuning chose: a row for each trial and setting
    searches: list[StoredSearch] = field(default_factory=list)
    tuned_once: bool = False  # one search served all splits
    scored_on_validation: bool = False
    not_applicable: dict[str, list[str]] = field(default_factory=dict)  # the methods that cannot give each metric

    def __post_init__(self) -> None:
        if (cells := self.n_cells) > MOST_CELLS:
            raise InputError(
                f"{abbreviate_list(self.all_factors)} make {cells:,} combinations; the limit is {MOST_CELLS:,}"
            )
        if len(self.levels) > MOST_LEVELS:
            raise InputError(f"{self.compare} has {len(self.levels):,} levels to compare; the limit is {MOST_LEVELS}")

    @property
    def confidence(self) -> str:
        return f"{100 * (1 - self.alpha):.4g}%"

    @property
    def n_cells(self) -> int:
        """Empty ones included."""
        return math.prod(self.runs[factor].nunique() for factor in self.all_factors)

    @property
    def all_factors(self) -> list[str]:
        return [*self.factors, self.compare]

    @property
    def levels(self) -> list[str]:
        return list(self.runs[self.compare].unique())

    @property
    def dataset(self) -> str | None:
        """The factor that tells datasets apart, unless they are what is compared."""
        return self.dataset_column if self.dataset_column in self.factors else None

    @property
    def factors_within_dataset(self) -> list[str]:
        return [factor for factor in self.factors if factor != self.dataset]

    def by_dataset(self) -> dict[str, pd.DataFrame]:
        """One entry with an empty name if no factor tells datasets apart."""
        return dict(iter(self.runs.groupby(self.dataset, sort=False))) if self.dataset else {"": self.runs}

    def sign(self, metric: str) -> int:
        """What to multiply a value or a difference by, so that more is better."""
        return -1 if metric in self.lower_is_better else 1

    def title(self, metric: str) -> str:
        return METRICS[metric].title if metric in METRICS else self.titles.get(metric) or metric
