"""Define the outcome of a health check."""

from dataclasses import dataclass

import pandas as pd

from analysis.wording import findings


@dataclass(frozen=True)
class Check:
    """The outcome of one health check. Programs read `check` and `status` from health.csv, so do not reword them."""

    check: str  # the name of the check
    status: str  # "ok", "warning" or "unknown"
    text: str
    table: pd.DataFrame | None = None  # details, which only the HTML page shows

    @property
    def findings(self) -> list[findings.Finding]:
        return [findings.Finding("interim", text=self.text)]

    @property
    def name(self) -> str:
        return self.check


Finding = Check


def warning_or_ok(check: str, problem: str | None, ok_text: str, table: pd.DataFrame | None = None) -> Finding:
    return Finding(check, "warning", problem, table) if problem else Finding(check, "ok", ok_text)
