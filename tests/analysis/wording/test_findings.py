import ast
import html
import tomllib
from collections import Counter

import jinja2.meta
import pytest

from analysis.wording import findings
from analysis.wording.findings import ENVIRONMENT, Finding, Medium, in_words, sentences
from orchestrator.source_files import source_files

HTML = Medium(html.escape, lambda text: f"<code>{html.escape(text)}</code>", "<b>{}</b>".format)


@pytest.fixture
def templates(monkeypatch):
    made_up = {
        "example": "Run `plan {{ name }}` on\n  **{{ name }}** & {{ reason }}.",
        "reason": "`it` has {{ names | and_list }}",
        "word": "{{ word }}",
    }
    monkeypatch.setattr(findings, "sentences", lambda: made_up)
    yield
    findings._template.cache_clear()


def test_a_templates_marks_are_markup_and_a_values_are_text(templates):
    name = "<i>`a` **b** {{ 7 * 7 }} \x01\x02"
    finding = Finding("example", name=name, reason=Finding("reason", names=[name, Finding("word", word="c")]))
    shown = "&lt;i&gt;`a` **b** {{ 7 * 7 }} "
    assert in_words(finding, HTML) == (
        f"Run <code>plan {shown}</code> on <b>{shown}</b> &amp; <code>it</code> has {shown}and c."
    )


def test_several_findings_make_a_paragraph(templates):
    assert in_words(Finding("word", word=word) for word in ("One.", "", "Two.")) == "One. Two."


def test_a_missing_value_is_an_error_and_not_a_gap(templates):
    with pytest.raises(jinja2.UndefinedError):
        in_words(Finding("word"))


def calls_in_the_source():
    """Yield each `Finding(...)` with its file, the codes that it can have, and its keywords if they are all known."""
    for name, path in source_files().items():
        for node in ast.walk(ast.parse(path.read_bytes())) if name.endswith(".py") else []:
            if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "Finding":
                first = node.args[0]
                choices = [first.body, first.orelse] if isinstance(first, ast.IfExp) else [first]
                keywords = {keyword.arg for keyword in node.keywords}
                codes = [choice.value for choice in choices if isinstance(choice, ast.Constant)]
                yield name, codes, None if None in keywords else keywords


def test_every_finding_has_a_template_and_gives_it_all_its_values():
    calls, problems = list(calls_in_the_source()), []
    for file, codes, keywords in calls:
        for code in codes:
            if code not in sentences():
                problems.append(f"{file}: {code} has no template")
            elif keywords is not None:
                needed = jinja2.meta.find_undeclared_variables(ENVIRONMENT.parse(sentences()[code]))
                # The clinical notes get their `names` once all the cells are known.
                if missing := needed - keywords - ({"names"} if "clinical/" in file else set()):
                    problems.append(f"{file}: {code} lacks {missing}")
    assert len(calls) > 50 and problems == []


def test_every_template_is_defined_once_and_is_used():
    texts = {name: path.read_text("utf-8") for name, path in source_files().items()}
    codes = Counter(code for name, text in texts.items() if name.endswith(".toml") for code in tomllib.loads(text))
    everything = "".join(texts.values())
    assert [code for code, count in codes.items() if count > 1] == []
    assert [code for code in codes if f'"{code}"' not in everything and f"'{code}'" not in everything] == []
