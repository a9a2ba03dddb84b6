"""The page, its figures and tables.tex, as a reader meets them.

After a deliberate change, write the files in references/ again with ORDSWEEP_UPDATE_REFERENCES=1, and read the diff.
"""

import io
import os
import re
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from matplotlib.figure import Figure
from PIL import Image
from scipy import special

import ordsweep
from analysis.report.figures.canvas import COLOURS
from analysis.report.tables.latex import render_latex
from analysis.report.tables.table import Table, numbers, texts
from analysis.wording.findings import Finding
from tests.results_tables import made_up_runs
from tests.support import chromium

REFERENCES = Path(__file__).parent / "references"
AWKWARD_NAMES = ["<b>", "a_b & 5%", "=1+1", "中文 Жук 🙂", "$x^{$", "_[é]--κ\\"]
NASTY = "=<script>alert(1)</script> $x_1$ 50% \\input{a}"
CLINICAL_SECTIONS = {"referral", "subgroups", "ranges", "calibration", "errors"}
PHONE = {"width": 390, "height": 844}


def predictions(noises=(0.3,), n_patients=60, n_classes=4):
    """Return one model's answers for each level of noise, on three images of each patient."""
    random = np.random.default_rng(0)
    level = np.repeat(random.normal(0.4, 0.3, n_patients), 3) * n_classes
    labels = np.rint(level + random.normal(0, 0.4, len(level))).clip(0, n_classes - 1).astype(int)
    patients, tables = np.arange(len(level)) // 3, []
    for number, noise in enumerate(noises):
        logits = -((np.arange(n_classes) - (level + random.normal(0, noise, len(level)))[:, None]) ** 2)
        table = pd.DataFrame(special.softmax(logits.clip(-9), axis=1)).add_prefix("p_")
        tables.append(table.assign(method=f"m{number}", image=table.index, patient=patients, label=labels))
    return pd.concat(tables).assign(site=lambda table: np.where(table.patient < 20, NASTY, "north"))


def report(table, folder=Path(), name="study", **options):
    table.to_csv(folder / f"{name}.csv", index=False)
    return ordsweep.report(folder / f"{name}.csv", out=folder / "out", **options)


def parsed(written):
    return BeautifulSoup(written.page.read_text(), "html.parser")


def sections(written):
    """Return whether each section is open."""
    return {section["id"]: section.has_attr("open") for section in parsed(written).select("details.section")}


def labels(written):
    return re.findall(r"\\label\{tab:(.*?)\}", (written.folder / "tables.tex").read_text())


@pytest.fixture
def without_drawing(monkeypatch):
    """Saving the figures takes most of a report's time."""
    monkeypatch.setattr(Figure, "savefig", lambda *_, **__: None)


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    """A report of scores, whose names have characters that are special in HTML, LaTeX and paths."""
    runs = made_up_runs(["../<i>d</i>", "#2 {x}"], ["~a", "|b"], AWKWARD_NAMES)
    metrics = ["1-off", "<script>alert(1)</script>"]
    runs = runs.rename(columns=dict(zip(["qwk", "rmse"], metrics, strict=True))).assign(seconds=1.0)
    return report(runs, tmp_path_factory.mktemp("awkward"), "a&b", test_share=0.2, higher_is_better=metrics)


@pytest.fixture(scope="module")
def clinical(tmp_path_factory):
    """The first method is the worst, and a figure of curves has room for only the other four."""
    table = predictions(noises=(3, 0.2, 0.4, 0.6, 0.8))
    options = {"per_image": True, "refer_from": 2, "subgroups": ["site"], "metrics": ["qwk", "mae"]}
    return report(table, tmp_path_factory.mktemp("clinical"), **options)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def as_text(written):
    """Return every heading, paragraph, caption and row of the page, one on a line."""
    lines = []
    for element in parsed(written).select("h1, summary, p, figcaption, tr, .checks > div:has(.status)"):
        cells = element.select("th, td") or [element]
        fold = ("[open] " if element.parent.has_attr("open") else "[folded] ") if element.name == "summary" else ""
        lines.append(fold + " | ".join(" ".join(cell.get_text().split()) for cell in cells).strip())
    return "\n".join(lines).replace(f"ordsweep {metadata.version('ordsweep')}", "ordsweep") + "\n"


def assert_like_references(written, name):
    for suffix, text in {"txt": as_text(written), "tex": (written.folder / "tables.tex").read_text()}.items():
        reference = REFERENCES / f"{name}.{suffix}"
        if os.environ.get("ORDSWEEP_UPDATE_REFERENCES"):
            reference.write_text(text)
        assert text == reference.read_text()


