"""What a sweep file may say."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PrivateAttr,
    SerializeAsAny,
    ValidationInfo,
    create_model,
    field_validator,
    model_validator,
)

from analysis.errors import InputError, describe_unknown
from analysis.results.results import MOST_CELLS, MOST_LEVELS
from analysis.results.settling import SPLITS_BETWEEN_LOOKS
from analysis.scoring.metrics import METRICS, Metric
from orchestrator.sweep.search_space import Tune, known_metric
from trainables.data.formats.builtin import FORMATS
from trainables.data.source import Source
from trainables.data.splits import Splitting
from trainables.plugins.library import Library
from trainables.recipe import Recipe
from trainables.settings import Settings

MOST_TRIALS = 100_000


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
        raise ValueError(describe_unknown("format", str(given["format"]), FORMATS))
    return FORMATS[given["format"]].model_validate(given)


DisplayName = Annotated[str, AfterValidator(_display_name)]


class TrialResources(Settings):
    """What one trial takes. Unset values follow from the machine or cluster."""

    cpus: float | None = Field(default=None, gt=0)
    gpus: float | None = Field(default=None, ge=0, le=1)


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
    pretrained: bool = False
    architecture: str
    resources: TrialResources = TrialResources()

    @field_validator("architecture")
    @classmethod
    def _known(cls, name: str, info: ValidationInfo) -> str:
        library, pretrained = _library(info), info.data.get("pretrained", False)
        with _as_value_error():
            name = library.architecture_name(name, pretrained)
            library.backbone(name, pretrained)
        return name


class MethodEntry(Entry):
    """Each method's entries are of a subclass that has the method's parameters as further keys."""

    kind = "method"
    method: str
    loss: str | None = None
    rule: str | None = None


def _method_entry(given: Any, info: ValidationInfo) -> Any:
    entry = {"name": given} if isinstance(given, str) else given
    if not isinstance(entry, dict) or (name := entry.get("method", entry.get("name"))) is None:
        return given
    with _as_value_error():
        method = _library(info).method(str(name), entry.get("loss") and str(entry["loss"]))
        method.check_rule(str(entry.get("rule") or method.default_rule))
        if taken := set(method.parameters) & set(MethodEntry.model_fields):
            raise InputError(f"a method's parameter cannot be named {taken.pop()!r}")
        fields: dict[str, Any] = {key: tuple(parameter) for key, parameter in method.parameters.items()}
    return create_model("MethodEntry", __base__=MethodEntry, **fields).model_validate(entry)


def _library(info: ValidationInfo) -> Library:
    return info.context["library"] if info.context else Library()


@contextmanager
def _as_value_error() -> Iterator[None]:
    """Pydantic then gathers it with the file's other problems, under its line."""
    try:
        yield
    except InputError as error:
        raise ValueError(str(error)) from None


def _distinct_names(entries: list[Entry]) -> list[Entry]:
    for name, times in Counter(entry.name for entry in entries).items():
        if times > 1:
            raise ValueError(f"{name!r} is listed {times} times; give each entry its own `name`")
    return entries


class Settle(Settings):
    metric: Annotated[str, AfterValidator(known_metric)] = "qwk"
    margin: float = Field(gt=0)
    every: int = Field(default=SPLITS_BETWEEN_LOOKS, ge=2)


class Splits(Splitting):
    count: int = Field(default=30, ge=1)
    settle: Settle | None = None

    @model_validator(mode="after")
    def _has_no_idle_share(self) -> Self:
        """It would change no split, and every trial's id."""
        if self.official and self.test not in (0, Splitting().test):
            raise ValueError("with `official: true` the source says which images are tested. Remove `test`, or set 0")
        return self

    def without_count(self) -> Splitting:
        return Splitting(**self.model_dump(include=set(Splitting.model_fields)))


class Resources(TrialResources):
    max_concurrent: int | None = Field(default=None, ge=1)
    attempts: int = Field(default=3, ge=1, le=100)  # of a trial whose worker is lost
    checkpoint_seconds: float | None = Field(default=300, ge=0)
    compile: bool = False  # on a GPU


class Sweep(Settings):
    name: Annotated[str, AfterValidator(_sweep_name)]
    datasets: dict[DisplayName, Annotated[SerializeAsAny[Source], BeforeValidator(_source)]] = Field(min_length=1)
    architectures: Annotated[list[ArchitectureEntry], Field(min_length=1), AfterValidator(_distinct_names)]
    methods: Annotated[
        list[Annotated[SerializeAsAny[MethodEntry], BeforeValidator(_method_entry)]],
        Field(min_length=1, max_length=MOST_LEVELS),
        AfterValidator(_distinct_names),
    ]
    splits: Splits = Splits()
    training: Recipe = Recipe()
    tune: Tune | None = None
    resources: Resources = Resources()
    keep_models: Literal["best", "all", "none"] = "best"
    register_: bool = Field(default=False, alias="register")  # pydantic's models have a `register` of their own
    plugins: list[str] = Field(default_factory=list)

    _folder: Path = PrivateAttr(default_factory=Path.cwd)
    _library: Library = PrivateAttr(default_factory=Library)
    _origin: str = PrivateAttr(default="SWEEP_FILE")

    @property
    def origin(self) -> str:
        """What to call it in a command."""
        return self._origin

    @property
    def folder(self) -> Path:
        """Where relative paths start."""
        return self._folder

    @property
    def n_trials(self) -> int:
        return len(self.datasets) * len(self.architectures) * len(self.methods) * self.splits.count

    @property
    def library(self) -> Library:
        return self._library

    def resources_of(self, architecture: str) -> tuple[float | None, float | None]:
        """CPUs and GPUs, by the name that the sweep shows for it."""
        own = next(entry.resources for entry in self.architectures if entry.name == architecture)
        shared = self.resources.model_dump(include=set(TrialResources.model_fields))
        given = shared | own.model_dump(exclude_unset=True)
        return given["cpus"], given["gpus"]

    @property
    def plugin_metrics(self) -> dict[str, Metric]:
        return {name: metric for name, metric in self._library.metrics.items() if name not in METRICS}

    @model_validator(mode="after")
    def _has_weights_to_register(self) -> Self:
        if self.register_ and self.keep_models == "none":
            raise ValueError("`register: true` needs weights, and `keep_models: none` keeps none")
        return self

    @model_validator(mode="after")
    def _can_tune_and_settle(self) -> Self:
        if self.tune and not self.splits.test:
            raise ValueError("with `test: 0`, `tune` would choose on the very images that are scored")
        if self.splits.settle and len(self.methods) < 2:
            raise ValueError("`settle` compares methods, so it needs two or more")
        if self.tune and self.n_trials * self.tune.candidates > 10 * MOST_TRIALS:
            raise ValueError(f"trials times `tune.candidates` may be at most {10 * MOST_TRIALS:,}")
        return self

    @model_validator(mode="after")
    def _within_limit(self) -> Self:
        if self.n_trials > MOST_TRIALS:
            raise ValueError(f"this sweep has {self.n_trials:,} trials; the limit is {MOST_TRIALS:,}")
        if self.n_trials // self.splits.count > MOST_CELLS:
            raise ValueError(
                f"this sweep has more (dataset, architecture, method) cells than the limit of {MOST_CELLS:,}"
            )
        return self
