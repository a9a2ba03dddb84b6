"""A model takes its variables, names its version, and grades patients as the study's report counts them."""

import base64
import contextlib
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest
from mlflow.exceptions import MlflowException
from mlflow.pyfunc import load_model
from mlflow.pyfunc.scoring_server import invocations
from PIL import Image

import ordsweep
from analysis.stored.runs import StoredSweep
from orchestrator.models import registering
from orchestrator.models.patient_answers import by_patient
from orchestrator.store.home import Home
from tests.orchestrator.models.onnx_folders import assert_same_answers, call_the_graph
from tests.support import FROZEN_TINY, record_without_ray
from tests.variables import VARIABLES, sweep_of, write_study

BOTH = FROZEN_TINY | {"name": "both", "architecture": "tiny_wide", "variables": VARIABLES}
BASELINE = {"name": "baseline", "architecture": "none", "variables": VARIABLES}
TRAINING = {"max_epochs": 15, "lr": 0.01}


@pytest.fixture(scope="module")
def study(empty_store, tmp_path_factory):
    """75 patients with two images each, and the models `both` and `baseline`, which are versions 1 and 2."""
    with contextlib.chdir(folder := tmp_path_factory.mktemp("variables")):
        table = write_study(n_cases=150)
        # Wrong grades keep the models from being right about every patient.
        table.loc[::7, "label"] = (table.label[::7] + 1) % 3
        sweep = sweep_of(table, BOTH, BASELINE, training=TRAINING, splits={"count": 1, "test": 0.35, "validation": 0.3})
        table.assign(patient=[f"p{number // 2}" for number in range(150)]).to_csv("own.csv", index=False)
        sweep["report"] = {"refer_from": 2, "sensitivity": 0.75, "metrics": ["qwk"]}
        record_without_ray(sweep, home := Home(shutil.copytree(empty_store, folder / "home")))
        for name in ("both", "baseline"):
            (model,) = ordsweep.register("small", architecture=name, alias=name, home=home.folder)
            ordsweep.export(model.uri, out=name, home=home.folder)
    return folder


@pytest.fixture(scope="module")
def report(study):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("analysis.report.documents.render_documents", lambda *_: {})
        return ordsweep.report("small", home=study / "home", out=study / "report")


@pytest.fixture
def tested(study, report):
    """The study's rows of its test images, in the order of its report, which are also in table.csv."""
    images = pd.read_csv(report.folder / "predictions.csv").image.drop_duplicates() + ".png"
    table = pd.read_csv(study / "own.csv").set_index("image").loc[images].reset_index()
    table.to_csv("table.csv", index=False)
    return table


@pytest.fixture(scope="module")
def served(study):
    return load_model(str(study / "both"))


def rows_of(table, name):
    return table[table.filter(items=["architecture", "method"]).agg(" ".join, axis=1).str.contains(name)]


@pytest.mark.parametrize(("name", "version"), [("both", 1), ("baseline", 2)])
def test_the_answers_are_the_runs_own_and_a_missing_value_only_adds_a_warning(study, report, tested, name, version):
    if name == "baseline":
        tested.drop(columns="image").to_csv("table.csv", index=False)
    answers = ordsweep.predict(study / name, ["table.csv", study])
    logged = rows_of(pd.read_csv(report.folder / "predictions.csv"), name)
    assert answers["rank"].tolist() == logged.prediction.tolist() and answers["rank"].nunique() == 3
    assert answers.referral_probability.to_numpy() == pytest.approx(logged.referral_probability, abs=1e-4)
    assert answers.refer.tolist() == logged.refer.tolist()
    assert answers.warning.fillna("").tolist() == ["the variable age is missing" * each for each in tested.age.isna()]
    assert answers.warning.notna().any() and set(answers.model_version) == {f"models:/small-eyes/{version}"}


@pytest.mark.parametrize("name", ["both", "baseline"])
def test_patients_are_graded_and_referred_as_the_report_counts_them(study, report, tested, name):
    patients = ordsweep.predict(study / name, ["table.csv", study], group_column="patient").set_index("group")
    assert patients.index.tolist() == list(tested.patient.unique()) and set(patients.iloc[:, 0]) == {2}
    logged = rows_of(pd.read_csv(report.folder / "predictions.csv"), name).groupby("group")
    assert patients["rank"].to_dict() == logged.prediction.max().to_dict()
    needs_it = (logged.label.max() == 2)[patients.index]
    for threshold, is_referred in {"0.75": patients.refer, "rule": patients["rank"] == 2}.items():
        rows = rows_of(report.tables["referral"], name).query(f"unit == 'group' and threshold == '{threshold}'")
        counts = rows.set_index("measure").loc[["sensitivity", "specificity"], ["hits", "out_of"]].to_numpy().tolist()
        assert counts == [
            [(is_referred & needs_it).sum(), needs_it.sum()],
            [(~is_referred & ~needs_it).sum(), (~needs_it).sum()],
        ]


