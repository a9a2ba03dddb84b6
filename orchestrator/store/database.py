"""Create, migrate and copy an MLflow store in a SQLite file, and point it at artifacts that have moved.

MLflow has no public way to name its latest migration, to change a stored address or to copy a store. All knowledge of
its migrations and tables is here. SQLAlchemy is slow to import, so that is left to the functions that need it.
"""

import re
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

from analysis.errors import InputError, require_known_format
from orchestrator.console import say
from trainables.data.files.atomic import atomic_write

MODELS_FOLDER = "models"  # among a sweep's artifacts, beside the folders of its runs
ORIGINAL_STORE_TAG = "ordsweep.original_store"  # the store from which an experiment with files on S3 was copied
FORMAT_VERSION = 1
ROWS_PER_BATCH = 5000
# MLflow stores the absolute addresses of artifacts in these columns, given as (table, column).
ADDRESS_COLUMNS = [
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
]


def is_database(uri: str) -> bool:
    return re.match(r"(sqlite|postgresql|mysql|mssql)[:+]", uri) is not None


def parse_uri(uri: str) -> Any:
    """Return SQLAlchemy's `URL`, whose text hides any password."""
    from sqlalchemy import make_url

    return make_url(uri)


def uri_of(database: Path) -> str:
    return str(parse_uri("sqlite://").set(database=str(database)))


@contextmanager
def transaction(database: Path) -> Iterator[sqlite3.Connection]:
    """Open a SQLite file for one transaction, which is committed if the block ends without an error."""
    with closing(sqlite3.connect(database, timeout=60)) as connection, connection:
        yield connection


def create_or_migrate(database: Path) -> None:
    """Create the store, or migrate one that an older MLflow wrote.

    The work is done on a copy, because MLflow's migrations can stop half way.
    """
    from mlflow.db import commands

    exists = database.exists() and database.stat().st_size > 0
    if exists and (revision := _revision(uri_of(database), str(database))) == _migrations()[0]:
        return
    with replace_atomically(database) as draft:
        if exists:
            if revision is None:
                raise InputError(f"{database} is not an MLflow store")
            backup = database.with_name(f"{database.name}.before-{revision}")
            say(f"Migrating {database} from an older MLflow. The old store is kept as {backup.name}.")
            snapshot(uri_of(database), backup)
            snapshot(uri_of(database), draft)
        commands.main(["upgrade", uri_of(draft)], standalone_mode=False)  # This is `mlflow db upgrade`.


def require_current(uri: str, name: str) -> None:
    """Refuse a database of another MLflow. Merely connecting would let this one migrate it, without a backup."""
    if is_database(uri) and _revision(uri, name) not in (None, _migrations()[0]):
        raise InputError(f"{name} was written by an older MLflow. Back it up, and run `mlflow db upgrade` on it.")


def snapshot(uri: str, destination: Path) -> None:
    """Copy any store into a SQLite file, as it was at one moment. Other processes may go on writing to the store."""
    with replace_atomically(destination) as draft:
        if (url := parse_uri(uri)).get_backend_name() == "sqlite":
            copy_over(Path(url.database or ""), draft)
        else:
            create_or_migrate(draft)
            _copy_rows(uri, draft)


def copy_over(source: Path, destination: Path) -> None:
    """Overwrite one SQLite file with another in one transaction, so that programs which have it open see the change."""
    with transaction(source) as original, transaction(destination) as copy:
        original.backup(copy)


def update_artifact_addresses(database: Path, artifacts: Path, *former_addresses: str) -> None:
    """Record where the store's artifacts are, and point it there from the recorded folder and from these addresses."""
    with transaction(database) as connection:
        connection.execute("CREATE TABLE IF NOT EXISTS ordsweep_home (format_version INTEGER, artifacts TEXT)")
        if (recorded := connection.execute("SELECT format_version, artifacts FROM ordsweep_home").fetchone()) is None:
            connection.execute("INSERT INTO ordsweep_home VALUES (?, ?)", recorded := (FORMAT_VERSION, str(artifacts)))
        require_known_format(recorded[0], FORMAT_VERSION, f"The store {database}")
        for address in former_addresses:
            _replace_prefix(connection, address, artifacts.as_uri())
        if (old_artifacts := Path(recorded[1])) != artifacts:
            _replace_prefix(connection, old_artifacts.as_uri(), artifacts.as_uri())
            _replace_prefix(connection, str(old_artifacts), str(artifacts))
            connection.execute("UPDATE ordsweep_home SET artifacts = ?", (str(artifacts),))
            if (original := old_artifacts.with_name(database.name)).exists():  # The home was copied, and S3 was not.
                connection.execute(
                    "INSERT OR REPLACE INTO experiment_tags (key, value, experiment_id) SELECT ?, ?, experiment_id "
                    "FROM experiments WHERE artifact_location LIKE 's3:%'",
                    (ORIGINAL_STORE_TAG, str(original)),
                )


def recorded_artifacts(database: Path) -> Path | None:
    """Return the folder of artifacts that a home's store points to, or None if the store was never a home's."""
    with transaction(database) as connection:
        if not connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'ordsweep_home'").fetchone():
            return None
        return Path(connection.execute("SELECT artifacts FROM ordsweep_home").fetchone()[0])


class ExperimentRows(NamedTuple):
    address: str  # of its artifacts
    trial_rows: list[Any]  # all that is stored of its trials' runs, except the histories of their metrics
    other_rows: list[Any]  # those of the experiment itself, of its report's run, and of every registered model
    report_runs: list[str]


def has_experiment(database: Path, name: str) -> bool:
    with transaction(database) as connection:
        return bool(connection.execute("SELECT 1 FROM experiments WHERE name = ?", (name,)).fetchone())


