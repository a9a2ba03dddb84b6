from importlib.metadata import version

import pytest
from packaging.version import Version

from orchestrator.targets.aws.safety import OLDEST_RAY


@pytest.fixture(scope="module", autouse=True)
def ray_that_can_start_a_cluster():
    if Version(version("ray")) < OLDEST_RAY:
        pytest.skip(f"a cluster on AWS needs Ray {OLDEST_RAY}")
