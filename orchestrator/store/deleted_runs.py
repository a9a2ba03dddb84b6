"""Carry on when a user deletes a run in MLflow's UI while the driver is still writing to it."""

from collections.abc import Iterator
from contextlib import contextmanager

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException


def is_deleted(client: MlflowClient, run_id: str) -> bool:
    try:
        return client.get_run(run_id).info.lifecycle_stage != "active"
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return True


@contextmanager
def unless_deleted(client: MlflowClient, run_id: str) -> Iterator[None]:
    """Ignore the block's failure if the run that it writes to has been deleted."""
    try:
        yield
    except MlflowException:
        if not is_deleted(client, run_id):
            raise
