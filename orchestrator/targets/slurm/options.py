"""Check and complete the user's options for sbatch, and read from them how much the job asks for."""

import argparse
import re
import shlex
from typing import NoReturn

from analysis.errors import InputError
from orchestrator.lanes.messages import Node

PLENTY = 1024  # This stands for the CPUs or GPUs of a node if the options leave them to the site's defaults.
COUNTED = ["--nodes -N", "--ntasks -n", "--ntasks-per-node", "--cpus-per-task -c", "--cpus-per-gpu"]
COUNTED += ["--gpus -G", "--gpus-per-node", "--gres"]
# With any of these, a job can get more than the counted options say.
UNCOUNTED = re.compile(
    r"--(excl|mincpus|node[lf]|n?tasks-per-(?!node)|tasks-per|tres|.*-per-socket|extra-node)|-[wFB]|:$"
)


def read_options(text: str) -> list[str]:
    """Split the user's options for sbatch as a shell would, and refuse those with which the job could not work."""
    try:
        options = shlex.split(text)
    except ValueError as error:
        raise InputError(f"--slurm cannot be read: {error}") from None
    if options and not options[0].startswith("-"):
        raise InputError(f'--slurm takes options of sbatch, such as "-N 2 -t 8:00:00", and not {options[0]!r}')
    for option in options:
        if re.fullmatch(r"(--(array|wrap|clusters?|wait|test-only)(=.*)?|-[aMW].*)", option):
            raise InputError(
                f"--slurm cannot take {option}: a sweep is one job, which ordsweep follows on this cluster"
            )
        if option.startswith("--gpus-per-task"):
            raise InputError(
                "--slurm cannot take --gpus-per-task: ordsweep runs one task on each node, which would leave the other "
                "tasks' GPUs idle. Use --gpus-per-node."
            )
    return options


def defaults_for_gpus(options: list[str]) -> list[str]:
    """Ask for cores and memory to go with any GPUs. Slurm's own default, one core for a node, would feed only one."""

    def has(pattern: str) -> bool:
        return any(re.match(pattern, option) for option in options)

    if not re.search(r"(^| )(-G|--gpus|--gres[= ]\S*gpu)", " ".join(options)):
        return []
    has_cores = has(r"-[cn]|--(cpus-per|ntasks|mincpus|exclusive)")
    return ([] if has_cores else ["--cpus-per-gpu=2"]) + ([] if has(r"--mem($|=|-per)") else ["--mem-per-gpu=8G"])


def most_nodes(options: list[str]) -> list[Node] | None:
    """Return nodes that hold at least what a job with these options asks for, or None if the options do not tell."""
    if any(map(UNCOUNTED.match, options)):
        return None
    parser = argparse.ArgumentParser(add_help=False)
    parser.error = _give_up  # type: ignore[method-assign]
    for names in COUNTED:
        parser.add_argument(*names.split(), default="")
    try:
        asked, _ = parser.parse_known_args(options)
        gpus_in_all, tasks_in_all = _count_gpus(asked.gpus), int(asked.ntasks or 0)
        generic = [entry for entry in asked.gres.split(",") if entry.partition(":")[0] == "gpu"]
        gpus_per_node = max(_count_gpus(asked.gpus_per_node), _count_gpus(",".join(generic)))
        n_nodes = max(map(int, re.split("[-,]", asked.nodes))) if asked.nodes else tasks_in_all or gpus_in_all or 1
        gpus = gpus_in_all or n_nodes * gpus_per_node
        tasks = tasks_in_all or n_nodes * int(asked.ntasks_per_node or 1)
        cpus = max(gpus * int(asked.cpus_per_gpu or 0), tasks * int(asked.cpus_per_task or 0))
    except ValueError:  # sbatch knows more forms, and says what is wrong with the others.
        return None
    # Slurm may spread a total unevenly, so such a job is taken for one node that has it all.
    parts = 1 if gpus_in_all or tasks_in_all else n_nodes
    return [Node(cpus / parts or PLENTY, gpus // parts or PLENTY) for _ in range(parts)] or None


def _count_gpus(text: str) -> int:
    """Add up a list such as "a100:2,v100:1". An entry without a number is one GPU."""
    counts = [entry.rpartition(":")[2] for entry in text.split(",") if entry]
    return sum(int(count) if count[:1].isdigit() else 1 for count in counts)


def _give_up(message: str) -> NoReturn:
    raise ValueError(message)
