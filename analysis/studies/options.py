"""Define and check the options that a user can give to the report."""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import pandas as pd

from analysis.errors import InputError, describe_unknown
from analysis.scoring.calibration import Calibration
from analysis.scoring.decisions import RULES
from analysis.studies.attributes import Attribute
from analysis.tables.cells import comparable, normalize_name


@dataclass(frozen=True)
class Targets:
    refer_from: str | None = None  # the name of the lowest class that should be referred
    sensitivity: float = 0.9
    coverage: float = 0.9
    referral_risk: float = 0.1  # the risk at which a referral is just worth making, for the net benefit

    def __post_init__(self) -> None:
        for name in ("sensitivity", "coverage", "referral_risk"):
            if not 0 < getattr(self, name) < 1:
                raise InputError(
                    f"--{name.replace('_', '-')} must be a share between 0 and 1, such as {getattr(Targets, name)}, "
                    f"not {getattr(self, name):g}"
                )

    @classmethod
    def given(cls, refer_from: object = None, **shares: float | None) -> "Targets":
        """Return the targets with defaults in place of None. A setting that would have no effect is refused."""
        chosen = {name: share for name, share in shares.items() if share is not None}
        if refer_from is None and (unused := sorted(chosen.keys() - {"coverage"})):
            raise InputError(f"--{unused[0].replace('_', '-')} is about referral, so it needs --refer-from")
        return cls(None if refer_from is None else str(refer_from), **chosen)

    @classmethod
    def of(cls, calibration: Calibration, classes: Sequence[str]) -> "Targets":
        """Return the targets for which a calibration was fitted."""
        grade = None if calibration.refer_from is None else classes[calibration.refer_from]
        return cls.given(grade, sensitivity=calibration.sensitivity, coverage=calibration.coverage)

    def referral_rank(self, classes: Sequence[str]) -> int | None:
        """Return the rank of `refer_from` among these classes, or None if it is unset or is not one of them."""
        if self.refer_from is None:
            return None
        names = [comparable(name) for name in classes]
        rank = names.index(wanted) if (wanted := comparable(self.refer_from)) in names else None
        if rank == 0:
            raise InputError(
                f"{self.refer_from!r} is the lowest grade, so every image would be referred. "
                "--refer-from names the lowest grade that needs a referral."
            )
        return rank


DEFAULT_MARGIN = 0.01


