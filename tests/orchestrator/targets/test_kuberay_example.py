"""Check ordsweep's side of the KubeRay example. KubeRay's schema is not among the dependencies, so it is not used."""

import tomllib
from pathlib import Path

import yaml
from packaging.requirements import Requirement

from orchestrator.sweep.sweep_file import load_sweep
from tests.support import CHECKOUT


def test_the_examples_sweep_is_valid_and_fills_its_pods():
    config_map, _, job = yaml.safe_load_all((CHECKOUT / "docs/examples/rayjob.yaml").read_text())
    Path("sweep.yaml").write_text(config_map["data"]["sweep.yaml"])
    cluster = job["spec"]["rayClusterSpec"]
    assert load_sweep("sweep.yaml").resources.max_concurrent == cluster["workerGroupSpecs"][0]["maxReplicas"]
    dependencies = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["dependencies"]
    (ray,) = (each for each in map(Requirement, dependencies) if each.name == "ray")
    assert cluster["rayVersion"] in ray.specifier
