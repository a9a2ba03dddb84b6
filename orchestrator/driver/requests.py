"""Read from a sweep the hardware that its trials ask for."""

from orchestrator.lanes.messages import ResourceRequest
from orchestrator.sweep.schema import Sweep


def resource_requests(sweep: Sweep) -> dict[str, ResourceRequest]:
    """Return the CPUs and GPUs that the sweep asks for one trial, by the name of the architecture."""
    return {entry.name: ResourceRequest(*sweep.resources_of(entry.name)) for entry in sweep.architectures}