def test_a_patient_with_an_unreadable_or_unfamiliar_image_is_referred(study):
    healthy = [shutil.copy(study / "own/003-0.png", f"{patient}_1.png") for patient in "abc"]
    Path("b_2.png").write_text("no image")
    Image.linear_gradient("L").resize((8, 8)).point(lambda level: level // 8).save("c_2.png")
    pd.DataFrame({"image": [*healthy, "b_2.png", "c_2.png"], "age": 45, "site": "southgate"}).to_csv("table.csv")
    table = ordsweep.predict(study / "both", "table.csv", group_pattern="(.*)_", out="out.csv").set_index("group")
    assert table.refer.tolist() == [False, True, True] and table.label.notna().tolist() == [True, False, True]
    assert table.error["b"].startswith("b_2.png: ") and table.warning["c"].startswith("c_2.png: ")
    assert set(pd.read_csv("out.csv").model_version) == {"models:/small-eyes/1"}


@pytest.mark.parametrize("seed", range(5))
def test_a_patients_row_is_that_of_their_worst_image_in_any_order(seed):
    random = np.random.default_rng(seed)
    rank, patients = random.integers(0, 3, 40), [f"p{each}" for each in random.integers(0, 12, 40)]
    columns = {"label": rank.astype(str), "rank": rank, "expected_rank": random.random(40), "error": None}
    answers = pd.DataFrame({"file": [f"{number}.png" for number in range(40)], **columns})
    for row in by_patient(answers, patients, "image").to_dict("records"):
        own = answers[np.array(patients) == row["group"]].to_dict("records")
        worst = max(own, key=lambda each: (each["rank"], each["expected_rank"]))
        assert row == {"group": row["group"], "images": len(own)} | {
            key: worst[key] for key in ("file", "label", "rank", "error")
        }


def test_every_form_of_request_carries_nulls_and_a_bad_cell_spoils_its_own_row(study, served):
    image = base64.b64encode((study / "own/001-0.png").read_bytes()).decode()
    cells = [(58, "Southgate "), ("58.0", "southgate"), (None, None), (58, "eastside"), (700, "southgate"), ("old", "")]
    table = pd.DataFrame([(image, *each) for each in cells], columns=["image", *VARIABLES], dtype=object)
    answers = served.predict(table)
    assert answers.expected_rank[0] == answers.expected_rank[1] != answers.expected_rank[3]
    assert [warning.split()[2:5] for warning in answers.warning.fillna("")] == [
        *([], [], ["age", "is", "missing;"], ["site", "has", "a"], ["age", "is", "far"], [])
    ]
    assert answers.error.dropna().to_dict() == {5: "the variable age: 'old' is not a number"}
    assert set(answers.model_version) == {"models:/small-eyes/1"} and answers.model_hash.notna().all()
    forms = [{key: table.to_dict(layout)} for key in ("inputs", "instances") for layout in ("list", "records")]
    forms += [{"dataframe_records": table.to_dict("records")}, {"dataframe_split": table.to_dict("split")}]
    for form in forms:
        response = invocations(json.dumps(form), "application/json", served, served.metadata.get_input_schema())
        assert json.loads(response.response)["predictions"] == answers.to_dict("records"), list(form)
    assert served.predict(table[:1].astype({"age": "int64"})).expected_rank[0] == pytest.approx(
        answers.expected_rank[0]
    )
    with pytest.raises(MlflowException, match=r"missing inputs.*site"):
        served.predict(table.drop(columns="site"))


@pytest.mark.parametrize(
    ("name", "given", "options", "message"),
    [
        ("both", "own/001-0.png", {}, "needs the columns age, site"),
        ("both", "own", {}, "needs the columns age, site"),
        ("both", "report/predictions.csv", {}, "variables must keep their names: age, site"),
        ("both", "own.csv", {"group_column": "age"}, "gives no patient for .*000-0.png"),
        ("both", "own.csv", {"group_column": "a", "group_pattern": "b"}, "not both"),
        ("baseline", "own.csv", {"group_pattern": "a"}, "takes no files"),
        ("baseline", "own.csv", {"case_column": "patient"}, "more than one value of the variable age"),
    ],
)
def test_what_is_missing_or_unclear_is_refused(study, report, name, given, options, message):
    with pytest.raises(ordsweep.InputError, match=message):
        ordsweep.predict(study / name, study / given, **options)


@pytest.mark.parametrize("name", ["both", "baseline"])
def test_the_card_lists_the_variables(study, name):
    card = (study / name / "MODEL_CARD.md").read_text()
    assert "| site | a category: northfield, southgate, westbrook | 0% |" in card and "| age | a number: mean 5" in card
    assert ("blank image" in card) == (name == "both") != ("looks at no image" in card)


def test_evaluate_compares_the_two_models_as_their_study_did(study, report, no_page):
    both = {"against": study / "baseline", "group_column": "patient", "home": study / "home", "metrics": ["qwk"]}
    evaluated = ordsweep.evaluate(study / "both", study / "own.csv", out="report", **both)
    assert sorted(evaluated.tables["runs"].qwk) == pytest.approx(sorted(report.tables["runs"].qwk))
    assert any("the variable age is missing" in note for note in evaluated.notes)
    pd.read_csv(study / "own.csv").drop(columns="age").to_csv("table.csv")
    with pytest.raises(ordsweep.InputError, match="age"):
        ordsweep.evaluate(study / "both", "table.csv", images=study, **both)


@pytest.mark.long
def test_explain_keeps_the_variables(study, tested):
    tested[:1].assign(age=20).to_csv("table.csv", index=False)
    young = ordsweep.explain(study / "both", ["table.csv", study], windows=2)
    tested[:1].assign(age=90).to_csv("table.csv", index=False)
    old = ordsweep.explain(study / "both", ["table.csv", study], windows=2)
    assert young.largest_change[0] != old.largest_change[0] and young.picture[0] != old.picture[0]
    assert old.label[0] == ordsweep.predict(study / "both", ["table.csv", study]).label[0]
    assert old.model_version[0] == "models:/small-eyes/1"
    with pytest.raises(ordsweep.InputError, match="looks at no image"):
        ordsweep.explain(study / "baseline", "table.csv")


@pytest.mark.long
def test_an_interrupted_version_names_no_version_until_it_is_finished(study, monkeypatch):
    home, request = Home(shutil.copytree(study / "home", "ordsweep-runs")), pd.DataFrame([{"age": 1, "site": ""}])

    def answer_of_the_stored_files():
        return load_model(home.client().get_model_version("small-eyes", "3").source).predict(request).iloc[0]

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(registering, "name_version", lambda *_: 1 / 0)
        ordsweep.register("small", architecture="baseline", coverage=0.8)
    assert answer_of_the_stored_files().model_version is None
    request.to_csv("table.csv")
    assert ordsweep.predict("small-eyes/3", "table.csv").model_version[0] == "models:/small-eyes/3"
    ordsweep.promote("small-eyes", 3)
    tag = home.client().get_model_version("small-eyes", "3").tags["ordsweep.model"]
    assert answer_of_the_stored_files()[["model_version", "model_hash"]].tolist() == ["models:/small-eyes/3", tag]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("entry", "images_per_case", "ensemble"),
    [
        ({"name": "tiny", "variables": VARIABLES}, 1, False),
        ({"name": "tiny", "variables": VARIABLES, "pool": "worst"}, 2, True),
        (BOTH, 1, True),
        (BASELINE, 2, True),
    ],
)
def test_each_kind_of_model_gives_the_saved_outputs_when_served_and_in_onnx(home, entry, images_per_case, ensemble):
    table = write_study(n_cases=90, images_per_case=images_per_case)
    # A shared test part lets an ensemble be compared with its members.
    table["part"] = np.where(table.patient >= "own070", "test", "train")
    sweep = sweep_of(table, entry, training=TRAINING, splits={"official": True, "folds": 2}, keep_models="all")
    sweep["datasets"]["eyes"]["split_column"] = "part"
    plan, _ = record_without_ray(sweep, home)
    (model,) = ordsweep.register("small", ensemble=ensemble)
    stored = StoredSweep(home.client(), "small")
    rows = [row for row in plan.rows if ensemble or stored.runs[row.trial_id].info.run_id == model.run_id]
    expected = np.mean([stored.decided(row, stored.scored_file).probabilities for row in rows], axis=0)

    (tested := table[table.part == "test"]).to_csv("table.csv", index=False)
    answers = ordsweep.predict(model.uri, "table.csv", case_column="patient" if images_per_case > 1 else None)
    assert answers.filter(like="p_").to_numpy() == pytest.approx(expected, abs=1e-4)

    folder = ordsweep.export(model.uri, onnx=True)
    in_onnx = ordsweep.predict(folder, "table.csv", case_column="patient" if images_per_case > 1 else None)
    assert_same_answers(in_onnx, answers)
    assert onnx.load(folder / "model.onnx").doc_string == model.uri
    files, cells = [Path(name).read_bytes() for name in tested.image], tested.to_dict("records")[::images_per_case]
    is_one_case = "pool" in entry
    names = call_the_graph(folder, images=files, files=files[:2], cells=cells[:1] if is_one_case else cells)
    assert names.probabilities == pytest.approx(expected[:1] if is_one_case else expected, abs=1e-4)

    card = (exported := ordsweep.export(model.uri)).joinpath("MODEL_CARD.md").read_text()
    shutil.copy(table.image[0], "image.png")
    Path("one-case").mkdir()
    shutil.copy(table.image[0], "one-case")
    exec(card.partition("```python")[2].partition("```")[0].replace(model.uri, str(exported)), names := {})
    assert names["answers"].error.tolist() == [None]
