"""What a newcomer finds in MLflow's UI by following the addresses that ordsweep prints."""

import re
import shutil
import subprocess
import tarfile
from types import SimpleNamespace

import pandas as pd
import pytest
from playwright.sync_api import expect

import ordsweep
from orchestrator.lanes.processes import kill_session
from orchestrator.store.display import DESCRIPTION_TAG, VIEW_TAG
from orchestrator.store.home import Home
from orchestrator.store.ui import print_addresses
from tests.released.record import FOLDER
from tests.support import (
    ORDSWEEP,
    chromium,
    free_port,
    graded_well,
    is_listening,
    record_without_ray,
    runs_of,
    small_sweep,
    wait_until,
    write_image,
)

CLASSES = ["<b>none", "a|b *c*", "[x](y) www.example.org"]
RUN = "obd / split 1 / tiny / eyes"


@pytest.fixture(scope="module")
def ui(empty_store, tmp_path_factory):
    """Serve a small sweep whose class names look like markup. Yield a browser, the printed addresses and one run."""
    with pytest.MonkeyPatch.context() as patch, chromium() as browser:
        patch.chdir(tmp_path_factory.mktemp("ui"))
        home = Home(shutil.copytree(empty_store, "ordsweep-runs"))
        table = [(f"{label}-{number}", name) for label, name in enumerate(CLASSES) for number in range(12)]
        for image, _ in table:
            write_image(f"photos/{image}.png")
        pd.DataFrame(table, columns=["image", "label"]).to_csv("labels.csv", index=False)
        eyes = {"format": "table", "path": "labels.csv", "images": "photos", "classes": CLASSES, "size": 8}
        training = {"max_epochs": 30, "lr": 0.01, "batch_size": 8, "monitor": None, "patience": None}
        sweep = small_sweep(datasets={"eyes": eyes}, splits={"count": 2}, training=training, register=True)
        record_without_ray(sweep | {"methods": ["corn"], "splits": {"count": 1}}, home)
        ordsweep.report("small")  # The report's run is then older than the trials', which the UI lists first.
        record_without_ray(sweep, home)
        result = ordsweep.run(sweep).report.tables["runs"].query("method == 'obd' and split == 1").iloc[0]
        ordsweep.register("small", alias="champion")  # A model of noise does not become champion by itself.
        command = [ORDSWEEP, "ui", "--port", str(port := free_port())]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as server:
            try:
                _, runs, curves, report, models = (re.search(r"http\S+", server.stdout.readline())[0] for _ in range(5))
                wait_until(lambda: is_listening(port))
                expect.set_options(timeout=60_000)
                yield SimpleNamespace(
                    browser=browser, runs=runs, curves=curves, report=report, models=models, result=result
                )
            finally:
                kill_session(server.pid)


@pytest.fixture
def page(ui):
    """The page of a first visit."""
    with ui.browser.new_page(viewport={"width": 1600, "height": 1000}) as page:
        page.set_default_timeout(60_000)
        yield page


def cell(page, run, column):
    index = page.locator("[role=row]", has_text=run).first.get_attribute("row-index")
    return page.locator(f"[role=row][row-index='{index}'] [col-id*='{column}']")


def expect_result_in_the_list(page, result):
    for column, value in {"test_qwk": result.qwk, "best_epoch_val_qwk": result.val_qwk}.items():
        expect(cell(page, RUN, column)).to_be_in_viewport()
        assert float(cell(page, RUN, column).inner_text()) == pytest.approx(value, abs=1e-3)


@pytest.mark.long
def test_the_list_shows_each_runs_result_and_can_keep_its_columns(ui, page):
    page.goto(ui.runs)
    expect_result_in_the_list(page, ui.result)
    for run, texts in {RUN: ["obd", "1", "current"], "corn / split 0": ["corn", "0", "earlier"]}.items():
        for column, text in zip(["method", "split", "settings"], texts, strict=True):
            expect(cell(page, run, column)).to_have_text(text)
    assert page.locator("[col-id*='`val_qwk`']").count() == 0

    page.reload()  # The UI drops the columns, but not the order.
    expect(page.locator("[role=row][row-index='0']").get_by_role("link", name="report", exact=True)).to_be_visible()
    expect(cell(page, RUN, "Dataset")).to_contain_text("eyes")
    page.get_by_role("button", name="Results and learning curves").click()
    page.get_by_role("menuitem").filter(has_text="Results and learning curves").click()
    page.get_by_role("button", name="Override saved view").click()
    page.reload()
    expect_result_in_the_list(page, ui.result)


