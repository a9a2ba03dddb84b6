"""The resolved plan that is stored with a sweep: which trials belong to it, and under which names."""

import json
from typing import Any, Literal, Self

from pydantic import BaseModel

from analysis.errors import require_known_format

FORMAT_VERSION = 1


class StoredTrial(BaseModel):
    trial_id: str
    dataset: str
    architecture: str
    method: str
    split: int
    rule: str
    tuned: dict[str, Any] = {}  # the values that a search chose

    @property
    def title(self) -> str:
        return f"{self.dataset} / {self.architecture} / {self.method} / split {self.split}"

    @property
    def tuned_in_words(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.tuned.items())


class StoredDataset(BaseModel):
    fingerprint: str
    classes: list[str]
    counts: list[int]
    preprocessing: dict[str, Any] = {}
    dropped: int = 0
    repeated_splits: int = 0  # with the same test part as an earlier one
    # The share of test images whose group, or whose exact copy, is also on the training side. None if unknown.
    group_leak: float | None = None
    duplicate_leak: float | None = None


class StoredMetric(BaseModel):
    """A metric from a plugin."""

    title: str
    lower_is_better: bool
    needs_probabilities: bool
    on_unit_scale: bool
    version: str  # a hash of the plugin's source


class Settling(BaseModel):
    """The rule for stopping early, and what has come of it."""

    metric: str
    margin: float
    looks: list[int]  # numbers of splits
    splits: int | None = None  # the look at which it settled
    replayed: bool = False  # on finished results, where it stopped nothing


class StoredSearch(BaseModel):
    """A search that has chosen."""

    dataset: str
    architecture: str
    method: str
    split: int
    runs: int
    collapsed: int  # of those runs


class Tuning(BaseModel):
    """How the searches are made, and which of them trials are waiting for."""

    metric: str
    candidates: int
    halving: bool
    sees: Literal["each_split", "tuning_part", "official_parts"]
    share: float | None = None  # of the images, in the tuning part
    awaited: dict[str, list[str]] = {}  # for each trial whose settings are still open, its search's unfinished runs
    searches: list[StoredSearch] = []

    @property
    def is_done_once(self) -> bool:
        return self.sees != "each_split"


class StoredPlan(BaseModel):
    format_version: int = FORMAT_VERSION
    name: str
    settings: dict[str, Any]  # what the sweep file said
    scored_share: float  # of the images: the test part, or the validation part if there is none
    scored_on_validation: bool = False
    repeats_are_seeds: bool = False  # one fixed split, trained from several seeds
    datasets: dict[str, StoredDataset]
    trials: list[StoredTrial]  # entries that differ only in their rule have a row each, with one trial id
    own_metrics: dict[str, StoredMetric] = {}
    settling: Settling | None = None
    tuning: Tuning | None = None

    @classmethod
    def parse(cls, content: bytes) -> Self:
        stored = json.loads(content)
        require_known_format(stored.get("format_version"), FORMAT_VERSION, "This sweep's stored plan")
        return cls.model_validate(stored)
