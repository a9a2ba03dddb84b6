"""Define what every layout of results is turned into: a table with one row for each run."""

from dataclasses import dataclass, field

from analysis.studies.options import ReportOptions
from analysis.tables.spreadsheet import Table


@dataclass(frozen=True)
class RunsTable:
    """A table with one row for each run, and what its original layout showed about how to read it."""

    table: Table
    options: ReportOptions  # the user's options, with whatever the layout implies filled in
    notes: list[str] = field(default_factory=list)  # sentences that tell the user how the file was converted
    settings: list[str] = field(default_factory=list)  # columns that are known not to be metrics
