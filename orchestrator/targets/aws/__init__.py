"""The cluster on AWS that `ray up cluster.yaml` starts.

Before the cluster is started, these modules run on the user's machine. `cluster_file` reads cluster.yaml.
`provisioning` creates what the cluster needs, with the help of `permissions` and `wheel`, and `checks` and
`machine_checks` look for mistakes. `safety` finds the settings that every command refuses.

While the cluster is up, `cluster` submits and stops sweeps through the SSH tunnel that `connection` opens. On the
head node, `head_node` keeps MLflow running, and `store_copy` copies its store to S3. `fall_back` makes the autoscaler
try another kind of worker when `autoscaler` shows that one kind cannot be had. Only `ray_internals` calls Ray's
private parts.
"""

from pathlib import Path

MLFLOW_PORT, DASHBOARD_PORT = 5000, 8265  # The head node listens on these at 127.0.0.1 only.
DEFAULT_CLUSTER_FILE = Path("cluster.yaml")
RUN_INIT = "Run `ordsweep cluster init`."