def test_the_documents_of_scores_are_like_their_references(without_drawing):
    assert_like_references(report(made_up_runs(splits=10), test_share=0.2), "scores")


def test_the_clinical_documents_are_like_their_references(clinical):
    assert_like_references(clinical, "clinical")


def test_only_the_clinical_sections_that_were_asked_for_are_open(clinical, without_drawing):
    assert {name for name, is_open in sections(clinical).items() if is_open} >= {"referral", "subgroups"}
    assert not any(sections(clinical)[name] for name in ("ranges", "calibration", "errors", "metrics", "tests"))
    plain = report(predictions(), per_image=True, metrics=["qwk"])
    assert not CLINICAL_SECTIONS & {*sections(plain), *labels(plain)}
    with_ranges = sections(report(predictions(), per_image=True, metrics=["qwk"], coverage=0.8))
    assert with_ranges["ranges"] and not {"referral", "subgroups"} & set(with_ranges)


def test_with_six_datasets_the_page_opens_with_the_mean_ranks(without_drawing):
    written = report(made_up_runs([f"d{n}" for n in range(9)], ["small"]), test_share=0.2, metrics=["qwk"])
    summary = parsed(written).select_one("#summary")
    assert [cell.text for cell in summary.select("tbody td")[:2]] == ["c", "1.00"]
    assert "figures/critical-difference.pdf" in summary.text and "ranks" in labels(written)


def test_a_method_has_one_colour_in_every_figure(clinical):
    best = ["m1"]
    assert parsed(clinical).select_one("#ranking tbody td:nth-child(2)").text == best[0]
    drawn_in = {
        **dict.fromkeys(["estimates", "true-class-probability"], range(5)),
        **dict.fromkeys(["roc", "net-benefit", "deferral"], range(1, 5)),
        **dict.fromkeys(["coverage", "subgroups"], (1,)),
        **dict.fromkeys(["differences", "reliability-after"], ()),
    }
    for name, methods in drawn_in.items():
        (file,) = clinical.folder.glob(f"figures/{name}*.png")
        pixels = Image.open(file).convert("RGB").getcolors(10**6)
        assert {"#{:02x}{:02x}{:02x}".format(*colour) for _, colour in pixels} & set(COLOURS) == {
            COLOURS[method] for method in methods
        }, name


def test_a_name_never_becomes_a_path(awkward):
    assert {path.parent for path in awkward.folder.parent.rglob("*.png")} == {awkward.folder / "figures"}


def compile_latex(name):
    if not (shutil.which("pdflatex") and shutil.which("pdftotext")):
        pytest.skip("pdflatex or pdftotext is not installed")
    log = subprocess.run(["pdflatex", "-halt-on-error", name], capture_output=True, input=b"").stdout.decode("latin1")
    assert "Output written" in log and "too large" not in log and "multiply" not in log, log[-1500:]
    return subprocess.run(["pdftotext", f"{name}.pdf", "-"], capture_output=True, text=True).stdout


def test_the_tables_can_be_included_in_a_paper_with_names_as_text(awkward, clinical):
    shutil.copy(awkward.folder / "tables.tex", "scores.tex")
    shutil.copy(clinical.folder / "tables.tex", "clinical.tex")
    body = r"\input{scores}\clearpage\input{clinical}Epilogue"
    Path("paper.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{body}\end{{document}}"
    )
    text = compile_latex("paper")
    assert all(name in text for name in ("<b>", "& 5%", "=1+1", "#2 {x}", "[U+4E2D]", "\\input{a}", "Epilogue"))


def test_a_long_and_wide_table_of_any_characters_compiles_alone_and_loses_nothing():
    characters = [chr(code) for code in (*range(0x400), *range(0x2000, 0x2070), 0x4E2D, 0x1F642)]
    names = ["".join(characters[start : start + 8]) for start in range(0, len(characters), 8)] + ["long name " * 40]
    columns = [numbers(f"column {n}", 10**6 * (n + 1) + np.arange(len(names))).under("[all]") for n in range(16)]
    caption = Finding("means_table", factors=names[14:26], compare="é", pooled=[])
    table = Table("any", caption, [texts("name", names)], columns)
    latex = render_latex([table], None, "image")
    Path("tables.tex").write_text(latex)
    assert len(set(re.findall(r"\\label\{.*?\}", latex))) == latex.count(r"\begin{table}") > 4
    assert len(set(re.findall(r"\d+,000,\d{3}", compile_latex("tables")))) == 16 * len(names)


