"""TEMPORARY: forward to `analysis.outages`."""

import time  # noqa: F401
from collections.abc import Callable

from analysis.outages import Result, as_store_error, best_effort, call_store, waiting_out_outages
from orchestrator.console import say

__all__ = ["Result", "best_effort", "describe_store_error", "retry_store_call"]


def describe_store_error(error: BaseException) -> str | None:
    return None if (explained := as_store_error(error)) is None else str(explained)


def retry_store_call(action: Callable[[], Result], tell: Callable[[str], None] = say) -> Result:
    with waiting_out_outages(tell):
        return call_store(action)
