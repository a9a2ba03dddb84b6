"""The cluster on AWS that `ray up cluster.yaml` starts.

On the laptop: `provisioning` and `checks` before it, `connection` and `jobs` while it is up, and `pulling` at any time.
On the head: `serving` keeps MLflow up, `store_copy` keeps its store in S3, and `bundle` carries a sweep there.
"""

from pathlib import Path

MLFLOW_PORT, DASHBOARD_PORT = 5000, 8265  # on the head's loopback
DEFAULT_FILE = Path("cluster.yaml")
