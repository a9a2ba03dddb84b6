"""Decides what the report shows below its health checks, and in which order."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import pandas as pd

from analysis.report import display_tables, patient_tables
from analysis.report.comparison import Comparison
from analysis.report.cuts import summarize_cuts
from analysis.report.figures.canvas import Picture
from analysis.report.numbers import join_with_and
from analysis.report.patients.sentences import explain_methods
from analysis.results.results import Results

MAX_ROWS_UNFOLDED = 40  # A longer table is hidden until the reader clicks its title.
METRICS_PER_TABLE = 8


@dataclass(frozen=True)
class Subsection:
    """A piece of a section, shown as paragraphs, then figures, then tables. If it has a title, it can be folded."""

    title: str = ""
    paragraphs: list[str] = field(default_factory=list)
    pictures: list[Picture] = field(default_factory=list)
    tables: list[display_tables.Table] = field(default_factory=list)
    folded: bool = False  # whether only its title shows when the page opens


@dataclass(frozen=True)
class Section:
    anchor: str  # the id of its HTML element
    title: str
    subsections: list[Subsection]


def build_sections(
    comparisons: list[Comparison], pictures: dict[str, list[Picture]], training_notes: list[str]
) -> list[Section]:
    """Return the sections that have something to show. `pictures` holds each section's figures, by its anchor."""
    over_runs = comparisons if comparisons[0].has_repeats else []  # Tests over runs need several runs of a method.
    sections = [
        Section("conclusions", "Conclusions", list(_conclusions(comparisons, pictures["conclusions"]))),
        Section("means", "Means", list(_means(comparisons, pictures["means"]))),
        Section("paired", "Paired t-tests", list(_paired(over_runs)) if over_runs else []),
        Section("ranks", "Ranks over datasets", list(_ranks(comparisons, pictures["ranks"]))),
        Section("tuning", "Tuning", list(_tuning(comparisons[0].results))),
        Section("anova", "ANOVA and Tukey's test", list(_anova(over_runs)) if over_runs else []),
        Section(
            "training",
            "Training and predictions",
            list(_training(comparisons[0].results, pictures["training"], training_notes)),
        ),
    ]
    return [section for section in sections if section.subsections]


def _metric_label(comparison: Comparison) -> str:
    """Return the metric's short name, followed by its full name if it has one."""
    return comparison.metric if comparison.title == comparison.metric else f"{comparison.metric} ({comparison.title})"


def _conclusions(comparisons: list[Comparison], pictures: list[Picture]) -> Iterator[Subsection]:
    subsections = []
    for comparison in comparisons:
        tables = [patient_tables.scores_table(comparison), patient_tables.differences_table(comparison)]
        if tables := [table for table in tables if table.rows]:
            folded = comparison is not comparisons[0] or max(len(table.rows) for table in tables) > MAX_ROWS_UNFOLDED
            subsections.append(Subsection(_metric_label(comparison), tables=tables, folded=folded))
    paragraphs = explain_methods([each for comparison in comparisons for each in comparison.conclusions])
    if subsections or pictures:
        yield from [Subsection(paragraphs=paragraphs if subsections else [], pictures=pictures), *subsections]


def _means(comparisons: list[Comparison], pictures: list[Picture]) -> Iterator[Subsection]:
    results = comparisons[0].results

    def means_tables(summary: Callable[[Comparison], pd.DataFrame]) -> list[display_tables.Table]:
        return [
            display_tables.means_table(comparisons[start : start + METRICS_PER_TABLE], summary)
            for start in range(0, len(comparisons), METRICS_PER_TABLE)
        ]

    metrics = f"The tables show {join_with_and([_metric_label(comparison) for comparison in comparisons])}."
    yield Subsection(paragraphs=[metrics], tables=means_tables(lambda comparison: comparison.by_level))
    if len(results.by_dataset()) > 1:
        tables = means_tables(lambda comparison: comparison.by_dataset)
        yield Subsection(f"By {results.dataset}", tables=tables, folded=len(tables[0].rows) > MAX_ROWS_UNFOLDED)
    yield Subsection(pictures=pictures)
    if any(results.runs[factor].nunique() > 1 for factor in results.factors_within_dataset):
        yield Subsection(
            f"By {join_with_and(results.all_factors)}",
            tables=means_tables(lambda comparison: comparison.by_cell),
            folded=True,
        )


