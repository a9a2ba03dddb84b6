"""The user's choices about referral and ranges of grades."""

from collections.abc import Sequence
from dataclasses import dataclass

from analysis.errors import InputError
from analysis.scoring.calibration import Calibration
from analysis.tabular.cells import comparable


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
