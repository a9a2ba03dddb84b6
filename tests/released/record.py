"""Record what a release promises: its public names, and two homes that between them have every stored format.

python -m tests.released.record    writes tests/released/VERSION, which is never changed afterwards.
"""

import contextlib
import io
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import safetensors.torch
import yaml
from PIL import Image

import ordsweep
from orchestrator.planning.plan import prepare
from orchestrator.planning.resolved_plan import resolve_plan
from orchestrator.store.home import Home
from orchestrator.store.storage import checkpoint_key
from tests.released.public_names import column_names, public_names
from tests.support import dataset_of, saved_bytes, small_sweep, write_image
from trainables.training.fit import fit

FOLDER = Path(__file__).parent
SWEEP = small_sweep(
    datasets={"eyes": {"format": "synthetic", "patients": 100, "size": 8}},
    splits={"count": 2, "tuning_part": 0.3},
    training={"max_epochs": 6, "patience": None, "batch_size": 8},
    tune={"training": {"lr": [0.003, 0.03]}},
    register=True,
)
TABLE = {"format": "table", "group_column": "patient", "attributes": ["sex"]}
# This sweep stores what the first does not: starting weights, features, folds, an external set and an ensemble.
FROZEN_SWEEP = {
    "name": "frozen",
    "datasets": {
        "eyes": TABLE
        | {
            "path": "eyes/labels.csv",
            "fold_column": "fold",
            "size": 8,
            "external": {"clinic": TABLE | {"path": "clinic/labels.csv"}},
        }
    },
    "architectures": [{"name": "tiny", "weights": "start.safetensors", "frozen": True}],
    "methods": ["nominal", "corn"],
    "splits": {"folds": 3},
    "report": {"refer_from": 1},
    "register": "ensemble",
}
ENSEMBLE = "models:/frozen-eyes@champion"
# A report makes these anew, and they would be most of the archive.
LEFT_OUT = {"reports", "figures", "report.html", "tables.tex", "logs", "locks", "index"}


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


@contextlib.contextmanager
def _archived_as(path):
    """Work in an empty folder, and then save all that it holds."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, contextlib.chdir(folder):
        yield
        with tarfile.open(path, "w:xz") as archive:
            for each in sorted(Path().iterdir()):
                archive.add(each, filter=_anonymous)


def _write_lines(path, lines):
    path.write_text("".join(f"{line}\n" for line in sorted(lines)))


def _write_clinic(folder, patients, seed):
    """Write a table, and two noisy images of each patient that brighten with the grade."""
    random, rows = np.random.default_rng(seed), []
    Path(folder).mkdir()
    for number in range(2 * patients):
        patient = number // 2
        grade, name = patient % 3, f"{number}.png"
        brightness = np.clip(random.normal(60 + 40 * grade, 20), 0, 200)
        Image.fromarray((brightness + random.integers(0, 50, (8, 8, 3))).astype(np.uint8)).save(f"{folder}/{name}")
        rows.append((name, grade, f"{folder}-{patient}", "fm"[patient % 2], patient // 3 % 3))
    table = pd.DataFrame(rows, columns=["image", "label", "patient", "sex", "fold"])
    table.to_csv(f"{folder}/labels.csv", index=False)


def frozen_tables():
    """Return the tables that users get from the frozen sweep and its model."""
    report = ordsweep.report("frozen")
    predictions = pd.read_csv(report.folder / "predictions.csv")
    return report.tables | {"predictions": predictions, "grades": ordsweep.predict(ENSEMBLE, "clinic")}


def _record_trained_home(target):
    with _archived_as(target / "stored.tar.xz"):
        Path("sweep.yaml").write_text(yaml.safe_dump(SWEEP))
        report = ordsweep.run("sweep.yaml").report
        report.tables["runs"].to_csv("runs.csv", index=False)
        ordsweep.predict("models:/small-eyes@champion", write_image("a.png"), out="grades.csv")
        _leave_a_checkpoint(Home())
        _write_lines(target / "names.txt", public_names(report))


def _record_frozen_home(target):
    with _archived_as(target / "frozen.tar.xz"):
        _write_clinic("eyes", patients=90, seed=0)
        _write_clinic("clinic", patients=24, seed=1)
        trunk = ordsweep.load_sweep(SWEEP).library.backbone("tiny").trunk()
        safetensors.torch.save_file(trunk.state_dict(), "start.safetensors")
        Path("sweep.yaml").write_text(yaml.safe_dump(FROZEN_SWEEP))
        ordsweep.run("sweep.yaml")
        tables = frozen_tables()
        for name in ("predictions", "grades"):
            tables[name].to_csv(f"{name}.csv", index=False)
        _write_lines(target / "frozen-columns.txt", column_names(tables))


def record():
    target = FOLDER / ordsweep.__version__
    target.mkdir()
    _record_trained_home(target)
    _record_frozen_home(target)


if __name__ == "__main__":
    record()
