"""The keys that a sweep file may have, as pydantic models that validate it. docs/sweep-file.md describes them."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PrivateAttr,
    SerializeAsAny,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from analysis.errors import describe_unknown
from analysis.scoring.metrics import METRICS, Metric
from analysis.studies.parts import WHOLE_DATASET
from analysis.studies.study import MAX_CELLS, MAX_LEVELS
from analysis.tables.cells import normalize_name
from orchestrator.stalls import DEFAULT_CHECK_SECONDS, DEFAULT_STALL_SECONDS
from orchestrator.sweep.entries import (
    FROZEN_HAS_ONE_WORKER,
    ArchitectureEntry,
    DisplayName,
    MethodEntry,
    TrialResources,
    VariableKind,
    require_distinct_names,
    validate_method_entry,
)
from orchestrator.sweep.report_settings import ReportSettings
from orchestrator.sweep.search_space import Tune
from orchestrator.sweep.split_settings import Settle, Splits
from orchestrator.sweep.sweep_name import validate_sweep_name
from orchestrator.sweep.vary import Factor, possible_factors, validate_vary
from trainables.data.formats.builtin import FORMATS
from trainables.data.formats.parts import PART_NAMES
from trainables.data.source import PREPROCESSING_KEYS, Source
from trainables.plugins.library import Library
from trainables.recipe import Recipe
from trainables.settings import Settings

MAX_TRIALS = 100_000


def _validate_dataset(value: Any) -> Source:
    """Validate one dataset's settings with the model of the `format` that they name."""
    if isinstance(value, Source):
        return value
    if not isinstance(value, dict) or "format" not in value:
        raise ValueError(f"a dataset needs a `format`, one of: {', '.join(FORMATS)}")
    if str(value["format"]) not in FORMATS:
        raise ValueError(describe_unknown("format", str(value["format"]), FORMATS))
    if "external" in value:
        value = value | {"external": _ExternalSets(external=value["external"]).external}
    return FORMATS[value["format"]].model_validate(value)


def _validate_external_key(key: str) -> str:
    if normalize_name(key) in (*PART_NAMES, WHOLE_DATASET):
        raise ValueError(f"{key!r} names a part of a split, and the report could not tell them apart. Use another key")
    return key


def _validate_external_set(value: Any) -> Source:
    source = _validate_dataset(value)
    if "external" in source.model_fields_set:
        raise ValueError("an external set cannot have external sets of its own. List them all under the dataset")
    if own_keys := [f"`{key}`" for key in PREPROCESSING_KEYS if key in source.model_fields_set - {"bits"}]:
        raise ValueError(f"an external set is preprocessed exactly like its dataset. Remove {' and '.join(own_keys)}")
    return source


class _ExternalSets(Settings):
    """The `external:` key of a dataset. It is validated here, because a `Source` does not know the other formats."""

    external: dict[
        Annotated[DisplayName, AfterValidator(_validate_external_key)],
        Annotated[Source, BeforeValidator(_validate_external_set)],
    ]


class Resources(TrialResources):
    """The `resources:` settings, which say how trials are run. Only `workers` is part of their ids."""

    max_concurrent: int | None = Field(default=None, ge=1)
    attempts: int = Field(default=3, ge=1, le=100)  # how often a trial is tried if its worker is lost
    checkpoint_seconds: float | None = Field(default=300, ge=0)
    compile: bool = False  # whether to use torch.compile when training on a GPU
    stall_seconds: float | None = Field(default=DEFAULT_STALL_SECONDS, ge=1)  # without progress, before a trial fails
    worker_wait_seconds: float | None = Field(default=1800, ge=1)  # without any worker, before a cluster's sweep stops
    max_gpu_hours: float | None = Field(default=None, gt=0)  # over all starts of the sweep

    @property
    def check_seconds(self) -> float | None:
        """How long the driver waits for a plugin's code that makes no progress."""
        return self.stall_seconds if "stall_seconds" in self.model_fields_set else DEFAULT_CHECK_SECONDS


