"""What a sweep file may say."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PrivateAttr, SerializeAsAny, model_validator

from analysis.errors import unknown
from analysis.results import MOST_CELLS, MOST_LEVELS
from trainables.backbones import BACKBONES
from trainables.data.formats import FORMATS
from trainables.data.source import Source
from trainables.data.splits import Splitting
from trainables.methods import METHODS
from trainables.settings import Settings
from trainables.trial import Recipe

MOST_TRIALS = 100_000


def _one_of(kind: str, known: Collection[str]) -> AfterValidator:
    def check(name: str) -> str:
        if name not in known:
            raise ValueError(unknown(kind, name, known))
        return name

    return AfterValidator(check)


def _sweep_name(name: str) -> str:
    name = unicodedata.normalize("NFC", name)
    if not re.fullmatch(r"\w([\w .+-]{0,78}\w)?", name):
        raise ValueError(
            "a sweep's name becomes a folder's: use up to 80 letters, digits, spaces and _ . + -, "
            "with a letter or digit at each end"
        )
    return name


def _display_name(name: str) -> str:
    if not (name.strip() and name.isprintable() and len(name) <= 80):
        raise ValueError("a name must be one line of 1 to 80 characters")
    return unicodedata.normalize("NFC", name).strip()


def _source(given: Any) -> Source:
    if isinstance(given, Source):
        return given
    if not isinstance(given, dict) or "format" not in given:
        raise ValueError(f"a dataset needs a `format`, one of: {', '.join(FORMATS)}")
    if str(given["format"]) not in FORMATS:
        raise ValueError(unknown("format", str(given["format"]), FORMATS))
    return FORMATS[given["format"]].model_validate(given)


DisplayName = Annotated[str, AfterValidator(_display_name)]


class Entry(Settings):
    """An architecture or a method: a bare name, or a mapping with a display name and `training:` overrides."""

    kind: ClassVar[str]
    name: DisplayName
    training: Recipe = Recipe()

    @model_validator(mode="before")
    @classmethod
    def _names_default_to_each_other(cls, given: Any) -> Any:
        if isinstance(given, str):
            given = {"name": given}
        if isinstance(given, dict) and (name := given.get("name", given.get(cls.kind))) is not None:
            return {"name": name, cls.kind: name, **given}
        return given


class ArchitectureEntry(Entry):
    kind = "architecture"
    architecture: Annotated[str, _one_of("architecture", BACKBONES)]


class MethodEntry(Entry):
    kind = "method"
    method: Annotated[str, _one_of("method", METHODS)]


def _distinct_names(entries: list[Entry]) -> list[Entry]:
    for name, times in Counter(entry.name for entry in entries).items():
        if times > 1:
            raise ValueError(f"{name!r} is listed {times} times; give each entry its own `name`")
    return entries


class Splits(Splitting):
    count: int = Field(default=30, ge=1)

    def without_count(self) -> Splitting:
        return Splitting(**self.model_dump(include=set(Splitting.model_fields)))


class Resources(Settings):
    """What one trial takes. Unset values follow from the machine or cluster."""

    cpus: float | None = Field(default=None, gt=0)
    gpus: float | None = Field(default=None, ge=0, le=1)
    max_concurrent: int | None = Field(default=None, ge=1)


class Sweep(Settings):
    name: Annotated[str, AfterValidator(_sweep_name)]
    datasets: dict[DisplayName, Annotated[SerializeAsAny[Source], BeforeValidator(_source)]] = Field(min_length=1)
    architectures: Annotated[list[ArchitectureEntry], Field(min_length=1), AfterValidator(_distinct_names)]
    methods: Annotated[list[MethodEntry], Field(min_length=1, max_length=MOST_LEVELS), AfterValidator(_distinct_names)]
    splits: Splits = Splits()
    training: Recipe = Recipe()
    resources: Resources = Resources()
    keep_models: Literal["best", "all", "none"] = "best"

    _folder: Path = PrivateAttr(default_factory=Path.cwd)

    @property
    def folder(self) -> Path:
        """Where relative paths start."""
        return self._folder

    @property
    def n_trials(self) -> int:
        return len(self.datasets) * len(self.architectures) * len(self.methods) * self.splits.count

    def recipe(self, architecture: ArchitectureEntry, method: MethodEntry) -> Recipe:
        """The sweep's settings, overridden by the architecture's and then by the method's."""
        settings: dict[str, Any] = {}
        for layer in (self.training, architecture.training, method.training):
            settings |= layer.model_dump(exclude_unset=True)
        if settings.get("weight_decay") is None:
            settings["weight_decay"] = BACKBONES[architecture.architecture].weight_decay
        return Recipe(**settings)

    @model_validator(mode="after")
    def _within_limit(self) -> Self:
        if self.n_trials > MOST_TRIALS:
            raise ValueError(f"this sweep has {self.n_trials:,} trials; the limit is {MOST_TRIALS:,}")
        if self.n_trials // self.splits.count > MOST_CELLS:
            raise ValueError(
                f"this sweep has more (dataset, architecture, method) cells than the limit of {MOST_CELLS:,}"
            )
        return self
