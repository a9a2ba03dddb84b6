"""The environment variables that keep MLflow from contacting outside hosts and from printing messages of its own."""

import os

MLFLOW_SETTINGS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_LOGGING_LEVEL": "WARNING",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    # MLflow's own retries are silent for minutes and can create a run twice, so `RunStore` replaces them.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
}


def set_environment() -> None:
    """Set the variables that the user has not set. MLflow reads some when it is imported, so this must come first.

    The command line, the module `ordsweep` and each Ray worker call this. All other processes are their children.
    """
    for variable, default in MLFLOW_SETTINGS.items():
        os.environ.setdefault(variable, default)
