"""Carry a packed plan through S3 to the head node."""

import io
from typing import Any

from analysis.errors import InputError
from orchestrator.planning.plan import Plan
from orchestrator.store.storage import Storage
from orchestrator.targets.bundle import pack_plan, unpack_plan
from trainables.settings import content_hash

UPDATE_ADVICE = (
    "To update the cluster, run `ordsweep cluster init` and then `ray up` again. "
    "That stops any running sweep, which you can resume with `ordsweep submit`."
)


def upload_plan(plan: Plan, storage: Storage, command: str, retrain: str | None) -> str:
    """Upload the plan and return its key."""
    content = pack_plan(plan, command, retrain)
    storage.put(key := f"jobs/{content_hash(content)}.json", io.BytesIO(content.encode()))
    return key


def download_plan(key: str, storage: Storage) -> tuple[Plan, dict[str, Any]]:
    """Rebuild the plan on the head node. Return it with the keyword arguments for `run_plan`."""
    if not storage.get(key, content := io.BytesIO()):
        raise InputError(f"the head node cannot find {key}, so it was started with another bucket. {UPDATE_ADVICE}")
    return unpack_plan(content.getvalue(), UPDATE_ADVICE)
