from importlib import metadata

import pytest

from analysis.errors import InputError
from orchestrator.targets.aws import safety, wheel
from orchestrator.targets.aws.cluster_file import ClusterFile
from tests.support import CHECKOUT


def test_indirect_dependencies_are_pinned_to_the_installed_versions():
    files = wheel.shipped_files()
    assert files["requirements.txt"].startswith(b"--constraint constraints.txt\n")
    pins = dict(line.split("==") for line in files["constraints.txt"].decode().splitlines())
    for name in ("botocore", "aiohttp", "huggingface-hub"):  # aiohttp comes with an extra of Ray's.
        assert pins[name] == metadata.version(name)
    assert "pytest" not in pins


def test_this_machines_build_of_torch_is_not_forced_on_the_nodes(monkeypatch):
    installed = {
        "ordsweep": ("0.1.0", ["torch>=2", "psycopg; extra == 'postgres'"]),
        "torch": ("2.14.1+cu126", ["sympy>=1", "fsspec>=2026", "triton==3", "nvidia-nccl-cu12==2", "torch"]),
        "sympy": ("1.14", []),
        "fsspec": ("2020.1", []),  # This is older than torch allows.
        "triton": ("3", []),
        "nvidia-nccl-cu12": ("2", []),
    }

    def look_up(name):
        if name not in installed:
            raise metadata.PackageNotFoundError(name)
        return installed[name]

    monkeypatch.setattr(metadata, "version", lambda name: look_up(name)[0])
    monkeypatch.setattr(metadata, "requires", lambda name: look_up(name)[1])
    assert wheel.shipped_files()["constraints.txt"] == b"sympy==1.14\ntorch==2.14.1\n"


def test_a_ray_that_cannot_give_the_cluster_a_token_is_refused(monkeypatch):
    monkeypatch.setattr(safety, "version", lambda _: "2.60.1")
    with pytest.raises(InputError, match=r"needs Ray 2\.61 or later"):
        safety.require_safe_file(ClusterFile.read(CHECKOUT / "cluster.yaml"))
