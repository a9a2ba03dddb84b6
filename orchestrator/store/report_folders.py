"""Choose the folder of a report in the home, so that it replaces no different report.

Scripts read `reports/NAME`, so a report goes there unless that folder holds one with another source or other options.
"""

import itertools
import os
from pathlib import Path
from typing import TYPE_CHECKING

from analysis.errors import explain_os_error
from analysis.report.manifest import MANIFEST, Manifest, Subject
from analysis.studies.options import ReportOptions
from orchestrator.console import say
from orchestrator.store.home import Home
from trainables.settings import content_hash

if TYPE_CHECKING:
    from mlflow.entities import Experiment

    from analysis.stored.plan import StoredPlan

SWEEP = "sweep"  # This starts the source of a sweep's report. In releases 0.1.0 and 0.2.0 it was the whole source.
# Folders that exist are named by their options in this order. Any other option follows these.
ORDER_OF_OPTIONS = """
    compare factors dataset split metrics lower_is_better higher_is_better sheet ss_type test_share repeats margin
    settle per_image group classes wide metric refer_from sensitivity coverage referral_risk subgroups pictures
    label_column drop_labels
""".split()  # noqa: SIM905


def describe_options(options: ReportOptions) -> str:
    """Return a short name for the options that were given, such as `metrics-3fa2c1`, or "" if there are none."""
    # A rule is already in the folder's name. A report without pictures is meant to replace one that has them.
    given = {name: value for name, value in options.given().items() if value and name != "rule"}
    names = [name for name in ORDER_OF_OPTIONS if name in given]
    names += sorted(given.keys() - names)
    return f"{'+'.join(names)[:40]}-{content_hash(given)[:6]}" if given else ""


def table_source(path: Path, home: Home) -> str:
    """Name a table by its path from the home, which stays the same when a study's whole folder is moved."""
    return f"table {os.path.relpath(path.resolve(), home.folder)!a}"


def choose_folder(usual: Path, subject: Subject) -> Path:
    """Return `usual` if writing there loses no different report, and otherwise a folder beside it."""
    if _subject_in(usual, subject) == subject:
        return usual
    say(f"{usual} holds a different report, so this one goes to {_beside(usual, subject)}")
    return _beside(usual, subject)


def choose_sweep_folder(
    home: Home, usual: Path, experiment: "Experiment", plan: "StoredPlan", options: ReportOptions
) -> tuple[Path, Subject]:
    """Return the folder and the subject of a sweep's report. Its report on other data is first moved out of the way."""
    home.require_writable()
    data = content_hash(sorted({each.fingerprint for each in plan.sets}))
    subject = Subject(f"{_source_of(experiment)} {data}", describe_options(options))
    folder, occupant = usual, _subject_in(usual, subject)
    if not _is_of_sweep(occupant, home, experiment) or occupant.options != subject.options:
        # Scripts expect the full report of the home's own sweep here, and would otherwise read other figures for ever.
        has_priority = home.owns_store or _is_of_sweep(occupant, home, experiment)
        if has_priority and not subject.options and occupant.source.startswith(SWEEP):
            _move(usual, _beside(usual, occupant), "The other report")
        else:
            folder = choose_folder(usual, subject)
    if _subject_in(folder, subject) != subject:  # Releases 0.1.0 and 0.2.0 did not record the data, so theirs is kept.
        _move(folder, folder.with_name(f"{folder.name}@earlier"), "The report on earlier data or of an earlier release")
    return folder, subject


def folders_of_sweep(home: Home, experiment: "Experiment") -> list[Path]:
    """List the folders that hold a report of this sweep, with any options and on any data."""
    usual = home.report_folder(experiment.name)
    # A folder without a manifest may hold the draft of a report that was killed.
    drafts_only = Subject(SWEEP, "")

    def is_its_own(folder: Path) -> bool:
        subject = _subject_in(folder, drafts_only if drafts_in(folder) else Subject("", ""))
        # A subject that says which sweep it is holds also for a folder with a name that the sweep had before.
        has_its_name = folder.name.partition("@")[0] == usual.name
        return (has_its_name or subject.source != SWEEP) and _is_of_sweep(subject, home, experiment)

    return list(filter(is_its_own, sorted(usual.parent.glob("*"))))


def drafts_in(folder: Path) -> list[Path]:
    return list(folder.glob(".draft-*"))


def _source_of(experiment: "Experiment") -> str:
    """Name a sweep by its time of creation, which tells it from a namesake and survives a rename or a `pull`."""
    return f"{SWEEP} {experiment.creation_time}"


def _is_of_sweep(subject: Subject, home: Home, experiment: "Experiment") -> bool:
    if subject.source == SWEEP:  # An earlier release wrote it.
        return not home.has_namesake_of(experiment)
    return subject.source.startswith(f"{_source_of(experiment)} ")


def _beside(usual: Path, subject: Subject) -> Path:
    # A sweep's report keeps its folder when its data changes.
    source = subject.source.rpartition(" ")[0] if subject.source.startswith(SWEEP) else subject.source
    return usual.with_name(f"{usual.name}@{'-'.join(filter(None, [subject.options, content_hash(source)[:6]]))}")


def _move(folder: Path, wanted: Path, what: str) -> None:
    names = itertools.chain([wanted], (wanted.with_name(f"{wanted.name}-{number}") for number in itertools.count(2)))
    with explain_os_error(f"cannot move the report in {folder}"):
        say(f"{what} that was in {folder} is now in {folder.rename(next(name for name in names if not name.exists()))}")


def _subject_in(folder: Path, newcomer: Subject) -> Subject:
    """Return the subject of the folder's report, or the newcomer's if there is none to lose."""
    if not (folder / MANIFEST).exists():
        return newcomer
    if (manifest := Manifest.read(folder)).subject:
        return manifest.subject
    # Release 0.1.0 did not record the subject. Only the report of a sweep has this figure.
    if any(name.startswith("figures/loss-curves") for name in manifest.files):
        return Subject(SWEEP, "")
    return Subject("table", "") if newcomer.source.startswith(SWEEP) else newcomer
