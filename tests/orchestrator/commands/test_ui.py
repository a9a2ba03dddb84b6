"""What a newcomer finds in MLflow's UI by following the addresses that ordsweep prints."""

import re
import subprocess

import pandas as pd
import pytest
from playwright.sync_api import expect

import ordsweep
from orchestrator.lanes.processes import kill_session
from tests.support import (
    ORDSWEEP,
    chromium,
    free_port,
    is_listening,
    record_without_ray,
    small_sweep,
    wait_until,
    write_image,
)

CLASSES = ["<b>none", "a|b *c*", "[x](y) www.example.org"]


@pytest.fixture
def addresses(home):
    """Serve a small sweep whose class names look like markup, and yield the three addresses that `ui` prints."""
    for label, number in ((label, number) for label in range(3) for number in range(12)):
        write_image(f"photos/{label}-{number}.png")
    table = [(f"{label}-{number}", name) for label, name in enumerate(CLASSES) for number in range(12)]
    pd.DataFrame(table, columns=["image", "label"]).to_csv("labels.csv", index=False)
    eyes = {"format": "table", "path": "labels.csv", "images": "photos", "classes": CLASSES, "size": 8}
    training = {"max_epochs": 30, "lr": 0.01, "batch_size": 8, "monitor": None, "patience": None}
    sweep = small_sweep(datasets={"eyes": eyes}, splits={"count": 2}, training=training, register=True)
    record_without_ray(sweep | {"methods": ["corn"], "splits": {"count": 1}}, home)
    record_without_ray(sweep, home)
    assert ordsweep.run(sweep).models
    ordsweep.register("small", alias="champion")  # A model of noise does not become champion by itself.
    command = [ORDSWEEP, "ui", "--port", str(port := free_port())]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as server:
        try:
            printed = [server.stdout.readline() for _ in range(3)]
            wait_until(lambda: is_listening(port))
            yield [re.search(r"http\S+", line)[0] for line in printed]
        finally:
            kill_session(server.pid)


def test_runs_curves_confusion_matrices_the_report_and_the_model_are_easy_to_find(addresses):
    _, runs, models = addresses
    expect.set_options(timeout=60_000)
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 1600, "height": 1000})
        page.set_default_timeout(60_000)
        page.goto(runs)
        shown = ordsweep.report("small").tables["runs"].query("method == 'obd' and split == 1").qwk.item()
        for title, cells in {
            "obd / split 1": ["obd", "1", "current"],
            "corn / split 0": ["corn", "0", "earlier"],
        }.items():
            index = page.locator("[role=row]", has_text=title).first.get_attribute("row-index")
            row = page.locator(f"[role=row][row-index='{index}']")
            for column, text in zip(["method", "split", "settings"], cells, strict=True):
                expect(row.locator(f"[col-id*='{column}']")).to_have_text(text)
            expect(row.locator("[col-id*='Dataset']")).to_contain_text("eyes")
            if cells[0] == "obd":
                assert float(row.locator("[col-id*='test_qwk']").inner_text()) == pytest.approx(shown, abs=1e-3)
        page.get_by_role("link", name="eyes / tiny / obd / split 1").click()
        matrix = page.locator("table", has_text="true class (rows) and predicted class (columns)").last
        expect(matrix.locator("th")).to_have_text(["true class (rows) and predicted class (columns)", *CLASSES])
        assert matrix.locator("a, b, em").count() == 0
        page.get_by_role("tab", name="Model metrics").click()
        page.get_by_placeholder("Search metric charts").fill("val_loss")
        expect(page.get_by_role("heading", name="val_loss")).to_be_visible()
        expect(page.locator(".js-plotly-plot .scatterlayer path.js-line").first).to_be_attached()

        page.goto(runs)
        page.get_by_role("link", name="report", exact=True).click()
        page.get_by_role("tab", name="Artifacts").click()
        page.get_by_text("report.html", exact=True).click()
        expect(page.frame_locator("iframe").locator("#answer")).to_contain_text("quadratic weighted kappa")

        page.goto(models)
        # MLflow announces its new features in a dialog on the first visit.
        page.get_by_role("dialog").get_by_role("button", name="Close").click()
        page.get_by_role("link", name="small-eyes").click()
        expect(page.get_by_text("champion").first).to_be_visible()
        page.get_by_role("link", name="Version 1").click()
        expect(page.get_by_role("heading", name="Expected performance")).to_be_visible()
        expect(page.get_by_role("link", name="eyes / tiny /")).to_be_visible()