@pytest.mark.long
def test_the_learning_curves_come_first_and_a_runs_page_starts_with_its_result(ui, page):
    page.goto(ui.curves)
    first_chart = page.get_by_test_id("experiment-view-compare-runs-card").first
    expect(first_chart.get_by_role("heading")).to_have_text("val_qwk")
    expect(first_chart.locator(".scatterlayer path.js-line").nth(4)).to_be_attached()  # There are five runs.

    page.get_by_role("link", name=RUN).click()
    expect(page.get_by_text(f"test kappa {ui.result.qwk:.3f}")).to_contain_text(f"{ui.result.val_qwk:.3f}")
    expect(page.get_by_text("are not results")).to_be_in_viewport()
    matrix = page.locator("table", has_text="true class (rows) and predicted class (columns)").last
    expect(matrix.locator("th")).to_have_text(["true class (rows) and predicted class (columns)", *CLASSES])
    assert matrix.locator("a, b, em").count() == 0


@pytest.mark.long
def test_the_report_is_one_click_from_the_experiment_and_can_be_read_there(ui, page):
    page.goto(ui.runs.partition("/runs")[0])
    with page.expect_popup() as opened:
        page.get_by_role("link", name="Open the report").click()
    expect(opened.value).to_have_url(ui.report)
    report = opened.value.frame_locator("iframe")
    expect(report.locator("#headline")).to_be_in_viewport()
    expect(report.locator("#ranking table").first).to_contain_text("obd")
    expect(folded := report.locator("#health .checks").first).to_be_hidden()
    report.locator("#health > summary").click()
    expect(folded).to_be_visible()


@pytest.mark.long
def test_the_model_is_easy_to_find_and_its_screen_says_how_to_call_it(ui, page):
    page.goto(ui.models)
    # MLflow announces its new features in a dialog on the first visit.
    page.get_by_role("dialog").get_by_role("button", name="Close").click()
    page.get_by_role("link", name="small-eyes").click()
    expect(page.get_by_text("champion").first).to_be_visible()
    expect(page.get_by_text("Load it as models:/small-eyes@champion")).to_be_visible()
    page.get_by_role("link", name="Version 1").click()
    expect(page.get_by_role("link", name="/ tiny / eyes")).to_be_visible()
    expect(page.locator("pre", has_text='load_model("models:/small-eyes/1")')).to_be_in_viewport()
    expect(page.get_by_text("A path is not read")).to_be_in_viewport()
    opening = page.get_by_text("puts an image into one of 3 ordered classes")
    expect(opening).to_contain_text(", ".join(CLASSES))
    assert opening.locator("a, b, em").count() == 0
    expect(page.get_by_role("heading", name="Expected performance")).to_be_visible()
    scores = page.locator("table", has_text="its test images").first
    name, score = scores.locator("tbody tr").first.locator("td").all()
    expect(name).to_contain_text("quadratic weighted kappa")
    assert "\N{EM SPACE}" in name.text_content(), "without it, MLflow runs the columns together"
    assert re.match(r"-?\d\.\d+", score.inner_text())
    expect(page.get_by_text("MODEL_CARD.md")).to_be_visible()


def test_the_links_follow_a_new_report_and_keep_what_a_user_wrote(lanes, home):
    ordsweep.run(sweep := graded_well(splits={"count": 1}))
    client, experiment_id = home.client(), runs_of(home)[0].info.experiment_id

    def description():
        return client.get_experiment(experiment_id).tags[DESCRIPTION_TAG]

    def report_id():
        return client.search_runs([experiment_id], "run_name = 'report'")[0].info.run_id

    links, first = description(), report_id()
    client.set_experiment_tag(experiment_id, DESCRIPTION_TAG, f"{links}\n\n[Mine](#/experiments/0) stays.")
    client.delete_run(first)
    ordsweep.run(sweep)
    assert description() == f"{links.replace(first, report_id())}\n\n[Mine](#/experiments/0) stays."
    assert first in links and first != report_id()
    client.set_experiment_tag(experiment_id, DESCRIPTION_TAG, "x" * 5000)
    ordsweep.run(sweep)
    assert description() == "x" * 5000


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_a_sweep_of_an_earlier_release_is_shown_like_a_new_one(release, capsys):
    with tarfile.open(FOLDER / release / "stored.tar.xz") as archive:
        archive.extractall(filter="data")
    client, (noted, *others) = Home().client(), runs_of(Home())
    client.set_tag(noted.info.run_id, DESCRIPTION_TAG, "my note")
    print_addresses(client, "http://here")
    tags = client.get_experiment_by_name("small").tags
    links = re.findall(r"\((#\S+)\)", tags[DESCRIPTION_TAG])
    assert len(links) == 3 and set(links) < set(re.findall(r"#\S+", capsys.readouterr().out)) and VIEW_TAG in tags
    assert client.get_run(noted.info.run_id).data.tags[DESCRIPTION_TAG] == "my note"
    for earlier in others:
        run = client.get_run(earlier.info.run_id)
        result, rest = run.data.tags[DESCRIPTION_TAG].split("\n\n", 1)
        assert f"{run.data.metrics['best_epoch_val_qwk']:.3f}" in result and rest == earlier.data.tags[DESCRIPTION_TAG]
        assert (run.data.tags["settings"], run.inputs.dataset_inputs[0].dataset.name) == ("current", "eyes")
