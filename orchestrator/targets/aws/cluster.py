"""The AWS cluster as a target. A sweep runs there as a Ray job on the head node, so the laptop can be switched off."""

import os
import shlex
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from analysis.errors import InputError, RunError
from orchestrator.console import TRAINING_HAS_STARTED, say
from orchestrator.store.home import Home
from orchestrator.store.lease import already_running
from orchestrator.store.outages import retry_store_call
from orchestrator.store.ui import print_addresses, require_free_port
from orchestrator.targets.aws.cluster_file import ClusterFile
from orchestrator.targets.aws.connection import Connection, connected

if TYPE_CHECKING:  # Ray and torch take seconds to import, and a local `stop` needs neither
    from ray.job_submission import JobDetails, JobSubmissionClient

    from orchestrator.planning.plan import Plan

SWEEP_KEY = "ordsweep.sweep"  # in a job's metadata
SECONDS_TO_STOP, SECONDS_TO_START = 30, 300
LOG_LINES_SHOWN = 5


@dataclass
class AwsCluster:
    """The SSH tunnel to the head is opened when it is first needed, and `connections` closes it."""

    file: ClusterFile
    local_home: Home
    connections: ExitStack

    @property
    def home(self) -> Home:
        return self._connection.home

    def require_not_running(self, name: str) -> None:
        if self._running_jobs(name):
            raise already_running(name, f" on the cluster {self.file.name}")

    def submit(self, plan: "Plan", retrain: str | None) -> str:
        from orchestrator.targets.aws.bundle import upload_plan

        command = shlex.join(["ordsweep", "submit", plan.sweep.origin, "--cluster", str(self.file.path)])
        self.home.upload_datasets(dataset.fingerprint for dataset in plan.datasets.values())
        key = retry_store_call(lambda: upload_plan(plan, self.file.storage, command, retrain))
        job = self._start_job(f"job {key}", {SWEEP_KEY: plan.sweep.name})
        self.home.remember_cluster(plan.sweep.name, self.file.path)
        say("Waiting for the head to accept it")
        self._wait_for_job(job, lambda log: f"\n{TRAINING_HAS_STARTED}" in log)
        return job

    def report_job(self, name: str) -> None:
        if jobs := self._running_jobs(name) or self._jobs_of_sweep(name):
            job = max(jobs, key=lambda job: job.start_time or 0)
            say(f"The job {job.submission_id} is {job.status.value}. Its log ends:\n{self._log_tail(job)}")
        else:
            say("No job of this sweep has run since the head started. `ordsweep submit` resumes it.")

    def stop(self, name: str) -> bool:
        for job in (found := self._running_jobs(name)):
            self._client.stop_job(str(job.submission_id))
        deadline = time.monotonic() + 2 * SECONDS_TO_STOP
        while self._running_jobs(name):
            if time.monotonic() > deadline:
                raise RunError(f"the job has not stopped after {2 * SECONDS_TO_STOP} s")
            time.sleep(0.5)
        return bool(found)

    def save_store(self) -> None:
        self._wait_for_job(self._start_job("save"))

    def show_ui(self, port: int) -> None:
        require_free_port(port)
        with connected(self.file, self.local_home, port) as connection:
            print_addresses(connection.home.client(), connection.home.tracking_uri)
            print(f"Ray's dashboard: {connection.dashboard}", flush=True)
            say("Ctrl-C closes the tunnel, and leaves the cluster running.")
            connection.tunnel.wait()
            raise RunError("the tunnel to the head has closed")

    @cached_property
    def _connection(self) -> Connection:
        return self.connections.enter_context(connected(self.file, self.local_home))

    @cached_property
    def _client(self) -> "JobSubmissionClient":
        from ray.exceptions import AuthenticationError
        from ray.job_submission import JobSubmissionClient

        dashboard = self._connection.dashboard
        # Ray lets these win over the address that it is given.
        overriding = {key: os.environ.pop(key, None) for key in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS")}
        try:
            return JobSubmissionClient(dashboard)
        except AuthenticationError:
            raise InputError("the head refuses your token. Copy ~/.ray/auth_token from where `ray up` ran.") from None
        except (OSError, RuntimeError) as error:
            raise RunError(f"Ray does not answer on the head. Has `ray up` finished? {error}") from None
        finally:
            os.environ.update({key: value for key, value in overriding.items() if value is not None})

    def _start_job(self, command: str, metadata: dict[str, str] | None = None) -> str:
        return self._client.submit_job(
            entrypoint=f"ordsweep cluster {command}",
            submission_id=f"ordsweep-{uuid.uuid4().hex[:12]}",
            metadata=metadata,
            runtime_env={"env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": str(SECONDS_TO_STOP)}},
        )

    def _wait_for_job(self, job: str, is_far_enough: Callable[[str], bool] = lambda log: False) -> None:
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

    def _running_jobs(self, name: str) -> list["JobDetails"]:
        return [job for job in self._jobs_of_sweep(name) if not job.status.is_terminal()]

    def _jobs_of_sweep(self, name: str) -> list["JobDetails"]:
        jobs = self._client.list_jobs()
        return [job for job in jobs if job.submission_id and (job.metadata or {}).get(SWEEP_KEY) == name]

    def _log_tail(self, job: "JobDetails", lines: int = LOG_LINES_SHOWN) -> str:
        log = self._client.get_job_logs(str(job.submission_id)) or job.message or ""
        return "\n".join(f"  {line}" for line in log.splitlines()[-lines:])
