"""Tell an outage of MLflow or AWS from an error that waiting cannot mend, and wait for it where that is wanted.

Workers use this too, so it imports none of those libraries.
"""

import errno
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import TypeVar

from analysis.errors import RunError

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_RETRY_SECONDS, MAX_PAUSE_SECONDS, BEST_EFFORT_SECONDS = 15 * 60, 10, 3
STORE_LIBRARIES = {
    *("mlflow", "sqlalchemy", "sqlite3", "requests", "urllib3"),
    *("boto3", "botocore", "s3transfer", "google", "azure"),  # MLflow reaches the clouds' artifacts through these.
}


class StoreError(RunError):
    """MLflow or AWS failed. Unless a subclass says more, it does not answer, and waiting may help."""


class DiskFull(StoreError):
    pass


class Refused(StoreError):
    """The store will not do this, however long one waits."""


class Missing(Refused):
    """The store has no such run, tag or file."""


FAILED = "MLflow or AWS failed: {}"
# The codes of errors that waiting cannot mend, with what to raise and to say. The first row that fits counts.
PERMANENT_ERRORS = {
    "ENOSPC EDQUOT SQLITE_FULL DiskFull": (
        DiskFull,
        "a disk is full ({}). Finished trials are safe. Free some space and run the command again.",
    ),
    "SQLITE_CORRUPT SQLITE_CORRUPT_INDEX SQLITE_NOTADB SQLITE_ERROR UndefinedTable UndefinedColumn": (
        Refused,
        f"{FAILED}\nThe MLflow store is damaged. "
        "Put a backup in its place, or rescue its rows with the sqlite3 program's `.recover`.",
    ),
    "SignatureDoesNotMatch InvalidAccessKeyId ExpiredToken ExpiredTokenException InvalidToken InvalidClientTokenId "
    "AuthorizationHeaderMalformed NoCredentialsError PartialCredentialsError 400 401 403": (
        Refused,
        f"{FAILED}\nCheck your AWS access key, its secret, the region, and that the key may use this bucket.",
    ),
    "RESOURCE_DOES_NOT_EXIST NoSuchKey 404": (Missing, FAILED),
    "AccessDenied AccessDeniedException NoSuchBucket InvalidBucketName PermanentRedirect RequestTimeTooSkewed "
    "InvalidRange ParamValidationError SQLITE_READONLY SQLITE_READONLY_DIRECTORY SQLITE_READONLY_DBMOVED "
    "InvalidPassword InsufficientPrivilege PERMISSION_DENIED UNAUTHENTICATED CUSTOMER_UNAUTHORIZED "
    "INVALID_PARAMETER_VALUE INVALID_STATE RESOURCE_ALREADY_EXISTS": (Refused, FAILED),
}

_tell: ContextVar[Callable[[str], None] | None] = ContextVar("tell", default=None)
_before_write: ContextVar[Callable[[], None]] = ContextVar("before_write", default=lambda: None)


@contextmanager
def waiting_out_outages(tell: Callable[[str], None], before_write: Callable[[], None] | None = None) -> Iterator[None]:
    """Make this thread's calls to MLflow and S3 wait for an outage to end. Outside such a block, they fail at once.

    `tell` receives a message for the user when an outage begins and when it ends. `before_write` is called before
    each attempt at a write, and can forbid it by raising an error.
    """
    tokens = _tell.set(tell), _before_write.set(before_write or _before_write.get())
    try:
        yield
    finally:
        _tell.reset(tokens[0])
        _before_write.reset(tokens[1])


def call_store(action: Callable[[], Result], writes: bool = False) -> Result:
    """Make one call to MLflow or S3, which must be safe to repeat. If it fails for good, raise a StoreError."""
    tell, deadline, pause = _tell.get(), None, 0.5
    while True:
        if writes:
            _before_write.get()()
        try:
            result = action()
        except Exception as error:
            if (failure := as_store_error(error)) is None:
                raise
            if tell is None or type(failure) is not StoreError:
                raise failure from error
            if deadline is None:
                deadline = time.monotonic() + MAX_RETRY_SECONDS
                tell(f"{failure}\nTrying again for up to {MAX_RETRY_SECONDS / 60:.0f} minutes.")
            if time.monotonic() > deadline:
                raise StoreError(f"{failure}\nFinished trials are safe. Run the command again to resume.") from error
            time.sleep(pause)
            pause = min(2 * pause, MAX_PAUSE_SECONDS)
        else:
            if tell and deadline:
                tell("The store answers again.")
            return result


def read_in_threads(read: Callable[[Item], Result], items: Sequence[Item], n_threads: int) -> Iterator[Result]:
    """Yield `read(item)` for each item. Only the caller's thread waits out an outage, so that Ctrl-C ends the wait."""

    def attempt(item: Item) -> list[Result]:
        with suppress(StoreError):
            return [read(item)]
        return []

    with ThreadPoolExecutor(n_threads) as pool:
        for item, results in zip(items, pool.map(attempt, items), strict=True):
            yield results[0] if results else read(item)


def best_effort(action: Callable[[], object]) -> None:
    """Call `action` to tidy up before exiting, ignoring its errors and waiting for it only a few seconds.

    A broken store may be the very reason for exiting, and the next run of the sweep tidies up in any case.
    """

    def attempt(before_write: Callable[[], None]) -> None:
        _before_write.set(before_write)
        with suppress(Exception):
            action()

    (thread := threading.Thread(target=attempt, args=[_before_write.get()], daemon=True)).start()
    thread.join(BEST_EFFORT_SECONDS)


def as_store_error(error: BaseException) -> StoreError | None:
    """Explain an error that is a full disk or comes from MLflow or AWS. Return None for any other."""
    message, codes = str(error).partition("\n[SQL")[0][:400], set(_codes(error))  # SQLAlchemy appends the statement.
    fitting = (row for listed, row in PERMANENT_ERRORS.items() if not codes.isdisjoint(listed.split()))
    kind, text = next(fitting, (StoreError, FAILED))
    is_ours = kind is DiskFull or type(error).__module__.partition(".")[0] in STORE_LIBRARIES
    return kind(text.format(message)) if is_ours else None


def _codes(error: BaseException | None) -> Iterator[str | None]:
    """Yield the type and the code of the error and of those that it wraps, up to any that was explained before."""
    while error is not None and not isinstance(error, StoreError):
        yield type(error).__name__
        yield errno.errorcode.get(getattr(error, "errno", 0))
        yield getattr(error, "sqlite_errorname", None) or getattr(error, "error_code", None)  # SQLite's or MLflow's
        if isinstance(response := getattr(error, "response", None), dict):  # AWS's
            yield response.get("Error", {}).get("Code")
        error = error.__cause__ or error.__context__
