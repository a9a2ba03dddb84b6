"""Read from a sweep the hardware that its trials ask for."""

from orchestrator.lanes.messages import ResourceRequest
from orchestrator.planning.plan import PlannedTrial
from orchestrator.sweep.schema import Sweep


def resource_requests(sweep: Sweep) -> dict[str, ResourceRequest]:
    """Return the CPUs and GPUs that the sweep asks for one trial, by the name of the architecture."""
    return {entry.name: ResourceRequest(*sweep.resources_of(entry.name)) for entry in sweep.architectures}


def training_request(planned: PlannedTrial, requests: dict[str, ResourceRequest]) -> ResourceRequest:
    """Return what a trial is trained on. A frozen trunk's GPU is for its features, as a head is as quick on one CPU."""
    request = requests[planned.row.architecture]
    return request._replace(gpus=0) if planned.trial.frozen else request
