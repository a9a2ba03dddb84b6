"""Remember a sweep's reports, so that `report` and `run` need not read its runs again while nothing has changed.

The memory holds only while the code, the store's rows, the artifacts, the datasets' descriptions and the report's files
are exactly as they were. It is a cache, so it has no format version: any other version of the code ignores it.
"""

import hashlib
import io
import json
import os
import sqlite3
import zipfile
import zlib
from collections.abc import Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import unquote

import pandas as pd
import pyarrow

from analysis.report.manifest import Manifest, Report
from analysis.studies.options import ReportOptions
from orchestrator.source_files import source_files
from orchestrator.store import database
from orchestrator.store.home import Home
from trainables.data.files.atomic import atomic_write
from trainables.settings import content_hash

if TYPE_CHECKING:
    from analysis.stored.plan import StoredPlan

# This is read on import. After an upgrade during a long run, or in a notebook, the files are not the code that reports.
CODE = [
    *(each.version for name in ("ordsweep", "numpy", "pandas", "scipy") for each in metadata.distributions(name=name)),
    *(zlib.crc32(path.read_bytes()) for path in source_files().values()),
]
UNREADABLE = (OSError, ValueError, KeyError, zipfile.BadZipFile, pyarrow.ArrowException)


class State(NamedTuple):
    """Hashes of everything on which a sweep's report and its registered models depend."""

    inputs: str  # of what they are made from
    outputs: str  # of what making them changes


class Request(NamedTuple):
    """What tells a sweep's reports apart. The defaults are those of the report that `run` writes."""

    options: ReportOptions = ReportOptions()
    folder: Path | None = None
    section: Mapping[str, Any] | None = None  # in place of the `report:` section with which the sweep was last run

    @property
    def key(self) -> str:
        section = None if self.section is None else ReportOptions().with_defaults(self.section)
        return content_hash(ascii([self.options, self.folder, self.folder and self.folder.resolve(), section]))


def state_of(home: Home, name: str) -> State | None:
    """Return None unless all of the sweep is in the home's folder."""
    with suppress(OSError, sqlite3.Error):
        found = database.describe_experiment(home.database, name) if home.owns_store and home.has_store else None
        if found and found.address.startswith(f"{home.artifacts.as_uri()}/"):
            inputs: list[object] = [found.trial_rows, CODE]
            outputs: list[object] = [found.other_rows]
            for place in ("datasets", "pulled/datasets"):
                for description in sorted(home.folder.glob(f"{place}/*/dataset.json")):
                    inputs += map(_describe_file, sorted(description.parent.glob("*.json")))
            for entry in sorted(Path(unquote(found.address.removeprefix("file://"))).iterdir()):
                files = [Path(folder, file) for folder, _, files in os.walk(entry) for file in files]
                is_output = entry.name in (database.MODELS_FOLDER, *found.report_runs)
                (outputs if is_output else inputs).extend(map(_describe_file, sorted(files, key=str) or [entry]))
            return State(*(hashlib.sha256(ascii(each).encode()).hexdigest() for each in (inputs, outputs)))
    return None


def _describe_file(path: Path) -> tuple[object, ...]:
    """Saved outputs are also read, because a failing disk damages a file without changing its size or its times."""
    checksum = zlib.crc32(path.read_bytes()) if path.name.endswith("_outputs.npz") else 0
    return str(path), (stat := path.stat()).st_size, stat.st_mtime_ns, stat.st_ctime_ns, checksum


def remember(
    home: Home, plan: "StoredPlan", before: State | None, request: Request, report: Report, **facts: object
) -> None:
    """Keep a report, with `facts`, if its inputs are still as they were `before` the runs were read.

    Failing to keep it only costs time. One with pictures is never kept, since the state does not cover the pixels.
    """
    own = request._replace(section=plan.report_section)
    requests = (
        [request] if request.section is not None and request.key != own.key else [own, own._replace(section=None)]
    )
    if before is None or (now := state_of(home, plan.name)) is None:
        return
    file, entries = home.last_run_file(plan.name), {}
    with suppress(*UNREADABLE), zipfile.ZipFile(file) as earlier:
        if earlier.comment == repr(now).encode():
            entries = {each: earlier.read(each) for each in earlier.namelist()}
        else:
            file.unlink()  # Its tables may name patients who have since been taken out.
    has_pictures = request.options.with_defaults(requests[0].section or {}).pictures
    if now.inputs != before.inputs or report.kept_edits or has_pictures:
        return
    with suppress(*UNREADABLE):
        # Parquet would give such columns back with a narrower type.
        of_objects = {name: list(table.columns[table.dtypes == "object"]) for name, table in report.tables.items()}
        fields = vars(report) | {"folder": str(report.folder), "tables": of_objects}
        entries |= {each.key: json.dumps([fields, facts]).encode() for each in requests}
        entries |= {f"{report.digest}/{name}": table.to_parquet() for name, table in report.tables.items()}
        file.parent.mkdir(exist_ok=True)
        with atomic_write(file) as draft, zipfile.ZipFile(draft, "w") as archive:
            archive.comment = repr(now).encode()
            for name, content in entries.items():
                archive.writestr(name, content)


def recall(home: Home, name: str, request: Request) -> tuple[Report, dict[str, Any]] | None:
    """Return the report and its facts, if nothing has changed since they were remembered."""
    with suppress(*UNREADABLE), zipfile.ZipFile(home.last_run_file(name)) as archive:
        fields, facts = json.loads(archive.read(request.key))
        if archive.comment == repr(state_of(home, name)).encode():
            manifest = Manifest.read(folder := Path(fields["folder"]))
            if manifest.digest == fields["digest"] and manifest.is_whole(folder):
                tables = {}
                for each, of_objects in fields["tables"].items():
                    table = pd.read_parquet(io.BytesIO(archive.read(f"{manifest.digest}/{each}")))
                    tables[each] = table.astype(dict.fromkeys(of_objects, object)) if of_objects else table
                return Report(**fields | {"folder": folder, "tables": tables}), facts
    return None
