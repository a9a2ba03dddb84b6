"""A sweep as a Ray job on the head, where it outlives the laptop."""

import os
import shlex
import time
import uuid
from collections.abc import Callable
from typing import TYPE_CHECKING

from analysis.errors import InputError, RunError
from orchestrator.console import TRAINING, say
from orchestrator.store.home import Home, PathLike
from orchestrator.store.lease import already_running, interrupt_holder
from orchestrator.store.outages import patiently
from orchestrator.targets.aws import DEFAULT_FILE
from orchestrator.targets.aws.cluster_file import ClusterFile
from orchestrator.targets.aws.connection import Connection, cluster_of, connected

if TYPE_CHECKING:  # Ray and torch take seconds to import, and a local `stop` needs neither
    from ray.job_submission import JobDetails

    from orchestrator.sweep.sweep_file import SweepLike

SWEEP_KEY = "ordsweep.sweep"  # in a job's metadata
SECONDS_TO_STOP, SECONDS_TO_START = 30, 300
LOG_LINES_SHOWN = 5


def submit(
    sweep: "SweepLike", *, cluster: PathLike = DEFAULT_FILE, retrain: str | None = None, home: PathLike | None = None
) -> str:
    """Start a sweep on the cluster, and return the Ray job's id once the head has accepted it."""
    from orchestrator.driver import driver
    from orchestrator.planning.plan import prepare_aloud
    from orchestrator.sweep.sweep_file import load_sweep
    from orchestrator.targets.aws.bundle import upload_plan

    sweep, file = load_sweep(sweep), ClusterFile.read(cluster)
    with connected(file, Home(home)) as connection:
        jobs = Jobs(connection)
        if jobs.running(sweep.name):
            raise already_running(sweep.name, f" on the cluster {file.name}")
        plan = prepare_aloud(sweep, connection.home.datasets).plan
        command = shlex.join(["ordsweep", "submit", sweep.origin, "--cluster", str(file.path)])
        driver.upload_datasets(plan, connection.home)
        key = patiently(lambda: upload_plan(plan, file.storage, command, retrain), say)
        job = jobs.start(f"job {key}", {SWEEP_KEY: sweep.name})
        connection.home.note_cluster(sweep.name, file.path)
        say("Waiting for the head to accept it")
        jobs.wait(job, lambda log: f"\n{TRAINING}" in log)
    return job


def stop(name: str, *, cluster: PathLike | None = None, home: PathLike | None = None) -> bool:
    """Interrupt a sweep, here or on its cluster. False if it was not running. Starting it again resumes it."""
    place = Home(home)
    if (file := cluster_of(name, place, cluster)) is None:
        return name in place.leased() and interrupt_holder(place, name)
    with connected(file, place) as connection:
        return Jobs(connection).stop(name)


class Jobs:
    def __init__(self, connection: Connection) -> None:
        from ray.exceptions import AuthenticationError
        from ray.job_submission import JobSubmissionClient

        # Ray lets these win over the address that it is given.
        overriding = {key: os.environ.pop(key, None) for key in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS")}
        try:
            self._client = JobSubmissionClient(connection.dashboard)
        except AuthenticationError:
            raise InputError("the head refuses your token. Copy ~/.ray/auth_token from where `ray up` ran.") from None
        except (OSError, RuntimeError) as error:
            raise RunError(f"Ray does not answer on the head. Has `ray up` finished? {error}") from None
        finally:
            os.environ.update({key: value for key, value in overriding.items() if value is not None})

    def start(self, command: str, metadata: dict[str, str] | None = None) -> str:
        return self._client.submit_job(
            entrypoint=f"ordsweep cluster {command}",
            submission_id=f"ordsweep-{uuid.uuid4().hex[:12]}",
            metadata=metadata,
            runtime_env={"env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": str(SECONDS_TO_STOP)}},
        )

    def wait(self, job: str, is_far_enough: Callable[[str], bool] = lambda log: False) -> None:
        """Until the job ends or its log says enough. Raises with the log if it fails."""
        deadline = time.monotonic() + SECONDS_TO_START
        while not (details := self._client.get_job_info(job)).status.is_terminal():
            if is_far_enough(self._client.get_job_logs(job)):
                return
            if time.monotonic() > deadline:
                raise RunError(f"the job {job} has not got going in {SECONDS_TO_START} s:\n{self._log_tail(details)}")
            time.sleep(0.5)
        if details.status != "SUCCEEDED":
            failure = InputError if details.driver_exit_code == 2 else RunError
            raise failure(f"the head says:\n{self._log_tail(details, 30)}")

    def save_store(self) -> None:
        self.wait(self.start("save"))

    def running(self, name: str) -> list["JobDetails"]:
        return [job for job in self._of_sweep(name) if not job.status.is_terminal()]

    def stop(self, name: str) -> bool:
        for job in (found := self.running(name)):
            self._client.stop_job(str(job.submission_id))
        deadline = time.monotonic() + 2 * SECONDS_TO_STOP
        while self.running(name):
            if time.monotonic() > deadline:
                raise RunError(f"the job has not stopped after {2 * SECONDS_TO_STOP} s")
            time.sleep(0.5)
        return bool(found)

    def describe(self, name: str) -> str:
        if not (jobs := self.running(name) or self._of_sweep(name)):
            return "No job of this sweep has run since the head started. `ordsweep submit` resumes it."
        job = max(jobs, key=lambda job: job.start_time or 0)
        return f"The job {job.submission_id} is {job.status.value}. Its log ends:\n{self._log_tail(job)}"

    def _of_sweep(self, name: str) -> list["JobDetails"]:
        jobs = self._client.list_jobs()
        return [job for job in jobs if job.submission_id and (job.metadata or {}).get(SWEEP_KEY) == name]

    def _log_tail(self, job: "JobDetails", lines: int = LOG_LINES_SHOWN) -> str:
        log = self._client.get_job_logs(str(job.submission_id)) or job.message or ""
        return "\n".join(f"  {line}" for line in log.splitlines()[-lines:])
