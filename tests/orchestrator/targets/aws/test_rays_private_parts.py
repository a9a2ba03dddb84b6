import jsonschema
import pytest
import yaml

from orchestrator.targets.aws import ray_internals
from tests.support import CHECKOUT


def test_ray_accepts_the_shipped_cluster_file_and_refuses_a_misspelt_key():
    config = yaml.safe_load((CHECKOUT / "cluster.yaml").read_text())
    ray_internals.validate_cluster_config(config)
    with pytest.raises(jsonschema.ValidationError, match="max_wrokers"):
        ray_internals.validate_cluster_config(config | {"max_wrokers": 1})
