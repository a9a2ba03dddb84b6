"""Read from a sweep what its trials ask for."""

from orchestrator.lanes.messages import ResourceRequest
from orchestrator.planning.plan import Plan, PlannedTrial
from orchestrator.sweep.schema import Sweep

MAX_GROUP, MAX_GROUP_SECONDS = 32, 60
IMAGES_PER_SECOND = 300_000  # that one core takes through a frozen trunk's head, roughly


def resource_requests(sweep: Sweep) -> dict[str, ResourceRequest]:
    """Return the hardware that the sweep asks for one trial, by the name of the architecture."""
    names = [entry.name for entry in sweep.architectures]
    return {name: ResourceRequest(*sweep.resources_of(name), sweep.workers_of(name)) for name in names}


def training_request(planned: PlannedTrial, requests: dict[str, ResourceRequest]) -> ResourceRequest:
    """Return what a trial is trained on. A frozen trunk's GPU is for its features, as a head is as quick on one CPU."""
    request = requests[planned.row.architecture]
    return request._replace(gpus=0, is_light=True) if planned.trial.frozen else request


def max_group(planned: PlannedTrial, plan: Plan) -> int:
    """Return the size of the largest group in which the trial may be trained.

    A group takes no checkpoints and shows no epochs until a trial ends. So it must be short, and long trials go alone.
    """
    dataset, checkpoint_seconds = plan.datasets[planned.row.dataset], plan.sweep.resources.checkpoint_seconds
    seconds = (dataset.n_images or sum(dataset.counts)) * planned.trial.recipe.max_epochs / IMAGES_PER_SECOND
    allowed = MAX_GROUP_SECONDS if checkpoint_seconds is None else min(checkpoint_seconds, MAX_GROUP_SECONDS)
    return max(1, min(MAX_GROUP, int(allowed / seconds)))


def external_sets(planned: PlannedTrial, plan: Plan) -> tuple[str, ...]:
    """Return the `ExternalRecord.id` of each external set that the trial scores. A tuning run scores none."""
    sets = {} if planned.trial.tuning else plan.datasets[planned.row.dataset].external
    return tuple(dict.fromkeys(each.record_for(planned.row.architecture).id for each in sets.values()))