def describe_experiment(database: Path, name: str) -> ExperimentRows | None:
    """Read an experiment's rows as they are, which is many times as quick as reading its runs through MLflow."""
    with transaction(database) as connection:
        found = connection.execute("SELECT experiment_id, artifact_location FROM experiments WHERE name = ?", (name,))
        if (experiment := found.fetchone()) is None:
            return None

        def read(tables: Iterable[str], condition: str = "1") -> list[Any]:
            queries = (f"SELECT * FROM {table} WHERE {condition}" for table in tables)
            return [connection.execute(query, {"id": experiment[0]}).fetchall() for query in queries]

        runs = "run_uuid IN (SELECT run_uuid FROM runs WHERE experiment_id = :id AND name {} 'report')"
        of_trials = read(["runs", "tags", "params", "latest_metrics"], runs.format("IS NOT"))
        others = read(["runs", "tags", "params", "latest_metrics"], runs.format("IS"))
        others += read(["experiments", "experiment_tags"], "experiment_id = :id")
        others += read(["model_versions", "model_version_tags", "registered_model_aliases"])
        reports = connection.execute(f"SELECT run_uuid FROM runs WHERE {runs.format('IS')}", {"id": experiment[0]})
        return ExperimentRows(experiment[1], of_trials, others, [run_id for (run_id,) in reports])


def describe_version(
    database: Path, artifacts: Path, name: str, alias: str | None, number: str | None, tag: str
) -> tuple[int, str, str] | None:
    """Return the number, the address and one tag of a model's version, without the seconds that importing MLflow takes.

    Return None if only MLflow can tell: the store is of an unknown form, has been moved, or has no one such version.
    """
    query = """
        SELECT version, coalesce(storage_location, source), value
        FROM model_versions JOIN model_version_tags USING (name, version), ordsweep_home
        WHERE name = :name AND key = :tag AND artifacts = :artifacts AND format_version = :format
        AND current_stage != 'Deleted_Internal' AND CAST(version AS TEXT) = coalesce(
            :number, (SELECT CAST(version AS TEXT) FROM registered_model_aliases WHERE name = :name AND alias = :alias)
        )
    """
    values = {"name": name, "alias": alias, "number": number, "tag": tag}
    with suppress(sqlite3.Error), transaction(database) as connection:
        found = connection.execute(query, values | {"artifacts": str(artifacts), "format": FORMAT_VERSION}).fetchall()
        return found[0] if len(found) == 1 else None
    return None


def _replace_prefix(connection: sqlite3.Connection, old_folder: str, new_folder: str) -> None:
    for table, column in ADDRESS_COLUMNS:
        if not connection.execute("SELECT 1 FROM pragma_table_info(?) WHERE name = ?", (table, column)).fetchone():
            raise InputError(f"the store cannot be moved, since this MLflow has no {table}.{column}. Upgrade ordsweep.")
        connection.execute(
            f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
            f"WHERE substr({column}, 1, length(:old)) = :old",
            {"old": f"{old_folder}/", "new": f"{new_folder}/"},
        )


@contextmanager
def replace_atomically(database: Path) -> Iterator[Path]:
    """Give a path at which to write a SQLite file, which replaces `database` if the block ends without an error.

    Journal files are deleted too, because SQLite would replay a leftover journal into any new file of the same name.
    """
    with atomic_write(database, holding_lock=True) as draft:
        _remove_journal(draft)
        try:
            yield draft
        finally:
            _remove_journal(draft)
        _remove_journal(database)


def _remove_journal(database: Path) -> None:
    for suffix in ("-journal", "-wal", "-shm"):
        database.with_name(database.name + suffix).unlink(missing_ok=True)


def _revision(uri: str, name: str) -> str | None:
    """Return the id of the last migration that was applied to the store, or None if it is empty."""
    from alembic.runtime.migration import MigrationContext

    with _engine(uri).connect() as connection:
        revision = MigrationContext.configure(connection).get_current_revision()
    if revision not in (None, *_migrations()):
        raise InputError(f"{name} was written by a later MLflow than this one. Run `pip install --upgrade mlflow`.")
    return revision


@cache
def _migrations() -> list[str]:
    """List the ids of the installed MLflow's migrations, latest first."""
    from alembic.script import ScriptDirectory

    if not (folder := resources.files("mlflow") / "store/db_migrations").is_dir():
        raise InputError("this MLflow keeps its migrations in an unknown place. Upgrade ordsweep.")
    return [step.revision for step in ScriptDirectory(str(folder)).walk_revisions()]


def _copy_rows(uri: str, destination: Path) -> None:
    """Replace the rows of each table in the SQLite file `destination` with those of the store at `uri`."""
    import sqlalchemy

    with (
        _engine(uri).connect().execution_options(isolation_level="REPEATABLE READ") as source,
        _engine(uri_of(destination)).begin() as copy,
    ):
        tables = sqlalchemy.MetaData()
        tables.reflect(copy)
        for table in tables.tables.values():
            copy.execute(table.delete())
            columns = [column for column in table.columns if column.computed is None]
            rows = source.execute(sqlalchemy.select(*columns).execution_options(yield_per=ROWS_PER_BATCH))
            for batch in rows.mappings().partitions():
                copy.execute(table.insert(), [dict(row) for row in batch])


def _engine(uri: str) -> Any:
    """Make an engine that closes each connection as soon as it has been used, so that the file can then be moved."""
    import sqlalchemy

    patience = {"timeout": 60} if uri.startswith("sqlite") else {}
    return sqlalchemy.create_engine(uri, poolclass=sqlalchemy.NullPool, connect_args=patience)
