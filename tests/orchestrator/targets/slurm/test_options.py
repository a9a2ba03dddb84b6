from pathlib import Path

import pytest

import ordsweep
from orchestrator.targets.slurm.cluster import defaults_for_gpus, read_options
from tests.support import small_sweep

CORES, MEMORY = "--cpus-per-gpu=2", "--mem-per-gpu=8G"


@pytest.mark.parametrize(
    ("options", "added"),
    [
        ("-N 2 --gpus-per-node 4 -t 8:00:00", [CORES, MEMORY]),
        ("--gres gpu:a100:2 -c8", [MEMORY]),
        ("--gres=gpu:1 --mem 32G", [CORES]),
        ("-G 2 --cpus-per-task=4 --mem-per-cpu=2G", []),
        ("-p gpu -t 60", []),
        ("--partition gpu-short --constraint 'a|b'", []),
    ],
)
def test_gpus_come_with_cores_and_memory_unless_the_user_chose_them(options, added):
    assert defaults_for_gpus(read_options(options)) == added


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--slurm", "-J 'open"], "No closing quotation"),
        (["--slurm", "sbatch -N 2"], "takes options of sbatch"),
        (["--slurm", "-t 5 --array=1-3"], "cannot take --array=1-3"),
        (["--slurm", "-n 4 --gpus-per-task 1"], "Use --gpus-per-node"),
        (["--slurm", "-N 2", "--cluster", "other.yaml"], "either --slurm or --cluster"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(cli, arguments, message):
    status, _, error = cli("submit", "demo", *arguments)
    assert (status, message in error, list(Path().iterdir())) == (2, True, []), error


def test_without_slurm_submitting_says_so_and_the_home_still_works(home, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(ordsweep.InputError, match="Run this on the cluster's login node"):
        ordsweep.submit(small_sweep(), slurm="-N 2")
    assert (ordsweep.stop("small"), ordsweep.sweeps()) == (False, [])
