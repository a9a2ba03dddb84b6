"""Choose the folder of a report in the home, so that it replaces no different report.

Scripts read `reports/NAME`, so a report goes there unless that folder holds one with another source or other options.
"""

import os
from dataclasses import asdict
from pathlib import Path

from analysis.report.manifest import MANIFEST, Manifest, Subject
from analysis.results.options import ReportOptions
from orchestrator.console import say
from orchestrator.store.home import Home
from trainables.settings import content_hash

SWEEP = "sweep"  # the source of any sweep's report, whose folder says which sweep it is


def describe_options(options: ReportOptions) -> str:
    """Return a short name for the options that were given, such as `metrics-3fa2c1`, or "" if there are none."""
    # A rule is already in the folder's name. A report without pictures is meant to replace one that has them.
    given = asdict(options) | {"rule": None, "pictures": options.pictures or None}
    given = {
        name: value
        for name, value in given.items()
        if (value or value == 0) and value != getattr(ReportOptions, name, None)
    }
    return f"{'+'.join(given)[:40]}-{content_hash(given)[:6]}" if given else ""


def table_source(path: Path, home: Home) -> str:
    """Name a table by its path from the home, which stays the same when a study's whole folder is moved."""
    return f"table {os.path.relpath(path.resolve(), home.folder)!a}"


def choose_folder(usual: Path, subject: Subject) -> Path:
    """Return `usual` if writing there loses no different report, and otherwise a folder beside it."""
    occupant = _subject_in(usual, subject)
    if occupant == subject:
        return usual
    if subject == Subject(SWEEP, "") and occupant.source == SWEEP and not _beside(usual, occupant).exists():
        # Scripts expect the sweep's full report here, and would otherwise read outdated figures for ever.
        say(f"The report with other options that was in {usual} is now in {usual.rename(_beside(usual, occupant))}")
        return usual
    say(f"{usual} holds a different report, so this one goes to {_beside(usual, subject)}")
    return _beside(usual, subject)


def folders_of_sweep(home: Home, name: str) -> list[Path]:
    """List the folders that hold a report of this sweep, with any options."""
    usual = home.report_folder(name)
    return [
        folder
        for folder in sorted(usual.parent.glob("*"))
        if folder.name.partition("@")[0] == usual.name and _subject_in(folder, Subject("", "")).source == SWEEP
    ]


def _beside(usual: Path, subject: Subject) -> Path:
    source = "" if subject.source == SWEEP else content_hash(subject.source)[:6]
    return usual.with_name(f"{usual.name}@{'-'.join(filter(None, [subject.options, source])) or SWEEP}")


def _subject_in(folder: Path, newcomer: Subject) -> Subject:
    """Return the subject of the folder's report, or the newcomer's if there is none to lose."""
    if not (folder / MANIFEST).exists():
        return newcomer
    if (manifest := Manifest.read(folder)).subject:
        return manifest.subject
    # Release 0.1.0 did not record the subject. Only the report of a sweep has this figure.
    if any(name.startswith("figures/loss-curves") for name in manifest.files):
        return Subject(SWEEP, "")
    return Subject("table", "") if newcomer.source == SWEEP else newcomer
