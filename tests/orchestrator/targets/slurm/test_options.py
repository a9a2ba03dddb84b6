import os
from pathlib import Path

import pytest

import ordsweep
from orchestrator.targets.slurm.cluster import SlurmCluster
from orchestrator.targets.slurm.options import PLENTY, defaults_for_gpus, read_options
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


@pytest.mark.parametrize(
    ("options", "nodes"),
    [
        ("-N 2 --gpus-per-node 4 -t 8:00:00", [(8, 4)] * 2),
        ("-N1-3 --gres=tmp:9,gpu:a100:2 -c6", [(6, 2)] * 3),
        ("--gres gpu -p short", [(2, 1)]),
        ("--gpus-per-node=a100:1,v100:2 --cpus-per-gpu 3", [(9, 3)]),
        ("--nodes=2 --ntasks-per-node=3 --cpus-per-task=2", [(6, PLENTY)] * 2),
        ("-G 6", [(12, 6)]),
        ("-N 2 -n 5 -c 2", [(10, PLENTY)]),
        ("-n 4 --gres=gpu:1", [(PLENTY, 4)]),
        ("-c 8 -c 1", [(1, PLENTY)]),
        ("", [(PLENTY, PLENTY)]),
        ("--gres=gpu:1 --exclusive", None),
        ("-w node[1-4] -c 1", None),
        ("--gpus=4 --ntasks-per-gpu=2 -c 1", None),
        ("-N 1k", None),
        ("-N 0", None),
        ("-c", None),
        ("--n 3", None),
    ],
)
def test_the_size_of_a_job_is_never_taken_for_less_than_it_asks(home, options, nodes):
    assert SlurmCluster(home, options).most_nodes() == nodes


@pytest.mark.parametrize(
    ("resources", "options"),
    [({"cpus": 4}, "-N 4 -c 2"), ({"workers": 5}, "-N 2 --gpus-per-node 2"), ({"workers": 3, "gpus": 0}, "-N 2 -c 1")],
)
def test_a_trial_that_the_job_cannot_hold_is_refused_before_anything_is_packed(monkeypatch, resources, options):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(ordsweep.InputError, match=next(iter(resources))):
        ordsweep.submit(small_sweep(resources=resources), slurm=options)
    assert list(Path().iterdir()) == []


def test_a_job_is_found_in_a_hidden_partition_whatever_the_shell_tells_squeue(home, monkeypatch):
    cluster = SlurmCluster(home)
    home.slurm_folder("small").mkdir(parents=True)
    job = f"{cluster._job_mark('small')}|7|PENDING|Priority"
    Path("squeue").write_text(f'#!/bin/sh\ncase "$SQUEUE_PARTITION:$*" in :*--all*) echo "{job}";; esac\n')
    Path("squeue").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()), prepend=os.pathsep)
    monkeypatch.setenv("SQUEUE_PARTITION", "another")
    assert cluster.active_sweeps() == ["small"]