@dataclass(frozen=True)
class ReportOptions:
    """The options of `ordsweep report`. Each field has the name of its command-line flag."""

    rule: str | None = None
    compare: str | None = None
    factors: Sequence[str] | None = None
    dataset: str | None = None
    split: str | None = None
    metrics: Sequence[str] | None = None
    lower_is_better: Sequence[str] = ()
    higher_is_better: Sequence[str] = ()
    sheet: str | None = None
    ss_type: int = 3
    test_share: float | None = None
    repeats: str | None = None
    margin: Mapping[str, float] = field(default_factory=dict)
    settle: Mapping[str, float] = field(default_factory=dict)  # by metric: the margin for replaying early stopping
    per_image: bool = False
    group: str | None = None
    classes: Sequence[str | int] | None = None
    wide: bool = False
    metric: str | None = None  # the lead metric, which is otherwise the first of `metrics`
    refer_from: str | int | None = None
    sensitivity: float | None = None
    coverage: float | None = None
    referral_risk: float | None = None
    subgroups: Sequence[str] | None = None
    pictures: bool | None = None
    label_column: str | None = None
    drop_labels: Sequence[str | int] | None = None

    def __post_init__(self) -> None:
        if self.rule is not None and self.rule not in RULES:
            raise InputError(describe_unknown("rule", self.rule, RULES))
        if self.ss_type not in (2, 3):
            raise InputError(f"--ss-type must be 2 or 3, not {self.ss_type}")
        if self.test_share is not None and not 0 < self.test_share < 1:
            raise InputError(f"--test-share must be between 0 and 1, such as 0.2, not {self.test_share:g}")
        if self.repeats not in (None, "holdouts", "seeds"):
            raise InputError(f"--repeats must be holdouts or seeds, not {self.repeats!r}")
        if self.repeats == "seeds" and self.test_share is not None:
            raise InputError("--test-share is for repeats on different splits, so it cannot go with --repeats seeds")
        if not all(0 < margin < float("inf") for margin in (*self.margin.values(), *self.settle.values())):
            raise InputError("the margin in --margin or --settle must be a positive number")
        if self.metrics is not None and not self.metrics:
            raise InputError("--metrics is empty. Name at least one metric, or leave the option out.")
        if self.per_image:
            self._refuse(["pictures"], "needs the images, which a table of predictions does not have")
            self._refuse(["wide"], "is for a table of scores, and cannot go with --per-image")
            self._refuse(["test_share", "repeats"], "is not needed with --per-image, since the table shows the design")
            self._refuse(
                ["lower_is_better", "higher_is_better"], "is not needed with --per-image: all metrics are known"
            )
        else:
            per_image_options = ["group", "classes", "label_column", "drop_labels"]
            self._refuse(per_image_options, "is for a table of predictions, which needs --per-image")

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """Return these options, with those that were not given taken from `defaults`, such as a sweep's `report:`."""
        if self.metrics is not None:  # The first of the given metrics then leads.
            defaults = {name: value for name, value in defaults.items() if name != "metric"}
        return replace(self, **{name: value for name, value in defaults.items() if getattr(self, name) is None})

    @property
    def targets(self) -> Targets:
        return Targets.given(
            self.refer_from, sensitivity=self.sensitivity, coverage=self.coverage, referral_risk=self.referral_risk
        )

    @property
    def attributes(self) -> list[Attribute]:
        names = self.subgroups.split(",") if isinstance(self.subgroups, str) else self.subgroups or ()
        return list({attribute.name: attribute for attribute in map(Attribute.parse, names)}.values())

    def choose_metrics(self, defaults: Sequence[str], known: Sequence[str]) -> list[str]:
        """Return the metrics to report, with the lead metric first."""
        wanted = [*filter(None, [self.metric]), *(self.metrics or defaults)]
        return list(dict.fromkeys(match_names(wanted, known, "metric")))

    def refuse_clinical_options(self) -> None:
        """Raise an InputError if an option needs the answers for single images, which a results file lacks."""
        names = ["refer_from", "sensitivity", "coverage", "referral_risk", "subgroups", "pictures"]
        self._refuse(names, "needs each image's prediction, which a sweep has, or a table with --per-image")

    def _refuse(self, names: list[str], reason: str) -> None:
        if given := [name for name in names if getattr(self, name)]:
            raise InputError(f"--{given[0].replace('_', '-')} {reason}. Leave it out.")

    def margins(self, runs: pd.DataFrame, metrics: Sequence[str], on_unit_scale: Container[str]) -> dict[str, float]:
        """Return the margin of each metric that has one. A margin is a difference that is too small to matter.

        A margin that the user gave is always used. Any other metric gets DEFAULT_MARGIN if it is in `on_unit_scale` and
        all of its values in `runs` lie between -1 and 1.
        """
        from_user = dict(zip(match_names(self.margin, metrics, "metric"), self.margin.values(), strict=True))
        return {
            metric: DEFAULT_MARGIN for metric in metrics if metric in on_unit_scale and runs[metric].abs().max() <= 1
        } | from_user


def match_names(names: Iterable[str], known: Sequence[str], kind: str) -> list[str]:
    """Return each name as it is spelled in `known`, ignoring letter case and separators between words.

    An unknown name raises an InputError, in which `kind` says what was looked for, such as "column".
    """
    spelling = {normalize_name(name): name for name in known}
    for name in (names := list(names)):
        if normalize_name(name) not in spelling:
            raise InputError(describe_unknown(kind, name, filter(None, known)))
    return [name if name in known else spelling[normalize_name(name)] for name in names]
