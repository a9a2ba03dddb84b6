"""Whole texts, as a reader meets them.

After a deliberate change, write the files in references/ again with ORDSWEEP_UPDATE_REFERENCES=1, and read the diff.
"""

import os
import re
import textwrap
import tomllib
from pathlib import Path

import pytest

from analysis.report.analyse import analyse
from analysis.report.summary import summarize
from analysis.wording import findings
from analysis.wording.findings import in_words
from tests.analysis.report.studies import STUDIES, analysed, changed, of_scores
from tests.results_tables import made_up_runs

REFERENCES = Path(__file__).parent / "references"
TEMPLATE_FILES = ("answer", "advice", "health", "methods", "results", "statistics")
# A missing value, a stray space or mark, and a plural after 1.
FLAW = re.compile(r"\b(nan|None)\b|<NA>|\w [.,;:](?!\d)|[.,;:]\.|\( | \)|\(\)|\b1 (runs|images|patients|combinations)")


def on_screen(text):
    return [piece for line in text.splitlines() for piece in textwrap.wrap(line, 100) or [""]]


def texts_of(analysis):
    """Return everything that is said of a study, by where it stands."""
    said = {
        "Answer": analysis.answer,
        "Notes": [*analysis.notes, *analysis.lead.caveats, *filter(None, [analysis.leak_note])],
        "Health checks": [check.findings for check in analysis.checks],
        "What to cite": analysis.what_to_cite,
        "How it was computed": analysis.how_computed,
        "Paragraphs": [analysis.methods_paragraph, analysis.results_paragraph],
        "Permutation test": filter(None, [analysis.lead.why_no_permutation_test]),
    }
    return {"Terminal": summarize(analysis)} | {name: "\n\n".join(map(in_words, each)) for name, each in said.items()}


@pytest.mark.parametrize("study", ["ordinary sweep", "troubled sweep", "registered model", "collapsed"])
def test_the_texts_are_like_their_references(study):
    texts = texts_of(analysed(study))
    whole = "\n\n".join(f"# {name}\n\n{text}" for name, text in texts.items() if text.strip())
    reference, lines = REFERENCES / f"texts-{study.replace(' ', '-')}.txt", on_screen(whole)
    if os.environ.get("ORDSWEEP_UPDATE_REFERENCES"):
        reference.write_text("\n".join(lines) + "\n", "utf-8")
    assert lines == reference.read_text("utf-8").splitlines()


@pytest.mark.parametrize(
    "study", ["ordinary sweep", "registered model", "scores", "twelve datasets", "thirteen methods"]
)
def test_the_summary_leaves_four_of_thirty_lines_to_the_command(study):
    assert len(on_screen(summarize(analysed(study)))) <= 26


def test_the_datasets_own_test_set_is_not_shown_as_an_average_over_external_sets():
    heading = next(line for line in summarize(analysed("three external sets")).splitlines() if "  method" in line)
    assert heading.split()[:2] == ["method", "eyes"] and "all datasets" not in heading


def test_the_ranking_has_the_means_of_all_runs_though_the_permutation_test_uses_fewer():
    runs = made_up_runs(splits=15).query("method != 'a' or split < 10")
    analysis = analyse(of_scores(changed(changed(runs, "split >= 10", "qwk - 0.3"), "method == 'a'", 0.9)))
    assert analysis.lead.needs_permutation
    row = next(line.split() for line in summarize(analysis).splitlines() if line.startswith("  c "))
    assert float(row[3]) == pytest.approx(analysis.study.runs.query("method == 'c'").qwk.mean(), abs=5e-4)


def test_an_average_of_the_mean_absolute_error_is_not_named_like_another_metric():
    text = summarize(analyse(of_scores(made_up_runs().rename(columns={"rmse": "mae"}), metrics=["mae"])))
    assert "mean absolute error" in text and not re.search("(mean|average) mean", text, re.IGNORECASE)


def test_the_summary_names_the_model_to_register_only_if_it_is_not_the_best():
    analysis = analysed("ordinary sweep")
    training = analysis.study.training
    best = next(trial for trial in training.trials if trial.method == "clm")
    assert "ordsweep register" in summarize(analysis)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(training.to_register, "eyes", best)
        assert "ordsweep register" not in summarize(analysis)


def test_every_template_is_rendered_and_none_leaves_a_flaw(monkeypatch):
    # test_folder.py renders the first of these, and test_cases.py the others.
    rendered = {"edited_files_kept", "content_of_cases", "given_features", "volumes_prepared", "takes_volumes"}
    rendered, template = rendered | {"features_pooled", "cases_thinned"}, findings._template
    monkeypatch.setattr(findings, "_template", lambda code: rendered.add(code) or template(code))
    flaws = [
        (study, line)
        for study in STUDIES
        for text in [*texts_of(analysed(study)).values(), in_words(analysed(study).warnings)]
        for line in text.splitlines()
        if FLAW.search(line)
    ]
    assert flaws == []
    files = (Path(findings.__file__).parent / "sentences" / f"{name}.toml" for name in TEMPLATE_FILES)
    assert {code for file in files for code in tomllib.loads(file.read_text("utf-8"))} - rendered == set()
