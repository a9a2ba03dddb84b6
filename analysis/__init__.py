"""Turn trained networks' outputs into metrics, statistical tests and a report, without importing torch or Ray."""

import os

# MLflow contacts outside hosts and prints messages of its own, unless these variables are set before it is imported.
# They are set here because all of ordsweep's code that uses MLflow imports this package.
for variable, default in {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_LOGGING_LEVEL": "WARNING",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    # MLflow's own retries are silent for minutes and can create a run twice, so `RunStore` replaces them.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
}.items():
    os.environ.setdefault(variable, default)
