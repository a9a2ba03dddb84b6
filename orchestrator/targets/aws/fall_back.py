"""Make Ray's autoscaler move on from a node type that AWS refuses, or whose set-up keeps failing.

Left to itself, Ray asks for the same type for ever. But it reads the head node's cluster file again in every round, so
a type can be held back by editing that file. Only `priority` and `resources` are edited. They are in none of Ray's
hashes, and no value of theirs makes Ray terminate a node, as a lower `max_workers` would.

Each edit follows from the file and from Ray's status and log alone, so a restart of this process loses nothing.
"""

import json
import time
from pathlib import Path
from typing import Any

from orchestrator.console import say, warn
from orchestrator.lanes.layout import OWN_SETTINGS_KEY, as_configured
from orchestrator.targets.aws.autoscaler import AutoscalerState, read_autoscaler
from orchestrator.targets.aws.ray_internals import address_of_local_head
from trainables.data.files.atomic import atomic_write

SECONDS_BETWEEN_LOOKS = 2  # Ray's own rounds are 5 s apart.
REST_SECONDS = 300  # A refused type is left alone for this long.


def keep_steering(cluster_file: Path) -> None:
    """Steer the autoscaler for as long as this process lives. Ray may start later, and may be restarted."""
    last_error = None
    while True:
        try:
            steer(cluster_file, address_of_local_head())
            last_error = None
        except Exception as error:  # `ray up` may be replacing the file, or Ray's private parts may have changed.
            if str(error) != last_error:
                warn(f"cannot steer the autoscaler, so Ray may not try other kinds of worker: {error}")
            last_error = str(error)
        time.sleep(SECONDS_BETWEEN_LOOKS)


def steer(cluster_file: Path, gcs_address: str | None) -> None:
    """Edit the file to hold back the types that are failing now, and to restore the others.

    While Ray does not answer, every type is restored, so that the next Ray starts from the user's own settings.
    """
    state = read_autoscaler(gcs_address) if gcs_address else None
    # The file is read after the slow question to Ray, so that a file which `ray up` has just sent is not overwritten.
    current = json.loads(cluster_file.read_bytes())  # Despite its name, `ray up` writes it as JSON.
    wanted = as_configured(current)
    if state is not None:
        _hold_back_failing_types(wanted, state)
    if wanted != current:
        with atomic_write(cluster_file) as draft:
            draft.touch(cluster_file.stat().st_mode)  # The file may hold a database's password.
            draft.write_text(json.dumps(wanted))
        held_back = ", ".join(wanted["provider"].get(OWN_SETTINGS_KEY, [])) or "none"
        say(f"{time.strftime('%Y-%m-%d %H:%M:%S')} The node types that are now held back are: {held_back}.")


def _hold_back_failing_types(config: dict[str, Any], state: AutoscalerState) -> None:
    node_types = config["available_node_types"]
    workers = {
        name for name, each in node_types.items() if name != config["head_node_type"] and each.get("max_workers") != 0
    }
    # If a second type is broken as well, the fault is in the set-up that all types share.
    broken = workers if len(state.broken_types) > 1 and state.last_set_up_failed else workers & state.broken_types
    refused = {name for name, refusal in state.refusals.items() if time.time() - refusal.time < REST_SECONDS}
    # Ray has to keep counting on the nodes that are being set up, or it would launch others in their place.
    demoted = {name for name in (workers & refused) - broken if state.being_set_up[name]}
    withdrawn = broken | (workers & refused) - demoted
    # If no type without a GPU were left, Ray would start machines with GPUs for their CPUs.
    without_gpu = {name for name in workers if not node_types[name].get("resources", {}).get("GPU")}
    if without_gpu <= withdrawn < workers:
        withdrawn -= without_gpu
    last_place = min(node_type.get("priority", 0) for node_type in node_types.values()) - 1
    for name in sorted(withdrawn | demoted):
        config["provider"].setdefault(OWN_SETTINGS_KEY, {})[name] = node_types[name]
        # Ray launches no node that offers nothing. It learns the resources of a running node from the node.
        node_types[name] = node_types[name] | ({"resources": {}} if name in withdrawn else {"priority": last_place})
