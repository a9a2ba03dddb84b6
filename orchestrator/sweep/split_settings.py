"""The keys under `splits:` in a sweep file: how many splits there are, how they are made, and when to stop early."""

from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from analysis.results.settling import SPLITS_BETWEEN_LOOKS, planned_looks
from analysis.results.stored_plan import Settling
from orchestrator.sweep.search_space import require_known_metric
from trainables.data.splits import Splitting
from trainables.settings import Settings


class Settle(Settings):
    """The `settle:` settings, with which a sweep stops once more splits would not change its conclusions."""

    metric: Annotated[str, AfterValidator(require_known_metric)] = "qwk"
    margin: float = Field(gt=0)  # a difference in the metric that is too small to matter
    every: int = Field(default=SPLITS_BETWEEN_LOOKS, ge=2)  # the number of splits between checks


class Splits(Splitting):
    """The `splits:` settings: how each split is made, and how many splits there are."""

    count: int = Field(default=30, ge=1)
    settle: Settle | None = None

    @model_validator(mode="after")
    def _refuse_unused_test_share(self) -> Self:
        """Refuse a test share on an official split. It would leave the split as it is, yet change every trial's id."""
        if self.official and self.test not in (0, Splitting().test):
            raise ValueError(
                "with `official: true` the dataset itself says which images are tested. Remove `test`, or set it to 0"
            )
        return self

    @property
    def scored_share(self) -> float:
        """Return the share of the images that is in a split's test part, or in its validation part if it has none."""
        return self.test or self.validation

    def settling(self) -> Settling | None:
        """Return the rule for stopping early as the plan stores it, or None if the sweep trains all its splits."""
        if self.settle is None:
            return None
        looks = planned_looks(self.count, self.settle.every)
        return Settling(metric=self.settle.metric, margin=self.settle.margin, looks=looks)

    def as_splitting(self) -> Splitting:
        """Return only the settings that decide what each split contains, and so belong in a trial's id."""
        return Splitting(**self.model_dump(include=set(Splitting.model_fields)))