def _validate_register(value: Any) -> Any:
    """Give one message for a wrong value. pydantic would give one for each member of the union."""
    try:
        return value if value == "ensemble" else TypeAdapter(bool).validate_python(value)
    except ValidationError:
        raise ValueError(f"should be true, false or ensemble, but is {value!r}") from None


class Sweep(Settings):
    """A validated sweep file. Create one with `load_sweep`, which also loads its plugins."""

    name: Annotated[str, AfterValidator(validate_sweep_name)]
    datasets: dict[DisplayName, Annotated[SerializeAsAny[Source], BeforeValidator(_validate_dataset)]] = Field(
        min_length=1
    )
    architectures: Annotated[list[ArchitectureEntry], Field(min_length=1), AfterValidator(require_distinct_names)]
    methods: Annotated[
        list[Annotated[SerializeAsAny[MethodEntry], BeforeValidator(validate_method_entry)]],
        Field(min_length=1, max_length=MAX_LEVELS),
        AfterValidator(require_distinct_names),
    ]
    splits: Splits = Splits()
    training: Recipe = Recipe()
    tune: Tune | None = None
    vary: dict[str, Any] = Field(default_factory=dict)  # each factor's levels, whose check depends on the keys above
    resources: Resources = Resources()
    report: ReportSettings = ReportSettings()
    keep_models: Literal["best", "all", "none"] = "best"
    # The underscore is needed because pydantic's models already have an attribute called `register`.
    register_: Annotated[bool | Literal["ensemble"], BeforeValidator(_validate_register)] = Field(
        default=False, alias="register"
    )
    plugins: list[str] = Field(default_factory=list)

    _folder: Path = PrivateAttr(default_factory=Path.cwd)
    _library: Library = PrivateAttr(default_factory=Library)
    _origin: str = PrivateAttr(default="SWEEP_FILE")

    @property
    def origin(self) -> str:
        """The argument that names this sweep on the command line: its file's path, or a bundled sweep's name."""
        return self._origin

    @property
    def folder(self) -> Path:
        """The folder to which the sweep's paths are relative."""
        return self._folder

    @property
    def factors(self) -> list[Factor]:
        known = possible_factors(self.methods) if self.vary else {}
        return [known[key] for key in self.vary]

    @property
    def n_methods(self) -> int:
        """The number of methods in the report, where each level of a method's own factor is one."""
        factors = self.factors
        return sum(
            math.prod(len(self.vary[each.key]) for each in factors if each.method == entry.name)
            for entry in self.methods
        )

    @property
    def n_trials(self) -> int:
        n_conditions = math.prod(len(self.vary[each.key]) for each in self.factors if each.method is None)
        return len(self.datasets) * len(self.architectures) * self.n_methods * n_conditions * self.splits.count

    @property
    def library(self) -> Library:
        return self._library

    def resources_of(self, architecture: str) -> tuple[float | None, float | None]:
        """Return the CPUs and GPUs for each worker of the architecture with this display name. None means unset."""
        resources = self._merged_resources(architecture)
        return resources.cpus, resources.gpus

    def workers_of(self, architecture: str) -> int:
        """Return how many workers train one trial of the architecture with this display name."""
        return self._merged_resources(architecture).workers

    def _merged_resources(self, architecture: str) -> TrialResources:
        """Return the sweep's resources, overridden by the architecture's. A frozen one passes over `workers`."""
        entry = next(entry for entry in self.architectures if entry.name == architecture)
        own = entry.resources.model_dump(exclude_unset=True)
        return self.resources.model_copy(update=own | ({"workers": 1} if entry.frozen else {}))

    @property
    def plugin_metrics(self) -> dict[str, Metric]:
        return {name: metric for name, metric in self._library.metrics.items() if name not in METRICS}

    @property
    def variables(self) -> dict[str, VariableKind | None]:
        """The variables of all architectures, each with its kind if the file states one."""
        return {name: kind for entry in self.architectures for name, kind in entry.variables.items()}

    @field_validator("vary")
    @classmethod
    def _validate_vary(cls, vary: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        if not info.data.keys() >= {"methods", "architectures", "tune"}:  # One of them is invalid.
            return vary
        return validate_vary(vary, info.data["methods"], info.data["architectures"], info.data["tune"])

    @model_validator(mode="after")
    def _check_workers(self) -> Self:
        if self.resources.workers > 1 and all(entry.frozen for entry in self.architectures):
            raise ValueError(FROZEN_HAS_ONE_WORKER)
        for entry in self.architectures:
            resources = self._merged_resources(entry.name)
            if resources.workers > 1 and resources.gpus not in (None, 0, 1):
                raise ValueError(
                    f"{entry.name} has `workers: {resources.workers}` and `gpus: {resources.gpus:g}`, but the workers "
                    "of one trial cannot share a GPU. Give it `gpus: 1`, which is for each worker"
                )
        return self

    @model_validator(mode="after")
    def _check_variables(self) -> Self:
        kinds, holds_features = self.variables, any(source.features for source in self.datasets.values())
        for entry in self.architectures:
            if other := [name for name, kind in entry.variables.items() if kind != kinds[name]]:
                raise ValueError(f"the variable {other[0]} needs the same kind in each architecture that lists it")
            if holds_features and entry.only_variables and entry.features is None:
                raise ValueError(
                    f"{entry.name} has `variables`, and a dataset holds features. Give the entry `features: true` to "
                    "use both, or `features: false` for the baseline of variables alone"
                )
        return self

    @model_validator(mode="after")
    def _check_keys_together(self) -> Self:
        """Refuse settings that are valid one by one, but contradict each other."""
        if any("same_patients" in dataset.model_fields_set for dataset in self.datasets.values()):
            raise ValueError("`same_patients` compares an external set with its dataset. Move it to that set")
        if self.report.focus not in (None, *(names := [entry.name for entry in self.methods])):
            raise ValueError(
                f"`report.focus` must name an entry of `methods`, and no level that `vary` makes of one: "
                f"{describe_unknown('method', str(self.report.focus), names)}"
            )
        if self.register_ and self.keep_models == "none":
            raise ValueError("`register` needs weights, and `keep_models: none` keeps none")
        if self.register_ == "ensemble" and self.splits.count < 2:
            raise ValueError("`register: ensemble` averages the runs of several splits, so it needs two or more")
        if self.register_ == "ensemble" and self.keep_models != "all" and not all(a.frozen for a in self.architectures):
            raise ValueError("`register: ensemble` needs the weights of every run. Set `keep_models: all`")
        if self.tune and not self.splits.test:
            raise ValueError(
                "with `test: 0`, `tune` would choose on the very images that are scored. Set `test` above 0"
            )
        if isinstance(self.splits.settle, Settle) and self.n_methods < 2:
            raise ValueError("`settle` compares methods, so it needs two or more")
        return self

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        levels = " x ".join(f"{len(values)} of {key}" for key, values in self.vary.items())
        cause = f". `vary` multiplies its levels ({levels}), so list fewer" if levels else ""
        if self.tune and self.n_trials * self.tune.candidates > 10 * MAX_TRIALS:
            raise ValueError(f"the number of trials times `tune.candidates` may be at most {10 * MAX_TRIALS:,}{cause}")
        if self.n_trials > MAX_TRIALS:
            raise ValueError(f"this sweep has {self.n_trials:,} trials; the limit is {MAX_TRIALS:,}{cause}")
        if self.n_trials // self.splits.count > MAX_CELLS:
            raise ValueError(
                f"this sweep has more combinations of dataset, architecture and method than the limit of {MAX_CELLS:,}"
                + cause
            )
        if self.n_methods > MAX_LEVELS:
            raise ValueError(f"this sweep has {self.n_methods:,} methods; the limit is {MAX_LEVELS}{cause}")
        return self
