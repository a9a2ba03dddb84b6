"""The `tune:` settings, and the candidates that follow from them. They depend on no data."""

import itertools
import math
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from analysis.errors import describe_unknown
from analysis.scoring.metrics import METRICS
from trainables.recipe import Recipe
from trainables.settings import Settings, content_hash

HALVING_FACTOR = 3
LARGEST_GRID = 100_000
NOT_TUNABLE = {"max_epochs": "it is the budget", "precision": "it is for speed"}


class Range(Settings):
    """Exactly one of `log`, `uniform` and `choices`. A bare list stands for the last."""

    log: tuple[Annotated[float, Field(gt=0)], float] | None = None
    uniform: tuple[float, float] | None = None
    choices: Annotated[list[Any], Field(min_length=1)] | None = None

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        ends = self.log or self.uniform
        if [self.log, self.uniform, self.choices].count(None) != 2 or (ends and ends[0] >= ends[1]):
            raise ValueError("give a list of values, {log: [low, high]} or {uniform: [low, high]}")
        return self

    def at(self, share: float) -> Any:
        if self.choices:
            return self.choices[int(share * len(self.choices))]
        low, high = self.log or self.uniform or (0, 0)
        return float(f"{low * (high / low) ** share if self.log else low + (high - low) * share:.3g}")


def _listed(given: Any) -> Any:
    return {"choices": given} if isinstance(given, list | tuple) else given


Space = dict[str, Annotated[Range, BeforeValidator(_listed)]]


def known_metric(name: str) -> str:
    if name not in METRICS:
        raise ValueError(describe_unknown("metric", name, METRICS))
    return name


class Tune(Settings):
    training: Space = Field(default_factory=dict)
    parameters: Space = Field(default_factory=dict)  # as `alpha` for all that have it, or `cdw_ce.alpha` for one
    candidates: int = Field(default=8, ge=2, le=1000)
    metric: str = "qwk"
    halving: bool = False

    _known_metric = field_validator("metric")(known_metric)

    @property
    def owned_parameters(self) -> list[tuple[str, str, str]]:
        """Each key, with the entry that it is for ("" for all) and the parameter's bare name."""
        parts = {key: key.rpartition(".") for key in self.parameters}
        return [(key, owner, name) for key, (owner, _, name) in parts.items()]

    def parameters_of(self, entry: str) -> dict[str, Range]:
        """By their bare names. A range for this entry alone wins over one for all."""
        ours = [(key, name) for wanted in ("", entry) for key, owner, name in self.owned_parameters if owner == wanted]
        return {name: self.parameters[key] for key, name in ours}

    @model_validator(mode="after")
    def _names_settings(self) -> Self:
        for name in self.training:
            if name not in Recipe.model_fields:
                raise ValueError(
                    describe_unknown("training setting", name, Recipe.model_fields.keys() - NOT_TUNABLE.keys())
                )
            if name in NOT_TUNABLE:
                raise ValueError(f"`{name}` cannot be tuned: {NOT_TUNABLE[name]}")
        if not (self.training or self.parameters):
            raise ValueError("name what to search, such as `training: {lr: {log: [1e-5, 1e-2]}}`")
        return self


def candidates(space: dict[Any, Range], count: int, seed: int) -> list[dict[Any, Any]]:
    """Of lists alone, their grid or a part of it. Otherwise a Latin hypercube: each range is covered evenly."""

    def shuffled(items: list[Any], name: object) -> list[Any]:
        order = sorted(range(len(items)), key=lambda place: content_hash([seed, name, place]))
        return [items[place] for place in order]

    lists = [each.choices for each in space.values() if each.choices]
    if len(lists) == len(space) and math.prod(map(len, lists)) <= LARGEST_GRID:
        points = shuffled(list(itertools.product(*lists)), "grid")[:count]
    else:
        shares = [(place + 0.5) / count for place in range(count)]
        points = list(zip(*(map(each.at, shuffled(shares, name)) for name, each in space.items()), strict=True))
    return [dict(zip(space, point, strict=True)) for point in points]


def rounds(n_candidates: int, max_epochs: int, halving: bool) -> list[tuple[int, int]]:
    """For each round, its most epochs and how many candidates survive it."""
    survivors = [n_candidates]
    while not survivors[1:] or survivors[-1] > 1:
        survivors.append(math.ceil(survivors[-1] / HALVING_FACTOR) if halving else 1)
    later_rounds = reversed(range(len(survivors) - 1))
    return [
        (math.ceil(max_epochs / HALVING_FACTOR**later), kept)
        for later, kept in zip(later_rounds, survivors[1:], strict=True)
    ]