def test_the_page_needs_no_other_file_and_shows_names_as_text(awkward, browser):
    alone = Path(shutil.copy(awkward.page, "alone.html")).absolute()
    page, requested = browser.new_page(viewport=PHONE, offline=True), []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(alone.as_uri())
    assert [url for url in requested if not url.startswith("data:")] == [alone.as_uri()]
    assert page.locator("main b, main i, script").count() == 0
    assert AWKWARD_NAMES[-1] in page.locator("#headline").inner_text()
    assert page.locator("#ranking td:nth-child(3)").all_inner_texts() == AWKWARD_NAMES[::-1] * 2
    assert page.locator("#ranking tr:has(strong) td:nth-child(3)").all_inner_texts() == AWKWARD_NAMES[-1:] * 2
    widths = page.locator("img").evaluate_all("images => images.map(image => image.naturalWidth)")
    assert len(widths) == 4 and min(widths) > 500
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]


@pytest.mark.long
def test_the_first_screen_of_a_phone_has_the_headline_the_ranking_and_its_figure(clinical, browser):
    (page := browser.new_page(viewport=PHONE)).goto(clinical.page.as_uri())
    for selector in ("#headline", "#ranking table", "#ranking img"):
        box = page.locator(selector).bounding_box()
        assert box["y"] + box["height"] <= PHONE["height"] and box["x"] + box["width"] <= PHONE["width"]
    assert NASTY in page.locator("#subgroups").inner_text() and page.locator("script").count() == 0


@pytest.mark.long
def test_a_copied_table_has_its_numbers_as_text(clinical, browser):
    context = browser.new_context(permissions=["clipboard-read", "clipboard-write"])
    (page := context.new_page()).goto(clinical.page.as_uri())
    page.locator("#referral table").first.select_text()
    page.keyboard.press("Control+C")
    read = "async kind => (await (await navigator.clipboard.read())[0].getType(kind)).text()"
    plain, rich = (page.evaluate(read, kind) for kind in ("text/plain", "text/html"))
    row = clinical.tables["referral"].query("method == 'm1' and measure == 'sensitivity'").iloc[0]
    expected = f"{row.value:.2f} ({row.low:.2f} to {row.high:.2f}), {row.hits} of {row.out_of}"
    assert f"\t{expected}\t" in plain
    assert expected in BeautifulSoup(rich, "html.parser").get_text().replace("\N{NO-BREAK SPACE}", " ")


@pytest.mark.long
def test_on_a_phone_a_shadow_marks_the_side_on_which_a_table_goes_on(clinical, browser):
    def shaded_sides(box):
        pixels = np.asarray(Image.open(io.BytesIO(box.screenshot())).convert("L"))
        return [side for side, x in {"left": 2, "right": -3}.items() if np.median(pixels[:, x]) < 200]

    (page := browser.new_page(viewport=PHONE)).goto(clinical.page.as_uri())
    wide = page.locator("#referral .scroll").first
    assert shaded_sides(page.locator("#ranking .scroll").first) == []
    assert shaded_sides(wide) == ["right"]
    wide.evaluate("box => box.scrollLeft = box.scrollWidth")
    assert shaded_sides(wide) == ["left"]


@pytest.mark.long
def test_the_page_works_in_a_sandboxed_frame_like_mlflows(clinical, browser):
    page = browser.new_page()
    page.set_content('<iframe sandbox="allow-scripts" width="900" height="600"></iframe>')
    show = "(frame, html) => frame.src = URL.createObjectURL(new Blob([html], {type: 'text/html'}))"
    page.locator("iframe").evaluate(show, clinical.page.read_text())
    frame = page.frame_locator("iframe")
    frame.locator("#calibration > summary").click()
    assert frame.locator("#calibration table").first.is_visible()
    assert frame.locator("a").count() == 0  # Such a frame follows no link to a section.


@pytest.mark.long
def test_a_hundred_classes_fit_on_a_phone(browser):
    written = report(predictions(n_patients=150, n_classes=100), per_image=True, refer_from=40, coverage=0.9)
    (page := browser.new_page(viewport=PHONE)).goto(written.page.absolute().as_uri())
    page.evaluate("document.querySelectorAll('.section').forEach(section => section.open = true)")
    width, height = page.evaluate("[document.documentElement.scrollWidth, document.body.scrollHeight]")
    assert {"referral", "calibration", "ranges", "errors"} <= set(sections(written))
    assert width == PHONE["width"] and height < 16_000