def _paired(comparisons: list[Comparison]) -> Iterator[Subsection]:
    first, results = comparisons[0], comparisons[0].results
    averaging = (
        f" Each split's differences are first averaged over {join_with_and(results.factors_within_dataset)}."
        if results.factors_within_dataset
        else ""
    )
    scope = (
        "All repeats use the same split and differ only in their random seed, so the conclusions apply only to that "
        "split."
        if results.repeats_are_seeds
        else "The splits share images, and the tests increase the variance to allow for that (Nadeau and Bengio 2003). "
        "They therefore ask about new images of the same kind, but in simulations they found false differences up to "
        'three times as often as they should. Where they disagree with "Conclusions", rely on that section.'
    )
    text = (
        f"The paired tests are left out, because {first.why_no_paired_test}."
        if first.why_no_paired_test
        else f"These tests compare runs that were trained and scored on the same split.{averaging} The p-values are "
        f"adjusted by Holm's method for the number of pairs compared on one metric and one dataset. {scope}"
    )
    yield Subsection(paragraphs=[text])
    for comparison in comparisons:
        if comparison.paired:
            table = display_tables.paired_table(comparison)
            folded = comparison is not first or len(table.rows) > MAX_ROWS_UNFOLDED
            yield Subsection(_metric_label(comparison), tables=[table], folded=folded)


def _ranks(comparisons: list[Comparison], pictures: list[Picture]) -> Iterator[Subsection]:
    for comparison in comparisons:
        if comparison.friedman is not None:
            is_first = comparison is comparisons[0]
            yield Subsection(
                _metric_label(comparison),
                pictures=pictures if is_first else [],
                tables=[display_tables.friedman_table(comparison, comparison.friedman)],
                folded=not is_first,
            )


def _anova(comparisons: list[Comparison]) -> Iterator[Subsection]:
    results = comparisons[0].results
    text = (
        "The conclusions of these tests apply only to the images in this study. The analysis of variance (ANOVA) asks "
        "which factors affect a metric, and Tukey's test asks which pairs differ. Tukey's test takes its estimate of "
        "random variation (the error term) from the full ANOVA, with all factors and their interactions. Its result "
        f"is shown as subsets, within which no pair differs at a significance level of {results.alpha:.3g}. One "
        f"{results.compare} can belong to several subsets."
    )
    yield Subsection(paragraphs=[text], tables=[display_tables.assumptions_table(comparisons)])
    for comparison in comparisons:
        paragraphs = list(comparison.caveats)
        tables = [display_tables.subsets_table(comparison, comparison.tukey.ranking, "Tukey's test")]
        if not comparison.assumptions.looks_normal:
            paragraphs.append(
                "The ANOVA and Tukey's test cannot be trusted for this metric, because too many cells have values that "
                "are all identical or are not normally distributed."
            )
            if comparison.permutation:
                scope = comparison.permutation_scope
                test = f"The permutation test (using only {scope})" if scope else "The permutation test"
                tables.insert(0, display_tables.subsets_table(comparison, comparison.permutation.ranking, test))
        if reason := comparison.why_no_permutation_test:
            paragraphs.append(f"The permutation test is left out, because {reason}.")
        tables += [display_tables.anova_table(comparison), display_tables.pairs_table(comparison)]
        if len(comparison.model.factors) > 1:
            tables.append(display_tables.within_table(comparison))
        yield Subsection(
            _metric_label(comparison),
            paragraphs,
            tables=[table for table in tables if table.rows],
            folded=comparison is not comparisons[0],
        )


def _tuning(results: Results) -> Iterator[Subsection]:
    if results.tuned is None:
        return
    by_setting = results.tuned.groupby(["dataset", "architecture", "method", "setting"], sort=False).value
    if results.tuned_once:
        chosen = by_setting.agg(lambda values: str(values.iloc[0]))
        caption = "The value that tuning chose for each setting. One search chose the value for all splits."
    else:
        chosen = by_setting.agg(
            lambda values: ", ".join(f"{value} ({count})" for value, count in Counter(map(str, values)).most_common())
        )
        caption = (
            "The values that tuning chose for each setting. In brackets is the number of splits on which each value "
            "was chosen. The file tuned.csv lists the values of every trial."
        )
    yield Subsection(tables=[display_tables.plain_table(chosen.reset_index(), caption)])


def _training(results: Results, pictures: list[Picture], notes: list[str]) -> Iterator[Subsection]:
    if pictures or notes:
        yield Subsection(paragraphs=notes, pictures=pictures)
    if len(cuts := summarize_cuts(results)):
        caption = (
            'Sensitivity and specificity when the scale is reduced to a yes-or-no question, such as "moderate or '
            'worse?". In each row, the class in the column from_class and all higher classes count as positive, and '
            f"all lower classes as negative. The column level names the {results.compare}. Values are means over n "
            "runs, and sd is the standard deviation."
        )
        yield Subsection(
            "Sensitivity and specificity at each cut of the scale",
            tables=[display_tables.plain_table(cuts, caption)],
            folded=len(cuts) > MAX_ROWS_UNFOLDED,
        )
    if costs := display_tables.costs_table(results):
        yield Subsection("Network sizes and training times", tables=[costs], folded=len(costs.rows) > MAX_ROWS_UNFOLDED)
