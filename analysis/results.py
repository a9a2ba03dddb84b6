"""What a report is made from: one row per run, and what its columns mean."""

from dataclasses import dataclass, field

import pandas as pd


@dataclass(frozen=True)
class Results:
    name: str
    runs: pd.DataFrame
    compare: str  # the column whose levels are compared
    factors: list[str]  # the other factors of the design
    metrics: list[str]
    lower_is_better: set[str]
    notes: list[str] = field(default_factory=list)  # what a reader must know before trusting the tables

    @property
    def all_factors(self) -> list[str]:
        return [*self.factors, self.compare]
