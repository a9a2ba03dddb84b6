"""Record what a release promises: its public names, and a home with every stored format.

python -m tests.released.record    writes tests/released/VERSION, which is never changed afterwards.
"""

import contextlib
import dataclasses
import inspect
import io
import tarfile
import tempfile
from pathlib import Path

import typer.main
import yaml
from pydantic import BaseModel

import ordsweep
from orchestrator.cli.app import app
from orchestrator.driver.estimates import Estimate
from orchestrator.planning.plan import prepare
from orchestrator.planning.resolved_plan import resolve_plan
from orchestrator.store.home import Home
from orchestrator.store.storage import checkpoint_key
from orchestrator.sweep.catalogue import catalogue
from orchestrator.sweep.schema import MethodEntry, Sweep
from orchestrator.sweep.search_space import Range
from orchestrator.targets.aws.cluster_file import Values
from tests.support import dataset_of, saved_bytes, small_sweep, write_image
from trainables.data.formats.builtin import FORMATS
from trainables.methods.builtin import METHODS
from trainables.methods.heads import HEADS
from trainables.training.fit import fit

FOLDER = Path(__file__).parent
SWEEP = small_sweep(
    datasets={"eyes": {"format": "synthetic", "patients": 100, "size": 8}},
    splits={"count": 2, "tuning_part": 0.3},
    training={"max_epochs": 6, "patience": None, "batch_size": 8},
    tune={"training": {"lr": [0.003, 0.03]}},
    register=True,
)
# A report makes these anew, and they would be most of the archive.
LEFT_OUT = {"reports", "figures", "report.html", "tables.tex", "logs", "locks", "index"}


def public_names(report):
    """A line for each thing that a program can rely on."""
    lines = {*_python_names(), *_commands(typer.main.get_command(app), "ordsweep")}
    for model in [Sweep, MethodEntry, Range, Values, *FORMATS.values()]:
        lines |= set(_keys(model, model.__name__))
    lines |= {f"name {kind.split(',')[0]}: {name}" for kind, names in catalogue().items() for name in names}
    lines |= {f"name Heads: {name}" for name in HEADS}
    lines |= {f"key {name}.{key}" for name, method in METHODS.items() for key in method.parameters}
    return lines | {f"column {name}.csv: {column}" for name, table in report.tables.items() for column in table}


def _python_names():
    for name in ordsweep.__all__:
        yield f"python {name}"
        found = getattr(ordsweep, name)
        if inspect.isfunction(found) or name in ("Method", "Metric", "Backbone"):
            for place, each in enumerate(inspect.signature(found).parameters.values()):
                yield f"python {name}({each.name}{f' at {place}' * (each.kind is each.POSITIONAL_OR_KEYWORD)})"
        elif dataclasses.is_dataclass(found):
            properties = [key for key, _ in inspect.getmembers(found, lambda member: isinstance(member, property))]
            fields = [field.name for field in dataclasses.fields(found)]
            yield from (f"python {name}.{key}" for key in [*fields, *properties] if key != "digest")
    yield from (f"python PlanSummary.estimate.{field.name}" for field in dataclasses.fields(Estimate))


def _commands(command, path):
    yield f"command {path}"
    yield from (f"command {path} {each.opts[0]}" for each in command.params)
    for name, inner in getattr(command, "commands", {}).items():
        if not inner.hidden:
            yield from _commands(inner, f"{path} {name}")


def _keys(model, path):
    for name, field in model.model_fields.items():
        yield f"key {path}.{field.alias or name}"
        for inner in (field.annotation, *getattr(field.annotation, "__args__", ())):
            if inspect.isclass(inner) and issubclass(inner, BaseModel):
                yield from _keys(inner, f"{path}.{name}")


def unfinished_trial(home):
    """The last trial that one more split would add."""
    longer = yaml.safe_load(Path("sweep.yaml").read_text())
    longer["splits"]["count"] += 1
    return resolve_plan(prepare(ordsweep.load_sweep(longer), home.datasets).plan, home.client()).plan.trials[-1]


def _leave_a_checkpoint(home):
    planned, saved = unfinished_trial(home), []
    fit(
        planned.trial,
        dataset_of(planned, home),
        checkpoint_is_due=lambda: len(saved) < 2,
        on_checkpoint=lambda checkpoint: saved.append(saved_bytes(checkpoint)),
    )
    home.storage.put(checkpoint_key("small", planned.id), io.BytesIO(saved[-1]))


def _anonymous(member):
    is_left_out = LEFT_OUT & set(Path(member.name).parts)
    return None if is_left_out else member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def record():
    target = FOLDER / ordsweep.__version__
    target.mkdir()
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, contextlib.chdir(folder):
        Path("sweep.yaml").write_text(yaml.safe_dump(SWEEP))
        report = ordsweep.run("sweep.yaml").report
        report.tables["runs"].to_csv("runs.csv", index=False)
        ordsweep.predict("models:/small-eyes@champion", write_image("a.png"), out="grades.csv")
        _leave_a_checkpoint(Home())
        with tarfile.open(target / "stored.tar.xz", "w:xz") as archive:
            for path in sorted(Path().iterdir()):
                archive.add(path, filter=_anonymous)
    (target / "names.txt").write_text("".join(f"{line}\n" for line in sorted(public_names(report))))


if __name__ == "__main__":
    record()
