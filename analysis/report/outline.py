"""Decides what the report shows below its answer, and in which order. The order is that of a paper."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace

import pandas as pd

from analysis.report import display_tables, patient_tables
from analysis.report.figures import comparison_plots, run_plots
from analysis.report.figures.canvas import Picture, file_suffixes
from analysis.report.sections import MAX_ROWS_UNFOLDED, Section, Subsection, unless_long
from analysis.scoring.metrics import DEFAULT_METRICS
from analysis.stats.comparison import Comparison
from analysis.studies.study import Study
from analysis.wording.numbers import join_with_and

METRICS_PER_TABLE = 8
MAX_DATASETS_DRAWN = 8
# These stand beside the lead metric in the first table of scores.
HEADLINE_METRICS = ("qwk", "ccr", "mae", "auc", "auc_codes")


def results_section(comparisons: list[Comparison], paragraphs: list[str], differences: list[Picture]) -> Section:
    """Return the section with every method's scores, and the differences between them."""
    lead, subsections = comparisons[0], [Subsection(paragraphs=paragraphs)] if paragraphs else []
    scored = [each for each in comparisons if len(each.estimates)]
    if headline := [each for each in scored if each is lead or each.metric in HEADLINE_METRICS]:
        subsections.append(unless_long("Every model's scores", [patient_tables.scores_table(headline, lead)]))
    if others := [each for each in scored if each.metric not in {shown.metric for shown in headline}]:
        tables = [patient_tables.scores_table(some, lead) for some in _in_pieces(others)]
        subsections.append(Subsection("Other metrics", tables=tables, folded=True))
    subsections.append(Subsection(pictures=differences))
    if (table := patient_tables.differences_table(lead)).rows:
        subsections.append(unless_long(f"Differences in {lead.title}", [table]))
    if shared := lead.under_shared_rule:
        text = (
            f"Above, each method keeps its own predictions, and a decision rule alone can change the {shared.title}. "
            "Here the same networks are all read by one rule, which was fixed beforehand: the class nearest to the "
            "expected grade. A lead that is absent here may come from the rule, and not from the training."
        )
        tables = patient_tables.shared_rule_tables(shared)
        is_long = sum(len(table.rows) for table in tables) > MAX_ROWS_UNFOLDED
        subsections.append(Subsection("Every method under one decision rule", [text], tables=tables, folded=is_long))
    for comparison in comparisons[1:]:
        if (table := patient_tables.differences_table(comparison)).rows:
            subsections.append(
                _for_one_metric(
                    comparison, Subsection(f"Differences in {comparison.title}", tables=[table], folded=True)
                )
            )
    if any(subsection.tables for subsection in subsections):
        explanation = []
        subsections.append(Subsection("How the intervals and tests were computed", explanation, folded=True))
    return Section(
        "conclusions", "Results", [each for each in subsections if each.paragraphs or each.tables or each.pictures]
    )


def further_sections(comparisons: list[Comparison]) -> list[Section]:
    """Return the sections about runs, and not patients.

    They are folded, unless the runs' scores are all that is known.
    """
    lead = comparisons[0]
    over_runs = comparisons if lead.has_repeats else []  # Tests over runs need several runs of a method.
    has_patients = bool(lead.evidence)
    sections = [
        Section("means", "Means", list(_means(comparisons, comparison_plots.interaction_plot(lead))), has_patients),
        Section(
            "ranks",
            "Ranks over datasets",
            list(_ranks(comparisons, comparison_plots.critical_difference_diagram(lead))),
        ),
        Section("paired", "Paired t-tests", list(_paired(over_runs)) if over_runs else [], folded=True),
        Section("anova", "ANOVA and Tukey's test", list(_anova(over_runs)) if over_runs else [], has_patients),
        Section("tuning", "Tuning", list(_tuning(lead.study)), folded=True),
        Section("training", "Training and predictions", list(_training(lead.study)), folded=True),
    ]
    return [section for section in sections if section.subsections]


def _for_one_metric(comparison: Comparison, subsection: Subsection) -> Subsection:
    """Keep a further metric's tests off the page if the report has every built-in metric. They would swamp it."""
    is_chosen = comparison.lead is None or len(comparison.study.metrics) < len(DEFAULT_METRICS)
    return replace(subsection, on_page=is_chosen or not comparison.evidence)


def _in_pieces(comparisons: list[Comparison]) -> Iterator[list[Comparison]]:
    return (comparisons[start : start + METRICS_PER_TABLE] for start in range(0, len(comparisons), METRICS_PER_TABLE))


def _metric_label(comparison: Comparison) -> str:
    return (
        comparison.title
        if comparison.title == comparison.metric
        else comparison.title[0].upper() + comparison.title[1:]
    )


def _means(comparisons: list[Comparison], pictures: list[Picture]) -> Iterator[Subsection]:
    results = comparisons[0].study

    def means_tables(summary: Callable[[Comparison], pd.DataFrame]) -> list[display_tables.Table]:
        return [display_tables.means_table(some, summary) for some in _in_pieces(comparisons)]

    yield Subsection(tables=means_tables(lambda comparison: comparison.by_level))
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
    first, results = comparisons[0], comparisons[0].study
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
        'three times as often as they should. Where they disagree with "Results", rely on that section.'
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
            yield _for_one_metric(comparison, Subsection(_metric_label(comparison), tables=[table], folded=folded))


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
    results = comparisons[0].study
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
        tables, folded = [table for table in tables if table.rows], comparison is not comparisons[0]
        yield _for_one_metric(
            comparison, Subsection(_metric_label(comparison), paragraphs, tables=tables, folded=folded)
        )


def _tuning(results: Study) -> Iterator[Subsection]:
    if not (results.training and len(results.training.tuned)):
        return
    by_setting = results.training.tuned.groupby(["dataset", "architecture", "method", "setting"], sort=False).value
    if results.training and results.training.plan.tuning and results.training.plan.tuning.is_done_once:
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


def _training(results: Study) -> Iterator[Subsection]:
    datasets = results.by_dataset()
    drawn = list(datasets)[:MAX_DATASETS_DRAWN]
    plots = (
        run_plots.DatasetPlots(results, name, datasets[name], suffix)
        for name, suffix in zip(drawn, file_suffixes(drawn), strict=True)
    )
    if pictures := [picture for each in plots for picture in each.pictures()]:
        notes = [f"These figures cover only the first {len(drawn)} datasets."] if len(drawn) < len(datasets) else []
        yield Subsection(paragraphs=notes, pictures=pictures)
    if len(cuts := pd.DataFrame()):
        caption = (
            'Sensitivity and specificity when the scale is reduced to a yes-or-no question, such as "moderate or '
            'worse?". In each row, the named grade and all higher ones count as positive. Values are means over the '
            "runs."
        )
        headings = [
            "dataset",
            "from grade",
            results.compare,
            "runs",
            "sensitivity",
            "its standard deviation",
            "specificity",
            "its standard deviation",
        ]
        yield Subsection(
            "Sensitivity and specificity at each cut of the scale",
            tables=[display_tables.plain_table(cuts.set_axis(headings, axis=1), caption)],
            folded=len(cuts) > MAX_ROWS_UNFOLDED,
        )
    if costs := display_tables.costs_table(results):
        yield Subsection("Network sizes and training times", tables=[costs], folded=len(costs.rows) > MAX_ROWS_UNFOLDED)
