"""Count the GPU-hours that a sweep's trials use, and stop the sweep at `resources.max_gpu_hours`."""

import time
from collections.abc import Callable, Iterator

from mlflow.entities import Experiment

from analysis.errors import RunError
from analysis.stored.run_store import RunStore
from orchestrator.lanes import messages

GPU_HOURS_TAG = "ordsweep.gpu_hours"  # This tag on the sweep's experiment holds the total over all of its starts.
SECONDS_BETWEEN_SAVES = 30


def hours_used_by(experiment: Experiment) -> float:
    return float(experiment.tags.get(GPU_HOURS_TAG, 0))


class GpuMeter:
    """Adds up the time for which each job holds its share of GPUs. `limit` is in hours, and None means no limit."""

    def __init__(
        self, client: RunStore, experiment_id: str, limit: float | None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._client, self._experiment_id, self._limit, self._clock = client, experiment_id, limit, clock
        self.hours = self._saved_hours = hours_used_by(client.get_experiment(experiment_id))

    def require_time_left(self) -> None:
        if self._limit is not None and self.hours >= self._limit:
            raise RunError(
                f"the sweep has used its {self._limit:g} GPU-hours (`resources.max_gpu_hours`), and has stopped. "
                "Finished trials are safe, and `ordsweep report` shows them. To go on, raise the limit and start the "
                "sweep again."
            )

    def watch(self, events: Iterator[messages.Event], gpus_by_job: dict[str, float]) -> Iterator[messages.Event]:
        """Pass a round's events on, apart from its ticks. Raise a RunError once the limit is reached."""
        gpus_in_use: dict[str, float] = {}  # by job id
        last_event = last_save = self._clock()
        for event in events:
            now = self._clock()
            self.hours, last_event = self.hours + sum(gpus_in_use.values()) * (now - last_event) / 3600, now
            if isinstance(event, messages.Started):
                gpus_in_use[event.job_id] = gpus_by_job[event.job_id]
            elif isinstance(event, messages.Succeeded | messages.Failed | messages.Requeued):
                gpus_in_use.pop(event.job_id, None)
            if not isinstance(event, messages.Tick):
                yield event
            elif any(gpus_by_job.values()):  # A tick ends a batch of events, so no result in that batch is lost.
                self.require_time_left()
            if now - last_save >= SECONDS_BETWEEN_SAVES:
                last_save = now
                self.save()

    def save(self) -> None:
        if (hours := self.hours) != self._saved_hours:
            self._client.set_experiment_tag(self._experiment_id, GPU_HOURS_TAG, repr(hours))
            self._saved_hours = hours
