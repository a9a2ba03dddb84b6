"""The keys under `splits:` in a sweep file: how many splits there are, how they are made, and when to stop early."""

from enum import StrEnum
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from analysis.stored.plan import SPLITS_BETWEEN_LOOKS, Settling, planned_looks
from analysis.studies.design import MIN_REPEATS, MIN_TRAININGS
from orchestrator.sweep.search_space import require_known_metric
from trainables.data.splits.split import SplitKeys, Splitting
from trainables.settings import Settings


class Settle(Settings):
    """The `settle:` settings, with which a sweep stops once more splits would not change Tukey's table."""

    metric: Annotated[str, AfterValidator(require_known_metric)] = "qwk"
    margin: float = Field(gt=0)  # a difference in the metric that is too small to matter
    every: int = Field(default=SPLITS_BETWEEN_LOOKS, ge=2)  # the number of splits between checks


class NamedSettle(StrEnum):
    """A rule for stopping early that has no settings, and is given by its name."""

    PRECISION = "precision"  # Stop once more repeats would hardly narrow the intervals about new patients.

    @property
    def metric(self) -> str:
        return "qwk"


def _validate_settle(value: Any) -> Settle | NamedSettle | None:
    """Choose between the two forms, so that a mistake in one is not also reported as a mistake in the other."""
    if isinstance(value, dict | Settle):
        return Settle.model_validate(value)
    if value not in (None, *NamedSettle):
        raise ValueError("write `settle: precision`, or give a margin, as in `settle: {metric: qwk, margin: 0.01}`")
    return value and NamedSettle(value)


class Splits(SplitKeys):
    """The `splits:` settings: how each split is made, and how many splits there are."""

    count: int = Field(default=30, ge=1)  # With folds it cannot be set, and is folds times repeats.
    repeats: int = Field(default=1, ge=1)  # how often cross-validation is done, each time with new folds
    settle: Annotated[Settle | NamedSettle | None, BeforeValidator(_validate_settle)] = None

    @model_validator(mode="after")
    def _count_the_folds(self) -> Self:
        """Refuse to mix the keys of holdouts with those of cross-validation, and work out `count` for the latter."""
        if self.folds is None:
            if "repeats" in self.model_fields_set:
                raise ValueError("`repeats` repeats cross-validation, so it needs `folds`. For holdouts, set `count`")
            return self
        if "count" in self.model_fields_set:
            raise ValueError("with `folds`, the number of splits is `folds` times `repeats`. Remove `count`")
        if "test" in self.model_fields_set:
            tested = "the official test part is always tested" if self.official else "each fold is tested in turn"
            raise ValueError(f"with `folds`, {tested}, so there is no share to choose. Remove `test`")
        vars(self)["count"] = self.folds * self.repeats  # The model is frozen, and `count` must not count as set.
        return self

    @model_validator(mode="after")
    def _require_repeats_to_settle(self) -> Self:
        if self.settle is NamedSettle.PRECISION and self.repeats < MIN_REPEATS:
            raise ValueError(
                "`settle: precision` stops cross-validation between two repeats, so it needs `folds`, and `repeats` as "
                "the most that may run. Write, for example, `{folds: 5, repeats: 6, settle: precision}`"
            )
        return self

    @model_serializer(mode="wrap")
    def _leave_out_refused_keys(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Write only the keys that apply, so that the settings can be read again."""
        refused = ("count", "test") if self.folds else ("repeats",)
        return {key: value for key, value in serialize(self).items() if key not in refused}

    @model_validator(mode="after")
    def _refuse_unused_test_share(self) -> Self:
        """Refuse a test share on an official split. It would leave the split as it is, yet change every trial's id."""
        if self.official and self.test not in (0, SplitKeys().test):
            raise ValueError(
                "with `official: true` the dataset itself says which images are tested. Remove `test`, or set it to 0"
            )
        return self

    @property
    def scored_share(self) -> float:
        """Return the share of the images that is in a split's test part, or in its validation part if it has none."""
        return 1 / self.folds if self.folds and not self.official else self.test or self.validation

    def cautions(self) -> list[str]:
        """Return a message for each of these settings that is allowed, but may not give what the user expects."""
        messages = []
        if self.folds and self.official and self.count < MIN_TRAININGS:
            messages.append(
                f"a claim about new patients needs at least {MIN_TRAININGS} models on the official test part, and "
                f"these folds give {self.count}. Raise `folds` or `repeats`."
            )
        if self.folds and not self.official and self.repeats < MIN_REPEATS:
            messages.append(
                "one repeat of cross-validation gives scores, but supports no claim about new patients. That needs "
                f"`repeats: {MIN_REPEATS}` or more, each with new random folds."
            )
        if isinstance(self.settle, Settle):
            messages.append(
                "`settle` with a `margin` settles Tukey's table only, which is about these images. It can stop before "
                "the conclusions about new patients are precise. For those, use "
                "`splits: {folds: 5, repeats: 6, settle: precision}`."
            )
        return messages

    def settling(self) -> Settling | None:
        """Return the rule for stopping early as the plan stores it, or None if the sweep trains all its splits."""
        if self.settle is None:
            return None
        if isinstance(self.settle, NamedSettle):
            assert self.folds is not None
            looks = [self.folds * repeats for repeats in range(MIN_REPEATS, self.repeats + 1)]
            return Settling(metric=self.settle.metric, rule="precision", margin=None, looks=looks)
        looks = planned_looks(self.count, self.settle.every)
        return Settling(metric=self.settle.metric, margin=self.settle.margin, looks=looks)

    def as_splitting(self) -> Splitting:
        """Return only the settings that decide what each split contains, and so belong in a trial's id."""
        return Splitting(**self.model_dump(include=set(SplitKeys.model_fields)))
