"""Leave out the processes that an embedded Ray has no use for. Each costs seconds of imports, and then keeps polling.

Ray has no public way to do so. A release that has not been checked is left as it is, which costs only time.
"""

from typing import Any

import ray

from orchestrator.lanes.file_transfer import on_node

LAST_CHECKED_RELEASE = (2, 61)
IS_CHECKED = tuple(map(int, ray.__version__.split(".")[:2])) <= LAST_CHECKED_RELEASE
UNUSED_CALLBACKS = ("DatasetsCallback", "PlacementGroupCleanerCallback")  # Each starts a process.


def leave_out_services() -> None:
    """Have `ray.init` start no dashboard, autoscaler or forwarder of logs, and only a minimal agent."""
    if IS_CHECKED:
        for name in ("start_api_server", "start_monitor", "start_log_monitor"):
            setattr(ray._private.node.Node, name, lambda *_, **__: None)
        ray._private.utils.get_dashboard_dependency_error = ImportError


def leave_out_helpers(trainer: Any) -> None:
    """Have this trainer of Ray Train start two helper processes instead of five."""
    if IS_CHECKED:
        trainer._initialize_and_run_controller = _run_controller


def _run_controller(*, callbacks: list[Any], scaling_policy: Any, **arguments: Any) -> Any:
    from ray.train.v2._internal.execution.controller import TrainController

    for name in ("_send_resource_request", "_maybe_send_resource_request", "_cancel_resource_request"):
        setattr(scaling_policy, name, lambda: None)  # These go to a process that talks to the autoscaler.
    callbacks = [each for each in callbacks if type(each).__name__ not in UNUSED_CALLBACKS]
    # With no environment of its own, the controller can take a process that Ray has already started. If a detached
    # actor dies, Ray itself frees the hardware that it has reserved.
    actor = on_node(ray.get_runtime_context().get_node_id())(TrainController).options(lifetime="detached")
    controller = actor.remote(callbacks=callbacks, scaling_policy=scaling_policy, **arguments)
    try:
        ray.get(controller.run.remote())
        return ray.get(controller.get_result.remote())
    finally:
        ray.kill(controller)
