"""Wait out a store that does not answer, and name the faults that waiting cannot mend."""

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

PATIENCE_SECONDS = 15 * 60
LONGEST_PAUSE_SECONDS = 10
BRIEF_SECONDS = 3
# By name, so that nothing heavy is imported to recognise an error.
STORE_LIBRARIES = {"mlflow", "sqlalchemy", "sqlite3", "boto3", "botocore", "s3transfer", "requests", "urllib3"}
DISK_FULL = re.compile(r"No space left on device|disk is full|Disk quota exceeded")
LASTING = re.compile(
    r"AccessDenied|\(403\)|NoSuchBucket|InvalidAccessKeyId|Unable to locate credentials|readonly database"
    r"|PERMISSION_DENIED|UNAUTHENTICATED|RESOURCE_DOES_NOT_EXIST|INVALID_PARAMETER_VALUE"
)


def describe_store_error(error: BaseException) -> str | None:
    """What to tell the user of a fault in a disk, MLflow or AWS. None for any other error."""
    if _is_disk_full(error):
        return f"a disk is full ({_brief(error)}). Finished trials are safe: free some space and run it again."
    if type(error).__module__.partition(".")[0] in STORE_LIBRARIES:
        return f"MLflow or AWS failed: {_brief(error)}"
    return None


def retry_store_call(action: Callable[[], Result], tell: Callable[[str], None] = say) -> Result:
    """Repeat `action`, which must be safe to repeat, until the store answers again."""
    first_failure, pause = None, 0.5
    while True:
        try:
            result = action()
        except Exception as error:
            if (reason := describe_store_error(error)) is None:
                raise
            if _is_disk_full(error) or LASTING.search(f"{getattr(error, 'error_code', '')} {error}"):
                raise RunError(reason) from error
            if first_failure is None:
                first_failure = time.monotonic()
                tell(f"{reason}\nTrying again for up to {PATIENCE_SECONDS / 60:.0f} minutes.")
            if time.monotonic() - first_failure > PATIENCE_SECONDS:
                raise RunError(f"{reason}\nFinished trials are safe, and running it again resumes.") from error
            time.sleep(pause)
            pause = min(2 * pause, LONGEST_PAUSE_SECONDS)
        else:
            if first_failure is not None:
                tell("The store answers again.")
            return result


def best_effort(action: Callable[[], object]) -> None:
    """Tidy up on the way out. The store may be the cause of leaving, and the next run tidies up too."""

    def attempt() -> None:
        with suppress(Exception):
            action()

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(BRIEF_SECONDS)


def _is_disk_full(error: BaseException) -> bool:
    return getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or bool(DISK_FULL.search(str(error)))


def _brief(error: BaseException) -> str:
    return str(error).partition("\n[SQL")[0][:400]
