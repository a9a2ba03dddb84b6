"""What the report shows, in which order."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import pandas as pd

from analysis.report import display_tables
from analysis.report.comparison import Comparison
from analysis.report.cuts import cuts
from analysis.report.display_tables import Table
from analysis.report.figures.canvas import Picture
from analysis.results.results import Results

LONGEST_OPEN_TABLE = 40
METRICS_PER_TABLE = 8


@dataclass(frozen=True)
class Part:
    """Paragraphs, then figures, then tables. A part with a title can be folded away."""

    title: str = ""
    paragraphs: list[str] = field(default_factory=list)
    pictures: list[Picture] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    folded: bool = False


@dataclass(frozen=True)
class Section:
    anchor: str
    title: str
    parts: list[Part]


def outline(
    comparisons: list[Comparison], pictures: dict[str, list[Picture]], about_pictures: list[str]
) -> list[Section]:
    sections = [
        Section("means", "Means", list(_means(comparisons, pictures["means"]))),
        Section("paired", "Paired tests", list(_paired(comparisons, pictures["paired"]))),
        Section("ranks", "Ranks over datasets", list(_ranks(comparisons, pictures["ranks"]))),
        Section("tuning", "Tuning", list(_tuning(comparisons[0].results))),
        Section("anova", "ANOVA and Tukey", list(_anova(comparisons))),
        Section(
            "training", "Training and predictions", list(_training(comparisons, pictures["training"], about_pictures))
        ),
    ]
    return [section for section in sections if section.parts]


def _title(comparison: Comparison) -> str:
    title = comparison.title
    return title if title == comparison.metric else f"{comparison.metric}: {title}"


def _means(comparisons: list[Comparison], pictures: list[Picture]) -> Iterator[Part]:
    results = comparisons[0].results
    bands = [comparisons[start : start + METRICS_PER_TABLE] for start in range(0, len(comparisons), METRICS_PER_TABLE)]

    def tables(summary: Callable[[Comparison], pd.DataFrame]) -> list[Table]:
        return [display_tables.means_table(band, summary) for band in bands]

    yield Part(tables=tables(lambda each: each.by_level))
    if len(results.by_dataset()) > 1:
        by_dataset = tables(lambda each: each.by_dataset)
        yield Part(f"By {results.dataset}", tables=by_dataset, folded=len(by_dataset[0].rows) > LONGEST_OPEN_TABLE)
    yield Part(pictures=pictures)
    if any(results.runs[factor].nunique() > 1 for factor in results.factors_within_dataset):
        yield Part("Every cell", tables=tables(lambda each: each.by_cell), folded=True)


def _paired(comparisons: list[Comparison], pictures: list[Picture]) -> Iterator[Part]:
    first, results = comparisons[0], comparisons[0].results
    text = "Runs on the same split are compared with each other"
    if results.factors_within_dataset:
        text += f", and each split's differences are averaged over {' and '.join(results.factors_within_dataset)}"
    text += ". Holm's adjustment is over the pairs of one metric on one dataset. "
    if results.repeats_are_seeds:
        text += "The repeats are seeds on one split, so these tests speak of that split alone."
    else:
        text += "The variance is widened for the overlap between splits, so these tests speak of new images."
    yield Part(paragraphs=[f"Left out: {reason}." if (reason := first.why_no_paired_test) else text], pictures=pictures)
    for each in comparisons:
        if each.paired:
            table = display_tables.paired_table(each)
            yield Part(_title(each), tables=[table], folded=each is not first or len(table.rows) > LONGEST_OPEN_TABLE)


def _ranks(comparisons: list[Comparison], pictures: list[Picture]) -> Iterator[Part]:
    for each in comparisons:
        if each.friedman is not None:
            leads = each is comparisons[0]
            tables = [display_tables.friedman_table(each, each.friedman)]
            yield Part(_title(each), pictures=pictures if leads else [], tables=tables, folded=not leads)


def _anova(comparisons: list[Comparison]) -> Iterator[Part]:
    text = (
        "These tests speak of these very images. Tukey's test takes its error term from the full factorial model. "
        f"Levels that share a subset do not differ at {comparisons[0].results.alpha:.3g}, and subsets may overlap."
    )
    yield Part(paragraphs=[text], tables=[display_tables.assumptions_table(comparisons)])
    for each in comparisons:
        paragraphs = list(each.caveats)
        tables = [display_tables.subsets_table(each, each.tukey.ranking, "Tukey's test")]
        if not each.assumptions.looks_normal:
            paragraphs.append("Too many cells are constant or not normal for the ANOVA and Tukey's test to be trusted.")
            if each.permutation:
                test = f"The permutation test{each.permutation_scope}"
                tables.insert(0, display_tables.subsets_table(each, each.permutation.ranking, test))
        if reason := each.why_no_permutation_test:
            paragraphs.append(f"The permutation test is left out: {reason}.")
        tables += [display_tables.anova_table(each), display_tables.pairs_table(each)]
        if len(each.model.factors) > 1:
            tables.append(display_tables.within_table(each))
        yield Part(_title(each), paragraphs, tables=[t for t in tables if t.rows], folded=each is not comparisons[0])


def _tuning(results: Results) -> Iterator[Part]:
    if results.tuned is None:
        return
    searches = results.tuned.groupby(["dataset", "architecture", "method", "setting"], sort=False).value
    if results.tuned_once:
        chosen = searches.agg(lambda values: str(values.iloc[0]))
        caption = "The values that were chosen, by one search for all splits."
    else:
        chosen = searches.agg(lambda found: ", ".join(f"{v} ({n})" for v, n in Counter(map(str, found)).most_common()))
        caption = "The values that were chosen, with the number of splits for each. tuned.csv has every trial's."
    yield Part(tables=[display_tables.plain_table(chosen.reset_index(), caption)])


def _training(comparisons: list[Comparison], pictures: list[Picture], notes: list[str]) -> Iterator[Part]:
    if pictures or notes:
        yield Part(paragraphs=notes, pictures=pictures)
    if len(at_cuts := cuts(comparisons[0].results)):
        caption = "Mean sensitivity and specificity when the grade is only called at least a class, or below it."
        yield Part(
            "At each cut",
            tables=[display_tables.plain_table(at_cuts, caption)],
            folded=len(at_cuts) > LONGEST_OPEN_TABLE,
        )
    if costs := display_tables.costs_table(comparisons[0].results):
        yield Part("Sizes and times", tables=[costs], folded=len(costs.rows) > LONGEST_OPEN_TABLE)
