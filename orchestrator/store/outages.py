"""Retry calls to MLflow or AWS during an outage, and explain the errors that waiting cannot fix."""

import errno
import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from analysis.errors import RunError
from orchestrator.console import say

Result = TypeVar("Result")

MAX_RETRY_SECONDS = 15 * 60
MAX_PAUSE_SECONDS = 10
BEST_EFFORT_SECONDS = 3
# An error is recognised by the name of its library, so that none of these slow libraries has to be imported.
STORE_LIBRARIES = {"mlflow", "sqlalchemy", "sqlite3", "boto3", "botocore", "s3transfer", "requests", "urllib3"}
DISK_FULL = re.compile(r"No space left on device|disk is full|Disk quota exceeded")
# Waiting does not fix these errors, such as a missing permission, so they are not retried.
# Each pattern has the advice that follows the error's own message.
ADVICE_BY_PERMANENT_ERROR = {
    r"disk image is malformed|file is not a database|malformed database schema|no such (table|column)": "The MLflow "
    "store is damaged. Put a backup in its place, or rescue its rows with the sqlite3 program's `.recover`.",
    r"SignatureDoesNotMatch|InvalidAccessKeyId|(Expired|Invalid)Token|InvalidClientTokenId|AuthorizationHeaderMalformed"
    r"|Unable to locate credentials|Partial credentials|\(40[013]\)": "Check your AWS access key, its secret, the "
    "region, and that the key may use this bucket.",
    r"AccessDenied|NoSuchBucket|InvalidBucketName|PermanentRedirect|RequestTimeTooSkewed|readonly database"
    r"|password authentication failed|PERMISSION_DENIED|UNAUTHENTICATED|RESOURCE_DOES_NOT_EXIST"
    r"|INVALID_PARAMETER_VALUE|INVALID_STATE": "",
}


def describe_store_error(error: BaseException) -> str | None:
    """Return a message for the user if the error is a full disk or comes from MLflow or AWS. Otherwise return None."""
    if is_disk_full(error):
        return (
            f"a disk is full ({_short_message(error)}). "
            "Finished trials are safe. Free some space and run the command again."
        )
    if type(error).__module__.partition(".")[0] in STORE_LIBRARIES:
        return f"MLflow or AWS failed: {_short_message(error)}\n{_advice_if_permanent(error) or ''}".strip()
    return None


def retry_store_call(action: Callable[[], Result], tell: Callable[[str], None] = say) -> Result:
    """Call `action` and return its result, retrying while MLflow or AWS fails. `action` must be safe to repeat.

    A full disk, a permanent error, or an outage longer than MAX_RETRY_SECONDS raises a RunError. `tell` receives a
    message for the user when an outage begins and when it ends.
    """
    first_failure, pause = None, 0.5
    while True:
        try:
            result = action()
        except Exception as error:
            if (reason := describe_store_error(error)) is None:
                raise
            if is_disk_full(error) or _advice_if_permanent(error) is not None:
                raise RunError(reason) from error
            if first_failure is None:
                first_failure = time.monotonic()
                tell(f"{reason}\nTrying again for up to {MAX_RETRY_SECONDS / 60:.0f} minutes.")
            if time.monotonic() - first_failure > MAX_RETRY_SECONDS:
                raise RunError(f"{reason}\nFinished trials are safe. Run the command again to resume.") from error
            time.sleep(pause)
            pause = min(2 * pause, MAX_PAUSE_SECONDS)
        else:
            if first_failure is not None:
                tell("The store answers again.")
            return result


def best_effort(action: Callable[[], object]) -> None:
    """Call `action` to tidy up before exiting, ignoring its errors and waiting for it only a few seconds.

    A broken store may be the very reason for exiting, and the next run of the sweep tidies up in any case.
    """

    def attempt() -> None:
        with suppress(Exception):
            action()

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(BEST_EFFORT_SECONDS)


def _advice_if_permanent(error: BaseException) -> str | None:
    text = f"{getattr(error, 'error_code', '')} {error}"
    return next((advice for pattern, advice in ADVICE_BY_PERMANENT_ERROR.items() if re.search(pattern, text)), None)


def is_disk_full(error: BaseException) -> bool:
    return getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or bool(DISK_FULL.search(str(error)))


def _short_message(error: BaseException) -> str:
    """Return the start of the error's message, without the SQL statement that SQLAlchemy appends."""
    return str(error).partition("\n[SQL")[0][:400]
